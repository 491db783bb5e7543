//! A simulated network for ferrofab: many hosts in one process, on a virtual clock, driven by a seed.
//!
//! Fabrics on it run the same engine as the real providers, so middleware can be tested against delays, tiny
//! queues, partitions, kills and restarts. While one thread drives a network, the same seed and the same
//! calls replay the same run.
//!
//! ```
//! use std::time::Duration;
//!
//! use ferrofab_core::{EndpointConfig, ErrorKind, Hints, SendOptions};
//! use ferrofab_sim::Network;
//!
//! let network = Network::new(7);
//! let (here, there) = (network.host(), network.host());
//! let domain = here.open(&Hints::new())?.domain()?;
//! let (peers, queue) = (domain.address_vector()?, domain.completion_queue()?);
//! let endpoint = domain.endpoint(&EndpointConfig::rdm(&peers, &queue))?;
//!
//! network.partition(&here, &there);
//! endpoint.send(b"hello".to_vec().into(), &SendOptions::to(peers.insert(&there.address(5000))?))?;
//!
//! // The wait skips the 30 seconds of connect_timeout.
//! let completion = queue.next(None)?.unwrap();
//! assert_eq!(completion.status.unwrap_err().kind(), ErrorKind::TimedOut);
//! assert_eq!(network.now(), Duration::from_secs(30));
//! # Ok::<(), ferrofab_core::Error>(())
//! ```

mod connection;
mod datagrams;
mod faults;
mod memory;
mod transport;
mod world;

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use ferrofab_core::settings::Setting;
use ferrofab_core::{Address, Capabilities, Error, ErrorKind, Fabric, Hints, Info, Provider, Result};
use ferrofab_engine::{Medium, Profile, Rail, Timeouts, rail_names};
use transport::SimTransport;
use world::Shared;

/// How a network behaves when nothing is wrong with it. Start from the default, and change what differs.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Conditions {
    /// The longest that a packet travels. The default is 50 µs.
    pub max_delay: Duration,
    /// The bytes that a link has room for in each direction, on their way or unread. The default is 256 KiB,
    /// and less than 64 counts as 64.
    pub queue: usize,
    /// The share of datagrams that are lost, from 0 to 1. The default is none.
    pub datagram_loss: f64,
    /// The bytes that a sender may hold back until it next progresses. The default is 16 KiB.
    pub hold_back: usize,
    /// Whether a link now and then takes less than it has room for. By default it does not.
    pub stumbles: bool,
    one_sided: bool,
    /// Whether the clock follows real time, which a program with several threads needs. Such a run cannot be
    /// replayed. By default it does not.
    pub real_time: bool,
}

impl Conditions {
    /// Gives hosts devices that read and write each other's memory. By default they have none.
    ///
    /// They do word atomics too. A link holds 4 such operations, one in 8 on unregistered memory falls back to frames, a
    /// refused one breaks its link, and a close loses what is in flight.
    ///
    /// # Safety
    ///
    /// A device copies on whichever thread moves the network, and takes no lock of the memory's owner. So either one
    /// thread drives the network, or no thread touches the bytes of a one-sided window while a peer does. And peers
    /// reach memory only by the descriptors of windows.
    #[must_use]
    pub unsafe fn with_devices(self) -> Self {
        Self { one_sided: true, ..self }
    }
}

impl Default for Conditions {
    fn default() -> Self {
        let max_delay = Duration::from_micros(50);
        Self {
            max_delay,
            queue: 256 << 10,
            hold_back: 16 << 10,
            stumbles: false,
            datagram_loss: 0.0,
            one_sided: false,
            real_time: false,
        }
    }
}

/// A network of simulated hosts, and its clock. A clone is the same network.
///
/// The clock moves in [`advance`](Self::advance), and whenever a wait or a `close` would sleep. Reading a
/// queue does not move it.
#[derive(Clone)]
pub struct Network(Shared);

impl Network {
    /// A network with no hosts, under the default conditions.
    pub fn new(seed: u64) -> Self {
        Self::with(seed, Conditions::default())
    }

    /// A network with no hosts.
    pub fn with(seed: u64, conditions: Conditions) -> Self {
        Self(Shared::new(seed, conditions))
    }

    /// Adds a host. The first is 10.0.0.1, the next 10.0.0.2, and so on.
    pub fn host(&self) -> Host {
        Host { world: self.0.clone(), ip: self.0.enter(|world| world.add_host()) }
    }

    /// The time since the network was made.
    pub fn now(&self) -> Duration {
        self.0.enter(|world| world.now)
    }

    /// Moves the clock on. Packets arrive and links time out, but no domain progresses.
    pub fn advance(&self, time: Duration) {
        self.0.enter(|world| world.advance(time));
    }

    /// Whether no packet is moving, and no host that is running has any news to poll for. If it is still quiet
    /// after each domain has progressed, only a new call or a deadline can make anything happen.
    pub fn is_quiet(&self) -> bool {
        self.0.enter(|world| world.is_quiet())
    }

    /// Stops all packets between two hosts. Their links fail unless it heals within `peer_timeout`.
    pub fn partition(&self, one: &Host, other: &Host) {
        self.0.enter(|world| world.partition(one.ip, other.ip));
    }

    /// Ends a partition. The links that have not timed out go on, with nothing lost.
    pub fn heal(&self, one: &Host, other: &Host) {
        self.0.enter(|world| world.heal(one.ip, other.ip));
    }
}

/// A machine on a [`Network`], and the [`Provider`] of its fabrics. A clone is the same host.
#[derive(Clone)]
pub struct Host {
    world: Shared,
    ip: Ipv4Addr,
}

impl Host {
    /// The address of one of its ports, for an endpoint to listen at or a peer to insert.
    pub fn address(&self, port: u16) -> Address {
        SocketAddr::from((self.ip, port)).into()
    }

    /// Opens a fabric, with the settings in `hints`.
    pub fn open(&self, hints: &Hints) -> Result<Arc<dyn Fabric>> {
        hints.ask(self)?.remove(0).open()
    }

    /// Kills its programs. Peers see their links break, and its ports are free at once.
    ///
    /// The domains and listeners that it had are cut off for good, and can be dropped at any time. To restart
    /// the program, open new ones.
    pub fn kill(&self) {
        self.world.enter(|world| world.kill(self.ip, true));
    }

    /// As [`kill`](Self::kill), but as if the power had failed: a peer finds out only when it next sends, or
    /// after `peer_timeout`.
    pub fn crash(&self) {
        self.world.enter(|world| world.kill(self.ip, false));
    }

    /// Stops its programs from reading and writing their links. Its kernel and its device still answer, so
    /// no peer takes this for a failure.
    pub fn pause(&self) {
        self.world.enter(|world| world.pause(self.ip, true));
    }

    /// Ends a pause.
    pub fn resume(&self) {
        self.world.enter(|world| world.pause(self.ip, false));
    }

    /// Resets the connections on one of its cables, and what is on its way is lost. Cable 0 is `sim0`, by which links are
    /// made, and the setting `rails` can name `sim0`, `sim1` and so on. A peer may find out only when it next sends.
    pub fn reset(&self, cable: u8) {
        self.world.enter(|world| world.reset(self.ip, cable));
    }

    /// Has one of its cables drop everything, as a [partition](Network::partition) does.
    pub fn unplug(&self, cable: u8) {
        self.world.enter(|world| world.plug(self.ip, cable, false));
    }

    /// Has a cable carry packets again.
    pub fn plug(&self, cable: u8) {
        self.world.enter(|world| world.plug(self.ip, cable, true));
    }

    /// Where endpoints listen, given the source in the hints. No name is looked up.
    fn source(&self, hints: &Hints) -> Result<Address> {
        let Some(text) = hints.source.as_deref().map(str::trim) else { return Ok(self.address(0)) };
        match text.parse::<SocketAddr>().or_else(|_| text.parse().map(|ip| SocketAddr::new(ip, 0))) {
            Ok(source) if source.ip() == self.ip || source.ip().is_unspecified() => {
                Ok(self.address(source.port()))
            }
            _ => Err(Error::new(
                ErrorKind::Unsupported,
                format!("the source {text:?} is not this simulated host, which is {}", self.ip),
            )),
        }
    }
}

impl Provider for Host {
    fn name(&self) -> &str {
        "sim"
    }

    fn settings(&self) -> Vec<&'static Setting> {
        ferrofab_engine::settings()
    }

    fn discover(&self, hints: &Hints) -> Result<Vec<Info>> {
        let conditions = self.world.enter(|world| world.conditions.clone());
        let mut profile = Profile::default();
        profile.capabilities = Capabilities::LOCAL_COMM | Capabilities::REMOTE_COMM;
        profile.capabilities.set(Capabilities::ONE_SIDED, conditions.one_sided);
        profile.bad_access_breaks_link = conditions.one_sided;
        profile.device_atomics = conditions.one_sided;
        profile.max_packet = datagrams::MAX_PACKET;
        profile.thresholds = vec![conditions.queue];
        let (timeouts, address) = (Timeouts::read(&hints.settings)?, self.source(hints)?);
        let on_cable = |cable: u8| {
            let Self { world, ip } = self.clone();
            move || SimTransport::open(&world, (ip, cable), timeouts)
        };
        let rail = |name: &String| match name.to_ascii_lowercase().strip_prefix("sim").map(str::parse) {
            Some(Ok(cable)) => Ok(Rail::new(name, Medium::Own, &address, on_cable(cable))),
            _ => Err(Error::new(
                ErrorKind::Unsupported,
                format!("the rail {name:?} is none of sim0 to sim255"),
            )),
        };
        let mut names = rail_names(&hints.settings)?;
        names.extend(names.is_empty().then(|| "sim0".into()));
        let rails = names.iter().map(rail).collect::<Result<_>>()?;
        let place = ("sim", "sim0", address);
        let mut info =
            ferrofab_engine::offer_with_rails(place, profile, &hints.settings, rails, on_cable(0))?;
        info.fabric = "10.0.0.0/8".into();
        Ok(vec![info])
    }
}
