//! Long messages within a host: the receiver copies from the sender's memory whenever the link has nothing for it.
//!
//! The payload is pulled as usual, and comes in order from its start. The receiver *fetches* from its end, and the send is
//! done when the two meet. So a quick link carries nearly all of it, a slow one a part, and a sender that computes none.

use super::operation::{Op, Phase, Report};
use super::output::{Source, Stream};
use super::rendezvous::Landing;
use super::{Step, Turn};
use crate::slab::Id;
use crate::wire::{Header, Kind, flag};
use crate::{Fetched, Transport};

/// The sender looks at its input after each frame of this size, so it wastes little once the two have met.
pub(super) const LENT_CHUNK: usize = 32 << 10;
/// One fetch, which is long enough to hide the cost of its system call.
const FETCH: usize = 64 << 10;
/// One fetch while the peer fetches too, and so writes no frames.
const FETCH_IN_EXCHANGE: usize = 512 << 10;
/// The bytes after which other links have their turn.
const PER_TURN: usize = 4 << 20;
/// How many of a channel's oldest unfinished landings are looked at for a loan.
const LOOKED_AT: usize = 4;
/// How many finished ones are passed over for those. They stay until the sender is heard from.
const PASSED_OVER: usize = 1024;

impl Turn<'_> {
    /// The address and key by which the peer can fetch the payload, if it can.
    pub(super) fn lend(&mut self, transport: &mut impl Transport, id: Id<Op>) -> Option<(u64, u64)> {
        let key = transport.local()?.lend(self.link.id())?;
        Some((self.op(id).memory.as_ptr().expose_provenance() as u64, key))
    }

    /// Ends the loan of an operation's memory. Returns whether the peer has fetched none of it unannounced.
    pub(super) fn recall(&mut self, transport: &mut impl Transport, id: Id<Op>) -> bool {
        !self.op(id).lent || transport.local().is_some_and(|local| local.recall(self.link.id()))
    }

    /// Takes a step of the streams, unless fetching comes first.
    pub(super) fn fetch_or_stream(&mut self, transport: &mut impl Transport) -> Step {
        let is_lent =
            |stream: &Stream| matches!(stream.source, Source::Op { id, .. } if self.common.work.ops[id].lent);
        let lends = self.channel.streams.front().is_some_and(is_lent);
        match self.fetch(transport, if lends { FETCH_IN_EXCHANGE } else { FETCH }) {
            // The peer fetches too, so neither spends its time on frames.
            step @ (Step::Advanced | Step::Blocked) if lends => step,
            Step::Idle => self.advance_stream(transport),
            step if self.advance_stream(transport) == Step::Advanced || step == Step::Advanced => {
                Step::Advanced
            }
            _ => Step::Blocked,
        }
    }

    /// Fetches for the oldest landing that can, until the link has input.
    fn fetch(&mut self, transport: &mut impl Transport, most: usize) -> Step {
        let landings = &mut self.common.work.landings;
        let oldest = landings.starting_at(self.channel.landings.first()).take(PASSED_OVER);
        let unfinished = oldest.filter(|id| landings[*id].receive.is_some());
        let found = unfinished.take(LOOKED_AT).find(|id| landings[*id].loan.is_some());
        let (Some(id), Some(local)) = (found, transport.local()) else { return Step::Idle };
        let landing = &mut landings[id];
        for _ in 0..PER_TURN / most {
            let (Some((address, key)), Some(receive)) = (landing.loan, &landing.receive) else {
                return Step::Idle;
            };
            if landing.has_met() {
                self.finish_fetched(id);
                return Step::Advanced;
            }
            let start = landing.fetched_from.saturating_sub(most).max(landing.cursor);
            let to = receive.memory.as_ptr().wrapping_add(start);
            let to = std::ptr::slice_from_raw_parts_mut(to, landing.fetched_from - start);
            // SAFETY: the range is within what the receive, which is contiguous, has room for.
            match unsafe { local.fetch(self.link.id(), to, address.wrapping_add(start as u64), key) } {
                Fetched::Done => landing.fetched_from = start,
                Fetched::Busy => return Step::Blocked,
                Fetched::Refused => landing.loan = None,
            }
        }
        self.common.agenda.stir();
        Step::Blocked
    }

    /// Completes the receive. Its landing stays, to take the frames that are on their way.
    pub(super) fn finish_fetched(&mut self, id: Id<Landing>) {
        let token = self.common.work.landings.downgrade(id).token();
        let arrival = &mut self.common.work.landings[id].arrival;
        arrival.wants_reply = false;
        let header = Header::new(Kind::Decline, flag::FETCHED, arrival.token, token.into(), 0);
        self.answer(header, Vec::new());
        self.report_landing(id, Ok(()));
        self.count_abandoned();
    }

    /// The receiver has all of a payload that it pulled.
    pub(super) fn on_fetched(&mut self, id: Id<Op>) {
        let op = self.op(id);
        op.header.flags &= !(flag::ACK_DELIVERY | flag::ACK_MATCH);
        match op.phase {
            Phase::Unanswered => self.complete(id, Ok(())),
            Phase::Streaming if op.report != Report::Nobody => self.abandon_op(id, Ok(())),
            _ => {}
        }
    }
}
