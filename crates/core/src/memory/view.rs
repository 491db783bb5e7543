//! Memory seen through a layout, and the copies that take any memory a run at a time.

use std::mem::ManuallyDrop;

use super::{Kind, Layout, Memory};
use crate::{ErrorKind, Fault, Refused};

#[repr(align(8))]
pub(super) struct View {
    pub(super) whole: Memory,
    pub(super) layout: Layout,
}

impl Memory {
    /// A view of the blocks that `layout` names within the length, for any send, receive, read or write.
    ///
    /// However many they are, they count as one part. A receive sets the view's length, and leaves the whole's.
    pub fn with_layout(self, layout: &Layout) -> Result<Memory, Refused> {
        let nested =
            Fault::new(ErrorKind::InvalidArgument, &"a layout needs one range, not a list or a view");
        if let Err(fault) = if self.is_contiguous() { layout.check(self.len) } else { Err(nested) } {
            return Err(Refused::new(fault, self));
        }
        let (ptr, len) = (self.ptr, layout.len());
        let view = Box::into_raw(Box::new(View { whole: self, layout: layout.clone() }));
        Ok(Self::new(Kind::View, view, ptr, len, len))
    }

    /// The memory that a view was made of, or else this.
    pub fn into_whole(self) -> Memory {
        if !self.is(Kind::View) {
            return self;
        }
        // SAFETY: a view owns the box, and its destructor will not run.
        unsafe { Box::from_raw(ManuallyDrop::new(self).owner::<View>().cast_mut()) }.whole
    }

    #[inline]
    pub(super) fn view(&self) -> Option<&View> {
        // SAFETY: a view owns the box.
        self.is(Kind::View).then(|| unsafe { &*self.owner::<View>() })
    }

    /// Calls `step` with each run of the `len` bytes from `offset` on, which lie within the capacity if they are to be
    /// `written`, and else within the length: its first byte, the bytes before it, and its length.
    #[doc(hidden)]
    #[inline(always)]
    pub fn each_run(
        &self,
        (mut offset, len): (usize, usize),
        written: bool,
        mut step: impl FnMut(*mut u8, usize, usize),
    ) {
        let mut done = 0;
        for part in self.parts() {
            let extent = if written { part.capacity } else { part.len };
            let (base, count) = (part.as_ptr(), extent.saturating_sub(offset).min(len - done));
            match part.view() {
                _ if count == 0 => {}
                Some(view) => view.layout.each_run(offset, count, |place, before, len| {
                    step(base.wrapping_add(place), done + before, len)
                }),
                None => step(base.wrapping_add(offset), done, count),
            }
            offset = offset.saturating_sub(extent);
            done += count;
        }
    }

    /// Appends the `len` bytes of the contents from `offset` on.
    ///
    /// # Safety
    ///
    /// They are within the length, and an operation that reads the memory holds it.
    #[doc(hidden)]
    pub unsafe fn gather(&self, offset: usize, len: usize, into: &mut Vec<u8>) {
        into.reserve(len);
        let to = into.spare_capacity_mut().as_mut_ptr().cast::<u8>();
        // SAFETY: the runs are readable, and together fill the `len` bytes that were reserved.
        unsafe {
            self.each_run((offset, len), false, |from, done, len| {
                to.add(done).copy_from_nonoverlapping(from, len)
            });
            into.set_len(into.len() + len);
        }
    }

    /// Copies `len` bytes to `offset` of the capacity.
    ///
    /// # Safety
    ///
    /// `from` is readable for them and elsewhere, and an operation that writes the memory holds it.
    #[doc(hidden)]
    pub unsafe fn scatter(&self, offset: usize, from: *const u8, len: usize) {
        // SAFETY: the runs are writable, and together have at most `len` bytes.
        self.each_run((offset, len), true, |to, done, len| unsafe {
            to.copy_from_nonoverlapping(from.add(done), len)
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_view_in_a_list_is_read_and_written_by_its_blocks_alone() {
        let view = Memory::from(Vec::from_iter(0..10)).with_layout(&Layout::strided(3, 2, 4)).unwrap();
        let mut list: Memory = [vec![77].into(), view].into_iter().collect();
        assert_eq!([0, 1, 2, 6, 7].map(|at| list.source(at).len), [1, 2, 1, 1, 0]);
        let mut bytes = Vec::new();
        // SAFETY: the list has seven bytes, and is this test's own.
        unsafe {
            list.gather(0, 6, &mut bytes);
            list.scatter(2, [90, 91, 92].as_ptr(), 3);
            list.set_filled(5);
        }
        assert_eq!(bytes, [77, 0, 1, 4, 5, 8]);
        let view = list.into_parts().pop().unwrap();
        assert_eq!((view.len(), view.as_slice()), (4, None));
        assert_eq!(view.into_whole().as_slice().unwrap(), [0, 90, 2, 3, 91, 92, 6, 7, 8, 9]);
    }

    #[test]
    fn a_view_has_the_rights_of_its_whole() {
        let layout = Layout::blocks(1, [1]);
        let view = Memory::from_owner([1, 2]).with_layout(&layout).unwrap();
        assert!(!view.is_writable() && view.is_disposable() && !view.is_raw() && !view.is_contiguous());
        assert_eq!(view.with_layout(&layout).unwrap_err().memory.len(), 1);
    }
}
