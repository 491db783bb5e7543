//! Links that outlive their connections, and spread over several.
//!
//! A *bond* is one link's stream of bytes, carried by any number of connections, its *members*. Each byte has its
//! position, and is kept until the peer acknowledges it, so whatever a member loses goes again by another, and the
//! peer drops what it has had. The engine above sees a link like any other. So all that it promises, from order to
//! atomics that apply once, holds across a reconnect, on every provider and from one medium to another.
//!
//! A domain has this layer only if the settings ask for it, and a link only if both sides have it.

mod joining;
mod lane;
mod link;
mod loan;
mod member;
mod pacing;
mod rail;
mod rails;
mod reorder;
mod replay;
mod stream;
mod table;
mod tap;
mod transport;
mod way;
mod wire;

use std::sync::Arc;
use std::time::Duration;

use ferrofab_core::Result;

pub(crate) use self::loan::Loan;
pub use self::rail::{Medium, Rail};
use self::rail::{Opener, opener};
pub use self::transport::Bonding;
pub(crate) use self::wire::Secret;
use crate::Transport;
use crate::ports::PortRange;
use crate::settings::Config;

/// The rails that the settings may name.
pub(crate) const MAX_RAILS: usize = 8;
/// The connections of one link, besides its first.
const MAX_LANES: usize = 256;
/// A replay buffer has room for a few heads of frames, and its counts fit 31 bits.
pub(crate) const MIN_REPLAY: usize = 256;
pub(crate) const MAX_REPLAY: usize = 1 << 30;

/// How the domains of a fabric make bonds.
pub(crate) struct Plan {
    usual: Opener,
    rails: Vec<Rail>,
    /// Whether a link has a connection on every rail from the start.
    spreads: bool,
    resume_timeout: Duration,
    window: usize,
    connect_timeout: Duration,
    peer_timeout: Duration,
    port_range: Option<PortRange>,
}

impl Plan {
    /// Whether the settings and the provider's `rails` call for bonds.
    pub(crate) fn is_wanted(config: &Config, rails: &[Rail]) -> bool {
        !rails.is_empty() && (!config.resume_timeout.is_zero() || Self::spreads(config, rails))
    }

    fn spreads(config: &Config, rails: &[Rail]) -> bool {
        config.names_rails || rails.iter().any(|rail| rail.connections > 1 && !rail.spare)
    }

    pub(crate) fn new<T: Transport>(
        config: &Config,
        rails: Vec<Rail>,
        open: impl Fn() -> Result<T> + Send + Sync + 'static,
    ) -> Arc<Self> {
        Arc::new(Self {
            usual: opener(open),
            spreads: Self::spreads(config, &rails),
            rails,
            resume_timeout: config.resume_timeout,
            window: config.replay_buffer,
            connect_timeout: config.timeouts.connect,
            peer_timeout: config.timeouts.peer,
            port_range: config.port_range,
        })
    }
}

/// What a link's handshake has agreed with a peer that makes bonds too.
pub(crate) enum Terms {
    /// This side's hello asks for one.
    Proposed(Secret),
    /// With the peer's card.
    Agreed(Secret, Vec<u8>),
    Declined,
}
