//! When a poll that needs no system call should make one anyway.

use std::time::Duration;

use crate::clock;

/// Polls between two looks while there is traffic.
const BUSY: u32 = 1 << 13;
/// Polls in a row without traffic after which a look costs nobody anything.
const IDLE: u32 = 1 << 8;

/// Spaces out the looks at descriptors, so that they stay out of a spinning poll's latency.
#[derive(Debug, Default)]
pub struct Pace {
    polls_left: u32,
    idle_polls: u32,
    looked_at: Duration,
}

impl Pace {
    /// Counts a poll that `found` traffic or did not, and says whether to look now.
    #[inline(always)]
    pub fn is_due(&mut self, found: bool) -> bool {
        self.idle_polls = if found { 0 } else { self.idle_polls + 1 };
        self.polls_left = self.polls_left.saturating_sub(1);
        // The clock serves a program that polls rarely. It is not read while a message waits to be returned.
        let due =
            self.polls_left == 0 || self.idle_polls >= IDLE || (!found && clock::coarse() != self.looked_at);
        if due {
            *self = Self { polls_left: BUSY, idle_polls: 0, looked_at: clock::coarse() };
        }
        due
    }

    /// Makes the next poll look.
    #[inline]
    pub fn hurry(&mut self) {
        self.polls_left = 0;
    }
}
