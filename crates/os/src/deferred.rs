//! Work that must not run under a domain's lock, such as calling a `tracing` subscriber, which may block for long or
//! call the library itself.

use std::cell::RefCell;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

thread_local!(static DEFERRED: RefCell<Vec<Box<dyn FnOnce()>>> = const { RefCell::new(Vec::new()) });

/// The threads that have some. In a shared library, looking at a thread-local costs a call.
static THREADS: AtomicUsize = AtomicUsize::new(0);

/// Has `work` run when this thread next leaves a domain. A thread that is ending drops it.
pub fn after_unlock(work: impl FnOnce() + 'static) {
    let _ = DEFERRED.try_with(|deferred| {
        let mut deferred = deferred.borrow_mut();
        THREADS.fetch_add(deferred.is_empty().into(), Relaxed);
        deferred.push(Box::new(work));
    });
}

/// Runs what this thread has put off. It holds no domain's lock.
#[inline(always)]
pub fn run_deferred() {
    #[cold]
    fn run() {
        let all = DEFERRED.try_with(RefCell::take).unwrap_or_default();
        THREADS.fetch_sub((!all.is_empty()).into(), Relaxed);
        all.into_iter().for_each(|work| work());
    }
    if THREADS.load(Relaxed) > 0 {
        run();
    }
}
