//! Reading libfabric's event queues, for connections and for listeners.

use ferrofab_ofi_sys::*;

use crate::description::Description;
use crate::fabric::Network;
use crate::object::{Errno, Object};

/// An entry of an event queue.
pub(crate) enum News {
    Request(Description, Vec<u8>),
    Connected(Vec<u8>),
    Shutdown,
    Failed(Errno, Vec<u8>),
    Other,
}

pub(crate) fn next_event(network: &Network, events: &Object<fid_eq>) -> Option<News> {
    const HEAD: usize = size_of::<fi_eq_cm_entry>();
    let (eq, room) = (events.ptr(), HEAD + network.habits.max_private_data.max(256));
    let (mut kind, mut bytes) = (0, vec![0_u64; room.div_ceil(8)]);
    let start = bytes.as_mut_ptr().cast::<u8>();
    // SAFETY: the buffer is aligned, zeroed and as long as stated, and lengths are cut to it. A request hands over
    // its description. Without a buffer of the caller's, the data of an error lasts until the next read.
    unsafe {
        let data =
            |len: usize| std::slice::from_raw_parts(start.add(HEAD), len.clamp(HEAD, room) - HEAD).to_vec();
        Some(match (call!(eq => ops.read(eq, &raw mut kind, start.cast(), room, 0)), kind) {
            (Ok(len), FI_CONNREQ) => {
                let description = (*start.cast::<fi_eq_cm_entry>()).info;
                News::Request(Description::own(network.description.library, description)?, data(len))
            }
            (Ok(len), FI_CONNECTED) => News::Connected(data(len)),
            (Ok(_), FI_SHUTDOWN) => News::Shutdown,
            (Ok(1..), _) => News::Other,
            (Err(Errno(FI_EAVAIL)), _) => {
                let mut it = fi_eq_err_entry::default();
                call!(eq => ops.readerr(eq, &raw mut it, 0)).ok()?;
                let data = (!it.err_data.is_null())
                    .then(|| std::slice::from_raw_parts(it.err_data.cast(), it.err_data_size));
                News::Failed(Errno(it.err.abs()), data.unwrap_or_default().to_vec())
            }
            _ => return None,
        })
    }
}
