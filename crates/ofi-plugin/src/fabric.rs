//! `fid_fabric`.

use std::sync::Arc;

use ferrofab_ofi_sys::*;

use crate::abi::*;

#[repr(C)]
pub(crate) struct Fabric {
    head: Head<fid_fabric>,
    pub(crate) inner: Arc<dyn ferrofab::Fabric>,
    /// The version that the program was written for, which decides the size of its structures.
    pub(crate) api_version: u32,
}

// SAFETY: it starts with its head.
unsafe impl Object for Fabric {
    const CLASS: usize = FI_CLASS_FABRIC;
}

impl Fabric {
    pub(crate) fn new(head: Head<fid_fabric>, inner: Arc<dyn ferrofab::Fabric>, api_version: u32) -> Self {
        Self { head, inner, api_version }
    }
}
