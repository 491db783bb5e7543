//! Jobs of the Rust API under the launchers of MPICH and Open MPI, which speak PMI-1 and PMIx.

use std::path::Path;
use std::process::Command;
use std::time::Duration;

use anyhow::{Result, ensure};
use xtask::process::{Run, TIMED_OUT};
use xtask::workspace::Built;

use crate::checklist::Checklist;
use crate::mpi::{KINDS, Kind};
use crate::plugin;

const LIMIT: Duration = Duration::from_secs(120);

pub fn test(list: &mut Checklist, built: &Built) {
    for (kind, name) in KINDS {
        list.step(format!("jobs under {name}'s launcher"), || {
            let Some(prefix) = plugin::conda_prefix(kind.package())? else { return Ok(()) };
            let launcher = || {
                let mut job = kind.launcher(&prefix);
                job.env("FERROFAB_TCP_INTERFACE", "lo");
                job
            };
            // Each checks its own results, but four jobs of one would succeed too.
            for (program, argument, proof) in
                [("fabtest", Some("multinode"), "ranks 4,"), ("jacobi", None, "a job of 4")]
            {
                let mut job = launcher();
                job.args(["-n", "4"]).arg(built.binary(program)?).args(argument);
                ensure!(job.bounded(LIMIT).tee()?.contains(proof), "{program} did not run as a job of 4");
            }
            if kind == Kind::OpenMpi { failed_joins(launcher, &built.test("faults")?) } else { Ok(()) }
        });
    }
}

/// The scenarios of `faults` cover these under PMI-1. Its role `joiner` prints why it failed.
fn failed_joins(launcher: impl Fn() -> Command, faults: &Path) -> Result<()> {
    // The launcher ends all ranks when one exits, so the odd one stays.
    let cases = [
        ("FERROFAB_EAGER_LIMIT=lots \"$0\"; exec sleep 100", "60000", "could not open its fabric"),
        ("exec sleep 100", "500", "the launcher did not answer"),
    ];
    for (odd_rank, patience, cause) in cases {
        let mut job = launcher();
        job.envs([("FAULTS_ROLE", "joiner"), ("FERROFAB_PROVIDER", "auto")]);
        job.args(["-n", "1"]).arg(faults).arg(patience);
        let output = job.args([":", "-n", "1", "sh", "-c", odd_rank]).arg(faults).bounded(LIMIT).output()?;
        let said = String::from_utf8_lossy(&output.stdout);
        let failed = !output.status.success() && output.status.code() != Some(TIMED_OUT.into());
        ensure!(
            failed && said.contains(cause),
            "beside `{odd_rank}`, a rank ended with {}:\n{said}",
            output.status
        );
    }
    Ok(())
}
