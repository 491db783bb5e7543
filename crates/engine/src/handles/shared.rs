//! What the handles of one domain share: the protocol and its transport under one lock, and who is asleep.

use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::sync::{Arc, OnceLock, Weak};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use ferrofab_core::{Error, Result};
use ferrofab_os::Bell;
use ferrofab_os::internal::BiasedLock;

use super::fabric::Network;
use super::waiting::{Source, Wake};
use crate::Transport;
use crate::protocol::State;

struct Sleeper {
    wake: Wake,
    bell: Arc<Bell>,
    /// The deadline that it will wake for by itself.
    deadline: Option<Duration>,
}

struct Core<T> {
    /// Declared first, so that the device stops before any memory is freed.
    transport: T,
    state: State,
    sleepers: Vec<Sleeper>,
}

pub(super) struct Shared<T: Transport> {
    core: std::mem::ManuallyDrop<BiasedLock<Core<T>>>,
    pub(super) network: Arc<Network<T>>,
    descriptor: RawFd,
    process: u32,
    progress_thread: OnceLock<(JoinHandle<()>, Arc<Bell>)>,
}

impl<T: Transport> Core<T> {
    /// Sleepers rely on whoever else enters the domain: nothing may stay held back, the descriptor must be
    /// armed again, and those whose wait is over must be woken.
    #[inline(never)]
    fn attend(&mut self) {
        let idle =
            self.state.prepare_to_sleep(&mut self.transport) & !std::mem::take(&mut self.state.reopened);
        let (state, next) = (&self.state, self.state.next_deadline());
        self.sleepers.retain(|sleeper| {
            let early = next.is_some_and(|next| sleeper.deadline.is_none_or(|own| next < own));
            let sleeps_on = idle && !early && !sleeper.wake.is_due(state);
            if !sleeps_on {
                sleeper.bell.ring();
            }
            sleeps_on
        });
    }
}

impl<T: Transport> Shared<T> {
    pub(super) fn open(network: &Arc<Network<T>>) -> Result<Arc<Self>> {
        let mut transport = (network.open_transport)()?;
        let secret = transport.entropy().map_err(|error| Error::os("reading random bytes", error))?;
        let descriptor = transport.descriptor().as_raw_fd();
        let core =
            Core { transport, state: State::new(network.config.clone(), secret), sleepers: Vec::new() };
        Ok(Arc::new(Self {
            core: std::mem::ManuallyDrop::new(BiasedLock::new(core)),
            network: Arc::clone(network),
            descriptor,
            process: std::process::id(),
            progress_thread: OnceLock::new(),
        }))
    }

    /// Runs `step` under the lock.
    #[inline(always)]
    pub(super) fn enter<R>(&self, step: impl FnOnce(&mut State, &mut T) -> R) -> R {
        let mut guard = self.core.lock();
        let core = guard.get();
        core.state.end_burst();
        let result = step(&mut core.state, &mut core.transport);
        if !core.sleepers.is_empty() {
            core.attend();
        }
        result
    }

    /// Runs an express lane if the lock is this thread's for nothing, and nobody sleeps. Returns whether the
    /// lane took the work.
    #[inline(always)]
    pub(super) fn express(&self, lane: impl FnOnce(&mut State, &mut T) -> bool) -> bool {
        let Some(mut core) = self.core.lock_if_biased() else { return false };
        let Core { transport, state, sleepers } = core.get();
        sleepers.is_empty() && lane(state, transport)
    }

    /// Whether this is a copy in a forked child. Its links are the parent's, so a child only leaks them.
    pub(super) fn is_inherited(&self) -> bool {
        self.process != std::process::id()
    }

    /// As [`enter`](Self::enter), for a destructor.
    pub(super) fn dispose(&self, step: impl FnOnce(&mut State, &mut T)) {
        if !self.is_inherited() {
            self.enter(step);
        }
    }

    pub(super) fn start_progress_thread(self: &Arc<Self>) -> Result<()> {
        let failed = |error| Error::os("starting the progress thread", error);
        let (domain, bell) = (Arc::downgrade(self), Arc::new(Bell::new().map_err(failed)?));
        // The thread must not keep the domain alive while it sleeps, so it has a descriptor of its own.
        let (descriptor, own_bell) =
            (self.descriptor().try_clone_to_owned().map_err(failed)?, Arc::clone(&bell));
        let run = move || {
            use std::os::fd::AsFd;
            while let Some(timeout) = Self::progress_once(&domain, &own_bell) {
                if let Err(error) = ferrofab_os::sleep([descriptor.as_fd(), own_bell.as_fd()], timeout) {
                    return tracing::error!(%error, "the progress thread cannot sleep, and stops");
                }
            }
        };
        let thread = thread::Builder::new().name("ferrofab-progress".into()).spawn(run).map_err(failed)?;
        self.progress_thread.get_or_init(|| (thread, bell));
        Ok(())
    }

    /// Returns how long to sleep, or `None` once the domain is gone.
    fn progress_once(domain: &Weak<Self>, bell: &Arc<Bell>) -> Option<Option<Duration>> {
        // In this order, a ring from the domain's destructor is never lost.
        bell.clear();
        let timeout = domain.upgrade().map(|domain| {
            domain.dismiss(bell);
            domain.progress();
            domain.enlist(Wake::Never, bell)
        });
        timeout.filter(|_| domain.strong_count() > 0)
    }
}

impl<T: Transport> Source<Wake> for Shared<T> {
    fn progress(&self) {
        self.enter(State::progress);
    }

    fn progress_fully(&self) {
        self.enter(|state, transport| {
            // Arming makes the next poll look at everything.
            transport.arm();
            state.progress(transport);
        });
    }

    fn enlist(&self, wake: Wake, bell: &Arc<Bell>) -> Option<Duration> {
        let mut guard = self.core.lock();
        let core = guard.get();
        let deadline = core.state.next_deadline();
        core.sleepers.retain(|sleeper| !Arc::ptr_eq(&sleeper.bell, bell));
        core.sleepers.push(Sleeper { wake, bell: Arc::clone(bell), deadline });
        core.attend();
        if !core.sleepers.last().is_some_and(|sleeper| Arc::ptr_eq(&sleeper.bell, bell)) {
            return Some(Duration::ZERO);
        }
        deadline.map(|deadline| deadline.saturating_sub(core.transport.now()))
    }

    fn skip(&self, most: Option<Duration>) -> Option<Duration> {
        self.core.lock().get().transport.skip(most)
    }

    fn is_inherited(&self) -> bool {
        Self::is_inherited(self)
    }

    fn dismiss(&self, bell: &Arc<Bell>) {
        self.core.lock().get().sleepers.retain(|sleeper| !Arc::ptr_eq(&sleeper.bell, bell));
    }

    fn descriptor(&self) -> BorrowedFd<'_> {
        // SAFETY: a transport keeps its descriptor open for as long as it lives, which is as long as `self`.
        unsafe { BorrowedFd::borrow_raw(self.descriptor) }
    }
}

impl<T: Transport> Drop for Shared<T> {
    fn drop(&mut self) {
        let thread = self.progress_thread.take();
        if self.is_inherited() {
            return std::mem::forget(thread);
        }
        if let Some((thread, bell)) =
            thread.filter(|(thread, _)| thread.thread().id() != thread::current().id())
        {
            bell.ring();
            // A panic there has been reported already.
            let _ = thread.join();
        }
        // SAFETY: this is the only place that drops it, and nothing follows.
        unsafe { std::mem::ManuallyDrop::drop(&mut self.core) };
    }
}
