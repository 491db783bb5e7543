//! The full path of a send: it becomes an operation in the backlog.

use ferrofab_core::{CompletionLevel, Fault, Memory, Operation, SendOptions};

use super::operation::{Op, Phase, Report};
use super::output::Source;
use super::{Step, Turn};
use crate::Transport;
use crate::amount::Amount;
use crate::completions::take_by_words;
use crate::slab::Id;
use crate::wire::{Header, Kind, flag};

/// What a post sends. With a tag of its own, each caller's copy of the fast path has only its own case.
#[repr(u8)]
pub(crate) enum Contents<'a> {
    /// The post takes this if it is accepted.
    Lent(&'a mut Memory),
    Injected(&'a [u8]),
}

impl Contents<'_> {
    /// A copy, which keeps this one out of memory when it goes to a call that is not inlined.
    #[inline(always)]
    pub(crate) fn again(&mut self) -> Contents<'_> {
        match self {
            Self::Lent(memory) => Contents::Lent(memory),
            Self::Injected(bytes) => Contents::Injected(bytes),
        }
    }

    #[inline(always)]
    pub(crate) fn len(&self) -> usize {
        match self {
            Self::Lent(memory) => memory.len(),
            Self::Injected(bytes) => bytes.len(),
        }
    }

    #[inline(always)]
    pub(super) fn report(&self, silent: bool) -> Report {
        match self {
            Self::Injected(_) => Report::Inject,
            Self::Lent(_) if silent => Report::Failure,
            Self::Lent(_) => Report::Always,
        }
    }
}

#[inline(always)]
pub(super) fn message_header(options: &SendOptions) -> Header {
    let flags =
        (u8::from(options.tag.is_some()) * flag::TAGGED) | (u8::from(options.data.is_some()) * flag::DATA);
    Header::new(Kind::Eager, flags, 0, options.tag.unwrap_or(0), options.data.unwrap_or(0))
}

impl Turn<'_> {
    pub(crate) fn send(
        &mut self,
        transport: &mut impl Transport,
        contents: Contents<'_>,
        options: &SendOptions,
    ) -> Result<(), Fault> {
        self.make_room(contents.report(options.silent))?;
        let id = self.adopt_send(contents, options, Phase::Waiting);
        self.set_timeout(transport, id, options.timeout);
        self.submit(transport, id, options.more);
        Ok(())
    }

    #[inline(always)]
    pub(super) fn adopt_send(
        &mut self,
        contents: Contents<'_>,
        options: &SendOptions,
        phase: Phase,
    ) -> Id<Op> {
        let mut header = message_header(options);
        header.flags |= match options.level {
            CompletionLevel::Reusable => 0,
            CompletionLevel::Delivered => flag::ACK_DELIVERY,
            _ => flag::ACK_MATCH,
        };
        let (id, op) = self.adopt(
            (Operation::Send, header),
            (contents.len(), options.context),
            contents.report(options.silent),
            phase,
        );
        op.fence = options.fence;
        self.give_contents(id, contents);
        id
    }

    /// An inject is copied, unless the transport has it already.
    #[inline(always)]
    pub(super) fn give_contents(&mut self, id: Id<Op>, contents: Contents<'_>) {
        let op = &mut self.common.work.ops[id];
        match contents {
            Contents::Lent(memory) => op.memory = take_by_words(memory),
            Contents::Injected(_) if op.phase == Phase::Held => {}
            Contents::Injected(bytes) => op.copy = self.common.staging.copy(&[bytes]),
        }
    }

    /// Writes the message at the front of the backlog, with its payload or as an offer.
    pub(super) fn advance_send(&mut self, transport: &mut impl Transport, id: Id<Op>) -> Step {
        let Op { header, len, .. } = *self.op(id);
        let short = len <= self.link.eager_limit();
        self.overdraw(id, Amount::message(if short { len } else { 0 }));
        let eager = short && !self.channel.allowance.must_offer(len);
        if let Err(step) = self.afford(transport, Amount::message(if eager { len } else { 0 })) {
            return step;
        } else if !eager {
            return self.offer(transport, id);
        }
        self.write_frame(transport, header.into(), Source::Op { id, last: true }, 0..len, |turn| {
            turn.spend_on_eager(len);
            turn.set_phase(id, Phase::Framing);
            turn.leave_backlog(id);
            if header.has(flag::ACK_MATCH) {
                turn.free_depth(id);
            }
        })
    }

    #[inline(always)]
    pub(super) fn spend_on_eager(&mut self, len: usize) {
        self.channel.allowance.left = self.channel.allowance.left - Amount::message(len);
        self.common.work.tally.eager_sends += 1;
    }
}
