//! Completion queues and counters.

use std::collections::VecDeque;

use ferrofab_core::Completion;

use super::credit::{Amount, Origin};
use super::{Endpoint, State};
use crate::Transport;
use crate::slab::Id;

/// Reads that may be answered from the queue alone before one must poll, so that peers are never starved.
const READS_WITHOUT_POLL: u32 = 16;

#[derive(Default)]
pub(crate) struct Queue {
    entries: Vec<Completion>,
    /// Entries older than all of `entries`, which a read had no room for.
    overflow: VecDeque<Completion>,
    /// How many entries have been read.
    taken: u64,
    /// The entries that cost the program no memory of its own, by position. Each holds a credit until read.
    charges: VecDeque<(u64, Origin)>,
    reads_without_poll: u32,
}

impl Queue {
    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.entries.is_empty() && self.overflow.is_empty()
    }

    #[inline(always)]
    pub(super) fn push(&mut self, completion: Completion) {
        self.entries.push(completion);
    }

    #[inline]
    fn take(&mut self, into: &mut Vec<Completion>, max: usize) -> usize {
        let count = (self.overflow.len() + self.entries.len()).min(max);
        if !self.overflow.is_empty() || count < self.entries.len() {
            self.overflow.extend(self.entries.drain(..));
            into.extend(self.overflow.drain(..count));
        } else if into.is_empty() && into.capacity() == self.entries.capacity() {
            std::mem::swap(into, &mut self.entries);
        } else {
            into.append(&mut self.entries);
        }
        self.taken += count as u64;
        count
    }
}

#[derive(Default)]
pub(crate) struct Count {
    pub(crate) successes: u64,
    pub(crate) errors: u64,
    /// The failures that the program knows of.
    pub(crate) errors_seen: u64,
}

impl State {
    #[inline]
    pub(crate) fn read_queue<T: Transport>(
        &mut self,
        transport: &mut T,
        id: Id<Queue>,
        into: &mut Vec<Completion>,
        max: usize,
    ) -> usize {
        self.flush(transport);
        let queue = &mut self.queues[id];
        queue.reads_without_poll += 1;
        if queue.is_empty() || max == 0 || queue.reads_without_poll > READS_WITHOUT_POLL {
            queue.reads_without_poll = 0;
            self.poll(transport);
        }
        let queue = &mut self.queues[id];
        if queue.is_empty() {
            return 0;
        }
        let count = queue.take(into, max);
        if !queue.charges.is_empty() {
            self.discharge(id);
            self.serve(transport);
        }
        count
    }

    /// Makes the entry that is about to be pushed hold one of its sender's credits.
    pub(super) fn charge_next_entry(&mut self, id: Id<Queue>, origin: Origin) {
        let queue = &mut self.queues[id];
        let position = queue.taken + (queue.overflow.len() + queue.entries.len()) as u64;
        queue.charges.push_back((position, origin));
        self.hold(origin, Amount::message(0));
    }

    fn discharge(&mut self, id: Id<Queue>) {
        while let Some(&(position, origin)) = self.queues[id].charges.front()
            && position < self.queues[id].taken
        {
            self.queues[id].charges.pop_front();
            self.release(origin, Amount::message(0));
        }
    }

    /// Drops the charges of an endpoint that is closing.
    pub(super) fn forgive(&mut self, id: Id<Queue>, endpoint: Id<Endpoint>) {
        for (position, origin) in std::mem::take(&mut self.queues[id].charges) {
            if self.remotes[origin.remote].endpoint == endpoint {
                self.release(origin, Amount::message(0));
            } else {
                self.queues[id].charges.push_back((position, origin));
            }
        }
    }

    #[inline(always)]
    pub(super) fn count(&mut self, id: Option<Id<Count>>, succeeded: bool) {
        if let Some(id) = id {
            let count = &mut self.counts[id];
            let total = if succeeded { &mut count.successes } else { &mut count.errors };
            *total = total.wrapping_add(1);
        }
    }
}
