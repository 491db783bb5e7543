//! Finding the receive buffers that a device took and will never give back.
//!
//! A queue pair takes a buffer from the shared queue at the first packet of a message. If it is destroyed before
//! the last, Soft-RoCE reports nothing, and other drivers may drop the report. Peers that die would so drain
//! the queue. Devices take buffers in the order of posting, so one that a later one has overtaken is with some
//! queue pair, or lost.

use std::time::Duration;

/// One posting of a buffer: a count from 1 in the high bits, and the buffer's index in the low ones.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Ticket(pub(crate) u64);

/// There are at most 2 to this power buffers, which leaves 43 bits of a work request's id to count in.
pub(crate) const INDEX_BITS: u32 = 20;

impl Ticket {
    #[inline]
    pub(crate) fn buffer(self) -> u32 {
        (self.0 & ((1 << INDEX_BITS) - 1)) as u32
    }

    /// Whether it was issued before `other`. The count may have wrapped round between them.
    #[inline]
    fn precedes(self, other: Self) -> bool {
        ((self.0.wrapping_sub(other.0) << 1) as i64) < 0
    }
}

pub(crate) struct Ledger {
    /// By buffer: its ticket, while the device has it.
    out: Vec<Option<Ticket>>,
    issued: u64,
    /// The latest posting that has come back.
    newest: Ticket,
    /// What had been overtaken at the time given.
    suspects: (Vec<Ticket>, Duration),
}

impl Ledger {
    pub(crate) fn new(buffers: usize) -> Self {
        Self { out: vec![None; buffers], issued: 0, newest: Ticket(0), suspects: Default::default() }
    }

    #[inline]
    pub(crate) fn issue(&mut self, buffer: u32) -> Ticket {
        self.issued += 1;
        let ticket = Ticket((self.issued << INDEX_BITS | u64::from(buffer)) & u64::MAX >> 1);
        *self.out[buffer as usize].insert(ticket)
    }

    /// Takes a buffer back, unless that posting was written off.
    #[inline]
    pub(crate) fn redeem(&mut self, ticket: Ticket) -> bool {
        if self.newest.precedes(ticket) {
            self.newest = ticket;
        }
        self.write_off(ticket)
    }

    #[inline]
    pub(crate) fn write_off(&mut self, ticket: Ticket) -> bool {
        let out = self.out.get_mut(ticket.buffer() as usize);
        out.is_some_and(|out| out.take_if(|out| *out == ticket).is_some())
    }

    /// The postings that the device has used and not reported. With no queue pair left, they are lost.
    pub(crate) fn overtaken(&self) -> Vec<Ticket> {
        self.out.iter().flatten().copied().filter(|ticket| ticket.precedes(self.newest)).collect()
    }

    /// The postings that have been overtaken for `patience`, which is longer than any message can take.
    pub(crate) fn overdue(&mut self, now: Duration, patience: Duration) -> Vec<Ticket> {
        let (suspects, since) = &mut self.suspects;
        suspects.retain(|ticket| self.out[ticket.buffer() as usize] == Some(*ticket));
        if suspects.is_empty() {
            self.suspects = (self.overtaken(), now);
        } else if now >= *since + patience {
            return std::mem::take(suspects);
        }
        Vec::new()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_buffer_that_stays_overtaken_is_overdue_and_its_late_report_is_refused() {
        // The second count wraps round between the tickets.
        for issued in [0, (1 << 43) - 3] {
            let mut ledger = Ledger { issued, newest: Ticket(issued << INDEX_BITS), ..Ledger::new(4) };
            let [lost, slow, quick, _unused] = [3, 0, 2, 1].map(|buffer| ledger.issue(buffer));
            let overdue =
                |ledger: &mut Ledger, now| ledger.overdue(Duration::from_secs(now), Duration::from_secs(60));
            assert_eq!([overdue(&mut ledger, 0), overdue(&mut ledger, 100)], [[], []]);

            assert!(ledger.redeem(quick));
            assert_eq!(ledger.overtaken(), [slow, lost]);
            assert_eq!([overdue(&mut ledger, 200), overdue(&mut ledger, 259)], [[], []]);
            assert!(ledger.redeem(slow));
            assert_eq!(overdue(&mut ledger, 260), [lost]);

            assert!(ledger.write_off(lost));
            let again = ledger.issue(3);
            assert!(!ledger.redeem(lost) && ledger.redeem(again));
        }
    }
}
