//! Multi-receive buffers, which are cut into a piece for each message.

use ferrofab_core::{Completion, Fault, Memory, Operation};

use super::receive::Receive;
use super::{ReceiveContext, State};
use crate::slab::Id;

pub(super) struct Multi {
    /// What has not been cut off.
    rest: Memory,
    context: u64,
    home: Id<ReceiveContext>,
    min_free: usize,
    silent: bool,
    /// Whether any bytes have been cut off.
    used: bool,
    /// The pieces whose messages are still arriving.
    pieces: usize,
    /// Set once it matches no more messages.
    outcome: Option<Result<(), Fault>>,
}

impl State {
    /// Moves the memory of `receive` into a new multi-receive buffer, which `receive` then stands for.
    pub(super) fn open_multi(
        &mut self,
        home: Id<ReceiveContext>,
        receive: &mut Receive,
        min_free: usize,
    ) -> Id<Multi> {
        let mut rest = std::mem::take(&mut receive.memory);
        // SAFETY: no bytes need to be filled.
        unsafe { rest.set_filled(0) };
        let (context, silent, min_free) = (receive.context, receive.silent, min_free.max(1));
        let multi = Multi { rest, context, home, min_free, silent, used: false, pieces: 0, outcome: None };
        *receive.multi.insert(self.multis.insert(multi))
    }

    /// Cuts off a piece for a message, and says whether the buffer is now spent. A message that does not fit
    /// is left for the next buffer, unless it is too long for a whole one.
    pub(super) fn carve(&mut self, id: Id<Multi>, len: usize) -> (Option<Receive>, bool) {
        let multi = &mut self.multis[id];
        if len > multi.rest.capacity() && multi.used {
            return (None, true);
        }
        let memory = multi.rest.split_to(len.min(multi.rest.capacity()));
        multi.used |= len > 0;
        multi.pieces += 1;
        let piece = Receive {
            memory,
            context: multi.context,
            multi: Some(id),
            silent: multi.silent,
            express_below: 0,
        };
        (Some(piece), multi.rest.capacity() < multi.min_free)
    }

    pub(super) fn retire(&mut self, id: Id<Multi>, outcome: Result<(), Fault>) {
        self.multis[id].outcome = Some(outcome);
        self.release_if_done(id);
    }

    pub(super) fn piece_done(&mut self, id: Id<Multi>) {
        self.multis[id].pieces -= 1;
        self.release_if_done(id);
    }

    fn release_if_done(&mut self, id: Id<Multi>) {
        let Multi { pieces: 0, outcome: Some(status), .. } = self.multis[id] else { return };
        let multi = self.multis.remove(id);
        let home = &self.receive_contexts[multi.home];
        let mut completion = Completion::new(Operation::Release, multi.context, home.owner, multi.rest);
        completion.status = status;
        self.queues[home.queue].push(completion);
    }
}
