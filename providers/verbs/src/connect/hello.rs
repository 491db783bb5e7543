//! The provider's own header on the first message each way.
//!
//! | byte | holds |
//! |---|---|
//! | 0 | the format's number |
//! | 1 | the length of what follows, since `rdma_cm` pads private data with zeros |
//! | 2, 3 | the size of the sender's receive buffers, in units of 64 bytes, little-endian |

use ferrofab_core::{ErrorKind, Fault};

use crate::settings::{BUFFER_UNIT, MIN_BUFFER};

const FORMAT: u8 = 0xf1;

pub(super) const HEADER: usize = 4;

pub(super) const FOREIGN: Fault = Fault::new(
    ErrorKind::Protocol,
    &"the peer is not ferrofab's verbs provider, or is another version of it",
);

/// The longest payload, in however many messages: the most private data, and what the engine adds to a rejection.
pub(super) const MAX_PAYLOAD: usize = 256 + ferrofab_engine::PARTING_OVERHEAD;

pub(super) const TOO_LONG: Fault = Fault::new(ErrorKind::TooLarge, &"the private data is too long for verbs");

#[derive(Debug, PartialEq, Eq)]
pub(super) struct Hello<'a> {
    pub(super) buffer_size: usize,
    /// The engine's greeting or parting.
    pub(super) payload: &'a [u8],
}

impl<'a> Hello<'a> {
    /// Its bytes, if there are at most `limit`.
    pub(super) fn encode(&self, limit: usize) -> Result<Vec<u8>, Fault> {
        let len = u8::try_from(self.payload.len()).ok().filter(|len| HEADER + usize::from(*len) <= limit);
        let len = len.ok_or(TOO_LONG)?;
        let [low, high] = ((self.buffer_size / BUFFER_UNIT) as u16).to_le_bytes();
        Ok([&[FORMAT, len, low, high], self.payload].concat())
    }

    pub(super) fn decode(bytes: &'a [u8]) -> Result<Self, Fault> {
        let [FORMAT, len, low, high, ref rest @ ..] = *bytes else { return Err(FOREIGN) };
        let buffer_size = usize::from(u16::from_le_bytes([low, high])) * BUFFER_UNIT;
        let payload = rest.get(..len.into()).filter(|_| buffer_size >= MIN_BUFFER).ok_or(FOREIGN)?;
        Ok(Self { buffer_size, payload })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn padding_is_not_taken_for_payload() {
        let hello = Hello { buffer_size: 8192, payload: b"a\0" };
        assert_eq!(hello.encode(6).unwrap(), [0xf1, 2, 128, 0, b'a', 0]);
        assert_eq!(Hello::decode(&[0xf1, 2, 128, 0, b'a', 0, 0, 0]), Ok(hello));
    }

    #[test]
    fn what_does_not_fit_is_refused() {
        let hello = Hello { buffer_size: 8192, payload: b"abc" };
        assert_eq!(hello.encode(6).unwrap_err().kind(), ErrorKind::TooLarge);
        for bytes in [&[][..], &[0; 56], &[0xf2, 0, 128, 0], &[0xf1, 1, 128, 0], &[0xf1, 0, 3, 0]] {
            assert_eq!(Hello::decode(bytes), Err(FOREIGN), "{bytes:?}");
        }
    }
}
