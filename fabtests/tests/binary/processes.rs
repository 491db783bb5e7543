//! Whatever happens to one side, the run ends and leaves no process behind.
//!
//! A child shares its parent's standard error, so [`Running::wait`] returns only once both are gone.

use std::fs;

use rustix::process::{Pid, Signal, kill_process};

use crate::support::{Running, command};

/// A run that prints its first line at once, and would go on for minutes.
fn endless(extra: &str) -> String {
    format!("rdm_pingpong -p tcp --json -I 200 -S {}8 {extra}", "8,".repeat(50_000))
}

fn under_way(line: &str) -> Running {
    let mut running = Running::start(&mut command(line));
    assert!(running.line().contains("passed"));
    running
}

/// Waits until the child is in a case, which it runs on a second thread.
fn child_of(parent: &Running) -> Pid {
    let parent = format!("PPid:\t{}\n", parent.0.id());
    let fits = |status: String| status.contains(&parent) && !status.contains("Threads:\t1\n");
    for _ in 0..6000 {
        let entries = fs::read_dir("/proc").unwrap();
        let mut pids = entries.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse::<i32>().ok());
        match pids.find(|pid| fs::read_to_string(format!("/proc/{pid}/status")).is_ok_and(fits)) {
            Some(child) => return Pid::from_raw(child).unwrap(),
            None => std::thread::sleep(std::time::Duration::from_millis(10)),
        }
    }
    panic!("no child has started a case");
}

#[test]
fn the_death_of_the_child_is_the_cause_that_is_given() {
    let parent = under_way(&endless(""));
    kill_process(child_of(&parent), Signal::KILL).unwrap();
    let last = parent.wait().exited(1).objects().pop().unwrap();
    assert_eq!(last["status"], "failed");
    let reason = last["reason"].as_str().unwrap();
    assert!(reason.starts_with("server: process") && reason.contains("SIGKILL"), "{reason}");
}

#[test]
fn the_child_dies_with_its_parent_even_while_stopped() {
    for signal in [Signal::KILL, Signal::TERM] {
        let parent = under_way(&endless(""));
        kill_process(child_of(&parent), Signal::STOP).unwrap();
        kill_process(Pid::from_child(&parent.0), signal).unwrap();
        assert_eq!(parent.wait().code, None);
    }
}

#[test]
fn a_child_that_stops_is_timed_out_and_ended() {
    let parent = under_way(&endless("--timeout 2"));
    kill_process(child_of(&parent), Signal::STOP).unwrap();
    parent.wait().exited(1).said("does not answer").said("timed out after 2s");
}

#[test]
fn the_suite_goes_on_with_a_new_child() {
    let mut parent = Running::start(&mut command("run --exact shared_ctx -p tcp -I 1G"));
    for endpoint in ["rdm", "msg"] {
        let child = child_of(&parent);
        kill_process(child, Signal::KILL).unwrap();
        let start =
            format!("FAILED  shared_ctx on tcp ({endpoint}): server: process {} ", child.as_raw_nonzero());
        let line = parent.line();
        assert!(line.starts_with(&start), "{line}");
        let repeat =
            format!("to repeat it: fabtest run --exact shared_ctx -p tcp -e {endpoint} -I 1073741824");
        assert_eq!(parent.line().trim(), repeat);
    }
    parent.wait().exited(1).said("0 passed, 2 failed, 0 skipped");
}

#[test]
fn either_host_outlives_the_other_only_to_say_so() {
    for kill_server in [true, false] {
        let (server, address) = Running::server(&endless(""), "127.0.0.1");
        let client = under_way(&endless(&address));
        let (killed, survivor) = if kill_server { (server, client) } else { (client, server) };
        drop(killed);
        survivor.wait().exited(1).said("it has gone");
    }
}

#[test]
fn each_side_gets_its_core() {
    let allowed = rustix::thread::sched_getaffinity(None).unwrap();
    let cores: Vec<_> = (0..rustix::thread::CpuSet::MAX_CPU).filter(|core| allowed.is_set(*core)).collect();
    let (first, last) = (cores[0], cores[cores.len() - 1]);
    let parent = under_way(&endless(&format!("--pin-core {last},{first}")));
    for (pid, core) in [(Pid::from_child(&parent.0), last), (child_of(&parent), first)] {
        let set = rustix::thread::sched_getaffinity(Some(pid)).unwrap();
        assert!(set.count() == 1 && set.is_set(core));
    }
}
