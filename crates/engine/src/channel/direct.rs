//! RMA and word atomics on a window that a peer on this host has shared, as plain accesses to its memory.
//!
//! What cannot be done this way, or is not allowed, goes by frames, and so fails as it does anywhere.

use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use ferrofab_core::{Access, Atomic, AtomicOp, Datatype, Memory, Operation, RmaOptions, WindowDescriptor};
use ferrofab_os::internal::copy;

use super::operation::{Op, Phase, Report};
use super::{Contents, Request, Turn};
use crate::completions::{Outcome, Outlet};
use crate::link::Stage;
use crate::matcher::fill;
use crate::slab::Id;
use crate::stride::Stride;
use crate::{LinkId, Local, Transport};

/// Calls `step` with the runs that the first `len` bytes of `memory` have in common with the window's blocks: the first
/// byte here, the offset there, and the length.
#[inline(always)]
fn each_run(
    (memory, written): (&Memory, bool),
    len: usize,
    stride: Option<Stride>,
    step: impl Fn(*mut u8, usize, usize),
) {
    #[inline(never)]
    fn scattered(
        memory: (&Memory, bool),
        len: usize,
        stride: Option<Stride>,
        step: impl Fn(*mut u8, usize, usize),
    ) {
        let Some(layout) = stride.map(Stride::layout) else {
            return memory.0.each_run((0, len), memory.1, step);
        };
        memory.0.each_run((0, len), memory.1, |here, offset, len| {
            layout.each_run(offset, len, |place, done, len| step(here.wrapping_add(done), place, len))
        });
    }
    match memory.is_contiguous() && stride.is_none() {
        true => step(memory.as_ptr(), 0, len),
        false => scattered((memory, written), len, stride, step),
    }
}

/// Returns the word as it was.
///
/// # Safety
///
/// `word` is aligned and writable.
#[inline(always)]
unsafe fn apply(atomic: &Atomic<'_>, word: *mut u8) -> u64 {
    // SAFETY: the caller's promise.
    let word = unsafe { AtomicU64::from_ptr(word.cast()) };
    let value = |bytes: &[u8]| bytes.first_chunk().copied().map_or(0, u64::from_le_bytes);
    if atomic.op == AtomicOp::Sum {
        word.fetch_add(value(atomic.operands), SeqCst)
    } else {
        word.compare_exchange(value(atomic.compare), value(atomic.operands), SeqCst, SeqCst)
            .unwrap_or_else(|old| old)
    }
}

/// Carries out a request that has passed its check. Returns whether it could.
#[inline(always)]
fn visit(
    local: &mut dyn Local,
    link: LinkId,
    (key, offset, stride): (u64, u64, Option<Stride>),
    request: &mut Request<'_>,
) -> bool {
    let len = request.len();
    let right = match request {
        Request::Read(..) => Access::READ,
        Request::Write(_) => Access::WRITE,
        Request::Atomic(atomic, _) if atomic.is_word() && offset.is_multiple_of(8) => Access::WORD_ATOMIC,
        Request::Atomic(..) => return false,
    };
    let store = ferrofab_core::Contents::store;
    let mut old = 0;
    let mut access = |window: &WindowDescriptor, base: *mut u8| {
        if window.permits(right, offset, Stride::extent(stride, len as u64)).is_err() {
            return false;
        }
        let there = base.wrapping_add(offset as usize);
        // SAFETY: the range is inside the window, whose start is aligned, and the check found the request's memory long
        // enough. That is this process's own, so the two do not overlap.
        unsafe {
            match &*request {
                Request::Read(memory, _) => {
                    each_run((memory, true), len, stride, |to, at, count| copy(there.add(at), to, count))
                }
                Request::Write(Contents::Lent(memory)) => {
                    each_run((memory, false), len, stride, |from, at, count| {
                        store(from, there.add(at), count)
                    })
                }
                Request::Write(Contents::Injected(bytes)) => {
                    let memory = Memory::raw(bytes.as_ptr().cast_mut(), len, None);
                    each_run((&memory, false), len, stride, |from, at, count| {
                        store(from, there.add(at), count)
                    })
                }
                Request::Atomic(atomic, _) => old = apply(atomic, there),
            }
        }
        true
    };
    let done = local.visit(link, key, right != Access::READ, &mut access);
    match request {
        // SAFETY: the bytes were just written.
        Request::Read(memory, _) if done => unsafe { memory.set_filled(len) },
        // SAFETY: the check found room for a word.
        Request::Atomic(_, Some(result)) if done => unsafe { fill(result, (&raw const old).cast(), len) },
        _ => {}
    }
    done
}

impl Turn<'_> {
    /// Does and completes a request that nothing must precede. Returns whether it could.
    #[inline(always)]
    pub(crate) fn request_directly(
        &mut self,
        transport: &mut impl Transport,
        request: &mut Request<'_>,
        options: &RmaOptions,
    ) -> bool {
        let Some(local) = transport.local().filter(|_| self.common.config.fast_path) else { return false };
        let RmaOptions { window, offset, data, context, fence, silent, .. } = *options;
        let stride = options.stride.and_then(|stride| Stride::new(stride).ok());
        let channel = &*self.channel;
        let first = channel.backlog.is_none() && channel.totals.unapplied == 0;
        let clear = first && data.is_none() && (!fence || channel.operations.len() == 0);
        let open = matches!(self.link.stage(), Stage::Established | Stage::Retiring);
        if !(clear && open && visit(local, self.link.id(), (window.key, offset, stride), request)) {
            return false;
        }
        self.count_one_sided();
        let (len, bindings) = (request.len(), self.channel.bindings);
        let (operation, counter, memory, silent) = match request {
            Request::Read(memory, _) => (Operation::Read, bindings.reads, &mut **memory, silent),
            Request::Write(Contents::Lent(memory)) => {
                (Operation::Write, bindings.writes, &mut **memory, silent)
            }
            Request::Write(Contents::Injected(_)) => {
                (Operation::Write, bindings.writes, &mut Memory::empty(), true)
            }
            Request::Atomic(_, Some(result)) => (Operation::Atomic, bindings.reads, &mut **result, silent),
            Request::Atomic(_, None) => (Operation::Atomic, bindings.writes, &mut Memory::empty(), silent),
        };
        let outcome = Outcome { len, peer: self.channel.peer, silent, ..Outcome::of(operation, context) };
        self.common.completions.complete(Outlet { counter, ..bindings.sends }, outcome, memory);
        true
    }

    /// Does the operation at the front of the backlog, if it can. What is left is then as after a device's work.
    pub(super) fn advance_directly(&mut self, transport: &mut impl Transport, id: Id<Op>) {
        let Some(local) = transport.local().filter(|_| self.channel.totals.unapplied == 0) else { return };
        let op = &mut self.common.work.ops[id];
        let (fetches, [kind, datatype, ..]) = (op.fetches(), op.data.to_le_bytes());
        let atomic;
        let mut request = match op.operation {
            Operation::Read => Request::Read(&mut op.memory, op.len),
            Operation::Write if op.report == Report::Inject => Request::Write(Contents::Injected(&op.copy)),
            Operation::Write => Request::Write(Contents::Lent(&mut op.memory)),
            _ => {
                let (operands, compare) = op.copy.split_at(op.len);
                let (kind, datatype) =
                    (AtomicOp::ALL[usize::from(kind)], Datatype::ALL[usize::from(datatype)]);
                atomic = Atomic::from_bytes(kind, datatype, operands, compare);
                Request::Atomic(&atomic, fetches.then_some(&mut op.memory))
            }
        };
        if visit(local, self.link.id(), (op.header.a, op.header.b, op.stride), &mut request) {
            op.one_sided = Some((0, 0));
            op.cursor = op.len;
            self.set_phase(id, Phase::OneSided);
            self.count_one_sided();
        }
    }
}
