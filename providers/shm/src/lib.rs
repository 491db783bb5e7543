//! ferrofab's provider for peers on the same host, over shared memory.

mod datagrams;
mod link;
mod loans;
mod mapping;
mod ring;
mod segment;
mod socket;
mod transport;
mod windows;

use ferrofab_core::settings::{Setting, Settings};
use ferrofab_core::{Address, Capabilities, Error, ErrorKind, Hints, Info, Provider, Result};
use ferrofab_engine::Profile;
use ferrofab_os::interfaces::{self, Interface};
// This and the profile are for auto, and are no public API.
#[doc(hidden)]
pub use transport::ShmTransport;

static SINGLE_COPY: Setting = Setting::new(
    "shm_single_copy",
    "yes",
    "Whether a receiver on this host may copy a long message from its sender's memory, with process_vm_readv.",
);
static WINDOW_BYTES: Setting = Setting::new(
    "shm_window_bytes",
    "1GiB",
    "How much of a domain's windows its peers on this host may map. The rest need their owner to progress.",
);

/// The provider's own settings, read and checked.
#[doc(hidden)]
#[derive(Clone, Copy, Debug)]
pub struct Options {
    single_copy: bool,
    window_bytes: usize,
}

impl Options {
    pub fn read(settings: &Settings) -> Result<Self> {
        Ok(Self { single_copy: settings.get(&SINGLE_COPY)?, window_bytes: settings.get(&WINDOW_BYTES)? })
    }
}

/// The shm provider.
#[derive(Clone, Copy, Debug, Default)]
pub struct Shm;

impl Shm {
    /// What the engine needs to know.
    #[doc(hidden)]
    pub fn profile(options: Options) -> Profile {
        let mut profile = Profile::default();
        profile.capabilities.set(Capabilities::LOCAL_ONE_SIDED, options.window_bytes > 0);
        profile.eager_limit = transport::EAGER_LIMIT;
        profile.max_packet = datagrams::MAX_PACKET;
        profile.thresholds = vec![ring::INLINE - ferrofab_engine::FRAME_HEADER, ring::PIECE, ring::USUAL];
        profile
    }

    /// Whether this process could make the memory of a link.
    #[doc(hidden)]
    pub fn try_memory() -> std::io::Result<()> {
        segment::Segment::create().map(drop)
    }
}

/// The address that endpoints are named by. No packet is sent to it, so loopback need not even be up.
fn home(hints: &Hints) -> Result<Interface> {
    if let Some(destination) = &hints.destination {
        let addresses = Address::resolve(destination)?;
        if !addresses.iter().filter_map(Address::socket).any(|socket| interfaces::is_local(socket.ip())) {
            let message =
                format!("the destination {destination:?} is another host, and shm reaches only this one");
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
    }
    if hints.source.is_none() && hints.destination.is_none() {
        return Ok(Interface::loopback());
    }
    Ok(interfaces::matching(hints)?.remove(0))
}

impl Provider for Shm {
    fn name(&self) -> &str {
        "shm"
    }

    fn settings(&self) -> Vec<&'static Setting> {
        [ferrofab_engine::settings(), vec![&SINGLE_COPY, &WINDOW_BYTES]].concat()
    }

    fn discover(&self, hints: &Hints) -> Result<Vec<Info>> {
        let home = home(hints)?;
        let address = home.listen_address().into();
        let options = Options::read(&hints.settings)?;
        let open = move || ShmTransport::new("shm", home.clone(), options);
        Ok(vec![ferrofab_engine::offer(
            "shm",
            "shm",
            address,
            Self::profile(options),
            &hints.settings,
            open,
        )?])
    }
}
