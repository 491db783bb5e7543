//! Credit flow control, which bounds what a receiver keeps without ever leaving a link undrained.
//!
//! A sender spends one *message* credit on each message or request, and *byte* credit on eager payloads.
//! The receiver tops each link up to its window while its context is under budget. Over budget, a link gets
//! only what is left of its reserve, so one flood does not stop other peers. At twice the budget, which only
//! peers that have gone can fill, nobody gets any.
//!
//! A sender that runs out says `Starved` and waits. The answer brings credit, or says that none is coming:
//! then payloads stay at the sender, or, without message credit, posts to that peer would block.

use std::ops::{Add, Sub};

use ferrofab_core::Fault;

use super::{Link, ReceiveContext, Remote, State, violation};
use crate::limits::MAX_PAYLOAD;
use crate::settings::Config;
use crate::slab::{Id, Slab, Weak};
use crate::wire::{Header, Kind, flag};

/// A link whose peer has left this many answers unread gets no credit to ask for more.
const MAX_UNSENT_ANSWERS: usize = 1024;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Amount {
    pub(crate) messages: usize,
    pub(crate) bytes: usize,
}

impl Amount {
    pub(super) const ZERO: Self = Self { messages: 0, bytes: 0 };

    #[inline(always)]
    pub(super) fn message(bytes: usize) -> Self {
        Self { messages: 1, bytes }
    }

    #[inline(always)]
    pub(super) fn covers(self, cost: Self) -> bool {
        self.messages >= cost.messages && self.bytes >= cost.bytes
    }
}

impl Add for Amount {
    type Output = Self;

    #[inline(always)]
    fn add(self, other: Self) -> Self {
        Self { messages: self.messages + other.messages, bytes: self.bytes + other.bytes }
    }
}

impl Sub for Amount {
    type Output = Self;

    #[inline(always)]
    fn sub(self, other: Self) -> Self {
        Self { messages: self.messages - other.messages, bytes: self.bytes - other.bytes }
    }
}

/// Where something that the receiver keeps came from.
#[derive(Clone, Copy)]
pub(super) struct Origin {
    /// It lives as long as anything is held against it.
    pub(super) remote: Id<Remote>,
    pub(super) link: Weak<Link>,
}

/// The sending side of a link.
#[derive(Default)]
pub(super) struct Allowance {
    pub(super) left: Amount,
    /// `Starved` has gone, and its answer has not come.
    pub(super) asked: bool,
    pub(super) no_messages: bool,
    pub(super) no_bytes: bool,
}

/// The receiving side of a link.
#[derive(Default)]
pub(super) struct Grant {
    window: Amount,
    /// What the sender has, counting what is on its way there.
    out: Amount,
    /// The bytes by which the window is larger than the reserve.
    loan: usize,
    /// The size of a payload that took over half the window by itself, or 0.
    cramped_by: usize,
    /// Enough is owed to be worth working out for an express send.
    pub(super) ripe: bool,
    /// A `Credit` frame should go, if there is any to give.
    due: bool,
    /// The sender waits for an answer about a payload of this size.
    question: Option<usize>,
    /// The link is in its context's list of those to top up when there is room.
    waiting: bool,
}

impl Allowance {
    /// Returns whether there was any credit to add.
    #[inline(always)]
    pub(super) fn add(&mut self, credit: Amount) -> bool {
        if credit == Amount::ZERO {
            return false;
        }
        self.left.messages = self.left.messages.saturating_add(credit.messages);
        self.left.bytes = self.left.bytes.saturating_add(credit.bytes);
        self.no_messages &= credit.messages == 0;
        self.no_bytes &= credit.bytes == 0;
        true
    }
}

impl Grant {
    #[inline(always)]
    pub(super) fn is_full(&self) -> bool {
        self.out == self.window
    }

    #[inline(always)]
    pub(super) fn out(&self) -> Amount {
        self.out
    }

    /// Returns whether the sender now has so little that a `Credit` frame is due.
    #[inline(always)]
    pub(super) fn spend(&mut self, cost: Amount) -> bool {
        self.out = self.out - cost;
        let used = |parts: usize| {
            let owed = self.window - self.out;
            parts * owed.messages >= self.window.messages || parts * owed.bytes > self.window.bytes
        };
        if !used(8) {
            return false;
        }
        let due = used(2);
        (self.ripe, self.due) = (true, self.due | due);
        if cost.messages == 1 && 2 * cost.bytes > self.window.bytes {
            self.cramped_by = cost.bytes;
        }
        due
    }

    #[inline(always)]
    pub(super) fn sent(&mut self, credit: Amount) {
        (self.out, self.ripe) = (self.out + credit, false);
    }
}

/// What a receive context keeps for its senders.
#[derive(Default)]
pub(super) struct Budget {
    held: Amount,
    lent: usize,
    waiting: Vec<Weak<Link>>,
}

impl Header {
    #[inline(always)]
    pub(super) fn grant(&self) -> Amount {
        Amount { messages: self.grant_messages.into(), bytes: self.grant_bytes as usize }
    }

    /// The limits on the settings make a window fit the fields.
    #[inline(always)]
    pub(super) fn granting(self, credit: Amount) -> Self {
        Self { grant_messages: credit.messages as u16, grant_bytes: credit.bytes as u32, ..self }
    }
}

/// All the credit that a link can have now.
#[inline(never)]
pub(super) fn top_up(
    link: &Link,
    contexts: &Slab<ReceiveContext>,
    remotes: &Slab<Remote>,
    config: &Config,
) -> Amount {
    let (held, own) = (contexts[link.bindings().receive].budget.held, remotes[link.remote()].held);
    let share = |pick: fn(Amount) -> usize| {
        let (window, out) = (pick(link.grant.window), pick(link.grant.out));
        match pressure(pick(held), pick(config.budget)) {
            0 => window - out,
            1 => pick(config.reserve).saturating_sub(pick(own) + out),
            _ => 0,
        }
    };
    let reads_answers = link.output.unsent_answers() < MAX_UNSENT_ANSWERS;
    Amount {
        messages: if reads_answers { share(|amount| amount.messages) } else { 0 },
        bytes: share(|amount| amount.bytes),
    }
}

/// 0 under the budget, 1 over it, and 2 at twice the budget.
#[inline]
fn pressure(held: usize, budget: usize) -> u8 {
    u8::from(held >= budget) + u8::from(held >= 2 * budget)
}

impl State {
    /// Gives a link its window. The next frame carries the credit.
    pub(super) fn open_credit(&mut self, id: Id<Link>) {
        self.links[id].grant = Grant { window: self.config.reserve, due: true, ..Grant::default() };
    }

    pub(super) fn return_loan(&mut self, id: Id<Link>) {
        let link = &mut self.links[id];
        if link.grant.loan > 0 {
            self.receive_contexts[link.bindings().receive].budget.lent -=
                std::mem::take(&mut link.grant.loan);
        }
    }

    /// Puts into `header` all the credit that the link can have now.
    pub(super) fn add_credit(&self, id: Id<Link>, header: &mut Header) {
        let link = &self.links[id];
        if !link.grant.is_full() {
            *header = header.granting(top_up(link, &self.receive_contexts, &self.remotes, &self.config));
        }
    }

    /// The `Credit` frame that the link should send now. [`credit_settled`](Self::credit_settled) follows.
    pub(super) fn credit_frame(&self, id: Id<Link>) -> Option<Header> {
        let grant = &self.links[id].grant;
        let mut header = Header::bare(Kind::Credit);
        self.add_credit(id, &mut header);
        let Some(needed) = grant.question else {
            return (header.grant() != Amount::ZERO).then_some(header);
        };
        let out = grant.out + header.grant();
        header.flags = flag::ANSWER;
        header.flags |= if out.messages == 0 { flag::NO_MESSAGES } else { 0 };
        header.flags |= if out.bytes < needed { flag::NO_BYTES } else { 0 };
        Some(header)
    }

    #[inline]
    pub(super) fn credit_is_due(&self, id: Id<Link>) -> bool {
        self.links[id].grant.due
    }

    /// The link has had what it can. If that was not all, it is topped up when there is room.
    pub(super) fn credit_settled(&mut self, id: Id<Link>) {
        let weak = self.links.downgrade(id);
        let link = &mut self.links[id];
        link.grant.question = None;
        link.grant.due = link.output.unsent_answers() >= MAX_UNSENT_ANSWERS;
        if !link.grant.is_full() && !std::mem::replace(&mut link.grant.waiting, true) {
            let waiting = &mut self.receive_contexts[link.bindings().receive].budget.waiting;
            if waiting.len() == waiting.capacity() {
                waiting.retain(|other| self.links.upgrade(*other).is_some());
            }
            waiting.push(weak);
        }
    }

    /// Takes the credit that any frame may carry.
    pub(super) fn take_credit(&mut self, id: Id<Link>, header: &Header) {
        let link = &mut self.links[id];
        if link.allowance.add(header.grant()) && link.express_below == 0 {
            self.mark_busy(id);
        }
    }

    /// Charges the peer for a message or a request.
    pub(super) fn spend(&mut self, id: Id<Link>, bytes: usize) -> Result<(), Fault> {
        let (grant, cost) = (&mut self.links[id].grant, Amount::message(bytes));
        if !grant.out.covers(cost) {
            return Err(violation(&"the peer overran its credit"));
        }
        if grant.spend(cost) {
            self.mark_busy(id);
        }
        Ok(())
    }

    pub(super) fn on_credit(&mut self, id: Id<Link>, header: &Header) {
        if header.has(flag::ANSWER) {
            let allowance = &mut self.links[id].allowance;
            allowance.asked = false;
            allowance.no_bytes = header.has(flag::NO_BYTES);
            allowance.no_messages = header.has(flag::NO_MESSAGES);
            if allowance.no_messages {
                self.park_backlog(id);
            }
            self.mark_busy(id);
        }
    }

    /// A link that runs out of byte credit gets a larger window, while its context can lend one.
    pub(super) fn on_starved(&mut self, id: Id<Link>, header: &Header) {
        let link = &mut self.links[id];
        let needed = header.a.min(MAX_PAYLOAD as u64) as usize;
        if link.grant.out.bytes < needed || link.grant.out.messages > 0 {
            let wanted = link.grant.window.bytes.max(needed).saturating_mul(2);
            self.widen(id, wanted, self.config.budget.bytes);
        }
        let grant = &mut self.links[id].grant;
        (grant.question, grant.due) = (Some(needed), true);
        self.mark_busy(id);
    }

    /// A payload of over half the window makes a `Credit` frame due, which in an exchange would be one more write
    /// before each answer. In a window of twice its size, the answer carries the credit. That saves little, so
    /// half the pool is left for links that run out, whose payloads would otherwise go by rendezvous.
    pub(super) fn widen_if_cramped(&mut self, id: Id<Link>) {
        let payload = std::mem::take(&mut self.links[id].grant.cramped_by);
        if payload > 0 {
            self.widen(id, 2 * payload, self.config.budget.bytes / 2);
        }
    }

    /// Brings the link's window up to `wanted` bytes, or as near as its ceiling allows with its context lending no
    /// more than `pool` in all.
    fn widen(&mut self, id: Id<Link>, wanted: usize, pool: usize) {
        let link = &mut self.links[id];
        let budget = &mut self.receive_contexts[link.bindings().receive].budget;
        let wanted = wanted.min(link.eager_limit.saturating_mul(4).clamp(1 << 20, MAX_PAYLOAD));
        let loan = wanted.saturating_sub(link.grant.window.bytes).min(pool.saturating_sub(budget.lent));
        budget.lent += loan;
        link.grant.loan += loan;
        link.grant.window.bytes += loan;
    }

    /// The receiver starts to keep something for a sender.
    pub(super) fn hold(&mut self, origin: Origin, amount: Amount) {
        let remote = &mut self.remotes[origin.remote];
        remote.held = remote.held + amount;
        let budget = &mut self.receive_contexts[self.endpoints[remote.endpoint].bindings().receive].budget;
        budget.held = budget.held + amount;
    }

    /// The receiver stops keeping it. This may be the end of `origin.remote`.
    pub(super) fn release(&mut self, origin: Origin, amount: Amount) {
        let remote = &mut self.remotes[origin.remote];
        remote.held = remote.held - amount;
        let context = self.endpoints[remote.endpoint].bindings().receive;
        let (budget, limit) = (&mut self.receive_contexts[context].budget, self.config.budget);
        let levels =
            |held: Amount| (pressure(held.messages, limit.messages), pressure(held.bytes, limit.bytes));
        let before = levels(budget.held);
        budget.held = budget.held - amount;
        if levels(budget.held) != before {
            while let Some(weak) = self.receive_contexts[context].budget.waiting.pop() {
                if let Some(id) = self.links.upgrade(weak) {
                    self.links[id].grant.waiting = false;
                    self.ask_top_up(id);
                }
            }
        } else if let Some(id) = self.links.upgrade(origin.link).filter(|id| self.links[*id].grant.waiting) {
            self.ask_top_up(id);
        }
        self.forget_if_unused(origin.remote);
    }

    fn ask_top_up(&mut self, id: Id<Link>) {
        self.links[id].grant.due = true;
        self.mark_busy(id);
    }
}
