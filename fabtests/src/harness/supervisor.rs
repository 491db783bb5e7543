//! Runs one side of a case on a thread of its own, and watches it from outside.
//!
//! The supervisor alone reads the channel. So it learns at once that the other side has failed or died,
//! whatever the case is doing, and it can give up on a case that is stuck inside the provider.

use std::any::Any;
use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use ferrofab_core::EndpointType;
use rustix::event::{EventfdFlags, eventfd};

use super::channel::{Channel, Kind, MAX_FRAME, readable};
use super::failure::Weight;
use super::{Case, Failure, Measurement, Options, Outcome, Side, Target, Verdict};

const TICK: Duration = Duration::from_millis(100);
/// How long a case that should be ending may take to do so.
pub(crate) const GRACE: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    Client,
    Server,
}

/// A case, ready to run once.
#[derive(Clone)]
pub(crate) struct Job {
    pub case: Case,
    pub target: Target,
    pub endpoint_type: EndpointType,
    pub options: Options,
}

pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Wakes a thread that sleeps in `poll`.
pub(crate) struct Bell(OwnedFd);

impl Bell {
    fn new() -> io::Result<Self> {
        Ok(Self(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?))
    }

    fn ring(&self) {
        // It fails only when it is ringing already.
        let _ = rustix::io::write(&self.0, &1_u64.to_ne_bytes());
    }

    pub(crate) fn clear(&self) {
        let _ = rustix::io::read(&self.0, &mut [0; 8]);
    }

    pub(crate) fn fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

enum News {
    Measured(Measurement),
    Ended(Outcome),
    CleanedUp,
}

/// Frames that the case has not asked for yet.
#[derive(Default)]
struct Inbox {
    frames: VecDeque<(Kind, Vec<u8>)>,
    cost: usize,
}

const FRAME_COST: usize = 64;

/// What a case and its supervisor share.
pub(crate) struct Line {
    /// Taken away once the outcome is sent, so that a case that was given up cannot disturb the next.
    channel: Mutex<Option<Arc<Channel>>>,
    inbox: Mutex<Inbox>,
    /// Rings for the case: a frame has come, or it should stop.
    pub arrival: Bell,
    /// Rings for the supervisor.
    attention: Bell,
    news: mpsc::Sender<News>,
    pub stop: AtomicBool,
    /// Set whenever the case is in the harness, and so is not stuck in the provider.
    pub alive: AtomicBool,
    /// Set whenever a wait of the case ends well.
    pub advanced: AtomicBool,
    /// Grows while either side is getting somewhere.
    pub advances: AtomicU64,
}

impl Line {
    pub(crate) fn send(&self, kind: Kind, body: &[u8]) -> Outcome {
        match lock(&self.channel).as_ref().map(|channel| channel.send(kind, body)) {
            Some(Ok(())) => Ok(()),
            Some(Err(error)) if error.kind() == io::ErrorKind::InvalidData => Err(error.into()),
            _ => Err(stopped()),
        }
    }

    pub(crate) fn take(&self) -> Option<(Kind, Vec<u8>)> {
        let mut inbox = lock(&self.inbox);
        let frame = inbox.frames.pop_front()?;
        inbox.cost -= FRAME_COST + frame.1.len();
        Some(frame)
    }

    pub(crate) fn report(&self, measurement: Measurement) {
        self.tell(News::Measured(measurement));
    }

    fn tell(&self, news: News) {
        // Nobody listens to a case that was given up.
        let _ = self.news.send(news);
        self.attention.ring();
    }

    fn halt(&self) {
        self.stop.store(true, Relaxed);
        self.arrival.ring();
    }

    /// Takes one frame from the channel, and returns the other side's outcome if that is what it was.
    fn admit(&self, channel: &Channel) -> io::Result<Option<Outcome>> {
        match channel.receive()? {
            (Kind::Outcome, body) => return Ok(Some(serde_json::from_slice(&body)?)),
            (Kind::Advance, _) => drop(self.advances.fetch_add(1, Relaxed)),
            (Kind::Begin | Kind::Goodbye, _) => return Err(io::Error::other("it has left the case")),
            frame => {
                let mut inbox = lock(&self.inbox);
                inbox.cost += FRAME_COST + frame.1.len();
                if inbox.cost > 4 * MAX_FRAME {
                    return Err(io::Error::other("it sends more than the case reads"));
                }
                inbox.frames.push_back(frame);
                self.arrival.ring();
            }
        }
        Ok(None)
    }
}

pub(crate) fn stopped() -> Failure {
    Failure::plain(Weight::Echo, "the other side stopped")
}

fn caught<T>(body: impl FnOnce() -> Outcome<T>) -> Outcome<T> {
    let describe = |panic: Box<dyn Any + Send>| {
        let text = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref().copied());
        Failure::plain(Weight::Cause, format!("panicked: {}", text.unwrap_or("with no message")))
    };
    panic::catch_unwind(AssertUnwindSafe(body)).unwrap_or_else(|panic| Err(describe(panic)))
}

fn play(job: &Job, role: Role, line: &Arc<Line>) {
    let mut side = None;
    let outcome = caught(|| {
        let open = side.insert(Side::open(job, role, Arc::clone(line))?);
        (job.case.body)(open)?;
        open.meet(Kind::End)?;
        side = None;
        Ok(())
    });
    // A failure is told before the endpoints close, so that the other side hears the cause first.
    line.tell(News::Ended(outcome));
    drop(side);
    line.tell(News::CleanedUp);
}

/// Takes each measurement, and returns whether anybody wants more.
pub(crate) type Observer<'a> = &'a mut dyn FnMut(Measurement) -> bool;

/// How both sides of a case ended.
pub(crate) struct Ending {
    pub own: Outcome,
    /// An error means that the channel is of no more use.
    pub other: io::Result<Outcome>,
}

impl Ending {
    pub(crate) fn verdict(self, role: Role) -> Verdict {
        let other = self.other.unwrap_or_else(|error| Err(Failure::plain(Weight::Cause, error)));
        match role {
            Role::Client => Verdict::of(self.own, other),
            Role::Server => Verdict::of(other, self.own),
        }
    }
}

/// Runs one side of `job` until both sides have an outcome.
pub(crate) fn supervise(job: &Job, role: Role, channel: &Arc<Channel>, measured: Observer<'_>) -> Ending {
    match start(job, role, channel) {
        Ok((line, news)) => watch(&line, &news, channel, job.options.timeout, measured),
        Err(error) => decline(channel, Failure::from(error).during("starting the case")),
    }
}

/// Ends a case that this side will not run.
pub(crate) fn decline(channel: &Channel, why: Failure) -> Ending {
    let own = Err(why);
    let other = send_outcome(channel, &own).and_then(|()| {
        loop {
            if let (Kind::Outcome, body) = channel.receive()? {
                return Ok(serde_json::from_slice(&body)?);
            }
        }
    });
    Ending { own, other }
}

fn send_outcome(channel: &Channel, outcome: &Outcome) -> io::Result<()> {
    channel.send(Kind::Outcome, &serde_json::to_vec(outcome)?)
}

fn start(job: &Job, role: Role, channel: &Arc<Channel>) -> io::Result<(Arc<Line>, mpsc::Receiver<News>)> {
    let (news, receiver) = mpsc::channel();
    let line = Arc::new(Line {
        channel: Mutex::new(Some(Arc::clone(channel))),
        inbox: Mutex::default(),
        arrival: Bell::new()?,
        attention: Bell::new()?,
        news,
        stop: false.into(),
        alive: false.into(),
        advanced: false.into(),
        advances: 0.into(),
    });
    let (job, shared) = (job.clone(), Arc::clone(&line));
    let name = format!("{} {role:?}", job.case.name());
    thread::Builder::new().name(name).spawn(move || play(&job, role, &shared))?;
    Ok((line, receiver))
}

fn watch(
    line: &Line,
    news: &mpsc::Receiver<News>,
    channel: &Channel,
    timeout: Duration,
    measured: Observer<'_>,
) -> Ending {
    let (mut own, mut other): (Option<Outcome>, Option<io::Result<Outcome>>) = (None, None);
    let (mut told, mut cleaned_up, mut failed_at) = (false, false, None::<Instant>);
    let (mut last_alive, mut last_tick) = (Instant::now(), Instant::now());
    loop {
        if other.is_some() {
            readable(&[line.attention.fd()], TICK);
        } else if readable(&[channel.as_fd(), line.attention.fd()], TICK) {
            other = line.admit(channel).transpose();
        }
        line.attention.clear();
        for each in news.try_iter() {
            match each {
                News::Measured(measurement) => {
                    if !measured(measurement) {
                        own = own.or(Some(Err(Failure::plain(Weight::Cause, "its output is closed"))));
                    }
                }
                News::Ended(outcome) => own = own.or(Some(outcome)),
                News::CleanedUp => cleaned_up = true,
            }
        }

        if last_tick.elapsed() >= TICK {
            last_tick = Instant::now();
            if line.alive.swap(false, Relaxed) {
                last_alive = last_tick;
            }
            if line.advanced.swap(false, Relaxed) {
                line.advances.fetch_add(1, Relaxed);
                // A channel that has broken shows when it is read.
                let _ = line.send(Kind::Advance, &[]);
            }
        }
        if failed_at.is_none() && (matches!(own, Some(Err(_))) || matches!(other, Some(Err(_) | Ok(Err(_)))))
        {
            failed_at = Some(Instant::now());
            line.halt();
        }
        let failed_for = failed_at.map_or(Duration::ZERO, |at| at.elapsed());
        let quiet_for = last_alive.elapsed().saturating_sub(timeout);
        if own.is_none() && (failed_for > GRACE || quiet_for > GRACE) {
            let message = format!("stuck in one call for {:.0?}", last_alive.elapsed());
            own = Some(Err(if quiet_for > Duration::ZERO {
                Failure::plain(Weight::Cause, message)
            } else {
                stopped()
            }));
            cleaned_up = true;
        }
        if other.is_none() && (failed_for > 2 * GRACE || quiet_for > 3 * GRACE) {
            other = Some(Err(io::Error::new(io::ErrorKind::TimedOut, "it does not answer")));
        }
        if let Some(own) = own.as_ref().filter(|_| !told) {
            told = true;
            lock(&line.channel).take();
            let _ = send_outcome(channel, own);
        }
        match (own, other) {
            (Some(own), Some(other)) if cleaned_up || failed_for > GRACE => {
                line.halt();
                return Ending { own, other };
            }
            unfinished => (own, other) = unfinished,
        }
    }
}
