//! Where the job's ranks are, as each tells the others while joining.

use std::collections::HashMap;

use ferrofab::{Address, Result};

use super::hub::Hub;
use super::mesh::Gathered;

/// Of the trailer, and of all that groups send.
const VERSION: u8 = 1;

pub struct Placement {
    /// A number for the host of each rank. Ranks share a host if they have one IP address, or none.
    pub hosts: Vec<u32>,
    /// A rank of another release, with which only the mesh works.
    pub stranger: Option<usize>,
}

/// Follows the address of the program's endpoint, and has that of the job's own.
pub fn trailer(address: &Address) -> Vec<u8> {
    let address = address.to_bytes();
    [&[VERSION][..], &(address.len() as u16).to_le_bytes(), &address].concat()
}

impl Placement {
    /// Also gives the hub every rank's address.
    pub fn learn(hub: &Hub, all: &Gathered) -> Result<Self> {
        let directory = &mut hub.lock().operations.directory;
        let mut placement = Self { hosts: Vec::new(), stranger: None };
        let mut numbers = HashMap::new();
        for (rank, (share, trailer)) in all.shares_and_trailers().enumerate() {
            let address = match trailer {
                [VERSION, low, high, rest @ ..] => rest.get(..u16::from_le_bytes([*low, *high]).into()),
                _ => None,
            };
            match address {
                Some(address) => directory.insert(rank, &Address::from_bytes(address)?)?,
                None => placement.stranger = Some(rank),
            }
            let (host, next) = (Address::from_bytes(share)?.socket().map(|it| it.ip()), numbers.len() as u32);
            placement.hosts.push(*numbers.entry(host).or_insert(next));
        }
        Ok(placement)
    }
}
