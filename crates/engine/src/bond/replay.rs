//! The bytes that a link has sent and its peer has not acknowledged, and which of them are to be sent next.

use std::collections::VecDeque;
use std::ops::Range;

/// Stands in for the rest of a segment that has arrived by another way. The peer drops it unread.
static ZEROS: [u8; 4096] = [0; 4096];

/// What an idle link keeps of its buffer.
const IDLE_CAPACITY: usize = 4096;

/// Positions count from the start of the stream. A `tail` is bytes that follow those kept, and are about to be appended.
#[derive(Default)]
pub(super) struct Replay {
    kept: VecDeque<u8>,
    acknowledged: u64,
    /// Everything before this has been given to a connection at least once.
    sent: u64,
    /// What a connection may have lost, first things first.
    again: VecDeque<Range<u64>>,
}

impl Replay {
    pub(super) fn len(&self) -> usize {
        self.kept.len()
    }

    pub(super) fn acknowledged(&self) -> u64 {
        self.acknowledged
    }

    pub(super) fn sent(&self) -> u64 {
        self.sent
    }

    pub(super) fn end(&self) -> u64 {
        self.acknowledged + self.kept.len() as u64
    }

    pub(super) fn append(&mut self, bytes: &[u8]) {
        self.kept.extend(bytes);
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
    pub(super) fn next(&self, tail: &[u8]) -> Option<Range<u64>> {
        let new = self.sent..self.end() + tail.len() as u64;
        Some(self.again.front().cloned().unwrap_or(new)).filter(|range| !range.is_empty())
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

    /// The first contiguous bytes of `range`.
    pub(super) fn bytes<'a>(&'a self, range: Range<u64>, tail: &'a [u8]) -> &'a [u8] {
        let (front, back) = self.kept.as_slices();
        let bytes = match range.start.checked_sub(self.acknowledged).map(|offset| offset as usize) {
            None => &ZEROS[..ZEROS.len().min((self.acknowledged - range.start) as usize)],
            Some(offset) if offset < front.len() => &front[offset..],
            Some(offset) if offset < self.kept.len() => &back[offset - front.len()..],
            Some(offset) => &tail[offset - self.kept.len()..],
        };
        &bytes[..bytes.len().min((range.end - range.start) as usize)]
    }

    /// Returns whether so much has been sent.
    #[must_use]
    pub(super) fn acknowledge(&mut self, position: u64) -> bool {
        if position > self.acknowledged && position <= self.sent {
            self.kept.drain(..(position - self.acknowledged) as usize);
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
        self.kept.shrink_to(IDLE_CAPACITY);
        self.kept.capacity() <= IDLE_CAPACITY.max(self.kept.len())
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

    #[test]
    fn lost_ranges_go_first_and_only_while_unacknowledged() {
        let mut replay = Replay::default();
        replay.append(b"abcdefgh");
        assert_eq!((replay.next(b"ij"), replay.advance(7)), (Some(0..10), false));
        replay.repeat([5..7, 0..3]);
        assert!(replay.acknowledge(2) && replay.acknowledge(1) && !replay.acknowledge(8));
        assert_eq!((replay.next(&[]), replay.advance(1)), (Some(2..3), true));
        assert_eq!(replay.next(&[]), Some(5..7));
        assert!(replay.acknowledge(7));
        assert_eq!((replay.next(&[]), replay.len()), (Some(7..8), 1));
        let pieces = [5..10, 7..10, 8..10].map(|range| replay.bytes(range, b"ij"));
        assert_eq!(pieces, [&b"\0\0"[..], b"h", b"ij"]);
    }
}
