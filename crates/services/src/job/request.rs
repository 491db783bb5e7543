//! The handle of an operation in a scope.

use std::fmt;

use ferrofab::{Error, ErrorKind, Memory, Result};

use super::hub::State;
use super::scope::{Posted, Scope};

/// What a receive has matched.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Status {
    /// The sender.
    pub rank: usize,
    /// The message's tag.
    pub tag: u32,
    /// The number of its elements.
    pub len: usize,
}

/// An operation in a [`Scope`], whose result is a `T`. Dropping it leaves the operation to the scope.
pub struct Request<'scope, T> {
    scope: &'scope dyn Results,
    posted: Posted,
    restore: fn(Memory, Status) -> Option<T>,
}

/// A scope, without its lifetimes.
trait Results {
    fn hub(&self) -> &super::hub::Hub;
    fn take(&self, posted: Posted) -> Result<(Memory, Status)>;
}

impl Results for Scope<'_, '_> {
    fn hub(&self) -> &super::hub::Hub {
        self.group.hub()
    }

    fn take(&self, posted: Posted) -> Result<(Memory, Status)> {
        Scope::take(self, posted)
    }
}

impl<'scope, T> Request<'scope, T> {
    #[inline]
    pub(super) fn new(
        scope: &'scope Scope<'scope, '_>,
        posted: Posted,
        restore: fn(Memory, Status) -> Option<T>,
    ) -> Self {
        Self { scope, posted, restore }
    }

    /// Waits for it. Owned memory is dropped if it has failed.
    #[inline]
    pub fn wait(self) -> Result<T> {
        let (memory, status) = self.scope.take(self.posted)?;
        let lost =
            || Error::new(ErrorKind::Protocol, "the provider did not give back the memory that was posted");
        (self.restore)(memory, status).ok_or_else(lost)
    }

    /// Moves the job's operations along, and says whether [`wait`](Self::wait) would return at once.
    pub fn is_done(&self) -> bool {
        let hub = self.scope.hub();
        let mut guard = hub.lock();
        let state = guard.get();
        hub.poll(state);
        !state.operations.is_open(self.posted.key)
    }

    /// Gives it up, and waits until it has let go of its memory. It gives its result if it had come too far for that, and
    /// otherwise nothing. A send that is given up may still arrive. A receive that gives nothing has taken no message: one that had
    /// matched and could not finish fails as [`TimedOut`](ErrorKind::TimedOut).
    pub fn cancel(self) -> Result<Option<T>> {
        self.scope.hub().lock().get().operations.cancel(self.posted.key);
        match self.wait() {
            Err(error) if error.kind() == ErrorKind::Cancelled => Ok(None),
            result => result.map(Some),
        }
    }

    /// Waits until one of `requests` is done, and gives the index of the first that is. It gives `None` for no requests.
    ///
    /// # Panics
    ///
    /// If they are not all of one job.
    pub fn wait_any(requests: &[Self]) -> Option<usize> {
        let hub = requests.first()?.scope.hub();
        assert!(
            requests.iter().all(|it| std::ptr::eq(it.scope.hub(), hub)),
            "the requests are of several jobs"
        );
        let done =
            |state: &mut State| requests.iter().position(|it| !state.operations.is_open(it.posted.key));
        Some(hub.wait(done))
    }

    /// The same request with no result but its success, so that unlike ones can go in one list.
    pub fn erase(self) -> Request<'scope, ()> {
        Request { scope: self.scope, posted: self.posted, restore: |_, _| Some(()) }
    }
}

impl<T> fmt::Debug for Request<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Request").finish_non_exhaustive()
    }
}
