//! What passes between one endpoint and one peer: order, credit, backlog and the operations in flight.
//!
//! A channel has one link at a time. It keeps its backlog while that is dialled again, retired or replaced by the peer's, and it
//! ends when an established one breaks. A peer that knows this endpoint by two addresses has a second channel here,
//! which only receives.

mod credit;
mod direct;
mod fast;
mod giving_up;
mod idle;
mod input;
mod linking;
mod loans;
mod operation;
mod output;
mod parting;
mod rendezvous;
mod request;
mod send;
mod table;
mod target;
#[cfg(test)]
mod tests;
mod unordered;

use std::collections::VecDeque;
use std::sync::Arc;

use ferrofab_core::{Address, Peer, Statistics};

use self::credit::{Allowance, Grant};
use self::idle::Activity;
use self::input::Target;
pub(crate) use self::linking::Accepted;
use self::operation::{Op, Totals};
use self::output::{Rest, Stream};
use self::rendezvous::Landing;
pub(crate) use self::request::Request;
pub(crate) use self::send::Contents;
pub(crate) use self::table::{Channels, Endpoints};
use self::target::IncomingWrite;
use crate::bindings::{Bindings, TransmitContext};
use crate::bond::Loan;
use crate::completions::Completions;
use crate::index::Index;
use crate::link::{Agenda, Link};
use crate::matcher::{Matcher, Message};
use crate::names::{EndpointKey, LinkKey, LinkKind, MatcherKind, Origin};
use crate::remotes::{Remote, Remotes, Source};
use crate::secrets::Secrets;
use crate::settings::Config;
use crate::slab::{Id, List, Slab, Weak};
use crate::staging::Staging;
use crate::vector::Vector;
use crate::windows::Windows;
use crate::wire::Header;

pub(crate) struct Channel {
    origin: Origin,
    link: LinkKey,
    endpoint: EndpointKey,
    /// These four are copies of its remote's.
    source: Source,
    peer: Option<Peer>,
    sender: Option<Arc<Address>>,
    bindings: Bindings,

    allowance: Allowance,
    /// Its operations that have not completed, in the order posted.
    operations: List<Op>,
    /// The first of them that has not written all of its request. The rest are behind it, and have not started.
    backlog: Option<Id<Op>>,
    totals: Totals,
    /// The operations that go on once the transport no longer holds the bytes up to this position.
    held: VecDeque<(u64, Id<Op>)>,
    /// A post has been told that it would block, and nobody has been told otherwise since.
    refused: bool,
    /// Small frames, which need no credit.
    answers: VecDeque<(Header, Vec<u8>)>,
    /// Bulk data that the peer has asked for.
    streams: VecDeque<Stream>,
    /// How many of those are unordered writes.
    streamed_writes: u32,
    /// The rest of the frame that its link owes.
    rest: Option<Rest>,
    /// The payloads that a bond has borrowed for replay, oldest first.
    borrowed: VecDeque<(Id<Op>, Loan)>,

    grant: Grant,
    landings: List<Landing>,
    /// Landings that wait for room to start a one-sided read.
    reads: VecDeque<Id<Landing>>,
    /// Where the payload that is arriving goes.
    target: Option<Target>,
    write: Option<IncomingWrite>,

    /// Of the endpoint that its link reaches.
    incarnation: u64,
    /// A newer link from the peer, which is parked until this one is found dead or alive.
    successor: Option<Weak<LinkKind>>,
    /// An inject has been told to wait for the dial.
    inject_waits: bool,
    /// Its operations and landings that have been given up on, and wait for the peer.
    abandoned: u32,
    activity: Activity,
}

impl Channel {
    fn new(origin: Origin, link: LinkKey, remote: &Remote) -> Self {
        Self {
            origin,
            link,
            endpoint: remote.endpoint,
            source: remote.source,
            peer: remote.peer,
            sender: remote.sender.clone(),
            bindings: remote.bindings,
            allowance: Allowance::default(),
            operations: List::default(),
            backlog: None,
            totals: Totals::default(),
            held: VecDeque::new(),
            refused: false,
            answers: VecDeque::new(),
            streams: VecDeque::new(),
            streamed_writes: 0,
            rest: None,
            borrowed: VecDeque::new(),
            grant: Grant::default(),
            landings: List::default(),
            reads: VecDeque::new(),
            target: None,
            write: None,
            incarnation: 0,
            successor: None,
            inject_waits: false,
            abandoned: 0,
            activity: Activity::default(),
        }
    }

    fn unsent_answers(&self) -> usize {
        self.answers.len() + self.streams.len() + self.reads.len()
    }
}

/// The operations and landings of all of a domain's channels, in one place so that an idle channel holds none.
#[derive(Default)]
pub(crate) struct Work {
    ops: Slab<Op>,
    op_count: usize,
    /// The operations that have not started, by context and endpoint.
    waiting: Index<Op>,
    landings: Slab<Landing>,
    /// Whether the next two are kept.
    indexed: bool,
    /// What can be cancelled, by context and endpoint, and by context and matcher.
    under_way: Index<Op>,
    arriving: Index<Landing>,
    /// Offers that their senders have just taken back, and that still weigh on a budget.
    withdrawn: Vec<Message>,
    /// The short runs of the payload that is being written.
    gathered: Vec<u8>,
    tally: Tally,
}

#[derive(Default)]
struct Tally {
    eager_sends: u64,
    fast_sends: u64,
    fast_arrivals: u64,
    rendezvous_sends: u64,
    unexpected_messages: u64,
    one_sided_operations: u64,
    credit_stalls: u64,
    links_established: u64,
    links_lost: u64,
    links_retired: u64,
    links_open: u64,
}

impl Work {
    pub(crate) fn statistics(&self, into: &mut Statistics) {
        let tally = &self.tally;
        into.add("eager_sends", tally.eager_sends);
        into.add("fast_sends", tally.fast_sends);
        into.add("fast_arrivals", tally.fast_arrivals);
        into.add("rendezvous_sends", tally.rendezvous_sends);
        into.add("unexpected_messages", tally.unexpected_messages);
        into.add("one_sided_operations", tally.one_sided_operations);
        into.add("credit_stalls", tally.credit_stalls);
        into.add("links_established", tally.links_established);
        into.add("links_lost", tally.links_lost);
        into.add("links_retired", tally.links_retired);
        into.add("links_open", tally.links_open);
    }
}

/// The owners below the channels, which all those of a domain have in common.
pub(crate) struct Common {
    pub(crate) agenda: Agenda,
    pub(crate) completions: Completions,
    pub(crate) matchers: Slab<Matcher, MatcherKind>,
    pub(crate) transmit_contexts: Slab<TransmitContext>,
    pub(crate) windows: Windows,
    pub(crate) vectors: Slab<Vector>,
    pub(crate) remotes: Remotes,
    pub(crate) work: Work,
    pub(crate) staging: Staging,
    pub(crate) secrets: Secrets,
    pub(crate) config: Config,
}

impl Common {
    pub(crate) fn new(config: Config, seed: [u8; 32]) -> Self {
        Self {
            agenda: Agenda::default(),
            completions: Completions::default(),
            matchers: Slab::default(),
            transmit_contexts: Slab::default(),
            windows: Windows::default(),
            vectors: Slab::default(),
            remotes: Remotes::default(),
            work: Work::default(),
            staging: Staging::new(config.budget.bytes),
            secrets: Secrets::new(seed),
            config,
        }
    }
}

/// One channel at work. It can reach its own link and the owners below it, but no other channel, link or endpoint.
pub(crate) struct Turn<'a> {
    channel: &'a mut Channel,
    link: &'a mut Link,
    common: &'a mut Common,
}

/// What came of trying to write something.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Step {
    Advanced,
    /// There is nothing to write, or it waits for the peer, whose frame will schedule the link.
    Idle,
    /// The transport has no room.
    Blocked,
}

impl Turn<'_> {
    /// A copy for a call that is not inlined, so that the fast path can keep its own in registers.
    #[inline(always)]
    fn again(&mut self) -> Turn<'_> {
        Turn { channel: self.channel, link: self.link, common: self.common }
    }

    #[inline(always)]
    fn schedule(&mut self) {
        self.link.schedule(&mut self.common.agenda);
    }

    /// It writes no frame, and must still keep its link from passing for idle.
    #[inline(always)]
    fn count_one_sided(&mut self) {
        self.common.work.tally.one_sided_operations += 1;
        self.channel.activity.note_use();
    }

    fn matcher(&mut self) -> &mut Matcher {
        &mut self.common.matchers[self.channel.bindings.matcher]
    }

    fn remote(&mut self) -> &mut Remote {
        self.common.remotes.get(self.channel.origin.remote)
    }

    fn op(&mut self, id: Id<Op>) -> &mut Op {
        &mut self.common.work.ops[id]
    }
}
