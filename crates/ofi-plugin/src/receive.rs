//! Receiving, peeking and cancelling, on an endpoint or a shared context.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use ferrofab::{EndpointId, Envelope, ErrorKind, Peek, Post, RecvOptions, Refused};
use ferrofab_ofi_sys::*;

use crate::abi::*;
use crate::buffers::{Buffers, many, one};
use crate::cq::Queue;
use crate::endpoint::{Endpoint, Live};
use crate::entry::{self, NO_MESSAGE};
use crate::errors::{BAD_FLAGS, BAD_STATE, Errno, INVALID, Outcome};
use crate::receiving::Receiving;
use crate::shared::SharedReceive;

/// What the calls without flags may be given as their default. Programs pass a send's flags too, which mean nothing here.
pub(crate) const DEFAULT_FLAGS: u64 = FI_MULTI_RECV | crate::send::FLAGS;
const FLAGS: u64 = DEFAULT_FLAGS | FI_RECV | FI_MSG | FI_TAGGED;

#[derive(Clone, Copy)]
pub(crate) enum Receiver<'a> {
    Endpoint(&'a Endpoint),
    Shared(&'a SharedReceive),
}

/// What a receive matches, and its context.
#[derive(Clone, Copy)]
struct Wanted {
    source: fi_addr_t,
    tag: Option<u64>,
    ignore: u64,
    context: Context,
}

#[inline(always)]
fn untagged(source: fi_addr_t, context: Context) -> Wanted {
    Wanted { source, tag: None, ignore: 0, context }
}

#[inline(always)]
fn tagged(source: fi_addr_t, tag: u64, ignore: u64, context: Context) -> Wanted {
    Wanted { source, tag: Some(tag), ignore, context }
}

/// Programs that expect only empty messages post no buffer, whatever length they give.
#[inline(always)]
fn capacity(room: Room, len: usize) -> usize {
    if room.is_null() { 0 } else { len }
}

/// In libfabric a receive can be posted after the peer has closed in good order, and then waits.
#[cold]
fn refused(endpoint: &Endpoint, live: &Live, options: &RecvOptions, refused: Refused) -> Outcome {
    match &live.receive.queue {
        _ if refused.fault.kind() != ErrorKind::PeerClosed => return Err(endpoint.refusal(refused.fault)),
        Some(queue) => queue.strand(entry::receive(options, live.inner.id())),
        None => {}
    }
    Ok(())
}

impl<'a> Receiver<'a> {
    /// # Safety
    ///
    /// As [`Fid::new`].
    #[inline(always)]
    pub(crate) unsafe fn at<F>(handle: *mut F) -> Outcome<Self> {
        // SAFETY: the caller's promise.
        let handle = unsafe { Fid::new(handle) };
        handle.get().map(Self::Endpoint).or_else(|| handle.get().map(Self::Shared)).ok_or(INVALID)
    }

    #[inline(always)]
    pub(crate) fn receiving(self) -> &'a Receiving {
        match self {
            Self::Endpoint(endpoint) => &endpoint.receiving,
            Self::Shared(context) => &context.receiving,
        }
    }

    #[inline(always)]
    fn options(self, wanted: Wanted) -> Outcome<RecvOptions> {
        let mut options = RecvOptions::new().ignore(wanted.ignore).context(number(wanted.context));
        options.tag = wanted.tag;
        options.peer = match self {
            Self::Endpoint(endpoint) => endpoint.live()?.source(wanted.source),
            Self::Shared(_) => SharedReceive::source(wanted.source),
        };
        Ok(options)
    }

    /// Without `flags`, the receiver's own hold.
    #[inline(always)]
    fn post(self, buffers: Buffers, mut options: RecvOptions, flags: Option<u64>) -> Outcome<isize> {
        let receiving = self.receiving();
        // A default of `FI_MULTI_RECV` is for untagged receives.
        let default =
            || receiving.flags.load(Relaxed) & if options.tag.is_some() { !FI_MULTI_RECV } else { !0 };
        let flags = flags.unwrap_or_else(default);
        if flags & FI_MULTI_RECV != 0 {
            options.multi = Some(receiving.min_free.load(Relaxed));
        }
        match self {
            Self::Endpoint(endpoint) => {
                let live = endpoint.live()?;
                options.silent = live.receive.is_silent(flags);
                let posted = match buffers.plain().filter(|_| flags & FI_TRIGGER == 0) {
                    Some(memory) => live.inner.recv(memory(), &options),
                    None if flags & FI_TRIGGER != 0 => {
                        // SAFETY: with this flag, the caller's context is the condition.
                        return unsafe {
                            endpoint.trigger(Post::Recv(buffers.memory(&endpoint.domain)?, options))
                        };
                    }
                    None => live.inner.recv(buffers.memory(&endpoint.domain)?, &options),
                };
                posted.or_else(|why| refused(endpoint, live, &options, why))?;
            }
            Self::Shared(_) if flags & FI_TRIGGER != 0 => return Err(BAD_FLAGS),
            Self::Shared(context) => context.recv(buffers.memory(&context.domain)?, options, flags)?,
        }
        Ok(0)
    }

    #[inline(always)]
    fn recv(self, buffers: Buffers, wanted: Wanted, flags: Option<u64>) -> Outcome<isize> {
        self.post(buffers, self.options(wanted)?, flags)
    }

    fn queue(self) -> Outcome<Arc<Queue>> {
        match self {
            Self::Endpoint(endpoint) => endpoint.live()?.receive.queue.clone(),
            Self::Shared(context) => context.started.get().and_then(|started| started.queue.upgrade()),
        }
        .ok_or(Errno(FI_ENOCQ))
    }

    /// Reports a message that was looked at or discarded, or that there was none.
    fn report(queue: &Queue, options: &RecvOptions, found: Option<Envelope>) -> Outcome<isize> {
        let mut done = entry::receive(options, EndpointId::NONE);
        match found {
            Some(Envelope { len, tag, data, peer, .. }) => {
                done.len = len;
                done.tag = tag;
                done.data = data;
                done.peer = peer;
            }
            None => done.status = Err(NO_MESSAGE),
        }
        queue.inner.write(done);
        Ok(0)
    }

    fn peek(self, mut options: RecvOptions, flags: u64) -> Outcome<isize> {
        // MPICH probes us before its own queue, and receives in the other order. A message that a probe itself brings
        // in would overtake one that had been waiting there.
        options.look_first = true;
        let action = match flags {
            _ if flags & FI_DISCARD != 0 => Peek::Discard,
            _ if flags & FI_CLAIM != 0 => Peek::Claim,
            _ => Peek::Look,
        };
        let queue = self.queue()?;
        let found = match self {
            Self::Endpoint(endpoint) => endpoint.live()?.inner.peek(&options, action),
            Self::Shared(context) => Ok(context.peek(options, action)?),
        }?;
        if let Some(envelope) = found.filter(|envelope| envelope.claim.is_some()) {
            locked(&self.receiving().claimed).insert(options.context, envelope);
        }
        Self::report(&queue, &options, found)
    }

    fn finish_claim(self, buffers: Buffers, options: RecvOptions, flags: u64) -> Outcome<isize> {
        let mut claimed = locked(&self.receiving().claimed);
        let envelope = *claimed.get(&options.context).ok_or(INVALID)?;
        let claim = envelope.claim.ok_or(INVALID)?;
        if flags & FI_DISCARD == 0 {
            self.post(buffers, options.peer(None).claim(claim), Some(flags))?;
        } else {
            match self {
                Self::Endpoint(endpoint) => endpoint.live()?.inner.discard(claim),
                Self::Shared(context) => context.started.get().ok_or(BAD_STATE)?.inner.discard(claim),
            }?;
            Self::report(&*self.queue()?, &options, Some(envelope))?;
        }
        claimed.remove(&options.context);
        Ok(0)
    }
}

entry! {
    pub(crate) fn recv(ep: *mut fid_ep, room: Room, len: usize, desc: Desc, source: u64, context: Context) -> isize {
        Receiver::at(ep)?.recv(one(room, capacity(room, len), desc), untagged(source, context), None)
    }

    pub(crate) fn trecv(
        ep: *mut fid_ep, room: Room, len: usize, desc: Desc, source: u64, tag: u64, ignore: u64, context: Context,
    ) -> isize {
        Receiver::at(ep)?.recv(one(room, capacity(room, len), desc), tagged(source, tag, ignore, context), None)
    }

    pub(crate) fn recvv(
        ep: *mut fid_ep, parts: *const iovec, descs: *mut Desc, count: usize, source: u64, context: Context,
    ) -> isize {
        Receiver::at(ep)?.recv(many(parts, descs, count), untagged(source, context), None)
    }

    pub(crate) fn trecvv(
        ep: *mut fid_ep, parts: *const iovec, descs: *mut Desc, count: usize, source: u64, tag: u64, ignore: u64,
        context: Context,
    ) -> isize {
        Receiver::at(ep)?.recv(many(parts, descs, count), tagged(source, tag, ignore, context), None)
    }

    pub(crate) fn recvmsg(ep: *mut fid_ep, msg: *const fi_msg, flags: u64) -> isize {
        let msg = given(msg)?;
        (flags & !FLAGS == 0).then_some(()).ok_or(BAD_FLAGS)?;
        let buffers = many(msg.msg_iov, msg.desc, msg.iov_count);
        Receiver::at(ep)?.recv(buffers, untagged(msg.addr, msg.context), Some(flags))
    }

    pub(crate) fn trecvmsg(ep: *mut fid_ep, msg: *const fi_msg_tagged, flags: u64) -> isize {
        let (receiver, msg) = (Receiver::at(ep)?, given(msg)?);
        // A peek or a discard has no buffers, whatever the message says.
        let buffers = many(msg.msg_iov, msg.desc, if flags & (FI_PEEK | FI_DISCARD) == 0 { msg.iov_count } else { 0 });
        let options = receiver.options(tagged(msg.addr, msg.tag, msg.ignore, msg.context))?;
        match flags & !FLAGS {
            0 => receiver.post(buffers, options, Some(flags)),
            other if other & !(FI_PEEK | FI_CLAIM | FI_DISCARD) != 0 || other == FI_DISCARD => Err(BAD_FLAGS),
            other if other & FI_PEEK != 0 => receiver.peek(options, flags),
            _ => receiver.finish_claim(buffers, options, flags),
        }
    }

    pub(crate) fn cancel(handle: *mut fid, context: Context) -> isize {
        match Receiver::at(handle)? {
            Receiver::Shared(shared) => shared.cancel(number(context)),
            Receiver::Endpoint(endpoint) => {
                let live = endpoint.live()?;
                if let (false, Some(queue)) = (live.inner.cancel(number(context)), &live.receive.queue) {
                    queue.cancel(live.inner.id(), number(context));
                }
            }
        }
        Ok(0)
    }
}
