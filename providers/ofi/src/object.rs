//! libfabric's objects: calling them, closing them in order, and their error numbers.

use std::any::Any;
use std::ffi::c_int;
use std::io;
use std::os::fd::BorrowedFd;
use std::ptr::{NonNull, null_mut};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use ferrofab_core::{Error, ErrorKind, Fault, Result};
use ferrofab_ofi_sys::*;

/// Calls a function in one of an object's tables, as the headers' inline functions do. It needs an `unsafe` block.
macro_rules! call {
    ($object:expr => $table:ident.$function:ident($($argument:expr),* $(,)?)) => {{
        let table = (*$object).$table;
        match if table.is_null() { None } else { (*table).$function } {
            Some(function) => $crate::object::outcome(function($($argument),*) as isize),
            None => Err($crate::object::Errno(libc::ENOSYS)),
        }
    }};
}

/// A positive error number of libfabric's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Errno(pub(crate) c_int);

pub(crate) const AGAIN: Errno = Errno(libc::EAGAIN);

pub(crate) fn outcome(returned: isize) -> Result<usize, Errno> {
    usize::try_from(returned).map_err(|_| Errno(returned.unsigned_abs() as c_int))
}

impl Errno {
    /// An error of a set-up call, which was doing `what`.
    pub(crate) fn error(self, what: &str) -> Error {
        let what = format!("libfabric failed at {what}");
        let error = match self.0 {
            FI_EOTHER.. => Error::new(Fault::from(self).kind(), format!("{what}: error {}", self.0)),
            code => Error::os(what, io::Error::from_raw_os_error(code)),
        };
        error.advise("FI_LOG_LEVEL=warn may show why")
    }
}

impl From<Errno> for Fault {
    fn from(Errno(code): Errno) -> Self {
        let os = || Fault::os(&"libfabric reports", &io::Error::from_raw_os_error(code.abs()));
        match code.abs() {
            libc::EAGAIN => Fault::new(ErrorKind::WouldBlock, &"libfabric has no room, or no link yet"),
            libc::EMSGSIZE => os().with_kind(ErrorKind::TooLarge),
            libc::EACCES | libc::EPERM => os().with_kind(ErrorKind::AccessDenied),
            libc::EOPNOTSUPP => os().with_kind(ErrorKind::Unsupported),
            // libfabric also cancels what a broken link leaves behind.
            libc::ENOTCONN | libc::ESHUTDOWN | libc::ECANCELED => os().with_kind(ErrorKind::PeerLost),
            FI_ETRUNC => Fault::new(ErrorKind::Truncated, &"the message is longer than its receive"),
            FI_ENOKEY => Fault::new(ErrorKind::InUse, &"another window has that key"),
            FI_EOPBADSTATE => {
                Fault::new(ErrorKind::WrongState, &"libfabric's endpoint is not ready for that")
            }
            FI_EOTHER.. => Fault::new(ErrorKind::Device, &"libfabric failed; FI_LOG_LEVEL=warn may show why"),
            _ => os(),
        }
    }
}

pub(crate) const fn invalid(reason: &'static &'static str) -> Fault {
    Fault::new(ErrorKind::InvalidArgument, reason)
}

pub(crate) const fn too_large(reason: &'static &'static str) -> Fault {
    Fault::new(ErrorKind::TooLarge, reason)
}

pub(crate) const fn unclaimed(reason: &'static &'static str) -> Fault {
    Fault::new(ErrorKind::Unsupported, reason)
}

pub(crate) fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// An open object, which starts with a `fid`. It keeps what it was made from until it has closed.
pub(crate) struct Object<T> {
    ptr: NonNull<T>,
    open: bool,
    parent: Arc<dyn Any + Send + Sync>,
}

// SAFETY: only providers that are `FI_THREAD_SAFE` are opened.
unsafe impl<T> Send for Object<T> {}
// SAFETY: the same.
unsafe impl<T> Sync for Object<T> {}

impl<T> Object<T> {
    /// Takes what `open` stores through its argument.
    ///
    /// # Safety
    ///
    /// If `open` succeeds, that is a new object of libfabric's which needs nothing but `parent` to stay open.
    pub(crate) unsafe fn open(
        parent: Arc<dyn Any + Send + Sync>,
        open: impl FnOnce(*mut *mut T) -> Result<usize, Errno>,
    ) -> Result<Self, Errno> {
        let mut ptr = null_mut();
        open(&raw mut ptr)?;
        Ok(Self { ptr: NonNull::new(ptr).ok_or(Errno(FI_EOTHER))?, open: true, parent })
    }

    pub(crate) fn ptr(&self) -> *mut T {
        self.ptr.as_ptr()
    }

    pub(crate) fn fid(&self) -> *mut fid {
        self.ptr().cast()
    }

    /// # Safety
    ///
    /// `other` is of the same fabric, and is not closed before this.
    pub(crate) unsafe fn bind<U>(&self, other: &Object<U>, flags: u64) -> Result<(), Errno> {
        // SAFETY: both are open, and the caller keeps `other` so.
        unsafe { call!(self.fid() => ops.bind(self.fid(), other.fid(), flags)) }.map(drop)
    }

    pub(crate) fn enable(&self) -> Result<(), Errno> {
        // SAFETY: it is open, and the command has no argument.
        unsafe { call!(self.fid() => ops.control(self.fid(), FI_ENABLE, null_mut())) }.map(drop)
    }

    /// The descriptor of a queue that was opened with `FI_WAIT_FD`.
    pub(crate) fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        let mut fd: c_int = -1;
        // SAFETY: for such a queue the command stores one descriptor, which lasts as long as the queue.
        unsafe {
            call!(self.fid() => ops.control(self.fid(), FI_GETWAIT, (&raw mut fd).cast())).ok()?;
            (fd >= 0).then(|| BorrowedFd::borrow_raw(fd))
        }
    }

    /// After `false`, libfabric may still use the memory that the object was lent.
    #[must_use]
    pub(crate) fn close(mut self) -> bool {
        self.release()
    }

    fn release(&mut self) -> bool {
        if !std::mem::take(&mut self.open) {
            return true;
        }
        // SAFETY: it is open, and nothing uses it from here on.
        let closed = unsafe { call!(self.fid() => ops.close(self.fid())) };
        if let Err(Errno(code)) = closed {
            tracing::warn!(code, "libfabric would not close an object");
            std::mem::forget(Arc::clone(&self.parent));
        }
        closed.is_ok()
    }
}

impl<T> Drop for Object<T> {
    fn drop(&mut self) {
        self.release();
    }
}

pub(crate) const NO_TIMEOUTS: Fault = Fault::new(ErrorKind::Unsupported, &"ofi has no timeouts on posts");
