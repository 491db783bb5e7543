//! Closing endpoints on another thread, so that a drop never keeps an executor waiting for a peer.
//!
//! A process ends without waiting for its threads, which would lose the sends that are still leaving. So a thread that
//! ends waits for the closes that it handed over, and the main thread for all. glibc runs the thread-local destructors of
//! the thread that calls `exit`, and returning from `main` is such a call.

use std::cell::Cell;
use std::collections::{BTreeMap, VecDeque};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::thread::{self, ThreadId};

use ferrofab_core::{Capabilities, Info};
use ferrofab_os::internal::spawn_deaf;

use super::endpoint::Raw;

fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Whether the provider has a `try_close` of its own. The default one blocks.
pub(super) fn closes_stepwise(info: &Info) -> bool {
    info.capabilities.contains(Capabilities::GIVING_UP)
}

/// For ferrofab's own services: drops an endpoint of the provider that `info` describes, without blocking.
pub fn close_in_background(endpoint: Arc<Raw>, info: &Info) {
    Closer::new().dispose(endpoint, info);
}

/// A close that has been handed over.
struct Handover {
    process: u32,
    by: ThreadId,
    finished: OnceLock<()>,
}

static UNFINISHED: Mutex<BTreeMap<u64, Arc<Handover>>> = Mutex::new(BTreeMap::new());
static LAST_NUMBER: AtomicU64 = AtomicU64::new(0);

/// Makes its thread's end wait for closes.
struct AtThreadEnd {
    thread: ThreadId,
    is_main: bool,
    /// A forked child has a copy of all this, and none of the threads.
    process: Cell<u32>,
}

thread_local!(static AT_THREAD_END: AtThreadEnd = AtThreadEnd {
    thread: thread::current().id(),
    is_main: thread::current().name() == Some("main"),
    process: Cell::new(0),
});

impl AtThreadEnd {
    /// Gives the calling thread one, and names that thread. `None` if it is ending already.
    fn install() -> Option<ThreadId> {
        let install = |this: &Self| {
            this.process.set(std::process::id());
            this.thread
        };
        AT_THREAD_END.try_with(install).ok()
    }
}

impl Drop for AtThreadEnd {
    fn drop(&mut self) {
        let process = std::process::id();
        if self.process.get() != process {
            return;
        }
        let is_ours =
            |each: &&Arc<Handover>| each.process == process && (self.is_main || each.by == self.thread);
        let ours: Vec<_> = locked(&UNFINISHED).values().filter(is_ours).cloned().collect();
        for handover in ours {
            handover.finished.wait();
        }
    }
}

#[derive(Default)]
struct Jobs {
    waiting: VecDeque<Box<dyn FnOnce() + Send>>,
    has_thread: bool,
}

/// Closes the endpoints of one domain, on a thread that lasts only while there are any.
///
/// It takes them one at a time. That delays none, because each has started to close, and waiting for one progresses all.
pub(super) struct Closer(Arc<Mutex<Jobs>>);

impl Closer {
    pub(super) fn new() -> Self {
        // The main thread often opens what other threads drop.
        AtThreadEnd::install();
        Self(Arc::default())
    }

    /// Drops a reference to an endpoint. If it is the last, the address is free on return, as after any drop.
    pub(super) fn dispose(&self, endpoint: Arc<Raw>, info: &Info) {
        let is_last = Arc::strong_count(&endpoint) == 1;
        if is_last && !(closes_stepwise(info) && endpoint.try_close().is_ready()) {
            self.run(move || drop(endpoint));
        }
    }

    /// Runs `close` on the closing thread. With no thread to be had, it runs here, since blocking is better than loss.
    pub(super) fn run(&self, close: impl FnOnce() + Send + 'static) {
        let Some(by) = AtThreadEnd::install() else { return close() };
        let number = LAST_NUMBER.fetch_add(1, Ordering::Relaxed);
        let handover = Arc::new(Handover { process: std::process::id(), by, finished: OnceLock::new() });
        locked(&UNFINISHED).insert(number, Arc::clone(&handover));

        let mut jobs = locked(&self.0);
        jobs.waiting.push_back(Box::new(move || {
            // A panic has been reported already, and must not keep other threads from ending.
            let _ = catch_unwind(AssertUnwindSafe(close));
            locked(&UNFINISHED).remove(&number);
            let _ = handover.finished.set(());
        }));
        let had_thread = std::mem::replace(&mut jobs.has_thread, true);
        drop(jobs);
        let for_thread = Self(Arc::clone(&self.0));
        if !had_thread && spawn_deaf("ferrofab-close", move || for_thread.work()).is_err() {
            self.work();
        }
    }

    fn work(&self) {
        loop {
            let mut jobs = locked(&self.0);
            let Some(job) = jobs.waiting.pop_front() else { return jobs.has_thread = false };
            drop(jobs);
            job();
        }
    }
}
