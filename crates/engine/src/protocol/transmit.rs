//! Sending messages. Each that the express lane does not take becomes an [`Op`] in its link's backlog.

use ferrofab_core::{CompletionLevel, ErrorKind, Fault, Memory, Operation, Refused, SendOptions};

use super::operation::{Awaits, check_memory};
use super::output::{Source, Step};
use super::{Amount, Endpoint, Link, Op, State, invalid};
use crate::Transport;
use crate::limits::MAX_INJECT;
use crate::slab::Id;
use crate::wire::{Header, Kind, flag};

pub(super) const HOMELESS: Fault = invalid(
    &"a silent operation cannot give its buffer back; use raw memory or, to send, a pool or a shared buffer",
);
pub(super) const INJECT_TOO_LONG: Fault =
    Fault::new(ErrorKind::TooLarge, &"the inject is longer than max_inject");

#[inline(always)]
pub(super) fn message_header(options: &SendOptions) -> Header {
    let flags =
        (u8::from(options.tag.is_some()) * flag::TAGGED) | (u8::from(options.data.is_some()) * flag::DATA);
    Header::new(Kind::Eager, flags, 0, options.tag.unwrap_or(0), options.data.unwrap_or(0))
}

impl State {
    /// The operation for a send of `memory`, or else for an inject of `bytes`.
    fn message_op(
        &mut self,
        link: Id<Link>,
        (bytes, memory): (&[u8], Option<Memory>),
        options: &SendOptions,
    ) -> Op {
        let (len, inject) = (memory.as_ref().map_or(bytes.len(), Memory::len), memory.is_none());
        let mut op = Op::new(Operation::Send, message_header(options), memory.unwrap_or_default(), len, link);
        op.header.flags |= match options.level {
            CompletionLevel::Reusable => 0,
            CompletionLevel::Delivered => flag::ACK_DELIVERY,
            _ => flag::ACK_MATCH,
        };
        (op.context, op.fence, op.inject, op.silent) =
            (options.context, options.fence, inject, inject || options.silent);
        if inject {
            op.copy = self.staging.copy(&[bytes]);
        }
        op
    }

    /// Makes an operation of an express message of which the transport has only `taken` bytes, or holds some.
    #[inline(never)]
    pub(super) fn follow_express<T: Transport>(
        &mut self,
        transport: &mut T,
        id: Id<Link>,
        (bytes, memory): (&[u8], Option<&mut Memory>),
        taken: usize,
        options: &SendOptions,
    ) {
        let op = self.message_op(id, (bytes, memory.map(std::mem::take)), options);
        let (len, may_wait) = (op.len, options.more || !op.silent);
        let op = self.adopt(op);
        self.start(op, Amount::ZERO);
        self.mark_busy(id);
        if taken == len {
            return self.written(op);
        }
        self.links[id].output.backlog.push_back(op);
        self.leave_body(id, Source::Op(op), taken..len);
        self.pump(transport, id);
        if !may_wait {
            transport.flush(id.into());
        }
    }

    pub(crate) fn send<T: Transport>(
        &mut self,
        transport: &mut T,
        endpoint: Id<Endpoint>,
        mut memory: Memory,
        options: &SendOptions,
    ) -> Result<(), Refused> {
        if self.express_send(transport, endpoint, &mut memory, options) {
            return Ok(());
        }
        let homed = if options.silent && !memory.is_disposable() { Err(HOMELESS) } else { Ok(()) };
        let checked = homed.and(check_memory(&memory, memory.len()));
        match checked.and_then(|()| self.make_room(transport, endpoint, options.peer, false)) {
            Ok(id) => {
                let op = self.message_op(id, (&[], Some(memory)), options);
                self.submit(transport, op, options.more);
                Ok(())
            }
            Err(fault) => Err(Refused::new(fault, memory)),
        }
    }

    pub(crate) fn inject<T: Transport>(
        &mut self,
        transport: &mut T,
        endpoint: Id<Endpoint>,
        bytes: &[u8],
        options: &SendOptions,
    ) -> Result<(), Fault> {
        if bytes.len() > MAX_INJECT {
            return Err(INJECT_TOO_LONG);
        }
        if !self.express_inject(transport, endpoint, bytes, options) {
            let id = self.make_room(transport, endpoint, options.peer, true)?;
            let op = self.message_op(id, (bytes, None), options);
            self.submit(transport, op, options.more);
        }
        Ok(())
    }

    /// Writes the message at the front of the backlog, with its payload or as an offer.
    pub(super) fn advance_send<T: Transport>(&mut self, transport: &mut T, id: Id<Link>, op: Id<Op>) -> Step {
        let Op { header, len, started, .. } = self.ops[op];
        if started {
            return self.leave_backlog(id);
        }
        let link = &self.links[id];
        let eager = len <= link.eager_limit && (len <= link.allowance.left.bytes || !link.allowance.no_bytes);
        let cost = Amount::message(if eager { len } else { 0 });
        if let Err(step) = self.afford(transport, id, cost) {
            return step;
        }
        if !eager {
            return self.offer(transport, id, op);
        }
        if self.write_frame(transport, id, header.into(), Source::Op(op), 0..len).is_err() {
            return Step::Blocked;
        }
        self.start(op, cost);
        self.tally.eager_sends += 1;
        if header.has(flag::ACK_DELIVERY | flag::ACK_MATCH) {
            self.ops[op].awaits = Awaits::Reply;
        }
        if header.has(flag::ACK_MATCH) {
            self.park(op);
        }
        Step::Advanced
    }
}
