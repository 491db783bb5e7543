//! Storing a long piece past the writer's cache.
//!
//! A cached store must first take its line back from the reader. If that is [far](super::distance), writing to memory is
//! twice as quick, and otherwise half.

/// The shortest piece that may go past the cache.
pub(super) const LONG: usize = 4 << 10;

/// # Safety
///
/// `to` starts a cache line, and is writable for the length of `piece`, which is readable.
#[cfg(target_arch = "x86_64")]
pub(super) unsafe fn stream(piece: *const [u8], to: *mut u8) {
    use std::arch::x86_64::{__m128i, _mm_loadu_si128, _mm_sfence, _mm_stream_si128};

    use super::LINE;

    let whole = piece.len() / LINE * LINE;
    let from = piece.cast::<u8>();
    // SAFETY: the stores are aligned and inside the caller's range. The fence comes before any other access
    // to their bytes, and before the store that publishes them.
    unsafe {
        for line in (0..whole).step_by(LINE) {
            for at in (line..line + LINE).step_by(size_of::<__m128i>()) {
                _mm_stream_si128(to.add(at).cast(), _mm_loadu_si128(from.add(at).cast()));
            }
        }
        to.add(whole).copy_from_nonoverlapping(from.add(whole), piece.len() - whole);
        _mm_sfence();
    }
}

/// # Safety
///
/// `to` is writable for the length of `piece`, which is readable.
#[cfg(not(target_arch = "x86_64"))]
pub(super) unsafe fn stream(piece: *const [u8], to: *mut u8) {
    // SAFETY: the caller's promise.
    unsafe { to.copy_from_nonoverlapping(piece.cast(), piece.len()) }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    #[test]
    fn a_streamed_piece_is_exact_from_any_source_and_of_any_length() {
        #[repr(align(64))]
        struct Lines([u8; 256]);
        let source: Vec<u8> = (1..=255).collect();
        for (start, len) in (0..17).flat_map(|start| (0..200).map(move |len| (start, len))) {
            let mut to = Lines([0; 256]);
            // SAFETY: `to` is aligned, and longer than `len`.
            unsafe { stream(&source[start..][..len], to.0.as_mut_ptr()) };
            assert_eq!((&to.0[..len], &to.0[len..]), (&source[start..][..len], &[0; 256][len..]));
        }
    }
}
