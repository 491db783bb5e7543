//! The order and the deadlines of the posts that wait for room.

use std::collections::{BTreeMap, HashMap};
use std::time::Instant;

use ferrofab_core::{EndpointId, Peer};

/// Posts that must keep their order.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Lane {
    Receives(EndpointId),
    Towards(EndpointId, Option<Peer>),
}

/// Where a post waits.
#[derive(Clone, Copy)]
pub(super) struct Place {
    lane: Lane,
    number: u64,
    pub(super) deadline: Option<Instant>,
}

/// The tokens of the posts that would have blocked, and of those behind them. No lane is empty.
#[derive(Default)]
pub(super) struct Backlog {
    lanes: HashMap<Lane, BTreeMap<u64, u64>>,
    deadlines: BTreeMap<(Instant, u64), u64>,
    last_number: u64,
}

impl Backlog {
    pub(super) fn push(&mut self, lane: Lane, token: u64, deadline: Option<Instant>) -> Place {
        self.last_number += 1;
        let number = self.last_number;
        self.lanes.entry(lane).or_default().insert(number, token);
        if let Some(deadline) = deadline {
            self.deadlines.insert((deadline, number), token);
        }
        Place { lane, number, deadline }
    }

    pub(super) fn remove(&mut self, Place { lane, number, deadline }: Place) {
        if let Some(tokens) = self.lanes.get_mut(&lane) {
            tokens.remove(&number);
            if tokens.is_empty() {
                self.lanes.remove(&lane);
            }
        }
        if let Some(deadline) = deadline {
            self.deadlines.remove(&(deadline, number));
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.lanes.is_empty()
    }

    pub(super) fn lanes(&self) -> Vec<Lane> {
        self.lanes.keys().copied().collect()
    }

    pub(super) fn first(&self, lane: Lane) -> Option<u64> {
        self.lanes.get(&lane)?.values().next().copied()
    }

    pub(super) fn tokens(&self) -> impl Iterator<Item = u64> {
        self.lanes.values().flat_map(BTreeMap::values).copied()
    }

    /// A post whose deadline has passed.
    pub(super) fn overdue(&self, now: Instant) -> Option<u64> {
        let (&(deadline, _), &token) = self.deadlines.first_key_value()?;
        (deadline <= now).then_some(token)
    }
}
