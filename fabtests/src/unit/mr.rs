//! Pools, registrations and windows, as their owner sees them.

use std::collections::BTreeSet;
use std::sync::Arc;

use ferrofab_core::{
    Access, Buffer, Capabilities, ErrorKind, Memory, Pool, SharedBuffer, WindowConfig, WindowDescriptor,
    WordOp,
};

use crate::{Failure, Outcome, Side};

#[track_caller]
fn filled(pool: &Pool, bytes: &[u8]) -> Outcome<Buffer> {
    let mut buffer = pool.take().ok_or(Failure::new("the pool ran out"))?;
    buffer.extend_from_slice(bytes);
    Ok(buffer)
}

pub fn windows(side: &Side) -> Outcome {
    let mut keys = BTreeSet::new();
    let mut open = Vec::new();
    let rights = [Access::READ, Access::WRITE, Access::READ | Access::WRITE];
    for (id, size) in (0..).zip(side.sizes()) {
        for access in rights {
            let bytes = side.pattern(id).bytes(size);
            let window = side.domain.window(bytes.into(), &WindowConfig::new(access))?;
            let descriptor = window.descriptor();
            ensure_eq!((descriptor.len, descriptor.access), (size as u64, access));
            ensure_eq!(WindowDescriptor::from_bytes(&descriptor.to_bytes())?, descriptor);
            ensure!(keys.insert(descriptor.key), "two open windows have the key {}", descriptor.key);
            open.push((id, size, window));
        }
    }
    for (id, size, window) in open {
        // The rights are the peers'. The owner may always read and write.
        side.pattern(id).check_window(&*window, 0, size)?;
        side.outgoing(id).fill_window(&*window, 0, size)?;
        window.read(size, &mut [])?;
        for (offset, len) in [(size, 1), (size.saturating_sub(1), 2), (size + 1, 0), (usize::MAX, 2)] {
            ensure_err!(window.read(offset, &mut [0; 2][..len]), ErrorKind::OutOfRange);
            ensure_err!(window.write(offset, &[0; 2][..len]), ErrorKind::OutOfRange);
        }
        side.outgoing(id).check(window.close()?.as_slice().unwrap_or_default(), size)?;
        ensure_err!(window.read(0, &mut []), ErrorKind::WrongState);
        ensure_err!(window.write(0, &[]), ErrorKind::WrongState);
        ensure_err!(window.close(), ErrorKind::WrongState);
    }
    Ok(())
}

pub fn keys(side: &Side) -> Outcome {
    let open = |config: &WindowConfig| side.domain.window(vec![7].into(), config);
    for key in [0, 42, u64::MAX] {
        let config = WindowConfig::new(Access::READ).key(key);
        let first = open(&config)?;
        ensure_eq!((first.descriptor().key, first.descriptor().device_access()), (key, None));
        ensure_eq!(ensure_err!(open(&config), ErrorKind::InUse).memory.as_slice(), Some(&[7][..]));

        first.close()?;
        let second = open(&config)?;
        // The old handle must not take the key from its new owner.
        drop(first);
        ensure_err!(open(&config), ErrorKind::InUse);
        drop(second);
        open(&config)?;
    }

    let config = WindowConfig::new(Access::READ).key(1);
    let _both = (open(&config)?, side.fabric.domain()?.window(vec![7].into(), &config)?);
    let plain = WindowConfig::new(Access::READ);
    ensure_eq!(open(&plain)?.descriptor().is_one_sided(), side.claims(Capabilities::ONE_SIDED));
    ensure_eq!(open(&plain.engine_served())?.descriptor().device_access(), None);
    Ok(())
}

pub fn unfit_memory(side: &Side) -> Outcome {
    let shared = SharedBuffer::from(side.pattern(1).bytes(64));
    let open = |memory: Memory, access| side.domain.window(memory, &WindowConfig::new(access));
    for access in [Access::WRITE, Access::WORD_ATOMIC, Access::all()] {
        ensure_eq!(
            ensure_err!(open(shared.clone().into(), access), ErrorKind::InvalidArgument).memory.len(),
            64
        );
    }
    let window = open(shared.clone().into(), Access::READ)?;
    ensure_err!(window.write(0, &[0]), ErrorKind::InvalidArgument);
    ensure_err!(window.word(0, WordOp::Add(1)), ErrorKind::InvalidArgument);
    side.pattern(1).check(&shared, 64)?;

    ensure_err!(open(Vec::with_capacity(64).into(), Access::READ), ErrorKind::InvalidArgument);

    let list = [vec![1], vec![2]].into_iter().collect();
    ensure_eq!(ensure_err!(open(list, Access::READ), ErrorKind::InvalidArgument).memory.parts().len(), 2);
    Ok(())
}

pub fn words(side: &Side) -> Outcome {
    let pool = side.domain.pool(64, 1)?;
    let window = side.domain.window(filled(&pool, &[0; 20])?.into(), &WindowConfig::new(Access::READ))?;
    for (op, old) in [
        (WordOp::Swap(u64::MAX), 0),
        (WordOp::Add(6), u64::MAX),
        (WordOp::CompareSwap { expected: 4, new: 1 }, 5),
        (WordOp::CompareSwap { expected: 5, new: 9 }, 5),
        (WordOp::Load, 9),
    ] {
        ensure_eq!(window.word(8, op)?, old, "the word before {op:?}");
    }
    ensure_err!(window.word(4, WordOp::Swap(1)), ErrorKind::InvalidArgument);
    ensure_err!(window.word(16, WordOp::Swap(1)), ErrorKind::OutOfRange);

    std::thread::scope(|scope| {
        let add = || (0..500).try_for_each(|_| window.word(0, WordOp::Add(1)).map(drop));
        let other = scope.spawn(add);
        add().and(other.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
    })?;
    let mut bytes = [1; 20];
    window.read(0, &mut bytes)?;
    ensure_eq!(bytes[..], [&1000_u64.to_ne_bytes()[..], &9_u64.to_ne_bytes(), &[0; 4]].concat()[..]);
    drop(window);
    ensure_eq!(pool.available(), 1, "the number of buffers after the window was dropped");
    Ok(())
}

pub fn pools(side: &Side) -> Outcome {
    ensure_err!(side.domain.pool(0, 1), ErrorKind::InvalidArgument);
    ensure_err!(side.domain.pool(usize::MAX / 2, 4), ErrorKind::TooLarge);
    let link = side.link()?;
    // The second pool's domain is gone, and its keys never held in the link's.
    for domain in [side.domain.clone(), side.info.open()?.domain()?] {
        let pool = domain.pool(side.sizes().into_iter().fold(1, usize::max), 2)?;
        drop(domain);
        for (id, size) in (0..).zip(side.sizes()) {
            link.recv(filled(&pool, &[])?, &link.any().context(1))?;
            link.send(filled(&pool, &side.outgoing(id).bytes(size))?, &link.to().context(2))?;
            ensure!(pool.take().is_none(), "a pool of two gave a third buffer");
            let done: [_; 2] = link.queue.successes_by_context()?;
            side.incoming(id).check(done[0].bytes(), size)?;
            drop(done);
            ensure_eq!(pool.available(), 2);
        }
    }
    Ok(())
}

pub fn raw(side: &Side) -> Outcome {
    const GUARD: usize = 3;
    let room = side.sizes().into_iter().fold(0, usize::max) + 2 * GUARD;
    let mut owner = vec![0_u8; 2 * room];
    let base = owner.as_mut_ptr();
    // What is kept is dropped last first, so the endpoint closes before the registration and the bytes go.
    side.keep(owner);
    // SAFETY: the bytes are kept for longer than the registration.
    let registration = Arc::new(unsafe { side.domain.register(base, 2 * room) }?);
    side.keep(registration.clone());
    let link = side.link()?;

    for registration in [Some(&*registration), None] {
        for (id, size) in (0..).zip(side.sizes()) {
            // SAFETY: no operation is under way, and the slice is not used once one is.
            let (outgoing, incoming) =
                unsafe { std::slice::from_raw_parts_mut(base, 2 * room) }.split_at_mut(room);
            side.outgoing(id).fill(&mut outgoing[GUARD..][..size]);
            incoming.fill(0xee);
            // SAFETY: the ranges are apart and registered, outlive the endpoint, and are left alone meanwhile.
            let [from, into] =
                [0, room].map(|at| unsafe { Memory::raw(base.add(at + GUARD), size, registration) });
            link.recv(into, &link.any().context(1))?;
            link.send(from, &link.to().context(2))?;
            let [received, _] = link.queue.successes_by_context()?;
            ensure_eq!(received.len, size);

            // SAFETY: both operations have completed.
            let incoming = unsafe { std::slice::from_raw_parts(base.add(room), size + 2 * GUARD) };
            side.incoming(id).check(&incoming[GUARD..][..size], size)?;
            ensure_eq!(
                [&incoming[..GUARD], &incoming[GUARD + size..]],
                [[0xee; GUARD]; 2],
                "the bytes around"
            );
        }
    }
    Ok(())
}
