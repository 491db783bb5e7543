//! Connection requests, from their `FI_CONNREQ` event until they are accepted, rejected or closed.

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use ferrofab::ConnectionRequest;
use ferrofab_ofi_sys::*;

use crate::abi::*;
use crate::errors::{INVALID, Outcome};

/// What `fi_info::handle` points to in an `FI_CONNREQ` event.
#[repr(C)]
pub(crate) struct Request {
    head: Head<fid>,
    /// The passive endpoint's handle.
    listener: u64,
    /// Tells it from an earlier request at the same address.
    serial: u64,
    inner: ConnectionRequest,
}

/// By handle. C may use a handle that is spent, and that must be an error.
static REQUESTS: Mutex<BTreeMap<u64, Box<Request>>> = Mutex::new(BTreeMap::new());

static REQUEST_OPS: fi_ops = fi_ops {
    size: size_of::<fi_ops>(),
    close: Some(close_request),
    bind: Some(no3),
    control: Some(no3),
    ops_open: Some(no5),
    tostr: Some(no3),
    ops_set: Some(no5),
};

impl Request {
    /// Returns the handle.
    pub(crate) fn keep(listener: u64, inner: ConnectionRequest) -> u64 {
        let head = Head::new(fid {
            fclass: FI_CLASS_CONNREQ,
            context: std::ptr::null_mut(),
            ops: table(&REQUEST_OPS),
        });
        static SERIALS: AtomicU64 = AtomicU64::new(0);
        let request = Box::new(Self { head, listener, serial: SERIALS.fetch_add(1, Relaxed), inner });
        let handle = number(request.head.fid().cast());
        locked(&REQUESTS).insert(handle, request);
        handle
    }

    /// The handle and the serial number, unless the handle is spent.
    pub(crate) fn identify(handle: u64) -> Option<(u64, u64)> {
        locked(&REQUESTS).get(&handle).map(|request| (handle, request.serial))
    }

    pub(crate) fn take_identified((handle, serial): (u64, u64)) -> Outcome<ConnectionRequest> {
        let mut requests = locked(&REQUESTS);
        requests.get(&handle).filter(|request| request.serial == serial).ok_or(INVALID)?;
        Ok(requests.remove(&handle).ok_or(INVALID)?.inner)
    }

    pub(crate) fn take(handle: u64) -> Outcome<ConnectionRequest> {
        Ok(locked(&REQUESTS).remove(&handle).ok_or(INVALID)?.inner)
    }

    /// Rejects those that came to the passive endpoint with this handle.
    pub(crate) fn reject_all(listener: u64) {
        locked(&REQUESTS).retain(|_, request| request.listener != listener);
    }
}

entry! {
    fn close_request(handle: *mut fid) -> c_int {
        Request::take(number(handle.cast())).map(|_| 0)
    }
}
