//! What ferrofab's engine and providers need from Linux: waiting, time, a lock and the local addresses.

mod acceptors;
mod bell;
pub mod clock;
mod copy;
mod inherit;
pub mod interfaces;
mod lock;
mod pace;
mod poller;
mod table;
mod waiting;
#[cfg(feature = "tokio")]
mod watch;

pub use acceptors::Acceptors;
pub use bell::{Bell, sleep};
pub use copy::{SHORT, copy};
pub use inherit::inherited_socket;
pub use lock::{BiasGuard, BiasedLock, Guard};
pub use pace::Pace;
pub use poller::{Interest, Poller, Ready};
pub use table::Table;
pub use waiting::{Source, Sources, Waiters};
#[cfg(feature = "tokio")]
pub use watch::Watch;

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
