//! auto on a host that has an RDMA port. Its peers are on the same host, so shared memory is turned off.

use std::sync::Arc;

use ferrofab::{
    Access, AddressVector, CompletionQueue, Domain, Endpoint, EndpointConfig, Hints, Peer, RecvOptions,
    RmaOptions, SendOptions, WindowConfig,
};

use crate::host::success;
use crate::local::wait_until;

struct Side {
    endpoint: Arc<dyn Endpoint>,
    queue: Arc<dyn CompletionQueue>,
    peers: Arc<dyn AddressVector>,
    domain: Arc<dyn Domain>,
}

impl Side {
    fn open(hints: Hints) -> Self {
        let domain = ferrofab::open(&hints).unwrap().domain().unwrap();
        let (peers, queue) = (domain.address_vector().unwrap(), domain.completion_queue().unwrap());
        Self {
            endpoint: domain.endpoint(&EndpointConfig::rdm(&peers, &queue)).unwrap(),
            queue,
            peers,
            domain,
        }
    }

    /// Dials `other` for a long message, and returns its entry.
    fn reach(&self, other: &Self) -> Peer {
        let peer = self.peers.insert(&other.endpoint.address().unwrap()).unwrap();
        other.endpoint.recv(Vec::with_capacity(100_000).into(), &RecvOptions::new()).unwrap();
        self.endpoint.send(vec![7; 100_000].into(), &SendOptions::to(peer)).unwrap();
        let mut done = Vec::new();
        wait_until("the message", || {
            [self, other].iter().for_each(|side| _ = side.queue.read(&mut done, 1));
            done.len() == 2
        });
        assert!(done.iter().all(|done| done.status.is_ok() && done.bytes() == [7; 100_000]), "{done:?}");
        peer
    }
}

fn auto() -> Hints {
    Hints::new().provider("auto").set("auto_shm", "no")
}

pub fn each_peer_is_reached_by_the_best_way_that_it_has() {
    let others = [
        (auto(), "verbs"),
        (auto().set("auto_verbs", "no"), "tcp"),
        (Hints::new().provider("tcp"), "tcp"),
        (Hints::new().provider("verbs"), "verbs"),
    ];
    let own = Side::open(auto());
    for (hints, path) in others {
        let [dialled, dialling] = [(); 2].map(|()| Side::open(hints.clone()));
        assert_eq!(own.endpoint.path(Some(own.reach(&dialled))), Some(path), "to {hints:?}");
        assert_eq!(dialling.endpoint.path(Some(dialling.reach(&own))), Some(path), "from {hints:?}");
    }
}

/// Its queues are too large to make, so one side's port is of no use.
pub fn tcp_serves_where_verbs_fails() {
    let broken = || auto().set("verbs_buffer_size", "1MiB").set("verbs_send_buffers", "1M");
    for [one, other] in [[auto(), broken()], [broken(), auto()]] {
        let [one, other] = [one, other].map(Side::open);
        assert_eq!(one.endpoint.path(Some(one.reach(&other))), Some("tcp"));
    }
}

pub fn rma_needs_no_progress_of_a_remote_owner() {
    let [owner, remote, plain] = [auto(), auto(), auto().set("auto_verbs", "no")].map(Side::open);
    let window = owner.domain.window(vec![0; 16].into(), &WindowConfig::new(Access::WRITE)).unwrap();
    let at = |side: &Side, offset| RmaOptions::at(&window.descriptor(), offset).peer(side.reach(&owner));
    remote.endpoint.write(vec![1; 8].into(), &at(&remote, 0)).unwrap();
    success(&remote.queue);
    plain.endpoint.write(vec![2; 8].into(), &at(&plain, 8)).unwrap();
    wait_until("the write by tcp", || {
        owner.domain.progress();
        plain.queue.read(&mut Vec::new(), 1) > 0
    });
    assert_eq!(window.close().unwrap().as_slice(), Some([[1; 8], [2; 8]].as_flattened()));
}
