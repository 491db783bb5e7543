//! Cancels, timeouts and aborts, at whatever phase they find an operation in.

use std::time::Duration;

use crate::ledger::{Due, Place};
use crate::run::Run;

impl Run {
    /// The timeout of a new post, if this round has any.
    pub fn timeout(&mut self) -> Option<Duration> {
        (self.impatient && self.one_in(6)).then(|| self.max_delay * self.rng.u32(..40) / 4)
    }

    /// An operation must now end in bounded time, whatever its peer does.
    pub fn give_up(&mut self, id: usize, due: Due) {
        let op = &mut self.ledger.ops[id];
        op.given_up = true;
        op.due = Some(due);
        let (here, there) = (self.ledger.lives[op.life].place.host(), op.to.map(Place::host));
        // Memory that a device has comes back only with the end of its link.
        for other in
            (0..self.hosts.len()).filter(|other| self.devices && there.is_none_or(|there| there == *other))
        {
            self.ledger.sever(here, other);
        }
    }

    pub fn cancel(&mut self, id: usize) {
        let (life, receives) = (self.ledger.ops[id].life, self.ledger.ops[id].is_receive());
        let Some(program) = &self.programs[self.ledger.lives[life].place.host()] else { return };
        let undone = match (program.endpoints.get(&life), self.shared_context(life).filter(|_| receives)) {
            _ if program.paused => return,
            (Some(endpoint), _) => endpoint.cancel(id as u64),
            (None, Some(shared)) => shared.cancel(id as u64),
            (None, None) => return,
        };
        note!(self, "cancel {id}: {undone}");
        let now = self.ledger.ops.len();
        let op = &mut self.ledger.ops[id];
        if undone {
            assert!(
                op.outcome.is_none() && op.cancelled.replace(now).is_none(),
                "{op:?} ended and was cancelled"
            );
        }
        if op.outcome.is_none() && (!undone || op.is_multi()) {
            self.give_up(id, Due::End(self.network.now() + self.limits.cancel_timeout));
        }
    }

    pub fn abort(&mut self, life: usize) {
        let (place, to) = (self.ledger.lives[life].place, self.destination(life));
        note!(self, "life {life} aborts {to:?}");
        let peer = self.peer(place.host(), to);
        self.program(place.host()).endpoints[&life].abort(peer).unwrap();
        self.counts.add("aborts", 1);
        self.ledger.sever(place.host(), to.host());
        self.ledger.disturb(place);
        let now = self.network.now();
        for op in
            self.ledger.ops[self.ledger.start..].iter_mut().filter(|op| (op.life, op.to) == (life, Some(to)))
        {
            // Another endpoint of a shared context may be filling a receive.
            if !op.is_receive() {
                op.due = Some(Due::End(now));
            }
        }
    }

    /// The host has progressed, and has no completion left to read.
    pub fn check_deadlines(&mut self, host: usize) {
        let now = self.network.now();
        let ledger = &mut self.ledger;
        for op in
            ledger.ops[ledger.start..].iter_mut().filter(|op| ledger.lives[op.life].place.host() == host)
        {
            match op.due.filter(|_| op.is_pending()) {
                Some(Due::Timeout(time)) if time <= now && (self.devices || op.is_receive()) => {
                    op.due = Some(Due::End(now + self.limits.cancel_timeout));
                }
                Some(Due::Timeout(time) | Due::End(time)) => assert!(now < time, "a hang: {op:?} is overdue"),
                None => {}
            }
        }
    }
}
