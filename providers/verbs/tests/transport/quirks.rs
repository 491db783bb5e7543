//! Other adapters, as `quirks.c` imitates them.

use std::ffi::CStr;

use ferrofab_core::{Access, ErrorKind};
use ferrofab_engine::Action;
use ferrofab_verbs::Verbs;

use crate::failure::{again, in_child};
use crate::node::*;
use crate::one_sided::{Window, run};
use crate::stream::frames;

/// Whether this process has the quirks. If not, the calling test has been run again in one that has.
pub fn imitating(quirks: &str) -> bool {
    if in_child().is_none() {
        let library =
            std::env::var("FERROFAB_TEST_QUIRKS_LIBRARY").expect("quirks.c, which `cargo xtask test` builds");
        let status = again(quirks).env("LD_PRELOAD", library).env("FERROFAB_TEST_QUIRKS", quirks).status();
        assert!(status.unwrap().success());
    }
    in_child().is_some()
}

pub fn counter(name: &CStr) -> i64 {
    // SAFETY: each of the library's counters is a `long`, and no other thread is at work.
    unsafe { *libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr()).cast::<i64>().as_ref().unwrap() }
}

#[test]
fn a_queue_pair_that_is_refused_without_a_reason_gets_less_inline_data() {
    if imitating("small_inline") {
        let (mut a, mut b) = pair(&hints());
        let before = a.count("inline_requests");
        [96, 97].into_iter().for_each(|len| cross(&mut a, &mut b, LINK, &pattern(len)));
        assert_eq!(a.count("inline_requests"), before + 1);
    }
}

#[test]
fn where_remote_access_is_forced_a_stranger_cannot_name_any_memory() {
    if !imitating("forced_access") {
        return;
    }
    let (mut a, mut b) = (Node::new(&hints()), Node::new(&hints()));
    let mut target = Window::new(&mut b, 8, Access::WRITE);
    let (address, key) = target.at(0);
    join(&mut a, &mut b, LINK);
    // The address and the device's own key are what can be guessed.
    let guessed = run(&mut a, Action::Write, &mut [1; 8], None, (address, key & 0xffff_ffff));
    assert_eq!((guessed.unwrap_err().kind(), &*target.bytes()), (ErrorKind::BadKey, &[0; 8][..]));
    a.close(LINK);
    b.close(LINK);
    join(&mut a, &mut b, LINK);
    run(&mut a, Action::Write, &mut [1; 8], None, (address, key)).unwrap();
    assert_eq!(target.bytes(), [1; 8]);
}

#[test]
fn on_iwarp_no_send_overruns_a_peer_that_sleeps_and_rma_needs_no_buffer() {
    if !imitating("iwarp") {
        return;
    }
    assert!(!Verbs::devices(&hints()).unwrap()[0].profile().device_atomics);
    let refusal = Verbs::devices(&hints().set("verbs_connect", "tcp")).unwrap_err();
    assert!(refusal.message().contains("iWARP needs rdma_cm"), "{refusal}");
    let (mut a, mut b) = pair(&hints());
    let mut sent = 0;
    while a.push(LINK, &[7], &mut 0) {
        sent += 1;
        until([&mut a], |[a]| a.drained(LINK));
    }
    assert!((50..64).contains(&sent), "{sent}");
    let mut target = Window::new(&mut b, 100_000, Access::READ | Access::WRITE);
    for len in [8, 5000, 100_000] {
        run(&mut a, Action::Write, &mut pattern(len), None, target.at(0)).unwrap();
        assert!(target.bytes()[..len] == pattern(len));
        let mut back = vec![0; len];
        run(&mut a, Action::Read, &mut back, None, target.at(0)).unwrap();
        assert!(back == pattern(len));
    }
    until([&mut a, &mut b], |[_, b]| b.bytes(LINK).len() == sent);
    b.record.bytes.clear();
    frames(&mut a, &mut b, 1 << 20);
    frames(&mut b, &mut a, 1 << 20);
}

#[test]
fn ordering_is_relaxed_except_where_peers_write() {
    if !imitating("") {
        return;
    }
    for (setting, access, relaxed) in
        [("yes", Access::READ, 1), ("yes", Access::WRITE, 0), ("no", Access::READ, 0)]
    {
        let before = counter(c"quirks_relaxed");
        Window::new(&mut Node::new(&hints().set("verbs_relaxed_ordering", setting)), 8, access);
        assert_eq!(counter(c"quirks_relaxed") - before, relaxed);
    }
}

#[test]
fn links_over_tcp_have_the_service_level_and_the_partition_of_the_settings() {
    if imitating("") {
        let hints = hints().set("verbs_connect", "tcp");
        pair(&hints.clone().set("verbs_service_level", 5).set("verbs_partition", "0xFFFF"));
        assert_eq!(counter(c"quirks_service_level"), 5);
        let refusal = Verbs::devices(&hints.set("verbs_partition", "0x8001")).unwrap_err();
        assert!(refusal.message().contains("no such partition key"), "{refusal}");
    }
}
