//! A peer's windows, as its visitor maps them.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::fence;

use ferrofab_core::{Access, WindowDescriptor};

use super::{DIRECTORY, FILE_SIZE, entry, slots_for};
use crate::mapping::{self, Mapping};
use crate::segment::Segment;

/// The start of the file, up to the furthest window that has been visited.
pub(crate) struct View(Mapping);

impl View {
    pub(crate) fn open(file: &OwnedFd) -> io::Result<Self> {
        mapping::check_file(file, FILE_SIZE)?;
        Mapping::new(file, 0, DIRECTORY).map(Self)
    }

    /// See [`Local::visit`](ferrofab_engine::Local::visit).
    #[inline(always)]
    pub(crate) fn visit(
        &mut self,
        link: &Segment,
        key: u64,
        writes: bool,
        access: &mut dyn FnMut(&WindowDescriptor, *mut u8) -> bool,
    ) -> bool {
        let has_key = |slot: &usize| entry(&self.0, *slot).key.load(Acquire) == key;
        let Some(slot) = slots_for(key).find(has_key).filter(|_| key != 0) else { return false };
        if writes {
            link.ours().visit.0.store(slot as u64 + 1, Relaxed);
            fence(SeqCst);
        }
        let accessed = link.theirs().loan_key.load(Relaxed) != 0
            && self.window(slot, key).is_some_and(|(window, start)| access(&window, start));
        fence(if writes { SeqCst } else { Acquire });
        let done = accessed && entry(&self.0, slot).key.load(Relaxed) == key;
        if writes {
            link.ours().visit.0.store(0, Release);
        }
        done
    }

    /// The window in `slot` and its first byte, if it has `key` and can be mapped.
    #[inline(always)]
    fn window(&mut self, slot: usize, key: u64) -> Option<(WindowDescriptor, *mut u8)> {
        let found = entry(&self.0, slot);
        let [access, offset, len] =
            [&found.access, &found.offset, &found.len].map(|field| field.load(Relaxed));
        fence(Acquire);
        let is_page = offset.is_multiple_of(4096);
        let end = offset
            .checked_add(len)
            .filter(|end| *end <= FILE_SIZE && is_page && found.key.load(Relaxed) == key)?;
        let end = usize::try_from(end).ok()?;
        if end > self.0.len() {
            self.0.extend(end.checked_next_power_of_two()?).ok()?;
        }
        let window = WindowDescriptor::new(key, len, Access::from_bits_truncate(access as u32));
        Some((window, self.0.base().as_ptr().wrapping_add(offset as usize)))
    }
}
