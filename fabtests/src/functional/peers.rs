//! Many endpoints, and peers that come and go.

use std::sync::Arc;

use ferrofab_core::{
    Address, EndpointConfig, EndpointType, ErrorKind, Memory, Operation, RecvOptions, SendOptions,
};

use super::connection::{await_shutdown, pair_up};
use super::support::{eager_and_rendezvous, iterations};
use crate::{Failure, Link, Outcome, Side};

fn vector(link: &Link<'_>) -> Outcome<Arc<dyn ferrofab_core::AddressVector>> {
    link.peers.clone().ok_or(Failure::new("an RDM endpoint has an address vector"))
}

pub fn address_vector(side: &Side) -> Outcome {
    let mut link = side.link()?;
    let (peers, address) = (vector(&link)?, side.swap_address(&link.endpoint.address()?)?);
    for _ in 0..iterations(side, 3) {
        link.carries_on()?;
        let old = link.peer.ok_or(Failure::new("an RDM link has a peer"))?;
        link.recv_numbered(1, 8, link.any().peer(old))?;
        peers.remove(old)?;
        ensure_eq!(link.queue.failure(ErrorKind::Cancelled)?.context, 1);
        ensure_err!(link.endpoint.send(Memory::empty(), &link.to()), ErrorKind::UnknownPeer);

        link.peer = Some(peers.insert(&address)?);
        side.barrier()?;
        link.recv(Vec::with_capacity(100), &link.any().peer(link.peer).context(0))?;
        link.send(side.outgoing(0).bytes(100), &link.to().context(1))?;
        let done = link.queue.numbered(2)?;
        ensure_eq!(done[0].peer, link.peer);
        side.incoming(0).check(done[0].bytes(), 100)?;
    }
    Ok(())
}

pub fn source(side: &Side) -> Outcome {
    let links = side.links(2, |_, config| config)?;
    for size in eager_and_rendezvous(side)? {
        for (id, link) in (0..).zip(&links) {
            let done = if side.is_client() {
                link.send_numbered(id, size, link.to())?;
                link.queue.ended(Operation::Send, id)?
            } else {
                link.collect(id, size, link.any())?
            };
            ensure_eq!((done.peer, done.endpoint), (link.peer, link.endpoint.id()));
        }
    }
    let link = &links[0];
    let (Some(peers), Some(peer)) = (&link.peers, link.peer) else { return Ok(()) };
    // A sender that the address vector lacks is heard all the same, and has no name.
    if side.is_server() {
        peers.remove(peer)?;
    }
    side.barrier()?;
    if side.is_client() {
        return link.deliver(5, 10, link.to());
    }
    ensure_eq!(link.collect(5, 10, link.any())?.peer, None);
    Ok(())
}

/// Every endpoint sends a burst before either side has progressed, so RDM dials cross.
pub fn many_endpoints(side: &Side) -> Outcome {
    const BURST: u64 = 4;
    let sizes = eager_and_rendezvous(side)?;
    let count = side.options.endpoints.unwrap_or(4);
    // The even endpoints share a queue, and each odd one has its own.
    let queues = (0..count).map(|_| side.domain.completion_queue()).collect::<Result<Vec<_>, _>>()?;
    let links = side.links(count, |index, mut config| {
        let queue = &queues[index * (index % 2)];
        config.transmit_queue = Arc::clone(queue);
        config.receive_queue = Arc::clone(queue);
        config
    })?;
    let messages = || (0..count as u64 * BURST).map(|id| (id, &links[(id / BURST) as usize]));
    let size = |id: u64| sizes[id as usize % 2];
    // A send may progress. libfabric 2's tcp can strand a message that arrives then, ahead of its receive.
    messages().try_for_each(|(id, link)| link.recv_numbered(id, size(id), link.any()))?;
    side.barrier_without_progress()?;
    for (id, link) in messages() {
        link.send(side.outgoing(id).bytes(size(id)), &link.to().context(id))?;
    }
    side.barrier_without_progress()?;
    let mut seen = std::collections::HashSet::new();
    for (_, link) in messages().chain(messages()) {
        let done = link.queue.success()?;
        let (id, owner) = (done.context, links.get((done.context / BURST) as usize));
        let owned = owner.is_some_and(|owner| {
            owner.endpoint.id() == done.endpoint && Arc::ptr_eq(&owner.queue.raw, &link.queue.raw)
        });
        ensure!(owned, "a completion of the wrong endpoint, or on the wrong queue: {done:?}");
        ensure!(seen.insert((done.operation, id)), "a second completion: {done:?}");
        if done.operation == Operation::Recv {
            side.incoming(id).check(done.bytes(), size(id))?;
        }
    }
    links.iter().try_for_each(Link::carries_on)
}

/// Fresh pairs, again and again, since which dial wins depends on the endpoints and on chance.
pub fn both_send_first(side: &Side) -> Outcome {
    for round in 0..iterations(side, 6) {
        let link = side.link()?;
        side.barrier_without_progress()?;
        for id in 0..3 {
            link.send(side.outgoing(id).and(round).bytes(64), &link.to().context(3 + id))?;
            link.recv_numbered(id, 64, link.any())?;
        }
        if round % 2 == 0 {
            side.barrier_without_progress()?;
        }
        for (id, done) in (0..3).zip(link.queue.numbered(6)?) {
            side.incoming(id).and(round).check(done.bytes(), 64)?;
        }
        link.carries_on()?;
    }
    Ok(())
}

/// The server knows no client beforehand: each one's first message is its address.
pub fn many_clients(side: &Side) -> Outcome {
    let [_, size] = eager_and_rendezvous(side)?;
    let (peers, queue) = (side.domain.address_vector()?, side.queue()?);
    let open = || side.domain.endpoint(&EndpointConfig::rdm(&peers, &queue.raw));
    let clients = side.options.endpoints.unwrap_or(4) as u64;
    if side.is_server() {
        let server = open()?;
        side.keep(Arc::clone(&server));
        side.tell(&server.address()?.to_bytes())?;
        for id in 0..clients {
            server.recv(Vec::with_capacity(2 * Address::MAX_BYTES).into(), &RecvOptions::new())?;
            let client = peers.insert(&Address::from_bytes(queue.ended(Operation::Recv, 0)?.bytes())?)?;
            let options = SendOptions::to(client).context(id);
            side.post(side.pattern(id).bytes(size), |memory| server.send(memory, &options))??;
            queue.ended(Operation::Send, id)?;
            side.barrier()?;
            peers.remove(client)?;
            side.barrier()?;
        }
        return queue.ensure_empty();
    }
    let server = peers.insert(&Address::from_bytes(&side.hear()?)?)?;
    for id in 0..clients {
        let client = open()?;
        client.recv(Vec::with_capacity(size).into(), &RecvOptions::new().peer(server).context(0))?;
        let options = SendOptions::to(server).context(1);
        side.post(client.address()?.to_bytes(), |memory| client.send(memory, &options))??;
        side.pattern(id).check(queue.numbered(2)?[0].bytes(), size)?;
        side.barrier()?;
        client.close()?;
        side.barrier()?;
    }
    queue.ensure_empty()
}

/// An RDM endpoint is its own peer. A MSG endpoint's is another of the same domain.
pub fn to_oneself(side: &Side) -> Outcome {
    let sizes = eager_and_rendezvous(side)?;
    let ([from, to], queue, peer) = if side.endpoint_type == EndpointType::Msg {
        let (pair, queue) = pair_up(side)?;
        (pair, queue, None)
    } else {
        let link = side.link()?;
        let itself = vector(&link)?.insert(&link.endpoint.address()?)?;
        ([Arc::clone(&link.endpoint), link.endpoint], link.queue, Some(itself))
    };
    for (id, size) in (0..).zip(sizes.into_iter().chain([0, 1 << 20])) {
        let options = SendOptions::to(peer).context(1);
        side.post(side.pattern(id).bytes(size), |memory| from.send(memory, &options))??;
        to.recv(Vec::with_capacity(size).into(), &RecvOptions::new().peer(peer).context(0))?;
        let done = queue.numbered(2)?;
        ensure_eq!((done[0].peer, done[0].endpoint), (peer, to.id()));
        side.pattern(id).check(done[0].bytes(), size)?;
    }
    queue.ensure_empty()
}

/// First a few sends to a peer that sleeps through the close, then many to one that is still reading.
pub fn close_delivers(side: &Side) -> Outcome {
    let [small, _] = eager_and_rendezvous(side)?;
    for (count, size, asleep) in [(8, small, true), (100, 10_000, false)] {
        let link = side.link()?;
        link.establish()?;
        if side.is_client() {
            link.recv_numbered(999, 8, link.any())?;
            side.barrier()?;
            (0..count).try_for_each(|id| link.send_numbered(id, size, link.to()))?;
            link.queue.numbered(count)?;
            link.inject(&side.pattern(count).bytes(8), &link.to())?;
            link.endpoint.close()?;
            let cancelled = link.queue.failure(ErrorKind::Cancelled)?;
            ensure_eq!((cancelled.context, cancelled.memory.capacity()), (999, 8));
            ensure_err!(link.endpoint.send(Memory::empty(), &link.to()), ErrorKind::WrongState);
            side.barrier()?;
            continue;
        }
        (0..count).try_for_each(|id| link.recv_numbered(id, size, link.any()))?;
        side.barrier_without_progress()?;
        if asleep { side.barrier_without_progress() } else { side.barrier() }?;
        for (id, done) in (0..).zip(link.queue.numbered(count)?) {
            link.check_numbered(&done, id, size)?;
        }
        link.collect(count, 8, link.any())?;
        if let Some(events) = &link.events {
            await_shutdown(side, events, &*link.endpoint)?;
        }
    }
    Ok(())
}
