//! `FI_TRIGGER`.

use std::ffi::c_int;

use ferrofab::Post;
use ferrofab_ofi_sys::fid_cntr;

use crate::abi::{Object, given, pointer};
use crate::counter::Counter;
use crate::endpoint::Endpoint;
use crate::errors::{Outcome, UNSUPPORTED};

/// The start of an `fi_triggered_context`.
#[repr(C)]
struct Condition {
    kind: c_int,
    counter: *mut fid_cntr,
    threshold: usize,
}

/// `FI_TRIGGER_THRESHOLD`.
const THRESHOLD: c_int = 0;

impl Endpoint {
    /// # Safety
    ///
    /// The context of `post` is null or an `fi_triggered_context`, whose counter is open.
    #[cold]
    pub(crate) unsafe fn trigger(&self, post: Post) -> Outcome<isize> {
        // SAFETY: the caller's promise.
        let (counter, threshold) = unsafe {
            let condition = given(pointer(post.context()).cast::<Condition>())?;
            (condition.kind == THRESHOLD).then_some(()).ok_or(UNSUPPORTED)?;
            (Counter::at(condition.counter)?, condition.threshold)
        };
        self.live()?.inner.trigger(&counter.inner, threshold as u64, post)?;
        Ok(0)
    }
}
