//! What a receive context keeps for its senders, and so how much credit each may have.
//!
//! Under budget, a channel is topped up to its limit. Over budget, it gets only what is left of its reserve, so one
//! flood does not stop other peers. At twice the budget, which only peers that have gone can fill, nobody gets any.

use crate::amount::Amount;
use crate::names::ChannelKey;

pub(crate) struct Budget {
    size: Amount,
    reserve: Amount,
    held: Amount,
    /// By how much the limits of its channels exceed their reserves.
    lent: Amount,
    /// The channels to top up when there is room.
    waiting: Vec<ChannelKey>,
}

impl Budget {
    pub(super) fn new(size: Amount, reserve: Amount) -> Self {
        Self { size, reserve, held: Amount::ZERO, lent: Amount::ZERO, waiting: Vec::new() }
    }

    /// 0 under the budget, 1 over it, and 2 at twice the budget.
    fn pressure(&self, pick: fn(Amount) -> usize) -> u8 {
        u8::from(pick(self.held) >= pick(self.size)) + u8::from(pick(self.held) >= 2 * pick(self.size))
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

    /// If that lowers the pressure, returns the channels that have waited for it.
    pub(crate) fn release(&mut self, amount: Amount) -> Option<std::vec::Drain<'_, ChannelKey>> {
        let pressures =
            |budget: &Self| (budget.pressure(|each| each.messages), budget.pressure(|each| each.bytes));
        let before = pressures(self);
        self.held = self.held - amount;
        (pressures(self) != before).then(|| self.waiting.drain(..))
    }
}
