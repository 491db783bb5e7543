//! The side that has the sources.

use std::ffi::{OsStr, OsString};
use std::fs::{File, Metadata};
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use ferrofab_services::stream::Stream;
use rustix::fs::{AtFlags, FileType};
use twox_hash::XxHash3_128;

use crate::args::Flags;
use crate::place::{Base, kind_in, last_name, lineage, open_in};
use crate::report::Report;
use crate::wire::{self, DEEPEST, Entry, LOST, Reply, Step};

const NOT_PLAIN: &str = "it is a link or a special file, and only files and folders are copied";

/// Something to copy, already open.
struct Source<'a> {
    file: File,
    metadata: Metadata,
    path: &'a Path,
    name: &'a OsStr,
    /// The folder to remove it from afterwards.
    remove_from: Option<&'a File>,
}

/// What any change to a file changes.
fn version(it: &Metadata) -> impl PartialEq + use<> {
    (it.dev(), it.ino(), it.len(), it.mtime(), it.mtime_nsec(), it.ctime(), it.ctime_nsec())
}

fn names_in(folder: &File) -> io::Result<Vec<OsString>> {
    let name = |entry: rustix::fs::DirEntry| OsStr::from_bytes(entry.file_name().to_bytes()).to_owned();
    let mut names =
        rustix::fs::Dir::read_from(folder)?.map(|entry| entry.map(name)).collect::<Result<Vec<_>, _>>()?;
    names.retain(|name| name != "." && name != "..");
    names.sort();
    Ok(names)
}

impl Source<'_> {
    fn entry(&self) -> Entry {
        let modified = (self.metadata.mtime(), self.metadata.mtime_nsec() as u32);
        Entry { name: self.name.as_bytes().into(), mode: self.metadata.mode(), modified }
    }

    fn remove(&self) -> Result<()> {
        let Some(folder) = self.remove_from else { return Ok(()) };
        let is_folder = self.metadata.is_dir();
        let same = is_folder || version(&open_in(folder, self.name)?.metadata()?) == version(&self.metadata);
        ensure!(same, "it has changed or been replaced since it was read");
        Ok(rustix::fs::unlinkat(
            folder,
            self.name,
            if is_folder { AtFlags::REMOVEDIR } else { AtFlags::empty() },
        )?)
    }
}

/// The errors of its calls end the connection. Any other is a trouble, and the copy goes on.
pub struct Sender<'a> {
    pub stream: &'a mut Stream,
    pub report: &'a mut Report,
    pub flags: Flags,
}

impl Sender<'_> {
    pub fn run(mut self, base: &Base, sources: &[PathBuf]) -> Result<()> {
        let mut names = std::collections::HashSet::new();
        for path in sources {
            let name = last_name(path);
            let opened = base.check(path).and_then(|()| {
                let file = base.open(path)?;
                // A folder without a name, such as `.`, brings the names that are in it.
                let brings = name.map_or_else(|| names_in(&file), |name| Ok(vec![name.to_owned()]))?;
                if let Some(taken) = brings.iter().find(|each| names.contains(*each)) {
                    bail!("an earlier source has the same name, {taken:?}, and would be overwritten");
                }
                names.extend(brings);
                Ok((file, self.parent_of(base, path)?))
            });
            match opened {
                Ok((file, parent)) => {
                    self.entry(file, (path, name.unwrap_or_default()), parent.as_ref(), 0)?
                }
                Err(error) => self.trouble(path, error)?,
            }
        }
        wire::send(self.stream, &Step::Done)
    }

    /// The folder to remove a named source from.
    fn parent_of(&self, base: &Base, path: &Path) -> Result<Option<File>> {
        let Some((name, parent)) = last_name(path).zip(path.parent()).filter(|_| self.flags.remove_source)
        else {
            return Ok(None);
        };
        let folder = base.folder(parent)?;
        ensure!(
            kind_in(&folder, name)? != FileType::Symlink,
            "it is a link, which --remove-source does not follow"
        );
        Ok(Some(folder))
    }

    fn trouble(&mut self, path: &Path, error: anyhow::Error) -> Result<()> {
        let text = format!("{path:?}: {error:#}");
        self.report.trouble(&text);
        wire::send(self.stream, &Step::Trouble(text))
    }

    /// Returns whether the receiver agrees.
    fn ask(&mut self, step: &Step) -> Result<bool> {
        wire::send(self.stream, step).map_err(|error| self.explain(error))?;
        Ok(wire::receive::<Reply>(self.stream)?.map_err(|why| self.report.trouble(why)).is_ok())
    }

    /// A receiver that cannot write says why, and closes without reading the rest.
    fn explain(&mut self, error: anyhow::Error) -> anyhow::Error {
        match wire::receive::<Reply>(self.stream) {
            Ok(Err(why)) => anyhow!(why),
            _ => error,
        }
    }

    fn entry(
        &mut self,
        file: File,
        (path, name): (&Path, &OsStr),
        remove_from: Option<&File>,
        depth: usize,
    ) -> Result<()> {
        let checked = file.metadata().map_err(Into::into).and_then(|metadata| {
            ensure!(metadata.is_file() || metadata.is_dir(), NOT_PLAIN);
            ensure!(metadata.is_file() || self.flags.recursive, "it is a folder; -r copies it");
            ensure!(metadata.is_file() || depth < DEEPEST, "it is more than {DEEPEST} folders deep");
            Ok((if metadata.is_dir() { Some(names_in(&file)?) } else { None }, metadata))
        });
        let (names, metadata) = match checked {
            Ok(found) => found,
            Err(error) => return self.trouble(path, error),
        };
        let (source, before) = (Source { file, metadata, path, name, remove_from }, self.report.troubles);
        match names {
            Some(names) => self.folder(&source, &names, depth)?,
            None => self.file(&source)?,
        }
        match (self.report.troubles == before).then(|| source.remove()) {
            Some(Err(error)) => self.trouble(path, error.context("it was copied, but not removed")),
            _ => Ok(()),
        }
    }

    fn folder(&mut self, source: &Source<'_>, names: &[OsString], depth: usize) -> Result<()> {
        let lineage = if depth == 0 { lineage(&source.file) } else { Vec::new() };
        if !self.ask(&Step::Folder(source.entry(), lineage))? {
            return Ok(());
        }
        let remove_from = self.flags.remove_source.then_some(&source.file);
        for name in names {
            // Opening a device can have effects of its own, so it is looked at first.
            let opened = kind_in(&source.file, name).map_err(Into::into).and_then(|kind| {
                ensure!(matches!(kind, FileType::RegularFile | FileType::Directory), NOT_PLAIN);
                Ok(open_in(&source.file, name)?)
            });
            match opened {
                Ok(file) => self.entry(file, (&source.path.join(name), name), remove_from, depth + 1)?,
                Err(error) => self.trouble(&source.path.join(name), error)?,
            }
        }
        self.ask(&Step::Leave).map(drop)
    }

    fn file(&mut self, source: &Source<'_>) -> Result<()> {
        let size = source.metadata.len();
        if !self.ask(&Step::File(source.entry(), size))? {
            return Ok(());
        }
        self.report.begin(source.path, size);
        let (mut rest, mut checksum, mut failure) = ((&source.file).take(size), XxHash3_128::new(), None);
        // The disk fills one registered buffer while the earlier ones travel.
        let mut fill = |room: &mut [u8]| {
            let (length, room) = room.split_first_chunk_mut().ok_or(io::ErrorKind::WriteZero)?;
            let count = rest.read(room).map_err(|error| failure = Some(error)).unwrap_or(0);
            checksum.write(&room[..count]);
            *length = (count as u32).to_le_bytes();
            Ok(length.len() + count)
        };
        while let count @ 1.. =
            self.stream.write_with(&mut fill).context(LOST).map_err(|error| self.explain(error))? - 4
        {
            self.report.advance(count);
        }
        let whole = failure.map_or(Ok(()), Err).context("cannot read it").and_then(|()| {
            // Files such as those in /proc have other contents than their size says.
            let ended = rest.limit() == 0 && (&source.file).read(&mut [0])? == 0;
            ensure!(
                ended && version(&source.file.metadata()?) == version(&source.metadata),
                "it changed while it was being copied"
            );
            Ok(())
        });
        match whole {
            Ok(()) => self.ask(&Step::Checksum(checksum.finish_128())).map(drop),
            Err(error) => self.trouble(source.path, error),
        }
    }
}
