//! What the benchmarks share: which sizes to try, how many rounds to make, and the clock.

use std::ops::Range;
use std::time::Instant;

use hdrhistogram::Histogram;

use crate::harness::{Measurement, Percentiles};
use crate::{Failure, Outcome, Side};

/// One side of a benchmark at one size. A round is a round trip, or a window of transfers.
pub trait Exercise {
    /// Gives the buffers the payloads numbered `id`.
    fn stamp(&mut self, id: u64) -> Outcome;

    /// Makes `count` rounds, and leaves nothing in flight.
    fn rounds(&mut self, count: u64) -> Outcome;

    /// Checks every byte that the last round brought against the payloads numbered `id`.
    fn check(&mut self, id: u64) -> Outcome;
}

/// Whether every transfer is checked. Otherwise only the last round is, after the clock has stopped.
pub fn verifies(side: &Side) -> bool {
    side.options.verify || !side.options.measure
}

/// Runs `body` for each size.
pub fn each_size(side: &Side, mut body: impl FnMut(usize) -> Outcome) -> Outcome {
    let sweep = side.options.measure && side.options.sizes.is_empty();
    let sizes = if sweep { (3..=22).map(|power| 1 << power).collect() } else { side.sizes() };
    for size in sizes {
        if size > side.info.attributes.max_message {
            return Err(Failure::unclaimed(&side.info, format_args!("transfers of {size} bytes")));
        }
        body(size).map_err(|failure| failure.during(format_args!("at {size} bytes")))?;
    }
    Ok(())
}

/// How much work to do at one size.
#[derive(Clone, Copy)]
pub struct Plan {
    pub size: usize,
    /// The iterations in a round.
    pub window: usize,
    /// The transfers in an iteration.
    legs: u32,
    warmup_rounds: u64,
    rounds: u64,
}

impl Plan {
    pub fn round_trips(side: &Side, size: usize) -> Self {
        let usual = if side.options.measure { ((256 << 20) / size.max(1)).clamp(1, 10_000) } else { 3 };
        Self::new(side, size, side.options.iterations.unwrap_or(usual as u64), 1, 2)
    }

    /// `own_buffers` says that each transfer of a window has a buffer to itself.
    pub fn windows(side: &Side, size: usize, own_buffers: bool) -> Self {
        let options = &side.options;
        let fit_a_gibibyte = ((1 << 30) / size.max(1)).max(1);
        let (iterations, window) = if options.measure { (fit_a_gibibyte.min(256_000), 64) } else { (8, 4) };
        let iterations = options.iterations.unwrap_or(iterations as u64);
        let window = options.window.unwrap_or(if own_buffers { window.min(fit_a_gibibyte) } else { window });
        Self::new(side, size, iterations, iterations.min(window as u64).max(1), 1)
    }

    fn new(side: &Side, size: usize, iterations: u64, window: u64, legs: u32) -> Self {
        let warmup_rounds = side.options.warmup.unwrap_or(iterations / 10).div_ceil(window);
        Self {
            size,
            window: window as usize,
            legs,
            warmup_rounds,
            rounds: iterations.div_ceil(window).max(1),
        }
    }

    /// Warms up, and returns when the timed rounds began and ended.
    pub fn time(&self, side: &Side, exercise: &mut impl Exercise) -> Outcome<Range<Instant>> {
        if !verifies(side) {
            exercise.stamp(0)?;
        }
        self.make(side, exercise, 0, self.warmup_rounds)?;
        let start = Instant::now();
        self.make(side, exercise, self.warmup_rounds, self.rounds)?;
        let end = Instant::now();
        if !verifies(side) {
            exercise.check(0)?;
        }
        Ok(start..end)
    }

    fn make(&self, side: &Side, exercise: &mut impl Exercise, first: u64, count: u64) -> Outcome {
        if verifies(side) {
            return (0..count).map(|nth| first.wrapping_add(nth)).try_for_each(|id| {
                exercise.stamp(id)?;
                exercise.rounds(1)?;
                side.advance();
                exercise.check(id)
            });
        }
        // Between batches the supervisor is told that all is well.
        let batch = ((256 << 20) / self.size.saturating_mul(self.window).max(1)).clamp(1, 1024);
        for done in (0..count).step_by(batch) {
            exercise.rounds((count - done).min(batch as u64))?;
            side.advance();
        }
        Ok(())
    }

    /// What `lanes` exercises that ran side by side come to.
    pub fn measurement(&self, span: Range<Instant>, lanes: usize) -> Measurement {
        let iterations = self.rounds.saturating_mul((self.window * lanes) as u64);
        let transfers = iterations as f64 * f64::from(self.legs);
        let usec_per_xfer = (span.end - span.start).as_secs_f64() * 1e6 / transfers;
        let mb_per_sec = self.size as f64 / usec_per_xfer;
        Measurement { size: self.size, iterations, usec_per_xfer, mb_per_sec, percentiles: None }
    }

    /// Makes the rounds again, and reads the clock after each.
    fn percentiles(&self, side: &Side, exercise: &mut impl Exercise) -> Outcome<Percentiles> {
        const HOUR: u64 = 3_600_000_000_000;
        let mut nanoseconds = Histogram::<u64>::new_with_max(HOUR, 3).map_err(Failure::new)?;
        exercise.rounds(1)?;
        let mut last = Instant::now();
        for _ in 0..self.rounds {
            exercise.rounds(1)?;
            let now = Instant::now();
            nanoseconds.saturating_record((now - std::mem::replace(&mut last, now)).as_nanos() as u64);
            side.advance();
        }
        let at = |quantile| nanoseconds.value_at_quantile(quantile) as f64 / 1e3 / f64::from(self.legs);
        Ok(Percentiles { usec_p50: at(0.5), usec_p99: at(0.99), usec_p999: at(0.999), usec_max: at(1.0) })
    }

    /// Times `exercise` and reports the result.
    pub fn run(&self, side: &Side, exercise: &mut impl Exercise) -> Outcome {
        side.barrier()?;
        let mut measurement = self.measurement(self.time(side, exercise)?, 1);
        if side.options.percentiles && self.legs == 2 {
            side.barrier()?;
            measurement.percentiles = Some(self.percentiles(side, exercise)?);
        }
        report(side, measurement)
    }
}

/// Reports a size once the other side has passed it too.
pub fn report(side: &Side, measurement: Measurement) -> Outcome {
    side.barrier()?;
    if side.options.measure {
        side.line.report(measurement);
    }
    Ok(())
}
