//! The rules of waiting, which completion queues, event queues and counters have in common.
//!
//! Where the sides differ, the server waits and the client gives it cause to wake.

use std::mem::MaybeUninit;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use ferrofab_core::{
    CompletionQueue, Counted, Counter, ErrorKind, Event, EventQueue, Memory, Result, Waitable,
};
use rustix::event::{Timespec, epoll};

use super::threads::{Sleeper, expect_idle, without_progress};
use crate::{Failure, Link, Outcome, Side};

/// The most entries that one case has the client cause.
const ROUNDS: usize = 4;
const MOMENT: Duration = Duration::from_millis(20);

/// What is waited on. For a counter, an entry is one more success.
#[derive(Clone)]
enum Object {
    Queue(Arc<dyn CompletionQueue>),
    Events(Arc<dyn EventQueue>),
    Counter { counter: Arc<dyn Counter>, taken: Arc<AtomicU64> },
}

impl Object {
    /// Whether it took an entry.
    fn wait(&self, timeout: Option<Duration>) -> Result<bool> {
        match self {
            Self::Queue(queue) => Ok(queue.next(timeout)?.is_some()),
            Self::Events(events) => Ok(events.wait(timeout)?.is_some()),
            Self::Counter { counter, taken } => {
                match counter.wait(taken.fetch_add(1, Relaxed) + 1, timeout) {
                    Err(error) if error.kind() == ErrorKind::TimedOut => {
                        taken.fetch_sub(1, Relaxed);
                        Ok(false)
                    }
                    other => other.map(|_| true),
                }
            }
        }
    }

    /// Takes every entry without blocking, and returns how many.
    fn drain(&self) -> usize {
        match self {
            Self::Queue(queue) => queue.read(&mut Vec::new(), usize::MAX),
            Self::Events(events) => std::iter::from_fn(|| events.read()).count(),
            Self::Counter { counter, taken } => {
                let now = counter.read();
                (now - taken.swap(now, Relaxed)) as usize
            }
        }
    }

    fn waitable(&self) -> Outcome<&dyn Waitable> {
        match self {
            Self::Queue(queue) => Ok(&**queue),
            Self::Events(events) => Ok(&**events),
            Self::Counter { .. } => Err(Failure::new("a counter has no signal and no descriptor")),
        }
    }
}

/// An empty queue or counter, with established links behind it.
pub struct Rig<'a> {
    side: &'a Side,
    links: Vec<Link<'a>>,
    object: Object,
}

pub fn queue(side: &Side) -> Outcome<Rig<'_>> {
    let link = side.link()?;
    link.establish()?;
    Ok(Rig { side, object: Object::Queue(Arc::clone(&link.queue.raw)), links: vec![link] })
}

pub fn events(side: &Side) -> Outcome<Rig<'_>> {
    let links = side.links(ROUNDS, |_, config| config)?;
    let events = links[0].events.clone().ok_or(Failure::new("only MSG endpoints have events"))?;
    Ok(Rig { side, object: Object::Events(events), links })
}

pub fn counter(side: &Side) -> Outcome<Rig<'_>> {
    let counter = side.domain.counter()?;
    let link = side.link_with(|config| config.counter(Counted::RECV, &counter))?;
    link.establish()?;
    let taken = Arc::new(side.count(&counter, 1)?.into());
    Ok(Rig { side, object: Object::Counter { counter, taken }, links: vec![link] })
}

impl Rig<'_> {
    #[track_caller]
    fn sleepers(&self, count: usize, timeout: Option<Duration>) -> Outcome<Vec<Sleeper<Result<bool>>>> {
        let calls = vec![self.object.clone(); count].into_iter().map(|object| move || object.wait(timeout));
        Sleeper::start_all(self.side, calls)
    }

    #[track_caller]
    fn sleeper(&self) -> Outcome<Sleeper<Result<bool>>> {
        Ok(self.sleepers(1, None)?.remove(0))
    }

    /// Makes one entry with no traffic, so that no descriptor of the transport announces it.
    fn make_entry(&self) -> Outcome {
        match &self.object {
            Object::Queue(_) => {
                let link = &self.links[0];
                link.recv(Memory::empty(), &link.any().context(9))?;
                ensure!(link.endpoint.cancel(9), "a receive that nothing matched cannot be cancelled");
            }
            Object::Events(events) => events.write(9, &[]),
            Object::Counter { counter, .. } => counter.add(1),
        }
        Ok(())
    }

    /// Runs `round` on the server a few times. Each [`tell`](Side::tell) has the client cause one entry.
    fn rounds(&self, mut round: impl FnMut(usize) -> Outcome) -> Outcome {
        for index in 0..ROUNDS {
            let link = &self.links[index % self.links.len()];
            match (&self.object, self.side.is_server()) {
                (Object::Events(_), true) => round(index)?,
                (_, true) => {
                    link.recv(Memory::empty(), &link.any())?;
                    round(index)?;
                }
                (Object::Events(events), false) => {
                    self.side.hear()?;
                    link.endpoint.shutdown()?;
                    let event = self.side.event(events)?;
                    ensure!(matches!(event, Event::Shutdown { .. }), "after a shutdown: {event:?}");
                }
                (_, false) => {
                    self.side.hear()?;
                    link.send(Memory::empty(), &link.to())?;
                    link.queue.success()?;
                }
            }
        }
        Ok(())
    }

    #[track_caller]
    fn expect_whole_timeout(&self, timeout: Duration) -> Outcome {
        let start = Instant::now();
        ensure!(!self.object.wait(Some(timeout))?, "a wait found an entry that nothing caused");
        let took = start.elapsed();
        ensure!(took >= timeout, "a wait of {timeout:?} ended after {took:?}");
        Ok(())
    }

    pub fn timeout(&self) -> Outcome {
        // Those that are no whole number of milliseconds catch a timeout that is rounded down.
        for micros in [0, 1, 300, 999, 1_900, 10_500] {
            self.expect_whole_timeout(Duration::from_micros(micros))?;
        }
        self.make_entry()?;
        ensure!(self.object.wait(Some(Duration::ZERO))?, "a wait of no time missed an entry that was there");
        self.side.barrier()?;

        // Messages that no receive matches wake the waiter, and give it nothing.
        if self.side.is_server() {
            return self.expect_whole_timeout(3 * MOMENT);
        }
        let link = &self.links[0];
        for _ in 0..8 {
            link.send(Memory::empty(), &link.to())?;
            link.queue.success()?;
            self.side.linger(MOMENT / 4)?;
        }
        Ok(())
    }

    pub fn signal(&self) -> Outcome {
        let (side, waitable) = (self.side, self.object.waitable()?);
        waitable.signal();
        ensure!(!self.sleeper()?.woken_by(side, "an earlier signal")??, "a signal made an entry");
        self.expect_whole_timeout(MOMENT)?;

        for (count, timeout) in [(1, None), (1, Some(Duration::MAX)), (3, None)] {
            let sleepers = self.sleepers(count, timeout)?;
            sleepers[0].expect_asleep()?;
            waitable.signal();
            for sleeper in &sleepers {
                ensure!(!sleeper.woken_by(side, "a signal")??, "a signal made an entry");
            }
            self.expect_whole_timeout(MOMENT)
                .map_err(|failure| failure.during("after a signal was used up"))?;
        }

        self.make_entry()?;
        waitable.signal();
        ensure_eq!(self.object.drain(), 1, "the number of entries after a signal");
        Ok(())
    }

    pub fn wake(&self) -> Outcome {
        let side = self.side;
        let sleepers = self.sleepers(3, None)?;
        for _ in &sleepers {
            self.make_entry()?;
        }
        for sleeper in &sleepers {
            ensure!(sleeper.woken_by(side, "another thread's entry")??, "a waiter woke with nothing");
        }

        self.rounds(|round| {
            let sleeper = self.sleeper()?;
            side.tell(&[])?;
            let took = if round == 0 {
                sleeper.woken_by(side, "the peer")?
            } else {
                // A thread that polls takes the bytes from under the one that sleeps.
                without_progress(side, "another thread's progress to wake a waiter", |_| {
                    side.domain.progress();
                    std::thread::yield_now();
                    sleeper.within(Duration::ZERO)
                })?
            };
            ensure!(took?, "a waiter woke with nothing");
            Ok(())
        })
    }

    pub fn idle(&self) -> Outcome {
        // Two, since each could keep waking the other.
        let sleepers = self.sleepers(2, None)?;
        expect_idle(self.side, "a waiter", &Vec::from_iter(sleepers.iter().map(|each| each.task.clone())))?;
        for _ in &sleepers {
            self.make_entry()?;
        }
        for sleeper in &sleepers {
            ensure!(sleeper.woken_by(self.side, "an entry")??, "an idle waiter woke with nothing");
        }
        Ok(())
    }

    pub fn epoll(&self, trigger: epoll::EventFlags) -> Outcome {
        let (side, waitable) = (self.side, self.object.waitable()?);
        let set = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        let interest = epoll::EventFlags::IN | trigger;
        epoll::add(&set, waitable.descriptor()?, epoll::EventData::new_u64(0), interest)?;
        let readable = |time: Duration| -> Outcome<bool> {
            let time = Timespec::try_from(time).map_err(Failure::new)?;
            match epoll::wait(&set, &mut [MaybeUninit::uninit()], Some(&time)) {
                Err(rustix::io::Errno::INTR) => Ok(false),
                found => Ok(!found?.0.is_empty()),
            }
        };
        let sleep = |cause: &str| {
            let what = format!("{cause} to make the descriptor readable");
            without_progress(side, what, |slice| Ok(readable(slice)?.then_some(())))
        };
        let settle = || {
            without_progress(side, "the descriptor of an empty queue to go quiet", |_| {
                ensure_eq!(self.object.drain(), 0, "the number of entries that nothing caused");
                Ok((waitable.arm()? && !readable(MOMENT / 4)?).then_some(()))
            })
        };
        let collect = |cause: &str| {
            without_progress(side, cause, |_| match self.object.drain() {
                0 if waitable.arm()? => sleep(cause).map(|()| None),
                0 => Ok(None),
                1 => Ok(Some(())),
                count => Err(Failure::new(format!("{cause} gave {count} entries"))),
            })
        };

        // Twice, since an edge comes again only if the first was cleared.
        for _ in 0..2 {
            settle()?;
            waitable.signal();
            sleep("a signal")?;

            settle()?;
            self.make_entry()?;
            sleep("an entry made after arming")?;
            collect("an entry made after arming")?;

            self.make_entry()?;
            if waitable.arm()? {
                sleep("an entry made before arming")?;
            }
            collect("an entry made before arming")?;
        }
        self.rounds(|_| {
            settle()?;
            side.tell(&[])?;
            sleep("the peer")?;
            collect("the peer's entry")
        })
    }
}
