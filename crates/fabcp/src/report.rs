//! What a person sees: troubles, and on a terminal a progress bar.

use std::fmt::Display;
use std::io::Write;
use std::path::Path;

use indicatif::{ProgressBar, ProgressStyle};

/// Text that cannot drive a terminal or forge a line. Some of it is a peer's.
fn inert(text: impl Display) -> String {
    let escape = |c: char| if "\"'\\".contains(c) { c.to_string() } else { c.escape_debug().to_string() };
    text.to_string().chars().take(8192).map(escape).collect()
}

pub fn say(text: impl Display) {
    // There is nowhere else to say that this failed.
    let _ = std::io::stderr().write_all(format!("fabcp: {}\n", inert(text)).as_bytes());
}

pub struct Report {
    bar: ProgressBar,
    /// Starts each line: on the server, the client's address.
    prefix: String,
    /// How many things were not copied or not removed.
    pub troubles: u64,
}

impl Report {
    /// The bar shows only if standard error is a terminal.
    pub fn with_bar() -> Self {
        let template = "{wide_msg} [{bar:24}] {bytes:>10} of {total_bytes:<10} {bytes_per_sec:>12} {eta:>4}";
        let style = ProgressStyle::with_template(template).unwrap_or_else(|_| ProgressStyle::default_bar());
        Self {
            bar: ProgressBar::new(0).with_style(style.progress_chars("=> ")),
            prefix: String::new(),
            troubles: 0,
        }
    }

    pub fn for_client(address: impl Display) -> Self {
        Self { bar: ProgressBar::hidden(), prefix: format!("{address}: "), troubles: 0 }
    }

    pub fn begin(&self, path: &Path, size: u64) {
        if !self.bar.is_hidden() {
            self.bar.set_length(self.bar.position().saturating_add(size));
            self.bar.set_message(inert(path.display()));
        }
    }

    pub fn advance(&self, bytes: usize) {
        self.bar.inc(bytes as u64);
    }

    pub fn trouble(&mut self, text: impl Display) {
        self.troubles += 1;
        self.bar.suspend(|| say(format_args!("{}{text}", self.prefix)));
    }
}

impl Drop for Report {
    fn drop(&mut self) {
        if self.bar.position() > 0 { self.bar.abandon() } else { self.bar.finish_and_clear() }
    }
}
