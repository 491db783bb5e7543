//! The collective calls of every group. Each group runs one at a time, and its awaited calls queue.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;

use ferrofab::{Completion, Error, ErrorKind, Fault, Memory, Post, RecvOptions, Result};
use ferrofab_collective::{Call, Failure};

use super::directory::Members;
use super::entries::{Key, Owner, Party};
use super::notice::{self, Notice};
use super::operations::Operations;
use super::seat::{Hosts, Seat};
use super::tags;

/// How many notices are kept for groups that this rank may be about to open.
const EARLY_NOTICES: usize = 64;

/// Checks the lengths of a call's memory, in bytes. Without an input, the output is that too. What the call does not use on
/// this rank may have any length.
#[inline(always)]
pub fn check_lengths(
    (call, block): (Call, usize),
    (input, output): (Option<usize>, usize),
    (rank, size): (usize, usize),
) -> Result<()> {
    let (inputs, outputs) = call.blocks(rank, size);
    assert!(input.is_some() || inputs == 0 || matches!(call, Call::Reduce { .. } | Call::Allreduce(_)));
    let check = |what, len, blocks| match blocks == 0 || block.checked_mul(blocks) == Some(len) {
        true => Ok(()),
        false => Err(wrong_length(what, len, blocks, block)),
    };
    check("input", input.unwrap_or(output), inputs)?;
    check("output", output, outputs)
}

#[cold]
fn wrong_length(what: &str, len: usize, blocks: usize, block: usize) -> Error {
    let why = format!("the {what} has {len} bytes, and must have {block} for each of {blocks} ranks");
    Error::new(ErrorKind::InvalidArgument, why)
}

/// A call that owns its memory, whose lengths have been checked.
pub struct OwnedCall {
    call: (Call, usize),
    input: Option<Memory>,
    output: Memory,
}

impl OwnedCall {
    pub fn new<T: ferrofab::Pod>(
        call: (Call, usize),
        (input, output): (Option<Vec<T>>, Vec<T>),
        rank_and_size: (usize, usize),
    ) -> Result<Self> {
        let (input, output) = (input.map(Memory::from_vec), Memory::from_vec(output));
        check_lengths(call, (input.as_ref().map(Memory::len), output.len()), rank_and_size)?;
        Ok(Self { call, input, output })
    }
}

/// Whose call a seat has.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Turn {
    Nobody,
    /// A thread that waits for it, and has not taken the outcome yet.
    Thread,
    /// The first in the queue.
    Queue,
}

struct Group {
    seat: Seat,
    turn: Turn,
    queue: VecDeque<(Key, OwnedCall)>,
    /// The program has no handle left.
    dropped: bool,
}

/// A group's *place* names it here, for as long as it has a handle or a call.
#[derive(Default)]
pub struct Calls {
    groups: Vec<Option<Group>>,
    /// Each with its sender.
    early: VecDeque<(usize, Notice)>,
    /// The ranks that any rank is known to have lost.
    reported: BTreeSet<usize>,
    /// The calls in all the queues.
    queued: usize,
    /// The program has called `finish`.
    finishing: bool,
}

impl Calls {
    /// Posts the receive for the next notice. Nothing else is untagged, so no other message has to pass it.
    pub fn listen(operations: &mut Operations) -> Result<(), Fault> {
        let receive = |_, context| {
            Post::Recv(Vec::with_capacity(notice::LEN).into(), RecvOptions::new().context(context))
        };
        operations.post(Owner::Notices, Party::Any, receive).map(drop)
    }

    #[inline(always)]
    fn group(&mut self, place: usize) -> &mut Group {
        self.groups[place].as_mut().expect("a group outlives its handles and its transfers")
    }

    /// Gives the place.
    pub fn open(
        &mut self,
        operations: &mut Operations,
        number_and_rank: (u32, usize),
        members: Arc<Members>,
        hosts: &Hosts,
    ) -> usize {
        let place = self.groups.iter().position(Option::is_none).unwrap_or(self.groups.len());
        self.groups.resize_with(self.groups.len().max(place + 1), || None);
        let seat = Seat::new(place, number_and_rank, members, hosts);
        self.groups[place] = Some(Group { seat, turn: Turn::Nobody, queue: VecDeque::new(), dropped: false });
        for (sender, notice) in std::mem::take(&mut self.early) {
            self.hear(operations, sender, notice);
        }
        place
    }

    /// The group goes once its calls have ended.
    pub fn close(&mut self, operations: &mut Operations, place: usize) {
        self.group(place).dropped = true;
        self.group(place).seat.check_members(operations, &BTreeSet::new());
        self.run_queue(operations, place);
    }

    /// The program makes no more calls. Gives a rank that is known to be lost.
    pub fn finish(&mut self, operations: &Operations) -> Option<usize> {
        self.finishing = true;
        operations
            .outbox
            .directory
            .losses()
            .map(|(rank, _)| rank)
            .chain(self.reported.first().copied())
            .next()
    }

    /// Passes the loss of `rank` round the job if it is news. Once the job is finishing, ranks leave in good order.
    fn report(&mut self, operations: &mut Operations, rank: usize) {
        let world = self.groups.iter().flatten().find_map(|group| group.seat.in_world());
        if let Some((own, members)) = world.filter(|(_, members)| rank < members.size() && !self.finishing)
            && self.reported.insert(rank)
        {
            Notice { group: tags::JOB, from_call: 0, failure: Failure::Lost(rank) }
                .pass_on(operations, &members, own);
        }
    }

    pub fn is_any_queued(&self) -> bool {
        self.queued > 0
    }

    pub fn failed_rank(&mut self, place: usize) -> Option<usize> {
        self.group(place).seat.failed_rank()
    }

    /// The seat, unless it has a call. The caller starts one, and then [waits for it](Self::wait_for).
    #[inline(always)]
    pub fn free_seat(&mut self, place: usize) -> Option<&mut Seat> {
        Some(self.group(place)).filter(|group| group.turn == Turn::Nobody).map(|group| &mut group.seat)
    }

    /// Takes the outcome of a thread's call once it has one, and keeps the seat for it until then.
    #[inline(always)]
    pub fn wait_for(&mut self, operations: &mut Operations, place: usize) -> Option<Result<()>> {
        let group = self.group(place);
        group.turn = Turn::Thread;
        let outcome = group.seat.outcome()?;
        group.turn = Turn::Nobody;
        if !group.queue.is_empty() {
            self.run_queue(operations, place);
        }
        Some(outcome)
    }

    /// The result of the key has the output.
    pub fn enqueue(&mut self, operations: &mut Operations, place: usize, call: OwnedCall) -> Key {
        let key = operations.reserve();
        self.group(place).queue.push_back((key, call));
        self.queued += 1;
        self.run_queue(operations, place);
        key
    }

    #[inline(never)]
    fn run_queue(&mut self, operations: &mut Operations, place: usize) {
        let Some(group) = self.groups[place].as_mut().filter(|group| group.turn != Turn::Thread) else {
            return;
        };
        while let Some((_, OwnedCall { call, input, output })) = group.queue.front() {
            let mut refusal = None;
            if std::mem::replace(&mut group.turn, Turn::Queue) == Turn::Nobody {
                let input = input.as_ref().unwrap_or(output).as_ptr();
                #[allow(unsafe_code)]
                // SAFETY: these are vectors of the checked lengths, and stay in the queue until the outcome.
                let started = unsafe { group.seat.start(operations, *call, input, output.as_ptr()) };
                refusal = started.err();
            }
            let Some(status) = refusal.map(Err).or_else(|| group.seat.outcome()) else { return };
            group.turn = Turn::Nobody;
            if let Some((key, call)) = group.queue.pop_front() {
                self.queued -= 1;
                operations.finish(key, status, call.output);
            }
        }
        if group.dropped {
            self.groups[place] = None;
        }
    }

    /// A transfer of the group at `place` has completed.
    #[inline(always)]
    pub fn complete(&mut self, operations: &mut Operations, place: usize, done: &Completion) {
        let group = self.group(place);
        group.seat.complete(operations, done);
        if group.turn == Turn::Queue {
            self.run_queue(operations, place);
        }
    }

    pub fn refused(&mut self, operations: &mut Operations, place: usize, context: u64, fault: Fault) {
        self.group(place).seat.refused(operations, context, fault);
        self.run_queue(operations, place);
    }

    /// Fails the receives that wait for a lost rank, and adds the ranks that the rest wait for.
    pub fn check_receives(&mut self, operations: &mut Operations, awaited: &mut Vec<usize>) {
        let lost = Vec::from_iter(operations.outbox.directory.losses().map(|(rank, _)| rank));
        lost.into_iter().for_each(|rank| self.report(operations, rank));
        for place in 0..self.groups.len() {
            let Some(Group { seat, turn, .. }) = &mut self.groups[place] else { continue };
            if *turn != Turn::Nobody {
                seat.check_receives(operations, awaited);
            }
            seat.check_members(operations, &self.reported);
            if self.finishing && *turn == Turn::Nobody {
                seat.leave(operations);
            }
            self.run_queue(operations, place);
        }
    }

    /// The receive for a notice has ended. A probe is an empty one.
    #[cold]
    pub fn take_notice(&mut self, operations: &mut Operations, key: Key) {
        let sender = operations.ended(key).and_then(|entry| entry.party.rank());
        let Some(received) = operations.take(key) else { return };
        if !received.as_ref().is_err_and(|error| error.kind() == ErrorKind::Cancelled) {
            // It is refused only once the job has ended.
            let _ = Self::listen(operations);
        }
        let notice = received.ok().as_ref().and_then(Memory::as_slice).and_then(Notice::from_bytes);
        match sender.zip(notice) {
            Some((_, Notice { group: tags::JOB, failure, .. })) => {
                self.report(operations, notice::culprit(failure))
            }
            Some((sender, notice)) => self.hear(operations, sender, notice),
            None => {}
        }
    }

    fn hear(&mut self, operations: &mut Operations, sender: usize, notice: Notice) {
        let mut is_heard = false;
        for place in 0..self.groups.len() {
            if let Some(group) =
                self.groups[place].as_mut().filter(|group| group.seat.is_named_by(sender, notice))
            {
                group.seat.hear(operations, notice);
                self.run_queue(operations, place);
                is_heard = true;
            }
        }
        // An older group may have the same list as the one that is meant.
        if (!is_heard || tags::is_founding(notice.group)) && !self.early.contains(&(sender, notice)) {
            self.early.truncate(EARLY_NOTICES - 1);
            self.early.push_front((sender, notice));
        }
    }
}
