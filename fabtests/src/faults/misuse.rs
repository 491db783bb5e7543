//! Mistakes of the program, each of which is refused at once and harms nothing.

use ferrofab_core::ErrorKind::{Cancelled, InvalidArgument, TooLarge, UnknownPeer, WouldBlock, WrongState};
use ferrofab_core::{
    Access, Atomic, AtomicOp, EndpointType, ErrorKind, Memory, Peer, RecvOptions, RmaOptions, SendOptions,
    WindowConfig, WindowDescriptor,
};

use super::station::Station;
use crate::{Outcome, Side};

/// Fails unless every post towards `peer` is refused in this way, with its memory.
fn ensure_refuses(station: &Station, peer: Option<Peer>, kind: ErrorKind) -> Outcome {
    let (endpoint, bytes) = (&station.endpoint, || Memory::from(vec![7; 8]));
    let (to, at) = (SendOptions::to(peer), RmaOptions::at(&WindowDescriptor::from_key(1), 0).peer(peer));
    let sum = Atomic::new(AtomicOp::Sum, &[1_u64]);
    for refused in [
        ensure_err!(endpoint.send(bytes(), &to), kind),
        ensure_err!(endpoint.write(bytes(), &at), kind),
        ensure_err!(endpoint.read(bytes(), 8, &at), kind),
        ensure_err!(endpoint.fetch_atomic(&sum, bytes(), &at), kind),
    ] {
        ensure_eq!(refused.memory.as_slice(), Some(&[7; 8][..]));
    }
    ensure_err!(endpoint.inject(b"x", &to), kind);
    ensure_err!(endpoint.inject_write(b"x", &at), kind);
    ensure_err!(endpoint.atomic(&sum, &at), kind);
    station.queue.expect_silence()
}

pub fn unknown_peer(side: &Side) -> Outcome {
    let mut station = Station::joined(side)?;
    let (Some(peers), Some(removed)) = (station.config.address_vector.clone(), station.peer) else {
        unreachable!("an RDM station has an address vector and a peer");
    };
    let partner = peers.lookup(removed)?;
    let from = |peer| RecvOptions::new().peer(peer);
    station.endpoint.recv(Vec::new().into(), &from(removed))?;
    peers.remove(removed)?;
    station.queue.failure(Cancelled)?;
    // The removed entry's place is taken again, and its old name must not reach the new tenant.
    station.join(&partner)?;
    for peer in [removed, Peer::from_index(1), Peer::from_index(u32::MAX)] {
        ensure_refuses(&station, Some(peer), UnknownPeer)?;
        ensure_err!(station.endpoint.recv(Vec::new().into(), &from(peer)), UnknownPeer);
        ensure_err!(peers.lookup(peer), UnknownPeer);
        ensure_err!(peers.remove(peer), UnknownPeer);
    }
    ensure_refuses(&station, None, InvalidArgument)?;
    side.barrier()?;
    station.exchange()
}

pub fn call_order(side: &Side) -> Outcome {
    let mut station = Station::open(side)?;
    let endpoint = station.endpoint.clone();
    ensure_err!(endpoint.shutdown(), WrongState);
    ensure_err!(endpoint.peer_address(), WrongState);
    if side.endpoint_type == EndpointType::Msg {
        ensure_refuses(&station, None, WrongState)?;
    }
    let partner = station.meet()?;
    station.expect_connection()?;
    if side.is_client() {
        ensure_err!(endpoint.connect(&partner, &[]), WrongState);
    }
    station.exchange()?;

    endpoint.close()?;
    ensure_refuses(&station, station.peer, WrongState)?;
    ensure_err!(endpoint.recv(Vec::new().into(), &RecvOptions::new()), WrongState);
    ensure_err!(endpoint.shutdown(), WrongState);
    Ok(endpoint.close()?)
}

pub fn size_limits(side: &Side) -> Outcome {
    let limits = &side.info.attributes;
    let link = side.link()?;
    let memory = vec![0; limits.max_inject.max(limits.max_atomic) + 8].into();
    let window = side.domain.window(memory, &WindowConfig::new(Access::all()))?;
    let at = link.at(&side.swap_window(&window.descriptor())?, 0);
    let list = |parts| (0..parts).map(|_| vec![1_u8]).collect::<Memory>();
    let (bytes, words) = (vec![1; limits.max_inject + 1], vec![0_u64; limits.max_atomic / 8 + 1]);

    // There is no link yet on RDM, and the size is refused without waiting for one.
    ensure_err!(link.endpoint.inject(&bytes, &link.to()), TooLarge);
    ensure_err!(link.endpoint.inject_write(&bytes, &at), TooLarge);
    ensure_err!(link.endpoint.atomic(&Atomic::new(AtomicOp::Sum, &words), &at), TooLarge);
    ensure_err!(link.endpoint.send(list(limits.max_parts + 1), &link.to()), TooLarge);
    ensure_err!(link.endpoint.recv(list(limits.max_parts + 1), &link.any()), TooLarge);
    ensure_err!(link.endpoint.write(list(limits.max_parts + 1), &at), TooLarge);
    if side.endpoint_type == EndpointType::Msg {
        let listener = side.fabric.listen(None, &side.fabric.event_queue()?)?;
        let data = vec![0; limits.max_private_data + 1];
        ensure_err!(Station::open(side)?.endpoint.connect(&listener.address(), &data), TooLarge);
    }

    link.recv(Vec::with_capacity(bytes.len()), &link.any().context(0))?;
    link.recv(list(limits.max_parts), &link.any().context(1))?;
    link.inject(&bytes[1..], &link.to())?;
    link.send(list(limits.max_parts), &link.to().context(2))?;
    link.atomic(&Atomic::new(AtomicOp::Sum, &words[1..]), &at.context(3))?;
    let [injected, gathered, ..] = link.queue.successes_by_context::<4>()?;
    ensure_eq!((injected.len, gathered.len), (limits.max_inject, limits.max_parts));
    side.barrier()
}

pub fn depth_limits(side: &Side) -> Outcome {
    let limits = &side.info.attributes;
    let link = side.link()?;
    for _ in 0..limits.receive_depth {
        link.endpoint.recv(Vec::new().into(), &link.any())?;
    }
    ensure_err!(link.endpoint.recv(Vec::new().into(), &link.any()), WouldBlock);
    ensure!(link.endpoint.cancel(0), "no receive could be cancelled");
    link.queue.failure(Cancelled)?;
    link.endpoint.recv(Vec::new().into(), &link.any())?;

    // Neither side polls, so no link comes up and no send can end.
    side.barrier_without_progress()?;
    let send = || link.endpoint.send(Memory::empty(), &link.to());
    let accepted = (0..=limits.transmit_depth).take_while(|_| send().is_ok()).count();
    ensure!((1..=limits.transmit_depth).contains(&accepted), "{accepted} sends were accepted");
    ensure_err!(send(), WouldBlock);
    side.barrier_without_progress()?;
    for _ in accepted..limits.receive_depth {
        link.send(Memory::empty(), &link.to())?;
    }
    link.queue.successes(2 * limits.receive_depth)?;
    ensure_err!(side.domain.shared_transmit_context(0), InvalidArgument);
    ensure!(side.domain.shared_transmit_context(usize::MAX).is_err(), "a context has no limit on its depth");
    Ok(())
}

pub fn bad_settings(side: &Side) -> Outcome {
    let known = side.provider.settings();
    for (name, value) in [
        ("peer_timeout", "soon"),
        ("connect_timeout", "0"),
        ("transmit_depth", "0"),
        ("receive_depth", "1T"),
        ("eager_limit", "-1"),
        ("job_key_file", "/no/such/file"),
        ("job_key_file", "/dev/null"),
        ("job_key_file", "/dev/zero"),
    ] {
        if known.iter().any(|setting| setting.name == name) {
            let error =
                ensure_err!(side.hints.clone().set(name, value).ask(&*side.provider), InvalidArgument);
            ensure!(error.message().contains(name), "this does not name {name}: {error}");
        }
    }
    Ok(())
}
