//! The side that has the destination. It trusts no name that the sender gives.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{BufRead, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use ferrofab_services::stream::Stream;
use rustix::fs::{FileType, Mode, Timespec, Timestamps, UTIME_OMIT};
use twox_hash::XxHash3_128;

use crate::place::{Target, kind_in, open_in, sync_folder};
use crate::report::Report;
use crate::staging::Staged;
use crate::wire::{self, DEEPEST, Entry, LOST, Reply, Step};

/// A peer cannot make a program run as this side's user or group.
const FILE_MODE: u32 = 0o1777;
const FOLDER_MODE: u32 = 0o3777;

fn stamp(file: &File, entry: &Entry, mask: u32) -> Result<()> {
    let (tv_sec, nanoseconds) = entry.modified;
    let last_modification = Timespec { tv_sec, tv_nsec: nanoseconds.min(999_999_999).into() };
    rustix::fs::fchmod(file, Mode::from_raw_mode(entry.mode & mask)).context("cannot set its mode")?;
    let times = Timestamps { last_access: Timespec { tv_sec: 0, tv_nsec: UTIME_OMIT }, last_modification };
    rustix::fs::futimens(file, &times).context("cannot set its time")
}

fn is_one_name(name: &[u8]) -> bool {
    name.len() <= 1024 && !name.contains(&b'/') && !matches!(name, b"" | b"." | b"..")
}

fn make_folder(parent: &File, name: &OsStr) -> Result<File> {
    match rustix::fs::mkdirat(parent, name, Mode::RWXU) {
        Err(rustix::io::Errno::EXIST) => {}
        made => made.map_err(Into::into).and_then(|()| sync_folder(parent)).context("cannot make it")?,
    }
    ensure!(
        kind_in(parent, name)? == FileType::Directory,
        "a file or a link is there, and a folder cannot replace it"
    );
    let folder = open_in(parent, name)?;
    // An earlier copy may have left it read-only. If it is not ours to change, writing in it says so.
    let _ = rustix::fs::fchmod(&folder, Mode::from_raw_mode(folder.metadata()?.mode()) | Mode::RWXU);
    Ok(folder)
}

/// The errors of its calls end the connection. Any other is a trouble, and the copy goes on.
pub struct Receiver<'a> {
    pub stream: &'a mut Stream,
    pub report: &'a mut Report,
}

impl Receiver<'_> {
    /// `expected` says whether a name may come at the top, and `path` is the target as it was typed.
    pub fn run(mut self, target: &Target, path: &Path, expected: impl Fn(&OsStr) -> bool) -> Result<()> {
        let above = if target.name.is_some() { path.parent().unwrap_or(path) } else { path };
        loop {
            let mut step = wire::receive(self.stream)?;
            match &mut step {
                Step::Done => return Ok(()),
                Step::Folder(entry, _) | Step::File(entry, _) => {
                    ensure!(
                        expected(OsStr::from_bytes(&entry.name)),
                        "the peer sent something that was not asked for"
                    );
                    target.name.iter().for_each(|name| entry.name = name.as_bytes().into());
                }
                _ => {}
            }
            if let Step::Folder(entry, source) = &step
                && (entry.name.is_empty() || is_one_name(&entry.name))
                && let refusal @ Err(_) = target.check_apart(OsStr::from_bytes(&entry.name), source)
            {
                self.reply(path, refusal)?;
            } else if matches!(&step, Step::Folder(entry, _) if entry.name.is_empty()) {
                self.reply(path, Ok(()))?;
                self.contents(&target.folder, path, 1)?;
                self.reply(path, Ok(()))?;
            } else {
                self.take(step, &target.folder, above, 0)?;
            }
        }
    }

    /// Tells the sender how it went, and gives the value if it went well.
    fn reply<T>(&mut self, path: &Path, outcome: Result<T>) -> Result<Option<T>> {
        let reply: Reply = outcome.as_ref().map(drop).map_err(|error| format!("{path:?}: {error:#}"));
        reply.as_ref().err().inspect(|why| self.report.trouble(why));
        wire::send(self.stream, &reply).map(|()| outcome.ok())
    }

    fn contents(&mut self, folder: &File, path: &Path, depth: usize) -> Result<()> {
        ensure!(depth <= DEEPEST, "the peer went more than {DEEPEST} folders deep");
        loop {
            match wire::receive(self.stream)? {
                Step::Leave => return Ok(()),
                step => self.take(step, folder, path, depth)?,
            }
        }
    }

    fn take(&mut self, step: Step, parent: &File, above: &Path, depth: usize) -> Result<()> {
        let (entry, size) = match step {
            Step::Folder(entry, _) => (entry, None),
            Step::File(entry, size) => (entry, Some(size)),
            Step::Trouble(why) => {
                self.report.trouble(why);
                return Ok(());
            }
            _ => bail!("the peer sent a step out of turn"),
        };
        let name = OsStr::from_bytes(&entry.name);
        ensure!(is_one_name(&entry.name), "the peer sent {name:?}, which is not a file's name");
        let path = &above.join(name);
        let Some(size) = size else {
            let Some(folder) = self.reply(path, make_folder(parent, name))? else { return Ok(()) };
            self.contents(&folder, path, depth + 1)?;
            return self.reply(path, stamp(&folder, &entry, FOLDER_MODE)).map(drop);
        };
        let staged = match kind_in(parent, name) {
            Ok(FileType::RegularFile) | Err(_) => Staged::new(parent).context("cannot create it"),
            Ok(FileType::Directory) => Err(anyhow!("a folder is there, and a file cannot replace it")),
            Ok(_) => Err(anyhow!("a link or a special file is there, and only a plain file is replaced")),
        };
        let Some(staged) = self.reply(path, staged)? else { return Ok(()) };
        let found = self.fill(&staged.file, path, size)?;
        match wire::receive(self.stream)? {
            Step::Checksum(sent) => {
                let placed = (|| {
                    ensure!(found == (size, sent), "the bytes that arrived do not match their checksum");
                    stamp(&staged.file, &entry, FILE_MODE)?;
                    staged.commit(name).context("cannot put it in place")
                })();
                self.reply(path, placed).map(drop)
            }
            abandoned @ Step::Trouble(_) => self.take(abandoned, parent, above, depth),
            _ => bail!("the peer sent no checksum"),
        }
    }

    /// Writes the chunks straight from the buffers that they arrived in. Returns their length and checksum.
    fn fill(&mut self, mut file: &File, path: &Path, size: u64) -> Result<(u64, u128)> {
        self.report.begin(path, size);
        let (mut total, mut checksum) = (0, XxHash3_128::new());
        while let mut left @ 1.. = wire::length(self.stream)? {
            total += left as u64;
            ensure!(total <= size, "the peer sent more than the file's size");
            while left > 0 {
                let bytes = self.stream.fill_buf().context(LOST)?;
                let bytes = &bytes[..left.min(bytes.len())];
                ensure!(!bytes.is_empty(), LOST);
                checksum.write(bytes);
                if let Err(error) = file.write_all(bytes) {
                    // The rest may be huge, so the connection ends here. The sender may have gone already.
                    let why = format!("{path:?}: cannot write it: {error}");
                    let _ = wire::send(self.stream, &Reply::Err(why.clone()));
                    bail!(why);
                }
                let count = bytes.len();
                self.stream.consume(count);
                self.report.advance(count);
                left -= count;
            }
        }
        Ok((total, checksum.finish_128()))
    }
}
