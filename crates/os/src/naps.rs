//! Noticing that a program lets time pass between its polls, so that counting them is no measure of it.

use std::time::Duration;

use crate::clock;

/// A gap between two polls that is long beside a system call. With its timer slack, the shortest sleep is longer.
const NAP: Duration = Duration::from_micros(20);
/// The polls that are timed after a tick of the kernel, or after a nap.
const TIMED_POLLS: u32 = 1 << 8;

/// Tells a transport when to look at the descriptors that its polls usually leave out. A program that spins pays for the
/// precise clock only briefly after each tick.
#[derive(Debug, Default)]
pub struct Naps {
    tick: Duration,
    timed_polls: u32,
    polled_at: Duration,
    /// There has been a nap since the last look.
    napped: bool,
}

impl Naps {
    /// Counts a poll, and says whether it should look: once in each tick, and after a nap as soon as the program is `idle`.
    #[inline]
    pub fn is_due(&mut self, idle: bool) -> bool {
        self.is_due_at(idle, clock::coarse(), clock::now)
    }

    /// Whether the next poll must be counted. Otherwise, one in a few will do.
    #[inline(always)]
    pub(crate) fn is_timing(&self) -> bool {
        self.timed_polls > 0
    }

    #[inline(always)]
    fn is_due_at(&mut self, idle: bool, tick: Duration, now: impl FnOnce() -> Duration) -> bool {
        if tick != self.tick {
            *self = Self { tick, timed_polls: TIMED_POLLS, polled_at: now(), napped: false };
            return true;
        }
        if !self.is_timing() {
            return false;
        }
        let now = now();
        self.timed_polls -= 1;
        if now.saturating_sub(self.polled_at) >= NAP {
            self.timed_polls = TIMED_POLLS;
            self.napped = true;
        }
        self.polled_at = now;
        idle && std::mem::take(&mut self.napped)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The polls that look, and how many read the precise clock. Each is a gap in nanoseconds, and whether it is idle.
    fn within_one_tick(polls: &[(u64, bool)]) -> (Vec<usize>, u32) {
        let tick = Duration::from_secs(1);
        let mut naps = Naps::default();
        let mut now = tick;
        let mut readings = 0;
        let looks = (0..polls.len()).filter(|at| {
            let (gap, idle) = polls[*at];
            now += Duration::from_nanos(gap);
            naps.is_due_at(idle, tick, || {
                readings += 1;
                now
            })
        });
        (looks.collect(), readings)
    }

    #[test]
    fn a_spinner_looks_once_and_soon_stops_reading_the_clock() {
        assert_eq!(within_one_tick(&[(30, true); 10_000]), (vec![0], 1 + TIMED_POLLS));
    }

    #[test]
    fn each_nap_earns_a_look_even_with_spins_between() {
        let round = [&[(60_000, true)][..], &[(30, true); 99]].concat();
        assert_eq!(within_one_tick(&round.repeat(6)).0, [0, 100, 200, 300, 400, 500]);
    }

    #[test]
    fn the_look_waits_until_the_traffic_is_served() {
        let polls = [(0, true), (60_000, false), (30, false), (30, true), (30, true)];
        assert_eq!(within_one_tick(&polls).0, [0, 3]);
    }
}
