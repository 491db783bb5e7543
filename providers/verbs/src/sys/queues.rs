//! The queues that all of a transport's queue pairs share.

use std::ffi::c_int;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::{io, ptr};

use ferrofab_verbs_sys::{self as ffi, Library};

use super::memory::ProtectionDomain;
use super::{Handle, blank, check, library, operation, set_nonblocking};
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

/// A registered buffer to receive into.
#[derive(Clone, Copy)]
pub(crate) struct Receive {
    pub(crate) ticket: Ticket,
    pub(crate) ptr: *mut u8,
    pub(crate) len: usize,
    pub(crate) key: u32,
}

/// A completion queue with its channel, and perhaps a shared receive queue.
pub(crate) struct Queues {
    pub(super) receives: Option<Handle<ffi::ibv_srq>>,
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
            let channel =
                Handle::new(library().ibv_create_comp_channel(context), Library::ibv_destroy_comp_channel)?;
            let completions =
                library().ibv_create_cq(context, entries as _, ptr::null_mut(), channel.ptr(), 0);
            let completions = Handle::new(completions, Library::ibv_destroy_cq)?;
            let shared = || {
                Handle::new(library().ibv_create_srq(domain.ptr(), &mut attributes), Library::ibv_destroy_srq)
            };
            let receives = (receives > 0).then(shared).transpose()?;
            Self { receives, completions, channel, domain: Arc::clone(domain) }
        };
        set_nonblocking(queues.notifications())?;
        Ok(queues)
    }

    pub(crate) fn resize(&self, entries: usize) -> io::Result<()> {
        // SAFETY: the queue is alive.
        check(unsafe { library().ibv_resize_cq(self.completions.ptr(), entries as _) })
    }

    /// Takes up to [`BATCH`] completions, and returns how many.
    #[inline]
    pub(crate) fn poll(&self, mut each: impl FnMut(Completion)) -> usize {
        let mut entries = [const { std::mem::MaybeUninit::<ffi::ibv_wc>::uninit() }; BATCH];
        // SAFETY: there is room for that many.
        let count =
            unsafe { operation!(poll_cq(self.completions.ptr(), BATCH as _, entries.as_mut_ptr().cast())) };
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
                    completion.marked = (*entry).wc_flags & ffi::ibv_wc_flags::IBV_WC_WITH_IMM != 0;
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
        check(unsafe { operation!(req_notify_cq(self.completions.ptr(), 0)) })
    }

    pub(crate) fn clear(&self) {
        let (mut queue, mut context) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: the channel is alive, and so is its one queue.
        unsafe {
            if library().ibv_get_cq_event(self.channel.ptr(), &mut queue, &mut context) == 0 {
                library().ibv_ack_cq_events(queue, 1);
            }
        }
    }

    /// Offers up to [`BATCH`] buffers to the shared receive queue, and returns how many the device took.
    ///
    /// # Safety
    ///
    /// Each is registered, and there is no reference to one that was taken until its completion.
    pub(crate) unsafe fn post_receives(&self, buffers: impl Iterator<Item = Receive>) -> usize {
        let Some(queue) = &self.receives else { return 0 };
        // SAFETY: the queue is alive, and the caller lends the buffers.
        self.chain(buffers, |first, refused| unsafe {
            operation!(post_srq_recv(queue.ptr(), first, refused))
        })
    }

    /// Gives `post` a chain of up to [`BATCH`] receives, and returns how many it took.
    pub(super) fn chain(
        &self,
        buffers: impl Iterator<Item = Receive>,
        post: impl FnOnce(*mut ffi::ibv_recv_wr, *mut *mut ffi::ibv_recv_wr) -> c_int,
    ) -> usize {
        // SAFETY: the structures are plain data.
        let mut chain: [(ffi::ibv_recv_wr, ffi::ibv_sge); BATCH] = unsafe { blank() };
        let first = chain.as_mut_ptr();
        let mut count = 0;
        // SAFETY: every index is inside the chain, which outlives the call.
        unsafe {
            for Receive { ticket, ptr, len, key } in buffers.take(BATCH) {
                let entry = first.add(count);
                (*entry).1 =
                    ffi::ibv_sge { addr: self.domain.address_of(ptr), length: len as u32, lkey: key };
                let sg_list = &raw mut (*entry).1;
                (*entry).0 = ffi::ibv_recv_wr {
                    wr_id: RECEIVE | ticket.0,
                    next: ptr::null_mut(),
                    sg_list,
                    num_sge: 1,
                };
                if count > 0 {
                    (*entry.sub(1)).0.next = &raw mut (*entry).0;
                }
                count += 1;
            }
            let mut refused = ptr::null_mut();
            if count == 0 || post(&raw mut (*first).0, &mut refused) == 0 {
                return count;
            }
            // If the library names none, any of them may have been taken.
            (0..count).find(|at| &raw mut (*first.add(*at)).0 == refused).unwrap_or(count)
        }
    }
}
