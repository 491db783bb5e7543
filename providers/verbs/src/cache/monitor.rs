//! Learning that pages have been unmapped, moved or discarded, through `userfaultfd`.
//!
//! Memory is watched for write protection, which is never set, so no fault ever comes here. The call that changes a watched
//! mapping waits until the monitor's thread has read its event. That thread therefore neither allocates nor frees, and its
//! one lock is only ever held by others who do the same.

use std::ops::Range;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::{io, thread};

use rustix::mm::{UserfaultfdFlags, userfaultfd};

use crate::sys::Process;

/// From `linux/userfaultfd.h`.
const USER_MODE_ONLY: u32 = 1;
const API: u64 = 0xaa;
const WRITE_PROTECTION: u64 = 1;
const REMAP_REMOVE_AND_UNMAP: u64 = 1 << 2 | 1 << 3 | 1 << 6;
const MODE_WRITE_PROTECT: u64 = 2;
const IOCTL_REGISTER: u8 = 0;
const IOCTL_WRITE_PROTECT: u8 = 6;
const IOCTL_API: u8 = 0x3f;
const EVENT_REMAP: u8 = 0x14;
const EVENT_REMOVE: u8 = 0x15;

/// The changes that are remembered. A reader that is further behind takes everything for changed.
const REMEMBERED: usize = 1024;
/// How often a reader gives way to a change that is under way, before it does without the cache.
const TRIES: usize = 100;

/// The range no longer has the pages that it had.
#[derive(Clone, Copy, Default)]
pub(super) struct Change {
    pub(super) start: usize,
    pub(super) end: usize,
    /// Otherwise, what is mapped there now is not watched.
    pub(super) still_mapped: bool,
}

struct Log {
    changes: [Change; REMEMBERED],
    count: usize,
}

/// There is one in a process, for good.
pub(super) struct Monitor {
    file: OwnedFd,
    log: Mutex<Log>,
    running: AtomicBool,
}

impl Monitor {
    /// `None` where the kernel or a sandbox forbids it, or for now, while another thread asks.
    pub(super) fn get() -> Option<&'static Self> {
        static CURRENT: Mutex<Option<(Process, Option<&'static Monitor>)>> = Mutex::new(None);
        // A forked child may find this locked for ever.
        let mut current = CURRENT.try_lock().ok()?;
        current.take_if(|(process, _)| !process.is_current());
        if current.is_none() {
            match Self::start() {
                Err(error) if matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE)) => {
                    return None;
                }
                started => *current = Some((Process::current(), started.inspect_err(warn).ok())),
            }
        }
        current.and_then(|(_, monitor)| monitor)
    }

    fn start() -> io::Result<&'static Self> {
        if crate::sys::prepare_for_forks() {
            return Err(io::Error::other("before Linux 5.12, a forked child would lack the pages"));
        }
        let flags = UserfaultfdFlags::CLOEXEC | UserfaultfdFlags::NONBLOCK;
        // SAFETY: nothing is ever write-protected or filled through it.
        let file = unsafe { userfaultfd(flags | UserfaultfdFlags::from_bits_retain(USER_MODE_ONLY)) }?;
        let log = Mutex::new(Log { changes: [Change::default(); REMEMBERED], count: 0 });
        let monitor = Self { file, log, running: AtomicBool::new(false) };
        monitor.control(IOCTL_API, [API, WRITE_PROTECTION | REMAP_REMOVE_AND_UNMAP, 0])?;
        let monitor = &*Box::leak(Box::new(monitor));
        ferrofab_os::internal::spawn_deaf("ferrofab-memory", || monitor.run())?;
        // A thread allocates as it starts.
        while !monitor.running.load(Acquire) {
            thread::yield_now();
        }
        Ok(monitor)
    }

    fn control<const WORDS: usize>(&self, number: u8, mut argument: [u64; WORDS]) -> io::Result<()> {
        let request = rustix::ioctl::opcode::read_write::<[u64; WORDS]>(API as u8, number);
        // SAFETY: the request names the argument's size, and these three touch no other memory.
        let status = unsafe { libc::ioctl(self.file.as_raw_fd(), request as _, argument.as_mut_ptr()) };
        if status == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
    }

    fn log(&self) -> MutexGuard<'_, Log> {
        self.log.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn run(&self) {
        self.running.store(true, Release);
        loop {
            let mut watched = libc::pollfd { fd: self.file.as_raw_fd(), events: libc::POLLIN, revents: 0 };
            // SAFETY: it is one valid entry.
            unsafe { libc::poll(&mut watched, 1, -1) };
            // Reading lets the changing call return, so the log is locked from before that.
            let mut log = self.log();
            let mut event = [0_u64; 4];
            if rustix::io::read(&self.file, zerocopy::IntoBytes::as_mut_bytes(&mut event[..])).is_ok() {
                let [kind, start, end, len] = event.map(|word| word as usize);
                let end = if kind as u8 == EVENT_REMAP { start + len } else { end };
                let at = log.count % REMEMBERED;
                log.changes[at] = Change { start, end, still_mapped: kind as u8 == EVENT_REMOVE };
                log.count += 1;
            }
        }
    }

    /// Watches whole pages. It fails if another `userfaultfd` has some of them.
    pub(super) fn watch(&self, range: &Range<usize>) -> bool {
        self.control(IOCTL_REGISTER, [range.start as u64, range.len() as u64, MODE_WRITE_PROTECT, 0]).is_ok()
    }

    /// Whether every change so far is in the log. An unmapping takes effect before its event is sent, so another thread
    /// may have the address again by then. The kernel refuses all write protection meanwhile, even of an empty range.
    pub(super) fn is_settled(&self) -> bool {
        (0..TRIES).any(|_| {
            let asked = self.control(IOCTL_WRITE_PROTECT, [0; 3]);
            let changing = asked.is_err_and(|error| error.raw_os_error() == Some(libc::EAGAIN));
            if changing {
                thread::yield_now();
            }
            !changing
        })
    }

    /// The change after the first `seen`, which it counts.
    pub(super) fn next_change(&self, seen: &mut usize) -> Option<Change> {
        let log = self.log();
        if log.count - *seen > REMEMBERED {
            *seen = log.count;
            return Some(Change { start: 0, end: usize::MAX, still_mapped: false });
        }
        let change = (*seen < log.count).then(|| log.changes[*seen % REMEMBERED])?;
        *seen += 1;
        Some(change)
    }
}

fn warn(error: &io::Error) {
    let text = format!("verbs copies long messages, since it cannot watch memory with userfaultfd: {error}");
    ferrofab_os::internal::after_unlock(move || ferrofab_os::internal::warn_once("userfaultfd", text));
}
