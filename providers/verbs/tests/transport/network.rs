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

/// Makes an interface by `script`, runs the calling test in a child, and deletes it again. Only the child gets `true`.
///
/// librdmacm keeps a device open until its process ends, and Soft-RoCE cannot go away before that.
fn has_interface(name: &str, script: &str) -> bool {
    if std::env::var("FERROFAB_TEST_GUEST").as_deref() != Ok("1") {
        eprintln!("not run: this test changes the network, so it needs `cargo xtask vm`");
    } else if in_child().is_none() {
        shell(script);
        let status = spawn_again(name).wait().unwrap();
        shell(&format!("ip link delete {name}"));
        assert!(status.success());
    }
    in_child().is_some()
}

/// The kernel brings a port up and fills its GID table in the background.
fn await_port(hints: &Hints, up: bool) {
    let is_due = |_| {
        std::thread::sleep(Duration::from_millis(20));
        Verbs::devices(hints).is_ok() == up
    };
    assert!((0..500).any(is_due));
}

/// A veth pair with a Soft-RoCE device on each end. End `e` of cable `n` is `ff{n}{e}`, with device `rxe{n}{e}`.
struct Cable(u8);

impl Cable {
    /// As [`has_interface`].
    fn lay(n: u8) -> Option<Self> {
        let script = format!(
            "ip link add ff{n}1 type veth peer name ff{n}2
             for e in 1 2; do
                 echo 1 > /proc/sys/net/ipv4/conf/ff{n}$e/accept_local
                 ip address add 198.18.{n}.$e/24 dev ff{n}$e
                 ip link set ff{n}$e up
             done
             for e in 1 2; do rdma link add rxe{n}$e type rxe netdev ff{n}$e; done"
        );
        has_interface(&format!("ff{n}1"), &script).then_some(Self(n))
    }

    fn hints(&self, end: u8) -> Hints {
        hints()
            .source(format!("198.18.{}.{end}", self.0))
            .set("peer_timeout", "3s")
            .set("connect_timeout", "2s")
    }

    fn nodes(&self) -> [Node; 2] {
        [1, 2].map(|end| {
            await_port(&self.hints(end), true);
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

#[test]
fn a_port_that_flaps_fails_nothing() {
    let script = "ip link add flap type dummy; ip address add 198.18.4.1/24 dev flap; ip link set flap up
                  rdma link add rxe4 type rxe netdev flap";
    if has_interface("flap", script) {
        let hints = hints().source("198.18.4.1");
        await_port(&hints, true);
        let (mut a, mut b) = pair(&hints);
        shell("ip link set flap carrier off");
        await_port(&hints, false);
        endure([&mut a, &mut b], Duration::from_millis(300));
        shell("ip link set flap carrier on");
        await_port(&hints, true);
        cross(&mut a, &mut b, LINK, &pattern(50_000));
    }
}

#[test]
fn a_faster_port_comes_before_that_of_the_first_interface() {
    // A veth says that it has 10 Gbit/s, and the guest's own interface does not say.
    let Some(cable) = Cable::lay(5) else { return };
    await_port(&cable.hints(1), true);
    let first_interface = ferrofab_os::interfaces::matching(&Hints::new()).unwrap().remove(0);
    let best = Verbs::devices(&Hints::new()).unwrap().remove(0);
    assert_eq!((&*first_interface.name, &best.name()[..4]), ("rdma0", "rxe5"));
}

#[test]
fn a_port_with_no_address_needs_no_setting() {
    if has_interface(
        "bare",
        "ip link add bare type dummy; ip link set bare up; rdma link add rxe6 type rxe netdev bare",
    ) {
        let hints = hints().set("verbs_device", "rxe6");
        await_port(&hints, true);
        assert_eq!(Verbs::devices(&Hints::new()).unwrap()[0].name(), "rxe0");
        let (mut a, mut b) = pair(&hints);
        cross(&mut a, &mut b, LINK, &pattern(50_000));
    }
}

#[test]
fn a_buffer_that_a_stalled_message_holds_is_never_given_to_another_link() {
    let Some(cable) = Cable::lay(7) else { return };
    cable.nodes();
    let [mut a, mut b] = [1, 2].map(|end| {
        let hints = cable.hints(end).set("peer_timeout", "1h").set("verbs_ack_timeout", "500ms");
        Node::new(
            &hints
                .set("verbs_buffer_size", "64k")
                .set("verbs_receive_buffers", 4)
                .set("verbs_receive_memory", 0),
        )
    });
    let mut near = Node::new(&cable.hints(2));
    join(&mut a, &mut b, LINK);
    // The start of the message gets through, and the rest takes seconds.
    shell("tc qdisc add dev ff71 root netem rate 100kbit");
    let (slow, mut sent) = (pattern(40_000), 0);
    assert!(a.push(LINK, &slow, &mut sent));
    endure([&mut a, &mut b], Duration::from_millis(300));
    for _ in 0..3 {
        join(&mut near, &mut b, LinkId(1));
        (0..4).for_each(|_| cross(&mut near, &mut b, LinkId(1), &[0xee; 8000]));
        near.close(LinkId(1));
        b.close(LinkId(1));
    }
    until([&mut a, &mut b], |[_, b]| !b.bytes(LINK).is_empty());
    assert!(b.bytes(LINK) == slow);
    assert_eq!((b.count("recovered_buffers"), b.count("receive_buffers")), (0, 5));
}
