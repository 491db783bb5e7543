//! An allocation that several pieces own together, and where it goes after the last.

use std::alloc;
use std::any::{Any, TypeId};
use std::panic::{AssertUnwindSafe, catch_unwind};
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
    /// The allocation of a `Vec`. The block itself is boxed.
    Heap { ptr: NonNull<u8>, layout: alloc::Layout },
    /// A boxed owner of the program's, which stays borrowed until the end. The block itself is boxed.
    Owner { owner: *mut (dyn Any + Send), of: TypeId },
    /// A slot of a pool. The block lives in the slab, and holds a count on it while it is out.
    Pool { slab: *const Slab, index: u32 },
}

/// # Safety
///
/// `ptr` and `layout` are those of a `Vec` that nobody else will free.
pub(super) unsafe fn free(ptr: NonNull<u8>, layout: alloc::Layout) {
    if layout.size() > 0 {
        // SAFETY: a `Vec` with a capacity has it from the global allocator.
        unsafe { alloc::dealloc(ptr.as_ptr(), layout) };
    }
}

impl Block {
    /// A block with one reference.
    ///
    /// # Safety
    ///
    /// As for [`free`].
    pub(super) unsafe fn adopt(ptr: NonNull<u8>, layout: alloc::Layout) -> *const Self {
        Box::into_raw(Box::new(Self { references: AtomicUsize::new(1), home: Home::Heap { ptr, layout } }))
    }

    /// A block with one reference, and the owner's bytes, which last as long.
    pub(super) fn keep<O: AsRef<[u8]> + Send + 'static>(owner: O) -> (*const Self, NonNull<[u8]>) {
        let owner = Box::into_raw(Box::new(owner));
        // SAFETY: it stays in its box, untouched, until the last reference has gone.
        let bytes = NonNull::from(unsafe { &*owner }.as_ref());
        let home = Home::Owner { owner, of: TypeId::of::<O>() };
        (Box::into_raw(Box::new(Self { references: AtomicUsize::new(1), home })), bytes)
    }

    /// Whether it keeps an `O`, and has one reference.
    pub(super) fn is_last_of<O: Any>(&self) -> bool {
        matches!(self.home, Home::Owner { of, .. } if of == TypeId::of::<O>())
            && self.references.load(Ordering::Acquire) == 1
    }

    /// # Safety
    ///
    /// It [`is_last_of`](Self::is_last_of) an `O`, and the caller gives up that reference.
    pub(super) unsafe fn into_owner<O>(this: *const Self) -> O {
        // SAFETY: both boxes are the caller's now, and the owner is an `O`.
        unsafe {
            let Home::Owner { owner, .. } = Box::from_raw(this.cast_mut()).home else {
                unreachable!("checked")
            };
            *Box::from_raw(owner.cast::<O>())
        }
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
            Home::Heap { .. } | Home::Owner { .. } => None,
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
                Home::Heap { ptr, layout } => {
                    free(ptr, layout);
                    drop(Box::from_raw(this.cast_mut()));
                }
                Home::Owner { owner, .. } => {
                    drop(Box::from_raw(this.cast_mut()));
                    // The program's destructor must not unwind through a provider that is half way through a step.
                    std::mem::forget(catch_unwind(AssertUnwindSafe(|| drop(Box::from_raw(owner)))));
                }
                Home::Pool { slab, index } => Slab::give_back(slab, index),
            }
        }
    }
}
