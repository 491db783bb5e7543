//! Shared transmit and receive contexts.

use std::ffi::{c_int, c_void};
use std::sync::{Arc, Mutex, OnceLock};

use ferrofab::{
    CompletionQueue, EndpointId, Memory, RecvOptions, SharedReceiveContext, SharedTransmitContext,
};
use ferrofab_ofi_sys::*;

use crate::abi::*;
use crate::cq::Queue;
use crate::domain::Domain;
use crate::endpoint::{self, Reports};
use crate::errors::{AGAIN, Outcome, UNSUPPORTED};
use crate::receive::Receiving;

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

/// libfabric gives a shared receive context no queue of its own, so it takes that of its first endpoint.
pub(crate) struct Started {
    pub(crate) inner: Arc<dyn SharedReceiveContext>,
    /// Weak, since a program may close the queue first.
    pub(crate) queue: std::sync::Weak<Queue>,
    pub(crate) silent: [bool; 2],
}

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
    fn recv(&self, memory: Memory, mut options: RecvOptions, flags: u64) -> Outcome {
        options.silent = self.silent[usize::from(flags & FI_COMPLETION != 0)];
        Ok(self.inner.recv(memory, &options)?)
    }
}

impl SharedReceive {
    /// The library's context, which the first call opens.
    pub(crate) fn start(
        &self,
        reports: &Reports,
        queue: &Arc<dyn CompletionQueue>,
    ) -> Outcome<Arc<dyn SharedReceiveContext>> {
        let mut early = locked(&self.early);
        if let Some(started) = self.started.get() {
            return Ok(Arc::clone(&started.inner));
        }
        let started = Started {
            inner: self.domain.inner.shared_receive_context(queue)?,
            queue: reports.queue.as_ref().map(Arc::downgrade).unwrap_or_default(),
            silent: [0, FI_COMPLETION].map(|flags| reports.is_silent(flags)),
        };
        early.drain(..).try_for_each(|(memory, options, flags)| started.recv(memory, options, flags))?;
        Ok(Arc::clone(&self.started.get_or_init(|| started).inner))
    }

    pub(crate) fn recv(&self, memory: Memory, options: RecvOptions, flags: u64) -> Outcome {
        if let Some(started) = self.started.get() {
            return started.recv(memory, options, flags);
        }
        let mut early = locked(&self.early);
        match self.started.get() {
            Some(started) => return started.recv(memory, options, flags),
            None if early.len() >= self.domain.inner.info().attributes.receive_depth => return Err(AGAIN),
            None => early.push((memory, options, flags)),
        }
        Ok(())
    }

    /// Before any endpoint there is no queue to report on.
    pub(crate) fn cancel(&self, context: u64) {
        let mut early = locked(&self.early);
        if let Some(started) = self.started.get() {
            started.inner.cancel(context);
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

entry! {
    pub(crate) fn open_transmit(
        domain: *mut fid_domain, attr: *mut fi_tx_attr, out: *mut *mut fid_stx, context: *mut c_void,
    ) -> c_int {
        let domain = Domain::share(domain)?;
        let depth = attr.as_ref().map(|attr| attr.size).filter(|size| *size > 0);
        let inner = domain.inner.shared_transmit_context(depth.unwrap_or(domain.inner.info().attributes.transmit_depth))?;
        let head = Head::new(fid_stx { fid: SharedTransmit::fid(context), ops: table(&endpoint::OPS) });
        SharedTransmit { head, inner, _domain: domain }.give(out)
    }

    pub(crate) fn open_receive(
        domain: *mut fid_domain, attr: *mut fi_rx_attr, out: *mut *mut fid_ep, context: *mut c_void,
    ) -> c_int {
        SharedReceive {
            head: endpoint::head(SharedReceive::fid(context)),
            started: OnceLock::new(),
            early: Mutex::default(),
            receiving: Receiving::new(attr.as_ref().map_or(0, |attr| attr.op_flags)),
            domain: Domain::share(domain)?,
        }
        .give(out)
    }
}
