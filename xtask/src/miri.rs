//! The engine's own tests under Miri, which finds undefined behaviour.

use anyhow::{Context, Result};
use xtask::command;
use xtask::process::Run;
use xtask::workspace;

use crate::tally;
use crate::test::LIMIT;

/// Miri comes with no other.
const TOOLCHAIN: &str = "nightly";

/// Miri interprets, so a property test gets a few cases in place of hundreds.
const FLAGS: &str = "-Zmiri-env-set=PROPTEST_CASES=2";

pub fn test() -> Result<()> {
    if let Err(error) = install().context("Miri needs rustup, and a nightly toolchain that has it") {
        eprintln!("NOT RUN: {error:#}");
        return Ok(());
    }
    let mut tests = command!("rustup", "run", TOOLCHAIN, "cargo", "miri", "test");
    tests.args(["--package", "ferrofab-engine", "--lib"]).current_dir(workspace::root());
    // Our own cargo names itself there, and Miri would build with it.
    tests.env_remove("CARGO").env("MIRIFLAGS", FLAGS);
    tally::all_ran(&tests.bounded(LIMIT).tee()?)
}

/// A toolchain that is already here stays at its version.
fn install() -> Result<()> {
    let toolchains = command!("rustup", "toolchain", "list").read()?;
    let name = format!("{TOOLCHAIN}-{}-", std::env::consts::ARCH);
    let mut rustup = command!("rustup");
    if toolchains.lines().any(|line| line.starts_with(&name)) {
        rustup.args(["component", "add", "--toolchain", TOOLCHAIN, "miri", "rust-src"]);
    } else {
        rustup.args(["toolchain", "install", TOOLCHAIN, "--no-self-update", "--profile", "minimal"]);
        rustup.args(["--component", "miri,rust-src"]);
    }
    rustup.read().map(drop)
}
