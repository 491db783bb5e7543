//! Each group's collective calls, which run one after another as their transfers end.

use std::collections::VecDeque;
use std::sync::Arc;

use ferrofab::{Error, ErrorKind, Fault, Memory, Post, RecvOptions, SendOptions};
use ferrofab_collective::{Call, Collective, Failure, Transfer};

use super::directory::Members;
use super::notice::{self, Notice};
use super::operations::{Operations, Owner, Party, Transferred};
use super::table::{Key, Table};
use super::tags;

/// How many notices are kept for groups that this rank may be about to open.
const EARLY_NOTICES: usize = 64;

/// A call and its memory, whose lengths have been checked against each other.
pub struct Arguments {
    call: Call,
    block: usize,
    /// Without one, the output is the input too.
    input: Option<Memory>,
    output: Memory,
}

impl Arguments {
    /// Memory that the call does not use on this rank may have any length.
    #[inline]
    pub fn new(
        call: Call,
        block: usize,
        (input, output): (Option<Memory>, Memory),
        (rank, size): (usize, usize),
    ) -> Result<Self, Error> {
        let (inputs, outputs) = call.blocks(rank, size);
        for (what, memory, blocks) in
            [("input", input.as_ref().unwrap_or(&output), inputs), ("output", &output, outputs)]
        {
            if blocks > 0 && block.checked_mul(blocks) != Some(memory.len()) {
                return Err(wrong_length(what, memory.len(), blocks, block));
            }
            assert!(memory.is_contiguous());
        }
        assert!(output.is_writable());
        assert!(input.is_some() || inputs == 0 || matches!(call, Call::Reduce { .. } | Call::Allreduce(_)));
        Ok(Self { call, block, input, output })
    }
}

#[cold]
fn wrong_length(what: &str, len: usize, blocks: usize, block: usize) -> Error {
    let why = format!("the {what} has {len} bytes, and must have {block} for each of {blocks} ranks");
    Error::new(ErrorKind::InvalidArgument, why)
}

struct Group {
    number: u32,
    rank: usize,
    members: Arc<Members>,
    collective: Collective,
    /// The first is under way if `running`.
    queue: VecDeque<(Key, Arguments)>,
    running: bool,
    /// The number of the last call to start.
    calls: u64,
    /// The earliest failure that is known.
    notice: Option<Notice>,
    /// The first transfer that failed here, and with which rank.
    cause: Option<(usize, Fault)>,
    /// The program has no handle left.
    dropped: bool,
}

#[derive(Default)]
pub struct Calls {
    groups: Table<Group>,
    early: VecDeque<Notice>,
    /// Those that have not ended, in all groups.
    pending: usize,
}

impl Calls {
    /// Posts the receive for the next notice.
    pub fn listen(operations: &mut Operations) -> Result<(), Fault> {
        let receive = |_, context| {
            Post::Recv(
                Vec::with_capacity(notice::LEN).into(),
                RecvOptions::new().tag(tags::NOTICE).context(context),
            )
        };
        operations.post(Owner::Notices, Party::None, receive).map(drop)
    }

    /// `hosts` has the host of each of the job's ranks.
    pub fn open(
        &mut self,
        operations: &mut Operations,
        (number, rank): (u32, usize),
        members: Arc<Members>,
        hosts: &[u32],
    ) -> Key {
        let key = self.groups.insert(Group {
            collective: Collective::new(rank, (0..members.size()).map(|rank| hosts[members.in_job(rank)])),
            number,
            rank,
            members,
            queue: VecDeque::new(),
            running: false,
            calls: 0,
            notice: None,
            cause: None,
            dropped: false,
        });
        for notice in std::mem::take(&mut self.early) {
            self.hear(operations, notice);
        }
        key
    }

    /// The group goes once its calls have ended.
    pub fn close(&mut self, operations: &mut Operations, key: Key) {
        self.groups.get_mut(key).into_iter().for_each(|group| group.dropped = true);
        self.run(operations, key);
    }

    pub fn is_idle(&self) -> bool {
        self.pending == 0
    }

    pub fn failed_rank(&self, key: Key) -> Option<usize> {
        self.groups.get(key)?.notice.map(Notice::culprit)
    }

    /// The result has the output. Raw memory must be valid until then.
    #[inline]
    pub fn start(&mut self, operations: &mut Operations, key: Key, arguments: Arguments) -> Key {
        let result = operations.reserve();
        self.groups.get_mut(key).expect("a handle keeps its group").queue.push_back((result, arguments));
        self.pending += 1;
        self.run(operations, key);
        self.advance(operations);
        result
    }

    /// Acts on the transfers that have ended, and on notices.
    #[inline]
    pub fn advance(&mut self, operations: &mut Operations) {
        loop {
            if let Some(Transferred { group: key, id, rank, outcome }) = operations.next_transfer() {
                let group = self.groups.get_mut(key).expect("a group outlives its transfers");
                match outcome {
                    Ok(None) => group.collective.sent(),
                    Ok(Some((stamp, len))) => group.collective.received(id, stamp, len),
                    Err(fault) => group.lose(id, rank, fault),
                }
                self.run(operations, key);
            } else if let Some(ended) = operations.next_notice() {
                if !ended.status.is_err_and(|error| error.kind() == ErrorKind::Cancelled) {
                    // It is refused only once the job has ended.
                    let _ = Self::listen(operations);
                }
                ended.memory.as_slice().and_then(Notice::from_bytes).inspect(|it| self.hear(operations, *it));
            } else {
                return;
            }
        }
    }

    #[cold]
    fn hear(&mut self, operations: &mut Operations, notice: Notice) {
        let Some((key, _)) = self.groups.iter().find(|(_, group)| group.number == notice.group) else {
            self.early.truncate(EARLY_NOTICES - 1);
            return self.early.push_front(notice);
        };
        let group = self.groups.get_mut(key).filter(|group| notice.culprit() < group.members.size());
        group.into_iter().for_each(|group| group.fail(operations, key, notice));
        self.run(operations, key);
    }

    #[inline]
    fn run(&mut self, operations: &mut Operations, key: Key) {
        let Some(group) = self.groups.get_mut(key) else { return };
        while !group.queue.is_empty() {
            let Some(status) = group.step(operations, key) else { return };
            group.running = false;
            if let Some((result, arguments)) = group.queue.pop_front() {
                operations.finish(result, status, arguments.output);
                self.pending -= 1;
            }
        }
        if group.dropped {
            self.groups.remove(key);
        }
    }
}

impl Group {
    /// Takes the first call as far as it can go.
    #[inline]
    fn step(&mut self, operations: &mut Operations, key: Key) -> Option<Result<(), Error>> {
        if !self.running {
            if let Some(notice) = self.notice.filter(|notice| notice.from_call <= self.calls + 1) {
                return Some(Err(self.explain(notice)));
            }
            let (_, Arguments { call, block, input, output }) = self.queue.front()?;
            let input = input.as_ref().unwrap_or(output).as_ptr();
            #[allow(unsafe_code)]
            // SAFETY: `Arguments` has checked the lengths, and two memories do not overlap unless both are only read.
            // They stay in the queue until the outcome, and `Operations` reports each transfer once it has ended.
            let started = unsafe { self.collective.start(*call, *block, input, output.as_ptr()) };
            if let Err(fault) = started {
                return Some(Err(fault.into()));
            }
            self.running = true;
            self.calls += 1;
        }
        while let Some(Transfer { id, rank, stamp, memory }) = self.collective.next_transfer() {
            let (owner, rank) = (Owner::Call { group: key, id }, self.members.in_job(rank));
            let tag = tags::collective(self.number, stamp.unwrap_or(0));
            let posted = match stamp {
                Some(_) => operations.post(owner, Party::To(rank), |peer, context| {
                    Post::Send(memory, SendOptions::to(peer).tag(tag).context(context))
                }),
                None => operations.post(owner, Party::From(rank), |peer, context| {
                    Post::Recv(
                        memory,
                        RecvOptions::new().peer(peer).tag(tag).ignore(tags::LOW).context(context),
                    )
                }),
            };
            if let Err(fault) = posted {
                self.lose(id, Some(rank), fault);
            }
        }
        if let Some(failure) = self.collective.failure() {
            // A call that has lost a rank still runs to its end everywhere.
            let from_call = self.calls + u64::from(matches!(failure, Failure::Lost(_)));
            let notice = Notice { group: self.number, from_call, failure };
            self.fail(operations, key, notice);
            return self.collective.outcome().map(|_| Err(self.explain(self.notice.unwrap_or(notice))));
        }
        self.collective.outcome().map(|_| Ok(()))
    }

    #[cold]
    fn lose(&mut self, id: usize, job_rank: Option<usize>, fault: Fault) {
        self.collective.lost(id);
        self.cause =
            self.cause.or(job_rank.and_then(|rank| self.members.in_group(rank)).map(|rank| (rank, fault)));
    }

    /// Passes the notice on if it is news, and gives up the call under way if it concerns that.
    #[cold]
    fn fail(&mut self, operations: &mut Operations, key: Key, notice: Notice) {
        if self.notice.is_some_and(|known| known.from_call <= notice.from_call) {
            return;
        }
        self.notice = Some(notice);
        // Founding is one call, in a group whose number is used again.
        let size = if self.number == tags::FOUNDING { 1 } else { self.members.size() };
        for distance in (0..size.next_power_of_two().ilog2()).map(|bit| 1 << bit) {
            let listener = self.members.in_job((self.rank + size - distance) % size);
            operations.tell(listener, tags::NOTICE, &notice.to_bytes());
        }
        if self.running && notice.from_call <= self.calls {
            self.collective.abandon(notice.failure);
            operations.cancel_transfers(key);
        }
    }

    #[cold]
    fn explain(&self, notice: Notice) -> Error {
        match self.cause {
            Some((rank, fault))
                if notice.failure == Failure::Lost(rank) && fault.kind() != ErrorKind::Cancelled =>
            {
                Error::new(fault.kind(), format!("rank {rank} has failed: {}", Error::from(fault).message()))
            }
            _ => notice.error(),
        }
    }
}
