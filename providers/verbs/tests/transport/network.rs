//! Networks and devices that fail. Each test makes its own, and so runs only in a throw-away guest.

use std::os::fd::AsRawFd;
use std::process::Command;
use std::time::Duration;

use ferrofab_core::{Access, ErrorKind, Fault, Hints};
use ferrofab_engine::{LinkId, Transport};
use ferrofab_verbs::Verbs;

use crate::failure::{in_child, spawn_again};
use crate::node::*;
use crate::one_sided::Window;

fn shell(script: &str) {
    let status =
        Command::new("/bin/sh").args(["-ec", script]).env("PATH", "/usr/sbin:/usr/bin:/sbin:/bin").status();
    assert!(status.unwrap().success(), "{script}");
}

/// A veth pair with a Soft-RoCE device on each end. End `e` of cable `n` is `ff{n}{e}`, with device `rxe{n}{e}`.
struct Cable(u8);

impl Cable {
    /// Lays the cable, runs the calling test on it in a child, and takes it up again. Only the child gets it.
    ///
    /// librdmacm keeps a device open until its process ends, and Soft-RoCE cannot go away before that.
    fn lay(n: u8) -> Option<Self> {
        if in_child().is_some() {
            return Some(Self(n));
        }
        if std::env::var("FERROFAB_TEST_GUEST").as_deref() != Ok("1") {
            eprintln!("not run: this test changes the network, so it needs `cargo xtask vm`");
            return None;
        }
        shell(&format!(
            "ip link add ff{n}1 type veth peer name ff{n}2
             for e in 1 2; do
                 echo 1 > /proc/sys/net/ipv4/conf/ff{n}$e/accept_local
                 ip address add 198.18.{n}.$e/24 dev ff{n}$e
                 ip link set ff{n}$e up
             done
             for e in 1 2; do rdma link add rxe{n}$e type rxe netdev ff{n}$e; done"
        ));
        let status = spawn_again("cable").wait().unwrap();
        shell(&format!("ip link delete ff{n}1"));
        assert!(status.success());
        None
    }

    fn hints(&self, end: u8) -> Hints {
        hints()
            .source(format!("198.18.{}.{end}", self.0))
            .set("peer_timeout", "3s")
            .set("connect_timeout", "2s")
    }

    fn nodes(&self) -> [Node; 2] {
        [1, 2].map(|end| {
            // The kernel brings the port up and fills its GID table in the background.
            for _ in (0..200).take_while(|_| Verbs::devices(&self.hints(end)).is_err()) {
                std::thread::sleep(Duration::from_millis(50));
            }
            Node::new(&self.hints(end))
        })
    }

    fn pair(&self) -> [Node; 2] {
        let [mut a, mut b] = self.nodes();
        join(&mut a, &mut b, LINK);
        admit(&mut a, &mut b, LINK);
        [a, b]
    }
}

#[track_caller]
fn says(fault: Fault, kind: ErrorKind, words: &str) {
    assert!(fault.kind() == kind && fault.to_string().contains(words), "{fault}");
}

#[test]
fn a_network_that_drops_everything_fails_idle_links_busy_links_and_dials() {
    let Some(cable) = Cable::lay(1) else { return };
    let [mut a, mut b] = cable.pair();
    let (unadmitted, busy, dial) = (LinkId(1), LinkId(2), LinkId(3));
    join(&mut a, &mut b, unadmitted);
    join(&mut a, &mut b, busy);
    until([&mut a, &mut b], |nodes| nodes.iter().map(|node| node.count("keepalives")).sum::<u64>() >= 6);

    shell("for e in 1 2; do tc qdisc add dev ff1$e root netem loss 100%; done");
    a.push(busy, &pattern(50_000), &mut 0);
    a.transport.connect(dial, None, &b.address(), b"hello").unwrap();
    until([&mut a, &mut b], |[a, b]| a.record.closed.len() == 4 && b.record.closed.len() == 3);
    assert_eq!(end(&mut a, dial).kind(), ErrorKind::Unreachable);
    for link in [LINK, unadmitted, busy] {
        for node in [&mut a, &mut b] {
            assert_eq!(end(node, link).kind(), ErrorKind::PeerLost);
            node.close(link);
        }
    }

    shell("for e in 1 2; do tc qdisc del dev ff1$e root; done");
    join(&mut a, &mut b, LINK);
}

#[test]
fn a_port_that_goes_down_is_named() {
    let Some(cable) = Cable::lay(2) else { return };
    let [mut a, mut b] = cable.pair();
    shell("ip link set ff21 down");
    says(end(&mut a, LINK), ErrorKind::Device, "port is down; check");
    end(&mut b, LINK);
    a.close(LINK);
    b.close(LINK);
    let refusal = a.transport.connect(LINK, None, &b.address(), b"hello").err();
    says(refusal.unwrap_or_else(|| end(&mut a, LINK)), ErrorKind::Device, "port is down; check");
}

#[test]
fn a_removed_device_fails_its_links_and_everything_still_closes() {
    let Some(cable) = Cable::lay(3) else { return };
    let [mut a, mut b] = cable.pair();
    a.address();
    let mut window = Window::new(&mut a, 8, Access::READ);
    shell("rdma link delete rxe31 &");
    says(end(&mut a, LINK), ErrorKind::Device, "removed");
    assert_eq!(end(&mut b, LINK).kind(), ErrorKind::PeerLost);
    a.close(LINK);
    says(a.transport.connect(LINK, None, &b.address(), b"hello").unwrap_err(), ErrorKind::Device, "removed");
    // An idle waiter must not spin on what is left of the device.
    let idle = |a: &mut Node| {
        a.transport.poll(&mut a.record);
        let mut descriptor =
            libc::pollfd { fd: a.transport.descriptor().as_raw_fd(), events: libc::POLLIN, revents: 0 };
        // SAFETY: it is one valid entry.
        a.transport.arm() && unsafe { libc::poll(&mut descriptor, 1, 100) } == 0
    };
    assert!((0..20).any(|_| idle(&mut a)));
    assert!(std::mem::take(&mut window.registration).release());
}
