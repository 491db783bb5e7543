//! Getting memory back from a peer that is alive, and does not poll.

use std::time::Duration;

use ferrofab_core::{
    Access, Capabilities, CompletionLevel, ErrorKind, Operation, Peek, WindowConfig, WindowDescriptor,
};

use super::station::{Station, ensure_failed};
use crate::functional::support::share;
use crate::{Link, Outcome, Side};

/// More than a socket or a ring holds, so a write of this size stops half way.
const LARGE: usize = 12 << 20;
const TIMEOUT: Duration = Duration::from_millis(30);
/// The tag and the context of what is given up on.
const DOOMED: u64 = 13;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Way {
    Cancel,
    Timeout,
    Abort,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Work {
    LongSend,
    MatchedSend,
    Read,
    Write,
}

pub fn cancel(side: &Side) -> Outcome {
    every_work(side, Way::Cancel)
}

pub fn timeout(side: &Side) -> Outcome {
    every_work(side, Way::Timeout)
}

pub fn abort(side: &Side) -> Outcome {
    every_work(side, Way::Abort)
}

fn every_work(side: &Side, way: Way) -> Outcome {
    let bystander = side.link()?;
    bystander.establish()?;
    let rights = WindowConfig::new(Access::READ | Access::WRITE).engine_served();
    let (_, window) = share(side, vec![0; LARGE], &rights)?;
    for work in [Work::LongSend, Work::MatchedSend, Work::Read, Work::Write] {
        let done = round(side, way, work, &window).and_then(|()| bystander.carries_on());
        done.map_err(|failure| failure.during(format_args!("{work:?}")))?;
    }
    Ok(())
}

fn round(side: &Side, way: Way, work: Work, window: &WindowDescriptor) -> Outcome {
    let link = side.link()?;
    link.establish()?;
    side.barrier_without_progress()?;
    let undone = side.is_client() && give_up(&link, way, work, window)?;
    side.barrier_without_progress()?;
    let undone = side.swap_number(undone.into())? == 1 || undone;
    // A device lets go of memory only when its link ends.
    if undone || (way != Way::Abort && !side.claims(Capabilities::ONE_SIDED)) {
        link.carries_on()?;
    }
    if undone {
        ensure_eq!(link.endpoint.peek(&link.any().tag(DOOMED), Peek::Look)?, None, "a cancelled message");
    }
    Ok(())
}

/// Returns whether the work was undone.
fn give_up(link: &Link<'_>, way: Way, work: Work, window: &WindowDescriptor) -> Outcome<bool> {
    let mut send = link.to().tag(DOOMED).context(DOOMED);
    let mut rma = link.at(window, 0).context(DOOMED);
    send.timeout = (way == Way::Timeout).then_some(TIMEOUT);
    rma.timeout = send.timeout;
    let size = if work == Work::MatchedSend { 100 } else { LARGE };
    match work {
        Work::LongSend => link.send(vec![1; size], &send),
        Work::MatchedSend => link.send(vec![1; size], &send.level(CompletionLevel::Matched)),
        Work::Read => link.read(Vec::with_capacity(size), size, &rma),
        Work::Write => link.write(vec![1; size], &rma),
    }?;
    let mut undone = false;
    if way != Way::Timeout {
        link.queue.expect_silence()?;
    }
    match way {
        Way::Cancel => undone = link.endpoint.cancel(DOOMED),
        Way::Abort => link.endpoint.abort(link.peer)?,
        Way::Timeout => {}
    }
    let done =
        link.queue.failure(if way == Way::Timeout { ErrorKind::TimedOut } else { ErrorKind::Cancelled })?;
    ensure_eq!((done.context, done.memory.capacity()), (DOOMED, size), "(context, capacity)");
    Ok(undone)
}

pub fn matched_receive(side: &Side) -> Outcome {
    let link = side.link()?;
    link.establish()?;
    if side.is_client() {
        link.send_numbered(DOOMED, LARGE, link.to().tag(DOOMED))?;
        side.barrier()?;
        side.barrier_without_progress()?;
        side.barrier_without_progress()?;
        let sent = link.queue.next()?;
        // The payload may all have left before the sender hears.
        if sent.status.is_err() {
            ensure_failed(&sent, &[ErrorKind::PeerGaveUp, ErrorKind::PeerLost])?;
        }
    } else {
        link.await_message(link.any().tag(DOOMED), Peek::Look)?;
        side.barrier()?;
        side.barrier_without_progress()?;
        link.recv_numbered(DOOMED, LARGE, link.any().tag(DOOMED))?;
        ensure!(!link.endpoint.cancel(DOOMED), "a matched receive was said to be undone");
        let done = link.queue.next()?;
        if done.status.is_ok() {
            // A device, or a receiver on the same host, needs no help from the sender.
            link.check_numbered(&done, DOOMED, LARGE)?;
        } else {
            ensure_failed(&done, &[ErrorKind::TimedOut])?;
            ensure_eq!(done.memory.capacity(), LARGE);
        }
        side.barrier_without_progress()?;
    }
    if side.claims(Capabilities::ONE_SIDED) { Ok(()) } else { link.carries_on() }
}

pub fn unmatched_receive(side: &Side) -> Outcome {
    let link = side.link()?;
    link.establish()?;
    link.recv_numbered(DOOMED, 100, link.any().timeout(TIMEOUT))?;
    let done = link.queue.failure(ErrorKind::TimedOut)?;
    ensure_eq!((done.operation, done.context, done.memory.capacity()), (Operation::Recv, DOOMED, 100));
    link.carries_on()
}

pub fn unfinished_handshake(side: &Side) -> Outcome {
    let mut station = Station::open(side)?;
    let partner = side.swap_address(&station.address()?)?;
    if side.is_client() {
        station.join(&partner)?;
        side.barrier()?;
        side.barrier_without_progress()?;
    } else {
        let request = station.request()?;
        side.barrier()?;
        side.barrier_without_progress()?;
        station.endpoint.accept(request, &[])?;
        station.expect_refusal(ErrorKind::TimedOut)?;
    }
    side.barrier_without_progress()
}

pub fn lossy_close(side: &Side) -> Outcome {
    let rights = WindowConfig::new(Access::WRITE).engine_served();
    let (_, window) = share(side, vec![0; 8], &rights)?;
    for aborts in [false, true] {
        let link = side.link()?;
        link.establish()?;
        side.barrier_without_progress()?;
        if side.is_client() {
            link.write(vec![1; 8], &link.at(&window, 0))?;
            link.inject(&[1], &link.to().fence())?;
            ensure!(link.endpoint.try_close().is_pending(), "the close did not wait for the inject");
        }
        side.barrier_without_progress()?;
        if side.is_client() {
            ensure_err!(link.endpoint.close(), ErrorKind::TimedOut);
        } else if aborts {
            link.endpoint.abort(link.peer)?;
        }
        side.barrier_without_progress()?;
    }
    Ok(())
}
