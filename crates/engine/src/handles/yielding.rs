//! Giving the core away while spinning, so that a job with more processes than cores keeps moving.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

/// Empty reads between two yields while another thread wants the core.
const CROWDED: u32 = 8;
/// A yield that lasts this long has let another thread run.
const SWITCHED: Duration = Duration::from_micros(2);

/// Counts a queue's empty reads. Threads may lose each other's counts, which only delays a yield.
pub(super) struct Yielding {
    empty_reads: AtomicU32,
    patience: AtomicU32,
    most_patience: u32,
}

impl Yielding {
    /// Yields after at most `reads` empty reads in a row, or never if that is zero.
    pub(super) fn new(reads: u32) -> Self {
        let most_patience = reads.checked_sub(1).unwrap_or(u32::MAX);
        Self { empty_reads: AtomicU32::new(0), patience: AtomicU32::new(most_patience), most_patience }
    }

    #[inline(always)]
    pub(super) fn after_read(&self, found: bool) {
        let empty_reads = if found { 0 } else { self.empty_reads.load(Relaxed).wrapping_add(1) };
        self.empty_reads.store(empty_reads, Relaxed);
        if empty_reads > self.patience.load(Relaxed) {
            self.give_way();
        }
    }

    #[cold]
    fn give_way(&self) {
        let start = Instant::now();
        std::thread::yield_now();
        let patience =
            if start.elapsed() > SWITCHED { CROWDED } else { self.patience.load(Relaxed).saturating_mul(2) };
        self.patience.store(patience.min(self.most_patience), Relaxed);
        self.empty_reads.store(0, Relaxed);
    }
}
