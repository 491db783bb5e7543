//! Payloads in which every byte depends on the message and on its place in it.

use std::sync::LazyLock;

use ferrofab_core::Window;

use super::{Failure, Outcome};

const BLOCK: usize = 4096;
const STARTS: usize = 16 << 10;
const STAMP: usize = size_of::<u64>();

/// Blocks are cut from this, so that even an unoptimised build fills and checks at the speed of `memcpy`.
static NOISE: LazyLock<Vec<u8>> =
    LazyLock::new(|| (0..((STARTS + BLOCK) / STAMP) as u64).flat_map(|at| mix(at).to_le_bytes()).collect());

/// The output function of SplitMix64, which maps no two inputs to one output.
fn mix(value: u64) -> u64 {
    let value = value.wrapping_add(0x9e37_79b9_7f4a_7c15);
    let value = (value ^ (value >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let value = (value ^ (value >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    value ^ (value >> 31)
}

/// An endless seeded run of bytes. A message of any length is the start of one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pattern(u64);

impl Pattern {
    /// The pattern of this seed.
    pub fn new(seed: u64) -> Self {
        Self(mix(seed))
    }

    /// Another pattern for each `id`.
    #[must_use]
    pub fn and(self, id: u64) -> Self {
        Self::new(self.0 ^ mix(id))
    }

    /// Its first eight bytes as a number, which also serves as a seeded random choice.
    pub fn number(self) -> u64 {
        self.block(0).0
    }

    /// A block is a number that no other block of the pattern has, and then noise.
    fn block(self, index: usize) -> (u64, &'static [u8]) {
        let stamp = mix(self.0.wrapping_add(index as u64));
        (stamp, &NOISE[(stamp >> 32) as usize % STARTS..][..BLOCK - STAMP])
    }

    /// Its first `len` bytes.
    pub fn bytes(self, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len];
        self.fill(&mut bytes);
        bytes
    }

    /// Overwrites `bytes` with its start.
    pub fn fill(self, bytes: &mut [u8]) {
        for (index, block) in bytes.chunks_mut(BLOCK).enumerate() {
            self.fill_block(index, block);
        }
    }

    fn fill_block(self, index: usize, block: &mut [u8]) {
        let (stamp, noise) = self.block(index);
        let (head, tail) = block.split_at_mut(block.len().min(STAMP));
        head.copy_from_slice(&stamp.to_le_bytes()[..head.len()]);
        tail.copy_from_slice(&noise[..tail.len()]);
    }

    /// Fails unless `bytes` are exactly its first `len`, and names the first that is wrong.
    #[track_caller]
    pub fn check(self, bytes: &[u8], len: usize) -> Outcome {
        ensure_eq!(bytes.len(), len, "the length of the payload");
        for (index, found) in bytes.chunks(BLOCK).enumerate() {
            self.check_block(index, found, len)?;
        }
        Ok(())
    }

    /// Writes its first `len` bytes at `offset` of a window.
    pub fn fill_window(self, window: &dyn Window, offset: usize, len: usize) -> Outcome {
        let mut room = [0; BLOCK];
        for start in (0..len).step_by(BLOCK) {
            let block = &mut room[..BLOCK.min(len - start)];
            self.fill_block(start / BLOCK, block);
            window.write(offset + start, block)?;
        }
        Ok(())
    }

    /// As [`check`](Self::check), for the `len` bytes at `offset` of a window.
    #[track_caller]
    pub fn check_window(self, window: &dyn Window, offset: usize, len: usize) -> Outcome {
        let mut room = [0; BLOCK];
        for start in (0..len).step_by(BLOCK) {
            let block = &mut room[..BLOCK.min(len - start)];
            window.read(offset + start, block)?;
            self.check_block(start / BLOCK, block, len)?;
        }
        Ok(())
    }

    #[track_caller]
    fn check_block(self, index: usize, found: &[u8], len: usize) -> Outcome {
        let expected = &mut [0; BLOCK][..found.len()];
        self.fill_block(index, expected);
        if found == expected {
            return Ok(());
        }
        let at = found.iter().zip(&*expected).take_while(|(one, other)| one == other).count();
        let (place, found, expected) = (index * BLOCK + at, found[at], expected[at]);
        Err(Failure::new(format!("byte {place} of {len} is {found:#04x}, not {expected:#04x}")))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_one_wrong_byte_is_found_and_named() {
        let (pattern, len) = (Pattern::new(7), 2 * BLOCK + 3);
        let mut bytes = pattern.bytes(len);
        pattern.check(&bytes, len).unwrap();
        for at in [0, 7, 8, BLOCK - 1, BLOCK, len - 1] {
            bytes[at] ^= 1;
            assert!(
                pattern.check(&bytes, len).unwrap_err().to_string().starts_with(&format!("byte {at} of"))
            );
            bytes[at] ^= 1;
        }
    }

    #[test]
    fn a_short_moved_or_foreign_payload_is_wrong() {
        let pattern = Pattern::new(7);
        let mut bytes = pattern.bytes(2 * BLOCK);
        assert!(pattern.check(&bytes[..100], 101).is_err());
        assert!(pattern.and(1).check(&bytes[..8], 8).is_err());
        bytes.rotate_left(BLOCK);
        assert!(pattern.check(&bytes, 2 * BLOCK).is_err());
    }
}
