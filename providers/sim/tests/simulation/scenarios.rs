//! Single faults, one at a time, with the outcome that each must have.

use std::sync::Arc;
use std::time::Duration;

use ferrofab_core::{
    Completion, CompletionLevel, CompletionQueue, Endpoint, EndpointConfig, ErrorKind, Hints, Peer,
    RecvOptions, SendOptions, SharedBuffer,
};
use ferrofab_sim::{Conditions, Host, Network};

const PORT: u16 = 5000;
const SECOND: Duration = Duration::from_secs(1);

struct Node {
    endpoint: Arc<dyn Endpoint>,
    queue: Arc<dyn CompletionQueue>,
    peer: Peer,
    done: Vec<Completion>,
}

impl Node {
    fn new(host: &Host, other: &Host) -> Self {
        Self::with(&Hints::new(), host, other)
    }

    fn with(hints: &Hints, host: &Host, other: &Host) -> Self {
        let domain = host.open(hints).unwrap().domain().unwrap();
        let (vector, queue) = (domain.address_vector().unwrap(), domain.completion_queue().unwrap());
        let endpoint =
            domain.endpoint(&EndpointConfig::rdm(&vector, &queue).address(host.address(PORT))).unwrap();
        Self { endpoint, queue, peer: vector.insert(&other.address(PORT)).unwrap(), done: Vec::new() }
    }

    fn send(&self) {
        let options = SendOptions::to(self.peer).level(CompletionLevel::Delivered);
        self.endpoint.send(vec![1].into(), &options).unwrap();
    }

    fn progress(&mut self) {
        while self.queue.read(&mut self.done, usize::MAX) > 0 {}
    }

    fn outcomes(&mut self) -> Vec<Result<(), ErrorKind>> {
        self.done.drain(..).map(|completion| completion.status.map_err(|fault| fault.kind())).collect()
    }
}

fn settle(network: &Network, nodes: &mut [Node]) {
    nodes.iter_mut().for_each(Node::progress);
    while !network.is_quiet() {
        network.advance(Duration::from_micros(20));
        nodes.iter_mut().for_each(Node::progress);
    }
}

fn pair(network: &Network) -> ([Host; 2], [Node; 2]) {
    let [a, b] = [network.host(), network.host()];
    let nodes = [Node::new(&a, &b), Node::new(&b, &a)];
    ([a, b], nodes)
}

/// Two nodes with a link. The first has a receive that fails if the link does.
fn linked() -> (Network, [Host; 2], [Node; 2]) {
    let network = Network::new(1);
    let (hosts, mut nodes) = pair(&network);
    nodes[0].endpoint.recv(vec![0].into(), &RecvOptions::new().tag(1).peer(nodes[0].peer)).unwrap();
    settle(&network, &mut nodes);
    assert_eq!(nodes[0].endpoint.path(Some(nodes[0].peer)), Some("sim"));
    (network, hosts, nodes)
}

#[test]
fn a_kill_is_seen_at_once_and_a_crash_after_the_timeout() {
    for (strike, seconds) in [(Host::kill as fn(&Host), 0), (Host::crash, 30)] {
        let (network, [_, b], [node, _dead]) = linked();
        strike(&b);
        let fault = node.queue.next(None).unwrap().unwrap().status.unwrap_err();
        assert_eq!((fault.kind(), fault.peer()), (ErrorKind::PeerLost, Some(b.address(PORT))));
        assert_eq!(network.now().as_secs(), seconds);
    }
}

#[test]
fn a_partition_fails_a_link_only_if_it_outlasts_the_timeout() {
    for (seconds, outcomes) in [(29, &[Ok(())][..]), (30, &[Err(ErrorKind::TimedOut); 2])] {
        let (network, [a, b], mut nodes) = linked();
        network.partition(&a, &b);
        nodes[0].send();
        network.advance(SECOND * seconds);
        network.heal(&a, &b);
        settle(&network, &mut nodes);
        assert_eq!(nodes[0].outcomes(), outcomes);
    }
}

#[test]
fn a_pause_of_an_hour_only_delays() {
    let (network, [_, b], mut nodes) = linked();
    b.pause();
    nodes[0].send();
    let before = network.now();
    assert!(nodes[0].queue.next(Some(SECOND * 3600)).unwrap().is_none());
    assert_eq!(network.now() - before, SECOND * 3600);
    settle(&network, &mut nodes);
    assert_eq!(nodes[0].outcomes(), []);
    b.resume();
    settle(&network, &mut nodes);
    assert_eq!(nodes[0].outcomes(), [Ok(())]);
}

#[test]
fn a_send_that_completes_behind_a_stall_needs_no_more_of_its_sender() {
    const COUNT: usize = 50;
    let mut conditions = Conditions::default();
    (conditions.queue, conditions.hold_back) = (4096, 0);
    let (network, hints) = (Network::with(1, conditions), Hints::new().set("resume_timeout", "10s"));
    let [a, b] = [network.host(), network.host()];
    let mut nodes = [Node::with(&hints, &a, &b), Node::with(&hints, &b, &a)];
    for _ in 0..=COUNT {
        nodes[1].endpoint.recv(vec![0; 1000].into(), &RecvOptions::new()).unwrap();
    }
    nodes[0].send();
    settle(&network, &mut nodes);
    assert!(nodes.iter_mut().all(|node| node.outcomes() == [Ok(())]));

    for _ in 0..COUNT {
        nodes[0].endpoint.send(vec![0; 1000].into(), &SendOptions::to(nodes[0].peer)).unwrap();
    }
    // Each polls alone for two seconds.
    let [sent, received] = nodes.each_mut().map(|node| {
        for _ in 0..2000 {
            node.progress();
            network.advance(Duration::from_millis(1));
        }
        node.outcomes().len()
    });
    assert!(0 < sent && sent <= received && received < COUNT, "{sent} sent and {received} received");
}

#[test]
fn a_close_behind_a_partition_meets_its_deadline_on_the_virtual_clock() {
    let (network, [a, b], [node, _other]) = linked();
    network.partition(&a, &b);
    node.endpoint.inject(b"last words", &SendOptions::to(node.peer)).unwrap();
    assert!(node.endpoint.close().unwrap_err().message().contains("10.0.0.2:5000"));
    assert_eq!(network.now().as_secs(), 10);
}

/// The dead program's last frames, such as the answer to a ping, say nothing about its successor.
#[test]
fn a_restart_at_any_step_of_crossed_dials_is_let_in() {
    for seed in 0..2000 {
        let mut conditions = Conditions::default();
        conditions.hold_back = 0;
        let (network, mut rng) = (Network::with(seed, conditions), fastrand::Rng::with_seed(seed));
        let ([a, b], mut nodes) = pair(&network);
        nodes.iter().for_each(Node::send);
        let mut stir = |nodes: &mut [Node; 2], most| {
            for _ in 0..rng.usize(..most) {
                network.advance(Duration::from_micros(rng.u64(..100)));
                nodes[rng.usize(..2)].progress();
            }
        };
        stir(&mut nodes, 30);
        if seed % 2 == 0 {
            b.kill()
        } else {
            b.crash()
        }
        nodes[1] = Node::new(&b, &a);
        nodes[1].send();
        stir(&mut nodes, 30);
        // A handshake that waits for a crashed host has nothing to send, so only the timeout ends it.
        for _ in 0..3 {
            settle(&network, &mut nodes);
            network.advance(if seed % 2 == 0 { SECOND } else { SECOND * 30 });
        }
        assert_eq!(nodes[1].outcomes(), [Ok(())], "seed {seed}");
    }
}

#[test]
fn no_message_overtakes_the_end_of_a_handshake_that_found_no_room() {
    for seed in 0..200 {
        let mut conditions = Conditions::default();
        conditions.stumbles = true;
        let network = Network::with(seed, conditions);
        let (_, mut nodes) = pair(&network);
        nodes[1].endpoint.recv(vec![0].into(), &RecvOptions::new()).unwrap();
        while let Err(fault) = nodes[0].endpoint.inject(&[1], &SendOptions::to(nodes[0].peer)) {
            assert!(fault.would_block(), "{fault}");
            network.advance(Duration::from_micros(20));
            nodes.iter_mut().for_each(Node::progress);
        }
        settle(&network, &mut nodes);
        assert_eq!(nodes[1].outcomes(), [Ok(())], "seed {seed}");
    }
}

#[test]
fn a_flood_to_a_receiver_that_posts_nothing_takes_bounded_memory() {
    const MESSAGES: usize = 20_000;
    let (network, _, mut nodes) = linked();
    let payload = SharedBuffer::from(vec![7; 16 << 10]);
    let heap = allocation_counter::measure(|| {
        for _ in 0..MESSAGES / 1000 {
            let options = SendOptions::to(nodes[0].peer).silent();
            (0..1000).for_each(|_| nodes[0].endpoint.send(payload.clone().into(), &options).unwrap());
            settle(&network, &mut nodes);
        }
    });
    assert!(heap.bytes_max < 64 << 20, "312 MiB of messages took {} bytes", heap.bytes_max);
    for _ in 0..MESSAGES / 1000 {
        (0..1000).for_each(|_| nodes[1].endpoint.recv(vec![0].into(), &RecvOptions::new()).unwrap());
        settle(&network, &mut nodes);
        assert_eq!(nodes[1].outcomes(), [Err(ErrorKind::Truncated); 1000]);
    }
}
