//! How much may be on its way by one of several connections.
//!
//! Each is given about as much as it delivers in the same short time. So unequal rails need no weights, the end of a
//! message arrives by all of them together, and a short message is never far behind.

use std::time::Duration;

/// The queue that a connection may have, beyond twice its shortest round trip.
const QUEUE: Duration = Duration::from_millis(10);
const LEAST: usize = 128 << 10;

pub(super) struct Pacing {
    /// The payload that it has been given, and that the peer has had by it. Both wrap.
    given: u32,
    heard: u32,
    limit: usize,
    least: usize,
    most: usize,
    /// The byte whose round trip is being timed, and when it was given.
    probe: Option<(u32, Duration)>,
    shortest: Duration,
    /// It has reached its limit since the last probe.
    limited: bool,
}

impl Pacing {
    pub(super) fn new(window: usize) -> Self {
        let least = LEAST.min(window / 4);
        let (most, shortest) = (window / 2, Duration::MAX);
        Self { given: 0, heard: 0, limit: least, least, most, probe: None, shortest, limited: false }
    }

    pub(super) fn outstanding(&self) -> usize {
        self.given.wrapping_sub(self.heard) as usize
    }

    pub(super) fn limit(&self) -> usize {
        self.limit
    }

    /// The share of its limit that is in use, in no particular unit.
    pub(super) fn load(&self) -> usize {
        (self.outstanding() << 10) / self.limit
    }

    pub(super) fn give(&mut self, len: usize, now: Option<Duration>) {
        self.given = self.given.wrapping_add(len as u32);
        self.probe = self.probe.or(now.map(|now| (self.given, now)));
        self.limited |= self.outstanding() >= self.limit;
    }

    /// Takes the peer's count. Returns whether that ends a probe.
    pub(super) fn hear(&mut self, heard: u32) -> bool {
        self.heard = heard;
        self.is_answered()
    }

    pub(super) fn is_answered(&self) -> bool {
        self.probe.is_some_and(|(mark, _)| self.heard.wrapping_sub(mark) as i32 >= 0)
    }

    /// Follows a probe that has been answered.
    pub(super) fn adjust(&mut self, now: Duration) {
        let Some((_, since)) = self.probe.take() else { return };
        let delay = now.saturating_sub(since);
        self.shortest = self.shortest.min(delay);
        if delay > 2 * self.shortest + QUEUE {
            self.limit = self.least.max(self.limit / 4 * 3);
        } else if self.limited {
            self.limit = self.most.min(self.limit / 2 * 3);
        }
        self.limited = false;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The limit after many rounds on a cable with that many bytes a second, which is kept full.
    fn settled(rate: f64, latency: Duration) -> usize {
        let (mut pacing, mut now) = (Pacing::new(64 << 20), Duration::ZERO);
        for _ in 0..100 {
            let len = pacing.limit();
            pacing.give(len, Some(now));
            now += latency + Duration::from_secs_f64(len as f64 / rate);
            assert!(pacing.hear(pacing.given));
            pacing.adjust(now);
        }
        pacing.limit()
    }

    #[test]
    fn the_limit_follows_the_rate_and_covers_the_round_trip() {
        let [slow, fast] = [1e8, 1e9].map(|rate| settled(rate, Duration::ZERO));
        assert!(
            (800_000..2_000_000).contains(&slow) && (5 * slow..20 * slow).contains(&fast),
            "{slow} {fast}"
        );
        assert!(settled(1e8, Duration::from_millis(50)) > 5_000_000);
    }
}
