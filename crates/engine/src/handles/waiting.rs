//! What the engine's sleepers wait for.

pub(super) use ferrofab_os::internal::{Source, Waiters};

use crate::protocol::{Count, Queue, State};
use crate::slab::Id;

pub(super) type Sources = ferrofab_os::internal::Sources<Wake>;

/// What a sleeper waits for in a domain.
#[derive(Clone, Copy)]
pub(super) enum Wake {
    /// It only keeps the domain moving.
    Never,
    Entries(Id<Queue>),
    Reached(Id<Count>, u64),
}

impl Wake {
    pub(super) fn is_due(self, state: &State) -> bool {
        match self {
            Self::Never => false,
            Self::Entries(queue) => !state.queues[queue].is_empty(),
            Self::Reached(count, threshold) => {
                let count = &state.counts[count];
                count.successes >= threshold || count.errors != count.errors_seen
            }
        }
    }
}
