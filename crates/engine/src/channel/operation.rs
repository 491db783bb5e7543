//! A send, an RMA or an atomic that could not complete during its post, and the phases that it goes through.

use std::ops::Range;

use ferrofab_core::{ErrorKind, Fault, Memory, Operation, Peer, Registration};

use super::input::Target;
use super::{Common, Step, Turn};
use crate::Transport;
use crate::completions::{Outcome, Outlet};
use crate::deadlines::{Cause, Deadline};
use crate::faults::{PEER_GAVE_UP, violation, would_block};
use crate::limits::{MAX_DEPTH, MAX_GATHERED, MAX_INJECT_BACKLOG, SHORT_RUN};
use crate::link::Ending;
use crate::names::ChannelKey;
use crate::slab::Id;
use crate::stride::Stride;
use crate::wire::{self, Header, Verdict, flag};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Phase {
    /// In the backlog. Nothing of it has left, so it can be withdrawn.
    Waiting,
    /// Its parts are being given to the device.
    OneSided,
    /// Its frames are being written.
    Framing,
    /// Its envelope has gone. It waits for a pull, or a reply in its place.
    Offered,
    /// It has been pulled, or is an unordered write, and is among the streams.
    Streaming,
    /// All is written, and it waits for the peer's reply.
    Unanswered,
    /// All is written, and the transport still holds some.
    Held,
    /// All has left, and the device has parts to finish.
    InDevice,
}

/// What the program hears of an operation.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Report {
    Always,
    Failure,
    /// A failure only. Its caller takes it as sent, so it is never withdrawn, and closing waits for it.
    Inject,
    /// It has heard all that it will. What is left has no memory.
    Nobody,
}

pub(super) struct Op {
    pub(super) operation: Operation,
    pub(super) phase: Phase,
    pub(super) report: Report,
    pub(super) fence: bool,
    pub(super) unordered: bool,
    /// It takes up transmit depth.
    deep: bool,
    /// The first frame, as far as it is known at the post.
    pub(super) header: Header,
    /// Made for this operation alone. Declared before the memory, so that it is dropped first.
    pub(super) registration: Option<Box<Registration>>,
    pub(super) memory: Memory,
    /// A staging buffer with the payload of an inject or an atomic.
    pub(super) copy: Vec<u8>,
    /// The offset in the payload at which that starts. Only the rest of an abandoned frame has one.
    pub(super) copied_from: usize,
    pub(super) len: usize,
    /// The bytes that have been framed or posted; for a read by frames, the bytes that have come.
    pub(super) cursor: usize,
    pub(super) context: u64,
    /// Remote completion data for a write, the kind of an atomic, or the landing that a send streams to.
    pub(super) data: u64,
    /// The remote address and device key, while the operation is to be one-sided.
    pub(super) one_sided: Option<(u64, u64)>,
    pub(super) stride: Option<Stride>,
    /// One-sided parts that the device has not finished.
    pub(super) in_device: u32,
    /// Why one of those failed.
    pub(super) fault: Option<Box<Fault>>,
    /// Its offer lets the peer's device read its memory.
    pub(super) exposed: bool,
    /// Its offer lets a peer on this host fetch from its memory.
    pub(super) lent: bool,
    pub(super) deadline: Option<Id<Deadline>>,
    /// Why it has only until that to end by itself.
    pub(super) warned: Option<Cause>,
    peer: Option<Peer>,
    pub(super) channel: ChannelKey,
}

/// What the phases of a channel's operations add up to.
#[derive(Clone, Copy, Default)]
pub(super) struct Totals {
    pub(super) waiting: usize,
    /// The writes and atomics that the peer's engine has yet to apply.
    pub(super) unapplied: usize,
    /// What the injects weigh whose payload the transport does not have yet.
    pub(super) inject_bytes: usize,
}

impl Totals {
    #[inline(always)]
    fn change(&mut self, op: &Op, by: fn(usize, usize) -> usize) {
        let framed = matches!(op.phase, Phase::Framing | Phase::Unanswered);
        let unapplied = framed && matches!(op.operation, Operation::Write | Operation::Atomic);
        self.waiting = by(self.waiting, usize::from(op.phase == Phase::Waiting));
        self.unapplied = by(self.unapplied, usize::from(unapplied));
        self.inject_bytes = by(self.inject_bytes, op.inject_weight());
    }
}

impl Op {
    #[inline(always)]
    fn inject_weight(&self) -> usize {
        let unsent = self.report == Report::Inject && !matches!(self.phase, Phase::Unanswered | Phase::Held);
        // Small injects cost more than their bytes.
        if unsent { self.len.max(size_of::<Self>()) } else { 0 }
    }

    /// The extension of a `Write` or a `Read`.
    pub(super) fn extension(&self) -> [u64; 3] {
        [self.len as u64, self.data, self.stride.map_or(0, Stride::to_word)]
    }

    /// The first bytes of `range` to send. Short runs are gathered in `scratch`.
    pub(super) fn payload<'a>(&'a self, range: Range<usize>, scratch: &'a mut Vec<u8>) -> &'a [u8] {
        let offset = range.start;
        if matches!(self.report, Report::Inject | Report::Nobody) || self.operation == Operation::Atomic {
            return self.copy.get(offset - self.copied_from..).unwrap_or_default();
        }
        let segment = self.memory.source(offset);
        if segment.len < range.len().min(SHORT_RUN) {
            scratch.clear();
            // SAFETY: the range is within the contents, which the operation holds.
            unsafe { self.memory.gather(offset, range.len().min(MAX_GATHERED), scratch) };
            return scratch;
        }
        // SAFETY: the operation owns the contents, or the caller of `Memory::raw` keeps them still.
        unsafe { std::slice::from_raw_parts(segment.ptr, segment.len) }
    }

    /// Whether its payload is one range of the program's memory.
    pub(super) fn sends_in_place(&self) -> bool {
        let has_memory =
            matches!(self.report, Report::Always | Report::Failure) && self.operation != Operation::Atomic;
        has_memory && self.memory.is_contiguous()
    }

    /// Whether it brings bytes back into its memory.
    pub(super) fn fetches(&self) -> bool {
        self.operation == Operation::Read
            || (self.operation == Operation::Atomic && self.header.has(flag::FETCH))
    }

    /// Whether a device, ours or the peer's, may touch its memory at any moment.
    pub(super) fn is_with_device(&self) -> bool {
        self.in_device > 0 || (self.exposed && self.phase == Phase::Offered)
    }

    /// Lets go of memory that a device may still reach.
    fn leak(&mut self) {
        std::mem::take(&mut self.memory).leak();
        std::mem::forget(std::mem::take(&mut self.copy));
    }

    fn can_withdraw(&self) -> bool {
        self.phase == Phase::Waiting && self.report != Report::Inject
    }
}

impl Turn<'_> {
    /// Whether a new operation can be taken.
    pub(super) fn make_room(&mut self, report: Report) -> Result<(), Fault> {
        let inject = report == Report::Inject;
        let context = &self.common.transmit_contexts[self.channel.bindings.transmit];
        if (context.free == 0 && !inject) || self.common.work.op_count >= MAX_DEPTH {
            return Err(would_block(&"the transmit context is full"));
        }
        // A channel may queue no more than is left, so however many peers stall, each leaves some to the others.
        let share = if inject { context.depth.div_ceil(2) } else { context.free };
        let Totals { waiting, inject_bytes, .. } = self.channel.totals;
        let reason = if self.channel.allowance.no_messages {
            &"the peer has too many unmatched messages"
        } else if waiting >= share || (inject && inject_bytes >= MAX_INJECT_BACKLOG) {
            &"the link is backed up"
        } else {
            return Ok(());
        };
        self.channel.refused = true;
        Err(would_block(reason).with_peer(self.link.address()))
    }

    /// Makes the channel's newest operation, for the caller to fill in.
    #[inline(always)]
    pub(super) fn adopt(
        &mut self,
        (operation, header): (Operation, Header),
        (len, context): (usize, u64),
        report: Report,
        phase: Phase,
    ) -> (Id<Op>, &mut Op) {
        let channel = &mut *self.channel;
        let deep = report != Report::Inject;
        self.common.transmit_contexts[channel.bindings.transmit].free -= usize::from(deep);
        self.common.work.op_count += 1;
        let (id, op) = self.common.work.ops.push(&mut channel.operations, |weak| Op {
            operation,
            phase,
            report,
            fence: false,
            unordered: false,
            deep,
            header: Header { token: weak.token(), ..header },
            registration: None,
            memory: Memory::empty(),
            copy: Vec::new(),
            copied_from: 0,
            len,
            cursor: 0,
            context,
            data: 0,
            one_sided: None,
            stride: None,
            in_device: 0,
            fault: None,
            exposed: false,
            lent: false,
            deadline: None,
            warned: None,
            peer: channel.peer,
            channel: channel.origin.channel.id(),
        });
        channel.totals.change(op, usize::wrapping_add);
        if self.common.work.indexed {
            self.again().index_op(id);
        }
        (id, self.op(id))
    }

    /// Puts the newest operation in the backlog, and starts it if it can.
    pub(super) fn submit(&mut self, transport: &mut impl Transport, id: Id<Op>, more: bool) {
        if *self.channel.backlog.get_or_insert(id) == id && self.link.is_writable() {
            self.advance_backlog(transport);
        }
        if self.link.is_open() {
            self.end_post(transport, more);
        }
        self.index_if_waiting(id);
    }

    /// Lets `cancel` find an operation that its post could not start.
    pub(super) fn index_if_waiting(&mut self, id: Id<Op>) {
        let work = &mut self.common.work;
        if let Some(op) = work.ops.get(id).filter(|op| op.can_withdraw()) {
            work.waiting.insert((op.context, self.channel.endpoint.number().into()), id);
        }
    }

    /// Takes one step of the first operation in the backlog.
    pub(super) fn advance_backlog(&mut self, transport: &mut impl Transport) -> Step {
        let Some(id) = self.channel.backlog else { return Step::Idle };
        let ops = &self.common.work.ops;
        // An abandoned send may wait for a match that never comes.
        let is_over = |id| matches!(ops[id], Op { report: Report::Nobody, operation: Operation::Send, .. });
        let is_first =
            || ops.starting_at(self.channel.operations.first()).take_while(|other| *other != id).all(is_over);
        match ops[id] {
            Op { fence: true, phase: Phase::Waiting, .. } if !is_first() => Step::Idle,
            Op { operation: Operation::Send, .. } => self.advance_send(transport, id),
            _ => self.advance_request(transport, id),
        }
    }

    pub(super) fn set_phase(&mut self, id: Id<Op>, phase: Phase) {
        let op = &mut self.common.work.ops[id];
        self.channel.totals.change(op, usize::wrapping_sub);
        op.phase = phase;
        self.channel.totals.change(op, usize::wrapping_add);
        self.common.work.waiting.remove(id);
    }

    /// The first operation in the backlog has no more frames to start there.
    pub(super) fn leave_backlog(&mut self, id: Id<Op>) {
        self.channel.backlog = self.common.work.ops.next(id);
    }

    /// The transport has taken all that the operation has to send.
    pub(super) fn written(&mut self, id: Id<Op>) {
        let op = self.op(id);
        let answered = match op.operation {
            Operation::Send => op.header.has(flag::ACK_DELIVERY | flag::ACK_MATCH),
            _ => op.one_sided.is_none(),
        };
        if op.report == Report::Inject {
            self.link.promise(self.link.written());
        }
        self.set_phase(id, if answered { Phase::Unanswered } else { Phase::Held });
        if !answered {
            self.channel.held.push_back((self.link.written(), id));
        }
    }

    /// Completes the operations whose bytes the transport no longer holds. Returns whether there were any.
    pub(super) fn complete_departed(&mut self, transport: &impl Transport) -> bool {
        let departed = self.link.departed(transport);
        let before = self.channel.held.len();
        while let Some(&(position, id)) =
            self.channel.held.front().filter(|(position, _)| *position <= departed)
        {
            self.channel.held.pop_front();
            if self.op(id).report != Report::Nobody {
                self.link.promise(position);
            }
            if self.op(id).in_device > 0 {
                self.set_phase(id, Phase::InDevice);
            } else {
                self.complete(id, Ok(()));
            }
        }
        self.channel.held.len() < before
    }

    /// Gives back the depth of an operation that waits for the peer's program.
    pub(super) fn free_depth(&mut self, id: Id<Op>) {
        let deep = std::mem::take(&mut self.op(id).deep);
        self.common.transmit_contexts[self.channel.bindings.transmit].free += usize::from(deep);
    }

    pub(super) fn free_depth_of_backlog(&mut self) {
        let mut next = self.channel.backlog;
        while let Some(id) = next {
            self.free_depth(id);
            next = self.common.work.ops.next(id);
        }
    }

    /// The operation that a peer's frame names.
    pub(super) fn named_op(&self, token: u32) -> Result<Id<Op>, Fault> {
        let ops = &self.common.work.ops;
        let waits = |op: &Op| {
            op.channel == self.channel.origin.channel.id()
                && matches!(op.phase, Phase::Offered | Phase::Unanswered)
        };
        ops.redeem(token)
            .filter(|id| waits(&ops[*id]))
            .ok_or(violation(&"an answer to an operation that waits for none"))
    }

    pub(super) fn begin_reply(&mut self, header: &Header) -> Result<Target, Fault> {
        let id = self.named_op(header.token)?;
        let op = self.op(id);
        if header.len as usize > if op.fetches() { op.len - op.cursor } else { 0 } {
            return Err(violation(&"a reply with more bytes than were asked for"));
        }
        Ok(Target::Op(id))
    }

    pub(super) fn end_reply(&mut self, id: Id<Op>, header: &Header) -> Result<(), Fault> {
        if !header.has(flag::LAST) {
            return Ok(());
        }
        let op = &self.common.work.ops[id];
        let status = match wire::decode(header.a).ok_or(violation(&"a reply with an unknown verdict"))? {
            Verdict::Done if op.fetches() && op.cursor < op.len => {
                return Err(violation(&"a reply that ends early"));
            }
            Verdict::Done => Ok(()),
            Verdict::BadKey => Err((ErrorKind::BadKey, &"the key is wrong, or its window is closed")),
            Verdict::AccessDenied => {
                Err((ErrorKind::AccessDenied, &"the target's window does not give that right"))
            }
            Verdict::OutOfRange => Err((ErrorKind::OutOfRange, &"the range ends past the target's window")),
            Verdict::DeviceAtomics => Err((
                ErrorKind::AccessDenied,
                &"the window's atomics are the device's, so they need its whole descriptor",
            )),
            Verdict::GivenUp => {
                let fault = op.warned.map_or(PEER_GAVE_UP, Fault::from).with_peer(self.link.address());
                self.complete(id, Err(fault));
                return Ok(());
            }
        };
        self.complete(
            id,
            status.map_err(|(kind, reason)| Fault::new(kind, reason).with_peer(self.link.address())),
        );
        Ok(())
    }

    /// Fails the operations at the end of the backlog. What precedes an inject must still go.
    pub(super) fn withdraw_backlog(&mut self, fault: Fault) {
        while let Some(id) = self.channel.operations.last().filter(|id| self.op(*id).can_withdraw()) {
            self.complete(id, Err(fault));
        }
    }

    /// Fails every operation, once the transport has closed the link.
    pub(super) fn fail_operations(&mut self, ending: Ending) {
        while let Some(id) = self.channel.operations.first() {
            let op = self.op(id);
            if op.in_device > 0 && !ending.quiet {
                op.leak();
            }
            let arrived = op.report == Report::Inject && ending.kept_promises;
            self.complete(id, if arrived { Ok(()) } else { Err(ending.fault) });
        }
    }

    /// Ends an operation that no stream or frame refers to any more.
    pub(super) fn complete(&mut self, id: Id<Op>, status: Result<(), Fault>) {
        if self.channel.backlog == Some(id) {
            self.leave_backlog(id);
        }
        if self.waits_for_operations() {
            self.schedule();
        }
        match self.op(id).report {
            Report::Nobody => self.channel.abandoned -= 1,
            _ => self.report(id, status),
        }
        let Common { work, staging, .. } = self.common;
        let op = &mut work.ops[id];
        self.channel.totals.change(op, usize::wrapping_sub);
        staging.give(std::mem::take(&mut op.copy));
        work.waiting.remove(id);
        work.ops.drop_from(&mut self.channel.operations, id);
        work.op_count -= 1;
    }

    /// Gives the program an operation's completion, with its memory.
    #[inline(always)]
    pub(super) fn report(&mut self, id: Id<Op>, mut status: Result<(), Fault>) {
        self.free_depth(id);
        if !self.channel.borrowed.is_empty() {
            self.channel.borrowed.retain(|(lender, loan)| {
                *lender != id || {
                    loan.recall();
                    false
                }
            });
        }
        let Common { work, completions, .. } = self.common;
        let op = &mut work.ops[id];
        if let Some(fault) = op.fault.take() {
            status = Err(*fault);
        }
        if op.registration.take().is_some_and(|registration| !registration.release()) {
            op.leak();
            status = Err(Fault::new(
                ErrorKind::Device,
                &"the device would not let go of the memory, so it is leaked",
            ));
        }
        if status.is_ok() && op.fetches() {
            // SAFETY: a fetch succeeds only once all of its bytes have come.
            unsafe { op.memory.set_filled(op.len) };
        }
        let bindings = &self.channel.bindings;
        let counter = match op.operation {
            Operation::Send => bindings.sends.counter,
            _ if op.fetches() => bindings.reads,
            _ => bindings.writes,
        };
        let outcome = Outcome {
            status,
            len: status.map_or(0, |()| op.len),
            tag: (op.operation == Operation::Send && op.header.has(flag::TAGGED)).then_some(op.header.a),
            peer: op.peer,
            silent: op.report != Report::Always,
            deadline: op.deadline.take(),
            ..Outcome::of(op.operation, op.context)
        };
        completions.complete(Outlet { counter, ..bindings.sends }, outcome, &mut op.memory);
        self.channel.totals.inject_bytes -= op.inject_weight();
        op.report = Report::Nobody;
        work.under_way.remove(id);
    }
}
