//! `fabtest multinode` passes on a sound job, and names the pair in one that is not.

#[path = "../../broken/wrapper.rs"]
#[allow(dead_code)]
mod wrapper;

use std::sync::Arc;

use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};
use wrapper::{Defect, Wrapped};

use super::{FABTEST, mpiexec, output, ranks, source};
use crate::process::Process;
use crate::scaled;

fn arguments(more: &str) -> Vec<&str> {
    let source = source().into_iter().flat_map(|source| ["-s", source]);
    ["multinode", "--json"].into_iter().chain(source).chain(more.split_whitespace()).collect()
}

/// `mpiexec` adds words of its own after a failure.
pub fn objects(lines: &[String]) -> Vec<Value> {
    lines
        .iter()
        .filter(|line| line.starts_with('{'))
        .map(|line| serde_json::from_str(line).unwrap())
        .collect()
}

pub fn passes() {
    let (Some(mut job), size) = (mpiexec(), scaled(40, 18, 3)) else { return };
    let (passed, lines) = output(job.args(["-n", &size.to_string(), FABTEST]).args(arguments("-S 0,9,200k")));
    let objects = objects(&lines);
    assert!(passed && objects.iter().all(|object| object["status"] == "passed"), "{lines:?}");
    assert_eq!((objects.len(), &objects[0]["ranks"]), (13, &json!(size)));

    let mut job = mpiexec().unwrap();
    job.args(["-n", "1", FABTEST])
        .args(arguments("ring"))
        .args([":", "-n", "1", FABTEST])
        .args(arguments("gather"));
    let refusal = job.output().unwrap();
    assert!(String::from_utf8_lossy(&refusal.stderr).contains("were given different options"), "{refusal:?}");
}

/// `fabtest`, on a tcp that changes one bit of what it receives, reads and writes.
pub fn corrupter() {
    let tcp = ferrofab::providers().into_iter().find(|provider| provider.name() == "tcp").unwrap();
    fabtest::cli::main(&[Arc::new(Wrapped::new(tcp, Defect::Corrupts))]);
}

pub fn names_the_pair() {
    for (test, pair) in [("ring_msg", [3, 2]), ("gather_rma_write", [0, 3]), ("broadcast_rma_read", [3, 0])] {
        let Some(mut job) = mpiexec() else { return };
        let filter = format!("{test} -S 5000");
        job.args(["-n", "3", FABTEST]).args(arguments(&filter));
        let (passed, lines) = output(job.arg(":").args(ranks(1, "corrupter")).args(arguments(&filter)));
        let failures: Vec<_> = objects(&lines).into_iter().filter(|object| object["test"] == test).collect();
        assert!(!passed && failures.len() == 4, "every rank reports it: {lines:?}");
        for failure in failures {
            assert_eq!((&failure["status"], &failure["pair"]), (&json!("failed"), &json!(pair)));
            assert!(failure["reason"].as_str().unwrap().starts_with("byte 4096 of 5000 is"), "{failure}");
        }
    }
}

pub fn outlasts_a_stopped_rank() {
    let Some(mut job) = mpiexec() else { return };
    let endless = arguments("ring_msg -S 8 -I 1G --timeout 10");
    job.args(["-n", "1", "sh", "-c", "echo $$; exec \"$@\"", "sh", FABTEST]).args(&endless);
    let mut job = Process::start(job.args([":", "-n", "2", FABTEST]).args(&endless));
    let (rank, started) = (Pid::from_raw(job.line().parse().unwrap()).unwrap(), job.line());
    assert!(started.contains("\"links\""), "{started}");
    kill_process(rank, Signal::STOP).unwrap();
    let report = job.line();
    assert!(report.contains("nothing came for 10s"), "{report}");
    // The launcher ends only when the other ranks have given up, and it has killed this one.
    assert!(!job.wait().success());
}
