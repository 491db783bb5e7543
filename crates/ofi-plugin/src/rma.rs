//! RMA reads and writes.

use ferrofab::{Post, RmaOptions, WindowDescriptor};
use ferrofab_ofi_sys::*;

use crate::abi::*;
use crate::buffers::{Buffers, many, one};
use crate::endpoint::Endpoint;
use crate::errors::{INVALID, Outcome};
use crate::send::{checked, remote_data};

/// Where an RMA or atomic operation goes, and how.
#[derive(Clone, Copy)]
pub(crate) struct Target {
    pub(crate) peer: fi_addr_t,
    pub(crate) address: u64,
    pub(crate) key: u64,
    /// The most bytes that the caller allows there.
    pub(crate) room: usize,
    pub(crate) data: Option<u64>,
    pub(crate) context: Context,
    /// Without these, the endpoint's own hold.
    pub(crate) flags: Option<u64>,
}

pub(crate) fn at(peer: fi_addr_t, address: u64, key: u64, context: Context) -> Target {
    Target { peer, address, key, room: usize::MAX, data: None, context, flags: None }
}

impl Target {
    fn data(self, data: u64) -> Self {
        Self { data: Some(data), ..self }
    }

    /// The target of one of the calls that take a message structure.
    pub(crate) fn flagged(self, flags: u64, data: u64) -> Outcome<Self> {
        Ok(Self { data: remote_data(flags, data), flags: Some(checked(flags)?), ..self })
    }

    /// The options, and the flags in force.
    pub(crate) fn options(self, endpoint: &Endpoint) -> Outcome<(RmaOptions, u64)> {
        let (live, flags) = (endpoint.live()?, self.flags.unwrap_or_else(|| endpoint.flags()));
        let mut window = WindowDescriptor::from_key(self.key);
        // A virtual address is an offset into a window that starts at zero.
        let by_device =
            endpoint.domain.description.is_one_sided() && self.key & WindowDescriptor::NOT_THE_DEVICES == 0;
        window.set_device_access(by_device.then_some((0, self.key)));
        let mut options =
            RmaOptions::at(&window, self.address).peer(live.peer(self.peer)).context(number(self.context));
        options.data = self.data;
        options.silent = live.transmit.is_silent(flags);
        options.more = flags & FI_MORE != 0;
        options.fence = flags & FI_FENCE != 0;
        Ok((options, flags))
    }
}

/// # Safety
///
/// `ep` is open.
unsafe fn post<const WRITES: bool>(ep: *mut fid_ep, buffers: Buffers, target: Target) -> Outcome<isize> {
    // SAFETY: the caller's promise.
    let endpoint = unsafe { Endpoint::at(ep) }?;
    let ((options, flags), inner) = (target.options(endpoint)?, &endpoint.live()?.inner);
    let memory = endpoint.outgoing(buffers, if WRITES { flags } else { 0 })?;
    let len = memory.len();
    (len <= target.room).then_some(()).ok_or(INVALID)?;
    if flags & FI_TRIGGER != 0 {
        // SAFETY: with this flag, the context is the condition.
        return unsafe {
            endpoint.trigger(if WRITES {
                Post::Write(memory, options)
            } else {
                Post::Read(memory, len, options)
            })
        };
    }
    let posted = if WRITES { inner.write(memory, &options) } else { inner.read(memory, len, &options) };
    posted.map(|()| 0).map_err(|refused| endpoint.refusal(refused.fault))
}

/// # Safety
///
/// `ep` is open, and `bytes` is null or readable for `len`.
unsafe fn post_copy(ep: *mut fid_ep, bytes: Bytes, len: usize, target: Target) -> Outcome<isize> {
    // SAFETY: the caller's promise.
    let (endpoint, bytes) = unsafe { (Endpoint::at(ep)?, array(bytes.cast(), len)?) };
    let posted = endpoint.live()?.inner.inject_write(bytes, &target.options(endpoint)?.0);
    posted.map(|()| 0).map_err(|fault| endpoint.refusal(fault))
}

pub(crate) static OPS: fi_ops_rma = fi_ops_rma {
    size: size_of::<fi_ops_rma>(),
    read: Some(read),
    readv: Some(with_parts::<false>),
    readmsg: Some(with_message::<false>),
    write: Some(write),
    writev: Some(with_parts::<true>),
    writemsg: Some(with_message::<true>),
    inject: Some(inject),
    writedata: Some(writedata),
    injectdata: Some(injectdata),
};

entry! {
    fn read(ep: *mut fid_ep, room: Room, len: usize, desc: Desc, peer: u64, address: u64, key: u64, context: Context) -> isize {
        post::<false>(ep, one(room, len, desc), at(peer, address, key, context))
    }

    fn write(ep: *mut fid_ep, bytes: Bytes, len: usize, desc: Desc, peer: u64, address: u64, key: u64, context: Context) -> isize {
        post::<true>(ep, one(bytes, len, desc), at(peer, address, key, context))
    }

    fn writedata(
        ep: *mut fid_ep, bytes: Bytes, len: usize, desc: Desc, data: u64, peer: u64, address: u64, key: u64, context: Context,
    ) -> isize {
        post::<true>(ep, one(bytes, len, desc), at(peer, address, key, context).data(data))
    }

    fn with_parts<const WRITES: bool>(
        ep: *mut fid_ep, parts: *const iovec, descs: *mut Desc, count: usize, peer: u64, address: u64, key: u64, context: Context,
    ) -> isize {
        post::<WRITES>(ep, many(parts, descs, count), at(peer, address, key, context))
    }

    fn with_message<const WRITES: bool>(ep: *mut fid_ep, msg: *const fi_msg_rma, flags: u64) -> isize {
        let msg = given(msg)?;
        let [remote] = array(msg.rma_iov, msg.rma_iov_count)? else { return Err(INVALID) };
        let target = Target { room: remote.len, ..at(msg.addr, remote.addr, remote.key, msg.context) };
        post::<WRITES>(ep, many(msg.msg_iov, msg.desc, msg.iov_count), target.flagged(flags, msg.data)?)
    }

    fn inject(ep: *mut fid_ep, bytes: Bytes, len: usize, peer: u64, address: u64, key: u64) -> isize {
        post_copy(ep, bytes, len, at(peer, address, key, std::ptr::null_mut()))
    }

    fn injectdata(ep: *mut fid_ep, bytes: Bytes, len: usize, data: u64, peer: u64, address: u64, key: u64) -> isize {
        post_copy(ep, bytes, len, at(peer, address, key, std::ptr::null_mut()).data(data))
    }
}
