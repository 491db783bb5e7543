//! Receivers that poll, and post nothing.

use std::time::Duration;

use ferrofab_core::{EndpointType, Operation};

use crate::{Link, Outcome, Side};

const FLOOD: u64 = 1;
const OTHER: u64 = 2;

/// Receives the flood in batches, and checks its order and its bytes.
fn drain(side: &Side, link: &Link, count: u64, size: usize) -> Outcome {
    const BATCH: u64 = 500;
    for first in (0..count).step_by(BATCH as usize) {
        let ids = first..count.min(first + BATCH);
        for id in ids.clone() {
            link.recv(Vec::with_capacity(size), &link.any().tag(FLOOD).context(id))?;
        }
        for done in link.queue.successes(ids.count())? {
            side.pattern(done.context).check(done.bytes(), size)?;
        }
    }
    link.recv(Vec::with_capacity(size), &link.any().tag(FLOOD))?;
    link.queue.expect_silence()
}

/// Sends until posts have stayed blocked for a while. Returns how many were accepted.
fn fill(side: &Side, link: &Link, size: usize) -> Outcome<u64> {
    // Several times what the case's settings admit.
    const UNCHECKED: u64 = 4000;
    let (mut accepted, mut refusals) = (0, 0);
    while refusals < 20 {
        match link.endpoint.send(side.pattern(accepted).bytes(size).into(), &link.to().tag(FLOOD)) {
            Ok(()) => {
                accepted += 1;
                refusals = 0;
            }
            Err(refused) if refused.fault.would_block() => {
                side.linger(Duration::from_millis(refusals))?;
                side.progress();
                refusals += 1;
            }
            Err(refused) => return Err(refused.into()),
        }
        ensure!(accepted < UNCHECKED, "{accepted} messages were accepted, and the sender is not slowed");
    }
    Ok(accepted)
}

pub fn slows_one_peer(side: &Side) -> Outcome {
    const SIZE: usize = 1000;
    const ROUND_TRIPS: u64 = 20;
    let (flood_queue, calm_queue) = (side.queue()?, side.queue()?);
    let transmit = side.domain.shared_transmit_context(side.info.attributes.transmit_depth)?;
    let receive = side.domain.shared_receive_context(&side.queue()?.raw)?;
    let links = side.links(2, |index, mut config| {
        config.transmit_queue = [&flood_queue, &calm_queue][index].raw.clone();
        config.receive_queue = config.transmit_queue.clone();
        config.shared_transmit(&transmit).shared_receive(&receive)
    })?;
    let (flooded, calm) = (&links[0], &links[1]);
    flooded.establish()?;

    let sent = if side.is_client() { fill(side, flooded, SIZE)? } else { 0 };
    let count = sent + side.swap_number(sent)?;
    for id in 0..ROUND_TRIPS {
        calm.recv(Vec::with_capacity(SIZE), &calm.any().tag(OTHER))?;
        calm.send(side.outgoing(id).bytes(SIZE), &calm.to().tag(OTHER).context(1))?;
        let [received, _] = calm.queue.successes_by_context()?;
        side.incoming(id).check(received.bytes(), SIZE)?;
    }
    // The flooding endpoint itself can still reach another peer.
    let detour = side.endpoint_type == EndpointType::Rdm;
    if detour && side.is_client() {
        flooded.send(Vec::new(), &calm.to().tag(OTHER))?;
    } else if detour {
        calm.recv(Vec::new(), &calm.any().tag(OTHER))?;
        calm.queue.success()?;
    }
    side.barrier()?;

    if side.is_server() {
        return drain(side, flooded, count + 1, SIZE);
    }
    flooded.send(side.pattern(count).bytes(SIZE), &flooded.to().tag(FLOOD))?;
    flooded.queue.successes(count as usize + 1 + usize::from(detour))?;
    flooded.queue.expect_silence()
}

pub fn overtaken(side: &Side) -> Outcome {
    // Together they are more than the receiver keeps, so the last stay at the sender.
    const UNMATCHED: u64 = 20_000;
    const SIZE: usize = 32;
    let link = side.link()?;
    if side.is_server() {
        link.recv(Vec::with_capacity(SIZE), &link.any().tag(OTHER))?;
        side.pattern(UNMATCHED).check(link.queue.success()?.bytes(), SIZE)?;
        return drain(side, &link, UNMATCHED, SIZE);
    }
    for id in 0..=UNMATCHED {
        let tag = if id < UNMATCHED { FLOOD } else { OTHER };
        link.send(side.pattern(id).bytes(SIZE), &link.to().tag(tag).context(id))?;
    }
    let mut done = link.queue.successes(UNMATCHED as usize + 1)?;
    done.sort_by_key(|each| each.context);
    let each_once =
        (0..).zip(&done).all(|(id, each)| (each.context, each.operation) == (id, Operation::Send));
    ensure!(each_once, "some send completed twice, and another never");
    link.queue.expect_silence()
}
