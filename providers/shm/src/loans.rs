//! Copying a long message straight from its sender's memory.
//!
//! The copy comes first, and the checks after it: that the process was the peer, since its id may be another's by now, and
//! that it had not taken its memory back.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::fence;

use crate::segment::Segment;

/// The key of this side's loans, unless the peer cannot use any.
pub(crate) fn key(segment: &Segment) -> Option<u64> {
    let key = segment.ours().loan_key.load(Relaxed);
    (segment.theirs().refuses_loans.load(Relaxed) == 0 && key != 0).then_some(key)
}

/// Spoils the keys that have been lent. After `for_good`, the peer also visits no window.
pub(crate) fn recall(segment: &Segment, for_good: bool) {
    let key = &segment.ours().loan_key;
    key.store(if for_good { 0 } else { key.load(Relaxed).wrapping_add(1) }, Relaxed);
    // The memory changes only after a fetch can see that.
    fence(SeqCst);
}

/// Returns whether `to` now has the bytes that the peer, who is `process`, lent at `address`.
///
/// # Safety
///
/// `to` is writable.
pub(crate) unsafe fn fetch(
    segment: &Segment,
    process: libc::pid_t,
    to: *mut [u8],
    address: u64,
    key: u64,
) -> bool {
    let theirs = segment.theirs();
    if key == 0 || theirs.loan_key.load(Relaxed) != key {
        return false;
    }
    let mut identity = 0_u64;
    let here = [(to.cast(), to.len()), ((&raw mut identity).cast(), 8)];
    let there = [(address, to.len()), (theirs.address.load(Relaxed), 8)];
    let here = here.map(|(iov_base, iov_len)| libc::iovec { iov_base, iov_len });
    let there = there.map(|(at, iov_len)| libc::iovec {
        iov_base: std::ptr::without_provenance_mut(at as usize),
        iov_len,
    });
    // SAFETY: the kernel writes only the local ranges, which are writable.
    let count = unsafe { libc::process_vm_readv(process, here.as_ptr(), 2, there.as_ptr(), 2, 0) };
    fence(SeqCst);
    let lent = theirs.loan_key.load(Relaxed) == key;
    let copied = usize::try_from(count) == Ok(to.len() + 8) && identity == theirs.identity.load(Relaxed);
    if lent && !copied {
        refuse(segment);
    }
    lent && copied
}

/// Tells the peer to lend no more.
pub(crate) fn refuse(segment: &Segment) {
    segment.ours().refuses_loans.store(1, Relaxed);
}
