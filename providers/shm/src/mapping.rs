//! Files with no name, and their mappings.
//!
//! Such a file needs no `/dev/shm`, and goes when its last mapping does. Its seals keep a peer from shrinking it,
//! and pages are made to exist before they are written, so a lack of memory raises no `SIGBUS`. Only a peer
//! that punches holes in the file when no memory is left can undo that, and it is the same user.

use std::io;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::ptr::NonNull;

use rustix::fs::{self, MemfdFlags, SealFlags};
use rustix::io::Errno;
use rustix::mm::{self, Advice, MapFlags, MremapFlags, ProtFlags};
use rustix::process::{Resource, getrlimit};

/// Every page size divides this.
pub(crate) const GRAIN: usize = 64 << 10;

/// A file of `size` bytes, none of which exist yet.
pub(crate) fn create_file(name: &str, size: u64) -> io::Result<OwnedFd> {
    // The limit binds this file too, and the kernel would answer with `SIGXFSZ`.
    if getrlimit(Resource::Fsize).current.is_some_and(|most| most < size) {
        return Err(Errno::FBIG.into());
    }
    let file = fs::memfd_create(name, MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
    fs::ftruncate(&file, size)?;
    fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
    Ok(file)
}

/// Fails unless a peer's file has `size` bytes for good.
pub(crate) fn check_file(file: &OwnedFd, size: u64) -> io::Result<()> {
    let good =
        fs::fcntl_get_seals(file)?.contains(SealFlags::SHRINK) && fs::fstat(file)?.st_size as u64 == size;
    if good { Ok(()) } else { Err(io::ErrorKind::InvalidData.into()) }
}

/// A range of a file, which is readable, writable and shared.
pub(crate) struct Mapping {
    base: NonNull<u8>,
    len: usize,
}

// SAFETY: it is only an address, of memory that other processes share already.
unsafe impl Send for Mapping {}
// SAFETY: as for `Send`.
unsafe impl Sync for Mapping {}

impl Mapping {
    pub(crate) fn new(file: &OwnedFd, offset: usize, len: usize) -> io::Result<Self> {
        let rights = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel picks a free range.
        let base =
            unsafe { mm::mmap(std::ptr::null_mut(), len, rights, MapFlags::SHARED, file, offset as u64) }?;
        Ok(Self { base: NonNull::new(base.cast()).ok_or(io::ErrorKind::OutOfMemory)?, len })
    }

    #[inline(always)]
    pub(crate) fn base(&self) -> NonNull<u8> {
        self.base
    }

    #[inline(always)]
    pub(crate) fn len(&self) -> usize {
        self.len
    }

    /// Maps more of the file, perhaps at another address. It needs no descriptor.
    #[cold]
    pub(crate) fn extend(&mut self, len: usize) -> io::Result<()> {
        // SAFETY: this is the mapping, and whoever kept its address did not borrow it mutably.
        let base = unsafe { mm::mremap(self.base.as_ptr().cast(), self.len, len, MremapFlags::MAYMOVE) }?;
        self.base = NonNull::new(base.cast()).ok_or(io::ErrorKind::OutOfMemory)?;
        self.len = len;
        Ok(())
    }

    /// Allocates the pages of a range now, when failing is an answer and not a signal.
    pub(crate) fn populate(&self, range: Range<usize>) -> bool {
        let start = range.start - range.start % rustix::param::page_size();
        let (ptr, len) = (self.base.as_ptr().wrapping_add(start).cast(), range.end.min(self.len) - start);
        // SAFETY: this advice changes no contents.
        let outcome = unsafe { mm::madvise(ptr, len, Advice::LinuxPopulateWrite) };
        // Linux before 5.14 does not know the advice. Locking the pages allocates them too.
        // SAFETY: locking changes no contents either.
        let by_locking = || unsafe { mm::mlock(ptr, len).and_then(|()| mm::munlock(ptr, len)) };
        outcome.is_ok() || (outcome == Err(Errno::INVAL) && by_locking().is_ok())
    }

    /// Frees the whole pages of a range, in every process.
    pub(crate) fn punch(&self, range: Range<usize>) {
        let page = rustix::param::page_size();
        let (start, end) = (range.start.next_multiple_of(page), range.end.min(self.len) / page * page);
        let ptr = self.base.as_ptr().wrapping_add(start).cast();
        // SAFETY: the range is in the mapping, and reads as zeros afterwards, which any peer could have written there.
        let _ = unsafe { mm::madvise(ptr, end.saturating_sub(start), Advice::LinuxRemove) };
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: this is the mapping, and it is no longer used.
        let _ = unsafe { mm::munmap(self.base.as_ptr().cast(), self.len) };
    }
}
