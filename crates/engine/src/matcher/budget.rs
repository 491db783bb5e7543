//! What a receive context keeps for its senders, and so how much credit each may have.
//!
//! Under budget, a channel is topped up to its limit. Over budget, it gets only what is left of its reserve, so one
//! flood does not stop other peers. At twice the budget, nobody gets any.
//!
//! What peers that have gone left behind must not stop the others, so a channel that gets nothing for that reason still
//! gets credit for offers. Those complete only once they are matched, so they can be dropped with their channel.

use crate::amount::Amount;
use crate::names::ChannelKey;
use crate::remotes::Remote;

/// The first release sends empty messages on credit for offers. No credit is given once peers have left this many.
const MOST_LEFT_BEHIND: usize = 1 << 19;

pub(crate) struct Budget {
    size: Amount,
    reserve: Amount,
    held: Amount,
    /// How many of those messages came by channels that have ended.
    departed: usize,
    /// By how much the limits of its channels exceed their reserves.
    lent: Amount,
    /// The channels to top up when there is room.
    waiting: Vec<ChannelKey>,
}

impl Budget {
    pub(super) fn new(size: Amount, reserve: Amount) -> Self {
        Self { size, reserve, held: Amount::ZERO, departed: 0, lent: Amount::ZERO, waiting: Vec::new() }
    }

    /// 0 under the budget, 1 over it, and 2 at twice the budget.
    fn pressure(&self, pick: fn(Amount) -> usize) -> u8 {
        u8::from(pick(self.held) >= pick(self.size)) + u8::from(pick(self.held) >= 2 * pick(self.size))
    }

    /// The pressure of the messages from channels that last, or 2 if far too many others are held.
    fn live_pressure(&self) -> usize {
        let swamped = self.departed >= MOST_LEFT_BEHIND.max(4 * self.size.messages);
        if swamped { 2 } else { ((self.held.messages - self.departed) / self.size.messages).min(2) }
    }

    /// Whether it holds more messages than it should.
    pub(crate) fn is_exceeded(&self) -> bool {
        self.pressure(|each| each.messages) > 0
    }

    /// Whether a message that needed no credit may be kept.
    pub(crate) fn has_room(&self) -> bool {
        !self.is_exceeded() && self.pressure(|each| each.bytes) == 0
    }

    /// Whether it holds twice the messages that it should.
    pub(crate) fn is_swamped(&self) -> bool {
        self.pressure(|each| each.messages) > 1
    }

    /// The offers that a sender may make, when it has no credit and its share is none.
    pub(crate) fn share_for_offers(&self, sender: &Remote) -> usize {
        match self.live_pressure() {
            0 => self.reserve.messages,
            1 => self.reserve.messages.saturating_sub(sender.held.messages - sender.departed),
            _ => 0,
        }
    }

    /// The credit that a sender can be given, who has `out` of its `limit`, and of whose messages `own` is held.
    pub(crate) fn share(&self, limit: Amount, out: Amount, own: Amount) -> Amount {
        // Loans of message credit are suspended near the budget, so that they let it be exceeded no further.
        let near = self.held.messages + self.lent.messages >= self.size.messages;
        let limit = Amount { messages: if near { self.reserve.messages } else { limit.messages }, ..limit };
        let share = |pick: fn(Amount) -> usize| match self.pressure(pick) {
            0 => pick(limit).saturating_sub(pick(out)),
            1 => pick(self.reserve).saturating_sub(pick(own) + pick(out)),
            _ => 0,
        };
        Amount { messages: share(|amount| amount.messages), bytes: share(|amount| amount.bytes) }
    }

    /// Lends as much of `wanted` as leaves no more lent in all than one part in `parts` of the budget.
    pub(crate) fn lend(&mut self, wanted: Amount, parts: usize) -> Amount {
        let part = |pick: fn(Amount) -> usize| {
            pick(wanted).min((pick(self.size) / parts).saturating_sub(pick(self.lent)))
        };
        let loan = Amount { messages: part(|amount| amount.messages), bytes: part(|amount| amount.bytes) };
        self.lent = self.lent + loan;
        loan
    }

    pub(crate) fn wait_for_room(&mut self, channel: ChannelKey) {
        self.waiting.push(channel);
    }

    /// A channel has ended with this `limit`.
    pub(crate) fn leave(&mut self, channel: ChannelKey, limit: Amount) {
        self.waiting.retain(|other| *other != channel);
        if limit != Amount::ZERO {
            self.lent = self.lent - (limit - self.reserve);
        }
    }

    pub(crate) fn hold(&mut self, amount: Amount) {
        self.held = self.held + amount;
    }

    /// Stops holding `amount` for a sender. If that lowers the pressure, returns the channels that have waited for it.
    pub(crate) fn release(&mut self, sender: &mut Remote, amount: Amount, departed: bool) -> Waiting<'_> {
        sender.held = sender.held - amount;
        let left = sender.departed.saturating_sub(usize::from(departed) * amount.messages);
        self.change(sender, amount, left.min(sender.held.messages))
    }

    /// The channel that a sender's messages came by has ended. Returns as [`release`](Self::release) does.
    pub(crate) fn depart(&mut self, sender: &mut Remote) -> Waiting<'_> {
        self.change(sender, Amount::ZERO, sender.held.messages)
    }

    fn change(&mut self, sender: &mut Remote, released: Amount, departed: usize) -> Waiting<'_> {
        let pressures = |budget: &Self| {
            let live = if budget.departed > 0 { budget.live_pressure() } else { 0 };
            (budget.pressure(|each| each.messages), budget.pressure(|each| each.bytes), live)
        };
        let before = pressures(self);
        let joins = departed > sender.departed;
        self.held = self.held - released;
        self.departed = self.departed + departed - std::mem::replace(&mut sender.departed, departed);
        (joins || pressures(self) != before).then(|| self.waiting.drain(..))
    }
}

type Waiting<'a> = Option<std::vec::Drain<'a, ChannelKey>>;
