//! The future of one operation.

use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll};

use ferrofab_core::Completion;

use super::Endpoint;

/// An operation that has been posted, or that waits for room behind the earlier ones to its peer.
///
/// It gives the [`Completion`], with the memory, whatever the status. A refused post ends that way too.
///
/// # Cancel safety
///
/// Selecting on `&mut pending` loses nothing: await it again later. Dropping it [cancels](Self::cancel) the
/// operation, and discards its completion and memory, a message that has arrived among them. So to receive in a loop, use
/// [`Incoming`](super::Incoming).
#[must_use = "dropping it cancels the operation"]
pub struct Pending {
    pub(super) endpoint: Endpoint,
    pub(super) token: u64,
}

impl fmt::Debug for Pending {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pending").field("endpoint", &self.endpoint).finish_non_exhaustive()
    }
}

impl Pending {
    /// Gives up, as [`Endpoint::cancel`](crate::Endpoint::cancel) does. The completion is
    /// [`Cancelled`](crate::ErrorKind::Cancelled), or else that of an operation which finished first, such as a receive
    /// with its message.
    pub fn cancel(self) -> Self {
        self.withdraw(false);
        self
    }

    pub(super) fn withdraw(&self, forget: bool) {
        if self.endpoint.hub().with(|state| state.operations.withdraw(self.token, forget)) {
            self.endpoint.raw().cancel(self.token);
        }
    }
}

impl Future for Pending {
    type Output = Completion;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Completion> {
        self.endpoint.hub().poll(self.token, context.waker()).map(|ended| ended.completion)
    }
}

impl Drop for Pending {
    fn drop(&mut self) {
        self.withdraw(true);
    }
}
