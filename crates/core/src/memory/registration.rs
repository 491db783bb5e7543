//! A range of memory that a device knows.

use std::fmt;

type Release = Box<dyn FnOnce() -> bool + Send + Sync>;

/// A range of memory that a device can reach, from [`Domain::register`](crate::Domain::register).
///
/// Dropping it deregisters the range. The default value stands for a provider that needs no registration.
#[derive(Default)]
#[repr(align(8))]
pub struct Registration {
    issuer: u64,
    local_key: u64,
    remote_key: u64,
    release: Option<Release>,
}

impl Registration {
    /// For providers: the remote key of a registration that gives peers no right.
    pub const NO_KEY: u64 = u64::MAX;

    /// For providers. `issuer` is not zero, and tells apart every protection domain of the process.
    /// `release` deregisters, and returns whether the device has let go. It must not call into a domain.
    ///
    /// # Safety
    ///
    /// The caller is the provider that `issuer` stands for, and the keys hold until `release` is called.
    pub unsafe fn new(
        issuer: u64,
        local_key: u64,
        remote_key: u64,
        release: impl FnOnce() -> bool + Send + Sync + 'static,
    ) -> Self {
        Self { issuer, local_key, remote_key, release: Some(Box::new(release)) }
    }

    /// The protection domain in which the keys hold, or zero for none.
    pub fn issuer(&self) -> u64 {
        self.issuer
    }

    /// The key for local access.
    pub fn local_key(&self) -> u64 {
        self.local_key
    }

    /// The key for remote access.
    pub fn remote_key(&self) -> u64 {
        self.remote_key
    }

    /// Deregisters. If this returns `false`, the device may still reach the range: never free it.
    #[must_use]
    pub fn release(mut self) -> bool {
        self.release.take().is_none_or(|release| release())
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        if let Some(release) = self.release.take() {
            release();
        }
    }
}

impl fmt::Debug for Registration {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Registration").field("issuer", &self.issuer).finish_non_exhaustive()
    }
}
