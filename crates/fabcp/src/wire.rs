//! The protocol, version 1, on a stream.
//!
//! The client sends [`GREETING`] and a [`Request`], which gets a [`Reply`]. The side with the sources then sends
//! [`Step`]s until `Done`. A file's bytes are chunks, each after its length, and an empty chunk ends them. Every
//! length has 32 bits, and the messages are in postcard's encoding, each after its length.

use std::io::{Read, Write};

use anyhow::{Context, Result, ensure};
use ferrofab_services::stream::Stream;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::args::Flags;

pub const GREETING: [u8; 5] = *b"FFCP\x01";
/// Room for as many sources as a command line holds.
const LONGEST_MESSAGE: usize = 4 << 20;
/// Each level costs both sides a descriptor and a stack frame.
pub const DEEPEST: usize = 200;

#[derive(Serialize, Deserialize)]
pub enum Request {
    Push {
        destination: Vec<u8>,
        many: bool,
        flags: Flags,
    },
    /// The paths are joined by NUL bytes.
    Pull {
        sources: Vec<u8>,
        flags: Flags,
    },
}

/// Why not, if not.
pub type Reply = Result<(), String>;

#[derive(Serialize, Deserialize)]
pub struct Entry {
    /// One component. A source that has no name, such as `.`, sends its folder's contents under an empty one.
    pub name: Vec<u8>,
    pub mode: u32,
    /// Seconds and nanoseconds since 1970.
    pub modified: (i64, u32),
}

/// The first four each get a [`Reply`].
#[derive(Serialize, Deserialize)]
pub enum Step {
    /// If it is accepted, its contents follow, and then `Leave`. A source that was named has its
    /// [`lineage`](crate::place::lineage).
    Folder(Entry, Vec<u64>),
    Leave,
    /// With its size. If it is accepted, its bytes follow, and then `Checksum`, or `Trouble` to abandon it.
    File(Entry, u64),
    /// XXH3-128 of the bytes. The reply comes once the file is synced and in place.
    Checksum(u128),
    /// Why the sender left something out.
    Trouble(String),
    Done,
}

pub fn send(stream: &mut Stream, message: &impl Serialize) -> Result<()> {
    let body = postcard::to_stdvec(message)?;
    ensure!(body.len() <= LONGEST_MESSAGE, "the paths are longer than {LONGEST_MESSAGE} bytes together");
    stream.write_all(&[&(body.len() as u32).to_le_bytes()[..], &body].concat()).context(LOST)
}

pub const LOST: &str = "the connection was lost";

pub fn length(stream: &mut Stream) -> Result<usize> {
    let mut bytes = [0; 4];
    stream.read_exact(&mut bytes).context(LOST)?;
    Ok(u32::from_le_bytes(bytes) as usize)
}

pub fn receive<T: DeserializeOwned>(stream: &mut Stream) -> Result<T> {
    let len = length(stream)?;
    ensure!(len <= LONGEST_MESSAGE, "the peer sent a message of {len} bytes");
    let mut body = vec![0; len];
    stream.read_exact(&mut body).context(LOST)?;
    postcard::from_bytes(&body).context("the peer sent a malformed message")
}
