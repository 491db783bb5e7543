//! The bytes of a window that one read or write of a peer's reaches.

use std::ops::Range;
use std::ptr;

use ferrofab_core::{Access, Contents};

use super::{Window, Windows};
use crate::limits::{MAX_GATHERED, SHORT_RUN};
use crate::slab::Weak;
use crate::stride::Stride;
use crate::wire::Verdict;

/// Its methods count bytes from the first that the peer's operation reaches, and answer `None` once the window is closed.
#[derive(Clone, Copy)]
pub(crate) struct Span {
    pub(crate) window: Weak<Window>,
    start: usize,
    stride: Option<Stride>,
}

impl Span {
    /// The span of `len` bytes at `offset` of the window with `key`, if that gives `right`.
    pub(crate) fn authorise(
        windows: &Windows,
        (key, offset): (u64, u64),
        right: Access,
        len: u64,
        stride: Option<Stride>,
    ) -> Result<Self, Verdict> {
        let window = windows.authorise(key, right, offset, Stride::extent(stride, len))?;
        Ok(Self { window, start: offset as usize, stride })
    }

    /// The run that `range` starts with.
    pub(crate) fn run(&self, windows: &Windows, range: Range<usize>) -> Option<(*mut u8, usize)> {
        let (place, room) =
            self.stride.map_or((range.start, usize::MAX), |it| it.layout().locate(range.start));
        Some((windows.get(self.window).ok()?.at(self.start.wrapping_add(place)), room.min(range.len())))
    }

    /// The first bytes of `range`. Short runs are gathered in `scratch`.
    ///
    /// # Safety
    ///
    /// The range is within the length that was authorised.
    pub(crate) unsafe fn source(
        &self,
        windows: &Windows,
        range: Range<usize>,
        scratch: &mut Vec<u8>,
    ) -> Option<*const [u8]> {
        let (first, room) = self.run(windows, range.clone())?;
        let Some(stride) = self.stride.filter(|_| room < range.len().min(SHORT_RUN)) else {
            return Some(ptr::slice_from_raw_parts(first, room));
        };
        let (base, len) = (windows.get(self.window).ok()?.at(self.start), range.len().min(MAX_GATHERED));
        scratch.clear();
        scratch.reserve(len);
        let to = scratch.as_mut_ptr();
        // SAFETY: the runs are in the open window, and together fill what was reserved.
        stride.layout().each_run(range.start, len, |place, done, len| unsafe {
            to.add(done).copy_from_nonoverlapping(base.add(place), len)
        });
        Some(ptr::slice_from_raw_parts(to, len))
    }

    /// Copies into `range`.
    ///
    /// # Safety
    ///
    /// The range is within the length that was authorised for writing, and `from` is readable for as much.
    pub(crate) unsafe fn store(&self, windows: &Windows, range: Range<usize>, from: *const u8) -> Option<()> {
        let base = windows.get(self.window).ok()?.at(self.start);
        // SAFETY: each run is in the open window, and has its part of `from`.
        let store = |place, done, len| unsafe { Contents::store(from.add(done), base.add(place), len) };
        match self.stride {
            Some(stride) => stride.layout().each_run(range.start, range.len(), store),
            None => store(range.start, 0, range.len()),
        }
        Some(())
    }
}
