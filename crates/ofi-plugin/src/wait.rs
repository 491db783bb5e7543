//! The wait objects of completion queues, event queues and counters.

use std::ffi::{c_int, c_void};
use std::os::fd::{AsRawFd, BorrowedFd};

use ferrofab_ofi_sys::*;

use crate::abi::put;
use crate::errors::{Outcome, UNSUPPORTED};

/// `FI_GETWAIT` and `FI_GETWAITOBJ`.
///
/// # Safety
///
/// `argument` is what `fi_control` takes with `command`.
pub(crate) unsafe fn control_wait<'a>(
    descriptor: impl FnOnce() -> ferrofab::Result<BorrowedFd<'a>>,
    command: c_int,
    argument: *mut c_void,
) -> Outcome {
    // SAFETY: both commands take a place for an integer.
    unsafe {
        match command {
            FI_GETWAIT => put(argument.cast(), descriptor()?.as_raw_fd()),
            FI_GETWAITOBJ => put(argument.cast(), FI_WAIT_FD),
            _ => Err(UNSUPPORTED),
        }
    }
}

pub(crate) fn check_wait_object(wanted: fi_wait_obj) -> Outcome {
    [FI_WAIT_NONE, FI_WAIT_UNSPEC, FI_WAIT_FD, FI_WAIT_YIELD]
        .contains(&wanted)
        .then_some(())
        .ok_or(UNSUPPORTED)
}
