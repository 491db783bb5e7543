//! The writer's allocator for records that do not fit a cell. Only the writer knows its state.
//!
//! The arena is mapped in full, but its pages exist only up to a limit that follows the traffic, as far as
//! its domain's [`Pool`] allows. So a link that carries short messages costs little.
//!
//! Taking a line back from the reader's own cache is slow, and from the cache that the two share it is quick. So
//! a steady stream goes round an arena larger than the reader's cache, which has let each line go by the next lap.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use super::{LINE, Pool};

/// The bytes that are mapped.
pub(crate) const ARENA: usize = 2 << 20;
/// The bytes that an arena grows to unless it carries a steady stream.
pub(crate) const USUAL: usize = 512 << 10;
/// An arena asks to be large each time that it has carried this much, in records of at least [`LONG`] bytes.
const STREAM: usize = 4 << 20;
const LONG: usize = 512;
/// The bytes that exist from the start.
pub(crate) const SMALLEST: usize = 8 << 10;
/// A payload is cut into pieces of this size, so that the reader copies one while the writer copies the next.
pub(crate) const PIECE: usize = 16 << 10;

/// The memory under an arena.
pub(crate) trait Pages: Send {
    /// Makes the pages of a range exist, or says that memory has run out.
    fn take(&mut self, range: Range<usize>) -> bool;

    fn give_back(&mut self, range: Range<usize>);
}

/// For tests: memory that is there, or that never is.
#[cfg(test)]
impl Pages for bool {
    fn take(&mut self, _: Range<usize>) -> bool {
        *self
    }

    fn give_back(&mut self, _: Range<usize>) {}
}

pub(crate) struct Arena {
    limit: usize,
    /// Where the last record ends.
    head: usize,
    /// The unread records, oldest first: each one's count in the ring, and where it starts.
    unread: VecDeque<(u32, usize)>,
    /// Where the records ended when they last wrapped round.
    wrapped_at: usize,
    pages: Box<dyn Pages>,
    /// The system has refused it pages since it was last trimmed.
    starved: bool,
    pool: Arc<Pool>,
    claims: bool,
    /// The limit that its traffic has called for since it was last trimmed.
    wanted: usize,
    /// The bytes of long records since it last asked to be large.
    carried: usize,
}

impl Arena {
    pub(crate) const INITIAL: usize = SMALLEST;

    /// An arena whose first [`INITIAL`](Self::INITIAL) bytes exist.
    pub(crate) fn new(pages: Box<dyn Pages>, pool: &Arc<Pool>) -> Self {
        Self {
            limit: SMALLEST,
            head: 0,
            unread: VecDeque::new(),
            wrapped_at: 0,
            pages,
            starved: false,
            pool: Arc::clone(pool),
            claims: false,
            wanted: 0,
            carried: 0,
        }
    }

    /// Finds room for record `count`: `head` bytes and the start of `body` bytes, which begin a cache line.
    /// Returns the record's offset, and how much of the body it takes.
    #[inline]
    pub(super) fn reserve(&mut self, count: u32, head: usize, body: usize) -> Option<(usize, usize)> {
        // Any arena has room for a line and a quarter of itself.
        assert!(head <= LINE, "a head of {head} bytes is over MAX_HEAD");
        let wanted = body.saturating_mul(8).min(USUAL);
        self.wanted = self.wanted.max(wanted);
        while self.limit < wanted && self.grow() {}
        if self.carried >= STREAM {
            self.grow_for_a_stream();
        }
        let (lead, len) = (head.next_multiple_of(LINE), body.min(PIECE).min(self.limit / 4));
        let size = lead + len.next_multiple_of(LINE);
        let tail = self.unread.front().map(|(_, start)| *start);
        let start = match tail {
            Some(tail) if self.head <= tail => Some(self.head).filter(|start| start + size <= tail)?,
            _ if self.head + size <= self.limit => self.head,
            _ if tail.is_none_or(|tail| size <= tail) => {
                self.wrapped_at = self.head;
                0
            }
            _ => return None,
        };
        self.head = start + size;
        self.carried += if len >= LONG { len } else { 0 };
        self.unread.push_back((count, start));
        Some((start + lead - head, len))
    }

    /// Where a record of `len` bytes would probably start.
    pub(super) fn next(&self, len: usize) -> usize {
        if self.head + len <= self.limit { self.head } else { 0 }
    }

    /// Frees the `gain` records from count `first` on.
    pub(super) fn reclaim(&mut self, first: u32, gain: u32) {
        let read = self.unread.partition_point(|(count, _)| count.wrapping_sub(first) < gain);
        self.unread.drain(..read);
    }

    /// Starts again at the front. No record is unread.
    pub(super) fn rewind(&mut self) {
        self.head = 0;
        self.carried = 0;
    }

    #[cold]
    fn grow_for_a_stream(&mut self) {
        self.carried = 0;
        self.wanted = ARENA;
        while self.limit < ARENA && self.grow() {}
    }

    /// Returns whether there may be room now.
    pub(super) fn grow_when_full(&mut self) -> bool {
        let grown = self.limit < USUAL && self.grow();
        self.wanted = self.wanted.max(self.limit);
        let wrapped = self.unread.front().is_some_and(|(_, tail)| self.head <= *tail);
        if wrapped && self.wrapped_at <= self.limit / 2 {
            // It goes on in the new room. All of the old counts as taken, until the last of its records is read.
            self.head = self.wrapped_at;
            self.unread.iter_mut().for_each(|(_, start)| *start = 0);
            return true;
        }
        grown
    }

    #[inline]
    fn grow(&mut self) -> bool {
        if !std::mem::replace(&mut self.claims, true) {
            self.pool.join();
        }
        if self.starved || !self.pool.take(self.limit) {
            return false;
        }
        self.starved = !self.pages.take(self.limit..2 * self.limit);
        if self.starved {
            self.pool.give_back(self.limit);
        } else {
            self.limit *= 2;
        }
        !self.starved
    }

    pub(super) fn claims(&self) -> bool {
        self.claims
    }

    /// Gives back what is over its share, unless a record is unread. At the end of a `period`, also what its traffic did not call for.
    pub(super) fn trim(&mut self, period: bool) {
        let wanted = if period { std::mem::take(&mut self.wanted) } else { ARENA };
        self.starved &= !period;
        let mut limit = self.limit;
        while limit > SMALLEST && (limit / 2 >= wanted || !self.pool.is_fair(limit)) {
            limit /= 2;
        }
        if limit < self.limit && self.unread.is_empty() {
            self.pages.give_back(limit..self.limit);
            self.pool.give_back(self.limit - limit);
            self.limit = limit;
            self.head = 0;
        }
        if wanted.max(self.limit) == SMALLEST && std::mem::take(&mut self.claims) {
            self.pool.leave();
        }
    }
}

impl Drop for Arena {
    fn drop(&mut self) {
        self.pool.give_back(self.limit - SMALLEST);
        if self.claims {
            self.pool.leave();
        }
    }
}
