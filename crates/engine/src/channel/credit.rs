//! Credit flow control, which bounds what a receiver keeps without ever leaving a link undrained.
//!
//! A sender spends one *message* credit on each message or request, and *byte* credit on eager payloads. The receiver
//! tops it up to the channel's *limit*, as far as its budget allows.
//!
//! A sender that runs out says `Starved` and waits. The answer brings credit, or says that none is coming:
//! then payloads stay at the sender, or, without message credit, posts to that peer would block.
//!
//! A program takes its injects as sent, so those of a sender that closes or exits may *overdraw* its credit, once.
//!
//! A burst that merely outruns its receiver stays eager, and a channel that asks gets a higher limit: up to four eager
//! messages or 1 MiB, lent from a pool the size of the budget. So does one whose single message takes over half its limit,
//! until half the pool is lent. A sender of short messages may get up to 4,096 of them, from a quarter of the budget, except
//! while that is nearly used up. A channel keeps its limit until it ends.

use ferrofab_core::Fault;
use zerocopy::IntoBytes;

use super::operation::{Op, Report};
use super::{Step, Turn};
use crate::Transport;
use crate::amount::Amount;
use crate::faults::violation;
use crate::limits::{MAX_INJECT, MAX_INJECT_BACKLOG, MAX_PAYLOAD};
use crate::slab::Id;
use crate::wire::{Header, Kind, feature, flag};

/// A peer that has left this many answers unread gets no credit to ask for more.
const MAX_UNSENT_ANSWERS: usize = 1024;

/// The most messages that a limit is raised to.
const MAX_LENT_LIMIT: usize = 4096;

/// Enough for all the injects that a channel takes while it is backed up.
const OVERDRAFT: Amount = Amount { messages: 4096, bytes: MAX_INJECT_BACKLOG + MAX_INJECT };

/// The credit that a channel has for sending.
#[derive(Default)]
pub(super) struct Allowance {
    pub(super) left: Amount,
    /// Further messages, which must be offers or requests.
    for_offers: usize,
    overdraft: Amount,
    /// The endpoint is closing, or the process exiting.
    pub(super) parting: bool,
    /// `Starved` has gone, and its answer has not come.
    asked: bool,
    pub(super) no_messages: bool,
    no_bytes: bool,
}

impl Allowance {
    /// Whether a short message must leave its payload here.
    pub(super) fn must_offer(&self, len: usize) -> bool {
        (self.no_bytes && len > self.left.bytes) || (self.left.messages == 0 && self.for_offers > 0)
    }

    /// Pays for frames that carry no eager payload.
    pub(super) fn spend_bare(&mut self, messages: usize) {
        let own = messages.min(self.left.messages);
        self.left.messages -= own;
        self.for_offers -= messages - own;
    }
}

/// The credit that a channel gives its peer.
#[derive(Default)]
pub(super) struct Grant {
    pub(super) limit: Amount,
    /// What the sender has, counting what is on its way there.
    out: Amount,
    overdraft: Amount,
    /// The size of a payload that took over half the limit by itself, or 0.
    long_payload: usize,
    /// Enough has been spent that the next frame should carry credit.
    low: bool,
    /// So much has that a `Credit` frame should go, if there is any to give.
    pub(super) due: bool,
    /// The sender waits for an answer about a payload of this size.
    question: Option<usize>,
    /// The channel is among those that wait for room in the budget.
    pub(super) waiting: bool,
}

impl Grant {
    #[inline(always)]
    pub(super) fn covers(&self, cost: Amount) -> bool {
        self.out.covers(cost)
    }

    pub(super) fn messages_out(&self) -> usize {
        self.out.messages
    }

    /// Makes up what the credit lacks for `cost`.
    #[cold]
    fn overdraw(&mut self, cost: Amount) -> Result<(), Fault> {
        let lack = cost.beyond(self.out);
        if !self.overdraft.covers(lack) {
            return Err(violation(&"the peer overran its credit"));
        }
        self.overdraft = self.overdraft - lack;
        self.out = self.out + lack;
        Ok(())
    }

    /// Returns whether a `Credit` frame is now due.
    #[inline(always)]
    fn spend(&mut self, cost: Amount) -> bool {
        self.out = self.out - cost;
        let spent = self.limit - self.out;
        let used =
            |parts| parts * spent.messages >= self.limit.messages || parts * spent.bytes > self.limit.bytes;
        if !used(8) {
            return false;
        }
        let due = used(2);
        self.low = true;
        self.due |= due;
        if 2 * cost.bytes > self.limit.bytes {
            self.long_payload = cost.bytes;
        }
        due
    }

    /// A frame has gone with this header.
    #[inline(always)]
    pub(super) fn sent(&mut self, header: &Header) {
        if std::mem::take(&mut self.low) {
            self.out = self.out + credit_in(header);
        }
    }
}

#[inline(always)]
fn credit_in(header: &Header) -> Amount {
    Amount { messages: header.grant_messages.into(), bytes: header.grant_bytes as usize }
}

impl Turn<'_> {
    /// Sets the limit, and returns a header with the first grant, for the handshake.
    pub(super) fn open_credit(&mut self) -> Header {
        self.channel.grant.limit = self.common.config.reserve;
        self.channel.grant.out = Amount::ZERO;
        self.channel.grant.low = true;
        self.channel.grant.due = true;
        let header = self.with_credit(Header::bare(Kind::Credit));
        self.channel.grant.sent(&header);
        self.channel.grant.overdraft = self.overdraft_with(&header);
        header
    }

    /// Takes the peer's first grant.
    pub(super) fn take_first_credit(&mut self, header: &Header) {
        self.take_credit(header);
        self.channel.allowance.overdraft = self.overdraft_with(header);
    }

    /// A receiver that had no room at the start allows no overdraft, so peers that come and go cannot swamp it.
    fn overdraft_with(&self, first: &Header) -> Amount {
        let allowed =
            self.link.has_feature(feature::OVERDRAFT) && credit_in(first).covers(Amount::message(1));
        if allowed { OVERDRAFT } else { Amount::ZERO }
    }

    /// Makes up what the allowance lacks for an inject, if the channel is parting.
    pub(super) fn overdraw(&mut self, id: Id<Op>, cost: Amount) {
        let allowance = &mut self.channel.allowance;
        let lack = cost.beyond(allowance.left);
        if allowance.parting
            && self.common.work.ops[id].report == Report::Inject
            && allowance.overdraft.covers(lack)
        {
            allowance.overdraft = allowance.overdraft - lack;
            allowance.left = allowance.left + lack;
        }
    }

    /// Adds the credit that the peer can have, if it is low. [`Grant::sent`] follows once the frame has gone.
    #[inline(always)]
    pub(super) fn with_credit(&mut self, header: Header) -> Header {
        let credit = if self.channel.grant.low { self.again().top_up() } else { Amount::ZERO };
        // No limit is more than its field can hold.
        Header { grant_messages: credit.messages as u16, grant_bytes: credit.bytes as u32, ..header }
    }

    #[inline(never)]
    fn top_up(&mut self) -> Amount {
        let Grant { limit, out, .. } = self.channel.grant;
        let own = self.remote().held;
        let share = self.matcher().budget().share(limit, out, own);
        Amount { messages: if self.reads_answers() { share.messages } else { 0 }, ..share }
    }

    fn reads_answers(&self) -> bool {
        self.channel.unsent_answers() < MAX_UNSENT_ANSWERS
    }

    /// Writes the `Credit` frame that is due. Returns whether there was room.
    pub(super) fn write_credit(&mut self, transport: &mut impl Transport) -> bool {
        // A payload of over half the limit makes a `Credit` frame due, which in an exchange would be one more write
        // before each answer. With a limit of twice its size, the answer carries the credit. That saves little, so
        // half the budget is left to lend to channels that run out, whose payloads would otherwise go by rendezvous.
        let bytes = 2 * std::mem::take(&mut self.channel.grant.long_payload);
        self.raise_limit(Amount { messages: 0, bytes }, 2);
        self.channel.grant.low = true;
        let mut header = self.with_credit(Header::bare(Kind::Credit));
        if self.channel.grant.out.messages == 0 && header.grant_messages == 0 && self.reads_answers() {
            let budget = self.common.matchers[self.channel.bindings.matcher].budget();
            header.grant_messages =
                budget.share_for_offers(self.common.remotes.get(self.channel.origin.remote)) as u16;
            header.flags = if header.grant_messages > 0 { flag::FOR_OFFERS } else { 0 };
        }
        if let Some(needed) = self.channel.grant.question {
            let out = self.channel.grant.out + credit_in(&header);
            header.flags |= flag::ANSWER;
            header.flags |= if out.messages == 0 { flag::NO_MESSAGES } else { 0 };
            header.flags |= if out.bytes < needed { flag::NO_BYTES } else { 0 };
        }
        let needed = header.flags != 0 || credit_in(&header) != Amount::ZERO;
        if needed && !self.link.write_bare(transport, header.as_bytes()) {
            return false;
        }
        self.channel.grant.sent(&header);
        self.channel.grant.question = None;
        self.channel.grant.due = !self.reads_answers();
        let grant = &mut self.channel.grant;
        if grant.out != grant.limit && !std::mem::replace(&mut grant.waiting, true) {
            let key = self.channel.origin.channel.id();
            self.matcher().budget().wait_for_room(key);
        }
        true
    }

    /// Takes the credit that any frame may carry.
    #[inline(always)]
    pub(super) fn take_credit(&mut self, header: &Header) {
        let credit = credit_in(header);
        if credit == Amount::ZERO {
            return;
        }
        let allowance = &mut self.channel.allowance;
        allowance.left.messages = allowance.left.messages.saturating_add(credit.messages);
        allowance.left.bytes = allowance.left.bytes.saturating_add(credit.bytes);
        allowance.no_messages &= credit.messages == 0;
        allowance.no_bytes &= credit.bytes == 0;
        if self.channel.backlog.is_some() || self.channel.refused {
            self.schedule();
        }
    }

    /// Charges the peer for a message or a request.
    #[inline(always)]
    pub(super) fn spend(&mut self, bytes: usize) -> Result<(), Fault> {
        if !self.channel.grant.covers(Amount::message(bytes)) {
            self.channel.grant.overdraw(Amount::message(bytes))?;
        }
        if self.channel.grant.spend(Amount::message(bytes)) {
            self.schedule();
        }
        Ok(())
    }

    /// Whether there is credit for `cost`. If not, it asks for some, and the step says how that went.
    pub(super) fn afford(&mut self, transport: &mut impl Transport, cost: Amount) -> Result<(), Step> {
        let allowance = &self.channel.allowance;
        if allowance.left.covers(cost) || (cost.bytes == 0 && allowance.for_offers > 0) {
            return Ok(());
        } else if allowance.asked || allowance.no_messages {
            return Err(Step::Idle);
        }
        let step = self.write_bare(transport, Header::new(Kind::Starved, 0, 0, cost.bytes as u64, 0).into());
        self.channel.allowance.asked = step == Step::Advanced;
        self.common.work.tally.credit_stalls += u64::from(step == Step::Advanced);
        Err(step)
    }

    pub(super) fn on_credit(&mut self, header: &Header) {
        if header.has(flag::FOR_OFFERS) {
            let allowance = &mut self.channel.allowance;
            allowance.left.messages = allowance.left.messages.saturating_sub(header.grant_messages.into());
            allowance.for_offers = allowance.for_offers.saturating_add(header.grant_messages.into());
        }
        if header.has(flag::ANSWER) {
            let allowance = &mut self.channel.allowance;
            allowance.asked = false;
            allowance.no_bytes = header.has(flag::NO_BYTES);
            allowance.no_messages = header.has(flag::NO_MESSAGES);
            if allowance.no_messages {
                self.free_depth_of_backlog();
            }
            self.schedule();
        }
    }

    /// A sender that runs out gets a higher limit, while the budget can lend one.
    pub(super) fn on_starved(&mut self, header: &Header) {
        let Grant { limit, out, .. } = self.channel.grant;
        let needed = header.a.min(MAX_PAYLOAD as u64) as usize;
        if out.bytes < needed || out.messages > 0 {
            self.raise_limit(Amount { messages: 0, bytes: limit.bytes.max(needed).saturating_mul(2) }, 1);
        }
        if needed.saturating_mul(limit.messages) <= limit.bytes {
            self.raise_limit(Amount { messages: (2 * limit.messages).min(MAX_LENT_LIMIT), bytes: 0 }, 4);
        }
        self.channel.grant.question = Some(needed);
        self.channel.grant.due = true;
        self.schedule();
    }

    /// Brings the limit up to `wanted`, or as near as its ceiling and one part in `parts` of the budget allow.
    fn raise_limit(&mut self, wanted: Amount, parts: usize) {
        let ceiling = self.link.eager_limit().saturating_mul(4).clamp(1 << 20, MAX_PAYLOAD);
        let limit = self.channel.grant.limit;
        let messages = wanted.messages.saturating_sub(limit.messages);
        let bytes = wanted.bytes.min(ceiling).saturating_sub(limit.bytes);
        self.channel.grant.limit = limit + self.matcher().budget().lend(Amount { messages, bytes }, parts);
    }
}
