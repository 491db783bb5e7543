//! ferrofab as a provider that libfabric loads: a translation of the C calls onto the raw layer.
//!
//! It imports no symbol from libfabric, so one file loads under every version. `docs/libfabric.md` is its manual.

mod abi;
mod atomic;
mod av;
mod buffers;
mod cm;
mod collective;
mod counter;
mod cq;
mod disguise;
mod domain;
mod endpoint;
mod entry;
mod eq;
mod errors;
mod fabric;
mod getinfo;
mod hidden;
mod info;
mod mr;
mod open;
mod receive;
mod receiving;
mod registrations;
mod request;
mod resolve;
mod rma;
mod scalable;
mod send;
mod shared;
mod trigger;
mod wait;

use ferrofab_ofi_sys::{fi_context, fi_provider, version};

/// libfabric keeps its own flags in `context`, so this must be writable.
static mut PROVIDER: fi_provider = fi_provider {
    version: version(0, 1),
    fi_version: version(2, 6),
    context: fi_context { internal: [std::ptr::null_mut(); 4] },
    name: c"ferrofab".as_ptr(),
    getinfo: Some(getinfo::getinfo),
    fabric: Some(open::open_fabric),
    cleanup: None,
};

/// What libfabric calls once it has loaded the library.
#[unsafe(no_mangle)]
pub extern "C" fn fi_prov_ini() -> *mut fi_provider {
    errors::show_events();
    let provider = &raw mut PROVIDER;
    if let Some(disguise) = disguise::get() {
        // SAFETY: libfabric calls this under its own lock, before it uses the structure.
        unsafe {
            (*provider).name = disguise.name.as_ptr();
            // Of two providers with one name, libfabric hides the one with the lower version.
            (*provider).version = version(0x7fff, 1);
        }
    }
    provider
}
