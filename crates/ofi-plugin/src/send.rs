//! Sending messages, tagged or not.

use std::ffi::c_void;

use ferrofab::{CompletionLevel, Fault, Memory, Post, SendOptions, SharedBuffer};
use ferrofab_ofi_sys::*;

use crate::abi::*;
use crate::buffers::{Buffers, many, one};
use crate::endpoint::Endpoint;
use crate::errors::{BAD_FLAGS, Errno, Outcome};

const DELIVERED: u64 = FI_TRANSMIT_COMPLETE | FI_DELIVERY_COMPLETE;
/// What a send, an RMA or an atomic operation may be flagged with.
pub(crate) const FLAGS: u64 = FI_COMPLETION
    | FI_INJECT
    | FI_MORE
    | FI_FENCE
    | FI_TRIGGER
    | FI_PRIORITY
    | FI_REMOTE_CQ_DATA
    | FI_INJECT_COMPLETE
    | DELIVERED
    | FI_MATCH_COMPLETE;

pub(crate) fn checked(flags: u64) -> Outcome<u64> {
    // Programs pass the kind of the operation too, and libfabric's own providers let them.
    let kinds = FI_MSG | FI_TAGGED | FI_RMA | FI_ATOMIC | FI_SEND | FI_READ | FI_WRITE;
    (flags & !(FLAGS | kinds) == 0).then_some(flags).ok_or(BAD_FLAGS)
}

impl Endpoint {
    /// Many programs try again without reading a queue, so a post that would block makes progress itself.
    #[cold]
    pub(crate) fn refusal(&self, fault: Fault) -> Errno {
        if fault.would_block() {
            self.domain.inner.progress();
        }
        fault.into()
    }

    /// With `FI_INJECT` the caller's buffer is free at once, so the operation gets a copy.
    #[inline(never)]
    pub(crate) fn outgoing(&self, buffers: Buffers, flags: u64) -> Outcome<Memory> {
        let memory = buffers.memory(&self.domain)?;
        if flags & FI_INJECT == 0 {
            return Ok(memory);
        }
        if memory.len() > self.domain.inner.info().attributes.max_inject {
            return Err(Errno(libc::EMSGSIZE));
        }
        let mut bytes = Vec::with_capacity(memory.len());
        for part in memory.parts() {
            // SAFETY: buffers to send are readable.
            bytes.extend_from_slice(unsafe { array(part.as_ptr(), part.len()) }?);
        }
        Ok(SharedBuffer::from(bytes).into())
    }
}

/// What every send has besides its bytes.
#[derive(Clone, Copy)]
struct Envelope {
    to: fi_addr_t,
    tag: Option<u64>,
    data: Option<u64>,
    context: *mut c_void,
}

#[inline(always)]
fn to(to: fi_addr_t, tag: Option<u64>, data: Option<u64>, context: *mut c_void) -> Envelope {
    Envelope { to, tag, data, context }
}

/// Without `flags`, the endpoint's own hold.
///
/// # Safety
///
/// `ep` is open, and with `FI_TRIGGER` the context is an `fi_triggered_context`.
#[inline(always)]
unsafe fn post(ep: *mut fid_ep, buffers: Buffers, envelope: Envelope, flags: Option<u64>) -> Outcome<isize> {
    // SAFETY: the caller's promise.
    let endpoint = unsafe { Endpoint::at(ep) }?;
    let (live, flags) = (endpoint.live()?, flags.unwrap_or_else(|| endpoint.flags()));
    let mut options = SendOptions::to(live.peer(envelope.to)).context(number(envelope.context));
    options.tag = envelope.tag;
    options.data = envelope.data;
    options.silent = live.transmit.is_silent(flags);
    options.more = flags & FI_MORE != 0;
    options.fence = flags & FI_FENCE != 0;
    if flags & live.surer != 0 {
        options.level = if flags & FI_MATCH_COMPLETE == 0 {
            CompletionLevel::Delivered
        } else {
            CompletionLevel::Matched
        };
    }
    let posted = match buffers.plain().filter(|_| flags & (FI_INJECT | FI_TRIGGER) == 0) {
        Some(memory) => live.inner.send(memory(), &options),
        None if flags & FI_TRIGGER != 0 => {
            // SAFETY: with this flag, the context is the condition.
            return unsafe { endpoint.trigger(Post::Send(endpoint.outgoing(buffers, flags)?, options)) };
        }
        None => live.inner.send(endpoint.outgoing(buffers, flags)?, &options),
    };
    posted.map(|()| 0).map_err(|refused| endpoint.refusal(refused.fault))
}

/// # Safety
///
/// `ep` is open, and `bytes` is null or readable for `len`.
#[inline(always)]
unsafe fn post_copy(ep: *mut fid_ep, bytes: *const c_void, len: usize, envelope: Envelope) -> Outcome<isize> {
    // SAFETY: the caller's promise.
    let (endpoint, bytes) = unsafe { (Endpoint::at(ep)?, array(bytes.cast(), len)?) };
    let live = endpoint.live()?;
    let mut options = SendOptions::to(live.peer(envelope.to));
    options.tag = envelope.tag;
    options.data = envelope.data;
    live.inner.inject(bytes, &options).map(|()| 0).map_err(|fault| endpoint.refusal(fault))
}

pub(crate) fn remote_data(flags: u64, data: u64) -> Option<u64> {
    (flags & FI_REMOTE_CQ_DATA != 0).then_some(data)
}

const NONE: Context = std::ptr::null_mut();

entry! {
    pub(crate) fn send(ep: *mut fid_ep, bytes: Bytes, len: usize, desc: Desc, peer: u64, context: Context) -> isize {
        post(ep, one(bytes, len, desc), to(peer, None, None, context), None)
    }

    pub(crate) fn tsend(
        ep: *mut fid_ep, bytes: Bytes, len: usize, desc: Desc, peer: u64, tag: u64, context: Context,
    ) -> isize {
        post(ep, one(bytes, len, desc), to(peer, Some(tag), None, context), None)
    }

    pub(crate) fn senddata(
        ep: *mut fid_ep, bytes: Bytes, len: usize, desc: Desc, data: u64, peer: u64, context: Context,
    ) -> isize {
        post(ep, one(bytes, len, desc), to(peer, None, Some(data), context), None)
    }

    pub(crate) fn tsenddata(
        ep: *mut fid_ep, bytes: Bytes, len: usize, desc: Desc, data: u64, peer: u64, tag: u64, context: Context,
    ) -> isize {
        post(ep, one(bytes, len, desc), to(peer, Some(tag), Some(data), context), None)
    }

    pub(crate) fn sendv(
        ep: *mut fid_ep, parts: *const iovec, descs: *mut Desc, count: usize, peer: u64, context: Context,
    ) -> isize {
        post(ep, many(parts, descs, count), to(peer, None, None, context), None)
    }

    pub(crate) fn tsendv(
        ep: *mut fid_ep, parts: *const iovec, descs: *mut Desc, count: usize, peer: u64, tag: u64, context: Context,
    ) -> isize {
        post(ep, many(parts, descs, count), to(peer, Some(tag), None, context), None)
    }

    pub(crate) fn sendmsg(ep: *mut fid_ep, msg: *const fi_msg, flags: u64) -> isize {
        let msg = given(msg)?;
        let envelope = to(msg.addr, None, remote_data(flags, msg.data), msg.context);
        post(ep, many(msg.msg_iov, msg.desc, msg.iov_count), envelope, Some(checked(flags)?))
    }

    pub(crate) fn tsendmsg(ep: *mut fid_ep, msg: *const fi_msg_tagged, flags: u64) -> isize {
        let msg = given(msg)?;
        let envelope = to(msg.addr, Some(msg.tag), remote_data(flags, msg.data), msg.context);
        post(ep, many(msg.msg_iov, msg.desc, msg.iov_count), envelope, Some(checked(flags)?))
    }

    pub(crate) fn inject(ep: *mut fid_ep, bytes: Bytes, len: usize, peer: u64) -> isize {
        post_copy(ep, bytes, len, to(peer, None, None, NONE))
    }

    pub(crate) fn tinject(ep: *mut fid_ep, bytes: Bytes, len: usize, peer: u64, tag: u64) -> isize {
        post_copy(ep, bytes, len, to(peer, Some(tag), None, NONE))
    }

    pub(crate) fn injectdata(ep: *mut fid_ep, bytes: Bytes, len: usize, data: u64, peer: u64) -> isize {
        post_copy(ep, bytes, len, to(peer, None, Some(data), NONE))
    }

    pub(crate) fn tinjectdata(ep: *mut fid_ep, bytes: Bytes, len: usize, data: u64, peer: u64, tag: u64) -> isize {
        post_copy(ep, bytes, len, to(peer, Some(tag), Some(data), NONE))
    }
}
