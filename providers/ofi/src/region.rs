//! Registering memory, under each of libfabric's modes.
//!
//! Under `FI_MR_VIRT_ADDR` and `FI_MR_PROV_KEY`, a window's descriptor carries the address and the key.

use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use ferrofab_core::{Buffer, Pool, Registration, Result, Segment};
use ferrofab_ofi_sys::*;

use crate::fabric::Network;
use crate::object::{Errno, Object};
use crate::transmit::COPIED;

pub(crate) type Region = Object<fid_mr>;

impl Region {
    pub(crate) fn key(&self) -> u64 {
        // SAFETY: the region is open.
        unsafe { (*self.ptr()).key }
    }

    fn local_descriptor(&self) -> *mut c_void {
        // SAFETY: the region is open.
        unsafe { (*self.ptr()).mem_desc }
    }
}

/// libfabric's domain, and the memory that it knows.
pub(crate) struct Registrar {
    pub(crate) domain: Arc<Object<fid_domain>>,
    network: Arc<Network>,
    /// Names this domain in a [`Registration`].
    issuer: u64,
    made: AtomicU64,
    copies: OnceLock<Result<Pool>>,
}

pub(crate) const READS: u64 = FI_SEND | FI_WRITE;
pub(crate) const WRITES: u64 = FI_RECV | FI_READ;

impl Registrar {
    pub(crate) fn open(network: &Arc<Network>) -> Result<Self> {
        // The top bit keeps these apart from the numbers of the native providers.
        static ISSUERS: AtomicU64 = AtomicU64::new(1 << 63);
        let (domain, issuer) = (network.open_domain()?, ISSUERS.fetch_add(1, Relaxed));
        Ok(Self { domain, network: Arc::clone(network), issuer, made: 0.into(), copies: OnceLock::new() })
    }

    pub(crate) fn count(&self) -> u64 {
        self.made.load(Relaxed)
    }

    /// Registers a range with `key`, or else with an unguessable one. Under `FI_MR_ENDPOINT` it is bound to
    /// `endpoint`.
    ///
    /// # Safety
    ///
    /// The range stays mapped until the region is closed, and may be written if `access` allows that. A region
    /// that is bound is closed before its endpoint.
    pub(crate) unsafe fn region(
        &self,
        (ptr, len): (*mut u8, usize),
        access: u64,
        key: Option<u64>,
        endpoint: Option<&Object<fid_ep>>,
    ) -> Result<Region, Errno> {
        let (domain, unused_bits) = (&self.domain, 64 - 8 * self.network.description.key_size().clamp(1, 8));
        let register = |key: u64| {
            // SAFETY: the caller's promise.
            unsafe {
                let (fid, ptr) = (domain.fid(), ptr.cast());
                let open =
                    |out| call!(domain.ptr() => mr.reg(fid, ptr, len, access, 0, key, 0, out, null_mut()));
                Object::open(domain.clone(), open)
            }
        };
        let random = || ferrofab_os::random().map(u64::from_ne_bytes).or(Err(Errno(libc::EIO)));
        let region = match key {
            Some(key) => register(key),
            None if self.network.has_mode(FI_MR_PROV_KEY) => register(0),
            // Short keys can collide.
            None => std::iter::repeat_with(|| register(random()? >> unused_bits))
                .take(16)
                .find(|tried| !matches!(tried, Err(Errno(FI_ENOKEY))))
                .unwrap_or(Err(Errno(FI_ENOKEY))),
        }?;
        if let Some(endpoint) = endpoint.filter(|_| self.network.has_mode(FI_MR_ENDPOINT)) {
            // SAFETY: the caller's promise.
            unsafe { region.bind(endpoint, 0) }?;
            region.enable()?;
        }
        self.made.fetch_add(1, Relaxed);
        Ok(region)
    }

    /// # Safety
    ///
    /// As for [`Domain::register`](ferrofab_core::Domain::register).
    pub(crate) unsafe fn register(&self, ptr: *mut u8, len: usize) -> Result<Registration> {
        // A region that belongs to one endpoint is of no use to a whole domain.
        if !self.network.has_mode(FI_MR_LOCAL) || self.network.has_mode(FI_MR_ENDPOINT) || len == 0 {
            return Ok(Registration::default());
        }
        // SAFETY: the caller's promise.
        let region = unsafe { self.region((ptr, len), READS | WRITES, None, None) };
        let region = region.map_err(|code| code.error("registering memory").advise("see `ulimit -l` too"))?;
        let descriptor = region.local_descriptor().expose_provenance() as u64;
        // SAFETY: the issuer is ours, and the descriptor holds for as long as the closure owns the region.
        Ok(unsafe { Registration::new(self.issuer, descriptor, 0, move || region.close()) })
    }

    /// What libfabric needs to use `segment` in a transfer. A region that had to be made for it joins `regions`.
    ///
    /// # Safety
    ///
    /// As for [`region`](Self::region).
    pub(crate) unsafe fn describe(
        &self,
        segment: Segment<'_>,
        access: u64,
        endpoint: &Object<fid_ep>,
        regions: &mut Vec<Region>,
    ) -> Result<*mut c_void, Errno> {
        if !self.network.has_mode(FI_MR_LOCAL) {
            return Ok(null_mut());
        }
        if let Some(known) = segment.registration.filter(|known| known.issuer() == self.issuer) {
            return Ok(std::ptr::with_exposed_provenance_mut(known.local_key() as usize));
        }
        // SAFETY: the caller's promise.
        let region = unsafe { self.region((segment.ptr, segment.len), access, None, Some(endpoint)) }?;
        let descriptor = region.local_descriptor();
        regions.push(region);
        Ok(descriptor)
    }

    /// A copy of `parts`, which are [`COPIED`] bytes at most, in registered memory if there is some.
    pub(crate) fn copy(&self, parts: &[&[u8]]) -> Buffer {
        // SAFETY: a pool frees its memory only after the registration is released.
        let open = || unsafe { Pool::new(COPIED, 256, |ptr, len| self.register(ptr, len)) };
        // Transfers to a peer that stalls may hold the whole pool.
        let pooled = self.copies.get_or_init(open).as_ref().ok().and_then(Pool::take);
        let mut buffer =
            pooled.unwrap_or_else(|| Vec::with_capacity(parts.iter().map(|part| part.len()).sum()).into());
        parts.iter().for_each(|part| buffer.extend_from_slice(part));
        buffer
    }
}
