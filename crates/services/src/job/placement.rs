//! Where the job's ranks are, as each tells the others while joining.

use std::any::Any;
use std::collections::HashMap;

use ferrofab::{Address, Capabilities, Error, ErrorKind, Fabric, Info, Result};

use super::hub::{Hosts, Hub};
use super::mesh::Gathered;

/// Of the trailer, and of all that groups send.
const VERSION: u8 = 1;

pub struct Placement {
    /// Ranks share a host if they have one IP address, or none.
    pub hosts: Hosts,
    /// Why only the mesh works, and no group.
    pub obstacle: Option<Error>,
}

/// Follows the address of the program's endpoint. It says whether the rank shares memory, and has the address of the job's own.
pub fn trailer(address: &Address, info: &Info) -> Vec<u8> {
    let (address, shares_memory) =
        (address.to_bytes(), info.capabilities.contains(Capabilities::LOCAL_ONE_SIDED));
    [&[VERSION, shares_memory.into()][..], &(address.len() as u16).to_le_bytes(), &address].concat()
}

impl Placement {
    /// Also gives the hub every rank's address.
    pub fn learn(hub: &Hub, fabric: &dyn Fabric, all: &Gathered) -> Result<Self> {
        // A wrapper that passes the question on answers only for what it wraps.
        let type_of = |fabric: &dyn Any| fabric.type_id();
        let is_trusted = fabric.trusted().is_some_and(|trusted| type_of(trusted) == type_of(fabric));
        let why = "groups lend the program's memory to the fabric, and this provider's is no `TrustedFabric`";
        let obstacle = (!is_trusted).then(|| Error::new(ErrorKind::Unsupported, why));
        let mut guard = hub.lock();
        let directory = &mut guard.get().operations.outbox.directory;
        let mut placement = Self { hosts: Hosts { numbers: Vec::new(), share_memory: true }, obstacle };
        let mut numbers = HashMap::new();
        for (rank, (share, trailer)) in all.shares_and_trailers().enumerate() {
            let address = match trailer {
                [VERSION, shares_memory, low, high, rest @ ..] => {
                    placement.hosts.share_memory &= *shares_memory != 0;
                    rest.get(..u16::from_le_bytes([*low, *high]).into())
                }
                _ => None,
            };
            match address {
                Some(address) => directory.insert(rank, &Address::from_bytes(address)?)?,
                None => {
                    let why = format!(
                        "rank {rank} of the job runs another release of ferrofab, so it has no groups"
                    );
                    placement.obstacle = Some(Error::new(ErrorKind::Unsupported, why));
                }
            }
            let (host, next) = (Address::from_bytes(share)?.socket().map(|it| it.ip()), numbers.len() as u32);
            placement.hosts.numbers.push(*numbers.entry(host).or_insert(next));
        }
        Ok(placement)
    }
}
