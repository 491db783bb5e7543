//! Buffers of one size, registered once.

use std::alloc::{self, Layout};
use std::collections::BTreeMap;
use std::future::poll_fn;
use std::ptr::NonNull;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Poll, Waker};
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
    free: Mutex<Free>,
}

/// The slots that no buffer has. One that comes back goes to the oldest waiter, so `slots` is empty while any waits.
#[derive(Default)]
struct Free {
    slots: Vec<u32>,
    /// By ticket.
    waiters: BTreeMap<u64, Waker>,
    /// The slots that waiters have been given, and have not yet collected.
    given: BTreeMap<u64, u32>,
    last_ticket: u64,
}

/// A task's place in the queue for a slot.
struct Waiter<'a> {
    slab: &'a Slab,
    ticket: Option<u64>,
}

impl Waiter<'_> {
    fn poll(&mut self, waker: &Waker) -> Poll<u32> {
        let mut free = self.slab.free();
        let slot = match self.ticket {
            Some(ticket) => free.given.remove(&ticket),
            None => free.slots.pop(),
        };
        if let Some(index) = slot {
            self.ticket = None;
            return Poll::Ready(index);
        }
        let ticket = *self.ticket.get_or_insert_with(|| {
            free.last_ticket += 1;
            free.last_ticket
        });
        // Dropping a waker can drop a task, and with it a buffer.
        let _replaced = free.waiters.insert(ticket, waker.clone());
        drop(free);
        Poll::Pending
    }
}

impl Drop for Waiter<'_> {
    fn drop(&mut self) {
        let Some(ticket) = self.ticket else { return };
        let mut free = self.slab.free();
        let _waker = free.waiters.remove(&ticket);
        let given = free.given.remove(&ticket);
        drop(free);
        if let Some(index) = given {
            self.slab.release(index);
        }
    }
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
            free: Mutex::new(Free { slots: (0..slots).rev().collect(), ..Free::default() }),
        })))
    }

    /// A buffer of length zero, or `None` while all are out.
    pub fn take(&self) -> Option<Buffer> {
        let index = self.0.free().slots.pop()?;
        Some(self.buffer(index))
    }

    /// Waits for a buffer of length zero, on any executor. Tasks get theirs in the order in which they began to wait.
    ///
    /// It is cancel safe: dropping it loses only its place. The waker is called wherever a buffer is dropped, which may
    /// be inside the library, so it must schedule its task and not run it.
    pub async fn acquire(&self) -> Buffer {
        let mut waiter = Waiter { slab: &self.0, ticket: None };
        self.buffer(poll_fn(|context| waiter.poll(context.waker())).await)
    }

    /// The buffer of a slot that has just left the free list.
    fn buffer(&self, index: u32) -> Buffer {
        let index = index as usize;
        let block = &self.0.blocks[index];
        block.acquire();
        // `give_back` ends this count.
        mem::forget(Arc::clone(&self.0));
        // SAFETY: `index` is a slot of the allocation.
        let ptr = unsafe { self.0.base.add(index * self.0.stride) };
        Buffer(Memory::new(Kind::Piece, block, ptr, 0, self.0.buffer_size))
    }

    /// The capacity of each buffer.
    pub fn buffer_size(&self) -> usize {
        self.0.buffer_size
    }

    /// How many buffers can be taken now.
    pub fn available(&self) -> usize {
        self.0.free().slots.len()
    }
}

impl Slab {
    fn free(&self) -> MutexGuard<'_, Free> {
        self.free.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn release(&self, index: u32) {
        let mut free = self.free();
        let Some((ticket, waker)) = free.waiters.pop_first() else { return free.slots.push(index) };
        free.given.insert(ticket, index);
        drop(free);
        waker.wake();
    }

    /// # Safety
    ///
    /// Slot `index` of `this` was taken, and its last piece is gone.
    pub(super) unsafe fn give_back(this: *const Self, index: u32) {
        // SAFETY: this is the count that `take` left.
        let slab = unsafe { Arc::from_raw(this) };
        slab.release(index);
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
    use std::task::{Context, Wake};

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

    #[derive(Default)]
    struct Woken(AtomicBool);

    impl Wake for Woken {
        fn wake(self: Arc<Self>) {
            self.0.store(true, Ordering::Relaxed);
        }
    }

    #[test]
    fn waiters_are_served_in_turn_and_one_that_leaves_passes_its_buffer_on() {
        let pool = plain(8, 1).unwrap();
        let held = pool.take().unwrap();
        let flags = [(); 4].map(|()| Arc::new(Woken::default()));
        let woken = || flags.each_ref().map(|flag| flag.0.load(Ordering::Relaxed));
        let [early, late, mut third, mut fourth] = flags.each_ref().map(|flag| {
            let mut waiter = Box::pin(pool.acquire());
            assert!(waiter.as_mut().poll(&mut Context::from_waker(&Arc::clone(flag).into())).is_pending());
            waiter
        });
        drop(early);
        drop(held);
        assert_eq!(woken(), [false, true, false, false]);
        assert!(pool.take().is_none());
        drop(late);
        assert_eq!(woken(), [false, true, true, false]);

        let mut context = Context::from_waker(Waker::noop());
        assert!(fourth.as_mut().poll(&mut context).is_pending());
        assert!(third.as_mut().poll(&mut context).is_ready());
        assert!(fourth.as_mut().poll(&mut context).is_ready());
        assert_eq!(pool.available(), 1);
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
