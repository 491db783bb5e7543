//! Scalable endpoints. Transmit context `n` and receive context `n` are two handles of one endpoint, their *lane*.

use std::ffi::{c_int, c_void};
use std::net::SocketAddr;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use ferrofab_ofi_sys::*;

use crate::abi::*;
use crate::domain::Domain;
use crate::endpoint::{self, Endpoint};
use crate::errors::{BAD_STATE, Errno, INVALID, Outcome, UNSUPPORTED};
use crate::info::Description;

/// The most contexts of each kind.
pub(crate) const MAX_CONTEXTS: usize = 256;

struct State {
    /// Until it is enabled. From then on, each lane lasts as long as its contexts.
    lanes: Vec<Arc<Endpoint>>,
    address: SocketAddr,
}

#[repr(C)]
pub(crate) struct Scalable {
    head: Head<fid_ep>,
    state: Mutex<State>,
    _domain: Arc<Domain>,
}

// SAFETY: it starts with its head.
unsafe impl Object for Scalable {
    const CLASS: usize = FI_CLASS_SEP;

    fn bind(&self, other: Fid, flags: u64) -> Outcome {
        let lanes = &locked(&self.state).lanes;
        lanes.first().ok_or(BAD_STATE)?;
        lanes.iter().try_for_each(|lane| lane.bind(other, flags))
    }

    unsafe fn control(&self, command: c_int, _: *mut c_void) -> Outcome {
        if command == FI_ENABLE { self.enable().map(drop) } else { Err(UNSUPPORTED) }
    }
}

impl Scalable {
    /// Opens every lane, and returns the first one's address.
    pub(crate) fn enable(&self) -> Outcome<SocketAddr> {
        let state = &mut *locked(&self.state);
        if !state.lanes.is_empty() {
            state.lanes.iter().find(|lane| lane.handles.load(Relaxed) > 0).ok_or(BAD_STATE)?;
            let open = |index: usize, address: &_| state.lanes[index].open_at(address);
            let (address, opened) =
                ferrofab::open_consecutively::<_, Errno>(&state.address.into(), state.lanes.len(), open)?;
            state.lanes.drain(..).zip(opened).for_each(|(lane, live)| lane.start(live));
            state.address = address.socket().ok_or(INVALID)?;
        }
        Ok(state.address)
    }

    fn context(&self, index: c_int, context: *mut c_void) -> Outcome<Endpoint> {
        let lanes = &locked(&self.state).lanes;
        lanes.first().ok_or(BAD_STATE)?;
        Ok(lanes.get(index as usize).ok_or(INVALID)?.another_handle(context))
    }
}

entry! {
    pub(crate) fn open(
        domain: *mut fid_domain, info: *mut fi_info, out: *mut *mut fid_ep, context: *mut c_void,
    ) -> c_int {
        let (domain, info) = (Domain::share(domain)?, Description::read(info)?);
        if info.ep.type_ != FI_EP_RDM || info.caps & FI_NAMED_RX_CTX == 0 {
            return Err(UNSUPPORTED);
        }
        let count = Some(info.ep.tx_ctx_cnt.max(info.ep.rx_ctx_cnt).max(1)).filter(|count| *count <= MAX_CONTEXTS);
        let lanes: Vec<_> = (0..count.ok_or(INVALID)?).map(|_| Arc::new(Endpoint::new(&domain, &info, context))).collect();
        lanes.iter().for_each(|lane| lane.handles.store(0, Relaxed));
        let address = info.source.or(domain.inner.info().address.socket()).ok_or(INVALID)?;
        let head = endpoint::head(Scalable::fid(context));
        Scalable { head, state: Mutex::new(State { lanes, address }), _domain: domain }.give(out)
    }

    pub(crate) fn transmit_context(
        sep: *mut fid_ep, index: c_int, attr: *mut fi_tx_attr, out: *mut *mut fid_ep, context: *mut c_void,
    ) -> c_int {
        let handle = Scalable::at(sep)?.context(index, context)?;
        attr.as_ref().map(|attr| handle.set_flags(FI_TRANSMIT | attr.op_flags)).transpose()?;
        handle.give(out)
    }

    pub(crate) fn receive_context(
        sep: *mut fid_ep, index: c_int, attr: *mut fi_rx_attr, out: *mut *mut fid_ep, context: *mut c_void,
    ) -> c_int {
        let handle = Scalable::at(sep)?.context(index, context)?;
        attr.as_ref().map(|attr| handle.set_flags(FI_RECV | attr.op_flags)).transpose()?;
        handle.give(out)
    }
}
