//! Multi-receive buffers, which are cut into a piece for each message.

use ferrofab_core::{Fault, Memory, Operation};

use super::message::{MultiKind, Receive};
use crate::completions::{Completions, Outcome, Outlet};
use crate::slab::{Id, Slab};

struct Multi {
    /// What has not been cut off.
    rest: Memory,
    context: u64,
    min_free: usize,
    silent: bool,
    /// Whether any bytes have been cut off.
    used: bool,
    /// The pieces whose messages are still arriving.
    pieces: usize,
    /// Set once it matches no more messages.
    status: Option<Result<(), Fault>>,
}

pub(super) struct Multis {
    table: Slab<Multi, MultiKind>,
    /// How many of them have a status.
    retired: usize,
    outlet: Outlet,
}

impl Multis {
    pub(super) fn new(outlet: Outlet) -> Self {
        Self { table: Slab::default(), retired: 0, outlet: Outlet { counter: None, ..outlet } }
    }

    /// Moves the memory of `receive` into a new buffer, which `receive` then stands for.
    pub(super) fn open(&mut self, receive: &mut Receive, min_free: usize) {
        let mut rest = std::mem::take(&mut receive.memory);
        // SAFETY: no bytes need to be filled.
        unsafe { rest.set_filled(0) };
        let Receive { context, silent, .. } = *receive;
        let multi =
            Multi { rest, context, min_free: min_free.max(1), silent, used: false, pieces: 0, status: None };
        receive.multi = Some(self.table.insert(multi));
    }

    /// Cuts off a piece for a message, and says whether the buffer is now spent. A message that does not fit
    /// is left for the next buffer, unless it is too long for a whole one.
    pub(super) fn cut(&mut self, id: Id<MultiKind>, len: usize) -> (Option<Receive>, bool) {
        let multi = &mut self.table[id];
        if len > multi.rest.capacity() && multi.used {
            return (None, true);
        }
        let memory = multi.rest.split_to(len.min(multi.rest.capacity()));
        multi.used |= len > 0;
        multi.pieces += 1;
        let piece =
            Receive { memory, context: multi.context, multi: Some(id), silent: multi.silent, deadline: None };
        (Some(piece), multi.rest.capacity() < multi.min_free)
    }

    pub(super) fn retire(
        &mut self,
        id: Id<MultiKind>,
        status: Result<(), Fault>,
        completions: &mut Completions,
    ) {
        self.table[id].status = Some(status);
        self.retired += 1;
        self.release_if_done(id, completions);
    }

    pub(super) fn awaits_pieces(&self) -> bool {
        self.retired > 0
    }

    pub(super) fn piece_done(&mut self, id: Id<MultiKind>, completions: &mut Completions) {
        self.table[id].pieces -= 1;
        self.release_if_done(id, completions);
    }

    fn release_if_done(&mut self, id: Id<MultiKind>, completions: &mut Completions) {
        let Multi { pieces: 0, status: Some(status), context, .. } = self.table[id] else { return };
        self.retired -= 1;
        let outcome = Outcome { status, ..Outcome::of(Operation::Release, context) };
        completions.complete(self.outlet, outcome, &mut self.table.remove(id).rest);
    }
}
