//! The checks that need a whole round: nothing lost, nothing out of order, and no more kept than the limits.

use std::collections::BTreeMap;

use ferrofab_core::{CompletionLevel, ErrorKind};

use crate::ledger::{Kind, Op, Taking};
use crate::run::Run;

impl Run {
    /// When all has settled, a message that was sent with success and not taken is in its receiver's memory.
    pub fn audit_memory(&self) {
        let (ledger, limits) = (&self.ledger, &self.limits);
        let mut kept: BTreeMap<usize, (usize, usize)> = BTreeMap::new();
        for (_, op) in
            ledger.round().filter(|(_, op)| !op.silent && op.taken().is_none() && ledger.is_owed(op))
        {
            let receiver = ledger.lives.iter().rfind(|life| Some(life.place) == op.to).unwrap();
            let (messages, bytes) = kept.entry(receiver.context).or_default();
            *messages += 1;
            *bytes += op.len;
        }
        for (context, (messages, bytes)) in kept {
            // Beyond the budget, each link may have its reserve, and a message that was half read when its credit
            // was given again. Only peers that have gone can fill twice the budget,
            // and as many bytes again may be out on loan.
            let lives = ledger.lives.iter().filter(|life| life.context == context);
            let links: usize =
                lives.map(|life| if life.partner.is_some() { 1 } else { self.places.len() }).sum();
            let budgets = if ledger.any_fault { 2 } else { 1 };
            let most_messages = budgets * limits.budget_messages + links * (limits.credit_messages + 1);
            let most_bytes =
                (budgets + 1) * limits.budget_bytes + links * (limits.credit_bytes + limits.eager);
            assert!(
                messages <= most_messages && bytes <= most_bytes,
                "context {context} keeps too much: {messages} messages and {bytes} bytes under {limits:?}"
            );
        }
    }

    pub fn audit_round(&self) {
        for (id, op) in self.ledger.round() {
            let (status, ended) = op.outcome.unzip();
            let cancelled = status == Some(Err(ErrorKind::Cancelled));
            assert!(cancelled || op.cancelled.is_none(), "{op:?} was cancelled, and did not say so");
            match op.kind {
                Kind::Send { level, taken, .. } => {
                    assert!(taken.is_some() || !self.ledger.is_owed(op), "message {id} was lost: {op:?}");
                    if level == CompletionLevel::Matched && status == Some(Ok(())) {
                        assert!(
                            taken.is_some_and(|taking| Some(taking.by) < ended),
                            "{op:?} ended before its match"
                        );
                    }
                    taken.inspect(|taking| self.audit_order(id, op, *taking));
                }
                Kind::Write { window, announces: true, announced: false, .. } => {
                    let to = op.to.unwrap();
                    let owed = !(self.ledger.lives[op.life].abrupt || self.ledger.is_cut_off(op.life, to));
                    // A silent write that a closed window refuses has nobody to tell, once its sender has closed.
                    let unheard = op.outcome.is_none()
                        && self.ledger.lives[op.life].ended
                        && self.windows[window].window.is_none();
                    assert!(!(op.succeeded() && owed) || unheard, "write {id} was never announced: {op:?}");
                }
                _ => {}
            }
        }
    }

    /// A receive takes the oldest message of a flow that fits it, and a message the oldest receive.
    fn audit_order(&self, id: usize, message: &Op, taking: Taking) {
        let (ledger, receive) = (&self.ledger, &self.ledger.ops[taking.by]);
        let context = |op: &Op| ledger.lives[op.life].context;
        for (earlier, other) in ledger.round().take_while(|(earlier, _)| *earlier < id) {
            let Some(theirs) = other.taken().filter(|_| other.shares_flow(message)) else { continue };
            let their_receive = &ledger.ops[theirs.by];
            if context(their_receive) != context(receive) {
                continue;
            }
            let later = (theirs.by, theirs.offset) > (taking.by, taking.offset);
            assert!(
                !(later && ledger.fits(receive, other, theirs.through)),
                "message {id} overtook {earlier}"
            );
        }
        for (older, other) in ledger.round().take_while(|(older, _)| *older < taking.by) {
            let waited = other.cancelled.is_some_and(|cancelled| cancelled > taking.seen);
            let passed_over =
                waited && context(other) == context(receive) && ledger.fits(other, message, taking.through);
            let single = matches!(other.kind, Kind::Recv { multi: false, .. });
            assert!(!(passed_over && single), "receive {} overtook {older} for message {id}", taking.by);
        }
    }
}
