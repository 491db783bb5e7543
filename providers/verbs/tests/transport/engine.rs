//! What only this provider promises through the public API. The conformance suite has the rest.

use std::sync::Arc;
use std::time::{Duration, Instant};

use ferrofab_core::{
    Access, AddressVector, Atomic, AtomicOp, Completion, CompletionQueue, Domain, Endpoint, EndpointConfig,
    ErrorKind, Hints, Peer, RecvOptions, RmaOptions, SendOptions, WindowConfig,
};
use ferrofab_verbs::Verbs;

use crate::node::{DEADLINE, both_ways, hints, pattern};

pub struct Side {
    pub endpoint: Arc<dyn Endpoint>,
    pub queue: Arc<dyn CompletionQueue>,
    peers: Arc<dyn AddressVector>,
    pub domain: Arc<dyn Domain>,
}

impl Side {
    pub fn new(hints: &Hints) -> Self {
        let domain = hints.ask(&Verbs).unwrap()[0].open().unwrap().domain().unwrap();
        let (peers, queue) = (domain.address_vector().unwrap(), domain.completion_queue().unwrap());
        Self {
            endpoint: domain.endpoint(&EndpointConfig::rdm(&peers, &queue)).unwrap(),
            queue,
            peers,
            domain,
        }
    }

    pub fn meet(&self, other: &Self) -> Peer {
        self.peers.insert(&other.endpoint.address().unwrap()).unwrap()
    }

    /// Its next completion, while `awake` progress too.
    pub fn next(&self, awake: &[&Self]) -> Completion {
        let deadline = Instant::now() + DEADLINE;
        loop {
            awake.iter().for_each(|side| side.domain.progress());
            if let Some(done) = self.queue.next(Some(Duration::from_millis(2))).unwrap() {
                return done;
            }
            assert!(Instant::now() < deadline, "no completion came");
        }
    }

    pub fn count(&self, name: &str) -> u64 {
        self.domain.statistics().get(name).unwrap()
    }
}

/// Sends `count` messages of `len` bytes without a poll between them, and checks them.
fn window(a: &Side, b: &Side, count: usize, len: usize) {
    let (peer, bytes) = (a.meet(b), pattern(len));
    for _ in 0..count {
        b.endpoint.recv(Vec::with_capacity(len).into(), &RecvOptions::new()).unwrap();
        a.endpoint.send(bytes.clone().into(), &SendOptions::to(peer)).unwrap();
    }
    (0..count).for_each(|_| a.next(&[b]).status.unwrap());
    (0..count).for_each(|_| assert!(b.next(&[a]).bytes() == bytes));
}

#[test]
fn each_send_rings_a_doorbell_at_once_unless_more_follow() {
    let (a, b) = (Side::new(&hints()), Side::new(&hints()));
    window(&a, &b, 1, 8);
    let options = SendOptions::to(a.meet(&b));
    for (options, doorbells) in [(options.more(), 0), (options, 8)] {
        let before = a.count("doorbells");
        (0..8).for_each(|_| a.endpoint.send(pattern(8).into(), &options).unwrap());
        assert_eq!(a.count("doorbells") - before, doorbells);
    }
    for _ in 0..16 {
        b.endpoint.recv(Vec::with_capacity(8).into(), &RecvOptions::new()).unwrap();
        assert!(b.next(&[&a]).bytes() == pattern(8));
    }
}

#[test]
fn a_large_message_is_read_by_the_receivers_device() {
    let (a, b) = (Side::new(&hints()), Side::new(&hints()));
    window(&a, &b, 1, 1 << 20);
    assert!(b.count("receive_completions") < 16 && b.count("cache_registrations") == 1);
}

#[test]
fn lone_sends_are_signalled_rarely() {
    let (a, b) = (Side::new(&hints()), Side::new(&hints()));
    for (len, most) in [(8, 5), (4000, 17)] {
        window(&a, &b, 2, len);
        let before = a.count("signalled_completions");
        (0..128).for_each(|_| window(&a, &b, 1, len));
        let signalled = a.count("signalled_completions") - before;
        assert!((1..=most).contains(&signalled), "{signalled} of 128 of {len} bytes");
    }
}

/// How often the device has told a sender that it is not ready.
fn not_ready(side: &Side) -> u64 {
    let file =
        format!("/sys/class/infiniband/{}/ports/1/hw_counters/send_rnr_err", side.domain.info().device);
    std::fs::read_to_string(file).map_or(0, |text| text.trim().parse().unwrap())
}

/// Each sender uses all its credit before the receiver polls again. Returns how often that was not ready.
fn incast(hints: &Hints, senders: usize) -> u64 {
    let (receiver, clients) = (Side::new(hints), Side::new(&hints.clone().set("verbs_receive_memory", 0)));
    let config = EndpointConfig::rdm(&clients.peers, &clients.queue);
    let endpoints = Vec::from_iter((0..senders).map(|_| clients.domain.endpoint(&config).unwrap()));
    let to = SendOptions::to(clients.meet(&receiver));
    let mut before = 0;
    for count in [1, 300] {
        before = not_ready(&receiver);
        for endpoint in &endpoints {
            for _ in 0..count {
                receiver.endpoint.recv(Vec::with_capacity(8).into(), &RecvOptions::new()).unwrap();
                endpoint.send(pattern(8).into(), &to).unwrap();
                clients.domain.progress();
            }
        }
        (0..senders * count).for_each(|_| receiver.next(&[&clients]).status.unwrap());
    }
    not_ready(&receiver) - before
}

#[test]
fn the_receive_queue_grows_so_that_32_senders_never_find_it_empty() {
    assert_eq!(incast(&hints(), 32), 0);
    let is_counted = std::env::var_os("FERROFAB_TEST_GUEST").is_some();
    assert!(incast(&hints().set("verbs_receive_memory", 0), 2) > 0 || !is_counted);
}

fn rma_and_atomics_complete_while_the_target_sleeps(hints: Hints) {
    let (a, b) = (Side::new(&hints), Side::new(&hints));
    window(&a, &b, 1, 8);
    let rights = Access::READ | Access::WRITE | Access::WORD_ATOMIC;
    let target = b.domain.window(vec![0; 100_008].into(), &WindowConfig::new(rights)).unwrap();
    let at = |offset| RmaOptions::at(&target.descriptor(), offset).peer(a.meet(&b));

    a.endpoint.write(pattern(100_000).into(), &at(8)).unwrap();
    a.next(&[]).status.unwrap();
    for old in [0_u64, 5] {
        a.endpoint
            .fetch_atomic(&Atomic::new(AtomicOp::Sum, &[5_u64]), Vec::with_capacity(8).into(), &at(0))
            .unwrap();
        assert_eq!(a.next(&[]).bytes(), old.to_ne_bytes());
    }
    a.endpoint.read(Vec::with_capacity(100_008).into(), 100_008, &at(0)).unwrap();
    assert!(a.next(&[]).bytes() == [&10_u64.to_ne_bytes()[..], &pattern(100_000)].concat());
}

fn another_job_key_is_named_at_the_first_dial(hints: Hints) {
    let [a, b] = ["one", "another"].map(|key| Side::new(&hints.clone().set("job_key", key)));
    for _ in 0..5 {
        let before = b.count("doorbells");
        a.endpoint.send(vec![1].into(), &SendOptions::to(a.meet(&b))).unwrap();
        assert_eq!(a.next(&[&b]).status.unwrap_err().kind(), ErrorKind::Unauthorised);
        assert_eq!(b.count("doorbells") - before, 2, "one challenge and one refusal");
    }
}

both_ways!(rma_and_atomics_complete_while_the_target_sleeps, another_job_key_is_named_at_the_first_dial,);
