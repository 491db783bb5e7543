//! `cargo xtask soak`: the sizes and counts that are too large for every test run.

use std::process::Command;
use std::time::Duration;

use anyhow::Result;
use xtask::command;
use xtask::process::Run;
use xtask::workspace::{Built, cargo};

use crate::checklist::Checklist;
use crate::{tally, test};

pub const PROVIDERS: [&str; 2] = ["tcp", "shm"];

/// Each process's address space, in GiB: room for two of the largest buffers.
pub const MEMORY_CAP: u64 = 10;

const LIMIT: Duration = Duration::from_secs(3600);

/// Tests read this to use their full counts.
pub const FULL_SCALE: (&str, &str) = ("FERROFAB_TEST_SCALE", "full");

/// One checked transfer of more bytes than 32 bits can count.
const HUGE: &str = "-S 4100MiB -I 1 -w 0 -W 1 -v";

/// Arguments for fabtest. The long runs turn over every ring, credit and pool many thousands of times.
const RUNS: [(&str, &str); 9] = [
    ("msg_bw", HUGE),
    ("rdm_tagged_bw", HUGE),
    ("rma_bw -o write", HUGE),
    ("rma_bw -o read", HUGE),
    ("rdm_tagged_pingpong", "-S 8 -I 2000000 -v"),
    ("rdm_tagged_bw", "-S 8 -I 50000000 -v"),
    ("msg_bw", "-S 4k -I 2000000 -v"),
    ("rdm_tagged_bw", "-S 1MiB -I 10000 -v"),
    ("rma_bw -o write", "-S 64k -I 100000 -v"),
];

pub fn run(providers: &[&str], gibibytes: u64) -> Result<()> {
    test::install_packages()?;
    let cap = format!("--as={}", gibibytes.saturating_mul(1 << 30));
    let fabtest = Built::by("--release --package fabtest")?.binary("fabtest")?;
    let fabtest = |arguments: &str| {
        let mut fabtest = Command::new(&fabtest);
        fabtest
            .args(arguments.split(' '))
            .args(["--timeout", &LIMIT.as_secs().to_string()])
            .envs([FULL_SCALE]);
        fabtest.under(command!("prlimit", &cap)).bounded(LIMIT)
    };

    let mut list = Checklist::default();
    for provider in providers {
        for (test, options) in RUNS {
            let arguments = format!("{test} -p {provider} {options}");
            list.step(&arguments, || fabtest(&arguments).run());
        }
        let arguments = format!("run -p {provider}");
        list.step(&arguments, || tally::all_ran_but(&fabtest(&arguments).tee()?, &tally::NO_LOCAL_WINDOWS));
    }
    list.step("workspace tests at full scale", || {
        let mut tests = cargo("test --release --workspace --tests --no-fail-fast --exclude ferrofab-verbs");
        // As a runner, the cap holds for the tests but not for their build. The tools have no large cases.
        tests.args(["--config", &format!("target.'cfg(all())'.runner = ['prlimit', '{cap}']")]);
        tests.args(["--exclude", "xtask*"]).envs([FULL_SCALE]).bounded(LIMIT).run()
    });
    list.finish()
}
