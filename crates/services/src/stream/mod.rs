//! A reliable stream of bytes with the manners of `std::net::TcpStream`, and RMA beside it.
//!
//! ```
#![doc = include_str!("../../examples/stream.rs")]
//! ```

mod inbound;
mod listener;
mod options;
mod outbound;
mod socket;
#[cfg(feature = "tokio")]
mod tokio;
mod waiting;

pub use listener::Listener;
pub use options::Options;
pub use socket::Stream;

#[cfg(feature = "tokio")]
pub use self::tokio::{AsyncListener, AsyncStream};
use crate::meeting::Protocol;

/// Each side's greeting is followed by the size of its buffers, in 32 bits. Every untagged message is then the
/// stream's next bytes, and an empty one is its end.
const PROTOCOL: Protocol = Protocol { magic: *b"FFST", version: 1, name: "ferrofab streams" };

fn buffer_size(rest: &[u8]) -> Option<usize> {
    rest.first_chunk().map(|bytes| u32::from_le_bytes(*bytes) as usize).filter(|size| *size > 0)
}
