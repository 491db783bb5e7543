//! Error numbers for C, and the causes that they cannot carry.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::ffi::{CString, c_char, c_int, c_void};
use std::fmt::Display;
use std::io::Write;
use std::sync::{LazyLock, Mutex};

use ferrofab::{Error, ErrorKind, Fault, Refused};
use ferrofab_ofi_sys::*;
use tracing::Level;

use crate::abi::{locked, put_text};

/// A positive error number.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Errno(pub(crate) c_int);

pub(crate) type Outcome<T = ()> = Result<T, Errno>;

pub(crate) const AGAIN: Errno = Errno(libc::EAGAIN);
pub(crate) const INVALID: Errno = Errno(libc::EINVAL);
pub(crate) const UNSUPPORTED: Errno = Errno(libc::ENOSYS);
pub(crate) const NO_DATA: Errno = Errno(libc::ENODATA);
pub(crate) const BAD_STATE: Errno = Errno(FI_EOPBADSTATE);
pub(crate) const BAD_FLAGS: Errno = Errno(FI_EBADFLAGS);

impl From<ErrorKind> for Errno {
    fn from(kind: ErrorKind) -> Self {
        Self(match kind {
            ErrorKind::WouldBlock => libc::EAGAIN,
            ErrorKind::InvalidArgument | ErrorKind::UnknownPeer => libc::EINVAL,
            ErrorKind::Unsupported => libc::EOPNOTSUPP,
            ErrorKind::TooLarge => libc::EMSGSIZE,
            ErrorKind::WrongState => FI_EOPBADSTATE,
            ErrorKind::Truncated => FI_ETRUNC,
            ErrorKind::Cancelled => libc::ECANCELED,
            ErrorKind::TimedOut => libc::ETIMEDOUT,
            ErrorKind::Unreachable | ErrorKind::Rejected => libc::ECONNREFUSED,
            ErrorKind::Unauthorised | ErrorKind::AccessDenied | ErrorKind::OutOfRange => libc::EACCES,
            ErrorKind::PeerLost => libc::ECONNRESET,
            ErrorKind::PeerClosed => libc::ENOTCONN,
            ErrorKind::PeerGaveUp => libc::ECONNABORTED,
            ErrorKind::Protocol => libc::EPROTO,
            ErrorKind::BadKey => libc::EKEYREJECTED,
            ErrorKind::InUse => libc::EADDRINUSE,
            ErrorKind::Exhausted => libc::ENOMEM,
            ErrorKind::CountedError => FI_EAVAIL,
            _ => libc::EIO,
        })
    }
}

impl From<Error> for Errno {
    #[cold]
    fn from(error: Error) -> Self {
        log(&error);
        error.kind().into()
    }
}

impl From<Fault> for Errno {
    #[cold]
    fn from(fault: Fault) -> Self {
        if !fault.would_block() {
            log(fault);
        }
        fault.kind().into()
    }
}

impl From<Refused> for Errno {
    fn from(refused: Refused) -> Self {
        refused.fault.into()
    }
}

/// One write, so that the lines of many ranks do not mix.
pub(crate) fn say(message: impl Display) {
    let _ = std::io::stderr().write_all(format!("ferrofab: {message}\n").as_bytes());
}

/// Says why a call failed, if the user has asked libfabric for a log.
pub(crate) fn log(message: impl Display) {
    static WANTED: LazyLock<bool> = LazyLock::new(|| std::env::var_os("FI_LOG_LEVEL").is_some());
    if *WANTED {
        say(message);
    }
}

/// Has the library's own events, such as a link that changes its path, printed from the level in `FI_LOG_LEVEL` up.
pub(crate) fn show_events() {
    if let Ok(level) = std::env::var("FI_LOG_LEVEL") {
        // libfabric's `trace` lies between `warn` and `info`.
        let level = level.trim().parse().ok().filter(|level| *level != Level::TRACE).unwrap_or(Level::WARN);
        // The plug-in has its own copy of `tracing`, so only an earlier call of this can have set one.
        let _ = tracing_subscriber::fmt().with_max_level(level).with_writer(std::io::stderr).try_init();
    }
}

/// The data of a queue's last error entry, for a caller who gave no buffer.
#[derive(Default)]
pub(crate) struct ErrorData(Vec<u8>);

impl ErrorData {
    /// Sets the `err_data` and `err_data_size` of an entry.
    ///
    /// # Safety
    ///
    /// `place` is null, or what the last call left there, or writable for `size` bytes.
    pub(crate) unsafe fn hand_over(&mut self, data: Vec<u8>, place: &mut *mut c_void, size: &mut usize) {
        // An entry that is used again still names the last error's data, which is freed here.
        let has_buffer = *size > 0 && !place.is_null() && *place != self.0.as_mut_ptr().cast();
        self.0 = data;
        if has_buffer {
            *size = self.0.len().min(*size);
            // SAFETY: the caller's promise.
            unsafe { place.cast::<u8>().copy_from_nonoverlapping(self.0.as_ptr(), *size) };
        } else {
            *size = self.0.len();
            *place = if self.0.is_empty() { std::ptr::null_mut() } else { self.0.as_mut_ptr().cast() };
        }
    }
}

/// The latest causes of error entries, each under the `prov_errno` that its entry had.
static CAUSES: Mutex<VecDeque<(c_int, Fault)>> = Mutex::new(VecDeque::new());
const CAUSES_KEPT: usize = 1024;

/// The `prov_errno` by which [`explain`] finds `fault`.
pub(crate) fn record(fault: Fault) -> c_int {
    let mut causes = locked(&CAUSES);
    let number = causes.back().map_or(1, |(last, _)| last % c_int::MAX + 1);
    if causes.len() == CAUSES_KEPT {
        causes.pop_front();
    }
    causes.push_back((number, fault));
    number
}

/// `fi_cq_strerror` and `fi_eq_strerror`. Without a buffer, the text lasts until the thread's next call.
///
/// # Safety
///
/// `buffer` is null or writable for `len` bytes.
pub(crate) unsafe fn explain(number: c_int, buffer: *mut c_char, len: usize) -> *const c_char {
    thread_local!(static TEXT: RefCell<CString> = RefCell::default());
    let cause = locked(&CAUSES).iter().find(|(each, _)| *each == number).map(|(_, fault)| fault.to_string());
    let text = cause.unwrap_or_else(|| "no further cause is known".into());
    if buffer.is_null() || len == 0 {
        TEXT.set(CString::new(text).unwrap_or_default());
        return TEXT.with_borrow(|text| text.as_ptr());
    }
    // SAFETY: the caller's promise.
    unsafe { put_text(&text, buffer, len) };
    buffer
}
