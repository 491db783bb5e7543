//! Finding the receive buffers that a device took and will never give back.
//!
//! A queue pair takes a buffer from the shared queue at the first packet of a message. If it stops before the last, a device
//! gives the buffer back as it drains, but Soft-RoCE reports nothing. Peers that die would so empty the queue. Soft-RoCE
//! takes buffers in the order of posting, so one that a later one has overtaken is with some queue pair, or lost. It is lost
//! once every queue pair that was alive then has gone, or has filled a later one.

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
}

impl Ledger {
    pub(crate) fn new() -> Self {
        Self { out: Vec::new(), issued: 0, newest: Ticket(0) }
    }

    pub(crate) fn grow(&mut self, buffers: usize) {
        self.out.resize(buffers, None);
    }

    /// A queue pair that is made now can hold no posting from before this.
    pub(crate) fn newest(&self) -> Ticket {
        self.newest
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

    /// The postings that the device has used and not reported, and that come before each of `floors`.
    pub(crate) fn overtaken(&self, floors: impl IntoIterator<Item = Ticket>) -> impl Iterator<Item = Ticket> {
        let least = floors
            .into_iter()
            .fold(self.newest, |least, each| if each.precedes(least) { each } else { least });
        self.out.iter().flatten().copied().filter(move |ticket| ticket.precedes(least))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_buffer_is_lost_only_once_no_queue_pair_can_hold_it() {
        // The second count wraps round between the tickets.
        for issued in [0, (1 << 43) - 3] {
            let mut ledger = Ledger { issued, newest: Ticket(issued << INDEX_BITS), ..Ledger::new() };
            ledger.grow(4);
            let idle = ledger.newest();
            let [lost, slow, quick, _unused] = [3, 0, 2, 1].map(|buffer| ledger.issue(buffer));
            assert_eq!(ledger.overtaken([]).count(), 0);

            assert!(ledger.redeem(quick));
            assert_eq!(Vec::from_iter(ledger.overtaken([])), [slow, lost]);
            assert_eq!(ledger.overtaken([quick, idle]).count(), 0);
            assert!(ledger.redeem(slow));
            assert_eq!(Vec::from_iter(ledger.overtaken([quick, slow])), [lost]);

            assert!(ledger.write_off(lost));
            let again = ledger.issue(3);
            assert!(!ledger.redeem(lost) && ledger.redeem(again));
        }
    }
}
