//! Active endpoints.

use std::any::Any;
use std::sync::Arc;
use std::task::Poll;

use ferrofab_core::{
    Address, Atomic, Claim, ConnectionRequest, Counted, Endpoint, EndpointConfig, EndpointId, EndpointType,
    Envelope, Error, ErrorKind, Fault, Memory, Peek, Peer, Post, RecvOptions, Refused, Result, RmaOptions,
    SendOptions,
};

use super::contexts::{ReceiveHandle, Receiver, TransmitHandle, settle};
use super::events::{EventHandle, Pending};
use super::queues::{CounterHandle, QueueHandle};
use super::shared::Shared;
use super::vector::VectorHandle;
use crate::Transport;
use crate::bindings::{Bindings, TransmitContext};
use crate::channel::{Contents, Request};
use crate::completions::{Counter, Outlet};
use crate::domain::{Domain, Poster};
use crate::endpoint::{Departures, Role};
use crate::matcher::Matcher;
use crate::names::EndpointKey;
use crate::slab::Id;

pub(super) struct EndpointHandle<T: Transport> {
    receiver: Receiver<T>,
    endpoint: EndpointKey,
    id: EndpointId,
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
) -> Result<Option<Id<Counter>>> {
    let mut bound = config.counters.iter().filter(|(counted, _)| counted.contains(what));
    match (bound.next(), bound.next()) {
        (_, Some(_)) => Err(invalid(&format!("two counters are bound for {what:?}"))),
        (first, None) => first.map(|(_, counter)| CounterHandle::id_in(shared, counter)).transpose(),
    }
}

impl<T: Transport> EndpointHandle<T> {
    pub(super) fn open(shared: &Arc<Shared<T>>, config: &EndpointConfig) -> Result<Self> {
        if config.peer_events.is_some() && config.endpoint_type != EndpointType::Rdm {
            return Err(Error::new(ErrorKind::InvalidArgument, "only an RDM endpoint takes `peer_events`"));
        }
        let id = shared.network.new_endpoint_id();
        let count = |what| counter(shared, config, what);
        let outlet = |queue, what| {
            Ok::<_, Error>(Outlet {
                endpoint: id,
                queue: QueueHandle::id_in(shared, queue)?,
                counter: count(what)?,
            })
        };
        let sends = outlet(&config.transmit_queue, Counted::SEND)?;
        let receives = outlet(&config.receive_queue, Counted::RECV)?;
        let transmit = config
            .shared_transmit
            .as_ref()
            .map(|context| TransmitHandle::id_in(shared, context))
            .transpose()?;
        let matcher = config
            .shared_receive
            .as_ref()
            .map(|context| ReceiveHandle::id_in(shared, context))
            .transpose()?;
        let reads = count(Counted::READ)?;
        let writes = count(Counted::WRITE)?;
        let remote_reads = count(Counted::REMOTE_READ)?;
        let remote_writes = count(Counted::REMOTE_WRITE)?;
        let mut address = config.address.clone();
        let role: Box<dyn FnOnce(Bindings) -> Role> = match (
            config.endpoint_type,
            &config.address_vector,
            &config.event_queue,
        ) {
            (EndpointType::Rdm, Some(vector), _) => {
                address.get_or_insert_with(|| shared.network.info.address.clone());
                let vector = VectorHandle::id_in(shared, vector)?;
                let notify = config.peer_events.as_ref().map(|events| EventHandle::bind(events, shared, id));
                let departures =
                    Departures { notify: notify.transpose()?, keeps_receives: config.keeps_receives };
                Box::new(move |bindings| Role::Rdm(bindings, vector, departures))
            }
            (EndpointType::Dgram, Some(vector), _) => {
                address.get_or_insert_with(|| shared.network.info.address.clone());
                let vector = VectorHandle::id_in(shared, vector)?;
                Box::new(move |bindings| Role::Dgram(bindings, vector))
            }
            (EndpointType::Msg, _, Some(events)) => {
                let notify = EventHandle::bind(events, shared, id)?;
                Box::new(|bindings| Role::Msg(bindings, notify))
            }
            _ => {
                return Err(invalid(
                    "an RDM or datagram endpoint needs an address vector, and a MSG endpoint an event queue",
                ));
            }
        };
        let (endpoint, matcher) = shared.enter(|domain, transport| {
            let common = &mut domain.common;
            let depth = common.config.transmit_depth;
            let transmit = transmit
                .unwrap_or_else(|| common.transmit_contexts.insert(TransmitContext::new(depth, false)));
            let matcher =
                matcher.unwrap_or_else(|| common.matchers.insert(Matcher::new(receives, &common.config)));
            let bindings =
                Bindings { transmit, matcher, sends, receives, reads, writes, remote_reads, remote_writes };
            domain.open_endpoint(transport, role(bindings), address).map(|endpoint| (endpoint, matcher))
        })?;
        let receiver =
            Receiver { shared: Arc::clone(shared), poster: Poster { matcher, endpoint: Some(endpoint) } };
        Ok(Self { receiver, endpoint, id, _config: config.clone() })
    }

    #[inline(always)]
    fn enter<R>(&self, step: impl FnOnce(&mut Domain, &mut T) -> R) -> R {
        self.receiver.shared.enter(step)
    }

    #[inline(always)]
    fn send_if_biased(&self, mut contents: Contents<'_>, options: &SendOptions) -> bool {
        self.receiver.shared.post_if_biased(
            #[inline(always)]
            |domain, transport| domain.send_fast(transport, self.endpoint, contents.again(), options),
        )
    }

    #[inline(never)]
    fn send_anyhow(&self, contents: Contents<'_>, options: &SendOptions) -> Result<(), Fault> {
        self.receiver
            .shared
            .post(|domain, transport| domain.send(transport, self.endpoint, contents, options))
    }

    #[inline(always)]
    fn request(&self, mut request: Request<'_>, options: &RmaOptions) -> Result<(), Fault> {
        let taken = self.receiver.shared.post_if_biased(
            #[inline(always)]
            |domain, transport| domain.request_fast(transport, self.endpoint, &mut request, options),
        );
        if taken { Ok(()) } else { self.request_anyhow(request, options) }
    }

    #[inline(never)]
    fn request_anyhow(&self, request: Request<'_>, options: &RmaOptions) -> Result<(), Fault> {
        self.enter(|domain, transport| domain.request(transport, self.endpoint, request, options))
    }
}

impl<T: Transport> Endpoint for EndpointHandle<T> {
    fn id(&self) -> EndpointId {
        self.id
    }

    fn address(&self) -> Result<Address> {
        self.enter(|domain, _| domain.address(self.endpoint))
    }

    fn send(&self, mut memory: Memory, options: &SendOptions) -> Result<(), Refused> {
        if self.send_if_biased(Contents::Lent(&mut memory), options) {
            return settle(Ok(()), memory);
        }
        settle(self.send_anyhow(Contents::Lent(&mut memory), options), memory)
    }

    fn inject(&self, bytes: &[u8], options: &SendOptions) -> Result<(), Fault> {
        if self.send_if_biased(Contents::Injected(bytes), options) {
            return Ok(());
        }
        self.send_anyhow(Contents::Injected(bytes), options)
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

    fn abort(&self, peer: Option<Peer>) -> Result<(), Fault> {
        self.enter(|domain, transport| domain.abort(transport, self.endpoint, peer))
    }

    fn read(&self, mut memory: Memory, len: usize, options: &RmaOptions) -> Result<(), Refused> {
        settle(self.request(Request::Read(&mut memory, len), options), memory)
    }

    fn write(&self, mut memory: Memory, options: &RmaOptions) -> Result<(), Refused> {
        settle(self.request(Request::Write(Contents::Lent(&mut memory)), options), memory)
    }

    fn inject_write(&self, bytes: &[u8], options: &RmaOptions) -> Result<(), Fault> {
        self.request(Request::Write(Contents::Injected(bytes)), options)
    }

    fn atomic(&self, atomic: &Atomic<'_>, options: &RmaOptions) -> Result<(), Fault> {
        self.request(Request::Atomic(atomic, None), options)
    }

    fn fetch_atomic(
        &self,
        atomic: &Atomic<'_>,
        mut result: Memory,
        options: &RmaOptions,
    ) -> Result<(), Refused> {
        settle(self.request(Request::Atomic(atomic, Some(&mut result)), options), result)
    }

    fn trigger(
        &self,
        counter: &Arc<dyn ferrofab_core::Counter>,
        threshold: u64,
        post: Post,
    ) -> Result<(), Refused> {
        match CounterHandle::id_in(&self.receiver.shared, counter) {
            Ok(counter) => self
                .receiver
                .shared
                .enter_to_trigger(|domain| domain.trigger(self.endpoint, (counter, threshold), post)),
            Err(_) => {
                let foreign = crate::faults::invalid(&"the counter belongs to another domain");
                Err(Refused::new(foreign, post.into_memory()))
            }
        }
    }

    fn flush(&self) {
        self.enter(Domain::flush);
    }

    fn connect(&self, address: &Address, data: &[u8]) -> Result<()> {
        self.receiver.shared.network.info.check_reachable(address)?;
        self.enter(|domain, transport| domain.connect(transport, self.endpoint, address, data, None))
    }

    fn accept(&self, request: ConnectionRequest, data: &[u8]) -> Result<()> {
        let from = request.peer_address.clone();
        let mut pending = request.into_pending();
        let pending = (&mut *pending as &mut dyn Any).downcast_mut::<Pending<T>>();
        let pending = pending.filter(|pending| pending.came_through(&self.receiver.shared.network));
        let pending = pending.ok_or_else(|| invalid("the request belongs to another fabric"))?;
        self.enter(|domain, _| domain.check_connectable(self.endpoint, data))?;
        let connection = pending.take();
        self.enter(|domain, transport| {
            domain.connect(transport, self.endpoint, &from, data, Some(connection))
        })
    }

    fn shutdown(&self) -> Result<()> {
        self.enter(|domain, transport| domain.shutdown(transport, self.endpoint))
    }

    fn peer_address(&self) -> Result<Address> {
        self.enter(|domain, _| domain.peer_address(self.endpoint))
    }

    fn path(&self, peer: Option<Peer>) -> Option<&'static str> {
        self.enter(|domain, _| domain.path(self.endpoint, peer))
    }

    fn close(&self) -> Result<()> {
        self.receiver.shared.close(self.endpoint)
    }

    fn try_close(&self) -> Poll<Result<()>> {
        self.receiver.shared.try_close(self.endpoint)
    }
}

impl<T: Transport> Drop for EndpointHandle<T> {
    fn drop(&mut self) {
        self.receiver.shared.destroy(self.endpoint);
    }
}
