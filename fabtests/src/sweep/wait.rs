//! The ways to learn that an operation has ended.

use std::sync::Arc;

use ferrofab_core::{Completion, Counter};

use crate::harness::channel::readable;
use crate::{Link, Outcome, Side};

/// How the end of an operation is reported.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Report {
    Queue,
    /// It is silent, and a counter moves.
    Counter,
    /// It is silent, and a fenced message follows it.
    Silent,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Method {
    Spin,
    Block,
    Descriptor,
}

impl Method {
    /// The next completion, which must be a success.
    pub fn completion(self, link: &Link<'_>) -> Outcome<Completion> {
        if self == Self::Block {
            return link.queue.success();
        }
        let (queue, mut deadline, mut found) = (&link.queue.raw, link.side.deadline(), Vec::new());
        while queue.read(&mut found, 1) == 0 {
            deadline.check("a completion")?;
            if self == Self::Spin {
                std::thread::yield_now();
            } else if queue.arm()? {
                // Nothing progresses meanwhile, so a lost wake-up runs into the deadline.
                while !readable(&[queue.descriptor()?], deadline.check("the descriptor")?) {}
            }
        }
        found[0].status?;
        Ok(found.remove(0))
    }

    /// Waits until a counter is at `expected`, which it must not pass.
    pub fn count(self, side: &Side, counter: &Arc<dyn Counter>, expected: u64) -> Outcome {
        let mut deadline = side.deadline();
        while self == Self::Spin && counter.read() < expected && counter.errors() == 0 {
            deadline.check("a counter")?;
            std::thread::yield_now();
        }
        ensure_eq!(side.count(counter, expected)?, expected, "the counter");
        Ok(())
    }
}
