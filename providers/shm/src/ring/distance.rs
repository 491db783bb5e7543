//! Whether the reader's core shares a cache with the writer's.
//!
//! A virtual machine hides that, and the scheduler changes it. So now and then the writer times one load of a line that the
//! reader has just written. On an EPYC that takes a little over 100 ns between two caches, and 10 to 60 within one.

use std::time::{Duration, Instant};

const FAR: Duration = Duration::from_nanos(80);
/// The bytes of long payloads from one look to the next.
const INTERVAL: usize = 128 << 10;
/// The looks that it remembers. It goes by most of them, since an interrupt can decide any one.
const LOOKS: u32 = 5;

#[derive(Default)]
pub(super) struct Distance {
    carried: usize,
    /// A bit for each look that was slow, the latest lowest.
    slow: u8,
    far: bool,
}

impl Distance {
    #[inline(always)]
    pub(super) fn is_far(&self) -> bool {
        self.far
    }

    /// Counts `len` bytes, and perhaps times `load`, which says whether the reader had written the line since the last.
    #[inline]
    pub(super) fn carry(&mut self, len: usize, load: impl FnOnce() -> bool) {
        self.carried += len;
        if self.carried < INTERVAL {
            return;
        }
        let [before, start] = [Instant::now(), Instant::now()];
        if load() {
            self.note(start.elapsed().saturating_sub(start - before));
        }
    }

    fn note(&mut self, time: Duration) {
        self.carried = 0;
        self.slow = (self.slow << 1 | u8::from(time >= FAR)) % (1 << LOOKS);
        self.far = self.slow.count_ones() > LOOKS / 2;
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    #[test]
    fn it_follows_the_reader_away_and_back_and_no_single_interrupt() {
        let mut distance = Distance::default();
        let verdicts = [30, 9000, 30, 30, 30, 30, 105, 105, 105, 30, 105, 30, 30].map(|nanoseconds| {
            distance.note(Duration::from_nanos(nanoseconds));
            u8::from(distance.is_far())
        });
        assert_eq!(verdicts, [0, 0, 0, 0, 0, 0, 0, 0, 1, 1, 1, 1, 0]);
    }
}
