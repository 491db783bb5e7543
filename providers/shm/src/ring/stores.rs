//! How a long piece is stored into the arena: through the writer's cache, or past it.
//!
//! A cached store must first take its line back from the reader. That is quick if the two cores share a cache,
//! and otherwise takes over twice as long as writing to memory. A virtual machine hides which is so, and the scheduler
//! changes it, so the writer times both ways now and then.

/// The shortest piece that may go past the cache.
pub(super) const LONG: usize = 4 << 10;
/// The most pieces between two trials. The wait doubles up to this while the way in use keeps winning.
const LONGEST_WAIT: u8 = 128;
/// The trials that the other way must win in a row, since an interrupt can decide any one of them.
const WINS: u8 = 3;

#[derive(Default)]
pub(super) struct Stores {
    streaming: bool,
    /// The pieces from one trial to the next, and how many of them are still to come.
    wait: u8,
    left: u8,
    /// The trials in a row that the way in use has lost.
    losses: u8,
    /// What the way in use cost in the first half of a trial.
    first: Option<u64>,
}

impl Stores {
    /// # Safety
    ///
    /// `to` starts a cache line, and is writable for the length of `piece`, which is not empty.
    #[inline]
    pub(super) unsafe fn copy(&mut self, piece: &[u8], to: *mut u8) {
        self.choose(piece.len(), machine::ticks, |streaming| {
            // SAFETY: the caller's promise.
            unsafe {
                if streaming {
                    machine::stream(piece, to)
                } else {
                    to.copy_from_nonoverlapping(piece.as_ptr(), piece.len())
                }
            }
        });
    }

    /// Calls `store` once, with whether to go past the cache.
    #[inline(always)]
    fn choose(&mut self, len: usize, ticks: impl Fn() -> u64, store: impl FnOnce(bool)) {
        if self.left > 0 {
            self.left -= 1;
            return store(self.streaming);
        }
        let start = ticks();
        store(self.streaming != self.first.is_some());
        let cost = ticks().saturating_sub(start).saturating_mul(LONG as u64) / len as u64;
        match self.first.take() {
            None => self.first = Some(cost),
            Some(first) if self.streaming => self.judge(cost, first),
            Some(first) => self.judge(first, cost),
        }
    }

    fn judge(&mut self, cached: u64, streamed: u64) {
        // The reader pays for streamed lines too, so they must be much cheaper to write.
        let stream = cached / 2 > streamed;
        if stream == self.streaming {
            (self.losses, self.wait) = (0, self.wait.saturating_mul(2).clamp(1, LONGEST_WAIT));
            self.left = self.wait;
        } else if self.losses + 1 == WINS {
            *self = Self { streaming: stream, ..Self::default() };
        } else {
            self.losses += 1;
        }
    }
}

#[cfg(target_arch = "x86_64")]
mod machine {
    use std::arch::x86_64::{__m128i, _mm_loadu_si128, _mm_sfence, _mm_stream_si128, _rdtsc};

    use crate::ring::LINE;

    #[inline(always)]
    pub(super) fn ticks() -> u64 {
        // SAFETY: every x86-64 processor has the counter.
        unsafe { _rdtsc() }
    }

    /// # Safety
    ///
    /// `to` starts a cache line, and is writable for the length of `piece`.
    pub(super) unsafe fn stream(piece: &[u8], to: *mut u8) {
        let (lines, rest) = piece.as_chunks::<LINE>();
        // SAFETY: the stores are aligned and inside the caller's range. The fence comes before any other access
        // to their bytes, and before the store that publishes them.
        unsafe {
            for (index, line) in lines.iter().enumerate() {
                let (from, to) = (line.as_ptr().cast::<__m128i>(), to.add(index * LINE).cast::<__m128i>());
                for part in 0..LINE / size_of::<__m128i>() {
                    _mm_stream_si128(to.add(part), _mm_loadu_si128(from.add(part)));
                }
            }
            to.add(piece.len() - rest.len()).copy_from_nonoverlapping(rest.as_ptr(), rest.len());
            _mm_sfence();
        }
    }
}

/// Elsewhere both ways are one, and no trial is ever won.
#[cfg(not(target_arch = "x86_64"))]
mod machine {
    pub(super) fn ticks() -> u64 {
        0
    }

    /// # Safety
    ///
    /// `to` is writable for the length of `piece`.
    pub(super) unsafe fn stream(piece: &[u8], to: *mut u8) {
        // SAFETY: the caller's promise.
        unsafe { to.copy_from_nonoverlapping(piece.as_ptr(), piece.len()) }
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use std::cell::Cell;

    use super::*;

    /// How many of 10,000 pieces are streamed, on a clock that `cost` moves.
    fn streamed(stores: &mut Stores, mut cost: impl FnMut(usize, bool) -> u64) -> usize {
        let (clock, mut count) = (Cell::new(0), 0);
        for index in 0..10_000 {
            let store = |streaming| {
                clock.set(clock.get() + cost(index, streaming));
                count += usize::from(streaming);
            };
            stores.choose(LONG, || clock.get(), store);
        }
        count
    }

    #[test]
    fn the_writer_follows_the_cheaper_way_as_it_changes() {
        let mut stores = Stores::default();
        for (cached, expected) in [(200, 1..100), (1000, 9700..10_000), (700, 1..300), (1000, 9700..10_000)] {
            let count = streamed(&mut stores, |_, streaming| if streaming { 400 } else { cached });
            assert!(expected.contains(&count), "{count} were streamed when a cached piece cost {cached}");
        }
    }

    #[test]
    fn interrupts_do_not_turn_the_writer() {
        let cost = |index, streaming| if index % 5 == 0 { 100_000 } else { 200 << u8::from(streaming) };
        let mut stores = Stores::default();
        assert!(streamed(&mut stores, cost) < 200 && !stores.streaming);
    }

    #[test]
    fn a_streamed_piece_is_exact_from_any_source_and_of_any_length() {
        #[repr(align(64))]
        struct Lines([u8; 256]);
        let source: Vec<u8> = (1..=255).collect();
        for (start, len) in (0..17).flat_map(|start| (0..200).map(move |len| (start, len))) {
            let mut to = Lines([0; 256]);
            // SAFETY: `to` is aligned, and longer than `len`.
            unsafe { machine::stream(&source[start..][..len], to.0.as_mut_ptr()) };
            assert_eq!((&to.0[..len], &to.0[len..]), (&source[start..][..len], &[0; 256][len..]));
        }
    }
}
