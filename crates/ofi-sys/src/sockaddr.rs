//! `struct sockaddr_in` and `struct sockaddr_in6` as bytes, which callers need not align.

use std::ffi::c_void;
use std::net::{SocketAddr, SocketAddrV6};

const V4: u16 = libc::AF_INET as u16;
const V6: u16 = libc::AF_INET6 as u16;

/// The length of an IPv4 address.
pub const V4_LEN: usize = size_of::<libc::sockaddr_in>();
/// The length of an IPv6 address.
pub const V6_LEN: usize = size_of::<libc::sockaddr_in6>();

/// The structure for `address`.
pub fn encode(address: SocketAddr) -> Vec<u8> {
    let port = address.port().to_be_bytes();
    match address {
        SocketAddr::V4(v4) => [&V4.to_ne_bytes()[..], &port, &v4.ip().octets(), &[0; 8]].concat(),
        SocketAddr::V6(v6) => {
            [&V6.to_ne_bytes()[..], &port, &[0; 4], &v6.ip().octets(), &v6.scope_id().to_ne_bytes()].concat()
        }
    }
}

/// The address at the start of `bytes`, if a whole one of a known family is there.
pub fn decode(bytes: &[u8]) -> Option<SocketAddr> {
    let (&[f0, f1, p0, p1], rest) = bytes.split_first_chunk()?;
    let port = u16::from_be_bytes([p0, p1]);
    match u16::from_ne_bytes([f0, f1]) {
        V4 if bytes.len() >= V4_LEN => Some((*rest.first_chunk::<4>()?, port).into()),
        V6 => {
            let (ip, scope) = rest.get(4..)?.split_first_chunk::<16>()?;
            Some(SocketAddrV6::new((*ip).into(), port, 0, u32::from_ne_bytes(*scope.first_chunk()?)).into())
        }
        _ => None,
    }
}

/// The address at `ptr`, with its length, which its family decides.
///
/// # Safety
///
/// `ptr` is null, or points to a whole socket address of the family that it starts with.
pub unsafe fn read(ptr: *const c_void) -> Option<(SocketAddr, usize)> {
    // SAFETY: every socket address starts with its family.
    let len = match (!ptr.is_null()).then(|| unsafe { ptr.cast::<u16>().read_unaligned() })? {
        V4 => V4_LEN,
        V6 => V6_LEN,
        _ => return None,
    };
    // SAFETY: an address of that family is that long.
    Some((decode(unsafe { std::slice::from_raw_parts(ptr.cast(), len) })?, len))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_have_the_layout_of_linux() {
        let v4 = [&[2, 0, 0x30, 0x39, 10, 0, 0, 7][..], &[0; 8]].concat();
        let v6 = [&[10, 0, 0, 80, 0, 0, 0, 0, 0xfe, 0x80][..], &[0; 13], &[1, 3, 0, 0, 0]].concat();
        for (bytes, text) in [(v4, "10.0.0.7:12345"), (v6, "[fe80::1%3]:80")] {
            let address = text.parse().unwrap();
            assert_eq!((encode(address), decode(&bytes)), (bytes.clone(), Some(address)));
            assert_eq!(decode(&bytes[..bytes.len() - 1]), None);
        }
        assert_eq!(decode(&[0; 28]), None);
    }
}
