//! Reads and writes of a peer's windows.

use ferrofab_core::{
    Access, Atomic, AtomicOp, Capabilities, ErrorKind, Memory, Operation, WindowConfig, WindowDescriptor,
    WordOp,
};

use super::basic::{cut, joined};
use super::support::{iterations, least, share};
use crate::{Failure, Outcome, Side};

pub(super) const READ_WRITE: Access = Access::READ.union(Access::WRITE);

/// A window as the provider likes it, which may be one-sided, and an engine-served one.
pub(super) fn window_kinds(access: Access) -> [WindowConfig; 2] {
    [WindowConfig::new(access), WindowConfig::new(access).engine_served()]
}

/// Each side writes into the middle of the other's window, and reads it back.
pub fn read_write(side: &Side) -> Outcome {
    const MARGIN: usize = 13;
    let link = side.link()?;
    let longest_inject = least(side, side.info.attributes.max_inject)?;
    let lists = least(side, side.info.attributes.max_parts)? >= 3;
    for config in window_kinds(READ_WRITE) {
        for (id, size) in (0..).zip(side.sizes()) {
            let (window, theirs) = share(side, vec![0xa5; size + 2 * MARGIN], &config)?;
            let at = link.at(&theirs, MARGIN as u64);
            for (way, name) in (0..).zip(["vector", "pool", "list", "inject"]) {
                let (bytes, places) = (side.outgoing(id).and(way).bytes(size), [size / 3, size / 2]);
                let mut room = Memory::from(vec![0; size + 5]);
                let inject = name == "inject" && size <= longest_inject;
                match name {
                    _ if inject => link.inject_write(&bytes, &at)?,
                    "pool" => {
                        let pool = side.domain.pool(size + 5, 2)?;
                        let take = || pool.take().ok_or(Failure::new("the pool is empty"));
                        let mut pooled = take()?;
                        pooled.extend_from_slice(&bytes);
                        link.write(pooled, &at.context(1))?;
                        room = take()?.into();
                    }
                    "list" if lists => {
                        link.write(cut(&bytes, &places), &at.context(1))?;
                        room = cut(&vec![0; size + 5], &places[1..]);
                    }
                    _ => link.write(bytes, &at.context(1))?,
                }
                if !inject {
                    ensure_eq!(link.queue.ended(Operation::Write, 1)?.len, size);
                }
                link.read(room, size, &at.context(2))?;
                let read = link.queue.ended(Operation::Read, 2)?;
                ensure_eq!((read.len, read.peer), (size, link.peer));
                let checked = side.outgoing(id).and(way).check(&joined(&read.memory), size);
                checked.map_err(|failure| failure.during(format_args!("by {name}")))?;
            }
            side.barrier()?;
            let memory = window.close()?;
            let bytes = memory.as_slice().ok_or(Failure::new("closing did not give the buffer back"))?;
            side.incoming(id).and(3).check(&bytes[MARGIN..MARGIN + size], size)?;
            ensure_eq!([&bytes[..MARGIN], &bytes[MARGIN + size..]], [[0xa5; MARGIN]; 2], "the margins");
        }
    }
    link.carries_on()
}

/// Every other window has a key of the caller's, which the peer knows without being told.
pub fn many_windows(side: &Side) -> Outcome {
    const SIZE: usize = 1000;
    let link = side.link()?;
    let count = iterations(side, 12);
    let mut windows = Vec::new();
    for id in 0..count {
        let own_key = (id % 2 == 0).then_some(if id == 2 { u64::MAX } else { id });
        let mut config = WindowConfig::new(READ_WRITE);
        config.key = own_key;
        let (window, theirs) = share(side, vec![0; SIZE], &config)?;
        ensure_eq!((theirs.len, theirs.access), (SIZE as u64, READ_WRITE));
        ensure_eq!(theirs.key, own_key.unwrap_or(theirs.key));
        if own_key.is_some() {
            ensure_err!(side.domain.window(vec![0].into(), &config), ErrorKind::InUse);
        }
        windows.push((id, window, own_key.map_or(theirs, WindowDescriptor::from_key)));
    }
    // The second round shows that closing some windows leaves the others as they were.
    for round in 0..2 {
        for (context, (id, _, theirs)) in (0..).zip(&windows) {
            link.write(side.outgoing(*id).and(round).bytes(SIZE), &link.at(theirs, 0).context(context))?;
        }
        link.queue.numbered(windows.len() as u64)?;
        side.barrier()?;
        for (id, window, _) in &windows {
            side.incoming(*id).and(round).check_window(&**window, 0, SIZE)?;
            if id % 3 == round {
                window.close()?;
            }
        }
        windows.retain(|(id, ..)| id % 3 != round);
        side.barrier()?;
    }
    link.carries_on()
}

/// The client never waits between posts, and mixes the kinds of window so that their paths must agree.
pub fn order(side: &Side) -> Outcome {
    const SIZE: usize = 200_000;
    let link = side.link()?;
    let mut windows = Vec::new();
    for config in window_kinds(READ_WRITE | Access::WORD_ATOMIC) {
        windows.push(share(side, vec![0; 8 + SIZE], &config)?);
    }
    for (round, (one, other)) in (0..).zip([(0, 0), (0, 1), (1, 0), (1, 1)]) {
        let ((data, data_at), (flag, flag_at)) = (&windows[one], &windows[other]);
        let pattern = |step| side.pattern(round).and(step);
        if side.is_server() {
            // A send follows two writes to one place, and an atomic operation.
            let before = flag.word(0, WordOp::Load)?;
            side.barrier()?;
            link.collect(3, 8, link.any())?;
            pattern(1).check_window(&**data, 8, SIZE)?;
            ensure_eq!(flag.word(0, WordOp::Load)?, before + 1);
            side.barrier()?;
            // A flag follows a write.
            side.until("the flag", || Ok((flag.word(0, WordOp::Load)? == before + 2).then_some(())))?;
            pattern(2).check_window(&**data, 8, SIZE)?;
            side.barrier()?;
            side.barrier()?;
            pattern(4).check_window(&**data, 8, SIZE)?;
            continue;
        }
        let (body, add) = (link.at(data_at, 8), Atomic::new(AtomicOp::Sum, &[1_u64]));
        side.barrier()?;
        link.write(pattern(0).bytes(SIZE), &body.context(0))?;
        link.write(pattern(1).bytes(SIZE), &body.context(1))?;
        link.atomic(&add, &link.at(flag_at, 0).context(2))?;
        link.send_numbered(3, 8, link.to())?;
        side.barrier()?;
        link.write(pattern(2).bytes(SIZE), &body.context(4))?;
        link.atomic(&add, &link.at(flag_at, 0).context(5))?;
        side.barrier()?;
        // A read sees the write before it, and a fence keeps it from seeing the one after.
        link.write(pattern(3).bytes(SIZE), &body.context(6))?;
        link.read(Vec::with_capacity(SIZE), SIZE, &body.context(7))?;
        link.write(pattern(4).bytes(SIZE), &body.context(8).fence())?;
        pattern(3).check(link.queue.numbered(9)?[7].bytes(), SIZE)?;
        side.barrier()?;
    }
    link.carries_on()
}

pub fn write_with_data(side: &Side) -> Outcome {
    let link = side.link()?;
    let sizes = side.sizes();
    let longest = sizes.iter().copied().max().unwrap_or(0).max(8);
    // It must use no receive, so this one is still there at the end.
    link.recv_numbered(77, 8, link.any())?;
    for config in window_kinds(Access::WRITE) {
        let (window, theirs) = share(side, vec![0; longest], &config)?;
        let writes = sizes.iter().map(|size| (*size, false)).chain([(8, true)]);
        for (id, (size, inject)) in (0..).zip(writes) {
            let data = if id == 0 { 0 } else { side.pattern(id).number() };
            let (bytes, at) = (side.pattern(id).bytes(size), link.at(&theirs, 0).data(data));
            if side.is_server() {
                let done = link.queue.success()?;
                side.pattern(id).check_window(&*window, 0, size)?;
                ensure_eq!((done.operation, done.data, done.len), (Operation::RemoteWrite, Some(data), size));
                ensure_eq!((done.peer, done.endpoint), (link.peer, link.endpoint.id()));
            } else if inject {
                link.inject_write(&bytes, &at)?;
            } else {
                link.write(bytes, &at.context(id))?;
                link.queue.ended(Operation::Write, id)?;
            }
            side.barrier()?;
        }
    }
    link.inject(&side.pattern(77).bytes(8), &link.to())?;
    link.check_numbered(&link.queue.success()?, 77, 8)?;
    link.carries_on()
}

/// Operations on a one-sided window complete while the target sleeps, and others once it wakes.
pub fn sleeping_target(side: &Side) -> Outcome {
    const SIZE: usize = 100_000;
    let link = side.link()?;
    link.establish()?;
    let (window, theirs) = share(side, vec![0; SIZE], &WindowConfig::new(READ_WRITE))?;
    let (words, their_words) = share(side, vec![0; 8], &WindowConfig::new(Access::WORD_ATOMIC))?;
    // Without the claim, a window may be one-sided for only some of its peers.
    let claimed = side.claims(Capabilities::ONE_SIDED);
    ensure!(!claimed || window.descriptor().is_one_sided(), "a plain window is not one-sided");
    if side.is_server() {
        for _ in 0..2 {
            side.barrier_without_progress()?;
            side.barrier_without_progress()?;
            side.barrier()?;
        }
        ensure_eq!(words.word(0, WordOp::Load)?, 9);
        return side.pattern(0).check_window(&*window, 0, SIZE);
    }
    let finish = |target: &WindowDescriptor| -> Outcome<_> {
        let asleep = (claimed && target.is_one_sided()).then(|| link.queue.numbered(2)).transpose()?;
        side.barrier()?;
        let done = asleep.map_or_else(|| link.queue.numbered(2), Ok)?;
        side.barrier()?;
        Ok(done)
    };
    side.barrier()?;
    link.write(side.pattern(0).bytes(SIZE), &link.at(&theirs, 0).context(0))?;
    link.read(Vec::with_capacity(SIZE), SIZE, &link.at(&theirs, 0).context(1))?;
    side.pattern(0).check(finish(&theirs)?[1].bytes(), SIZE)?;

    side.barrier()?;
    let (at, swap) = (link.at(&their_words, 0), Atomic::comparing(AtomicOp::CompareSwap, &[9_u64], &[4]));
    link.atomic(&Atomic::new(AtomicOp::Sum, &[4_u64]), &at.context(0))?;
    link.fetch_atomic(&swap, Vec::with_capacity(8), &at.context(1))?;
    ensure_eq!(finish(&their_words)?[1].bytes(), 4_u64.to_ne_bytes());
    Ok(())
}
