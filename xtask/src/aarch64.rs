//! A build for aarch64, and its tests under QEMU's emulation of one process.

use std::process::Command;

use anyhow::{Context, Result};
use xtask::process::{Run, find};
use xtask::workspace::{Built, cargo};
use xtask::{apt, command};

use crate::checklist::{Checklist, not_run};
use crate::test::LIMIT;
use crate::{pair, tally};

const TARGET: &str = "aarch64-unknown-linux-gnu";
const COMPILER: &str = "aarch64-linux-gnu-gcc";
const EMULATOR: [&str; 3] = ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu"];
const PACKAGES: &[&str] = &["gcc-aarch64-linux-gnu", "libc6-dev-arm64-cross", "qemu-user"];

/// With all features, these hold every published crate but the simulator.
const PROGRAMS: &str = "--all-features -p fabtest -p fabcp -p ferrofab-ofi-plugin";

/// The engine, and the lock and the ring, which have code for each processor.
const TESTED: &str = "--tests -p ferrofab-engine -p ferrofab-os -p ferrofab-shm";

/// Whether all that [`test`] needs is here now.
pub fn prepare() -> Result<bool> {
    if cfg!(target_arch = "aarch64") {
        eprintln!("This host is one, so the other parts test it.");
        return Ok(false);
    }
    apt::install(PACKAGES)?;
    let tools = [COMPILER, EMULATOR[0]].into_iter().try_for_each(|tool| find(tool).map(drop).context(tool));
    match tools.and_then(|()| command!("rustup", "target", "add", TARGET).read()) {
        Ok(_) => Ok(true),
        Err(error) => not_run(&format!("a tool for aarch64 is missing: {error:#}")).map(|()| false),
    }
}

pub fn test(list: &mut Checklist) {
    list.step("the engine's tests on aarch64", || {
        let mut tests = cross(&format!("test --no-fail-fast {TESTED}"));
        tally::all_ran(&tests.env("PROPTEST_CASES", "16").bounded(LIMIT).tee()?)
    });
    let build = || Built::by_command(&mut cross(&format!("build {PROGRAMS}")))?.binary("fabtest");
    let Some(fabtest) = list.step("building for aarch64", build) else { return };
    for provider in ["tcp", "shm"] {
        list.step(format!("suite on {provider} on aarch64"), || {
            // fabtest cannot start its own server, since the kernel may not know how to run it.
            let side = || {
                let mut run = command!(EMULATOR[0]);
                run.args(&EMULATOR[1..]).arg(&fabtest).args(["run", "-p", provider]);
                run
            };
            tally::all_ran_but(&pair::run(side(), side())?, &tally::NO_LOCAL_WINDOWS)
        });
    }
}

fn cross(arguments: &str) -> Command {
    // Unoptimised, the suite takes minutes under emulation. Fully optimised, so does the build.
    let profile = "--profile checked --config profile.checked.opt-level=1";
    let mut cargo = cargo(&format!("{arguments} --target {TARGET} {profile}"));
    cargo.env("CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER", COMPILER);
    cargo.env("CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_RUNNER", EMULATOR.join(" "));
    cargo
}
