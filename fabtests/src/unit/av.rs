//! Address vectors.

use std::net::{Ipv4Addr, SocketAddr};

use ferrofab_core::{Address, EndpointConfig, ErrorKind, Memory, Peer, SendOptions};

use crate::{Failure, Outcome, Side};

/// The addresses of `count` endpoints, which stay open.
fn addresses(side: &Side, count: usize) -> Outcome<Vec<Address>> {
    let config = EndpointConfig::rdm(&side.domain.address_vector()?, &side.domain.completion_queue()?);
    let open = |_| {
        let endpoint = side.domain.endpoint(&config)?;
        let address = endpoint.address()?;
        side.keep(endpoint);
        Ok(address)
    };
    (0..count).map(open).collect()
}

pub fn insert_and_remove(side: &Side) -> Outcome {
    let (peers, addresses) = (side.domain.address_vector()?, addresses(side, 4)?);
    ensure_err!(peers.lookup(Peer::from_index(0)), ErrorKind::UnknownPeer);
    for (index, address) in (0..).zip(&addresses[..3]) {
        ensure_eq!(peers.insert(&Address::from_bytes(&address.to_bytes())?)?, Peer::from_index(index));
    }
    for (index, address) in (0..).zip(&addresses[..3]) {
        ensure_eq!(peers.insert(address)?, Peer::from_index(index), "an address inserted again");
        ensure_eq!(peers.lookup(Peer::from_index(index))?, *address);
    }
    for never_inserted in [Peer::from_index(3), Peer::from_index(u32::MAX), Peer::new(0, 1)] {
        ensure_err!(peers.lookup(never_inserted), ErrorKind::UnknownPeer);
        ensure_err!(peers.remove(never_inserted), ErrorKind::UnknownPeer);
    }

    let stale = Peer::from_index(1);
    peers.remove(stale)?;
    ensure_err!(peers.lookup(stale), ErrorKind::UnknownPeer);
    let successor = peers.insert(&addresses[3])?;
    ensure!(successor.index() == stale.index() && successor != stale, "{successor:?} follows {stale:?}");
    ensure_err!(peers.lookup(stale), ErrorKind::UnknownPeer);
    ensure_err!(peers.remove(stale), ErrorKind::UnknownPeer);
    ensure_eq!(peers.lookup(successor)?, addresses[3]);
    ensure_eq!(peers.lookup(Peer::from_index(2))?, addresses[2]);

    let other = side.domain.address_vector()?;
    ensure_eq!(other.insert(&addresses[2])?, Peer::from_index(0), "the first entry of another vector");
    other.remove(Peer::from_index(0))?;
    ensure_eq!(peers.lookup(Peer::from_index(0))?, addresses[0]);
    Ok(())
}

pub fn many(side: &Side) -> Outcome {
    let mut all = addresses(side, 8)?;
    // Inserting sends nothing, so nobody need be at these.
    if let Some(own) = all[0].socket() {
        all = (1..=2000).map(|port| SocketAddr::new(own.ip(), port).into()).collect();
    }
    let peers = side.domain.address_vector()?;
    let mut entries = all.iter().map(|address| peers.insert(address)).collect::<Result<Vec<_>, _>>()?;
    let chosen = Vec::from_iter((0..all.len()).filter(|at| side.pattern(*at as u64).number() & 1 == 0));
    for &at in &chosen {
        peers.remove(entries[at])?;
    }
    for &at in &chosen {
        entries[at] = peers.insert(&all[at])?;
        ensure_eq!(entries[at].index() as usize, at, "the lowest free index");
    }
    for (peer, address) in entries.into_iter().zip(&all) {
        ensure_eq!((peers.lookup(peer)?, peers.insert(address)?), (address.clone(), peer));
    }
    Ok(())
}

pub fn resolve(side: &Side) -> Outcome {
    let (peers, address) = (side.domain.address_vector()?, addresses(side, 1)?.remove(0));
    let Some(socket) = address.socket() else {
        ensure_err!(
            peers.insert(&SocketAddr::from((Ipv4Addr::LOCALHOST, 1)).into()),
            ErrorKind::InvalidArgument
        );
        return Ok(());
    };
    ensure_err!(peers.insert(&Address::opaque(b"elsewhere")?), ErrorKind::InvalidArgument);
    for nobody in [socket.ip().to_string(), format!("0.0.0.0:{}", socket.port()), "127.0.0.1:65536".into()] {
        let error = ensure_err!(peers.resolve(&nobody), ErrorKind::InvalidArgument);
        ensure!(error.message().contains(&nobody), "{error} does not name {nobody}");
    }

    let peer = peers.resolve(&format!(" {socket}\r\n"))?;
    ensure_eq!(peer, Peer::from_index(0), "the first entry after some that were refused");
    ensure_eq!((peers.lookup(peer)?, peers.insert(&address)?), (address, peer));
    Ok(())
}

pub fn removal(side: &Side) -> Outcome {
    let link = side.link()?;
    link.establish()?;
    let (peers, old) = link.peers.as_ref().zip(link.peer).ok_or(Failure::new("not an RDM link"))?;
    let address = peers.lookup(old)?;
    link.recv(Vec::with_capacity(8), &link.any().peer(old).context(1))?;
    link.recv(Vec::with_capacity(8), &link.any().context(2))?;
    if side.is_client() {
        side.barrier()?;
        link.send(side.pattern(1).bytes(8), &link.to())?;
        link.queue.success()?;
        side.pattern(2).check(link.queue.success()?.bytes(), 8)?;
        return Ok(());
    }

    peers.remove(old)?;
    let cancelled = link.queue.failure(ErrorKind::Cancelled)?;
    ensure_eq!((cancelled.context, cancelled.memory.capacity()), (1, 8));
    side.barrier()?;
    let stranger = link.queue.success()?;
    ensure_eq!((stranger.context, stranger.peer), (2, None));
    side.pattern(1).check(stranger.bytes(), 8)?;

    let new = peers.insert(&address)?;
    let refused = ensure_err!(link.endpoint.send(vec![7].into(), &link.to()), ErrorKind::UnknownPeer);
    ensure_eq!(refused.memory.as_slice(), Some(&[7][..]));
    ensure_err!(link.endpoint.inject(&[], &link.to()), ErrorKind::UnknownPeer);
    ensure_err!(link.endpoint.recv(Memory::empty(), &link.any().peer(old)), ErrorKind::UnknownPeer);
    ensure_err!(link.endpoint.send(Memory::empty(), &SendOptions::new()), ErrorKind::InvalidArgument);
    link.send(side.pattern(2).bytes(8), &SendOptions::to(new))?;
    link.queue.success()?;
    link.queue.expect_silence()
}
