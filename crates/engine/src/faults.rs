//! The faults that more than one owner reports, and the checks of posted memory.

use std::time::Duration;

use ferrofab_core::{ErrorKind, Fault, Memory};

use crate::limits::{MAX_INJECT, MAX_MESSAGE, MAX_PARTS};

pub(crate) const fn invalid(reason: &'static &'static str) -> Fault {
    Fault::new(ErrorKind::InvalidArgument, reason)
}

pub(crate) const fn violation(reason: &'static &'static str) -> Fault {
    Fault::new(ErrorKind::Protocol, reason)
}

pub(crate) const fn would_block(reason: &'static &'static str) -> Fault {
    Fault::new(ErrorKind::WouldBlock, reason)
}

pub(crate) const CANCELLED: Fault = Fault::new(ErrorKind::Cancelled, &"the program cancelled it");
pub(crate) const CLOSED: Fault = Fault::new(ErrorKind::Cancelled, &"its endpoint was closed or shut down");
pub(crate) const PEER_GAVE_UP: Fault =
    Fault::new(ErrorKind::PeerGaveUp, &"it cancelled its side, or that timed out");
const SILENT_BUFFER: Fault = invalid(
    &"a silent operation cannot give its buffer back; use raw memory or, to send, a pool or a shared buffer",
);

const ENFILE: i32 = 23;
const EMFILE: i32 = 24;
const ECONNREFUSED: i32 = 111;

/// Whether a dial has reached a host at which nobody listens.
pub(crate) fn is_refusal(fault: Fault) -> bool {
    fault.os_code() == Some(ECONNREFUSED)
}

/// Whether descriptors were lacking.
pub fn is_shortage(fault: Fault) -> bool {
    fault.kind() == ErrorKind::Exhausted && matches!(fault.os_code(), Some(ENFILE | EMFILE))
}

pub(crate) fn shortage() -> Fault {
    Fault::os(&"other links need the last descriptors", &std::io::Error::from_raw_os_error(EMFILE))
}

#[inline]
fn check_extent(memory: &Memory, len: usize) -> Result<(), Fault> {
    if len > MAX_MESSAGE {
        Err(Fault::new(ErrorKind::TooLarge, &"the length is more than max_message"))
    } else if memory.parts().len() > MAX_PARTS {
        Err(Fault::new(ErrorKind::TooLarge, &"the list has more parts than max_parts"))
    } else {
        Ok(())
    }
}

/// Checks memory that an operation will read.
#[inline]
pub(crate) fn check_source(memory: &Memory, silent: bool) -> Result<(), Fault> {
    if silent && !memory.is_disposable() { Err(SILENT_BUFFER) } else { check_extent(memory, memory.len()) }
}

/// Checks memory that an operation will fill with at least `len` bytes.
#[inline]
pub(crate) fn check_destination(memory: &Memory, len: usize, silent: bool) -> Result<(), Fault> {
    check_extent(memory, len)?;
    if !memory.is_writable() {
        Err(invalid(&"a shared buffer cannot be written"))
    } else if len > memory.capacity() {
        Err(invalid(&"the memory is too small for the bytes to fetch"))
    } else if silent && !memory.is_raw() {
        Err(SILENT_BUFFER)
    } else {
        Ok(())
    }
}

pub(crate) fn check_inject(bytes: &[u8], timeout: Option<Duration>) -> Result<(), Fault> {
    if bytes.len() > MAX_INJECT {
        Err(Fault::new(ErrorKind::TooLarge, &"the inject is longer than max_inject"))
    } else if timeout.is_some() {
        Err(invalid(&"an inject counts as sent at once, so it takes no timeout"))
    } else {
        Ok(())
    }
}
