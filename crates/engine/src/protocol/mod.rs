//! The protocol of one domain. It makes no system call and reads no clock: it has only its transport.
//!
//! Calls and [`input`] change the state and mark links *busy*. [`output`] then serves the busy links, and is
//! the only place besides a post that calls the transport.

mod arrival;
mod atomic;
mod credit;
mod endpoint;
mod express;
mod failure;
mod handshake;
mod input;
mod link;
mod multi;
mod operation;
mod output;
mod peers;
mod queue;
mod receive;
mod rendezvous;
mod rma;
mod staging;
mod transmit;
mod vector;
mod window;

use std::collections::{BTreeSet, VecDeque};
use std::time::Duration;

pub(crate) use credit::Amount;
pub(crate) use endpoint::{Bindings, Endpoint, Notice, Notify, Role};
use ferrofab_core::{ErrorKind, Fault, Statistics};
use hashbrown::HashMap;
pub(crate) use link::Link;
use multi::Multi;
use operation::Op;
pub(crate) use operation::TransmitContext;
use peers::Remote;
pub(crate) use queue::{Count, Queue};
pub(crate) use receive::{Poster, ReceiveContext};
use rendezvous::Landing;
use staging::Staging;
pub(crate) use vector::Vector;
pub(crate) use window::Window;

use crate::Transport;
use crate::settings::Config;
use crate::slab::{Id, Slab, Weak};

pub(crate) struct State {
    pub(crate) config: Config,
    pub(crate) queues: Slab<Queue>,
    pub(crate) counts: Slab<Count>,
    pub(crate) vectors: Slab<Vector>,
    pub(crate) transmit_contexts: Slab<TransmitContext>,
    pub(crate) receive_contexts: Slab<ReceiveContext>,
    endpoints: Slab<Endpoint>,
    remotes: Slab<Remote>,
    links: Slab<Link>,
    ops: Slab<Op>,
    landings: Slab<Landing>,
    multis: Slab<Multi>,
    claimed: Slab<arrival::Message>,
    windows: Slab<Window>,
    window_keys: HashMap<u64, Id<Window>>,
    staging: Staging,
    burst: express::Burst,
    /// The link that the last send went by.
    aimed: Option<Id<Link>>,
    /// The links that have output to write or a step to take, in turn.
    busy: VecDeque<Weak<Link>>,
    /// The last round of output left work that no descriptor will announce.
    unfinished: bool,
    /// Counts progress calls. A link's second send in one epoch is part of a burst.
    epoch: u64,
    /// Each link's deadline, soonest first.
    timers: BTreeSet<(Duration, u32)>,
    strangers: usize,
    /// Strangers should make room for new connections.
    crowded: bool,
    /// A post that would have blocked may no longer do so, which no completion need show.
    pub(crate) reopened: bool,
    ops_posted: u64,
    secret: [u8; 32],
    secrets_drawn: u64,
    tally: Tally,
}

#[derive(Default)]
struct Tally {
    eager_sends: u64,
    rendezvous_sends: u64,
    unexpected_messages: u64,
    one_sided_operations: u64,
    credit_stalls: u64,
    links_established: u64,
    links_lost: u64,
}

const fn invalid(reason: &'static &'static str) -> Fault {
    Fault::new(ErrorKind::InvalidArgument, reason)
}

const fn violation(reason: &'static &'static str) -> Fault {
    Fault::new(ErrorKind::Protocol, reason)
}

const fn would_block(reason: &'static &'static str) -> Fault {
    Fault::new(ErrorKind::WouldBlock, reason)
}

const CANCELLED: Fault = Fault::new(ErrorKind::Cancelled, &"the program cancelled it");

impl State {
    pub(crate) fn new(config: Config, secret: [u8; 32]) -> Self {
        Self {
            staging: Staging::new(config.budget.bytes),
            config,
            queues: Slab::default(),
            counts: Slab::default(),
            vectors: Slab::default(),
            transmit_contexts: Slab::default(),
            receive_contexts: Slab::default(),
            endpoints: Slab::default(),
            remotes: Slab::default(),
            links: Slab::default(),
            ops: Slab::default(),
            landings: Slab::default(),
            multis: Slab::default(),
            claimed: Slab::default(),
            windows: Slab::default(),
            window_keys: HashMap::new(),
            burst: express::Burst::default(),
            aimed: None,
            busy: VecDeque::new(),
            unfinished: false,
            epoch: 1,
            timers: BTreeSet::new(),
            strangers: 0,
            crowded: false,
            reopened: false,
            ops_posted: 0,
            secret,
            secrets_drawn: 0,
            tally: Tally::default(),
        }
    }

    /// Ends the burst, and writes what it held back.
    #[inline]
    pub(crate) fn flush<T: Transport>(&mut self, transport: &mut T) {
        self.end_burst();
        self.epoch += 1;
        self.serve(transport);
    }

    /// Takes in what has arrived, and answers it.
    #[inline(always)]
    pub(crate) fn poll<T: Transport>(&mut self, transport: &mut T) {
        transport.poll(self);
        if !self.timers.is_empty() {
            self.run_timers(transport.now());
        }
        self.serve(transport);
    }

    #[inline]
    pub(crate) fn progress<T: Transport>(&mut self, transport: &mut T) {
        self.flush(transport);
        self.poll(transport);
    }

    /// Writes all that can be written, and says whether the transport's descriptor will announce the rest.
    pub(crate) fn prepare_to_sleep<T: Transport>(&mut self, transport: &mut T) -> bool {
        self.unfinished = false;
        self.flush(transport);
        !self.unfinished && transport.arm()
    }

    /// When progress is next due even if nothing arrives.
    pub(crate) fn next_deadline(&self) -> Option<Duration> {
        self.timers.first().map(|(deadline, _)| *deadline)
    }

    pub(crate) fn statistics(&self, into: &mut Statistics) {
        let tally = &self.tally;
        into.add("eager_sends", tally.eager_sends);
        into.add("rendezvous_sends", tally.rendezvous_sends);
        into.add("unexpected_messages", tally.unexpected_messages);
        into.add("one_sided_operations", tally.one_sided_operations);
        into.add("credit_stalls", tally.credit_stalls);
        into.add("links_established", tally.links_established);
        into.add("links_lost", tally.links_lost);
        into.add("links_open", self.links.len() as u64);
    }

    /// Bytes that no peer can predict.
    fn draw_secret<const N: usize>(&mut self) -> [u8; N] {
        self.secrets_drawn += 1;
        let mut bytes = [0; N];
        let mut hasher = blake3::Hasher::new_keyed(&self.secret);
        hasher.update(&self.secrets_drawn.to_le_bytes()).finalize_xof().fill(&mut bytes);
        bytes
    }
}
