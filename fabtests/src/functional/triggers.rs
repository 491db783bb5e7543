//! What waits for a counter.

use ferrofab_core::{
    Access, Atomic, AtomicOp, Counted, ErrorKind, Operation, Post, WindowConfig, WindowDescriptor,
};

use crate::harness::channel::readable;
use crate::{Outcome, Side};

pub fn chain(side: &Side) -> Outcome {
    let (start, steps) = (side.domain.counter()?, side.domain.counter()?);
    let link = side.link_with(|config| config.counter(Counted::WRITE | Counted::READ, &steps))?;
    let window = side.domain.window(vec![0; 8].into(), &WindowConfig::new(Access::all()))?;
    let at = link.at(&side.swap_window(&window.descriptor())?, 0);
    let add = Post::atomic(
        &Atomic::new(AtomicOp::Sum, &[2_u64]),
        Some(Vec::with_capacity(8).into()),
        &at.context(2),
    );
    let posts = [
        (&steps, 3, Post::Send(vec![2].into(), link.to().context(5))),
        (&steps, 3, Post::Send(vec![3].into(), link.to().context(6))),
        (&steps, 2, Post::Read(Vec::with_capacity(8).into(), 8, at.context(3))),
        (&steps, 1, add),
        (&start, 2, Post::Write(40_u64.to_ne_bytes().to_vec().into(), at.context(1))),
        (&start, 2, Post::Recv(Vec::with_capacity(1).into(), link.any().context(8))),
        (&start, 1, Post::Recv(Vec::with_capacity(1).into(), link.any().context(7))),
    ];
    for (counter, threshold, post) in posts {
        link.endpoint.trigger(counter, threshold, post)?;
    }
    link.queue.expect_silence()?;
    side.barrier()?;
    start.add(2);
    let [_, added, read, _, _, first, second] = link.queue.successes_by_context()?;
    ensure_eq!([added.bytes(), read.bytes()], [40_u64.to_ne_bytes(), 42_u64.to_ne_bytes()]);
    ensure_eq!([first.bytes(), second.bytes()], [[2], [3]]);
    let counts = ["rma_reads", "rma_writes", "atomics"].map(|name| side.domain.statistics().get(name));
    ensure!(counts.iter().flatten().all(|count| *count == 1), "the statistics have {counts:?}");
    side.barrier()
}

pub fn ends(side: &Side) -> Outcome {
    let (link, counter, doomed) = (side.link()?, side.domain.counter()?, side.domain.counter()?);
    link.establish()?;
    let send = |context: u64| Post::Send(vec![context as u8].into(), link.to().context(context));
    let expect = |kind, context: u64| {
        let done = link.queue.failure(kind)?;
        ensure_eq!(
            (done.operation, done.context, done.memory.as_slice()),
            (Operation::Send, context, Some(&[context as u8][..]))
        );
        Ok(())
    };
    (1..=2).try_for_each(|context| link.endpoint.trigger(&counter, 5, send(context)))?;
    link.endpoint.trigger(&doomed, 1, send(3))?;
    ensure!(link.endpoint.cancel(2) && !link.endpoint.cancel(2), "a trigger was not cancelled exactly once");
    expect(ErrorKind::Cancelled, 2)?;
    drop(doomed);
    expect(ErrorKind::Cancelled, 3)?;
    let past_the_end = link.at(&WindowDescriptor::new(1, 0, Access::WRITE), 0);
    link.endpoint.trigger(&counter, 0, Post::Write(vec![0].into(), past_the_end))?;
    link.queue.failure(ErrorKind::OutOfRange)?;
    let foreign = link.endpoint.trigger(&side.fabric.domain()?.counter()?, 0, send(4));
    ensure_eq!(
        foreign.map_err(|it| (it.fault.kind(), it.memory.len())),
        Err((ErrorKind::InvalidArgument, 1))
    );
    side.barrier()?;
    link.endpoint.close()?;
    expect(ErrorKind::Cancelled, 1)
}

pub fn counter_descriptor(side: &Side) -> Outcome {
    let counter = side.domain.counter()?;
    let link = side.link_with(|config| config.counter(Counted::RECV, &counter))?;
    link.establish()?;
    (0..2).try_for_each(|_| link.recv(Vec::new(), &link.any()))?;
    if side.is_server() {
        side.until("the counter to be armed", || Ok(counter.arm(3)?.then_some(())))?;
    }
    side.barrier_without_progress()?;
    if side.is_client() {
        (0..2).try_for_each(|_| link.inject(&[], &link.to()))?;
        return side.barrier();
    }
    // Nothing else progresses this side, so a descriptor that stays silent runs into the deadline.
    let mut deadline = side.deadline();
    loop {
        let slice = deadline.check("the counter's descriptor")?;
        if readable(&[counter.descriptor()?], slice) && !counter.arm(3)? && counter.read() == 3 {
            return side.barrier();
        }
    }
}
