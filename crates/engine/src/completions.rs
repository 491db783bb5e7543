//! Completion queues and counters: the only place where an operation ends.

use std::collections::VecDeque;
use std::sync::Arc;

use ferrofab_core::{Address, Completion, EndpointId, Fault, Memory, Operation, Peer};

use crate::deadlines::{Deadline, Deadlines};
use crate::names::Origin;
use crate::slab::{Id, Slab};

/// Reads that may be answered from the queue alone before one must poll, so that peers are never starved.
const READS_WITHOUT_POLL: u32 = 16;

/// The queue grows to match a caller's vector of up to this many entries, so that the two can change places.
const LARGEST_SWAP: usize = 1024;

/// Where one kind of an endpoint's operations end.
#[derive(Clone, Copy)]
pub(crate) struct Outlet {
    pub(crate) endpoint: EndpointId,
    pub(crate) queue: Id<Queue>,
    pub(crate) counter: Option<Id<Counter>>,
}

/// How an operation ended: its [`Completion`], but for the memory.
#[derive(Clone, Copy)]
pub(crate) struct Outcome {
    pub(crate) operation: Operation,
    pub(crate) context: u64,
    pub(crate) status: Result<(), Fault>,
    pub(crate) len: usize,
    pub(crate) lost: usize,
    pub(crate) tag: Option<u64>,
    pub(crate) data: Option<u64>,
    pub(crate) peer: Option<Peer>,
    /// A success is only counted.
    pub(crate) silent: bool,
    pub(crate) deadline: Option<Id<Deadline>>,
}

impl Outcome {
    /// A success that moved nothing.
    #[inline(always)]
    pub(crate) fn of(operation: Operation, context: u64) -> Self {
        Self {
            operation,
            context,
            status: Ok(()),
            len: 0,
            lost: 0,
            tag: None,
            data: None,
            peer: None,
            silent: false,
            deadline: None,
        }
    }
}

/// Takes memory that was probably just built, a word at a time. A plain move would reload those narrow stores with
/// wide loads, which stall until every earlier store has landed, those bound for the peer's core too.
#[inline(always)]
pub(crate) fn take_by_words(memory: &mut Memory) -> Memory {
    type Words = [std::mem::MaybeUninit<*const ()>; 4];
    let from = std::ptr::from_mut(memory);
    // SAFETY: `transmute` checks that these words are all of it, and it is overwritten before anything could drop it.
    unsafe {
        let word = |index| from.cast::<std::mem::MaybeUninit<*const ()>>().add(index).read_volatile();
        let taken = std::mem::transmute::<Words, Memory>([word(0), word(1), word(2), word(3)]);
        from.write(Memory::empty());
        taken
    }
}

#[derive(Default)]
pub(crate) struct Queue {
    entries: Vec<Completion>,
    /// How many of `entries` have been read. They hold no memory.
    read: usize,
    /// How many entries have ever been read.
    position: u64,
    /// The entries that cost the program no memory of its own, by position. Each holds a credit until read.
    charges: VecDeque<(u64, Origin)>,
    reads_without_poll: u32,
}

impl Queue {
    #[inline(always)]
    pub(crate) fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// Counts a read, and says whether it must poll the transport first.
    #[inline(always)]
    pub(crate) fn needs_poll(&mut self, max: usize) -> bool {
        let needed = self.is_empty() || max == 0 || self.reads_without_poll >= READS_WITHOUT_POLL;
        self.reads_without_poll = if needed { 0 } else { self.reads_without_poll + 1 };
        needed
    }

    /// Moves up to `max` entries into `into`, and returns how many.
    #[inline(always)]
    pub(crate) fn take(&mut self, into: &mut Vec<Completion>, max: usize) -> usize {
        let count = self.entries.len();
        // Changing vectors with the caller copies nothing. It never leaves the caller with less room.
        let alike = (count..=self.entries.capacity()).contains(&into.capacity());
        if self.read > 0 || count > max || !into.is_empty() || !alike {
            return self.copy_out(into, max);
        }
        std::mem::swap(into, &mut self.entries);
        self.position += count as u64;
        count
    }

    #[inline(never)]
    fn copy_out(&mut self, into: &mut Vec<Completion>, max: usize) -> usize {
        let blank = || Completion::new(Operation::Recv, 0, EndpointId::NONE, Memory::empty());
        let count = self.consume(|_, unread| {
            into.extend(unread.iter_mut().take(max).map(|entry| std::mem::replace(entry, blank())));
            max
        });
        self.entries.reserve(into.capacity().min(LARGEST_SWAP).saturating_sub(self.entries.len()));
        count
    }

    /// Shows `reader` the unread entries and the position of the first, and drops as many as it says.
    #[inline(always)]
    pub(crate) fn consume(&mut self, reader: impl FnOnce(u64, &mut [Completion]) -> usize) -> usize {
        let unread = &mut self.entries[self.read..];
        let count = reader(self.position, unread).min(unread.len());
        self.position += count as u64;
        if count == unread.len() {
            self.read = 0;
            self.entries.clear();
            return count;
        }
        unread[..count].iter_mut().for_each(|entry| entry.memory = Memory::empty());
        self.read += count;
        if 2 * self.read >= self.entries.len() {
            self.entries.drain(..std::mem::take(&mut self.read));
        }
        count
    }

    /// Appends an entry that the program made.
    pub(crate) fn write(&mut self, entry: Completion) {
        self.entries.push(entry);
    }

    /// Makes the newest entry hold one of its sender's credits.
    pub(crate) fn charge_last(&mut self, origin: Origin) {
        let unread = self.entries.len() - self.read;
        self.charges.push_back((self.position + unread as u64, origin));
    }

    #[inline(always)]
    pub(crate) fn has_charges(&self) -> bool {
        !self.charges.is_empty()
    }

    /// The oldest charge whose entry has been read.
    pub(crate) fn next_refund(&mut self) -> Option<Origin> {
        self.charges.front().filter(|(position, _)| *position <= self.position)?;
        self.charges.pop_front().map(|(_, origin)| origin)
    }

    /// Takes out the charges that pass `test`, read or not.
    pub(crate) fn refund(&mut self, test: impl Fn(&Origin) -> bool) -> Vec<Origin> {
        let refunded = self.charges.iter().map(|(_, origin)| *origin).filter(&test).collect();
        self.charges.retain(|(_, origin)| !test(origin));
        refunded
    }
}

#[derive(Default)]
pub(crate) struct Counter {
    pub(crate) successes: u64,
    pub(crate) errors: u64,
    /// The failures that the program knows of.
    pub(crate) errors_seen: u64,
}

#[derive(Default)]
pub(crate) struct Completions {
    queues: Slab<Queue>,
    counters: Slab<Counter>,
    pub(crate) deadlines: Deadlines,
}

impl Completions {
    pub(crate) fn open_queue(&mut self) -> Id<Queue> {
        self.queues.insert(Queue::default())
    }

    #[inline(always)]
    pub(crate) fn queue(&mut self, id: Id<Queue>) -> &mut Queue {
        &mut self.queues[id]
    }

    pub(crate) fn close_queue(&mut self, id: Id<Queue>) -> Queue {
        self.queues.remove(id)
    }

    pub(crate) fn open_counter(&mut self) -> Id<Counter> {
        self.counters.insert(Counter::default())
    }

    pub(crate) fn counter(&mut self, id: Id<Counter>) -> &mut Counter {
        &mut self.counters[id]
    }

    pub(crate) fn close_counter(&mut self, id: Id<Counter>) {
        self.counters.remove(id);
    }

    #[inline(always)]
    pub(crate) fn count(&mut self, id: Option<Id<Counter>>, succeeded: bool) {
        if let Some(id) = id {
            let counter = &mut self.counters[id];
            let total = if succeeded { &mut counter.successes } else { &mut counter.errors };
            *total = total.wrapping_add(1);
        }
    }

    /// Ends an operation, and takes its memory.
    #[inline(always)]
    pub(crate) fn complete(&mut self, outlet: Outlet, outcome: Outcome, memory: &mut Memory) {
        let Outcome { operation, context, status, len, lost, tag, data, peer, silent, deadline } = outcome;
        if let Some(deadline) = deadline {
            self.deadlines.remove(deadline);
        }
        self.count(outlet.counter, status.is_ok());
        if silent && status.is_ok() {
            *memory = Memory::empty();
            return;
        }
        let entries = &mut self.queues[outlet.queue].entries;
        entries.reserve(1);
        // SAFETY: there is room for one more, which is written before the length covers it.
        let entry = unsafe {
            let entry = entries.as_mut_ptr().add(entries.len());
            entry.write(Completion::new(operation, context, outlet.endpoint, take_by_words(memory)));
            entries.set_len(entries.len() + 1);
            &mut *entry
        };
        if status.is_err() {
            entry.status = status;
        }
        entry.len = len;
        entry.lost = lost;
        entry.tagged = tag.is_some();
        entry.tag = tag.unwrap_or(0);
        entry.data = data;
        entry.peer = peer;
    }

    /// Names the sender in the newest entry, if it has an address and no place in the address vector.
    #[inline(always)]
    pub(crate) fn name_sender(&mut self, outlet: Outlet, sender: Option<&Arc<Address>>) {
        if let Some(sender) = sender
            && let Some(entry) = self.queues[outlet.queue].entries.last_mut()
        {
            entry.sender = Some(Arc::clone(sender));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::faults::CANCELLED;

    #[test]
    fn reads_of_any_size_give_each_entry_once_in_order_and_silence_hides_only_successes() {
        let mut completions = Completions::default();
        let (queue, counter) = (completions.open_queue(), completions.open_counter());
        let outlet = Outlet { endpoint: EndpointId::NONE, queue, counter: Some(counter) };
        let mut read = Vec::new();
        for context in 0..60 {
            let status = if context % 3 == 0 { Err(CANCELLED) } else { Ok(()) };
            let outcome =
                Outcome { status, silent: context % 2 == 0, ..Outcome::of(Operation::Send, context) };
            completions.complete(outlet, outcome, &mut vec![context as u8].into());
            if context % 7 == 6 {
                completions.queue(queue).take(&mut read, context as usize % 5);
            }
        }
        completions.queue(queue).take(&mut read, usize::MAX);
        let reported = (0..60).filter(|context| context % 2 == 1 || context % 3 == 0);
        assert!(
            read.iter()
                .map(|entry| (entry.context, entry.bytes()[0]))
                .eq(reported.map(|each| (each, each as u8)))
        );
        assert_eq!((completions.counter(counter).successes, completions.counter(counter).errors), (40, 20));
        assert!(completions.queue(queue).is_empty());
    }
}
