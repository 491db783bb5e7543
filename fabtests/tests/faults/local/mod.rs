//! What shm and auto promise between the processes of one host.

mod auto;
pub mod confine;
mod confined;
mod memory;
mod scale;
mod scribble;

use std::fs;
use std::ops::Range;
use std::time::{Duration, Instant};

use crate::Role;
use crate::host::{PATIENCE, success};
use crate::peers::{LARGE, Route};

pub const SCENARIOS: &[Role] = &[
    ("local_kill_leaves_nothing", confined::kill_leaves_nothing),
    ("local_no_dev_shm", confined::no_dev_shm),
    ("local_no_cross_memory_calls", confined::no_cross_memory_calls),
    ("local_no_memory_for_a_link", confined::no_memory_for_a_link),
    ("local_no_memory_to_grow", confined::no_memory_to_grow),
    ("local_another_user", confined::another_user),
    ("local_pid_namespaces", confined::pid_namespaces),
    ("local_suite_confined", confined::suite),
    ("local_memory_follows_the_traffic", memory::follows_the_traffic),
    ("local_single_copy", memory::single_copy),
    ("local_many_loans", memory::many_loans),
    ("local_dead_owner", memory::dead_owner),
    ("local_killed_under_a_copy", memory::killed_under_a_copy),
    ("local_recalled_loan", memory::recalled_loan),
    ("local_scribbler", scribble::scribbler),
    ("local_512_peers", scale::many_peers),
    ("local_idle_cost", scale::idle_cost),
    ("local_idle_links_deliver", scale::idle_links_deliver),
    ("local_spinners_share_a_core", scale::spinners_share_a_core),
    ("auto_is_first", auto::is_first),
    ("auto_mixes_paths", auto::mixes_paths),
];

pub const PEERS: &[Role] = &[("spinner", scale::spinner), ("visitor", auto::visitor)];

/// Where a process has mapped the memory of its links.
fn segments(process: u32) -> Vec<Range<u64>> {
    let maps = fs::read_to_string(format!("/proc/{process}/maps")).unwrap();
    let range = |line: &str| {
        let mut ends = line.split(['-', ' ']).map(|end| u64::from_str_radix(end, 16).unwrap());
        ends.next().unwrap()..ends.next().unwrap()
    };
    maps.lines().filter(|line| line.contains("memfd:ferrofab-shm")).map(range).collect()
}

#[track_caller]
pub fn wait_until(what: &str, mut done: impl FnMut() -> bool) {
    let start = Instant::now();
    while !done() {
        assert!(start.elapsed() < PATIENCE, "timed out waiting for {what}");
        std::thread::sleep(Duration::from_millis(2));
    }
}

/// Eager and rendezvous messages and RMA all work, and go by `path`.
#[track_caller]
fn assert_works(route: &Route, path: &str) {
    for size in [100, 5000, LARGE] {
        route.round_trip(size);
    }
    let bytes = fabtest::Pattern::new(7).bytes(LARGE);
    route.endpoint.write(bytes.clone().into(), &route.at_window()).unwrap();
    success(&route.queue);
    route.endpoint.read(Vec::with_capacity(LARGE).into(), LARGE, &route.at_window()).unwrap();
    assert!(success(&route.queue).bytes() == bytes);
    assert_eq!(route.endpoint.path(route.peer), Some(path));
}
