//! Completion queues, event queues and counters, and how to wait on them.

use std::any::Any;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::Duration;

use crate::{Completion, Error, ErrorKind, Event, Result};

/// A queue that a thread or an event loop can sleep on.
pub trait Waitable: Any + Send + Sync {
    /// Ends the waits that are under way, or else the next one, and makes an armed descriptor readable.
    fn signal(&self);

    /// A descriptor for `poll` or `epoll`. It means something only after [`arm`](Self::arm).
    fn descriptor(&self) -> Result<BorrowedFd<'_>>;

    /// Prepares to sleep on the descriptor. After `true`, it becomes readable when the queue should be read
    /// again, which may then find nothing. After `false`, read the queue now.
    ///
    /// The loop is: read until empty, arm, sleep if that gave `true`.
    fn arm(&self) -> Result<bool>;
}

/// Where operations complete, in success or failure. Reading it progresses its whole domain.
pub trait CompletionQueue: Waitable {
    /// Appends up to `max` completions to `into` without blocking, and returns how many.
    fn read(&self, into: &mut Vec<Completion>, max: usize) -> usize;

    /// As [`read`](Self::read), but sleeps until there is a completion. It returns 0 only after the whole
    /// timeout, or a [`signal`](Waitable::signal).
    fn wait(&self, into: &mut Vec<Completion>, max: usize, timeout: Option<Duration>) -> Result<usize>;

    /// Waits for one completion. `None` means the timeout or a signal. A loop that minds allocation uses
    /// [`wait`](Self::wait).
    fn next(&self, timeout: Option<Duration>) -> Result<Option<Completion>> {
        let mut one = Vec::with_capacity(1);
        self.wait(&mut one, 1, timeout)?;
        Ok(one.pop())
    }

    /// Waits for one completion, which must be a [`success`](Completion::success). A signal fails it as
    /// [`Cancelled`](ErrorKind::Cancelled).
    fn next_success(&self) -> Result<Completion> {
        self.next(None)?.ok_or_else(|| Error::new(ErrorKind::Cancelled, "a signal ended the wait"))?.success()
    }

    #[doc(hidden)]
    fn in_place(self: Arc<Self>) -> Option<Arc<dyn InPlaceQueue>> {
        None
    }
}

/// A completion queue whose entries are read where they lie. It is for ferrofab's own plug-in, and may change.
#[doc(hidden)]
pub trait InPlaceQueue: CompletionQueue {
    /// Progresses. If there are entries, shows `reader` the position of the oldest and all of them, and drops as many
    /// as it returns. It runs under the domain's lock, so it must not call the library.
    fn consume(&self, reader: &mut dyn FnMut(u64, &mut [Completion]) -> usize);

    /// As [`wait`](CompletionQueue::wait), but takes nothing.
    fn wait_for_entry(&self, timeout: Option<Duration>) -> Result<()>;

    /// Appends an entry.
    fn write(&self, entry: Completion);
}

/// Where connection events arrive. Reading it progresses every listener and domain that is bound to it.
pub trait EventQueue: Waitable {
    /// The next event, without blocking. A connection that is ready is reported before any request for another.
    fn read(&self) -> Option<Event>;

    /// Sleeps until there is an event. It returns `None` only after the whole timeout, or a
    /// [`signal`](Waitable::signal).
    fn wait(&self, timeout: Option<Duration>) -> Result<Option<Event>>;

    /// Appends an [`Event::User`].
    fn write(&self, context: u64, data: &[u8]);
}

/// Counts operations that succeeded, and operations that failed.
pub trait Counter: Any + Send + Sync {
    /// Progresses the domain, and returns the successes.
    fn read(&self) -> u64;

    /// Progresses the domain, and returns the failures.
    fn errors(&self) -> u64;

    /// Adds to the successes.
    fn add(&self, amount: u64);

    /// Sets the successes.
    fn set(&self, value: u64);

    /// Adds to the failures.
    fn add_errors(&self, amount: u64);

    /// Sets the failures.
    fn set_errors(&self, value: u64);

    /// Sleeps until the successes reach `threshold`, and returns them.
    ///
    /// It fails as [`TimedOut`](crate::ErrorKind::TimedOut) after the whole timeout, and as
    /// [`CountedError`](crate::ErrorKind::CountedError) if there are failures that
    /// [`errors`](Self::errors) has not yet returned.
    fn wait(&self, threshold: u64, timeout: Option<Duration>) -> Result<u64>;

    /// What to sleep on after [`arm`](Self::arm), with `poll` or the like.
    fn descriptor(&self) -> Result<BorrowedFd<'_>> {
        Err(Error::new(ErrorKind::Unsupported, "this provider's counters have no descriptor"))
    }

    /// Progresses, and returns `false` if a [`wait`](Self::wait) for `threshold` would end at once. After `true`, the
    /// descriptor becomes readable when that may have changed or the domain needs progress, so arm it again.
    fn arm(&self, threshold: u64) -> Result<bool> {
        let _ = threshold;
        self.descriptor().map(|_| false)
    }

    /// For ferrofab's own async layer: a descriptor that is not readable until [`ring_at`](Self::ring_at) says. It does
    /// not tell when the domain needs progress, so sleep on a queue too.
    #[doc(hidden)]
    fn bell(&self) -> Result<BorrowedFd<'_>> {
        Err(Error::new(ErrorKind::Unsupported, "this provider's counters cannot be awaited"))
    }

    /// Silences the bell until a [`wait`](Self::wait) for `threshold` would end, or sooner.
    #[doc(hidden)]
    fn ring_at(&self, _threshold: u64) {}
}
