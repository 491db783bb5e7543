//! Datagrams: the socket that a transport gives, and the packet.

use ferrofab_core::{Address, Fault};
use zerocopy::little_endian::U64;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

/// What [`DatagramSocket::receive`] found.
pub enum Received {
    /// Nothing waits.
    Nothing,
    /// A packet that is not to be looked at.
    Junk,
    /// A packet of so many bytes.
    From(Address, usize),
}

/// Sends and receives packets of up to the profile's `max_packet`, and never blocks.
pub trait DatagramSocket: Send {
    /// What peers send to.
    fn address(&self) -> Address;

    /// Returns `false` if the packet is known to be lost.
    fn send(&mut self, to: &Address, packet: &[u8]) -> Result<bool, Fault>;

    /// Copies the next packet, or as much as fits.
    fn receive(&mut self, into: &mut [u8]) -> Received;

    /// As [`Transport::arm`](crate::Transport::arm).
    fn arm(&mut self) -> bool {
        true
    }
}

/// The bytes before the payload.
pub const HEADER: usize = size_of::<Header>();

/// It ends with the version.
const MAGIC: [u8; 5] = *b"FFDG\x01";
const TAGGED: u8 = 1;
const DATA: u8 = 1 << 1;
const SEAL: usize = 16;

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct Header {
    /// With a job key, a keyed hash of all that follows. Otherwise zeros.
    seal: [u8; SEAL],
    magic: [u8; 5],
    flags: u8,
    reserved: [u8; 2],
    tag: U64,
    data: U64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Label {
    pub(crate) tag: Option<u64>,
    pub(crate) data: Option<u64>,
}

fn seal_of(packet: &[u8], key: Option<&[u8; 32]>) -> u128 {
    let hash = key.map(|key| blake3::keyed_hash(key, &packet[SEAL..]));
    hash.and_then(|hash| hash.as_bytes().first_chunk().copied()).map_or(0, u128::from_le_bytes)
}

/// Writes the header of a packet whose payload is in place.
pub(crate) fn close(packet: &mut [u8], Label { tag, data }: Label, key: Option<&[u8; 32]>) {
    let header = Header {
        seal: [0; SEAL],
        magic: MAGIC,
        flags: tag.map_or(0, |_| TAGGED) | data.map_or(0, |_| DATA),
        reserved: [0; 2],
        tag: tag.unwrap_or(0).into(),
        data: data.unwrap_or(0).into(),
    };
    packet[..HEADER].copy_from_slice(header.as_bytes());
    let seal = seal_of(packet, key);
    packet[..SEAL].copy_from_slice(&seal.to_le_bytes());
}

/// The label and the payload, unless it is junk or another job's.
pub(crate) fn open<'a>(packet: &'a [u8], key: Option<&[u8; 32]>) -> Option<(Label, &'a [u8])> {
    let (header, payload) = Header::ref_from_prefix(packet).ok()?;
    let known = header.magic == MAGIC && header.flags & !(TAGGED | DATA) == 0;
    let field = |flag, value: U64| (header.flags & flag != 0).then_some(value.get());
    (known && u128::from_le_bytes(header.seal) == seal_of(packet, key))
        .then(|| (Label { tag: field(TAGGED, header.tag), data: field(DATA, header.data) }, payload))
}

#[cfg(test)]
mod tests {
    use super::*;

    const LABEL: Label = Label { tag: Some(7), data: None };

    fn packet(key: Option<&[u8; 32]>) -> Vec<u8> {
        let mut packet = [&[0; HEADER][..], b"hi"].concat();
        close(&mut packet, LABEL, key);
        packet
    }

    #[test]
    fn version_1_bytes_keep_their_meaning() {
        let bytes = [&[0; 16][..], b"FFDG\x01\x01\0\0", &7_u64.to_le_bytes(), &[0; 8], b"hi"].concat();
        assert_eq!(packet(None), bytes);
        assert_eq!(open(&bytes, None), Some((LABEL, &b"hi"[..])));
    }

    #[test]
    fn a_key_admits_no_changed_cut_or_foreign_packet() {
        let key = Some(&[1; 32]);
        let good = packet(key);
        assert_eq!(open(&good, key), Some((LABEL, &b"hi"[..])));
        assert_eq!([open(&good, None), open(&good, Some(&[2; 32])), open(&packet(None), key)], [None; 3]);
        for at in 0..good.len() {
            let mut changed = good.clone();
            changed[at] ^= 1;
            assert_eq!([open(&changed, key), open(&good[..at], key)], [None; 2]);
        }
    }
}
