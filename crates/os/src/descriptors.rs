//! How near the process is to its limit of descriptors.

use std::os::fd::{AsRawFd, BorrowedFd};

use rustix::process::{Resource, getrlimit};

/// Whether all but the last sixteenth of the descriptors are taken, or the last 64. The kernel gives out the lowest free
/// number, so a copy of `any` tells.
pub fn is_short_of_descriptors(any: BorrowedFd<'_>) -> bool {
    let Some(limit) = getrlimit(Resource::Nofile).current else { return false };
    let Ok(copy) = any.try_clone_to_owned() else { return true };
    u64::from(copy.as_raw_fd().unsigned_abs()) >= limit - (limit / 16).min(64)
}
