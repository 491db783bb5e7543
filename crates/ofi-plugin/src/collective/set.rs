//! `fid_av_set`: an ordered choice of an address vector's entries.

use std::collections::HashSet;
use std::ffi::{c_int, c_void};
use std::sync::{Arc, Mutex};

use ferrofab_ofi_sys::*;

use crate::abi::*;
use crate::av::Vector;
use crate::errors::{BAD_FLAGS, Errno, INVALID, Outcome};

/// `FI_BARRIER_SET` to `FI_GATHER_SET`. Every set can do all of them.
const CALLS: u64 = (FI_GATHER_SET << 1) - FI_BARRIER_SET;

#[derive(Clone, Default)]
struct Members {
    order: Vec<fi_addr_t>,
    all: HashSet<fi_addr_t>,
}

impl Members {
    /// Whether it is new.
    fn push(&mut self, address: fi_addr_t) -> bool {
        let is_new = self.all.insert(address);
        self.order.extend(is_new.then_some(address));
        is_new
    }

    fn retain(&mut self, keeps: impl Fn(&fi_addr_t) -> bool) {
        self.order.retain(&keeps);
        self.all.retain(&keeps);
    }
}

#[repr(C)]
pub(super) struct Set {
    head: Head<fid_av_set>,
    pub(super) vector: Arc<Vector>,
    members: Mutex<Members>,
}

// SAFETY: it starts with its head.
unsafe impl Object for Set {
    const CLASS: usize = FI_CLASS_AV_SET;
}

impl Set {
    pub(super) fn members(&self) -> Vec<fi_addr_t> {
        locked(&self.members).order.clone()
    }

    pub(super) fn address(&self) -> fi_addr_t {
        number(self.head.fid().cast())
    }

    fn combine(&self, other: &Self, change: impl FnOnce(&mut Members, Members)) -> Outcome<c_int> {
        Arc::ptr_eq(&self.vector, &other.vector).then_some(()).ok_or(INVALID)?;
        // A copy, since the two may be one.
        let theirs = locked(&other.members).clone();
        change(&mut locked(&self.members), theirs);
        Ok(0)
    }
}

fn first_members(vector: &Vector, attr: &fi_av_set_attr) -> Outcome<Members> {
    let (start, end, stride) = match (attr.start_addr, attr.end_addr) {
        _ if attr.flags & FI_UNIVERSE != 0 => (0, FI_ADDR_NOTAVAIL, 1),
        (FI_ADDR_NOTAVAIL, FI_ADDR_NOTAVAIL) => return Ok(Members::default()),
        (start, end) if start > end || end == FI_ADDR_NOTAVAIL || attr.stride == 0 => return Err(INVALID),
        (start, end) => (start, end, attr.stride),
    };
    let chosen =
        |address: &fi_addr_t| (start..=end).contains(address) && (address - start).is_multiple_of(stride);
    let order: Vec<_> = vector.addresses().filter(chosen).collect();
    Ok(Members { all: order.iter().copied().collect(), order })
}

static OPS: fi_ops_av_set = fi_ops_av_set {
    size: size_of::<fi_ops_av_set>(),
    set_union: Some(union),
    intersect: Some(intersect),
    diff: Some(diff),
    insert: Some(insert),
    remove: Some(remove),
    addr: Some(address),
};

entry! {
    pub(crate) fn open(
        av: *mut fid_av, attr: *mut fi_av_set_attr, out: *mut *mut fid_av_set, context: *mut c_void,
    ) -> c_int {
        let (vector, attr) = (Vector::share(av)?, given(attr)?);
        if attr.flags & !(FI_UNIVERSE | CALLS) != 0 {
            return Err(BAD_FLAGS);
        }
        if attr.comm_key_size > 0 {
            return Err(Errno(libc::EOPNOTSUPP));
        }
        let head = Head::new(fid_av_set { fid: Set::fid(context), ops: table(&OPS) });
        Set { head, members: first_members(&vector, attr)?.into(), vector }.give(out)
    }

    fn union(set: *mut fid_av_set, other: *const fid_av_set) -> c_int {
        let add = |ours: &mut Members, theirs: Members| theirs.order.into_iter().for_each(|each| _ = ours.push(each));
        Set::at(set)?.combine(Set::at(other.cast_mut())?, add)
    }

    fn intersect(set: *mut fid_av_set, other: *const fid_av_set) -> c_int {
        Set::at(set)?.combine(Set::at(other.cast_mut())?, |ours, theirs| ours.retain(|each| theirs.all.contains(each)))
    }

    fn diff(set: *mut fid_av_set, other: *const fid_av_set) -> c_int {
        Set::at(set)?.combine(Set::at(other.cast_mut())?, |ours, theirs| ours.retain(|each| !theirs.all.contains(each)))
    }

    fn insert(set: *mut fid_av_set, address: fi_addr_t) -> c_int {
        let set = Set::at(set)?;
        set.vector.lookup(address)?;
        locked(&set.members).push(address).then_some(0).ok_or(INVALID)
    }

    fn remove(set: *mut fid_av_set, address: fi_addr_t) -> c_int {
        let mut members = locked(&Set::at(set)?.members);
        members.all.remove(&address).then_some(()).ok_or(INVALID)?;
        members.order.retain(|each| *each != address);
        Ok(0)
    }

    fn address(set: *mut fid_av_set, out: *mut fi_addr_t) -> c_int {
        put(out, Set::at(set)?.address()).map(|()| 0)
    }
}
