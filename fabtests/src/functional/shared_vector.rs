//! Address vectors that are shared by name. Two domains find one as two processes would.

use std::hash::{BuildHasher, RandomState};

use ferrofab_core::{DomainConfig, EndpointConfig, ErrorKind, RecvOptions, SendOptions, Sharing};

use crate::{Outcome, Side};

pub fn two_domains(side: &Side) -> Outcome {
    let name = format!("fabtest {}", RandomState::new().hash_one(()));
    let other = side.open_domain(&DomainConfig::new())?;
    ensure_err!(side.domain.shared_address_vector(&name, Sharing::Open), ErrorKind::InvalidArgument);
    let (writer, reader) = (
        other.shared_address_vector(&name, Sharing::OpenOrCreate)?,
        side.domain.shared_address_vector(&name, Sharing::Open)?,
    );
    let queue = side.queue()?;
    let endpoint = side.domain.endpoint(&EndpointConfig::rdm(&reader, &queue.raw))?;
    let (own, theirs) = (endpoint.address()?, side.swap_address(&endpoint.address()?)?);
    let (itself, peer) = (reader.insert(&own)?, writer.insert(&theirs)?);
    ensure_eq!([itself.index(), peer.index(), writer.insert(&own)?.index()], [0, 1, 0]);
    ensure_err!(writer.remove(peer), ErrorKind::Unsupported);
    drop(writer);
    side.barrier()?;
    // The reader has not been told of the peer: the client first sends to it, and the server first hears from it.
    for sends in [side.is_client(), side.is_server()] {
        match sends {
            true => endpoint.send(Vec::new().into(), &SendOptions::to(peer))?,
            false => endpoint.recv(Vec::new().into(), &RecvOptions::new())?,
        }
        ensure_eq!(queue.success()?.peer, Some(peer));
    }
    ensure_eq!(reader.lookup(peer)?, theirs);
    side.barrier()?;
    drop((endpoint, reader));
    ensure_err!(side.domain.shared_address_vector(&name, Sharing::Open), ErrorKind::InvalidArgument);
    Ok(())
}
