//! The job's own endpoint, which carries everything but the program's posts on [`Job::endpoint`](super::Job::endpoint).
//!
//! Any thread that waits moves everything along. One at a time reads the queue, and the others wait for that one.

mod background;
mod calls;
mod directory;
mod entries;
mod notice;
mod operations;
mod outbox;
mod seat;
pub mod tags;
#[cfg(test)]
mod tests;

use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::{Duration, Instant};

use background::Background;
use calls::Calls;
pub use calls::{OwnedCall, check_lengths};
use directory::Directory;
pub use directory::Members;
pub use entries::{Entry, Key, Owner, Party};
use ferrofab::{
    Address, Capabilities, Completion, CompletionQueue, Domain, Endpoint, EndpointConfig, Event, EventQueue,
    Fabric, Result,
};
use ferrofab_os::internal::BiasedLock;
pub use operations::Operations;
use outbox::Outbox;
pub use seat::Hosts;

/// How often a waiting rank looks for lost peers.
const CHECK: Duration = Duration::from_millis(50);
/// The longest sleep while there is a backlog, since no completion tells of room.
const RETRY: Duration = Duration::from_millis(1);
/// The reads that a wait makes before it lets go of the lock, and between two looks at the clock after that.
const READS: usize = 128;
const BATCH: usize = 64;

pub struct Hub {
    pub domain: Arc<dyn Domain>,
    endpoint: Arc<dyn Endpoint>,
    queue: Arc<dyn CompletionQueue>,
    departures: Option<Arc<dyn EventQueue>>,
    /// How long a wait polls before it leaves the rest to the queue's own.
    spin: Duration,
    /// A mutex would wait for the last write to a ring to reach the peer's core.
    state: BiasedLock<State>,
    /// Counts the times that a reader has come back to followers.
    returns: (Mutex<u64>, Condvar),
    /// The least number that no group of this rank has had. It is held while a group is founded.
    pub next_group: Mutex<u32>,
}

pub struct State {
    /// Declared first, so that the endpoint closes before the memory of any call goes.
    pub operations: Operations,
    pub calls: Calls,
    background: Background,
    completions: Vec<Completion>,
    /// A thread waits on the queue without the lock. No other reads it meanwhile, or that one might sleep on.
    has_reader: bool,
    has_followers: bool,
    checked: Instant,
}

pub type Guard<'a> = ferrofab_os::internal::Guard<'a, State>;

/// Ends the process if a wait unwinds, since an operation may still be using memory that its caller has borrowed.
struct NoUnwinding;

impl Drop for NoUnwinding {
    fn drop(&mut self) {
        std::process::abort();
    }
}

/// Runs library code that posts borrowed memory, or waits for it.
#[inline(always)]
pub fn without_unwinding<R>(work: impl FnOnce() -> R) -> R {
    let guard = NoUnwinding;
    let result = work();
    std::mem::forget(guard);
    result
}

impl Hub {
    pub fn open(
        fabric: &dyn Fabric,
        domain: Arc<dyn Domain>,
        size: usize,
        spin: Duration,
    ) -> Result<Arc<Self>> {
        let directory = Directory::new(domain.address_vector()?, size);
        Self::open_on(fabric, domain, directory, spin)
    }

    fn open_on(
        fabric: &dyn Fabric,
        domain: Arc<dyn Domain>,
        directory: Directory,
        spin: Duration,
    ) -> Result<Arc<Self>> {
        let queue = domain.completion_queue()?;
        let has_events = fabric.info().capabilities.contains(Capabilities::PEER_EVENTS);
        let departures = has_events.then(|| fabric.event_queue()).transpose()?;
        let mut config = EndpointConfig::rdm(directory.vector(), &queue);
        config.peer_events.clone_from(&departures);
        let endpoint = domain.endpoint(&config)?;
        let mut operations = Operations::new(Outbox::new(Arc::clone(&endpoint), directory));
        Calls::listen(&mut operations)?;
        let state = BiasedLock::new(State {
            operations,
            calls: Calls::default(),
            background: Background::default(),
            completions: Vec::new(),
            has_reader: false,
            has_followers: false,
            checked: Instant::now(),
        });
        let next_group = Mutex::new(tags::WORLD + 1);
        Ok(Arc::new(Self {
            domain,
            endpoint,
            queue,
            departures,
            spin,
            state,
            returns: Default::default(),
            next_group,
        }))
    }

    pub fn address(&self) -> Result<Address> {
        self.endpoint.address()
    }

    #[inline(always)]
    pub fn lock(&self) -> Guard<'_> {
        self.state.lock()
    }

    /// Moves everything along until `ready` gives something.
    #[inline(always)]
    pub fn wait<R>(&self, ready: impl FnMut(&mut State) -> Option<R>) -> R {
        self.wait_with(self.spin, ready)
    }

    #[inline(always)]
    fn wait_with<R>(&self, usual: Duration, mut ready: impl FnMut(&mut State) -> Option<R>) -> R {
        let mut spin = usual;
        loop {
            let mut guard = self.lock();
            let state = guard.get();
            loop {
                if let Some(result) = ready(state) {
                    return result;
                }
                if state.has_reader || !self.turns(state, READS) {
                    break;
                }
            }
            spin = if self.wait_unlocked(guard, spin) { Duration::ZERO } else { usual };
        }
    }

    /// Moves everything along once, for a caller that does not wait.
    pub fn poll(&self, state: &mut State) {
        if !state.has_reader {
            self.turns(state, 1);
            if state.checked.elapsed() >= CHECK {
                self.check(state);
            }
        }
    }

    /// Reads the queue until something happens, so many times at most. Returns whether anything did.
    fn turns(&self, state: &mut State, most: usize) -> bool {
        (0..most).any(|_| {
            let found = self.queue.read(&mut state.completions, BATCH) > 0;
            (found || state.operations.outbox.has_backlog()) && state.dispatch()
        })
    }

    /// Reads the queue or follows its reader. Returns whether nothing has happened.
    #[inline(never)]
    fn wait_unlocked(&self, mut guard: Guard<'_>, spin: Duration) -> bool {
        let state = guard.get();
        let has_backlog = state.operations.outbox.has_backlog();
        if state.has_reader {
            if has_backlog && !state.has_followers {
                // The reader may have gone to sleep for longer than a backlog allows.
                self.queue.signal();
            }
            state.has_followers = true;
            let returns = self.returns.0.lock().unwrap_or_else(PoisonError::into_inner);
            let before = *returns;
            drop(guard);
            drop(self.returns.1.wait_while(returns, |now| *now == before));
            return false;
        }
        let (spin, sleep) = if has_backlog { (Duration::ZERO, RETRY) } else { (spin, CHECK) };
        let mut completions = std::mem::take(&mut state.completions);
        state.has_reader = true;
        drop(guard);
        let start = Instant::now();
        while start.elapsed() < spin && !(0..READS).any(|_| self.queue.read(&mut completions, BATCH) > 0) {}
        if completions.is_empty() && self.queue.wait(&mut completions, BATCH, Some(sleep)).is_err() {
            // It cannot sleep on the queue, and the operations must still end before their memory goes.
            std::thread::sleep(RETRY);
        }
        let mut guard = self.lock();
        let state = guard.get();
        state.has_reader = false;
        state.completions = completions;
        let idle = !state.dispatch();
        if idle || start.saturating_duration_since(state.checked) >= CHECK {
            self.check(state);
        }
        if std::mem::take(&mut state.has_followers) {
            *self.returns.0.lock().unwrap_or_else(PoisonError::into_inner) += 1;
            self.returns.1.notify_all();
        }
        idle
    }

    /// Looks for lost peers.
    #[cold]
    fn check(&self, state: &mut State) {
        let State { operations, calls, .. } = state;
        while let Some(event) = self.departures.as_ref().and_then(|events| events.read()) {
            if let Event::PeerGone { peer, fault, .. } = event
                && let Some(rank) = operations.outbox.directory.rank(peer)
            {
                operations.outbox.directory.lose(rank, fault);
            }
        }
        let mut awaited = operations.check_receives();
        calls.check_receives(operations, &mut awaited);
        awaited.sort_unstable();
        awaited.dedup();
        awaited.into_iter().for_each(|rank| operations.outbox.probe(rank));
        state.checked = Instant::now();
    }

    /// Closes the endpoint, which ends every operation.
    pub fn close(&self) -> Result<()> {
        // Such a provider may let a peer fill a read after the close.
        if !self.domain.info().capabilities.contains(Capabilities::GIVING_UP) {
            self.wait(|State { operations, .. }| {
                operations.outbox.close();
                (!operations.is_reading()).then_some(())
            });
        }
        self.endpoint.close()
    }
}

impl State {
    /// Returns whether anything has happened.
    #[inline(always)]
    fn dispatch(&mut self) -> bool {
        let Self { operations, calls, completions, .. } = self;
        let found = !completions.is_empty();
        for done in completions.iter_mut() {
            match seat::place_of(done.context) {
                Some(place) => calls.complete(operations, place, done),
                None => operations.complete(done),
            }
        }
        completions.clear();
        while let Some(key) = operations.next_notice() {
            calls.take_notice(operations, key);
        }
        found | (operations.outbox.has_backlog() && self.retry())
    }

    #[cold]
    fn retry(&mut self) -> bool {
        let left = self.operations.outbox.retry();
        for &(context, fate) in &left {
            match (seat::place_of(context), fate) {
                (Some(_), Ok(())) => {}
                (Some(place), Err(fault)) => self.calls.refused(&mut self.operations, place, context, fault),
                (None, _) => self.operations.retried(Key(context), fate),
            }
        }
        !left.is_empty()
    }
}
