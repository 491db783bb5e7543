//! What a program asks for, and what a provider offers.

use std::fmt;
use std::sync::Arc;

use crate::settings::{Setting, Settings};
use crate::{Address, EndpointType, Error, ErrorKind, Fabric, Result, setters};

bitflags::bitflags! {
    /// What a provider can do.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
    pub struct Capabilities: u64 {
        /// Untagged messages.
        const MSG = 1;
        /// Tagged messages, with peek, claim and discard.
        const TAGGED = 1 << 1;
        /// RMA read and write.
        const RMA = 1 << 2;
        /// Remote atomic operations.
        const ATOMIC = 1 << 3;
        /// Receives that name their sender.
        const DIRECTED_RECV = 1 << 4;
        /// Multi-receive buffers.
        const MULTI_RECV = 1 << 5;
        /// The sender in a receive's completion.
        const SOURCE = 1 << 6;
        /// Remote completion data.
        const REMOTE_DATA = 1 << 7;
        /// Counters of local operations.
        const COUNTERS = 1 << 8;
        /// Counters of peers' operations.
        const RMA_EVENT = 1 << 9;
        /// Fenced operations.
        const FENCE = 1 << 10;
        /// Shared transmit contexts.
        const SHARED_TRANSMIT = 1 << 11;
        /// Shared receive contexts.
        const SHARED_RECEIVE = 1 << 12;
        /// A descriptor to wait on.
        const WAIT_DESCRIPTOR = 1 << 13;
        /// A progress thread.
        const AUTO_PROGRESS = 1 << 14;
        /// Peers on this host.
        const LOCAL_COMM = 1 << 15;
        /// Peers on other hosts.
        const REMOTE_COMM = 1 << 16;
        /// RMA that completes while the target sleeps.
        const ONE_SIDED = 1 << 17;
        /// Whatever follows a write or an atomic operation towards one peer sees its effect.
        const RMA_ORDER = 1 << 18;
        /// Sends that complete when they are [matched](crate::CompletionLevel::Matched).
        const MATCH_COMPLETE = 1 << 19;
        /// Windows with the caller's own key.
        const WINDOW_KEYS = 1 << 20;
        /// A bad access to an engine-served window, or its closing, fails that operation alone and says why.
        const ACCESS_CHECKS = 1 << 21;
        /// When a peer is absent, lost or restarted, what depends on it fails in time and names it.
        const FAILURE_DETECTION = 1 << 22;
        /// A flood slows its sender towards that peer only, and memory stays bounded.
        const FLOW_CONTROL = 1 << 23;
        /// Admission by job key.
        const JOB_KEY = 1 << 24;
        /// A post's `timeout`, [`abort`](crate::Endpoint::abort), and cancelling what is under way.
        const GIVING_UP = 1 << 25;
        /// [`Completion::sender`](crate::Completion::sender), and [`Event::PeerGone`](crate::Event::PeerGone).
        const PEER_EVENTS = 1 << 26;
        /// Reads, writes and word atomics between the processes of a host complete while the target sleeps, on a window
        /// that was made from a `Vec` or is an [`AtomicWindow`](crate::AtomicWindow).
        const LOCAL_ONE_SIDED = 1 << 27;
        /// Operations that [start when a counter says](crate::Endpoint::trigger).
        const TRIGGERS = 1 << 28;
        /// [Address vectors](crate::Domain::shared_address_vector) that the processes of a host share.
        const SHARED_VECTORS = 1 << 29;
        /// A [descriptor](crate::Counter::descriptor) to wait on a counter by.
        const COUNTER_DESCRIPTOR = 1 << 30;
        /// [`ScalableEndpoint`](crate::ScalableEndpoint).
        const SCALABLE = 1 << 31;
        /// [Views](crate::Memory::with_layout) of any number of blocks, and a [stride](crate::RmaOptions::stride()) at the
        /// target of a read or a write.
        const STRIDED = 1 << 32;
    }
}

/// A provider's limits and habits, under the settings in force.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Attributes {
    /// The longest message or RMA operation.
    pub max_message: usize,
    /// The longest message of a datagram endpoint, or zero if there are none.
    pub max_datagram: usize,
    /// The longest inject.
    pub max_inject: usize,
    /// The longest message that can travel before its receive is posted. Longer ones go by rendezvous.
    pub max_eager: usize,
    /// The most operand bytes in one atomic operation.
    pub max_atomic: usize,
    /// The most parts in a scatter or gather list.
    pub max_parts: usize,
    /// The most private data in `connect`, `accept` or `reject`.
    pub max_private_data: usize,
    /// The operations that an endpoint's own transmit context holds at once. Those that wait to leave for one
    /// peer take at most half of what the others leave.
    pub transmit_depth: usize,
    /// The receives that one receive context holds at once.
    pub receive_depth: usize,
    /// Other sizes at which the protocol or the transport changes its ways, for tests to aim at.
    pub thresholds: Vec<usize>,
    /// Whether the link breaks when the device finds a bad key, right or range in a one-sided window.
    pub bad_access_breaks_link: bool,
    /// Whether a device serves windows, to all peers or to those that it reaches.
    #[doc(hidden)]
    pub device_windows: bool,
}

/// What a program needs: `Hints::new().capabilities(Capabilities::TAGGED)`. Unset fields fit anything.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Hints {
    /// The provider's name, in any case. Without one, `FERROFAB_PROVIDER` decides if it is set.
    pub provider: Option<String>,
    /// The endpoint type.
    pub endpoint_type: Option<EndpointType>,
    /// Capabilities that must all be there.
    pub capabilities: Capabilities,
    /// The local address to use: `host`, `host:port` or `[v6]:port`.
    pub source: Option<String>,
    /// A host to reach. The local address is then the one that the route to it leaves from.
    pub destination: Option<String>,
    /// The network interface or RDMA device.
    pub device: Option<String>,
    /// The network, as [`Info::fabric`] names it.
    pub fabric: Option<String>,
    /// Settings that win over the environment.
    pub settings: Settings,
}

impl Hints {
    /// Hints that fit anything.
    pub fn new() -> Self {
        Self::default()
    }

    setters! {
        /// Asks for a provider.
        provider(name: impl Into<String>) => provider = Some(name.into());
        /// Asks for an endpoint type.
        endpoint_type(endpoint_type: EndpointType) => endpoint_type = Some(endpoint_type);
        /// Asks for a local address.
        source(address: impl Into<String>) => source = Some(address.into());
        /// Asks for a route to a host.
        destination(address: impl Into<String>) => destination = Some(address.into());
        /// Asks for an interface or a device.
        device(name: impl Into<String>) => device = Some(name.into());
        /// Asks for a network.
        fabric(name: impl Into<String>) => fabric = Some(name.into());
    }

    /// Asks for capabilities, as well as those asked for before.
    #[must_use]
    pub fn capabilities(mut self, capabilities: Capabilities) -> Self {
        self.capabilities |= capabilities;
        self
    }

    /// Sets a setting: `hints.set("eager_limit", "64k")`.
    #[must_use]
    pub fn set(mut self, name: &str, value: impl ToString) -> Self {
        self.settings.set(name, value);
        self
    }

    /// What `provider` offers that fits these hints, best first, or the hint that it refuses.
    pub fn ask(&self, provider: &dyn Provider) -> Result<Vec<Info>> {
        crate::spelling::check_job_key(&self.settings)?;
        let mut offers = provider.discover(self)?;
        let mut narrow = |hint: String, fits: &dyn Fn(&Info) -> bool, has: &dyn Fn(&Info) -> String| {
            let mut had: Vec<String> = offers.iter().map(has).collect();
            had.dedup();
            offers.retain(fits);
            let message = || format!("it has no {hint} (it has: {})", had.join(", "));
            if offers.is_empty() { Err(Error::new(ErrorKind::Unsupported, message())) } else { Ok(()) }
        };
        let same = |typed: &str, name: &str| typed.trim().eq_ignore_ascii_case(name);
        if let Some(device) = &self.device {
            narrow(format!("device {device:?}"), &|info| same(device, &info.device), &|info| {
                info.device.clone()
            })?;
        }
        if let Some(fabric) = &self.fabric {
            narrow(format!("fabric {fabric:?}"), &|info| same(fabric, &info.fabric), &|info| {
                info.fabric.clone()
            })?;
        }
        if let Some(wanted) = self.endpoint_type {
            let has = |info: &Info| format!("{:?}", info.endpoint_types);
            narrow(format!("{wanted} endpoints"), &|info| info.endpoint_types.contains(&wanted), &has)?;
        }
        for (name, wanted) in self.capabilities.iter_names() {
            let has = |info: &Info| info.capabilities.to_string();
            narrow(format!("capability {name}"), &|info| info.capabilities.contains(wanted), &has)?;
        }
        if offers.is_empty() {
            return Err(Error::new(ErrorKind::Unsupported, "it found no device"));
        }
        Ok(offers)
    }
}

type Opener = dyn Fn(&Info) -> Result<Arc<dyn Fabric>> + Send + Sync;

/// One way to reach a network: a provider, on a device, at an address.
#[derive(Clone)]
#[non_exhaustive]
pub struct Info {
    /// The provider's name, and after a colon that of any provider under it.
    pub provider: String,
    /// The network interface or RDMA device.
    pub device: String,
    /// The network, such as `10.0.0.0/24`.
    pub fabric: String,
    /// Where endpoints listen unless told otherwise. Port 0 gives each a free port.
    pub address: Address,
    /// The endpoint types.
    pub endpoint_types: Vec<EndpointType>,
    /// What it can do.
    pub capabilities: Capabilities,
    /// Its limits.
    pub attributes: Attributes,
    opener: Arc<Opener>,
}

impl Info {
    /// For providers: an offer with no capability yet, which `open` opens.
    pub fn new(
        provider: &str,
        device: &str,
        address: Address,
        open: impl Fn(&Info) -> Result<Arc<dyn Fabric>> + Send + Sync + 'static,
    ) -> Self {
        Self {
            provider: provider.to_owned(),
            device: device.to_owned(),
            fabric: provider.to_owned(),
            address,
            endpoint_types: Vec::new(),
            capabilities: Capabilities::empty(),
            attributes: Attributes::default(),
            opener: Arc::new(open),
        }
    }

    /// Opens the fabric.
    pub fn open(&self) -> Result<Arc<dyn Fabric>> {
        (self.opener)(self)
    }

    /// For providers: whether an endpoint of the fabric could have this address.
    pub fn check_reachable(&self, address: &Address) -> Result<()> {
        let why = match (address.socket(), self.address.socket()) {
            (Some(_), None) | (None, Some(_)) => "is another provider's kind of address",
            (Some(socket), _) if socket.port() == 0 => "has no port",
            (Some(socket), _) if socket.ip().is_unspecified() || socket.ip().is_multicast() => {
                "names no single host"
            }
            _ => return Ok(()),
        };
        Err(Error::new(ErrorKind::InvalidArgument, format!("{address} {why}")))
    }

    /// The address of `host:port` that the fabric can best reach.
    pub fn resolve(&self, name: &str) -> Result<Address> {
        let family = |address: &Address| address.socket().map(|socket| socket.is_ipv4());
        let best =
            Address::resolve(name)?.into_iter().min_by_key(|each| family(each) != family(&self.address));
        best.ok_or_else(|| Error::new(ErrorKind::Unreachable, format!("{name:?} has no address")))
    }
}

impl fmt::Debug for Info {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Info({} on {} at {})", self.provider, self.device, self.address)
    }
}

/// A source of fabrics. Ask one with [`Hints::ask`].
pub trait Provider: Send + Sync {
    /// Its name, in lower case.
    fn name(&self) -> &str;

    /// Whether a name that a person typed means this provider.
    fn answers_to(&self, name: &str) -> bool {
        name.trim().eq_ignore_ascii_case(self.name())
    }

    /// Every setting that it reads.
    fn settings(&self) -> Vec<&'static Setting>;

    /// Its offers for the source, destination and settings in `hints`, best first. [`Hints::ask`] applies
    /// the other hints.
    ///
    /// A bad setting is [`ErrorKind::InvalidArgument`], which ends discovery. Any other error says why this
    /// provider is of no use here and what to do about it, and discovery goes on to the next.
    fn discover(&self, hints: &Hints) -> Result<Vec<Info>>;

    /// What a user should know of those offers, such as why a faster path is not among them. `fabtest info` shows it.
    fn notes(&self, _hints: &Hints) -> Vec<String> {
        Vec::new()
    }
}
