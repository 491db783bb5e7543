//! Opening, connecting and closing endpoints.

use std::task::Poll;

use ferrofab_core::{Address, Error, ErrorKind, Fault, Peer, Result};

use super::Domain;
use crate::amount::Amount;
use crate::bond::Bonding;
use crate::channel::Accepted;
use crate::endpoint::{Endpoint, Role};
use crate::faults::CLOSED;
use crate::link::{Identity, Listens};
use crate::names::{EndpointKey, LinkKind, Origin};
use crate::ports::listen_within;
use crate::slab::Weak;
use crate::{ListenerId, Transport};

fn wrong_state(why: &str) -> Error {
    Error::new(ErrorKind::WrongState, why)
}

impl Domain {
    /// An endpoint that is not MSG listens at `address`.
    pub(crate) fn open_endpoint(
        &mut self,
        transport: &mut impl Transport,
        role: Role,
        address: Option<Address>,
    ) -> Result<EndpointKey> {
        let listens = match role {
            Role::Rdm(..) => Listens::Rdm,
            Role::Msg(..) | Role::Dgram(..) => Listens::Not,
            Role::Passive(_) => Listens::Msg,
        };
        let everywhere =
            address.as_ref().and_then(Address::socket).is_some_and(|socket| socket.ip().is_unspecified());
        let incarnation = u64::from_le_bytes(self.common.secrets.draw());
        let key = self.common.config.proof_key;
        let endpoint = self.endpoints.insert_with(|weak| {
            let identity = Identity {
                endpoint: weak.id(),
                listens,
                address: address.clone(),
                everywhere,
                incarnation,
                key,
                card: None,
            };
            Endpoint::new(role, identity)
        });
        if let Some(address) = address.filter(|_| !self.endpoints[endpoint].is_msg()) {
            let listen = |address: &Address| match listens {
                Listens::Not => transport.bind_datagrams(address).map(|socket| {
                    let bound = socket.address();
                    self.datagrams.sockets.push((endpoint, socket));
                    bound
                }),
                _ => transport.listen(ListenerId(endpoint.number()), address),
            };
            let bound = listen_within(self.common.config.port_range, &address, incarnation, listen);
            self.endpoints[endpoint].identity.address =
                Some(bound.inspect_err(|_| self.remove_endpoint(endpoint))?);
        }
        let is_active = matches!(self.endpoints[endpoint].identity.listens, Listens::Rdm)
            || self.endpoints[endpoint].is_msg();
        match transport.bonding().filter(|_| is_active).map(Bonding::card).transpose() {
            Ok(card) => self.endpoints[endpoint].identity.card = card,
            Err(error) => {
                let _ = self.close(transport, endpoint);
                self.remove_endpoint(endpoint);
                return Err(error);
            }
        }
        Ok(endpoint)
    }

    pub(crate) fn address(&self, key: EndpointKey) -> Result<Address> {
        let address = self.endpoints[key].identity.address.clone();
        address.ok_or_else(|| wrong_state("a MSG endpoint has no address until it is connected"))
    }

    pub(crate) fn peer_address(&mut self, key: EndpointKey) -> Result<Address> {
        let partner =
            self.endpoints[key].partner().ok_or_else(|| wrong_state("the endpoint has no connection"))?;
        Ok(self.common.remotes.get(partner).address.clone())
    }

    pub(crate) fn path(&mut self, key: EndpointKey, peer: Option<Peer>) -> Option<&'static str> {
        let remote = match self.endpoints[key].vector() {
            Some(vector) => self.common.remotes.find(key, self.common.vectors[vector].lookup(peer?).ok()?)?,
            None => self.endpoints[key].partner()?,
        };
        self.channels.path(self.common.remotes.get(remote).channel?)
    }

    fn check_private_data(&self, data: &[u8]) -> Result<()> {
        let limit = self.common.config.profile.max_private_data;
        let message = || format!("{} bytes of private data; this provider takes {limit}", data.len());
        if data.len() > limit { Err(Error::new(ErrorKind::TooLarge, message())) } else { Ok(()) }
    }

    pub(crate) fn check_connectable(&self, key: EndpointKey, data: &[u8]) -> Result<()> {
        let endpoint = &self.endpoints[key];
        if !endpoint.is_msg() {
            Err(wrong_state("only a MSG endpoint connects or accepts"))
        } else if endpoint.partner().is_some() || endpoint.is_closed() {
            Err(wrong_state("a MSG endpoint connects or accepts once; open a new one"))
        } else {
            self.check_private_data(data)
        }
    }

    /// Dials `peer`, or else takes the connection that was `accepted` from it. A request whose peer has gone is
    /// accepted all the same, and fails in an event like any other.
    pub(crate) fn connect<T: Transport>(
        &mut self,
        transport: &mut T,
        key: EndpointKey,
        peer: &Address,
        data: &[u8],
        accepted: Option<Accepted<T>>,
    ) -> Result<()> {
        self.check_connectable(key, data)?;
        self.channels.pair(transport, (key, peer, data), accepted, &mut self.endpoints, &mut self.common);
        self.serve(transport);
        Ok(())
    }

    pub(crate) fn take_request<T: Transport>(
        &mut self,
        transport: &mut T,
        link: Weak<LinkKind>,
    ) -> Option<T::Pending> {
        self.channels.take_request(transport, link, &mut self.endpoints, &mut self.common)
    }

    pub(crate) fn reject(
        &mut self,
        transport: &mut impl Transport,
        link: Weak<LinkKind>,
        data: &[u8],
    ) -> Result<()> {
        let fits = self.check_private_data(data);
        self.channels.reject(link, if fits.is_ok() { data } else { &[] }, &mut self.common);
        self.serve(transport);
        fits
    }

    pub(crate) fn is_refusing(&self, link: Weak<LinkKind>) -> bool {
        self.channels.is_refusing(link)
    }

    pub(crate) fn shutdown(&mut self, transport: &mut impl Transport, key: EndpointKey) -> Result<()> {
        let endpoint = &mut self.endpoints[key];
        if endpoint.partner().is_none() || endpoint.is_closed() {
            return Err(wrong_state("the endpoint has no connection to shut down"));
        }
        endpoint.end(Fault::new(ErrorKind::WrongState, &"the connection was shut down"));
        self.close_links(transport, key);
        Ok(())
    }

    /// Starts to close an endpoint, or goes on with it. It is ready once its links have ended.
    pub(crate) fn close(&mut self, transport: &mut impl Transport, key: EndpointKey) -> Poll<Result<()>> {
        let endpoint = &mut self.endpoints[key];
        if endpoint.start_close() {
            if endpoint.is_dgram() {
                self.datagrams.sockets.retain(|(owner, _)| *owner != key);
            } else if !endpoint.is_msg() {
                transport.unlisten(ListenerId(key.number()));
            }
            self.common.fail_receives_of(endpoint, CLOSED);
            while self.cancel_triggered(key, None, CLOSED) {}
            self.close_links(transport, key);
        }
        if self.has_links(key) { Poll::Pending } else { Poll::Ready(self.finish_close(key)) }
    }

    fn close_links(&mut self, transport: &mut impl Transport, key: EndpointKey) {
        if self.has_links(key) {
            self.channels.close_links(transport, key, &mut self.common);
        }
        self.flush(transport);
    }

    fn has_links(&self, key: EndpointKey) -> bool {
        self.endpoints[key].links > 0
    }

    /// Drops what is kept from the endpoint's peers.
    fn finish_close(&mut self, key: EndpointKey) -> Result<()> {
        let common = &mut self.common;
        let remotes = common.remotes.of(key);
        if let Some(bindings) = self.endpoints[key].bindings().filter(|_| !remotes.is_empty()) {
            let ours = |origin: &Origin| {
                remotes.binary_search_by_key(&origin.remote.number(), |id| id.number()).is_ok()
            };
            for message in common.matchers[bindings.matcher].extract(|message| ours(&message.arrival.origin))
            {
                self.channels.deliver_kept(None, message, common);
            }
            for origin in common.completions.queue(bindings.receives.queue).refund(ours) {
                self.channels.release(origin, Amount::message(0), common);
            }
        }
        common.remotes.forget_endpoint(key);
        self.endpoints[key].finish_close()
    }

    /// Forgets a closed endpoint, and its own contexts.
    pub(crate) fn remove_endpoint(&mut self, key: EndpointKey) {
        let Some(bindings) = self.endpoints.remove(key).bindings().copied() else { return };
        if !self.common.transmit_contexts[bindings.transmit].shared {
            self.common.transmit_contexts.remove(bindings.transmit);
        }
        if !self.common.matchers[bindings.matcher].is_shared() {
            self.common.matchers.remove(bindings.matcher);
        }
    }
}
