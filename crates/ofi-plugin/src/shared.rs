//! Shared transmit and receive contexts.

use std::ffi::{c_int, c_void};
use std::sync::{Arc, Mutex, OnceLock, Weak};

use ferrofab::{
    CompletionQueue, EndpointId, Envelope, Fault, Memory, Peek, Peer, RecvOptions, SharedReceiveContext,
    SharedTransmitContext,
};
use ferrofab_ofi_sys::*;

use crate::abi::*;
use crate::av::Vector;
use crate::cq::{Queue, Reports};
use crate::domain::Domain;
use crate::entry;
use crate::errors::{AGAIN, BAD_STATE, Outcome, UNSUPPORTED};
use crate::receiving::Receiving;

#[repr(C)]
pub(crate) struct SharedTransmit {
    head: Head<fid_stx>,
    pub(crate) inner: Arc<dyn SharedTransmitContext>,
    _domain: Arc<Domain>,
}

// SAFETY: it starts with its head.
unsafe impl Object for SharedTransmit {
    const CLASS: usize = FI_CLASS_STX_CTX;
}

impl SharedTransmit {
    /// Without a `depth`, it has an endpoint's.
    pub(crate) fn open(head: Head<fid_stx>, domain: Arc<Domain>, depth: Option<usize>) -> Outcome<Self> {
        let depth = depth.unwrap_or(domain.inner.info().attributes.transmit_depth);
        Ok(Self { head, inner: domain.inner.shared_transmit_context(depth)?, _domain: domain })
    }
}

/// libfabric gives a shared receive context no queue of its own, so it takes that of its first endpoint.
pub(crate) struct Started {
    pub(crate) inner: Arc<dyn SharedReceiveContext>,
    /// Weak, since a program may close the queue first.
    pub(crate) queue: Weak<Queue>,
    silent: [bool; 2],
    /// Its endpoints that tell sources apart. A directed receive is posted through the first that is open.
    directing: Mutex<Vec<Directing>>,
}

pub(crate) type Directing = (Weak<dyn ferrofab::Endpoint>, Arc<Vector>);

#[repr(C)]
pub(crate) struct SharedReceive {
    head: Head<fid_ep>,
    pub(crate) started: OnceLock<Started>,
    /// The receives that came before any endpoint, with their flags.
    early: Mutex<Vec<(Memory, RecvOptions, u64)>>,
    pub(crate) receiving: Receiving,
    pub(crate) domain: Arc<Domain>,
}

// SAFETY: it starts with its head.
unsafe impl Object for SharedReceive {
    const CLASS: usize = FI_CLASS_SRX_CTX;

    /// Completions go to each endpoint's queue, whichever is bound here.
    fn bind(&self, other: Fid, _: u64) -> Outcome {
        other.get::<Queue>().map(drop).ok_or(UNSUPPORTED)
    }

    unsafe fn control(&self, command: c_int, _: *mut c_void) -> Outcome {
        (command == FI_ENABLE).then_some(()).ok_or(UNSUPPORTED)
    }
}

impl Started {
    fn recv(&self, memory: Memory, mut options: RecvOptions, flags: u64) -> Result<(), Fault> {
        options.silent = self.silent[usize::from(flags & FI_COMPLETION != 0)];
        match self.direct(&mut options) {
            Some(endpoint) => endpoint.recv(memory, &options),
            None => self.inner.recv(memory, &options),
        }
        .map_err(|refused| refused.fault)
    }

    /// The endpoint to post through, if the source counts. Its message may come through any of them.
    fn direct(&self, options: &mut RecvOptions) -> Option<Arc<dyn ferrofab::Endpoint>> {
        let source = options.peer.take()?;
        let directing = locked(&self.directing);
        let (endpoint, vector) =
            directing.iter().find_map(|(endpoint, vector)| Some((endpoint.upgrade()?, vector)))?;
        options.peer = Some(vector.peer(source.index().into()));
        options.any_endpoint = true;
        Some(endpoint)
    }
}

impl SharedReceive {
    pub(crate) fn new(head: Head<fid_ep>, domain: Arc<Domain>, flags: u64) -> Self {
        Self {
            head,
            started: OnceLock::new(),
            early: Mutex::default(),
            receiving: Receiving::new(flags),
            domain,
        }
    }

    /// The source that a receive names, until there is an address vector to look it up in.
    #[inline(always)]
    pub(crate) fn source(address: fi_addr_t) -> Option<Peer> {
        (address != FI_ADDR_UNSPEC).then(|| Peer::from_index(address.try_into().unwrap_or(u32::MAX)))
    }

    /// Has `open` make an endpoint on the library's context, which the first call opens. With a `vector`, that
    /// endpoint tells sources apart.
    pub(crate) fn attach(
        &self,
        reports: &Reports,
        queue: &Arc<dyn CompletionQueue>,
        vector: Option<Arc<Vector>>,
        open: impl FnOnce(Option<Arc<dyn SharedReceiveContext>>) -> Outcome<Arc<dyn ferrofab::Endpoint>>,
    ) -> Outcome<Arc<dyn ferrofab::Endpoint>> {
        let mut early = locked(&self.early);
        let mut new = None;
        let started = match self.started.get() {
            Some(started) => started,
            None => new.insert(Started {
                inner: self.domain.inner.shared_receive_context(queue)?,
                queue: reports.queue.as_ref().map(Arc::downgrade).unwrap_or_default(),
                silent: [0, FI_COMPLETION].map(|flags| reports.is_silent(flags)),
                directing: Mutex::default(),
            }),
        };
        let endpoint = open(Some(Arc::clone(&started.inner)))?;
        let mut directing = locked(&started.directing);
        directing.retain(|(other, _)| other.strong_count() > 0);
        directing.extend(vector.map(|vector| (Arc::downgrade(&endpoint), vector)));
        drop(directing);
        for (memory, options, flags) in early.drain(..) {
            let mut failed = entry::receive(&options, EndpointId::NONE);
            failed.status = started.recv(memory, options, flags);
            if let (Err(_), Some(queue)) = (failed.status, &reports.queue) {
                queue.inner.write(failed);
            }
        }
        new.into_iter().for_each(|new| _ = self.started.set(new));
        Ok(endpoint)
    }

    pub(crate) fn peek(&self, mut options: RecvOptions, action: Peek) -> Outcome<Option<Envelope>> {
        let started = self.started.get().ok_or(BAD_STATE)?;
        match started.direct(&mut options) {
            Some(endpoint) => Ok(endpoint.peek(&options, action)?),
            None => Ok(started.inner.peek(&options, action)?),
        }
    }

    pub(crate) fn recv(&self, memory: Memory, options: RecvOptions, flags: u64) -> Outcome {
        if let Some(started) = self.started.get() {
            return Ok(started.recv(memory, options, flags)?);
        }
        let mut early = locked(&self.early);
        match self.started.get() {
            Some(started) => return Ok(started.recv(memory, options, flags)?),
            None if early.len() >= self.domain.inner.info().attributes.receive_depth => return Err(AGAIN),
            None => early.push((memory, options, flags)),
        }
        Ok(())
    }

    /// Before any endpoint there is no queue to report on.
    pub(crate) fn cancel(&self, context: u64) {
        let mut early = locked(&self.early);
        if let Some(started) = self.started.get() {
            if let (false, Some(queue)) = (started.inner.cancel(context), started.queue.upgrade()) {
                queue.cancel(EndpointId::NONE, context);
            }
        } else if let Some(at) = early.iter().position(|(_, options, _)| options.context == context) {
            early.remove(at);
        }
    }
}

impl Drop for SharedReceive {
    fn drop(&mut self) {
        let Some(started) = self.started.take() else { return };
        let queue = started.queue.upgrade();
        Queue::discarding(queue.as_deref().as_slice(), EndpointId::NONE, || drop(started));
    }
}
