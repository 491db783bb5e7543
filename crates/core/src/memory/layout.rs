//! Equal blocks of one range of memory, which an operation takes as if they stood together.

use std::sync::Arc;

use crate::{ErrorKind, Fault};

/// Where the blocks of a [view](crate::Memory::with_layout) are, in bytes. It clones without a copy.
///
/// ```
/// # use ferrofab_core::{Layout, Memory};
/// let matrix = Memory::from_vec(vec![0.0_f64; 100 * 100]);
/// let column = matrix.with_layout(&Layout::strided(100, 8, 100 * 8)).unwrap();
/// assert_eq!(column.len(), 800);
/// assert_eq!(column.into_whole().into_vec::<f64>().unwrap().len(), 100 * 100);
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Layout {
    count: usize,
    block: usize,
    places: Places,
}

#[derive(Clone, Debug, PartialEq, Eq)]
enum Places {
    Strided { start: usize, stride: usize },
    Listed { start: usize, offsets: Arc<[usize]>, furthest: usize },
}

impl Layout {
    /// `count` blocks of `block` bytes, each `stride` bytes after the start of the last: a column of a matrix.
    pub fn strided(count: usize, block: usize, stride: usize) -> Self {
        Self { count, block, places: Places::Strided { start: 0, stride } }
    }

    /// A block of `block` bytes at each of `offsets`, in that order: the pages of a cache. Blocks may overlap, and a receive or a
    /// read then leaves the bytes that they share unspecified.
    pub fn blocks(block: usize, offsets: impl IntoIterator<Item = usize>) -> Self {
        let offsets: Arc<[usize]> = offsets.into_iter().collect();
        let furthest = offsets.iter().copied().max().unwrap_or(0);
        Self { count: offsets.len(), block, places: Places::Listed { start: 0, offsets, furthest } }
    }

    /// The same blocks, `bytes` further on: another column.
    #[must_use]
    pub fn shifted(mut self, bytes: usize) -> Self {
        let (Places::Strided { start, .. } | Places::Listed { start, .. }) = &mut self.places;
        *start = start.saturating_add(bytes);
        self
    }

    /// The bytes of all the blocks.
    pub fn len(&self) -> usize {
        self.count.saturating_mul(self.block)
    }

    /// Whether it has no bytes.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The length that memory needs to hold every block.
    pub fn extent(&self) -> usize {
        let (start, furthest) = match self.places {
            _ if self.is_empty() => return 0,
            Places::Strided { start, stride } => (start, stride.saturating_mul(self.count - 1)),
            Places::Listed { start, furthest, .. } => (start, furthest),
        };
        start.saturating_add(furthest).saturating_add(self.block)
    }

    pub(super) fn check(&self, len: usize) -> Result<(), Fault> {
        let overlaps =
            matches!(self.places, Places::Strided { stride, .. } if stride < self.block && self.count > 1);
        if self.extent() > len || self.extent() == usize::MAX {
            Err(Fault::new(ErrorKind::OutOfRange, &"the layout ends past the memory's length"))
        } else if overlaps || self.len() > len {
            Err(Fault::new(ErrorKind::InvalidArgument, &"the blocks of the layout overlap"))
        } else {
            Ok(())
        }
    }

    /// The length of a block.
    #[doc(hidden)]
    pub fn block(&self) -> usize {
        self.block
    }

    /// Where byte `offset` of the blocks is, and how much of its block is left. It is less than the length.
    #[doc(hidden)]
    #[inline]
    pub fn locate(&self, offset: usize) -> (usize, usize) {
        let (index, within) = (offset / self.block, offset % self.block);
        let place = match &self.places {
            Places::Strided { start, stride } => start + index * stride,
            Places::Listed { start, offsets, .. } => start + offsets[index],
        };
        (place + within, self.block - within)
    }

    /// Calls `step` with each run of the `len` bytes from `offset` on: its place, the bytes before it, and its length.
    #[doc(hidden)]
    #[inline(always)]
    pub fn each_run(&self, offset: usize, len: usize, mut step: impl FnMut(usize, usize, usize)) {
        let mut done = 0;
        while done < len {
            let (first, whole) = ((offset + done) / self.block, (len - done) / self.block);
            let (place, room) = self.locate(offset + done);
            if room < self.block || whole == 0 {
                step(place, done, room.min(len - done));
                done += room;
                continue;
            }
            // With its length known, the copy of an element is one load and one store.
            match self.block {
                4 => self.each_block(first..first + whole, 4, done, &mut step),
                8 => self.each_block(first..first + whole, 8, done, &mut step),
                16 => self.each_block(first..first + whole, 16, done, &mut step),
                block => self.each_block(first..first + whole, block, done, &mut step),
            }
            done += whole * self.block;
        }
    }

    #[inline(always)]
    fn each_block(
        &self,
        blocks: std::ops::Range<usize>,
        block: usize,
        done: usize,
        step: &mut impl FnMut(usize, usize, usize),
    ) {
        match self.places {
            Places::Strided { start, stride } => {
                for (nth, index) in blocks.enumerate() {
                    step(start + index * stride, done + nth * block, block);
                }
            }
            Places::Listed { start, ref offsets, .. } => {
                for (nth, offset) in offsets[blocks].iter().enumerate() {
                    step(start + offset, done + nth * block, block);
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_runs_of_any_range_are_its_bytes_in_order() {
        for block in [1, 3, 4, 8, 16] {
            let strided = (Layout::strided(4, block, 20).shifted(2), [2, 22, 42, 62]);
            let listed = (Layout::blocks(block, [60, 0, 40, 17]).shifted(1), [61, 1, 41, 18]);
            for (layout, starts) in [strided, listed] {
                let places = Vec::from_iter(starts.iter().flat_map(|start| *start..start + block));
                assert_eq!(layout.extent(), places.iter().max().unwrap() + 1);
                for (from, to) in
                    (0..=places.len()).step_by(3).flat_map(|to| (0..=to).map(move |from| (from, to)))
                {
                    let mut seen = Vec::new();
                    layout.each_run(from, to - from, |place, done, len| {
                        assert_eq!(done, seen.len());
                        seen.extend(place..place + len);
                    });
                    assert_eq!(seen, places[from..to]);
                }
            }
        }
    }

    #[test]
    fn a_layout_must_fit_without_overlap() {
        let kind = |layout: Layout, len| layout.check(len).err().map(|fault| fault.kind());
        assert_eq!(kind(Layout::strided(3, 2, 4), 10), None);
        assert_eq!(kind(Layout::strided(0, 2, 4), 0), None);
        assert_eq!(kind(Layout::strided(3, 2, 4), 9), Some(ErrorKind::OutOfRange));
        assert_eq!(kind(Layout::strided(3, 2, usize::MAX), usize::MAX), Some(ErrorKind::OutOfRange));
        assert_eq!(kind(Layout::strided(3, 2, 1), 10), Some(ErrorKind::InvalidArgument));
        assert_eq!(kind(Layout::blocks(4, [0, 0, 0]), 10), Some(ErrorKind::InvalidArgument));
    }
}
