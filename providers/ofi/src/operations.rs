//! The operations that an endpoint has lent to libfabric.
//!
//! Each has a context that stays in place, as `FI_CONTEXT` and `FI_CONTEXT2` ask.

use std::ffi::c_void;
use std::ptr::NonNull;

use ferrofab_core::{Attributes, Completion, Counted, Envelope, Fault, Memory};
use ferrofab_ofi_sys::fi_context2;
use hashbrown::HashMap;
use slab::Slab;

use crate::object::{invalid, too_large};
use crate::region::Region;

/// What becomes of an operation when libfabric reports it.
pub(crate) enum Fate {
    Reported,
    /// Reported only if it fails.
    Silent,
    /// A silent one whose caller takes it as done, so closing waits for it.
    Injected,
    /// A peek, which its caller waits for. It holds the answer once there is one.
    Peeked(Option<Result<Option<Envelope>, Fault>>),
    /// A peek that has claimed a message. libfabric knows the claim by this operation's context.
    Claimed,
    Forgotten,
}

pub(crate) struct Pending {
    /// Declared before the memory that they cover, so that they are closed first.
    pub(crate) regions: Vec<Region>,
    /// The bytes of an inject or the operands of an atomic.
    pub(crate) copy: Memory,
    /// As it will be reported, but for what only the end tells.
    pub(crate) completion: Completion,
    pub(crate) counted: Counted,
    pub(crate) fate: Fate,
    /// Whether this side asked libfabric to cancel it.
    pub(crate) cancelled: bool,
    /// Its place among the endpoint's posts.
    pub(crate) number: u64,
}

impl Pending {
    pub(crate) fn new(completion: Completion, counted: Counted, fate: Fate) -> Self {
        Self {
            regions: Vec::new(),
            copy: Memory::empty(),
            completion,
            counted,
            fate,
            cancelled: false,
            number: 0,
        }
    }

    /// Whether libfabric writes its memory.
    pub(crate) fn fills(&self) -> bool {
        self.counted.intersects(Counted::RECV | Counted::READ)
    }

    /// Whether its memory suits it.
    pub(crate) fn check(&self, limits: &Attributes) -> Result<(), Fault> {
        let Completion { memory, len, .. } = &self.completion;
        let mut ranges = 0;
        let extent = if self.fills() { memory.capacity() } else { memory.len() };
        memory.each_run((0, extent), self.fills(), |_, _, _| ranges += 1);
        let gets_home = if self.fills() { memory.is_raw() } else { memory.is_disposable() };
        Err(match self.fate {
            _ if memory.parts().len().max(ranges) > limits.max_parts => {
                too_large(&"the list or view has more parts than max_parts")
            }
            _ if self.fills() && !memory.is_writable() => invalid(&"a shared buffer cannot be written"),
            _ if self.fills() && *len > memory.capacity() => {
                invalid(&"the memory is too small for the bytes to fetch")
            }
            Fate::Silent if !gets_home => invalid(&"without a completion, this memory would be lost"),
            _ => return Ok(()),
        })
    }
}

/// The scratch space that `FI_CONTEXT2` promises. libfabric writes it at any time, so it is never borrowed.
struct Context(NonNull<fi_context2>);

// SAFETY: only the address is ever used here.
unsafe impl Send for Context {}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: it came from a box, and an endpoint is closed before its operations are dropped.
        drop(unsafe { Box::from_raw(self.0.as_ptr()) });
    }
}

#[derive(Default)]
pub(crate) struct Operations {
    pub(crate) pending: Slab<Pending>,
    /// One for each place of the slab.
    contexts: Vec<Context>,
    /// A context from libfabric is looked up and never followed, since some failures bring one of its own.
    places: HashMap<usize, usize>,
    posted: u64,
}

impl Operations {
    pub(crate) fn insert(&mut self, mut pending: Pending) -> usize {
        self.posted += 1;
        pending.number = self.posted;
        let place = self.pending.insert(pending);
        if place == self.contexts.len() {
            let context = NonNull::from(Box::leak(Box::<fi_context2>::default()));
            self.places.insert(context.addr().get(), place);
            self.contexts.push(Context(context));
        }
        place
    }

    pub(crate) fn context(&self, place: usize) -> *mut c_void {
        self.contexts[place].0.as_ptr().cast()
    }

    pub(crate) fn find(&self, context: *mut c_void) -> Option<usize> {
        self.places.get(&context.addr()).copied().filter(|place| self.pending.contains(*place))
    }
}
