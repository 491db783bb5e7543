//! Unreliable datagram queue pairs.

use std::sync::Arc;
use std::{io, ptr};

use ferrofab_verbs_sys::{self as ffi, Library, ibv_qp_state as State};

use super::memory::ProtectionDomain;
use super::queue_pair::Transition;
use super::queues::{Queues, Receive};
use super::{Handle, blank, check, library, operation};

/// What the device puts before each packet that it receives.
pub(crate) const ROUTE_HEADER: usize = 40;

/// The path to a peer's queue pair, with its number and key.
pub(crate) struct Answer(pub(super) ffi::ibv_ah_attr, pub(super) u32, pub(super) u32);

/// Where packets can be sent.
pub(crate) struct Destination {
    handle: Handle<ffi::ibv_ah>,
    number: u32,
    key: u32,
    _domain: Arc<ProtectionDomain>,
}

impl Destination {
    pub(crate) fn new(
        domain: &Arc<ProtectionDomain>,
        Answer(mut path, number, key): Answer,
    ) -> io::Result<Self> {
        // SAFETY: it keeps its domain.
        let handle = unsafe {
            Handle::new(library().ibv_create_ah(domain.ptr(), &mut path), Library::ibv_destroy_ah)?
        };
        Ok(Self { handle, number, key, _domain: Arc::clone(domain) })
    }
}

pub(crate) struct DatagramPair {
    handle: Handle<ffi::ibv_qp>,
    pub(crate) queues: Queues,
}

impl DatagramPair {
    /// Makes one that is ready to send. `initial` has its port, partition and key.
    pub(crate) fn new(
        domain: &Arc<ProtectionDomain>,
        sends: u32,
        receives: u32,
        initial: Transition,
    ) -> io::Result<Self> {
        let queues = Queues::new(domain, (sends + receives) as usize, 0)?;
        let mut sending = Transition::to(State::IBV_QPS_RTS);
        sending.1 |= ffi::ibv_qp_attr_mask::IBV_QP_SQ_PSN;
        // SAFETY: the structure is plain data, and the queue pair is dropped before its queues.
        unsafe {
            let mut wanted = ffi::ibv_qp_init_attr {
                send_cq: queues.completions.ptr(),
                recv_cq: queues.completions.ptr(),
                cap: ffi::ibv_qp_cap {
                    max_send_wr: sends,
                    max_recv_wr: receives,
                    max_send_sge: 1,
                    max_recv_sge: 1,
                    ..blank()
                },
                qp_type: ffi::ibv_qp_type::IBV_QPT_UD,
                sq_sig_all: 1,
                ..blank()
            };
            let handle =
                Handle::new(library().ibv_create_qp(domain.ptr(), &mut wanted), Library::ibv_destroy_qp)?;
            for Transition(mut attributes, mask) in [initial, Transition::to(State::IBV_QPS_RTR), sending] {
                check(library().ibv_modify_qp(handle.ptr(), &mut attributes, mask as _))?;
            }
            Ok(Self { handle, queues })
        }
    }

    pub(crate) fn number(&self) -> u32 {
        // SAFETY: the queue pair is alive.
        unsafe { (*self.handle.ptr()).qp_num }
    }

    /// # Safety
    ///
    /// The buffer is registered, and there is no reference to it until its completion.
    pub(crate) unsafe fn post_receive(&self, buffer: Receive) {
        // SAFETY: the queue pair is alive, and the caller lends the buffer.
        self.queues.chain([buffer].into_iter(), |first, refused| unsafe {
            operation!(post_recv(self.handle.ptr(), first, refused))
        });
    }

    /// # Safety
    ///
    /// The range has the local `key`. It and the destination are the device's until the completion.
    pub(crate) unsafe fn post_send(
        &self,
        id: u32,
        to: &Destination,
        (ptr, len, key): (*mut u8, usize, u32),
    ) -> io::Result<()> {
        let mut range =
            ffi::ibv_sge { addr: self.queues.domain.address_of(ptr), length: len as u32, lkey: key };
        // SAFETY: the request is plain data and outlives the call, and the caller vouches for the rest.
        unsafe {
            let opcode = ffi::ibv_wr_opcode::IBV_WR_SEND;
            let mut work =
                ffi::ibv_send_wr { wr_id: id.into(), sg_list: &raw mut range, num_sge: 1, opcode, ..blank() };
            work.wr.ud.ah = to.handle.ptr();
            work.wr.ud.remote_qpn = to.number;
            work.wr.ud.remote_qkey = to.key;
            check(operation!(post_send(self.handle.ptr(), &mut work, &mut ptr::null_mut())))
        }
    }
}
