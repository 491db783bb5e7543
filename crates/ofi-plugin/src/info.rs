//! An `fi_info` that this side owns, and its copy on the C heap.

use std::ffi::{c_char, c_void};
use std::net::SocketAddr;
use std::ptr::{NonNull, null_mut};

use ferrofab_ofi_sys::*;

use crate::abi::{array, given, text};
use crate::errors::{Errno, INVALID, Outcome};

/// The pointers in the attributes are all null.
#[derive(Clone, Default)]
pub(crate) struct Description {
    pub(crate) caps: u64,
    /// The address format.
    pub(crate) format: u32,
    pub(crate) source: Option<SocketAddr>,
    pub(crate) destination: Option<SocketAddr>,
    /// A passive endpoint or a connection request, as a number.
    pub(crate) handle: u64,
    pub(crate) fabric_name: Option<String>,
    pub(crate) domain_name: Option<String>,
    pub(crate) tx: fi_tx_attr,
    pub(crate) rx: fi_rx_attr,
    pub(crate) ep: fi_ep_attr,
    pub(crate) domain: fi_domain_attr,
}

// SAFETY: the pointers in its attributes are null, and this side never follows them.
unsafe impl Send for Description {}
// SAFETY: as for `Send`.
unsafe impl Sync for Description {}

/// A later libfabric copies attributes at its own, larger size.
const ROOM_TO_GROW: usize = 128;

/// `fi_freeinfo` gives every part to `free`.
fn allocate<T: Copy>(items: &[T]) -> Outcome<*mut T> {
    // SAFETY: `calloc` has no precondition.
    let block = unsafe { libc::calloc(1, size_of_val(items) + ROOM_TO_GROW) };
    let block = NonNull::new(block.cast::<T>()).ok_or(Errno(libc::ENOMEM))?.as_ptr();
    // SAFETY: the block is new, large enough, and aligned for any C type.
    unsafe { block.copy_from_nonoverlapping(items.as_ptr(), items.len()) };
    Ok(block)
}

fn allocate_text(text: Option<&String>) -> Outcome<*mut c_char> {
    text.map_or(Ok(null_mut()), |text| Ok(allocate(text.as_bytes())?.cast()))
}

fn allocate_address(address: Option<SocketAddr>) -> Outcome<(*mut c_void, usize)> {
    let bytes = address.map(sockaddr::encode);
    bytes.map_or(Ok((null_mut(), 0)), |bytes| Ok((allocate(&bytes)?.cast(), bytes.len())))
}

impl Description {
    /// # Safety
    ///
    /// `info` is null, or an `fi_info` of libfabric 1.17 or later whose parts are null or valid.
    pub(crate) unsafe fn read(info: *const fi_info) -> Outcome<Self> {
        // SAFETY: the caller's promise covers each part. Of the one that has grown, only the old fields are read.
        unsafe {
            let info = given(info)?;
            let address = |ptr: *mut c_void, len| match ptr.is_null() {
                true => Ok(None),
                false => sockaddr::decode(array(ptr.cast(), len)?).map(Some).ok_or(INVALID),
            };
            let mut domain = fi_domain_attr::default();
            if !info.domain_attr.is_null() {
                let old = std::mem::offset_of!(fi_domain_attr, max_ep_auth_key);
                (&raw mut domain).cast::<u8>().copy_from_nonoverlapping(info.domain_attr.cast(), old);
            }
            let ep = info.ep_attr.as_ref().copied().unwrap_or_default();
            Ok(Self {
                caps: info.caps,
                format: info.addr_format,
                source: address(info.src_addr, info.src_addrlen)?,
                destination: address(info.dest_addr, info.dest_addrlen)?,
                handle: crate::abi::number(info.handle.cast()),
                fabric_name: info.fabric_attr.as_ref().and_then(|fabric| text(fabric.name)),
                domain_name: text(domain.name),
                tx: info.tx_attr.as_ref().copied().unwrap_or_default(),
                rx: info.rx_attr.as_ref().copied().unwrap_or_default(),
                ep: fi_ep_attr { auth_key: null_mut(), ..ep },
                domain: fi_domain_attr {
                    domain: null_mut(),
                    name: null_mut(),
                    auth_key: null_mut(),
                    ..domain
                },
            })
        }
    }

    /// A copy for the caller of `fi_getinfo`, after which libfabric fills in the provider, or else for one that
    /// knows the provider's `api_version`.
    pub(crate) fn to_c(&self, next: *mut fi_info, api_version: Option<u32>) -> Outcome<*mut fi_info> {
        let ((src_addr, src_addrlen), (dest_addr, dest_addrlen)) =
            (allocate_address(self.source)?, allocate_address(self.destination)?);
        let fabric = fi_fabric_attr {
            name: allocate_text(self.fabric_name.as_ref())?,
            prov_name: allocate_text(api_version.map(|_| crate::disguise::name()).as_ref())?,
            api_version: api_version.unwrap_or(0),
            ..Default::default()
        };
        let domain = fi_domain_attr { name: allocate_text(self.domain_name.as_ref())?, ..self.domain };
        allocate(&[fi_info {
            next,
            caps: self.caps,
            mode: 0,
            addr_format: self.format,
            src_addrlen,
            dest_addrlen,
            src_addr,
            dest_addr,
            handle: crate::abi::pointer(self.handle).cast(),
            tx_attr: allocate(&[self.tx])?,
            rx_attr: allocate(&[self.rx])?,
            ep_attr: allocate(&[self.ep])?,
            domain_attr: allocate(&[domain])?,
            fabric_attr: allocate(&[fabric])?,
            nic: null_mut(),
        }])
    }

    pub(crate) fn progress(&self) -> fi_progress {
        // SAFETY: the union's two fields are one integer under two names.
        unsafe { self.domain.__bindgen_anon_1.progress }
    }

    /// The type of the library's endpoint. Only a reliable one has RMA and atomics, so it stands in for a datagram endpoint
    /// that wants them.
    pub(crate) fn carried_as(&self) -> fi_ep_type {
        if self.ep.type_ == FI_EP_DGRAM && self.caps & (FI_RMA | FI_ATOMIC) != 0 {
            FI_EP_RDM
        } else {
            self.ep.type_
        }
    }

    /// Whether RMA names virtual addresses and the provider's keys, with no help from a device.
    pub(crate) fn is_basic(&self) -> bool {
        self.domain.mr_mode & FI_MR_BASIC != 0 && !self.is_one_sided()
    }

    /// Whether RMA names virtual addresses and the device's keys.
    pub(crate) fn is_one_sided(&self) -> bool {
        self.domain.mr_mode & FI_MR_VIRT_ADDR != 0
    }
}
