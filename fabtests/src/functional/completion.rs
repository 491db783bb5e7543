//! When operations start and complete, and how that is reported.

use std::time::Duration;

use ferrofab_core::{
    Access, Atomic, AtomicOp, Capabilities, CompletionLevel as Level, Counted, DomainConfig, ErrorKind,
    Operation, Peek, SharedBuffer, WindowConfig, WindowDescriptor, WordOp,
};

use super::support::{eager_and_rendezvous, every_path, share, with_raw};
use crate::{Failure, Outcome, Side};

pub fn silent(side: &Side) -> Outcome {
    let link = side.link()?;
    let refused = link.endpoint.send(vec![1, 2].into(), &link.to().silent());
    ensure_eq!(ensure_err!(refused, ErrorKind::InvalidArgument).memory.as_slice(), Some(&[1, 2][..]));
    ensure_err!(link.endpoint.recv(vec![0].into(), &link.any().silent()), ErrorKind::InvalidArgument);

    every_path(&link, |size, first| {
        let pool = side.domain.pool(size + 1, 1)?;
        let send = || {
            let mut pooled = pool.take().ok_or(Failure::new("the pool is empty"))?;
            pooled.extend_from_slice(&side.pattern(0).bytes(size));
            link.send(pooled, &link.to().silent().level(Level::Matched))?;
            link.send(SharedBuffer::from(side.pattern(1).bytes(size)), &link.to().silent())
        };
        let transfer = |raw| {
            let receive = || {
                link.recv(raw, &link.any().silent())?;
                link.recv_numbered(1, size, link.any())
            };
            first.post(&link, send, receive)?;
            if side.is_client() {
                return link.deliver(2, 0, link.to().fence());
            }
            link.check_numbered(&link.queue.success()?, 1, size)?;
            link.collect(2, 0, link.any()).map(drop)
        };
        // SAFETY: the last message is fenced behind a send that completes once the raw receive holds it.
        let bytes = unsafe { with_raw(vec![0; size], transfer) }?;
        ensure_eq!(pool.available(), 1, "the pool, after a silent send,");
        if side.is_server() { side.pattern(0).check(&bytes, size) } else { Ok(()) }
    })?;

    // A failure is reported all the same.
    let truncate = |raw| {
        link.recv(raw, &link.any().silent().context(8))?;
        link.inject(&[1, 2], &link.to())?;
        ensure_eq!(link.queue.failure(ErrorKind::Truncated)?.context, 8);
        Ok(())
    };
    // SAFETY: it waits for the receive's completion.
    ensure_eq!(unsafe { with_raw(vec![0], truncate) }?, [1]);
    link.queue.expect_silence()
}

/// The sender spoils each buffer as soon as it is back, which is before the receiver looks if it is eager.
pub fn reusable(side: &Side) -> Outcome {
    let [eager, rendezvous] = eager_and_rendezvous(side)?;
    let link = side.link()?;
    for (id, size) in (0..).zip([eager, eager, rendezvous, 1 << 20]) {
        if side.is_client() {
            link.send_numbered(id, size, link.to())?;
            let buffer = link.queue.ended(Operation::Send, id)?.into_buffer();
            buffer.ok_or(Failure::new("the send's buffer did not come back"))?.fill(0xee);
        }
        if size == eager {
            side.barrier()?;
        }
        if side.is_server() {
            link.collect(id, size, link.any())?;
        }
    }
    link.carries_on()
}

pub fn delivered(side: &Side) -> Outcome {
    let [eager, rendezvous] = eager_and_rendezvous(side)?;
    let link = side.link()?;
    link.establish()?;
    if side.is_client() {
        side.barrier()?;
        link.send_numbered(0, eager, link.to().level(Level::Delivered))?;
        link.queue.expect_silence().map_err(|failure| failure.during("while the peer sleeps"))?;
        side.barrier()?;
        // This needs the peer's library, and no receive.
        link.queue.ended(Operation::Send, 0)?;

        link.send_numbered(1, rendezvous, link.to().tag(1).level(Level::Delivered))?;
        side.barrier()?;
        link.queue.expect_silence().map_err(|failure| failure.during("while the payload is here"))?;
        side.barrier()?;
        link.queue.ended(Operation::Send, 1)?;
    } else {
        side.barrier_without_progress()?;
        side.barrier_without_progress()?;
        link.await_message(link.any().tag(1), Peek::Look)?;
        side.barrier()?;
        side.barrier()?;
        link.collect(0, eager, link.any())?;
        link.collect(1, rendezvous, link.any().tag(1))?;
    }
    link.carries_on()
}

pub fn matched(side: &Side) -> Outcome {
    let link = side.link()?;
    for size in eager_and_rendezvous(side)? {
        if side.is_client() {
            (0..3)
                .try_for_each(|id| link.send_numbered(id, size, link.to().tag(id).level(Level::Matched)))?;
            side.barrier()?;
            link.queue.expect_silence().map_err(|failure| failure.during("before any receive"))?;
            for id in [2, 0, 1] {
                side.barrier()?;
                link.queue.ended(Operation::Send, id)?;
                link.queue.ensure_empty()?;
            }
            continue;
        }
        // Neither arriving nor being claimed is a match.
        link.await_message(link.any().tag(2), Peek::Look)?;
        let claim = link.await_message(link.any().tag(1), Peek::Claim)?.claim;
        side.barrier()?;
        side.barrier()?;
        link.collect(2, size, link.any().tag(2))?;
        side.barrier()?;
        link.await_message(link.any().tag(0), Peek::Discard)?;
        side.barrier()?;
        link.collect(1, size, link.any().claim(claim.ok_or(Failure::new("nothing was claimed"))?))?;
    }
    link.carries_on()
}

/// What is held back leaves on a flush or with the next plain inject, without progress, or else on progress.
pub fn more(side: &Side) -> Outcome {
    let link = side.link()?;
    for ending in ["flush", "inject", "progress"] {
        link.carries_on()?;
        if side.is_server() {
            let count = if ending == "inject" { 4 } else { 3 };
            let all = (0..count).try_for_each(|id| link.collect(id, 16, link.any()).map(drop));
            all.map_err(|failure| failure.during(format_args!("ended by {ending}")))?;
            side.barrier()?;
            continue;
        }
        link.send_numbered(0, 16, link.to().more())?;
        link.send_numbered(1, 16, link.to().more())?;
        link.inject(&side.pattern(2).bytes(16), &link.to().more())?;
        match ending {
            "flush" => link.endpoint.flush(),
            "inject" => link.inject(&side.pattern(3).bytes(16), &link.to())?,
            _ => side.progress(),
        }
        side.barrier_without_progress()?;
        link.queue.numbered(2)?;
    }
    link.carries_on()
}

pub fn fence(side: &Side) -> Outcome {
    let [eager, rendezvous] = eager_and_rendezvous(side)?;
    let link = side.link()?;
    for (size, level) in [(eager, Level::Matched), (rendezvous, Level::Reusable)] {
        if side.is_client() {
            link.send_numbered(0, size, link.to().tag(0).level(level))?;
            link.send_numbered(1, eager, link.to().tag(1).fence())?;
            link.send_numbered(2, eager, link.to().tag(1).level(Level::Matched))?;
            link.queue.ended(Operation::Send, 0)?;
            link.queue.successes(2)?;
            continue;
        }
        link.await_message(link.any().tag(0), Peek::Look)?;
        side.linger(Duration::from_millis(20))?;
        let early = link.endpoint.peek(&link.any().tag(1), Peek::Look)?;
        ensure!(early.is_none(), "a message passed the fence while the send before it was incomplete");
        link.collect(0, size, link.any().tag(0))?;
        link.collect(1, eager, link.any().tag(1))?;
        link.collect(2, eager, link.any().tag(1))?;
    }
    link.carries_on()
}

/// Each kind of operation runs a different number of times, so no counter can stand in for another.
pub fn local_counters(side: &Side) -> Outcome {
    let [eager, rendezvous] = eager_and_rendezvous(side)?;
    let kinds = [Counted::SEND, Counted::RECV, Counted::READ, Counted::WRITE];
    let counters = kinds.iter().map(|_| side.domain.counter()).collect::<Result<Vec<_>, _>>()?;
    let link = side.link_with(|config| {
        kinds.iter().zip(&counters).fold(config, |config, (kind, counter)| config.counter(*kind, counter))
    })?;
    let (_, theirs) = share(side, vec![0; 64], &WindowConfig::new(Access::all()))?;
    let (add, at) = (Atomic::new(AtomicOp::Sum, &[1_u32]), link.at(&theirs, 0));
    let shared = || SharedBuffer::from(vec![1; 8]);
    if side.is_client() {
        link.send_numbered(0, eager, link.to())?;
        link.send_numbered(1, rendezvous, link.to())?;
        link.send(shared(), &link.to().silent())?;
        link.inject(&[1], &link.to())?;
        link.inject(&[1], &link.to())?;
        link.read(Vec::with_capacity(8), 8, &at.context(2))?;
        link.fetch_atomic(&add, Vec::with_capacity(4), &at.context(3))?;
        link.write(shared(), &at.context(4))?;
        link.write(shared(), &at.silent())?;
        link.inject_write(&[1], &at)?;
        link.atomic(&add, &at.silent())?;
    } else {
        (0..5).try_for_each(|id| link.recv_numbered(id, rendezvous, link.any()))?;
    }
    let expected = if side.is_client() { [5, 0, 2, 4] } else { [0, 5, 0, 0] };
    for (counter, expected) in counters.iter().zip(expected) {
        side.count(counter, expected)?;
    }
    link.queue.numbered(5)?;
    side.barrier()?;

    // A failure counts as an error, and not as a success.
    let checked = side.claims(Capabilities::ACCESS_CHECKS);
    if side.is_client() {
        link.inject(&[1, 2], &link.to())?;
        side.count(&counters[0], 6)?;
        if checked {
            link.write(shared(), &link.at(&WindowDescriptor::from_key(!theirs.key), 0).silent())?;
            link.queue.failure(ErrorKind::BadKey)?;
        }
    } else {
        link.recv(vec![0], &link.any())?;
        link.queue.failure(ErrorKind::Truncated)?;
    }
    side.barrier()?;
    let found: Vec<_> = counters.iter().map(|counter| (counter.read(), counter.errors())).collect();
    let expected = if side.is_client() {
        [(6, 0), (0, 0), (2, 0), (4, checked.into())]
    } else {
        [(0, 0), (5, 1), (0, 0), (0, 0)]
    };
    ensure_eq!(found, expected, "(successes, errors) of send, recv, read and write");
    link.queue.ensure_empty()
}

pub fn remote_counters(side: &Side) -> Outcome {
    let [reads, writes, of_window] = [side.domain.counter()?, side.domain.counter()?, side.domain.counter()?];
    let link = side.link_with(|config| {
        config.counter(Counted::REMOTE_READ, &reads).counter(Counted::REMOTE_WRITE, &writes)
    })?;
    let size = 300_001;
    let (window, counted) =
        share(side, vec![0; size], &WindowConfig::new(Access::all()).counter(&of_window))?;
    let (_, other) = share(side, vec![0; 8], &WindowConfig::new(Access::all()).engine_served())?;
    let add = Atomic::new(AtomicOp::Sum, &[1_u8]);

    // By the time that a write is counted, all of it is there.
    link.write(side.outgoing(0).bytes(size), &link.at(&counted, 0).context(0))?;
    side.count(&of_window, 1)?;
    side.incoming(0).check_window(&*window, 0, size)?;
    side.barrier()?;

    link.inject_write(&[1], &link.at(&counted, 0))?;
    link.atomic(&add, &link.at(&counted, 0).context(1))?;
    link.fetch_atomic(&add, Vec::with_capacity(1), &link.at(&counted, 0).context(2))?;
    link.read(Vec::with_capacity(size), size, &link.at(&counted, 0).context(3))?;
    link.write(vec![1], &link.at(&other, 0).context(4))?;
    link.write(vec![1], &link.at(&other, 1).context(5))?;
    link.queue.numbered(6)?;
    // What the target refuses is not counted.
    link.write(vec![1], &link.at(&WindowDescriptor::from_key(counted.key), size as u64))?;
    link.queue.failure(ErrorKind::OutOfRange)?;
    side.barrier()?;
    for (name, counter, expected) in [("reads", reads, 2), ("writes", writes, 5), ("window", of_window, 4)] {
        ensure_eq!(side.count(&counter, expected)?, expected, "the remote counter of {name}");
    }
    link.queue.ensure_empty()
}

/// The server posts, and then computes until the client has finished, first contact included.
pub fn automatic_progress(side: &Side) -> Outcome {
    let [_, size] = eager_and_rendezvous(side)?;
    let domain = side.open_domain(&DomainConfig::new().auto_progress())?;
    let link = side.links_in(&domain, 1, |_, config| config)?.remove(0);
    let window = domain.window(vec![0; 8 + size].into(), &WindowConfig::new(Access::all()))?;
    let theirs = side.swap_window(&window.descriptor())?;
    if side.is_server() {
        link.recv_numbered(0, size, link.any())?;
        link.send_numbered(1, size, link.to())?;
        side.barrier_without_progress()?;
        side.barrier_without_progress()?;
        side.pattern(2).check_window(&*window, 8, size)?;
        ensure_eq!(window.word(0, WordOp::Load)?, 5);
        return link.check_numbered(&link.queue.numbered(2)?[0], 0, size);
    }
    side.barrier()?;
    link.deliver(0, size, link.to().level(side.surest_level()))?;
    link.collect(1, size, link.any())?;
    link.write(side.pattern(2).bytes(size), &link.at(&theirs, 8).context(0))?;
    link.read(Vec::with_capacity(size), size, &link.at(&theirs, 8).context(1))?;
    link.atomic(&Atomic::new(AtomicOp::Sum, &[5_u64]), &link.at(&theirs, 0).context(2))?;
    side.pattern(2).check(link.queue.numbered(3)?[1].bytes(), size)?;
    side.barrier()
}
