//! Protection domains and registered memory.

use std::alloc::{self, Layout};
use std::io;
use std::ptr::NonNull;
use std::sync::Arc;

use ferrofab_core::Access;
use rdma_mummy_sys::{self as ffi, ibv_access_flags as Flags};

use super::Handle;
use super::device::Context;

/// A protection domain, and the context that it alone uses.
pub(crate) struct ProtectionDomain {
    handle: Handle<ffi::ibv_pd>,
    context: Context,
}

impl ProtectionDomain {
    pub(crate) fn new(context: Context) -> io::Result<Arc<Self>> {
        // SAFETY: the context is dropped after the handle.
        let handle = unsafe { Handle::new(ffi::ibv_alloc_pd(context.ptr()), ffi::ibv_dealloc_pd)? };
        Ok(Arc::new(Self { handle, context }))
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
    .fold(0, |flags, (_, flag)| flags | flag.0)
}

/// A registered range.
pub(crate) struct Region {
    handle: Handle<ffi::ibv_mr>,
    _domain: Arc<ProtectionDomain>,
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
        // Verbs gives a remote right to write only with the local one.
        let writable = writable || remote.intersects(Access::WRITE | Access::WORD_ATOMIC);
        let flags = remote_flags(remote) | if writable { Flags::IBV_ACCESS_LOCAL_WRITE.0 } else { 0 };
        // SAFETY: the caller vouches for the range, and the region keeps its domain.
        let handle = unsafe {
            Handle::new(ffi::ibv_reg_mr(domain.ptr(), ptr.cast(), len, flags as _), ffi::ibv_dereg_mr)?
        };
        Ok(Self { handle, _domain: Arc::clone(domain) })
    }

    pub(crate) fn local_key(&self) -> u32 {
        // SAFETY: the region is alive.
        unsafe { (*self.handle.ptr()).lkey }
    }

    pub(crate) fn remote_key(&self) -> u32 {
        // SAFETY: the region is alive.
        unsafe { (*self.handle.ptr()).rkey }
    }

    /// Deregisters, and returns whether the memory may be freed.
    pub(crate) fn release(self) -> bool {
        // An allocator must not be given pages that a forked child does not have.
        let unmapped = !self.handle.process.is_current() && super::prepare_for_forks();
        self.handle.release() && !unmapped
    }
}

/// Equal buffers in one registered allocation, which no peer can reach.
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
    pub(crate) fn new(domain: &Arc<ProtectionDomain>, count: usize, buffer_size: usize) -> io::Result<Self> {
        let too_large = || io::Error::from_raw_os_error(libc::ENOMEM);
        let size = count.checked_mul(buffer_size).filter(|size| *size > 0).ok_or_else(too_large)?;
        let layout = Layout::from_size_align(size, 4096).map_err(|_| too_large())?.pad_to_align();
        // SAFETY: the size is not zero.
        let ptr = NonNull::new(unsafe { alloc::alloc_zeroed(layout) }).ok_or_else(too_large)?;
        let mut slab = Self { ptr, layout, region: None, key: 0, buffer_size };
        // SAFETY: `drop` frees the allocation only after the region.
        let region = unsafe { Region::new(domain, ptr.as_ptr(), size, true, Access::empty())? };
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
