//! A whole ferrofab provider over Unix sockets: the worked example of `docs/writing-a-provider.md`.
//!
//! ```
//! use ferrofab_core::{Capabilities, Hints};
//!
//! let offers = Hints::new().capabilities(Capabilities::TAGGED | Capabilities::ATOMIC).ask(&unix_provider::Unix)?;
//! let fabric = offers[0].open()?;
//! # Ok::<(), ferrofab_core::Error>(())
//! ```

mod link;
mod transport;

use ferrofab_core::settings::Setting;
use ferrofab_core::{Address, Hints, Info, Provider, Result};
use ferrofab_engine::Profile;

use crate::transport::Sockets;

const NAME: &str = "unix";

static STAGING: Setting =
    Setting::new("unix_staging", "64KiB", "The bytes that a link gathers for one write.");

/// The provider. Its addresses are names in Linux's abstract socket namespace, so it leaves no file behind.
#[derive(Clone, Copy, Debug)]
pub struct Unix;

impl Provider for Unix {
    fn name(&self) -> &str {
        NAME
    }

    fn settings(&self) -> Vec<&'static Setting> {
        [vec![&STAGING], ferrofab_engine::settings()].concat()
    }

    fn discover(&self, hints: &Hints) -> Result<Vec<Info>> {
        let staging = hints.settings.get_within(&STAGING, 1, 16 << 20)?;
        let mut profile = Profile::default();
        profile.thresholds.push(staging);
        // The empty name is this provider's port 0: the kernel picks a free one for each listener.
        let anywhere = Address::opaque(b"")?;
        let open = move || Sockets::new(staging);
        Ok(vec![ferrofab_engine::offer(NAME, "local", anywhere, profile, &hints.settings, open)?])
    }
}
