//! Nodes and services, as `fi_getinfo` and an address vector are given them.

use std::net::SocketAddr;
use std::ptr::null_mut;

use ferrofab::Address;
use ferrofab_ofi_sys::sockaddr;

use crate::errors::{NO_DATA, Outcome};

/// The addresses of a node and a service, IPv4 first. With no node, `absent` are the hosts.
pub(crate) fn resolve(
    node: Option<&str>,
    service: Option<&str>,
    absent: &[SocketAddr],
) -> Outcome<Vec<SocketAddr>> {
    let mut found = match node {
        Some(node) => Address::resolve(node)?.iter().filter_map(Address::socket).collect(),
        None => absent.to_vec(),
    };
    if let Some(service) = service {
        let port = port(service.trim()).ok_or(NO_DATA)?;
        found.iter_mut().for_each(|address| address.set_port(port));
    }
    found.sort_by_key(SocketAddr::is_ipv6);
    found.dedup();
    Ok(found)
}

fn port(service: &str) -> Option<u16> {
    if let Ok(port) = service.parse() {
        return Some(port);
    }
    let (name, mut found) = (std::ffi::CString::new(service).ok()?, null_mut());
    // SAFETY: the name is a C string, and the list is read only if it was made, and then freed.
    unsafe {
        (libc::getaddrinfo(std::ptr::null(), name.as_ptr(), std::ptr::null(), &raw mut found) == 0)
            .then_some(())?;
        let address = sockaddr::read((*found).ai_addr.cast());
        libc::freeaddrinfo(found);
        Some(address?.0.port())
    }
}
