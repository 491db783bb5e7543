//! The messages that set a link up over TCP. All have one size, which a new socket always has room for.

use ferrofab_core::Fault;
use zerocopy::little_endian::{U16, U32};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout};

use super::hello::{self, FOREIGN, Hello};
use crate::Device;
use crate::sys::queue_pair::Route;

const MAGIC: [u8; 7] = *b"ffverbs";

/// The most payload in one card.
pub(super) const PAYLOAD: usize = 152;

/// Queue pairs and packets have numbers of 24 bits.
const NUMBER_MASK: u32 = (1 << 24) - 1;

/// The dialler sends `Request`. It gets `Rejection`, or else `Acceptance`, which it answers with `Ready`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    Request = 1,
    Acceptance,
    Rejection,
    Ready,
    /// The start of the payload of the next card, which is too long for one. The first release knows none.
    More,
}

/// One side's port and queue pair.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub(super) struct Card {
    magic: [u8; 7],
    kind: u8,
    queue_pair: U32,
    first_packet: U32,
    gid: [u8; 16],
    lid: U16,
    mtu: u8,
    pub(super) reads: u8,
    hello: [u8; hello::HEADER + PAYLOAD],
}

impl Card {
    pub(super) fn new(device: &Device, kind: Kind, queue_pair: u32, payload: &[u8]) -> Result<Self, Fault> {
        // A random start keeps out the late packets of an earlier queue pair with the same number.
        let random = ferrofab_os::random().map_err(|error| Fault::os(&"drawing a packet number", &error))?;
        let mut card = Self {
            magic: MAGIC,
            kind: kind as u8,
            queue_pair: queue_pair.into(),
            first_packet: (u32::from_ne_bytes(random) & NUMBER_MASK).into(),
            gid: device.gid,
            lid: device.state.lid.into(),
            mtu: device.state.mtu,
            reads: device.limits.reads,
            ..Self::new_zeroed()
        };
        let hello = Hello { buffer_size: device.config.buffer_size, payload }.encode(card.hello.len())?;
        card.hello[..hello.len()].copy_from_slice(&hello);
        Ok(card)
    }

    /// Whether `bytes` can be the start of a card.
    pub(super) fn may_start_with(bytes: &[u8]) -> bool {
        bytes.iter().zip(MAGIC).all(|(byte, expected)| *byte == expected)
    }

    /// Checks a peer's card.
    pub(super) fn read(&self) -> Result<(Kind, Hello<'_>), Fault> {
        let kinds = [Kind::Request, Kind::Acceptance, Kind::Rejection, Kind::Ready, Kind::More];
        let sane = self.magic == MAGIC
            && (1..=5).contains(&self.mtu)
            && self.queue_pair.get().max(self.first_packet.get()) <= NUMBER_MASK;
        let kind = kinds.into_iter().find(|kind| sane && *kind as u8 == self.kind).ok_or(FOREIGN)?;
        Ok((kind, Hello::decode(&self.hello)?))
    }

    /// The way from the queue pair of this card to that of `peer`.
    pub(super) fn route(&self, peer: &Self, device: &Device) -> Route {
        let same_subnet = self.lid != 0 && peer.lid != 0 && self.gid[..8] == peer.gid[..8];
        Route {
            port: device.port,
            gid_index: device.gid_index,
            traffic_class: device.config.type_of_service.unwrap_or(0),
            service_level: device.config.service_level,
            partition_index: device.partition_index,
            mtu: self.mtu.min(peer.mtu),
            first_packet: self.first_packet.get(),
            peer_first_packet: peer.first_packet.get(),
            peer_queue_pair: peer.queue_pair.get(),
            peer_lid: peer.lid.get(),
            peer_gid: (!same_subnet).then_some(peer.gid),
        }
    }
}
