//! `cargo xtask snapshot`: the record of what users may rely on, and how the tree differs from it.

#![forbid(unsafe_code)]

mod api;
mod diff;
mod flags;
mod listing;
mod paths;
mod record;
mod rustdoc;
mod settings;

use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;
use xtask::{history, workspace};

use record::Mode;

/// Rewrites snapshot/, the record of the public API, the flags and the setting names
#[derive(Parser)]
#[command(bin_name = "cargo xtask snapshot")]
struct Line {
    /// Write nothing, and fail if the tree differs from the record
    #[arg(long)]
    check: bool,
    /// Rewrite it even if that breaks what was added since the release
    #[arg(long, conflicts_with = "check")]
    allow_breaks: bool,
}

fn main() -> ExitCode {
    let mode = match Line::parse() {
        Line { check: true, .. } => Mode::Check,
        Line { allow_breaks: true, .. } => Mode::AllowBreaks,
        Line { .. } => Mode::Rewrite,
    };
    // Returning the error would bury the report under a backtrace in CI.
    run(mode)
        .inspect_err(|error| eprintln!("error: {error:#}"))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

fn run(mode: Mode) -> Result<()> {
    let mut tree = rustdoc::libraries()?;
    tree.insert("flags.txt".into(), flags::list());
    tree.insert("settings.txt".into(), settings::list()?);
    let released = tempfile::tempdir()?;
    history::extract("snapshot", released.path())?;
    record::keeps_promises(released.path(), &tree)?;
    record::reconcile(&workspace::root().join("snapshot"), &tree, mode)
}
