//! Opening, connecting and closing endpoints.

use std::sync::Arc;

use ferrofab_core::{Address, EndpointId, Error, ErrorKind, Event, Fault, Peer, Result};
use hashbrown::HashMap;

use super::link::Stage;
use super::{Count, Link, Queue, ReceiveContext, Remote, State, TransmitContext, Vector};
use crate::slab::{Id, Weak};
use crate::wire::Refusal;
use crate::{ListenerId, Transport};

pub(super) const CLOSED: Fault = Fault::new(ErrorKind::Cancelled, &"its endpoint was closed or shut down");

/// What an endpoint is bound to. Its handle keeps all of these alive, and each link has a copy.
#[derive(Clone, Copy)]
pub(crate) struct Bindings {
    pub(crate) id: EndpointId,
    pub(crate) transmit: Id<TransmitContext>,
    pub(crate) receive: Id<ReceiveContext>,
    pub(crate) transmit_queue: Id<Queue>,
    pub(crate) receive_queue: Id<Queue>,
    pub(crate) sends: Option<Id<Count>>,
    pub(crate) receives: Option<Id<Count>>,
    pub(crate) reads: Option<Id<Count>>,
    pub(crate) writes: Option<Id<Count>>,
    pub(crate) remote_reads: Option<Id<Count>>,
    pub(crate) remote_writes: Option<Id<Count>>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Role {
    Rdm(Id<Vector>),
    Msg,
    Passive,
}

/// Something for an event queue.
pub(crate) enum Notice {
    Request { link: Weak<Link>, peer: Address, data: Vec<u8> },
    Event(Event),
}

/// Delivers a notice under the domain's lock. It may turn a request away.
pub(crate) type Notify = Arc<dyn Fn(Notice) -> bool + Send + Sync>;

pub(crate) struct Endpoint {
    /// A MSG endpoint's one peer.
    pub(super) partner: Option<Id<Remote>>,
    /// By address vector index, the peers that posts have named.
    pub(super) routes: Vec<Option<Id<Remote>>>,
    pub(super) bindings: Option<Bindings>,
    /// Why it takes no more posts: it is closing, or its connection has ended.
    pub(super) ended: Option<Fault>,
    pub(super) closed: bool,
    pub(super) role: Role,
    pub(super) remotes: HashMap<Address, Id<Remote>>,
    pub(super) address: Option<Address>,
    /// Whether it listens on every address of the host.
    pub(super) everywhere: bool,
    pub(super) incarnation: u64,
    pub(super) notify: Option<Notify>,
    pub(super) links: usize,
    /// The peers that closing gave up on.
    pub(super) abandoned: Vec<Address>,
}

impl Endpoint {
    #[inline(always)]
    pub(super) fn bindings(&self) -> &Bindings {
        self.bindings.as_ref().expect("an active endpoint")
    }

    #[inline]
    pub(super) fn check_usable(&self) -> Result<(), Fault> {
        self.ended.map_or(Ok(()), Err)
    }

    pub(super) fn tell(&self, event: Event) {
        if let Some(notify) = self.notify.as_ref().filter(|_| !self.closed) {
            notify(Notice::Event(event));
        }
    }
}

fn wrong_state(why: &str) -> Error {
    Error::new(ErrorKind::WrongState, why)
}

impl State {
    /// An endpoint that is not MSG listens at `address`.
    pub(crate) fn open_endpoint<T: Transport>(
        &mut self,
        transport: &mut T,
        role: Role,
        bindings: Option<Bindings>,
        address: Option<Address>,
        notify: Option<Notify>,
    ) -> Result<Id<Endpoint>> {
        let incarnation = u64::from_le_bytes(self.draw_secret());
        let id = self.endpoints.insert(Endpoint {
            partner: None,
            routes: Vec::new(),
            bindings,
            ended: None,
            closed: false,
            role,
            remotes: HashMap::new(),
            address: address.clone(),
            everywhere: address
                .as_ref()
                .and_then(Address::socket)
                .is_some_and(|socket| socket.ip().is_unspecified()),
            incarnation,
            notify,
            links: 0,
            abandoned: Vec::new(),
        });
        if let Some(address) = address.filter(|_| role != Role::Msg) {
            let bound = transport.listen(ListenerId(id.number()), &address);
            self.endpoints[id].address = Some(bound.inspect_err(|_| self.remove_endpoint(id))?);
        }
        Ok(id)
    }

    pub(crate) fn address(&self, id: Id<Endpoint>) -> Result<Address> {
        self.endpoints[id]
            .address
            .clone()
            .ok_or_else(|| wrong_state("a MSG endpoint has no address until it is connected"))
    }

    pub(crate) fn peer_address(&self, id: Id<Endpoint>) -> Result<Address> {
        let partner =
            self.endpoints[id].partner.ok_or_else(|| wrong_state("the endpoint has no connection"))?;
        Ok(self.remotes[partner].address.clone())
    }

    pub(crate) fn path(&self, id: Id<Endpoint>, peer: Option<Peer>) -> Option<&'static str> {
        let endpoint = &self.endpoints[id];
        let remote = match endpoint.role {
            Role::Rdm(vector) => *endpoint.remotes.get(self.vectors[vector].lookup(peer?).ok()?)?,
            _ => endpoint.partner?,
        };
        Some(&self.links[self.remotes[remote].link?]).filter(|link| link.is_open()).map(|link| link.path.name)
    }

    pub(crate) fn check_private_data(&self, data: &[u8]) -> Result<()> {
        let limit = self.config.profile.max_private_data;
        let message = || format!("{} bytes of private data; this provider takes {limit}", data.len());
        if data.len() > limit { Err(Error::new(ErrorKind::TooLarge, message())) } else { Ok(()) }
    }

    pub(crate) fn check_connectable(&self, id: Id<Endpoint>, data: &[u8]) -> Result<()> {
        let endpoint = &self.endpoints[id];
        if endpoint.role != Role::Msg {
            return Err(wrong_state(
                "an RDM endpoint makes its own links; only a MSG endpoint connects or accepts",
            ));
        }
        if endpoint.partner.is_some() || endpoint.closed {
            return Err(wrong_state("a MSG endpoint connects or accepts once; open a new one"));
        }
        self.check_private_data(data)
    }

    /// Gives a MSG endpoint its peer, and a link that will dial.
    pub(super) fn pair(&mut self, id: Id<Endpoint>, address: &Address, data: &[u8]) -> Id<Link> {
        let remote = self.remote_at(id, address);
        self.endpoints[id].partner = Some(remote);
        let link = self.link_to(remote);
        self.handshake(link).data = data.to_vec();
        link
    }

    pub(crate) fn connect<T: Transport>(
        &mut self,
        transport: &mut T,
        id: Id<Endpoint>,
        to: &Address,
        data: &[u8],
    ) -> Result<()> {
        self.check_connectable(id, data)?;
        self.pair(id, to, data);
        self.serve(transport);
        Ok(())
    }

    /// Takes a request from a passive endpoint's domain. `None` if its peer has gone.
    pub(crate) fn take_request<T: Transport>(
        &mut self,
        transport: &mut T,
        link: Weak<Link>,
    ) -> Option<T::Pending> {
        let id = self.links.upgrade(link).filter(|id| self.links[*id].stage == Stage::Requested)?;
        let pending = transport.detach(id.into());
        self.free_link(id);
        pending
    }

    /// A request whose peer has gone is accepted all the same, and fails in an event like any other.
    pub(crate) fn accept<T: Transport>(
        &mut self,
        transport: &mut T,
        id: Id<Endpoint>,
        (pending, from): (Option<T::Pending>, &Address),
        data: &[u8],
    ) -> Result<()> {
        self.check_connectable(id, data)?;
        let link = self.pair(id, from, data);
        self.challenge(transport, link, pending);
        self.serve(transport);
        Ok(())
    }

    pub(crate) fn reject<T: Transport>(
        &mut self,
        transport: &mut T,
        link: Weak<Link>,
        data: &[u8],
    ) -> Result<()> {
        let fits = self.check_private_data(data);
        if let Some(id) = self.links.upgrade(link).filter(|id| self.links[*id].stage == Stage::Requested) {
            self.refuse(id, Refusal::Rejected, if fits.is_ok() { data } else { &[] });
            self.serve(transport);
        }
        fits
    }

    pub(crate) fn shutdown<T: Transport>(&mut self, transport: &mut T, id: Id<Endpoint>) -> Result<()> {
        let endpoint = &mut self.endpoints[id];
        if endpoint.partner.is_none() || endpoint.closed {
            return Err(wrong_state("the endpoint has no connection to shut down"));
        }
        self.end_endpoint(id, Fault::new(ErrorKind::WrongState, &"the connection was shut down"));
        self.close_links(transport, id);
        Ok(())
    }

    /// Returns whether it was open. [`finish_close`](Self::finish_close) follows once it has no links.
    pub(crate) fn start_close<T: Transport>(&mut self, transport: &mut T, id: Id<Endpoint>) -> bool {
        let endpoint = &mut self.endpoints[id];
        if std::mem::replace(&mut endpoint.closed, true) {
            return false;
        }
        let closed = Fault::new(ErrorKind::WrongState, &"the endpoint is closed");
        self.end_endpoint(id, closed);
        let endpoint = &mut self.endpoints[id];
        endpoint.ended = Some(closed);
        if endpoint.role != Role::Msg {
            transport.unlisten(ListenerId(id.number()));
        }
        if endpoint.bindings.is_some() {
            self.fail_receives_of(id, CLOSED);
        }
        self.close_links(transport, id);
        true
    }

    /// Makes the endpoint refuse posts, for the first reason given.
    pub(super) fn end_endpoint(&mut self, id: Id<Endpoint>, why: Fault) {
        let endpoint = &mut self.endpoints[id];
        if let (None, Some(bindings)) = (endpoint.ended, &endpoint.bindings) {
            self.receive_contexts[bindings.receive].closing += 1;
        }
        endpoint.ended.get_or_insert(why);
    }

    fn close_links<T: Transport>(&mut self, transport: &mut T, id: Id<Endpoint>) {
        if self.endpoints[id].links > 0 {
            for link in self.links.select(|link| link.endpoint == id) {
                self.start_closing(link, transport.now());
            }
        }
        self.serve(transport);
    }

    pub(crate) fn has_links(&self, id: Id<Endpoint>) -> bool {
        self.endpoints[id].links > 0
    }

    pub(crate) fn finish_close(&mut self, id: Id<Endpoint>) -> Result<()> {
        if let Some(bindings) = self.endpoints[id].bindings {
            self.purge_messages(bindings.receive, id);
            self.forgive(bindings.receive_queue, id);
        }
        let endpoint = &mut self.endpoints[id];
        (endpoint.partner, endpoint.routes) = (None, Vec::new());
        for (_, remote) in endpoint.remotes.drain() {
            self.remotes.remove(remote);
        }
        if endpoint.abandoned.is_empty() {
            return Ok(());
        }
        let peers: Vec<String> = endpoint.abandoned.drain(..).map(|address| address.to_string()).collect();
        let message = format!("closed before {} took every completed send", peers.join(", "));
        Err(Error::new(ErrorKind::TimedOut, message)
            .advise("have peers poll until then, or raise close_timeout"))
    }

    /// Forgets a closed endpoint, and its own contexts.
    pub(crate) fn remove_endpoint(&mut self, id: Id<Endpoint>) {
        let Endpoint { bindings: Some(bindings), ended, .. } = self.endpoints.remove(id) else { return };
        self.receive_contexts[bindings.receive].closing -= usize::from(ended.is_some());
        if !self.transmit_contexts[bindings.transmit].shared {
            self.transmit_contexts.remove(bindings.transmit);
        }
        if !self.receive_contexts[bindings.receive].is_shared() {
            self.receive_contexts.remove(bindings.receive);
        }
    }
}
