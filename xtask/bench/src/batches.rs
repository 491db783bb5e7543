//! The timed batches that the two-rank programs print.
//!
//! Whether two cores share a cache matters more than any library, and a hypervisor may change it at any moment. So each
//! batch counts towards the kind of cores that it began and ended on.

use std::collections::HashSet;
use std::process::Command;
use std::time::Duration;

use anyhow::{Result, ensure};
use xtask::process::Run;

use crate::sweep::Spread;

const LIMIT: Duration = Duration::from_secs(60);
/// From this many ns for a cache line to cross, the cores share no cache.
const DISTANT: f64 = 120.0;
/// A figure needs this many batches.
const FEWEST: usize = 9;

#[derive(Clone, Copy, PartialEq)]
pub enum Cores {
    Near,
    Distant,
}

impl Cores {
    pub const ALL: [Self; 2] = [Self::Near, Self::Distant];

    pub fn name(self) -> &'static str {
        match self {
            Self::Near => "near",
            Self::Distant => "distant",
        }
    }
}

struct Batch {
    work: String,
    micros: f64,
    /// Before and after.
    cores: [Cores; 2],
}

impl Batch {
    fn parse(line: &str) -> Option<Self> {
        let [work, micros, before, after] = line.split('\t').collect::<Vec<_>>()[..] else { return None };
        let kind = |nanos: f64| if nanos >= DISTANT { Cores::Distant } else { Cores::Near };
        let cores = [kind(before.parse().ok()?), kind(after.parse().ok()?)];
        Some(Self { work: work.into(), micros: micros.parse().ok()?, cores })
    }
}

/// All that one contestant printed.
#[derive(Default)]
pub struct Batches(Vec<Batch>);

impl Batches {
    /// Runs the jobs in turn, again and again.
    pub fn measure(jobs: &[Command], rounds: u32) -> Result<Vec<Self>> {
        let mut results: Vec<_> = jobs.iter().map(|_| Self::default()).collect();
        for _ in 0..rounds {
            for (job, batches) in jobs.iter().zip(&mut results) {
                let line = tempfile::NamedTempFile::new_in("/dev/shm")?;
                line.as_file().set_len(8)?;
                let said = job.bounded(LIMIT).env("LINE", line.path()).read()?;
                batches.add(&said);
                ensure!(!batches.0.is_empty(), "{} gave no times\n{said}", job.line());
            }
        }
        Ok(results)
    }

    fn add(&mut self, said: &str) {
        self.0.extend(said.lines().filter_map(Batch::parse));
    }

    pub fn median(&self, work: &str, cores: Cores) -> Option<f64> {
        let times = self.0.iter().filter(|batch| batch.work == work && batch.cores == [cores; 2]);
        (times.clone().count() >= FEWEST).then(|| Spread::of(times.map(|batch| batch.micros)).median)
    }

    /// In the order that they ran.
    pub fn works(&self) -> Vec<&str> {
        let mut seen = HashSet::new();
        self.0.iter().map(|batch| &*batch.work).filter(|work| seen.insert(*work)).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_batch_counts_only_for_cores_that_stayed_as_they_were() {
        let mut batches = Batches::default();
        batches.add(&"a warning\nsum\t1.5\t40\t50\nsum\t9\t40\t200\n".repeat(FEWEST));
        batches.add(&"sum\t7\t200\t200\n".repeat(FEWEST - 1));
        assert_eq!(Cores::ALL.map(|cores| batches.median("sum", cores)), [Some(1.5), None]);
    }
}
