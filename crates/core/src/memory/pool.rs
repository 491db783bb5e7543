//! Buffers of one size, registered once.

use std::alloc::{self, Layout};
use std::ptr::NonNull;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::{fmt, mem};

use super::block::Block;
use super::{Buffer, Kind, Memory, Registration};
use crate::{Error, ErrorKind, Result};

const PAGE: usize = 4096;
const CACHE_LINE: usize = 64;

/// Registered buffers of one size, from [`Domain::pool`](crate::Domain::pool).
///
/// A buffer returns to its pool when its last piece is dropped. Clones share the buffers.
#[derive(Clone)]
pub struct Pool(Arc<Slab>);

pub(super) struct Slab {
    pub(super) registration: Registration,
    base: NonNull<u8>,
    layout: Layout,
    stride: usize,
    buffer_size: usize,
    blocks: Box<[Block]>,
    free: Mutex<Vec<u32>>,
}

// SAFETY: the bytes are reached only through buffers, each of which has its slot to itself; the free list
// is locked and the blocks are atomic.
unsafe impl Send for Slab {}
// SAFETY: as for `Send`.
unsafe impl Sync for Slab {}

impl Pool {
    /// For providers: allocates `count` zeroed buffers, and has `register` register all of them as one range.
    /// Programs call [`Domain::pool`](crate::Domain::pool).
    ///
    /// # Safety
    ///
    /// `register` returns a registration of the range that it is given, or the default one.
    pub unsafe fn new(
        buffer_size: usize,
        count: usize,
        register: impl FnOnce(*mut u8, usize) -> Result<Registration>,
    ) -> Result<Self> {
        let refuse = |kind, why| Error::new(kind, format!("a pool of {count} x {buffer_size} bytes {why}"));
        if buffer_size == 0 || count == 0 {
            return Err(refuse(ErrorKind::InvalidArgument, "is empty"));
        }
        let shape = || {
            let stride = buffer_size.checked_next_multiple_of(CACHE_LINE)?;
            let layout = Layout::from_size_align(stride.checked_mul(count)?, PAGE).ok()?;
            Some((stride, layout.pad_to_align(), u32::try_from(count).ok()?))
        };
        let (stride, layout, slots) = shape().ok_or_else(|| refuse(ErrorKind::TooLarge, "cannot exist"))?;
        // SAFETY: the size is not zero.
        let base = NonNull::new(unsafe { alloc::alloc_zeroed(layout) })
            .ok_or_else(|| refuse(ErrorKind::Exhausted, "does not fit in memory"))?;
        let registration = register(base.as_ptr(), layout.size())
            // SAFETY: allocated just above with this layout, and not shared.
            .inspect_err(|_| unsafe { alloc::dealloc(base.as_ptr(), layout) })?;
        Ok(Self(Arc::new_cyclic(|slab| Slab {
            registration,
            base,
            layout,
            stride,
            buffer_size,
            blocks: (0..slots).map(|index| Block::pooled(slab.as_ptr(), index)).collect(),
            free: Mutex::new((0..slots).rev().collect()),
        })))
    }

    /// A buffer of length zero, or `None` while all are out.
    pub fn take(&self) -> Option<Buffer> {
        let index = self.0.free().pop()? as usize;
        let block = &self.0.blocks[index];
        block.acquire();
        // `give_back` ends this count.
        mem::forget(Arc::clone(&self.0));
        // SAFETY: `index` is a slot of the allocation.
        let ptr = unsafe { self.0.base.add(index * self.0.stride) };
        Some(Buffer(Memory::new(Kind::Piece, block, ptr, 0, self.0.buffer_size)))
    }

    /// The capacity of each buffer.
    pub fn buffer_size(&self) -> usize {
        self.0.buffer_size
    }

    /// How many buffers can be taken now.
    pub fn available(&self) -> usize {
        self.0.free().len()
    }
}

impl Slab {
    fn free(&self) -> MutexGuard<'_, Vec<u32>> {
        self.free.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// # Safety
    ///
    /// Slot `index` of `this` was taken, and its last piece is gone.
    pub(super) unsafe fn give_back(this: *const Self, index: u32) {
        // SAFETY: this is the count that `take` left.
        let slab = unsafe { Arc::from_raw(this) };
        slab.free().push(index);
    }
}

impl Drop for Slab {
    fn drop(&mut self) {
        // Memory that a device may still reach is leaked.
        if mem::take(&mut self.registration).release() {
            // SAFETY: allocated with this layout, and every buffer is back.
            unsafe { alloc::dealloc(self.base.as_ptr(), self.layout) };
        }
    }
}

impl fmt::Debug for Pool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Pool({} of {} x {} bytes)", self.available(), self.0.blocks.len(), self.buffer_size())
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicBool, Ordering};

    use super::*;

    fn plain(size: usize, count: usize) -> Result<Pool> {
        // SAFETY: the registration is the default one.
        unsafe { Pool::new(size, count, |_, _| Ok(Registration::default())) }
    }

    #[test]
    fn a_buffer_returns_after_its_last_piece() {
        let pool = plain(100, 1).unwrap();
        let mut back = pool.take().unwrap();
        let front = back.split_to(10).freeze();
        let copy = front.clone();
        drop((front, back));
        assert!(pool.take().is_none());
        drop(copy);
        assert_eq!(pool.take().unwrap().capacity(), 100);
    }

    #[test]
    fn the_registration_lasts_as_long_as_any_buffer() {
        static RELEASED: AtomicBool = AtomicBool::new(false);
        let release = || !RELEASED.swap(true, Ordering::Relaxed);
        // SAFETY: no provider ever sees it.
        let pool = unsafe { Pool::new(8, 2, |_, _| Ok(Registration::new(1, 2, 3, release))) }.unwrap();
        let buffer = Memory::from(pool.take().unwrap());
        drop(pool);
        assert_eq!(buffer.destination(0).registration.unwrap().local_key(), 2);
        assert!(!RELEASED.load(Ordering::Relaxed));
        drop(buffer);
        assert!(RELEASED.load(Ordering::Relaxed));
    }

    #[test]
    fn impossible_shapes_are_errors() {
        let kind = |size, count| plain(size, count).unwrap_err().kind();
        assert_eq!(kind(0, 1), ErrorKind::InvalidArgument);
        assert_eq!(kind(usize::MAX / 2, 4), ErrorKind::TooLarge);
    }
}
