//! An RDM server whose clients come, idle and go.

use std::sync::Arc;

use ferrofab_core::{Endpoint, EndpointConfig, ErrorKind, Event, Operation, Peer, RecvOptions, SendOptions};

use super::station::{PEER_GONE, Station, ensure_failed};
use crate::{Failure, Outcome, Side};

const SERVED: u64 = 1;
const IGNORED: u64 = 2;

/// A client at an address of its own, which completes on the station's queue.
fn new_client(side: &Side, station: &Station) -> Outcome<Arc<dyn Endpoint>> {
    Ok(side.domain.endpoint(&station.config)?)
}

/// Only the client learns the other's address.
fn introduced(side: &Side) -> Outcome<Station<'_>> {
    let mut station = Station::open(side)?;
    let partner = side.swap_address(&station.address()?)?;
    if side.is_client() {
        station.join(&partner)?;
    }
    Ok(station)
}

/// Sends message `id` and waits for it to come back.
fn call(side: &Side, station: &Station, client: &dyn Endpoint, id: u64) -> Outcome {
    client.recv(Vec::with_capacity(100).into(), &RecvOptions::new())?;
    let options = station.to().tag(SERVED).context(1);
    side.post(side.pattern(id).bytes(100), |memory| client.send(memory, &options))??;
    side.pattern(id).check(station.queue.numbered(2)?[0].bytes(), 100)
}

/// Sends the next message back to whoever sent it.
fn answer(station: &Station) -> Outcome<Peer> {
    station.endpoint.recv(Vec::with_capacity(100).into(), &RecvOptions::new().tag(SERVED))?;
    let asked = station.queue.ended(Operation::Recv, 0)?;
    let peer = match (asked.peer, &asked.sender, &station.config.address_vector) {
        (Some(peer), None, _) => peer,
        (None, Some(sender), Some(peers)) => peers.insert(sender)?,
        _ => return Err(Failure::new(format!("this must name either its peer or its sender: {asked:?}"))),
    };
    station.send(asked.memory, &SendOptions::to(peer))?;
    station.queue.ended(Operation::Send, 0).map(|_| peer)
}

/// Waits until the domain has no more than `most` links, if the provider counts them.
fn await_links(side: &Side, most: u64) -> Outcome {
    side.until("idle links to close", || {
        Ok(side.domain.statistics().get("links_open").is_none_or(|open| open <= most).then_some(()))
    })
}

pub fn departed(side: &Side) -> Outcome {
    let station = introduced(side)?;
    for id in 0..24 {
        if side.is_server() {
            answer(&station)?;
            continue;
        }
        let client = new_client(side, &station)?;
        call(side, &station, &*client, id)?;
        for _ in 0..4 {
            side.post(vec![0; 100], |memory| client.send(memory, &station.to().tag(IGNORED)))??;
        }
        client.close()?;
        // Those that found no room at the server are cancelled.
        (0..4).try_for_each(|_| station.queue.next().map(drop))?;
    }
    side.barrier()
}

pub fn removed(side: &Side) -> Outcome {
    let station = introduced(side)?;
    for id in 0..3 {
        if side.is_client() {
            call(side, &station, &*station.endpoint, id)?;
        } else if let Some(peers) = &station.config.address_vector {
            peers.remove(answer(&station)?)?;
        }
        await_links(side, 0)?;
        side.barrier()?;
    }
    station.queue.expect_silence()
}

pub fn idle(side: &Side) -> Outcome {
    const CLIENTS: u64 = 6;
    const MAX_LINKS: u64 = 2;
    let station = introduced(side)?;
    let clients = (0..CLIENTS).map(|_| new_client(side, &station)).collect::<Outcome<Vec<_>>>()?;
    for (id, client) in (0..4 * CLIENTS).zip(clients.iter().cycle()) {
        if side.is_client() { call(side, &station, &**client, id) } else { answer(&station).map(drop) }?;
    }
    await_links(side, MAX_LINKS)?;
    side.barrier()?;
    station.queue.expect_silence()
}

pub fn restarted_while_idle(side: &Side) -> Outcome {
    let mut station = Station::steady(side)?;
    station.meet()?;
    station.exchange()?;
    // A receive that came after the link had closed would be for whoever answers next.
    if side.is_server() {
        station.endpoint.recv(Vec::new().into(), &RecvOptions::new().tag(IGNORED).peer(station.peer))?;
    }
    side.barrier()?;
    let crowd = Station::joined(side)?;
    side.until("the idle link to close", || Ok(station.endpoint.path(station.peer).is_none().then_some(())))?;
    side.barrier()?;
    drop(crowd);
    if side.is_client() {
        let address = station.address()?;
        station.endpoint.close()?;
        station.endpoint = side.domain.endpoint(&station.config.clone().address(address))?;
        station.send(Vec::new(), &station.to().tag(IGNORED))?;
        station.queue.success()?;
    } else {
        ensure_failed(&station.queue.next()?, &[ErrorKind::PeerLost, ErrorKind::Unreachable])?;
    }
    side.barrier()
}

pub fn gone(side: &Side) -> Outcome {
    let events = side.fabric.event_queue()?;
    let link = side.link_with(|config: EndpointConfig| config.peer_events(&events))?;
    let partner = side.swap_address(&link.endpoint.address()?)?;
    for aborts in [true, false] {
        link.establish()?;
        side.expect_no_event(&events)?;
        side.barrier()?;
        if side.is_client() && aborts {
            link.endpoint.abort(link.peer)?;
        } else if side.is_client() {
            link.endpoint.close()?;
        } else {
            let event = side.event(&events)?;
            let Event::PeerGone { endpoint, peer, address, fault, .. } = &event else {
                return Err(Failure::new(format!("expected a peer to be gone, and got {event:?}")));
            };
            ensure_eq!((*endpoint, *peer, address), (link.endpoint.id(), link.peer, &partner));
            let kinds: &[ErrorKind] = if aborts { &[ErrorKind::PeerLost] } else { &PEER_GONE };
            ensure!(kinds.contains(&fault.kind()), "expected one of {kinds:?}, and got {fault}");
        }
        side.barrier()?;
    }
    side.expect_no_event(&events)
}
