//! Completion queues.

use std::sync::Arc;
use std::time::Duration;

use ferrofab_core::{ErrorKind, Memory, Operation, Peek};

use super::threads::{Sleeper, without_progress};
use crate::{Failure, Outcome, Side};

pub fn batches(side: &Side) -> Outcome {
    let link = side.link()?;
    let (queue, mut done) = (&link.queue.raw, Vec::new());
    ensure_eq!(queue.read(&mut done, 8), 0, "the number of completions in a new queue");
    for context in 0..10 {
        link.recv(Vec::with_capacity(16 + context), &link.any().context(context as u64))?;
        ensure!(link.endpoint.cancel(context as u64), "receive {context} cannot be cancelled");
    }
    ensure_eq!((queue.read(&mut done, 0), done.len()), (0, 0));
    let mut blocking = false;
    side.until("ten completions", || {
        let before = done.len();
        blocking = !blocking;
        let count =
            if blocking { queue.wait(&mut done, 3, Some(Duration::ZERO))? } else { queue.read(&mut done, 3) };
        ensure!(count <= 3, "a read of 3 at most gave {count}");
        ensure_eq!(done.len(), before + count, "the length after {count} were appended to {before}");
        Ok((done.len() >= 10).then_some(()))
    })?;
    done.sort_by_key(|each| each.context);
    for (context, each) in done.iter().enumerate() {
        ensure_err!(each.status, ErrorKind::Cancelled);
        ensure_eq!((each.context, each.operation, each.len), (context as u64, Operation::Recv, 0));
        ensure_eq!((each.endpoint, each.memory.capacity()), (link.endpoint.id(), 16 + context));
    }
    link.queue.expect_silence()
}

pub fn no_overflow(side: &Side) -> Outcome {
    let count = side.options.iterations.unwrap_or(3000);
    let link = side.link()?;
    // Only other queues are read meanwhile, so every completion piles up.
    for id in 0..count {
        if side.is_server() {
            link.recv(Vec::with_capacity(8), &link.any().context(id))?;
        } else {
            link.send(side.pattern(id).bytes(8), &link.to().context(id))?;
        }
    }
    side.barrier()?;
    let mut done = link.queue.successes(count as usize)?;
    done.sort_by_key(|each| each.context);
    for (id, each) in (0..).zip(&done) {
        ensure_eq!(each.context, id);
        side.pattern(id).check(each.bytes(), 8)?;
    }
    link.queue.expect_silence()
}

pub fn routing(side: &Side) -> Outcome {
    let (receives, unused) = (side.queue()?, side.queue()?);
    let link = side.link_with(|config| config.receive_queue(&receives.raw))?;
    if side.is_client() {
        link.send(side.pattern(1).bytes(100), &link.to().level(side.surest_level()))?;
        ensure_eq!(link.queue.success()?.operation, Operation::Send);
        side.barrier()?;
    } else {
        // A queue that the endpoint is not bound to is all that moves the domain.
        link.recv(Vec::with_capacity(100), &link.any())?;
        let queue = Arc::clone(&unused.raw);
        let sleeper = Sleeper::start(side, move || queue.next(None))?;
        side.barrier_without_progress()?;
        unused.raw.signal();
        ensure!(sleeper.woken_by(side, "a signal")??.is_none(), "a completion came to the wrong queue");
        side.pattern(1).check(receives.success()?.bytes(), 100)?;
    }
    receives.expect_silence()?;
    link.queue.expect_silence()
}

pub fn late_receive(side: &Side) -> Outcome {
    let link = side.link()?;
    if side.is_client() {
        link.send(side.pattern(1).bytes(100), &link.to().tag(1))?;
        return link.queue.success().map(drop);
    }
    let wanted = link.any().tag(1);
    side.until("the message", || Ok(link.endpoint.peek(&wanted, Peek::Look)?))?;
    let queue = Arc::clone(&link.queue.raw);
    let sleeper = Sleeper::start(side, move || queue.next(None))?;
    link.endpoint.recv(Vec::with_capacity(100).into(), &wanted)?;
    let done = sleeper.woken_by(side, "a receive that matches at once")??;
    side.pattern(1).check(done.ok_or(Failure::new("the waiter woke with nothing"))?.bytes(), 100)
}

pub fn burst_beside_sleeper(side: &Side) -> Outcome {
    const COUNT: u64 = 8;
    let receives = side.queue()?;
    let link = side.link_with(|config| config.receive_queue(&receives.raw))?;
    for _ in 0..2 {
        if side.is_client() {
            for _ in 0..COUNT {
                link.recv(Memory::empty(), &link.any())?;
            }
            receives.successes(COUNT as usize)?;
            link.send(Memory::empty(), &link.to())?;
            link.queue.success()?;
            continue;
        }
        // The poster never progresses, so the answer comes only if the sleeper's domain holds nothing back.
        link.recv(Memory::empty(), &link.any())?;
        let queue = Arc::clone(&receives.raw);
        let sleeper = Sleeper::start(side, move || queue.next(None))?;
        for _ in 0..COUNT {
            without_progress(side, "room to post", |slice| {
                match link.endpoint.send(Memory::empty(), &link.to()) {
                    Err(refused) if refused.fault.would_block() => {
                        std::thread::sleep(slice);
                        Ok(None)
                    }
                    posted => Ok(Some(posted?)),
                }
            })?;
        }
        let answer = sleeper.woken_by(side, "the answer to a burst")??;
        answer.ok_or(Failure::new("the waiter woke with nothing"))?.status?;
        link.queue.successes(COUNT as usize)?;
    }
    Ok(())
}
