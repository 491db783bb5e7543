//! 64 ranks in 8 network namespaces on a bridge, and one of those cut off.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use super::multinode::objects;
use super::{FABTEST, mpiexec, output};
use crate::local::confine::is_isolated;
use crate::network::{run, wait_until_up};
use crate::process::{self, Process};
use crate::scaled;

const HOSTS: usize = 8;
const RANKS_EACH: usize = 8;
const RANKS: usize = HOSTS * RANKS_EACH;
const CUT: usize = 5;

fn add_host(index: usize) -> Process {
    let mut host = Process::start(&mut process::command(&["unshare", "--net"], "far_host"));
    host.line();
    let there = ["nsenter", &format!("--net=/proc/{}/ns/net", host.id())];
    run(&[], &format!("ip link add port{index} type veth peer name wire netns {}", host.id()));
    run(&[], &format!("ip link set port{index} master switch up"));
    // Set aside for documentation. It exists only inside the namespaces.
    run(&there, &format!("ip address add 198.51.100.{}/24 dev wire", index + 1));
    run(&there, "ip link set lo up");
    run(&there, "ip link set wire up");
    host
}

pub fn is_cut() {
    if !is_isolated() || mpiexec().is_none() {
        return;
    }
    run(&[], "ip link add switch up type bridge");
    let hosts: Vec<_> = (0..HOSTS).map(add_host).collect();
    (0..HOSTS).for_each(|index| wait_until_up(&[], &format!("port{index}")));
    // Each rank inherits its socket to the launcher, which so stands for a management network.
    let job = |arguments: &str| {
        let mut job = mpiexec().unwrap();
        for (index, host) in hosts.iter().enumerate() {
            job.args((index > 0).then_some(":")).args(["-n", &RANKS_EACH.to_string(), "nsenter"]);
            job.args([&format!("--net=/proc/{}/ns/net", host.id()), FABTEST, "multinode", "--json"]);
            job.args(arguments.split(' '));
        }
        job
    };

    let (passed, lines) = output(&mut job(scaled("all", "-S 8,20k", "")));
    let results = objects(&lines);
    assert!(passed && results.len() == 13, "{lines:?}");
    assert_eq!(results[0]["paths"], json!({"shm": RANKS_EACH - 1, "tcp": RANKS - RANKS_EACH}));

    // A soak leaves the settings alone, and so checks the default.
    let (setting, deadline) = scaled(("", 30), ("8s", 8), ("", 30));
    let mut job = job("ring_msg -S 8 -I 1G --timeout 200");
    let mut job =
        Process::start(job.env("FERROFAB_PEER_TIMEOUT", setting).env("FERROFAB_CLOSE_TIMEOUT", "1s"));
    assert!(job.line().contains("\"links\""));
    run(&[], &format!("ip link set port{CUT} nomaster"));
    let (cut, mut reporters) = (Instant::now(), BTreeSet::new());
    while reporters.len() < RANKS {
        let report: Value = serde_json::from_str(&job.line()).unwrap();
        let is_cut_off = |end: usize| report["pair"][end].as_u64().unwrap() as usize / RANKS_EACH == CUT;
        assert!(report["status"] == "failed" && is_cut_off(0) != is_cut_off(1), "{report}");
        reporters.insert(report["rank"].as_u64().unwrap());
    }
    let (time, deadline) = (cut.elapsed(), Duration::from_secs(deadline));
    println!("all {RANKS} ranks reported the cut within {time:.1?}, with a deadline of {deadline:?}");
    // Only the library's deadline can have ended the wait this soon. A soak, which has the machine to
    // itself, holds it to the second.
    assert!(time < scaled(deadline, 3 * deadline, deadline));
}
