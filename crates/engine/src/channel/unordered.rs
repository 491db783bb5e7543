//! Long writes that later posts may overtake. They leave the backlog for the streams, which take turns with it.
//!
//! A target takes the frames of one write at a time, so a write in the backlog waits for those among the streams.

use ferrofab_core::Operation;

use super::operation::{Op, Phase, Report};
use super::output::{Source, Stream};
use super::{Step, Turn};
use crate::Transport;
use crate::amount::Amount;
use crate::slab::Id;
use crate::wire::{Header, Kind};

impl Turn<'_> {
    /// The step of the operation at the front of the backlog, unless that is to write its frames from there.
    pub(super) fn divert_write(&mut self, transport: &mut impl Transport, id: Id<Op>) -> Option<Step> {
        let Op { operation, phase, unordered, len, .. } = *self.op(id);
        let behind = self.channel.streamed_writes > 0;
        if operation != Operation::Write || phase == Phase::Framing {
            return None;
        } else if !(unordered && (behind || len > self.link.path().chunk)) {
            return behind.then_some(Step::Idle);
        } else if let Err(step) = self.afford(transport, Amount::message(0)) {
            return Some(step);
        }
        self.channel.allowance.spend_bare(1);
        self.set_phase(id, Phase::Streaming);
        self.leave_backlog(id);
        self.channel.streamed_writes += 1;
        self.channel.streams.push_back(Stream {
            source: Source::Op { id, last: false },
            token: 0,
            range: 0..len,
        });
        self.schedule();
        Some(Step::Advanced)
    }

    /// Writes the next frame of the write that is the first stream.
    pub(super) fn advance_streamed_write(&mut self, transport: &mut impl Transport, id: Id<Op>) -> Step {
        let Op { header, phase, report, len, .. } = *self.op(id);
        let first = header.extend(self.op(id).extension());
        let start = self.channel.streams[0].range.start;
        let (head, end) = match (phase, report) {
            (Phase::Framing, Report::Nobody) => {
                let step = self.break_off(transport, Kind::WriteMore, 0);
                if step == Step::Advanced {
                    self.end_streamed_write();
                    self.written(id);
                }
                return step;
            }
            (Phase::Framing, _) => (Header::bare(Kind::WriteMore).into(), start + self.link.path().chunk),
            // Its credit is spent, so even an abandoned one must be announced.
            (_, Report::Nobody) => (first, 0),
            _ => (first, self.link.path().chunk),
        };
        let last = end >= len;
        self.write_frame(transport, head, Source::Op { id, last }, start..end.min(len), |turn| {
            turn.set_phase(id, Phase::Framing);
            turn.channel.streams[0].range.start = end;
            if last {
                turn.end_streamed_write();
            }
        })
    }

    fn end_streamed_write(&mut self) {
        self.channel.streams.pop_front();
        self.channel.streamed_writes -= 1;
    }
}
