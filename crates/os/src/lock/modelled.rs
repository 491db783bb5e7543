//! loom's stand-in for `system.rs`, where a test can leave out either fence.
//!
//! `membarrier` makes a full fence of the owner's compiler fence whenever that matters, so both are full
//! fences here.

use std::cell::Cell;
use std::sync::atomic::Ordering;

pub(super) use loom::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize};
pub(super) use loom::sync::{Mutex, MutexGuard};
pub(super) use loom::thread::yield_now;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Fence {
    Owner,
    Revoker,
}

// loom runs all of a model's threads on the test's own, so they share these.
std::thread_local! {
    pub(super) static OMITTED: Cell<Option<Fence>> = const { Cell::new(None) };
    static THREADS: Cell<usize> = const { Cell::new(0) };
}

pub(super) struct UnsafeCell<T>(loom::cell::UnsafeCell<T>);

impl<T> From<T> for UnsafeCell<T> {
    fn from(value: T) -> Self {
        Self(loom::cell::UnsafeCell::new(value))
    }
}

impl<T> UnsafeCell<T> {
    /// Counts as a write, so loom fails unless every earlier call happened before this one.
    pub(super) fn get(&self) -> *mut T {
        self.0.with_mut(|value| value)
    }
}

pub(super) fn this_thread() -> usize {
    loom::thread_local!(static NUMBER: usize = {
        THREADS.set(THREADS.get() + 1);
        THREADS.get()
    });
    NUMBER.with(|number| *number)
}

pub(super) fn can_revoke() -> bool {
    true
}

pub(super) fn compiler_fence(order: Ordering) {
    if OMITTED.get() != Some(Fence::Owner) {
        loom::sync::atomic::fence(order);
    }
}

pub(super) fn fence_every_thread() {
    if OMITTED.get() != Some(Fence::Revoker) {
        loom::sync::atomic::fence(Ordering::SeqCst);
    }
}
