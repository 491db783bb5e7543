//! Protection domains and registered memory.

use std::alloc::{self, Layout};
use std::io;
use std::ptr::{NonNull, null_mut};
use std::sync::Arc;

use ferrofab_core::Access;
use ferrofab_verbs_sys::{self as ffi, Library, ibv_access_flags as Flags};

use super::device::{Context, SOFT_IWARP};
use super::{Handle, blank, check, library};

/// A secret of a domain moves its addresses by this many bits, which keeps the alignment of any page.
const SECRET_SHIFT: u32 = 31;

/// The address and the key that a device knows a peer's memory by, from its address and its [`Region::remote_key`].
#[inline]
pub(crate) fn locate(address: u64, key: u64) -> (u64, u32) {
    (address.wrapping_add(key >> 32 << SECRET_SHIFT), key as u32)
}

/// A protection domain, and the context that it alone uses.
pub(crate) struct ProtectionDomain {
    handle: Handle<ffi::ibv_pd>,
    context: Context,
    /// Where queue pairs cannot be closed to strangers, the device knows all memory by addresses that nobody can guess.
    /// Admitted peers learn this with each key. Elsewhere it is zero.
    secret: u32,
    relaxed_ordering: bool,
    /// The rights that the destination of a read needs.
    pub(crate) sink_rights: Access,
}

impl ProtectionDomain {
    pub(crate) fn new(context: Context, port: u8, relaxed_ordering: bool) -> io::Result<Arc<Self>> {
        let limits = context.limits()?;
        // SAFETY: the context is dropped after the handle.
        let handle = unsafe { Handle::new(library().ibv_alloc_pd(context.ptr()), Library::ibv_dealloc_pd)? };
        let sink_rights = if limits.iwarp { Access::WRITE } else { Access::empty() };
        let mut domain = Self { handle, context, secret: 0, relaxed_ordering, sink_rights };
        // Soft iWARP ignores the address that a region is given.
        let can_move = library().ibv_reg_mr_iova2.is_ok() && limits.vendor != SOFT_IWARP;
        if can_move && (limits.iwarp || domain.forces_access(port)?) {
            domain.secret = (u32::from_ne_bytes(ferrofab_os::random()?) >> 1).max(1);
        }
        Ok(Arc::new(domain))
    }

    /// Whether a queue pair that is asked for no remote access has some.
    fn forces_access(&self, port: u8) -> io::Result<bool> {
        use ffi::ibv_qp_attr_mask::{IBV_QP_ACCESS_FLAGS, IBV_QP_PKEY_INDEX, IBV_QP_PORT, IBV_QP_STATE};
        // SAFETY: the structures are plain data, and each object is dropped before what it is made from.
        unsafe {
            let queue = library().ibv_create_cq(self.context.ptr(), 2, null_mut(), null_mut(), 0);
            let queue = Handle::new(queue, Library::ibv_destroy_cq)?;
            let mut wanted = ffi::ibv_qp_init_attr {
                send_cq: queue.ptr(),
                recv_cq: queue.ptr(),
                cap: ffi::ibv_qp_cap {
                    max_send_wr: 1,
                    max_recv_wr: 1,
                    max_send_sge: 1,
                    max_recv_sge: 1,
                    ..blank()
                },
                qp_type: ffi::ibv_qp_type::IBV_QPT_RC,
                ..blank()
            };
            let pair =
                Handle::new(library().ibv_create_qp(self.ptr(), &mut wanted), Library::ibv_destroy_qp)?;
            let mut attributes =
                ffi::ibv_qp_attr { qp_state: ffi::ibv_qp_state::IBV_QPS_INIT, port_num: port, ..blank() };
            let mask = IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS;
            check(library().ibv_modify_qp(pair.ptr(), &mut attributes, mask as _))?;
            let known =
                library().ibv_query_qp(pair.ptr(), &mut attributes, IBV_QP_ACCESS_FLAGS as _, &mut wanted)
                    == 0;
            Ok(!known || attributes.qp_access_flags & remote_flags(Access::all()) != 0)
        }
    }

    /// The address that the device knows a registered byte by.
    #[inline]
    pub(super) fn address_of(&self, ptr: *mut u8) -> u64 {
        ptr.expose_provenance() as u64 + (u64::from(self.secret) << SECRET_SHIFT)
    }

    pub(crate) fn context(&self) -> &Context {
        &self.context
    }

    pub(super) fn ptr(&self) -> *mut ffi::ibv_pd {
        self.handle.ptr()
    }
}

/// The device's flags for the rights of peers.
pub(super) fn remote_flags(remote: Access) -> u32 {
    [
        (Access::READ, Flags::IBV_ACCESS_REMOTE_READ),
        (Access::WRITE, Flags::IBV_ACCESS_REMOTE_WRITE),
        (Access::WORD_ATOMIC, Flags::IBV_ACCESS_REMOTE_ATOMIC),
    ]
    .iter()
    .filter(|(right, _)| remote.contains(*right))
    .fold(0, |flags, (_, flag)| flags | flag)
}

/// A registered range.
pub(crate) struct Region {
    handle: Handle<ffi::ibv_mr>,
    domain: Arc<ProtectionDomain>,
}

impl Region {
    /// # Safety
    ///
    /// The range stays mapped while the region lives.
    pub(crate) unsafe fn new(
        domain: &Arc<ProtectionDomain>,
        ptr: *mut u8,
        len: usize,
        writable: bool,
        remote: Access,
    ) -> io::Result<Self> {
        let changeable = remote.intersects(Access::WRITE | Access::WORD_ATOMIC);
        // Verbs gives a remote right to write only with the local one.
        let flags =
            remote_flags(remote) | if writable || changeable { Flags::IBV_ACCESS_LOCAL_WRITE } else { 0 };
        // A completion orders all that the device wrote before it, but a peer's writes to a window have none.
        let relaxed =
            if domain.relaxed_ordering && !changeable { Flags::IBV_ACCESS_RELAXED_ORDERING } else { 0 };
        // SAFETY: the caller vouches for the range, and the region keeps its domain.
        let handle = unsafe {
            let raw = match &library().ibv_reg_mr_iova2 {
                Ok(register) => {
                    register(domain.ptr(), ptr.cast(), len, domain.address_of(ptr), flags | relaxed)
                }
                Err(_) => library().ibv_reg_mr(domain.ptr(), ptr.cast(), len, flags as _),
            };
            Handle::new(raw, Library::ibv_dereg_mr)?
        };
        Ok(Self { handle, domain: Arc::clone(domain) })
    }

    pub(crate) fn local_key(&self) -> u32 {
        // SAFETY: the region is alive.
        unsafe { (*self.handle.ptr()).lkey }
    }

    /// For [`locate`]. Its top bit is clear.
    pub(crate) fn remote_key(&self) -> u64 {
        // SAFETY: the region is alive.
        u64::from(self.domain.secret) << 32 | u64::from(unsafe { (*self.handle.ptr()).rkey })
    }

    /// Deregisters, and returns whether the memory may be freed.
    pub(crate) fn release(self) -> bool {
        // An allocator must not be given pages that a forked child does not have.
        let unmapped = !self.handle.process.is_current() && super::prepare_for_forks();
        self.handle.release() && !unmapped
    }
}

/// Equal buffers in one registered allocation.
pub(crate) struct Slab {
    ptr: NonNull<u8>,
    layout: Layout,
    region: Option<Region>,
    pub(crate) key: u32,
    pub(crate) buffer_size: usize,
}

// SAFETY: the slab owns its allocation.
unsafe impl Send for Slab {}

impl Slab {
    pub(crate) fn new(
        domain: &Arc<ProtectionDomain>,
        count: usize,
        buffer_size: usize,
        remote: Access,
    ) -> io::Result<Self> {
        let too_large = || io::Error::from_raw_os_error(libc::ENOMEM);
        let size = count.checked_mul(buffer_size).filter(|size| *size > 0).ok_or_else(too_large)?;
        let layout = Layout::from_size_align(size, 4096).map_err(|_| too_large())?.pad_to_align();
        // SAFETY: the size is not zero.
        let ptr = NonNull::new(unsafe { alloc::alloc_zeroed(layout) }).ok_or_else(too_large)?;
        let mut slab = Self { ptr, layout, region: None, key: 0, buffer_size };
        // SAFETY: `drop` frees the allocation only after the region.
        let region = unsafe { Region::new(domain, ptr.as_ptr(), size, true, remote)? };
        slab.key = region.local_key();
        slab.region = Some(region);
        Ok(slab)
    }

    /// The first byte of a buffer.
    #[inline]
    pub(crate) fn buffer(&self, index: u32) -> *mut u8 {
        let offset = index as usize * self.buffer_size;
        assert!(offset < self.layout.size());
        self.ptr.as_ptr().wrapping_add(offset)
    }
}

impl Drop for Slab {
    fn drop(&mut self) {
        if self.region.take().is_none_or(Region::release) {
            // SAFETY: this is the allocation of `new`, and the device has let go of it.
            unsafe { alloc::dealloc(self.ptr.as_ptr(), self.layout) };
        }
    }
}
