//! Descriptors that a forked child does not keep. Its copy of a socket would hold an address after the endpoint has
//! closed, and keep a link open after the process has died. Linux has no flag for this, as it has for `exec`.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::sync::{Mutex, MutexGuard, Once, PoisonError};

type Listed = MutexGuard<'static, BTreeSet<RawFd>>;

/// Each is open, and belongs to a [`CloseOnFork`].
static LISTED: Mutex<BTreeSet<RawFd>> = Mutex::new(BTreeSet::new());

// The lock, while this thread forks. With no destructor, this is there even in a thread that is ending.
thread_local!(static FORKING: Cell<Option<ManuallyDrop<Listed>>> = const { Cell::new(None) });

fn listed() -> Listed {
    LISTED.lock().unwrap_or_else(PoisonError::into_inner)
}

extern "C" fn before_fork() {
    FORKING.set(Some(ManuallyDrop::new(listed())));
}

extern "C" fn in_parent() {
    drop(FORKING.take().map(ManuallyDrop::into_inner));
}

/// Puts an unconnected socket in the place of each, so that no owner finds its number reused.
extern "C" fn in_child() {
    let Some(mut listed) = FORKING.take().map(ManuallyDrop::into_inner) else { return };
    // The child may close them all and use the numbers for its own. Freeing memory is not safe here.
    let numbers = ManuallyDrop::new(std::mem::take(&mut *listed));
    // SAFETY: these calls are async-signal-safe. They replace only listed descriptors, each of which stays open, and
    // close only their own.
    unsafe {
        let blank = libc::socket(libc::AF_UNIX, libc::SOCK_STREAM | libc::SOCK_CLOEXEC, 0);
        // With no descriptor to spare, one of them takes the place of all the others.
        let filler = numbers.last().filter(|_| blank < 0).unwrap_or(&blank);
        for number in numbers.iter() {
            libc::dup3(*filler, *number, libc::O_CLOEXEC);
        }
        libc::close(blank);
    }
}

/// Lists a descriptor for as long as it lives.
#[derive(Debug)]
struct Listing(RawFd);

impl Drop for Listing {
    fn drop(&mut self) {
        listed().remove(&self.0);
    }
}

/// The owner of a descriptor that is closed in the child of a `fork`.
#[derive(Debug)]
pub struct CloseOnFork<T> {
    /// Declared first, so that it goes before the descriptor closes.
    _listing: Listing,
    owner: T,
}

impl<T: AsFd> CloseOnFork<T> {
    /// `owner` must keep the same descriptor open until it is dropped.
    pub fn new(owner: T) -> Self {
        static HANDLERS: Once = Once::new();
        HANDLERS.call_once(|| {
            // SAFETY: the handlers take no arguments, and never unwind. Without memory for them, children keep their copies.
            _ = unsafe { libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child)) }
        });
        let number = owner.as_fd().as_raw_fd();
        listed().insert(number);
        Self { _listing: Listing(number), owner }
    }

    /// The owner, whose descriptor children inherit again.
    pub fn into_inner(self) -> T {
        self.owner
    }
}

impl<T> Deref for CloseOnFork<T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        &self.owner
    }
}

impl<T: AsFd> AsFd for CloseOnFork<T> {
    #[inline(always)]
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.owner.as_fd()
    }
}
