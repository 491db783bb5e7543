//! How links are made: after drops, after a rejection, and under another address.

use std::io::Read;
use std::net::{SocketAddr, TcpListener};
use std::process::Command;
use std::time::Duration;
use std::{env, thread};

use ferrofab::{EndpointConfig, Event, RecvOptions, SendOptions};

use crate::node::{Node, hints, until};

#[test]
fn a_dialler_that_is_dropped_for_being_slow_never_runs_out_of_redials() {
    let dialler = Node::open(&hints("tcp").set("connect_timeout", "100ms"));
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    listener.set_nonblocking(true).unwrap();
    let peer = dialler.peers.insert(&listener.local_addr().unwrap().into()).unwrap();
    dialler.endpoint.send(vec![1].into(), &SendOptions::to(peer)).unwrap();
    let poll = || assert_eq!(dialler.poll().map(|done| done.status), None, "the dialler gave up");
    // More than the 16 drops in a row that a prompt dialler puts up with.
    for _ in 0..20 {
        let (mut stream, _) = until(|| {
            poll();
            listener.accept().ok()
        });
        stream.set_nonblocking(true).unwrap();
        until(|| {
            poll();
            stream.read(&mut [0; 256]).ok()
        });
        thread::sleep(Duration::from_millis(110));
    }
}

#[test]
fn auto_keeps_to_shm_after_a_rejection() {
    let fabric = ferrofab::open(&hints("auto")).unwrap();
    let domain = fabric.domain().unwrap();
    let queue = domain.completion_queue().unwrap();
    let [events, server_events] = [(); 2].map(|()| fabric.event_queue().unwrap());
    let listener = fabric.listen(None, &server_events).unwrap();
    for accept in [false, true] {
        let [client, server] = [&events, &server_events]
            .map(|each| domain.endpoint(&EndpointConfig::msg(each, &queue)).unwrap());
        client.connect(&listener.address(), &[]).unwrap();
        let outcome = until(|| {
            match server_events.read() {
                Some(Event::ConnectionRequest(request)) if accept => server.accept(request, &[]).unwrap(),
                Some(Event::ConnectionRequest(request)) => request.reject(&[]).unwrap(),
                _ => {}
            }
            events.read()
        });
        assert_eq!(matches!(outcome, Event::Connected { .. }), accept, "{outcome:?}");
        assert_eq!(client.path(None), accept.then_some("shm"));
    }
}

/// Runs the test `name` again in a network namespace of its own, where loopback is not the best address.
/// Returns whether this is that run.
fn is_isolated(name: &str) -> bool {
    const MARK: &str = "EDGES_ISOLATED";
    const SET_UP: &str = "ip link set lo up && ip link add near type veth peer name far && \
        ip address add 192.0.2.1/24 dev near && ip link set near up && ip link set far up && \
        for _ in $(seq 200); do ip link show near | grep -q 'state UP' && break; sleep 0.1; done";
    if env::var_os(MARK).is_some() {
        return true;
    }
    let isolated = |script: &str| {
        let mut command = Command::new("unshare");
        command.args(["--net", "--map-root-user", "sh", "-c", script]).arg(env::current_exe().unwrap());
        command.env("PATH", format!("{}:/usr/sbin:/sbin", env::var("PATH").unwrap_or_default()));
        command.env(MARK, "1").output()
    };
    let probe = isolated("ip link add near type veth peer name far");
    if probe.as_ref().is_ok_and(|output| output.status.success()) {
        let output = isolated(&format!("{SET_UP} && exec \"$0\" --exact {name}")).unwrap();
        assert!(String::from_utf8_lossy(&output.stdout).contains("ok. 1 passed"), "{output:?}");
    } else {
        let why = format!("it needs a network namespace of its own, and iproute2: {probe:?}");
        assert!(env::var_os("CI").is_none(), "{why}");
        println!("NOT RUN: {why}");
    }
    false
}

#[test]
fn a_wildcard_listener_is_recognised_by_the_address_that_it_dials_from() {
    if !is_isolated("dialling::a_wildcard_listener_is_recognised_by_the_address_that_it_dials_from") {
        return;
    }
    let (node, wildcard) = (Node::open(&hints("tcp")), Node::open(&hints("tcp").source("0.0.0.0")));
    let reported = wildcard.endpoint.address().unwrap().socket().unwrap();
    assert!(!reported.ip().is_loopback(), "{reported} is no other address");
    let alias = node.peers.insert(&SocketAddr::from(([127, 0, 0, 1], reported.port())).into()).unwrap();
    let to_node = SendOptions::to(wildcard.link(&node));
    node.endpoint.recv(vec![0].into(), &RecvOptions::new().peer(alias)).unwrap();
    wildcard.endpoint.send(vec![9].into(), &to_node).unwrap();
    let done = node.next(&wildcard);
    assert_eq!((done.peer, done.bytes()), (Some(alias), &[9][..]));
}
