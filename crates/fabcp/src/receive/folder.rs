//! A folder of the destination, open for as long as anything in it is in flight.

use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use anyhow::{Context, Result, ensure};
use rustix::fs::{FileType, Mode};

use crate::descriptors::Held;
use crate::place::open_in;
use crate::status::Status;

pub struct Folder {
    pub file: Held,
    pub device: u64,
    parent: Option<Arc<Folder>>,
    /// Without a parent, the path as it was typed.
    name: PathBuf,
    /// Whether its own name, and each above it, is known to be durable.
    anchored: AtomicBool,
}

impl Folder {
    /// One that the copy did not make.
    pub fn outer(file: File, path: &Path) -> io::Result<Arc<Self>> {
        let device = Status::of(&file)?.device;
        Ok(Arc::new(Self {
            file: Held::new(file),
            device,
            parent: None,
            name: path.into(),
            anchored: true.into(),
        }))
    }

    /// Makes `name` in this folder, unless it is there, and opens it.
    pub fn make(self: &Arc<Self>, name: &OsStr) -> Result<Arc<Self>> {
        match rustix::fs::mkdirat(&*self.file, name, Mode::RWXU) {
            Ok(()) | Err(rustix::io::Errno::EXIST) => {}
            Err(error) => return Err(io::Error::from(error)).context("cannot make it"),
        }
        let status = Status::at(&self.file, name)?;
        ensure!(
            status.kind() == FileType::Directory,
            "a file or a link is there, and a folder cannot replace it"
        );
        let file = Held::new(open_in(&self.file, name)?);
        let mode = Mode::from_raw_mode(status.mode);
        if !mode.contains(Mode::RWXU) {
            // An earlier copy may have left it read-only. If it is not ours to change, writing in it says so.
            let _ = rustix::fs::fchmod(&*file, mode | Mode::RWXU);
        }
        // Even if it was there, the run that made it may have been killed before it synced.
        let anchored = false.into();
        Ok(Arc::new(Self {
            file,
            device: status.device,
            parent: Some(Arc::clone(self)),
            name: name.into(),
            anchored,
        }))
    }

    pub fn path(&self) -> PathBuf {
        self.parent.as_ref().map_or_else(|| self.name.clone(), |parent| parent.path().join(&self.name))
    }

    /// The folders to sync so that a name in this one outlasts a crash.
    pub fn to_sync(&self) -> impl Iterator<Item = &Self> {
        std::iter::successors(Some(self), |it| it.parent.as_deref().filter(|_| !it.anchored.load(Relaxed)))
    }

    /// Records that all of [`to_sync`](Self::to_sync) were synced.
    pub fn anchor(&self) {
        if !self.anchored.swap(true, Relaxed)
            && let Some(parent) = &self.parent
        {
            parent.anchor();
        }
    }
}
