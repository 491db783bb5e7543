//! A domain's own shared windows: their places in the file, and who may be visiting them.

use std::collections::{BTreeMap, HashMap};
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::fence;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use ferrofab_core::WindowDescriptor;
use ferrofab_engine::SharedWindow;

use super::{DIRECTORY, FILE_SIZE, entry, slots_for};
use crate::mapping::{self, Mapping};
use crate::segment::Segment;

/// How long a close waits for the accesses that are under way, so that they seldom fail after taking effect.
const GRACE: Duration = Duration::from_millis(1);
/// The places of closed windows that are kept for the next ones, since new pages cost more than a transfer does.
const SPARE_BYTES: usize = 8 << 20;
const SPARE_PLACES: usize = 64;

pub(crate) struct Heap {
    file: OwnedFd,
    directory: Mapping,
    /// The most that its open windows may hold.
    limit: usize,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// The length of each range that is in use, spare or haunted, by its offset.
    ranges: BTreeMap<usize, usize>,
    /// Oldest first.
    spare: Vec<Place>,
    /// The slots in use, each with whether it is haunted: a visitor may still write to its range at any time.
    slots: HashMap<usize, bool>,
    open_bytes: usize,
    visitors: Vec<Arc<Segment>>,
}

struct Place {
    offset: usize,
    mapping: Mapping,
}

impl State {
    fn is_visited(&self, slot: usize) -> bool {
        self.visitors.iter().any(|link| link.theirs().visit.0.load(Acquire) == slot as u64 + 1)
    }

    /// The lowest offset with `len` free bytes.
    fn gap(&self, len: usize) -> Option<usize> {
        let mut start = DIRECTORY;
        for (offset, taken) in &self.ranges {
            if start + len <= *offset {
                break;
            }
            start = offset + taken;
        }
        ((start + len) as u64 <= FILE_SIZE).then_some(start)
    }

    fn free(&mut self, place: Place) {
        place.mapping.punch(0..place.mapping.len());
        self.ranges.remove(&place.offset);
    }
}

impl Heap {
    pub(crate) fn create(limit: usize) -> io::Result<Arc<Self>> {
        let file = mapping::create_file("ferrofab-windows", FILE_SIZE)?;
        let directory = Mapping::new(&file, 0, DIRECTORY)?;
        if !directory.populate(0..DIRECTORY) {
            return Err(io::ErrorKind::OutOfMemory.into());
        }
        Ok(Arc::new(Self { file, directory, limit, state: Mutex::default() }))
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn file(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }

    pub(crate) fn add_visitor(&self, link: &Arc<Segment>) {
        self.state().visitors.push(Arc::clone(link));
    }

    /// The link says that it is closed, so its peer starts no further visit.
    pub(crate) fn remove_visitor(&self, link: &Arc<Segment>) {
        let mut state = self.state();
        state.visitors.retain(|other| !Arc::ptr_eq(other, link));
        let slot = link.theirs().visit.0.load(Acquire).wrapping_sub(1) as usize;
        state.slots.entry(slot).and_modify(|haunted| *haunted = true);
    }

    /// A place for a window, which no peer can find yet.
    pub(crate) fn place(self: &Arc<Self>, window: &WindowDescriptor) -> Option<Box<dyn SharedWindow>> {
        let mut state = self.state();
        let len = usize::try_from(window.len).ok()?.checked_next_multiple_of(rustix::param::page_size())?;
        let slot = slots_for(window.key).find(|slot| !state.slots.contains_key(slot))?;
        if len > self.limit.saturating_sub(state.open_bytes) {
            return None;
        }
        let place = match state.spare.iter().rposition(|spare| (len..2 * len).contains(&spare.mapping.len()))
        {
            Some(index) => state.spare.remove(index),
            None => {
                let offset = state.gap(len)?;
                let place = Place { offset, mapping: Mapping::new(&self.file, offset, len).ok()? };
                if !place.mapping.populate(0..len) {
                    state.free(place);
                    return None;
                }
                state.ranges.insert(offset, len);
                place
            }
        };
        state.slots.insert(slot, false);
        state.open_bytes += place.mapping.len();
        Some(Box::new(Window {
            heap: Arc::clone(self),
            place: Some(place),
            slot,
            descriptor: *window,
            open: false,
        }))
    }
}

struct Window {
    heap: Arc<Heap>,
    /// Taken when it is dropped.
    place: Option<Place>,
    slot: usize,
    descriptor: WindowDescriptor,
    open: bool,
}

// SAFETY: its place is a mapping of at least the window's length, whose pages exist.
unsafe impl SharedWindow for Window {
    fn as_ptr(&self) -> *mut u8 {
        self.place.as_ref().map_or(std::ptr::null_mut(), |place| place.mapping.base().as_ptr())
    }

    fn open(&mut self) {
        let entry = entry(&self.heap.directory, self.slot);
        entry.access.store(self.descriptor.access.bits().into(), Relaxed);
        entry.offset.store(self.place.as_ref().map_or(0, |place| place.offset as u64), Relaxed);
        entry.len.store(self.descriptor.len, Relaxed);
        entry.key.store(self.descriptor.key, Release);
        self.open = true;
    }

    fn close(&mut self) {
        if !std::mem::take(&mut self.open) {
            return;
        }
        let (entry, mut state, start) =
            (entry(&self.heap.directory, self.slot), self.heap.state(), Instant::now());
        entry.access.store(0, Relaxed);
        fence(SeqCst);
        while state.is_visited(self.slot) && start.elapsed() < GRACE {
            std::thread::yield_now();
        }
        entry.key.store(0, Relaxed);
        fence(SeqCst);
        if state.is_visited(self.slot) {
            state.slots.insert(self.slot, true);
        }
    }
}

impl Drop for Window {
    fn drop(&mut self) {
        self.close();
        let (Some(place), mut state) = (self.place.take(), self.heap.state()) else { return };
        state.open_bytes -= place.mapping.len();
        if state.slots.remove(&self.slot) == Some(true) {
            return place.mapping.punch(0..place.mapping.len());
        } else if place.mapping.len() > SPARE_BYTES {
            return state.free(place);
        }
        state.spare.push(place);
        let bytes = |state: &State| state.spare.iter().map(|spare| spare.mapping.len()).sum::<usize>();
        while state.spare.len() > SPARE_PLACES || bytes(&state) > SPARE_BYTES {
            let oldest = state.spare.remove(0);
            state.free(oldest);
        }
    }
}
