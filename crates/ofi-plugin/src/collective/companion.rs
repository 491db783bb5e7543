//! The endpoint that carries another's collective traffic, and where their calls are reported.

use std::sync::Arc;

use ferrofab::{Address, Completion, Counter, Endpoint, EndpointId, Fault, Memory, Operation, Peer};
use ferrofab_ofi_sys::fi_addr_t;

use crate::cq::Queue;
use crate::eq::Events;
use crate::errors::Outcome;

pub(crate) struct Companion {
    pub(crate) inner: Arc<dyn Endpoint>,
    /// The program's endpoint, and what that is bound to.
    pub(crate) owner: EndpointId,
    pub(crate) queue: Option<Arc<Queue>>,
    pub(crate) counter: Option<Arc<dyn Counter>>,
    pub(crate) events: Option<Arc<Events>>,
}

impl Companion {
    /// Where the companion of the endpoint at `address` listens.
    pub(super) fn address_for(address: &Address) -> Outcome<Address> {
        Ok(address.of_context(1)?)
    }

    /// Tells the program that a call has ended. A failure comes with the member that caused it.
    pub(super) fn report(&self, context: u64, silent: bool, status: Result<(), (Fault, Option<fi_addr_t>)>) {
        // The counter comes first, so that it is up to date for one who has seen the entry.
        match (&self.counter, status) {
            (Some(counter), Ok(())) => counter.add(1),
            (Some(counter), Err(_)) => counter.add_errors(1),
            (None, _) => {}
        }
        let Some(queue) = self.queue.as_ref().filter(|_| !silent || status.is_err()) else { return };
        // No atomic operation is tagged, which is how `entry` tells a collective call.
        let mut done = Completion::new(Operation::Atomic, context, self.owner, Memory::empty());
        done.tagged = true;
        if let Err((fault, member)) = status {
            done.status = Err(fault);
            done.peer = member.map(|member| Peer::from_index(member as u32));
        }
        queue.inner.write(done);
    }
}
