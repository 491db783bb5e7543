//! Completion queues and counters.

use std::collections::VecDeque;

use ferrofab_core::{Completion, EndpointId, Memory, Operation};

use super::credit::{Amount, Origin};
use super::express::relocate;
use super::{Endpoint, State};
use crate::Transport;
use crate::slab::Id;

/// Reads that may be answered from the queue alone before one must poll, so that peers are never starved.
const READS_WITHOUT_POLL: u32 = 16;

/// The queue grows to match a caller's vector of up to this many entries, so that the two can change places.
const LARGEST_SWAP: usize = 1024;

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

    pub(super) fn push(&mut self, completion: Completion) {
        self.entries.push(completion);
    }

    /// Appends a success that takes `memory`, for the caller to fill in where it is.
    #[inline(always)]
    pub(super) fn push_new(
        &mut self,
        operation: Operation,
        context: u64,
        endpoint: EndpointId,
        memory: &mut Memory,
    ) -> &mut Completion {
        self.entries.reserve(1);
        // SAFETY: there is room now.
        unsafe { self.push_in_room(operation, context, endpoint, memory) }
    }

    #[inline(always)]
    pub(super) fn has_room(&self) -> bool {
        self.entries.len() < self.entries.capacity()
    }

    /// # Safety
    ///
    /// The queue [has room](Self::has_room).
    #[inline(always)]
    pub(super) unsafe fn push_in_room(
        &mut self,
        operation: Operation,
        context: u64,
        endpoint: EndpointId,
        memory: &mut Memory,
    ) -> &mut Completion {
        let len = self.entries.len();
        // SAFETY: there is room for one more, which is written before the length covers it.
        unsafe {
            let entry = self.entries.as_mut_ptr().add(len);
            entry.write(Completion::new(operation, context, endpoint, Memory::empty()));
            relocate(memory, &raw mut (*entry).memory);
            self.entries.set_len(len + 1);
            &mut *entry
        }
    }

    #[inline(always)]
    fn take(&mut self, into: &mut Vec<Completion>, max: usize) -> usize {
        let mut count = self.entries.len();
        // Changing vectors with the caller copies nothing. It never leaves the caller with less room.
        if self.overflow.is_empty()
            && count <= max
            && into.is_empty()
            && (count..=self.entries.capacity()).contains(&into.capacity())
        {
            std::mem::swap(into, &mut self.entries);
        } else {
            count = self.copy_out(into, max);
        }
        self.taken += count as u64;
        count
    }

    #[inline(never)]
    fn copy_out(&mut self, into: &mut Vec<Completion>, max: usize) -> usize {
        let count = (self.overflow.len() + self.entries.len()).min(max);
        if self.overflow.is_empty() && count == self.entries.len() {
            into.append(&mut self.entries);
        } else {
            self.overflow.extend(self.entries.drain(..));
            into.extend(self.overflow.drain(..count));
        }
        self.entries.reserve_exact(into.capacity().min(LARGEST_SWAP));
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

impl Count {
    #[inline(always)]
    pub(crate) fn add(&mut self, successes: u64) {
        self.successes = self.successes.wrapping_add(successes);
    }
}

impl State {
    #[inline(always)]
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

    #[inline(never)]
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
