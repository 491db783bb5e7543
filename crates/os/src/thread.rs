//! The library's own threads.

use std::io;
use std::marker::PhantomData;
use std::thread::{Builder, JoinHandle};

/// While this lives, its thread blocks every signal but those of its own faults, which would otherwise skip the program's
/// handlers.
pub(crate) struct Deafness {
    before: libc::sigset_t,
    same_thread: PhantomData<*const ()>,
}

impl Deafness {
    pub(crate) fn start() -> Self {
        // SAFETY: all zeros are a valid set, and with valid arguments none of these calls fails.
        unsafe {
            let [mut all, mut before] = [std::mem::zeroed(); 2];
            libc::sigfillset(&raw mut all);
            for fault in
                [libc::SIGSEGV, libc::SIGBUS, libc::SIGFPE, libc::SIGILL, libc::SIGTRAP, libc::SIGSYS]
            {
                libc::sigdelset(&raw mut all, fault);
            }
            libc::pthread_sigmask(libc::SIG_SETMASK, &raw const all, &raw mut before);
            Self { before, same_thread: PhantomData }
        }
    }

    pub(crate) fn mask_before(&self) -> &libc::sigset_t {
        &self.before
    }
}

impl Drop for Deafness {
    fn drop(&mut self) {
        // SAFETY: the set is the one that this thread had.
        unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, &raw const self.before, std::ptr::null_mut()) };
    }
}

/// Starts a thread that blocks signals, so that the program's signals go to the program's threads.
pub fn spawn_deaf<R: Send + 'static>(
    name: &str,
    run: impl FnOnce() -> R + Send + 'static,
) -> io::Result<JoinHandle<R>> {
    // A thread starts with its parent's mask, so there is no moment at which it could take one.
    let _deafness = Deafness::start();
    Builder::new().name(name.into()).spawn(run)
}

/// Asks for the shortest time slice. Since Linux 6.12, such a thread takes the core from a computing one as soon as it
/// wakes. Older kernels ignore it.
pub(crate) fn wake_promptly() {
    const LEAST_SLICE_NS: u64 = 100_000;
    let size = size_of::<libc::sched_attr>();
    // SAFETY: all zeros are a valid `sched_attr`, and both calls are given one of that size.
    unsafe {
        let mut attributes: libc::sched_attr = std::mem::zeroed();
        let known = libc::syscall(libc::SYS_sched_getattr, 0, &raw mut attributes, size, 0) == 0;
        if known && attributes.sched_policy == libc::SCHED_OTHER as u32 {
            attributes.sched_runtime = LEAST_SLICE_NS;
            libc::syscall(libc::SYS_sched_setattr, 0, &raw const attributes, 0);
        }
    }
}
