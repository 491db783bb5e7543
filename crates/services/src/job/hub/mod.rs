//! The job's own endpoint, which carries everything but the program's posts on [`Job::endpoint`](super::Job::endpoint).
//!
//! Any thread that waits moves everything along. One at a time reads the queue, and the others wait for that one.

mod background;
mod calls;
mod directory;
mod notice;
mod operations;
mod table;
pub mod tags;
#[cfg(test)]
mod tests;

use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use background::Background;
pub use calls::Arguments;
use calls::Calls;
use directory::Directory;
pub use directory::Members;
use ferrofab::{
    Address, Capabilities, Completion, CompletionQueue, Domain, Endpoint, EndpointConfig, Event, EventQueue,
    Fabric, Result,
};
pub use operations::{Ended, Operations, Owner, Party};
pub use table::Key;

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
    state: Mutex<State>,
    /// Notified when the reader has come back.
    read: Condvar,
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
    followers: usize,
    checked: Instant,
}

pub type Guard<'a> = MutexGuard<'a, State>;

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
        let mut operations = Operations::new(Arc::clone(&endpoint), directory);
        Calls::listen(&mut operations)?;
        let state = Mutex::new(State {
            operations,
            calls: Calls::default(),
            background: Background::default(),
            completions: Vec::new(),
            has_reader: false,
            followers: 0,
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
            read: Condvar::new(),
            next_group,
        }))
    }

    pub fn address(&self) -> Result<Address> {
        self.endpoint.address()
    }

    #[inline]
    pub fn lock(&self) -> Guard<'_> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Moves everything along until `ready` gives something.
    #[inline]
    pub fn wait<'a, R>(&'a self, state: Guard<'a>, ready: impl FnMut(&mut State) -> Option<R>) -> R {
        self.wait_with(state, self.spin, ready)
    }

    /// Waits for the result of `key`, and takes it.
    #[inline]
    pub fn take<'a>(&'a self, state: Guard<'a>, key: Key) -> Ended {
        self.wait(state, |state| state.operations.take(key))
    }

    #[inline]
    fn wait_with<'a, R>(
        &'a self,
        mut state: Guard<'a>,
        spin: Duration,
        mut ready: impl FnMut(&mut State) -> Option<R>,
    ) -> R {
        let mut idle = false;
        loop {
            if let Some(result) = ready(&mut state) {
                return result;
            }
            if state.has_reader {
                state = self.follow(state);
            } else if !idle && (0..READS).any(|_| self.turn(&mut state)) {
                continue;
            } else {
                (state, idle) = self.read_unlocked(state, if idle { Duration::ZERO } else { spin });
            }
        }
    }

    /// Moves everything along once, for a caller that does not wait.
    pub fn poll(&self, state: &mut State) {
        if !state.has_reader {
            self.turn(state);
            if state.checked.elapsed() >= CHECK {
                self.check(state);
            }
        }
    }

    /// Returns whether anything has happened.
    #[inline]
    fn turn(&self, state: &mut State) -> bool {
        let found = self.queue.read(&mut state.completions, BATCH) > 0;
        (found || state.operations.has_backlog()) && state.dispatch()
    }

    #[cold]
    fn follow<'a>(&'a self, mut state: Guard<'a>) -> Guard<'a> {
        if state.operations.has_backlog() && state.followers == 0 {
            // The reader may have gone to sleep for longer than a backlog allows.
            self.queue.signal();
        }
        state.followers += 1;
        state = self.read.wait(state).unwrap_or_else(PoisonError::into_inner);
        state.followers -= 1;
        state
    }

    /// Also returns whether nothing has happened.
    #[inline(never)]
    fn read_unlocked<'a>(&'a self, mut state: Guard<'a>, spin: Duration) -> (Guard<'a>, bool) {
        let (spin, sleep) =
            if state.operations.has_backlog() { (Duration::ZERO, RETRY) } else { (spin, CHECK) };
        let mut completions = std::mem::take(&mut state.completions);
        state.has_reader = true;
        drop(state);
        let start = Instant::now();
        while start.elapsed() < spin && !(0..READS).any(|_| self.queue.read(&mut completions, BATCH) > 0) {}
        if completions.is_empty() && self.queue.wait(&mut completions, BATCH, Some(sleep)).is_err() {
            // It cannot sleep on the queue, and the operations must still end before their memory goes.
            std::thread::sleep(RETRY);
        }
        let mut state = self.lock();
        state.has_reader = false;
        state.completions = completions;
        let idle = !state.dispatch();
        if idle || start.saturating_duration_since(state.checked) >= CHECK {
            self.check(&mut state);
        }
        if state.followers > 0 {
            self.read.notify_all();
        }
        (state, idle)
    }

    /// Looks for lost peers.
    #[cold]
    fn check(&self, state: &mut State) {
        let directory = &mut state.operations.directory;
        while let Some(event) = self.departures.as_ref().and_then(|events| events.read()) {
            if let Event::PeerGone { peer, fault, .. } = event
                && let Some(rank) = directory.rank(peer)
            {
                directory.lose(rank, fault);
            }
        }
        state.operations.check_receives();
        state.dispatch();
        state.checked = Instant::now();
    }

    /// Closes the endpoint, which ends every operation.
    pub fn close(&self) -> Result<()> {
        // Such a provider may let a peer fill a read after the close.
        if !self.domain.info().capabilities.contains(Capabilities::GIVING_UP) {
            let mut state = self.lock();
            state.operations.close();
            self.wait(state, |state| (!state.operations.is_reading()).then_some(()));
        }
        self.endpoint.close()
    }
}

impl State {
    /// Returns whether anything has happened.
    fn dispatch(&mut self) -> bool {
        let found = !self.completions.is_empty();
        self.completions.iter_mut().for_each(|done| self.operations.complete(done));
        self.completions.clear();
        let moved = self.operations.has_backlog() && self.operations.retry();
        self.calls.advance(&mut self.operations);
        found || moved
    }
}
