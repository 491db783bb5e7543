//! The sources, one entry at a time: depth first, in the order of their names, and following no link in a folder.

use std::cell::Cell;
use std::collections::HashSet;
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use anyhow::{Result, bail, ensure};
use rustix::fs::FileType;

use crate::args::Flags;
use crate::descriptors::Held;
use crate::place::{Base, identity, last_name, lineage, open_in};
use crate::report::describe;
use crate::status::Status;
use crate::wire::{DEEPEST, Entry, Origin};

const SPECIAL: &str = "it is a special file, and only files and folders are copied";
const LINK: &str = "it is a link, and only files and folders are copied without --links";

enum Location {
    /// On the command line. `folder` is where to remove it from, if it is to be removed.
    Named {
        path: PathBuf,
        folder: Option<Held>,
    },
    Inside {
        parent: Rc<Source>,
        name: OsString,
    },
}

/// Something to copy.
pub struct Source {
    location: Location,
    /// A folder is open from the start, and so is anything that was named.
    file: Option<Held>,
    pub status: Status,
    /// Whether something in this folder stays where it is.
    pub occupied: Cell<bool>,
}

impl Source {
    pub fn path(&self) -> PathBuf {
        match &self.location {
            Location::Named { path, .. } => path.clone(),
            Location::Inside { parent, name } => parent.path().join(name),
        }
    }

    pub fn name(&self) -> &OsStr {
        match &self.location {
            Location::Named { path, .. } => last_name(path).unwrap_or_default(),
            Location::Inside { name, .. } => name,
        }
    }

    pub fn folder(&self) -> Option<&File> {
        match &self.location {
            Location::Named { folder, .. } => folder.as_deref(),
            Location::Inside { parent, .. } => parent.file.as_deref(),
        }
    }

    pub fn entry(&self, status: &Status) -> Entry {
        Entry { name: self.name().as_bytes().into(), mode: status.mode, modified: status.modified }
    }

    /// Opens a file. It may have changed since it was found, so this gives its status now.
    pub fn open(&self) -> Result<(File, Status)> {
        let file = match (&self.file, self.folder()) {
            (Some(file), _) => file.try_clone()?,
            (None, Some(folder)) => open_in(folder, self.name())?,
            (None, None) => bail!("it is in no folder"),
        };
        let status = Status::of(&file)?;
        ensure!(status.kind() == FileType::RegularFile, "it is no longer a plain file");
        Ok((file, status))
    }

    /// Records that it will not be removed, and so neither will the folders above it.
    pub fn keep(&self) {
        self.occupied.set(true);
        if let Location::Inside { parent, .. } = &self.location {
            parent.keep();
        }
    }
}

pub enum Item {
    /// A folder, with its origin if it was named. What is in it follows, and then `Leave`.
    Enter(Rc<Source>, Option<Origin>),
    Leave(Rc<Source>),
    File(Source),
    /// With its target.
    Link(Source, Vec<u8>),
    /// Why something cannot be copied.
    LeftOut(String),
}

impl Item {
    /// Whether it counts as a file in the [`Tally`](crate::report::Tally).
    pub fn counts(&self) -> bool {
        !matches!(self, Self::Enter(..) | Self::Leave(_))
    }

    pub fn source(&self) -> Option<&Source> {
        match self {
            Self::Enter(source, _) | Self::Leave(source) => Some(source),
            Self::File(source) | Self::Link(source, _) => Some(source),
            Self::LeftOut(_) => None,
        }
    }
}

fn names_in(folder: &File) -> io::Result<Vec<OsString>> {
    let name = |entry: rustix::fs::DirEntry| OsStr::from_bytes(entry.file_name().to_bytes()).to_owned();
    let mut names =
        rustix::fs::Dir::read_from(folder)?.map(|entry| entry.map(name)).collect::<Result<Vec<_>, _>>()?;
    names.retain(|name| name != "." && name != "..");
    names.sort();
    Ok(names)
}

pub struct Walk<'a> {
    base: &'a Base,
    paths: std::slice::Iter<'a, PathBuf>,
    pub flags: Flags,
    /// The names that the sources so far take at the destination.
    taken: HashSet<OsString>,
    /// The folders that were entered and not left, with the names that are still to come in each.
    open: Vec<(Rc<Source>, std::vec::IntoIter<OsString>)>,
}

impl<'a> Walk<'a> {
    pub fn new(base: &'a Base, paths: &'a [PathBuf], flags: Flags) -> Self {
        Self { base, paths: paths.iter(), flags, taken: HashSet::new(), open: Vec::new() }
    }

    fn named(&mut self, path: &Path) -> Result<Item> {
        self.base.check(path)?;
        let file = self.base.open(path)?;
        // A folder without a name, such as `.`, brings the names that are in it.
        let brings = last_name(path).map_or_else(|| names_in(&file), |name| Ok(vec![name.to_owned()]))?;
        if let Some(taken) = brings.iter().find(|each| self.taken.contains(*each)) {
            bail!("an earlier source has the same name, {taken:?}, and would be overwritten");
        }
        self.taken.extend(brings);
        let location = Location::Named { path: path.into(), folder: self.folder_of(path)? };
        let status = Status::of(&file)?;
        match status.kind() {
            FileType::RegularFile => Ok(Item::File(Source {
                location,
                file: Some(Held::new(file)),
                status,
                occupied: false.into(),
            })),
            FileType::Directory => {
                let origin = Origin { lineage: lineage(&file), identity: identity(&file)? };
                Ok(Item::Enter(self.enter(location, file)?, Some(origin)))
            }
            _ => bail!(SPECIAL),
        }
    }

    /// The folder to remove a named source from.
    fn folder_of(&self, path: &Path) -> Result<Option<Held>> {
        let Some((name, parent)) = last_name(path).zip(path.parent()).filter(|_| self.flags.remove_source)
        else {
            return Ok(None);
        };
        let folder = self.base.folder(parent)?;
        ensure!(
            Status::at(&folder, name)?.kind() != FileType::Symlink,
            "it is a link, which --remove-source does not follow"
        );
        Ok(Some(Held::new(folder)))
    }

    fn inside(&mut self, parent: &Rc<Source>, name: &OsStr) -> Result<Item> {
        let Some(folder) = parent.file.as_deref() else { bail!("its folder is not open") };
        // Opening a device can have effects of its own, so it is looked at first.
        let status = Status::at(folder, name)?;
        let location = Location::Inside { parent: Rc::clone(parent), name: name.into() };
        let unopened = |location| Source { location, file: None, status, occupied: false.into() };
        match status.kind() {
            FileType::RegularFile => Ok(Item::File(unopened(location))),
            FileType::Directory => Ok(Item::Enter(self.enter(location, open_in(folder, name)?)?, None)),
            FileType::Symlink => {
                ensure!(self.flags.links, LINK);
                let target = rustix::fs::readlinkat(folder, name, Vec::new())?;
                Ok(Item::Link(unopened(location), target.into_bytes()))
            }
            _ => bail!(SPECIAL),
        }
    }

    fn enter(&mut self, location: Location, file: File) -> Result<Rc<Source>> {
        ensure!(self.flags.recursive, "it is a folder; -r copies it");
        ensure!(self.open.len() < DEEPEST, "it is more than {DEEPEST} folders deep");
        let status = Status::of(&file)?;
        let names = names_in(&file)?;
        let source =
            Rc::new(Source { location, file: Some(Held::new(file)), status, occupied: false.into() });
        self.open.push((Rc::clone(&source), names.into_iter()));
        Ok(source)
    }
}

impl Iterator for Walk<'_> {
    type Item = Item;

    fn next(&mut self) -> Option<Item> {
        let Some((folder, names)) = self.open.last_mut() else {
            let path = self.paths.next()?;
            return Some(self.named(path).unwrap_or_else(|error| Item::LeftOut(describe(path, &error))));
        };
        let folder = Rc::clone(folder);
        let Some(name) = names.next() else {
            self.open.pop();
            return Some(Item::Leave(folder));
        };
        Some(self.inside(&folder, &name).unwrap_or_else(|error| {
            folder.keep();
            Item::LeftOut(describe(&folder.path().join(name), &error))
        }))
    }
}
