//! The owner's access to memory that peers can reach too.

use std::sync::atomic::Ordering::{Acquire, Release, SeqCst};
use std::sync::atomic::{AtomicU64, fence};

use crate::{ErrorKind, Fault, Memory, WordOp};

/// The longest write that stores each byte once.
const STORED_ONCE: usize = 256;

/// For providers: the copies and word atomics of a [`Window`](crate::Window).
#[derive(Debug)]
pub struct Contents<'a>(&'a Memory);

impl<'a> Contents<'a> {
    /// The contents of `memory`.
    ///
    /// # Safety
    ///
    /// It is one range, and initialised. While the result lives, no other thread touches it, and if it is
    /// writable there is no reference to its bytes.
    pub unsafe fn new(memory: &'a Memory) -> Self {
        Self(memory)
    }

    /// Copies into a window. An ordinary copy may store a byte twice, which would undo a peer's atomic in between, so
    /// a short one is made of single stores, and of whole words where they are aligned.
    ///
    /// # Safety
    ///
    /// As for `ptr::copy_nonoverlapping`.
    #[doc(hidden)]
    #[inline(always)]
    pub unsafe fn store(from: *const u8, to: *mut u8, len: usize) {
        // SAFETY: every access is inside the caller's ranges, and a word is stored only where it is aligned.
        unsafe {
            if len > STORED_ONCE {
                return to.copy_from_nonoverlapping(from, len);
            }
            let mut done = 0;
            while done < len {
                let (from, to) = (from.add(done), to.add(done));
                if len - done >= 8 && to.cast::<u64>().is_aligned() {
                    to.cast::<u64>().write_volatile(from.cast::<u64>().read_unaligned());
                    done += 8;
                } else {
                    to.write_volatile(from.read());
                    done += 1;
                }
            }
        }
    }

    fn at(&self, offset: usize, len: usize, write: bool) -> Result<*mut u8, Fault> {
        if offset.checked_add(len).is_none_or(|end| end > self.0.len()) {
            Err(Fault::new(ErrorKind::OutOfRange, &"the range ends past the window"))
        } else if write && !self.0.is_writable() {
            Err(Fault::new(ErrorKind::InvalidArgument, &"a shared buffer cannot be written"))
        } else {
            Ok(self.0.as_ptr().wrapping_add(offset))
        }
    }

    /// See [`Window::read`](crate::Window::read).
    pub fn read(&self, offset: usize, into: &mut [u8]) -> Result<(), Fault> {
        // SAFETY: the range is in the memory, which `into` cannot be a reference to.
        unsafe { self.at(offset, into.len(), false)?.copy_to_nonoverlapping(into.as_mut_ptr(), into.len()) };
        // What a peer wrote before these bytes is then seen by the next read.
        fence(Acquire);
        Ok(())
    }

    /// See [`Window::write`](crate::Window::write).
    pub fn write(&self, offset: usize, bytes: &[u8]) -> Result<(), Fault> {
        fence(Release);
        // SAFETY: the range is in the memory, which is writable, so that `bytes` is elsewhere.
        unsafe { Self::store(bytes.as_ptr(), self.at(offset, bytes.len(), true)?, bytes.len()) };
        Ok(())
    }

    /// See [`Window::word`](crate::Window::word).
    pub fn word(&self, offset: usize, op: WordOp) -> Result<u64, Fault> {
        let ptr = self.at(offset, 8, op != WordOp::Load)?.cast::<u64>();
        if !ptr.is_aligned() {
            return Err(Fault::new(ErrorKind::InvalidArgument, &"the word is not aligned"));
        }
        // SAFETY: the word is aligned and in the memory. In a shared buffer it is only loaded.
        let word = unsafe { AtomicU64::from_ptr(ptr) };
        Ok(match op {
            WordOp::Load => word.load(SeqCst),
            WordOp::Swap(new) => word.swap(new, SeqCst),
            WordOp::Add(amount) => word.fetch_add(amount, SeqCst),
            WordOp::CompareSwap { expected, new } => {
                word.compare_exchange(expected, new, SeqCst, SeqCst).unwrap_or_else(|old| old)
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_store_copies_exactly_its_bytes_at_every_alignment() {
        let from = Vec::from_iter((1..=255).cycle().take(300));
        for (start, len) in (0..8).flat_map(|start| [0, 1, 7, 8, 9, 23, 256, 257].map(|len| (start, len))) {
            let mut to = [0; 300];
            // SAFETY: both have more than `start + len` bytes.
            unsafe { Contents::store(from.as_ptr(), to.as_mut_ptr().add(start), len) };
            assert_eq!(to[..], [&[0; 8][..start], &from[..len], &[0; 300][start + len..]].concat());
        }
    }
}
