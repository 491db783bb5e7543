//! Posting sends, RMA and atomics, and lending their memory to libfabric.

use std::time::Duration;

use std::ffi::c_void;

use ferrofab_core::{
    Access, Atomic, AtomicOp, Capabilities as Can, Completion, CompletionLevel, Counted, Datatype, Fault,
    Memory, Operation, Peer, Refused, RmaOptions, Segment, SendOptions,
};
use ferrofab_ofi_sys::*;
use smallvec::SmallVec;

use crate::domain::Shared;
use crate::object::{Errno, NO_TIMEOUTS, invalid, too_large, unclaimed};
use crate::operations::{Fate, Pending};
use crate::port::Port;
use crate::region::{READS, WRITES};
use crate::window::usable_key;

/// The most bytes that are copied for one inject, or for the operands, compare values and results of one atomic.
pub(crate) const COPIED: usize = 3072;

/// Ranges in libfabric's terms.
#[derive(Default)]
pub(crate) struct Parts {
    pub(crate) ranges: SmallVec<[iovec; 4]>,
    pub(crate) descriptors: SmallVec<[*mut c_void; 4]>,
}

/// What a post is made with.
pub(crate) struct Lent {
    pub(crate) endpoint: *mut fid_ep,
    pub(crate) context: *mut c_void,
    pub(crate) memory: Parts,
    pub(crate) copy: Parts,
}

/// The first `len` bytes of `memory`, as ranges that are not empty.
fn segments(memory: &Memory, len: usize, written: bool) -> impl Iterator<Item = Segment<'_>> {
    let mut offset = 0;
    std::iter::from_fn(move || {
        let mut segment = if written { memory.destination(offset) } else { memory.source(offset) };
        segment.len = segment.len.min(len - offset);
        offset += segment.len;
        (segment.len > 0).then_some(segment)
    })
}

impl Port {
    /// Calls `post` with the first `completion.len` bytes of the memory of the operation at `place`, which stays
    /// there until libfabric reports it or the endpoint is closed.
    pub(crate) fn lend(
        &mut self,
        shared: &Shared,
        place: usize,
        post: impl FnOnce(Lent) -> Result<usize, Errno>,
    ) -> Result<(), Fault> {
        let (endpoint, context) =
            (&self.link.as_ref().ok_or(Errno(FI_EOPBADSTATE))?.endpoint, self.operations.context(place));
        let written = self.operations.pending[place].fills();
        let Pending { regions, copy, completion, .. } = &mut self.operations.pending[place];
        let mut describe = |memory: &Memory, len: usize, written: bool| -> Result<Parts, Errno> {
            let mut parts = Parts::default();
            for segment in segments(memory, len, written) {
                let access = if written { READS | WRITES } else { READS };
                // SAFETY: the operation owns the memory for longer than the regions, and what it writes is writable.
                // `close_link` closes bound regions before the endpoint.
                parts
                    .descriptors
                    .push(unsafe { shared.registrar.describe(segment, access, endpoint, regions) }?);
                parts.ranges.push(iovec { iov_base: segment.ptr.cast(), iov_len: segment.len });
            }
            // Some providers read the first entry of an empty list.
            parts.ranges.push(iovec::default());
            parts.ranges.pop();
            Ok(parts)
        };
        let (memory, copy) = (
            describe(&completion.memory, completion.len, written)?,
            describe(copy, copy.len(), completion.operation == Operation::Atomic)?,
        );
        Ok(post(Lent { endpoint: endpoint.ptr(), context, memory, copy }).map(drop)?)
    }

    /// Takes `pending`, unless `post` refuses it.
    pub(crate) fn submit(
        &mut self,
        pending: Pending,
        post: impl FnOnce(&mut Self, usize) -> Result<(), Fault>,
    ) -> Result<(), Refused> {
        let place = self.operations.insert(pending);
        post(self, place).map_err(|fault| {
            self.refused |= fault.would_block();
            Refused::new(fault, self.operations.pending.remove(place).completion.memory)
        })
    }

    /// Whether this side may transmit to `peer` now, and libfabric's name for it.
    fn target(&self, peer: Option<Peer>) -> Result<fi_addr_t, Fault> {
        match (&self.vector, &self.connection) {
            (Some(vector), _) => {
                vector.target(peer.ok_or(invalid(&"an RDM endpoint needs a peer to send to"))?)
            }
            (None, connection) => {
                connection.as_ref().map_or(Ok(()), |it| it.check_up()).map(|()| FI_ADDR_UNSPEC)
            }
        }
    }

    fn pending(
        &self,
        operation: Operation,
        (context, peer): (u64, Option<Peer>),
        memory: Memory,
        fate: Fate,
    ) -> Pending {
        let mut done = Completion::new(operation, context, self.id, memory);
        done.len = done.memory.len();
        done.peer = peer.filter(|_| self.vector.is_some());
        let counted = match operation {
            Operation::Send => Counted::SEND,
            Operation::Read => Counted::READ,
            _ => Counted::WRITE,
        };
        Pending::new(done, counted, fate)
    }

    /// The checks and flags that all transmissions have in common. `injected` is copied in place of the memory.
    fn prepare(
        &mut self,
        shared: &Shared,
        place: usize,
        (data, fence, timeout): (Option<u64>, bool, Option<Duration>),
        injected: Option<&[u8]>,
    ) -> Result<u64, Fault> {
        let (network, pending) = (&shared.network, &mut self.operations.pending[place]);
        let (mut flags, limits) = (FI_COMPLETION, &network.info.attributes);
        pending.check(limits)?;
        if timeout.is_some() {
            return Err(NO_TIMEOUTS);
        }
        if pending.completion.len > limits.max_message {
            return Err(too_large(&"the transfer is longer than max_message"));
        }
        if data.is_some() {
            network
                .require(Can::REMOTE_DATA, &"libfabric's provider has less than 64 bits of remote data")?;
            flags |= FI_REMOTE_CQ_DATA;
        }
        if fence {
            network.require(Can::FENCE, &"libfabric's provider has no fence")?;
            flags |= FI_FENCE;
        }
        if let Some(bytes) = injected {
            if bytes.len() > limits.max_inject {
                return Err(too_large(&"the inject is longer than max_inject"));
            }
            pending.copy = shared.registrar.copy(&[bytes]).into();
        }
        Ok(flags)
    }

    pub(crate) fn send(
        &mut self,
        shared: &Shared,
        payload: Payload<'_>,
        options: &SendOptions,
    ) -> Result<(), Refused> {
        let (memory, injected, fate) = payload.open(options.silent);
        let mut pending = self.pending(Operation::Send, (options.context, options.peer), memory, fate);
        pending.completion.tagged = options.tag.is_some();
        pending.completion.tag = options.tag.unwrap_or(0);
        self.submit(pending, |port, place| {
            let mut flags =
                port.prepare(shared, place, (options.data, options.fence, options.timeout), injected)?;
            flags |= match options.level {
                CompletionLevel::Reusable => FI_INJECT_COMPLETE,
                CompletionLevel::Delivered => FI_TRANSMIT_COMPLETE,
                _ => {
                    shared
                        .network
                        .require(Can::MATCH_COMPLETE, &"libfabric's provider cannot tell of a match")?;
                    FI_MATCH_COMPLETE
                }
            };
            if options.tag.is_some() {
                shared.network.require(Can::TAGGED, &"libfabric's provider has no tags")?;
            }
            let (addr, data) = (port.target(options.peer)?, options.data.unwrap_or(0));
            port.lend(shared, place, |Lent { endpoint, context, memory, copy }| {
                let mut parts = if injected.is_some() { copy } else { memory };
                let (msg_iov, desc, iov_count) = parts.lists();
                // SAFETY: the ranges and the context last until the end, and the lists for the call, as is enough
                // without `FI_ASYNC_IOV`. `prepare` has held the lists to libfabric's `iov_limit`.
                unsafe {
                    match options.tag {
                        None => {
                            let message = fi_msg { msg_iov, desc, iov_count, addr, context, data };
                            call!(endpoint => msg.sendmsg(endpoint, &message, flags))
                        }
                        Some(tag) => {
                            let message = fi_msg_tagged {
                                msg_iov,
                                desc,
                                iov_count,
                                addr,
                                tag,
                                ignore: 0,
                                context,
                                data,
                            };
                            call!(endpoint => tagged.sendmsg(endpoint, &message, flags))
                        }
                    }
                }
            })
        })
    }

    /// A write, or with `fetched` a read of that many bytes.
    pub(crate) fn rma(
        &mut self,
        shared: &Shared,
        payload: Payload<'_>,
        fetched: Option<usize>,
        options: &RmaOptions,
    ) -> Result<(), Refused> {
        let (memory, injected, fate) = payload.open(options.silent);
        let (operation, right) = if fetched.is_some() {
            (Operation::Read, Access::READ)
        } else {
            (Operation::Write, Access::WRITE)
        };
        let mut pending = self.pending(operation, (options.context, options.peer), memory, fate);
        let len = fetched.or(injected.map(<[u8]>::len)).unwrap_or(pending.completion.len);
        pending.completion.len = len;
        self.submit(pending, |port, place| {
            shared.network.require(Can::RMA, &"libfabric's provider has no RMA")?;
            let data = options.data.filter(|_| fetched.is_none());
            let flags = port.prepare(shared, place, (data, options.fence, options.timeout), injected)?;
            let addr = port.target(options.peer)?;
            let (start, key) = locate(shared, options, right, len)?;
            // It would do nothing, and rxm over verbs crashes on it.
            if len == 0 && data.is_none() && !options.fence {
                let mut pending = port.operations.pending.remove(place);
                if fetched.is_some() {
                    // SAFETY: no byte is claimed.
                    unsafe { pending.completion.memory.set_filled(0) };
                }
                port.report(pending, Ok(()));
                return Ok(());
            }
            port.lend(shared, place, |Lent { endpoint, context, memory, copy }| {
                let (mut parts, remote) =
                    (if injected.is_some() { copy } else { memory }, fi_rma_iov { addr: start, len, key });
                let ((msg_iov, desc, iov_count), data) = (parts.lists(), data.unwrap_or(0));
                let message = fi_msg_rma {
                    msg_iov,
                    desc,
                    iov_count,
                    addr,
                    rma_iov: &remote,
                    rma_iov_count: 1,
                    context,
                    data,
                };
                // SAFETY: as for a send.
                unsafe {
                    match fetched {
                        Some(_) => call!(endpoint => rma.readmsg(endpoint, &message, flags)),
                        None => {
                            call!(endpoint => rma.writemsg(endpoint, &message, flags | FI_DELIVERY_COMPLETE))
                        }
                    }
                }
            })
        })
    }

    pub(crate) fn atomic(
        &mut self,
        shared: &Shared,
        atomic: &Atomic<'_>,
        result: Option<Memory>,
        options: &RmaOptions,
    ) -> Result<(), Refused> {
        let (fetches, len) = (result.is_some(), atomic.operands.len());
        let (memory, _, fate) = Payload::Lent(result.unwrap_or_default()).open(options.silent);
        let mut pending = self.pending(Operation::Atomic, (options.context, options.peer), memory, fate);
        pending.completion.len = len;
        pending.counted = if fetches { Counted::READ } else { Counted::WRITE };
        self.submit(pending, |port, place| {
            let addr = port.target(options.peer)?;
            atomic.check()?;
            let (count, compares) = (len / atomic.datatype.size(), atomic.op.compares());
            let limit = atomic_limit(shared, atomic.op, atomic.datatype);
            if count > limit.ok_or(unclaimed(&"libfabric's provider lacks that atomic operation"))? {
                return Err(too_large(&"the array is longer than the atomic limit"));
            }
            let flags = port.prepare(shared, place, (None, options.fence, options.timeout), None)? | FI_DELIVERY_COMPLETE;
            let (start, key) = locate(shared, options, atomic.right(options.window.access), len)?;
            let pending = &mut port.operations.pending[place];
            if fetches && !pending.completion.memory.is_contiguous() {
                return Err(unclaimed(&"ofi fetches into one range, not a list"));
            }
            // libfabric has these only in forms that fetch, so their results go after the operands.
            let unwanted = !fetches && (compares || atomic.op == AtomicOp::Read);
            let spare = &[0; COPIED / 3][..if unwanted { len } else { 0 }];
            let mut copy = shared.registrar.copy(&[atomic.operands, atomic.compare, spare]);
            if atomic.op == AtomicOp::Difference {
                copy.chunks_mut(atomic.datatype.size()).for_each(|element| negate(element, atomic.datatype));
            }
            pending.copy = copy.into();
            port.lend(shared, place, |Lent { endpoint, context, mut memory, mut copy }| {
                let nth = |parts: &Parts, n: usize| fi_ioc { addr: parts.ranges[0].iov_base.wrapping_byte_add(n * len), count };
                let (operands, compare, desc) = (nth(&copy, 0), nth(&copy, 1), copy.lists().1);
                let (mut result, result_desc) =
                    if fetches { (nth(&memory, 0), memory.lists().1) } else { (nth(&copy, 1 + usize::from(compares)), desc) };
                let (remote, (datatype, op)) = (fi_rma_ioc { addr: start, count, key }, numbers(atomic.op, atomic.datatype));
                let (msg_iov, rma_iov) = (&raw const operands, &raw const remote);
                let message =
                    fi_msg_atomic { msg_iov, desc, iov_count: 1, addr, rma_iov, rma_iov_count: 1, datatype, op, context, data: 0 };
                // SAFETY: as for a send. Each array that the call uses has `count` elements.
                unsafe {
                    if compares {
                        call!(endpoint => atomic.compwritemsg(endpoint, &message, &compare, desc, 1, &mut result, result_desc, 1, flags))
                    } else if fetches || unwanted {
                        call!(endpoint => atomic.readwritemsg(endpoint, &message, &mut result, result_desc, 1, flags))
                    } else {
                        call!(endpoint => atomic.writemsg(endpoint, &message, flags))
                    }
                }
            })
        })
    }
}

impl Parts {
    pub(crate) fn lists(&mut self) -> (*const iovec, *mut *mut c_void, usize) {
        // verbs follows the first descriptor of any list, so where there are none there is no list.
        let described = self.descriptors.iter().any(|descriptor| !descriptor.is_null());
        let descriptors = if described { self.descriptors.as_mut_ptr() } else { std::ptr::null_mut() };
        (self.ranges.as_ptr(), descriptors, self.ranges.len())
    }
}

/// What a send or a write carries.
pub(crate) enum Payload<'a> {
    Lent(Memory),
    Injected(&'a [u8]),
}

impl<'a> Payload<'a> {
    fn open(self, silent: bool) -> (Memory, Option<&'a [u8]>, Fate) {
        match self {
            Self::Lent(memory) => (memory, None, if silent { Fate::Silent } else { Fate::Reported }),
            Self::Injected(bytes) => (Memory::empty(), Some(bytes), Fate::Injected),
        }
    }
}

/// The address and the key of `len` bytes of a window.
fn locate(shared: &Shared, options: &RmaOptions, right: Access, len: usize) -> Result<(u64, u64), Fault> {
    if options.stride.is_some() {
        return Err(Fault::new(ferrofab_core::ErrorKind::Unsupported, &"ofi has no strides"));
    }
    options.window.permits(right, options.offset, len as u64)?;
    let (base, key) = match options.window.device_access() {
        None if shared.network.has_mode(FI_MR_VIRT_ADDR) => {
            return Err(invalid(&"the descriptor has no address"));
        }
        known => known.unwrap_or((0, usable_key(options.window.key))),
    };
    Ok((base.wrapping_add(options.offset), key))
}

/// ferrofab numbers datatypes and operations as libfabric does. Older versions lack subtraction, so that is a sum.
fn numbers(op: AtomicOp, datatype: Datatype) -> (fi_datatype, fi_op) {
    (datatype as fi_datatype, if op == AtomicOp::Difference { FI_SUM } else { op as fi_op })
}

fn negate(element: &mut [u8], datatype: Datatype) {
    let mut word = [0; 8];
    word[..element.len()].copy_from_slice(element);
    let bits = match (u64::from_le_bytes(word), datatype) {
        (bits, Datatype::F32 | Datatype::F64) => bits ^ 1 << (8 * element.len() - 1),
        (bits, _) => bits.wrapping_neg(),
    };
    element.copy_from_slice(&bits.to_le_bytes()[..element.len()]);
}

pub(crate) fn atomic_limit(shared: &Shared, op: AtomicOp, datatype: Datatype) -> Option<usize> {
    let network = &shared.network;
    (network.info.capabilities.contains(Can::ATOMIC) && op.applies_to(datatype)).then_some(())?;
    let (domain, (number, code)) = (shared.registrar.domain.ptr(), numbers(op, datatype));
    let families: &[u64] = match op {
        AtomicOp::Read => &[FI_FETCH_ATOMIC],
        _ if op.compares() => &[FI_COMPARE_ATOMIC],
        _ => &[0, FI_FETCH_ATOMIC],
    };
    families.iter().try_fold(network.info.attributes.max_atomic / datatype.size(), |limit, family| {
        let mut attr = fi_atomic_attr::default();
        // SAFETY: the domain is open, and every version knows this operation and datatype.
        unsafe { call!(domain => ops.query_atomic(domain, number, code, &raw mut attr, *family)) }.ok()?;
        Some(limit.min(attr.count))
    })
}
