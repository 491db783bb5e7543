//! Ranges of a call's memory, and their division among ranks.

use std::ops::Range;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Area {
    Input,
    Output,
    Scratch,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Span {
    pub area: Area,
    pub offset: usize,
    pub len: usize,
}

impl Span {
    pub const EMPTY: Self = Self::whole(Area::Scratch, 0);

    pub(super) const fn whole(area: Area, len: usize) -> Self {
        Self { area, offset: 0, len }
    }

    /// Every span comes from a whole one through this, so none leaves its area.
    pub(super) fn part(self, offset: usize, len: usize) -> Self {
        assert!(offset + len <= self.len);
        Self { area: self.area, offset: self.offset + offset, len }
    }

    /// Whether a local step may write this while it reads `from`.
    pub(super) fn can_take(self, from: Self) -> bool {
        let apart = self.area != from.area || self.offset.abs_diff(from.offset) >= self.len;
        self.area != Area::Input && self.len == from.len && apart
    }
}

/// A span with a block for each member of a team, in their order.
#[derive(Clone, Copy)]
pub(super) struct Blocks<'a> {
    /// Empty on a member that has no room for all the blocks.
    pub span: Span,
    count: usize,
    unit: usize,
    /// The units in all.
    units: usize,
    /// The first unit of each block, if they are not shared out evenly.
    starts: Option<&'a [usize]>,
}

impl<'a> Blocks<'a> {
    pub fn even(span: Span, count: usize, block: usize) -> Self {
        Self::runs(span, count, block, None)
    }

    /// Blocks that are runs of `unit` bytes, each from one of `starts` to the next.
    pub fn runs(span: Span, count: usize, unit: usize, starts: Option<&'a [usize]>) -> Self {
        Self { span, count, unit, units: starts.map_or(count, |starts| starts[count]), starts }
    }

    /// Blocks that differ by one element at most.
    pub fn cut(span: Span, count: usize, element: usize) -> Self {
        Self { span, count, unit: element, units: span.len / element, starts: None }
    }

    /// The same division of another span.
    pub fn of(self, span: Span) -> Self {
        Self { span, ..self }
    }

    fn start(self, block: usize) -> usize {
        let even = || self.units / self.count * block + block.min(self.units % self.count);
        self.unit * self.starts.map_or_else(even, |starts| starts[block])
    }

    pub fn is_whole(self) -> bool {
        self.span.len == self.unit * self.units
    }

    pub fn one(self, block: usize) -> Span {
        self.span.part(self.start(block), self.start(block + 1) - self.start(block))
    }

    /// The bytes of `count` blocks from `first`. They are two ranges if they wrap round, and so two messages.
    pub fn ranges(self, first: usize, count: usize) -> impl Iterator<Item = Range<usize>> + Clone {
        let first = first % self.count;
        let wrapped = (first + count).saturating_sub(self.count);
        [first..first + count - wrapped, 0..wrapped]
            .into_iter()
            .filter(|blocks| !blocks.is_empty())
            .map(move |blocks| self.start(blocks.start)..self.start(blocks.end))
    }

    pub fn spans(self, first: usize, count: usize) -> impl Iterator<Item = Span> + Clone {
        self.ranges(first, count).map(move |range| self.span.part(range.start, range.len()))
    }
}
