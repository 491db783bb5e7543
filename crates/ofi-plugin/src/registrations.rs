//! The descriptors that `fi_mr_desc` gives, and the device's registrations behind them.

use std::collections::HashMap;
use std::ffi::c_void;
use std::ops::Range;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};

use ferrofab::Registration;

use crate::abi::{locked, number};

type Registered = (Range<usize>, Box<Registration>);

/// What a device has registered, by descriptor. A descriptor is a number and is only a hint, since programs
/// pass stale ones and those of other regions.
#[derive(Default)]
pub(crate) struct Registrations {
    known: Mutex<HashMap<u64, Registered>>,
}

/// The latest descriptor that any domain has given.
static LAST_DESCRIPTOR: AtomicU64 = AtomicU64::new(0);

/// Whether any descriptor means something. None does where no device registers memory.
#[inline(always)]
pub(crate) fn has_descriptors() -> bool {
    LAST_DESCRIPTOR.load(Ordering::Relaxed) > 0
}

impl Registrations {
    /// Returns the new descriptor.
    pub(crate) fn insert(&self, range: Range<usize>, registration: Registration) -> u64 {
        let descriptor = LAST_DESCRIPTOR.fetch_add(1, Ordering::Relaxed) + 1;
        locked(&self.known).insert(descriptor, (range, Box::new(registration)));
        descriptor
    }

    pub(crate) fn remove(&self, descriptor: u64) {
        locked(&self.known).remove(&descriptor);
    }

    /// The result is valid until its region closes, which `fi_mr(3)` forbids while an operation names it.
    pub(crate) fn covering(
        &self,
        descriptor: *mut c_void,
        range: Range<usize>,
    ) -> Option<*const Registration> {
        let known = has_descriptors().then(|| locked(&self.known))?;
        let (covered, registration) = known.get(&number(descriptor))?;
        (covered.start <= range.start && range.end <= covered.end).then_some(&raw const **registration)
    }
}
