//! The file that marks a folder as an unfinished copy, so that the same command goes on in it and does not nest.
//!
//! It stands beside the folder, so it is there before the folder is, and goes after the folder's last change. It
//! holds the [`identity`] of the source, and then that of the copy, so it says nothing of another folder of
//! either name.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::sync::Arc;

use anyhow::{Context, Result};
use rustix::fs::{AtFlags, Mode, OFlags};
use twox_hash::XxHash3_64;

use super::folder::Folder;
use crate::place::{identity, open_folder_in, open_in, sync_folder};

const UNMARKED: &str = "cannot mark it as unfinished";

pub struct Marker {
    parent: Arc<Folder>,
    name: OsString,
    /// How its contents start.
    heading: String,
}

fn copy_line(copy: &File) -> io::Result<String> {
    Ok(format!("copy {:016x}\n", identity(copy)?))
}

impl Marker {
    /// For the copy of `source` that is `name` in `parent`. This writes nothing.
    pub fn new(parent: &Arc<Folder>, name: &OsStr, source: u64) -> Self {
        Self {
            parent: Arc::clone(parent),
            name: format!(".fabcp-{:016x}.unfinished", XxHash3_64::oneshot(name.as_bytes())).into(),
            heading: format!("fabcp marker 1\nsource {source:016x}\n"),
        }
    }

    /// Whether it is there, and marks the folder `name`.
    pub fn marks(&self, name: &OsStr) -> bool {
        let read = open_in(&self.parent.file, &self.name).and_then(|file| io::read_to_string(file.take(256)));
        let copy = open_folder_in(&self.parent.file, name).and_then(|copy| copy_line(&copy).ok());
        match (read.as_ref().ok().and_then(|text| text.strip_prefix(&self.heading)), copy) {
            // With no line for the copy, a kill came just after the folder was made.
            (Some(rest), Some(copy)) => rest.is_empty() || rest == copy,
            _ => false,
        }
    }

    /// Makes the marker, and then the folder `name`.
    pub fn make_folder(&self, name: &OsStr) -> Result<Arc<Folder>> {
        let mut file = self.create().inspect_err(|_| _ = self.remove()).context("cannot make it")?;
        let folder = self.parent.make(name).inspect_err(|_| _ = self.remove())?;
        file.write_all(copy_line(&folder.file)?.as_bytes())
            .and_then(|()| file.sync_all())
            .context(UNMARKED)?;
        Ok(folder)
    }

    fn create(&self) -> io::Result<File> {
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        let mut file = loop {
            match rustix::fs::openat(&*self.parent.file, &self.name, flags, Mode::from(0o644)) {
                // Whatever has its name may be a link, so that is never written to.
                Err(rustix::io::Errno::EXIST) => self.remove()?,
                opened => break File::from(opened?),
            }
        };
        file.write_all(self.heading.as_bytes())?;
        file.sync_all()?;
        sync_folder(&self.parent.file)?;
        Ok(file)
    }

    pub fn remove(&self) -> io::Result<()> {
        match rustix::fs::unlinkat(&*self.parent.file, &self.name, AtFlags::empty()) {
            Ok(()) | Err(rustix::io::Errno::NOENT) => Ok(()),
            Err(error) => Err(error.into()),
        }
    }
}
