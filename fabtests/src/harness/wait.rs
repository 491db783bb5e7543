//! Waits that end: at a deadline, or as soon as the other side fails.

use std::fmt::Display;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use ferrofab_core::{Capabilities, Counter, ErrorKind, Event, EventQueue, Fault, Memory, Refused};

use super::channel::readable;
use super::failure::Weight;
use super::supervisor::{Line, lock, stopped};
use super::{Failure, Outcome, Side};

/// The longest sleep between two looks at the other side.
const SLICE: Duration = Duration::from_millis(50);
/// The longest sleep when nothing can wake the sleeper.
const NAP: Duration = Duration::from_millis(1);
/// How long nothing must happen, to count as silence.
pub(super) const SILENCE: Duration = Duration::from_millis(20);

/// Runs out when neither side has got anywhere for the timeout.
pub(crate) struct Deadline<'a> {
    line: &'a Line,
    timeout: Duration,
    grace: Duration,
    since: Instant,
    advances: u64,
}

impl Deadline<'_> {
    pub(super) fn later(mut self, by: Duration) -> Self {
        self.grace = by;
        self
    }

    /// Fails if the wait for `what` should end. Otherwise it returns how long to sleep.
    #[track_caller]
    pub(crate) fn check(&mut self, what: impl Display) -> Outcome<Duration> {
        self.line.alive.store(true, Relaxed);
        if self.line.stop.load(Relaxed) {
            return Err(stopped());
        }
        let advances = self.line.advances.load(Relaxed);
        if advances != self.advances {
            self.advances = advances;
            self.since = Instant::now();
        }
        match self.timeout.saturating_add(self.grace).checked_sub(self.since.elapsed()) {
            Some(left) => Ok(left.min(SLICE)),
            None => Err(Failure::here(
                Weight::Symptom,
                format!("timed out after {:?} waiting for {what}", self.timeout),
            )),
        }
    }
}

impl Side {
    pub(crate) fn deadline(&self) -> Deadline<'_> {
        let (line, timeout) = (&*self.line, self.options.timeout);
        Deadline {
            line,
            timeout,
            grace: Duration::ZERO,
            since: Instant::now(),
            advances: line.advances.load(Relaxed),
        }
    }

    /// Notes that the case is getting somewhere, which puts off both sides' deadlines. The harness's waits
    /// do this, so only a long loop without them needs to.
    pub fn advance(&self) {
        self.line.alive.store(true, Relaxed);
        self.line.advanced.store(true, Relaxed);
    }

    /// A provider may work harder for a domain that has ever slept, so one that is measured never does,
    /// nor one whose case asks to poll.
    pub(super) fn only_polls(&self) -> bool {
        self.polls
    }

    /// Progresses each of this side's domains once.
    pub fn progress(&self) {
        for queue in lock(&self.idle).iter() {
            queue.read(&mut Vec::new(), 1);
        }
    }

    /// Progresses, then sleeps until there is more to progress or `also` is readable, for `most` at most.
    pub(super) fn doze(&self, mut most: Duration, progress: bool, also: Option<BorrowedFd<'_>>) -> Outcome {
        let queues = if progress { lock(&self.idle).clone() } else { Vec::new() };
        let mut descriptors = Vec::from_iter(also);
        for queue in &queues {
            queue.read(&mut Vec::new(), 1);
            if !self.claims(Capabilities::WAIT_DESCRIPTOR) || self.only_polls() {
                most = most.min(NAP);
            } else if queue.arm()? {
                descriptors.push(queue.descriptor()?);
            } else {
                most = Duration::ZERO;
            }
        }
        if descriptors.is_empty() {
            std::thread::sleep(most)
        } else {
            readable(&descriptors, most);
        }
        if progress {
            self.progress();
        }
        Ok(())
    }

    /// Repeats a blocking call until it gives something. The call is told how long it may sleep.
    #[track_caller]
    pub fn wait_for<T>(
        &self,
        what: impl Display,
        mut attempt: impl FnMut(Duration) -> Outcome<Option<T>>,
    ) -> Outcome<T> {
        let mut deadline = self.deadline();
        let many_domains = lock(&self.idle).len() > 1;
        loop {
            let slice = deadline.check(&what)?;
            if let Some(found) = attempt(if many_domains { slice.min(NAP) } else { slice })? {
                self.advance();
                return Ok(found);
            }
            self.progress();
        }
    }

    /// Repeats a call that does not block until it gives something, with progress in between.
    #[track_caller]
    pub fn until<T>(
        &self,
        what: impl Display,
        mut attempt: impl FnMut() -> Outcome<Option<T>>,
    ) -> Outcome<T> {
        // The progress before a sleep may be what the call was waiting for, so the first sleeps are short.
        let mut nap = Duration::ZERO;
        self.wait_for(what, |_| {
            let found = attempt()?;
            if found.is_none() {
                self.doze(nap, true, None)?;
                nap = (nap * 2 + Duration::from_micros(10)).min(NAP);
            }
            Ok(found)
        })
    }

    /// Goes on progressing for a while.
    pub fn linger(&self, time: Duration) -> Outcome {
        let start = Instant::now();
        while let Some(left) = time.checked_sub(start.elapsed()) {
            self.doze(self.deadline().check("time to pass")?.min(left), true, None)?;
        }
        Ok(())
    }

    /// Repeats a call while it would block, and returns what it gives then.
    #[track_caller]
    pub fn retry<T>(&self, mut call: impl FnMut() -> Result<T, Fault>) -> Outcome<Result<T, Fault>> {
        self.until("room to post", || {
            Ok(Some(call()).filter(|result| !result.as_ref().is_err_and(Fault::would_block)))
        })
    }

    /// Repeats a post while it would block, and returns what it gives then.
    #[track_caller]
    pub fn post(
        &self,
        memory: impl Into<Memory>,
        mut post: impl FnMut(Memory) -> Result<(), Refused>,
    ) -> Outcome<Result<(), Refused>> {
        let mut memory = memory.into();
        let result = self.retry(|| {
            post(std::mem::take(&mut memory)).map_err(|refused| {
                memory = refused.memory;
                refused.fault
            })
        })?;
        Ok(result.map_err(|fault| Refused::new(fault, memory)))
    }

    /// Waits for the next event.
    #[track_caller]
    pub fn event(&self, events: &Arc<dyn EventQueue>) -> Outcome<Event> {
        if self.only_polls() {
            return self.until("an event", || Ok(events.read()));
        }
        self.wait_for("an event", |slice| Ok(events.wait(Some(slice))?))
    }

    /// Fails if an event comes within a short while.
    #[track_caller]
    pub fn expect_no_event(&self, events: &Arc<dyn EventQueue>) -> Outcome {
        let event = events.wait(Some(SILENCE))?;
        ensure!(event.is_none(), "an event too many: {event:?}");
        Ok(())
    }

    /// Waits until a counter has reached `threshold`, and returns its value.
    #[track_caller]
    pub fn count(&self, counter: &Arc<dyn Counter>, threshold: u64) -> Outcome<u64> {
        self.wait_for(format_args!("a count of {threshold}"), |slice| {
            match counter.wait(threshold, Some(slice)) {
                Err(error) if error.kind() == ErrorKind::TimedOut => Ok(None),
                other => Ok(Some(other?)),
            }
        })
    }
}
