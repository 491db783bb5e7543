//! Jobs under the real `mpiexec`: start-up, collectives, `fabtest multinode`, and ranks that fail.

mod cluster;
mod multinode;
mod ranks;

use std::env;
use std::process::{Command, Stdio};

use ferrofab::Hints;

use crate::Role;
use crate::host::{LOOPBACK, provider};
use crate::process::{self, ROLE};

pub const SCENARIOS: &[Role] = &[
    ("job_of_one", ranks::alone),
    ("job_under_a_foreign_launcher", ranks::foreign_launcher),
    ("job_collectives", ranks::collectives),
    ("job_loses_a_rank", ranks::loses_a_rank),
    ("job_with_a_rank_that_cannot_open", ranks::cannot_open),
    ("job_with_a_rank_that_never_joins", ranks::never_joins),
    ("job_out_of_step", ranks::out_of_step),
    ("job_multinode", multinode::passes),
    ("tcp_multinode_names_the_pair", multinode::names_the_pair),
    ("tcp_multinode_outlasts_a_stopped_rank", multinode::outlasts_a_stopped_rank),
    ("auto_cluster_is_cut", cluster::is_cut),
];

pub const PEERS: &[Role] = &[
    ("member", ranks::member),
    ("survivor", ranks::survivor),
    ("joiner", ranks::joiner),
    ("stepper", ranks::stepper),
    ("corrupter", multinode::corrupter),
];

const FABTEST: &str = env!("CARGO_BIN_EXE_fabtest");

/// An RDMA device has no loopback address.
fn source() -> Option<&'static str> {
    (provider() != "verbs").then_some(LOOPBACK)
}

fn hints() -> Hints {
    source().map_or(Hints::new(), |source| Hints::new().source(source))
}

/// MPICH's launcher, starting every rank on this host. `MPIEXEC` names another copy of it.
fn mpiexec() -> Option<Command> {
    let program = env::var("MPIEXEC").unwrap_or("mpiexec.hydra".into());
    if let Err(error) = Command::new(&program).arg("--version").output() {
        crate::not_run(&format!("it needs MPICH's {program}: {error}"));
        return None;
    }
    let mut command = Command::new(program);
    command.args(["-launcher", "fork", "-hosts", LOOPBACK, "-localhost", LOOPBACK]);
    command.env_remove(ROLE).stdin(Stdio::null());
    Some(command)
}

/// `mpiexec`'s words for `count` ranks of this program in `role`.
fn ranks(count: usize, role: &str) -> Vec<String> {
    let program = process::command(&[], role).get_program().to_string_lossy().into_owned();
    ["-n", &count.to_string(), "-env", ROLE, role, &program].map(String::from).into()
}

/// As [`ranks`], with a shell `script` run before each.
fn ranks_after(script: &str, count: usize, role: &str) -> Vec<String> {
    let mut words = ranks(count, role);
    let program = words.pop().unwrap();
    words.extend(["sh".into(), "-c".into(), format!("{script}; exec \"$@\""), "sh".into(), program]);
    words
}

/// Whether the job succeeded, and the lines that it printed.
fn output(job: &mut Command) -> (bool, Vec<String>) {
    let output = job.stderr(Stdio::inherit()).output().unwrap();
    let text = String::from_utf8(output.stdout).unwrap();
    eprint!("{text}");
    (output.status.success(), text.lines().map(String::from).collect())
}
