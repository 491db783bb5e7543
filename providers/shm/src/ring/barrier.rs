//! Running a fence on the writers' cores for them, so that they need not run one after each record.

use std::sync::OnceLock;

use rustix::thread::{MembarrierCommand, membarrier};

/// Whether this process can run [`fence_writers`], and takes part in those that others run.
pub(crate) fn is_available() -> bool {
    static REGISTERED: OnceLock<bool> = OnceLock::new();
    *REGISTERED.get_or_init(|| membarrier(MembarrierCommand::RegisterGlobalExpedited).is_ok())
}

/// Runs a full fence on each running thread of the host that takes part. It interrupts them all, so it must be rare.
pub(crate) fn fence_writers() {
    // Registration succeeded, so only a passing lack of kernel memory can fail this.
    while membarrier(MembarrierCommand::GlobalExpedited).is_err() {
        std::thread::yield_now();
    }
}
