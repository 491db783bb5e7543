//! Handles that go, or are forgotten, while their work is under way.

use std::any::Any;
use std::sync::Arc;

use ferrofab_core::{Access, CompletionLevel, ErrorKind, RecvOptions, RmaOptions, Window, WindowConfig};

use super::station::{PEER_GONE, Station, ensure_failed};
use crate::{Outcome, Queue, Side};

/// Longer than any provider sends eagerly, or moves in one poll.
const LARGE: usize = (2 << 20) + 1;
/// What [`start_work`] posts. The first two can never succeed.
const OPERATIONS: u64 = 6;

/// Starts every kind of large transfer in both directions, and returns the window that the partner uses.
fn start_work(side: &Side, station: &Station) -> Outcome<Arc<dyn Window>> {
    let rights = WindowConfig::new(Access::READ | Access::WRITE);
    let window = side.domain.window(vec![0; LARGE].into(), &rights)?;
    let at = RmaOptions::at(&side.swap_window(&window.descriptor())?, 0).peer(station.peer);
    let (endpoint, large) = (&station.endpoint, || vec![1; LARGE].into());
    let from = RecvOptions::new().peer(station.peer);
    endpoint.recv(large(), &from.tag(0).context(0))?;
    endpoint.send(large(), &station.to().tag(1).context(1).level(CompletionLevel::Matched))?;
    endpoint.recv(large(), &from.tag(2).context(2))?;
    endpoint.send(large(), &station.to().tag(2).context(3))?;
    endpoint.write(large(), &at.context(4))?;
    endpoint.read(large(), LARGE, &at.context(5))?;
    side.barrier_without_progress()?;
    side.progress();
    Ok(window)
}

/// Fails unless each operation ends once, with its buffer, and fails in one of these ways if at all.
fn expect_ends(queue: &Queue, kinds: &[ErrorKind]) -> Outcome {
    let mut ended = Vec::new();
    for _ in 0..OPERATIONS {
        let done = queue.next()?;
        if done.status.is_err() || done.context < 2 {
            ensure_failed(&done, kinds)?;
        }
        ensure_eq!(done.memory.capacity(), LARGE, "the buffer of {done:?}");
        ended.push(done.context);
    }
    ended.sort_unstable();
    ensure_eq!(ended, Vec::from_iter(0..OPERATIONS));
    queue.expect_silence()
}

pub fn dropped_endpoint(side: &Side) -> Outcome {
    let station = Station::joined(side)?;
    side.keep(start_work(side, &station)?);
    if side.is_server() {
        return expect_ends(&station.queue, &PEER_GONE);
    }
    drop(station.endpoint);
    expect_ends(&station.queue, &[ErrorKind::Cancelled])
}

pub fn dropped_in_any_order(side: &Side) -> Outcome {
    for first in 0..3 {
        let own = side.reopen(&[])?;
        let station = Station::joined(&own)?;
        let window = start_work(&own, &station)?;
        if side.is_server() {
            // A device reports a window that has gone as a refused access.
            let kinds = [&PEER_GONE[..], &[ErrorKind::BadKey, ErrorKind::AccessDenied]].concat();
            expect_ends(&station.queue, &kinds)?;
        } else {
            let mut handles: [Box<dyn Any>; 3] =
                [Box::new(station.endpoint.clone()), Box::new(window), Box::new(station.config.clone())];
            drop(station);
            drop(own);
            handles.rotate_left(first);
        }
        side.barrier()?;
    }
    Ok(())
}

pub fn forgotten_endpoint(side: &Side) -> Outcome {
    let own = side.reopen(&[])?;
    let station = Station::joined(&own)?;
    if side.is_server() {
        side.barrier_without_progress()?;
        station.endpoint.recv(Vec::with_capacity(LARGE).into(), &RecvOptions::new())?;
        side.pattern(0).check(station.queue.success()?.bytes(), LARGE)?;
        return own.barrier();
    }
    let pool = own.domain.pool(LARGE, 1)?;
    let mut buffer = pool.take().ok_or(crate::Failure::new("a new pool is empty"))?;
    buffer.extend_from_slice(&side.pattern(0).bytes(LARGE));
    station.send(buffer, &station.to().level(side.surest_level()))?;
    // To the provider this is `mem::forget`, but a server that runs the suite for days leaks nothing.
    side.keep(station.endpoint.clone());
    let queue = side.watch(&station.queue.raw);
    drop((pool, station));
    drop(own);
    side.barrier_without_progress()?;
    side.pattern(0).check(queue.success()?.bytes(), LARGE)?;
    side.barrier()
}
