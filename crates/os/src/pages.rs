//! Giving pages back to the system.

use rustix::mm::{Advice, madvise};

/// Frees the whole pages of a range, if the system can. The range stays readable and writable, with other contents.
///
/// # Safety
///
/// The `len` bytes at `ptr` are writable, and the caller's alone.
pub unsafe fn release_pages(ptr: *mut u8, len: usize) {
    let page = rustix::param::page_size();
    let skipped = ptr.align_offset(page).min(len);
    // SAFETY: the caller's promise, for a part of the range.
    let _ = unsafe { madvise(ptr.add(skipped).cast(), (len - skipped) / page * page, Advice::LinuxDontNeed) };
}
