//! One endpoint: who it is, whether it still takes posts, and which channel each of its peers has.

use std::sync::Arc;

use ferrofab_core::{Address, Error, ErrorKind, Event, Fault, Peer, Result};

use crate::bindings::Bindings;
use crate::link::Identity;
use crate::names::{ChannelKey, LinkKind, RemoteKey};
use crate::slab::{Id, Weak};
use crate::vector::{Vector, make_room};

/// Something for an event queue.
pub(crate) enum Notice {
    Request { link: Weak<LinkKind>, peer: Address, data: Vec<u8> },
    Event(Event),
}

/// Delivers a notice under the domain's lock. It may turn away what a peer could repeat without end.
pub(crate) type Notify = Arc<dyn Fn(Notice) -> bool + Send + Sync>;

/// What kind of endpoint it is, and what that kind needs.
pub(crate) enum Role {
    Rdm(Bindings, Id<Vector>, Departures),
    Msg(Bindings, Notify),
    Dgram(Bindings, Id<Vector>),
    Passive(Notify),
}

/// What an RDM endpoint does when a peer goes.
#[derive(Default)]
pub(crate) struct Departures {
    pub(crate) notify: Option<Notify>,
    /// Directed receives outlast a peer that closes in good order.
    pub(crate) keeps_receives: bool,
}

pub(crate) struct Endpoint {
    /// By address vector index, the channels that posts have gone by.
    routes: Vec<Option<ChannelKey>>,
    /// A MSG endpoint's one channel, while it lasts.
    connection: Option<ChannelKey>,
    /// A MSG endpoint's one peer.
    partner: Option<RemoteKey>,
    /// Why it takes no more posts: it is closing, or its connection has ended.
    ended: Option<Fault>,
    closed: bool,
    role: Role,
    pub(crate) identity: Identity,
    pub(crate) links: usize,
    /// The peers that closing gave up on.
    abandoned: Vec<Address>,
}

impl Endpoint {
    pub(crate) fn new(role: Role, identity: Identity) -> Self {
        Self {
            routes: Vec::new(),
            connection: None,
            partner: None,
            ended: None,
            closed: false,
            role,
            identity,
            links: 0,
            abandoned: Vec::new(),
        }
    }

    /// A passive endpoint has none.
    pub(crate) fn bindings(&self) -> Option<&Bindings> {
        match &self.role {
            Role::Rdm(bindings, ..) | Role::Msg(bindings, _) | Role::Dgram(bindings, _) => Some(bindings),
            Role::Passive(_) => None,
        }
    }

    /// A MSG endpoint has none.
    pub(crate) fn vector(&self) -> Option<Id<Vector>> {
        if let Role::Rdm(_, vector, _) | Role::Dgram(_, vector) = self.role { Some(vector) } else { None }
    }

    pub(crate) fn reports_peers(&self) -> bool {
        matches!(self.role, Role::Rdm(.., Departures { notify: Some(_), .. }))
    }

    pub(crate) fn keeps_receives(&self) -> bool {
        matches!(self.role, Role::Rdm(.., Departures { keeps_receives: true, .. }))
    }

    pub(crate) fn is_msg(&self) -> bool {
        matches!(self.role, Role::Msg(..))
    }

    pub(crate) fn is_dgram(&self) -> bool {
        matches!(self.role, Role::Dgram(..))
    }

    pub(crate) fn partner(&self) -> Option<RemoteKey> {
        self.partner
    }

    #[inline(always)]
    pub(crate) fn connection(&self) -> Option<ChannelKey> {
        self.connection
    }

    pub(crate) fn pair(&mut self, partner: RemoteKey, connection: ChannelKey) {
        self.partner = Some(partner);
        self.connection = Some(connection);
    }

    /// The channel that was last used for the peer's index. The caller checks that it still has that peer.
    #[inline(always)]
    pub(crate) fn route(&self, peer: Peer) -> Option<ChannelKey> {
        *self.routes.get(peer.index() as usize)?
    }

    pub(crate) fn set_route(&mut self, peer: Peer, channel: Option<ChannelKey>) {
        let index = peer.index() as usize;
        if index >= self.routes.len() && channel.is_some() {
            make_room(&mut self.routes, index + 1);
            self.routes.resize(index + 1, None);
        }
        self.routes.get_mut(index).into_iter().for_each(|route| *route = channel);
    }

    #[inline(always)]
    pub(crate) fn has_ended(&self) -> bool {
        self.ended.is_some()
    }

    pub(crate) fn ended(&self) -> Option<Fault> {
        self.ended
    }

    /// Makes it refuse posts, for the first reason given.
    pub(crate) fn end(&mut self, why: Fault) {
        self.ended.get_or_insert(why);
        self.connection = None;
    }

    pub(crate) fn is_closed(&self) -> bool {
        self.closed
    }

    /// Returns whether it was open.
    pub(crate) fn start_close(&mut self) -> bool {
        self.ended = None;
        self.end(Fault::new(ErrorKind::WrongState, &"the endpoint is closed"));
        !std::mem::replace(&mut self.closed, true)
    }

    pub(crate) fn abandon(&mut self, peer: &Address) {
        self.abandoned.push(peer.clone());
    }

    /// Forgets its peers, and fails if closing gave up on any.
    pub(crate) fn finish_close(&mut self) -> Result<()> {
        self.partner = None;
        self.routes = Vec::new();
        if self.abandoned.is_empty() {
            return Ok(());
        }
        let peers: Vec<String> = self.abandoned.drain(..).map(|address| address.to_string()).collect();
        let message = format!("closed before {} took every completed send", peers.join(", "));
        Err(Error::new(ErrorKind::TimedOut, message)
            .advise("have peers poll until then, or raise close_timeout"))
    }

    /// Tells its event queue, if it has one and is open. Returns whether that took the notice.
    pub(crate) fn tell(&self, notice: Notice) -> bool {
        let notify = match &self.role {
            Role::Rdm(.., departures) => departures.notify.as_ref(),
            Role::Msg(_, notify) | Role::Passive(notify) => Some(notify),
            Role::Dgram(..) => None,
        };
        !self.closed && notify.is_some_and(|notify| notify(notice))
    }
}
