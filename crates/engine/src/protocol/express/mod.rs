//! The express lanes, which carry the plain eager message: each side looks up its link once, and builds
//! nothing on the way but the completion. Whatever a lane does not take, it leaves untouched for the full path.
//!
//! Values are written where they will stay. Building one on the stack and then moving it reloads narrow stores
//! with wide loads, which stalls until every earlier store has landed, those bound for the peer's core too.

mod receive;
mod send;

use ferrofab_core::Memory;
pub(super) use send::Burst;

/// Moves `from` to `to` with no stop on the stack, and leaves it empty. What was at `to` is not dropped.
///
/// # Safety
///
/// `to` is valid for writes.
#[inline(always)]
pub(super) unsafe fn relocate(from: &mut Memory, to: *mut Memory) {
    type Word = std::mem::MaybeUninit<*const ()>;
    let words = std::ptr::from_mut(from).cast::<Word>();
    // SAFETY: `from` is unique, so it is not `to`, and it is overwritten before anything could drop it.
    unsafe {
        // The caller may have just built it a word at a time, so the loads must not be merged.
        for index in 0..size_of::<Memory>() / size_of::<Word>() {
            to.cast::<Word>().add(index).write(words.add(index).read_volatile());
        }
        std::ptr::write(from, Memory::empty());
    }
}
