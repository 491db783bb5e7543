//! Waits that end when one of the program's signal handlers runs.
//!
//! A wait alternates between work and sleep, and only a sleep can tell that a handler ran. So once it is under way, it
//! blocks signals for its work, and lets them in as it goes to sleep.

use std::cell::Cell;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::time::Duration;

use smallvec::SmallVec;

use crate::thread::Deafness;

/// A wait that spins for less than this makes no system call for the sake of signals.
const SHORT_SPIN: Duration = Duration::from_micros(100);

// Within `interruptible`, whether a signal has ended a wait.
thread_local!(static INTERRUPTED: Cell<Option<bool>> = const { Cell::new(None) });

/// Runs `waits`, in which a wait on a queue or a counter ends as at its timeout when a signal handler runs on this thread.
/// Returns their result, and whether that happened. Outside this, waits go on after a handler.
///
/// As with any blocking call, a signal that comes as the wait begins may be handled without ending it.
pub fn interruptible<R>(waits: impl FnOnce() -> R) -> (R, bool) {
    struct Restore(Option<bool>);
    impl Drop for Restore {
        fn drop(&mut self) {
            INTERRUPTED.set(self.0);
        }
    }
    let _outer = Restore(INTERRUPTED.replace(Some(false)));
    (waits(), INTERRUPTED.get() == Some(true))
}

/// How one wait sleeps. Outside [`interruptible`], it leaves signals alone.
#[derive(Default)]
pub(crate) struct Sleeper {
    deafness: Option<Deafness>,
    interrupted: bool,
}

impl Sleeper {
    /// Whether a handler has run, and should end a wait that has lasted for `waited`.
    pub(crate) fn is_interrupted(&mut self, waited: Duration) -> bool {
        if !self.interrupted
            && (self.deafness.is_some() || waited >= SHORT_SPIN && INTERRUPTED.get().is_some())
        {
            // A sleep whose descriptor is ready leaves signals pending, as does a spin. This one cannot fail.
            let _ = self.sleep([], Some(Duration::ZERO));
        }
        self.interrupted
    }

    /// As [`sleep`](crate::sleep).
    pub(crate) fn sleep<'a>(
        &mut self,
        descriptors: impl IntoIterator<Item = BorrowedFd<'a>>,
        timeout: Option<Duration>,
    ) -> io::Result<()> {
        if INTERRUPTED.get().is_none() {
            return crate::sleep(descriptors, timeout);
        }
        let mask = self.deafness.get_or_insert_with(Deafness::start).mask_before();
        let watch =
            |fd: BorrowedFd<'_>| libc::pollfd { fd: fd.as_raw_fd(), events: libc::POLLIN, revents: 0 };
        let mut watched: SmallVec<[libc::pollfd; 4]> = descriptors.into_iter().map(watch).collect();
        let timeout = timeout.and_then(|time| {
            Some(libc::timespec {
                tv_sec: time.as_secs().try_into().ok()?,
                tv_nsec: time.subsec_nanos() as _,
            })
        });
        let timeout = timeout.as_ref().map_or(std::ptr::null(), std::ptr::from_ref);
        // SAFETY: the array has that length, the timeout is null or valid, and all three outlive the call.
        if unsafe { libc::ppoll(watched.as_mut_ptr(), watched.len() as _, timeout, mask) } < 0 {
            let error = io::Error::last_os_error();
            if error.kind() != io::ErrorKind::Interrupted {
                return Err(error);
            }
            self.interrupted = true;
            INTERRUPTED.set(Some(true));
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::os::fd::AsFd;

    use super::*;
    use crate::Bell;

    #[test]
    fn a_signal_between_two_sleeps_ends_a_wait_that_always_has_work() {
        extern "C" fn handler(_: libc::c_int) {}
        // SAFETY: the handler does nothing.
        unsafe { libc::signal(libc::SIGUSR1, handler as *const () as libc::sighandler_t) };
        let work = Bell::new().unwrap();
        work.ring();
        let wait = || {
            let mut sleeper = Sleeper::default();
            sleeper.sleep([work.as_fd()], None).unwrap();
            assert!(!sleeper.is_interrupted(Duration::ZERO));
            // SAFETY: it signals this thread, which has a handler.
            unsafe { libc::raise(libc::SIGUSR1) };
            sleeper.sleep([work.as_fd()], None).unwrap();
            sleeper.is_interrupted(Duration::ZERO)
        };
        // The second would fail if the first had left the signal blocked.
        assert_eq!([interruptible(wait), interruptible(wait)], [(true, true); 2]);
        assert!(!wait());
    }
}
