//! What a person sees: troubles, a count of the files, and on a terminal a progress bar.

use std::fmt::{self, Display};
use std::io::Write;
use std::path::{Path, PathBuf};

use indicatif::{ProgressBar, ProgressStyle};

/// Text that cannot drive a terminal or forge a line. Some of it is a peer's.
fn inert(text: impl Display) -> String {
    let escape = |c: char| if "\"'\\".contains(c) { c.to_string() } else { c.escape_debug().to_string() };
    text.to_string().chars().take(8192).map(escape).collect()
}

/// What went wrong with `path`. A very long path loses its middle, so that the cause is kept.
pub fn describe(path: &Path, error: &anyhow::Error) -> String {
    const HALF: usize = 1000;
    let text: Vec<char> = format!("{path:?}: {error:#}").chars().collect();
    if text.len() <= 2 * HALF {
        return text.iter().collect();
    }
    text[..HALF].iter().chain(&['…']).chain(&text[text.len() - HALF..]).collect()
}

pub fn say(text: impl Display) {
    // There is nowhere else to say that this failed.
    let _ = std::io::stderr().write_all(format!("fabcp: {}\n", inert(text)).as_bytes());
}

/// Counts files and links. Anything else that the sender left out counts as one file.
#[derive(Default)]
pub struct Tally {
    pub found: u64,
    pub copied: u64,
    pub unchanged: u64,
    /// Sent whole, with no word yet from the receiver.
    pub unconfirmed: u64,
    /// Whether the sender may have had more than were found.
    pub partial: bool,
}

impl Display for Tally {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {} copied, ", self.copied, if self.copied == 1 { "file" } else { "files" })?;
        for (count, state) in [(self.unchanged, "unchanged"), (self.unconfirmed, "sent but not confirmed")] {
            if count > 0 {
                write!(f, "{count} {state}, ")?;
            }
        }
        match self.found.saturating_sub(self.copied + self.unchanged + self.unconfirmed) {
            0 if self.partial => write!(f, "an unknown number not copied"),
            rest if self.partial => write!(f, "at least {rest} not copied"),
            rest => write!(f, "{rest} not copied"),
        }
    }
}

pub struct Report {
    bar: ProgressBar,
    /// Starts each line: on the server, the client's address.
    prefix: String,
    /// How many things were not copied or not removed.
    pub troubles: u64,
    /// Whether the copy ended before it had tried every file.
    pub stopped: bool,
    pub tally: Tally,
}

impl Report {
    /// The bar shows only if standard error is a terminal.
    pub fn with_bar() -> Self {
        let template = "{wide_msg} [{bar:24}] {bytes:>10} of {total_bytes:<10} {bytes_per_sec:>12} {eta:>4}";
        let style = ProgressStyle::with_template(template).unwrap_or_else(|_| ProgressStyle::default_bar());
        Self::new(ProgressBar::new(0).with_style(style.progress_chars("=> ")), String::new())
    }

    pub fn for_client(address: impl Display) -> Self {
        Self::new(ProgressBar::hidden(), format!("{address}: "))
    }

    fn new(bar: ProgressBar, prefix: String) -> Self {
        Self { bar, prefix, troubles: 0, stopped: false, tally: Tally::default() }
    }

    pub fn begin(&self, path: impl FnOnce() -> PathBuf, size: u64) {
        if !self.bar.is_hidden() {
            self.bar.set_length(self.bar.position().saturating_add(size));
            self.bar.set_message(inert(path().display()));
        }
    }

    pub fn advance(&self, bytes: u64) {
        self.bar.inc(bytes);
    }

    pub fn note(&self, text: impl Display) {
        self.bar.suspend(|| say(format_args!("{}{text}", self.prefix)));
    }

    pub fn trouble(&mut self, text: impl Display) {
        self.troubles += 1;
        self.note(text);
    }

    pub fn stop(&mut self, why: impl Display) {
        self.stopped = true;
        self.trouble(why);
    }
}

impl Drop for Report {
    fn drop(&mut self) {
        if self.bar.position() > 0 { self.bar.abandon() } else { self.bar.finish_and_clear() }
    }
}
