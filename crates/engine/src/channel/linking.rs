//! Which link carries a channel, and what a link's end takes with it.
//!
//! A hello from a peer that already has a link stays *parked*. If the old link is dead, which a ping brings out, the new
//! one takes over once the old one's data has been read. If two dials cross, the side with the lower incarnation drops
//! its own.

use std::time::Duration;

use ferrofab_core::{Address, ErrorKind, Event, Fault};
use ferrofab_os::internal::after_unlock;

use super::{Channel, Channels, Common, Endpoints};
use crate::Transport;
use crate::endpoint::{Endpoint, Notice};
use crate::faults::{is_shortage, violation};
use crate::link::{Ending, Heard, Interest, Link, Stage};
use crate::names::{ChannelKey, EndpointKey, LinkKey, LinkKind, Origin, RemoteKey};
use crate::slab::Weak;
use crate::wire::{Header, Refusal};

/// A connection request that a program has accepted.
pub(crate) struct Accepted<T: Transport> {
    /// `None` if the peer or the listener has gone.
    pub(crate) pending: Option<T::Pending>,
    pub(crate) greeting: Vec<u8>,
}

impl Common {
    /// Finds or makes an active endpoint's record of the peer at `address`.
    pub(crate) fn remote_at(&mut self, endpoint: &Endpoint, address: &Address) -> RemoteKey {
        let key = endpoint.identity.endpoint;
        self.remotes.find(key, address).unwrap_or_else(|| {
            let bindings = *endpoint.bindings().expect("an active endpoint");
            let id = self.remotes.add(key, bindings, self.matchers[bindings.matcher].is_shared(), address);
            if let Some(vector) = endpoint.vector() {
                self.remotes.get(id).name(self.vectors[vector].find(address));
            }
            id
        })
    }

    /// Fails the receives that name a peer.
    pub(crate) fn fail_directed(&mut self, remote: RemoteKey, fault: Fault) {
        let matcher = &mut self.matchers[self.remotes.get(remote).bindings.matcher];
        matcher.fail(Some(remote), fault, &mut self.remotes, &mut self.completions);
    }

    /// As [`fail_directed`](Self::fail_directed), but spares those that the peer can still reach by another endpoint.
    fn lose_remote(&mut self, remote: RemoteKey, fault: Fault) {
        self.matchers[self.remotes.get(remote).bindings.matcher].hand_on(remote, &self.remotes);
        self.fail_directed(remote, fault);
    }

    /// Fails the receives that only this endpoint could have served.
    pub(crate) fn fail_receives_of(&mut self, endpoint: &Endpoint, fault: Fault) {
        let Some(bindings) = endpoint.bindings() else { return };
        if self.matchers[bindings.matcher].is_shared() {
            self.remotes
                .of(endpoint.identity.endpoint)
                .into_iter()
                .for_each(|remote| self.lose_remote(remote, fault));
        } else {
            self.matchers[bindings.matcher].fail(None, fault, &mut self.remotes, &mut self.completions);
        }
    }
}

impl Channels {
    pub(super) fn open_link(
        &mut self,
        endpoint: &mut Endpoint,
        address: Address,
        common: &mut Common,
    ) -> LinkKey {
        endpoint.links += 1;
        common.work.tally.links_open += 1;
        self.links
            .insert_with(|weak| Link::new(weak, endpoint.identity.clone(), address, common.secrets.draw()))
    }

    fn free_link(&mut self, key: LinkKey, endpoints: &mut Endpoints, common: &mut Common) {
        endpoints[self.links.remove(key).endpoint()].links -= 1;
        common.work.tally.links_open -= 1;
        // A post that was refused on it may be taken now.
        common.agenda.stir();
    }

    pub(super) fn open_channel(
        &mut self,
        remote: RemoteKey,
        link: LinkKey,
        common: &mut Common,
    ) -> ChannelKey {
        let known = common.remotes.get(remote);
        known.users += 1;
        let key = self.table.insert_with(|channel| Channel::new(Origin { remote, channel }, link, known));
        self.links[link].set_channel(Some(key));
        key
    }

    /// A stranger has connected.
    pub(crate) fn incoming(
        &mut self,
        endpoint: &mut Endpoint,
        from: Address,
        common: &mut Common,
    ) -> LinkKey {
        let key = self.open_link(endpoint, from, common);
        self.links[key].expect_greeting(&mut common.agenda);
        key
    }

    /// Gives a MSG endpoint its peer, and a link that will dial, unless it is given a connection to accept.
    pub(crate) fn pair<T: Transport>(
        &mut self,
        transport: &mut T,
        (endpoint, address, data): (EndpointKey, &Address, &[u8]),
        accepted: Option<Accepted<T>>,
        endpoints: &mut Endpoints,
        common: &mut Common,
    ) {
        let remote = common.remote_at(&endpoints[endpoint], address);
        common.remotes.get(remote).users += 1;
        let channel = self.channel_to(remote, endpoints, common);
        endpoints[endpoint].pair(remote, channel);
        let link = &mut self.links[self.table[channel].link];
        link.set_private_data(data);
        if let Some(Accepted { pending, greeting }) = accepted {
            link.set_greeting(&greeting);
            link.accept(transport, pending, &mut common.agenda);
            let deadline = common.config.accept_timeout.map(|timeout| transport.now() + timeout);
            link.set_deadline(deadline, &mut common.agenda);
        }
    }

    /// The link, if it is still there and at that stage.
    pub(super) fn at_stage(&self, link: Option<Weak<LinkKind>>, stage: Stage) -> Option<LinkKey> {
        self.links.upgrade(link?).filter(|key| self.links[*key].stage() == stage)
    }

    /// Takes a request out of a passive endpoint's domain. `None` if its peer has gone.
    pub(crate) fn take_request<T: Transport>(
        &mut self,
        transport: &mut T,
        link: Weak<LinkKind>,
        endpoints: &mut Endpoints,
        common: &mut Common,
    ) -> Option<T::Pending> {
        let key = self.at_stage(Some(link), Stage::Requested)?;
        self.free_link(key, endpoints, common);
        transport.detach(key.into())
    }

    pub(crate) fn reject(&mut self, link: Weak<LinkKind>, data: &[u8], common: &mut Common) {
        if let Some(key) = self.at_stage(Some(link), Stage::Requested) {
            self.links[key].refuse(Refusal::Rejected, data, &mut common.agenda);
        }
    }

    pub(crate) fn is_refusing(&self, link: Weak<LinkKind>) -> bool {
        self.at_stage(Some(link), Stage::Refusing).is_some()
    }

    pub(super) fn on_heard(
        &mut self,
        key: LinkKey,
        heard: Heard,
        endpoints: &mut Endpoints,
        common: &mut Common,
    ) -> Result<(), Fault> {
        let link = &mut self.links[key];
        let endpoint = &endpoints[link.endpoint()];
        match (heard, link.channel()) {
            (Heard::Request(data), _) => {
                if !endpoint.tell(Notice::Request { link: link.weak(), peer: link.address().clone(), data }) {
                    return Err(Fault::new(ErrorKind::Exhausted, &"too many events are waiting to be read"));
                }
            }
            (Heard::Hello { .. }, Some(channel)) => self.welcome(channel, common),
            (Heard::Hello { address, everywhere }, None) => {
                let reported = address.ok_or(violation(&"a hello with a malformed address"))?;
                let address = match endpoint.vector().filter(|_| everywhere) {
                    Some(vector) => common.vectors[vector].inserted_as(reported, link.address()),
                    None => reported,
                };
                let remote = common.remote_at(endpoint, &address);
                link.set_address(address);
                self.on_hello(key, remote, endpoint.identity.incarnation, common);
            }
            (Heard::Welcome(header, data), Some(channel)) => {
                self.establish(channel, &header, Some(data), endpoint, common)
            }
            (Heard::Credit(header), Some(channel)) => {
                self.establish(channel, &header, None, endpoint, common)
            }
            _ => unreachable!("a link that has dialled or been welcomed has a channel"),
        }
        Ok(())
    }

    fn on_hello(&mut self, new: LinkKey, remote: RemoteKey, ours: u64, common: &mut Common) {
        let theirs = self.links[new].incarnation();
        let primary = common.remotes.get(remote).channel;
        // If the endpoint has dialled itself, that link sends and this one receives.
        let Some(key) = primary.filter(|_| ours != theirs) else {
            return self.take_in(new, remote, ours != theirs, common);
        };
        let old = self.table[key].link;
        let yields = match self.links[old].stage() {
            Stage::Undialled | Stage::Resting | Stage::Dormant => true,
            Stage::Dialling | Stage::Introduced => ours < theirs,
            _ => false,
        };
        if yields {
            self.hand_over(key, new, common);
            return self.links[old]
                .end(Fault::new(ErrorKind::Cancelled, &"the peer's dial won"), &mut common.agenda);
        }
        let outdated = self.table[key].successor.replace(self.links[new].weak());
        if let Some(outdated) = self.at_stage(outdated, Stage::Parked) {
            self.links[outdated]
                .end(Fault::new(ErrorKind::Cancelled, &"the peer dialled again"), &mut common.agenda);
        }
        self.links[old].ping(&mut common.agenda);
    }

    /// Gives a parked link a channel of its own, which posts go by if it is `primary`.
    fn take_in(&mut self, link: LinkKey, remote: RemoteKey, primary: bool, common: &mut Common) {
        let key = self.open_channel(remote, link, common);
        if primary {
            common.remotes.get(remote).channel = Some(key);
        }
        self.welcome(key, common);
    }

    /// Gives a channel a parked link, in place of one that was never established or has retired.
    pub(super) fn hand_over(&mut self, key: ChannelKey, new: LinkKey, common: &mut Common) {
        let old = std::mem::replace(&mut self.table[key].link, new);
        self.links[old].set_channel(None);
        self.links[new].set_channel(Some(key));
        self.welcome(key, common);
    }

    fn welcome(&mut self, key: ChannelKey, common: &mut Common) {
        let mut turn = self.turn(key, common);
        let credit = turn.open_credit();
        turn.link.welcome(credit, &mut turn.common.agenda);
    }

    /// A link has answered its ping. The same endpoint may have a second, as when it knows us by two addresses.
    pub(super) fn settle_successor(&mut self, link: LinkKey, common: &mut Common) {
        let Some(key) = self.links[link].channel().filter(|_| self.links[link].is_open()) else { return };
        let successor = self.table[key].successor.take();
        let Some(parked) = self.at_stage(successor, Stage::Parked) else { return };
        if self.links[parked].incarnation() == self.table[key].incarnation {
            self.take_in(parked, self.table[key].origin.remote, false, common);
        } else {
            self.links[parked].refuse(Refusal::AddressTaken, &[], &mut common.agenda);
        }
    }

    /// `header` has the peer's first credit. Only a dialler gets private data, in its `welcome`.
    fn establish(
        &mut self,
        key: ChannelKey,
        header: &Header,
        welcome: Option<Vec<u8>>,
        endpoint: &Endpoint,
        common: &mut Common,
    ) {
        let mut turn = self.turn(key, common);
        let credit = welcome.is_some().then(|| turn.open_credit());
        let earlier = std::mem::replace(&mut turn.channel.incarnation, turn.link.incarnation());
        if earlier != 0 && earlier != turn.channel.incarnation {
            turn.note_restart(endpoint);
        }
        turn.channel.inject_waits = false;
        turn.link.establish(credit, &mut turn.common.agenda);
        turn.take_first_credit(header);
        turn.remote().dial_fault = None;
        if turn.channel.successor.is_some() {
            turn.link.ping(&mut turn.common.agenda);
        }
        turn.common.work.tally.links_established += 1;
        if endpoint.is_msg() {
            let id = turn.channel.bindings.sends.endpoint;
            endpoint.tell(Notice::Event(Event::connected(id, welcome.unwrap_or_default())));
        }
        let peer = turn.link.address().clone();
        after_unlock(move || tracing::debug!(%peer, "link established"));
        self.sweep_soon(false, common);
    }

    /// The transport has closed a link. It dials again, or everything that depends on it fails.
    pub(super) fn on_link_end(
        &mut self,
        link: LinkKey,
        mut ending: Ending,
        now: Duration,
        endpoints: &mut Endpoints,
        common: &mut Common,
    ) {
        let endpoint = self.links[link].endpoint();
        if is_shortage(ending.fault) {
            self.sweep_soon(true, common);
        }
        if let Some(key) = self.links[link].channel().filter(|_| !endpoints[endpoint].has_ended()) {
            // A peer that agreed, and went on all the same, has broken the link.
            ending.retired &= self.turn(key, common).has_started_nothing();
            if ending.retired {
                common.work.tally.links_retired += 1;
                self.relink(key, now, endpoints, common);
            } else if !ending.was_established && self.try_again(key, ending, now, common) {
                return;
            }
        }
        let fault = ending.fault;
        match ending.is_orderly() {
            true => after_unlock(move || tracing::debug!(%fault, "link closed")),
            false => after_unlock(move || tracing::warn!(%fault, "link failed")),
        }
        common.work.tally.links_lost += u64::from(ending.was_established && !ending.is_orderly());
        if let Some(key) = self.links[link].channel() {
            self.end_channel(key, ending, &mut endpoints[endpoint], common);
        }
        self.free_link(link, endpoints, common);
    }

    /// Decides what follows a handshake that failed. Returns whether the link will dial again.
    fn try_again(&mut self, key: ChannelKey, ending: Ending, now: Duration, common: &mut Common) -> bool {
        let remote = self.table[key].origin.remote;
        if common.remotes.get(remote).channel != Some(key) {
            return false;
        } else if let Some(successor) = self.at_stage(self.table[key].successor, Stage::Parked) {
            self.table[key].successor = None;
            self.hand_over(key, successor, common);
            return false;
        }
        let others = is_shortage(ending.fault)
            && (common.agenda.is_dialling() || self.links.values().any(Link::is_open));
        let mut turn = self.turn(key, common);
        let interest = match turn.channel.inject_waits || turn.channel.backlog.is_some() {
            _ if turn.matcher().waits_for(remote) => Interest::Receives,
            true => Interest::Posts,
            // Its link has retired, and the endpoint wants to know whether the peer is still there.
            false if turn.channel.incarnation != 0 && turn.channel.peer.is_some() => Interest::Posts,
            false => Interest::None,
        };
        let timeout = turn.common.config.timeouts.connect;
        let again =
            turn.link.try_again(ending.fault, (interest, others), now, timeout, &mut turn.common.agenda);
        // Only receives wait for a peer that is not up.
        if again && ending.fault.kind() == ErrorKind::Unreachable {
            self.fail_posts(key, ending, common);
        }
        again
    }

    fn fail_posts(&mut self, key: ChannelKey, ending: Ending, common: &mut Common) {
        let mut turn = self.turn(key, common);
        turn.fail_operations(ending);
        if std::mem::take(&mut turn.channel.inject_waits) {
            turn.remote().dial_fault = Some(Box::new(ending.fault));
        }
    }

    fn end_channel(&mut self, key: ChannelKey, ending: Ending, endpoint: &mut Endpoint, common: &mut Common) {
        self.fail_posts(key, ending, common);
        self.turn(key, common).fail_landings(ending);
        let Channel { origin, link, peer, bindings, grant, successor, incarnation, .. } =
            self.table.remove(key);
        let remote = origin.remote;
        let was_primary = common.remotes.get(remote).channel.take_if(|primary| *primary == key).is_some();
        common.matchers[bindings.matcher].budget().leave(key, grant.limit);
        self.leave_behind(origin, common);
        common.remotes.get(remote).users -= 1;
        if !was_primary {
            // It only received.
        } else if endpoint.is_msg() {
            let id = bindings.sends.endpoint;
            endpoint.end(ending.fault);
            endpoint.tell(Notice::Event(match ending.was_established {
                true => Event::shutdown(id, (!ending.is_orderly()).then_some(ending.fault)),
                false => Event::failed(id, ending.fault, self.links[link].take_refusal_data()),
            }));
            common.fail_receives_of(endpoint, ending.fault);
        } else {
            peer.into_iter().for_each(|peer| endpoint.set_route(peer, None));
            let closed = ending.fault.kind() == ErrorKind::PeerClosed;
            if !(closed && endpoint.keeps_receives()) {
                common.lose_remote(remote, ending.fault);
            }
            if incarnation != 0 && (closed || !ending.is_orderly()) && endpoint.reports_peers() {
                let address = common.remotes.get(remote).address.clone();
                endpoint.tell(Notice::Event(Event::peer_gone(
                    bindings.sends.endpoint,
                    peer,
                    address,
                    ending.fault,
                )));
            }
            self.replace_primary(remote, successor, common);
        }
        common.remotes.forget_if_unused(remote);
    }

    /// What is kept of an ended channel's messages no longer holds up other senders. Its offers can only fail a receive,
    /// so they go if room is short.
    fn leave_behind(&mut self, origin: Origin, common: &mut Common) {
        let matcher = common.remotes.get(origin.remote).bindings.matcher;
        let budget = common.matchers[matcher].budget();
        let waiting = budget.depart(common.remotes.get(origin.remote));
        waiting.into_iter().flatten().for_each(|key| self.top_up(key, false, &mut common.agenda));
        if budget.is_exceeded() {
            while let Some(offer) = common.matchers[matcher].take_offer(origin.channel, None) {
                self.release(origin, offer.weight(), common);
            }
        }
    }

    /// Lets posts go by a parked link, or else by a channel that has only received so far.
    fn replace_primary(&mut self, remote: RemoteKey, successor: Option<Weak<LinkKind>>, common: &mut Common) {
        if let Some(parked) = self.at_stage(successor, Stage::Parked) {
            return self.take_in(parked, remote, true, common);
        }
        let others = self.channels_of(remote, common);
        let at = |stage: Stage| {
            others.iter().copied().find(|key| self.links[self.table[*key].link].stage() == stage)
        };
        common.remotes.get(remote).channel = at(Stage::Established).or(at(Stage::Welcomed));
    }
}
