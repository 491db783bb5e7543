//! The host's IP addresses, and which of them fit the hints.

use std::cmp::Reverse;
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

    /// Whether `ip` is in its [`network`](Self::network).
    #[doc(hidden)]
    pub fn is_on_network(&self, ip: std::net::IpAddr) -> bool {
        use std::net::IpAddr::{V4, V6};
        let shared = match (self.address.ip(), ip) {
            (V4(own), V4(other)) => (own.to_bits() ^ other.to_bits()).leading_zeros(),
            (V6(own), V6(other)) => (own.to_bits() ^ other.to_bits()).leading_zeros(),
            _ => return false,
        };
        self.network.rsplit('/').next().and_then(|bits| bits.parse().ok()).is_some_and(|bits| shared >= bits)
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

    /// `address` as this host must write it. The scope id of a link-local one may be missing, or be an index of its
    /// owner's host, so it becomes this interface's. An interface that was not `chosen` by the user, and is at a routable
    /// address, says little about the link. It gives way to any that the scope id can name.
    #[doc(hidden)]
    pub fn scoped(&self, mut address: SocketAddr, chosen: bool) -> SocketAddr {
        if let SocketAddr::V6(v6) = &mut address
            && v6.ip().is_unicast_link_local()
            && let Some(scope) = self.scope_for(*v6, chosen, &all().unwrap_or_default())
        {
            v6.set_scope_id(scope);
        }
        address
    }

    fn scope_for(&self, wanted: SocketAddrV6, chosen: bool, host: &[Self]) -> Option<u32> {
        let presumed = chosen || self.scope().is_some();
        let best = host.iter().filter(|each| each.scope().is_some()).min_by_key(|each| {
            let named = each.scope() == Some(wanted.scope_id());
            let local = each.address.ip() == *wanted.ip() && (named || wanted.scope_id() == 0);
            let own = each.name == self.name;
            Reverse((local, own && presumed, named, own))
        });
        best?.scope()
    }

    fn scope(&self) -> Option<u32> {
        scope_of(self.address)
    }
}

fn scope_of(address: SocketAddr) -> Option<u32> {
    match address {
        SocketAddr::V6(v6) if v6.scope_id() != 0 => Some(v6.scope_id()),
        _ => None,
    }
}

/// Whether it is named as container runtimes and hypervisors name a network that ends at this host.
fn is_host_only(interface: &if_addrs::Interface) -> bool {
    let name = &interface.name;
    let is_docker_id = |id: &str| id.len() == 12 && id.bytes().all(|digit| digit.is_ascii_hexdigit());
    ["docker", "podman", "cni", "virbr", "lxcbr", "lxdbr"].iter().any(|prefix| name.starts_with(prefix))
        || name.strip_prefix("br-").is_some_and(is_docker_id)
        || name.starts_with("veth") && interface.is_link_local()
}

/// Every address of a working interface, best first: routable, link-local, host-only and loopback. Among the same kind,
/// those of a default route's interface come first, and then IPv4 before IPv6.
fn all() -> Result<Vec<Interface>> {
    let mut found =
        if_addrs::get_if_addrs().map_err(|error| Error::os("listing network interfaces", error))?;
    found.retain(|each| each.is_oper_up() || each.is_loopback());
    let defaults = crate::routes::default_interfaces();
    found.sort_by_cached_key(|each| {
        let route = defaults.iter().position(|name| *name == each.name);
        let host_only = route.is_none() && is_host_only(each);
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
            // A link-local one's scope id may be missing, or mean nothing here.
            let route = |to| route_to(Interface::loopback().scoped(to, false));
            let routes = sockets(destination)?.into_iter().filter_map(route).collect();
            (routes, format!("this host has no route to the destination {destination:?}"))
        }
        (None, None) if interfaces.is_empty() => (Vec::new(), "no network interface is up".to_owned()),
        (None, None) => return Ok(interfaces),
    };
    let fitting_one = |wanted: SocketAddr| {
        let mut found = Vec::from_iter(interfaces.iter().filter_map(|each| fit(each, wanted)));
        // The VLANs of one device all have the same link-local address.
        found.sort_by_key(|each| scope_of(wanted).is_some_and(|scope| each.scope() != Some(scope)));
        found
    };
    let fitting: Vec<Interface> = wanted.into_iter().flat_map(fitting_one).collect();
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
    let mut local = socket.local_addr().ok()?;
    local.set_port(0);
    Some(local)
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
    fn a_link_local_address_gets_a_scope_of_this_host() {
        let host = [("eth1", "[2001:db8::1]:0"), ("eth0", "[fe80::a%2]:0"), ("eth1", "[fe80::b%3]:0")].map(
            |(name, address)| Interface {
                name: name.into(),
                address: address.parse().unwrap(),
                ..Interface::loopback()
            },
        );
        let [routable, link_local, _] = &host;
        for (own, chosen, address, scope) in [
            (link_local, false, "[fe80::1%9]:1", 2),
            (link_local, false, "[fe80::1%3]:1", 2),
            (link_local, false, "[fe80::b%3]:1", 3),
            (link_local, false, "[fe80::b]:1", 3),
            (routable, false, "[fe80::1%2]:1", 2),
            (routable, true, "[fe80::1%2]:1", 3),
            (routable, false, "[fe80::1%9]:1", 3),
            (&Interface::loopback(), true, "[fe80::1]:1", 2),
        ] {
            let found = own.scope_for(address.parse().unwrap(), chosen, &host);
            assert_eq!(found, Some(scope), "{address} from {}, chosen: {chosen}", own.address);
        }
    }

    #[test]
    fn a_foreign_source_is_named() {
        let error = matching(&Hints::new().source("203.0.113.7")).unwrap_err();
        assert_eq!(error.message(), "the source \"203.0.113.7\" is no address of this host");
    }
}
