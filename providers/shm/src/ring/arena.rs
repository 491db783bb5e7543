//! The writer's allocator for records that do not fit a cell. Only the writer knows its state.
//!
//! The arena is mapped in full, but its pages exist only up to a limit that grows with the traffic, so a link
//! that carries short messages costs little.
//!
//! Taking a line back from the reader's own cache is slow, and from the cache that the two share it is quick. So
//! a steady stream goes round an arena larger than the reader's cache, which has let each line go by the next lap.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::LINE;

/// The bytes that are mapped.
pub(crate) const ARENA: usize = 2 << 20;
/// The bytes that any arena may grow to.
pub(crate) const USUAL: usize = 512 << 10;
/// The arenas of a process that may be larger. More streams than that outgrow a cache between them.
const MOST_LARGE: usize = 4;
/// An arena asks to be large each time that it has carried this much, in records of at least [`LONG`] bytes.
const STREAM: usize = 4 << 20;
const LONG: usize = 512;
/// The bytes that exist from the start.
pub(crate) const SMALLEST: usize = 8 << 10;
/// A payload is cut into pieces of this size, so that the reader copies one while the writer copies the next.
pub(crate) const PIECE: usize = 16 << 10;

/// Makes the pages of a range of the arena exist, or says that memory has run out.
pub(crate) type Populate = Box<dyn FnMut(std::ops::Range<usize>) -> bool + Send>;

static LARGE: AtomicUsize = AtomicUsize::new(0);

/// Leave to grow past [`USUAL`].
struct Large(());

impl Large {
    fn take() -> Option<Self> {
        LARGE
            .fetch_update(Relaxed, Relaxed, |count| (count < MOST_LARGE).then_some(count + 1))
            .ok()
            .map(|_| Self(()))
    }
}

impl Drop for Large {
    fn drop(&mut self) {
        LARGE.fetch_sub(1, Relaxed);
    }
}

pub(crate) struct Arena {
    limit: usize,
    /// Where the last record ends.
    head: usize,
    /// The unread records, oldest first: each one's count in the ring, and where it starts.
    unread: VecDeque<(u32, usize)>,
    /// `None` once the arena can grow no more.
    populate: Option<Populate>,
    /// The bytes of long records since it last asked to be large.
    carried: usize,
    large: Option<Large>,
}

impl Arena {
    pub(crate) const INITIAL: usize = SMALLEST;

    /// An arena whose first [`INITIAL`](Self::INITIAL) bytes exist.
    pub(crate) fn new(populate: Populate) -> Self {
        Self {
            limit: SMALLEST,
            head: 0,
            unread: VecDeque::new(),
            populate: Some(populate),
            carried: 0,
            large: None,
        }
    }

    /// Finds room for record `count`: `head` bytes and the start of `body` bytes, which begin a cache line.
    /// Returns the record's offset, and how much of the body it takes.
    #[inline]
    pub(super) fn reserve(&mut self, count: u32, head: usize, body: usize) -> Option<(usize, usize)> {
        // Any arena has room for a line and a quarter of itself.
        assert!(head <= LINE, "a head of {head} bytes is over MAX_HEAD");
        while self.limit < body.saturating_mul(8).min(USUAL) && self.grow() {}
        if self.carried >= STREAM {
            self.grow_for_a_stream();
        }
        let (lead, len) = (head.next_multiple_of(LINE), body.min(PIECE).min(self.limit / 4));
        let size = lead + len.next_multiple_of(LINE);
        let tail = self.unread.front().map(|(_, start)| *start);
        let start = match tail {
            Some(tail) if self.head <= tail => Some(self.head).filter(|start| start + size <= tail)?,
            _ if self.head + size <= self.limit => self.head,
            _ if tail.is_none_or(|tail| size <= tail) => 0,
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
        if self.populate.is_some() {
            self.large = Large::take();
            while self.large.is_some() && self.grow() {}
            self.large.take_if(|_| self.limit <= USUAL);
        }
    }

    /// Grows if that makes room now, which it does not while the records have wrapped round.
    pub(super) fn grow_when_full(&mut self) -> bool {
        self.limit < USUAL && self.unread.front().is_some_and(|(_, tail)| self.head > *tail) && self.grow()
    }

    #[inline]
    fn grow(&mut self) -> bool {
        let Some(populate) = &mut self.populate else { return false };
        let grown = populate(self.limit..2 * self.limit);
        if grown {
            self.limit *= 2;
        }
        self.populate.take_if(|_| !grown || self.limit == ARENA);
        grown
    }
}
