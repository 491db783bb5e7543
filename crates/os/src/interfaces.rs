//! The host's IP addresses, and which of them fit the hints.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6, UdpSocket};

use ferrofab_core::{Address, Error, ErrorKind, Hints, Result};
use if_addrs::IfAddr;

/// An address of a network interface.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Interface {
    /// The interface, such as `eth0`.
    pub name: String,
    /// Its network, such as `10.0.0.0/24`.
    pub network: String,
    /// The address, with the port that the hints ask for or else 0.
    pub address: SocketAddr,
    /// Whether the hints ask to listen on every address, of which this is one to tell peers.
    pub wildcard: bool,
}

impl Interface {
    /// `127.0.0.1`, with any port.
    pub fn loopback() -> Self {
        Self {
            name: "lo".into(),
            network: "127.0.0.0/8".into(),
            address: (Ipv4Addr::LOCALHOST, 0).into(),
            wildcard: false,
        }
    }

    /// Where to listen: [`address`](Self::address), or every address of its family.
    pub fn listen_address(&self) -> SocketAddr {
        match self.address {
            address if !self.wildcard => address,
            SocketAddr::V4(v4) => (Ipv4Addr::UNSPECIFIED, v4.port()).into(),
            SocketAddr::V6(v6) => (Ipv6Addr::UNSPECIFIED, v6.port()).into(),
        }
    }

    /// The address that peers should use for a listener that was `bound` through this interface.
    pub fn advertise(&self, bound: SocketAddr) -> SocketAddr {
        if !bound.ip().is_unspecified() {
            return bound;
        }
        let same_family = |each: &SocketAddr| each.is_ipv4() == bound.is_ipv4();
        let others = all().unwrap_or_default().into_iter().map(|each| each.address);
        let mut address = [self.address].into_iter().chain(others).find(same_family).unwrap_or(bound);
        address.set_port(bound.port());
        address
    }
}

/// How container runtimes and hypervisors begin the names of networks that end at this host.
const HOST_ONLY: [&str; 8] = ["docker", "br-", "podman", "cni", "virbr", "lxcbr", "lxdbr", "veth"];

/// Every address of a working interface, best first: routable, link-local, host-only and loopback. Among the same kind,
/// those of a default route's interface come first, and then IPv4 before IPv6.
fn all() -> Result<Vec<Interface>> {
    let mut found =
        if_addrs::get_if_addrs().map_err(|error| Error::os("listing network interfaces", error))?;
    found.retain(|each| each.is_oper_up() || each.is_loopback());
    let defaults = crate::routes::default_interfaces();
    found.sort_by_cached_key(|each| {
        let route = defaults.iter().position(|name| *name == each.name);
        let host_only = route.is_none() && HOST_ONLY.iter().any(|prefix| each.name.starts_with(prefix));
        (
            each.is_loopback(),
            host_only,
            each.is_link_local(),
            route.unwrap_or(usize::MAX),
            each.ip().is_ipv6(),
        )
    });
    let describe = |each: if_addrs::Interface| {
        let scope = each.index.filter(|_| each.is_link_local()).unwrap_or(0);
        let (address, network) = match &each.addr {
            IfAddr::V4(v4) => ((v4.ip, 0).into(), format!("{}/{}", v4.ip & v4.netmask, v4.prefixlen)),
            IfAddr::V6(v6) => {
                let address = SocketAddrV6::new(v6.ip, 0, 0, scope).into();
                (address, format!("{}/{}", v6.ip & v6.netmask, v6.prefixlen))
            }
        };
        Interface { name: each.name, network, address, wildcard: false }
    };
    Ok(found.into_iter().map(describe).collect())
}

/// Whether `ip` is one of this host's.
pub fn is_local(ip: IpAddr) -> bool {
    ip.is_loopback() || if_addrs::get_if_addrs().is_ok_and(|found| found.iter().any(|each| each.ip() == ip))
}

/// The addresses that fit the source and destination of `hints`, best first.
pub fn matching(hints: &Hints) -> Result<Vec<Interface>> {
    let interfaces = all()?;
    let (wanted, refusal) = match (&hints.source, &hints.destination) {
        (Some(source), _) => (sockets(source)?, format!("the source {source:?} is no address of this host")),
        (None, Some(destination)) => {
            let routes = sockets(destination)?.into_iter().filter_map(route_to).collect();
            (routes, format!("this host has no route to the destination {destination:?}"))
        }
        (None, None) if interfaces.is_empty() => (Vec::new(), "no network interface is up".to_owned()),
        (None, None) => return Ok(interfaces),
    };
    let fitting: Vec<Interface> =
        wanted.iter().flat_map(|wanted| interfaces.iter().filter_map(|each| fit(each, *wanted))).collect();
    if fitting.is_empty() { Err(Error::new(ErrorKind::Unsupported, refusal)) } else { Ok(fitting) }
}

/// The socket addresses of `text`, IPv4 first, so that both sides make the same of a name such as `localhost`.
fn sockets(text: &str) -> Result<Vec<SocketAddr>> {
    let mut sockets: Vec<SocketAddr> = Address::resolve(text)?.iter().filter_map(Address::socket).collect();
    sockets.sort_by_key(SocketAddr::is_ipv6);
    sockets.dedup();
    Ok(sockets)
}

fn fit(interface: &Interface, wanted: SocketAddr) -> Option<Interface> {
    let (ip, mut address) = (wanted.ip(), interface.address);
    // All of 127.0.0.0/8 is local, though the interface lists one address.
    if ip.is_ipv4() && address.is_ipv4() && ip.is_loopback() && address.ip().is_loopback() {
        address.set_ip(ip);
    }
    address.set_port(wanted.port());
    let wildcard = ip.is_unspecified() && ip.is_ipv4() == address.is_ipv4();
    (wildcard || address.ip() == ip).then(|| Interface { address, wildcard, ..interface.clone() })
}

/// The local address that the route to `destination` leaves from. Connecting a UDP socket sends nothing.
fn route_to(mut destination: SocketAddr) -> Option<SocketAddr> {
    let any: IpAddr =
        if destination.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let socket = UdpSocket::bind((any, 0)).ok()?;
    destination.set_port(destination.port().max(1));
    socket.connect(destination).ok()?;
    Some((socket.local_addr().ok()?.ip(), 0).into())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn best(hints: Hints) -> Interface {
        matching(&hints).unwrap().remove(0)
    }

    #[test]
    fn a_source_picks_its_interface_and_keeps_its_port() {
        let found = best(Hints::new().source("127.0.0.9:4000"));
        assert_eq!((&*found.name, &*found.network), ("lo", "127.0.0.0/8"));
        assert_eq!(found.listen_address().to_string(), "127.0.0.9:4000");
    }

    #[test]
    fn a_destination_picks_the_route() {
        assert_eq!(best(Hints::new().destination("localhost")).address.to_string(), "127.0.0.1:0");
    }

    #[test]
    fn a_wildcard_listens_everywhere_and_advertises_one_address() {
        let found = best(Hints::new().source("0.0.0.0:4000"));
        assert_eq!(found.listen_address().to_string(), "0.0.0.0:4000");
        assert_eq!(found.advertise(found.listen_address()), found.address);
        assert!(!found.address.ip().is_unspecified());
    }

    #[test]
    fn a_foreign_source_is_named() {
        let error = matching(&Hints::new().source("203.0.113.7")).unwrap_err();
        assert_eq!(error.message(), "the source \"203.0.113.7\" is no address of this host");
    }
}
