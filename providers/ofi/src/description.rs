//! libfabric's description of one offer, and addresses in its format.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr::{NonNull, null_mut};
use std::sync::Arc;

use ferrofab_core::{Address, Error, ErrorKind, Result};
use ferrofab_ofi_sys::*;

use crate::library::Library;
use crate::object::{Errno, Object, outcome};

/// One `fi_info`, which does not change.
pub(crate) struct Description {
    pub(crate) library: &'static Library,
    ptr: NonNull<fi_info>,
}

// SAFETY: it is plain memory with one owner, and is only read.
unsafe impl Send for Description {}
// SAFETY: the same.
unsafe impl Sync for Description {}

/// Reads a field of one of a description's parts. Older versions have shorter parts, so none is borrowed whole.
macro_rules! fields {
    ($($name:ident: $ty:ty = $part:ident.$field:ident;)*) => {$(
        pub(crate) fn $name(&self) -> $ty {
            // SAFETY: libfabric's descriptions have every part, and 1.17 has this field.
            unsafe { (*self.info().$part).$field }
        }
    )*};
}

impl Description {
    /// # Safety
    ///
    /// `ptr` is null, or a description from `library` that nobody else frees.
    pub(crate) unsafe fn own(library: &'static Library, ptr: *mut fi_info) -> Option<Self> {
        NonNull::new(ptr).map(|ptr| Self { library, ptr })
    }

    pub(crate) fn ptr(&self) -> *mut fi_info {
        self.ptr.as_ptr()
    }

    pub(crate) fn info(&self) -> &fi_info {
        // SAFETY: this owns it.
        unsafe { self.ptr.as_ref() }
    }

    fields! {
        provider_name: *mut c_char = fabric_attr.prov_name;
        fabric_name: *mut c_char = fabric_attr.name;
        domain_name: *mut c_char = domain_attr.name;
        mr_mode: c_int = domain_attr.mr_mode;
        key_size: usize = domain_attr.mr_key_size;
        data_size: usize = domain_attr.cq_data_size;
        max_message: usize = ep_attr.max_msg_size;
        max_inject: usize = tx_attr.inject_size;
        transmit_depth: usize = tx_attr.size;
        transmit_parts: usize = tx_attr.iov_limit;
        receive_depth: usize = rx_attr.size;
        receive_parts: usize = rx_attr.iov_limit;
    }

    /// The provider's, the fabric's and the domain's.
    pub(crate) fn names(&self) -> [String; 3] {
        // SAFETY: each is null or a C string.
        let text =
            |name: *mut c_char| (!name.is_null()).then(|| unsafe { CStr::from_ptr(name) }.to_string_lossy());
        [self.provider_name(), self.fabric_name(), self.domain_name()]
            .map(|name| text(name).unwrap_or_default().into())
    }

    /// Whether the entries of completion queues end with a tag.
    pub(crate) fn has_tags(&self) -> bool {
        self.info().caps & FI_TAGGED != 0
    }

    /// Whether a peer can fill the memory of a read after the reader has closed. On shm, which efa and lnx use
    /// within a host, the peer writes into the reader's process whenever it next makes progress.
    pub(crate) fn reads_outlive_endpoints(&self) -> bool {
        self.names()[0].split(';').any(|layer| ["shm", "efa", "lnx"].contains(&layer))
    }

    /// What `bytes` mean in this description's format.
    pub(crate) fn address(&self, bytes: &[u8]) -> Result<Address> {
        let formats = [FI_SOCKADDR, FI_SOCKADDR_IN, FI_SOCKADDR_IN6, FI_SOCKADDR_IP];
        let socket = sockaddr::decode(bytes).filter(|_| formats.contains(&self.info().addr_format));
        socket.map_or_else(|| Address::opaque(bytes), |socket| Ok(socket.into()))
    }

    /// # Safety
    ///
    /// `ptr` is null or readable for `len` bytes.
    unsafe fn stored(&self, ptr: *mut c_void, len: usize) -> Result<Address> {
        // SAFETY: the caller's promise.
        self.address(if ptr.is_null() { &[] } else { unsafe { std::slice::from_raw_parts(ptr.cast(), len) } })
    }

    pub(crate) fn source(&self) -> Result<Address> {
        // SAFETY: an address of a description is null or has its stated length.
        unsafe { self.stored(self.info().src_addr, self.info().src_addrlen) }
    }

    /// Where `request` came from. Its own format may be unset.
    pub(crate) fn origin_of(&self, request: &Self) -> Result<Address> {
        // SAFETY: as for the source.
        unsafe { self.stored(request.info().dest_addr, request.info().dest_addrlen) }
    }

    /// A copy with these addresses.
    pub(crate) fn between(&self, source: &Address, destination: Option<&Address>) -> Result<Self> {
        let exhausted = || Error::new(ErrorKind::Exhausted, "libfabric could not copy a description");
        // SAFETY: the copy is new, and frees its addresses with `free`.
        unsafe {
            let copy = Self::own(self.library, (self.library.dupinfo)(self.ptr())).ok_or_else(exhausted)?;
            let fi_info { src_addr, src_addrlen, dest_addr, dest_addrlen, .. } = &mut *copy.ptr();
            for (address, ptr, size) in
                [(Some(source), src_addr, src_addrlen), (destination, dest_addr, dest_addrlen)]
            {
                if let Some((bytes, len @ 1..)) = address.map(encode) {
                    let stored = NonNull::new(libc::malloc(bytes.len())).ok_or_else(exhausted)?.as_ptr();
                    stored.cast::<u8>().copy_from(bytes.as_ptr(), bytes.len());
                    libc::free(std::mem::replace(ptr, stored));
                    // libfabric copies the stated length, and then reads as much of the copy as its format has.
                    let opaque = address.is_some_and(|address| address.socket().is_none());
                    *size = if opaque { len.max(self.info().src_addrlen).min(bytes.len()) } else { len };
                }
            }
            Ok(copy)
        }
    }

    pub(crate) fn open_fabric(self: &Arc<Self>) -> Result<Object<fid_fabric>, Errno> {
        let (open, attr) = (self.library.fabric, self.info().fabric_attr);
        // SAFETY: the attributes are libfabric's own, and the fabric keeps them for itself and for its domains.
        unsafe { Object::open(self.clone(), |out| outcome(open(attr, out, null_mut()) as isize)) }
    }
}

impl Drop for Description {
    fn drop(&mut self) {
        // SAFETY: this owns it.
        unsafe { (self.library.freeinfo)(self.ptr()) }
    }
}

/// An address as libfabric takes it, and its length. libfabric reads as much as its format has, whatever it was
/// given, so zeros follow.
pub(crate) fn encode(address: &Address) -> ([u8; 2 * Address::MAX_BYTES], usize) {
    let bytes = address.socket().map(sockaddr::encode);
    let bytes = bytes.as_deref().or(address.as_opaque()).unwrap_or_default();
    let mut padded = [0; 2 * Address::MAX_BYTES];
    padded[..bytes.len()].copy_from_slice(bytes);
    (padded, bytes.len())
}
