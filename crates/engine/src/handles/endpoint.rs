//! Active endpoints.

use std::any::Any;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use ferrofab_core::{
    Address, Atomic, Claim, ConnectionRequest, Counted, Endpoint, EndpointConfig, EndpointId, EndpointType,
    Envelope, Error, ErrorKind, Fault, Memory, Peek, Peer, RecvOptions, Refused, Result, RmaOptions,
    SendOptions,
};

use super::contexts::{ReceiveHandle, Receiver, TransmitHandle, taken};
use super::domain::VectorHandle;
use super::events::{EventHandle, Pending};
use super::queues::{CounterHandle, QueueHandle};
use super::shared::Shared;
use super::waiting::Source;
use crate::Transport;
use crate::protocol::{self, Bindings, Count, Poster, ReceiveContext, Role, State, TransmitContext};
use crate::slab::Id;

pub(super) struct EndpointHandle<T: Transport> {
    receiver: Receiver<T>,
    endpoint: Id<protocol::Endpoint>,
    id: EndpointId,
    /// Makes a second `close` wait for the first, so that neither returns while raw memory is in use.
    closing: Mutex<()>,
    /// Keeps alive what the endpoint is bound to.
    _config: EndpointConfig,
}

fn invalid(why: &str) -> Error {
    Error::new(ErrorKind::InvalidArgument, why)
}

fn counter<T: Transport>(
    shared: &Arc<Shared<T>>,
    config: &EndpointConfig,
    what: Counted,
) -> Result<Option<Id<Count>>> {
    let mut bound = config.counters.iter().filter(|(counted, _)| counted.contains(what));
    match (bound.next(), bound.next()) {
        (_, Some(_)) => Err(invalid(&format!("two counters are bound for {what:?}"))),
        (first, None) => first.map(|(_, counter)| CounterHandle::id_in(shared, counter)).transpose(),
    }
}

impl<T: Transport> EndpointHandle<T> {
    pub(super) fn open(shared: &Arc<Shared<T>>, config: &EndpointConfig) -> Result<Self> {
        let id = shared.network.new_endpoint_id();
        let transmit_queue = QueueHandle::id_in(shared, &config.transmit_queue)?;
        let receive_queue = QueueHandle::id_in(shared, &config.receive_queue)?;
        let transmit = config
            .shared_transmit
            .as_ref()
            .map(|context| TransmitHandle::id_in(shared, context))
            .transpose()?;
        let receive = config
            .shared_receive
            .as_ref()
            .map(|context| ReceiveHandle::id_in(shared, context))
            .transpose()?;
        let count = |what| counter(shared, config, what);
        let (sends, receives, reads) = (count(Counted::SEND)?, count(Counted::RECV)?, count(Counted::READ)?);
        let (writes, remote_reads, remote_writes) =
            (count(Counted::WRITE)?, count(Counted::REMOTE_READ)?, count(Counted::REMOTE_WRITE)?);
        let (role, address, notify) =
            match (config.endpoint_type, &config.address_vector, &config.event_queue) {
                (EndpointType::Rdm, Some(vector), _) => {
                    let address = config.address.as_ref().unwrap_or(&shared.network.info.address);
                    (Role::Rdm(VectorHandle::id_in(shared, vector)?), Some(address.clone()), None)
                }
                (EndpointType::Msg, _, Some(events)) => {
                    (Role::Msg, config.address.clone(), Some(EventHandle::bind(events, shared, id)?))
                }
                _ => {
                    return Err(invalid(
                        "an RDM endpoint needs an address vector, and a MSG endpoint an event queue",
                    ));
                }
            };
        let (endpoint, context) = shared.enter(|state, transport| {
            let depth = state.config.transmit_depth;
            let transmit = transmit
                .unwrap_or_else(|| state.transmit_contexts.insert(TransmitContext::new(depth, false)));
            let receive = receive
                .unwrap_or_else(|| state.receive_contexts.insert(ReceiveContext::new(receive_queue, id)));
            let bindings = Bindings {
                id,
                transmit,
                receive,
                transmit_queue,
                receive_queue,
                sends,
                receives,
                reads,
                writes,
                remote_reads,
                remote_writes,
            };
            state
                .open_endpoint(transport, role, Some(bindings), address, notify)
                .map(|endpoint| (endpoint, receive))
        })?;
        let receiver =
            Receiver { shared: Arc::clone(shared), poster: Poster { context, endpoint: Some(endpoint) } };
        Ok(Self { receiver, endpoint, id, closing: Mutex::new(()), _config: config.clone() })
    }

    #[inline(always)]
    fn enter<R>(&self, step: impl FnOnce(&mut State, &mut T) -> R) -> R {
        self.receiver.shared.enter(step)
    }

    #[inline(never)]
    fn send_longer(&self, mut memory: Memory, options: &SendOptions) -> Result<(), Refused> {
        let shared = &self.receiver.shared;
        if shared.express(
            #[inline(always)]
            |state, transport| {
                state.burst_send::<false, T>(transport, self.endpoint, &mut memory, options)
                    || state.express_send(transport, self.endpoint, &mut memory, options)
            },
        ) {
            return taken(memory);
        }
        self.send_fully(memory, options)
    }

    #[inline(never)]
    fn send_fully(&self, memory: Memory, options: &SendOptions) -> Result<(), Refused> {
        self.enter(|state, transport| state.send(transport, self.endpoint, memory, options))
    }

    #[inline(never)]
    fn inject_fully(&self, bytes: &[u8], options: &SendOptions) -> Result<(), Fault> {
        self.enter(|state, transport| state.inject(transport, self.endpoint, bytes, options))
    }
}

fn close<T: Transport>(shared: &Shared<T>, id: Id<protocol::Endpoint>) -> Result<()> {
    if shared.is_inherited() || !shared.enter(|state, transport| state.start_close(transport, id)) {
        return Ok(());
    }
    while shared.enter(|state, _| state.has_links(id)) {
        // No descriptor says when bytes have arrived, so this sleeps briefly whatever happens.
        let nap = Some(Duration::from_micros(500));
        if shared.skip(nap).is_none() {
            let _ = ferrofab_os::sleep([shared.descriptor()], nap);
        }
        shared.progress_fully();
    }
    shared.enter(|state, _| state.finish_close(id))
}

/// Closes and forgets an endpoint whose handle is going.
pub(super) fn destroy<T: Transport>(shared: &Shared<T>, id: Id<protocol::Endpoint>) {
    if let Err(error) = close(shared, id) {
        tracing::warn!(%error, "an endpoint was dropped");
    }
    shared.dispose(|state, _| state.remove_endpoint(id));
}

impl<T: Transport> Endpoint for EndpointHandle<T> {
    fn id(&self) -> EndpointId {
        self.id
    }

    fn address(&self) -> Result<Address> {
        self.enter(|state, _| state.address(self.endpoint))
    }

    fn send(&self, mut memory: Memory, options: &SendOptions) -> Result<(), Refused> {
        let shared = &self.receiver.shared;
        if shared.express(
            #[inline(always)]
            |state, transport| state.burst_send::<true, T>(transport, self.endpoint, &mut memory, options),
        ) {
            return taken(memory);
        }
        self.send_longer(memory, options)
    }

    fn inject(&self, bytes: &[u8], options: &SendOptions) -> Result<(), Fault> {
        let shared = &self.receiver.shared;
        if shared.express(
            #[inline(always)]
            |state, transport| state.express_inject(transport, self.endpoint, bytes, options),
        ) {
            return Ok(());
        }
        self.inject_fully(bytes, options)
    }

    fn recv(&self, memory: Memory, options: &RecvOptions) -> Result<(), Refused> {
        self.receiver.recv(memory, options)
    }

    fn peek(&self, options: &RecvOptions, action: Peek) -> Result<Option<Envelope>, Fault> {
        self.receiver.peek(options, action)
    }

    fn discard(&self, claim: Claim) -> Result<(), Fault> {
        self.receiver.discard(claim)
    }

    fn cancel(&self, context: u64) -> bool {
        self.receiver.cancel(context)
    }

    fn read(&self, memory: Memory, len: usize, options: &RmaOptions) -> Result<(), Refused> {
        self.enter(|state, transport| state.read(transport, self.endpoint, (memory, len), options))
    }

    fn write(&self, memory: Memory, options: &RmaOptions) -> Result<(), Refused> {
        self.enter(|state, transport| state.write(transport, self.endpoint, memory, options))
    }

    fn inject_write(&self, bytes: &[u8], options: &RmaOptions) -> Result<(), Fault> {
        self.enter(|state, transport| state.inject_write(transport, self.endpoint, bytes, options))
    }

    fn atomic(&self, atomic: &Atomic<'_>, options: &RmaOptions) -> Result<(), Fault> {
        let posted =
            self.enter(|state, transport| state.atomic(transport, self.endpoint, (atomic, None), options));
        posted.map_err(|refused| refused.fault)
    }

    fn fetch_atomic(&self, atomic: &Atomic<'_>, result: Memory, options: &RmaOptions) -> Result<(), Refused> {
        self.enter(|state, transport| state.atomic(transport, self.endpoint, (atomic, Some(result)), options))
    }

    fn flush(&self) {
        self.enter(State::flush);
    }

    fn connect(&self, address: &Address, data: &[u8]) -> Result<()> {
        self.receiver.shared.network.info.check_reachable(address)?;
        self.enter(|state, transport| state.connect(transport, self.endpoint, address, data))
    }

    fn accept(&self, request: ConnectionRequest, data: &[u8]) -> Result<()> {
        let (from, mut pending) = (request.peer_address.clone(), request.into_pending());
        let pending = (&mut *pending as &mut dyn Any).downcast_mut::<Pending<T>>();
        let pending = pending.filter(|pending| pending.came_through(&self.receiver.shared.network));
        let pending = pending.ok_or_else(|| invalid("the request belongs to another fabric"))?;
        self.enter(|state, _| state.check_connectable(self.endpoint, data))?;
        let connection = pending.take();
        self.enter(|state, transport| state.accept(transport, self.endpoint, (connection, &from), data))
    }

    fn shutdown(&self) -> Result<()> {
        self.enter(|state, transport| state.shutdown(transport, self.endpoint))
    }

    fn peer_address(&self) -> Result<Address> {
        self.enter(|state, _| state.peer_address(self.endpoint))
    }

    fn path(&self, peer: Option<Peer>) -> Option<&'static str> {
        self.enter(|state, _| state.path(self.endpoint, peer))
    }

    fn close(&self) -> Result<()> {
        let _alone = self.closing.lock().unwrap_or_else(PoisonError::into_inner);
        close(&self.receiver.shared, self.endpoint)
    }
}

impl<T: Transport> Drop for EndpointHandle<T> {
    fn drop(&mut self) {
        destroy(&self.receiver.shared, self.endpoint);
    }
}
