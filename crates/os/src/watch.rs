//! Sleeping on descriptors in a tokio task.

use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::task::{Context, Poll};

use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

/// Descriptors that the current tokio runtime watches, such as those of queues that have been armed.
#[derive(Debug)]
pub struct Watch(Vec<AsyncFd<OwnedFd>>);

impl Watch {
    /// Watches copies of `descriptors`. It fails outside a runtime.
    ///
    /// # Panics
    ///
    /// If the runtime was built without its I/O driver.
    pub fn new<'a>(descriptors: impl IntoIterator<Item = BorrowedFd<'a>>) -> io::Result<Self> {
        tokio::runtime::Handle::try_current().map_err(io::Error::other)?;
        // SAFETY: an `OwnedFd` stays open, and the same, for as long as it is owned.
        let watch = |copy| Ok(unsafe { AsyncFd::register_with_interest(copy, Interest::READABLE) }?);
        descriptors.into_iter().map(|fd| watch(fd.try_clone_to_owned()?)).collect::<io::Result<_>>().map(Self)
    }

    /// Ready once for each time that a descriptor has become readable. Only the last task to ask is woken.
    pub fn poll_ready(&self, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        let ready = self.0.iter().map(|fd| fd.poll_read_ready(context)).find(Poll::is_ready);
        ready.unwrap_or(Poll::Pending).map_ok(|mut guard| guard.clear_ready())
    }
}
