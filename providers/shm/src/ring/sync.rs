//! The ring's atomics: the real ones, or loom's, where a test can leave out one fence at a time.

/// The four fences of the sleep protocol.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Fence {
    AfterWriting,
    BeforeReaderSleeps,
    AfterReading,
    BeforeWriterSleeps,
}

#[cfg(not(all(test, loom)))]
mod real {
    pub(in crate::ring) use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};

    #[repr(transparent)]
    pub(in crate::ring) struct UnsafeCell<T>(std::cell::UnsafeCell<T>);

    impl<T> UnsafeCell<T> {
        #[inline(always)]
        pub(in crate::ring) fn with(&self, read: impl FnOnce(*const T)) {
            read(self.0.get());
        }

        #[inline(always)]
        pub(in crate::ring) fn with_mut(&self, write: impl FnOnce(*mut T)) {
            write(self.0.get());
        }
    }

    #[inline(always)]
    pub(in crate::ring) fn fence(_: super::Fence) {
        std::sync::atomic::fence(Ordering::SeqCst);
    }

    #[inline(always)]
    pub(in crate::ring) fn compiler_fence() {
        std::sync::atomic::compiler_fence(Ordering::SeqCst);
    }

    #[inline(always)]
    pub(in crate::ring) fn release() -> Ordering {
        Ordering::Release
    }
}
#[cfg(not(all(test, loom)))]
pub(super) use real::*;

#[cfg(all(test, loom))]
mod modelled {
    use std::cell::Cell;

    pub(in crate::ring) use loom::cell::UnsafeCell;
    pub(in crate::ring) use loom::sync::atomic::{AtomicU32, AtomicU64, Ordering};

    use super::Fence;

    // loom runs all of a model's threads on the test's own.
    std::thread_local! {
        pub(in crate::ring) static OMITTED: Cell<Option<Fence>> = const { Cell::new(None) };
        pub(in crate::ring) static BARRIER: Cell<bool> = const { Cell::new(false) };
        pub(in crate::ring) static RELEASE: Cell<Ordering> = const { Cell::new(Ordering::Release) };
    }

    pub(in crate::ring) fn fence(which: Fence) {
        if OMITTED.get() != Some(which) {
            loom::sync::atomic::fence(Ordering::SeqCst);
        }
    }

    /// Where a model has a barrier, it turns this into a real fence.
    pub(in crate::ring) fn compiler_fence() {
        if BARRIER.get() {
            loom::sync::atomic::fence(Ordering::SeqCst);
        }
    }

    pub(in crate::ring) fn release() -> Ordering {
        RELEASE.get()
    }
}
#[cfg(all(test, loom))]
pub(super) use modelled::*;
