//! What domains and endpoints are opened with.

use std::sync::Arc;

use crate::{
    Address, AddressVector, CompletionQueue, Counter, EventQueue, SharedReceiveContext,
    SharedTransmitContext, setters,
};

/// How an endpoint finds its peers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum EndpointType {
    /// One connection, made with `connect` or `accept`.
    Msg,
    /// Reliable messages to any peer in an address vector. Links are made on first use.
    Rdm,
    /// Short messages to any peer in an address vector, with no link. They may be lost, doubled or reordered.
    Dgram,
}

/// How to open a domain.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct DomainConfig {
    /// Run a thread that progresses the domain, so that peers are served while the program computes.
    pub auto_progress: bool,
}

impl DomainConfig {
    /// Manual progress.
    pub fn new() -> Self {
        Self::default()
    }

    setters! {
        /// Runs a progress thread.
        auto_progress() => auto_progress = true;
    }
}

bitflags::bitflags! {
    /// The operations that a counter counts.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct Counted: u32 {
        /// Sends and injects.
        const SEND = 1;
        /// Received messages.
        const RECV = 1 << 1;
        /// RMA reads and fetching atomics.
        const READ = 1 << 2;
        /// RMA writes and plain atomics, once the target has applied them.
        const WRITE = 1 << 3;
        /// Peers' reads and fetching atomics through this endpoint, on engine-served windows.
        const REMOTE_READ = 1 << 4;
        /// Peers' writes and plain atomics through this endpoint, on engine-served windows.
        const REMOTE_WRITE = 1 << 5;
    }
}

/// How to open an endpoint, and what it is bound to. All but event queues must be from its domain.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct EndpointConfig {
    /// Its type.
    pub endpoint_type: EndpointType,
    /// Where sends, RMA and atomics complete.
    pub transmit_queue: Arc<dyn CompletionQueue>,
    /// Where receives and peers' writes with data complete.
    pub receive_queue: Arc<dyn CompletionQueue>,
    /// The peers of an RDM or a datagram endpoint.
    pub address_vector: Option<Arc<dyn AddressVector>>,
    /// Where a MSG endpoint's connection events go.
    pub event_queue: Option<Arc<dyn EventQueue>>,
    /// A transmit context to use in place of the endpoint's own.
    pub shared_transmit: Option<Arc<dyn SharedTransmitContext>>,
    /// A receive context to use in place of the endpoint's own.
    pub shared_receive: Option<Arc<dyn SharedReceiveContext>>,
    /// Counters, at most one for each kind of operation.
    pub counters: Vec<(Counted, Arc<dyn Counter>)>,
    /// The local address. Without one, an RDM endpoint listens at [`Info::address`](crate::Info::address).
    pub address: Option<Address>,
    /// Where an RDM endpoint reports [`Event::PeerGone`](crate::Event::PeerGone).
    pub peer_events: Option<Arc<dyn EventQueue>>,
    /// For ferrofab's own plug-in: directed receives stay posted when their RDM peer closes in good order.
    #[doc(hidden)]
    pub keeps_receives: bool,
}

impl EndpointConfig {
    fn new(endpoint_type: EndpointType, queue: &Arc<dyn CompletionQueue>) -> Self {
        Self {
            endpoint_type,
            transmit_queue: Arc::clone(queue),
            receive_queue: Arc::clone(queue),
            address_vector: None,
            event_queue: None,
            shared_transmit: None,
            shared_receive: None,
            counters: Vec::new(),
            address: None,
            peer_events: None,
            keeps_receives: false,
        }
    }

    /// An RDM endpoint whose operations all complete on `queue`.
    pub fn rdm(peers: &Arc<dyn AddressVector>, queue: &Arc<dyn CompletionQueue>) -> Self {
        Self { address_vector: Some(Arc::clone(peers)), ..Self::new(EndpointType::Rdm, queue) }
    }

    /// A datagram endpoint whose operations all complete on `queue`.
    pub fn dgram(peers: &Arc<dyn AddressVector>, queue: &Arc<dyn CompletionQueue>) -> Self {
        Self { endpoint_type: EndpointType::Dgram, ..Self::rdm(peers, queue) }
    }

    /// A MSG endpoint whose operations all complete on `queue`.
    pub fn msg(events: &Arc<dyn EventQueue>, queue: &Arc<dyn CompletionQueue>) -> Self {
        Self { event_queue: Some(Arc::clone(events)), ..Self::new(EndpointType::Msg, queue) }
    }

    setters! {
        /// Gives receives a queue of their own.
        receive_queue(queue: &Arc<dyn CompletionQueue>) => receive_queue = Arc::clone(queue);
        /// Uses a shared transmit context.
        shared_transmit(context: &Arc<dyn SharedTransmitContext>) => shared_transmit = Some(Arc::clone(context));
        /// Uses a shared receive context.
        shared_receive(context: &Arc<dyn SharedReceiveContext>) => shared_receive = Some(Arc::clone(context));
        /// Reports the RDM peers that close or are lost.
        peer_events(events: &Arc<dyn EventQueue>) => peer_events = Some(Arc::clone(events));
        /// Sets the local address.
        address(address: Address) => address = Some(address);
    }

    /// Binds a counter.
    #[must_use]
    pub fn counter(mut self, counted: Counted, counter: &Arc<dyn Counter>) -> Self {
        self.counters.push((counted, Arc::clone(counter)));
        self
    }
}
