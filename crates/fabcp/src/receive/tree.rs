//! Where each entry goes. It trusts no name that the sender gives, and follows no link.

use std::collections::HashSet;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use rustix::fs::FileType;

use super::attributes::Attributes;
use super::batch::{Job, Spot, Work};
use super::folder::Folder;
use super::marker::Marker;
use crate::args::Flags;
use crate::place::{Seat, Target, check_apart};
use crate::status::Status;
use crate::wire::{DEEPEST, Entry, Origin};

pub const OUT_OF_TURN: &str = "the peer sent a step out of turn";

fn is_one_name(name: &[u8]) -> bool {
    name.len() <= 1024 && !name.contains(&b'/') && !matches!(name, b"" | b"." | b"..")
}

/// A folder that the sender has entered, and what it takes when it is left.
struct Level {
    folder: Arc<Folder>,
    attributes: Option<Attributes>,
}

pub struct Tree {
    /// The destination as a name in its parent, if it has one.
    seat: Option<Spot>,
    /// The destination, if it is a folder already.
    existing: Option<Arc<Folder>>,
    /// The names that may come at the top, unless any may.
    expected: Option<HashSet<OsString>>,
    pub flags: Flags,
    /// `None` for a folder that was not accepted.
    levels: Vec<Option<Level>>,
    marker: Option<Marker>,
}

impl Tree {
    /// `path` is the target as it was typed.
    pub fn new(
        target: Target,
        path: &Path,
        expected: Option<HashSet<OsString>>,
        flags: Flags,
    ) -> Result<Self> {
        let (existing, seat) = match target {
            Target::Into { folder, seat } => (Some(Folder::outer(folder, path)?), seat),
            Target::As(seat) => (None, Some(seat)),
        };
        let spot = |Seat { parent, name }| {
            Folder::outer(parent, path.parent().unwrap_or(path)).map(|folder| Spot { folder, name })
        };
        let seat = seat.map(spot).transpose()?;
        Ok(Self { seat, existing, expected, flags, levels: Vec::new(), marker: None })
    }

    pub fn is_at_top(&self) -> bool {
        self.levels.is_empty()
    }

    /// Where an entry goes, unless its folder was not accepted. An error here is the peer's.
    pub fn locate(&self, entry: &Entry, kind: FileType) -> Result<Option<Spot>> {
        let name = OsStr::from_bytes(&entry.name);
        let is_nameless_top = self.is_at_top() && kind == FileType::Directory && name.is_empty();
        ensure!(
            is_nameless_top || is_one_name(&entry.name),
            "the peer sent {name:?}, which is not a file's name"
        );
        let asked_for = match kind {
            FileType::Symlink => self.flags.links && !self.is_at_top(),
            _ => !self.is_at_top() || self.expected.as_ref().is_none_or(|names| names.contains(name)),
        };
        ensure!(asked_for, "the peer sent something that was not asked for");
        let inside = |folder: &Arc<Folder>| Spot { folder: Arc::clone(folder), name: name.into() };
        Ok(match (self.levels.last(), &self.existing) {
            (Some(level), _) => level.as_ref().map(|level| inside(&level.folder)),
            (None, Some(existing)) => Some(inside(existing)),
            (None, None) => self.seat.clone(),
        })
    }

    /// Goes into a folder, which is not accepted until [`make`](Self::make) succeeds.
    pub fn enter(&mut self) -> Result<()> {
        ensure!(self.levels.len() < DEEPEST, "the peer went more than {DEEPEST} folders deep");
        self.levels.push(None);
        Ok(())
    }

    /// Makes the folder that was just entered. One that was named as a source has an `origin`.
    pub fn make(&mut self, spot: &Spot, entry: &Entry, origin: Option<&Origin>) -> Result<()> {
        let attributes = Some(Attributes::new(entry, FileType::Directory));
        let level = match origin {
            None => Level { folder: spot.folder.make(&spot.name)?, attributes },
            Some(origin) => match self.make_top(spot, origin)? {
                Some(folder) => Level { folder, attributes },
                None => Level { folder: Arc::clone(&spot.folder), attributes: None },
            },
        };
        *self.levels.last_mut().context(OUT_OF_TURN)? = Some(level);
        Ok(())
    }

    /// Makes nothing for a source without a name, whose contents go straight into the destination.
    fn make_top(&mut self, spot: &Spot, origin: &Origin) -> Result<Option<Arc<Folder>>> {
        if let Some(seat) = &self.seat {
            let marker = Marker::new(&seat.folder, &seat.name, origin.identity);
            let resumes = marker.marks(&seat.name);
            if resumes || self.existing.is_none() {
                check_apart(&seat.folder.file, &seat.name, &origin.lineage)?;
                let folder =
                    if resumes { seat.folder.make(&seat.name)? } else { marker.make_folder(&seat.name)? };
                self.marker = Some(marker);
                return Ok(Some(folder));
            }
        }
        check_apart(&spot.folder.file, &spot.name, &origin.lineage)?;
        (!spot.name.is_empty()).then(|| spot.folder.make(&spot.name)).transpose()
    }

    /// What is left to do for the folder, if it was accepted.
    pub fn leave(&mut self) -> Result<Option<Job>> {
        let level = self.levels.pop().context(OUT_OF_TURN)?;
        Ok(level.map(|Level { folder, attributes }| Job {
            spot: Spot { folder, name: OsString::new() },
            work: Work::Leave(attributes),
        }))
    }

    /// A source is removed only on the strength of bytes that were checked, so a move skips nothing.
    pub fn skips_unchanged(&self) -> bool {
        self.flags.skip_unchanged && !self.flags.remove_source
    }

    /// From here on, the same command is a new copy.
    pub fn finish(&mut self) -> Result<()> {
        self.marker.take().map_or(Ok(()), |it| it.remove()).context("cannot mark the copy as finished")
    }
}

/// What is at `spot`, if anything. It fails if that is not to be replaced by a file or a link, as `kind` says.
pub fn replaced(spot: &Spot, kind: FileType) -> Result<Option<Status>> {
    let Ok(status) = Status::at(&spot.folder.file, &spot.name) else { return Ok(None) };
    match status.kind() {
        there if there == kind || there == FileType::RegularFile => Ok(Some(status)),
        FileType::Directory => bail!("a folder is there, and a file cannot replace it"),
        _ => bail!("a link or a special file is there, and only a plain file is replaced"),
    }
}
