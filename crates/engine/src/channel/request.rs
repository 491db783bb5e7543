//! RMA and atomics at the initiator: by the device where the window allows it, and otherwise by frames.

use ferrofab_core::{Access, Atomic, AtomicOp, ErrorKind, Fault, Memory, Operation, RmaOptions};

use super::operation::{Op, Phase, Report};
use super::output::Source;
use super::rendezvous::Landing;
use super::{Contents, Step, Turn};
use crate::amount::Amount;
use crate::faults::{check_destination, check_inject, check_source, invalid};
use crate::limits::MAX_ATOMIC;
use crate::matcher::fill;
use crate::slab::Id;
use crate::stride::Stride;
use crate::wire::{Header, Kind, feature, flag};
use crate::{Action, OneSided, Posted, Transport};

/// What a one-sided operation is for.
#[derive(Clone, Copy)]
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

impl DeviceToken {
    pub(super) fn decode(token: u32) -> Option<Self> {
        if token & 1 == 0 {
            Id::new(token >> 1).map(Self::Op)
        } else {
            Id::new(token >> 1).map(Self::Landing)
        }
    }
}

/// A post on a peer's window.
pub(crate) enum Request<'a> {
    /// Of this many bytes.
    Read(&'a mut Memory, usize),
    Write(Contents<'a>),
    /// With memory for the result, it fetches.
    Atomic(&'a Atomic<'a>, Option<&'a mut Memory>),
}

impl Request<'_> {
    pub(crate) fn is_inject(&self) -> bool {
        matches!(self, Self::Write(Contents::Injected(_)))
    }

    #[inline(always)]
    pub(super) fn len(&self) -> usize {
        match self {
            Self::Read(_, len) => *len,
            Self::Write(contents) => contents.len(),
            Self::Atomic(atomic, _) => atomic.operands.len(),
        }
    }

    /// Checks it against its memory and the window's descriptor.
    #[inline(always)]
    pub(crate) fn check(&self, options: &RmaOptions) -> Result<(), Fault> {
        let right = match self {
            Self::Read(memory, len) => check_destination(memory, *len, options.silent).map(|()| Access::READ),
            Self::Write(Contents::Lent(memory)) => {
                check_source(memory, options.silent).map(|()| Access::WRITE)
            }
            Self::Write(Contents::Injected(bytes)) => {
                check_inject(bytes, options.timeout).map(|()| Access::WRITE)
            }
            Self::Atomic(atomic, result) => check_atomic(atomic, result.as_deref(), options),
        }?;
        let stride = options.stride.map(Stride::new).transpose()?;
        options.window.permits(right, options.offset, Stride::extent(stride, self.len() as u64))?;
        if stride.is_some() && matches!(self, Self::Atomic(..)) {
            return Err(invalid(&"only a read or a write takes a stride"));
        }
        if options.data.is_some() && !matches!(self, Self::Write(_)) {
            return Err(invalid(&"only a write carries remote completion data"));
        }
        Ok(())
    }
}

/// Returns the right that it needs.
#[inline(always)]
fn check_atomic(atomic: &Atomic<'_>, result: Option<&Memory>, options: &RmaOptions) -> Result<Access, Fault> {
    let RmaOptions { window, offset, silent, .. } = *options;
    atomic.check()?;
    // What could be a device's on one provider keeps to a device's rule on all.
    let for_device = !window.access.contains(Access::ATOMIC);
    let start = window.device_access().map(|(address, _)| address).or(for_device.then_some(0));
    if atomic.operands.len() > MAX_ATOMIC {
        return Err(Fault::new(ErrorKind::TooLarge, &"the operands are longer than max_atomic"));
    } else if atomic.is_word() && start.is_some_and(|start| !start.wrapping_add(offset).is_multiple_of(8)) {
        return Err(invalid(&"WORD_ATOMIC needs an aligned word"));
    } else if let Some(result) = result {
        check_destination(result, atomic.operands.len(), silent)?;
    } else if atomic.op == AtomicOp::Read {
        return Err(invalid(&"an atomic read must fetch"));
    }
    // A device has no atomic read.
    Ok(atomic.right(window.device_access().map_or(window.access, |_| Access::empty())))
}

impl Turn<'_> {
    /// Posts a request that has passed its check.
    pub(crate) fn request(
        &mut self,
        transport: &mut impl Transport,
        mut request: Request<'_>,
        options: &RmaOptions,
    ) -> Result<(), Fault> {
        if self.request_directly(transport, &mut request, options) {
            return Ok(());
        }
        let len = request.len();
        let mut none = Memory::empty();
        let (operation, kind, flags, atomic, contents) = match request {
            Request::Read(memory, _) => (Operation::Read, Kind::Read, 0, None, Contents::Lent(memory)),
            Request::Write(contents) => {
                (Operation::Write, Kind::Write, options.data.map_or(0, |_| flag::DATA), None, contents)
            }
            Request::Atomic(atomic, result) => {
                let flags = if result.is_some() { flag::FETCH } else { 0 };
                (
                    Operation::Atomic,
                    Kind::Atomic,
                    flags,
                    Some(atomic),
                    Contents::Lent(result.unwrap_or(&mut none)),
                )
            }
        };
        let report = contents.report(options.silent);
        self.make_room(report)?;
        let stride = options.stride.map(Stride::new).transpose()?;
        let header = Header::new(
            kind,
            flags | stride.map_or(0, |_| flag::STRIDED),
            0,
            options.window.key,
            options.offset,
        );
        let (id, op) = self.adopt((operation, header), (len, options.context), report, Phase::Waiting);
        op.fence = options.fence;
        op.stride = stride;
        op.unordered = options.unordered && report != Report::Inject;
        op.data = options.data.unwrap_or(0);
        let device = options.window.device_access().filter(|_| atomic.is_none_or(Atomic::is_word));
        op.one_sided = device.map(|(address, key)| (address.wrapping_add(options.offset), key));
        if let Some(atomic) = atomic {
            op.data = u16::from_le_bytes([atomic.op as u8, atomic.datatype as u8]).into();
            self.op(id).copy = self.common.staging.copy(&[atomic.operands, atomic.compare]);
        }
        self.give_contents(id, contents);
        self.set_timeout(transport, id, options.timeout);
        self.submit(transport, id, options.more);
        Ok(())
    }

    /// Takes one step of the RMA or atomic operation at the front of the backlog.
    pub(super) fn advance_request(&mut self, transport: &mut impl Transport, id: Id<Op>) -> Step {
        if self.op(id).phase == Phase::Waiting {
            let by_device = self.link.path().one_sided;
            self.op(id).one_sided.take_if(|_| !by_device);
            self.advance_directly(transport, id);
        }
        let op = &mut self.common.work.ops[id];
        let Op { operation, phase, mut header, len, cursor, data, .. } = *op;
        if op.report == Report::Nobody {
            let step = self.break_off(transport, Kind::WriteMore, 0);
            if step == Step::Advanced {
                self.leave_backlog(id);
                self.written(id);
            }
            return step;
        } else if let Some(remote) = op.one_sided {
            return self.advance_one_sided(transport, id, remote);
        } else if op.in_device > 0 {
            // What the device started before it gave up must end before the frames start again.
            return Step::Idle;
        } else if op.stride.is_some() && !self.link.has_feature(feature::STRIDES) {
            let fault = Fault::new(ErrorKind::Unsupported, &"the target's release knows no strides");
            self.complete(id, Err(fault.with_peer(self.link.address())));
            return Step::Advanced;
        } else if let Some(step) = self.divert_write(transport, id) {
            return step;
        }
        let op = &self.common.work.ops[id];
        let (range, extension) = match operation {
            Operation::Write => (cursor..len.min(cursor + self.link.path().chunk), op.extension()),
            Operation::Read => (0..0, op.extension()),
            _ => (0..op.copy.len(), [data, 0, 0]),
        };
        let mut cost = Amount::message(0);
        if phase == Phase::Framing {
            header = Header::bare(Kind::WriteMore);
            cost = Amount::ZERO;
        }
        self.overdraw(id, cost);
        if let Err(step) = self.afford(transport, cost) {
            return step;
        }
        let last = operation != Operation::Write || range.end == len;
        self.write_frame(
            transport,
            header.extend(extension),
            Source::Op { id, last },
            range.clone(),
            |turn| {
                turn.channel.allowance.spend_bare(cost.messages);
                turn.set_phase(id, Phase::Framing);
                if last {
                    turn.leave_backlog(id);
                } else {
                    turn.op(id).cursor = range.end;
                }
            },
        )
    }

    /// Gives the device the next part of the operation.
    fn advance_one_sided(
        &mut self,
        transport: &mut impl Transport,
        id: Id<Op>,
        (address, key): (u64, u64),
    ) -> Step {
        let op = &mut self.common.work.ops[id];
        // The device would overtake writes that wait for the peer's engine.
        if self.channel.totals.unapplied > 0 {
            return Step::Idle;
        } else if op.cursor == op.len {
            return self.announce_write(transport, id);
        }
        // SAFETY: this only describes the staging buffer, which the operation keeps until it completes.
        let copy = unsafe { Memory::raw(op.copy.as_mut_ptr(), op.copy.len(), None) };
        let word = |index: usize| op.copy.as_chunks().0.get(index).copied().map(u64::from_le_bytes);
        let (action, mut local) = match op.operation {
            Operation::Read => (Action::Read, op.memory.destination(op.cursor)),
            Operation::Write if op.report == Report::Inject => (Action::Write, copy.source(op.cursor)),
            Operation::Write => (Action::Write, op.memory.source(op.cursor)),
            _ => match (word(0).unwrap_or(0), word(1)) {
                (amount, None) => (Action::FetchAdd(amount), copy.destination(0)),
                (new, Some(expected)) => (Action::CompareSwap { expected, new }, copy.destination(0)),
            },
        };
        let (place, room) =
            op.stride.map_or((op.cursor, usize::MAX), |stride| stride.layout().locate(op.cursor));
        local.len = local.len.min(room).min(op.len - op.cursor);
        let address = address.wrapping_add(place as u64);
        let part = OneSided::new(action, local, address, key, DeviceToken::Op(id).into());
        // SAFETY: the operation keeps the range until `in_device` is zero or the link is closed.
        match unsafe { transport.post(self.link.id(), &part) } {
            Posted::Full => return Step::Blocked,
            Posted::Emulate => {
                op.one_sided = None;
                op.cursor = 0;
            }
            Posted::Started => {
                op.cursor += local.len;
                op.in_device += 1;
                let whole = op.cursor == op.len;
                self.set_phase(id, Phase::OneSided);
                self.count_one_sided();
                if whole {
                    self.announce_write(transport, id);
                }
            }
        }
        Step::Advanced
    }

    /// The device has all of the operation. A write with data is followed by a frame that says so.
    fn announce_write(&mut self, transport: &mut impl Transport, id: Id<Op>) -> Step {
        let Op { operation, header, len, data, .. } = *self.op(id);
        if operation == Operation::Write && header.has(flag::DATA) {
            if let Err(step) = self.afford(transport, Amount::message(0)) {
                return step;
            } else if self.write_bare(transport, Header::new(Kind::Written, 0, 0, len as u64, data).into())
                == Step::Blocked
            {
                return Step::Blocked;
            }
            self.channel.allowance.spend_bare(1);
        }
        self.leave_backlog(id);
        self.written(id);
        Step::Advanced
    }

    /// The device has finished one part of an operation.
    pub(super) fn on_part_end(&mut self, id: Id<Op>, status: Result<(), Fault>) {
        let op = &mut self.common.work.ops[id];
        op.in_device -= 1;
        match status {
            Err(fault) => _ = op.fault.get_or_insert_with(|| Box::new(fault.with_peer(self.link.address()))),
            // SAFETY: the device left the old word in the staging buffer, and the post checked the result.
            Ok(()) if op.operation == Operation::Atomic && op.fetches() => unsafe {
                fill(&mut op.memory, op.copy.as_ptr(), op.len)
            },
            Ok(()) => {}
        }
        match op.phase {
            Phase::InDevice if op.in_device == 0 => self.complete(id, Ok(())),
            Phase::OneSided => self.schedule(),
            _ => {}
        }
    }
}
