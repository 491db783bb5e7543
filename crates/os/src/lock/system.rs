//! What the lock takes from the machine. Under loom, `modelled.rs` stands in for this file.

pub(super) use std::cell::UnsafeCell;
use std::sync::OnceLock;
pub(super) use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize, compiler_fence};
pub(super) use std::sync::{Mutex, MutexGuard};
pub(super) use std::thread::yield_now;

use rustix::thread::{MembarrierCommand, membarrier};

/// A number that no other live thread has.
///
/// In a shared library the address of a thread-local costs a call, so this reads the thread pointer.
#[inline(always)]
#[cfg(all(target_arch = "x86_64", not(miri)))]
pub(super) fn this_thread() -> usize {
    let pointer;
    // SAFETY: the ELF TLS ABI keeps the thread pointer at `fs:0`, and it never changes within a thread.
    unsafe {
        std::arch::asm!("mov {}, fs:0", out(reg) pointer, options(nostack, preserves_flags, pure, nomem))
    };
    pointer
}

/// A number that no other live thread has.
#[inline]
#[cfg(not(all(target_arch = "x86_64", not(miri))))]
pub(super) fn this_thread() -> usize {
    thread_local!(static ANCHOR: u8 = const { 0 });
    ANCHOR.with(|anchor| std::ptr::from_ref(anchor).addr())
}

/// Whether [`fence_every_thread`] works here.
pub(super) fn can_revoke() -> bool {
    static REGISTERED: OnceLock<bool> = OnceLock::new();
    !cfg!(miri) && *REGISTERED.get_or_init(|| membarrier(MembarrierCommand::RegisterPrivateExpedited).is_ok())
}

/// Runs a full fence on each running thread of this process.
pub(super) fn fence_every_thread() {
    // Registration succeeded, so only a passing lack of kernel memory can fail this.
    while membarrier(MembarrierCommand::PrivateExpedited).is_err() {
        yield_now();
    }
}
