//! A completion in each of C's formats.

use std::ffi::c_void;

use ferrofab::{Completion, EndpointId, ErrorKind, Fault, Memory, Operation, RecvOptions};
use ferrofab_ofi_sys::*;

use crate::abi::number;
use crate::errors::{self, Errno, ErrorData};

const _: () =
    assert!(size_of::<fi_cq_tagged_entry>() == 6 * size_of::<u64>(), "the plug-in is for 64-bit hosts");

/// The status of a peek that found nothing.
pub(crate) const NO_MESSAGE: Fault = Fault::new(ErrorKind::WouldBlock, &"no message matches");

/// The status of a success that `FI_SOURCE_ERR` makes an error entry of.
pub(crate) const UNKNOWN_SENDER: Fault =
    Fault::new(ErrorKind::UnknownPeer, &"the message arrived, but its sender is not in the address vector");

/// Where entries go, and where their sources go unless that is null.
pub(crate) type Out = (*mut c_void, *mut fi_addr_t);

/// The completion of a receive that has no message.
pub(crate) fn receive(options: &RecvOptions, endpoint: EndpointId) -> Completion {
    let mut done = Completion::new(Operation::Recv, options.context, endpoint, Memory::empty());
    done.tagged = options.tag.is_some();
    done.tag = options.tag.unwrap_or(0);
    done
}

#[inline(always)]
fn flags(done: &Completion) -> u64 {
    let kind = if done.tagged { FI_TAGGED } else { FI_MSG };
    let flags = match done.operation {
        Operation::Send => FI_SEND | kind,
        Operation::Recv => FI_RECV | kind,
        Operation::Release => FI_MULTI_RECV,
        Operation::Read => FI_RMA | FI_READ,
        Operation::Write => FI_RMA | FI_WRITE,
        Operation::Atomic if done.tagged => FI_COLLECTIVE,
        Operation::Atomic if done.memory.capacity() > 0 => FI_ATOMIC | FI_READ,
        Operation::Atomic => FI_ATOMIC | FI_WRITE,
        _ => FI_RMA | FI_REMOTE_WRITE,
    };
    flags | if done.data.is_some() { FI_REMOTE_CQ_DATA } else { 0 }
}

#[inline(always)]
fn source(done: &Completion) -> fi_addr_t {
    done.peer.map_or(FI_ADDR_NOTAVAIL, |peer| peer.index().into())
}

/// Each format is the start of the next, so an entry is its first `WORDS` words.
///
/// # Safety
///
/// `out` has room for entry `index`.
#[inline(always)]
pub(crate) unsafe fn write<const WORDS: usize>(done: &Completion, (entries, sources): Out, index: usize) {
    let start = done.memory.as_ptr();
    let in_place = done.operation == Operation::Recv && start != std::ptr::dangling_mut();
    let buffer = if in_place { number(start.cast()) } else { 0 };
    let words = [done.context, flags(done), done.len as u64, buffer, done.data.unwrap_or(0), done.tag];
    for (place, word) in words.into_iter().enumerate().take(WORDS) {
        // SAFETY: the caller's promise.
        unsafe { entries.cast::<u64>().add(index * WORDS + place).write_unaligned(word) };
    }
    if !sources.is_null() {
        // SAFETY: the caller's promise.
        unsafe { sources.add(index).write(source(done)) };
    }
}

/// # Safety
///
/// `out` is the error entry of a program built for `api_version`.
pub(crate) unsafe fn write_failure(
    failed: &Completion,
    fault: Fault,
    out: *mut fi_cq_err_entry,
    api_version: u32,
    data: &mut ErrorData,
) {
    let (errno, sender) = match fault {
        _ if fault == NO_MESSAGE => (libc::ENOMSG, None),
        _ if fault == UNKNOWN_SENDER => {
            (libc::EADDRNOTAVAIL, failed.sender.as_ref().and_then(|it| it.socket()))
        }
        _ => (Errno::from(fault.kind()).0, None),
    };
    let sender = sender.map(|address| sockaddr::encode(address).to_vec()).unwrap_or_default();
    // SAFETY: the caller's promise. It goes field by field, because the entry ended sooner before 1.20.
    unsafe {
        write::<6>(failed, (out.cast(), std::ptr::null_mut()), 0);
        // MPI tells a cancelled multi-receive buffer by both flags.
        if failed.operation == Operation::Release {
            (*out).flags |= FI_RECV | FI_MSG;
        }
        (*out).olen = failed.lost;
        (*out).err = errno;
        (*out).prov_errno = if fault == NO_MESSAGE { 0 } else { errors::record(fault) };
        data.hand_over(sender, &mut (*out).err_data, &mut (*out).err_data_size);
        if api_version >= version(1, 20) {
            (*out).src_addr = source(failed);
        }
    }
}
