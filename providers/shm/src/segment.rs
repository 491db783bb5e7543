//! The memory of one link: a sealed file with no name, which holds a ring for each direction.
//!
//! It needs no `/dev/shm`, and goes when its last mapping does. The seals keep the peer from shrinking it,
//! and pages are made to exist before they are written, so a lack of memory raises no `SIGBUS`. Only a peer
//! that punches holes in the file when no memory is left can undo that, and it is the same user.

use std::io;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::ptr::NonNull;

use rustix::fs::{self, MemfdFlags, SealFlags};
use rustix::io::Errno;
use rustix::mm::{self, Advice, MapFlags, ProtFlags};
use rustix::process::{Resource, getrlimit};

use crate::ring::{ARENA, Arena, Place, Reader, Shared, Writer};

/// Every page size divides this.
const GRAIN: usize = 64 << 10;
/// A ring's cells end where its arena starts, so that what exists of both is one range.
const ARENA_START: usize = size_of::<Shared>().next_multiple_of(GRAIN);
const CELLS_START: usize = ARENA_START - size_of::<Shared>();
const RING: usize = ARENA_START + ARENA;
const SIZE: usize = 2 * RING;

pub(crate) struct Segment {
    base: Base,
    /// The ring that this side writes.
    own: usize,
}

#[derive(Clone, Copy)]
struct Base(NonNull<u8>);

// SAFETY: it is only an address.
unsafe impl Send for Base {}

impl Base {
    /// Allocates the pages of a range now, when failing is an answer and not a signal.
    fn populate(self, range: Range<usize>) -> bool {
        let start = range.start - range.start % rustix::param::page_size();
        let ptr = self.0.as_ptr().wrapping_add(start).cast();
        // SAFETY: this advice changes no contents.
        let outcome = unsafe { mm::madvise(ptr, range.end - start, Advice::LinuxPopulateWrite) };
        // Linux before 5.14 does not know the advice. Locking the pages allocates them too.
        // SAFETY: locking changes no contents either.
        let by_locking = || unsafe {
            mm::mlock(ptr, range.end - start).and_then(|()| mm::munlock(ptr, range.end - start))
        };
        outcome.is_ok() || (outcome == Err(Errno::INVAL) && by_locking().is_ok())
    }
}

impl Segment {
    /// The listener's side, and the file to send to the dialler.
    pub(crate) fn create() -> io::Result<(Self, OwnedFd)> {
        // The limit binds this file too, and the kernel would answer with `SIGXFSZ`.
        if getrlimit(Resource::Fsize).current.is_some_and(|most| most < SIZE as u64) {
            return Err(Errno::FBIG.into());
        }
        let file = fs::memfd_create("ferrofab-shm", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
        fs::ftruncate(&file, SIZE as u64)?;
        for ring in [0, RING] {
            let len = size_of::<Shared>() + Arena::INITIAL;
            fs::fallocate(&file, fs::FallocateFlags::empty(), (ring + CELLS_START) as u64, len as u64)?;
        }
        fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
        Ok((Self::map(&file, 0)?, file))
    }

    /// The dialler's side.
    pub(crate) fn open(file: &OwnedFd) -> io::Result<Self> {
        if !fs::fcntl_get_seals(file)?.contains(SealFlags::SHRINK) || fs::fstat(file)?.st_size != SIZE as i64
        {
            return Err(io::ErrorKind::InvalidData.into());
        }
        Self::map(file, 1)
    }

    fn map(file: &OwnedFd, own: usize) -> io::Result<Self> {
        // SAFETY: the kernel picks a free range.
        let base = unsafe {
            mm::mmap(
                std::ptr::null_mut(),
                SIZE,
                ProtFlags::READ | ProtFlags::WRITE,
                MapFlags::SHARED,
                file,
                0,
            )
        }?;
        Ok(Self { base: Base(NonNull::new(base.cast()).ok_or(io::ErrorKind::OutOfMemory)?), own })
    }

    /// This side's ends of the two rings.
    ///
    /// # Safety
    ///
    /// They are not used after the segment is dropped.
    pub(crate) unsafe fn ends(&self) -> (Writer, Reader) {
        let (base, arena) = (self.base, self.own * RING + ARENA_START);
        // SAFETY: both parts of each ring are inside the mapping, which the caller keeps.
        let place = |ring: usize| unsafe {
            Place::new(base.0.add(ring * RING + CELLS_START).cast(), base.0.add(ring * RING + ARENA_START))
        };
        let grow = move |range: Range<usize>| base.populate(arena + range.start..arena + range.end);
        (Writer::new(place(self.own), Arena::new(Box::new(grow))), Reader::new(place(1 - self.own)))
    }
}

impl Drop for Segment {
    fn drop(&mut self) {
        // SAFETY: this is the mapping, and its ends are no longer used.
        let _ = unsafe { mm::munmap(self.base.0.as_ptr().cast(), SIZE) };
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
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
