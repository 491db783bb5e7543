//! A file that is being written, and that takes its real name only once it is whole and synced.

use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;

use rustix::fs::{AtFlags, CWD, Mode, OFlags};

use crate::place::sync_folder;

pub struct Staged<'a> {
    pub file: File,
    folder: &'a File,
    /// A file with no name leaves nothing behind after a kill. Not every file system has those.
    name: Option<String>,
}

fn temporary_name() -> String {
    format!(".fabcp-{:016x}.part", fastrand::u64(..))
}

fn own_path(file: &impl AsRawFd) -> String {
    format!("/proc/self/fd/{}", file.as_raw_fd())
}

impl<'a> Staged<'a> {
    pub fn new(folder: &'a File) -> io::Result<Self> {
        let create = |name: &str, flags| {
            rustix::fs::openat(
                folder,
                name,
                flags | OFlags::WRONLY | OFlags::CLOEXEC,
                Mode::RUSR | Mode::WUSR,
            )
        };
        if let Some(file) =
            create(".", OFlags::TMPFILE).ok().filter(|file| std::fs::metadata(own_path(file)).is_ok())
        {
            return Ok(Self { file: file.into(), folder, name: None });
        }
        let name = temporary_name();
        Ok(Self { file: create(&name, OFlags::CREATE | OFlags::EXCL)?.into(), folder, name: Some(name) })
    }

    /// Replaces whatever file or link has `name`, in one step.
    pub fn commit(mut self, name: &OsStr) -> io::Result<()> {
        self.file.sync_all()?;
        let temporary = self.name.clone().unwrap_or_else(temporary_name);
        if self.name.is_none() {
            rustix::fs::linkat(CWD, own_path(&self.file), self.folder, &temporary, AtFlags::SYMLINK_FOLLOW)?;
            self.name = Some(temporary.clone());
        }
        rustix::fs::renameat(self.folder, temporary, self.folder, name)?;
        self.name = None;
        sync_folder(self.folder)
    }
}

impl Drop for Staged<'_> {
    fn drop(&mut self) {
        // The failure that led here is the one to report.
        self.name.take().map(|name| rustix::fs::unlinkat(self.folder, name, AtFlags::empty()));
    }
}
