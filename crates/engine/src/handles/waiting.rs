//! What the engine's sleepers wait for.

pub(super) use ferrofab_os::internal::{Source, Waiters};

use crate::completions::{Completions, Counter, Queue};
use crate::slab::Id;

pub(super) type Sources = ferrofab_os::internal::Sources<Wake>;

/// What a sleeper waits for in a domain.
#[derive(Clone, Copy)]
pub(super) enum Wake {
    /// It only keeps the domain moving.
    Never,
    Entries(Id<Queue>),
    Reached(Id<Counter>, u64),
}

impl Wake {
    pub(super) fn is_due(self, completions: &mut Completions) -> bool {
        match self {
            Self::Never => false,
            Self::Entries(queue) => !completions.queue(queue).is_empty(),
            Self::Reached(count, threshold) => {
                let count = completions.counter(count);
                count.successes >= threshold || count.errors != count.errors_seen
            }
        }
    }
}
