//! Loading libfabric, and asking what it offers.

use std::ffi::{CString, c_char, c_int, c_void};
use std::ptr::{null, null_mut};
use std::sync::Mutex;

use ferrofab_core::{Error, ErrorKind, Result};
use ferrofab_ofi_sys::*;

use crate::description::Description;
use crate::object::locked;

type GetInfo =
    unsafe extern "C" fn(u32, *const c_char, *const c_char, u64, *const fi_info, *mut *mut fi_info) -> c_int;

/// The few functions that libfabric exports. It is never unloaded, since its providers leave threads and hooks.
pub(crate) struct Library {
    pub(crate) path: String,
    pub(crate) api: u32,
    getinfo: GetInfo,
    pub(crate) dupinfo: unsafe extern "C" fn(*const fi_info) -> *mut fi_info,
    pub(crate) freeinfo: unsafe extern "C" fn(*mut fi_info),
    pub(crate) fabric: unsafe extern "C" fn(*mut fi_fabric_attr, *mut *mut fid_fabric, *mut c_void) -> c_int,
}

/// What a provider must have to be offered.
#[derive(Clone, Copy, Default)]
pub(crate) struct Demands {
    pub(crate) ep_type: fi_ep_type,
    pub(crate) caps: u64,
    pub(crate) order: u64,
    pub(crate) op_flags: u64,
    /// Whether `FI_MR_LOCAL` is acceptable.
    pub(crate) registers: bool,
}

impl Library {
    pub(crate) fn load(path: &str) -> Result<&'static Self> {
        static LOADED: Mutex<Vec<&'static Library>> = Mutex::new(Vec::new());
        let mut loaded = locked(&LOADED);
        if let Some(library) = loaded.iter().find(|library| library.path == path) {
            return Ok(library);
        }
        let unusable = |why: String| {
            Error::new(ErrorKind::Unsupported, why)
                .advise("install libfabric 1.17 or later, or name it with FERROFAB_OFI_LIBRARY")
        };
        let library =
            Self::link(path).map_err(|why| unusable(format!("libfabric cannot be loaded: {why}")))?;
        if library.api < version(1, 17) {
            return Err(unusable(format!(
                "libfabric is version {}.{}",
                library.api >> 16,
                library.api & 0xffff
            )));
        }
        let library = &*Box::leak(Box::new(library));
        loaded.push(library);
        Ok(library)
    }

    fn link(path: &str) -> Result<Self, libloading::Error> {
        // SAFETY: the file is libfabric, which is trusted as a linked library is, and these are its signatures.
        // A plain look-up gives each symbol's newest version, whose structures start as the bindings' do.
        unsafe {
            let file = std::mem::ManuallyDrop::new(libloading::Library::new(path)?);
            Ok(Self {
                path: path.to_owned(),
                api: file.get::<unsafe extern "C" fn() -> u32>(b"fi_version")?().min(version(2, 6)),
                getinfo: *file.get(b"fi_getinfo")?,
                dupinfo: *file.get(b"fi_dupinfo")?,
                freeinfo: *file.get(b"fi_freeinfo")?,
                fabric: *file.get(b"fi_fabric")?,
            })
        }
    }

    /// The offers of the provider `name`, or of all for an empty name, under the modes that are honoured here.
    pub(crate) fn find(&'static self, name: &str, demands: Demands) -> Vec<Description> {
        let Ok(name) = CString::new(name) else { return Vec::new() };
        let (mut list, mut found) = (null_mut(), Vec::new());
        // SAFETY: a copy of null is a zeroed description with every part, and it frees the name with itself. Only
        // fields that 1.17 has are touched. Each entry of the list is cut loose, and so has one owner.
        unsafe {
            let Some(hints) = Description::own(self, (self.dupinfo)(null())) else { return found };
            let it = &mut *hints.ptr();
            it.caps = demands.caps;
            it.mode = FI_CONTEXT | FI_CONTEXT2;
            (*it.ep_attr).type_ = demands.ep_type;
            (*it.tx_attr).msg_order = demands.order;
            (*it.rx_attr).msg_order = demands.order;
            (*it.tx_attr).op_flags = demands.op_flags;
            (*it.domain_attr).threading = FI_THREAD_SAFE;
            (*it.domain_attr).resource_mgmt = FI_RM_ENABLED;
            let local = if demands.registers { FI_MR_LOCAL } else { 0 };
            (*it.domain_attr).mr_mode =
                local | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY | FI_MR_ENDPOINT;
            if !name.is_empty() {
                (*it.fabric_attr).prov_name = libc::strdup(name.as_ptr());
            }
            if (self.getinfo)(self.api, null(), null(), 0, hints.ptr(), &raw mut list) == 0 {
                while let Some(entry) = Description::own(self, list) {
                    list = std::mem::replace(&mut (*list).next, null_mut());
                    found.push(entry);
                }
            }
        }
        found
    }
}
