//! One link, and the stages of its life.

use std::time::Duration;

use ferrofab_core::{Address, Fault, Peer};

use super::credit::{Allowance, Grant, Origin};
use super::handshake::Handshake;
use super::input::Input;
use super::output::Output;
use super::{Bindings, Endpoint, Remote, State};
use crate::slab::{Id, Weak};
use crate::{LinkId, Path};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Stage {
    /// Dialler: about to dial.
    Undialled,
    /// Dialler: waits for its timer before it dials again.
    Resting,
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
    /// Listener: waits to learn whether the peer's other link is alive.
    Parked,
    /// Listener: waits for the first credit.
    Welcomed,
    /// Listener: is about to send a refusal, and end.
    Refusing,
    Established,
    /// Waits for its completed sends to leave.
    Closing,
    /// Is about to be torn down, for the reason in [`Link::fault`].
    Ended,
}

pub(crate) struct Link {
    pub(super) stage: Stage,
    /// One more than the longest message that may skip the backlog now, or zero if none may.
    pub(super) express_below: usize,
    pub(super) busy: bool,
    pub(super) weak: Weak<Self>,
    /// A copy of its remote's.
    pub(super) peer: Option<Peer>,
    pub(super) bindings: Option<Bindings>,
    /// Who is at the other end, once that is known.
    pub(super) remote: Option<Id<Remote>>,
    pub(super) allowance: Allowance,
    pub(super) grant: Grant,
    pub(super) input: Input,
    pub(super) output: Output,
    pub(super) endpoint: Id<Endpoint>,
    /// The address that was dialled, or that the connection came from.
    pub(super) address: Address,
    pub(super) path: Path,
    pub(super) eager_limit: usize,
    /// Whether the transport knows the link.
    pub(super) attached: bool,
    /// Whether it is counted in [`State::strangers`].
    pub(super) stranger: bool,
    /// The peer has proved the job key, and the transport is yet to be told.
    pub(super) to_admit: bool,
    pub(super) deadline: Option<Duration>,
    /// Present until the link is established.
    pub(super) handshake: Option<Box<Handshake>>,
    /// When it started to close.
    pub(super) closing_since: Option<Duration>,
    pub(super) fault: Option<Fault>,
}

impl Link {
    pub(super) fn is_open(&self) -> bool {
        matches!(self.stage, Stage::Established | Stage::Closing)
    }

    /// Only a passive endpoint's links have none, and they never get past the greeting.
    #[inline(always)]
    pub(super) fn bindings(&self) -> &Bindings {
        self.bindings.as_ref().expect("a link of an active endpoint")
    }

    #[inline(always)]
    pub(super) fn remote(&self) -> Id<Remote> {
        self.remote.expect("a link whose peer is known")
    }
}

impl From<Id<Link>> for LinkId {
    #[inline(always)]
    fn from(id: Id<Link>) -> Self {
        Self(id.number())
    }
}

impl State {
    pub(super) fn new_link(&mut self, endpoint: Id<Endpoint>, address: Address, stage: Stage) -> Id<Link> {
        let owner = &mut self.endpoints[endpoint];
        owner.links += 1;
        self.links.insert_with(|weak| Link {
            weak,
            peer: None,
            stage,
            express_below: 0,
            busy: false,

            bindings: owner.bindings,
            remote: None,
            allowance: Allowance::default(),
            grant: Grant::default(),
            input: Input::default(),
            output: Output::default(),
            endpoint,
            address,
            path: Path::new(""),
            eager_limit: 0,
            attached: false,
            stranger: false,
            to_admit: false,
            deadline: None,
            handshake: Some(Box::new(Handshake::new(self.config.proof_key))),
            closing_since: None,
            fault: None,
        })
    }

    /// Frees a link that the transport no longer knows, and that no operation depends on.
    pub(super) fn free_link(&mut self, id: Id<Link>) {
        self.no_longer_stranger(id);
        self.return_loan(id);
        self.aimed.take_if(|aimed| *aimed == id);
        let link = self.links.remove(id);
        self.endpoints[link.endpoint].links -= 1;
        if let Some(remote) = link.remote {
            self.remotes[remote].links -= 1;
            self.forget_if_unused(remote);
        }
    }

    /// Asks for the link to be served.
    #[inline(always)]
    pub(super) fn mark_busy(&mut self, id: Id<Link>) {
        if !std::mem::replace(&mut self.links[id].busy, true) {
            self.busy.push_back(self.links.downgrade(id));
        }
    }

    pub(super) fn set_deadline(&mut self, id: Id<Link>, deadline: Option<Duration>) {
        if let Some(old) = std::mem::replace(&mut self.links[id].deadline, deadline) {
            self.timers.remove(&(old, id.number()));
        }
        self.timers.extend(deadline.map(|deadline| (deadline, id.number())));
    }

    /// Also stops its timer.
    pub(super) fn no_longer_stranger(&mut self, id: Id<Link>) {
        self.strangers -= usize::from(std::mem::take(&mut self.links[id].stranger));
        self.set_deadline(id, None);
    }

    #[inline(always)]
    pub(super) fn origin(&self, id: Id<Link>) -> Origin {
        Origin { remote: self.links[id].remote(), link: self.links.downgrade(id) }
    }
}
