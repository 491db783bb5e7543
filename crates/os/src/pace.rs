//! When a poll that needs no system call should make one anyway.

use crate::naps::Naps;

/// Polls between two looks while there is traffic.
const BUSY: u32 = 1 << 13;
/// Polls in a row without traffic after which a look costs nobody anything.
const IDLE: u32 = 1 << 8;

/// A spinning program reads the clock once in this many polls.
const CLOCK: u32 = 16;

/// Spaces out the looks at descriptors, so that they stay out of a spinning poll's latency.
#[derive(Debug, Default)]
pub struct Pace {
    polls_left: u32,
    idle_polls: u32,
    naps: Naps,
    /// The last poll that read the clock found that time had passed.
    slow: bool,
}

impl Pace {
    /// Counts a poll that `found` traffic or did not, and says whether to look now.
    #[inline(always)]
    pub fn is_due(&mut self, found: bool) -> bool {
        self.polls_left = self.polls_left.saturating_sub(1);
        self.idle_polls = if found { 0 } else { self.idle_polls + 1 };
        (self.naps.is_timing() || self.polls_left.is_multiple_of(CLOCK)) && self.decide()
    }

    /// The clock serves a program that polls too rarely for the counts to.
    #[inline(never)]
    fn decide(&mut self) -> bool {
        self.slow = self.naps.is_due(self.idle_polls > 0);
        let due = self.polls_left == 0 || self.idle_polls >= IDLE || self.slow;
        if due {
            self.polls_left = BUSY;
            self.idle_polls = 0;
        }
        due
    }

    /// Whether the program is waiting in a tight loop.
    #[inline(always)]
    pub fn is_spinning(&self) -> bool {
        self.idle_polls > 0 && !self.slow
    }

    /// Makes the next poll look.
    #[inline]
    pub fn hurry(&mut self) {
        self.polls_left = 0;
    }
}
