//! Monotonic time, as the span since boot.

use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};

fn read(clock: ClockId) -> Duration {
    Duration::try_from(clock_gettime(clock)).unwrap_or_default()
}

/// The time now.
pub fn now() -> Duration {
    read(ClockId::Monotonic)
}

/// The time at the kernel's last tick: a few milliseconds behind [`now`], and several times cheaper.
#[inline]
pub fn coarse() -> Duration {
    read(ClockId::MonotonicCoarse)
}
