//! Deadlines that run only while somebody polls.

use std::time::Duration;

/// Ticks once a period. A long gap between polls is one tick, so a pause of our own never expires a peer.
pub(crate) struct Ticker {
    period: Duration,
    due: Option<Duration>,
}

impl Ticker {
    pub(crate) fn new(period: Duration) -> Self {
        Self { period, due: None }
    }

    /// Starts or stops it, and returns when it is next due.
    pub(crate) fn run(&mut self, running: bool, now: Duration) -> Option<Duration> {
        self.due = running.then(|| self.due.unwrap_or(now + self.period));
        self.due
    }

    pub(crate) fn ticks(&mut self, now: Duration) -> bool {
        self.due.take_if(|due| *due <= now).is_some()
    }
}
