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

use std::sync::Arc;
use std::time::Duration;

use ferrofab_core::{Address, ErrorKind, Fault};
use zerocopy::{FromBytes, IntoBytes};

use super::{Agenda, Link, Stage};
use crate::bond::{Secret, Terms};
use crate::faults::{CLOSED, shortage, violation};
use crate::limits::MAX_PAYLOAD;
use crate::names::EndpointKey;
use crate::secrets::Secrets;
use crate::settings::Config;
use crate::wire::{
    self, HEADER, Header, Introduction, Kind, MAGIC, NONCE_MARK, Preamble, Refusal, VERSION, feature, flag,
};
use crate::{ENQUIRY, GREETING_OVERHEAD, Transport};

/// The longest payload before a link is established.
const MAX_HANDSHAKE: usize = 1024;

/// What kind of dialler an endpoint listens for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Listens {
    Rdm,
    Msg,
    /// It is a MSG endpoint itself.
    Not,
}

/// Who an endpoint is to its peers.
#[derive(Clone)]
pub(crate) struct Identity {
    pub(crate) endpoint: EndpointKey,
    pub(crate) listens: Listens,
    pub(crate) address: Option<Address>,
    /// Whether it listens on every address of the host.
    pub(crate) everywhere: bool,
    /// Random, which tells a restart from a race.
    pub(crate) incarnation: u64,
    /// Derived from the job key.
    pub(crate) key: [u8; 32],
    /// How to reach its domain's rails, if its links can be bonds.
    pub(crate) card: Option<Arc<[u8]>>,
}

/// A step of the handshake that is not the link's alone to take.
pub(crate) enum Heard {
    /// A MSG endpoint asks to connect, with this private data.
    Request(Vec<u8>),
    /// The dialler has proved the job key. The link is parked until it is welcomed.
    Hello { address: Option<Address>, everywhere: bool },
    /// The listener has proved it, with this credit and private data. [`Link::establish`] follows.
    Welcome(Header, Vec<u8>),
    /// The dialler's first credit. [`Link::establish`] follows.
    Credit(Header),
}

pub(super) struct Handshake {
    pub(super) identity: Identity,
    secrets: Secrets,
    listener_nonce: [u8; 16],
    dialler_nonce: [u8; 16],
    /// The peer's, once it has said.
    incarnation: u64,
    /// What has arrived of the greeting or the next frame.
    pub(super) heard: Vec<u8>,
    /// Private data to send.
    data: Vec<u8>,
    /// The private data of the greeting, whichever side sent it.
    greeting: Vec<u8>,
    /// Whether the listener has offered a bond, and the dialler can make one.
    bonds: bool,
    /// The card of the dialler's hello.
    card: Vec<u8>,
    /// Private data that came with a refusal.
    pub(super) refusal_data: Vec<u8>,
    /// When the first dial started.
    pub(super) since: Option<Duration>,
    /// When the last one did.
    pub(super) dialled_at: Duration,
    pub(super) dials: u32,
    /// The attempts that reached somebody and came to nothing.
    pub(super) dropped: u32,
    /// Since when its dials have lacked descriptors.
    pub(super) short_since: Option<Duration>,
    /// Its last dial had to make room for others.
    pub(super) displaced: bool,
    /// The stage that the link was in when it ended.
    pub(super) reached: Stage,
}

#[derive(Clone, Copy)]
enum Side {
    Dialler,
    Listener,
    /// A dialler whose proof covers its greeting.
    Greeter,
    /// Both, for a secret that neither ever sends.
    Bond,
}

impl Handshake {
    pub(super) fn new(identity: Identity, seed: [u8; 32]) -> Self {
        Self {
            identity,
            secrets: Secrets::new(seed),
            listener_nonce: [0; 16],
            dialler_nonce: [0; 16],
            incarnation: 0,
            heard: Vec::new(),
            data: Vec::new(),
            greeting: Vec::new(),
            bonds: false,
            card: Vec::new(),
            refusal_data: Vec::new(),
            since: None,
            dialled_at: Duration::ZERO,
            dials: 0,
            dropped: 0,
            short_since: None,
            displaced: false,
            reached: Stage::Undialled,
        }
    }

    fn features(&self) -> u8 {
        let retiring = if self.identity.listens == Listens::Rdm { feature::RETIRING } else { 0 };
        feature::GIVING_UP | feature::OVERDRAFT | feature::STRIDES | retiring
    }

    fn proof(&self, side: Side, incarnation: u64, rest: &[u8]) -> blake3::Hash {
        let mut hasher = blake3::Hasher::new_keyed(&self.identity.key);
        hasher.update(&[side as u8]).update(&self.listener_nonce).update(&self.dialler_nonce);
        if let Side::Greeter = side {
            hasher.update(blake3::hash(&self.greeting).as_bytes());
        }
        hasher.update(&incarnation.to_le_bytes()).update(rest).finalize()
    }

    fn secret(&self) -> Secret {
        Secret(self.proof(Side::Bond, 0, &[]).into())
    }

    /// What to add to a hello or a welcome.
    fn own_card(&self) -> &[u8] {
        self.identity.card.as_deref().filter(|_| self.bonds).unwrap_or_default()
    }

    /// Cuts the card from the end of what a hello or a welcome has after its introduction.
    fn split_card<'a>(&self, header: &Header, rest: &'a [u8]) -> (&'a [u8], &'a [u8]) {
        rest.split_at(rest.len().saturating_sub(if self.bonds { header.b as usize } else { 0 }))
    }

    /// The payload of a hello or a welcome.
    fn introduce(&self, side: Side, rest: &[u8]) -> Vec<u8> {
        let incarnation = self.identity.incarnation;
        let proof = self.proof(side, incarnation, rest).into();
        [Introduction { nonce: self.dialler_nonce, incarnation, proof }.as_bytes(), rest].concat()
    }

    /// Returns what follows the introduction, if the proof holds. Hashes compare in constant time.
    fn verify<'a>(&mut self, side: Side, payload: &'a [u8]) -> Option<&'a [u8]> {
        let (theirs, rest) = Introduction::read_from_prefix(payload).ok()?;
        if let Side::Dialler | Side::Greeter = side {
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

impl Link {
    pub(super) fn handshake(&mut self) -> &mut Handshake {
        self.handshake.as_mut().expect("a link that is not established")
    }

    /// The private data of its greeting or its welcome.
    pub(crate) fn set_private_data(&mut self, data: &[u8]) {
        self.handshake().data = data.to_vec();
    }

    /// The private data of the request that it accepts.
    pub(crate) fn set_greeting(&mut self, data: &[u8]) {
        self.handshake().greeting = data.to_vec();
    }

    /// The peer's, from its hello or its welcome until the link is established.
    pub(crate) fn incarnation(&mut self) -> u64 {
        self.handshake().incarnation
    }

    fn say(&mut self, header: Header, payload: &[u8], stage: Stage, agenda: &mut Agenda) {
        self.output.prelude.extend(Header { len: payload.len() as u32, ..header }.as_bytes());
        self.output.prelude.extend(payload);
        self.stage = stage;
        self.schedule(agenda);
    }

    /// Takes the steps that need the transport. If one admits the peer, returns what is known of this end's address.
    pub(crate) fn take_steps(
        &mut self,
        transport: &mut impl Transport,
        config: &Config,
        agenda: &mut Agenda,
    ) -> Option<Option<Address>> {
        match self.stage {
            Stage::Undialled => self.dial(transport, agenda),
            Stage::Greeted => {
                let pending = transport.detach(self.id());
                self.accept(transport, pending, agenda);
            }
            Stage::Refusing => self.send_refusal(transport, agenda),
            _ => {}
        }
        if let Some(bonding) = transport.bonding().filter(|_| self.stage != Stage::Ended)
            && let Some(terms) = self.terms.take()
        {
            let plain = if self.handshake.is_none() { 0 } else { self.output.prelude.len() };
            if let Err(fault) = bonding.agree(self.id(), *terms, &self.address, plain) {
                self.end(fault, agenda);
            }
        }
        if !std::mem::take(&mut self.to_admit) || self.stage == Stage::Ended {
            return None;
        }
        self.path = transport.path(self.id());
        self.path.chunk = config.chunk_size.unwrap_or(self.path.chunk).clamp(1, MAX_PAYLOAD);
        self.eager_limit = config.eager_limit.or(self.path.eager_limit).unwrap_or(config.profile.eager_limit);
        if let Err(fault) = transport.admit(self.id()) {
            self.end(fault, agenda);
        }
        Some(self.path.local.take())
    }

    /// Writes and flushes the frames of the handshake. Returns whether some are left.
    pub(crate) fn serve_handshake(&mut self, transport: &mut impl Transport) -> bool {
        if !self.attached || self.stage == Stage::Ended {
            return false;
        }
        let done = self.write_prelude(transport);
        transport.flush(self.id());
        !done || transport.held(self.id()) > 0
    }

    fn dial(&mut self, transport: &mut impl Transport, agenda: &mut Agenda) {
        self.set_deadline(None, agenda);
        self.stage = Stage::Dialling;
        let handshake = self.handshake();
        handshake.dialled_at = transport.now();
        handshake.since.get_or_insert(handshake.dialled_at);
        handshake.dials += 1;
        let connected = handshake.identity.listens == Listens::Not;
        let from = handshake.identity.address.clone().filter(|_| connected);
        let len = handshake.data.len() as u16;
        let preamble = Preamble { magic: MAGIC, version: VERSION, connected: connected.into(), len };
        let greeting = [preamble.as_bytes(), &handshake.data].concat();
        // The last descriptors are for answering peers, and for the program.
        let dialled = match !connected && agenda.is_dialling() && transport.is_short_of_descriptors() {
            true => Err(shortage()),
            false => transport.connect(self.id(), from.as_ref(), &self.address, &greeting),
        };
        self.attached = dialled.is_ok();
        self.dialling = self.attached && !connected;
        agenda.dials += usize::from(self.dialling);
        if let Err(fault) = dialled {
            self.end(fault, agenda);
        }
    }

    /// Takes over a connection that the transport does not know as this link yet, and challenges the dialler.
    pub(crate) fn accept<T: Transport>(
        &mut self,
        transport: &mut T,
        pending: Option<T::Pending>,
        agenda: &mut Agenda,
    ) {
        let gone = Fault::new(
            ErrorKind::PeerLost,
            &"the peer or the listener went before the connection was accepted",
        );
        let accepted = pending.ok_or(gone).and_then(|pending| transport.accept(self.id(), pending));
        self.attached = accepted.is_ok();
        let mut nonce: [u8; 16] = self.handshake().secrets.draw();
        // Only a MSG endpoint's greeting has data.
        if self.handshake().identity.listens == Listens::Not {
            nonce[..NONCE_MARK.len()].copy_from_slice(&NONCE_MARK);
        }
        self.handshake().listener_nonce = nonce;
        let bonds = self.attached && transport.bonding().is_some_and(|bonding| bonding.may_bond(self.id()));
        self.handshake().bonds = bonds;
        self.say(Header::new(Kind::Challenge, 0, 0, bonds.into(), 0), &nonce, Stage::Challenged, agenda);
        if let Err(fault) = accepted {
            self.end(fault, agenda);
        }
    }

    /// Takes the start of `len` bytes of the handshake. Returns how many, and any step for the caller to take.
    ///
    /// # Safety
    ///
    /// `ptr` is readable for `len` bytes.
    pub(crate) unsafe fn hear(
        &mut self,
        ptr: *const u8,
        len: usize,
        agenda: &mut Agenda,
    ) -> Result<(usize, Option<Heard>), Fault> {
        let mut taken = 0;
        while let Some(missing) = self.missing(agenda)? {
            let heard = &mut self.handshake().heard;
            if missing == 0 {
                let whole = std::mem::take(heard);
                return Ok((taken, self.on_whole(&whole, agenda)?));
            } else if taken == len {
                break;
            }
            let count = missing.min(len - taken);
            // SAFETY: these are among the caller's bytes.
            heard.extend((taken..taken + count).map(|at| unsafe { ptr.add(at).read_volatile() }));
            taken += count;
        }
        Ok((taken, None))
    }

    /// How much of the greeting or the frame is known to be missing, or `None` if the dialler has been refused.
    fn missing(&mut self, agenda: &mut Agenda) -> Result<Option<usize>, Fault> {
        let greeting = self.stage == Stage::Stranger;
        let Handshake { heard, identity, .. } = self.handshake();
        let mut payload = Header::read_from_prefix(heard).map_or(0, |(header, _)| header.len as usize);
        if greeting && let Ok((preamble, _)) = Preamble::read_from_prefix(heard) {
            let expected = u8::from(identity.listens == Listens::Msg);
            if preamble.magic != MAGIC {
                return Err(violation(&"the peer does not speak the ferrofab protocol"));
            } else if preamble.version != VERSION || preamble.connected != expected {
                let refusal =
                    if preamble.version == VERSION { Refusal::EndpointType } else { Refusal::Version };
                let asks = heard.starts_with(&ENQUIRY);
                self.refuse(refusal, &[], agenda);
                if asks {
                    self.fault = Some(Box::new(CLOSED));
                }
                return Ok(None);
            }
            payload = preamble.len.into();
        }
        if payload > MAX_HANDSHAKE {
            return Err(violation(&"a handshake frame that is too long; the peer may not be ferrofab"));
        }
        Ok(Some(if greeting { GREETING_OVERHEAD } else { HEADER } + payload - heard.len()))
    }

    fn on_whole(&mut self, whole: &[u8], agenda: &mut Agenda) -> Result<Option<Heard>, Fault> {
        let (header, payload) = Header::read_from_prefix(whole).unwrap_or_default();
        let stage = self.stage;
        if matches!(header.kind(), Some(Kind::Hello | Kind::Welcome)) {
            self.features = header.a as u8 & self.handshake().features();
        }
        let dialler = if header.has(flag::COVERS_GREETING) { Side::Greeter } else { Side::Dialler };
        let handshake = self.handshake();
        match (stage, header.kind()) {
            (Stage::Stranger, _) if handshake.identity.listens == Listens::Msg => {
                self.stage = Stage::Requested;
                self.stop_timing(agenda);
                return Ok(Some(Heard::Request(whole[GREETING_OVERHEAD..].to_vec())));
            }
            (Stage::Stranger, _) => {
                self.stage = Stage::Greeted;
                self.schedule(agenda);
            }
            (Stage::Dialling | Stage::Introduced, Some(Kind::Refuse)) => {
                handshake.refusal_data = payload.to_vec();
                return Err(explain(wire::decode(header.a)));
            }
            (Stage::Dialling, Some(Kind::Challenge)) => {
                handshake.listener_nonce =
                    payload.try_into().map_err(|_| violation(&"a malformed challenge"))?;
                handshake.dialler_nonce = handshake.secrets.draw();
                let address = handshake.identity.address.as_ref().map(Address::to_bytes).unwrap_or_default();
                let covers = handshake.listener_nonce.starts_with(&NONCE_MARK);
                let flags = (u8::from(handshake.identity.everywhere) * flag::EVERYWHERE)
                    | (u8::from(covers) * flag::COVERS_GREETING);
                handshake.greeting = handshake.data.clone();
                handshake.bonds = header.a == 1 && handshake.identity.card.is_some();
                let card = handshake.own_card();
                let side = if covers { Side::Greeter } else { Side::Dialler };
                let hello = handshake.introduce(side, &[&address, card].concat());
                let header =
                    Header::new(Kind::Hello, flags, 0, handshake.features().into(), card.len() as u64);
                self.terms = handshake.bonds.then(|| Box::new(Terms::Proposed(handshake.secret())));
                self.say(header, &hello, Stage::Introduced, agenda);
            }
            (Stage::Challenged, Some(Kind::Hello)) => match handshake.verify(dialler, payload) {
                Some(rest) => {
                    let (address, card) = handshake.split_card(&header, rest);
                    handshake.card = card.to_vec();
                    handshake.bonds = !card.is_empty();
                    self.stage = Stage::Parked;
                    if self.stranger {
                        self.stop_timing(agenda);
                    }
                    let address = Address::from_bytes(address).ok();
                    return Ok(Some(Heard::Hello { address, everywhere: header.has(flag::EVERYWHERE) }));
                }
                None => self.refuse(Refusal::JobKey, &[], agenda),
            },
            (Stage::Introduced, Some(Kind::Welcome)) => {
                let rest = handshake.verify(Side::Listener, payload).ok_or(explain(Some(Refusal::JobKey)))?;
                let (data, card) = handshake.split_card(&header, rest);
                let terms = if card.is_empty() {
                    Terms::Declined
                } else {
                    Terms::Agreed(handshake.secret(), card.to_vec())
                };
                self.terms = handshake.bonds.then(|| Box::new(terms));
                return Ok(Some(Heard::Welcome(header, data.to_vec())));
            }
            (Stage::Welcomed, Some(Kind::Credit)) => return Ok(Some(Heard::Credit(header))),
            _ => return Err(violation(&"a frame that does not belong at this step of the handshake")),
        }
        Ok(None)
    }

    /// Names the dialler by the address that it listens at.
    pub(crate) fn set_address(&mut self, address: Address) {
        self.address = address;
    }

    /// Answers a hello. `credit` is a header with the channel's first grant.
    pub(crate) fn welcome(&mut self, credit: Header, agenda: &mut Agenda) {
        let handshake = self.handshake();
        let (data, theirs) = (std::mem::take(&mut handshake.data), std::mem::take(&mut handshake.card));
        let card = handshake.own_card();
        let welcome = handshake.introduce(Side::Listener, &[&data, card].concat());
        let header = Header {
            kind: Kind::Welcome as u8,
            a: handshake.features().into(),
            b: card.len() as u64,
            ..credit
        };
        self.terms = handshake.bonds.then(|| Box::new(Terms::Agreed(handshake.secret(), theirs)));
        self.say(header, &welcome, Stage::Welcomed, agenda);
        self.to_admit = true;
    }

    /// Ends the handshake. A dialler does that with its channel's first `credit`, even if there is none to give.
    pub(crate) fn establish(&mut self, credit: Option<Header>, agenda: &mut Agenda) {
        if let Some(credit) = credit {
            self.say(credit, &[], Stage::Established, agenda);
            self.to_admit = true;
        }
        self.stage = Stage::Established;
        self.handshake = None;
        self.stop_timing(agenda);
        self.schedule(agenda);
    }

    pub(crate) fn refuse(&mut self, refusal: Refusal, data: &[u8], agenda: &mut Agenda) {
        self.handshake().reached = self.stage;
        self.fault = Some(Box::new(explain(Some(refusal))));
        self.say(Header::new(Kind::Refuse, 0, 0, refusal as u64, 0), data, Stage::Refusing, agenda);
    }
}
