//! A file that is being written, and that takes its real name only once it is whole and synced.
//!
//! It has no name at first, so a kill leaves nothing. It needs a temporary one on a file system without
//! `O_TMPFILE`, and for a moment to replace another file. That name follows from the real one, so the next run
//! finds what a kill left. A lock on the file tells a live one from a leftover.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::sync::{Arc, OnceLock};

use rustix::fs::{AtFlags, CWD, FlockOperation, Mode, OFlags};
use rustix::io::Errno;
use twox_hash::XxHash3_64;

use super::attributes::Attributes;
use super::folder::Folder;
use crate::descriptors::Held;
use crate::status::Status;

pub struct Staged {
    pub file: Held,
    folder: Arc<Folder>,
    temporary: Option<OsString>,
}

fn temporary_name(number: u64) -> OsString {
    format!(".fabcp-{number:016x}.part").into()
}

fn own_path(file: &File) -> String {
    format!("/proc/self/fd/{}", file.as_raw_fd())
}

fn open(folder: &File, name: &OsStr, flags: OFlags) -> rustix::io::Result<File> {
    let flags = flags | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
    rustix::fs::openat(folder, name, flags, Mode::RUSR | Mode::WUSR).map(File::from)
}

fn lock(file: &File) -> rustix::io::Result<()> {
    rustix::fs::flock(file, FlockOperation::NonBlockingLockExclusive)
}

fn is_named(file: &File, folder: &File, name: &OsStr) -> bool {
    matches!((Status::of(file), Status::at(folder, name)), (Ok(own), Ok(named)) if own.inode == named.inode)
}

/// Removes the temporary file `name`, unless a live copy has it.
fn remove_leftover(folder: &File, name: &OsStr) -> bool {
    // NFS locks only a file that is open for writing, and the leftover may be read-only.
    let opened = open(folder, name, OFlags::WRONLY).or_else(|_| open(folder, name, OFlags::RDONLY));
    opened.is_ok_and(|file| {
        lock(&file).is_ok()
            && is_named(&file, folder, name)
            && rustix::fs::unlinkat(folder, name, AtFlags::empty()).is_ok()
    })
}

/// Calls `make` with a temporary name for `name`, and with a random one if it finds that taken.
fn claim<T>(
    folder: &File,
    name: &OsStr,
    make: impl Fn(&OsStr) -> rustix::io::Result<T>,
) -> io::Result<(T, OsString)> {
    let mut temporary = temporary_name(XxHash3_64::oneshot(name.as_bytes()));
    let mut made = make(&temporary);
    if matches!(made, Err(Errno::EXIST)) && remove_leftover(folder, &temporary) {
        made = make(&temporary);
    }
    if matches!(made, Err(Errno::EXIST)) {
        temporary = temporary_name(fastrand::u64(..));
        made = make(&temporary);
    }
    Ok((made?, temporary))
}

impl Staged {
    pub fn new(folder: &Arc<Folder>, name: &OsStr) -> io::Result<Self> {
        static HAS_PROC: OnceLock<bool> = OnceLock::new();
        let can_be_named = |file: &File| *HAS_PROC.get_or_init(|| std::fs::metadata(own_path(file)).is_ok());
        match open(&folder.file, ".".as_ref(), OFlags::WRONLY | OFlags::TMPFILE).ok().filter(can_be_named) {
            Some(file) => Ok(Self { file: Held::new(file), folder: Arc::clone(folder), temporary: None }),
            None => Self::named(folder, name),
        }
    }

    fn named(folder: &Arc<Folder>, name: &OsStr) -> io::Result<Self> {
        let (file, temporary) = claim(&folder.file, name, |temporary| {
            let file = open(&folder.file, temporary, OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL)?;
            // Until it is locked, another copy can take it for a leftover.
            let taken = lock(&file) == Err(Errno::WOULDBLOCK) || !is_named(&file, &folder.file, temporary);
            if taken { Err(Errno::EXIST) } else { Ok(file) }
        })?;
        Ok(Self { file: Held::new(file), folder: Arc::clone(folder), temporary: Some(temporary) })
    }

    /// Replaces whatever file or link has `name`, in one step. The caller syncs the file before, and the folder after.
    pub fn put_in_place(mut self, name: &OsStr) -> io::Result<()> {
        let folder = &*self.folder.file;
        if self.temporary.is_none() {
            let path = own_path(&self.file);
            let link = |name: &OsStr| rustix::fs::linkat(CWD, &path, folder, name, AtFlags::SYMLINK_FOLLOW);
            match link(name) {
                Err(Errno::EXIST) => {}
                linked => return Ok(linked?),
            }
            // Where locks fail, nothing is taken for a leftover either.
            let _ = lock(&self.file);
            self.temporary = Some(claim(folder, name, link)?.1);
        }
        // Hosts that share a file system do not always share its locks.
        let Some(temporary) = self.temporary.as_ref().filter(|it| is_named(&self.file, folder, it)) else {
            return Err(io::Error::other("another program removed its temporary file"));
        };
        rustix::fs::renameat(folder, temporary, folder, name)?;
        self.temporary = None;
        Ok(())
    }
}

impl Drop for Staged {
    fn drop(&mut self) {
        let folder = &*self.folder.file;
        if let Some(temporary) = self.temporary.take().filter(|it| is_named(&self.file, folder, it)) {
            // The failure that led here is the one to report.
            let _ = rustix::fs::unlinkat(folder, temporary, AtFlags::empty());
        }
    }
}

/// Makes a symbolic link, which replaces whatever file or link has `name` in one step.
pub fn put_link(folder: &File, name: &OsStr, target: &[u8], attributes: Attributes) -> io::Result<()> {
    match rustix::fs::symlinkat(target, folder, name) {
        Err(Errno::EXIST) => {
            // Only a link to the same target has this name, so a leftover can go without a lock.
            let temporary = temporary_name(XxHash3_64::oneshot(&[name.as_bytes(), target].join(&0)));
            let remove = || rustix::fs::unlinkat(folder, &temporary, AtFlags::empty()).ok();
            remove();
            rustix::fs::symlinkat(target, folder, &temporary)?;
            rustix::fs::renameat(folder, &temporary, folder, name).inspect_err(|_| _ = remove())?;
        }
        made => made?,
    }
    attributes.set_on_link(folder, name)
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::io::Write;

    use super::*;

    #[test]
    fn a_leftover_is_removed_and_a_live_file_is_not() {
        let path = tempfile::tempdir().unwrap();
        let folder = Folder::outer(File::open(&path).unwrap(), path.path()).unwrap();
        let count = || fs::read_dir(&path).unwrap().count();
        let name = OsStr::new("file");
        let stage = |text: &str| {
            let staged = Staged::named(&folder, name).unwrap();
            (&*staged.file).write_all(text.as_bytes()).unwrap();
            staged
        };
        // A kill closes the file, and removes nothing.
        stage("killed").temporary = None;
        assert_eq!(count(), 1);

        let first = stage("first");
        assert_eq!(count(), 1);
        let second = stage("second");
        assert_eq!(count(), 2);
        for (staged, text) in [(first, "first"), (second, "second")] {
            staged.put_in_place(name).unwrap();
            assert_eq!(fs::read_to_string(path.path().join(name)).unwrap(), text);
        }
        drop(stage("given up"));
        assert_eq!(count(), 1);
    }
}
