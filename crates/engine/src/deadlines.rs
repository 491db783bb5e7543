//! When operations are given up on. Whoever holds an operation keeps the id of its deadline, and says where it is.

use std::collections::BTreeSet;
use std::time::Duration;

use ferrofab_core::{ErrorKind, Fault};

use crate::faults::CANCELLED;
use crate::names::MatcherKey;
use crate::slab::{Id, Slab};

/// Longer than any program runs, and short enough for every timer.
const NEVER: Duration = Duration::from_secs(1 << 30);

/// What a deadline is for. A number is a place in its owner's slab.
#[derive(Clone, Copy)]
pub(crate) enum Subject {
    Operation(u32),
    Landing(u32),
    Posted {
        matcher: MatcherKey,
        tagged: bool,
        place: u32,
    },
    /// The next look for idle links.
    Sweep,
}

/// Why an operation is given up on.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Cause {
    Cancel,
    Timeout,
}

impl From<Cause> for Fault {
    fn from(cause: Cause) -> Self {
        match cause {
            Cause::Cancel => CANCELLED,
            Cause::Timeout => Self::new(ErrorKind::TimedOut, &"the operation did not end within its timeout"),
        }
    }
}

impl Cause {
    /// For a receive that has used up its message. `Cancelled` would say that it had taken none.
    pub(crate) fn after_match(self) -> Fault {
        match self {
            Self::Cancel => Fault::new(
                ErrorKind::TimedOut,
                &"the receive was cancelled after it had matched, and its message did not come within cancel_timeout",
            ),
            Self::Timeout => self.into(),
        }
    }
}

pub(crate) struct Deadline {
    at: Duration,
    pub(crate) subject: Subject,
}

#[derive(Default)]
pub(crate) struct Deadlines {
    table: Slab<Deadline>,
    /// Each time and number, soonest first.
    order: BTreeSet<(Duration, u32)>,
}

impl Deadlines {
    #[inline(always)]
    pub(crate) fn is_empty(&self) -> bool {
        self.order.is_empty()
    }

    pub(crate) fn add(&mut self, now: Duration, after: Duration, subject: Subject) -> Id<Deadline> {
        let at = now + after.min(NEVER);
        let id = self.table.insert(Deadline { at, subject });
        self.order.insert((at, id.number()));
        id
    }

    /// Puts a new deadline in `place`, in place of any that was there.
    pub(crate) fn set(
        &mut self,
        place: &mut Option<Id<Deadline>>,
        now: Duration,
        after: Duration,
        subject: Subject,
    ) {
        place.replace(self.add(now, after, subject)).into_iter().for_each(|old| self.remove(old));
    }

    pub(crate) fn get(&mut self, id: Id<Deadline>) -> &mut Deadline {
        &mut self.table[id]
    }

    #[inline(never)]
    pub(crate) fn remove(&mut self, id: Id<Deadline>) {
        self.order.remove(&(self.table.remove(id).at, id.number()));
    }

    /// The soonest. It stays until its subject removes or replaces it.
    pub(crate) fn next(&self) -> Option<(Duration, Subject)> {
        let &(at, number) = self.order.first()?;
        Some((at, self.table[Id::new(number)?].subject))
    }
}
