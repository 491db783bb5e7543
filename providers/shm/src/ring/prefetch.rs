//! Asking for cache lines early, so that their trips between cores overlap. A hint never faults.

use super::LINE;

/// Fetches the lines of a range to read them.
#[inline(always)]
pub(super) fn for_reading(ptr: *const u8, len: usize) {
    for line in lines(ptr, len) {
        #[cfg(target_arch = "x86_64")]
        // SAFETY: a prefetch accesses nothing.
        unsafe {
            std::arch::asm!("prefetcht0 [{}]", in(reg) line, options(nostack, preserves_flags, readonly))
        };
        #[cfg(target_arch = "aarch64")]
        // SAFETY: a prefetch accesses nothing.
        unsafe {
            std::arch::asm!("prfm pldl1keep, [{}]", in(reg) line, options(nostack, preserves_flags, readonly))
        };
        let _ = line;
    }
}

/// Takes the lines of a range away from other cores, to write them.
#[inline(always)]
pub(super) fn for_writing(ptr: *const u8, len: usize) {
    for line in lines(ptr, len) {
        #[cfg(target_arch = "x86_64")]
        // SAFETY: a prefetch accesses nothing.
        unsafe {
            std::arch::asm!("prefetchw [{}]", in(reg) line, options(nostack, preserves_flags, readonly))
        };
        #[cfg(target_arch = "aarch64")]
        // SAFETY: a prefetch accesses nothing.
        unsafe {
            std::arch::asm!("prfm pstl1keep, [{}]", in(reg) line, options(nostack, preserves_flags, readonly))
        };
        let _ = line;
    }
}

#[inline(always)]
fn lines(ptr: *const u8, len: usize) -> impl Iterator<Item = *const u8> {
    (0..(ptr.addr() % LINE + len).div_ceil(LINE)).map(move |line| ptr.wrapping_add(line * LINE))
}
