//! The memory that operations read and write, and who owns it meanwhile.

mod block;
mod buffer;
mod contents;
mod layout;
mod owners;
mod pool;
mod registration;
mod view;

use std::mem::ManuallyDrop;
use std::ptr::{self, NonNull};
use std::{fmt, slice};

use block::Block;
pub use buffer::{Buffer, SharedBuffer};
pub use contents::Contents;
pub use layout::Layout;
pub use pool::Pool;
pub use registration::Registration;
use view::View;

/// What an operation is given, and gives back in its completion.
///
/// Make one with `into()` from a `Vec<u8>`, a [`Buffer`] or a [`SharedBuffer`], by collecting several of
/// those for scatter and gather, or with [`from_vec`](Self::from_vec), [`from_owner`](Self::from_owner),
/// [`with_layout`](Self::with_layout) or [`raw`](Self::raw). A send takes its [`len`](Self::len). A receive
/// fills up to its [`capacity`](Self::capacity) and sets its length.
pub struct Memory {
    ptr: NonNull<u8>,
    len: usize,
    capacity: usize,
    /// A [`Kind`] in the low bits of a pointer, whose target that kind names.
    owner: *const (),
}

#[derive(Clone, Copy, PartialEq, Eq, Debug)]
#[repr(usize)]
enum Kind {
    /// The caller's. The pointer is null or a [`Registration`].
    Raw,
    /// The parts of a `Vec`. In place of a pointer, it has their alignment.
    Vec,
    /// A range of a [`Block`] that nobody else can reach.
    Piece,
    /// A range of a [`Block`] that nobody writes.
    Shared,
    /// The pointer is a `Box<Vec<Memory>>` without lists in it.
    List,
    /// The pointer is a `Box<View>`.
    View,
}

const KIND_BITS: usize = 7;

// SAFETY: each kind owns its bytes or shares them immutably, blocks count references atomically, and the
// caller of `raw` vouches for the rest.
unsafe impl Send for Memory {}
// SAFETY: no safe call writes through `&Memory`. Whoever writes through its pointer answers for that.
unsafe impl Sync for Memory {}

/// For providers: one contiguous range of a [`Memory`].
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Segment<'a> {
    /// The first byte.
    pub ptr: *mut u8,
    /// The number of bytes.
    pub len: usize,
    /// A registration that covers the range.
    pub registration: Option<&'a Registration>,
}

impl Memory {
    #[inline]
    fn new<T>(kind: Kind, owner: *const T, ptr: NonNull<u8>, len: usize, capacity: usize) -> Self {
        const { assert!(align_of::<T>() > KIND_BITS) };
        Self { ptr, len, capacity, owner: owner.cast::<()>().map_addr(|addr| addr | kind as usize) }
    }

    #[inline]
    fn is(&self, kind: Kind) -> bool {
        self.owner.addr() & KIND_BITS == kind as usize
    }

    #[inline]
    fn owner<T>(&self) -> *const T {
        self.owner.map_addr(|addr| addr & !KIND_BITS).cast()
    }

    #[inline]
    fn block(&self) -> Option<&Block> {
        // SAFETY: these two kinds hold a reference to their block.
        (self.is(Kind::Piece) || self.is(Kind::Shared)).then(|| unsafe { &*self.owner::<Block>() })
    }

    #[inline]
    fn list(&self) -> Option<&Vec<Memory>> {
        // SAFETY: a list owns the box.
        self.is(Kind::List).then(|| unsafe { &*self.owner::<Vec<Memory>>() })
    }

    /// No memory: an empty message, or a receive for one.
    #[inline]
    pub fn empty() -> Self {
        Self::new(Kind::Raw, ptr::null::<Registration>(), NonNull::dangling(), 0, 0)
    }

    /// The caller's own `len` bytes at `ptr`: the raw layer, for C and for other allocators.
    ///
    /// # Safety
    ///
    /// From each post of the result until that operation completes, or what holds it is closed:
    /// - the range stays alive and in place;
    /// - if the operation reads the range, it is initialised and nothing else writes it;
    /// - if the operation writes the range, it is writable and nothing but other operations touches it.
    ///
    /// What holds it is its window or its endpoint. But a receive on a shared context is held by the context, even
    /// if it was posted through an endpoint, until the context and all its endpoints are dropped. The caller trusts
    /// whatever implements those traits to let go by then.
    ///
    /// `registration` covers the range. It stays alive and in place for as long as the range must, and for any
    /// call of [`source`](Self::source) or [`destination`](Self::destination) on the result or its pieces.
    ///
    /// On the provider `ofi`, a window's range also outlives the transfers that peers have begun on it, and the
    /// range of a read that `close` cancels is never freed, since libfabric may let the peer fill it later.
    #[inline]
    pub unsafe fn raw(ptr: *mut u8, len: usize, registration: Option<&Registration>) -> Self {
        let registration = registration.map_or(ptr::null(), ptr::from_ref);
        Self::new(Kind::Raw, registration, NonNull::new(ptr).unwrap_or(NonNull::dangling()), len, len)
    }

    /// The bytes that a send takes, or that a receive left.
    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether the length is zero.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The bytes that a receive can fill.
    #[inline]
    pub fn capacity(&self) -> usize {
        self.capacity
    }

    /// The contents, unless the memory is raw, a list or a view.
    #[inline]
    pub fn as_slice(&self) -> Option<&[u8]> {
        let owned = !self.is(Kind::Raw) && self.is_contiguous();
        // SAFETY: the owned kinds keep `len` bytes initialised, and `&self` excludes a writer.
        owned.then(|| unsafe { slice::from_raw_parts(self.ptr.as_ptr(), self.len) })
    }

    /// The buffer, if the memory was made from a [`Buffer`] or a `Vec<u8>`.
    #[inline]
    pub fn into_buffer(self) -> Option<Buffer> {
        (self.is(Kind::Vec) || self.is(Kind::Piece)).then(|| Buffer(self))
    }

    /// The shared buffer, if the memory was made from one.
    #[inline]
    pub fn into_shared(self) -> Option<SharedBuffer> {
        self.is(Kind::Shared).then(|| SharedBuffer(self))
    }

    /// The parts that were collected into this, or else this alone.
    pub fn into_parts(self) -> Vec<Memory> {
        if !self.is(Kind::List) {
            return vec![self];
        }
        // SAFETY: a list owns the box, and its destructor will not run.
        *unsafe { Box::from_raw(ManuallyDrop::new(self).owner::<Vec<Memory>>().cast_mut()) }
    }

    /// The parts that were collected into this, or else this alone.
    #[inline]
    pub fn parts(&self) -> &[Memory] {
        self.list().map_or(slice::from_ref(self), Vec::as_slice)
    }
}

/// What providers need to move the bytes.
impl Memory {
    /// The first byte. It dangles for a list.
    #[inline]
    pub fn as_ptr(&self) -> *mut u8 {
        self.ptr.as_ptr()
    }

    /// Whether this is one range, which starts at [`as_ptr`](Self::as_ptr).
    #[inline]
    pub fn is_contiguous(&self) -> bool {
        self.owner.addr() & KIND_BITS < Kind::List as usize
    }

    /// The ranges that hold its bytes: its parts, and of a view the whole.
    fn wholes(&self) -> impl Iterator<Item = &Memory> {
        self.parts().iter().map(|part| part.view().map_or(part, |view| &view.whole))
    }

    /// Whether every part is the caller's own.
    pub fn is_raw(&self) -> bool {
        self.wholes().all(|part| part.is(Kind::Raw))
    }

    /// Gives up memory that a device may still reach. The caller's own cannot be kept from reuse, so that ends the process.
    #[doc(hidden)]
    #[cold]
    pub fn leak(self) {
        if self.wholes().any(|part| part.is(Kind::Raw) && part.capacity() > 0) {
            eprintln!("ferrofab: a device would not let go of memory that the program has only lent");
            std::process::abort();
        }
        std::mem::forget(self);
    }

    /// Whether an operation may write it.
    #[inline]
    pub fn is_writable(&self) -> bool {
        match self.is_contiguous() {
            true => !self.is(Kind::Shared),
            false => self.wholes().all(|part| !part.is(Kind::Shared)),
        }
    }

    /// Whether it finds its way home without a completion: it is raw, shared or from a pool.
    pub fn is_disposable(&self) -> bool {
        let pooled = |part: &Memory| part.block().is_some_and(Block::is_pooled);
        self.wholes().all(|part| part.is(Kind::Raw) || part.is(Kind::Shared) || pooled(part))
    }

    /// The range to read that starts `offset` bytes into the contents. It is empty at the end.
    #[inline]
    pub fn source(&self, offset: usize) -> Segment<'_> {
        self.segment(offset, Self::len)
    }

    /// The range to write that starts `offset` bytes into the capacity. It is empty at the end.
    #[inline]
    pub fn destination(&self, offset: usize) -> Segment<'_> {
        self.segment(offset, Self::capacity)
    }

    #[inline]
    fn segment(&self, mut offset: usize, extent: impl Fn(&Self) -> usize) -> Segment<'_> {
        for part in self.parts() {
            if offset < extent(part) {
                let left = extent(part) - offset;
                let (whole, (place, room)) = match part.view() {
                    Some(view) => (&view.whole, view.layout.locate(offset)),
                    None => (part, (offset, left)),
                };
                let ptr = part.as_ptr().wrapping_add(place);
                return Segment { ptr, len: room.min(left), registration: whole.registration() };
            }
            offset -= extent(part);
        }
        Segment { ptr: NonNull::dangling().as_ptr(), len: 0, registration: None }
    }

    #[inline]
    fn registration(&self) -> Option<&Registration> {
        if self.is(Kind::Raw) {
            // SAFETY: the pointer is null, or the caller of `raw` keeps it alive while providers look.
            return unsafe { self.owner::<Registration>().as_ref() };
        }
        self.block().and_then(Block::registration)
    }

    /// Records that an operation wrote the first `len` bytes of the capacity.
    ///
    /// # Safety
    ///
    /// It did.
    #[inline]
    pub unsafe fn set_filled(&mut self, len: usize) {
        debug_assert!(len <= self.capacity);
        self.len = len;
        if self.is(Kind::List) {
            let mut left = len;
            // SAFETY: a list owns the box, and `&mut self` makes the access unique.
            for part in unsafe { &mut *self.owner::<Vec<Memory>>().cast_mut() } {
                part.len = left.min(part.capacity);
                left -= part.len;
            }
        }
    }

    /// Splits off the first `at` bytes of the capacity without a copy.
    ///
    /// # Panics
    ///
    /// If `at` is past the capacity, or this is a list or a view.
    #[must_use]
    pub fn split_to(&mut self, at: usize) -> Memory {
        assert!(at <= self.capacity && self.is_contiguous(), "cannot split {self:?} at {at}");
        self.share_allocation();
        if let Some(block) = self.block() {
            block.acquire();
        }
        let front = Self { ptr: self.ptr, len: self.len.min(at), capacity: at, owner: self.owner };
        self.ptr = self.ptr.map_addr(|addr| addr.saturating_add(at));
        self.len -= front.len;
        self.capacity -= at;
        front
    }

    /// Moves a `Vec`'s allocation into a block, so that several pieces can own it.
    fn share_allocation(&mut self) {
        if self.is(Kind::Vec) {
            // SAFETY: these are the parts of a `Vec`, and changing the kind gives up owning them.
            let block = unsafe { Block::adopt(self.ptr, self.allocation()) };
            self.owner = block.cast::<()>().map_addr(|addr| addr | Kind::Piece as usize);
        }
    }

    #[inline(never)]
    fn release(&mut self) {
        if self.is(Kind::Vec) {
            // SAFETY: these are the parts of a `Vec`, owned by this value alone.
            unsafe { block::free(self.ptr, self.allocation()) };
        } else if self.is(Kind::View) {
            // SAFETY: a view owns the box.
            drop(unsafe { Box::from_raw(self.owner::<View>().cast_mut()) });
        } else if self.is(Kind::List) {
            // SAFETY: a list owns the box.
            drop(unsafe { Box::from_raw(self.owner::<Vec<Memory>>().cast_mut()) });
        } else {
            // SAFETY: the other owned kinds hold one reference, which ends here.
            unsafe { Block::release(self.owner()) };
        }
    }
}

impl Drop for Memory {
    #[inline]
    fn drop(&mut self) {
        if !self.is(Kind::Raw) {
            self.release();
        }
    }
}

impl Default for Memory {
    #[inline]
    fn default() -> Self {
        Self::empty()
    }
}

impl From<Vec<u8>> for Memory {
    #[inline]
    fn from(vec: Vec<u8>) -> Self {
        Self::from_vec(vec)
    }
}

/// A list for scatter and gather. Post the returned list again to avoid allocating a new one.
impl<M: Into<Memory>> FromIterator<M> for Memory {
    fn from_iter<I: IntoIterator<Item = M>>(items: I) -> Self {
        let mut parts: Vec<Memory> = Vec::new();
        for item in items.into_iter().map(Into::<Memory>::into) {
            if item.is_contiguous() { parts.push(item) } else { parts.extend(item.into_parts()) }
        }
        let total = |extent: fn(&Self) -> usize| parts.iter().map(extent).fold(0, usize::saturating_add);
        let (len, capacity) = (total(Self::len), total(Self::capacity));
        Self::new(Kind::List, Box::into_raw(Box::new(parts)), NonNull::dangling(), len, capacity)
    }
}

impl fmt::Debug for Memory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kinds = [Kind::Raw, Kind::Vec, Kind::Piece, Kind::Shared, Kind::List, Kind::View];
        write!(f, "{:?}({} of {} bytes)", kinds[self.owner.addr() & KIND_BITS], self.len, self.capacity)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_is_read_by_length_and_written_by_capacity() {
        let mut first = Vec::with_capacity(4);
        first.push(1);
        let mut list: Memory = [first, vec![], vec![2, 3]].into_iter().collect();
        assert_eq!((list.len(), list.capacity()), (3, 6));
        assert_eq!([0, 1, 2, 3].map(|at| list.source(at).len), [1, 2, 1, 0]);
        assert_eq!([0, 3, 4, 6].map(|at| list.destination(at).len), [4, 1, 2, 0]);

        // SAFETY: the first part has four bytes of capacity, and the last is initialised.
        unsafe {
            list.destination(0).ptr.write_bytes(9, 4);
            list.set_filled(5);
        }
        let parts = list.into_parts();
        let contents: Vec<_> = parts.iter().map(|part| part.as_slice().unwrap()).collect();
        assert_eq!(contents, [&[9, 9, 9, 9][..], &[], &[2]]);
    }

    #[test]
    fn a_shared_buffer_comes_back_as_one_and_never_as_writable() {
        let shared = SharedBuffer::from(vec![1, 2]);
        assert_eq!(Memory::from(shared.clone()).into_shared().as_deref(), Some(&[1, 2][..]));
        assert!(
            Memory::from(shared).into_buffer().is_none() && Memory::from(vec![1]).into_shared().is_none()
        );
    }

    #[test]
    fn one_shared_part_makes_a_list_read_only() {
        let shared = Buffer::from(vec![1]).freeze();
        let inner: Memory = [shared].into_iter().collect();
        let list: Memory = [vec![2].into(), inner].into_iter().collect();
        assert_eq!(list.parts().len(), 2);
        assert!(!list.is_writable() && !list.is_disposable());
    }
}
