//! Owned buffers: one writer, or many readers.

use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut, RangeBounds};
use std::{fmt, slice};

use super::block::Block;
use super::{Kind, Memory};

/// Bytes with one owner and a fixed capacity, from a [`Pool`](crate::Pool) or a `Vec<u8>`.
///
/// It moves into an operation and comes back in the completion, so nothing can touch it in flight.
pub struct Buffer(pub(super) Memory);

impl Buffer {
    /// The most bytes that it can hold.
    #[inline]
    pub fn capacity(&self) -> usize {
        self.0.capacity
    }

    /// Sets the length. New bytes are zero, except in a pool's buffer, which keeps what it last held.
    ///
    /// # Panics
    ///
    /// If `len` is past the capacity.
    #[inline]
    pub fn resize(&mut self, len: usize) {
        assert!(len <= self.capacity(), "{len} bytes do not fit a buffer of {}", self.capacity());
        if len > self.0.len && !self.0.block().is_some_and(Block::is_pooled) {
            // SAFETY: the range is inside the capacity, which this buffer alone owns.
            unsafe { self.0.ptr.add(self.0.len).write_bytes(0, len - self.0.len) };
        }
        self.0.len = len;
    }

    /// Sets the length to zero.
    #[inline]
    pub fn clear(&mut self) {
        self.0.len = 0;
    }

    /// Appends `bytes`.
    ///
    /// # Panics
    ///
    /// If they do not fit the capacity.
    #[inline]
    pub fn extend_from_slice(&mut self, bytes: &[u8]) {
        let room = self.capacity() - self.0.len;
        assert!(bytes.len() <= room, "{} bytes do not fit the {room} left in the buffer", bytes.len());
        // SAFETY: they fit, and `&mut self` means that `bytes` is elsewhere.
        unsafe { self.0.as_ptr().add(self.0.len).copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
        self.0.len += bytes.len();
    }

    /// Splits off the first `at` bytes of the capacity without a copy.
    ///
    /// # Panics
    ///
    /// If `at` is past the capacity.
    #[must_use]
    pub fn split_to(&mut self, at: usize) -> Buffer {
        Buffer(self.0.split_to(at))
    }

    /// Gives up writing, so that many sends can read the bytes at once.
    pub fn freeze(mut self) -> SharedBuffer {
        self.0.share_allocation();
        let piece = ManuallyDrop::new(self.0);
        SharedBuffer(Memory::new(Kind::Shared, piece.owner::<Block>(), piece.ptr, piece.len, piece.len))
    }

    /// The contents as a `Vec`: the original one if this is all of it, and otherwise a copy.
    pub fn into_vec(self) -> Vec<u8> {
        self.0.into_vec().unwrap_or_else(|memory| Self(memory).to_vec())
    }
}

impl Deref for Buffer {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: the buffer owns `len` initialised bytes.
        unsafe { slice::from_raw_parts(self.0.as_ptr(), self.0.len) }
    }
}

impl DerefMut for Buffer {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: the buffer alone owns `len` initialised bytes.
        unsafe { slice::from_raw_parts_mut(self.0.as_ptr(), self.0.len) }
    }
}

impl AsRef<[u8]> for Buffer {
    #[inline]
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl From<Vec<u8>> for Buffer {
    #[inline]
    fn from(vec: Vec<u8>) -> Self {
        Self(vec.into())
    }
}

impl From<Buffer> for Memory {
    #[inline]
    fn from(buffer: Buffer) -> Self {
        buffer.0
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// Immutable bytes that clone without a copy, for sending to many peers. See [`Buffer::freeze`].
pub struct SharedBuffer(pub(super) Memory);

impl SharedBuffer {
    /// A part of the bytes, without a copy.
    ///
    /// # Panics
    ///
    /// If `range` is not inside them.
    #[must_use]
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Self {
        let part = &self[(range.start_bound().cloned(), range.end_bound().cloned())];
        if let Some(block) = self.0.block() {
            block.acquire();
        }
        let ptr = self.0.ptr.with_addr(std::ptr::NonNull::from(part).addr());
        Self(Memory { ptr, len: part.len(), capacity: part.len(), owner: self.0.owner })
    }
}

impl Clone for SharedBuffer {
    fn clone(&self) -> Self {
        self.slice(..)
    }
}

impl Deref for SharedBuffer {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: the block keeps `len` initialised bytes alive, and nobody writes them.
        unsafe { slice::from_raw_parts(self.0.as_ptr(), self.0.len) }
    }
}

impl AsRef<[u8]> for SharedBuffer {
    #[inline]
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl From<Vec<u8>> for SharedBuffer {
    fn from(vec: Vec<u8>) -> Self {
        Buffer::from(vec).freeze()
    }
}

impl From<SharedBuffer> for Memory {
    #[inline]
    fn from(buffer: SharedBuffer) -> Self {
        buffer.0
    }
}

impl fmt::Debug for SharedBuffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_vec_comes_back_without_a_copy() {
        let vec = vec![1, 2, 3];
        let ptr = vec.as_ptr();
        let back = Memory::from(vec).into_buffer().unwrap().into_vec();
        assert_eq!((back.as_ptr(), &back[..]), (ptr, &[1, 2, 3][..]));
    }

    #[test]
    fn pieces_are_disjoint_and_outlive_each_other() {
        let mut back = Buffer::from(Vec::with_capacity(8));
        back.extend_from_slice(b"abcde");
        let mut front = back.split_to(2);
        front.fill(b'x');
        back.resize(4);
        assert_eq!((&front[..], &back[..], back.capacity()), (&b"xx"[..], &b"cde\0"[..], 6));
        drop(front);
        assert_eq!(&back.freeze().slice(1..3)[..], b"de");
    }
}
