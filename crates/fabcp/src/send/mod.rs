//! The side that has the sources. It removes one only when the receiver has said that its copy is durable.
//!
//! This file has what both versions of the protocol do with a source.

mod hard_links;
mod rounds;
mod version1;
mod walk;

use std::fs::File;

use anyhow::{Context, Result, anyhow, bail, ensure};
use rustix::fs::{AtFlags, FileType};

use self::hard_links::HardLinks;
use self::walk::Source;
pub use self::walk::{Item, Walk};
use crate::connection::Connection;
use crate::contents::Outgoing;
use crate::place::open_in;
use crate::report::{Report, describe};
use crate::status::Status;
use crate::wire::{Answer, Step};

/// How many bytes are sent between looks for a `Stop`.
const UNHEEDED: u64 = 16 << 20;

pub fn run(connection: &mut Connection, walk: &mut Walk<'_>, report: &mut Report) -> Result<()> {
    let version = connection.version;
    let remove_source = walk.flags.remove_source;
    let mut sender =
        Sender { connection, report, remove_source, hard_links: HardLinks::default(), unheeded: 0 };
    if version == 1 { version1::run(&mut sender, walk) } else { rounds::run(&mut sender, walk) }
}

/// The errors of its calls end the connection. Any other is a trouble, and the copy goes on.
struct Sender<'a> {
    connection: &'a mut Connection,
    report: &'a mut Report,
    remove_source: bool,
    hard_links: HardLinks,
    /// The bytes sent since the last look for a `Stop`.
    unheeded: u64,
}

impl Sender<'_> {
    fn trouble(&mut self, source: &Source, error: &anyhow::Error) -> Result<()> {
        let text = describe(&source.path(), error);
        source.keep();
        self.report.trouble(&text);
        self.connection.send(&Step::Trouble(text))
    }

    /// What to tell the user, if the copy of this file splits a hard link.
    fn split_link(&mut self, source: &Source) -> Option<String> {
        let first = self.hard_links.meet(source)?;
        Some(describe(
            &source.path(),
            &anyhow!("it is a hard link to {first:?}, and their copies are separate files"),
        ))
    }

    /// Sends the contents that follow `File`, and what ends them. Returns whether that was `Checksum`.
    fn contents(&mut self, source: &Source, file: &File, status: Status) -> Result<bool> {
        self.report.begin(|| source.path(), status.size);
        let mut outgoing = Outgoing::new(file, status.size, self.connection);
        while !self.report.stopped
            && let count @ 1.. = outgoing.send_next(self.connection)?
        {
            self.report.advance(count);
            self.heed_stop(count)?;
        }
        let checksum = outgoing.end(self.connection)?.context("cannot read it").and_then(|checksum| {
            let unchanged = Status::of(file)? == status;
            checksum.filter(|_| unchanged).context("it changed while it was being copied")
        });
        match checksum {
            _ if self.report.stopped => self.connection.send(&Step::Cancel)?,
            Ok(checksum) => return self.connection.send(&Step::Checksum(checksum)).map(|()| true),
            Err(error) => self.trouble(source, &error)?,
        }
        Ok(false)
    }

    fn heed_stop(&mut self, sent: u64) -> Result<()> {
        self.unheeded = self.unheeded.saturating_add(sent);
        if self.connection.version == 1 || self.unheeded < UNHEEDED {
            return Ok(());
        }
        self.unheeded = 0;
        match self.connection.receive_if_any()? {
            None => {}
            Some(Answer::Stop(why)) => self.report.stop(why),
            Some(_) => bail!("the peer answered out of turn"),
        }
        Ok(())
    }

    /// The copy of `source`, as it was with `status`, is durable.
    fn copied(&mut self, source: &Source, status: Status) -> Result<()> {
        if status.kind() != FileType::Directory {
            self.report.tally.copied += 1;
        }
        match self.remove(source, status) {
            Ok(()) => Ok(()),
            Err(error) => self.trouble(source, &error.context("it was copied, but not removed")),
        }
    }

    fn remove(&mut self, source: &Source, status: Status) -> Result<()> {
        let Some(folder) = source.folder().filter(|_| self.remove_source && !source.occupied.get()) else {
            return Ok(());
        };
        if status.kind() == FileType::Directory {
            return Ok(rustix::fs::unlinkat(folder, source.name(), AtFlags::REMOVEDIR)?);
        }
        let unchanged = if status.kind() == FileType::Symlink {
            // A link cannot be written to, only replaced.
            let now = Status::at(folder, source.name())?;
            (now.inode, now.mode, now.modified) == (status.inode, status.mode, status.modified)
        } else {
            // Opening a file makes a network file system look at it afresh.
            self.hard_links.is_unchanged(status, Status::of(&open_in(folder, source.name())?)?)
        };
        ensure!(unchanged, "it has changed or been replaced since it was read");
        rustix::fs::unlinkat(folder, source.name(), AtFlags::empty())?;
        self.hard_links.removed(status);
        Ok(())
    }
}
