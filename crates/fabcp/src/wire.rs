//! The protocol's messages. Each is in postcard's encoding, after a length of 32 bits.
//!
//! The client sends [`GREETING`] and a [`Request`], which gets a [`Reply`]. A client that knows version 2 puts an
//! [`Extension`] in the request's message, where a server of version 1 does not look. A server that reads one
//! puts the version to use in the reply's message. The side with the sources then sends [`Step`]s until `Done`.
//!
//! In version 1, `Folder`, `Leave`, `File` and `Checksum` each wait for a [`Reply`].
//!
//! Version 2 goes in rounds. The sides take turns, so they never both wait to write:
//!
//! 1. The sender offers entries with `Top`, `Folder`, `Leave`, `Offer` and `Link`, and ends with `Ask`.
//! 2. The receiver sends [`Answer`]s: a verdict on each offer, the outcomes that it has by now, and `End`.
//! 3. For each file that was accepted, the sender sends `File`, the [contents](crate::contents) and `Checksum`.
//!    `Trouble` or `Cancel`, in place of the first or the last, gives the file up.
//!
//! Each `Checksum`, and each `Link` and `Leave` that was accepted, has one outcome, in the order of the offers.

use serde::{Deserialize, Serialize};

use crate::args::Flags;

pub const GREETING: [u8; 5] = *b"FFCP\x01";
/// The latest version.
pub const VERSION: u8 = 2;
/// Each level costs both sides a descriptor.
pub const DEEPEST: usize = 200;
/// The most offers in a round.
pub const ROUND: usize = 512;
/// The most folders among them, since the receiver keeps each open.
pub const ROUND_FOLDERS: usize = 32;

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

/// A later version may add to its end.
#[derive(Serialize, Deserialize)]
pub struct Extension {
    /// The latest that the client knows.
    pub version: u8,
    pub links: bool,
    pub skip_unchanged: bool,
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

#[derive(Serialize, Deserialize)]
pub enum Step {
    /// What is in it follows, and then `Leave`; in version 1, only if it is accepted. There, a source that was
    /// named has its [`lineage`](crate::place::lineage).
    Folder(Entry, Vec<u64>),
    Leave,
    /// With its size. Its contents follow; in version 1, only if it is accepted.
    File(Entry, u64),
    /// XXH3-128 of the contents.
    Checksum(u128),
    /// What went wrong at the sender.
    Trouble(String),
    /// In version 2, it is answered by `End`.
    Done,

    // Version 2 adds the rest.
    /// A folder that was named as a source.
    Top(Entry, Origin),
    /// A file, with its size.
    Offer(Entry, u64),
    /// A symbolic link, with its target.
    Link(Entry, Vec<u8>),
    /// Why something is not offered.
    LeftOut(String),
    /// Something that the user should know, and that is no failure.
    Note(String),
    /// With `wait`, the answers include the outcomes of all earlier rounds.
    Ask {
        wait: bool,
    },
    /// Gives a file up because of `Stop`.
    Cancel,
}

/// Which folder a source is.
#[derive(Serialize, Deserialize)]
pub struct Origin {
    /// See [`lineage`](crate::place::lineage).
    pub lineage: Vec<u64>,
    /// See [`identity`](crate::place::identity).
    pub identity: u64,
}

#[derive(Serialize, Deserialize)]
pub enum Answer {
    Verdict(Verdict),
    /// `Accepted` means that it is whole, named and durable.
    Outcome(Verdict),
    /// Why the receiver takes nothing more. It alone may come out of turn, and only once. The offers go on, so
    /// that both sides can count what was not copied.
    Stop(String),
    End,
}

#[derive(Serialize, Deserialize, PartialEq)]
pub enum Verdict {
    Accepted,
    Unchanged,
    Refused(String),
    /// Refused for a reason that was given already: with its folder, or in `Stop`.
    Omitted,
}
