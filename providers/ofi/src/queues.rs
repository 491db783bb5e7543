//! Completion queues, counters and event queues. They are filled from libfabric's, which each endpoint has to itself.

use std::any::Any;
use std::collections::VecDeque;
use std::os::fd::BorrowedFd;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use ferrofab_core::{
    Completion, CompletionQueue, Counter, Error, ErrorKind, Event, EventQueue, Result, Waitable,
};
use ferrofab_os::internal::{Source, Sources, Waiters};

use crate::domain::{Owner, Shared};
use crate::fabric::Network;
use crate::object::locked;

const SPIN_TIME: Duration = Duration::from_micros(20);

/// The handle behind `handle`, if it is one of this provider's and `belongs`.
pub(crate) fn own<'a, H: Any>(
    handle: &'a dyn Any,
    what: &str,
    belongs: impl Fn(&H) -> bool,
) -> Result<&'a H> {
    let foreign = || Error::new(ErrorKind::InvalidArgument, format!("the {what} belongs elsewhere"));
    handle.downcast_ref().filter(|handle| belongs(handle)).ok_or_else(foreign)
}

/// A value, and those who wait for it to change.
pub(crate) struct Watched<T> {
    value: Mutex<T>,
    waiters: Waiters,
}

impl<T: Default> Watched<T> {
    pub(crate) fn new() -> Result<Arc<Self>> {
        Ok(Arc::new(Self { value: Mutex::default(), waiters: Waiters::new(SPIN_TIME)? }))
    }

    pub(crate) fn change(&self, change: impl FnOnce(&mut T)) {
        change(&mut locked(&self.value));
        self.waiters.ring();
    }
}

/// A queue or a counter of a domain.
pub(crate) struct Handle<T> {
    owner: Arc<Owner>,
    watched: Arc<Watched<T>>,
}

pub(crate) type Completions = VecDeque<Completion>;

#[derive(Default)]
pub(crate) struct Count {
    pub(crate) successes: u64,
    pub(crate) errors: u64,
    errors_seen: u64,
}

impl<T: Default + 'static> Handle<T> {
    pub(crate) fn open(owner: &Arc<Owner>) -> Result<Arc<Self>> {
        Ok(Arc::new(Self { owner: Arc::clone(owner), watched: Watched::new()? }))
    }

    pub(crate) fn of(shared: &Arc<Shared>, handle: &dyn Any, what: &str) -> Result<Arc<Watched<T>>> {
        Ok(Arc::clone(&own::<Self>(handle, what, |it| Arc::ptr_eq(&it.owner.shared, shared))?.watched))
    }

    fn sources(&self) -> Sources<()> {
        self.owner.shared.as_sources()
    }

    fn look<R>(&self, look: impl FnOnce(&mut T) -> R) -> R {
        self.owner.shared.progress();
        look(&mut locked(&self.watched.value))
    }
}

impl<T> Drop for Handle<T> {
    fn drop(&mut self) {
        self.watched.waiters.disarm(&*self.owner.shared);
    }
}

impl Waitable for Handle<Completions> {
    fn signal(&self) {
        self.watched.waiters.signal();
    }

    fn descriptor(&self) -> Result<BorrowedFd<'_>> {
        self.watched.waiters.descriptor()
    }

    fn arm(&self) -> Result<bool> {
        self.watched.waiters.arm((), || self.sources(), || locked(&self.watched.value).is_empty())
    }
}

impl CompletionQueue for Handle<Completions> {
    fn read(&self, into: &mut Vec<Completion>, max: usize) -> usize {
        self.look(|entries| {
            let count = entries.len().min(max);
            into.extend(entries.drain(..count));
            count
        })
    }

    fn wait(&self, into: &mut Vec<Completion>, max: usize, timeout: Option<Duration>) -> Result<usize> {
        if max == 0 {
            return Err(Error::new(ErrorKind::InvalidArgument, "a wait needs room for a completion"));
        }
        let look = || Some(self.read(into, max)).filter(|count| *count > 0);
        Ok(self.watched.waiters.wait(timeout, (), || self.sources(), look)?.unwrap_or(0))
    }
}

impl Counter for Handle<Count> {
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
        self.watched.change(|count| count.successes = count.successes.wrapping_add(amount));
    }

    fn set(&self, value: u64) {
        self.watched.change(|count| count.successes = value);
    }

    fn add_errors(&self, amount: u64) {
        self.watched.change(|count| count.errors = count.errors.wrapping_add(amount));
    }

    fn set_errors(&self, value: u64) {
        self.watched.change(|count| {
            count.errors = value;
            count.errors_seen = count.errors_seen.min(value);
        });
    }

    fn wait(&self, threshold: u64, timeout: Option<Duration>) -> Result<u64> {
        let failed = |errors| Error::new(ErrorKind::CountedError, format!("{errors} so far"));
        let look = || {
            self.look(|count| match count.successes >= threshold {
                true => Some(Ok(count.successes)),
                false => (count.errors != count.errors_seen).then(|| Err(failed(count.errors))),
            })
        };
        let late = || Err(Error::new(ErrorKind::TimedOut, format!("the counter did not reach {threshold}")));
        self.watched.waiters.wait(timeout, (), || self.sources(), look)?.unwrap_or_else(late)
    }
}

/// An event queue, as its listeners and endpoints hold it.
pub(crate) struct Events {
    entries: Arc<Watched<VecDeque<Event>>>,
    sources: Mutex<Vec<Weak<dyn Source<()>>>>,
}

struct EventHandle(Arc<Network>, Arc<Events>);

impl Events {
    pub(crate) fn open(network: &Arc<Network>) -> Result<Arc<dyn EventQueue>> {
        let events = Self { entries: Watched::new()?, sources: Mutex::default() };
        Ok(Arc::new(EventHandle(Arc::clone(network), events.into())))
    }

    pub(crate) fn of(network: &Arc<Network>, handle: &Arc<dyn EventQueue>) -> Result<Arc<Self>> {
        Ok(Arc::clone(&own::<EventHandle>(&**handle, "event queue", |it| Arc::ptr_eq(&it.0, network))?.1))
    }

    pub(crate) fn push(&self, event: Event) {
        self.entries.change(|entries| entries.push_back(event));
    }

    /// Has reads progress `source`. Domains go before listeners, so that a connection is reported before a request.
    pub(crate) fn serve(&self, source: Weak<dyn Source<()>>, is_domain: bool) {
        let mut sources = locked(&self.sources);
        sources.retain(|each| each.strong_count() > 0 && !each.ptr_eq(&source));
        let place = if is_domain { 0 } else { sources.len() };
        sources.insert(place, source);
        self.entries.waiters.ring();
    }

    fn sources(&self) -> Sources<()> {
        locked(&self.sources).iter().filter_map(Weak::upgrade).collect()
    }
}

impl Drop for EventHandle {
    fn drop(&mut self) {
        self.1.sources().iter().for_each(|source| self.1.entries.waiters.disarm(&**source));
    }
}

impl Waitable for EventHandle {
    fn signal(&self) {
        self.1.entries.waiters.signal();
    }

    fn descriptor(&self) -> Result<BorrowedFd<'_>> {
        self.1.entries.waiters.descriptor()
    }

    fn arm(&self) -> Result<bool> {
        self.1.entries.waiters.arm((), || self.1.sources(), || locked(&self.1.entries.value).is_empty())
    }
}

impl EventQueue for EventHandle {
    fn read(&self) -> Option<Event> {
        self.1.sources().iter().for_each(|source| source.progress_fully());
        locked(&self.1.entries.value).pop_front()
    }

    fn wait(&self, timeout: Option<Duration>) -> Result<Option<Event>> {
        self.1.entries.waiters.wait(timeout, (), || self.1.sources(), || self.read())
    }

    fn write(&self, context: u64, data: &[u8]) {
        self.1.push(Event::user(context, data.to_vec()));
    }
}

impl Watched<()> {
    /// Keeps `shared` moving until [`stop`](Self::stop).
    pub(crate) fn run(&self, shared: &Arc<Shared>) {
        let look = || {
            shared.progress();
            None::<()>
        };
        if let Err(error) = self.waiters.wait(None, (), || shared.as_sources(), look) {
            tracing::error!(%error, "the progress thread has stopped");
        }
    }

    pub(crate) fn stop(&self) {
        self.waiters.signal();
    }
}
