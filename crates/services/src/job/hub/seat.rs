//! This rank's part in one group's collective calls: it posts their transfers, and knows whether the group has failed.
//!
//! A transfer has no key. Its context says which seat and which step it is for.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::sync::Arc;

use ferrofab::{Completion, Error, ErrorKind, Fault, Post, RecvOptions, Result, SendOptions};
use ferrofab_collective::{Call, Collective, Failure, Transfer};

use super::directory::Members;
use super::entries::Party;
use super::notice::{Notice, culprit, error};
use super::operations::{CANCELLED, Operations};
use super::tags;

/// In a context: it is a transfer's. The seat's place follows, and the low half has the step.
const TRANSFER: u64 = 1 << 63;
const RECEIVE: u64 = 1 << 62;

/// The place of the seat whose transfer has this context.
#[inline(always)]
pub fn place_of(context: u64) -> Option<usize> {
    (context & TRANSFER != 0).then_some(((context & !(TRANSFER | RECEIVE)) >> 32) as usize)
}

pub struct Seat {
    place: usize,
    number: u32,
    rank: usize,
    members: Arc<Members>,
    collective: Collective,
    /// The number of the last call to start.
    calls: u64,
    /// The earliest failure that is known.
    notice: Option<Notice>,
    /// The first transfer that failed here, and with which rank.
    cause: Option<(usize, Fault)>,
    /// The rank that a failed call has been blamed on.
    blamed: Cell<Option<usize>>,
}

impl Seat {
    /// `hosts` has the host of each of the job's ranks.
    pub fn new(place: usize, (number, rank): (u32, usize), members: Arc<Members>, hosts: &Hosts) -> Self {
        let of_members = (0..members.size()).map(|rank| hosts.numbers[members.in_job(rank)]);
        let collective = Collective::new(rank, of_members).sharing_memory(hosts.share_memory);
        Self {
            place,
            number,
            rank,
            members,
            collective,
            calls: 0,
            notice: None,
            cause: None,
            blamed: Cell::new(None),
        }
    }

    /// Whether `notice` is about this group. After a founding that failed, other ranks may have used its number otherwise.
    pub fn is_named_by(&self, sender: usize, notice: Notice) -> bool {
        let has_list = || self.number != tags::WORLD && notice.group == tags::founding(self.members.digest());
        self.members.in_group(sender).is_some()
            && (notice.group == self.number || (tags::is_founding(notice.group) && has_list()))
    }

    /// This rank and its group, if that is the world.
    pub fn in_world(&self) -> Option<(usize, Arc<Members>)> {
        (self.number == tags::WORLD).then(|| (self.rank, Arc::clone(&self.members)))
    }

    pub fn failed_rank(&self) -> Option<usize> {
        self.blamed.get()
    }

    /// # Safety
    ///
    /// As for [`Collective::start`], until there is an [`outcome`](Self::outcome).
    #[allow(unsafe_code)]
    #[inline(always)]
    pub unsafe fn start(
        &mut self,
        operations: &mut Operations,
        (call, block): (Call, usize),
        input: *const u8,
        output: *mut u8,
    ) -> Result<()> {
        if let Some(notice) = self.notice.as_ref().filter(|notice| notice.from_call <= self.calls + 1) {
            return Err(self.explain(notice.failure));
        }
        // SAFETY: the caller's promise. Each transfer is reported once: as it completes, or leaves the outbox unposted.
        unsafe { self.collective.start(call, block, input, output) }?;
        self.calls += 1;
        self.run(operations);
        Ok(())
    }

    /// How the last call to start has ended.
    #[inline(always)]
    pub fn outcome(&self) -> Option<Result<()>> {
        // A rank that makes no later call is not why this one has failed.
        let first =
            |notice: &Notice| notice.from_call <= self.calls || matches!(notice.failure, Failure::Lost(_));
        let explain =
            |failure| self.explain(self.notice.filter(first).map_or(failure, |notice| notice.failure));
        Some(self.collective.outcome()?.map_err(explain))
    }

    #[inline(always)]
    pub fn complete(&mut self, operations: &mut Operations, done: &Completion) {
        let id = done.context as u32 as usize;
        match &done.status {
            Err(fault) if fault.kind() != ErrorKind::Truncated => self.lose(operations, id, *fault),
            _ if done.context & RECEIVE == 0 => self.collective.sent(),
            _ => self.collective.received(id, done.tag as u32, done.len + done.lost),
        }
        if self.collective.in_flight() == 0 || self.collective.failure().is_some() {
            self.run(operations);
        }
    }

    /// The endpoint has refused a transfer from the backlog.
    pub fn refused(&mut self, operations: &mut Operations, context: u64, fault: Fault) {
        self.lose(operations, context as u32 as usize, fault);
        self.run(operations);
    }

    #[inline(always)]
    fn context(&self, id: usize, receives: bool) -> u64 {
        TRANSFER | if receives { RECEIVE } else { 0 } | (self.place as u64) << 32 | id as u64
    }

    /// Takes the call as far as it can go.
    fn run(&mut self, operations: &mut Operations) {
        while let Some(Transfer { id, rank, stamp, memory }) = self.collective.next_transfer() {
            let (rank, context) = (self.members.in_job(rank), self.context(id, stamp.is_none()));
            let tag = tags::collective(self.number, stamp.unwrap_or(0));
            let outbox = &mut operations.outbox;
            let posted = match stamp {
                Some(_) => outbox.post(Party::To(rank), |peer| {
                    Post::Send(memory, SendOptions::to(peer).tag(tag).context(context))
                }),
                None => outbox.post(Party::From(rank), |peer| {
                    Post::Recv(
                        memory,
                        RecvOptions::new().peer(peer).tag(tag).ignore(tags::LOW).context(context),
                    )
                }),
            };
            match posted {
                Err(fault) => self.lose(operations, id, fault),
                Ok(_) if outbox.directory.has_losses() && outbox.directory.loss(rank).is_some() => {
                    self.cancel(operations, id, Party::From(rank));
                }
                Ok(_) => {}
            }
        }
        if let Some(failure) = self.collective.failure() {
            self.announce(operations, failure);
        }
    }

    /// The call under way has failed here.
    #[cold]
    fn announce(&mut self, operations: &mut Operations, failure: Failure) {
        let is_well = |rank| operations.outbox.directory.loss(self.members.in_job(rank)).is_none();
        let (from_call, failure) = match (failure, self.cause) {
            // This rank could not do its part, so its peer would wait for that.
            (Failure::Lost(_), Some((rank, _))) if is_well(rank) => {
                (self.calls, Failure::Mismatch(self.rank))
            }
            // A call that has lost a rank still runs to its end everywhere.
            (Failure::Lost(_), _) => (self.calls + 1, failure),
            (Failure::Mismatch(_), _) => (self.calls, failure),
        };
        self.hear(operations, Notice { group: self.number, from_call, failure });
    }

    /// No later call can succeed once a member is lost. This rank may never enter one, so the others must not wait for it.
    ///
    /// A rank that has not begun a founding can say nothing in it, so that goes by the losses that the job has `reported`.
    pub fn check_members(&mut self, operations: &mut Operations, reported: &BTreeSet<usize>) {
        let reported = reported.iter().copied().filter(|_| tags::is_founding(self.number));
        let known = operations.outbox.directory.losses().map(|(rank, _)| rank);
        let lost = known.chain(reported).find_map(|rank| self.members.in_group(rank));
        if let Some(rank) = lost {
            self.hear(
                operations,
                Notice { group: self.number, from_call: self.calls + 1, failure: Failure::Lost(rank) },
            );
        }
    }

    /// This rank makes no more calls.
    pub fn leave(&mut self, operations: &mut Operations) {
        let failure = Failure::Mismatch(self.rank);
        self.hear(operations, Notice { group: self.number, from_call: self.calls + 1, failure });
    }

    #[cold]
    fn lose(&mut self, operations: &mut Operations, id: usize, fault: Fault) {
        let (rank, directory) = (self.collective.rank_of(id), &mut operations.outbox.directory);
        // What this rank has given up may time out, though its peer is well.
        if self.notice.is_none_or(|notice| notice.from_call > self.calls) {
            directory.note(self.members.in_job(rank), fault);
        }
        self.cause.get_or_insert((rank, directory.loss(self.members.in_job(rank)).unwrap_or(fault)));
        self.collective.lost(id);
    }

    /// It does nothing to a transfer that has ended.
    #[cold]
    fn cancel(&mut self, operations: &mut Operations, id: usize, party: Party) {
        let context = self.context(id, party.lane().is_none());
        match operations.outbox.withdraw(party, context) {
            true => self.lose(operations, id, CANCELLED),
            false => operations.outbox.cancel(context),
        }
    }

    /// The transfers that may be in flight.
    fn round(&self) -> Vec<(usize, Party)> {
        let party = |rank, sends| if sends { Party::To(rank) } else { Party::From(rank) };
        self.collective
            .round()
            .map(|(id, rank, sends)| (id, party(self.members.in_job(rank), sends)))
            .collect()
    }

    /// Fails the receives that wait for a lost rank, and adds the ranks that the rest wait for.
    pub fn check_receives(&mut self, operations: &mut Operations, awaited: &mut Vec<usize>) {
        for (id, party) in self.round() {
            match party {
                Party::From(rank) if operations.outbox.directory.loss(rank).is_some() => {
                    self.cancel(operations, id, party)
                }
                Party::From(rank) => awaited.push(rank),
                _ => {}
            }
        }
        self.run(operations);
    }

    /// Passes the notice on if it is news, and gives up the call under way if it concerns that.
    #[cold]
    pub fn hear(&mut self, operations: &mut Operations, mut notice: Notice) {
        // The ranks whose founding succeeds go on to the new group's first call, whose number this one may not know.
        if tags::is_founding(self.number) {
            notice.from_call = 1;
        } else if matches!(notice.failure, Failure::Lost(_)) {
            // This rank may never enter its next call now, though the others have.
            notice.from_call = notice.from_call.min(self.calls + 1);
        }
        let is_old = self.notice.is_some_and(|known| known.from_call <= notice.from_call);
        if is_old || culprit(notice.failure) >= self.members.size() {
            return;
        }
        self.notice = Some(notice);
        notice.pass_on(operations, &self.members, self.rank);
        if notice.from_call <= self.calls && self.collective.outcome().is_none() {
            self.collective.abandon(notice.failure);
            self.round().into_iter().for_each(|(id, party)| self.cancel(operations, id, party));
        }
    }

    #[cold]
    fn explain(&self, failure: Failure) -> Error {
        self.blamed.set(self.blamed.get().or(Some(culprit(failure))));
        match self.cause.filter(|(_, fault)| fault.kind() != ErrorKind::Cancelled) {
            Some((_, fault)) if failure == Failure::Mismatch(self.rank) => fault.into(),
            Some((rank, fault)) if failure == Failure::Lost(rank) => {
                Error::new(fault.kind(), format!("rank {rank} has failed: {}", Error::from(fault).message()))
            }
            _ => error(failure),
        }
    }
}

/// Where the job's ranks are. All ranks have the same.
pub struct Hosts {
    /// A number for the host of each rank.
    pub numbers: Vec<u32>,
    /// Whether ranks on one host reach each other through memory.
    pub share_memory: bool,
}
