//! The two things that are matched: a message and a receive.

use ferrofab_core::{Memory, Operation, RecvOptions};

use crate::amount::Amount;
use crate::completions::{Outcome, take_by_words};
use crate::deadlines::Deadline;
use crate::names::Origin;
use crate::slab::Id;
use crate::wire::{Header, flag};

/// A message, without its payload.
#[derive(Clone, Copy)]
pub(crate) struct Arrival {
    pub(crate) origin: Origin,
    pub(crate) tag: Option<u64>,
    pub(crate) data: Option<u64>,
    pub(crate) len: usize,
    /// The sender's name for its send.
    pub(crate) token: u32,
    /// The sender waits to hear that the payload has landed.
    pub(crate) wants_reply: bool,
}

impl Arrival {
    #[inline(always)]
    pub(crate) fn new(origin: Origin, header: &Header, len: usize) -> Self {
        let tag = header.has(flag::TAGGED).then_some(header.a);
        let data = header.has(flag::DATA).then_some(header.b);
        let wants_reply = header.has(flag::ACK_DELIVERY | flag::ACK_MATCH);
        Self { origin, tag, data, len, token: header.token, wants_reply }
    }

    /// The outcome of a receive that takes all of it.
    #[inline(always)]
    pub(super) fn outcome(&self, context: u64) -> Outcome {
        Outcome { len: self.len, tag: self.tag, data: self.data, ..Outcome::of(Operation::Recv, context) }
    }
}

pub(crate) enum Payload {
    Here(Vec<u8>),
    /// Still at the sender, perhaps with the address and key to read it by.
    Offered(Option<(u64, u64)>),
}

pub(crate) struct Message {
    pub(crate) arrival: Arrival,
    pub(crate) payload: Payload,
}

impl Message {
    /// What keeping it takes from the budget.
    pub(crate) fn weight(&self) -> Amount {
        Amount::message(if let Payload::Here(bytes) = &self.payload { bytes.capacity() } else { 0 })
    }
}

pub(crate) enum MultiKind {}

pub(crate) struct Receive {
    pub(crate) memory: Memory,
    pub(super) context: u64,
    /// While posted, the buffer to cut pieces from. Once matched, the buffer that `memory` is a piece of.
    pub(super) multi: Option<Id<MultiKind>>,
    pub(super) silent: bool,
    pub(crate) deadline: Option<Id<Deadline>>,
}

impl Receive {
    #[inline(always)]
    pub(crate) fn new(memory: &mut Memory, options: &RecvOptions) -> Self {
        let RecvOptions { context, silent, .. } = *options;
        Self { memory: take_by_words(memory), context, multi: None, silent, deadline: None }
    }

    pub(crate) fn context(&self) -> u64 {
        self.context
    }

    /// Whether a matched receive is a piece of a multi-receive buffer.
    pub(crate) fn is_piece(&self) -> bool {
        self.multi.is_some()
    }
}

/// Copies `len` bytes to the start of `memory`, which then has that length.
///
/// # Safety
///
/// `from` is readable for `len` bytes, which fit the capacity, and the memory is writable.
pub(crate) unsafe fn fill(memory: &mut Memory, from: *const u8, len: usize) {
    // SAFETY: the caller's promise, and they are then written.
    unsafe {
        memory.scatter(0, from, len);
        memory.set_filled(len);
    }
}
