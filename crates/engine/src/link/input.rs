//! Cuts the bytes of an open link into frames.

use zerocopy::IntoBytes;

use super::{Link, Stage};
use crate::wire::{HEADER, Head};

#[derive(Default)]
pub(super) struct Input {
    /// The bytes of `head` that have arrived. It is zero only between frames.
    have: usize,
    head: Head,
    /// The bytes of payload that are still to come.
    left: usize,
}

impl Link {
    /// Whether it is established, and its next byte starts a frame.
    #[inline(always)]
    pub(crate) fn expects_frame(&self) -> bool {
        self.stage == Stage::Established && self.input.have == 0
    }

    pub(crate) fn payload_left(&self) -> usize {
        self.input.left
    }

    /// Copies what belongs to the head of a frame out of `len` bytes. Returns how many that was, and the head once
    /// it is whole. [`read_payload`](Self::read_payload) then follows, even for none.
    ///
    /// # Safety
    ///
    /// `ptr` is readable for `len` bytes.
    pub(crate) unsafe fn read_head(&mut self, ptr: *const u8, len: usize) -> (usize, Option<Head>) {
        let input = &mut self.input;
        let mut taken = 0;
        loop {
            let whole = if input.have < HEADER { HEADER } else { input.head.wire_len() };
            if input.have == whole {
                input.left = input.head.header.len as usize;
                return (taken, Some(input.head));
            } else if taken == len {
                return (taken, None);
            }
            let missing = &mut input.head.as_mut_bytes()[input.have..whole];
            let count = missing.len().min(len - taken);
            // SAFETY: both ranges have `count` bytes, and `missing` is the engine's own.
            unsafe { ferrofab_os::internal::copy(ptr.add(taken), missing.as_mut_ptr(), count) };
            input.have += count;
            taken += count;
        }
    }

    /// Notes that `len` more bytes of payload have come. Returns the head of the frame if they end it.
    pub(crate) fn read_payload(&mut self, len: usize) -> Option<Head> {
        self.input.left -= len;
        if self.input.left > 0 {
            return None;
        }
        self.input.have = 0;
        Some(self.input.head)
    }
}
