//! What ferrofab's providers need from Linux: polling, listening, time and the local addresses.

mod acceptors;
mod alarm;
mod bell;
pub mod clock;
mod copy;
mod deferred;
mod descriptors;
mod exit;
mod fork;
mod inherit;
pub mod interfaces;
mod lock;
mod named_file;
mod naps;
mod pace;
mod pages;
mod pmix;
mod poller;
mod routes;
mod signals;
mod table;
mod thread;
mod waiting;
mod warning;
#[cfg(feature = "tokio")]
mod watch;

pub use acceptors::Acceptors;
pub use bell::{Bell, sleep};
pub use poller::{Interest, Poller, Ready};
pub use signals::interruptible;
pub use table::Table;

/// For ferrofab's own crates, which depend on this one's exact version. It may change in any release.
#[doc(hidden)]
pub mod internal {
    pub use crate::alarm::Alarm;
    pub use crate::copy::{SHORT, copy};
    pub use crate::deferred::{after_unlock, run_deferred};
    pub use crate::descriptors::is_short_of_descriptors;
    pub use crate::exit::AtExit;
    pub use crate::fork::CloseOnFork;
    pub use crate::inherit::inherited_socket;
    pub use crate::lock::{BiasGuard, BiasedLock, Guard};
    pub use crate::named_file::NamedFile;
    pub use crate::naps::Naps;
    pub use crate::pace::Pace;
    pub use crate::pages::release_pages;
    pub use crate::pmix::{PmixClient, PmixLibrary};
    pub use crate::thread::spawn_deaf;
    pub use crate::waiting::{Source, Sources, Waiters};
    pub use crate::warning::warn_once;
    #[cfg(feature = "tokio")]
    pub use crate::watch::Watch;
}

/// Bytes from the kernel's random source.
pub fn random<const N: usize>() -> std::io::Result<[u8; N]> {
    let mut bytes = [0; N];
    let mut filled = 0;
    while filled < N {
        let flags = rustix::rand::GetRandomFlags::empty();
        filled += rustix::io::retry_on_intr(|| rustix::rand::getrandom(&mut bytes[filled..], flags))?;
    }
    Ok(bytes)
}
