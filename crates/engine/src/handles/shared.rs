//! What the handles of one domain share: the domain and its transport under one lock, and who is asleep.
//!
//! Whoever enters a domain that has sleepers flushes it, arms it again and wakes those whose wait is over. After the fast
//! path, only the last is needed.

use std::mem::ManuallyDrop;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::sync::{Arc, OnceLock, Weak};
use std::task::Poll;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use ferrofab_core::{Error, Fault, Result};
use ferrofab_os::Bell;
use ferrofab_os::internal::{Alarm, AtExit, BiasedLock, run_deferred, spawn_deaf};

use super::network::Network;
use super::waiting::{Source, Wake};
use crate::Transport;
use crate::domain::Domain;
use crate::names::EndpointKey;

struct Sleeper {
    wake: Wake,
    bell: Arc<Bell>,
    /// The deadline that it will wake for by itself.
    deadline: Option<Duration>,
}

struct Core<T> {
    /// Declared first, so that the device stops before any memory is freed.
    transport: T,
    domain: Domain,
    sleepers: Vec<Sleeper>,
    /// There may be sleepers or triggers.
    watched: bool,
    /// Set while a burst gathers. It flushes the domain if the program makes no further call.
    alarm: Alarm,
}

pub(super) struct Shared<T: Transport> {
    core: ManuallyDrop<BiasedLock<Core<T>>>,
    pub(super) network: Arc<Network<T>>,
    descriptor: RawFd,
    process: u32,
    progress_thread: OnceLock<(JoinHandle<()>, Arc<Bell>)>,
    _at_exit: Option<AtExit>,
}

impl<T: Transport> Core<T> {
    /// Ends a call. It was `fast` if it did nothing but take the fast path of a post.
    #[inline(always)]
    fn leave(&mut self, fast: bool) {
        if self.watched || self.domain.common.agenda.is_gathering() != self.alarm.is_set() {
            self.attend(fast);
        }
    }

    /// Sleepers rely on whoever else enters the domain: nothing that they wait for may stay held back, the descriptor
    /// must be armed again, and those whose wait is over must be woken. After the fast path, it is still armed.
    #[inline(never)]
    fn attend(&mut self, fast: bool) {
        let Self { transport, domain, sleepers, watched, alarm } = self;
        let fast = !(domain.has_triggers() && domain.fire(transport)) && fast;
        let agenda = &domain.common.agenda;
        let awaited =
            agenda.is_gathering() && sleepers.iter().any(|sleeper| !matches!(sleeper.wake, Wake::Never));
        let unchanged = fast && !agenda.is_busy() && !awaited;
        let mut idle = unchanged || sleepers.is_empty() || domain.prepare_to_sleep(transport);
        // Writing completes sends.
        while domain.has_triggers() && !sleepers.is_empty() && domain.fire(transport) {
            idle &= domain.prepare_to_sleep(transport);
        }
        if domain.common.agenda.is_gathering() && !alarm.set() {
            domain.flush(transport);
            idle = false;
        }
        if !domain.common.agenda.is_gathering() {
            alarm.clear();
        }
        let next = domain.next_deadline();
        sleepers.retain(|sleeper| {
            let early = next.is_some_and(|next| sleeper.deadline.is_none_or(|own| next < own));
            let sleeps_on = idle && !early && !sleeper.wake.is_due(&mut domain.common.completions);
            if !sleeps_on {
                sleeper.bell.ring();
            }
            sleeps_on
        });
        *watched = !sleepers.is_empty() || domain.has_triggers();
    }
}

impl<T: Transport> Shared<T> {
    pub(super) fn open(network: &Arc<Network<T>>) -> Result<Arc<Self>> {
        let mut transport = (network.open_transport)()?;
        let seed = transport.entropy().map_err(|error| Error::os("reading random bytes", error))?;
        let descriptor = transport.descriptor().as_raw_fd();
        let is_real = transport.skip(Some(Duration::ZERO)).is_none();
        Ok(Arc::new_cyclic(|this: &Weak<Self>| {
            let later = |step: fn(&Self)| {
                let this = this.clone();
                move || this.upgrade().into_iter().for_each(|shared| step(&shared))
            };
            let alarm = Alarm::new(later(|shared| shared.enter(Domain::flush)));
            let core = Core {
                transport,
                domain: Domain::new(network.config.clone(), seed),
                sleepers: Vec::new(),
                watched: false,
                alarm,
            };
            Self {
                core: ManuallyDrop::new(BiasedLock::new(core)),
                network: Arc::clone(network),
                descriptor,
                process: std::process::id(),
                progress_thread: OnceLock::new(),
                _at_exit: is_real.then(|| AtExit::new(later(Self::exit))),
            }
        }))
    }

    /// Unlike any other call, this attends to no sleeper and runs no `tracing` subscriber.
    fn exit(&self) {
        let mut guard = self.core.lock();
        let Core { domain, transport, .. } = guard.get();
        domain.exit(transport);
    }

    /// Runs `step` under the lock, and then whatever was put off until the lock is free.
    #[inline(never)]
    fn locked<R>(&self, step: impl FnOnce(&mut Core<T>) -> R) -> R {
        let result = step(self.core.lock().get());
        run_deferred();
        result
    }

    /// Runs `step` on the domain.
    #[inline(always)]
    pub(super) fn enter<R>(&self, step: impl FnOnce(&mut Domain, &mut T) -> R) -> R {
        self.locked(move |core| {
            let result = step(&mut core.domain, &mut core.transport);
            core.leave(false);
            result
        })
    }

    /// As [`enter`](Self::enter), for a step that is worth a copy of its own for the thread that has the bias.
    #[inline(always)]
    pub(super) fn enter_often<R>(&self, step: impl FnOnce(&mut Domain, &mut T) -> R) -> R {
        let Some(mut guard) = self.core.lock_if_biased() else { return self.enter(step) };
        let core = guard.get();
        let result = step(&mut core.domain, &mut core.transport);
        core.leave(false);
        drop(guard);
        run_deferred();
        result
    }

    /// Runs a step that may add a trigger.
    pub(super) fn enter_to_trigger<R>(&self, step: impl FnOnce(&mut Domain) -> R) -> R {
        self.locked(|core| {
            let result = step(&mut core.domain);
            core.attend(false);
            result
        })
    }

    /// Runs the fast path of a post, if this thread has the lock for nothing. Returns whether that took the post.
    #[inline(always)]
    pub(super) fn post_if_biased(&self, fast: impl FnOnce(&mut Domain, &mut T) -> bool) -> bool {
        let Some(mut guard) = self.core.lock_if_biased() else { return false };
        let core = guard.get();
        let taken = fast(&mut core.domain, &mut core.transport);
        if taken {
            core.leave(true);
        }
        taken
    }

    /// Runs a post, which says whether it took the fast path.
    pub(super) fn post(
        &self,
        post: impl FnOnce(&mut Domain, &mut T) -> Result<bool, Fault>,
    ) -> Result<(), Fault> {
        self.locked(|core| {
            let posted = post(&mut core.domain, &mut core.transport);
            core.leave(posted == Ok(true));
            posted.map(drop)
        })
    }

    /// Whether this is a copy in a forked child. Its links are the parent's, so a child only leaks them.
    pub(super) fn is_inherited(&self) -> bool {
        self.process != std::process::id()
    }

    /// As [`enter`](Self::enter), for a destructor.
    pub(super) fn dispose(&self, step: impl FnOnce(&mut Domain, &mut T)) {
        if !self.is_inherited() {
            self.enter(step);
        }
    }

    pub(super) fn try_close(&self, endpoint: EndpointKey) -> Poll<Result<()>> {
        if self.is_inherited() {
            return Poll::Ready(Ok(()));
        }
        self.enter(|domain, transport| domain.close(transport, endpoint))
    }

    /// Closes an endpoint, once its links have ended.
    pub(super) fn close(&self, endpoint: EndpointKey) -> Result<()> {
        loop {
            if let Poll::Ready(result) = self.try_close(endpoint) {
                return result;
            }
            // No descriptor says when bytes have arrived, so this sleeps briefly whatever happens.
            let nap = Some(Duration::from_micros(500));
            if self.skip(nap).is_none() {
                let _ = ferrofab_os::sleep([self.descriptor()], nap);
            }
            self.progress_fully();
        }
    }

    /// Closes and forgets an endpoint whose handle is going.
    pub(super) fn destroy(&self, endpoint: EndpointKey) {
        if let Err(error) = self.close(endpoint) {
            tracing::warn!(%error, "an endpoint was dropped");
        }
        self.dispose(|domain, _| domain.remove_endpoint(endpoint));
    }

    pub(super) fn start_progress_thread(self: &Arc<Self>) -> Result<()> {
        let failed = |error| Error::os("starting the progress thread", error);
        let domain = Arc::downgrade(self);
        let bell = Arc::new(Bell::new().map_err(failed)?);
        let own_bell = Arc::clone(&bell);
        // The thread must not keep the domain alive while it sleeps, so it has a descriptor of its own.
        let descriptor = self.descriptor().try_clone_to_owned().map_err(failed)?;
        let run = move || {
            while let Some(timeout) = Self::progress_once(&domain, &own_bell) {
                if let Err(error) = ferrofab_os::sleep([descriptor.as_fd(), own_bell.as_fd()], timeout) {
                    return tracing::error!(%error, "the progress thread cannot sleep, and stops");
                }
            }
        };
        let thread = spawn_deaf("ferrofab-progress", run).map_err(failed)?;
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
        self.enter(Domain::progress);
    }

    fn progress_fully(&self) {
        self.enter(|domain, transport| {
            // Arming makes the next poll look at everything.
            transport.arm();
            domain.progress(transport);
        });
    }

    fn enlist(&self, wake: Wake, bell: &Arc<Bell>) -> Option<Duration> {
        self.locked(|core| {
            let deadline = core.domain.next_deadline();
            core.sleepers.retain(|sleeper| !Arc::ptr_eq(&sleeper.bell, bell));
            core.sleepers.push(Sleeper { wake, bell: Arc::clone(bell), deadline });
            core.attend(false);
            if !core.sleepers.last().is_some_and(|sleeper| Arc::ptr_eq(&sleeper.bell, bell)) {
                return Some(Duration::ZERO);
            }
            deadline.map(|deadline| deadline.saturating_sub(core.transport.now()))
        })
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
        unsafe { ManuallyDrop::drop(&mut self.core) };
        run_deferred();
    }
}
