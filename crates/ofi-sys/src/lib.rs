//! libfabric's C ABI as of version 2.6: its types, its constants and its socket addresses. It links nothing.
//!
//! The types are bindgen's output for libfabric's headers, which their authors offer under the BSD licence.
//! Some structures have grown since 1.17, so use their last fields only where the running version has them.
//!
//! The bindings are checked in because `libfabric-sys` 0.0.2 does not build, and `ofi-libfabric-sys` 0.2 does not build
//! against libfabric 1.17. A test compares their layout with the system's headers.
#![allow(missing_docs, reason = "libfabric's manual pages document these names")]

#[allow(non_camel_case_types, unsafe_op_in_unsafe_fn, clippy::all, clippy::undocumented_unsafe_blocks)]
mod bindings;
mod constants;
#[cfg(test)]
mod layout;
pub mod sockaddr;

pub use bindings::*;
pub use constants::*;

/// What `fi_join_collective` gives `fi_join` for an address. No table names it, so the bindings lack it.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct fi_collective_addr {
    pub set: *const fid_av_set,
    pub coll_addr: fi_addr_t,
}

/// `FI_VERSION`.
pub const fn version(major: u32, minor: u32) -> u32 {
    major << 16 | minor
}
