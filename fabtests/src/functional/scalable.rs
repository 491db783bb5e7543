//! Scalable endpoints.

use ferrofab_core::{Operation, RecvOptions, ScalableEndpoint, SendOptions};

use crate::{Outcome, Side};

pub fn every_pair(side: &Side) -> Outcome {
    const COUNT: usize = 3;
    let own = ScalableEndpoint::open(&*side.fabric, COUNT)?;
    let theirs = side.swap_address(own.address())?;
    let mut known = Vec::new();
    for context in own.contexts() {
        known.push(
            (0..COUNT)
                .map(|index| context.peers.insert(&theirs.of_context(index)?))
                .collect::<Result<Vec<_>, _>>()?,
        );
    }
    side.keep(own.clone());
    side.barrier()?;
    for (from, context) in own.contexts().iter().enumerate() {
        for (to, peer) in known[from].iter().enumerate() {
            context.endpoint.recv(Vec::with_capacity(2).into(), &RecvOptions::new())?;
            context.endpoint.send(vec![from as u8, to as u8].into(), &SendOptions::to(*peer))?;
        }
    }
    let mut done: [Vec<_>; COUNT] = Default::default();
    side.until("every context's messages", || {
        own.contexts().iter().zip(&mut done).for_each(|(context, done)| _ = context.queue.read(done, COUNT));
        Ok(done.iter().all(|done| done.len() == 2 * COUNT).then_some(()))
    })?;
    for (to, done) in done.iter().enumerate() {
        for each in done {
            each.status?;
            if each.operation == Operation::Recv {
                let from = known[to].iter().position(|peer| each.peer == Some(*peer));
                ensure_eq!(from.map(|from| vec![from as u8, to as u8]), Some(each.bytes().to_vec()));
            }
        }
    }
    Ok(())
}
