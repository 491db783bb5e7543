//! The endpoint's handle.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use ferrofab_core::{
    Address, Atomic, Claim, ConnectionRequest, Counted, Endpoint, EndpointConfig, EndpointId, EndpointType,
    Envelope, Error, ErrorKind, Fault, Memory, Peek, Peer, RecvOptions, Refused, Result, RmaOptions,
    SendOptions,
};

use crate::connection::Connection;
use crate::domain::{Owner, Shared};
use crate::fabric::NAP;
use crate::listener::Request;
use crate::object::{invalid, locked, unclaimed};
use crate::operations::Operations;
use crate::port::Port;
use crate::queues::{Events, Handle};
use crate::transmit::Payload;
use crate::vector::Vector;

/// How long closing waits for injects to leave.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(10);
const CLOSED: Fault = Fault::new(ErrorKind::WrongState, &"the endpoint is closed");

struct EndpointHandle {
    owner: Arc<Owner>,
    id: EndpointId,
    /// Its place in the domain, which is read and changed under the domain's lock.
    place: Mutex<Option<usize>>,
}

pub(crate) fn open(owner: &Arc<Owner>, config: &EndpointConfig) -> Result<Arc<dyn Endpoint>> {
    let (shared, network) = (&owner.shared, &owner.shared.network);
    network.require_type(config.endpoint_type)?;
    if config.shared_transmit.is_some() || config.shared_receive.is_some() {
        return Err(invalid(&"the shared context belongs to another provider").into());
    }
    if config.peer_events.is_some() {
        return Err(unclaimed(&"ofi does not report lost peers").into());
    }
    let mut port = Port {
        id: network.new_id(),
        link: None,
        operations: Operations::default(),
        vector: None,
        connection: None,
        transmit_queue: Handle::of(shared, &*config.transmit_queue, "completion queue")?,
        receive_queue: Handle::of(shared, &*config.receive_queue, "completion queue")?,
        counters: Vec::new(),
        windows: Vec::new(),
        retired: Vec::new(),
        refused: false,
        cancelled: 0,
    };
    for (kinds, counter) in &config.counters {
        if kinds.intersects(Counted::REMOTE_READ | Counted::REMOTE_WRITE) {
            return Err(unclaimed(&"ofi does not count peers' operations").into());
        } else if port.counters.iter().any(|(taken, _)| taken.intersects(*kinds)) {
            return Err(invalid(&"one kind of operation has two counters").into());
        }
        port.counters.push((*kinds, Handle::of(shared, &**counter, "counter")?));
    }
    if config.endpoint_type == EndpointType::Msg {
        let events = config.event_queue.as_ref().ok_or(invalid(&"a MSG endpoint needs an event queue"))?;
        let events = Events::of(network, events)?;
        events.serve(Arc::<Shared>::downgrade(shared), true);
        port.connection = Some(Connection::new(events, config.address.clone()));
    } else {
        let peers =
            config.address_vector.as_ref().ok_or(invalid(&"an RDM endpoint needs an address vector"))?;
        port.vector = Some(Vector::of(shared, peers)?);
    }
    let (id, description) = (port.id, network.at(config.address.as_ref(), None)?);
    let place = shared.enter(|state| -> Result<usize> {
        if port.vector.is_some() {
            port.open_link(shared, description)?;
        }
        Ok(state.ports.insert(port))
    })?;
    Ok(Arc::new(EndpointHandle { owner: Arc::clone(owner), id, place: Some(place).into() }))
}

impl EndpointHandle {
    fn with<R, E: From<Fault>>(&self, act: impl FnOnce(&mut Port, &Shared) -> Result<R, E>) -> Result<R, E> {
        let shared = &self.owner.shared;
        shared.enter(|state| {
            let place = locked(&self.place).ok_or(CLOSED)?;
            act(&mut state.ports[place], shared)
        })
    }

    fn post(
        &self,
        memory: Memory,
        post: impl FnOnce(&mut Port, &Shared, Memory) -> Result<(), Refused>,
    ) -> Result<(), Refused> {
        let mut memory = Some(memory);
        let posted = self.with(|port, shared| Ok(post(port, shared, memory.take().unwrap_or_default())));
        posted.unwrap_or_else(|fault| Err(Refused::new(fault, memory.unwrap_or_default())))
    }

    fn post_copy(&self, post: impl FnOnce(&mut Port, &Shared) -> Result<(), Refused>) -> Result<(), Fault> {
        self.with(|port, shared| post(port, shared).map_err(|refused| refused.fault))
    }
}

impl Endpoint for EndpointHandle {
    fn id(&self) -> EndpointId {
        self.id
    }

    fn address(&self) -> Result<Address> {
        self.with(|port, shared| {
            let unconnected = Fault::new(ErrorKind::WrongState, &"the endpoint is not connected");
            let ep = port.link.as_ref().ok_or(unconnected)?.endpoint.ptr();
            // SAFETY: the endpoint is open, and the buffer has the stated length.
            shared.network.name(|bytes, len| unsafe { call!(ep => cm.getname(ep.cast(), bytes, len)) })
        })
    }

    fn send(&self, memory: Memory, options: &SendOptions) -> Result<(), Refused> {
        self.post(memory, |port, shared, memory| port.send(shared, Payload::Lent(memory), options))
    }

    fn inject(&self, bytes: &[u8], options: &SendOptions) -> Result<(), Fault> {
        self.post_copy(|port, shared| port.send(shared, Payload::Injected(bytes), options))
    }

    fn recv(&self, memory: Memory, options: &RecvOptions) -> Result<(), Refused> {
        self.post(memory, |port, shared, memory| port.recv(shared, memory, options))
    }

    fn peek(&self, options: &RecvOptions, action: Peek) -> Result<Option<Envelope>, Fault> {
        self.with(|port, shared| port.peek(shared, options, action))
    }

    fn discard(&self, claim: Claim) -> Result<(), Fault> {
        self.with(|port, shared| port.discard(shared, claim))
    }

    fn cancel(&self, context: u64) -> bool {
        self.with(|port, shared| Ok::<_, Fault>(port.cancel(shared, |each, _| each == context))) == Ok(true)
    }

    fn read(&self, memory: Memory, len: usize, options: &RmaOptions) -> Result<(), Refused> {
        self.post(memory, |port, shared, memory| port.rma(shared, Payload::Lent(memory), Some(len), options))
    }

    fn write(&self, memory: Memory, options: &RmaOptions) -> Result<(), Refused> {
        self.post(memory, |port, shared, memory| port.rma(shared, Payload::Lent(memory), None, options))
    }

    fn inject_write(&self, bytes: &[u8], options: &RmaOptions) -> Result<(), Fault> {
        self.post_copy(|port, shared| port.rma(shared, Payload::Injected(bytes), None, options))
    }

    fn atomic(&self, atomic: &Atomic<'_>, options: &RmaOptions) -> Result<(), Fault> {
        self.post_copy(|port, shared| port.atomic(shared, atomic, None, options))
    }

    fn fetch_atomic(&self, atomic: &Atomic<'_>, result: Memory, options: &RmaOptions) -> Result<(), Refused> {
        self.post(result, |port, shared, result| port.atomic(shared, atomic, Some(result), options))
    }

    /// `FI_MORE` is never passed on, since libfabric has no call that ends a batch. So nothing is held back.
    fn flush(&self) {}

    fn connect(&self, address: &Address, data: &[u8]) -> Result<()> {
        self.with(|port, shared| port.connect(shared, address, data))
    }

    fn accept(&self, request: ConnectionRequest, data: &[u8]) -> Result<()> {
        let (peer, request) =
            (request.peer_address.clone(), Request::of(&self.owner.shared.network, request.into_pending())?);
        self.with(|port, shared| port.accept(shared, request, peer, data))
    }

    fn shutdown(&self) -> Result<()> {
        self.with(Port::shutdown)
    }

    fn peer_address(&self) -> Result<Address> {
        let rdm = Fault::new(ErrorKind::WrongState, &"an RDM endpoint has no single peer");
        Ok(self.with(|port, _| port.connection.as_ref().ok_or(rdm)?.peer())?)
    }

    /// libfabric does not tell whether it has a link, so this names the path that any would take.
    fn path(&self, _: Option<Peer>) -> Option<&'static str> {
        Some("ofi")
    }

    fn close(&self) -> Result<()> {
        let (shared, start) = (&self.owner.shared, Instant::now());
        let busy = || {
            ferrofab_os::internal::Source::progress(&**shared);
            self.with(|port, _| Ok::<_, Fault>(port.has_injects())) == Ok(true)
        };
        while busy() && start.elapsed() < CLOSE_TIMEOUT {
            std::thread::sleep(NAP);
        }
        shared.enter(|state| {
            let Some(place) = locked(&self.place).take() else { return Ok(()) };
            let mut port = state.ports.remove(place);
            let late = port.has_injects();
            port.close_link(shared, Fault::new(ErrorKind::Cancelled, &"the endpoint was closed"));
            if late {
                Err(Error::new(ErrorKind::TimedOut, "some injects had not left when it closed"))
            } else {
                Ok(())
            }
        })
    }
}

impl Drop for EndpointHandle {
    fn drop(&mut self) {
        if let Err(error) = self.close() {
            tracing::warn!(%error, "closing an endpoint");
        }
    }
}
