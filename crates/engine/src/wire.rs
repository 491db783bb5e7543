//! The wire format, version 1. Everything is little-endian.
//!
//! A dialler starts with a [`Preamble`] and its private data. All else is frames: a [`Header`], the
//! extension that its kind has, and `len` bytes of payload. What came after the first release is sent only to a peer that
//! has named its [`feature`].

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, TryFromBytes};

use crate::{GREETING_OVERHEAD, MAX_HEAD, PARTING_OVERHEAD};

#[cfg(target_endian = "big")]
compile_error!("the wire format and atomic operands are little-endian, and are not converted");

pub(crate) const MAGIC: [u8; 4] = *b"FFAB";
pub(crate) const VERSION: u8 = 1;

/// How a listener's nonce starts if it knows [`flag::COVERS_GREETING`]. The proof covers the nonce, so nobody on the way
/// can hide that.
pub(crate) const NONCE_MARK: [u8; 5] = *b"FFAB2";

/// The first bytes of every link. The magic and the version keep their place in every version.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub(crate) struct Preamble {
    pub(crate) magic: [u8; 4],
    pub(crate) version: u8,
    /// 1 for MSG, 0 for RDM.
    pub(crate) connected: u8,
    /// The bytes of private data that follow.
    pub(crate) len: u16,
}

/// What a frame is. "Token" means [`Header::token`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, TryFromBytes, IntoBytes, Immutable)]
#[repr(u8)]
pub(crate) enum Kind {
    /// The listener says no: `a` is a [`Refusal`], and the payload is private data. It is the same in every
    /// version.
    Refuse = 1,
    /// The listener's nonce. `a` is 1 if the link can be a bond.
    Challenge,
    /// An [`Introduction`] and the dialler's address. `a` is its features. The last `b` bytes are a card, which asks
    /// for a bond.
    Hello,
    /// An [`Introduction`] and the listener's private data. `a` is its features. The last `b` bytes are a card, and all
    /// that follows is then a bond's segments.
    Welcome,
    /// Credit alone. The dialler's first one ends the handshake.
    Credit,
    /// The sender lacks credit for a payload of `a` bytes, or for any message.
    Starved,
    Ping,
    Pong,
    /// The sender is closing in good order.
    Goodbye,
    /// A message: tag `a`, data `b`, and its payload.
    Eager,
    /// A message without its payload: tag `a`, data `b`; extension: length, address, key.
    Offer,
    /// Asks for the first `b` bytes of the offer with this token, for landing `a`.
    Pull,
    /// More payload for the landing with this token.
    Data,
    /// Bytes for the operation with this token. With `LAST` it ends, and `a` is a [`Verdict`].
    Reply,
    /// The start of a write to window `a` at offset `b`; extension: length, data.
    Write,
    /// More of the last `Write`.
    WriteMore,
    /// A one-sided write of `a` bytes has landed, with data `b`.
    Written,
    /// A read of window `a` at offset `b`; extension: length.
    Read,
    /// An atomic operation on window `a` at offset `b`; extension: op and datatype, a byte each. The payload
    /// is the operands, and then the compare values.
    Atomic,
    /// Takes back the offer with this token. If nothing has matched it, a `Reply` says so.
    Withdraw,
    /// Landing `a` wants no more of the offer with this token.
    Decline,
    /// Asks to close the link for being idle, or answers that.
    Retire,
}

/// What a side understands, beyond the first release.
pub(crate) mod feature {
    /// `Withdraw`, `Decline`, the flag `BROKEN_OFF` and the verdict `GivenUp`.
    pub(crate) const GIVING_UP: u8 = 1;
    /// `Retire`. Only an RDM endpoint names it.
    pub(crate) const RETIRING: u8 = 1 << 1;
    /// The injects of a sender that parts may overrun its credit.
    pub(crate) const OVERDRAFT: u8 = 1 << 2;
    /// The flag `STRIDED`.
    pub(crate) const STRIDES: u8 = 1 << 3;
}

impl Kind {
    /// The words between the header and the payload.
    #[inline]
    pub(crate) fn extension_words(self) -> usize {
        match self {
            Self::Offer => 3,
            Self::Write => 2,
            Self::Read | Self::Atomic => 1,
            _ => 0,
        }
    }
}

/// The bits of [`Header::flags`].
pub(crate) mod flag {
    /// Messages: `a` is a tag.
    pub(crate) const TAGGED: u8 = 1;
    /// Messages and writes: there is remote completion data.
    pub(crate) const DATA: u8 = 1 << 1;
    /// Messages: reply once the payload is here.
    pub(crate) const ACK_DELIVERY: u8 = 1 << 2;
    /// Messages: reply once a receive has the payload.
    pub(crate) const ACK_MATCH: u8 = 1 << 3;
    /// `Offer`: the address and key are good for a one-sided read, or on this host for a fetch.
    pub(crate) const EXPOSED: u8 = 1 << 4;
    /// `Write` and `Read`: the extension has three words, and the last is a stride.
    pub(crate) const STRIDED: u8 = 1 << 5;
    /// `Hello`: the dialler listens on every address of its host.
    pub(crate) const EVERYWHERE: u8 = 1;
    /// `Hello`: the proof covers the private data of the greeting too.
    pub(crate) const COVERS_GREETING: u8 = 1 << 1;
    /// `Atomic`: reply with the old values.
    pub(crate) const FETCH: u8 = 1;
    /// `Reply`: the last one.
    pub(crate) const LAST: u8 = 1;
    /// `Credit`: this answers `Starved`.
    pub(crate) const ANSWER: u8 = 1;
    /// `Credit`: no message credit will come until the receiver consumes some.
    pub(crate) const NO_MESSAGES: u8 = 1 << 1;
    /// `Credit`: the byte credit that was asked for will not come, so send offers.
    pub(crate) const NO_BYTES: u8 = 1 << 2;
    /// `Credit`: these messages are to be offers. The first release ignores it.
    pub(crate) const FOR_OFFERS: u8 = 1 << 3;
    /// `Data` and `WriteMore`: the rest of the payload will not come.
    pub(crate) const BROKEN_OFF: u8 = 1;
    /// `Decline`: the receiver has fetched the rest, so the send is done, and no reply will come.
    pub(crate) const FETCHED: u8 = 1;
    /// `Retire`: the answers.
    pub(crate) const AGREE: u8 = 1;
    pub(crate) const STAY: u8 = 1 << 1;
}

/// The start of every frame. With it, a payload of 24 bytes still fits one cache line of a ring.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub(crate) struct Header {
    pub(crate) kind: u8,
    pub(crate) flags: u8,
    /// Credit for this many more messages and requests.
    pub(crate) grant_messages: u16,
    /// The bytes of payload.
    pub(crate) len: u32,
    /// Credit for this many more bytes of eager payload.
    pub(crate) grant_bytes: u32,
    /// Names an operation or a landing.
    pub(crate) token: u32,
    pub(crate) a: u64,
    pub(crate) b: u64,
}

/// The bytes before each payload.
pub const HEADER: usize = size_of::<Header>();

/// A header and the longest extension.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub(crate) struct Head {
    pub(crate) header: Header,
    pub(crate) extension: [u64; 3],
}

const _: () = assert!(size_of::<Preamble>() == GREETING_OVERHEAD && HEADER == PARTING_OVERHEAD);
const _: () = assert!(size_of::<Head>() <= MAX_HEAD);

impl Header {
    #[inline]
    pub(crate) fn new(kind: Kind, flags: u8, token: u32, a: u64, b: u64) -> Self {
        Self { kind: kind as u8, flags, token, a, b, ..Self::default() }
    }

    /// The header as whole words, which are put together in registers.
    #[inline(always)]
    pub(crate) fn to_words(self) -> [u64; 4] {
        let first = u64::from(self.kind) | u64::from(self.flags) << 8 | u64::from(self.grant_messages) << 16;
        [
            first | u64::from(self.len) << 32,
            u64::from(self.grant_bytes) | u64::from(self.token) << 32,
            self.a,
            self.b,
        ]
    }

    #[inline(always)]
    pub(crate) fn from_words(words: [u64; 4]) -> Self {
        zerocopy::transmute!(words)
    }

    pub(crate) fn bare(kind: Kind) -> Self {
        Self::new(kind, 0, 0, 0, 0)
    }

    /// The reply that ends the peer's operation `token`.
    pub(crate) fn verdict(token: u32, verdict: Verdict) -> Self {
        Self::new(Kind::Reply, flag::LAST, token, verdict as u64, 0)
    }

    #[inline]
    pub(crate) fn kind(&self) -> Option<Kind> {
        Kind::try_read_from_bytes(&[self.kind]).ok()
    }

    #[inline]
    pub(crate) fn has(&self, flag: u8) -> bool {
        self.flags & flag != 0
    }

    #[inline]
    pub(crate) fn extend(self, extension: [u64; 3]) -> Head {
        Head { header: self, extension }
    }
}

impl From<Header> for Head {
    #[inline]
    fn from(header: Header) -> Self {
        header.extend([0; 3])
    }
}

impl Head {
    /// The bytes that it has on the wire, given its header.
    #[inline]
    pub(crate) fn wire_len(&self) -> usize {
        let words = match self.header.kind() {
            Some(Kind::Write | Kind::Read) if self.header.has(flag::STRIDED) => 3,
            kind => kind.map_or(0, Kind::extension_words),
        };
        HEADER + 8 * words
    }
}

/// How each side proves the job key and says who it is.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub(crate) struct Introduction {
    /// The dialler's nonce.
    pub(crate) nonce: [u8; 16],
    /// Random for each endpoint, which tells a restart from a race.
    pub(crate) incarnation: u64,
    pub(crate) proof: [u8; 32],
}

/// Why a listener says no.
#[derive(Clone, Copy, Debug, PartialEq, Eq, TryFromBytes)]
#[repr(u64)]
pub(crate) enum Refusal {
    Rejected = 1,
    Version,
    EndpointType,
    JobKey,
    AddressTaken,
}

/// How the target ended an operation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, TryFromBytes)]
#[repr(u64)]
pub(crate) enum Verdict {
    Done = 0,
    BadKey,
    AccessDenied,
    OutOfRange,
    /// The window's atomics are the device's, and must not be mixed with the engine's.
    DeviceAtomics,
    /// One side gave up on it.
    GivenUp,
}

/// Reads a [`Refusal`] or a [`Verdict`].
pub(crate) fn decode<T: TryFromBytes>(word: u64) -> Option<T> {
    T::try_read_from_bytes(word.as_bytes()).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn version_1_frames_keep_their_bytes() {
        let header =
            Header { grant_messages: 3, len: 4, grant_bytes: 5, ..Header::new(Kind::Offer, 2, 6, 7, 8) };
        let head = header.extend([9, 10, 11]);
        let words = [0x0000_0004_0003_020b, 0x0000_0006_0000_0005, 7, 8, 9, 10, 11_u64];
        assert_eq!(&head.as_bytes()[..head.wire_len()], words.map(u64::to_le_bytes).concat());
        assert_eq!(header.to_words(), words[..4]);
        assert_eq!([Kind::Refuse, Kind::Eager, Kind::Atomic].map(|kind| kind as u8), [1, 10, 19]);
    }
}
