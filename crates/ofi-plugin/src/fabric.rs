//! `fid_fabric`.

use std::ffi::{c_int, c_void};
use std::sync::Arc;

use ferrofab::Hints;
use ferrofab_ofi_sys::*;

use crate::abi::*;
use crate::counter::Counter;
use crate::cq::Queue;
use crate::eq::Events;
use crate::errors::{AGAIN, INVALID, NO_DATA};
use crate::getinfo::{fabric_name, offers};
use crate::{cm, domain, eq};

#[repr(C)]
pub(crate) struct Fabric {
    head: Head<fid_fabric>,
    pub(crate) inner: Arc<dyn ferrofab::Fabric>,
    /// The version that the program was written for, which decides the size of its structures.
    pub(crate) api_version: u32,
}

// SAFETY: it starts with its head.
unsafe impl Object for Fabric {
    const CLASS: usize = FI_CLASS_FABRIC;
}

static OPS: fi_ops_fabric = fi_ops_fabric {
    size: size_of::<fi_ops_fabric>(),
    domain: Some(domain::open),
    passive_ep: Some(cm::open_passive),
    eq_open: Some(eq::open),
    wait_open: Some(no3),
    trywait: Some(trywait),
    domain2: Some(no5),
};

entry! {
    pub(crate) fn open(attr: *mut fi_fabric_attr, out: *mut *mut fid_fabric, context: *mut c_void) -> c_int {
        let (name, api_version) = (text(given(attr)?.name), given(attr)?.api_version);
        let named = |offer: &_| name.as_ref().is_none_or(|name| *name == fabric_name(offer));
        let inner = offers(Hints::new())?.into_iter().find(named).ok_or(NO_DATA)?.open()?;
        let head = Head::new(fid_fabric { fid: Fabric::fid(context), ops: table(&OPS), api_version });
        Fabric { head, inner, api_version }.give(out)
    }

    fn trywait(_: *mut fid_fabric, fids: *mut *mut fid, count: c_int) -> c_int {
        for each in array(fids, count.try_into().or(Err(INVALID))?)? {
            let each = Fid::new(*each);
            let armed = each.get::<Queue>().map(Queue::arm).or_else(|| each.get::<Events>().map(Events::arm));
            let armed = armed.or_else(|| each.get::<Counter>().map(Counter::arm));
            armed.ok_or(INVALID)??.then_some(()).ok_or(AGAIN)?;
        }
        Ok(0)
    }
}
