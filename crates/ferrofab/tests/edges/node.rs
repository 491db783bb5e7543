//! A domain with one RDM endpoint on loopback, which makes progress only when a test lets it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use ferrofab::{
    AddressVector, Completion, CompletionQueue, Domain, Endpoint, EndpointConfig, Hints, Peer, RecvOptions,
    SendOptions,
};

pub const PROVIDERS: [&str; 3] = ["tcp", "shm", "auto"];
pub const PATIENCE: Duration = Duration::from_secs(20);

pub fn hints(provider: &str) -> Hints {
    Hints::new().provider(provider).source("127.0.0.1")
}

#[track_caller]
pub fn until<T>(mut step: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(found) = step() {
            return found;
        }
        assert!(start.elapsed() < PATIENCE, "it never happened");
        std::thread::sleep(Duration::from_micros(100));
    }
}

pub struct Node {
    pub domain: Arc<dyn Domain>,
    pub peers: Arc<dyn AddressVector>,
    pub queue: Arc<dyn CompletionQueue>,
    pub endpoint: Arc<dyn Endpoint>,
}

impl Node {
    pub fn open(hints: &Hints) -> Self {
        let domain = ferrofab::open(hints).unwrap().domain().unwrap();
        let (peers, queue) = (domain.address_vector().unwrap(), domain.completion_queue().unwrap());
        let endpoint = domain.endpoint(&EndpointConfig::rdm(&peers, &queue)).unwrap();
        Self { domain, peers, queue, endpoint }
    }

    /// Another endpoint on the same domain and queue.
    pub fn sibling(&self, configure: impl FnOnce(EndpointConfig) -> EndpointConfig) -> Self {
        let endpoint =
            self.domain.endpoint(&configure(EndpointConfig::rdm(&self.peers, &self.queue))).unwrap();
        Self { domain: self.domain.clone(), peers: self.peers.clone(), queue: self.queue.clone(), endpoint }
    }

    pub fn insert(&self, other: &Self) -> Peer {
        self.peers.insert(&other.endpoint.address().unwrap()).unwrap()
    }

    pub fn poll(&self) -> Option<Completion> {
        let mut one = Vec::new();
        self.queue.read(&mut one, 1);
        one.pop()
    }

    /// The next completion, while `other` makes progress too.
    #[track_caller]
    pub fn next(&self, other: &Self) -> Completion {
        until(|| {
            other.domain.progress();
            self.poll()
        })
    }

    /// Passes one message, which leaves a link.
    #[track_caller]
    pub fn link(&self, other: &Self) -> Peer {
        let peer = self.insert(other);
        other.endpoint.recv(vec![0].into(), &RecvOptions::new()).unwrap();
        self.endpoint.send(vec![1].into(), &SendOptions::to(peer)).unwrap();
        assert_eq!(other.next(self).bytes(), [1]);
        self.next(other).status.unwrap();
        peer
    }
}
