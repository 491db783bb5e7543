//! The memory of one link: a ring for each direction, and what each side tells the other beside it.

use std::io;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use rustix::fs;

use crate::mapping::{self, GRAIN, Mapping};
use crate::ring::{ARENA, Arena, Pages, Place, Pool, Reader, Shared, Writer};

/// A side's notices and cells end where its arena starts, so that what exists of them all is one range.
const ARENA_START: usize = GRAIN;
const CELLS_START: usize = ARENA_START - size_of::<Shared>();
const NOTICES_START: usize = CELLS_START - size_of::<Notices>();
const SIDE: usize = ARENA_START + ARENA;
const SIZE: usize = 2 * SIDE;

/// One side writes these, and the other trusts none of them further than its own link.
#[repr(C, align(128))]
pub(crate) struct Notices {
    /// A random number. Finding it at `address` shows that a process is this side.
    pub(crate) identity: AtomicU64,
    /// Where this side has mapped `identity`.
    pub(crate) address: AtomicU64,
    /// The key of its loans, or 0 once it has closed the link.
    pub(crate) loan_key: AtomicU64,
    /// It has found that it cannot fetch.
    pub(crate) refuses_loans: AtomicU64,
    /// It has sent the file of its windows.
    pub(crate) has_invited: AtomicU64,
    pub(crate) visit: Visit,
}

/// One more than the slot of the peer's window that a side is changing, or 0. The peer seldom reads it, so it has
/// lines of its own.
#[repr(C, align(128))]
pub(crate) struct Visit(pub(crate) AtomicU64);

pub(crate) struct Segment {
    mapping: Mapping,
    /// Where this side's half starts.
    own: usize,
}

struct ArenaPages(Arc<Segment>);

impl ArenaPages {
    fn within(&self, range: Range<usize>) -> Range<usize> {
        self.0.own + ARENA_START + range.start..self.0.own + ARENA_START + range.end
    }
}

impl Pages for ArenaPages {
    fn take(&mut self, range: Range<usize>) -> bool {
        self.0.mapping.populate(self.within(range))
    }

    fn give_back(&mut self, range: Range<usize>) {
        self.0.mapping.punch(self.within(range));
    }
}

impl Segment {
    /// The listener's side, and the file to send to the dialler.
    pub(crate) fn create() -> io::Result<(Arc<Self>, OwnedFd)> {
        let file = mapping::create_file("ferrofab-shm", SIZE as u64)?;
        for side in [0, SIDE] {
            let len = ARENA_START - NOTICES_START + Arena::INITIAL;
            fs::fallocate(&file, fs::FallocateFlags::empty(), (side + NOTICES_START) as u64, len as u64)?;
        }
        let segment = Self::map(&file, 0)?;
        [0, SIDE].into_iter().for_each(|side| segment.place(side).prepare());
        Ok((segment, file))
    }

    /// The dialler's side.
    pub(crate) fn open(file: &OwnedFd) -> io::Result<Arc<Self>> {
        mapping::check_file(file, SIZE as u64)?;
        Self::map(file, SIDE)
    }

    fn map(file: &OwnedFd, own: usize) -> io::Result<Arc<Self>> {
        let segment = Self { mapping: Mapping::new(file, 0, SIZE)?, own };
        let ours = segment.ours();
        ours.identity.store(u64::from_le_bytes(ferrofab_os::random()?), Relaxed);
        ours.address.store(ours.identity.as_ptr().expose_provenance() as u64, Relaxed);
        ours.loan_key.store(1, Relaxed);
        Ok(Arc::new(segment))
    }

    #[inline(always)]
    fn notices(&self, side: usize) -> &Notices {
        // SAFETY: they are inside the mapping and aligned, and are atomics, for which any bits will do.
        unsafe { self.mapping.base().add(side + NOTICES_START).cast().as_ref() }
    }

    #[inline(always)]
    pub(crate) fn ours(&self) -> &Notices {
        self.notices(self.own)
    }

    #[inline(always)]
    pub(crate) fn theirs(&self) -> &Notices {
        self.notices(SIDE - self.own)
    }

    /// Its callers keep the segment for as long as the result.
    fn place(&self, side: usize) -> Place {
        let base = self.mapping.base();
        // SAFETY: both parts of the ring are inside the mapping.
        unsafe { Place::new(base.add(side + CELLS_START).cast(), base.add(side + ARENA_START)) }
    }

    /// This side's ends of the two rings.
    ///
    /// # Safety
    ///
    /// They are not used after the segment is dropped.
    pub(crate) unsafe fn ends(self: &Arc<Self>, pool: &Arc<Pool>) -> (Writer, Reader) {
        let arena = Arena::new(Box::new(ArenaPages(Arc::clone(self))), pool);
        (Writer::new(self.place(self.own), arena), Reader::new(self.place(SIDE - self.own)))
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use rustix::fs::{MemfdFlags, SealFlags};
    use rustix::io::Errno;

    use super::*;

    #[test]
    fn the_peer_cannot_shrink_the_file() {
        let (_segment, file) = Segment::create().unwrap();
        assert_eq!(fs::ftruncate(&file, 0), Err(Errno::PERM));
    }

    #[test]
    fn a_file_that_could_shrink_or_is_short_is_refused() {
        for (size, seals) in [(SIZE, SealFlags::empty()), (SIZE - 1, SealFlags::SHRINK)] {
            let file = fs::memfd_create("test", MemfdFlags::ALLOW_SEALING).unwrap();
            fs::ftruncate(&file, size as u64).unwrap();
            fs::fcntl_add_seals(&file, seals).unwrap();
            assert_eq!(Segment::open(&file).err().unwrap().kind(), io::ErrorKind::InvalidData);
        }
    }
}
