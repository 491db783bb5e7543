//! The pages that the arenas of one domain share, beyond the few that each always has.
//!
//! The pages themselves are in each link's own file. So no peer can see another's payloads, and one that dies or stops
//! holds nothing but its own link's.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

/// The largest arena, and a usual one beside it, so that a receiver that stops leaves some to the others.
const SIZE: usize = 5 << 19;
/// With very many claimants, the pool grows to give each this much. Less would cut a payload into too many turns.
const LEAST_SHARE: usize = 32 << 10;

/// Only its domain's thread uses it at a time.
#[derive(Default)]
pub(crate) struct Pool {
    taken: AtomicUsize,
    /// The arenas that have asked to grow, and have not since gone back to their smallest.
    claimants: AtomicUsize,
    refused: AtomicBool,
}

impl Pool {
    fn size(&self) -> usize {
        SIZE.max(self.claimants.load(Relaxed) * LEAST_SHARE)
    }

    /// Whether an arena of this size has no more than its share.
    pub(super) fn is_fair(&self, size: usize) -> bool {
        size * self.claimants.load(Relaxed) <= self.size()
    }

    pub(crate) fn has_claimants(&self) -> bool {
        self.claimants.load(Relaxed) > 0
    }

    pub(super) fn join(&self) {
        self.claimants.fetch_add(1, Relaxed);
    }

    pub(super) fn leave(&self) {
        self.claimants.fetch_sub(1, Relaxed);
    }

    /// Takes what an arena of `size` needs to double.
    pub(super) fn take(&self, size: usize) -> bool {
        if !self.is_fair(2 * size) {
            return false;
        } else if self.taken.load(Relaxed) + size > self.size() {
            self.refused.store(true, Relaxed);
            return false;
        }
        self.taken.fetch_add(size, Relaxed);
        true
    }

    pub(super) fn give_back(&self, bytes: usize) {
        self.taken.fetch_sub(bytes, Relaxed);
    }

    /// Whether an arena has been refused its share since the last call.
    pub(crate) fn take_refusal(&self) -> bool {
        self.refused.swap(false, Relaxed)
    }
}
