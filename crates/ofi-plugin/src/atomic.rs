//! Atomic operations. ferrofab numbers its operations and datatypes as libfabric does.

use std::borrow::Cow;
use std::ffi::c_int;
use std::ptr::null_mut;

use ferrofab::{Atomic, AtomicOp, Datatype, Memory};
use ferrofab_ofi_sys::*;

use crate::abi::*;
use crate::buffers;
use crate::domain::Domain;
use crate::endpoint::Endpoint;
use crate::errors::{BAD_FLAGS, Errno, INVALID, Outcome};
use crate::rma::{Target, at};

/// The three families of calls, as `fi_query_atomic` flags them.
const PLAIN: u64 = 0;
const FETCHING: u64 = FI_FETCH_ATOMIC;
const COMPARING: u64 = FI_COMPARE_ATOMIC;

/// The operation, its datatype and the most elements, if a call of `family` takes it.
fn supported(
    domain: &Domain,
    family: u64,
    (datatype, op): (fi_datatype, fi_op),
) -> Outcome<(AtomicOp, Datatype, usize)> {
    let found = || {
        let (op, datatype) = (*AtomicOp::ALL.get(op as usize)?, *Datatype::ALL.get(datatype as usize)?);
        let fits = op.compares() == (family == COMPARING) && (op != AtomicOp::Read || family == FETCHING);
        let limit = domain.inner.atomic_limit(op, datatype)?;
        (fits && !domain.description.is_one_sided()).then_some((op, datatype, limit))
    };
    found().ok_or(Errno(libc::EOPNOTSUPP))
}

/// The arrays of one call. Those that its family lacks are empty.
#[derive(Default)]
struct Values<'a> {
    operands: &'a [fi_ioc],
    compare: &'a [fi_ioc],
    results: &'a [fi_ioc],
}

fn one(values: Bytes, count: usize) -> [fi_ioc; 1] {
    [fi_ioc { addr: values.cast_mut(), count }]
}

fn count(parts: &[fi_ioc]) -> usize {
    parts.iter().fold(0, |total, part| total.saturating_add(part.count))
}

/// # Safety
///
/// Each part is null, or readable for its count of elements of `size` bytes.
unsafe fn gather(parts: &[fi_ioc], size: usize) -> Outcome<Cow<'_, [u8]>> {
    // SAFETY: the caller's promise.
    let bytes = |part: &fi_ioc| unsafe { array(part.addr.cast::<u8>(), part.count.saturating_mul(size)) };
    Ok(match parts {
        [one] => bytes(one)?.into(),
        _ => parts.iter().map(bytes).collect::<Outcome<Vec<_>>>()?.concat().into(),
    })
}

/// # Safety
///
/// `ep` is open, the operands and compare values are readable, and the results may be written until it completes.
unsafe fn post(
    ep: *mut fid_ep,
    family: u64,
    values: Values,
    what: (fi_datatype, fi_op),
    target: Target,
) -> Outcome<isize> {
    // SAFETY: the caller's promise.
    let endpoint = unsafe { Endpoint::at(ep) }?;
    let (op, datatype, limit) = supported(&endpoint.domain, family, what)?;
    let (size, elements) =
        (datatype.size(), count(if op == AtomicOp::Read { values.results } else { values.operands }));
    if elements > limit {
        return Err(Errno(libc::EMSGSIZE));
    }
    // SAFETY: the caller's promise. A read has no operands to look at.
    let (operands, compare) = unsafe {
        let operands = if op == AtomicOp::Read {
            vec![0; elements * size].into()
        } else {
            gather(values.operands, size)?
        };
        (operands, gather(values.compare, size)?)
    };
    let (atomic, inner) = (Atomic::from_bytes(op, datatype, &operands, &compare), &endpoint.live()?.inner);
    let (mut options, flags) = target.options(endpoint)?;
    options.silent |= flags == INJECTED;
    // SAFETY: the caller's promise.
    let room =
        |part: &fi_ioc| unsafe { buffers::one(part.addr, part.count.saturating_mul(size), null_mut()) };
    let part = |part| room(part).memory(&endpoint.domain);
    let result = match values.results {
        _ if family == PLAIN => None,
        [one] => Some(part(one)?),
        many => Some(many.iter().map(part).collect::<Outcome<Memory>>()?),
    };
    let posted = match result {
        _ if flags & FI_TRIGGER != 0 => {
            // SAFETY: with this flag, the context is the condition.
            return unsafe { endpoint.trigger(ferrofab::Post::atomic(&atomic, result, &options)) };
        }
        Some(result) => inner.fetch_atomic(&atomic, result, &options).map_err(|refused| refused.fault),
        None => inner.atomic(&atomic, &options),
    };
    posted.map(|()| 0).map_err(|fault| endpoint.refusal(fault))
}

/// Marks `fi_inject_atomic`, which never has a completion. No caller's flags may hold this bit.
const INJECTED: u64 = 1;

/// # Safety
///
/// As [`post`], and `msg` is null or valid.
unsafe fn post_message(
    ep: *mut fid_ep,
    family: u64,
    values: Values,
    msg: *const fi_msg_atomic,
    flags: u64,
) -> Outcome<isize> {
    // SAFETY: the caller's promise.
    unsafe {
        let msg = given(msg)?;
        let [remote] = array(msg.rma_iov, msg.rma_iov_count)? else { return Err(INVALID) };
        let operands = if msg.op == FI_ATOMIC_READ { &[] } else { array(msg.msg_iov, msg.iov_count)? };
        (count(operands) <= remote.count).then_some(()).ok_or(INVALID)?;
        let target = at(msg.addr, remote.addr, remote.key, msg.context).flagged(flags, msg.data)?;
        post(ep, family, Values { operands, ..values }, (msg.datatype, msg.op), target)
    }
}

pub(crate) static OPS: fi_ops_atomic = fi_ops_atomic {
    size: size_of::<fi_ops_atomic>(),
    write: Some(write),
    writev: Some(writev),
    writemsg: Some(writemsg),
    inject: Some(inject),
    readwrite: Some(fetch),
    readwritev: Some(fetchv),
    readwritemsg: Some(fetchmsg),
    compwrite: Some(compare),
    compwritev: Some(comparev),
    compwritemsg: Some(comparemsg),
    writevalid: Some(valid::<PLAIN>),
    readwritevalid: Some(valid::<FETCHING>),
    compwritevalid: Some(valid::<COMPARING>),
};

entry! {
    pub(crate) fn query(
        domain: *mut fid_domain, datatype: fi_datatype, op: fi_op, out: *mut fi_atomic_attr, flags: u64,
    ) -> c_int {
        match flags & !FI_ATOMIC {
            family @ (PLAIN | FETCHING | COMPARING) => {
                let (_, datatype, count) = supported(Domain::at(domain)?, family, (datatype, op))?;
                put(out, fi_atomic_attr { count, size: datatype.size() }).map(|()| 0)
            }
            other if other & FI_TAGGED != 0 => Err(Errno(libc::EOPNOTSUPP)),
            _ => Err(BAD_FLAGS),
        }
    }

    fn valid<const FAMILY: u64>(ep: *mut fid_ep, datatype: fi_datatype, op: fi_op, out: *mut usize) -> c_int {
        put(out, supported(&Endpoint::at(ep)?.domain, FAMILY, (datatype, op))?.2).map(|()| 0)
    }

    fn write(
        ep: *mut fid_ep, operands: Bytes, count: usize, _: Desc,
        peer: u64, address: u64, key: u64, datatype: fi_datatype, op: fi_op, context: Context,
    ) -> isize {
        let values = Values { operands: &one(operands, count), ..Values::default() };
        post(ep, PLAIN, values, (datatype, op), at(peer, address, key, context))
    }

    fn writev(
        ep: *mut fid_ep, operands: *const fi_ioc, _: *mut Desc, count: usize,
        peer: u64, address: u64, key: u64, datatype: fi_datatype, op: fi_op, context: Context,
    ) -> isize {
        let values = Values { operands: array(operands, count)?, ..Values::default() };
        post(ep, PLAIN, values, (datatype, op), at(peer, address, key, context))
    }

    fn writemsg(ep: *mut fid_ep, msg: *const fi_msg_atomic, flags: u64) -> isize {
        post_message(ep, PLAIN, Values::default(), msg, flags)
    }

    fn inject(
        ep: *mut fid_ep, operands: Bytes, count: usize, peer: u64, address: u64, key: u64, datatype: fi_datatype, op: fi_op,
    ) -> isize {
        let target = Target { flags: Some(INJECTED), ..at(peer, address, key, null_mut()) };
        post(ep, PLAIN, Values { operands: &one(operands, count), ..Values::default() }, (datatype, op), target)
    }

    fn fetch(
        ep: *mut fid_ep, operands: Bytes, count: usize, _: Desc, results: Room, _: Desc,
        peer: u64, address: u64, key: u64, datatype: fi_datatype, op: fi_op, context: Context,
    ) -> isize {
        let values = Values { operands: &one(operands, count), compare: &[], results: &one(results, count) };
        post(ep, FETCHING, values, (datatype, op), at(peer, address, key, context))
    }

    fn fetchv(
        ep: *mut fid_ep, operands: *const fi_ioc, _: *mut Desc, count: usize,
        results: *mut fi_ioc, _: *mut Desc, result_count: usize,
        peer: u64, address: u64, key: u64, datatype: fi_datatype, op: fi_op, context: Context,
    ) -> isize {
        let operands = if op == FI_ATOMIC_READ { &[] } else { array(operands, count)? };
        let values = Values { operands, compare: &[], results: array(results, result_count)? };
        post(ep, FETCHING, values, (datatype, op), at(peer, address, key, context))
    }

    fn fetchmsg(
        ep: *mut fid_ep, msg: *const fi_msg_atomic, results: *mut fi_ioc, _: *mut Desc, result_count: usize, flags: u64,
    ) -> isize {
        post_message(ep, FETCHING, Values { results: array(results, result_count)?, ..Values::default() }, msg, flags)
    }

    fn compare(
        ep: *mut fid_ep, operands: Bytes, count: usize, _: Desc, compare: Bytes, _: Desc, results: Room, _: Desc,
        peer: u64, address: u64, key: u64, datatype: fi_datatype, op: fi_op, context: Context,
    ) -> isize {
        let values = Values { operands: &one(operands, count), compare: &one(compare, count), results: &one(results, count) };
        post(ep, COMPARING, values, (datatype, op), at(peer, address, key, context))
    }

    fn comparev(
        ep: *mut fid_ep, operands: *const fi_ioc, _: *mut Desc, count: usize,
        compare: *const fi_ioc, _: *mut Desc, compare_count: usize, results: *mut fi_ioc, _: *mut Desc, result_count: usize,
        peer: u64, address: u64, key: u64, datatype: fi_datatype, op: fi_op, context: Context,
    ) -> isize {
        let (operands, compare) = (array(operands, count)?, array(compare, compare_count)?);
        let values = Values { operands, compare, results: array(results, result_count)? };
        post(ep, COMPARING, values, (datatype, op), at(peer, address, key, context))
    }

    fn comparemsg(
        ep: *mut fid_ep, msg: *const fi_msg_atomic, compare: *const fi_ioc, _: *mut Desc, compare_count: usize,
        results: *mut fi_ioc, _: *mut Desc, result_count: usize, flags: u64,
    ) -> isize {
        let values = Values { operands: &[], compare: array(compare, compare_count)?, results: array(results, result_count)? };
        post_message(ep, COMPARING, values, msg, flags)
    }
}
