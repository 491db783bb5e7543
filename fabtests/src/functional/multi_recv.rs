//! Multi-receive buffers.

use ferrofab_core::{Completion, ErrorKind, Operation};

use super::support::{First, eager_and_rendezvous};
use crate::{Link, Outcome, Side};

const MIN_FREE: usize = 16;

/// One buffer, and the sizes of the messages that it must take.
struct Plan {
    capacity: usize,
    messages: Vec<usize>,
}

pub fn packing(side: &Side) -> Outcome {
    let [eager, large] = eager_and_rendezvous(side)?;
    let link = side.link()?;
    let plan = |spare: usize, messages: &[usize]| Plan {
        capacity: messages.iter().sum::<usize>() + spare,
        messages: messages.to_vec(),
    };
    let plans = [
        // Less than the minimum is left. The last message is in before the rendezvous that precede it.
        plan(MIN_FREE - 1, &[eager, large, 0, large + 1, 1, MIN_FREE]),
        // There is room to spare, but not for the next message.
        plan(large - 1, &[large, eager]),
        // Exactly the minimum is left before the last message, and nothing after it.
        plan(0, &[large, MIN_FREE]),
    ];
    let sizes: Vec<usize> = plans.iter().flat_map(|plan| plan.messages.clone()).collect();
    for (first, tag) in First::BOTH.into_iter().flat_map(|first| [(first, None), (first, Some(9))]) {
        let (mut to, mut any) = (link.to(), link.any().multi(MIN_FREE));
        to.tag = tag;
        any.tag = tag;
        let send = || (0..).zip(&sizes).try_for_each(|(id, size)| link.send_numbered(id, *size, to.data(id)));
        let receive =
            || (0..).zip(&plans).try_for_each(|(id, plan)| link.recv_numbered(id, plan.capacity, any));
        first.post(&link, send, receive)?;
        if side.is_client() {
            link.queue.numbered(sizes.len() as u64)?;
        } else {
            let done = link.queue.successes(sizes.len() + plans.len())?;
            check_buffers(side, &plans, &done)
                .map_err(|failure| failure.during(format_args!("{first:?} first, tag {tag:?}")))?;
        }
    }
    link.carries_on()
}

fn check_buffers(side: &Side, plans: &[Plan], done: &[Completion]) -> Outcome {
    let mut id = 0;
    for (context, plan) in (0..).zip(plans) {
        let mut own: Vec<&Completion> = done.iter().filter(|each| each.context == context).collect();
        ensure_eq!(own.len(), plan.messages.len() + 1, "the completions of buffer {context}");
        let release = own.remove(plan.messages.len());
        ensure_eq!(release.operation, Operation::Release, "the last completion of buffer {context}");
        own.sort_by_key(|piece| piece.data);
        let mut end = 0;
        for (piece, &size) in own.into_iter().zip(&plan.messages) {
            ensure_eq!((piece.operation, piece.data, piece.len), (Operation::Recv, Some(id), size));
            side.pattern(id).check(piece.bytes(), size)?;
            ensure!(size == 0 || piece.memory.as_ptr().addr() >= end, "piece {id} overlaps the one before");
            end = end.max(piece.memory.as_ptr().addr() + size);
            id += 1;
        }
        ensure_eq!(release.memory.capacity(), plan.capacity - plan.messages.iter().sum::<usize>());
    }
    Ok(())
}

pub fn endings(side: &Side) -> Outcome {
    let link = side.link()?;
    for size in eager_and_rendezvous(side)?.map(|size| size.max(2)) {
        if side.is_client() {
            (0..3).try_for_each(|id| link.deliver(id, size, link.to()))?;
        } else {
            end_early(side, &link, size)?;
        }
        side.barrier()?;
    }
    link.carries_on()
}

fn end_early(side: &Side, link: &Link<'_>, size: usize) -> Outcome {
    // A message that is too long for a whole buffer is truncated, and uses it up.
    link.recv_numbered(0, size - 1, link.any().multi(1))?;
    let piece = link.queue.failure(ErrorKind::Truncated)?;
    ensure_eq!((piece.len, piece.lost), (size - 1, 1));
    side.pattern(0).check(piece.bytes(), size - 1)?;
    link.queue.ended(Operation::Release, 0)?;

    // Cancelling brings back the rest, and the pieces outlive it.
    link.recv_numbered(1, 3 * size, link.any().multi(1))?;
    let pieces = [link.queue.ended(Operation::Recv, 1)?, link.queue.ended(Operation::Recv, 1)?];
    link.queue.ensure_empty()?;
    ensure!(link.endpoint.cancel(1), "a multi-receive buffer with room left could not be cancelled");
    let release = link.queue.failure(ErrorKind::Cancelled)?;
    ensure_eq!((release.operation, release.memory.capacity()), (Operation::Release, size));
    drop(release);
    ensure!(!link.endpoint.cancel(1), "a multi-receive buffer was cancelled twice");
    (1..).zip(pieces).try_for_each(|(id, piece)| side.pattern(id).check(piece.bytes(), size))
}
