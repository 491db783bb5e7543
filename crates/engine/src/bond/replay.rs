//! The bytes that a link has sent and its peer has not acknowledged, and which of them are to be sent next.

use std::collections::VecDeque;
use std::ops::Range;

use super::loan::Borrowed;

/// Stands in for the rest of a segment that has arrived by another way. The peer drops it unread.
static ZEROS: [u8; 4096] = [0; 4096];

/// What an idle link keeps of its buffer.
const IDLE_CAPACITY: usize = 4096;

/// A stretch of the stream that is borrowed, and not among the copies.
struct Stretch {
    range: Range<u64>,
    /// All the bytes that were copied before it.
    copied: u64,
    bytes: Borrowed,
}

/// Positions count from the start of the stream.
#[derive(Default)]
pub(super) struct Replay {
    copies: VecDeque<u8>,
    /// The most that it is ever given to keep.
    window: usize,
    /// All the bytes that were ever among the copies.
    copied: u64,
    borrowed: VecDeque<Stretch>,
    acknowledged: u64,
    /// Everything before this has been given to a connection at least once.
    sent: u64,
    end: u64,
    /// What a connection may have lost, first things first.
    again: VecDeque<Range<u64>>,
}

impl Replay {
    pub(super) fn new(window: usize) -> Self {
        Self { window, ..Self::default() }
    }

    pub(super) fn len(&self) -> usize {
        (self.end - self.acknowledged) as usize
    }

    pub(super) fn acknowledged(&self) -> u64 {
        self.acknowledged
    }

    pub(super) fn sent(&self) -> u64 {
        self.sent
    }

    pub(super) fn end(&self) -> u64 {
        self.end
    }

    #[inline]
    pub(super) fn append(&mut self, bytes: &[u8]) {
        let (len, needed) = (self.copies.len(), self.copies.len() + bytes.len());
        if needed > self.copies.capacity() {
            self.copies.reserve_exact(needed.next_power_of_two().min(self.window).max(needed) - len);
        }
        self.copies.extend(bytes);
        self.copied += bytes.len() as u64;
        self.end += bytes.len() as u64;
    }

    pub(super) fn append_borrowed(&mut self, bytes: Borrowed) {
        let range = self.end..self.end + bytes.bytes().len() as u64;
        self.end = range.end;
        self.borrowed.push_back(Stretch { range, copied: self.copied, bytes });
    }

    /// # Safety
    ///
    /// `ptr` is readable for `len` bytes, which something may be writing.
    pub(super) unsafe fn append_shared(&mut self, ptr: *const u8, len: usize) {
        let mut copy = [0; 4096];
        for start in (0..len).step_by(copy.len()) {
            let count = copy.len().min(len - start);
            // SAFETY: both ranges have `count` bytes, and `copy` is this call's own.
            unsafe { copy.as_mut_ptr().copy_from_nonoverlapping(ptr.add(start), count) };
            self.append(&copy[..count]);
        }
    }

    /// The range that is to be sent next, if there is one.
    pub(super) fn next(&self) -> Option<Range<u64>> {
        Some(self.again.front().cloned().unwrap_or(self.sent..self.end)).filter(|range| !range.is_empty())
    }

    /// Where that starts, or else the end.
    pub(super) fn first_unsent(&self) -> u64 {
        self.again.front().map_or(self.sent, |range| range.start)
    }

    /// The first `len` bytes of the next range have been given to a connection. Returns whether they had been before.
    pub(super) fn advance(&mut self, len: usize) -> bool {
        let Some(first) = self.again.front_mut() else {
            self.sent += len as u64;
            return false;
        };
        first.start += len as u64;
        if first.is_empty() {
            self.again.pop_front();
        }
        true
    }

    /// The first borrowed stretch that ends past `position`, and how many of the copies precede that position.
    fn locate(&self, position: u64) -> (Option<&Stretch>, usize) {
        let next = self.borrowed.get(self.borrowed.partition_point(|stretch| stretch.range.end <= position));
        let (start, copied) =
            next.map_or((self.end, self.copied), |stretch| (stretch.range.start, stretch.copied));
        (next, self.copies.len() - (self.copied - copied + start.saturating_sub(position)) as usize)
    }

    /// The first contiguous bytes of `range`.
    pub(super) fn bytes(&self, range: Range<u64>) -> &[u8] {
        // A process that is ending still writes empty segments, when what it has lent may be gone.
        let (bytes, end) = if range.is_empty() {
            return &[];
        } else if range.start < self.acknowledged {
            (&ZEROS[..], self.acknowledged)
        } else {
            let ((front, back), (next, index)) = (self.copies.as_slices(), self.locate(range.start));
            let copies = if index < front.len() { &front[index..] } else { &back[index - front.len()..] };
            match next {
                Some(Stretch { range: Range { start, end }, bytes, .. }) if *start <= range.start => {
                    (&bytes.bytes()[(range.start - start) as usize..], *end)
                }
                next => (copies, next.map_or(self.end, |stretch| stretch.range.start)),
            }
        };
        &bytes[..bytes.len().min((range.end.min(end) - range.start) as usize)]
    }

    /// Returns whether so much has been sent.
    #[must_use]
    pub(super) fn acknowledge(&mut self, position: u64) -> bool {
        if position > self.acknowledged && position <= self.sent {
            self.copies.drain(..self.locate(position).1);
            self.borrowed.drain(..self.borrowed.partition_point(|stretch| stretch.range.end <= position));
            self.acknowledged = position;
            trim(&mut self.again, position);
        }
        position <= self.sent
    }

    /// Has ranges sent again that are not among those already.
    pub(super) fn repeat(&mut self, ranges: impl IntoIterator<Item = Range<u64>>) {
        self.again.extend(ranges);
        self.again.make_contiguous().sort_unstable_by_key(|range| range.start);
        self.again.retain(|range| range.end > self.acknowledged);
        trim(&mut self.again, self.acknowledged);
    }

    /// Gives back the memory of a burst that is over. Returns whether none is left.
    pub(super) fn shrink(&mut self) -> bool {
        self.copies.shrink_to(IDLE_CAPACITY);
        self.copies.capacity() <= IDLE_CAPACITY.max(self.copies.len())
    }
}

/// Drops what lies before `position` from the front of `ranges`.
pub(super) fn trim(ranges: &mut VecDeque<Range<u64>>, position: u64) {
    while ranges.front().is_some_and(|range| range.end <= position) {
        ranges.pop_front();
    }
    ranges.front_mut().into_iter().for_each(|range| range.start = range.start.max(position));
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::bond::Loan;

    #[test]
    fn lost_ranges_go_first_and_only_while_unacknowledged() {
        let mut replay = Replay::default();
        replay.append(b"abcdefgh");
        assert_eq!((replay.next(), replay.advance(7)), (Some(0..8), false));
        replay.repeat([5..7, 0..3]);
        assert!(replay.acknowledge(2) && replay.acknowledge(1) && !replay.acknowledge(8));
        assert_eq!((replay.next(), replay.advance(1)), (Some(2..3), true));
        assert_eq!(replay.next(), Some(5..7));
        assert!(replay.acknowledge(7));
        assert_eq!((replay.next(), replay.len()), (Some(7..8), 1));
        assert_eq!([5..8, 7..8].map(|range| replay.bytes(range)), [&b"\0\0"[..], b"h"]);
    }

    #[test]
    fn borrowed_bytes_keep_their_place_and_outlive_a_recall() {
        let (mut replay, mut loans) = (Replay::default(), Vec::new());
        let originals = [b"CDE".to_vec(), b"FG".to_vec(), b"JK".to_vec()];
        for (before, original) in [&b"ab"[..], b"", b"hi"].into_iter().zip(&originals) {
            replay.append(before);
            // SAFETY: each is recalled before the originals go.
            let (loan, borrowed) = unsafe { Loan::new(original) };
            replay.append_borrowed(borrowed);
            loans.push(loan);
        }
        replay.append(b"l");
        replay.advance(12);
        loans.iter().for_each(Loan::recall);
        drop(originals);
        for position in 0..=12 {
            assert!(replay.acknowledge(position));
            let mut rest = Vec::<u8>::new();
            while position + (rest.len() as u64) < 12 {
                rest.extend(replay.bytes(position + rest.len() as u64..12));
            }
            assert_eq!(rest, b"abCDEFGhiJKl"[position as usize..]);
            assert_eq!(loans[0].is_out(), position < 5);
        }
    }
}
