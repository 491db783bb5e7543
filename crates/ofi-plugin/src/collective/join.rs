//! `fi_join_collective`, and the `fid_mc` that it gives.

use std::ffi::{c_int, c_void};
use std::sync::Arc;

use ferrofab_ofi_sys::*;

use super::group::{Group, Joining, Member};
use super::set::Set;
use super::{Companion, Driver};
use crate::abi::*;
use crate::endpoint::Endpoint;
use crate::eq::Events;
use crate::errors::{BAD_FLAGS, Errno, INVALID, Outcome, UNSUPPORTED, log};

/// A group's `fi_addr_t` is its id with this bit, which no entry of an address vector has.
const GROUP: fi_addr_t = 1 << 62;

pub(super) fn id_of(address: fi_addr_t) -> Outcome<u32> {
    (address ^ GROUP).try_into().or(Err(INVALID))
}

/// What carries an endpoint's collective calls.
pub(super) fn carriers(endpoint: &Endpoint) -> Outcome<(&Driver, &Arc<Companion>)> {
    endpoint.domain.collectives.as_ref().zip(endpoint.live()?.companion.as_ref()).ok_or(UNSUPPORTED)
}

#[repr(C)]
struct Membership {
    head: Head<fid_mc>,
    id: u32,
    endpoint: Arc<Endpoint>,
    events: Arc<Events>,
}

// SAFETY: it starts with its head.
unsafe impl Object for Membership {
    const CLASS: usize = FI_CLASS_MC;

    fn close(&self) -> Outcome {
        carriers(&self.endpoint)?.0.remove(self.id);
        self.events.dismiss_handle(number(self.head.fid().cast()));
        Ok(())
    }
}

impl Membership {
    fn join(&self, set: &Set, parent: fi_addr_t, context: Context) -> Outcome {
        let (driver, companion) = carriers(&self.endpoint)?;
        let member = |name| {
            let address = set.vector.lookup(name)?;
            Ok(Member { name, peer: driver.peer(&Companion::address_for(&address)?)?, address })
        };
        let members: Vec<Member> = set.members().into_iter().map(member).collect::<Outcome<_>>()?;
        let own = self.endpoint.address()?.into();
        let (handle, context) = (number(self.head.fid().cast()), number(context));
        match members.iter().position(|member| member.address == own) {
            Some(rank) => {
                let group =
                    Group::new(self.id, Arc::clone(companion), members, rank, Joining { handle, context })?;
                driver.add(self.id, group)
            }
            None if parent == FI_ADDR_NOTAVAIL || parent == set.address() => {
                log(format_args!("the endpoint at {own} cannot join a set that lacks it"));
                Err(INVALID)
            }
            // Other providers need all of a parent group to call, whether they are in the new one or not.
            None => {
                self.events.report_join(handle, context, Ok(()));
                Ok(())
            }
        }
    }
}

entry! {
    pub(crate) fn join(
        ep: *mut fid_ep, address: *const c_void, flags: u64, out: *mut *mut fid_mc, context: Context,
    ) -> c_int {
        if flags & FI_COLLECTIVE == 0 {
            return Err(UNSUPPORTED);
        }
        if flags & !(FI_COLLECTIVE | FI_SEND | FI_RECV) != 0 {
            return Err(BAD_FLAGS);
        }
        let (endpoint, wanted) = (Endpoint::share(ep)?, given(address.cast::<fi_collective_addr>())?);
        let (driver, companion) = carriers(&endpoint)?;
        let (set, events) = (Set::at(wanted.set.cast_mut())?, companion.events.clone().ok_or(Errno(FI_ENOEQ))?);
        let id = driver.new_id();
        let head = Head::new(fid_mc { fid: Membership::fid(context), fi_addr: GROUP | u64::from(id) });
        // Another thread may read the event at once, and then use the handle.
        Membership { head, id, endpoint, events }.give(out)?;
        let handle = out.read();
        Membership::at(handle)?.join(set, wanted.coll_addr, context).map(|()| 0).inspect_err(|_| {
            drop(Arc::from_raw(handle.cast::<Membership>()));
            out.write(std::ptr::null_mut());
        })
    }
}
