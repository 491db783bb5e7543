//! The mode and the time that a copy takes from its source.

use std::ffi::OsStr;
use std::fs::File;
use std::io;

use anyhow::{Context, Result};
use rustix::fs::{AtFlags, FileType, Mode, Timespec, Timestamps, UTIME_OMIT};

use crate::status::Status;
use crate::wire::Entry;

#[derive(Clone, Copy)]
pub struct Attributes {
    mode: Mode,
    modified: (i64, u32),
}

impl Attributes {
    pub fn new(entry: &Entry, kind: FileType) -> Self {
        // A peer cannot make a program run as this side's user or group.
        let allowed = if kind == FileType::Directory { 0o3777 } else { 0o1777 };
        let (seconds, nanoseconds) = entry.modified;
        Self {
            mode: Mode::from_raw_mode(entry.mode & allowed),
            modified: (seconds, nanoseconds.min(999_999_999)),
        }
    }

    pub fn matches(&self, copy: &Status) -> bool {
        // Some file systems keep only whole seconds.
        Mode::from_raw_mode(copy.mode) == self.mode
            && [self.modified, (self.modified.0, 0)].contains(&copy.modified)
    }

    fn times(&self) -> Timestamps {
        Timestamps {
            last_access: Timespec { tv_sec: 0, tv_nsec: UTIME_OMIT },
            last_modification: Timespec { tv_sec: self.modified.0, tv_nsec: self.modified.1.into() },
        }
    }

    pub fn set(&self, file: &File) -> Result<()> {
        rustix::fs::fchmod(file, self.mode).context("cannot set its mode")?;
        rustix::fs::futimens(file, &self.times()).context("cannot set its time")
    }

    pub fn set_on_link(&self, folder: &File, name: &OsStr) -> io::Result<()> {
        Ok(rustix::fs::utimensat(folder, name, &self.times(), AtFlags::SYMLINK_NOFOLLOW)?)
    }
}
