//! What only this provider promises through the public API. The conformance suite has the rest.

use std::sync::Arc;
use std::time::{Duration, Instant};

use ferrofab_core::{
    Access, AddressVector, Atomic, AtomicOp, Completion, CompletionQueue, Domain, Endpoint, EndpointConfig,
    ErrorKind, Hints, Peer, RecvOptions, RmaOptions, SendOptions, WindowConfig,
};
use ferrofab_verbs::Verbs;

use crate::node::{DEADLINE, both_ways, hints, pattern};

struct Side {
    endpoint: Arc<dyn Endpoint>,
    queue: Arc<dyn CompletionQueue>,
    peers: Arc<dyn AddressVector>,
    domain: Arc<dyn Domain>,
}

impl Side {
    fn new(hints: &Hints) -> Self {
        let domain = hints.ask(&Verbs).unwrap()[0].open().unwrap().domain().unwrap();
        let (peers, queue) = (domain.address_vector().unwrap(), domain.completion_queue().unwrap());
        Self {
            endpoint: domain.endpoint(&EndpointConfig::rdm(&peers, &queue)).unwrap(),
            queue,
            peers,
            domain,
        }
    }

    fn meet(&self, other: &Self) -> Peer {
        self.peers.insert(&other.endpoint.address().unwrap()).unwrap()
    }

    /// Its next completion, while `awake` progress too.
    fn next(&self, awake: &[&Self]) -> Completion {
        let deadline = Instant::now() + DEADLINE;
        loop {
            awake.iter().for_each(|side| side.domain.progress());
            if let Some(done) = self.queue.next(Some(Duration::from_millis(2))).unwrap() {
                return done;
            }
            assert!(Instant::now() < deadline, "no completion came");
        }
    }

    fn count(&self, name: &str) -> u64 {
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
    assert!(b.count("receive_completions") < 16 && b.count("transient_registrations") == 1);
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
