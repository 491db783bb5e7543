//! Windows that peers on the same host reach without their owner, and writes that others may overtake.

use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use ferrofab_core::{
    Access, Atomic, AtomicOp, AtomicWindow, Counted, ErrorKind, Operation, WindowConfig, WordOp,
};

use super::rma::{READ_WRITE, window_kinds};
use super::support::{iterations, share};
use crate::{Failure, Outcome, Side};

const SIZE: usize = 100_000;

/// One window is opened before the link, and the other after it.
pub fn stopped_owner(side: &Side) -> Outcome {
    let config = WindowConfig::new(Access::all());
    let early = share(side, vec![0; SIZE], &config)?;
    let link = side.link()?;
    link.establish()?;
    // On two hosts, the owner must go on.
    let stops = link.endpoint.path(link.peer) == Some("shm");
    let pause = || if stops { side.barrier_without_progress() } else { side.barrier() };
    for (window, theirs) in [early, share(side, vec![0; SIZE], &config)?] {
        pause()?;
        if side.is_client() {
            let (at, swap) = (link.at(&theirs, 0), Atomic::comparing(AtomicOp::CompareSwap, &[9_u64], &[4]));
            link.write(side.pattern(0).bytes(SIZE - 8), &link.at(&theirs, 8).data(5).context(0))?;
            link.read(Vec::with_capacity(SIZE), SIZE - 8, &link.at(&theirs, 8).context(1))?;
            link.atomic(&Atomic::new(AtomicOp::Sum, &[4_u64]), &at.context(2))?;
            link.fetch_atomic(&swap, Vec::with_capacity(8), &at.context(3).fence())?;
            let done = link.queue.numbered(4)?;
            side.pattern(0).check(done[1].bytes(), SIZE - 8)?;
            ensure_eq!(done[3].bytes(), 4_u64.to_ne_bytes());
        }
        pause()?;
        if side.is_server() {
            ensure_eq!(window.word(0, WordOp::Load)?, 9);
            side.pattern(0).check_window(&*window, 8, SIZE - 8)?;
            ensure_eq!(link.queue.success()?.data, Some(5));
        }
    }
    link.carries_on()
}

/// An endpoint that counts its peers' operations has them served by its engine, as those from another host are.
pub fn mixed_atomics(side: &Side) -> Outcome {
    let counter = side.domain.counter()?;
    let counted = Counted::REMOTE_READ | Counted::REMOTE_WRITE;
    let links =
        side.links(2, |index, config| if index == 0 { config } else { config.counter(counted, &counter) })?;
    let window = AtomicWindow::<AtomicU64>::new(&*side.domain, 2, &WindowConfig::new(Access::all()))?;
    let theirs = side.swap_window(&window.descriptor())?;
    let count = iterations(side, 500);
    let mut tickets = Vec::new();
    if side.is_client() {
        for link in links.iter().cycle().take(2 * count as usize) {
            link.fetch_atomic(
                &Atomic::new(AtomicOp::Sum, &[1_u64]),
                Vec::with_capacity(8),
                &link.at(&theirs, 8),
            )?;
            tickets.extend_from_slice(link.queue.success()?.bytes());
        }
        side.tell(&tickets)?;
        return side.barrier();
    }
    side.until("the last ticket", || {
        tickets.extend(window[1].fetch_add(1, SeqCst).to_ne_bytes());
        Ok((window[1].load(SeqCst) == 2 * count + tickets.len() as u64 / 8).then_some(()))
    })?;
    tickets.extend(side.hear()?);
    let mut tickets = Vec::from_iter(tickets.as_chunks().0.iter().copied().map(u64::from_ne_bytes));
    tickets.sort_unstable();
    ensure!(tickets.iter().copied().eq(0..window[1].load(SeqCst)), "a ticket was lost, or drawn twice");
    ensure_eq!((window.len(), window[0].load(SeqCst), counter.read()), (2, 0, count));
    side.barrier()
}

/// The client writes without a pause, each time another byte value, until the window has gone.
pub fn closed_during_writes(side: &Side) -> Outcome {
    let (link, config) = (side.link()?, WindowConfig::new(Access::all()));
    for _ in 0..iterations(side, 5) {
        let (window, theirs) = share(side, vec![0; SIZE], &config)?;
        if side.is_client() {
            let mut last = 0_u8;
            loop {
                link.write(vec![last % 255 + 1; SIZE], &link.at(&theirs, 0))?;
                match link.queue.next()?.status {
                    Ok(()) => last = last % 255 + 1,
                    Err(fault) if fault.kind() == ErrorKind::BadKey => break,
                    Err(fault) => return Err(fault.into()),
                }
            }
            side.tell(&[last])?;
            continue;
        }
        side.until("a write", || Ok((window.word(SIZE - 8, WordOp::Load)? != 0).then_some(())))?;
        let memory = window.close()?;
        let contents = memory.as_slice().ok_or(Failure::new("closing did not give the vector back"))?;
        let (before, next) = (contents.to_vec(), side.domain.window(vec![0; SIZE].into(), &config)?);
        let last = side.hear()?.first().copied().unwrap_or(0);
        ensure!(contents == before, "memory changed after the close");
        // The write that failed may have landed in part.
        ensure!(
            before.iter().all(|byte| [last, last % 255 + 1].contains(byte)),
            "a write that succeeded is missing"
        );
        ensure!(next.close()?.as_slice() == Some(&[0; SIZE]), "a late write reached another window");
    }
    link.carries_on()
}

pub fn unordered_writes(side: &Side) -> Outcome {
    const SIZES: [usize; 4] = [2_500_000, 0, 100, 1_100_000];
    let link = side.link()?;
    for config in window_kinds(READ_WRITE) {
        let (window, theirs) = share(side, vec![0; SIZES.iter().sum()], &config)?;
        let offsets = SIZES.iter().scan(0, |end, size| Some(std::mem::replace(end, *end + size)));
        let writes = (0..).zip(offsets.zip(SIZES));
        if side.is_client() {
            for (id, (offset, size)) in writes {
                let mut at = link.at(&theirs, offset as u64).context(id);
                at.unordered = id < 3;
                link.write(side.pattern(id).bytes(size), &at)?;
            }
            link.send_numbered(4, 8, link.to().fence())?;
            link.queue.numbered(5)?;
        } else {
            link.recv_numbered(4, 8, link.any())?;
            link.queue.ended(Operation::Recv, 4)?;
            for (id, (offset, size)) in writes {
                side.pattern(id).check_window(&*window, offset, size)?;
            }
        }
    }
    link.carries_on()
}
