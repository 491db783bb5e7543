//! How streams are made.

use std::time::Duration;

use ferrofab::{Fabric, Hints};

/// How to connect or listen: `Options::new().connect_timeout(Duration::from_secs(5))`.
#[derive(Clone, Debug)]
pub struct Options {
    pub(super) hints: Hints,
    buffers: Option<(usize, u32)>,
    pub(super) connect_timeout: Option<Duration>,
}

impl Default for Options {
    fn default() -> Self {
        Hints::new().into()
    }
}

/// Options with a provider, a job key or other settings.
impl From<Hints> for Options {
    fn from(hints: Hints) -> Self {
        Self { hints, buffers: None, connect_timeout: None }
    }
}

impl Options {
    /// The best provider, with default settings.
    pub fn new() -> Self {
        Self::default()
    }

    /// The local address that connections leave from: `host` or `host:port`.
    #[must_use]
    pub fn bind(self, address: impl Into<String>) -> Self {
        Self { hints: self.hints.source(address), ..self }
    }

    /// The IP type of service, on tcp and on verbs.
    #[must_use]
    pub fn type_of_service(self, class: u8) -> Self {
        Self {
            hints: self.hints.set("tcp_type_of_service", class).set("verbs_type_of_service", class),
            ..self
        }
    }

    /// The registered buffers that a stream has in each direction. The default is 4 of 128 KiB, or on tcp 2 of 512 KiB.
    #[must_use]
    pub fn buffers(self, size: usize, count: usize) -> Self {
        Self { buffers: Some((count, size.try_into().unwrap_or(u32::MAX))), ..self }
    }

    /// Each message costs a socket a system call, so they are longer where the provider sends that much eagerly.
    pub(super) fn buffers_on(&self, fabric: &dyn Fabric) -> (usize, u32) {
        let long = fabric.info().attributes.max_eager >= 512 << 10;
        self.buffers.unwrap_or(if long { (2, 512 << 10) } else { (4, 128 << 10) })
    }

    /// How long `connect` may take. Without it, a listener that is alive is awaited until it accepts, and a host
    /// that is silent for the setting `connect_timeout`.
    #[must_use]
    pub fn connect_timeout(self, timeout: Duration) -> Self {
        Self { connect_timeout: Some(timeout), ..self }
    }
}
