//! Senders that outrun their receivers.

use std::time::Duration;

use super::support::{eager_and_rendezvous, iterations, least};
use crate::{Outcome, Side};

/// Both sides flood at once. Each posts receives only when its sends are all out or would block.
pub fn flood(side: &Side) -> Outcome {
    let [eager, rendezvous] = eager_and_rendezvous(side)?;
    let receives = side.queue()?;
    let link = side.link_with(|config| config.receive_queue(&receives.raw))?;
    let enough = least(side, side.info.attributes.transmit_depth.saturating_mul(8).min(1000))?;
    let (count, window) = (iterations(side, enough as u64), side.options.window.unwrap_or(16) as u64);
    let size = |id: u64| match side.pattern(id).number() as usize {
        _ if !side.options.sizes.is_empty() => side.options.sizes[id as usize % side.options.sizes.len()],
        choice if choice % 64 == 0 => rendezvous,
        choice => choice % (eager + 1),
    };
    let (mut sent, mut posted, mut received, mut done) = (0, 0, 0, Vec::new());
    side.until("the flood to end", || {
        loop {
            let before = (sent, received);
            while sent < count {
                let payload = side.outgoing(sent).bytes(size(sent));
                match link.endpoint.send(payload.into(), &link.to().context(sent)) {
                    Err(refused) if refused.fault.would_block() => break,
                    posted => posted?,
                }
                sent += 1;
            }
            while posted < count.min(received + window) {
                link.recv_numbered(posted, size(posted), link.any())?;
                posted += 1;
            }
            received += receives.raw.read(&mut done, window as usize) as u64;
            for each in done.drain(..) {
                each.status?;
                side.incoming(each.context).check(each.bytes(), size(each.context))?;
            }
            if before == (sent, received) {
                return Ok((sent == count && received >= count).then_some(()));
            }
            side.advance();
        }
    })?;
    link.queue.numbered(count)?;
    side.barrier()?;
    receives.ensure_empty()?;
    link.queue.ensure_empty()
}

/// The server takes nothing from the first of two senders, which feed one receive context.
pub fn credit_exhaustion(side: &Side) -> Outcome {
    const MOST: u64 = 300;
    const SIZE: usize = 200;
    let queue = side.queue()?;
    let context = side.domain.shared_receive_context(&queue.raw)?;
    let links = side.links(2, |_, config| config.shared_receive(&context).receive_queue(&queue.raw))?;
    let (flooded, other) = (&links[0], &links[1]);
    if side.is_server() {
        let accepted = side.swap_number(0)?;
        other.recv_numbered(MOST, SIZE, other.any().tag(2))?;
        other.check_numbered(&queue.success()?, MOST, SIZE)?;
        side.barrier()?;
        // One more than were accepted, since the sender recovers once these are consumed.
        for id in 0..=accepted.min(MOST) {
            flooded.recv_numbered(id, SIZE, flooded.any().tag(1))?;
            flooded.check_numbered(&queue.success()?, id, SIZE)?;
        }
        return queue.ensure_empty();
    }
    let (mut accepted, mut refusals) = (0, 0);
    while accepted < MOST && refusals < 5 {
        let (payload, options) = (side.pattern(accepted).bytes(SIZE), flooded.to().tag(1).context(accepted));
        match flooded.endpoint.send(payload.into(), &options) {
            Ok(()) => {
                accepted += 1;
                refusals = 0;
            }
            Err(refused) if refused.fault.would_block() => {
                side.pattern(accepted).check(refused.memory.as_slice().unwrap_or_default(), SIZE)?;
                refusals += 1;
                side.linger(Duration::from_millis(1 << refusals))?;
            }
            Err(refused) => return Err(refused.into()),
        }
    }
    let bounded = side.provider.settings().iter().any(|setting| setting.name == "unexpected_messages");
    ensure!(accepted < MOST || !bounded, "{MOST} unmatched messages were admitted, far past the limit");
    side.swap_number(accepted)?;
    other.inject(&side.pattern(MOST).bytes(SIZE), &other.to().tag(2))?;
    side.barrier()?;
    flooded.send_numbered(accepted, SIZE, flooded.to().tag(1))?;
    flooded.queue.numbered(accepted + 1).map(drop)
}
