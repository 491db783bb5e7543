//! Where an endpoint is, and the short name that an address vector gives it.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::net::{IpAddr, SocketAddr, SocketAddrV6, ToSocketAddrs};
use std::num::NonZeroU64;
use std::sync::Arc;

use crate::{Error, ErrorKind, Result};

/// The address of an endpoint. Send it to a peer with [`to_bytes`](Self::to_bytes).
///
/// The scope id of a link-local address numbers an interface of one host, so addresses that differ only in that are equal.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Address(Form);

#[derive(Clone)]
enum Form {
    Socket(SocketAddr),
    Opaque(Arc<[u8]>),
}

impl PartialEq for Form {
    fn eq(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Socket(one), Self::Socket(other)) => one.ip() == other.ip() && one.port() == other.port(),
            (Self::Opaque(one), Self::Opaque(other)) => one == other,
            _ => false,
        }
    }
}

impl Eq for Form {}

impl Hash for Form {
    fn hash<H: Hasher>(&self, state: &mut H) {
        match self {
            Self::Socket(socket) => (socket.ip(), socket.port()).hash(state),
            Self::Opaque(bytes) => bytes.hash(state),
        }
    }
}

const FORMAT_VERSION: u8 = 1;
const OPAQUE: u8 = 0;
const IPV4: u8 = 4;
const IPV6: u8 = 6;

impl Address {
    /// The most bytes that [`to_bytes`](Self::to_bytes) returns, in this and every later version.
    pub const MAX_BYTES: usize = 256;

    /// An address in a provider's own form.
    pub fn opaque(bytes: &[u8]) -> Result<Self> {
        let limit = Self::MAX_BYTES - 2;
        if bytes.len() > limit {
            let message = format!("an address of {} bytes; the limit is {limit}", bytes.len());
            return Err(Error::new(ErrorKind::TooLarge, message));
        }
        Ok(Self(Form::Opaque(bytes.into())))
    }

    /// Every address of `text`, in the resolver's order.
    ///
    /// `text` is `host`, `host:port` or `[v6]:port`, where the host is a name or an IP address.
    /// A missing port is 0, which lets a listener take any free one.
    pub fn resolve(text: &str) -> Result<Vec<Self>> {
        let text = text.trim();
        let bare = text.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).unwrap_or(text);
        let found = match text.matches(':').count() {
            1 => text.to_socket_addrs(),
            2.. if text.contains("]:") => text.to_socket_addrs(),
            _ => (bare, 0).to_socket_addrs(),
        };
        found.map(|each| each.map(Self::from).collect()).map_err(|error| {
            let malformed = error.kind() == std::io::ErrorKind::InvalidInput;
            let kind = if malformed { ErrorKind::InvalidArgument } else { ErrorKind::Unreachable };
            Error::new(kind, format!("cannot resolve {text:?}: {error}"))
        })
    }

    /// The socket address, on the providers that use one.
    pub fn socket(&self) -> Option<SocketAddr> {
        match self.0 {
            Form::Socket(socket) => Some(socket),
            Form::Opaque(_) => None,
        }
    }

    /// Where receive context `index` of the [scalable endpoint](crate::ScalableEndpoint) at this address listens. Nothing checks
    /// that it has so many.
    pub fn of_context(&self, index: usize) -> Result<Self> {
        let moved = self.socket().and_then(|mut socket| {
            socket.set_port(socket.port().checked_add(index.try_into().ok()?)?);
            Some(socket.into())
        });
        moved.ok_or_else(|| Error::new(ErrorKind::InvalidArgument, format!("{self} has no context {index}")))
    }

    /// The bytes given to [`opaque`](Self::opaque).
    pub fn as_opaque(&self) -> Option<&[u8]> {
        match &self.0 {
            Form::Socket(_) => None,
            Form::Opaque(bytes) => Some(bytes),
        }
    }

    /// A form to send or store, which every later version reads.
    pub fn to_bytes(&self) -> Vec<u8> {
        match &self.0 {
            Form::Opaque(bytes) => [&[FORMAT_VERSION, OPAQUE], &bytes[..]].concat(),
            Form::Socket(SocketAddr::V4(v4)) => {
                [&[FORMAT_VERSION, IPV4][..], &v4.port().to_le_bytes(), &v4.ip().octets()].concat()
            }
            Form::Socket(SocketAddr::V6(v6)) => {
                let (port, scope) = (v6.port().to_le_bytes(), v6.scope_id().to_le_bytes());
                [&[FORMAT_VERSION, IPV6][..], &port, &v6.ip().octets(), &scope].concat()
            }
        }
    }

    /// Reads what [`to_bytes`](Self::to_bytes) wrote.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let invalid = |why: String| Error::new(ErrorKind::InvalidArgument, format!("not an address: {why}"));
        match *bytes {
            [FORMAT_VERSION, OPAQUE, ref rest @ ..] => Self::opaque(rest),
            [FORMAT_VERSION, IPV4, p0, p1, a, b, c, d] => {
                Ok(SocketAddr::from(([a, b, c, d], u16::from_le_bytes([p0, p1]))).into())
            }
            [FORMAT_VERSION, IPV6, p0, p1, ref ip @ .., s0, s1, s2, s3] => {
                let ip = <[u8; 16]>::try_from(ip).map_err(|_| invalid("wrong length for IPv6".into()))?;
                let (port, scope) = (u16::from_le_bytes([p0, p1]), u32::from_le_bytes([s0, s1, s2, s3]));
                Ok(SocketAddr::V6(SocketAddrV6::new(ip.into(), port, 0, scope)).into())
            }
            [FORMAT_VERSION, ..] | [] => Err(invalid(format!("{} bytes fit no known form", bytes.len()))),
            [version, ..] => Err(invalid(format!("format version {version} is unknown to this build"))),
        }
    }
}

impl From<SocketAddr> for Address {
    /// One endpoint has one address, so IPv4-mapped addresses become IPv4 and flow labels go.
    fn from(mut socket: SocketAddr) -> Self {
        if let ip @ IpAddr::V4(_) = socket.ip().to_canonical() {
            socket.set_ip(ip);
        }
        if let SocketAddr::V6(v6) = &mut socket {
            v6.set_flowinfo(0);
        }
        Self(Form::Socket(socket))
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Form::Socket(socket) => socket.fmt(f),
            Form::Opaque(bytes) => bytes.escape_ascii().fmt(f),
        }
    }
}

impl fmt::Debug for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// An entry of an [`AddressVector`](crate::AddressVector): libfabric's `fi_addr_t`.
///
/// Indices count up from 0 in the order of insertion. The index of a removed entry is used again, the lowest
/// first, under a new generation, so a stale `Peer` is an error and never another endpoint.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[repr(align(8))]
pub struct Peer {
    /// The index, over one more than the generation. As one word, it is never stored in halves and then loaded whole,
    /// which would stall.
    bits: NonZeroU64,
}

impl Peer {
    /// The entry at `index` that no removal came before: insert ranks in order, and this is a rank.
    #[inline]
    pub const fn from_index(index: u32) -> Self {
        Self::new(index, 0)
    }

    /// For providers: the entry at `index` after `generation` removals.
    #[inline]
    pub const fn new(index: u32, generation: u32) -> Self {
        let below = (index as u64) << 32 | (generation.saturating_add(1) - 1) as u64;
        Self { bits: NonZeroU64::MIN.saturating_add(below) }
    }

    /// The position in the address vector.
    #[inline]
    pub const fn index(self) -> u32 {
        (self.bits.get() >> 32) as u32
    }

    /// How many entries held this position before.
    #[inline]
    pub const fn generation(self) -> u32 {
        self.bits.get() as u32 - 1
    }
}

impl fmt::Debug for Peer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Peer({}v{})", self.index(), self.generation())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn one(text: &str) -> Address {
        Address::resolve(text).unwrap().remove(0)
    }

    #[test]
    fn every_typed_form_resolves() {
        for (typed, meant) in [
            ("127.0.0.1", "127.0.0.1:0"),
            (" 127.0.0.1:80\r\n", "127.0.0.1:80"),
            ("::1", "[::1]:0"),
            ("[::1]", "[::1]:0"),
            ("[::1]:80", "[::1]:80"),
            ("[::ffff:127.0.0.1]:80", "127.0.0.1:80"),
        ] {
            assert_eq!(one(typed).to_string(), meant);
        }
        assert!(one("LocalHost:80").socket().unwrap().ip().is_loopback());
        assert_eq!(Address::resolve("127.0.0.1:99999").unwrap_err().kind(), ErrorKind::InvalidArgument);
    }

    #[test]
    fn version_1_bytes_keep_their_meaning() {
        let v6 = [&[1, 6, 80, 0, 0xfe, 0x80][..], &[0; 13], &[1, 3, 0, 0, 0]].concat();
        for (bytes, address) in [
            (&[1, 4, 0x39, 0x30, 10, 0, 0, 7][..], one("10.0.0.7:12345")),
            (&v6, one("[fe80::1%3]:80")),
            (&[1, 0, b'h', b'i'], Address::opaque(b"hi").unwrap()),
        ] {
            assert_eq!(address.to_bytes(), bytes);
            assert_eq!(Address::from_bytes(bytes).unwrap().socket(), address.socket());
            assert_eq!(Address::from_bytes(bytes).unwrap(), address);
        }
    }

    #[test]
    fn a_scope_is_no_part_of_identity() {
        let typed = ["[fe80::1%3]:80", "[fe80::1%4]:80", "[fe80::1]:80", "[fe80::2%3]:80", "[fe80::1%3]:81"];
        assert_eq!(std::collections::HashSet::from(typed.map(one)).len(), 3);
    }

    #[test]
    fn malformed_bytes_are_refused() {
        for bytes in [&[][..], &[1], &[1, 4, 0], &[1, 6, 0, 0, 0, 0, 0, 0], &[2, 4, 0, 0, 1, 2, 3, 4]] {
            assert_eq!(Address::from_bytes(bytes).unwrap_err().kind(), ErrorKind::InvalidArgument);
        }
    }

    #[test]
    fn an_opaque_address_prints_no_control_bytes() {
        assert_eq!(Address::opaque(b"a\x1b[2J\n").unwrap().to_string(), "a\\x1b[2J\\n");
    }
}
