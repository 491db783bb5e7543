//! What a provider tells the engine about its transport.

use ferrofab_core::Capabilities;

/// What holds for every link of a transport. Start from the default, and change what differs.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Profile {
    /// What the transport adds to the engine's own: `LOCAL_COMM`, `REMOTE_COMM` and `ONE_SIDED`.
    pub capabilities: Capabilities,
    /// The longest message to send before its receive is posted, unless a setting says otherwise.
    pub eager_limit: usize,
    /// The most private data that fits a greeting and a rejection, up to 256.
    pub max_private_data: usize,
    /// Sizes at which the transport changes its ways, for tests to aim at.
    pub thresholds: Vec<usize>,
    /// Whether every link can [`post`](crate::Transport::post) atomics.
    pub device_atomics: bool,
    /// Whether a one-sided operation that the peer's device refuses breaks the link.
    pub bad_access_breaks_link: bool,
    /// For ferrofab's own providers: the longest packet of a datagram socket, or zero if there are none.
    #[doc(hidden)]
    pub max_packet: usize,
}

impl Default for Profile {
    fn default() -> Self {
        Self {
            capabilities: Capabilities::LOCAL_COMM,
            eager_limit: 64 << 10,
            max_private_data: 256,
            thresholds: Vec::new(),
            device_atomics: false,
            bad_access_breaks_link: false,
            max_packet: 0,
        }
    }
}
