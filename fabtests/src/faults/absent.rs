//! Peers that are not there.

use ferrofab_core::ErrorKind::{InvalidArgument, Unreachable};
use ferrofab_core::{Address, Atomic, AtomicOp, RecvOptions, RmaOptions, WindowDescriptor};

use super::station::{Station, ensure_names};
use crate::{Outcome, Side};

/// An address at which the server has just stopped listening.
fn vacant_address(side: &Side) -> Outcome<Address> {
    if side.is_client() {
        return Ok(Address::from_bytes(&side.hear()?)?);
    }
    let address = Station::steady(side)?.address()?;
    side.tell(&address.to_bytes())?;
    Ok(address)
}

pub fn nobody_listens(side: &Side) -> Outcome {
    let vacant = vacant_address(side)?;
    let mut station;
    if side.is_client() {
        station = Station::open(side)?;
        station.join(&vacant)?;
        let (endpoint, bytes) = (&station.endpoint, || side.pattern(0).bytes(8).into());
        let at = RmaOptions::at(&WindowDescriptor::from_key(1), 0).peer(station.peer);
        let posts: [&dyn Fn() -> Result<(), ferrofab_core::Refused>; 5] = [
            &|| endpoint.send(bytes(), &station.to()),
            &|| endpoint.write(bytes(), &at),
            &|| endpoint.read(bytes(), 8, &at),
            &|| endpoint.fetch_atomic(&Atomic::new(AtomicOp::Sum, &[1_u64]), bytes(), &at),
            &|| endpoint.recv(bytes(), &RecvOptions::new().peer(station.peer)),
        ];
        for post in posts {
            post()?;
            let done = station.queue.failure(Unreachable)?;
            ensure_eq!(done.memory.capacity(), 8, "the buffer that came back");
            ensure_names(ensure_err!(done.status, Unreachable), &vacant)?;
        }
        let injected = side.retry(|| endpoint.inject(b"lost", &station.to()))?;
        ensure_names(ensure_err!(injected, Unreachable), &vacant)?;
        side.barrier()?;
    } else {
        side.barrier()?;
        station = Station::at(side, Some(&vacant))?;
    }
    let before = station.peer;
    station.meet()?;
    ensure!(before.is_none() || before == station.peer, "the address has another entry now");
    station.exchange()?;
    // Nothing that failed is sent again.
    station.endpoint.recv(Vec::with_capacity(8).into(), &RecvOptions::new())?;
    station.queue.expect_silence()?;
    side.barrier()
}

pub fn nobody_accepts(side: &Side) -> Outcome {
    let vacant = vacant_address(side)?;
    if side.is_client() {
        let mut station = Station::open(side)?;
        station.endpoint.recv(Vec::with_capacity(8).into(), &RecvOptions::new())?;
        station.join(&vacant)?;
        ensure_names(station.expect_refusal(Unreachable)?, &vacant)?;
        ensure_eq!(station.queue.failure(Unreachable)?.memory.capacity(), 8, "the buffer that came back");
        ensure_err!(station.endpoint.inject(b"lost", &station.to()), Unreachable);
    }
    side.barrier()?;
    let mut station = Station::at(side, Some(&vacant))?;
    station.meet()?;
    station.expect_connection()?;
    station.exchange()
}

pub fn bad_names(side: &Side) -> Outcome {
    let peers = side.domain.address_vector()?;
    // Each is wrong in its form, so no resolver is asked.
    for name in ["127.0.0.1:99999", "127.0.0.1:port", "[::1]:-1", "no\0such:1"] {
        let error = ensure_err!(peers.resolve(name), InvalidArgument);
        ensure!(error.message().contains(&format!("{name:?}")), "this does not quote the name: {error}");
    }
    // These resolve, and yet no endpoint can be there.
    for name in ["127.0.0.1", "0.0.0.0:1"] {
        ensure_err!(peers.resolve(name), InvalidArgument);
    }
    Ok(())
}
