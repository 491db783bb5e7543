//! A long payload that is kept for replay where the program has it, for as long as its operation lasts.

use std::sync::{Arc, OnceLock};

struct Bytes {
    original: *const [u8],
    copy: OnceLock<Box<[u8]>>,
}

// SAFETY: the original is only read, and only while the lender keeps it still.
unsafe impl Send for Bytes {}
// SAFETY: likewise.
unsafe impl Sync for Bytes {}

/// The lender's side, which must be [recalled](Self::recall) before the memory goes back to the program.
pub(crate) struct Loan(Arc<Bytes>);

/// The bond's side.
pub(super) struct Borrowed(Arc<Bytes>);

impl Loan {
    /// # Safety
    ///
    /// `bytes` stays in place and unchanged until the loan has been recalled, or the borrower has gone.
    pub(super) unsafe fn new(bytes: &[u8]) -> (Self, Borrowed) {
        let shared = Arc::new(Bytes { original: bytes, copy: OnceLock::new() });
        (Self(Arc::clone(&shared)), Borrowed(shared))
    }

    /// Whether the peer has yet to acknowledge it.
    pub(crate) fn is_out(&self) -> bool {
        Arc::strong_count(&self.0) > 1
    }

    /// Leaves the borrower a copy, if it still needs one.
    pub(crate) fn recall(&self) {
        if self.is_out() {
            // SAFETY: the lender has kept the original until now.
            self.0.copy.get_or_init(|| unsafe { &*self.0.original }.into());
        }
    }
}

impl Borrowed {
    pub(super) fn bytes(&self) -> &[u8] {
        match self.0.copy.get() {
            Some(copy) => copy,
            // SAFETY: without a copy it has not been recalled, and the domain's lock keeps that from happening meanwhile.
            None => unsafe { &*self.0.original },
        }
    }
}
