//! How a job is joined, and the fabric that comes of it.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use ferrofab::settings::Setting;
use ferrofab::{Capabilities, DomainConfig, EndpointType, Error, Fabric, Hints, Provider, Result};

/// How to join a job: `Options::from(hints).timeout(limit)`.
#[derive(Clone)]
pub struct Options {
    hints: Hints,
    provider: Option<Arc<dyn Provider>>,
    pub(super) domain: DomainConfig,
    pub(super) timeout: Duration,
}

impl Options {
    /// The best fabric, with manual progress.
    pub fn new() -> Self {
        Hints::new().into()
    }

    /// Opens the job's domain in this way, such as with a progress thread.
    #[must_use]
    pub fn domain(self, domain: DomainConfig) -> Self {
        Self { domain, ..self }
    }

    /// Asks this provider alone, which may be one that discovery does not know.
    #[must_use]
    pub fn provider(self, provider: Arc<dyn Provider>) -> Self {
        Self { provider: Some(provider), ..self }
    }

    /// How long to wait for the launcher, and so for the last rank to join. The default is 5 minutes.
    #[must_use]
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// The fabric, the hints that opened it, and `key` if it is in force.
    pub(super) fn open(&self, key: String) -> Result<(Arc<dyn Fabric>, Hints, Option<String>)> {
        let best = |hints: &Hints| {
            let needs = hints
                .clone()
                .endpoint_type(EndpointType::Rdm)
                .capabilities(Capabilities::TAGGED | Capabilities::DIRECTED_RECV);
            let offers = self.provider.as_ref().map_or_else(
                || ferrofab::discover(&needs),
                |provider| {
                    let named = |error: Error| {
                        Error::new(error.kind(), format!("{}: {}", provider.name(), error.message()))
                    };
                    needs.ask(&**provider).map_err(named)
                },
            );
            offers.map(|mut offers| offers.swap_remove(0))
        };
        let is_set = |name| !self.hints.settings.text(&Setting::new(name, "", "")).is_empty();
        let info = best(&self.hints)?;
        if !info.capabilities.contains(Capabilities::JOB_KEY) || is_set("job_key") || is_set("job_key_file") {
            return Ok((info.open()?, self.hints.clone(), None));
        }
        let hints = self.hints.clone().set("job_key", &key);
        Ok((best(&hints)?.open()?, hints, Some(key)))
    }
}

impl Default for Options {
    fn default() -> Self {
        Self::new()
    }
}

impl From<Hints> for Options {
    fn from(hints: Hints) -> Self {
        Self { hints, provider: None, domain: DomainConfig::new(), timeout: Duration::from_secs(300) }
    }
}

impl fmt::Debug for Options {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Options").field("hints", &self.hints).finish_non_exhaustive()
    }
}
