//! Sends, RMA and atomics go to the channel of their peer.

use ferrofab_core::{ErrorKind, Fault, Peer, RmaOptions, SendOptions};

use super::Domain;
use crate::Transport;
use crate::channel::{Contents, Request, Turn};
use crate::faults::{check_inject, check_source, invalid};
use crate::names::{EndpointKey, RemoteKey};

/// Its place in the statistics.
#[inline(always)]
fn kind_of(request: &Request<'_>) -> usize {
    match request {
        Request::Read(..) => 0,
        Request::Write(_) => 1,
        Request::Atomic(..) => 2,
    }
}

impl Domain {
    /// The peer that a post names on an RDM endpoint.
    pub(super) fn remote_of(&mut self, key: EndpointKey, peer: Peer) -> Result<Option<RemoteKey>, Fault> {
        let endpoint = &self.endpoints[key];
        let Some(vector) = endpoint.vector() else { return Ok(None) };
        if let Some(source) = self.channels.routed_source(endpoint, peer) {
            return Ok(RemoteKey::new((source >> 32) as u32));
        }
        let address = self.lookup(vector, peer)?.clone();
        Ok(Some(self.common.remote_at(&self.endpoints[key], &address)))
    }

    /// The peer that a call names, or a MSG endpoint's own.
    fn target(&mut self, key: EndpointKey, peer: Option<Peer>) -> Result<RemoteKey, Fault> {
        let endpoint = &self.endpoints[key];
        let remote = if endpoint.is_msg() {
            endpoint.partner()
        } else {
            self.remote_of(key, peer.ok_or(invalid(&"a post on an RDM endpoint must name its peer"))?)?
        };
        remote.ok_or(Fault::new(ErrorKind::WrongState, &"connect or accept first"))
    }

    pub(crate) fn abort(
        &mut self,
        transport: &mut impl Transport,
        key: EndpointKey,
        peer: Option<Peer>,
    ) -> Result<(), Fault> {
        let endpoint = &self.endpoints[key];
        endpoint.ended().filter(|_| endpoint.is_closed()).map_or(Ok(()), Err)?;
        let remote = self.target(key, peer)?;
        self.channels.abort(remote, &mut self.common);
        self.serve(transport);
        Ok(())
    }

    /// Runs `post` on the channel to a peer, which is dialled if there is none.
    fn transmit<T: Transport>(
        &mut self,
        transport: &mut T,
        (key, peer): (EndpointKey, Option<Peer>),
        inject: bool,
        post: impl FnOnce(Turn<'_>, &mut T) -> Result<(), Fault>,
    ) -> Result<(), Fault> {
        self.endpoints[key].ended().map_or(Ok(()), Err)?;
        let remote = self.target(key, peer)?;
        let Self { channels, endpoints, common, .. } = self;
        let channel = match inject {
            true => channels.channel_for_inject(remote, endpoints, common),
            false => Ok(channels.channel_to(remote, endpoints, common)),
        };
        let linked = channel.is_ok_and(|channel| channels.path(channel).is_some());
        let posted = channel.and_then(|channel| post(channels.turn(channel, common), transport));
        if !linked {
            self.serve(transport);
        }
        posted
    }

    /// The fast path of a send. Returns whether it took it.
    #[inline(always)]
    pub(crate) fn send_fast(
        &mut self,
        transport: &mut impl Transport,
        key: EndpointKey,
        contents: Contents<'_>,
        options: &SendOptions,
    ) -> bool {
        let Some(endpoint) = self.endpoints.get(key) else { return false };
        let Some(mut turn) = self.channels.routed(endpoint, options.peer, &mut self.common) else {
            return false;
        };
        turn.send_fast(transport, contents, options)
    }

    /// Returns whether it took the fast path.
    pub(crate) fn send(
        &mut self,
        transport: &mut impl Transport,
        key: EndpointKey,
        mut contents: Contents<'_>,
        options: &SendOptions,
    ) -> Result<bool, Fault> {
        if self.send_fast(transport, key, contents.again(), options) {
            return Ok(true);
        }
        let inject = match &contents {
            Contents::Lent(memory) => check_source(memory, options.silent).map(|()| false),
            Contents::Injected(bytes) => check_inject(bytes, options.timeout).map(|()| true),
        }?;
        if self.endpoints[key].is_dgram() {
            return self.send_datagram(key, contents, options).map(|()| false);
        }
        self.transmit(transport, (key, options.peer), inject, |mut turn, transport| {
            turn.send(transport, contents, options)
        })?;
        Ok(false)
    }

    /// The fast path of RMA and atomics, which is for a window on this host. Returns whether it took the request.
    #[inline(always)]
    pub(crate) fn request_fast(
        &mut self,
        transport: &mut impl Transport,
        key: EndpointKey,
        request: &mut Request<'_>,
        options: &RmaOptions,
    ) -> bool {
        let Some(endpoint) = self.endpoints.get(key).filter(|_| transport.local().is_some()) else {
            return false;
        };
        let Some(mut turn) = self.channels.routed(endpoint, options.peer, &mut self.common) else {
            return false;
        };
        let taken = request.check(options).is_ok() && turn.request_directly(transport, request, options);
        self.requests[kind_of(request)] += u64::from(taken);
        taken
    }

    pub(crate) fn request(
        &mut self,
        transport: &mut impl Transport,
        key: EndpointKey,
        request: Request<'_>,
        options: &RmaOptions,
    ) -> Result<(), Fault> {
        if self.endpoints[key].is_dgram() {
            return Err(Fault::new(ErrorKind::Unsupported, &"a datagram endpoint has only messages"));
        }
        request.check(options)?;
        let kind = kind_of(&request);
        self.transmit(transport, (key, options.peer), request.is_inject(), |mut turn, transport| {
            turn.request(transport, request, options)
        })?;
        self.requests[kind] += 1;
        Ok(())
    }
}
