//! A thread that commits one [batch](super::batch) while the next arrives, and the bounds on what is in flight.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};

use super::batch::{self, Job, Outcome};
use crate::descriptors;

/// A batch starts once it has this many jobs, or is this old, or is waited for.
const BATCH: usize = 4096;
const AGE: Duration = Duration::from_millis(250);
const MOST_JOBS: usize = 4 * BATCH;
/// A file that replaces another takes the room of both until it is named.
const MOST_BYTES: u64 = 256 << 20;
/// How often a wait makes sure that the peer is still there.
const GLANCE: Duration = Duration::from_millis(10);

struct Parcel {
    jobs: Vec<Job>,
    urgent: bool,
}

pub struct Committer {
    /// Jobs go over in parcels, since each wakes the thread.
    gathered: Vec<Job>,
    parcels: Sender<Parcel>,
    outcomes: Receiver<Vec<Outcome>>,
    /// The size of each job that has no outcome yet, and their sum.
    sizes: VecDeque<u64>,
    bytes: u64,
    abandoned: Arc<AtomicBool>,
    thread: JoinHandle<()>,
}

fn work(parcels: &Receiver<Parcel>, outcomes: &Sender<Vec<Outcome>>, abandoned: &AtomicBool) {
    let wanted = || !abandoned.load(Relaxed);
    while let Ok(Parcel { mut jobs, mut urgent }) = parcels.recv() {
        let deadline = Instant::now() + AGE;
        while !jobs.is_empty() {
            // Whatever is waiting already joins the batch, so a slow disk gets fewer and larger ones.
            let due = urgent || jobs.len() >= BATCH;
            let patience =
                if due { Duration::ZERO } else { deadline.saturating_duration_since(Instant::now()) };
            let Ok(parcel) = parcels.recv_timeout(patience) else { break };
            jobs.extend(parcel.jobs);
            urgent |= parcel.urgent;
        }
        if wanted() && !jobs.is_empty() && outcomes.send(batch::commit(jobs, wanted)).is_err() {
            return;
        }
    }
}

impl Committer {
    pub fn start() -> Result<Self> {
        let (parcels, inbox) = mpsc::channel();
        let (outbox, outcomes) = mpsc::channel();
        let abandoned = Arc::new(AtomicBool::new(false));
        let flag = Arc::clone(&abandoned);
        let thread = thread::Builder::new().spawn(move || work(&inbox, &outbox, &flag));
        let thread = thread.context("cannot start a thread")?;
        Ok(Self {
            gathered: Vec::new(),
            parcels,
            outcomes,
            sizes: VecDeque::new(),
            bytes: 0,
            abandoned,
            thread,
        })
    }

    pub fn add(&mut self, job: Job, size: u64) {
        let size = size.min(MOST_BYTES);
        self.gathered.push(job);
        self.sizes.push_back(size);
        self.bytes += size;
    }

    /// Lets the thread have what was added.
    pub fn hand_over(&mut self, urgent: bool) {
        if urgent || !self.gathered.is_empty() {
            // If the thread has failed, the next wait says so.
            let _ = self.parcels.send(Parcel { jobs: std::mem::take(&mut self.gathered), urgent });
        }
    }

    pub fn is_idle(&self) -> bool {
        self.sizes.is_empty()
    }

    /// Whether to wait before more is added.
    pub fn is_full(&self) -> bool {
        self.sizes.len() >= MOST_JOBS
            || self.bytes >= MOST_BYTES
            || (!self.is_idle() && descriptors::scarce())
    }

    fn account(&mut self, outcomes: Vec<Outcome>) -> Vec<Outcome> {
        self.bytes -= self.sizes.drain(..outcomes.len()).sum::<u64>();
        outcomes
    }

    /// The outcomes that there are by now.
    pub fn collect(&mut self) -> Vec<Outcome> {
        self.account(self.outcomes.try_iter().flatten().collect())
    }

    /// The outcomes of the next batch. It must not be idle. It gives up when `check` fails.
    pub fn wait(&mut self, check: impl Fn() -> Result<()>) -> Result<Vec<Outcome>> {
        self.hand_over(true);
        loop {
            match self.outcomes.recv_timeout(GLANCE) {
                Ok(outcomes) => return Ok(self.account(outcomes)),
                Err(RecvTimeoutError::Timeout) => check()?,
                Err(RecvTimeoutError::Disconnected) => bail!("the thread that syncs has failed"),
            }
        }
    }

    /// Drops what has no name yet, which could otherwise replace the files of a later run. Returns the last outcomes.
    pub fn end(self) -> Vec<Outcome> {
        self.abandoned.store(true, Relaxed);
        drop(self.parcels);
        // A panic has been printed already.
        let _ = self.thread.join();
        self.outcomes.try_iter().flatten().collect()
    }
}
