//! A port that links can be made on.

use ferrofab_core::{Capabilities, Result};
use ferrofab_engine::{Medium, Profile, Rail};
use ferrofab_os::interfaces::Interface;

use crate::VerbsTransport;
use crate::settings::{Config, Setup};
use crate::sys::device::{Limits, Port};

/// Beyond this, a read by the receiver's device is quicker than two copies.
pub(crate) const EAGER_LIMIT: usize = 16 << 10;

/// An active port of an RDMA device, at one IP address, with the settings that were in force.
#[derive(Clone, Debug)]
pub struct Device {
    pub(crate) name: String,
    pub(crate) interface: Interface,
    pub(crate) port: u8,
    /// The port as discovery found it.
    pub(crate) state: Port,
    /// For links that are set up over TCP. `rdma_cm` picks its own, from the address.
    pub(crate) gid: [u8; 16],
    pub(crate) gid_index: u8,
    pub(crate) partition_index: u16,
    /// Its port has no IP address.
    pub(crate) bare: bool,
    pub(crate) limits: Limits,
    pub(crate) config: Config,
}

impl Device {
    /// The RDMA device, such as `mlx5_0`.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The network interface and the address that peers dial.
    pub fn interface(&self) -> &Interface {
        &self.interface
    }

    /// Whether `other` is this port, at any address.
    pub fn is_same_port(&self, other: &Self) -> bool {
        (&self.name, self.port) == (&other.name, other.port)
    }

    /// Whether its links are set up over TCP, and not through `rdma_cm`.
    pub fn connects_over_tcp(&self) -> bool {
        self.config.setup == Setup::Tcp
    }

    /// Whether the settings ask for that.
    pub fn is_told_to_connect_over_tcp(&self) -> bool {
        self.config.setup == Setup::Tcp && !self.bare
    }

    /// Leaves most of `connect_timeout` to another way of reaching the peer.
    pub fn shorten_dials(&mut self) {
        self.config.timeouts.connect /= 3;
    }

    /// Whether its listeners' ports are TCP's own.
    pub fn is_iwarp(&self) -> bool {
        self.limits.iwarp
    }

    /// Whether a forked child lacks registered pages, as before Linux 5.12.
    pub fn hides_pages_from_forks(&self) -> bool {
        crate::sys::prepare_for_forks()
    }

    pub(crate) fn shares_receives(&self) -> bool {
        self.limits.receive_depth > 0
    }

    /// What holds for every link on it.
    pub fn profile(&self) -> Profile {
        let mut profile = Profile::default();
        profile.capabilities = Capabilities::LOCAL_COMM | Capabilities::REMOTE_COMM | Capabilities::ONE_SIDED;
        profile.eager_limit = EAGER_LIMIT;
        profile.thresholds = vec![self.config.inline_size, self.config.buffer_size];
        profile.max_packet = crate::datagrams::max_packet(self);
        profile.device_atomics = self.limits.atomics;
        profile.bad_access_breaks_link = true;
        profile
    }

    /// Whether `name` is its device, alone or with its port, as in `mlx5_0:1`.
    pub fn is_named(&self, name: &str) -> bool {
        let (device, port) =
            name.split_once([':', '/']).map_or((name, None), |(device, port)| (device, Some(port)));
        self.name.eq_ignore_ascii_case(device) && port.is_none_or(|port| port.parse() == Ok(self.port))
    }

    /// This port as a rail.
    pub fn rail(&self) -> Rail {
        let medium = if self.connects_over_tcp() { Medium::VerbsOverTcp } else { Medium::Verbs };
        let (device, name) = (self.clone(), format!("{}:{}", self.name, self.port));
        let mut rail = Rail::new(&name, medium, &self.interface.address.into(), move || device.open());
        rail.interface = Some(self.interface.clone());
        rail
    }

    /// A new transport. It locks no memory until its first link or registration.
    pub fn open(&self) -> Result<VerbsTransport> {
        VerbsTransport::new(self.clone())
    }
}
