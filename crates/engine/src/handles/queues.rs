//! Completion queues and counters.
//!
//! A read exchanges vectors with its caller when it can, and copies nothing. The plug-in writes C's entries from the same
//! queue, under the same lock.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use ferrofab_core::{Completion, CompletionQueue, Counter, Error, ErrorKind, InPlaceQueue, Result, Waitable};
use ferrofab_os::Bell;

use super::own;
use super::shared::Shared;
use super::waiting::{Source, Sources, Waiters, Wake};
use super::yielding::Yielding;
use crate::Transport;
use crate::completions::{Counter as Count, Queue};
use crate::slab::Id;

fn only<T: Transport>(shared: &Arc<Shared<T>>) -> Sources {
    [Arc::clone(shared) as Arc<dyn Source<Wake>>].into_iter().collect()
}

pub(super) struct QueueHandle<T: Transport> {
    shared: Arc<Shared<T>>,
    id: Id<Queue>,
    waiters: Waiters,
    yielding: Yielding,
}

impl<T: Transport> QueueHandle<T> {
    pub(super) fn open(shared: &Arc<Shared<T>>) -> Result<Self> {
        let waiters = Waiters::new(shared.network.config.spin_time)?;
        Ok(Self {
            shared: Arc::clone(shared),
            id: shared.enter(|domain, _| domain.common.completions.open_queue()),
            yielding: Yielding::new(shared.network.config.yield_after),
            waiters,
        })
    }

    /// Progresses, and lets `read` take up to `max` entries.
    #[inline(always)]
    fn read_with(&self, max: usize, read: impl FnOnce(&mut Queue) -> usize) -> usize {
        self.shared.enter_often(
            #[inline(always)]
            move |domain, transport| domain.read_queue(transport, self.id, max, read),
        )
    }

    #[inline(never)]
    fn take(&self, into: &mut Vec<Completion>, max: usize) -> usize {
        self.read_with(max, |queue| queue.take(into, max))
    }

    fn with<R>(&self, step: impl FnOnce(&mut Queue) -> R) -> R {
        self.shared.enter(|domain, _| step(domain.common.completions.queue(self.id)))
    }

    fn wait_for(&self, timeout: Option<Duration>, mut look: impl FnMut() -> usize) -> Result<usize> {
        let look = || Some(look()).filter(|count| *count > 0);
        Ok(self.waiters.wait(timeout, Wake::Entries(self.id), || only(&self.shared), look)?.unwrap_or(0))
    }

    pub(super) fn id_in(shared: &Arc<Shared<T>>, queue: &Arc<dyn CompletionQueue>) -> Result<Id<Queue>> {
        Ok(own::<Self>(&**queue, "completion queue", |queue| Arc::ptr_eq(&queue.shared, shared))?.id)
    }
}

impl<T: Transport> Waitable for QueueHandle<T> {
    fn signal(&self) {
        self.waiters.signal();
    }

    fn descriptor(&self) -> Result<BorrowedFd<'_>> {
        self.waiters.descriptor()
    }

    fn arm(&self) -> Result<bool> {
        let is_empty = || self.with(|queue| queue.is_empty());
        self.waiters.arm(Wake::Entries(self.id), || only(&self.shared), is_empty)
    }
}

impl<T: Transport> CompletionQueue for QueueHandle<T> {
    fn read(&self, into: &mut Vec<Completion>, max: usize) -> usize {
        let count = self.take(into, max);
        self.yielding.after_read(count > 0);
        count
    }

    fn wait(&self, into: &mut Vec<Completion>, max: usize, timeout: Option<Duration>) -> Result<usize> {
        if max == 0 {
            return Err(Error::new(ErrorKind::InvalidArgument, "cannot wait for at most 0 completions"));
        }
        self.wait_for(timeout, || self.take(into, max))
    }

    fn in_place(self: Arc<Self>) -> Option<Arc<dyn InPlaceQueue>> {
        Some(self)
    }
}

impl<T: Transport> InPlaceQueue for QueueHandle<T> {
    #[inline(never)]
    fn consume(&self, reader: &mut dyn FnMut(u64, &mut [Completion]) -> usize) {
        let count = self.read_with(usize::MAX, |queue| queue.consume(reader));
        self.yielding.after_read(count > 0);
    }

    fn wait_for_entry(&self, timeout: Option<Duration>) -> Result<()> {
        self.wait_for(timeout, || self.read_with(usize::MAX, |_| 1)).map(drop)
    }

    fn write(&self, entry: Completion) {
        self.with(|queue| queue.write(entry));
    }
}

impl<T: Transport> Drop for QueueHandle<T> {
    fn drop(&mut self) {
        if !self.shared.is_inherited() {
            self.waiters.disarm(&*self.shared);
            drop(self.shared.enter(|domain, _| domain.common.completions.close_queue(self.id)));
        }
    }
}

pub(super) struct CounterHandle<T: Transport> {
    shared: Arc<Shared<T>>,
    id: Id<Count>,
    waiters: Waiters,
    bell: OnceLock<Arc<Bell>>,
}

impl<T: Transport> CounterHandle<T> {
    pub(super) fn open(shared: &Arc<Shared<T>>) -> Result<Self> {
        let waiters = Waiters::new(shared.network.config.spin_time)?;
        Ok(Self {
            shared: Arc::clone(shared),
            id: shared.enter(|domain, _| domain.common.completions.open_counter()),
            waiters,
            bell: OnceLock::new(),
        })
    }

    pub(super) fn id_in(shared: &Arc<Shared<T>>, counter: &Arc<dyn Counter>) -> Result<Id<Count>> {
        Ok(own::<Self>(&**counter, "counter", |counter| Arc::ptr_eq(&counter.shared, shared))?.id)
    }

    fn change(&self, step: impl FnOnce(&mut Count)) {
        self.shared.enter(|domain, _| step(domain.common.completions.counter(self.id)));
    }

    fn look<R>(&self, step: impl FnOnce(&mut Count) -> R) -> R {
        self.shared.enter(|domain, transport| {
            domain.progress(transport);
            step(domain.common.completions.counter(self.id))
        })
    }
}

impl<T: Transport> Counter for CounterHandle<T> {
    fn read(&self) -> u64 {
        self.look(|count| count.successes)
    }

    fn errors(&self) -> u64 {
        self.look(|count| {
            count.errors_seen = count.errors;
            count.errors
        })
    }

    fn add(&self, amount: u64) {
        self.change(|count| count.successes = count.successes.wrapping_add(amount));
    }

    fn set(&self, value: u64) {
        self.change(|count| count.successes = value);
    }

    fn add_errors(&self, amount: u64) {
        self.change(|count| count.errors = count.errors.wrapping_add(amount));
    }

    fn set_errors(&self, value: u64) {
        self.change(|count| {
            count.errors = value;
            count.errors_seen = count.errors_seen.min(value);
        });
    }

    fn wait(&self, threshold: u64, timeout: Option<Duration>) -> Result<u64> {
        let look = || {
            self.look(|count| match count {
                Count { successes, .. } if *successes >= threshold => Some(Ok(*successes)),
                Count { errors, errors_seen, .. } if errors != errors_seen => Some(Err(*errors)),
                _ => None,
            })
        };
        match self.waiters.wait(timeout, Wake::Reached(self.id, threshold), || only(&self.shared), look)? {
            Some(Ok(successes)) => Ok(successes),
            Some(Err(errors)) => Err(Error::new(ErrorKind::CountedError, format!("{errors} so far"))
                .advise("the completion queue has the causes")),
            None => Err(Error::new(ErrorKind::TimedOut, format!("the counter did not reach {threshold}"))),
        }
    }

    fn descriptor(&self) -> Result<BorrowedFd<'_>> {
        self.waiters.descriptor()
    }

    fn arm(&self, threshold: u64) -> Result<bool> {
        let wake = Wake::Reached(self.id, threshold);
        let is_short = || self.shared.enter(|domain, _| !wake.is_due(&mut domain.common.completions));
        self.waiters.arm(wake, || only(&self.shared), is_short)
    }

    fn bell(&self) -> Result<BorrowedFd<'_>> {
        if let Some(bell) = self.bell.get() {
            return Ok(bell.as_fd());
        }
        let bell = Bell::new().map_err(|error| Error::os("making the counter's descriptor", error))?;
        Ok(self.bell.get_or_init(|| Arc::new(bell)).as_fd())
    }

    fn ring_at(&self, threshold: u64) {
        if let Some(bell) = self.bell.get() {
            bell.clear();
            self.shared.enlist(Wake::Reached(self.id, threshold), bell);
        }
    }
}

impl<T: Transport> Drop for CounterHandle<T> {
    fn drop(&mut self) {
        if !self.shared.is_inherited() {
            self.bell.get().into_iter().for_each(|bell| self.shared.dismiss(bell));
            self.waiters.disarm(&*self.shared);
            self.shared.enter(|domain, _| domain.close_counter(self.id));
        }
    }
}
