//! A program that posts its messages and then computes. What is not marked `more` must leave without it.
//!
//! These cases poll. A provider may hold nothing back once a queue has been armed, which would hide the fault.

use std::time::Duration;

use super::support::least;
use crate::{Outcome, Side};

/// Few and short, so that no sender waits for credit or for room, which would take progress.
const COUNT: u64 = 16;
const LONGEST: usize = 512;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Post {
    Send,
    Inject,
}

pub fn sends(side: &Side) -> Outcome {
    bursts(side, Post::Send)
}

pub fn injects(side: &Side) -> Outcome {
    bursts(side, Post::Inject)
}

/// Whatever sends the first burst must send one that follows at once, and one that follows a rest.
fn bursts(side: &Side, post: Post) -> Outcome {
    let size = least(side, side.info.attributes.max_inject.min(LONGEST))?;
    let link = side.link()?;
    link.establish()?;
    for (nth, rest) in [Duration::ZERO, Duration::ZERO, Duration::from_millis(20)].into_iter().enumerate() {
        if side.is_server() {
            (0..COUNT).try_for_each(|id| link.recv_numbered(id, size, link.any().tag(id)))?;
            side.barrier()?;
            let arrived = link.queue.numbered(COUNT);
            let arrived =
                arrived.map_err(|it| it.during(format_args!("burst {nth}, while its sender computes")))?;
            (0..).zip(&arrived).try_for_each(|(id, done)| link.check_numbered(done, id, size))?;
            side.barrier()?;
            continue;
        }
        side.linger(rest)?;
        side.barrier()?;
        for id in 0..COUNT {
            match post {
                Post::Send => link.send_numbered(id, size, link.to().tag(id))?,
                Post::Inject => link.inject(&side.pattern(id).bytes(size), &link.to().tag(id))?,
            }
        }
        side.barrier_without_progress()?;
        if post == Post::Send {
            link.queue.numbered(COUNT)?;
        }
    }
    link.carries_on()
}
