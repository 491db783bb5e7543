//! `fid_domain`.

use std::sync::Arc;

use ferrofab::DomainConfig;
use ferrofab::settings::{Setting, Settings};
use ferrofab_ofi_sys::*;

use crate::abi::*;
use crate::collective;
use crate::eq::Events;
use crate::errors::{BAD_FLAGS, INVALID, Outcome, say};
use crate::fabric::Fabric;
use crate::info::Description;
use crate::registrations::Registrations;

static STATISTICS: Setting = Setting::new(
    "plugin_statistics",
    "no",
    "Whether the plug-in prints each domain's statistics as it closes.",
);

static PEER_EVENTS: Setting = Setting::new(
    "plugin_peer_events",
    "no",
    "Whether an RDM endpoint's event queue tells of the peers that close or are lost.",
);

#[repr(C)]
pub(crate) struct Domain {
    head: Head<fid_domain>,
    pub(crate) inner: Arc<dyn ferrofab::Domain>,
    pub(crate) fabric: Arc<Fabric>,
    pub(crate) description: Description,
    pub(crate) registrations: Registrations,
    pub(crate) reports_peers: bool,
    prints_statistics: bool,
    /// Only with `FI_COLLECTIVE`.
    pub(crate) collectives: Option<collective::Driver>,
}

impl Domain {
    pub(crate) fn open(
        head: Head<fid_domain>,
        fabric: Arc<Fabric>,
        description: Description,
    ) -> Outcome<Self> {
        let mut config = DomainConfig::new();
        // Only connections need progress for their control operations.
        let control =
            description.ep.type_ == FI_EP_MSG && description.domain.control_progress == FI_PROGRESS_AUTO;
        config.auto_progress = control || description.progress() == FI_PROGRESS_AUTO;
        Ok(Self {
            head,
            reports_peers: Settings::default().get(&PEER_EVENTS).inspect_err(|error| say(error))?,
            prints_statistics: Settings::default().get(&STATISTICS).inspect_err(|error| say(error))?,
            inner: fabric.inner.domain_with(&config)?,
            collectives: (description.caps & FI_COLLECTIVE != 0)
                .then(|| collective::Driver::start(&*fabric.inner))
                .transpose()?,
            fabric,
            description,
            registrations: Registrations::default(),
        })
    }

    /// The program polls, and so can move its collective calls along. Returns whether it had any.
    pub(crate) fn polled(&self) -> bool {
        self.collectives.as_ref().is_some_and(collective::Driver::poll)
    }

    /// The program is about to sleep.
    pub(crate) fn left(&self) {
        self.collectives.iter().for_each(collective::Driver::hand_over);
    }
}

// SAFETY: it starts with its head.
unsafe impl Object for Domain {
    const CLASS: usize = FI_CLASS_DOMAIN;

    /// Every operation of a domain ends within its call, so an event queue has nothing to hear of.
    fn bind(&self, other: Fid, flags: u64) -> Outcome {
        other.get::<Events>().ok_or(INVALID)?;
        if flags == 0 { Ok(()) } else { Err(BAD_FLAGS) }
    }
}

impl Drop for Domain {
    fn drop(&mut self) {
        let domains = [&self.inner].into_iter().chain(self.collectives.as_ref().map(|driver| &driver.domain));
        for domain in domains.filter(|_| self.prints_statistics) {
            let statistics = domain.statistics();
            let counts: String = statistics.iter().map(|(name, count)| format!(" {name}={count}")).collect();
            say(format_args!("statistics of {}:{counts}", self.inner.info().provider));
        }
    }
}
