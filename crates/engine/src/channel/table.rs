//! A domain's channels and links: finding the one that a post or an arrival is for, and serving them in turn.

use ferrofab_core::{Fault, Peer};

use super::idle::Sweeps;
use super::rendezvous::Landing;
use super::request::DeviceToken;
use super::{Channel, Common, Turn};
use crate::Transport;
use crate::amount::Amount;
use crate::endpoint::Endpoint;
use crate::faults::{CLOSED, would_block};
use crate::link::{self, Agenda, Link, Stage};
use crate::matcher::{Message, Payload, Receive};
use crate::names::{ChannelKey, ChannelKind, EndpointKind, LinkKey, LinkKind, Origin, RemoteKey};
use crate::remotes::Source;
use crate::slab::{Id, Slab};

pub(crate) type Endpoints = Slab<Endpoint, EndpointKind>;

#[derive(Default)]
pub(crate) struct Channels {
    pub(super) table: Slab<Channel, ChannelKind>,
    pub(super) links: Slab<Link, LinkKind>,
    pub(super) sweeps: Sweeps,
}

impl Channels {
    #[inline(always)]
    pub(crate) fn turn<'a>(&'a mut self, key: ChannelKey, common: &'a mut Common) -> Turn<'a> {
        let channel = &mut self.table[key];
        Turn { link: &mut self.links[channel.link], channel, common }
    }

    /// The channel to `peer`, if a post has gone by it before.
    #[inline(always)]
    pub(crate) fn routed<'a>(
        &'a mut self,
        endpoint: &Endpoint,
        peer: Option<Peer>,
        common: &'a mut Common,
    ) -> Option<Turn<'a>> {
        let channel = match endpoint.connection() {
            Some(key) => self.table.get_mut(key)?,
            None => self.table.get_mut(endpoint.route(peer?)?).filter(|channel| channel.peer == peer)?,
        };
        Some(Turn { link: self.links.get_mut(channel.link)?, channel, common })
    }

    /// What messages from `peer` are matched by, if a post has gone by its channel before.
    #[inline(always)]
    pub(crate) fn routed_source(&self, endpoint: &Endpoint, peer: Peer) -> Option<Source> {
        self.table
            .get(endpoint.route(peer)?)
            .filter(|channel| channel.peer == Some(peer))
            .map(|channel| channel.source)
    }

    /// The transport that carries a channel, if its link is open.
    pub(crate) fn path(&self, key: ChannelKey) -> Option<&'static str> {
        Some(&self.links[self.table[key].link]).filter(|link| link.is_open()).map(|link| link.path().name)
    }

    /// The channel that posts to a peer go by. If there is none, it is made, and dials when it is served.
    pub(crate) fn channel_to(
        &mut self,
        remote: RemoteKey,
        endpoints: &mut Endpoints,
        common: &mut Common,
    ) -> ChannelKey {
        let known = common.remotes.get(remote);
        let endpoint = known.endpoint;
        let peer = known.peer;
        let key = match known.channel {
            Some(key) => key,
            None => {
                let link = self.open_link(&mut endpoints[endpoint], known.address.clone(), common);
                self.links[link].schedule(&mut common.agenda);
                self.open_channel(remote, link, common)
            }
        };
        common.remotes.get(remote).channel = Some(key);
        self.links[self.table[key].link].wake(&mut common.agenda);
        peer.into_iter().for_each(|peer| endpoints[endpoint].set_route(peer, Some(key)));
        key
    }

    /// As [`channel_to`](Self::channel_to). An inject has no completion to fail in, so it is not accepted before there
    /// is a link.
    pub(crate) fn channel_for_inject(
        &mut self,
        remote: RemoteKey,
        endpoints: &mut Endpoints,
        common: &mut Common,
    ) -> Result<ChannelKey, Fault> {
        common.remotes.get(remote).dial_fault.take().map_or(Ok(()), |fault| Err(*fault))?;
        let key = self.channel_to(remote, endpoints, common);
        let channel = &mut self.table[key];
        channel.inject_waits = self.links[channel.link].stage() != Stage::Established;
        if channel.inject_waits { Err(would_block(&"the link is being made")) } else { Ok(key) }
    }

    /// The peer has been inserted into the address vector, or removed.
    pub(crate) fn name_remote(&mut self, key: RemoteKey, peer: Option<Peer>, common: &mut Common) {
        common.remotes.get(key).name(peer);
        for channel in self.channels_of(key, common) {
            let channel = &mut self.table[channel];
            channel.peer = peer;
            channel.sender.clone_from(&common.remotes.get(key).sender);
            channel.activity.unwanted &= peer.is_none();
        }
        common.remotes.forget_if_unused(key);
    }

    pub(super) fn channels_of(&self, key: RemoteKey, common: &mut Common) -> Vec<ChannelKey> {
        let remote = common.remotes.get(key);
        if remote.users == usize::from(remote.channel.is_some()) {
            return Vec::from_iter(remote.channel);
        }
        self.table.select(|channel| channel.origin.remote == key)
    }

    /// Ends every burst, and serves the links.
    #[inline(always)]
    pub(crate) fn flush(
        &mut self,
        transport: &mut impl Transport,
        endpoints: &mut Endpoints,
        common: &mut Common,
    ) {
        common.agenda.end_epoch(|link, agenda| {
            self.links.upgrade(link).into_iter().for_each(|link| self.links[link].schedule(agenda));
        });
        self.serve(transport, endpoints, common);
    }

    #[inline(always)]
    pub(crate) fn serve(
        &mut self,
        transport: &mut impl Transport,
        endpoints: &mut Endpoints,
        common: &mut Common,
    ) {
        if common.agenda.is_busy() {
            self.serve_busy(transport, endpoints, common);
        }
    }

    /// Links that serving makes busy get their turn in this round.
    #[inline(never)]
    fn serve_busy(&mut self, transport: &mut impl Transport, endpoints: &mut Endpoints, common: &mut Common) {
        while let Some(weak) = common.agenda.next_busy() {
            if let Some(key) = self.links.upgrade(weak) {
                self.serve_link(transport, key, endpoints, common);
            }
        }
    }

    fn serve_link(
        &mut self,
        transport: &mut impl Transport,
        key: LinkKey,
        endpoints: &mut Endpoints,
        common: &mut Common,
    ) {
        if self.links[key].take_answer() {
            self.settle_successor(key, common);
        }
        let link = &mut self.links[key];
        if let Some(address) = link.take_steps(transport, &common.config, &mut common.agenda) {
            let endpoint = &mut endpoints[link.endpoint()];
            if endpoint.is_msg() && address.is_some() {
                endpoint.identity.address = address;
            }
            // An endpoint that counts its peers' operations must see them.
            let counts = endpoint.bindings().is_none_or(|it| it.remote_reads.or(it.remote_writes).is_some());
            transport.local().into_iter().filter(|_| !counts).for_each(|local| local.invite(link.id()));
        }
        let mut kept_promises = None;
        let busy = match link.channel().filter(|_| link.is_open()) {
            None => link.serve_handshake(transport),
            Some(channel) => {
                let mut turn = Turn { channel: &mut self.table[channel], link, common };
                let busy = turn.serve(transport);
                let may_part = turn.may_part();
                let answered = turn.channel.answers.is_empty();
                if link.stage() == Stage::Closing {
                    kept_promises = link.continue_closing(
                        transport,
                        (may_part, answered),
                        common.config.close_timeout,
                        &mut common.agenda,
                    );
                }
                busy
            }
        };
        if kept_promises == Some(false) || (kept_promises.is_none() && self.ends_with_losses(transport, key))
        {
            endpoints[self.links[key].endpoint()].abandon(self.links[key].address());
        }
        let link = &mut self.links[key];
        let ended = link.stage() == Stage::Ended;
        link.served(busy && !ended, &mut common.agenda);
        if ended {
            let ending = link.close(transport, kept_promises == Some(true), &mut common.agenda);
            self.on_link_end(key, ending, transport.now(), endpoints, common);
        }
    }

    /// Whether a closing link has broken before its completed sends and its injects had all left.
    fn ends_with_losses(&self, transport: &impl Transport, key: LinkKey) -> bool {
        let link = &self.links[key];
        let has_injects = |channel: ChannelKey| self.table[channel].totals.inject_bytes > 0;
        link.broke_while_closing()
            && link.channel().is_some_and(|it| has_injects(it) || link.holds_promises(transport))
    }

    #[cold]
    pub(crate) fn run_timers(&mut self, transport: &impl Transport, common: &mut Common) {
        link::run_timers(
            &mut self.links,
            transport.now(),
            common.config.timeouts.connect,
            &mut common.agenda,
        );
    }

    pub(super) fn landing_turn<'a>(&'a mut self, id: Id<Landing>, common: &'a mut Common) -> Turn<'a> {
        self.turn(common.work.landings[id].arrival.origin.channel.id(), common)
    }

    /// The channel of a link that is open.
    #[inline(always)]
    fn open_turn<'a>(&'a mut self, key: LinkKey, common: &'a mut Common) -> Option<Turn<'a>> {
        let link = self.links.get_mut(key).filter(|link| link.is_open())?;
        Some(Turn { channel: self.table.get_mut(link.channel()?)?, link, common })
    }

    /// Takes the next bytes of a link.
    ///
    /// # Safety
    ///
    /// `ptr` is readable for `len` bytes.
    #[inline(always)]
    pub(crate) unsafe fn receive(
        &mut self,
        key: LinkKey,
        ptr: *const u8,
        len: usize,
        endpoints: &mut Endpoints,
        common: &mut Common,
    ) {
        // SAFETY: the caller's range, and then the rest of it.
        unsafe {
            let done = match self.open_turn(key, common) {
                Some(mut turn) => turn.take_fast(ptr, len),
                None => 0,
            };
            if done < len {
                self.receive_fully(key, ptr.add(done), len - done, endpoints, common);
            }
        }
    }

    /// # Safety
    ///
    /// As [`receive`](Self::receive).
    #[inline(never)]
    unsafe fn receive_fully(
        &mut self,
        key: LinkKey,
        ptr: *const u8,
        len: usize,
        endpoints: &mut Endpoints,
        common: &mut Common,
    ) {
        let mut done = 0;
        while done < len {
            let rest = ptr.wrapping_add(done);
            let taken = if let Some(mut turn) = self.open_turn(key, common) {
                // SAFETY: each call has the rest of the caller's range.
                unsafe {
                    turn.take_piece(rest, len - done)
                        .map(|taken| taken + turn.take_fast(rest.add(taken), len - done - taken))
                }
            } else if let Some(link) = self.links.get_mut(key).filter(|link| link.is_listening()) {
                // SAFETY: likewise.
                unsafe { link.hear(rest, len - done, &mut common.agenda) }.and_then(|(taken, heard)| {
                    heard.map_or(Ok(()), |heard| self.on_heard(key, heard, endpoints, common)).map(|()| taken)
                })
            } else {
                return;
            };
            while let Some(message) = common.work.withdrawn.pop() {
                self.release(message.arrival.origin, message.weight(), common);
            }
            match taken {
                Ok(taken) => done += taken,
                Err(fault) => return self.links[key].end(fault, &mut common.agenda),
            }
        }
    }

    pub(crate) fn destination(&mut self, key: LinkKey, common: &mut Common) -> Option<(*mut u8, usize)> {
        self.open_turn(key, common)?.destination()
    }

    /// # Safety
    ///
    /// `len` bytes have been written to the link's last destination.
    pub(crate) unsafe fn placed(&mut self, key: LinkKey, len: usize, common: &mut Common) {
        let Some(mut turn) = self.open_turn(key, common) else { return };
        // SAFETY: the caller's promise.
        if let Err(fault) = unsafe { turn.advance_payload(len, true) } {
            self.links[key].end(fault, &mut common.agenda);
        }
    }

    /// The device has finished a one-sided operation.
    pub(crate) fn finished(&mut self, token: u32, status: Result<(), Fault>, common: &mut Common) {
        match DeviceToken::decode(token) {
            Some(DeviceToken::Op(id)) => {
                self.turn(common.work.ops[id].channel, common).on_part_end(id, status)
            }
            Some(DeviceToken::Landing(id)) => self.landing_turn(id, common).on_read_end(id, status),
            None => {}
        }
    }

    /// The transport has lost a link.
    pub(crate) fn closed(&mut self, key: LinkKey, fault: Fault, common: &mut Common) {
        if let Some(link) = self.links.get_mut(key) {
            link.end(if link.has_said_goodbye() { CLOSED } else { fault }, &mut common.agenda);
        }
    }

    /// Gives a message that was kept to its receive, or drops it if there is none.
    pub(crate) fn deliver_kept(&mut self, receive: Option<Receive>, message: Message, common: &mut Common) {
        let weight = message.weight();
        let arrival = message.arrival;
        match (receive, self.table.upgrade(arrival.origin.channel), message) {
            (Some(receive), Some(channel), message) => self.turn(channel, common).deliver(receive, message),
            (Some(receive), None, message) => common.deliver_locally(receive, message),
            (None, channel, Message { payload, .. }) => {
                let waits = arrival.wants_reply || matches!(payload, Payload::Offered(_));
                channel
                    .filter(|_| waits)
                    .into_iter()
                    .for_each(|channel| self.turn(channel, common).reply_done(&arrival));
                if let Payload::Here(bytes) = payload {
                    common.staging.give(bytes);
                }
            }
        }
        self.release(arrival.origin, weight, common);
    }

    /// The receiver stops keeping something for a sender, and tops up those that waited for the room.
    pub(crate) fn release(&mut self, origin: Origin, amount: Amount, common: &mut Common) {
        let remote = common.remotes.get(origin.remote);
        let own = self.table.upgrade(origin.channel);
        match common.matchers[remote.bindings.matcher].budget().release(remote, amount, own.is_none()) {
            Some(waiting) => waiting.for_each(|key| self.top_up(key, false, &mut common.agenda)),
            None => {
                if let Some(key) = own.or(remote.channel).filter(|key| self.table[*key].grant.waiting) {
                    self.top_up(key, true, &mut common.agenda);
                }
            }
        }
        common.remotes.forget_if_unused(origin.remote);
    }

    pub(super) fn top_up(&mut self, key: ChannelKey, still_waiting: bool, agenda: &mut Agenda) {
        let channel = &mut self.table[key];
        channel.grant.due = true;
        channel.grant.waiting = still_waiting;
        self.links[channel.link].schedule(agenda);
    }
}
