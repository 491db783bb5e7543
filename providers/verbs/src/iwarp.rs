//! What a link keeps count of on iWARP, where a send that finds no buffer ends the connection, and a request completes as
//! soon as this side's device has it.
//!
//! Each side has [`OWN_BUFFERS`]. An empty send gives half of them back, and the last buffer is kept for such a send. The
//! dialler starts with one, since the other side may not send first.
//!
//! A write is followed by an empty read.

use crate::inbox::OWN_BUFFERS;

const GRANT: usize = OWN_BUFFERS / 2;

pub(crate) struct Iwarp {
    /// The peer's buffers that this side may use.
    credit: usize,
    /// The buffers that have been posted, and that the peer has not been told of.
    owed: usize,
    /// The bytes of completed sends that no later read has shown to have arrived.
    pub(crate) unconfirmed: usize,
}

impl Iwarp {
    pub(crate) fn new(dialled: bool) -> Self {
        let (credit, owed) = if dialled { (OWN_BUFFERS, GRANT) } else { (OWN_BUFFERS - GRANT, 0) };
        Self { credit, owed, unconfirmed: 0 }
    }

    pub(crate) fn may_send(&self) -> bool {
        self.credit > 1
    }

    pub(crate) fn sent(&mut self) {
        self.credit -= 1;
    }

    /// A send of `len` bytes has come, and its buffer has been posted again.
    pub(crate) fn received(&mut self, len: u32) {
        self.owed += 1;
        if len == 0 {
            self.credit = OWN_BUFFERS.min(self.credit + GRANT);
        }
    }

    /// Whether to send an empty message now, which it counts.
    pub(crate) fn grants(&mut self) -> bool {
        let due = self.owed >= GRANT && self.credit > 0;
        if due {
            self.owed -= GRANT;
            self.credit -= 1;
        }
        due
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use super::*;

    #[test]
    fn two_floods_end_and_never_overrun_the_buffers() {
        for stride in 1..200 {
            let mut sides = [true, false].map(|dialled| (Iwarp::new(dialled), VecDeque::new(), 1000));
            assert!(sides[0].0.grants());
            sides[1].1.push_back(0);
            for turn in 0..4000 {
                let [one, other] = &mut sides;
                let ((own, arrived, left), (_, theirs, _)) =
                    if turn % 2 == 0 { (other, one) } else { (one, other) };
                arrived.drain(..arrived.len().min(1 + turn * stride % 70)).for_each(|len| own.received(len));
                while *left > 0 && own.may_send() {
                    own.sent();
                    *left -= 1;
                    theirs.push_back(1);
                }
                while own.grants() {
                    theirs.push_back(0);
                }
                assert!(theirs.len() <= OWN_BUFFERS);
            }
            assert!(sides.iter().all(|(_, arrived, left)| *left == 0 && arrived.is_empty()), "{stride}");
        }
    }
}
