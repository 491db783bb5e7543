//! Datagrams. They take no time, and are lost by chance, across a partition, or for lack of room.

use std::collections::VecDeque;
use std::net::{SocketAddr, SocketAddrV4};

use ferrofab_core::{Address, Fault};
use ferrofab_engine::{DATAGRAM_HEADER, DatagramSocket, Received};

use crate::world::{DeviceId, Shared, World};

pub(crate) const MAX_PACKET: usize = (8 << 10) + DATAGRAM_HEADER;
/// The packets that wait at one address.
const ROOM: usize = 256;

pub(crate) struct Mailbox {
    pub(crate) device: DeviceId,
    pub(crate) packets: VecDeque<(SocketAddrV4, Vec<u8>)>,
}

pub(crate) struct SimDatagrams {
    pub(crate) world: Shared,
    pub(crate) device: DeviceId,
    pub(crate) address: SocketAddrV4,
}

impl SimDatagrams {
    /// Its own, while its host runs.
    fn mailbox<'a>(&self, world: &'a mut World) -> Option<&'a mut Mailbox> {
        let runs = world.devices.contains_key(&self.device) && !world.paused.contains(self.address.ip());
        world.mailboxes.get_mut(&self.address).filter(|_| runs)
    }
}

impl DatagramSocket for SimDatagrams {
    fn address(&self) -> Address {
        SocketAddr::from(self.address).into()
    }

    fn send(&mut self, to: &Address, packet: &[u8]) -> Result<bool, Fault> {
        let Some(SocketAddr::V4(to)) = to.socket() else { return Ok(false) };
        self.world.enter(|world| {
            let mut hosts = [*self.address.ip(), *to.ip()];
            hosts.sort_unstable();
            let gets_through = world.devices.contains_key(&self.device)
                && !world.partitions.contains_key(&hosts)
                && world.rng.f64() >= world.conditions.datagram_loss;
            let mailbox =
                world.mailboxes.get_mut(&to).filter(|it| gets_through && it.packets.len() < ROOM)?;
            mailbox.packets.push_back((self.address, packet.to_vec()));
            let device = mailbox.device;
            world.signal(device);
            Some(())
        });
        Ok(true)
    }

    fn receive(&mut self, into: &mut [u8]) -> Received {
        let Some((from, packet)) = self.world.enter(|world| self.mailbox(world)?.packets.pop_front()) else {
            return Received::Nothing;
        };
        into[..packet.len()].copy_from_slice(&packet);
        Received::From(SocketAddr::from(from).into(), packet.len())
    }

    fn arm(&mut self) -> bool {
        self.world.enter(|world| self.mailbox(world).is_none_or(|mailbox| mailbox.packets.is_empty()))
    }
}

impl Drop for SimDatagrams {
    fn drop(&mut self) {
        self.world
            .enter(|world| world.mailboxes.retain(|at, it| (*at, it.device) != (self.address, self.device)));
    }
}
