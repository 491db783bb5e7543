//! One endpoint's part in a group: its calls in order, and their messages.
//!
//! A group's first call is its join, whose tag comes of the members' addresses. In it, each member tells all the random tag
//! of its later messages. So groups with the same members stay apart, also from those of a member that has restarted.
//!
//! A member whose call fails leaves the group, with a *farewell* to each rank that it has dealt with. They leave too, and the
//! join has connected them all. For each such rank a member keeps a *watch*: a receive that ends with that farewell, or with
//! their link. A later receive would only dial again, and wait for a peer that might be starting.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use ferrofab::{
    Address, Completion, CompletionLevel, Error, ErrorKind, Fault, Memory, Operation, Peer, RecvOptions,
    SendOptions,
};
use ferrofab_collective::{Call, Collective, Failure, Transfer};
use ferrofab_ofi_sys::fi_addr_t;

use super::Companion;
use crate::abi::pointer;
use crate::errors::{AGAIN, BAD_STATE, INVALID, Outcome};

/// Part of a join's tag. Raise it when the messages here change.
const VERSION: u8 = 1;
/// A context is a group's id, over a transfer's id or this bit and a rank.
const WATCH: u64 = 1 << 31;
/// In the context of a farewell, whose end is of no interest.
pub(super) const NO_ID: u32 = 0;
/// The bit of a tag that marks a farewell.
const FAREWELL: u64 = 1;
/// A farewell's data is the rank to blame, with this bit if that is not lost but out of step.
const MISMATCH: u64 = 1 << 32;

const CLOSED: Fault = Fault::new(ErrorKind::Cancelled, &"the group was closed");

pub(super) fn id_in(context: u64) -> u32 {
    (context >> 32) as u32
}

/// FNV-1a, which every build computes alike. The scope of an IPv6 address differs between hosts, so it is left out.
fn join_tag(members: &[Member]) -> u64 {
    let sockets = members.iter().filter_map(|member| member.address.socket());
    let names = sockets.flat_map(|socket| format!("{} {},", socket.ip(), socket.port()).into_bytes());
    let mix = |hash: u64, byte: u8| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
    [VERSION].into_iter().chain(names).fold(0xcbf2_9ce4_8422_2325, mix)
}

pub(super) struct Member {
    /// What the program calls it, and where that is.
    pub(super) name: fi_addr_t,
    pub(super) address: Address,
    /// Its companion.
    pub(super) peer: Peer,
}

/// A call of the program's. Its memory is valid, as [`Collective::start`] asks, until it is reported.
pub(super) struct Request {
    pub(super) call: Call,
    pub(super) block: usize,
    pub(super) input: Input,
    pub(super) output: u64,
    pub(super) level: CompletionLevel,
    pub(super) context: u64,
    pub(super) silent: bool,
}

pub(super) enum Input {
    At(u64),
    /// Of one that overlaps the output.
    Copy(Vec<u8>),
}

/// The `fid_mc` and the context to report a join with.
#[derive(Clone, Copy)]
pub(super) struct Joining {
    pub(super) handle: u64,
    pub(super) context: u64,
}

/// A fault, and the rank that caused it.
type Cause = (Fault, Option<usize>);

pub(super) struct Group {
    id: u32,
    companion: Arc<Companion>,
    members: Vec<Member>,
    rank: usize,
    join_tag: u64,
    /// The tag that this member sends with, and by rank those of all. The join uses both where they lie.
    own_tag: Arc<u64>,
    tags: Vec<u64>,
    machine: Collective,
    joining: Option<Joining>,
    requests: VecDeque<Request>,
    /// Whether the machine has the join, or else the first request.
    started: bool,
    /// The rank of each transfer that is posted.
    in_flight: HashMap<usize, usize>,
    /// A transfer that would block, which all others must follow.
    blocked: Option<Transfer>,
    /// The ranks that it has dealt with, and whether each is lost.
    contacts: HashMap<usize, bool>,
    /// Why it takes no further part.
    broken: Option<Cause>,
}

impl Group {
    pub(super) fn new(
        id: u32,
        companion: Arc<Companion>,
        members: Vec<Member>,
        rank: usize,
        joining: Joining,
    ) -> Outcome<Self> {
        let random = ferrofab_os::random().map_err(|error| Error::os("drawing a group's tag", error))?;
        let hosts = members.iter().map(|member| member.address.socket().map(|socket| socket.ip()));
        Ok(Self {
            id,
            companion,
            rank,
            join_tag: join_tag(&members),
            own_tag: Arc::new(u64::from_ne_bytes(random) & !FAREWELL),
            tags: vec![0; members.len()],
            machine: Collective::new(rank, hosts),
            members,
            joining: Some(joining),
            requests: VecDeque::new(),
            started: false,
            in_flight: HashMap::new(),
            blocked: None,
            contacts: HashMap::new(),
            broken: None,
        })
    }

    pub(super) fn is_busy(&self) -> bool {
        self.joining.is_some() || !self.requests.is_empty()
    }

    pub(super) fn is_blocked(&self) -> bool {
        self.blocked.is_some()
    }

    /// Whether its join is under way, and would mix its messages with those of `other`'s.
    pub(super) fn joins_like(&self, other: &Self) -> bool {
        self.joining.is_some()
            && self.join_tag == other.join_tag
            && Arc::ptr_eq(&self.companion, &other.companion)
    }

    /// This member's rank, and the number of members.
    pub(super) fn place(&self) -> (usize, usize) {
        (self.rank, self.members.len())
    }

    pub(super) fn rank_of(&self, name: fi_addr_t) -> Outcome<usize> {
        let in_place =
            self.members.get(name as usize).filter(|member| member.name == name).map(|_| name as usize);
        in_place.or_else(|| self.members.iter().position(|member| member.name == name)).ok_or(INVALID)
    }

    /// Whether the program may post on it through that companion's endpoint, which has `depth` places.
    pub(super) fn check(&self, companion: &Arc<Companion>, depth: usize) -> Outcome {
        match () {
            () if !Arc::ptr_eq(&self.companion, companion) => Err(INVALID),
            () if self.joining.is_some() => Err(BAD_STATE),
            () if self.requests.len() >= depth => Err(AGAIN),
            () => Ok(()),
        }
    }

    pub(super) fn push(&mut self, request: Request) {
        self.requests.push_back(request);
    }

    /// Goes as far with its calls as it can.
    pub(super) fn advance(&mut self) {
        while self.is_busy() {
            if !self.started && self.broken.is_none() {
                // The other members have begun a call that this one cannot.
                self.start().unwrap_or_else(|fault| self.give_up(fault));
            }
            self.post_transfers();
            self.leave_if_failed();
            let outcome = match (self.broken, self.machine.outcome()) {
                (Some(cause), _) if self.in_flight.is_empty() => Err(cause),
                (None, Some(_)) => Ok(()),
                _ => return,
            };
            self.started = false;
            if let Some(joining) = self.joining.take() {
                self.finish_join(joining, outcome);
            } else if let Some(request) = self.requests.pop_front() {
                let status =
                    outcome.map_err(|(fault, rank)| (fault, rank.map(|rank| self.members[rank].name)));
                self.companion.report(request.context, request.silent, status);
            }
        }
    }

    fn start(&mut self) -> Result<(), Fault> {
        let (call, block, input, output) = match (self.joining, self.requests.front()) {
            (Some(_), _) => (
                Call::AllGather,
                size_of::<u64>(),
                Arc::as_ptr(&self.own_tag).cast(),
                self.tags.as_mut_ptr().cast(),
            ),
            (None, Some(Request { call, block, input, output, .. })) => {
                let input = match input {
                    Input::At(address) => pointer(*address).cast_const().cast(),
                    Input::Copy(bytes) => bytes.as_ptr(),
                };
                (*call, *block, input, pointer(*output).cast())
            }
            (None, None) => return Ok(()),
        };
        // SAFETY: the memory is the group's or the request's, and stays in place until no transfer is in flight. The machine
        // then has its outcome, or the group is broken and never runs it again. A busy group is not dropped.
        unsafe { self.machine.start(call, block, input, output) }?;
        self.started = true;
        Ok(())
    }

    fn finish_join(&self, joining: Joining, outcome: Result<(), Cause>) {
        if outcome.is_ok() {
            self.contacts.keys().for_each(|rank| self.watch(*rank));
        }
        if let Some(events) = &self.companion.events {
            events.report_join(joining.handle, joining.context, outcome.map_err(|(fault, _)| fault));
        }
    }

    fn cause_of(&self, failure: Failure) -> Cause {
        let (kind, reason, rank) = match failure {
            Failure::Lost(rank) => {
                (ErrorKind::PeerLost, &"a member of the group is lost, or has left it", rank)
            }
            Failure::Mismatch(rank) => (
                ErrorKind::InvalidArgument,
                &"a member is in another collective call, or has other arguments",
                rank,
            ),
        };
        (Fault::new(kind, reason).with_peer(&self.members[rank].address), Some(rank))
    }

    fn context(&self, low: u64) -> u64 {
        u64::from(self.id) << 32 | low
    }

    fn post_transfers(&mut self) {
        while self.broken.is_none()
            && let Some(transfer) = self.blocked.take().or_else(|| self.machine.next_transfer())
        {
            let Transfer { id, rank, stamp, memory } = transfer;
            let is_lost = self.contact(rank);
            let (endpoint, peer, context) =
                (&self.companion.inner, self.members[rank].peer, self.context(id as u64));
            // A join has no watches, so its sends must tell of their own loss.
            let (own_tag, their_tag, level) = match self.requests.front() {
                Some(request) => (*self.own_tag, self.tags[rank], request.level),
                None => (self.join_tag, self.join_tag, CompletionLevel::Delivered),
            };
            let posted = match stamp {
                Some(_) if is_lost => {
                    self.machine.lost(id);
                    continue;
                }
                Some(stamp) => {
                    let options = SendOptions::to(peer).tag(own_tag).data(u64::from(stamp)).level(level);
                    endpoint.send(memory, &options.context(context))
                }
                None => endpoint.recv(memory, &RecvOptions::new().peer(peer).tag(their_tag).context(context)),
            };
            match posted {
                Ok(()) => {
                    self.in_flight.insert(id, rank);
                    // It may have left in good order after its message, which has then been matched.
                    if is_lost {
                        endpoint.cancel(context);
                    }
                }
                Err(refused) if refused.fault.would_block() => {
                    self.blocked = Some(Transfer { id, rank, stamp, memory: refused.memory });
                    return;
                }
                Err(refused) => {
                    self.machine.lost(id);
                    self.lose(rank, refused.fault);
                }
            }
        }
    }

    /// Whether `rank` is lost.
    fn contact(&mut self, rank: usize) -> bool {
        if let Some(is_lost) = self.contacts.get(&rank) {
            return *is_lost;
        }
        self.contacts.insert(rank, false);
        if self.joining.is_none() {
            self.watch(rank);
        }
        false
    }

    fn watch(&self, rank: usize) {
        let from = RecvOptions::new().peer(self.members[rank].peer).tag(self.tags[rank] | FAREWELL);
        // Without it, a loss shows only at `connect_timeout`.
        let _ = self.companion.inner.recv(Memory::empty(), &from.context(self.context(WATCH | rank as u64)));
    }

    fn bid_farewell(&self, rank: usize, news: Failure) {
        let data = match news {
            Failure::Lost(blamed) => blamed as u64,
            Failure::Mismatch(blamed) => blamed as u64 | MISMATCH,
        };
        let to = SendOptions::to(self.members[rank].peer).tag(*self.own_tag | FAREWELL).data(data);
        // One that is refused has a link that is gone, or hears from its other contacts.
        let _ = self.companion.inner.send(Memory::empty(), &to.context(NO_ID.into()));
    }

    /// That fails no call by itself, since the rank may have ended after its part in the last one.
    fn lose(&mut self, rank: usize, fault: Fault) {
        if self.broken.is_some() || self.contacts.insert(rank, true) == Some(true) {
            return;
        }
        for (id, _) in self.in_flight.iter().filter(|(_, other)| **other == rank) {
            self.companion.inner.cancel(self.context(*id as u64));
        }
        // It may be alive, and wait for a message that was lost with the link.
        if fault.kind() != ErrorKind::PeerClosed {
            self.bid_farewell(rank, Failure::Lost(self.rank));
        }
    }

    /// A join goes on after a loss, since nobody watches yet and its own messages carry the news.
    fn leave_if_failed(&mut self) {
        let Some(failure) = self.machine.failure() else { return };
        let goes_on = self.joining.is_some() && self.machine.outcome().is_none();
        if !goes_on || matches!(failure, Failure::Mismatch(_)) {
            self.leave(self.cause_of(failure), failure);
        }
    }

    /// Leaves for a reason of this member's own.
    fn give_up(&mut self, fault: Fault) {
        self.leave((fault, None), Failure::Lost(self.rank));
    }

    fn leave(&mut self, cause: Cause, news: Failure) {
        if self.broken.is_some() {
            return;
        }
        self.broken = Some(cause);
        self.blocked = None;
        self.in_flight.keys().for_each(|id| _ = self.companion.inner.cancel(self.context(*id as u64)));
        let standing = self.contacts.iter().filter(|(_, is_lost)| !**is_lost);
        standing.for_each(|(rank, _)| self.bid_farewell(*rank, news));
    }

    /// It can be dropped once it is not busy.
    pub(super) fn close(&mut self) {
        if self.is_busy() {
            self.give_up(CLOSED);
        }
        for (rank, _) in std::mem::take(&mut self.contacts) {
            self.companion.inner.cancel(self.context(WATCH | rank as u64));
        }
    }

    pub(super) fn complete(&mut self, done: &Completion) {
        let id = (done.context & (WATCH - 1)) as usize;
        if done.context & WATCH != 0 {
            return self.end_watch(id, done);
        }
        let Some(rank) = self.in_flight.remove(&id) else { return };
        match done.status {
            Ok(()) if done.operation == Operation::Send => self.machine.sent(),
            Err(fault) if done.operation == Operation::Send || fault.kind() != ErrorKind::Truncated => {
                self.machine.lost(id);
                self.lose(rank, fault);
            }
            _ => self.machine.received(id, done.data.unwrap_or(0) as u32, done.len + done.lost),
        }
    }

    fn end_watch(&mut self, rank: usize, done: &Completion) {
        match done.status {
            // Only closing cancels one.
            Err(fault) if fault.kind() == ErrorKind::Cancelled => {}
            Err(fault) => self.lose(rank, fault),
            Ok(()) => {
                let data = done.data.unwrap_or(0);
                let blamed = Some(data as u32 as usize).filter(|it| *it < self.members.len()).unwrap_or(rank);
                let news =
                    if data & MISMATCH == 0 { Failure::Lost(blamed) } else { Failure::Mismatch(blamed) };
                self.leave(self.cause_of(news), news);
            }
        }
    }
}
