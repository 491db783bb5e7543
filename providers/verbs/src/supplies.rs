//! The send buffers, the completion entries and the counts that a domain's links have in common.

use std::io;
use std::sync::Arc;

use ferrofab_core::Statistics;

use crate::cache::Cache;
use crate::settings::Config;
use crate::sys::memory::Slab;

/// What the statistics report.
#[derive(Default)]
pub(crate) struct Counts {
    pub(crate) doorbells: u64,
    pub(crate) work_requests: u64,
    pub(crate) inline_requests: u64,
    pub(crate) signalled_completions: u64,
    pub(crate) receive_completions: u64,
    pub(crate) bounced_operations: u64,
    pub(crate) transient_registrations: u64,
    pub(crate) keepalives: u64,
    pub(crate) recovered_buffers: u64,
}

impl Counts {
    pub(crate) fn report(&self, statistics: &mut Statistics) {
        statistics.add("doorbells", self.doorbells);
        statistics.add("work_requests", self.work_requests);
        statistics.add("inline_requests", self.inline_requests);
        statistics.add("signalled_completions", self.signalled_completions);
        statistics.add("receive_completions", self.receive_completions);
        statistics.add("bounced_operations", self.bounced_operations);
        statistics.add("transient_registrations", self.transient_registrations);
        statistics.add("keepalives", self.keepalives);
        statistics.add("recovered_buffers", self.recovered_buffers);
    }
}

pub(crate) struct Supplies {
    pub(crate) slab: Slab,
    pub(crate) free: Vec<u32>,
    /// Completion entries for the requests that links have outstanding beyond their first. Each request needs
    /// one, signalled or not, because a broken link completes them all.
    pub(crate) budget: usize,
    pub(crate) cache: Arc<Cache>,
    pub(crate) issuer: u64,
    pub(crate) config: Config,
    pub(crate) counts: Counts,
}

impl Supplies {
    pub(crate) fn new(cache: &Arc<Cache>, issuer: u64, config: &Config) -> io::Result<Self> {
        let domain = &cache.domain;
        Ok(Self {
            slab: Slab::new(domain, config.send_buffers, config.buffer_size, domain.sink_rights)?,
            free: (0..config.send_buffers as u32).rev().collect(),
            budget: config.send_budget,
            cache: Arc::clone(cache),
            issuer,
            config: config.clone(),
            counts: Counts::default(),
        })
    }

    /// Whether a link may keep entries, and perhaps `buffers`, for as long as it is idle.
    #[inline]
    pub(crate) fn are_plentiful(&self, buffers: bool) -> bool {
        self.budget * 2 > self.config.send_budget
            && (!buffers || self.free.len() * 2 > self.config.send_buffers)
    }
}
