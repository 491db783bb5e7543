//! Windows that peers map, so that a read, a write or a word atomic is a plain access.
//!
//! All of a domain's are in one sparse file, which starts with their directory. Each admitted peer is sent that file once,
//! and from then on needs nothing of the owner.
//!
//! # Closing
//!
//! A visitor looks at a window's entry before and after its access, which counts only if the key was there both times. One
//! that changes a window also names its slot, in the link's notices, from before the first look until after the second. An owner
//! that finds the slot named after it has taken the key away never uses that range again, so a visitor that was stopped half
//! way can harm nothing.

mod owner;
#[cfg(all(test, not(loom)))]
mod tests;
mod visitor;

use std::sync::atomic::AtomicU64;

pub(crate) use owner::Heap;
pub(crate) use visitor::View;

use crate::mapping::{GRAIN, Mapping};

/// Only the pages of open windows exist.
const FILE_SIZE: u64 = 1 << 40;
const DIRECTORY: usize = GRAIN;
const SLOTS: usize = DIRECTORY / size_of::<Entry>();
/// A window is in one of this many slots, or is not shared.
const PROBES: usize = 8;

#[repr(C)]
struct Entry {
    /// 0 while there is no window. The rest does not change under a key, but for the rights going to none.
    key: AtomicU64,
    access: AtomicU64,
    offset: AtomicU64,
    len: AtomicU64,
}

#[inline(always)]
fn slots_for(key: u64) -> impl Iterator<Item = usize> {
    (0..PROBES).map(move |probe| (key as usize).wrapping_add(probe) % SLOTS)
}

/// `file` is mapped from its start.
#[inline(always)]
fn entry(file: &Mapping, slot: usize) -> &Entry {
    debug_assert!(file.len() >= DIRECTORY);
    // SAFETY: every such mapping covers the directory, whose entries are atomics, for which any bits will do.
    unsafe { file.base().cast::<Entry>().add(slot % SLOTS).as_ref() }
}
