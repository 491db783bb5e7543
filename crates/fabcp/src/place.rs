//! Opening paths: anywhere on the client, and only under the root on the server.
//!
//! A path that a person typed is opened here. From there on, each name is one component in a folder that is
//! already open, and no link is followed.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path};
use std::time::UNIX_EPOCH;

use anyhow::{Context, Result, bail, ensure};
use cap_std::fs::{Dir, OpenOptions, OpenOptionsExt};
use rustix::fs::{Mode, OFlags};
use twox_hash::XxHash3_64;

/// Without this, opening a pipe would wait for its other end.
const AT_ONCE: OFlags = OFlags::NONBLOCK.union(OFlags::NOCTTY).union(OFlags::CLOEXEC);

pub enum Base {
    Anywhere,
    Root(Dir),
}

/// Opens a file or a folder for reading.
pub fn open_in(folder: &File, name: &OsStr) -> io::Result<File> {
    Ok(rustix::fs::openat(folder, name, AT_ONCE | OFlags::NOFOLLOW, Mode::empty())?.into())
}

fn or_here(path: &Path) -> &Path {
    if path.as_os_str().is_empty() { ".".as_ref() } else { path }
}

/// The last component, unless the path ends in `.` or `..` or has none.
pub fn last_name(path: &Path) -> Option<&OsStr> {
    let last = path.as_os_str().as_bytes().rsplit(|byte| *byte == b'/').find(|part| !part.is_empty());
    path.file_name().filter(|name| Some(name.as_bytes()) == last)
}

/// Where the top of a copy goes.
pub enum Target {
    /// Into a folder, under its own name.
    Into {
        folder: File,
        /// Where that folder is, if an interrupted run of the same command could have made it.
        seat: Option<Seat>,
    },
    As(Seat),
}

/// A name in an open folder.
pub struct Seat {
    pub parent: File,
    pub name: OsString,
}

impl Base {
    pub fn check(&self, path: &Path) -> Result<()> {
        let outward = path.components().any(|part| matches!(part, Component::RootDir | Component::ParentDir));
        ensure!(
            matches!(self, Self::Anywhere) || !outward,
            "{path:?}: a path on the server is relative to its root, with no `..`"
        );
        Ok(())
    }

    fn open_with(&self, path: &Path, flags: OFlags) -> io::Result<File> {
        match self {
            Self::Anywhere => Ok(rustix::fs::open(or_here(path), flags, Mode::empty())?.into()),
            Self::Root(root) => Ok(root
                .open_with(or_here(path), OpenOptions::new().read(true).custom_flags(flags.bits() as i32))?
                .into_std()),
        }
    }

    pub fn open(&self, path: &Path) -> io::Result<File> {
        self.open_with(path, AT_ONCE)
    }

    pub fn folder(&self, path: &Path) -> io::Result<File> {
        self.open_with(path, AT_ONCE | OFlags::DIRECTORY)
    }

    fn make_folder(&self, path: &Path, parents: bool) -> Result<File> {
        match self {
            _ if !parents => Ok(()),
            Self::Anywhere => std::fs::create_dir_all(or_here(path)),
            Self::Root(root) => root.create_dir_all(or_here(path)),
        }
        .with_context(|| format!("cannot make the folder {path:?}"))?;
        if parents {
            // A source may be removed on the strength of this copy, so the way to it must outlast a crash too.
            path.ancestors()
                .skip(1)
                .filter_map(|above| self.folder(above).ok())
                .try_for_each(|above| sync_folder(&above))?;
        }
        match self.folder(path) {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                bail!("there is no folder {path:?}; --parents makes it")
            }
            opened => opened.with_context(|| format!("cannot open the folder {path:?}")),
        }
    }

    /// As `cp` has it: into `path` if that is a folder, ends in a slash or takes `many`, and otherwise as `path`.
    pub fn target(&self, path: &Path, many: bool, parents: bool) -> Result<Target> {
        self.check(path)?;
        let name = last_name(path).filter(|_| !many && !path.as_os_str().as_bytes().ends_with(b"/"));
        match (self.folder(path), name.zip(path.parent())) {
            (Ok(folder), named) => {
                let seat = named.and_then(|(name, parent)| {
                    Some(Seat { parent: self.folder(parent).ok()?, name: name.into() })
                });
                Ok(Target::Into { folder, seat })
            }
            (Err(error), _) if !matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {
                Err(error).with_context(|| format!("cannot open {path:?}"))
            }
            (_, Some((name, parent))) => {
                Ok(Target::As(Seat { parent: self.make_folder(parent, parents)?, name: name.into() }))
            }
            (_, None) => Ok(Target::Into { folder: self.make_folder(path, parents)?, seat: None }),
        }
    }
}

/// Numbers for `folder` and those above it, which are the same for every process of this host, and on no other.
pub fn lineage(folder: &File) -> Vec<u64> {
    let Ok(host) = std::fs::read("/proc/sys/kernel/random/boot_id") else { return Vec::new() };
    let number = |it: &File| {
        let it = it.metadata().ok()?;
        Some(XxHash3_64::oneshot(&[&host[..], &it.dev().to_le_bytes(), &it.ino().to_le_bytes()].concat()))
    };
    let above = |it: &File| {
        rustix::fs::openat(it, "..", OFlags::PATH | OFlags::CLOEXEC, Mode::empty()).ok().map(File::from)
    };
    let mut numbers = Vec::new();
    for each in std::iter::successors(folder.try_clone().ok(), above).map_while(|it| number(&it)) {
        // The top is its own parent.
        if numbers.last() == Some(&each) {
            break;
        }
        numbers.push(each);
    }
    numbers
}

/// A number for a folder that outlasts a reboot, and is the same on every host that mounts it.
pub fn identity(folder: &File) -> io::Result<u64> {
    let metadata = folder.metadata()?;
    // The number of an inode is soon used again, so its birth counts too, where that is recorded.
    let born = metadata.created().ok().and_then(|time| time.duration_since(UNIX_EPOCH).ok());
    let born = born.unwrap_or_default().as_nanos();
    Ok(XxHash3_64::oneshot(&[&metadata.ino().to_le_bytes()[..], &born.to_le_bytes()].concat()))
}

/// Fails if the folder with the lineage `source`, copied into `parent` as `name`, would be written while it is read.
pub fn check_apart(parent: &File, name: &OsStr, source: &[u64]) -> Result<()> {
    let own = lineage(parent);
    let copy = if name.is_empty() {
        own.clone()
    } else {
        open_folder_in(parent, name).as_ref().map(lineage).unwrap_or_default()
    };
    let within = |inner: &[u64], outer: &[u64]| outer.first().is_some_and(|folder| inner.contains(folder));
    ensure!(!within(&own, source) && !within(source, &copy), "the source and its copy would overlap");
    Ok(())
}

/// Opens it only to tell which it is, which needs no permission.
pub fn open_folder_in(folder: &File, name: &OsStr) -> Option<File> {
    let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    rustix::fs::openat(folder, name, flags, Mode::empty()).ok().map(File::from)
}

/// Some file systems cannot sync a folder, and have nothing more to offer.
pub fn sync_folder(folder: &File) -> io::Result<()> {
    folder
        .sync_all()
        .or_else(|error| if error.kind() == ErrorKind::InvalidInput { Ok(()) } else { Err(error) })
}
