//! Named steps that all run even if one fails, and a summary at the end.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

#[derive(Default)]
pub struct Checklist {
    done: Vec<(String, Duration, Result<()>)>,
}

impl Checklist {
    /// Returns what the step made, unless it failed.
    pub fn step<T>(&mut self, name: impl Into<String>, step: impl FnOnce() -> Result<T>) -> Option<T> {
        let name = name.into();
        eprintln!("\n=== {name}");
        let start = Instant::now();
        let mut made = None;
        let outcome = step().map(|it| made = Some(it));
        self.done.push((name, start.elapsed(), outcome));
        made
    }

    pub fn finish(self) -> Result<()> {
        eprintln!();
        for (name, time, outcome) in &self.done {
            let verdict = if outcome.is_ok() { "ok" } else { "FAILED" };
            eprintln!("{verdict:6} {:4} s  {name}", time.as_secs());
            if let Err(error) = outcome {
                eprintln!("{:15}{error:#}", "");
            }
        }
        let failed = self.done.iter().filter(|(.., outcome)| outcome.is_err()).count();
        ensure!(failed == 0, "{failed} of {} steps failed", self.done.len());
        Ok(())
    }
}

/// For a step that lacks a tool. Only CI takes that for a failure.
pub fn not_run(why: &str) -> Result<()> {
    ensure!(std::env::var_os("CI").is_none(), "{why}");
    eprintln!("NOT RUN: {why}");
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failure_counts_and_later_steps_still_run() {
        let mut list = Checklist::default();
        assert_eq!(list.step("first", || anyhow::bail!("no")), None::<u8>);
        assert_eq!(list.step("second", || Ok(2)), Some(2));
        assert_eq!(list.finish().unwrap_err().to_string(), "1 of 2 steps failed");
    }
}
