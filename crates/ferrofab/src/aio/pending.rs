//! The future of one operation.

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
/// Selecting on `&mut pending` loses nothing: await it again later. Dropping it cancels the operation if that
/// is still possible, and discards its completion and memory, a message that has arrived among them.
#[must_use = "dropping it cancels the operation"]
pub struct Pending {
    pub(super) endpoint: Endpoint,
    pub(super) token: u64,
}

impl Pending {
    /// Asks to cancel. The completion is [`Cancelled`](crate::ErrorKind::Cancelled) with the untouched memory,
    /// or else that of an operation which had gone too far, such as a receive with its message.
    pub fn cancel(self) -> Self {
        self.withdraw(false);
        self
    }

    fn withdraw(&self, forget: bool) {
        if self.endpoint.hub().withdraw(self.token, forget) {
            self.endpoint.raw().cancel(self.token);
        }
    }
}

impl Future for Pending {
    type Output = Completion;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Completion> {
        self.endpoint.hub().poll(self.token, context.waker())
    }
}

impl Drop for Pending {
    fn drop(&mut self) {
        self.withdraw(true);
    }
}
