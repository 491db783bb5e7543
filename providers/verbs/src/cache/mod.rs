//! The registrations of the program's own memory, kept by address for its next use.
//!
//! A stale one would send the bytes of pages that the program has given up. So memory is cached only while it is watched, and
//! every look-up first catches up with the changes.

mod areas;
mod monitor;

use std::collections::BTreeMap;
use std::io;
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use ferrofab_core::{Access, Statistics};

use self::areas::Areas;
use self::monitor::Monitor;
use crate::faults::lacks_locked_memory;
use crate::sys::memory::{ProtectionDomain, Region};

const MOST_ENTRIES: usize = 1024;
/// The rights that an entry can give peers. Memory that has only been received into gives none, except on iWARP.
const KINDS: [Access; 3] = [Access::empty(), Access::READ, Access::WRITE];

static ALL: Mutex<Vec<Weak<Cache>>> = Mutex::new(Vec::new());

/// Runs `attempt`, and if that lacks locked memory, again after the process's caches have given theirs up.
pub(crate) fn yielding<T>(mut attempt: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    attempt().or_else(|error| if lacks_locked_memory(&error) && empty_all() { attempt() } else { Err(error) })
}

/// Returns whether any had something.
fn empty_all() -> bool {
    let all = Vec::from_iter(ALL.try_lock().iter().flat_map(|all| all.iter().filter_map(Weak::upgrade)));
    all.iter().filter(|cache| cache.state.try_lock().is_ok_and(|mut state| state.empty())).count() > 0
}

pub(crate) struct Cache {
    pub(crate) domain: Arc<ProtectionDomain>,
    limit: usize,
    state: Mutex<State>,
}

struct Entry {
    end: usize,
    /// Operations share it, so it outlasts the entry if one is under way.
    region: Arc<Region>,
    used_at: u64,
}

#[derive(Default)]
struct State {
    /// By kind and start. Those of one kind do not overlap.
    entries: BTreeMap<(u32, usize), Entry>,
    bytes: usize,
    monitor: Option<&'static Monitor>,
    changes_seen: usize,
    areas: Areas,
    /// The least that could not be registered lately.
    refused: Option<usize>,
    hits: u64,
    misses: u64,
}

impl State {
    fn empty(&mut self) -> bool {
        self.bytes = 0;
        !std::mem::take(&mut self.entries).is_empty()
    }

    fn remove(&mut self, key: (u32, usize)) {
        self.bytes -= self.entries.remove(&key).map_or(0, |entry| entry.end - key.1);
    }

    /// The entries of one kind that overlap `range`, from the last.
    fn overlapping(&self, kind: Access, range: &Range<usize>) -> impl Iterator<Item = Range<usize>> {
        let earlier = self.entries.range((kind.bits(), 0)..(kind.bits(), range.end)).rev();
        earlier.map(|((_, start), entry)| *start..entry.end).take_while(|found| found.end > range.start)
    }

    fn remove_overlapping(&mut self, kind: Access, range: &Range<usize>) {
        while let Some(found) = { self.overlapping(kind, range).next() } {
            self.remove((kind.bits(), found.start));
        }
    }

    fn catch_up(&mut self) {
        while let Some(change) = self.monitor.and_then(|monitor| monitor.next_change(&mut self.changes_seen))
        {
            let range = change.start..change.end;
            KINDS.into_iter().for_each(|kind| self.remove_overlapping(kind, &range));
            if !change.still_mapped {
                self.areas.forget(&range);
            }
        }
    }

    fn find(&mut self, rights: Access, range: &Range<usize>) -> Option<Arc<Region>> {
        let key = KINDS.into_iter().filter(|kind| kind.contains(rights)).find_map(|kind| {
            let found = self.overlapping(kind, range).next()?;
            (found.start <= range.start && range.end <= found.end).then_some((kind.bits(), found.start))
        })?;
        self.hits += 1;
        let entry = self.entries.get_mut(&key)?;
        entry.used_at = self.hits + self.misses;
        Some(Arc::clone(&entry.region))
    }

    fn shrink_to(&mut self, bytes: usize) {
        while self.bytes > bytes || self.entries.len() >= MOST_ENTRIES {
            let Some((&oldest, _)) = self.entries.iter().min_by_key(|(_, entry)| entry.used_at) else {
                return;
            };
            self.remove(oldest);
        }
    }
}

impl Cache {
    pub(crate) fn new(domain: Arc<ProtectionDomain>, limit: usize) -> Arc<Self> {
        let cache = Arc::new(Self { domain, limit, state: Mutex::default() });
        // A forked child may find this locked for ever. A cache that is not listed still keeps to its limit.
        if let Some(mut all) =
            (0..1000).find_map(|_| ALL.try_lock().inspect_err(|_| std::thread::yield_now()).ok())
        {
            all.retain(|other| other.strong_count() > 0);
            all.push(Arc::downgrade(&cache));
        }
        cache
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// A region that covers the range, which the device may write, and that gives peers `rights`: none, or one.
    ///
    /// # Safety
    ///
    /// The range is mapped, and the region is used for it only while that is so.
    pub(crate) unsafe fn get(&self, ptr: *mut u8, len: usize, rights: Access) -> Option<Arc<Region>> {
        let mut state = self.state();
        let mut range = ptr.addr()..ptr.addr() + len;
        if len > self.limit {
            return None;
        }
        state.monitor = state.monitor.or_else(Monitor::get);
        let monitor = state.monitor.filter(|monitor| monitor.is_settled())?;
        state.catch_up();
        if let Some(region) = state.find(rights, &range) {
            return Some(region);
        } else if state.refused.is_some_and(|refused| len >= refused) || !state.areas.watch(monitor, &range) {
            return None;
        }
        // Overlapping parts of one array come to share a region.
        let wider = state.overlapping(rights, &range);
        let wider = wider.fold(range.clone(), |all, each| all.start.min(each.start)..all.end.max(each.end));
        state.remove_overlapping(rights, &range);
        if wider.len() <= self.limit {
            range = wider;
        }
        state.shrink_to(self.limit - range.len());
        // SAFETY: the pages are pinned, and the entry goes before any look-up that follows their unmapping. Asking to write
        // them makes them this process's own, so that no later store moves them.
        let register =
            || unsafe { Region::new(&self.domain, ptr.with_addr(range.start), range.len(), true, rights) };
        let region = yielding(register).or_else(|error| if state.empty() { register() } else { Err(error) });
        let Ok(region) = region.map(Arc::new) else {
            state.refused = Some(len);
            return None;
        };
        state.misses += 1;
        state.bytes += range.len();
        let entry = Entry { end: range.end, region: Arc::clone(&region), used_at: state.hits + state.misses };
        state.entries.insert((rights.bits(), range.start), entry);
        Some(region)
    }

    /// Lets go of the pages that the program has given up.
    pub(crate) fn sweep(&self) {
        self.state().catch_up();
    }

    /// Gives what could not be cached another chance.
    pub(crate) fn forget_refusals(&self) {
        let mut state = self.state();
        state.refused = None;
        state.areas.forget_unfit();
    }

    pub(crate) fn report(cache: Option<&Self>, statistics: &mut Statistics) {
        let [hits, misses, bytes] =
            cache.map(Self::state).map_or([0; 3], |it| [it.hits, it.misses, it.bytes as u64]);
        statistics.add("cache_hits", hits);
        statistics.add("cache_registrations", misses);
        statistics.add("cached_bytes", bytes);
    }
}
