//! Puts what a link's connections bring back into one stream, in which each byte comes once.

use std::ops::Range;

use ferrofab_core::Fault;

use crate::faults::violation;
use crate::{LinkId, Sink};

/// The separate ranges that may wait for what precedes them.
const MAX_EARLY: usize = 1 << 14;

/// Bytes that come in order go straight to the sink. Early ones wait in a ring the size of the window.
pub(super) struct Reorder {
    delivered: u64,
    window: usize,
    /// Empty until something is early.
    ring: Vec<u8>,
    /// What the ring holds, in order, with gaps between. All of it lies past `delivered`.
    early: Vec<Range<u64>>,
}

impl Reorder {
    pub(super) fn new(window: usize) -> Self {
        Self { delivered: 0, window, ring: Vec::new(), early: Vec::new() }
    }

    pub(super) fn delivered(&self) -> u64 {
        self.delivered
    }

    /// Every call below takes only parts of segments that have passed this.
    pub(super) fn check(&self, offset: u64, len: usize) -> Result<(), Fault> {
        let fits = offset.saturating_add(len as u64) <= self.delivered + self.window as u64;
        if fits { Ok(()) } else { Err(violation(&"a segment beyond the window")) }
    }

    /// Where the start of `range` belongs, unless it has come already.
    pub(super) fn destination(
        &mut self,
        range: Range<u64>,
        link: LinkId,
        sink: &mut impl Sink,
    ) -> Option<(*mut u8, usize)> {
        let (ptr, room) = match range.start.checked_sub(self.delivered)? {
            0 => sink.destination(link)?,
            _ => self.place_in_ring(range.start),
        };
        Some((ptr, room.min((range.end - range.start) as usize)))
    }

    fn place_in_ring(&mut self, offset: u64) -> (*mut u8, usize) {
        if self.ring.is_empty() {
            // Its pages are touched only as they are used.
            self.ring = vec![0; self.window];
        }
        let place = &mut self.ring[(offset % self.window as u64) as usize..];
        (place.as_mut_ptr(), place.len())
    }

    /// # Safety
    ///
    /// The last call was [`destination`](Self::destination) for `offset`, and `len` bytes have been written there.
    pub(super) unsafe fn placed(
        &mut self,
        (offset, len): (u64, usize),
        link: LinkId,
        sink: &mut impl Sink,
    ) -> Result<(), Fault> {
        if offset > self.delivered {
            return self.keep(offset..offset + len as u64);
        }
        // SAFETY: the destination was the sink's.
        unsafe { sink.placed(link, len) };
        self.advance(len, link, sink);
        Ok(())
    }

    /// Takes the `len` bytes of the stream from `offset` on.
    ///
    /// # Safety
    ///
    /// `ptr` is readable for them.
    pub(super) unsafe fn take(
        &mut self,
        (offset, len): (u64, usize),
        ptr: *const u8,
        link: LinkId,
        sink: &mut impl Sink,
    ) -> Result<(), Fault> {
        let Some(repeated) = self.delivered.checked_sub(offset) else {
            let (to, room) = self.place_in_ring(offset);
            let first = len.min(room);
            // SAFETY: the bytes fit the window, so those past the ring's end fit its start.
            unsafe {
                to.copy_from_nonoverlapping(ptr, first);
                self.ring.as_mut_ptr().copy_from_nonoverlapping(ptr.add(first), len - first);
            }
            return self.keep(offset..offset + len as u64);
        };
        if let Some(new @ 1..) = len.checked_sub(repeated as usize) {
            // SAFETY: these are the last of the caller's bytes.
            unsafe { sink.received_shared(link, ptr.add(len - new), new) };
            self.advance(new, link, sink);
        }
        Ok(())
    }

    fn keep(&mut self, range: Range<u64>) -> Result<(), Fault> {
        let first = self.early.partition_point(|other| other.end < range.start);
        let last = self.early.partition_point(|other| other.start <= range.end);
        let joined = self.early[first..last]
            .iter()
            .fold(range, |all, one| all.start.min(one.start)..all.end.max(one.end));
        self.early.splice(first..last, [joined]);
        if self.early.len() > MAX_EARLY { Err(violation(&"too many segments out of order")) } else { Ok(()) }
    }

    /// The sink has had `len` more bytes, and now gets what waited for them.
    #[inline]
    fn advance(&mut self, len: usize, link: LinkId, sink: &mut impl Sink) {
        self.delivered += len as u64;
        while self.early.first().is_some_and(|first| first.start <= self.delivered) {
            let end = self.early.remove(0).end;
            while self.delivered < end {
                let bytes = &self.ring[(self.delivered % self.window as u64) as usize..];
                let bytes = &bytes[..bytes.len().min((end - self.delivered) as usize)];
                sink.received(link, bytes);
                self.delivered += bytes.len() as u64;
            }
        }
    }

    /// Gives back the ring if nothing waits in it.
    pub(super) fn shrink(&mut self) {
        if self.early.is_empty() {
            self.ring = Vec::new();
        }
    }
}

#[cfg(test)]
mod tests {
    use ferrofab_core::Address;

    use super::*;
    use crate::ListenerId;

    // SAFETY: it gives no destination.
    unsafe impl Sink for Vec<u8> {
        fn incoming(&mut self, _: ListenerId, _: Address) -> LinkId {
            unreachable!()
        }

        fn crowded(&mut self) {}

        unsafe fn received_shared(&mut self, _: LinkId, ptr: *const u8, len: usize) {
            // SAFETY: the caller's promise.
            self.extend(unsafe { std::slice::from_raw_parts(ptr, len) });
        }

        fn destination(&mut self, _: LinkId) -> Option<(*mut u8, usize)> {
            None
        }

        unsafe fn placed(&mut self, _: LinkId, _: usize) {}

        unsafe fn finished(&mut self, _: LinkId, _: u32, _: Result<(), Fault>) {}

        fn closed(&mut self, _: LinkId, _: Fault) {}
    }

    #[test]
    fn pieces_in_any_order_and_any_number_of_times_give_the_stream_once() {
        let stream = Vec::from_iter((0..400).map(|at| (at % 251) as u8));
        for seed in 0..if cfg!(miri) { 2 } else { 200 } {
            let (mut rng, mut reorder, mut got) =
                (fastrand::Rng::with_seed(seed), Reorder::new(50), Vec::new());
            while got.len() < stream.len() {
                let start = rng.usize(got.len().saturating_sub(20)..stream.len().min(got.len() + 60));
                let piece = &stream[start..stream.len().min(start + rng.usize(1..30))];
                let fits = reorder.check(start as u64, piece.len()).is_ok();
                assert_eq!(fits, start + piece.len() <= got.len() + 50);
                if fits {
                    // SAFETY: a slice is readable.
                    unsafe { reorder.take((start as u64, piece.len()), piece.as_ptr(), LinkId(0), &mut got) }
                        .unwrap();
                }
            }
            assert_eq!(got, stream);
        }
    }
}
