//! Getting memory back from a peer that does not help: cancels, timeouts and aborts.
//!
//! An operation that has started is *abandoned*: the program gets its completion, and what stays behind, with no memory,
//! keeps the stream whole and takes the peer's late answers. Memory that a device may touch cannot be abandoned. It gets
//! `cancel_timeout`, and then its link is ended.

use std::time::Duration;

use ferrofab_core::{ErrorKind, Fault, Operation};

use super::operation::{Op, Phase, Report};
use super::output::Source;
use super::rendezvous::{Landing, Way};
use super::{Channels, Common, Step, Turn};
use crate::Transport;
use crate::deadlines::{Cause, Subject};
use crate::faults::{CANCELLED, PEER_GAVE_UP};
use crate::index::Key;
use crate::names::{EndpointKey, MatcherKey, RemoteKey};
use crate::slab::Id;
use crate::wire::{Header, Kind, Verdict, feature, flag};

/// The abandoned operations that one peer may leave unanswered.
const MAX_ABANDONED: u32 = 1 << 18;

const ABORTED: Fault = Fault::new(ErrorKind::Cancelled, &"the program aborted its peer");
const CUT: Fault = Fault::new(ErrorKind::PeerLost, &"the link was ended to give up on an operation");

/// Pieces of a multi-receive buffer have a key of their own.
fn landing_key(context: u64, matcher: MatcherKey, piece: bool) -> Key {
    (context, u64::from(piece) << 32 | u64::from(matcher.number()))
}

impl Channels {
    /// Cancels an operation of the endpoint that has not started, or else one that has, or else a matched receive.
    /// Returns whether that was undone.
    pub(crate) fn cancel(
        &mut self,
        transport: &mut impl Transport,
        (matcher, endpoint): (MatcherKey, Option<EndpointKey>),
        context: u64,
        common: &mut Common,
    ) -> bool {
        let now = transport.now();
        let key = (context, endpoint.map_or(0, EndpointKey::number).into());
        let found = common.work.waiting.first(key).or_else(|| {
            self.index_work(common);
            common.work.under_way.first(key)
        });
        if let Some(id) = found {
            return self.turn(common.work.ops[id].channel, common).cancel_op(transport, id, now);
        }
        self.cancel_landing(landing_key(context, matcher, false), now, common);
        self.cancel_pieces(matcher, context, now, common);
        false
    }

    /// Gives up on the messages that are still arriving in a multi-receive buffer.
    pub(crate) fn cancel_pieces(
        &mut self,
        matcher: MatcherKey,
        context: u64,
        now: Duration,
        common: &mut Common,
    ) {
        self.index_work(common);
        while self.cancel_landing(landing_key(context, matcher, true), now, common) {}
    }

    fn cancel_landing(&mut self, key: Key, now: Duration, common: &mut Common) -> bool {
        let Some(id) = common.work.arriving.first(key) else { return false };
        self.landing_turn(id, common).warn_landing(id, Cause::Cancel, now);
        true
    }

    /// A program that never cancels what is under way never pays for finding it.
    fn index_work(&mut self, common: &mut Common) {
        if std::mem::replace(&mut common.work.indexed, true) {
            return;
        }
        for key in self.table.select(|_| true) {
            let mut turn = self.turn(key, common);
            let ops = Vec::from_iter(turn.common.work.ops.starting_at(turn.channel.operations.first()));
            ops.into_iter().for_each(|id| turn.index_op(id));
            let landings =
                Vec::from_iter(turn.common.work.landings.starting_at(turn.channel.landings.first()));
            landings.into_iter().for_each(|id| turn.index_landing(id));
        }
    }

    /// Acts on the deadlines that have passed.
    #[cold]
    pub(crate) fn run_deadlines(&mut self, transport: &mut impl Transport, common: &mut Common) {
        let now = transport.now();
        while let Some((_, subject)) = common.completions.deadlines.next().filter(|(at, _)| *at <= now) {
            match subject {
                Subject::Operation(place) => {
                    let id = Id::at(place);
                    self.turn(common.work.ops[id].channel, common).expire_op(transport, id, now);
                }
                Subject::Landing(place) => {
                    self.landing_turn(Id::at(place), common).expire_landing(Id::at(place), now)
                }
                Subject::Posted { matcher, tagged, place } => {
                    common.matchers[matcher].expire(
                        tagged,
                        place,
                        &mut common.remotes,
                        &mut common.completions,
                    );
                }
                Subject::Sweep => self.sweep(transport, common),
            }
        }
    }

    /// Ends every link to a peer, fails the receives that name it, and drops its unmatched messages.
    pub(crate) fn abort(&mut self, remote: RemoteKey, common: &mut Common) {
        let fault = ABORTED.with_peer(&common.remotes.get(remote).address);
        for key in self.channels_of(remote, common) {
            let channel = &mut self.table[key];
            channel.inject_waits = false;
            let successor = channel.successor.take().and_then(|link| self.links.upgrade(link));
            for link in successor.into_iter().chain([channel.link]) {
                self.links[link].end(fault, &mut common.agenda);
            }
        }
        common.fail_directed(remote, fault);
        let matcher = &mut common.matchers[common.remotes.get(remote).bindings.matcher];
        for message in matcher.extract_unclaimed(|message| message.arrival.origin.remote == remote) {
            self.deliver_kept(None, message, common);
        }
    }
}

impl Turn<'_> {
    /// Lets `cancel` find an operation.
    #[inline(never)]
    pub(super) fn index_op(&mut self, id: Id<Op>) {
        let work = &mut self.common.work;
        let op = &work.ops[id];
        if matches!(op.report, Report::Always | Report::Failure) && op.warned.is_none() {
            work.under_way.insert((op.context, self.channel.endpoint.number().into()), id);
        }
    }

    pub(super) fn index_landing(&mut self, id: Id<Landing>) {
        let work = &mut self.common.work;
        if let Landing { receive: Some(receive), warned: None, .. } = &work.landings[id] {
            let key = landing_key(receive.context(), self.channel.bindings.matcher, receive.is_piece());
            work.arriving.insert(key, id);
        }
    }

    /// Starts the clock of a new operation.
    pub(super) fn set_timeout(&mut self, transport: &impl Transport, id: Id<Op>, timeout: Option<Duration>) {
        let deadlines = &mut self.common.completions.deadlines;
        self.common.work.ops[id].deadline =
            timeout.map(|timeout| deadlines.add(transport.now(), timeout, Subject::Operation(id.number())));
    }

    fn cancel_op(&mut self, transport: &mut impl Transport, id: Id<Op>, now: Duration) -> bool {
        let op = self.op(id);
        let harmless = matches!(op.phase, Phase::Waiting | Phase::Offered) || op.operation == Operation::Read;
        let undone = harmless && !op.is_with_device() && self.recall(transport, id);
        if undone {
            self.abandon_op(id, Err(CANCELLED));
        } else {
            self.warn_op(id, Cause::Cancel, now);
        }
        undone
    }

    /// Gives an operation `cancel_timeout` to end by itself.
    fn warn_op(&mut self, id: Id<Op>, cause: Cause, now: Duration) {
        self.withdraw_offer(id);
        let Common { work, completions, config, .. } = self.common;
        let op = &mut work.ops[id];
        op.warned = Some(cause);
        completions.deadlines.set(
            &mut op.deadline,
            now,
            config.cancel_timeout,
            Subject::Operation(id.number()),
        );
        work.under_way.remove(id);
    }

    fn expire_op(&mut self, transport: &mut impl Transport, id: Id<Op>, now: Duration) {
        let op = &mut self.common.work.ops[id];
        let fault = Fault::from(op.warned.unwrap_or(Cause::Timeout)).with_peer(self.link.address());
        if !op.is_with_device() {
            self.recall(transport, id);
            self.abandon_op(id, Err(fault));
        } else if op.warned.is_none() {
            self.warn_op(id, Cause::Timeout, now);
        } else {
            op.fault = Some(Box::new(fault));
            op.deadline
                .take()
                .into_iter()
                .for_each(|deadline| self.common.completions.deadlines.remove(deadline));
            self.link.end(CUT, &mut self.common.agenda);
        }
    }

    fn withdraw_offer(&mut self, id: Id<Op>) {
        let Op { phase, warned, header, .. } = *self.op(id);
        if phase == Phase::Offered && warned.is_none() && self.link.has_feature(feature::GIVING_UP) {
            self.answer(Header::new(Kind::Withdraw, 0, header.token, 0, 0), Vec::new());
        }
    }

    /// Ends an operation, for the program, whose memory no device or peer will touch.
    pub(super) fn abandon_op(&mut self, id: Id<Op>, status: Result<(), Fault>) {
        if matches!(self.op(id).phase, Phase::Waiting | Phase::OneSided) {
            return self.complete(id, status);
        }
        self.withdraw_offer(id);
        let op = &mut self.common.work.ops[id];
        if let Some(rest) = &self.channel.rest
            && matches!(rest.source, Source::Op { id: owner, .. } if owner == id)
        {
            let mut copy = self.common.staging.take(rest.range.len());
            while copy.len() < rest.range.len() {
                let bytes =
                    op.payload(rest.range.start + copy.len()..rest.range.end, &mut self.common.work.gathered);
                copy.extend_from_slice(&bytes[..bytes.len().min(rest.range.len() - copy.len())]);
            }
            self.common.staging.give(std::mem::replace(&mut op.copy, copy));
            op.copied_from = rest.range.start;
        }
        self.report(id, status);
        self.count_abandoned();
    }

    pub(super) fn count_abandoned(&mut self) {
        self.channel.abandoned += 1;
        if self.channel.abandoned > MAX_ABANDONED {
            self.link.end(CUT, &mut self.common.agenda);
        }
        // A fence may have been waiting for it.
        self.schedule();
    }

    /// Writes the frame that stands for the rest of an abandoned payload. The first release knows none.
    pub(super) fn break_off(&mut self, transport: &mut impl Transport, kind: Kind, token: u32) -> Step {
        if !self.link.has_feature(feature::GIVING_UP) {
            self.link.end(CUT, &mut self.common.agenda);
            return Step::Idle;
        }
        self.write_bare(transport, Header::new(kind, flag::BROKEN_OFF, token, 0, 0).into())
    }

    /// The sender takes back an offer, unless a receive or a claim has it.
    pub(super) fn on_withdraw(&mut self, header: &Header) {
        let channel = self.channel.origin.channel;
        if let Some(message) = self.matcher().take_offer(channel, Some(header.token)) {
            self.answer(Header::verdict(header.token, Verdict::GivenUp), Vec::new());
            self.common.work.withdrawn.push(message);
        }
    }

    /// The receiver wants no more of what it pulled. All of that may have gone by now.
    pub(super) fn on_decline(&mut self, header: &Header) {
        let ops = &self.common.work.ops;
        let pulled = |op: &Op| {
            op.channel == self.channel.origin.channel.id()
                && (op.operation, op.data) == (Operation::Send, header.a)
        };
        let Some(id) = ops.redeem(header.token).filter(|id| pulled(&ops[*id])) else { return };
        if header.has(flag::FETCHED) && ops[id].lent {
            self.on_fetched(id);
        } else if ops[id].phase == Phase::Streaming && ops[id].report != Report::Nobody {
            self.abandon_op(id, Err(PEER_GAVE_UP.with_peer(self.link.address())));
        }
    }

    /// Gives a matched receive `cancel_timeout` to end by itself, so that a peer that is only slow loses no message.
    fn warn_landing(&mut self, id: Id<Landing>, cause: Cause, now: Duration) {
        let Common { work, completions, config, .. } = self.common;
        let landing = &mut work.landings[id];
        landing.warned = Some(cause);
        if let Some(receive) = &mut landing.receive {
            completions.deadlines.set(
                &mut receive.deadline,
                now,
                config.cancel_timeout,
                Subject::Landing(id.number()),
            );
        }
        work.arriving.remove(id);
    }

    fn expire_landing(&mut self, id: Id<Landing>, now: Duration) {
        let token = self.common.work.landings.downgrade(id).token();
        let landing = &mut self.common.work.landings[id];
        let Landing { way, warned, arrival, .. } = *landing;
        let Some(cause) = warned else { return self.warn_landing(id, Cause::Timeout, now) };
        let fault = cause.after_match().with_peer(self.link.address());
        match way {
            Way::Reading => {
                let deadline = landing.receive.as_mut().and_then(|receive| receive.deadline.take());
                deadline.into_iter().for_each(|deadline| self.common.completions.deadlines.remove(deadline));
                self.link.end(CUT, &mut self.common.agenda);
            }
            Way::ToRead(..) => {
                self.channel.reads.retain(|other| *other != id);
                self.reply_given_up(&arrival);
                self.finish_landing(id, Err(fault));
            }
            Way::Eager | Way::Pulled => {
                if way == Way::Pulled && self.link.has_feature(feature::GIVING_UP) {
                    self.answer(Header::new(Kind::Decline, 0, arrival.token, token.into(), 0), Vec::new());
                }
                self.report_landing(id, Err(fault));
                self.count_abandoned();
            }
        }
    }
}
