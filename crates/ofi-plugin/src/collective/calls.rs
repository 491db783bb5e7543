//! The collective calls, and `fi_query_collective`.

use std::ffi::c_int;
use std::ptr::{null, null_mut};

use ferrofab::{AtomicOp, CompletionLevel, Datatype};
use ferrofab_collective::{Call, Reduction};
use ferrofab_ofi_sys::*;

use super::group::{Group, Input, Request};
use super::join::{carriers, id_of};
use crate::abi::*;
use crate::domain::Domain;
use crate::endpoint::Endpoint;
use crate::errors::{BAD_FLAGS, Errno, INVALID, Outcome};

const NOT_SUPPORTED: Errno = Errno(libc::EOPNOTSUPP);

const DELIVERED: u64 = FI_TRANSMIT_COMPLETE | FI_DELIVERY_COMPLETE;
const FLAGS: u64 =
    FI_COMPLETION | FI_MORE | FI_INJECT_COMPLETE | DELIVERED | FI_COLLECTIVE | FI_SEND | FI_RECV;

const MAX_MEMBERS: usize = 1 << 24;
/// With the most members, all the blocks and their scratch memory can still be addressed.
const MAX_BLOCK: usize = 1 << 35;

/// The calls that only move elements take types that ferrofab cannot combine.
fn size_of_element(datatype: fi_datatype) -> Outcome<usize> {
    match datatype {
        FI_FLOAT8_E4M3 | FI_FLOAT8_E5M2 => Ok(1),
        FI_FLOAT16 | FI_BFLOAT16 => Ok(2),
        FI_FLOAT_COMPLEX => Ok(8),
        FI_DOUBLE_COMPLEX | FI_LONG_DOUBLE | FI_INT128 | FI_UINT128 => Ok(16),
        FI_LONG_DOUBLE_COMPLEX => Ok(32),
        _ => Datatype::ALL.get(datatype as usize).map(|datatype| datatype.size()).ok_or(NOT_SUPPORTED),
    }
}

fn reduction(datatype: fi_datatype, op: fi_op) -> Outcome<Reduction> {
    let (op, datatype) =
        AtomicOp::ALL.get(op as usize).zip(Datatype::ALL.get(datatype as usize)).ok_or(NOT_SUPPORTED)?;
    Ok(Reduction::new(*op, *datatype)?)
}

/// A call's arrays. `count` is the elements of one block.
struct Arrays {
    input: Bytes,
    output: Room,
    count: usize,
    datatype: fi_datatype,
}

const NO_ARRAYS: Arrays = Arrays { input: null(), output: null_mut(), count: 0, datatype: FI_UINT8 };

/// # Safety
///
/// `ep` is open. The arrays are null, or have the blocks that the call takes here and are left to it until it completes.
unsafe fn post(
    ep: *mut fid_ep,
    group: fi_addr_t,
    Arrays { input, output, count, datatype }: Arrays,
    (flags, context): (u64, Context),
    call: impl FnOnce(&Group) -> Outcome<Call>,
) -> Outcome<isize> {
    // SAFETY: the caller's promise.
    let endpoint = unsafe { Endpoint::at(ep) }?;
    let (driver, companion) = carriers(endpoint)?;
    if flags & !FLAGS != 0 {
        return Err(BAD_FLAGS);
    }
    let block = count.saturating_mul(size_of_element(datatype)?);
    let level = if flags & DELIVERED == 0 { CompletionLevel::Reusable } else { CompletionLevel::Delivered };
    let silent = endpoint.live()?.transmit.is_silent(flags);
    let post = |group: &mut Group| {
        group.check(companion, endpoint.domain.inner.info().attributes.transmit_depth)?;
        let (call, (rank, size)) = (call(group)?, group.place());
        if block > MAX_BLOCK || size > MAX_MEMBERS {
            return Err(Errno(libc::EMSGSIZE));
        }
        let (inputs, outputs) = call.blocks(rank, size);
        let (input_len, output_len) = (inputs * block, outputs * block);
        plausible(input.cast::<u8>(), input_len)?;
        plausible(output.cast::<u8>(), output_len)?;
        let shared_end = input.addr().saturating_add(input_len).min(output.addr().saturating_add(output_len));
        let in_place = input == output && matches!(call, Call::Reduce { .. } | Call::Allreduce(_));
        let input = match input.addr().max(output.addr()) < shared_end && !in_place {
            // SAFETY: the caller's promise.
            true => Input::Copy(unsafe { array(input.cast(), input_len) }?.to_vec()),
            // An array that is not used may be anything, even the other one.
            false => Input::At(if input_len == 0 { 0 } else { number(input.cast_mut()) }),
        };
        let output = if output_len == 0 { 0 } else { number(output) };
        group.push(Request { call, block, input, output, level, context: number(context), silent });
        Ok(())
    };
    driver.post(id_of(group)?, post).map(|()| 0)
}

pub(crate) static OPS: fi_ops_collective = fi_ops_collective {
    size: size_of::<fi_ops_collective>(),
    barrier: Some(barrier),
    broadcast: Some(broadcast),
    alltoall: Some(alltoall),
    allreduce: Some(allreduce),
    allgather: Some(allgather),
    reduce_scatter: Some(reduce_scatter),
    reduce: Some(reduce),
    scatter: Some(scatter),
    gather: Some(gather),
    // No function of libfabric's leads here.
    msg: Some(no6),
    barrier2: Some(barrier2),
};

entry! {
    pub(crate) fn query(
        domain: *mut fid_domain, call: fi_collective_op, attr: *mut fi_collective_attr, flags: u64,
    ) -> c_int {
        let (domain, attr) = (Domain::at(domain)?, attr.as_mut().ok_or(INVALID)?);
        domain.collectives.as_ref().ok_or(NOT_SUPPORTED)?;
        // The manual has `FI_SCATTER` as a flag that asks about reduce-scatter, which takes what allreduce does.
        if flags != 0 && flags != FI_SCATTER.into() {
            return Err(BAD_FLAGS);
        }
        let size = match call {
            _ if attr.mode != 0 => return Err(INVALID),
            FI_BARRIER => 0,
            FI_BROADCAST | FI_ALLTOALL | FI_ALLGATHER | FI_SCATTER | FI_GATHER => size_of_element(attr.datatype)?,
            FI_ALLREDUCE | FI_REDUCE_SCATTER | FI_REDUCE => reduction(attr.datatype, attr.op).and(size_of_element(attr.datatype))?,
            _ => return Err(NOT_SUPPORTED),
        };
        attr.datatype_attr = fi_atomic_attr { count: MAX_BLOCK.checked_div(size).unwrap_or(0), size };
        attr.max_members = MAX_MEMBERS;
        Ok(0)
    }

    fn barrier(ep: *mut fid_ep, group: u64, context: Context) -> isize {
        let flags = Endpoint::at(ep)?.flags() & FLAGS;
        Ok(barrier2(ep, group, flags, context))
    }

    fn barrier2(ep: *mut fid_ep, group: u64, flags: u64, context: Context) -> isize {
        post(ep, group, NO_ARRAYS, (flags, context), |_| Ok(Call::Barrier))
    }

    fn broadcast(
        ep: *mut fid_ep, output: Room, count: usize, _: Desc, group: u64, root: u64, datatype: fi_datatype, flags: u64,
        context: Context,
    ) -> isize {
        let arrays = Arrays { input: null(), output, count, datatype };
        post(ep, group, arrays, (flags, context), |group| Ok(Call::Broadcast { root: group.rank_of(root)? }))
    }

    fn alltoall(
        ep: *mut fid_ep, input: Bytes, count: usize, _: Desc, output: Room, _: Desc, group: u64, datatype: fi_datatype,
        flags: u64, context: Context,
    ) -> isize {
        post(ep, group, Arrays { input, output, count, datatype }, (flags, context), |_| Ok(Call::AllToAll))
    }

    fn allgather(
        ep: *mut fid_ep, input: Bytes, count: usize, _: Desc, output: Room, _: Desc, group: u64, datatype: fi_datatype,
        flags: u64, context: Context,
    ) -> isize {
        post(ep, group, Arrays { input, output, count, datatype }, (flags, context), |_| Ok(Call::AllGather))
    }

    fn allreduce(
        ep: *mut fid_ep, input: Bytes, count: usize, _: Desc, output: Room, _: Desc, group: u64, datatype: fi_datatype,
        op: fi_op, flags: u64, context: Context,
    ) -> isize {
        let call = |_: &Group| reduction(datatype, op).map(Call::Allreduce);
        post(ep, group, Arrays { input, output, count, datatype }, (flags, context), call)
    }

    fn reduce_scatter(
        ep: *mut fid_ep, input: Bytes, count: usize, _: Desc, output: Room, _: Desc, group: u64, datatype: fi_datatype,
        op: fi_op, flags: u64, context: Context,
    ) -> isize {
        let call = |_: &Group| reduction(datatype, op).map(Call::ReduceScatter);
        post(ep, group, Arrays { input, output, count, datatype }, (flags, context), call)
    }

    fn reduce(
        ep: *mut fid_ep, input: Bytes, count: usize, _: Desc, output: Room, _: Desc, group: u64, root: u64,
        datatype: fi_datatype, op: fi_op, flags: u64, context: Context,
    ) -> isize {
        let call = |group: &Group| Ok(Call::Reduce { root: group.rank_of(root)?, reduction: reduction(datatype, op)? });
        post(ep, group, Arrays { input, output, count, datatype }, (flags, context), call)
    }

    fn scatter(
        ep: *mut fid_ep, input: Bytes, count: usize, _: Desc, output: Room, _: Desc, group: u64, root: u64,
        datatype: fi_datatype, flags: u64, context: Context,
    ) -> isize {
        let call = |group: &Group| Ok(Call::Scatter { root: group.rank_of(root)? });
        post(ep, group, Arrays { input, output, count, datatype }, (flags, context), call)
    }

    fn gather(
        ep: *mut fid_ep, input: Bytes, count: usize, _: Desc, output: Room, _: Desc, group: u64, root: u64,
        datatype: fi_datatype, flags: u64, context: Context,
    ) -> isize {
        let call = |group: &Group| Ok(Call::Gather { root: group.rank_of(root)? });
        post(ep, group, Arrays { input, output, count, datatype }, (flags, context), call)
    }
}
