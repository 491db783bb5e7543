//! Results as they come: for a person or as JSON, with a summary at the end.

use std::fs::File;
use std::io::{self, Write};
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressStyle};
use serde::Serialize;

use super::plan::Plan;
use super::{Status, Stop, junit};
use crate::Verdict;
use crate::harness::Measurement;
use crate::harness::failure::printable;

/// One run of one case.
#[derive(Clone, Default, Serialize)]
pub struct Title {
    pub test: String,
    pub provider: String,
    pub endpoint: String,
}

pub struct Record {
    pub title: Title,
    pub verdict: Verdict,
    pub time: Duration,
    /// The command that runs it again.
    pub command: String,
}

#[derive(Serialize)]
struct JsonLine<'a> {
    #[serde(flatten)]
    title: &'a Title,
    status: &'a str,
    #[serde(flatten)]
    measurement: Option<&'a Measurement>,
    #[serde(skip_serializing_if = "Option::is_none")]
    reason: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    repeat: Option<&'a str>,
}

/// The most records that a client can make a server keep.
const MAX_RECORDS: usize = 10_000;

pub struct Report<'a> {
    plan: &'a Plan<'a>,
    junit: Option<File>,
    bar: ProgressBar,
    records: Vec<Record>,
    current: Title,
    started: Instant,
    measurements: usize,
    /// A failure to print a measurement, which the end of the case returns.
    printed: io::Result<()>,
}

impl<'a> Report<'a> {
    pub fn new(plan: &'a Plan<'a>) -> Result<Self, Stop> {
        let create =
            |path| File::create(path).map_err(|error| Stop::usage(format!("--junit {path:?}: {error}")));
        let junit = plan.args.junit.as_ref().map(create).transpose()?;
        let (bar, records, current, started) =
            (ProgressBar::hidden(), Vec::new(), Title::default(), Instant::now());
        Ok(Self { plan, junit, bar, records, current, started, measurements: 0, printed: Ok(()) })
    }

    /// Shows progress through `count` runs of the suite, if standard error is a terminal.
    pub fn expect(&mut self, count: usize) {
        if let Ok(style) = ProgressStyle::with_template("[{bar:30}] {pos}/{len} {wide_msg}")
            && self.plan.suite
        {
            self.bar = ProgressBar::new(count as u64).with_style(style.progress_chars("=> "));
        }
    }

    pub fn begin(&mut self, test: &str, provider: &str, endpoint: &str) {
        self.current =
            Title { test: printable(test), provider: printable(provider), endpoint: printable(endpoint) };
        self.started = Instant::now();
        self.measurements = 0;
        self.bar.set_message(self.current.to_string());
    }

    /// Returns whether the output is still open.
    pub fn measured(&mut self, measurement: &Measurement) -> bool {
        let printed = if self.plan.args.json {
            let measurement = Some(measurement);
            self.json(&JsonLine {
                title: &self.current,
                status: "passed",
                measurement,
                reason: None,
                repeat: None,
            })
        } else {
            self.row(measurement)
        };
        self.measurements += 1;
        if self.printed.is_ok() {
            self.printed = printed;
        }
        self.printed.is_ok()
    }

    fn row(&self, measurement: &Measurement) -> io::Result<()> {
        let Measurement { size, iterations, usec_per_xfer, mb_per_sec, percentiles } = measurement;
        let mut heading =
            format!("{:>11}{:>12}{:>14}{:>12}{:>12}", "bytes", "iterations", "usec/xfer", "MB/s", "Mxfers/s");
        let rate = usec_per_xfer.recip();
        let mut row =
            format!("{size:>11}{iterations:>12}{usec_per_xfer:>14.4}{mb_per_sec:>12.2}{rate:>12.4}");
        if let Some(it) = percentiles {
            for (name, usec) in
                [("p50", it.usec_p50), ("p99", it.usec_p99), ("p99.9", it.usec_p999), ("max", it.usec_max)]
            {
                heading += &format!("{name:>11}");
                row += &format!("{usec:>11.3}");
            }
        }
        if self.measurements == 0 {
            self.print(&format!("{}\n{heading}", self.current))?;
        }
        self.print(&row)
    }

    pub fn end(&mut self, verdict: Verdict) -> io::Result<()> {
        let (title, time) = (std::mem::take(&mut self.current), self.started.elapsed());
        let command = self.plan.command(&title.test, &title.provider, &title.endpoint);
        let verdict = match verdict.explained(&title.provider, &title.test) {
            Verdict::Unsupported(why) => Verdict::Unsupported(printable(&why)),
            other => other,
        };
        let (status, word, reason, repeat) = match &verdict {
            Verdict::Passed => ("passed", "passed", None, None),
            Verdict::Failed(why) => ("failed", "FAILED", Some(&**why), Some(&*command)),
            Verdict::KnownFailure(why) => ("known_failure", "known", Some(&**why), None),
            Verdict::Unsupported(why) if self.plan.suite => ("unsupported", "skipped", Some(&**why), None),
            Verdict::Unsupported(why) => ("unsupported", "unsupported", Some(&**why), None),
        };
        let printed = if !self.plan.args.json {
            let detail = reason.map_or(format!(" in {:.2} s", time.as_secs_f64()), |why| format!(": {why}"));
            let repeat = repeat.map(|command| format!("\n    to repeat it: {command}")).unwrap_or_default();
            self.print(&format!("{word:7} {title}{detail}{repeat}"))
        } else if reason.is_some() || self.measurements == 0 {
            self.json(&JsonLine { title: &title, status, measurement: None, reason, repeat })
        } else {
            Ok(())
        };
        self.bar.inc(1);
        self.records.push(Record { title, verdict, time, command });
        if self.records.len() > MAX_RECORDS {
            return Err(io::Error::other(format!("there are more than {MAX_RECORDS}")));
        }
        std::mem::replace(&mut self.printed, Ok(())).and(printed)
    }

    /// Sums up what ran, even if the run `ended` early.
    pub fn finish(self, ended: Result<(), Stop>) -> Result<Status, Stop> {
        self.bar.finish_and_clear();
        let written = self
            .junit
            .as_ref()
            .map_or(Ok(()), |mut file| file.write_all(junit::document(&self.records).as_bytes()));
        let [passed, failed, skipped, known] = tally(&self.records);
        let mut printed = Ok(());
        if self.plan.suite && (ended.is_ok() || !self.records.is_empty()) {
            let failures = self.records.iter().filter(|record| matches!(record.verdict, Verdict::Failed(_)));
            let failures: String = failures.map(|record| format!("FAILED  {}\n", record.command)).collect();
            let known = if known == 0 { String::new() } else { format!(", {known} known failures") };
            let summary = format!("{failures}{passed} passed, {failed} failed, {skipped} skipped{known}");
            printed = if self.plan.args.json {
                writeln!(io::stderr(), "{summary}")
            } else {
                self.print(&format!("\n{summary}"))
            };
        }
        ended?;
        written.and(printed)?;
        Ok(match (passed, failed) {
            (_, 1..) => Status::Failed,
            (0, 0) => Status::Unsupported,
            (1.., 0) => Status::Passed,
        })
    }

    fn json(&self, line: &JsonLine<'_>) -> io::Result<()> {
        self.print(&serde_json::to_string(line)?)
    }

    fn print(&self, text: &str) -> io::Result<()> {
        self.bar.suspend(|| writeln!(io::stdout(), "{text}"))
    }
}

impl std::fmt::Display for Title {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} on {} ({})", self.test, self.provider, self.endpoint)
    }
}

/// How many passed, failed, were skipped, and failed in a known way.
pub fn tally(records: &[Record]) -> [usize; 4] {
    let mut counts = [0; 4];
    for record in records {
        counts[match record.verdict {
            Verdict::Passed => 0,
            Verdict::Failed(_) => 1,
            Verdict::Unsupported(_) => 2,
            Verdict::KnownFailure(_) => 3,
        }] += 1;
    }
    counts
}
