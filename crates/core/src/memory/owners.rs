//! A program's own owners of memory, which go into an operation and come back without a copy.

use std::alloc;
use std::any::Any;
use std::mem::ManuallyDrop;
use std::ptr::{self, NonNull};

use bytemuck::Pod;

use super::block::Block;
use super::{KIND_BITS, Kind, Memory};

/// A `Vec`'s memory keeps the alignment of its elements where other kinds keep a pointer.
const ALIGNMENT_SHIFT: u32 = KIND_BITS.count_ones();

impl Memory {
    /// The bytes of a `Vec` of any plain type, such as `f64`. [`into_vec`](Self::into_vec) gives it back.
    #[inline]
    pub fn from_vec<T: Pod>(vec: Vec<T>) -> Self {
        let mut vec = ManuallyDrop::new(vec);
        let ptr = NonNull::new(vec.as_mut_ptr()).unwrap_or(NonNull::dangling()).cast();
        let alignment =
            ptr::without_provenance::<Block>((align_of::<T>().ilog2() as usize) << ALIGNMENT_SHIFT);
        Self::new(Kind::Vec, alignment, ptr, size_of_val(&vec[..]), vec.capacity() * size_of::<T>())
    }

    /// The `Vec` that this was made of, with the length that a receive left. It is an error, which gives the memory
    /// back, if it was made of no `Vec` or is a view (see [`into_whole`](Self::into_whole)), if the elements had another
    /// alignment, or if the bytes are no whole number of `T`.
    #[inline]
    pub fn into_vec<T: Pod>(self) -> Result<Vec<T>, Memory> {
        let size = size_of::<T>();
        let whole = size > 0 && self.len.is_multiple_of(size) && self.capacity.is_multiple_of(size);
        if !(whole && self.is(Kind::Vec) && self.allocation().align() == align_of::<T>()) {
            return Err(self);
        }
        let parts = ManuallyDrop::new(self);
        // SAFETY: the allocation has the size and alignment of so many `T`, for which any initialised bytes will do,
        // and nobody else frees it.
        Ok(unsafe { Vec::from_raw_parts(parts.as_ptr().cast(), parts.len / size, parts.capacity / size) })
    }

    /// The allocation of memory that was made of a `Vec`.
    #[inline]
    pub(super) fn allocation(&self) -> alloc::Layout {
        let align = 1 << (self.owner.addr() >> ALIGNMENT_SHIFT);
        alloc::Layout::from_size_align(self.capacity, align).expect("the layout of a `Vec`")
    }

    /// The bytes of any owner, such as `Bytes` or a mapped file, to be read only, as a
    /// [`SharedBuffer`](crate::SharedBuffer)'s are. [`into_owner`](Self::into_owner) gives it back.
    ///
    /// A domain may drop the owner under its lock, so a destructor that calls into that domain would wait for ever.
    pub fn from_owner<O: AsRef<[u8]> + Send + 'static>(owner: O) -> Self {
        let (block, bytes) = Block::keep(owner);
        Self::new(Kind::Shared, block, bytes.cast(), bytes.len(), bytes.len())
    }

    /// The owner that this was made of. It is an error, which gives the memory back, if that had another type, or
    /// clones of its shared buffer are left.
    pub fn into_owner<O: Any>(self) -> Result<O, Memory> {
        if !self.block().is_some_and(Block::is_last_of::<O>) {
            return Err(self);
        }
        // SAFETY: this held the last reference, to a block with such an owner, and its destructor will not run.
        Ok(unsafe { Block::into_owner(ManuallyDrop::new(self).owner()) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_typed_vec_comes_back_without_a_copy_and_only_as_what_fits() {
        let vec = vec![1.5_f64, 2.5, 3.5];
        let ptr = vec.as_ptr();
        let memory = Memory::from_vec(vec).into_vec::<u8>().unwrap_err().into_vec::<[u64; 2]>().unwrap_err();
        assert_eq!(memory.len(), 24);
        let back = memory.into_vec::<f64>().unwrap();
        assert_eq!((back.as_ptr(), &back[..]), (ptr, &[1.5, 2.5, 3.5][..]));
        assert_eq!(Memory::from_vec(Vec::<u32>::new()).into_vec::<u32>().unwrap(), []);
        assert!(Memory::from_vec(vec![(); 3]).into_vec::<()>().is_err());
    }

    /// Miri checks that each is freed as it was allocated.
    #[test]
    fn a_typed_vec_can_be_cut_shared_and_copied_as_bytes() {
        let words = || Memory::from_vec(vec![u32::from_ne_bytes(*b"abcd"); 2]);
        let mut back = words().into_buffer().unwrap();
        assert_eq!((&back.split_to(3)[..], &back.freeze()[..]), (&b"abc"[..], &b"dabcd"[..]));
        assert_eq!(words().into_buffer().unwrap().into_vec(), b"abcdabcd");
        drop(words());
    }

    #[test]
    fn an_owner_comes_back_once_no_clone_is_left() {
        let shared = Memory::from_owner(*b"inline").into_shared().unwrap();
        let memory = Memory::from(shared.clone()).into_owner::<[u8; 6]>().unwrap_err();
        assert_eq!(&shared.slice(2..)[..], b"line");
        drop(shared);
        assert_eq!(memory.into_owner::<String>().unwrap_err().into_owner::<[u8; 6]>().unwrap(), *b"inline");
        assert_eq!(Memory::from_owner(String::from("text")).as_slice(), Some(&b"text"[..]));
    }
}
