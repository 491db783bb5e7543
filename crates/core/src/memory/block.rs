//! An allocation that several pieces own together, and where it goes after the last.

use std::ptr::NonNull;
use std::sync::atomic::{AtomicUsize, Ordering, fence};

use super::Registration;
use super::pool::Slab;

#[repr(align(8))]
pub(super) struct Block {
    references: AtomicUsize,
    home: Home,
}

enum Home {
    /// The allocation of a `Vec<u8>`. The block itself is boxed.
    Heap { ptr: NonNull<u8>, capacity: usize },
    /// A slot of a pool. The block lives in the slab, and holds a count on it while it is out.
    Pool { slab: *const Slab, index: u32 },
}

impl Block {
    /// A block with one reference.
    ///
    /// # Safety
    ///
    /// `ptr` and `capacity` are those of a `Vec<u8>` that nobody else will free.
    pub(super) unsafe fn adopt(ptr: NonNull<u8>, capacity: usize) -> *const Self {
        Box::into_raw(Box::new(Self { references: AtomicUsize::new(1), home: Home::Heap { ptr, capacity } }))
    }

    /// A block with no reference, for slot `index` of `slab`.
    pub(super) fn pooled(slab: *const Slab, index: u32) -> Self {
        Self { references: AtomicUsize::new(0), home: Home::Pool { slab, index } }
    }

    pub(super) fn is_pooled(&self) -> bool {
        matches!(self.home, Home::Pool { .. })
    }

    #[inline]
    pub(super) fn registration(&self) -> Option<&Registration> {
        match self.home {
            Home::Heap { .. } => None,
            // SAFETY: the block lives in the slab.
            Home::Pool { slab, .. } => Some(unsafe { &(*slab).registration }),
        }
    }

    pub(super) fn acquire(&self) {
        // Leaked clones must not wrap the count round to a use after free.
        if self.references.fetch_add(1, Ordering::Relaxed) > isize::MAX as usize {
            std::process::abort();
        }
    }

    /// # Safety
    ///
    /// The caller holds a reference, and never uses it again.
    pub(super) unsafe fn release(this: *const Self) {
        // SAFETY: the caller's reference keeps the block alive up to here.
        if unsafe { &(*this).references }.fetch_sub(1, Ordering::Release) != 1 {
            return;
        }
        // Pairs with the release above: every other piece's writes come before reuse.
        fence(Ordering::Acquire);
        // SAFETY: that was the last reference, so the block and its bytes are ours to send home.
        unsafe {
            match (*this).home {
                Home::Heap { ptr, capacity } => {
                    drop(Vec::from_raw_parts(ptr.as_ptr(), 0, capacity));
                    drop(Box::from_raw(this.cast_mut()));
                }
                Home::Pool { slab, index } => Slab::give_back(slab, index),
            }
        }
    }
}
