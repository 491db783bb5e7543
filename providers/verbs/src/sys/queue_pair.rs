//! Reliable connected queue pairs.

use std::cell::Cell;
use std::mem::MaybeUninit;
use std::sync::Arc;
use std::{io, ptr};

use ferrofab_core::Access;
use ferrofab_engine::Action;
use rdma_mummy_sys::{self as ffi, ibv_qp_attr_mask as Mask, ibv_qp_state as State};

use super::memory::remote_flags;
use super::queues::{BATCH, Queues};
use super::{Handle, blank, check};

/// What a work request does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Verb {
    Send,
    /// A send with immediate data, which the receiver sees as a mark.
    MarkedSend,
    Read {
        address: u64,
        key: u32,
    },
    Write {
        address: u64,
        key: u32,
    },
    FetchAdd {
        address: u64,
        key: u32,
        add: u64,
    },
    CompareSwap {
        address: u64,
        key: u32,
        expected: u64,
        new: u64,
    },
}

impl Verb {
    pub(crate) fn one_sided(action: Action, address: u64, key: u32) -> Option<Self> {
        match action {
            Action::Read => Some(Self::Read { address, key }),
            Action::Write => Some(Self::Write { address, key }),
            Action::FetchAdd(add) => Some(Self::FetchAdd { address, key, add }),
            Action::CompareSwap { expected, new } => Some(Self::CompareSwap { address, key, expected, new }),
            _ => None,
        }
    }
}

/// A work request.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Request {
    pub(crate) verb: Verb,
    pub(crate) ptr: *mut u8,
    pub(crate) len: u32,
    /// The local key. With none, the bytes are copied into the request when it is posted.
    pub(crate) key: Option<u32>,
    pub(crate) signalled: bool,
}

// SAFETY: it is only a description. Posting it is what needs care.
unsafe impl Send for Request {}

/// The states that a queue pair goes through, in order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub(crate) enum Stage {
    Initialised = State::IBV_QPS_INIT,
    Receiving = State::IBV_QPS_RTR,
    Sending = State::IBV_QPS_RTS,
}

/// The attributes for entering a [`Stage`], and the mask of those that are set.
pub(crate) struct Transition(pub(super) ffi::ibv_qp_attr, pub(super) u32);

impl Transition {
    pub(super) fn to(state: State::Type) -> Self {
        // SAFETY: the structure is plain data.
        Self(ffi::ibv_qp_attr { qp_state: state, ..unsafe { blank() } }, Mask::IBV_QP_STATE.0)
    }
}

/// The way to a peer's queue pair, where no connection manager knows it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Route {
    pub(crate) port: u8,
    pub(crate) gid_index: u8,
    pub(crate) traffic_class: u8,
    pub(crate) mtu: u8,
    pub(crate) first_packet: u32,
    pub(crate) peer_first_packet: u32,
    pub(crate) peer_queue_pair: u32,
    pub(crate) peer_lid: u16,
    /// With none, packets have no global header and stay in the InfiniBand subnet.
    pub(crate) peer_gid: Option<[u8; 16]>,
}

impl Route {
    pub(crate) fn transition(&self, stage: Stage) -> Transition {
        let Transition(mut attributes, state) = Transition::to(stage as _);
        attributes.port_num = self.port;
        attributes.path_mtu = self.mtu.into();
        attributes.sq_psn = self.first_packet;
        attributes.rq_psn = self.peer_first_packet;
        attributes.dest_qp_num = self.peer_queue_pair;
        let path = &mut attributes.ah_attr;
        path.port_num = self.port;
        path.dlid = self.peer_lid;
        path.is_global = self.peer_gid.is_some().into();
        path.grh.dgid.raw = self.peer_gid.unwrap_or_default();
        path.grh.sgid_index = self.gid_index;
        path.grh.traffic_class = self.traffic_class;
        path.grh.hop_limit = 64;
        let mask = match stage {
            Stage::Initialised => Mask::IBV_QP_PKEY_INDEX | Mask::IBV_QP_PORT | Mask::IBV_QP_ACCESS_FLAGS,
            Stage::Receiving => {
                let path = Mask::IBV_QP_AV | Mask::IBV_QP_PATH_MTU | Mask::IBV_QP_DEST_QPN;
                path | Mask::IBV_QP_RQ_PSN | Mask::IBV_QP_MAX_DEST_RD_ATOMIC | Mask::IBV_QP_MIN_RNR_TIMER
            }
            Stage::Sending => {
                let retries = Mask::IBV_QP_TIMEOUT | Mask::IBV_QP_RETRY_CNT | Mask::IBV_QP_RNR_RETRY;
                retries | Mask::IBV_QP_SQ_PSN | Mask::IBV_QP_MAX_QP_RD_ATOMIC
            }
        };
        Transition(attributes, state | mask.0)
    }
}

/// How a queue pair deals with silence and with a peer that has no buffer, in the device's codes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Retries {
    pub(crate) ack_timeout: u8,
    pub(crate) count: u8,
    pub(crate) rnr_delay: u8,
}

/// The count that means "for ever", after "receiver not ready".
pub(crate) const RNR_FOR_EVER: u8 = 7;

pub(crate) struct QueuePair {
    handle: Handle<ffi::ibv_qp>,
    _queues: Arc<Queues>,
    /// It has left the reset state, and has not been stopped.
    running: Cell<bool>,
    pub(crate) number: u32,
    /// The most bytes that a request can carry in itself.
    pub(crate) inline: usize,
}

impl QueuePair {
    /// Makes one with room for `inline` bytes in a request, or with as much as the device allows.
    pub(crate) fn new(queues: &Arc<Queues>, depth: usize, mut inline: usize) -> io::Result<Self> {
        loop {
            let mut attributes = ffi::ibv_qp_init_attr {
                qp_context: ptr::null_mut(),
                send_cq: queues.completions.ptr(),
                recv_cq: queues.completions.ptr(),
                srq: queues.receives.ptr(),
                cap: ffi::ibv_qp_cap {
                    max_send_wr: depth as u32,
                    max_recv_wr: 0,
                    max_send_sge: 1,
                    max_recv_sge: 0,
                    max_inline_data: inline as u32,
                },
                qp_type: ffi::ibv_qp_type::IBV_QPT_RC,
                sq_sig_all: 0,
            };
            // SAFETY: the queue pair keeps the queues, and they keep the domain.
            let made = unsafe {
                Handle::new(ffi::ibv_create_qp(queues.domain.ptr(), &mut attributes), ffi::ibv_destroy_qp)
            };
            match made {
                Ok(handle) => {
                    // SAFETY: the queue pair is alive.
                    let number = unsafe { (*handle.ptr()).qp_num };
                    return Ok(Self {
                        handle,
                        _queues: Arc::clone(queues),
                        running: Cell::new(false),
                        number,
                        inline,
                    });
                }
                // No query tells the limit.
                Err(error) if inline > 0 && error.raw_os_error() == Some(libc::EINVAL) => inline /= 2,
                Err(error) => return Err(error),
            }
        }
    }

    fn modify(&self, Transition(mut attributes, mask): Transition) -> io::Result<()> {
        // SAFETY: the queue pair is alive.
        check(unsafe { ffi::ibv_modify_qp(self.handle.ptr(), &mut attributes, mask as _) })
    }

    /// Takes it through every stage, along the path that `path` describes, and with no remote access.
    /// `reads` is how many reads and atomics each side may have outstanding.
    pub(crate) fn connect(
        &self,
        retries: Retries,
        reads: u8,
        path: impl Fn(Stage) -> io::Result<Transition>,
    ) -> io::Result<()> {
        [Stage::Initialised, Stage::Receiving, Stage::Sending].into_iter().try_for_each(|stage| {
            let mut transition = path(stage)?;
            let attributes = &mut transition.0;
            attributes.qp_access_flags = 0;
            attributes.max_rd_atomic = reads;
            attributes.max_dest_rd_atomic = reads;
            attributes.timeout = retries.ack_timeout;
            attributes.retry_cnt = retries.count;
            attributes.min_rnr_timer = retries.rnr_delay;
            attributes.rnr_retry = RNR_FOR_EVER;
            self.modify(transition).inspect(|()| self.running.set(true))
        })
    }

    /// Lets the peer use these rights, where a region gives them too.
    pub(crate) fn allow(&self, access: Access) -> io::Result<()> {
        let mut transition = Transition::to(State::IBV_QPS_RTS);
        transition.0.qp_access_flags = remote_flags(access);
        transition.1 |= Mask::IBV_QP_ACCESS_FLAGS.0;
        self.modify(transition)
    }

    /// Stops all traffic. Outstanding requests end with an error.
    pub(crate) fn stop(&self) {
        if self.running.take() {
            // It fails only if the device is gone, and then nothing moves either.
            let _ = self.modify(Transition::to(State::IBV_QPS_ERR));
        }
    }

    /// Destroys it, and returns whether the device has let go of all that was posted.
    pub(crate) fn release(self) -> bool {
        self.handle.release()
    }

    /// Posts from one to [`BATCH`] requests with one doorbell. Their ids count up from `first_id`.
    ///
    /// # Safety
    ///
    /// Each range is readable now if it has no key, and otherwise is the device's until the request ends.
    #[inline]
    pub(crate) unsafe fn post(
        &self,
        first_id: u64,
        requests: impl Iterator<Item = Request>,
    ) -> io::Result<()> {
        let mut chain = [const { MaybeUninit::<(ffi::ibv_send_wr, ffi::ibv_sge)>::uninit() }; BATCH];
        let mut head = ptr::null_mut::<ffi::ibv_send_wr>();
        let mut tail = &raw mut head;
        for ((entry, request), id) in chain.iter_mut().zip(requests).zip(first_id..) {
            let addr = request.ptr.expose_provenance() as u64;
            let range = ffi::ibv_sge { addr, length: request.len, lkey: request.key.unwrap_or(0) };
            let (work, range) = entry.write((describe(id, &request), range));
            work.sg_list = range;
            let work = ptr::from_mut(work);
            // SAFETY: `tail` points at `head` or into the entry before, and `work` into this one.
            unsafe {
                tail.write(work);
                tail = &raw mut (*work).next;
            }
        }
        // SAFETY: the chain outlives the call, and the caller vouches for the ranges.
        check(unsafe { ffi::ibv_post_send(self.handle.ptr(), head, &mut ptr::null_mut()) })
    }
}

#[inline]
fn describe(id: u64, request: &Request) -> ffi::ibv_send_wr {
    use ffi::ibv_send_flags as Flags;
    use ffi::ibv_wr_opcode::*;
    // SAFETY: the structure is plain data.
    let mut work: ffi::ibv_send_wr = unsafe { blank() };
    work.wr_id = id;
    // Some devices read a length of zero as 2 GiB, so an empty request has no range at all.
    work.num_sge = (request.len > 0).into();
    if request.signalled {
        work.send_flags |= Flags::IBV_SEND_SIGNALED.0;
    }
    if request.key.is_none() && request.len > 0 {
        work.send_flags |= Flags::IBV_SEND_INLINE.0;
    }
    work.opcode = match request.verb {
        Verb::Send => IBV_WR_SEND,
        Verb::MarkedSend => IBV_WR_SEND_WITH_IMM,
        Verb::Read { address, key } => {
            work.wr.rdma = ffi::rdma_t { remote_addr: address, rkey: key };
            IBV_WR_RDMA_READ
        }
        Verb::Write { address, key } => {
            work.wr.rdma = ffi::rdma_t { remote_addr: address, rkey: key };
            IBV_WR_RDMA_WRITE
        }
        Verb::FetchAdd { address, key, add } => {
            work.wr.atomic = ffi::atomic_t { remote_addr: address, compare_add: add, swap: 0, rkey: key };
            IBV_WR_ATOMIC_FETCH_AND_ADD
        }
        Verb::CompareSwap { address, key, expected, new } => {
            work.wr.atomic =
                ffi::atomic_t { remote_addr: address, compare_add: expected, swap: new, rkey: key };
            IBV_WR_ATOMIC_CMP_AND_SWP
        }
    };
    work
}
