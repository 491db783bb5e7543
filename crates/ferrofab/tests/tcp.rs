//! What is tcp's own: address families, host names, interfaces and socket buffers.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::{FromRawFd, RawFd};
use std::sync::Arc;
use std::time::Duration;

use ferrofab::{
    CompletionQueue, Endpoint, EndpointConfig, ErrorKind, Event, Hints, RecvOptions, SendOptions, discover,
    open,
};

const PATIENCE: Option<Duration> = Some(Duration::from_secs(60));

fn tcp() -> Hints {
    Hints::new().provider("tcp")
}

fn socket_of(endpoint: &dyn Endpoint) -> SocketAddr {
    endpoint.address().unwrap().socket().unwrap()
}

fn pass_message(from: &dyn Endpoint, options: SendOptions, to: &dyn Endpoint, queue: &dyn CompletionQueue) {
    let message = Vec::from_iter((0..300_001).map(|at| (at % 251) as u8));
    to.recv(Vec::with_capacity(message.len()).into(), &RecvOptions::new()).unwrap();
    from.send(message.clone().into(), &options).unwrap();
    for _ in 0..2 {
        let done = queue.next(PATIENCE).unwrap().unwrap();
        assert!(done.status.is_ok() && done.bytes() == message, "{done:?}");
    }
}

/// Passes a message between two RDM endpoints, to the receiver's port at `host`. The sender is first.
fn rdm_pair(hints: &Hints, host: &str) -> [Arc<dyn Endpoint>; 2] {
    let domain = open(hints).unwrap().domain().unwrap();
    let (peers, queue) = (domain.address_vector().unwrap(), domain.completion_queue().unwrap());
    let [sender, receiver] = [(); 2].map(|()| domain.endpoint(&EndpointConfig::rdm(&peers, &queue)).unwrap());
    let peer = peers.resolve(&format!("{host}:{}", socket_of(&*receiver).port())).unwrap();
    assert_eq!(peers.lookup(peer), receiver.address());
    pass_message(&*sender, SendOptions::to(peer), &*receiver, &*queue);
    assert_eq!(sender.path(Some(peer)), Some("tcp"));
    [sender, receiver]
}

/// Connects two MSG endpoints and passes a message. Returns the caller and the callee.
fn msg_pair(hints: &Hints) -> [Arc<dyn Endpoint>; 2] {
    let fabric = open(hints).unwrap();
    let (domain, events) = (fabric.domain().unwrap(), fabric.event_queue().unwrap());
    let (listener, queue) = (fabric.listen(None, &events).unwrap(), domain.completion_queue().unwrap());
    let [caller, callee] = [(); 2].map(|()| domain.endpoint(&EndpointConfig::msg(&events, &queue)).unwrap());
    caller.connect(&listener.address(), &[]).unwrap();
    for _ in 0..3 {
        match events.wait(PATIENCE).unwrap() {
            Some(Event::ConnectionRequest(request)) => callee.accept(request, &[]).unwrap(),
            other => assert!(matches!(other, Some(Event::Connected { .. })), "{other:?}"),
        }
    }
    pass_message(&*caller, SendOptions::new(), &*callee, &*queue);
    [caller, callee]
}

fn ips(pair: [Arc<dyn Endpoint>; 2]) -> [IpAddr; 2] {
    pair.map(|endpoint| socket_of(&*endpoint).ip())
}

#[test]
fn ipv6_carries_both_endpoint_types() {
    for typed in ["::1", "[::1]", "[0:0:0:0:0:0:0:1]:0"] {
        assert_eq!(ips(rdm_pair(&tcp().source(typed), "[::1]")), [Ipv6Addr::LOCALHOST; 2]);
    }
    assert_eq!(ips(msg_pair(&tcp().source("::1"))), [Ipv6Addr::LOCALHOST; 2]);
    assert_eq!(ips(msg_pair(&tcp().destination("[::1]:9"))), [Ipv6Addr::LOCALHOST; 2]);
}

#[test]
fn an_ipv4_endpoint_and_an_ipv6_one_reach_each_other() {
    let domain = open(&tcp().source("127.0.0.1")).unwrap().domain().unwrap();
    let (peers, queue) = (domain.address_vector().unwrap(), domain.completion_queue().unwrap());
    let config = EndpointConfig::rdm(&peers, &queue);
    let four = domain.endpoint(&config).unwrap();
    let six = domain.endpoint(&config.address(SocketAddr::from((Ipv6Addr::LOCALHOST, 0)).into())).unwrap();
    for (from, to) in [(&four, &six), (&six, &four)] {
        let peer = peers.insert(&to.address().unwrap()).unwrap();
        pass_message(&**from, SendOptions::to(peer), &**to, &*queue);
    }
}

#[test]
fn a_host_name_serves_as_source_destination_and_peer() {
    for hints in [tcp().source("localhost"), tcp().destination("LOCALHOST:9")] {
        assert_eq!(ips(rdm_pair(&hints, "localhost")), [Ipv4Addr::LOCALHOST; 2]);
    }
}

#[test]
fn a_connection_leaves_from_the_source_that_was_asked_for() {
    // Left to itself, the kernel would choose 127.0.0.1.
    let source = Ipv4Addr::new(127, 0, 0, 9);
    let [caller, callee] = msg_pair(&tcp().source(source.to_string()));
    assert_eq!(socket_of(&*caller).ip(), source);
    assert_eq!(callee.peer_address(), caller.address());
}

#[test]
fn each_interface_can_be_chosen_by_hint_or_by_setting() {
    let listed =
        |hints: Hints| Vec::from_iter(discover(&hints).unwrap().iter().map(|info| format!("{info:?}")));
    let all = discover(&tcp().set("tcp_interface", "")).unwrap();
    for device in all.iter().map(|info| &info.device) {
        let own =
            Vec::from_iter(all.iter().filter(|info| info.device == *device).map(|info| format!("{info:?}")));
        assert_eq!(listed(tcp().device(device)), own);
        assert_eq!(listed(tcp().set("tcp_interface", device.to_uppercase())), own);
        assert_eq!(listed(tcp().set("tcp_interface", "eth99").device(device)), own, "the hint wins");
    }
    let error = discover(&tcp().set("tcp_interface", "eth99")).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unsupported);
    assert!(error.message().contains("tcp_interface names \"eth99\""), "{error}");
}

/// The send buffer, receive buffer and type of service of this process's sockets with `address` at either end.
fn socket_options(address: SocketAddr) -> Vec<[usize; 3]> {
    let buffers = |number: RawFd| {
        // SAFETY: this touches no memory, and fails if another test has closed the descriptor since.
        let copy = unsafe { libc::fcntl(number, libc::F_DUPFD_CLOEXEC, 0) };
        // SAFETY: the copy is new, so nothing else owns it.
        let socket = (copy >= 0).then(|| unsafe { socket2::Socket::from_raw_fd(copy) })?;
        let ends = [socket.local_addr().ok()?.as_socket()?, socket.peer_addr().ok()?.as_socket()?];
        ends.contains(&address).then(|| {
            [
                socket.send_buffer_size().unwrap(),
                socket.recv_buffer_size().unwrap(),
                socket.tos_v4().unwrap() as usize,
            ]
        })
    };
    let entries = std::fs::read_dir("/proc/self/fd").unwrap().flatten();
    let numbers: Vec<RawFd> = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect();
    numbers.into_iter().filter_map(buffers).collect()
}

#[test]
fn socket_settings_reach_both_ends_of_a_link() {
    for (typed, bytes) in [("40k", 40 << 10), ("100000", 100_000)] {
        let hints =
            tcp().source("127.0.0.1").set("tcp_socket_buffer", typed).set("tcp_type_of_service", "0x28");
        for pair in [rdm_pair(&hints, "127.0.0.1"), msg_pair(&hints)] {
            // Linux doubles what it is given, to allow for its own bookkeeping.
            assert_eq!(socket_options(socket_of(&*pair[1])), [[2 * bytes, 2 * bytes, 0x28]; 2]);
        }
    }
}

#[test]
fn junk_of_any_length_is_counted_and_takes_no_receive() {
    let domain = open(&tcp().source("127.0.0.1")).unwrap().domain().unwrap();
    let (peers, queue) = (domain.address_vector().unwrap(), domain.completion_queue().unwrap());
    let endpoint = domain.endpoint(&EndpointConfig::dgram(&peers, &queue)).unwrap();
    endpoint.recv(Vec::with_capacity(8).into(), &RecvOptions::new()).unwrap();
    let stranger = std::net::UdpSocket::bind("127.0.0.1:0").unwrap();
    let header = [&[0; 16][..], b"FFDG\x01", &[0; 19]].concat();
    let too_long = [&header[..], &[0; 8193]].concat();
    for junk in [&[][..], &header[..39], &[0xff; 100], &too_long] {
        stranger.send_to(junk, socket_of(&*endpoint)).unwrap();
    }
    stranger.send_to(&[&header[..], b"real"].concat(), socket_of(&*endpoint)).unwrap();
    assert_eq!(queue.next(PATIENCE).unwrap().unwrap().bytes(), b"real");
    assert_eq!(domain.statistics().get("junk_datagrams"), Some(4));
}
