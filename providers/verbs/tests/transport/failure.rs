//! Peers that die, sleep or fork.

use std::process::{Child, Command, Stdio};
use std::time::Duration;

use ferrofab_core::{Address, ErrorKind, Hints};
use ferrofab_engine::{LinkId, Transport};

use crate::node::*;

const CHILD: &str = "VERBS_TEST_CHILD";

/// Runs the calling test again in a process of its own, where [`in_child`] gives `message`.
pub fn spawn_again(message: &str) -> Child {
    again(message).spawn().unwrap()
}

pub fn again(message: &str) -> Command {
    let test = std::thread::current().name().unwrap().to_owned();
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args(["--exact", &test, "--nocapture"]).env(CHILD, message).stdout(Stdio::null());
    command
}

pub fn in_child() -> Option<String> {
    std::env::var(CHILD).ok()
}

fn a_killed_peer_fails_its_link_without_any_deadline_and_others_go_on(hints: Hints) {
    let hints = hints.set("peer_timeout", "1h");
    if let Some(address) = in_child() {
        let mut node = Node::new(&hints);
        node.transport.connect(LINK, None, &Address::resolve(&address).unwrap()[0], b"doomed").unwrap();
        until([&mut node], |[node]| !node.bytes(LINK).is_empty());
        node.push(LINK, b"last words", &mut 0);
        end(&mut node, LINK);
        return;
    }
    let ((mut a, mut b), doomed) = (pair(&hints), LinkId(1));
    let mut child = spawn_again(&a.address().to_string());
    until([&mut a], |[a]| !a.record.bytes.is_empty());
    let stranger = a.stranger().unwrap();
    let pending = a.transport.detach(stranger).unwrap();
    a.transport.accept(doomed, pending).unwrap();
    let mut sent = 0;
    until([&mut a], |[a]| a.push(doomed, b"welcome", &mut sent) && a.bytes(doomed) == b"last words");

    child.kill().unwrap();
    child.wait().unwrap();
    assert_eq!(end(&mut a, doomed).kind(), ErrorKind::PeerLost);
    cross(&mut a, &mut b, LINK, b"still here");
}

#[test]
fn a_peer_that_does_not_poll_outlasts_every_deadline_and_the_transfer_resumes() {
    // "Not ready" does not give Soft-RoCE its retries back, so each pause of the guest beyond the ack timeout
    // takes one for good. This is the longest timeout whose seven tries, on Soft-RoCE, fit the wait below.
    let hints = crate::stream::scarce().set("peer_timeout", "2s").set("verbs_ack_timeout", "540ms");
    let (mut a, mut b) = pair(&hints);
    let (bytes, mut sent) = (pattern(20_000), 0);
    until([&mut a], |[a]| !a.push(LINK, &bytes, &mut sent) && sent > 4 * 320);
    endure([&mut a], Duration::from_secs(5));
    assert!(!a.drained(LINK));
    until([&mut a, &mut b], |[a, b]| a.push(LINK, &bytes, &mut sent) && b.bytes(LINK) == bytes);
}

fn a_forked_child_that_uses_and_drops_its_copies_does_the_parent_no_harm(hints: Hints) {
    // Another test's thread might hold a lock at the fork.
    if in_child().is_none() {
        return assert!(spawn_again("fork").wait().unwrap().success());
    }
    let (mut a, mut b) = pair(&hints);
    assert!(a.push(LINK, b"for the parent", &mut 0));
    // SAFETY: no other thread of this process is at work, and the child leaves by `_exit`.
    unsafe {
        let child = libc::fork();
        if child == 0 {
            b.transport.poll(&mut b.record);
            let told = b.ended(LINK).is_some_and(|fault| fault.kind() == ErrorKind::WrongState);
            let sent = a.push(LINK, b"from the child", &mut 0);
            a.transport.close(LINK);
            drop((a, b));
            libc::_exit(i32::from(!told || sent));
        }
        let mut status = -1;
        assert_eq!((libc::waitpid(child, &mut status, 0), status), (child, 0));
    }
    until([&mut b], |[b]| b.record.bytes.remove(&LINK).is_some_and(|bytes| bytes == b"for the parent"));
    cross(&mut a, &mut b, LINK, &pattern(50_000));
    join(&mut b, &mut a, LinkId(1));
}

both_ways!(
    a_killed_peer_fails_its_link_without_any_deadline_and_others_go_on,
    a_forked_child_that_uses_and_drops_its_copies_does_the_parent_no_harm,
);
