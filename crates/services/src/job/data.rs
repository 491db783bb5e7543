//! The memory that typed operations take: borrowed slices, owners, and strided views of either.
//!
//! A borrowed slice becomes raw memory, and is made again from that once its operation has ended.
#![allow(unsafe_code)]

use std::fmt;
use std::marker::PhantomData;
use std::slice::{from_raw_parts, from_raw_parts_mut};

use ferrofab::{Error, ErrorKind, Layout, Memory, Pod, Result};

/// What a send or a put reads, in place. Only its bytes travel, so nothing checks that both sides have one type.
///
/// | kind | types |
/// |---|---|
/// | Borrowed | `&[T]`, `&[T; N]` and `&Vec<T>`, and the same with `&mut` |
/// | Owned | `Vec<T>`, and [`Memory`] for any other owner, such as by [`Memory::from_owner`] |
/// | Strided | [`Strided`] of any of those, and [`Column`] |
pub trait Data: sealed::Lend<Self::Returned> {
    /// The type of its elements.
    type Item: Pod;
    /// What an operation gives back: the same, but a slice for a borrowed `Vec`.
    type Returned;
}

/// What a receive or a get writes, in place: any [`Data`] but a shared borrow.
///
/// A receive fills an owned `Vec` or [`Memory`] up to its capacity, and sets its length. A borrowed `Vec` is only its slice.
pub trait DataMut: Data {}

pub(super) mod sealed {
    use ferrofab::Memory;

    pub trait Lend<Returned>: Sized {
        /// # Safety
        ///
        /// No operation has the result after a borrow in `Self` has ended, or writes it unless `Self` is `DataMut`.
        unsafe fn lend(self) -> Memory;

        /// # Safety
        ///
        /// `memory` came from `lend` on this type, and no operation has it.
        unsafe fn restore(memory: Memory) -> Option<Returned>;
    }
}
use sealed::Lend;

/// Implements the traits for a borrow. `$parts` gives its first element and its length.
macro_rules! borrowed {
    ([$($generics:tt)*] $ty:ty => $returned:ty, |$this:ident| $parts:expr, |$first:ident, $len:pat_param| $restore:expr) => {
        impl<$($generics)*> Data for $ty {
            type Item = T;
            type Returned = $returned;
        }

        impl<$($generics)*> Lend<$returned> for $ty {
            #[inline]
            unsafe fn lend(self) -> Memory {
                let $this = self;
                let (first, len): (*const T, usize) = $parts;
                // SAFETY: the borrow keeps others away for as long as the caller needs, and any bytes are a valid `T`.
                unsafe { Memory::raw(first.cast_mut().cast(), len * size_of::<T>(), None) }
            }

            #[inline]
            unsafe fn restore(memory: Memory) -> Option<$returned> {
                let ($first, $len) = (memory.as_ptr().cast::<T>(), elements::<T>(memory.capacity()));
                // SAFETY: this is the range that was borrowed, and the borrow has had no other use.
                Some(unsafe { $restore })
            }
        }
    };
}

borrowed!(['a, T: Pod] &'a [T] => &'a [T], |it| (it.as_ptr(), it.len()), |at, len| from_raw_parts(at, len));
borrowed!(['a, T: Pod] &'a Vec<T> => &'a [T], |it| (it.as_ptr(), it.len()), |at, len| from_raw_parts(at, len));
borrowed!(['a, T: Pod, const N: usize] &'a [T; N] => Self, |it| (it.as_ptr(), N), |at, _| &*at.cast());
borrowed!(['a, T: Pod] &'a mut [T] => Self, |it| (it.as_mut_ptr(), it.len()), |at, len| from_raw_parts_mut(at, len));
borrowed!(
    ['a, T: Pod] &'a mut Vec<T> => &'a mut [T], |it| (it.as_mut_ptr(), it.len()), |at, len| from_raw_parts_mut(at, len)
);
borrowed!(['a, T: Pod, const N: usize] &'a mut [T; N] => Self, |it| (it.as_mut_ptr(), N), |at, _| &mut *at.cast());
impl<T: Pod> DataMut for &mut Vec<T> {}
impl<T: Pod> DataMut for &mut [T] {}
impl<T: Pod, const N: usize> DataMut for &mut [T; N] {}

/// The whole elements in so many bytes.
#[inline]
pub(super) fn elements<T>(bytes: usize) -> usize {
    const { assert!(size_of::<T>() > 0, "an element must have at least one byte") };
    bytes / size_of::<T>()
}

impl<T: Pod> Data for Vec<T> {
    type Item = T;
    type Returned = Self;
}

impl<T: Pod> DataMut for Vec<T> {}

impl<T: Pod> Lend<Self> for Vec<T> {
    #[inline]
    unsafe fn lend(self) -> Memory {
        Memory::from_vec(self)
    }

    #[inline]
    unsafe fn restore(memory: Memory) -> Option<Self> {
        memory.into_vec().ok()
    }
}

impl Data for Memory {
    type Item = u8;
    type Returned = Self;
}

/// The post refuses memory that is read-only.
impl DataMut for Memory {}

impl Lend<Self> for Memory {
    #[inline]
    unsafe fn lend(self) -> Memory {
        self
    }

    #[inline]
    unsafe fn restore(memory: Memory) -> Option<Self> {
        Some(memory)
    }
}

/// Some blocks of `D`, which travel as one message or one RMA operation. The other side may have any layout.
///
/// Lengths, strides and offsets count elements.
pub struct Strided<D> {
    view: Memory,
    whole: PhantomData<D>,
}

/// So many elements as bytes. What overflows is past the end of any memory, and is refused as that.
pub(super) fn bytes<T>(elements: usize) -> usize {
    elements.saturating_mul(size_of::<T>())
}

impl<D: Data> Strided<D> {
    /// `count` blocks of `block` elements, of which one starts every `stride` elements.
    pub fn new(data: D, count: usize, block: usize, stride: usize) -> Result<Self> {
        Self::with(data, &Layout::strided(count, bytes::<D::Item>(block), bytes::<D::Item>(stride)))
    }

    /// A block of `block` elements at each of `offsets`, in that order.
    pub fn blocks(data: D, block: usize, offsets: impl IntoIterator<Item = usize>) -> Result<Self> {
        Self::with(data, &Layout::blocks(bytes::<D::Item>(block), offsets.into_iter().map(bytes::<D::Item>)))
    }

    fn with(data: D, layout: &Layout) -> Result<Self> {
        // SAFETY: the result has the borrows of `D`, and only `lend` gives the view to an operation.
        Ok(Self { view: unsafe { data.lend() }.with_layout(layout)?, whole: PhantomData })
    }

    /// What it was made from.
    pub fn into_inner(self) -> D::Returned {
        // SAFETY: the view is of what `with` was given.
        unsafe { D::restore(self.view.into_whole()) }.expect("a view leaves its memory as it was")
    }
}

impl<D: Data> Data for Strided<D> {
    type Item = D::Item;
    type Returned = Self;
}

impl<D: DataMut> DataMut for Strided<D> {}

impl<D> Lend<Self> for Strided<D> {
    unsafe fn lend(self) -> Memory {
        self.view
    }

    unsafe fn restore(view: Memory) -> Option<Self> {
        Some(Self { view, whole: PhantomData })
    }
}

/// One column of a row-major matrix. Unlike a [`Strided`], several can be in flight from one matrix, in both directions.
pub struct Column<'a, T> {
    view: Memory,
    matrix: PhantomData<&'a mut [T]>,
}

impl<'a, T: Pod> Column<'a, T> {
    /// The `columns` of a matrix whose rows have `width` elements. None may be named twice.
    pub fn split<const N: usize>(
        matrix: &'a mut [T],
        width: usize,
        columns: [usize; N],
    ) -> Result<[Self; N]> {
        let invalid = |why| Err(Error::new(ErrorKind::InvalidArgument, why));
        let (len, first) = (matrix.len(), matrix.as_mut_ptr());
        if width == 0 || !len.is_multiple_of(width) {
            return invalid(format!("{len} elements are not whole rows of {width}"));
        }
        let layout = Layout::strided(len / width, size_of::<T>(), bytes::<T>(width));
        let mut views = [(); N].map(|()| Memory::empty());
        for (index, column) in columns.into_iter().enumerate() {
            if column >= width || columns[..index].contains(&column) {
                return invalid(format!("column {column} is named twice, or is not one of {width}"));
            }
            let rest = bytes::<T>(len.saturating_sub(column));
            // SAFETY: the result has the borrow, and an operation touches only the blocks of its view, which no other has.
            views[index] =
                unsafe { Memory::raw(first.wrapping_add(column).cast(), rest, None) }.with_layout(&layout)?;
        }
        Ok(views.map(|view| Self { view, matrix: PhantomData }))
    }
}

impl<T: Pod> Data for Column<'_, T> {
    type Item = T;
    type Returned = Self;
}

impl<T: Pod> DataMut for Column<'_, T> {}

impl<T> Lend<Self> for Column<'_, T> {
    unsafe fn lend(self) -> Memory {
        self.view
    }

    unsafe fn restore(view: Memory) -> Option<Self> {
        Some(Self { view, matrix: PhantomData })
    }
}

impl<D> fmt::Debug for Strided<D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Strided").field(&self.view).finish()
    }
}

impl<T> fmt::Debug for Column<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Column").field(&self.view).finish()
    }
}
