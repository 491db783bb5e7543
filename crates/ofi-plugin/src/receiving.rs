//! The state that an endpoint and a shared receive context each keep for the calls in `receive`.

use std::collections::HashMap;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, AtomicUsize};

use ferrofab::Envelope;

pub(crate) struct Receiving {
    pub(crate) flags: AtomicU64,
    /// `FI_OPT_MIN_MULTI_RECV`.
    pub(crate) min_free: AtomicUsize,
    /// By the context that claimed them.
    pub(crate) claimed: Mutex<HashMap<u64, Envelope>>,
}

impl Receiving {
    pub(crate) fn new(flags: u64) -> Self {
        Self { flags: flags.into(), min_free: 16384.into(), claimed: Mutex::default() }
    }
}
