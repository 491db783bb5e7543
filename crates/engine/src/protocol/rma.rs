//! RMA and atomics at the initiator: by the device where the window allows it, and otherwise by frames.

use ferrofab_core::{Access, Atomic, AtomicOp, ErrorKind, Fault, Memory, Operation, Refused, RmaOptions};

use super::arrival::fill;
use super::operation::{Awaits, check_memory};
use super::output::{Source, Step};
use super::receive::READ_ONLY;
use super::transmit::{HOMELESS, INJECT_TOO_LONG};
use super::{Amount, Endpoint, Landing, Link, Op, State, invalid};
use crate::limits::{MAX_ATOMIC, MAX_INJECT};
use crate::slab::Id;
use crate::wire::{Header, Kind, flag};
use crate::{Action, OneSided, Posted, Transport};

/// What a one-sided operation is for.
pub(super) enum DeviceToken {
    Op(Id<Op>),
    Landing(Id<Landing>),
}

impl From<DeviceToken> for u32 {
    fn from(token: DeviceToken) -> Self {
        match token {
            DeviceToken::Op(op) => op.number() << 1,
            DeviceToken::Landing(landing) => landing.number() << 1 | 1,
        }
    }
}

fn check_destination(memory: &Memory, len: usize, options: &RmaOptions) -> Result<(), Fault> {
    check_memory(memory, len)?;
    if !memory.is_writable() {
        Err(READ_ONLY)
    } else if len > memory.capacity() {
        Err(invalid(&"the memory is too small for the bytes to fetch"))
    } else if options.silent && !memory.is_raw() {
        Err(HOMELESS)
    } else {
        Ok(())
    }
}

/// What every RMA and atomic post has.
struct Request<'a> {
    endpoint: Id<Endpoint>,
    kind: Kind,
    right: Access,
    len: usize,
    inject: bool,
    options: &'a RmaOptions,
}

impl State {
    /// Checks a request against its descriptor, and makes its operation, which has no memory yet.
    fn prepare<T: Transport>(&mut self, transport: &mut T, request: Request<'_>) -> Result<Op, Fault> {
        let Request { endpoint, kind, right, len, inject, options } = request;
        options.window.permits(right, options.offset, len as u64)?;
        if options.data.is_some() && kind != Kind::Write {
            return Err(invalid(&"only a write carries remote completion data"));
        }
        let link = self.make_room(transport, endpoint, options.peer, inject)?;
        let operation = match kind {
            Kind::Read => Operation::Read,
            Kind::Write => Operation::Write,
            _ => Operation::Atomic,
        };
        let flags = if options.data.is_some() { flag::DATA } else { 0 };
        let header = Header::new(kind, flags, 0, options.window.key, options.offset);
        let mut op = Op::new(operation, header, Memory::empty(), len, link);
        (op.context, op.data, op.fence) = (options.context, options.data.unwrap_or(0), options.fence);
        (op.inject, op.silent) = (inject, inject || options.silent);
        op.one_sided =
            options.window.device_access().map(|(address, key)| (address.wrapping_add(options.offset), key));
        Ok(op)
    }

    fn submit_with<T: Transport>(
        &mut self,
        transport: &mut T,
        op: Result<Op, Fault>,
        memory: Memory,
        more: bool,
    ) -> Result<(), Refused> {
        match op {
            Ok(mut op) => {
                op.memory = memory;
                self.submit(transport, op, more);
                Ok(())
            }
            Err(fault) => Err(Refused::new(fault, memory)),
        }
    }

    pub(crate) fn read<T: Transport>(
        &mut self,
        transport: &mut T,
        endpoint: Id<Endpoint>,
        (memory, len): (Memory, usize),
        options: &RmaOptions,
    ) -> Result<(), Refused> {
        let request =
            Request { endpoint, kind: Kind::Read, right: Access::READ, len, inject: false, options };
        let op = check_destination(&memory, len, options).and_then(|()| self.prepare(transport, request));
        self.submit_with(transport, op, memory, options.more)
    }

    pub(crate) fn write<T: Transport>(
        &mut self,
        transport: &mut T,
        endpoint: Id<Endpoint>,
        memory: Memory,
        options: &RmaOptions,
    ) -> Result<(), Refused> {
        let len = memory.len();
        let request =
            Request { endpoint, kind: Kind::Write, right: Access::WRITE, len, inject: false, options };
        let homed = if options.silent && !memory.is_disposable() { Err(HOMELESS) } else { Ok(()) };
        let op = homed.and(check_memory(&memory, len)).and_then(|()| self.prepare(transport, request));
        self.submit_with(transport, op, memory, options.more)
    }

    pub(crate) fn inject_write<T: Transport>(
        &mut self,
        transport: &mut T,
        endpoint: Id<Endpoint>,
        bytes: &[u8],
        options: &RmaOptions,
    ) -> Result<(), Fault> {
        let len = bytes.len();
        if len > MAX_INJECT {
            return Err(INJECT_TOO_LONG);
        }
        let request =
            Request { endpoint, kind: Kind::Write, right: Access::WRITE, len, inject: true, options };
        let mut op = self.prepare(transport, request)?;
        op.copy = self.staging.copy(&[bytes]);
        self.submit(transport, op, options.more);
        Ok(())
    }

    /// With a `result`, the operation fetches.
    pub(crate) fn atomic<T: Transport>(
        &mut self,
        transport: &mut T,
        endpoint: Id<Endpoint>,
        (atomic, result): (&Atomic<'_>, Option<Memory>),
        options: &RmaOptions,
    ) -> Result<(), Refused> {
        let len = atomic.operands.len();
        // What could be a device's on one provider keeps to a device's rule on all.
        let for_device = atomic.is_word() && !options.window.access.contains(Access::ATOMIC);
        let start = options.window.device_access().map(|(address, _)| address).or(for_device.then_some(0));
        let checked = atomic.check().and_then(|()| match (&result, start) {
            _ if len > MAX_ATOMIC => {
                Err(Fault::new(ErrorKind::TooLarge, &"the operands are longer than max_atomic"))
            }
            (_, Some(address))
                if atomic.is_word() && !address.wrapping_add(options.offset).is_multiple_of(8) =>
            {
                Err(invalid(&"WORD_ATOMIC needs an aligned word"))
            }
            (Some(result), _) => check_destination(result, len, options),
            (None, _) if atomic.op == AtomicOp::Read => Err(invalid(&"an atomic read must fetch")),
            (None, _) => Ok(()),
        });
        // A device has no atomic read.
        let right =
            atomic.right(options.window.device_access().map_or(options.window.access, |_| Access::empty()));
        let request = Request { endpoint, kind: Kind::Atomic, right, len, inject: false, options };
        let op = checked.and_then(|()| self.prepare(transport, request)).map(|mut op| {
            op.header.flags = if result.is_some() { flag::FETCH } else { 0 };
            op.data = u16::from_le_bytes([atomic.op as u8, atomic.datatype as u8]).into();
            op.copy = self.staging.copy(&[atomic.operands, atomic.compare]);
            op.one_sided = op.one_sided.filter(|_| atomic.is_word());
            op
        });
        self.submit_with(transport, op, result.unwrap_or_default(), options.more)
    }

    /// Writes the next frame of the RMA or atomic operation at the front of the backlog.
    pub(super) fn advance_request<T: Transport>(
        &mut self,
        transport: &mut T,
        id: Id<Link>,
        op: Id<Op>,
    ) -> Step {
        let Op { operation, header, len, cursor, data, framed, awaits, in_device, .. } = self.ops[op];
        let chunk = cursor..len.min(cursor + self.links[id].path.chunk);
        if framed {
            // A reply before the end can only be the peer's mistake, and then the rest is not sent.
            if operation != Operation::Write || chunk.is_empty() || awaits == Awaits::Nothing {
                return self.leave_backlog(id);
            }
            return self.write_chunk(transport, op, Header::bare(Kind::WriteMore).into(), chunk);
        }
        // What the device started before it gave up must end before the frames start again.
        if in_device > 0 {
            return Step::Idle;
        }
        if let Err(step) = self.afford(transport, id, Amount::message(0)) {
            return step;
        }
        let step = match operation {
            Operation::Write => self.write_chunk(transport, op, header.extend([len as u64, data, 0]), chunk),
            Operation::Read => self.write_bare(transport, id, header.extend([len as u64, 0, 0])),
            _ => {
                let operands = 0..self.ops[op].copy.len();
                let written =
                    self.write_frame(transport, id, header.extend([data, 0, 0]), Source::Op(op), operands);
                written.map_or(Step::Blocked, |()| Step::Advanced)
            }
        };
        if step == Step::Advanced {
            self.start(op, Amount::message(0));
            let request = &mut self.ops[op];
            (request.awaits, request.framed, request.unapplied) =
                (Awaits::Reply, true, operation != Operation::Read);
            self.links[id].output.unapplied += usize::from(request.unapplied);
        }
        step
    }

    fn write_chunk<T: Transport>(
        &mut self,
        transport: &mut T,
        op: Id<Op>,
        head: crate::wire::Head,
        chunk: std::ops::Range<usize>,
    ) -> Step {
        let end = chunk.end;
        if self.write_frame(transport, self.ops[op].link, head, Source::Op(op), chunk).is_err() {
            return Step::Blocked;
        }
        self.ops[op].cursor = end;
        Step::Advanced
    }

    /// Gives the device the next part of the operation at the front of the backlog.
    pub(super) fn advance_one_sided<T: Transport>(
        &mut self,
        transport: &mut T,
        id: Id<Link>,
        op_id: Id<Op>,
    ) -> Step {
        let (link, op) = (&self.links[id], &mut self.ops[op_id]);
        let Some((address, key)) = op.one_sided.filter(|_| link.path.one_sided) else {
            op.one_sided = None;
            return Step::Advanced;
        };
        // The device would overtake writes that wait for the peer's engine.
        if link.output.unapplied > 0 {
            return Step::Idle;
        }
        if op.cursor == op.len {
            return self.announce_write(transport, id, op_id);
        }
        // SAFETY: this only describes the staging buffer, which the operation keeps until it completes.
        let copy = unsafe { Memory::raw(op.copy.as_mut_ptr(), op.copy.len(), None) };
        let word = |index: usize| op.copy.as_chunks().0.get(index).copied().map(u64::from_le_bytes);
        let (action, mut local) = match (op.operation, word(0).unwrap_or(0), word(1)) {
            (Operation::Read, ..) => (Action::Read, op.memory.destination(op.cursor)),
            (Operation::Write, ..) => {
                (Action::Write, if op.inject { &copy } else { &op.memory }.source(op.cursor))
            }
            (_, amount, None) => (Action::FetchAdd(amount), copy.destination(0)),
            (_, new, Some(expected)) => (Action::CompareSwap { expected, new }, copy.destination(0)),
        };
        local.len = local.len.min(op.len - op.cursor);
        let (address, token) = (address.wrapping_add(op.cursor as u64), DeviceToken::Op(op_id).into());
        // SAFETY: the operation keeps the range until `in_device` is zero or the link is closed.
        match unsafe { transport.post(id.into(), &OneSided { action, local, address, key, token }) } {
            Posted::Full => return Step::Blocked,
            Posted::Emulate => (op.one_sided, op.cursor) = (None, 0),
            Posted::Started => {
                op.cursor += local.len;
                op.in_device += 1;
                self.start(op_id, Amount::ZERO);
                self.tally.one_sided_operations += 1;
            }
        }
        Step::Advanced
    }

    /// The device has all of the operation. A write with data is followed by a frame that says so.
    fn announce_write<T: Transport>(&mut self, transport: &mut T, id: Id<Link>, op: Id<Op>) -> Step {
        let Op { operation, header, len, data, .. } = self.ops[op];
        let announce = operation == Operation::Write && header.has(flag::DATA);
        let cost = if announce { Amount::message(0) } else { Amount::ZERO };
        if let Err(step) = self.afford(transport, id, cost) {
            return step;
        }
        let frame = Header::new(Kind::Written, 0, 0, len as u64, data);
        if announce && self.write_bare(transport, id, frame.into()) == Step::Blocked {
            return Step::Blocked;
        }
        self.start(op, cost);
        self.leave_backlog(id)
    }

    pub(super) fn on_one_sided_end(&mut self, token: u32, status: Result<(), Fault>) {
        if token & 1 == 1 {
            return Id::new(token >> 1).into_iter().for_each(|landing| self.on_read_end(landing, status));
        }
        let Some(id) = Id::new(token >> 1) else { return };
        let op = &mut self.ops[id];
        op.in_device -= 1;
        match status {
            Err(fault) => {
                _ = op.fault.get_or_insert_with(|| Box::new(fault.with_peer(&self.links[op.link].address)))
            }
            // SAFETY: the device left the old word in the staging buffer, and the post checked the result.
            Ok(()) if op.operation == Operation::Atomic && op.fetches() => unsafe {
                fill(&op.memory, op.copy.as_ptr(), op.len)
            },
            Ok(()) => {}
        }
        if op.queued {
            let link = op.link;
            self.mark_busy(link);
        }
        self.settle(id);
    }
}
