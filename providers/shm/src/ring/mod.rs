//! One direction of a link: a ring with one writer and one reader, in memory that both map.
//!
//! The ring is a row of *cells* of two cache lines. A short record is all in its cell, and the shortest cross
//! between cores as one line. A longer one is in the [`Arena`], and its cell says where. The reader trusts nothing in either.
//!
//! The short writes of a burst are packed into one record, a *batch*. The reader does not poll those lines while
//! they fill, and fetches them all at once.
//!
//! The cell of a record in the arena carries a *receipt*: how much of the other ring its writer has read. So in an
//! exchange of requests and answers each side knows, at no cost, that it can use the same lines again, which is quickest.
//!
//! No stamp, count or flag is zero while all is well, so a ring that has been wiped is found corrupt, and cannot pass for empty.
//!
//! # Sleeping
//!
//! A side that stops looking clears its flag, fences, and looks once more. The other side stores, fences, and
//! reads the flag. So either the last look finds the store, or the flag is seen and a doorbell is rung.
//!
//! A writer's fence waits for the record's line to come from the reader's core, which in a stream is most of its time. So
//! a reader that has long gone without sleeping *waives* that fence. Before it next sleeps, it takes the waiver back and
//! runs a [`barrier`] in the writer's place.

mod arena;
pub(crate) mod barrier;
mod distance;
#[cfg(all(test, loom))]
mod model;
mod pool;
mod prefetch;
mod stores;
mod sync;
#[cfg(all(test, not(loom)))]
mod tests;

use std::ptr::NonNull;

pub(crate) use arena::{ARENA, Arena, PIECE, Pages, USUAL};
use distance::Distance;
pub(crate) use pool::Pool;
use sync::{AtomicU32, AtomicU64, Fence, Ordering, UnsafeCell, compiler_fence, fence};

const CELLS: u32 = if cfg!(all(test, loom)) { 2 } else { 128 };
/// The count of the first record. Its lap is like no run of zeros or ones.
const FIRST: u32 = 0x5a5a_5a00;
/// A side's flag, unless it sleeps.
const AWAKE: u32 = 1;
/// The longest record that fits a cell.
pub(crate) const INLINE: usize = 120;
const LINE: usize = 64;
/// The size of a batch. The reader starts on one while the writer fills the next.
const BATCH: usize = 1792;
/// Up to this length, the reader asks for all of a record's lines at once. Beyond it, the hardware keeps up.
const PREFETCH: usize = 4096 + LINE;
/// Up to this length, a record that a reader has been spinning for is probably alone.
const EXPECTED: usize = 1024 + LINE;
/// Up to this length, an exchange uses the same lines each time.
const REUSED: usize = 4096 + LINE;
/// A writer without room has at least this much unread, so a reader checks on it once in this much.
const CHECK_EVERY: usize = arena::SMALLEST / 4;

/// The checks without a sleep after which a reader waives the writer's fence. They grow fourfold with each barrier.
const PATIENCE: std::ops::RangeInclusive<u32> = if cfg!(all(test, loom)) { 1..=1 } else { 8..=2048 };
/// How many cells ahead a writer takes their lines. The reader's own prefetcher would take back those further on.
const AHEAD: u32 = 2;

/// The peer wrote something that no honest one does.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Corrupt;

/// Alone in its pair of cache lines, which the processor fetches together.
#[derive(Default)]
#[repr(C, align(128))]
struct Apart<T = AtomicU32>(T);

#[repr(C, align(128))]
struct Cell {
    /// A [`Stamp`]. Storing it publishes the record.
    stamp: AtomicU64,
    bytes: UnsafeCell<[u8; INLINE]>,
}

#[derive(Default)]
#[repr(C)]
struct ReaderFlags {
    awake: AtomicU32,
    waives_fence: AtomicU32,
}

/// The shared part of a ring. Any bits are a valid value.
#[repr(C)]
pub(crate) struct Shared {
    /// The records that the reader has finished with.
    consumed: Apart,
    reader: Apart<ReaderFlags>,
    writer_awake: Apart,
    cells: [Cell; CELLS as usize],
}

/// The lap of the ring in 15 bits and a one, then the length in 24, then one more than the arena offset, or 0.
#[derive(Clone, Copy)]
struct Stamp(u64);

impl Stamp {
    #[inline(always)]
    fn lap_of(count: u32) -> u16 {
        (count / CELLS) as u16 | 0x8000
    }

    /// The lap that the cell of record `count` has until that is written.
    #[inline(always)]
    fn lap_before(count: u32) -> u16 {
        Self::lap_of(count.wrapping_sub(CELLS))
    }

    #[inline(always)]
    fn new(count: u32, len: usize, offset: Option<usize>) -> Self {
        Self(
            u64::from(Self::lap_of(count))
                | (len as u64) << 16
                | offset.map_or(0, |offset| offset as u64 + 1) << 40,
        )
    }

    #[inline(always)]
    fn lap(self) -> u16 {
        self.0 as u16
    }

    #[inline(always)]
    fn len(self) -> usize {
        (self.0 >> 16) as usize & 0xff_ffff
    }

    #[inline(always)]
    fn offset(self) -> Option<usize> {
        ((self.0 >> 40) as usize).checked_sub(1)
    }
}

/// Where a ring is mapped.
#[derive(Clone, Copy)]
pub(crate) struct Place {
    shared: NonNull<Shared>,
    arena: NonNull<u8>,
    has_barrier: bool,
}

// SAFETY: the memory is shared with another process already, and is reached only by atomics and raw copies.
unsafe impl Send for Place {}

impl Place {
    /// # Safety
    ///
    /// `shared`, and [`ARENA`] bytes at `arena`, stay mapped for as long as any copy of the result is used.
    pub(crate) unsafe fn new(shared: NonNull<Shared>, arena: NonNull<u8>) -> Self {
        Self { shared, arena, has_barrier: barrier::is_available() }
    }

    /// Makes it an empty ring, before either side has an end.
    pub(crate) fn prepare(&self) {
        let shared = self.shared();
        shared.consumed.0.store(FIRST, Ordering::Relaxed);
        shared.reader.0.awake.store(AWAKE, Ordering::Relaxed);
        shared.writer_awake.0.store(AWAKE, Ordering::Relaxed);
        shared
            .cells
            .iter()
            .for_each(|cell| cell.stamp.store(Stamp::lap_before(FIRST).into(), Ordering::Relaxed));
    }

    #[inline(always)]
    fn shared(&self) -> &Shared {
        // SAFETY: it is mapped, and all of it is interior-mutable.
        unsafe { self.shared.as_ref() }
    }

    #[inline(always)]
    fn cell(&self, count: u32) -> &Cell {
        &self.shared().cells[(count % CELLS) as usize]
    }
}

/// # Safety
///
/// `body` is readable, and `to` is writable for both parts.
#[inline(always)]
unsafe fn copy_both(head: &[u8], body: *const [u8], to: *mut u8) {
    // SAFETY: the caller's promise.
    unsafe {
        ferrofab_os::internal::copy(head.as_ptr(), to, head.len());
        ferrofab_os::internal::copy(body.cast(), to.add(head.len()), body.len());
    }
}

/// Takes a sleeper's flag. Whoever gets `true` must ring the doorbell.
#[inline(always)]
fn take_flag(flag: &AtomicU32) -> bool {
    flag.load(Ordering::Relaxed) != AWAKE && flag.swap(AWAKE, Ordering::Relaxed) != AWAKE
}

/// The record that a burst is being packed into. All is zero if there is none.
#[derive(Clone, Copy, Default)]
struct Batch {
    offset: usize,
    filled: usize,
    left: usize,
}

pub(crate) struct Writer {
    place: Place,
    produced: u32,
    /// The reader's count when it was last looked at.
    consumed: u32,
    /// The count at the last check for a sleeping reader.
    announced: u32,
    /// What this side's reader has consumed. An old count would pass for a new one once the peer's had wrapped.
    receipt: u32,
    /// The length of the last record, which is the best guess at the next.
    last_len: usize,
    batch: Batch,
    arena: Arena,
    distance: Distance,
    /// The reader's count when its line was last loaded.
    loaded: u32,
    /// The last write found no room.
    pub(crate) blocked: bool,
    pub(crate) corrupt: bool,
}

impl Writer {
    pub(crate) fn new(place: Place, arena: Arena) -> Self {
        Self {
            place,
            produced: FIRST,
            consumed: FIRST,
            announced: FIRST,
            receipt: FIRST,
            last_len: 0,
            batch: Batch::default(),
            arena,
            distance: Distance::default(),
            loaded: FIRST,
            blocked: false,
            corrupt: false,
        }
    }

    /// Writes all of `head`, which is at most a cache line, and the start of `body`. Returns how much of it.
    /// The reader may not see it before [`flush`](Self::flush).
    ///
    /// # Safety
    ///
    /// `body` is readable. So it is for the functions that this calls.
    #[inline(always)]
    pub(crate) unsafe fn write_shared(&mut self, head: &[u8], body: *const [u8]) -> Option<usize> {
        let in_burst = self.announced != self.produced || self.batch.left > 0;
        // SAFETY: the caller's promise.
        unsafe {
            if !in_burst && head.len() + body.len() <= INLINE {
                self.write_cell(head, body)
            } else {
                self.write_arena(head, body, in_burst)
            }
        }
    }

    #[cfg(test)]
    fn write(&mut self, head: &[u8], body: &[u8]) -> Option<usize> {
        // SAFETY: a slice is readable.
        unsafe { self.write_shared(head, body) }
    }

    #[inline(never)]
    unsafe fn write_arena(&mut self, head: &[u8], body: *const [u8], in_burst: bool) -> Option<usize> {
        let len = head.len() + body.len();
        if in_burst && len >= self.batch.left {
            self.next_batch(len);
        }
        if len < self.batch.left {
            let to = self.place.arena.as_ptr().wrapping_add(self.batch.offset + self.batch.filled);
            self.batch.filled += len;
            self.batch.left -= len;
            // SAFETY: the batch has room, in a range that the reader has finished with.
            unsafe { copy_both(head, body, to) };
            return Some(body.len());
        }
        // SAFETY: the caller's promise.
        let taken = unsafe { self.write_pieces(head, body) };
        if in_burst && len <= 2 * EXPECTED {
            self.claim_arena(len + LINE);
        }
        taken
    }

    /// Starts to take from the reader's core the lines where a record of `len` bytes would go next.
    #[inline(always)]
    fn claim_arena(&self, len: usize) {
        prefetch::for_writing(self.place.arena.as_ptr().wrapping_add(self.arena.next(len)), len);
    }

    #[inline(always)]
    unsafe fn write_cell(&mut self, head: &[u8], body: *const [u8]) -> Option<usize> {
        if self.produced.wrapping_sub(self.consumed) == CELLS && !self.refresh() {
            return None;
        }
        // SAFETY: both parts fit the cell, which the reader has finished with.
        self.place.cell(self.produced).bytes.with_mut(
            #[inline(always)]
            |to| unsafe { copy_both(head, body, to.cast()) },
        );
        self.publish(head.len() + body.len(), None);
        prefetch::for_writing(
            std::ptr::from_ref(self.place.cell(self.produced.wrapping_add(AHEAD))).cast(),
            1,
        );
        Some(body.len())
    }

    /// Publishes the open batch, and opens another for a write of `len` bytes if that is worth it and fits.
    #[inline(never)]
    fn next_batch(&mut self, len: usize) {
        self.close_batch();
        let Some((offset, left)) = (len <= BATCH / 3).then(|| self.reserve(0, BATCH)).flatten() else {
            return;
        };
        self.batch = Batch { offset, filled: 0, left };
        // The batch after this one is claimed while this one fills.
        self.claim_arena(left);
    }

    #[inline(always)]
    fn close_batch(&mut self) {
        if self.batch.left > 0 {
            let Batch { offset, filled, .. } = std::mem::take(&mut self.batch);
            self.publish(filled, Some(offset));
        }
    }

    unsafe fn write_pieces(&mut self, mut head: &[u8], body: *const [u8]) -> Option<usize> {
        self.close_batch();
        let mut taken = None;
        while taken != Some(body.len()) {
            let done = taken.unwrap_or(0);
            let Some((offset, len)) = self.reserve(head.len(), body.len() - done) else { break };
            let piece = std::ptr::slice_from_raw_parts(body.cast::<u8>().wrapping_add(done), len);
            let streams = len >= stores::LONG && self.is_far(len);
            // SAFETY: the arena gave a range for the head and `len` bytes, which the reader has finished with.
            // The bytes after the head start a cache line.
            unsafe {
                let to = self.place.arena.as_ptr().add(offset);
                ferrofab_os::internal::copy(head.as_ptr(), to, head.len());
                if !streams {
                    ferrofab_os::internal::copy(piece.cast(), to.add(head.len()), len);
                } else {
                    stores::stream(piece, to.add(head.len()));
                }
            }
            self.publish(head.len() + len, Some(offset));
            head = &[];
            taken = Some(done + len);
        }
        taken
    }

    /// Whether the reader's core shares no cache with this one. `len` bytes are about to pass between them.
    #[inline]
    fn is_far(&mut self, len: usize) -> bool {
        let count = &self.place.shared().consumed.0;
        self.distance.carry(len, || {
            let now = count.load(Ordering::Relaxed);
            std::mem::replace(&mut self.loaded, now) != now
        });
        self.distance.is_far()
    }

    fn reserve(&mut self, head: usize, body: usize) -> Option<(usize, usize)> {
        loop {
            if self.produced.wrapping_sub(self.consumed) < CELLS
                && let found @ Some(_) = self.arena.reserve(self.produced, head, body)
            {
                return found;
            }
            if !self.refresh()
                && (self.produced.wrapping_sub(self.consumed) == CELLS || !self.arena.grow_when_full())
            {
                return None;
            }
        }
    }

    #[inline(always)]
    fn publish(&mut self, len: usize, offset: Option<usize>) {
        let cell = self.place.cell(self.produced);
        if offset.is_some() {
            // SAFETY: the reader has finished with the cell, whose bytes are aligned.
            cell.bytes.with_mut(|to| unsafe { to.cast::<u32>().write(self.receipt) });
        }
        // Pairs with the acquire in `Reader::read`.
        cell.stamp.store(Stamp::new(self.produced, len, offset).0, sync::release());
        self.produced = self.produced.wrapping_add(1);
        self.blocked = false;
        self.last_len = len;
    }

    /// Looks at the reader's count. Returns whether it has moved; if not, the writer is blocked.
    #[inline(never)]
    fn refresh(&mut self) -> bool {
        // Pairs with the release in `Reader::read`.
        let consumed = self.place.shared().consumed.0.load(Ordering::Acquire);
        self.loaded = consumed;
        let gain = consumed.wrapping_sub(self.consumed);
        self.corrupt |= gain > self.produced.wrapping_sub(self.consumed);
        self.blocked = gain == 0 || self.corrupt;
        if !self.blocked {
            self.arena.reclaim(self.consumed, gain);
            self.consumed = consumed;
        }
        !self.blocked
    }

    /// Follows each read of the other ring, and takes any receipt that `reader` has found.
    #[inline(always)]
    pub(crate) fn hear(&mut self, reader: &mut Reader) {
        self.receipt = reader.consumed;
        let Some(receipt) = reader.receipt.take() else { return };
        // Streaming is slower onto lines that the reader has only just read.
        let reuses = self.last_len < stores::LONG || (self.last_len <= REUSED && !self.distance.is_far());
        if reuses && receipt == self.produced && self.batch.left == 0 {
            self.arena.reclaim(self.consumed, receipt.wrapping_sub(self.consumed));
            self.arena.rewind();
            self.consumed = receipt;
            self.blocked = false;
        }
    }

    /// Publishes all that was written. Returns whether the reader must be woken for it.
    #[inline(always)]
    pub(crate) fn flush(&mut self) -> bool {
        self.close_batch();
        if std::mem::replace(&mut self.announced, self.produced) == self.produced {
            return false;
        }
        let flags = &self.place.shared().reader.0;
        // With the reader's barrier: either it sees the record, or this sees the waiver gone.
        compiler_fence();
        if self.place.has_barrier && flags.waives_fence.load(Ordering::Relaxed) != 0 {
            return false;
        }
        fence(Fence::AfterWriting);
        take_flag(&flags.awake)
    }

    /// Starts to take the next record's lines from the reader's core, for an answer that is probably coming.
    #[inline(always)]
    pub(crate) fn expect_write(&self) {
        let cell = std::ptr::from_ref(self.place.cell(self.produced)).cast();
        let inline = if self.last_len <= INLINE { self.last_len } else { 0 };
        prefetch::for_writing(cell, size_of::<AtomicU64>() + inline);
    }

    /// See [`Arena::trim`].
    pub(crate) fn trim(&mut self, period: bool) {
        if self.arena.claims() && !self.blocked {
            self.refresh();
            self.blocked = self.corrupt;
            self.arena.trim(period);
        }
    }

    /// Asks a reader to ring when it makes room. Returns `false` if it already has made some.
    pub(crate) fn arm(&mut self) -> bool {
        self.place.shared().writer_awake.0.store(0, Ordering::Relaxed);
        fence(Fence::BeforeWriterSleeps);
        !self.refresh()
    }
}

pub(crate) struct Reader {
    place: Place,
    consumed: u32,
    /// The weight of the records read since the last check for a sleeping writer.
    unchecked: usize,
    /// The last record reached its cell's second line, so the next one probably will.
    fills_cells: bool,
    /// The last receipt, until this side's writer takes it.
    receipt: Option<u32>,
    /// The checks since it last prepared to sleep. From `patience` on, it waives the writer's fence.
    checks: u32,
    patience: u32,
}

impl Reader {
    pub(crate) fn new(place: Place) -> Self {
        Self {
            place,
            consumed: FIRST,
            unchecked: 0,
            fills_cells: false,
            receipt: None,
            checks: 0,
            patience: *PATIENCE.start(),
        }
    }

    /// Whether [`read`](Self::read) has something to report.
    #[inline(always)]
    pub(crate) fn is_ready(&self) -> bool {
        let cell = self.place.cell(self.consumed);
        // Watching both of the cell's lines lets them cross between the cores together.
        if self.fills_cells {
            prefetch::for_reading(std::ptr::from_ref(cell).cast::<u8>().wrapping_add(LINE), 1);
        }
        let stamp = Stamp(cell.stamp.load(Ordering::Relaxed));
        stamp.lap() != Stamp::lap_before(self.consumed)
    }

    /// Gives `take` each record that is there, up to one lap. The bytes stay mapped during the call, but a
    /// hostile writer may change them. Returns whether the writer must be woken.
    ///
    /// A `hurried` reader stops after a short record. That one probably travelled alone, and looking at the
    /// next cell could cost a trip between cores while its receiver waits.
    #[inline(always)]
    pub(crate) fn read(
        &mut self,
        hurried: bool,
        mut take: impl FnMut(*const u8, usize),
    ) -> Result<bool, Corrupt> {
        for _ in 0..CELLS {
            let (cell, lap) = (self.place.cell(self.consumed), Stamp::lap_of(self.consumed));
            // Pairs with the release in `Writer::publish`.
            let stamp = Stamp(cell.stamp.load(Ordering::Acquire));
            if stamp.lap() == Stamp::lap_before(self.consumed) {
                break;
            }
            let len = stamp.len();
            match stamp.offset() {
                _ if stamp.lap() != lap => return Err(Corrupt),
                None if len <= INLINE => {}
                Some(offset) if offset + len <= ARENA => {
                    prefetch::for_reading(self.place.arena.as_ptr().wrapping_add(offset), len.min(PREFETCH));
                    self.unchecked += len.max(BATCH);
                    cell.bytes.with(|bytes| {
                        // SAFETY: the cell's bytes are mapped and aligned, and any value will do.
                        self.receipt = Some(unsafe { bytes.cast::<u32>().read_volatile() });
                    });
                }
                _ => return Err(Corrupt),
            }
            let arena =
                stamp.offset().map(|offset| self.place.arena.as_ptr().wrapping_add(offset).cast_const());
            cell.bytes.with(
                #[inline(always)]
                |inline| take(arena.unwrap_or(inline.cast()), len),
            );
            self.consumed = self.consumed.wrapping_add(1);
            self.fills_cells = (LINE - size_of::<AtomicU64>() + 1..=INLINE).contains(&len);
            self.unchecked += CHECK_EVERY.div_ceil(CELLS as usize / 2);
            // Pairs with the acquire in `Writer::refresh`. The line stays here until the writer runs short.
            self.place.shared().consumed.0.store(self.consumed, sync::release());
            if hurried && len <= EXPECTED {
                break;
            }
        }
        if self.unchecked < CHECK_EVERY {
            return Ok(false);
        }
        self.unchecked = 0;
        self.checks = self.checks.saturating_add(self.place.has_barrier.into());
        if self.checks == self.patience {
            self.place.shared().reader.0.waives_fence.store(1, Ordering::Relaxed);
        }
        fence(Fence::AfterReading);
        Ok(take_flag(&self.place.shared().writer_awake.0))
    }

    /// Comes before [`arm`](Self::arm). If it returns `true`, so must [`barrier::fence_writers`].
    pub(crate) fn end_waiver(&mut self) -> bool {
        let waived = std::mem::take(&mut self.checks) >= self.patience;
        if waived {
            self.place.shared().reader.0.waives_fence.store(0, Ordering::Relaxed);
            self.patience = (4 * self.patience).min(*PATIENCE.end());
        }
        waived
    }

    /// Asks the writer to ring for its next record. Returns `false` if one is there already.
    pub(crate) fn arm(&self) -> bool {
        self.place.shared().reader.0.awake.store(0, Ordering::Relaxed);
        fence(Fence::BeforeReaderSleeps);
        !self.is_ready()
    }
}
