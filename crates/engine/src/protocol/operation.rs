//! An operation that could not complete during its post: a send, an RMA or an atomic.

use ferrofab_core::{Completion, ErrorKind, Fault, Memory, Operation, Peer, Registration};

use super::input::Target;
use super::link::Stage;
use super::output::Step;
use super::{Amount, CANCELLED, Endpoint, Link, Remote, State, violation, would_block};
use crate::Transport;
use crate::limits::{MAX_DEPTH, MAX_INJECT_BACKLOG, MAX_MESSAGE, MAX_PARTS};
use crate::slab::Id;
use crate::wire::{self, Header, Kind, Verdict, flag};

/// The depth budget of one endpoint, or of several.
pub(crate) struct TransmitContext {
    pub(super) free: usize,
    depth: usize,
    pub(super) shared: bool,
}

impl TransmitContext {
    pub(crate) fn new(depth: usize, shared: bool) -> Self {
        Self { free: depth, depth, shared }
    }
}

/// The answer that an operation waits for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Awaits {
    Nothing,
    /// A pull, or a reply in its place.
    Pull,
    Reply,
}

/// It completes once nothing refers to it any more: see [`State::settle`].
pub(super) struct Op {
    pub(super) operation: Operation,
    /// The first frame, as far as it is known at the post.
    pub(super) header: Header,
    /// Made for this operation alone. Declared before the memory, so that it is dropped first.
    pub(super) registration: Option<Box<Registration>>,
    pub(super) memory: Memory,
    /// A staging buffer with the payload of an inject or an atomic.
    pub(super) copy: Vec<u8>,
    pub(super) len: usize,
    /// The bytes that have been framed or posted; for a read by frames, the bytes that have come.
    pub(super) cursor: usize,
    pub(super) context: u64,
    /// Remote completion data for a write.
    pub(super) data: u64,
    /// The remote address and device key, while the operation is to be one-sided.
    pub(super) one_sided: Option<(u64, u64)>,
    pub(super) fault: Option<Box<Fault>>,
    pub(super) peer: Option<Peer>,
    pub(super) link: Id<Link>,
    number: u64,
    pub(super) awaits: Awaits,
    /// One-sided parts that the device has not finished.
    pub(super) in_device: u32,
    /// It is in the backlog or in a stream.
    pub(super) queued: bool,
    /// It is in the link's `staged`.
    pub(super) staged: bool,
    pub(super) started: bool,
    /// Its request has gone as a frame.
    pub(super) framed: bool,
    /// It is in the link's `unapplied`.
    pub(super) unapplied: bool,
    /// It takes up transmit depth.
    deep: bool,
    pub(super) inject: bool,
    /// It is in the link's `unsent_injects`.
    unsent: bool,
    pub(super) silent: bool,
    pub(super) fence: bool,
}

impl Op {
    pub(super) fn new(
        operation: Operation,
        header: Header,
        memory: Memory,
        len: usize,
        link: Id<Link>,
    ) -> Self {
        Self {
            operation,
            header,
            memory,
            copy: Vec::new(),
            len,
            cursor: 0,
            context: 0,
            data: 0,
            one_sided: None,
            registration: None,
            fault: None,
            peer: None,
            link,
            number: 0,
            awaits: Awaits::Nothing,
            in_device: 0,
            queued: true,
            staged: false,
            started: false,
            framed: false,
            unapplied: false,
            deep: false,
            inject: false,
            unsent: false,
            silent: false,
            fence: false,
        }
    }

    /// The next contiguous bytes to send.
    pub(super) fn payload(&self, offset: usize) -> &[u8] {
        if self.inject || self.operation == Operation::Atomic {
            return self.copy.get(offset..).unwrap_or_default();
        }
        let segment = self.memory.source(offset);
        // SAFETY: the operation owns the contents, or the caller of `Memory::raw` keeps them still.
        unsafe { std::slice::from_raw_parts(segment.ptr, segment.len) }
    }

    /// Whether it brings bytes back into its memory.
    pub(super) fn fetches(&self) -> bool {
        self.operation == Operation::Read
            || (self.operation == Operation::Atomic && self.header.has(flag::FETCH))
    }

    pub(super) fn can_withdraw(&self) -> bool {
        !self.started && !self.inject
    }

    /// Small injects cost more than their bytes.
    fn inject_weight(&self) -> usize {
        if self.inject { self.len.max(size_of::<Self>()) } else { 0 }
    }
}

/// Checks what every post asks of its memory.
pub(super) fn check_memory(memory: &Memory, len: usize) -> Result<(), Fault> {
    if len > MAX_MESSAGE {
        return Err(Fault::new(ErrorKind::TooLarge, &"the length is more than max_message"));
    }
    if memory.parts().len() > MAX_PARTS {
        return Err(Fault::new(ErrorKind::TooLarge, &"the list has more parts than max_parts"));
    }
    Ok(())
}

impl State {
    /// The link that will take a new operation, if there is room for one.
    pub(super) fn make_room<T: Transport>(
        &mut self,
        transport: &mut T,
        endpoint: Id<Endpoint>,
        peer: Option<Peer>,
        inject: bool,
    ) -> Result<Id<Link>, Fault> {
        let remote = self.target(endpoint, peer)?;
        if inject {
            self.await_link(transport, remote)?;
        }
        let context = &self.transmit_contexts[self.endpoints[endpoint].bindings().transmit];
        if (context.free == 0 && !inject) || self.ops.len() >= MAX_DEPTH {
            return Err(would_block(&"the transmit context is full"));
        }
        // A link may queue no more than is left, so however many peers stall, each leaves some to the others.
        let share = if inject { context.depth.div_ceil(2) } else { context.free };
        let id = self.link_to(remote);
        let link = &mut self.links[id];
        let reason = if link.allowance.no_messages {
            &"the peer has too many unmatched messages"
        } else if link.output.backlog.len() >= share
            || (inject && link.output.inject_bytes >= MAX_INJECT_BACKLOG)
        {
            &"the link is backed up"
        } else {
            return Ok(id);
        };
        link.output.refused = true;
        Err(would_block(reason).with_peer(&link.address))
    }

    /// An inject has no completion to fail in, so it is not accepted before there is a link.
    fn await_link<T: Transport>(&mut self, transport: &mut T, remote: Id<Remote>) -> Result<(), Fault> {
        if self.remotes[remote].link.is_some_and(|id| self.links[id].stage == Stage::Established) {
            return Ok(());
        }
        if let Some(fault) = self.remotes[remote].dial_fault.take() {
            return Err(fault);
        }
        self.remotes[remote].inject_waits = true;
        self.link_to(remote);
        self.serve(transport);
        Err(would_block(&"the link is being made"))
    }

    /// Takes charge of an operation. The caller puts it in a queue.
    pub(super) fn adopt(&mut self, mut op: Op) -> Id<Op> {
        self.ops_posted += 1;
        let link = &mut self.links[op.link];
        (op.number, op.deep, op.peer) = (self.ops_posted, !op.inject, self.remotes[link.remote()].peer);
        op.unsent = op.inject;
        link.output.unsent_injects += usize::from(op.unsent);
        link.output.inject_bytes += op.inject_weight();
        self.transmit_contexts[link.bindings().transmit].free -= usize::from(op.deep);
        let id = self.ops.insert(op);
        self.ops[id].header.token = self.ops.token(id);
        id
    }

    /// Queues an operation, and starts it if it can.
    pub(super) fn submit<T: Transport>(&mut self, transport: &mut T, op: Op, more: bool) {
        let (id, reports) = (op.link, !op.silent);
        let op = self.adopt(op);
        let link = &mut self.links[id];
        link.output.backlog.push_back(op);
        link.express_below = 0;
        let established = link.stage == Stage::Established;
        if established && link.output.backlog.len() > 1 {
            return;
        }
        self.mark_busy(id);
        if !established {
            return self.serve(transport);
        }
        self.pump(transport, id);
        if !self.links[id].output.may_hold_back(self.epoch, more, reports) {
            self.flush_link(transport, id);
        }
    }

    /// Takes one step of the first operation in the backlog.
    pub(super) fn advance_backlog<T: Transport>(&mut self, transport: &mut T, id: Id<Link>) -> Step {
        let output = &self.links[id].output;
        let Some(&op) = output.backlog.front() else { return Step::Idle };
        match &self.ops[op] {
            Op { fence: true, started: false, .. } if output.started > 0 => Step::Idle,
            Op { operation: Operation::Send, .. } => self.advance_send(transport, id, op),
            Op { one_sided: Some(_), .. } => self.advance_one_sided(transport, id, op),
            _ => self.advance_request(transport, id, op),
        }
    }

    /// Whether the link has credit for `cost`. If not, it asks for some, and the step says how that went.
    pub(super) fn afford<T: Transport>(
        &mut self,
        transport: &mut T,
        id: Id<Link>,
        cost: Amount,
    ) -> Result<(), Step> {
        let allowance = &self.links[id].allowance;
        if allowance.left.covers(cost) {
            return Ok(());
        } else if allowance.asked || allowance.no_messages {
            return Err(Step::Idle);
        }
        let step =
            self.write_bare(transport, id, Header::new(Kind::Starved, 0, 0, cost.bytes as u64, 0).into());
        self.links[id].allowance.asked = step == Step::Advanced;
        self.tally.credit_stalls += u64::from(step == Step::Advanced);
        Err(step)
    }

    /// The operation's first frame or one-sided part has gone, for `cost`.
    pub(super) fn start(&mut self, op: Id<Op>, cost: Amount) {
        let link = &mut self.links[self.ops[op].link];
        link.allowance.left = link.allowance.left - cost;
        link.output.started += usize::from(!std::mem::replace(&mut self.ops[op].started, true));
    }

    /// The first operation in the backlog has nothing more to write there.
    pub(super) fn leave_backlog(&mut self, id: Id<Link>) -> Step {
        if let Some(op) = self.links[id].output.backlog.pop_front() {
            self.written(op);
        }
        Step::Advanced
    }

    /// The transport has taken all that the operation has to send for now.
    pub(super) fn written(&mut self, id: Id<Op>) {
        let op = &mut self.ops[id];
        let output = &mut self.links[op.link].output;
        op.queued = false;
        if op.unsent && op.awaits == Awaits::Reply {
            (op.unsent, output.promised) = (false, output.written);
            output.unsent_injects -= 1;
        }
        if op.awaits == Awaits::Nothing && !op.staged {
            output.staged.push_back((output.written, id));
            op.staged = true;
        }
    }

    /// Gives back the depth of an operation that waits for the peer's program.
    pub(super) fn park(&mut self, id: Id<Op>) {
        let op = &mut self.ops[id];
        if std::mem::take(&mut op.deep) {
            self.transmit_contexts[self.links[op.link].bindings().transmit].free += 1;
        }
    }

    pub(super) fn park_backlog(&mut self, id: Id<Link>) {
        self.links[id].express_below = 0;
        for index in 0..self.links[id].output.backlog.len() {
            self.park(self.links[id].output.backlog[index]);
        }
    }

    /// The link's operation that a peer's frame names.
    pub(super) fn named_op(&self, id: Id<Link>, token: u32) -> Result<Id<Op>, Fault> {
        let op = self
            .ops
            .redeem(token)
            .filter(|op| self.ops[*op].link == id && self.ops[*op].awaits != Awaits::Nothing);
        op.ok_or(violation(&"an answer to an operation that waits for none"))
    }

    pub(super) fn begin_reply(&mut self, id: Id<Link>, header: &Header) -> Result<Target, Fault> {
        let op = self.named_op(id, header.token)?;
        let room = if self.ops[op].fetches() { self.ops[op].len - self.ops[op].cursor } else { 0 };
        if header.len as usize > room {
            return Err(violation(&"a reply with more bytes than were asked for"));
        }
        Ok(Target::Op(op))
    }

    pub(super) fn end_reply(&mut self, id: Id<Op>, header: &Header) -> Result<(), Fault> {
        if !header.has(flag::LAST) {
            return Ok(());
        }
        let op = &mut self.ops[id];
        let refusal = match wire::decode(header.a).ok_or(violation(&"a reply with an unknown verdict"))? {
            Verdict::Done if op.fetches() && op.cursor < op.len => {
                return Err(violation(&"a reply that ends early"));
            }
            Verdict::Done => None,
            Verdict::BadKey => {
                Some(Fault::new(ErrorKind::BadKey, &"the key is wrong, or its window is closed"))
            }
            Verdict::AccessDenied => {
                Some(Fault::new(ErrorKind::AccessDenied, &"the target's window does not give that right"))
            }
            Verdict::OutOfRange => {
                Some(Fault::new(ErrorKind::OutOfRange, &"the range ends past the target's window"))
            }
            Verdict::DeviceAtomics => Some(Fault::new(
                ErrorKind::AccessDenied,
                &"the window's atomics are the device's, so they need its whole descriptor",
            )),
        };
        op.fault = refusal.map(|fault| Box::new(fault.with_peer(&self.links[op.link].address)));
        op.awaits = Awaits::Nothing;
        self.settle(id);
        Ok(())
    }

    /// Completes the operation if nothing refers to it any more.
    pub(super) fn settle(&mut self, id: Id<Op>) {
        let op = &mut self.ops[id];
        if !op.queued && !op.staged && op.awaits == Awaits::Nothing && op.in_device == 0 {
            let status = op.fault.take().map_or(Ok(()), |fault| Err(*fault));
            self.complete(id, status, true);
        }
    }

    /// Fails an operation that has not started, and is no longer in the backlog.
    pub(super) fn withdraw(&mut self, id: Id<Op>, fault: Fault) {
        self.mark_busy(self.ops[id].link);
        self.complete(id, Err(fault), true);
    }

    /// Cancels the endpoint's oldest operation with this context that has not started.
    pub(super) fn cancel_op(&mut self, endpoint: Id<Endpoint>, context: u64) -> bool {
        let fits =
            |op: &Op| op.context == context && op.can_withdraw() && self.links[op.link].endpoint == endpoint;
        let oldest = self.ops.iter().filter(|(_, op)| fits(op)).min_by_key(|(_, op)| op.number);
        let Some((id, link)) = oldest.map(|(id, op)| (id, op.link)) else { return false };
        self.links[link].output.backlog.retain(|other| *other != id);
        self.withdraw(id, CANCELLED);
        true
    }

    /// Fails every operation of a link that the transport has closed. Unless `quiet`, the device may still be
    /// at work on them.
    pub(super) fn fail_ops(&mut self, id: Id<Link>, fault: Fault, quiet: bool) {
        let output = &self.links[id].output;
        let mut ops = if output.started > 0 {
            self.ops.select(|op| op.link == id)
        } else {
            output.backlog.clone().into()
        };
        ops.sort_unstable_by_key(|op| self.ops[*op].number);
        self.discard_output(id);
        for op in ops {
            let own = self.ops[op].fault.take();
            let arrived = self.ops[op].inject && self.links[id].output.kept_promises;
            let status = own.map_or(if arrived { Ok(()) } else { Err(fault) }, |own| Err(*own));
            self.complete(op, status, quiet || self.ops[op].in_device == 0);
        }
    }

    fn complete(&mut self, id: Id<Op>, status: Result<(), Fault>, quiet: bool) {
        self.park(id);
        let mut op = self.ops.remove(id);
        let link = &mut self.links[op.link];
        link.output.started -= usize::from(op.started);
        link.output.unapplied -= usize::from(op.unapplied);
        link.output.unsent_injects -= usize::from(op.unsent);
        link.output.inject_bytes -= op.inject_weight();
        let bindings = *link.bindings();
        if !link.output.backlog.is_empty() || link.stage == Stage::Closing {
            self.mark_busy(op.link);
        }
        // Memory that a device may still reach is leaked.
        if !(op.registration.take().is_none_or(|registration| registration.release()) && quiet) {
            std::mem::forget((std::mem::take(&mut op.memory), std::mem::take(&mut op.copy)));
        }
        if status.is_ok() && op.fetches() && quiet {
            // SAFETY: a fetch succeeds only once all of its bytes have come.
            unsafe { op.memory.set_filled(op.len) };
        }
        let counter = match op.operation {
            Operation::Send => bindings.sends,
            _ if op.fetches() => bindings.reads,
            _ => bindings.writes,
        };
        self.count(counter, status.is_ok());
        self.staging.give(op.copy);
        if status.is_err() || !op.silent {
            let mut completion = Completion::new(op.operation, op.context, bindings.id, op.memory);
            (completion.status, completion.len, completion.peer) =
                (status, if status.is_ok() { op.len } else { 0 }, op.peer);
            if op.operation == Operation::Send {
                (completion.tagged, completion.tag) = (op.header.has(flag::TAGGED), op.header.a);
            }
            self.queues[bindings.transmit_queue].push(completion);
        }
    }
}
