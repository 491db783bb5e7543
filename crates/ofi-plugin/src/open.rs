//! Opening a fabric and a domain.
//!
//! Their tables name the call that opens each other object, and those objects hold their fabric or domain. So the tables
//! are here, above all of them.

use std::ffi::{c_int, c_void};

use ferrofab::Hints;
use ferrofab_ofi_sys::*;

use crate::abi::*;
use crate::counter::Counter;
use crate::cq::Queue;
use crate::domain::Domain;
use crate::eq::Events;
use crate::errors::{AGAIN, INVALID, NO_DATA};
use crate::fabric::Fabric;
use crate::getinfo::{fabric_name, offers};
use crate::info::Description;
use crate::{atomic, av, cm, collective, counter, cq, endpoint, eq, mr, scalable};

static FABRIC_OPS: fi_ops_fabric = fi_ops_fabric {
    size: size_of::<fi_ops_fabric>(),
    domain: Some(open_domain),
    passive_ep: Some(cm::open_passive),
    eq_open: Some(eq::open),
    wait_open: Some(no3),
    trywait: Some(trywait),
    domain2: Some(no5),
};

static DOMAIN_OPS: fi_ops_domain = fi_ops_domain {
    size: size_of::<fi_ops_domain>(),
    av_open: Some(av::open),
    cq_open: Some(cq::open),
    endpoint: Some(endpoint::open),
    scalable_ep: Some(scalable::open),
    cntr_open: Some(counter::open),
    poll_open: Some(no3),
    stx_ctx: Some(endpoint::open_shared_transmit),
    srx_ctx: Some(endpoint::open_shared_receive),
    query_atomic: Some(atomic::query),
    query_collective: Some(collective::query),
    endpoint2: Some(no5),
};

entry! {
    pub(crate) fn open_fabric(attr: *mut fi_fabric_attr, out: *mut *mut fid_fabric, context: *mut c_void) -> c_int {
        let (name, api_version) = (text(given(attr)?.name), given(attr)?.api_version);
        let named = |offer: &_| name.as_ref().is_none_or(|name| *name == fabric_name(offer));
        let inner = offers(Hints::new())?.into_iter().find(named).ok_or(NO_DATA)?.open()?;
        let head = Head::new(fid_fabric { fid: Fabric::fid(context), ops: table(&FABRIC_OPS), api_version });
        Fabric::new(head, inner, api_version).give(out)
    }

    fn open_domain(fabric: *mut fid_fabric, info: *mut fi_info, out: *mut *mut fid_domain, context: *mut c_void) -> c_int {
        let (fabric, description) = (Fabric::share(fabric)?, Description::read(info)?);
        let head = Head::new(fid_domain { fid: Domain::fid(context), ops: table(&DOMAIN_OPS), mr: table(&mr::OPS) });
        Domain::open(head, fabric, description)?.give(out)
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
