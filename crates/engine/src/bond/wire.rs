//! What the two sides of a bond say to each other, version 1. Everything is little-endian.

use std::time::Duration;

use ferrofab_core::Address;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::{MAX_RAILS, MIN_REPLAY};

/// Names a bond in a greeting. It grows from the secret, and proves nothing.
pub(super) type BondId = [u8; 16];

/// What a side tells the other in the handshake of a link.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Card {
    pub(super) resume_timeout: Duration,
    /// The most bytes that may be unacknowledged.
    pub(super) window: u32,
    /// The medium of each rail, and where its domain listens there.
    pub(super) rails: Vec<(u8, Address)>,
}

const CARD_VERSION: u8 = 1;

impl Card {
    pub(super) fn encode(&self) -> Vec<u8> {
        let millis = u64::try_from(self.resume_timeout.as_millis()).unwrap_or(u64::MAX);
        let mut bytes = [&[CARD_VERSION], millis.as_bytes(), self.window.as_bytes()].concat();
        for (medium, address) in &self.rails {
            let address = address.to_bytes();
            bytes.push(*medium);
            bytes.extend((address.len() as u16).as_bytes());
            bytes.extend(address);
        }
        bytes
    }

    pub(super) fn decode(bytes: &[u8]) -> Option<Self> {
        let (millis, rest) = u64::read_from_prefix(bytes.strip_prefix(&[CARD_VERSION])?).ok()?;
        let (window, mut rest) = u32::read_from_prefix(rest).ok()?;
        let mut rails = Vec::new();
        while let Some((medium, after)) = rest.split_first().filter(|_| rails.len() <= MAX_RAILS) {
            let (len, after) = u16::read_from_prefix(after).ok()?;
            let (address, after) = after.split_at_checked(len.into())?;
            rails.push((*medium, Address::from_bytes(address).ok()?));
            rest = after;
        }
        (window as usize >= MIN_REPLAY).then_some(Self {
            resume_timeout: Duration::from_millis(millis),
            window,
            rails,
        })
    }
}

/// The first bytes of a connection on a rail.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub(super) struct Greeting {
    /// [`MAGIC`], which ends with the version.
    pub(super) magic: [u8; 5],
    /// 1 to join, and 0 only to ask whether the bond is still there.
    pub(super) joins: u8,
    pub(super) lane: [u8; 2],
    pub(super) bond: BondId,
    pub(super) nonce: [u8; 16],
}

pub(super) const MAGIC: [u8; 5] = *b"FFRL\x01";

/// The first byte of the answer to a greeting.
pub(super) mod answer {
    pub(crate) const UNKNOWN: u8 = 1;
    pub(crate) const KNOWN: u8 = 2;
    /// A [`Challenge`](super::Challenge).
    pub(crate) const CHALLENGE: u8 = 3;
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub(super) struct Challenge {
    pub(super) answer: u8,
    pub(super) nonce: [u8; 16],
    pub(super) proof: [u8; 32],
}

/// The dialler's answer to a challenge. Segments follow, the listener's first.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub(super) struct Response {
    pub(super) proof: [u8; 32],
    pub(super) acknowledged: u64,
}

/// What only the two ends of a link's handshake know. It grows from the job key and their nonces.
#[derive(Clone, Copy)]
pub(crate) struct Secret(pub(crate) [u8; 32]);

impl Secret {
    pub(super) fn id(&self) -> BondId {
        let mut id = BondId::default();
        blake3::Hasher::new_keyed(&self.0).finalize_xof().fill(&mut id);
        id
    }

    /// The dialler's proof, or the listener's. Hashes compare in constant time.
    pub(super) fn proof(&self, dialler: bool, greeting: &Greeting, nonce: &[u8; 16]) -> blake3::Hash {
        blake3::Hasher::new_keyed(&self.0)
            .update(&[dialler.into()])
            .update(greeting.as_bytes())
            .update(nonce)
            .finalize()
    }
}

/// The start of a segment: the next bytes are those of the link's stream from `offset` on.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub(super) struct Segment {
    /// The length, under the flags.
    pub(super) len_and_flags: u32,
    /// The payload that has come by this connection, which wraps.
    pub(super) heard: u32,
    pub(super) offset: u64,
    /// The other stream has been delivered up to here.
    pub(super) acknowledged: u64,
}

impl Segment {
    /// The sender paces itself by the answer, so that is to come at once.
    pub(super) const URGENT: u32 = 1 << 31;
    /// The link is closed, and its stream ends at the offset.
    pub(super) const END: u32 = 1 << 30;

    pub(super) fn len(&self) -> usize {
        (self.len_and_flags & 0xff_ffff) as usize
    }

    pub(super) fn has(&self, flag: u32) -> bool {
        self.len_and_flags & flag != 0
    }
}

pub(super) const SEGMENT: usize = size_of::<Segment>();

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_card_keeps_its_bytes_and_no_part_of_one_is_misread() {
        let address = Address::from(std::net::SocketAddr::from(([192, 0, 2, 1], 7)));
        let card =
            Card { resume_timeout: Duration::from_secs(1), window: 4096, rails: vec![(1, address.clone())] };
        let head = [1, 0xe8, 3, 0, 0, 0, 0, 0, 0, 0, 0x10, 0, 0, 1, 8, 0];
        let bytes = card.encode();
        assert_eq!(bytes, [&head[..], &address.to_bytes()].concat());
        assert_eq!(Card::decode(&bytes), Some(card));
        assert!(
            (0..bytes.len()).all(|len| Card::decode(&bytes[..len]).is_none_or(|part| part.rails.is_empty()))
        );
        assert_eq!(
            [size_of::<Greeting>(), size_of::<Challenge>(), size_of::<Response>(), SEGMENT],
            [40, 49, 40, 24]
        );
    }
}
