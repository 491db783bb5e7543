//! Sleeping on a queue or a counter. The rule is: clear the bell, progress and look, enlist, sleep.
//!
//! Each sleeper has a bell of its own, so none can swallow another's wake-up.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use ferrofab_core::{Error, Result};
use smallvec::SmallVec;

use crate::signals::Sleeper;
use crate::{Bell, Interest, Poller};

/// A domain or a listener, as a waiter sees it. `W` says what the waiter waits for.
pub trait Source<W>: Send + Sync {
    /// Moves its transfers along.
    fn progress(&self);
    /// As `progress`, but looks at every link, where that may leave the quiet ones for later.
    fn progress_fully(&self) {
        self.progress();
    }
    /// From now on, either `bell` rings or the descriptor is readable when the waiter should look again.
    /// Returns the longest that it may sleep.
    fn enlist(&self, wake: W, bell: &Arc<Bell>) -> Option<Duration>;
    /// Undoes [`enlist`](Self::enlist).
    fn dismiss(&self, bell: &Arc<Bell>);
    /// In a forked child, its lock may be held by a thread that is not there.
    fn is_inherited(&self) -> bool {
        false
    }
    /// What to sleep on.
    fn descriptor(&self) -> BorrowedFd<'_>;
    /// With a virtual clock, moves it on by `most` at most in place of a sleep, and returns by how much.
    fn skip(&self, _most: Option<Duration>) -> Option<Duration> {
        None
    }
}

/// What one waiter keeps moving.
pub type Sources<W> = SmallVec<[Arc<dyn Source<W>>; 2]>;

#[derive(Default)]
struct Bells {
    /// Those of the threads that are waiting, each with whether it has been signalled.
    waiting: Vec<(Arc<Bell>, bool)>,
    spare: Vec<Arc<Bell>>,
    /// A signal that no wait has taken yet.
    signalled: bool,
}

/// What the program's own event loop sleeps on.
struct Descriptor {
    poller: Poller,
    bell: Arc<Bell>,
}

/// The waiters of one queue or counter.
pub struct Waiters {
    bells: Mutex<Bells>,
    descriptor: OnceLock<Descriptor>,
    spin_time: Duration,
}

fn new_bell() -> Result<Arc<Bell>> {
    Bell::new().map(Arc::new).map_err(|error| Error::os("making a descriptor to wait on", error))
}

fn enlist_all<W: Copy>(sources: &Sources<W>, wake: W, bell: &Arc<Bell>) -> Option<Duration> {
    sources.iter().filter_map(|source| source.enlist(wake, bell)).min()
}

impl Waiters {
    /// One bell is made now, so that a process that runs out of descriptors can still wait.
    pub fn new(spin_time: Duration) -> Result<Self> {
        let bells = Bells { spare: vec![new_bell()?], ..Bells::default() };
        Ok(Self { bells: Mutex::new(bells), descriptor: OnceLock::new(), spin_time })
    }

    fn bells(&self) -> MutexGuard<'_, Bells> {
        self.bells.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Has every waiter look again.
    pub fn ring(&self) {
        self.bells().waiting.iter().for_each(|(bell, _)| bell.ring());
        self.descriptor.get().inspect(|descriptor| descriptor.bell.ring());
    }

    /// See [`Waitable::signal`](ferrofab_core::Waitable::signal).
    pub fn signal(&self) {
        let mut bells = self.bells();
        bells.signalled = bells.waiting.iter().all(|(_, signalled)| *signalled);
        bells.waiting.iter_mut().for_each(|(_, signalled)| *signalled = true);
        drop(bells);
        self.ring();
    }

    /// Calls `look`, which progresses, until it finds something, the timeout passes or [`signal`](Self::signal) is
    /// called. Within [`interruptible`](crate::interruptible), a signal handler ends it too.
    #[inline]
    pub fn wait<W: Copy, R>(
        &self,
        timeout: Option<Duration>,
        wake: W,
        sources: impl Fn() -> Sources<W>,
        mut look: impl FnMut() -> Option<R>,
    ) -> Result<Option<R>> {
        if let found @ Some(_) = look() {
            return Ok(found);
        }
        // It joins before it spins, since a signal ends a wait that has not slept yet too.
        let Some(bell) = self.join()? else { return Ok(None) };
        let start = Instant::now();
        // In a simulation the timeout runs on its clock, and a spin would find nothing new.
        let skip = |sources: &Sources<W>, most| sources.iter().find_map(|source| source.skip(most));
        let mut skipped = skip(&sources(), Some(Duration::ZERO));
        let mut sleeper = Sleeper::default();
        let outcome = loop {
            let waited = skipped.unwrap_or_else(|| start.elapsed());
            let spinning = skipped.is_none() && waited < self.spin_time;
            if !spinning {
                bell.clear();
            }
            let found = look();
            let left = timeout.map(|timeout| timeout.saturating_sub(waited));
            let signalled = || {
                self.bells().waiting.iter().any(|(each, signalled)| *signalled && Arc::ptr_eq(each, &bell))
            };
            if found.is_some()
                || left == Some(Duration::ZERO)
                || signalled()
                || sleeper.is_interrupted(waited)
            {
                break Ok(found);
            }
            if spinning {
                continue;
            }
            let sources = sources();
            let nap = enlist_all(&sources, wake, &bell).into_iter().chain(left).min();
            skipped = skipped.and_then(|before| Some(before + skip(&sources, nap)?));
            let descriptors = sources.iter().map(|source| source.descriptor()).chain([bell.as_fd()]);
            let slept = if skipped.is_some() { Ok(()) } else { sleeper.sleep(descriptors, nap) };
            sources.iter().for_each(|source| source.dismiss(&bell));
            if let Err(error) = slept {
                break Err(Error::os("sleeping", error));
            }
        };
        let mut bells = self.bells();
        bells.waiting.retain(|(each, _)| !Arc::ptr_eq(each, &bell));
        bells.spare.push(bell);
        outcome
    }

    /// A bell for this thread, or `None` if a signal was waiting.
    fn join(&self) -> Result<Option<Arc<Bell>>> {
        let mut bells = self.bells();
        if std::mem::take(&mut bells.signalled) {
            return Ok(None);
        }
        let bell = bells.spare.pop().map_or_else(new_bell, Ok)?;
        bells.waiting.push((Arc::clone(&bell), false));
        Ok(Some(bell))
    }

    fn external(&self) -> Result<&Descriptor> {
        if let Some(descriptor) = self.descriptor.get() {
            return Ok(descriptor);
        }
        let bell = new_bell()?;
        let poller = Poller::new().and_then(|poller| poller.add(&*bell, 0, Interest::Read).map(|()| poller));
        let poller = poller.map_err(|error| Error::os("making the queue's descriptor", error))?;
        Ok(self.descriptor.get_or_init(|| Descriptor { poller, bell }))
    }

    /// See [`Waitable::descriptor`](ferrofab_core::Waitable::descriptor).
    pub fn descriptor(&self) -> Result<BorrowedFd<'_>> {
        Ok(self.external()?.poller.as_fd())
    }

    /// See [`Waitable::arm`](ferrofab_core::Waitable::arm).
    pub fn arm<W: Copy>(
        &self,
        wake: W,
        sources: impl Fn() -> Sources<W>,
        is_empty: impl Fn() -> bool,
    ) -> Result<bool> {
        let Descriptor { poller, bell } = self.external()?;
        bell.clear();
        let sources = sources();
        for source in &sources {
            source.dismiss(bell);
            source.progress();
            match poller.add(source.descriptor(), 0, Interest::Read) {
                Err(error) if error.kind() != std::io::ErrorKind::AlreadyExists => {
                    return Err(Error::os("arming the queue's descriptor", error));
                }
                _ => {}
            }
        }
        if std::mem::take(&mut self.bells().signalled) || !is_empty() {
            return Ok(false);
        }
        poller.set_timer(enlist_all(&sources, wake, bell));
        // An edge-triggered loop would never hear of what is ready already.
        Ok(!poller.is_ready())
    }

    /// Takes the descriptor's bell out of a domain, before the queue that it waits for goes.
    pub fn disarm<W>(&self, source: &dyn Source<W>) {
        self.descriptor
            .get()
            .filter(|_| !source.is_inherited())
            .inspect(|descriptor| source.dismiss(&descriptor.bell));
    }
}
