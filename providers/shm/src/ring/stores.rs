//! How a long piece is stored into the arena: through the writer's cache, or past it.
//!
//! A cached store must first take its line back from the reader. That is quick if the two cores share a cache,
//! and otherwise takes many times as long as writing to memory. A virtual machine hides which is so, and the
//! scheduler changes it, so the writer times both ways now and then.
//!
//! It can do that only while it uses the cache. On a line that was streamed, a cached store costs about the same
//! wherever the reader is. So it streams for a spell, and then goes back to look.

use std::ops::RangeInclusive;

/// The shortest piece that may go past the cache.
pub(super) const LONG: usize = 4 << 10;
/// The pieces between two trials, which grow by one while the cache keeps winning. The fewest let the lines that
/// the last trial streamed come back.
const WAITS: RangeInclusive<u16> = 2..=128;
/// How many times quicker streaming must be, since the reader pays for it too.
const MARGIN: u64 = 4;
/// The trials that streaming must win in a row, since an interrupt can decide any one of them.
const WINS: u8 = 3;
/// The pieces of a spell of streaming, which double while one spell soon follows another. The first is short, because
/// an arena that has yet to grow makes the cache look slow.
const SPELLS: RangeInclusive<u16> = 128..=1 << 14;
/// By the time that the wait is this long, the cache has won for several laps of any arena.
const SETTLED: u16 = 40;

#[derive(Default)]
pub(super) struct Stores {
    streaming: bool,
    /// The pieces from one trial to the next.
    wait: u16,
    /// The pieces until the next trial, or the end of the spell.
    left: u16,
    /// The length of the last spell.
    spell: u16,
    wins: u8,
    /// What the cached half of a trial cost.
    cached: Option<u64>,
}

impl Stores {
    #[inline]
    pub(super) fn is_streaming(&self) -> bool {
        self.streaming
    }

    /// # Safety
    ///
    /// `to` starts a cache line, and is writable for the length of `piece`, which is readable and not empty.
    #[inline]
    pub(super) unsafe fn copy(&mut self, piece: *const [u8], to: *mut u8) {
        self.choose(piece.len(), machine::ticks, |streaming| {
            // SAFETY: the caller's promise.
            unsafe {
                if streaming {
                    machine::stream(piece, to)
                } else {
                    to.copy_from_nonoverlapping(piece.cast(), piece.len())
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
        self.streaming = false;
        let start = ticks();
        store(self.cached.is_some());
        let cost = ticks().saturating_sub(start).saturating_mul(LONG as u64) / len as u64;
        match self.cached.take() {
            None => self.cached = Some(cost),
            Some(cached) => self.judge(cached, cost),
        }
    }

    fn judge(&mut self, cached: u64, streamed: u64) {
        if cached / MARGIN <= streamed {
            self.wins = 0;
            self.wait = (self.wait + 1).clamp(*WAITS.start(), *WAITS.end());
            self.left = self.wait;
        } else if self.wins + 1 == WINS {
            let spell =
                if self.wait < SETTLED { 2 * self.spell } else { 0 }.clamp(*SPELLS.start(), *SPELLS.end());
            *self = Self { streaming: true, left: spell, spell, ..Self::default() };
        } else {
            self.wins += 1;
            self.left = *WAITS.start();
        }
    }
}

#[cfg(target_arch = "x86_64")]
mod machine {
    use std::arch::x86_64::{
        __m128i, _mm_lfence, _mm_loadu_si128, _mm_mfence, _mm_sfence, _mm_stream_si128, _rdtsc,
    };

    use crate::ring::LINE;

    /// The time once all earlier stores have landed. Much of a short piece would otherwise still be on its way.
    #[inline(always)]
    pub(super) fn ticks() -> u64 {
        // SAFETY: every x86-64 processor has the counter and the fences.
        unsafe {
            _mm_mfence();
            _mm_lfence();
            _rdtsc()
        }
    }

    /// # Safety
    ///
    /// `to` starts a cache line, and is writable for the length of `piece`, which is readable.
    pub(super) unsafe fn stream(piece: *const [u8], to: *mut u8) {
        let whole = piece.len() / LINE * LINE;
        let from = piece.cast::<u8>();
        // SAFETY: the stores are aligned and inside the caller's range. The fence comes before any other access
        // to their bytes, and before the store that publishes them.
        unsafe {
            for line in (0..whole).step_by(LINE) {
                for at in (line..line + LINE).step_by(size_of::<__m128i>()) {
                    _mm_stream_si128(to.add(at).cast(), _mm_loadu_si128(from.add(at).cast()));
                }
            }
            to.add(whole).copy_from_nonoverlapping(from.add(whole), piece.len() - whole);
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
    /// `to` is writable for the length of `piece`, which is readable.
    pub(super) unsafe fn stream(piece: *const [u8], to: *mut u8) {
        // SAFETY: the caller's promise.
        unsafe { to.copy_from_nonoverlapping(piece.cast(), piece.len()) }
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use std::cell::Cell;

    use super::*;

    /// How many of 100,000 pieces are streamed, on a clock that `cost` moves.
    fn streamed(stores: &mut Stores, mut cost: impl FnMut(usize, bool) -> u64) -> usize {
        let (clock, mut count) = (Cell::new(0), 0);
        for index in 0..100_000 {
            let store = |streaming| {
                clock.set(clock.get() + cost(index, streaming));
                count += usize::from(streaming);
            };
            stores.choose(LONG, || clock.get(), store);
        }
        count
    }

    #[test]
    fn the_writer_follows_its_reader_away_and_back() {
        let mut stores = Stores::default();
        for (far, expected) in
            [(false, 1..1000), (true, 99_000..100_000), (false, 1..18_000), (false, 1..1000)]
        {
            // As measured: after a streamed piece, a cached one costs the same either way.
            let mut after_streaming = false;
            let count = streamed(&mut stores, |_, streaming| {
                match std::mem::replace(&mut after_streaming, streaming) {
                    _ if streaming => 200,
                    true => 900,
                    false if far => 4000,
                    false => 250,
                }
            });
            assert!(expected.contains(&count), "{count} were streamed; the reader was far: {far}");
        }
    }

    #[test]
    fn interrupts_do_not_turn_the_writer() {
        let cost = |index, streaming| if index % 7 == 0 { 100_000 } else { 200 << u8::from(streaming) };
        let mut stores = Stores::default();
        assert!(streamed(&mut stores, cost) < 2000 && !stores.streaming);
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
