//! The order of the trials, their lengths, and the statistics of their results.

use std::time::Duration;

use anyhow::{Context, Result};

use crate::trial::{Contestant, LARGE, Provider, Traffic, Trial, WINDOW, Work, size_name};

/// The times of one kind of work at one size.
pub struct Row {
    pub work: Work,
    pub size: u64,
    /// Each contestant's microseconds a transfer, round by round. Ours come first.
    pub times: Vec<(Contestant, Vec<f64>)>,
}

/// The median of some values, and their ends.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Spread {
    pub low: f64,
    pub median: f64,
    pub high: f64,
}

impl Spread {
    pub fn of(values: impl Iterator<Item = f64>) -> Self {
        let mut values: Vec<_> = values.collect();
        values.sort_by(f64::total_cmp);
        let last = values.len() - 1;
        Self {
            low: values[0],
            median: values[last / 2].midpoint(values[last.div_ceil(2)]),
            high: values[last],
        }
    }
}

impl Row {
    /// Each contestant's results, in the work's unit.
    pub fn figures(&self) -> impl Iterator<Item = (Contestant, Spread)> {
        let figure = |time: &f64| self.work.figure(self.size, *time);
        self.times.iter().map(move |(who, times)| (*who, Spread::of(times.iter().map(figure))))
    }

    /// The faster peer, and its time over ours. Rounds are paired, so that a drift in the machine cancels.
    pub fn speed_up(&self) -> (Contestant, Spread) {
        let median = |times: &[f64]| Spread::of(times.iter().copied()).median;
        let peers =
            self.times.iter().filter(|(who, _)| matches!(who, Contestant::Libfabric | Contestant::Ucx));
        let (rival, theirs) =
            peers.min_by(|a, b| median(&a.1).total_cmp(&median(&b.1))).expect("libfabric does all work");
        (*rival, Spread::of(theirs.iter().zip(&self.times[0].1).map(|(theirs, ours)| theirs / ours)))
    }
}

pub struct Sweep {
    pub provider: Provider,
    pub traffic: Traffic,
    pub sizes: Vec<u64>,
    pub rounds: u32,
    /// How long the timed part of a trial should last.
    pub time: Duration,
}

impl Sweep {
    /// Measures each row with `run`, which returns the microseconds a transfer, and shows it to `done`.
    pub fn run(&self, mut run: impl FnMut(Trial) -> Result<f64>, done: impl Fn(&Row)) -> Result<Vec<Row>> {
        let mut run = |trial: Trial| {
            let Trial { contestant, work, size, .. } = trial;
            run(trial)
                .with_context(|| format!("{}, {} at {}", contestant.name(), work.name(), size_name(size)))
        };
        let mut rows = Vec::new();
        for work in Work::ALL {
            for &size in self.sizes.iter().filter(|&&size| work != Work::Owned || size >= LARGE) {
                rows.push(self.row(work, size, &mut run)?);
                done(&rows[rows.len() - 1]);
            }
        }
        Ok(rows)
    }

    fn row(&self, work: Work, size: u64, run: &mut impl FnMut(Trial) -> Result<f64>) -> Result<Row> {
        let contestants = work.contestants(self.provider);
        let mut run = |contestant, iterations| {
            run(Trial { contestant, traffic: self.traffic, work, size, iterations: whole(work, iterations) })
        };
        // A contestant's best time so far, at first a short pilot's, tells how many iterations fill the time.
        let pilot = ((32 << 20) / size).min(if work == Work::Latency { 500 } else { 4096 });
        let mut best: Vec<f64> = contestants.iter().map(|who| run(*who, pilot)).collect::<Result<_>>()?;
        let budget = self.time.as_secs_f64() * 1e6 / if work == Work::Latency { 2.0 } else { 1.0 };

        let mut times: Vec<_> = contestants.iter().map(|who| (*who, Vec::new())).collect();
        for round in 0..self.rounds as usize {
            // Each round starts with another contestant, so that none always inherits the same caches.
            for turn in (round..round + contestants.len()).map(|turn| turn % contestants.len()) {
                let time = run(contestants[turn], (budget / best[turn]) as u64)?;
                best[turn] = best[turn].min(time);
                times[turn].1.push(time);
            }
        }
        Ok(Row { work, size, times })
    }
}

/// Enough round trips to mean something, or whole windows.
fn whole(work: Work, iterations: u64) -> u64 {
    if work == Work::Latency { iterations.max(8) } else { iterations.max(1).next_multiple_of(WINDOW) }
}

#[cfg(test)]
pub mod tests {
    use super::*;

    pub fn row(work: Work, size: u64, times: [[f64; 3]; 4]) -> Row {
        let times = work.contestants(Provider::Shm).iter().copied().zip(times.map(Vec::from)).collect();
        Row { work, size, times }
    }

    #[test]
    fn the_median_of_an_even_count_is_between_the_middle_two() {
        assert_eq!(Spread::of([4.0, 1.0, 9.0, 2.0].into_iter()), Spread { low: 1.0, median: 3.0, high: 9.0 });
        assert_eq!(Spread::of([5.0].into_iter()), Spread { low: 5.0, median: 5.0, high: 5.0 });
    }

    #[test]
    fn the_rival_is_the_faster_peer_and_never_the_floor() {
        let row = row(Work::Latency, 8, [[1.0, 2.0, 4.0], [1.0, 9.0, 9.0], [2.0, 8.0, 2.0], [0.1; 3]]);
        assert_eq!(row.speed_up(), (Contestant::Ucx, Spread { low: 0.5, median: 2.0, high: 4.0 }));
    }

    #[test]
    fn contestants_take_turns_with_counts_that_fill_the_time() {
        let time = Duration::from_millis(64);
        let sweep =
            Sweep { provider: Provider::Tcp, traffic: Traffic::Rpc, sizes: vec![8, LARGE], rounds: 2, time };
        let mut trials = Vec::new();
        let pretend = |trial: Trial| {
            trials.push(trial);
            Ok(if trial.contestant == Contestant::Ferrofab { 10.0 } else { 100.0 })
        };
        let rows = sweep.run(pretend, |_| {}).unwrap();

        let owned = rows.iter().filter(|row| row.work == Work::Owned);
        assert_eq!(owned.map(|row| row.size).collect::<Vec<_>>(), [LARGE]);
        assert_eq!(
            rows[4].times,
            [
                (Contestant::Ferrofab, vec![10.0; 2]),
                (Contestant::Libfabric, vec![100.0; 2]),
                (Contestant::Ucx, vec![100.0; 2])
            ]
        );
        let counts: Vec<_> = trials.iter().filter(|t| t.work == Work::Owned).map(|t| t.iterations).collect();
        assert_eq!(counts, [512, 512, 512, 6400, 640, 640, 640, 640, 6400]);
        assert!(trials.iter().all(|trial| trial.traffic == Traffic::Rpc));
    }
}
