//! The queues that all of a transport's queue pairs share.

use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::{io, ptr};

use rdma_mummy_sys as ffi;

use super::memory::{ProtectionDomain, Slab};
use super::{Handle, blank, check, set_nonblocking};
use crate::ledger::Ticket;

/// The most work requests in one call to the library.
pub(crate) const BATCH: usize = 32;

/// Marks the id of a receive. The rest is its ticket.
const RECEIVE: u64 = 1 << 63;

/// A work request that has ended.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Completion {
    pub(crate) id: u64,
    pub(crate) queue_pair: u32,
    pub(crate) status: ffi::ibv_wc_status::Type,
    /// For a receive that succeeded: its length.
    pub(crate) len: u32,
    /// For a receive that succeeded: whether it came with immediate data.
    pub(crate) marked: bool,
}

impl Completion {
    /// The ticket, if this is a receive.
    #[inline]
    pub(crate) fn ticket(&self) -> Option<Ticket> {
        (self.id & RECEIVE != 0).then_some(Ticket(self.id & !RECEIVE))
    }

    #[inline]
    pub(crate) fn succeeded(&self) -> bool {
        self.status == ffi::ibv_wc_status::IBV_WC_SUCCESS
    }
}

/// A completion queue with its channel, and a shared receive queue.
pub(crate) struct Queues {
    pub(super) receives: Handle<ffi::ibv_srq>,
    pub(super) completions: Handle<ffi::ibv_cq>,
    channel: Handle<ffi::ibv_comp_channel>,
    pub(crate) domain: Arc<ProtectionDomain>,
}

impl Queues {
    pub(crate) fn new(domain: &Arc<ProtectionDomain>, entries: usize, receives: usize) -> io::Result<Self> {
        let context = domain.context().ptr();
        let attr = ffi::ibv_srq_attr { max_wr: receives as u32, max_sge: 1, srq_limit: 0 };
        let mut attributes = ffi::ibv_srq_init_attr { srq_context: ptr::null_mut(), attr };
        // SAFETY: each object is dropped before what it is made from, both here and as a field.
        let queues = unsafe {
            let channel = Handle::new(ffi::ibv_create_comp_channel(context), ffi::ibv_destroy_comp_channel)?;
            let completions = ffi::ibv_create_cq(context, entries as _, ptr::null_mut(), channel.ptr(), 0);
            let completions = Handle::new(completions, ffi::ibv_destroy_cq)?;
            let receives =
                Handle::new(ffi::ibv_create_srq(domain.ptr(), &mut attributes), ffi::ibv_destroy_srq)?;
            Self { receives, completions, channel, domain: Arc::clone(domain) }
        };
        set_nonblocking(queues.notifications())?;
        Ok(queues)
    }

    pub(crate) fn resize(&self, entries: usize) -> io::Result<()> {
        // SAFETY: the queue is alive.
        check(unsafe { ffi::ibv_resize_cq(self.completions.ptr(), entries as _) })
    }

    /// Takes up to [`BATCH`] completions, and returns how many.
    #[inline]
    pub(crate) fn poll(&self, mut each: impl FnMut(Completion)) -> usize {
        let mut entries = [const { std::mem::MaybeUninit::<ffi::ibv_wc>::uninit() }; BATCH];
        // SAFETY: there is room for that many.
        let count =
            unsafe { ffi::ibv_poll_cq(self.completions.ptr(), BATCH as _, entries.as_mut_ptr().cast()) };
        // A queue that has failed also raises a device event.
        let count = usize::try_from(count).unwrap_or(0);
        for entry in &entries[..count] {
            let entry = entry.as_ptr();
            // SAFETY: the library sets the first three fields always, the opcode on success, and the others for
            // a good receive.
            unsafe {
                let (id, queue_pair, status) = ((*entry).wr_id, (*entry).qp_num, (*entry).status);
                let mut completion = Completion { id, queue_pair, status, len: 0, marked: false };
                // A peer's write with immediate data also uses up a buffer and has a length, but leaves in it the
                // bytes of some earlier message.
                if completion.succeeded() && (*entry).opcode == ffi::ibv_wc_opcode::IBV_WC_RECV {
                    completion.len = (*entry).byte_len;
                    completion.marked = (*entry).wc_flags & ffi::ibv_wc_flags::IBV_WC_WITH_IMM.0 != 0;
                }
                each(completion);
            }
        }
        count
    }

    /// Readable from the first completion after [`notify`](Self::notify) until [`clear`](Self::clear).
    pub(crate) fn notifications(&self) -> BorrowedFd<'_> {
        // SAFETY: the channel owns the descriptor.
        unsafe { BorrowedFd::borrow_raw((*self.channel.ptr()).fd) }
    }

    pub(crate) fn notify(&self) -> io::Result<()> {
        // SAFETY: the queue is alive.
        check(unsafe { ffi::ibv_req_notify_cq(self.completions.ptr(), 0) })
    }

    pub(crate) fn clear(&self) {
        let (mut queue, mut context) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: the channel is alive, and so is its one queue.
        unsafe {
            if ffi::ibv_get_cq_event(self.channel.ptr(), &mut queue, &mut context) == 0 {
                ffi::ibv_ack_cq_events(queue, 1);
            }
        }
    }

    /// Offers up to [`BATCH`] buffers for receives, and returns how many the device took.
    ///
    /// # Safety
    ///
    /// There is no reference to a buffer that was taken until its completion.
    pub(crate) unsafe fn post_receives(&self, slab: &Slab, tickets: &[Ticket]) -> usize {
        // SAFETY: the structures are plain data.
        let mut chain: [(ffi::ibv_recv_wr, ffi::ibv_sge); BATCH] = unsafe { blank() };
        let count = tickets.len().min(BATCH);
        let first = chain.as_mut_ptr();
        // SAFETY: every index is inside the chain, which outlives the call. The caller lends the buffers.
        unsafe {
            for (at, ticket) in tickets[..count].iter().enumerate() {
                let entry = first.add(at);
                let addr = slab.buffer(ticket.buffer()).expose_provenance() as u64;
                (*entry).1 = ffi::ibv_sge { addr, length: slab.buffer_size as u32, lkey: slab.key };
                let next = if at + 1 < count { &raw mut (*entry.add(1)).0 } else { ptr::null_mut() };
                let (wr_id, sg_list) = (RECEIVE | ticket.0, &raw mut (*entry).1);
                (*entry).0 = ffi::ibv_recv_wr { wr_id, next, sg_list, num_sge: 1 };
            }
            let mut refused = ptr::null_mut();
            if count == 0
                || ffi::ibv_post_srq_recv(self.receives.ptr(), &raw mut (*first).0, &mut refused) == 0
            {
                return count;
            }
            // If the library names none, any of them may have been taken.
            (0..count).find(|at| &raw mut (*first.add(*at)).0 == refused).unwrap_or(count)
        }
    }
}
