//! The plainest exchange.

use ferrofab_core::Operation;

use crate::{Outcome, Side};

pub fn each_way(side: &Side) -> Outcome {
    let link = side.link()?;
    for (id, size) in (0..).zip(side.sizes()) {
        link.recv(Vec::with_capacity(size), &link.any().context(1))?;
        link.send(side.outgoing(id).bytes(size), &link.to().context(2))?;

        let [received, sent] = link.queue.successes_by_context()?;
        ensure_eq!((sent.context, sent.operation), (2, Operation::Send));
        ensure_eq!((received.context, received.operation, received.len), (1, Operation::Recv, size));
        side.incoming(id).check(received.bytes(), size)?;
        side.outgoing(id).check(sent.bytes(), size)?;
    }
    link.queue.expect_silence()
}
