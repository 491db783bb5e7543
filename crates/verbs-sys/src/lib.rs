//! The C ABI of libibverbs and librdmacm as of rdma-core 44. It links nothing: a [`Library`] is loaded at run time.
//!
//! The types are bindgen's output for rdma-core's headers, which their authors offer under a BSD licence. The calls of the
//! data path are not in it, since they go through the table of an `ibv_context`.
//!
//! The bindings are checked in because `rdma-sys` links both libraries, and `rdma-mummy-sys` needs cmake and libclang and
//! links code under the GPL. A test compares their layout with the system's headers.
#![allow(missing_docs, reason = "rdma-core's manual pages document these names")]

#[allow(non_camel_case_types, non_snake_case, non_upper_case_globals, unsafe_op_in_unsafe_fn)]
#[allow(clippy::all, clippy::undocumented_unsafe_blocks)]
mod bindings;
#[cfg(test)]
mod layout;

pub use bindings::*;

/// The level and the name of the type of service, for `rdma_set_option`. Their enums have no name.
pub const RDMA_OPTION_ID: core::ffi::c_int = 0;
pub const RDMA_OPTION_ID_TOS: core::ffi::c_int = 0;
