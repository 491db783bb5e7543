//! Making a link.
//!
//! ```text
//! dialler                          listener
//!   greeting (private data)  -->            a MSG request waits here for the program
//!                            <--  Challenge (nonce)
//!   Hello (proof, address)   -->
//!                            <--  Welcome (proof, private data)
//!   Credit                   -->
//! ```
//!
//! No operation starts before the end, so a link that is lost or outrun on the way costs only another dial.
//!
//! A hello from a peer that already has a link is *parked*. If the old link is dead, which a ping brings out,
//! the new one takes over once the old one's data has been read. If two dials cross, the side with the lower
//! incarnation drops its own.

use std::time::Duration;

use ferrofab_core::{Address, ErrorKind, Event, Fault};
use zerocopy::{FromBytes, IntoBytes};

use super::endpoint::{Notice, Role};
use super::failure::{CLOSING_TICK, GOODBYE_TIME};
use super::link::Stage;
use super::{Link, State, violation};
use crate::Transport;
use crate::slab::Id;
use crate::wire::{self, Header, Introduction, Kind, MAGIC, Preamble, Refusal, VERSION, flag};

pub(super) struct Handshake {
    key: [u8; 32],
    listener_nonce: [u8; 16],
    dialler_nonce: [u8; 16],
    /// The peer's, once it has said.
    incarnation: u64,
    /// Private data to send.
    pub(super) data: Vec<u8>,
    /// Private data that came with a refusal.
    pub(super) refusal_data: Vec<u8>,
    /// When the first dial started.
    pub(super) since: Option<Duration>,
    /// When the last one did.
    pub(super) dialled_at: Duration,
    pub(super) dials: u32,
    /// The attempts that reached somebody and came to nothing.
    pub(super) dropped: u32,
    /// The stage that the link was in when it ended.
    pub(super) reached: Stage,
}

#[derive(Clone, Copy)]
enum Side {
    Dialler,
    Listener,
}

impl Handshake {
    pub(super) fn new(key: [u8; 32]) -> Self {
        Self {
            key,
            listener_nonce: [0; 16],
            dialler_nonce: [0; 16],
            incarnation: 0,
            data: Vec::new(),
            refusal_data: Vec::new(),
            since: None,
            dialled_at: Duration::ZERO,
            dials: 0,
            dropped: 0,
            reached: Stage::Undialled,
        }
    }

    fn proof(&self, side: Side, incarnation: u64, rest: &[u8]) -> blake3::Hash {
        let mut hasher = blake3::Hasher::new_keyed(&self.key);
        hasher.update(&[side as u8]).update(&self.listener_nonce).update(&self.dialler_nonce);
        hasher.update(&incarnation.to_le_bytes()).update(rest).finalize()
    }

    fn introduce(&self, side: Side, incarnation: u64, rest: &[u8]) -> Introduction {
        Introduction {
            nonce: self.dialler_nonce,
            incarnation,
            proof: self.proof(side, incarnation, rest).into(),
        }
    }

    /// Returns what follows the introduction, if the proof holds. Hashes compare in constant time.
    fn verify<'a>(&mut self, side: Side, payload: &'a [u8]) -> Option<&'a [u8]> {
        let (theirs, rest) = Introduction::read_from_prefix(payload).ok()?;
        if let Side::Dialler = side {
            self.dialler_nonce = theirs.nonce;
        }
        self.incarnation = theirs.incarnation;
        (self.proof(side, theirs.incarnation, rest) == theirs.proof).then_some(rest)
    }
}

fn explain(refusal: Option<Refusal>) -> Fault {
    let rejected = |reason| Fault::new(ErrorKind::Rejected, reason);
    match refusal {
        Some(Refusal::Rejected) | None => rejected(&"the listener refused the connection"),
        Some(Refusal::Version) => rejected(&"the two sides speak different versions of the wire protocol"),
        Some(Refusal::EndpointType) => rejected(&"one side is a MSG endpoint and the other RDM"),
        Some(Refusal::JobKey) => {
            Fault::new(ErrorKind::Unauthorised, &"the two sides have different job keys")
        }
        Some(Refusal::AddressTaken) => {
            rejected(&"the listener has a live link to another endpoint with the dialler's address")
        }
    }
}

impl State {
    pub(super) fn handshake(&mut self, id: Id<Link>) -> &mut Handshake {
        self.links[id].handshake.as_mut().expect("a link that is not established")
    }

    pub(super) fn dial<T: Transport>(&mut self, transport: &mut T, id: Id<Link>) {
        self.set_deadline(id, None);
        let endpoint = &self.endpoints[self.links[id].endpoint];
        let connected = endpoint.role == Role::Msg;
        let from = endpoint.address.clone().filter(|_| connected);
        let handshake = self.handshake(id);
        handshake.dialled_at = transport.now();
        handshake.since.get_or_insert(handshake.dialled_at);
        handshake.dials += 1;
        let len = handshake.data.len() as u16;
        let preamble = Preamble { magic: MAGIC, version: VERSION, connected: connected.into(), len };
        let greeting = [preamble.as_bytes(), &handshake.data].concat();
        let link = &mut self.links[id];
        link.stage = Stage::Dialling;
        match transport.connect(id.into(), from.as_ref(), &link.address, &greeting) {
            Ok(()) => link.attached = true,
            Err(fault) => self.end_link(id, fault),
        }
    }

    /// Returns the header that stands for the preamble while its private data arrives.
    pub(super) fn on_preamble(&mut self, id: Id<Link>, preamble: Preamble) -> Result<Option<Header>, Fault> {
        let passive = self.endpoints[self.links[id].endpoint].role == Role::Passive;
        if preamble.magic != MAGIC {
            return Err(violation(&"the peer does not speak the ferrofab protocol"));
        } else if preamble.version != VERSION {
            self.refuse(id, Refusal::Version, &[]);
        } else if preamble.connected != u8::from(passive) {
            self.refuse(id, Refusal::EndpointType, &[]);
        } else {
            return Ok(Some(Header { len: preamble.len.into(), ..Header::bare(Kind::Greeting) }));
        }
        Ok(None)
    }

    /// Handles a frame of the handshake, which is all that a link takes before it is established.
    pub(super) fn on_handshake(
        &mut self,
        id: Id<Link>,
        header: &Header,
        payload: &[u8],
    ) -> Result<(), Fault> {
        match (self.links[id].stage, header.kind()) {
            (Stage::Stranger, Some(Kind::Greeting)) => self.on_greeting(id, payload),
            (Stage::Dialling | Stage::Introduced, Some(Kind::Refuse)) => {
                self.handshake(id).refusal_data = payload.to_vec();
                Err(explain(wire::decode(header.a)))
            }
            (Stage::Dialling, Some(Kind::Challenge)) => self.on_challenge(id, payload),
            (Stage::Challenged, Some(Kind::Hello)) => self.on_hello(id, header, payload),
            (Stage::Introduced, Some(Kind::Welcome)) => {
                let data = self
                    .handshake(id)
                    .verify(Side::Listener, payload)
                    .ok_or(explain(Some(Refusal::JobKey)))?;
                self.links[id].to_admit = true;
                self.open_credit(id);
                // This frame goes even if there is no credit to give.
                self.answer(id, Header::bare(Kind::Credit), Vec::new());
                self.establish(id, header, data);
                Ok(())
            }
            (Stage::Welcomed, Some(Kind::Credit)) => {
                self.establish(id, header, &[]);
                Ok(())
            }
            _ => Err(violation(&"a frame that does not belong at this step of the handshake")),
        }
    }

    fn on_greeting(&mut self, id: Id<Link>, data: &[u8]) -> Result<(), Fault> {
        let link = &self.links[id];
        let endpoint = &self.endpoints[link.endpoint];
        let Some(notify) = endpoint.notify.as_ref().filter(|_| endpoint.role == Role::Passive) else {
            self.links[id].stage = Stage::Greeted;
            self.mark_busy(id);
            return Ok(());
        };
        if !notify(Notice::Request {
            link: self.links.downgrade(id),
            peer: link.address.clone(),
            data: data.to_vec(),
        }) {
            return Err(Fault::new(ErrorKind::Exhausted, &"too many events are waiting to be read"));
        }
        self.links[id].stage = Stage::Requested;
        self.no_longer_stranger(id);
        Ok(())
    }

    /// Accepts a connection as link `id`, which the transport does not know yet.
    pub(super) fn challenge<T: Transport>(
        &mut self,
        transport: &mut T,
        id: Id<Link>,
        pending: Option<T::Pending>,
    ) {
        let gone = Fault::new(
            ErrorKind::PeerLost,
            &"the peer or the listener went before the connection was accepted",
        );
        let accepted = pending.ok_or(gone).and_then(|pending| transport.accept(id.into(), pending));
        let link = &mut self.links[id];
        (link.stage, link.attached) = (Stage::Challenged, accepted.is_ok());
        if let Err(fault) = accepted {
            return self.end_link(id, fault);
        }
        let nonce = self.draw_secret();
        self.handshake(id).listener_nonce = nonce;
        self.say(id, Header::bare(Kind::Challenge), &[&nonce]);
    }

    fn say(&mut self, id: Id<Link>, header: Header, parts: &[&[u8]]) {
        let payload = self.staging.copy(parts);
        self.answer(id, header, payload);
    }

    fn on_challenge(&mut self, id: Id<Link>, payload: &[u8]) -> Result<(), Fault> {
        let nonce = self.draw_secret();
        let endpoint = &self.endpoints[self.links[id].endpoint];
        let address = endpoint.address.as_ref().map(Address::to_bytes).unwrap_or_default();
        let (incarnation, flags) =
            (endpoint.incarnation, if endpoint.everywhere { flag::EVERYWHERE } else { 0 });
        let handshake = self.handshake(id);
        handshake.listener_nonce = payload.try_into().map_err(|_| violation(&"a malformed challenge"))?;
        handshake.dialler_nonce = nonce;
        let introduction = handshake.introduce(Side::Dialler, incarnation, &address);
        self.say(id, Header { flags, ..Header::bare(Kind::Hello) }, &[introduction.as_bytes(), &address]);
        self.links[id].stage = Stage::Introduced;
        Ok(())
    }

    fn on_hello(&mut self, id: Id<Link>, header: &Header, payload: &[u8]) -> Result<(), Fault> {
        let Some(address) = self.handshake(id).verify(Side::Dialler, payload) else {
            self.refuse(id, Refusal::JobKey, &[]);
            return Ok(());
        };
        if self.links[id].remote.is_some() {
            self.welcome(id);
            return Ok(());
        }
        let address =
            Address::from_bytes(address).map_err(|_| violation(&"a hello with a malformed address"))?;
        let endpoint = self.links[id].endpoint;
        let address = if header.has(flag::EVERYWHERE) { self.inserted_as(id, address) } else { address };
        let remote = self.remote_at(endpoint, &address);
        self.no_longer_stranger(id);
        self.bind_link(id, remote);
        self.links[id].address = address;

        let (ours, theirs) = (self.endpoints[endpoint].incarnation, self.handshake(id).incarnation);
        match self.remotes[remote].link {
            // This endpoint has dialled itself. That link sends, and this one receives.
            _ if ours == theirs => self.welcome(id),
            None => self.promote(id),
            Some(old) if self.yields(old, ours < theirs) => {
                self.hand_over(old, id);
                self.end_link(old, Fault::new(ErrorKind::Cancelled, &"the peer's dial won"));
            }
            Some(old) => {
                self.links[id].stage = Stage::Parked;
                if let Some(outdated) = self.remotes[remote].successor.replace(id) {
                    self.end_link(outdated, Fault::new(ErrorKind::Cancelled, &"the peer dialled again"));
                }
                self.probe(old);
            }
        }
        Ok(())
    }

    /// Whether a link of ours should make way for the peer's. It has carried nothing yet.
    fn yields(&self, id: Id<Link>, lower: bool) -> bool {
        match self.links[id].stage {
            Stage::Undialled | Stage::Resting => true,
            Stage::Dialling | Stage::Introduced => lower,
            _ => false,
        }
    }

    /// Makes an incoming link the one that operations go by.
    pub(super) fn promote(&mut self, id: Id<Link>) {
        let remote = &mut self.remotes[self.links[id].remote()];
        remote.link = Some(id);
        remote.successor.take_if(|successor| *successor == id);
        self.welcome(id);
    }

    /// Moves what waits on a link that was never established to an incoming one.
    pub(super) fn hand_over(&mut self, old: Id<Link>, new: Id<Link>) {
        let backlog = std::mem::take(&mut self.links[old].output.backlog);
        backlog.iter().for_each(|op| self.ops[*op].link = new);
        self.links[new].output.backlog = backlog;
        self.promote(new);
    }

    /// A write brings out a dead link, and an answer proves a live one.
    fn probe(&mut self, id: Id<Link>) {
        if self.links[id].stage == Stage::Established {
            self.links[id].output.ping = true;
            self.mark_busy(id);
        }
    }

    /// The old link lives. The same endpoint may have a second, as when it knows us by two addresses.
    pub(super) fn on_pong(&mut self, id: Id<Link>) {
        let remote = &mut self.remotes[self.links[id].remote()];
        let incarnation = remote.incarnation;
        if let Some(parked) =
            remote.successor.take().filter(|parked| self.links[*parked].stage == Stage::Parked)
        {
            if self.handshake(parked).incarnation == incarnation {
                self.welcome(parked);
            } else {
                self.refuse(parked, Refusal::AddressTaken, &[]);
            }
        }
    }

    fn welcome(&mut self, id: Id<Link>) {
        let incarnation = self.endpoints[self.links[id].endpoint].incarnation;
        let handshake = self.handshake(id);
        let data = std::mem::take(&mut handshake.data);
        let introduction = handshake.introduce(Side::Listener, incarnation, &data);
        self.open_credit(id);
        self.say(id, Header::bare(Kind::Welcome), &[introduction.as_bytes(), &data]);
        (self.links[id].stage, self.links[id].to_admit) = (Stage::Welcomed, true);
    }

    fn establish(&mut self, id: Id<Link>, header: &Header, data: &[u8]) {
        let incarnation = self.handshake(id).incarnation;
        let link = &mut self.links[id];
        (link.stage, link.handshake) = (Stage::Established, None);
        tracing::debug!(peer = %link.address, "link established");
        let endpoint = &self.endpoints[link.endpoint];
        endpoint.tell(Event::connected(link.bindings().id, data.to_vec()));
        let remote = &mut self.remotes[link.remote()];
        if remote.link == Some(id) {
            (remote.incarnation, remote.inject_waits, remote.dial_fault) = (incarnation, false, None);
            if remote.successor.is_some() {
                self.probe(id);
            }
        }
        self.tally.links_established += 1;
        self.take_credit(id, header);
        self.mark_busy(id);
    }

    /// Lets a peer that has proved the job key reach registered memory, and learns the link's limits.
    pub(super) fn admit<T: Transport>(&mut self, transport: &mut T, id: Id<Link>) -> Result<(), Fault> {
        let link = &mut self.links[id];
        link.to_admit = false;
        link.path = transport.path(id.into());
        link.path.chunk =
            self.config.chunk_size.unwrap_or(link.path.chunk).clamp(1, crate::limits::MAX_PAYLOAD);
        link.eager_limit =
            self.config.eager_limit.or(link.path.eager_limit).unwrap_or(self.config.profile.eager_limit);
        let endpoint = &mut self.endpoints[link.endpoint];
        if endpoint.role == Role::Msg && link.path.local.is_some() {
            endpoint.address = link.path.local.take();
        }
        transport.admit(id.into())
    }

    pub(super) fn refuse(&mut self, id: Id<Link>, refusal: Refusal, data: &[u8]) {
        let header = Header { len: data.len() as u32, ..Header::new(Kind::Refuse, 0, 0, refusal as u64, 0) };
        let link = &mut self.links[id];
        let reached = std::mem::replace(&mut link.stage, Stage::Refusing);
        link.fault = Some(explain(Some(refusal)));
        let handshake = self.handshake(id);
        (handshake.data, handshake.reached) = ([header.as_bytes(), data].concat(), reached);
        self.mark_busy(id);
    }

    pub(super) fn send_refusal<T: Transport>(&mut self, transport: &mut T, id: Id<Link>) {
        let handshake = self.handshake(id);
        let parting = std::mem::take(&mut handshake.data);
        let accepted = matches!(handshake.reached, Stage::Challenged | Stage::Parked);
        if !accepted {
            transport.reject(id.into(), &parting);
        } else if !parting.is_empty() {
            // A new link has room for this. If it does not arrive, the dialler still sees the end.
            transport.send(id.into(), &parting, &[]);
            transport.flush(id.into());
        }
        // Where closing would lose the refusal, the dialler would take the end for a reason to dial again.
        if accepted && !transport.path(id.into()).lingers && transport.in_transit(id.into()) > 0 {
            let now = transport.now();
            if now < *self.links[id].closing_since.get_or_insert(now) + GOODBYE_TIME {
                return self.set_deadline(id, Some(now + CLOSING_TICK));
            }
        }
        self.links[id].stage = Stage::Ended;
    }
}
