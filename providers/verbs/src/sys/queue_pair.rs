//! Reliable connected queue pairs.

use std::cell::Cell;
use std::mem::MaybeUninit;
use std::sync::Arc;
use std::{io, ptr};

use ferrofab_core::Access;
use ferrofab_engine::Action;
use ferrofab_verbs_sys::{self as ffi, Library, ibv_qp_attr_mask as Mask, ibv_qp_state as State};

use super::memory::remote_flags;
use super::queues::{BATCH, Queues, Receive};
use super::{Handle, blank, check, library, operation};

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
        Self(ffi::ibv_qp_attr { qp_state: state, ..unsafe { blank() } }, Mask::IBV_QP_STATE)
    }
}

/// The way to a peer's queue pair, where no connection manager knows it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Route {
    pub(crate) port: u8,
    pub(crate) gid_index: u8,
    pub(crate) traffic_class: u8,
    pub(crate) service_level: u8,
    pub(crate) partition_index: u16,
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
        attributes.pkey_index = self.partition_index;
        attributes.path_mtu = self.mtu.into();
        attributes.sq_psn = self.first_packet;
        attributes.rq_psn = self.peer_first_packet;
        attributes.dest_qp_num = self.peer_queue_pair;
        let path = &mut attributes.ah_attr;
        path.port_num = self.port;
        path.sl = self.service_level;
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
        Transition(attributes, state | mask)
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
    queues: Arc<Queues>,
    /// It has left the reset state, and has not been stopped.
    running: Cell<bool>,
    /// It has ever been able to take a receive buffer.
    has_listened: Cell<bool>,
    pub(crate) number: u32,
    /// The most bytes that a request can carry in itself.
    pub(crate) inline: usize,
}

impl QueuePair {
    /// Makes one with room for `inline` bytes in a request, or with as much as the device allows.
    /// It has its own queue of `receives` if there is no shared one.
    pub(crate) fn new(
        queues: &Arc<Queues>,
        (depth, receives): (usize, usize),
        mut inline: usize,
    ) -> io::Result<Self> {
        loop {
            let mut attributes = ffi::ibv_qp_init_attr {
                qp_context: ptr::null_mut(),
                send_cq: queues.completions.ptr(),
                recv_cq: queues.completions.ptr(),
                srq: queues.receives.as_ref().map_or(ptr::null_mut(), Handle::ptr),
                cap: ffi::ibv_qp_cap {
                    max_send_wr: depth as u32,
                    max_recv_wr: receives as u32,
                    max_send_sge: 1,
                    max_recv_sge: (receives > 0).into(),
                    max_inline_data: inline as u32,
                },
                qp_type: ffi::ibv_qp_type::IBV_QPT_RC,
                sq_sig_all: 0,
            };
            // SAFETY: the queue pair keeps the queues, and they keep the domain.
            let made = unsafe {
                Handle::new(
                    library().ibv_create_qp(queues.domain.ptr(), &mut attributes),
                    Library::ibv_destroy_qp,
                )
            };
            match made {
                Ok(handle) => {
                    // SAFETY: the queue pair is alive.
                    let number = unsafe { (*handle.ptr()).qp_num };
                    return Ok(Self {
                        handle,
                        queues: Arc::clone(queues),
                        running: Cell::new(false),
                        has_listened: Cell::new(false),
                        number,
                        inline,
                    });
                }
                // No query tells the limit, and some drivers refuse without setting `errno`.
                Err(_) if inline > 0 => inline /= 2,
                Err(error) => return Err(error),
            }
        }
    }

    fn modify(&self, Transition(mut attributes, mask): Transition) -> io::Result<()> {
        // SAFETY: the queue pair is alive.
        check(unsafe { library().ibv_modify_qp(self.handle.ptr(), &mut attributes, mask as _) })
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
            self.modify(transition).inspect(|()| self.running.set(true))?;
            self.has_listened.set(stage != Stage::Initialised);
            Ok(())
        })
    }

    /// On iWARP the kernel takes it through the other stages, as its connection is made.
    pub(crate) fn initialise(&self, transition: Transition) -> io::Result<()> {
        self.modify(transition).inspect(|()| self.running.set(true))
    }

    pub(crate) fn has_listened(&self) -> bool {
        self.has_listened.get()
    }

    /// As [`Queues::post_receives`], for its own queue.
    ///
    /// # Safety
    ///
    /// The same.
    pub(crate) unsafe fn post_receives(&self, buffers: impl Iterator<Item = Receive>) -> usize {
        // SAFETY: the queue pair is alive, and the caller lends the buffers.
        self.queues.chain(buffers, |first, refused| unsafe {
            operation!(post_recv(self.handle.ptr(), first, refused))
        })
    }

    /// Lets the peer use these rights, where a region gives them too.
    pub(crate) fn allow(&self, access: Access) -> io::Result<()> {
        let mut transition = Transition::to(State::IBV_QPS_RTS);
        transition.0.qp_access_flags = remote_flags(access);
        transition.1 |= Mask::IBV_QP_ACCESS_FLAGS;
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
            let addr = match request.key {
                Some(_) => self.queues.domain.address_of(request.ptr),
                None => request.ptr.expose_provenance() as u64,
            };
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
        check(unsafe { operation!(post_send(self.handle.ptr(), head, &mut ptr::null_mut())) })
    }
}

#[inline]
fn describe(id: u64, request: &Request) -> ffi::ibv_send_wr {
    use ffi::ibv_send_flags as Flags;
    use ffi::ibv_wr_opcode::*;
    use ffi::{
        ibv_send_wr__bindgen_ty_2__bindgen_ty_1 as Range, ibv_send_wr__bindgen_ty_2__bindgen_ty_2 as Word,
    };
    // SAFETY: the structure is plain data.
    let mut work: ffi::ibv_send_wr = unsafe { blank() };
    work.wr_id = id;
    // Some devices read a length of zero as 2 GiB, so an empty request has no range unless it is given a key.
    work.num_sge = (request.len > 0 || request.key.is_some()).into();
    if request.signalled {
        work.send_flags |= Flags::IBV_SEND_SIGNALED;
    }
    if request.key.is_none() && request.len > 0 {
        work.send_flags |= Flags::IBV_SEND_INLINE;
    }
    work.opcode = match request.verb {
        Verb::Send => IBV_WR_SEND,
        Verb::MarkedSend => IBV_WR_SEND_WITH_IMM,
        Verb::Read { address, key } => {
            work.wr.rdma = Range { remote_addr: address, rkey: key };
            IBV_WR_RDMA_READ
        }
        Verb::Write { address, key } => {
            work.wr.rdma = Range { remote_addr: address, rkey: key };
            IBV_WR_RDMA_WRITE
        }
        Verb::FetchAdd { address, key, add } => {
            work.wr.atomic = Word { remote_addr: address, compare_add: add, swap: 0, rkey: key };
            IBV_WR_ATOMIC_FETCH_AND_ADD
        }
        Verb::CompareSwap { address, key, expected, new } => {
            work.wr.atomic = Word { remote_addr: address, compare_add: expected, swap: new, rkey: key };
            IBV_WR_ATOMIC_CMP_AND_SWP
        }
    };
    work
}
