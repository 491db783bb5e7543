//! ferrofab's provider for TCP, over IPv4 and IPv6.

mod connection;
mod liveness;
mod parting;
mod transport;
mod udp;

use ferrofab_core::settings::Setting;
use ferrofab_core::{Capabilities, Error, ErrorKind, Hints, Info, Provider, Result};
use ferrofab_engine::{Medium, Profile, Rail, Timeouts, rail_names};
use ferrofab_os::interfaces::{self, Interface};
#[doc(hidden)]
pub use transport::TcpTransport;

static INTERFACE: Setting = Setting::new("tcp_interface", "", "The network interface to use, such as eth0.");
static SOCKET_BUFFER: Setting = Setting::new(
    "tcp_socket_buffer",
    "",
    "Each socket's send and receive buffer. Unset, the kernel tunes them.",
);

static TYPE_OF_SERVICE: Setting =
    Setting::new("tcp_type_of_service", "", "The IP type of service or traffic class, from 0 to 255.");

static CONNECTIONS: Setting = Setting::new(
    "tcp_connections",
    "1",
    "The connections that each link has on each interface, for networks that limit a single flow.",
);
const MAX_CONNECTIONS: usize = 32;

/// The tcp provider.
#[derive(Clone, Copy, Debug, Default)]
pub struct Tcp;

/// An address of an interface, with the settings to use it by. auto builds on this, which is no public API.
#[doc(hidden)]
#[derive(Clone, Debug)]
pub struct Device {
    interface: Interface,
    /// Whether connections must leave from the interface's address, and not wherever the route says.
    pinned: bool,
    socket_buffer: Option<usize>,
    type_of_service: Option<u8>,
    timeouts: Timeouts,
    connections: usize,
}

fn is_named(interface: &Interface, name: &str) -> bool {
    interface.name.eq_ignore_ascii_case(name) || name.parse() == Ok(interface.address.ip())
}

impl Tcp {
    /// The devices for the source, destination and settings in `hints`, best first.
    #[doc(hidden)]
    pub fn devices(hints: &Hints) -> Result<Vec<Device>> {
        let socket_buffer = hints.settings.get_optional_within(&SOCKET_BUFFER, 1, i32::MAX as usize)?;
        let type_of_service = hints.settings.get(&TYPE_OF_SERVICE)?;
        let timeouts = Timeouts::read(&hints.settings)?;
        let wanted: Option<String> = hints.settings.get(&INTERFACE)?;
        let connections = hints.settings.get_within(&CONNECTIONS, 1, MAX_CONNECTIONS)?;
        let mut found = interfaces::matching(hints)?;
        // The address that peers insert is on the first rail, unless something else chooses.
        let rails = rail_names(&hints.settings)?;
        found.sort_by_key(|interface| {
            rails.iter().position(|name| is_named(interface, name)).unwrap_or(usize::MAX)
        });
        if let Some(wanted) = wanted.as_ref().filter(|_| hints.device.is_none()) {
            let mut names: Vec<String> = found.iter().map(|interface| interface.name.clone()).collect();
            names.dedup();
            found.retain(|interface| interface.name.eq_ignore_ascii_case(wanted));
            if found.is_empty() {
                let message = format!(
                    "the setting tcp_interface names {wanted:?}, but only {} would do",
                    names.join(", ")
                );
                return Err(Error::new(ErrorKind::Unsupported, message));
            }
        }
        let chosen = wanted.is_some() || hints.device.is_some() || hints.source.is_some();
        let device = |interface: Interface| Device {
            pinned: chosen && !interface.wildcard,
            interface,
            socket_buffer,
            type_of_service,
            timeouts,
            connections,
        };
        Ok(found.into_iter().map(device).collect())
    }
}

impl Device {
    /// The interface and its address.
    pub fn interface(&self) -> &Interface {
        &self.interface
    }

    /// Whether the hints or the settings name it.
    pub fn is_pinned(&self) -> bool {
        self.pinned
    }

    /// What the engine needs to know.
    pub fn profile(&self) -> Profile {
        let mut profile = Profile::default();
        profile.capabilities = Capabilities::LOCAL_COMM | Capabilities::REMOTE_COMM;
        profile.eager_limit = transport::EAGER_LIMIT;
        profile.max_packet = udp::MAX_PACKET;
        profile.thresholds = vec![
            connection::DIRECT_READ,
            connection::DIRECT_WRITE,
            connection::DIRECT_WRITE_IN_BURST,
            connection::STAGE_LIMIT,
        ];
        profile
    }

    /// This device as a rail.
    pub fn rail(&self) -> Rail {
        let (device, address) = (self.clone(), self.interface.listen_address().into());
        let mut rail = Rail::new(&self.interface.name, Medium::Tcp, &address, move || device.open());
        rail.interface = Some(self.interface.clone());
        rail.connections = self.connections;
        rail
    }

    /// The interface or the address of this host that `name` names, as a rail with these settings.
    pub fn rail_at(&self, name: &str) -> Result<Rail> {
        let all = interfaces::matching(&Hints::new())?;
        let mut found = match name.parse::<std::net::IpAddr>() {
            Ok(_) => interfaces::matching(&Hints::new().source(name)).unwrap_or_default(),
            Err(_) => all.iter().filter(|interface| is_named(interface, name)).cloned().collect(),
        };
        found.sort_by_key(|interface| interface.address.is_ipv4() != self.interface.address.is_ipv4());
        let Some(interface) = found.into_iter().next() else {
            let mut names = Vec::from_iter(all.into_iter().map(|interface| interface.name));
            names.sort_unstable();
            names.dedup();
            let message = format!(
                "the setting rails names {name:?}, but the interfaces that are up are {}",
                names.join(", ")
            );
            return Err(Error::new(ErrorKind::Unsupported, message));
        };
        Ok(Self { interface, pinned: true, ..self.clone() }.rail())
    }

    /// A transport with no links.
    pub fn open(&self) -> Result<TcpTransport> {
        TcpTransport::new(self.clone())
    }
}

impl Provider for Tcp {
    fn name(&self) -> &str {
        "tcp"
    }

    fn settings(&self) -> Vec<&'static Setting> {
        [ferrofab_engine::settings(), vec![&INTERFACE, &SOCKET_BUFFER, &TYPE_OF_SERVICE, &CONNECTIONS]]
            .concat()
    }

    fn discover(&self, hints: &Hints) -> Result<Vec<Info>> {
        let offer = |device: Device| {
            let (interface, profile) = (device.interface.clone(), device.profile());
            let named = rail_names(&hints.settings)?;
            let mut rails = named.iter().map(|name| device.rail_at(name)).collect::<Result<Vec<_>>>()?;
            rails.extend(named.is_empty().then(|| device.rail()));
            let place = ("tcp", &*interface.name, interface.listen_address().into());
            let mut info =
                ferrofab_engine::offer_with_rails(place, profile, &hints.settings, rails, move || {
                    device.open()
                })?;
            info.fabric = interface.network;
            Ok(info)
        };
        Self::devices(hints)?.into_iter().map(offer).collect()
    }
}
