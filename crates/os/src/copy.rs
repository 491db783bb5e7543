//! Copying payloads.

/// The most bytes that [`copy`] moves without a call.
pub const SHORT: usize = 32;

/// Copies like `ptr::copy_nonoverlapping`, but without a call when there are few bytes.
///
/// # Safety
///
/// As for `ptr::copy_nonoverlapping`.
#[inline(always)]
pub unsafe fn copy(from: *const u8, to: *mut u8, len: usize) {
    /// Copies the first and the last `N` bytes, which covers any length from `N` to `2 * N`.
    #[inline(always)]
    unsafe fn ends<const N: usize>(from: *const u8, to: *mut u8, len: usize) {
        // SAFETY: `N <= len`, so both pieces are inside the ranges.
        unsafe {
            to.copy_from_nonoverlapping(from, N);
            to.add(len - N).copy_from_nonoverlapping(from.add(len - N), N);
        }
    }
    // SAFETY: the caller's promise, and each arm has the length that it needs.
    unsafe {
        match len {
            8..=16 => ends::<8>(from, to, len),
            33.. => to.copy_from_nonoverlapping(from, len),
            // Words, since a wide load of what was just stored in words would stall.
            17..=32 => {
                ends::<8>(from, to, 16);
                ends::<8>(from.add(len - 16), to.add(len - 16), 16);
            }
            4..=7 => ends::<4>(from, to, len),
            2..=3 => ends::<2>(from, to, len),
            1 => to.write(from.read()),
            0 => {}
        }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn every_short_length_copies_exactly_its_bytes() {
        let from: Vec<u8> = (1..=70).collect();
        for len in 0..70 {
            let mut to = [0; 70];
            // SAFETY: both arrays have more than `len` bytes.
            unsafe { super::copy(from.as_ptr(), to.as_mut_ptr(), len) };
            assert_eq!((&to[..len], &to[len..]), (&from[..len], &[0; 70][len..]));
        }
    }
}
