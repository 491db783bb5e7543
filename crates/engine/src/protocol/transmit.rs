//! Sending messages. One that finds its link clear is written during the post, and needs no [`Op`].

use ferrofab_core::{Completion, CompletionLevel, ErrorKind, Fault, Memory, Operation, Refused, SendOptions};
use zerocopy::IntoBytes;

use super::operation::{Awaits, check_memory};
use super::output::{Source, Step};
use super::{Amount, Endpoint, Link, Op, State, invalid};
use crate::Transport;
use crate::limits::MAX_INJECT;
use crate::slab::Id;
use crate::wire::{HEADER, Header, Kind, flag};

pub(super) const HOMELESS: Fault = invalid(
    &"a silent operation cannot give its buffer back; use raw memory or, to send, a pool or a shared buffer",
);
pub(super) const INJECT_TOO_LONG: Fault =
    Fault::new(ErrorKind::TooLarge, &"the inject is longer than max_inject");

#[inline(always)]
fn message_header(options: &SendOptions) -> Header {
    let flags =
        (u8::from(options.tag.is_some()) * flag::TAGGED) | (u8::from(options.data.is_some()) * flag::DATA);
    Header::new(Kind::Eager, flags, 0, options.tag.unwrap_or(0), options.data.unwrap_or(0))
}

fn message_op(options: &SendOptions, memory: Memory, len: usize, link: Id<Link>) -> Op {
    let mut op = Op::new(Operation::Send, message_header(options), memory, len, link);
    op.header.flags |= match options.level {
        CompletionLevel::Reusable => 0,
        CompletionLevel::Delivered => flag::ACK_DELIVERY,
        _ => flag::ACK_MATCH,
    };
    (op.context, op.silent, op.fence) = (options.context, options.silent, options.fence);
    op
}

/// How far a message got during its post.
enum Express {
    /// It has left.
    Gone(Id<Link>),
    /// The transport has taken its header and this much of its payload, and may hold them back.
    Started(Id<Link>, usize),
    /// Nothing was written.
    Missed,
}

impl State {
    /// Writes an eager message at once, if nothing stands in its way.
    #[inline(always)]
    fn express<T: Transport>(
        &mut self,
        transport: &mut T,
        endpoint: Id<Endpoint>,
        bytes: &[u8],
        options: &SendOptions,
        inject: bool,
    ) -> Express {
        let Some(id) = self.known_remote(endpoint, options.peer).and_then(|remote| remote.link) else {
            return Express::Missed;
        };
        let (link, cost) = (&self.links[id], Amount::message(bytes.len()));
        if bytes.len() >= link.express_below
            || !link.allowance.left.covers(cost)
            || options.fence
            || options.level != CompletionLevel::Reusable
            || if inject {
                link.output.inject_bytes > 0
            } else {
                self.transmit_contexts[link.bindings().transmit].free == 0
            }
        {
            return Express::Missed;
        }
        let mut header = Header { len: bytes.len() as u32, ..message_header(options) };
        self.add_credit(id, &mut header);
        let Some(taken) = transport.send(id.into(), header.as_bytes(), bytes) else { return Express::Missed };
        self.account(id, &header, HEADER + taken);
        self.tally.eager_sends += 1;
        let allowance = &mut self.links[id].allowance;
        allowance.left = allowance.left - cost;
        if self.may_hold_back(id, options.more, !inject && !options.silent) {
            self.mark_busy(id);
        } else {
            transport.flush(id.into());
        }
        if taken < bytes.len() || transport.held(id.into()) > 0 {
            return Express::Started(id, taken);
        }
        let link = &mut self.links[id];
        link.output.promised = link.output.written;
        let counter = link.bindings().sends;
        self.count(counter, true);
        Express::Gone(id)
    }

    /// Makes an operation of a message that `express` started.
    fn follow_express<T: Transport>(&mut self, transport: &mut T, op: Op, taken: usize, more: bool) {
        let (id, len, reports) = (op.link, op.len, !op.silent);
        let op = self.adopt(op);
        self.start(op, Amount::ZERO);
        self.mark_busy(id);
        if taken == len {
            return self.written(op);
        }
        self.links[id].output.backlog.push_back(op);
        self.leave_body(id, Source::Op(op), taken..len);
        self.pump(transport, id);
        if !(more || reports) || transport.held(id.into()) == 0 {
            self.flush_link(transport, id);
        }
    }

    #[inline(always)]
    pub(crate) fn send<T: Transport>(
        &mut self,
        transport: &mut T,
        endpoint: Id<Endpoint>,
        memory: Memory,
        options: &SendOptions,
    ) -> Result<(), Refused> {
        if options.silent && !memory.is_disposable() {
            return Err(Refused::new(HOMELESS, memory));
        }
        let express = if memory.is_contiguous() {
            // SAFETY: the contents are ours for this call, or the caller of `Memory::raw` keeps them still.
            let bytes = unsafe { std::slice::from_raw_parts(memory.as_ptr(), memory.len()) };
            self.express(transport, endpoint, bytes, options, false)
        } else {
            Express::Missed
        };
        let Express::Gone(id) = express else {
            return self.send_slowly(transport, endpoint, memory, options, express);
        };
        if !options.silent {
            let (link, len) = (&self.links[id], memory.len());
            let mut completion =
                Completion::new(Operation::Send, options.context, link.bindings().id, memory);
            (completion.len, completion.peer) = (len, self.remotes[link.remote()].peer);
            (completion.tagged, completion.tag) = (options.tag.is_some(), options.tag.unwrap_or(0));
            self.queues[link.bindings().transmit_queue].push(completion);
        }
        Ok(())
    }

    #[inline(never)]
    fn send_slowly<T: Transport>(
        &mut self,
        transport: &mut T,
        endpoint: Id<Endpoint>,
        memory: Memory,
        options: &SendOptions,
        express: Express,
    ) -> Result<(), Refused> {
        let len = memory.len();
        if let Express::Started(id, taken) = express {
            self.follow_express(transport, message_op(options, memory, len, id), taken, options.more);
            return Ok(());
        }
        match check_memory(&memory, len)
            .and_then(|()| self.make_room(transport, endpoint, options.peer, false))
        {
            Ok(id) => self.submit(transport, message_op(options, memory, len, id), options.more),
            Err(fault) => return Err(Refused::new(fault, memory)),
        }
        Ok(())
    }

    #[inline(always)]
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
        match self.express(transport, endpoint, bytes, options, true) {
            Express::Gone(_) => Ok(()),
            express => self.inject_slowly(transport, endpoint, bytes, options, express),
        }
    }

    #[inline(never)]
    fn inject_slowly<T: Transport>(
        &mut self,
        transport: &mut T,
        endpoint: Id<Endpoint>,
        bytes: &[u8],
        options: &SendOptions,
        express: Express,
    ) -> Result<(), Fault> {
        let (id, taken) = match express {
            Express::Started(id, taken) => (id, Some(taken)),
            _ => (self.make_room(transport, endpoint, options.peer, true)?, None),
        };
        let mut op = message_op(options, Memory::empty(), bytes.len(), id);
        (op.copy, op.inject, op.silent) = (self.staging.copy(&[bytes]), true, true);
        match taken {
            Some(taken) => self.follow_express(transport, op, taken, options.more),
            None => self.submit(transport, op, options.more),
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
