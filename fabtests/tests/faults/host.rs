//! A domain that dials or serves, whichever the endpoint type of this run.

use std::collections::HashMap;
use std::env;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ferrofab::{
    Address, AddressVector, Completion, CompletionQueue, Domain, DomainConfig, Endpoint, EndpointConfig,
    EndpointId, Event, EventQueue, Fabric, Hints, PassiveEndpoint, Peer, SharedReceiveContext,
};
use rustix::event::{PollFd, PollFlags, poll};

pub const PROVIDER: &str = "FERROFAB_PROVIDER";
pub const ENDPOINT_TYPE: &str = "FAULTS_ENDPOINT_TYPE";
/// The local address, in a namespace. Empty leaves the choice to discovery.
pub const SOURCE: &str = "FAULTS_SOURCE";
pub const LOOPBACK: &str = "127.0.0.1";

/// How long anything may take that should happen at once. It is short of the library's default deadlines, so
/// that one of those running out does not pass for the thing itself.
pub const PATIENCE: Duration = Duration::from_secs(20);

pub fn provider() -> String {
    env::var(PROVIDER).unwrap()
}

pub fn is_rdm() -> bool {
    env::var(ENDPOINT_TYPE).unwrap() == "rdm"
}

pub fn parse_address(text: &str) -> Address {
    text.parse::<std::net::SocketAddr>().unwrap().into()
}

/// Names and values, as [`Hints::set`] takes them.
pub type Settings<'a> = &'a [(&'a str, &'a str)];

pub fn open_fabric(settings: Settings) -> Arc<dyn Fabric> {
    let mut hints = settings.iter().fold(Hints::new(), |hints, (name, value)| hints.set(name, value));
    // An RDMA device has no loopback address, so its peers meet at the interface's own.
    hints.source = env::var(SOURCE).ok().or((provider() != "verbs").then(|| LOOPBACK.into()));
    hints.source.take_if(|source| source.is_empty());
    ferrofab::open(&hints).unwrap()
}

pub struct Host {
    pub fabric: Arc<dyn Fabric>,
    pub domain: Arc<dyn Domain>,
    pub queue: Arc<dyn CompletionQueue>,
    pub events: Arc<dyn EventQueue>,
    pub peers: Arc<dyn AddressVector>,
}

impl Host {
    pub fn open(settings: Settings) -> Self {
        Self::open_with(settings, &DomainConfig::new())
    }

    pub fn open_with(settings: Settings, config: &DomainConfig) -> Self {
        let fabric = open_fabric(settings);
        let domain = fabric.domain_with(config).unwrap();
        let (queue, peers) = (domain.completion_queue().unwrap(), domain.address_vector().unwrap());
        Self { events: fabric.event_queue().unwrap(), fabric, domain, queue, peers }
    }

    pub fn config(&self, queue: &Arc<dyn CompletionQueue>) -> EndpointConfig {
        if is_rdm() {
            EndpointConfig::rdm(&self.peers, queue)
        } else {
            EndpointConfig::msg(&self.events, queue)
        }
    }

    pub fn endpoint(&self) -> Arc<dyn Endpoint> {
        self.domain.endpoint(&self.config(&self.queue)).unwrap()
    }

    /// Makes `endpoint` ready to post towards `address`. Returns the peer that posts name.
    pub fn dial(&self, endpoint: &Arc<dyn Endpoint>, address: &Address) -> Option<Peer> {
        if is_rdm() {
            return Some(self.peers.insert(address).unwrap());
        }
        endpoint.connect(address, &[]).unwrap();
        None
    }

    /// Sleeps until the completion queue or the event queue should be read, for `most` at most.
    pub fn sleep(&self, most: Duration) {
        if self.queue.arm().unwrap() && self.events.arm().unwrap() {
            let descriptors = [self.queue.descriptor().unwrap(), self.events.descriptor().unwrap()];
            let mut watched = descriptors.each_ref().map(|each| PollFd::new(each, PollFlags::IN));
            // A signal only ends the sleep early.
            let _ = poll(&mut watched, Some(&most.try_into().unwrap()));
        }
    }

    pub fn count(&self, statistic: &str) -> u64 {
        self.domain.statistics().get(statistic).unwrap()
    }
}

/// The next completion, which must come.
#[track_caller]
pub fn next(queue: &Arc<dyn CompletionQueue>) -> Completion {
    queue.next(Some(PATIENCE)).unwrap().expect("a completion in time")
}

#[track_caller]
pub fn success(queue: &Arc<dyn CompletionQueue>) -> Completion {
    let done = next(queue);
    assert_eq!(done.status, Ok(()), "{:?} {}", done.operation, done.context);
    done
}

/// Takes in any number of clients, and receives from them all through one context.
pub struct Service {
    pub host: Host,
    pub address: Address,
    pub receiver: Arc<dyn SharedReceiveContext>,
    pub endpoints: HashMap<EndpointId, Arc<dyn Endpoint>>,
    /// A MSG endpoint that has ended stays open, and so its unmatched messages stay.
    pub keeps_endpoints: bool,
    config: EndpointConfig,
    _listener: Option<Arc<dyn PassiveEndpoint>>,
}

impl Service {
    pub fn open(settings: Settings) -> Self {
        let host = Host::open(settings);
        let receiver = host.domain.shared_receive_context(&host.queue).unwrap();
        let config = host.config(&host.queue).shared_receive(&receiver);
        let (address, endpoints, listener) = if is_rdm() {
            let endpoint = host.domain.endpoint(&config).unwrap();
            (endpoint.address().unwrap(), [(endpoint.id(), endpoint)].into(), None)
        } else {
            let listener = host.fabric.listen(None, &host.events).unwrap();
            (listener.address(), HashMap::new(), Some(listener))
        };
        // Whatever a first sleep opens is then open before a scenario counts or limits descriptors.
        host.sleep(Duration::ZERO);
        Self { host, address, receiver, endpoints, keeps_endpoints: false, config, _listener: listener }
    }

    /// Serves connections until there is a completion, for `time` at most.
    pub fn serve(&mut self, time: Duration) -> Option<Completion> {
        let end = Instant::now() + time;
        loop {
            while let Some(event) = self.host.events.read() {
                match event {
                    Event::ConnectionRequest(request) => {
                        let endpoint = self.host.domain.endpoint(&self.config).unwrap();
                        endpoint.accept(request, &[]).unwrap();
                        self.endpoints.insert(endpoint.id(), endpoint);
                    }
                    Event::Failed { endpoint, .. } | Event::Shutdown { endpoint, .. }
                        if !self.keeps_endpoints =>
                    {
                        self.endpoints.remove(&endpoint);
                    }
                    _ => {}
                }
            }
            let mut one = Vec::new();
            if self.host.queue.read(&mut one, 1) > 0 {
                return one.pop();
            }
            self.host.sleep(end.checked_duration_since(Instant::now())?);
        }
    }

    /// Serves connections, on which nothing may complete, until `done` says so.
    #[track_caller]
    pub fn serve_until(&mut self, what: &str, mut done: impl FnMut(&Self) -> bool) {
        let start = Instant::now();
        while !done(self) {
            assert!(start.elapsed() < PATIENCE, "timed out waiting for {what}");
            let stray = self.serve(Duration::from_millis(5));
            assert!(stray.is_none(), "while waiting for {what}: {stray:?}");
        }
    }
}
