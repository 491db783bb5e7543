//! One connection: its handshake, its bytes and its end. What its frames mean is its channel's business.
//!
//! Whatever changes a link puts it on the [`Agenda`], and the transport is called when it is served. So input, during
//! which the transport cannot be called, may do anything to a link.

mod agenda;
mod ending;
mod handshake;
mod input;
mod output;
mod redial;
mod retiring;
#[cfg(test)]
mod tests;

use std::time::Duration;

use ferrofab_core::{Address, Fault};

pub(crate) use self::agenda::Agenda;
pub(crate) use self::ending::{Ending, run_timers};
use self::handshake::Handshake;
pub(crate) use self::handshake::{Heard, Identity, Listens};
use self::input::Input;
pub(crate) use self::output::Body;
use self::output::Output;
pub(crate) use self::redial::Interest;
use self::retiring::Retirement;
use crate::bond::Terms;
use crate::names::{ChannelKey, EndpointKey, LinkKey, LinkKind};
use crate::slab::Weak;
use crate::{LinkId, Path};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Stage {
    /// Dialler: about to dial.
    Undialled,
    /// Dialler: waits for its timer before it dials again.
    Resting,
    /// Dialler: stands in for a retired link, and dials when it is needed or its timer fires.
    Dormant,
    /// Dialler: waits for the challenge.
    Dialling,
    /// Dialler: waits for the welcome.
    Introduced,
    /// Listener: waits for the greeting.
    Stranger,
    /// Listener: an RDM endpoint is about to accept.
    Greeted,
    /// Listener: waits for the program to accept or reject.
    Requested,
    /// Listener: waits for the hello.
    Challenged,
    /// Listener: has the hello, and waits to learn whether the peer's other link is alive.
    Parked,
    /// Listener: waits for the first credit.
    Welcomed,
    /// Listener: is about to send a refusal, and end.
    Refusing,
    Established,
    /// Has asked or agreed to close for being idle, and starts nothing.
    Retiring,
    /// Waits for its completed sends to leave.
    Closing,
    /// Is about to be closed.
    Ended,
}

pub(crate) struct Link {
    stage: Stage,
    /// It is among the agenda's busy links.
    scheduled: bool,
    weak: Weak<LinkKind>,
    channel: Option<ChannelKey>,
    input: Input,
    output: Output,
    path: Path,
    eager_limit: usize,
    endpoint: EndpointKey,
    /// The address that was dialled, or that the connection came from.
    address: Address,
    /// Whether the transport knows the link.
    attached: bool,
    /// Whether it is counted among the agenda's strangers.
    stranger: bool,
    /// Whether it is counted among the agenda's dials.
    dialling: bool,
    /// What both sides understand.
    features: u8,
    retirement: Retirement,
    deadline: Option<Duration>,
    /// Present until the link is established.
    handshake: Option<Box<Handshake>>,
    /// The peer has proved the job key, and the transport is yet to be told.
    to_admit: bool,
    /// What the handshake has agreed about a bond, until the transport has been told.
    terms: Option<Box<Terms>>,
    closing_since: Option<Duration>,
    /// Why it ends.
    fault: Option<Box<Fault>>,
}

impl From<LinkKey> for LinkId {
    #[inline(always)]
    fn from(key: LinkKey) -> Self {
        Self(key.number())
    }
}

impl Link {
    /// A link that will dial `address` once it is served. `seed` is a secret of its own.
    pub(crate) fn new(weak: Weak<LinkKind>, identity: Identity, address: Address, seed: [u8; 32]) -> Self {
        Self {
            stage: Stage::Undialled,
            scheduled: false,
            weak,
            channel: None,
            input: Input::default(),
            output: Output::default(),
            path: Path::new(""),
            eager_limit: 0,
            endpoint: identity.endpoint,
            address,
            attached: false,
            stranger: false,
            dialling: false,
            features: 0,
            retirement: Retirement::default(),
            deadline: None,
            handshake: Some(Box::new(Handshake::new(identity, seed))),
            to_admit: false,
            terms: None,
            closing_since: None,
            fault: None,
        }
    }

    /// Makes a new link one that the transport has taken in, from somebody yet unknown.
    pub(crate) fn expect_greeting(&mut self, agenda: &mut Agenda) {
        self.stage = Stage::Stranger;
        self.attached = true;
        self.stranger = true;
        agenda.strangers += 1;
        // Input cannot ask the time, so this timer fires at once and sets the real one.
        self.set_deadline(Some(Duration::ZERO), agenda);
    }

    #[inline(always)]
    pub(crate) fn id(&self) -> LinkId {
        self.weak.id().into()
    }

    pub(crate) fn weak(&self) -> Weak<LinkKind> {
        self.weak
    }

    #[inline(always)]
    pub(crate) fn stage(&self) -> Stage {
        self.stage
    }

    /// Whether it carries its channel's frames.
    #[inline(always)]
    pub(crate) fn is_open(&self) -> bool {
        matches!(self.stage, Stage::Established | Stage::Retiring | Stage::Closing)
    }

    /// Whether what arrives on it is still of use.
    pub(crate) fn is_listening(&self) -> bool {
        !matches!(self.stage, Stage::Ended | Stage::Refusing)
    }

    pub(crate) fn is_attached(&self) -> bool {
        self.attached
    }

    pub(crate) fn has_feature(&self, feature: u8) -> bool {
        self.features & feature != 0
    }

    pub(crate) fn endpoint(&self) -> EndpointKey {
        self.endpoint
    }

    pub(crate) fn address(&self) -> &Address {
        &self.address
    }

    pub(crate) fn path(&self) -> &Path {
        &self.path
    }

    #[inline(always)]
    pub(crate) fn eager_limit(&self) -> usize {
        self.eager_limit
    }

    #[inline(always)]
    pub(crate) fn channel(&self) -> Option<ChannelKey> {
        self.channel
    }

    pub(crate) fn set_channel(&mut self, channel: Option<ChannelKey>) {
        self.channel = channel;
    }

    /// Asks for the link to be served.
    #[inline(always)]
    pub(crate) fn schedule(&mut self, agenda: &mut Agenda) {
        if !std::mem::replace(&mut self.scheduled, true) {
            agenda.busy.push_back(self.weak);
        }
    }

    /// Ends its turn. If it is `busy`, it gets another in the next round.
    pub(crate) fn served(&mut self, busy: bool, agenda: &mut Agenda) {
        self.scheduled = busy;
        if busy {
            agenda.postpone(self.weak);
        }
    }

    pub(crate) fn set_deadline(&mut self, deadline: Option<Duration>, agenda: &mut Agenda) {
        let number = self.weak.id().number();
        if let Some(old) = std::mem::replace(&mut self.deadline, deadline) {
            agenda.timers.remove(&(old, number));
        }
        agenda.timers.extend(deadline.map(|deadline| (deadline, number)));
    }

    /// Stops its timer, and no longer counts it as a stranger or a dial.
    fn stop_timing(&mut self, agenda: &mut Agenda) {
        agenda.strangers -= usize::from(std::mem::take(&mut self.stranger));
        agenda.dials -= usize::from(std::mem::take(&mut self.dialling));
        self.set_deadline(None, agenda);
    }
}
