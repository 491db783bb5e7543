//! Writes a channel's frames: answers first, and then a step each of its reads, its backlog and its streams.

use std::ops::Range;

use ferrofab_core::Operation;
use zerocopy::IntoBytes;

use super::loans::LENT_CHUNK;
use super::operation::{Op, Report};
use super::{Step, Turn, Work};
use crate::Transport;
use crate::link::{Body, Stage};
use crate::slab::Id;
use crate::windows::Span;
use crate::wire::{Head, Header, Kind};

/// The bytes that one channel may write before the next has its turn.
const QUANTUM: u64 = 4 << 20;

/// Stands in for the rest of a frame whose window was closed.
static ZEROS: [u8; 4096] = [0; 4096];

/// Where a payload is read from.
#[derive(Clone, Copy)]
pub(super) enum Source {
    /// An operation, of which this may be the last frame.
    Op {
        id: Id<Op>,
        last: bool,
    },
    Window(Span),
    /// The first of the answers.
    Answer,
}

/// The part of a payload that the transport has not taken.
pub(super) struct Rest {
    pub(super) source: Source,
    pub(super) range: Range<usize>,
}

/// The range of an offered message or of a window that is still to be sent.
pub(super) struct Stream {
    pub(super) source: Source,
    /// The peer's name for where it goes.
    pub(super) token: u32,
    pub(super) range: Range<usize>,
}

impl Turn<'_> {
    /// Writes and flushes what it can. Returns whether the link needs another turn.
    pub(super) fn serve(&mut self, transport: &mut impl Transport) -> bool {
        loop {
            if self.channel.activity.unwanted {
                self.retire_if_quiet();
            }
            let unfinished = self.pump(transport);
            transport.flush(self.link.id());
            let completed = self.complete_departed(transport);
            let busy = unfinished || transport.held(self.link.id()) > 0;
            if !busy && completed && self.waits_for_operations() {
                continue;
            }
            let channel = &mut *self.channel;
            let clear = !busy && channel.backlog.is_none() && !channel.allowance.no_messages;
            if clear && std::mem::take(&mut channel.refused) {
                self.common.agenda.stir();
            }
            return busy;
        }
    }

    /// Whether the end of an operation may let a fence, a goodbye or a retirement go ahead.
    pub(super) fn waits_for_operations(&self) -> bool {
        self.channel.backlog.is_some()
            || self.link.stage() == Stage::Closing
            || self.channel.activity.unwanted
    }

    /// Follows the first attempt to write a post.
    pub(super) fn end_post(&mut self, transport: &mut impl Transport, more: bool) {
        if self.channel.backlog.is_some() || self.link.owes() {
            if self.serve(transport) {
                self.schedule();
            }
        } else {
            let gathers = self.link.end_post(transport, more, &mut self.common.agenda);
            self.settle_post(transport, gathers);
        }
    }

    /// Completes what has left during a post. What has not, and does not wait for its burst, waits for room.
    pub(super) fn settle_post(&mut self, transport: &impl Transport, gathers: bool) {
        self.complete_departed(transport);
        if !gathers && transport.held(self.link.id()) > 0 {
            self.schedule();
        }
    }

    /// Whether no inject keeps a closing link from saying goodbye.
    pub(super) fn may_part(&self) -> bool {
        self.channel.totals.inject_bytes == 0
    }

    /// Returns whether something is left to write.
    fn pump(&mut self, transport: &mut impl Transport) -> bool {
        let limit = self.link.written() + QUANTUM;
        while self.link.written() < limit {
            match self.write_round(transport) {
                Step::Advanced => {}
                step => return step == Step::Blocked,
            }
        }
        self.common.agenda.stir();
        true
    }

    fn write_round(&mut self, transport: &mut impl Transport) -> Step {
        if let Some(Rest { source, range }) = self.channel.rest.take() {
            let taken = self.write_payload(transport, &[], source, range.clone()).unwrap_or(0);
            self.keep_rest(source, range.start + taken..range.end);
            return if taken == 0 { Step::Blocked } else { Step::Advanced };
        } else if self.link.has_said_goodbye() {
            return Step::Idle;
        } else if !self.link.write_prelude(transport) {
            return Step::Blocked;
        } else if let Some((header, payload)) = self.channel.answers.front() {
            return self.write_frame(transport, (*header).into(), Source::Answer, 0..payload.len(), |_| ());
        } else if !self.link.write_signals(transport, self.may_part()) {
            return Step::Blocked;
        } else if self.link.has_said_goodbye() || self.link.is_retiring() {
            return Step::Idle;
        } else if self.channel.grant.due && !self.write_credit(transport) {
            return Step::Blocked;
        }
        let mut outcome = Step::Idle;
        for queue in [Self::start_read, Self::advance_backlog, Self::fetch_or_stream] {
            match queue(self, transport) {
                Step::Advanced if self.link.owes() => return Step::Advanced,
                Step::Advanced => outcome = Step::Advanced,
                Step::Blocked if outcome == Step::Idle => outcome = Step::Blocked,
                _ => {}
            }
        }
        outcome
    }

    /// Queues a small frame, whose payload is from the staging buffers.
    pub(super) fn answer(&mut self, header: Header, payload: Vec<u8>) {
        self.channel.answers.push_back((header, payload));
        self.schedule();
    }

    /// Writes the next chunk of the first stream, or ends it.
    pub(super) fn advance_stream(&mut self, transport: &mut impl Transport) -> Step {
        let Some(Stream { source, token, range }) = self.channel.streams.front() else { return Step::Idle };
        let lent = matches!(source, Source::Op { id, .. } if self.common.work.ops[*id].lent);
        let most = self.link.path().chunk.min(if lent { LENT_CHUNK } else { usize::MAX });
        let chunk = range.start..range.end.min(range.start + most);
        let last = chunk.end == range.end;
        let token = *token;
        let (kind, source) = match *source {
            Source::Op { id, .. } if self.common.work.ops[id].operation == Operation::Write => {
                return self.advance_streamed_write(transport, id);
            }
            Source::Op { id, .. } if self.common.work.ops[id].report == Report::Nobody => {
                let step = self.break_off(transport, Kind::Data, token);
                if step == Step::Advanced {
                    self.channel.streams.pop_front();
                    self.complete(id, Ok(()));
                }
                return step;
            }
            Source::Op { id, .. } => (Kind::Data, Source::Op { id, last }),
            Source::Window(Span { window, .. })
                if chunk.is_empty() || self.common.windows.get(window).is_err() =>
            {
                self.channel.streams.pop_front();
                self.end_read(token, window);
                return Step::Advanced;
            }
            window => (Kind::Reply, window),
        };
        let step = self.write_frame(
            transport,
            Header::new(kind, 0, token, 0, 0).into(),
            source,
            chunk.clone(),
            |turn| {
                turn.channel.streams[0].range.start = chunk.end;
                if last && kind == Kind::Data {
                    turn.channel.streams.pop_front();
                }
            },
        );
        if lent && step == Step::Advanced {
            // The turn ends, so that word from the receiver can come in.
            self.common.agenda.stir();
            return Step::Blocked;
        }
        step
    }

    /// Writes a frame with no payload.
    pub(super) fn write_bare(&mut self, transport: &mut impl Transport, mut head: Head) -> Step {
        head.header = self.with_credit(head.header);
        if !self.link.write_bare(transport, &head.as_bytes()[..head.wire_len()]) {
            return Step::Blocked;
        }
        self.channel.grant.sent(&head.header);
        Step::Advanced
    }

    /// Starts a frame whose payload is `range` of `source`. If there is room for its head, calls `started`.
    pub(super) fn write_frame(
        &mut self,
        transport: &mut impl Transport,
        mut head: Head,
        source: Source,
        range: Range<usize>,
        started: impl FnOnce(&mut Self),
    ) -> Step {
        head.header = self.with_credit(Header { len: range.len() as u32, ..head.header });
        let Some(taken) =
            self.write_payload(transport, &head.as_bytes()[..head.wire_len()], source, range.clone())
        else {
            return Step::Blocked;
        };
        self.channel.grant.sent(&head.header);
        started(self);
        self.keep_rest(source, range.start + taken..range.end);
        Step::Advanced
    }

    /// Writes `head` and the next contiguous bytes of `range`. Returns how many of those the transport took.
    fn write_payload(
        &mut self,
        transport: &mut impl Transport,
        head: &[u8],
        source: Source,
        range: Range<usize>,
    ) -> Option<usize> {
        let still = |bytes| Body::Still(<[u8]>::get(bytes, ..range.len()).unwrap_or(bytes));
        let Work { ops, gathered, .. } = &mut self.common.work;
        let body = match source {
            Source::Answer => still(&self.channel.answers[0].1[range.start..]),
            Source::Op { id, .. } => still(ops[id].payload(range.clone(), gathered)),
            Source::Window(span) => {
                // SAFETY: the range was authorised.
                match unsafe { span.source(&self.common.windows, range.clone(), gathered) } {
                    Some(bytes) => Body::Shared(bytes),
                    None => still(&ZEROS),
                }
            }
        };
        if let (Some(bonding), Source::Op { id, .. }, Body::Still(bytes)) =
            (transport.bonding(), source, body)
            && ops[id].sends_in_place()
            && bonding.borrows(self.link.id(), bytes.len())
        {
            // SAFETY: the bytes are in the operation's memory, and it recalls its loans before it gives that back.
            let (taken, loan) = unsafe { bonding.borrow(self.link.id(), head, bytes) }?;
            let borrowed = &mut self.channel.borrowed;
            borrowed.drain(..borrowed.iter().take_while(|(_, loan)| !loan.is_out()).count());
            borrowed.push_back((id, loan));
            self.link.wrote(head, taken, range.len());
            return Some(taken);
        }
        // SAFETY: the range of a window was authorised, and the window is open.
        unsafe { self.link.write(transport, head, body, range.len()) }
    }

    /// Keeps the unwritten rest of a payload, or lets its source go on if there is none.
    pub(super) fn keep_rest(&mut self, source: Source, range: Range<usize>) {
        match source {
            _ if !range.is_empty() => self.channel.rest = Some(Rest { source, range }),
            Source::Op { id, last: true } => self.written(id),
            Source::Answer => {
                self.common.staging.give(self.channel.answers.pop_front().unwrap_or_default().1)
            }
            _ => {}
        }
    }
}
