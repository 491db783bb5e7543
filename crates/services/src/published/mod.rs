//! Memory that one process publishes and any number pull from. On verbs, the publisher's processor takes no part
//! in the reads.
//!
//! A [`Publisher`] and its [`Subscriber`]s share plain bytes. A [`FrameWriter`] and its [`FrameReader`]s share the
//! latest of a series of frames, which is never torn.
//!
//! ```
#![doc = include_str!("../../examples/published.rs")]
//! ```

mod frames;
mod publisher;
mod subscriber;

pub use frames::{Frame, FrameReader, FrameWriter};
pub use publisher::Publisher;
pub use subscriber::Subscriber;

use crate::meeting::Protocol;

/// A request is the greeting alone, and its answer the window's descriptor. No message follows.
const MEMORY: Protocol = Protocol { magic: *b"FFPM", version: 1, name: "published memory" };
/// The same, for a window that is laid out as `frames` describes.
const FRAMES: Protocol = Protocol { magic: *b"FFPF", version: 1, name: "published frames" };

/// An empty vector with room for `len` bytes, if there is that much.
fn room(len: usize) -> ferrofab::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let refusal =
        |_| ferrofab::Error::new(ferrofab::ErrorKind::Exhausted, format!("{len} bytes do not fit in memory"));
    bytes.try_reserve_exact(len).map(|()| bytes).map_err(refusal)
}
