//! Serves the busy links in turn, and writes their frames.

use std::collections::VecDeque;

use zerocopy::IntoBytes;

use super::link::Stage;
use super::{Landing, Link, Op, State, Window};
use crate::Transport;
use crate::slab::{Id, Weak};
use crate::wire::{Head, Header, Kind};

/// The bytes that one link may write before the next has its turn.
const QUANTUM: u64 = 4 << 20;

/// Stands in for the rest of a frame whose window was closed.
static ZEROS: [u8; 4096] = [0; 4096];

#[derive(Default)]
pub(super) struct Output {
    /// The epoch of the last post.
    epoch: u64,
    /// The bytes that the transport has taken.
    pub(super) written: u64,
    /// How many of those belong to sends that have completed.
    pub(super) promised: u64,
    /// The rest of a frame that the transport took only part of. Nothing else can go before it.
    body: Option<Body>,
    /// Small frames, which need no credit.
    answers: VecDeque<(Header, Vec<u8>)>,
    /// Operations in the order posted. Only the first may have started.
    pub(super) backlog: VecDeque<Id<Op>>,
    /// Bulk data that the peer has asked for.
    pub(super) streams: VecDeque<Stream>,
    /// Landings that wait for room to start a one-sided read.
    pub(super) reads: VecDeque<Id<Landing>>,
    /// Sends that complete once the transport no longer holds the bytes up to this position.
    pub(super) staged: VecDeque<(u64, Id<Op>)>,
    /// Operations that have started and not completed.
    pub(super) started: usize,
    /// Of those, the writes and atomics that the peer's engine has yet to apply.
    pub(super) unapplied: usize,
    /// What the injects in this link's care weigh.
    pub(super) inject_bytes: usize,
    /// A post has been told that this link would block, and nobody has been told otherwise since.
    pub(super) refused: bool,
    /// Those of them whose payload the transport does not have yet. Closing waits for these, not for replies.
    pub(super) unsent_injects: usize,
    /// It has closed with every completed send and inject in the hands of the peer's kernel or device.
    pub(super) kept_promises: bool,
    pub(super) ping: bool,
    pub(super) pong: bool,
    pub(super) said_goodbye: bool,
}

impl Output {
    pub(super) fn with_backlog(backlog: VecDeque<Id<Op>>) -> Self {
        Self { backlog, ..Self::default() }
    }

    fn is_idle(&self) -> bool {
        self.unsent_answers() == 0 && self.staged.is_empty() && !self.ping && !self.pong
    }

    /// The first post after progress goes at once, for latency. The rest of a burst travel together, if their
    /// caller must come back for a completion.
    #[inline(always)]
    pub(super) fn may_hold_back(&mut self, epoch: u64, more: bool, reports: bool) -> bool {
        let in_burst = std::mem::replace(&mut self.epoch, epoch) == epoch;
        more || (in_burst && reports)
    }

    #[inline]
    pub(super) fn unsent_answers(&self) -> usize {
        self.answers.len() + self.streams.len() + self.reads.len()
    }
}

/// Where a payload is read from.
pub(super) enum Source {
    Op(Id<Op>),
    Window(Weak<Window>),
    Owned(Vec<u8>),
}

struct Body {
    source: Source,
    offset: usize,
    end: usize,
}

/// The range of an offered message or of a window that is still to be sent.
#[derive(Clone, Copy)]
pub(super) struct Stream {
    pub(super) from: StreamSource,
    /// The peer's name for where it goes.
    pub(super) token: u32,
    pub(super) offset: usize,
    pub(super) end: usize,
}

#[derive(Clone, Copy)]
pub(super) enum StreamSource {
    Op(Id<Op>),
    Window(Weak<Window>),
}

/// What came of trying to write something.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Step {
    Advanced,
    /// There is nothing to write, or it waits for the peer, whose frame will mark the link busy.
    Idle,
    /// The transport has no room.
    Blocked,
}

impl State {
    #[inline(always)]
    pub(crate) fn serve<T: Transport>(&mut self, transport: &mut T) {
        if !self.busy.is_empty() {
            self.serve_busy(transport);
        }
    }

    #[inline(never)]
    fn serve_busy<T: Transport>(&mut self, transport: &mut T) {
        // Links that stay busy gather at the front. Any that serving marks busy get their turn in this round.
        let mut kept = 0;
        let mut next = 0;
        while let Some(&weak) = self.busy.get(next) {
            next += 1;
            let Some(id) = self.links.upgrade(weak) else { continue };
            if self.serve_link(transport, id) {
                self.busy[kept] = weak;
                kept += 1;
            } else if let Some(id) = self.links.upgrade(weak) {
                let link = &mut self.links[id];
                link.busy = false;
                if link.output.refused && link.output.backlog.is_empty() && !link.allowance.no_messages {
                    (link.output.refused, self.reopened) = (false, true);
                }
            } else {
                self.reopened = true;
            }
        }
        self.busy.truncate(kept);
    }

    /// Returns whether the link stays busy.
    fn serve_link<T: Transport>(&mut self, transport: &mut T, id: Id<Link>) -> bool {
        let link = &self.links[id];
        // After a burst of express sends, there is only the flush to do.
        if link.express_below > 0 && link.output.is_idle() && !self.credit_is_due(id) {
            transport.flush(id.into());
            return transport.held(id.into()) > 0;
        }
        if self.links[id].stage != Stage::Established {
            self.take_step(transport, id);
        }
        if self.links[id].to_admit
            && self.links[id].stage != Stage::Ended
            && let Err(fault) = self.admit(transport, id)
        {
            self.end_link(id, fault);
        }
        let mut busy = false;
        while self.links[id].attached && self.links[id].stage != Stage::Ended {
            busy = self.pump(transport, id);
            let completed = self.flush_link(transport, id);
            busy |= transport.held(id.into()) > 0;
            // A fence or a goodbye may have been waiting for those sends.
            let link = &self.links[id];
            if busy || !completed || (link.output.backlog.is_empty() && link.stage != Stage::Closing) {
                break;
            }
        }
        if self.links[id].stage == Stage::Closing {
            self.continue_closing(transport, id);
        }
        if self.links[id].stage == Stage::Ended {
            self.tear_down(transport, id);
            return false;
        }
        busy
    }

    fn take_step<T: Transport>(&mut self, transport: &mut T, id: Id<Link>) {
        match self.links[id].stage {
            Stage::Undialled => self.dial(transport, id),
            Stage::Greeted => {
                let pending = transport.detach(id.into());
                self.challenge(transport, id, pending);
            }
            Stage::Refusing => self.send_refusal(transport, id),
            _ => {}
        }
    }

    /// Starts what the transport holds, and completes the sends that have left. Returns whether any had.
    pub(super) fn flush_link<T: Transport>(&mut self, transport: &mut T, id: Id<Link>) -> bool {
        transport.flush(id.into());
        let held = transport.held(id.into());
        let gone = self.links[id].output.written.saturating_sub(held as u64);
        let mut freed = false;
        while let Some(&(position, op)) = self.links[id].output.staged.front()
            && position <= gone
        {
            let output = &mut self.links[id].output;
            output.staged.pop_front();
            output.promised = output.promised.max(position);
            self.ops[op].staged = false;
            self.settle(op);
            freed = true;
        }
        freed
    }

    /// Writes what can be written. Returns whether the link needs another turn.
    pub(super) fn pump<T: Transport>(&mut self, transport: &mut T, id: Id<Link>) -> bool {
        let limit = self.links[id].output.written + QUANTUM;
        let again = loop {
            if self.links[id].output.written >= limit {
                self.unfinished = true;
                break true;
            }
            match self.write_round(transport, id) {
                Step::Advanced => {}
                Step::Idle => break false,
                Step::Blocked => break true,
            }
        };
        let link = &mut self.links[id];
        // The last frame of the handshake may be among the answers, and nothing may overtake it.
        let clear =
            link.output.body.is_none() && link.output.backlog.is_empty() && link.output.answers.is_empty();
        let open = link.stage == Stage::Established && !link.allowance.no_messages;
        link.express_below = if clear && open { link.eager_limit + 1 } else { 0 };
        again
    }

    /// Writes one control frame, or else one step each of the three queues of real work.
    fn write_round<T: Transport>(&mut self, transport: &mut T, id: Id<Link>) -> Step {
        let link = &self.links[id];
        if link.output.body.is_some() {
            return self.write_body(transport, id);
        } else if link.output.said_goodbye {
            return Step::Idle;
        } else if !link.output.answers.is_empty() {
            return self.write_answer(transport, id);
        } else if !link.is_open() {
            return Step::Idle;
        } else if link.output.ping || link.output.pong {
            let kind = if link.output.pong { Kind::Pong } else { Kind::Ping };
            return self.write_signal(transport, id, kind);
        } else if link.stage == Stage::Closing && link.output.unsent_injects == 0 {
            return self.write_signal(transport, id, Kind::Goodbye);
        }
        if self.credit_is_due(id) {
            self.widen_if_cramped(id);
            if self
                .credit_frame(id)
                .is_some_and(|header| self.emit(transport, id, header.into()) == Step::Blocked)
            {
                return Step::Blocked;
            }
            self.credit_settled(id);
        }
        let mut outcome = Step::Idle;
        for queue in [Self::start_read, Self::advance_backlog, Self::advance_stream] {
            match queue(self, transport, id) {
                Step::Advanced if self.links[id].output.body.is_some() => return Step::Advanced,
                Step::Advanced => outcome = Step::Advanced,
                Step::Blocked if outcome == Step::Idle => outcome = Step::Blocked,
                _ => {}
            }
        }
        outcome
    }

    fn write_signal<T: Transport>(&mut self, transport: &mut T, id: Id<Link>, kind: Kind) -> Step {
        let step = self.write_bare(transport, id, Header::bare(kind).into());
        let output = &mut self.links[id].output;
        match kind {
            _ if step == Step::Blocked => {}
            Kind::Ping => output.ping = false,
            Kind::Pong => output.pong = false,
            _ => output.said_goodbye = true,
        }
        step
    }

    /// Queues a small frame, whose payload is from the staging buffers.
    pub(super) fn answer(&mut self, id: Id<Link>, header: Header, payload: Vec<u8>) {
        self.links[id].output.answers.push_back((header, payload));
        self.mark_busy(id);
    }

    fn write_answer<T: Transport>(&mut self, transport: &mut T, id: Id<Link>) -> Step {
        let Some((header, payload)) = self.links[id].output.answers.pop_front() else { return Step::Idle };
        let len = payload.len();
        match self.write_frame(transport, id, header.into(), Source::Owned(payload), 0..len) {
            Ok(()) => Step::Advanced,
            Err(source) => {
                if let Source::Owned(payload) = source {
                    self.links[id].output.answers.push_front((header, payload));
                }
                Step::Blocked
            }
        }
    }

    /// Writes a frame with no payload.
    pub(super) fn write_bare<T: Transport>(
        &mut self,
        transport: &mut T,
        id: Id<Link>,
        mut head: Head,
    ) -> Step {
        self.add_credit(id, &mut head.header);
        self.emit(transport, id, head)
    }

    /// Starts a frame whose payload is `range` of `source`. With no room for its head, gives `source` back.
    pub(super) fn write_frame<T: Transport>(
        &mut self,
        transport: &mut T,
        id: Id<Link>,
        mut head: Head,
        source: Source,
        range: std::ops::Range<usize>,
    ) -> Result<(), Source> {
        head.header.len = range.len() as u32;
        self.add_credit(id, &mut head.header);
        let bytes = self.bytes_of(&source, range.start, range.len());
        let Some(taken) = transport.send(id.into(), &head.as_bytes()[..head.wire_len()], bytes) else {
            return Err(source);
        };
        self.account(id, &head.header, head.wire_len() + taken);
        self.leave_body(id, source, range.start + taken..range.end);
        Ok(())
    }

    /// Keeps the unwritten rest of a payload, if there is any.
    pub(super) fn leave_body(&mut self, id: Id<Link>, source: Source, rest: std::ops::Range<usize>) {
        if !rest.is_empty() {
            let link = &mut self.links[id];
            link.output.body = Some(Body { source, offset: rest.start, end: rest.end });
            link.express_below = 0;
        } else if let Source::Owned(buffer) = source {
            self.staging.give(buffer);
        }
    }

    fn write_body<T: Transport>(&mut self, transport: &mut T, id: Id<Link>) -> Step {
        let Some(Body { source, offset, end }) = self.links[id].output.body.take() else { return Step::Idle };
        let taken = transport.send(id.into(), &[], self.bytes_of(&source, offset, end - offset)).unwrap_or(0);
        self.links[id].output.written += taken as u64;
        self.leave_body(id, source, offset + taken..end);
        if taken == 0 { Step::Blocked } else { Step::Advanced }
    }

    /// The next contiguous bytes of a payload, up to `max`.
    fn bytes_of<'a>(&'a self, source: &'a Source, offset: usize, max: usize) -> &'a [u8] {
        let bytes = match source {
            Source::Owned(buffer) => &buffer[offset..],
            Source::Op(op) => self.ops[*op].payload(offset),
            Source::Window(window) => {
                self.windows.upgrade(*window).map_or(&ZEROS[..], |id| &self.windows[id].bytes()[offset..])
            }
        };
        &bytes[..bytes.len().min(max)]
    }

    fn emit<T: Transport>(&mut self, transport: &mut T, id: Id<Link>, head: Head) -> Step {
        if transport.send(id.into(), &head.as_bytes()[..head.wire_len()], &[]).is_none() {
            return Step::Blocked;
        }
        self.account(id, &head.header, head.wire_len());
        Step::Advanced
    }

    fn account(&mut self, id: Id<Link>, header: &Header, written: usize) {
        let link = &mut self.links[id];
        link.grant.sent(header.grant());
        link.output.written += written as u64;
    }

    /// Forgets all that the link had to write. Its operations are the caller's to fail.
    pub(super) fn discard_output(&mut self, id: Id<Link>) {
        let output = &mut self.links[id].output;
        output.body = None;
        output.backlog.clear();
        output.streams.clear();
        output.staged.clear();
    }
}
