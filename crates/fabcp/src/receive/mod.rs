//! The side that has the destination. A file gets its name only once it is whole and durable.
//!
//! This file has what both versions of the protocol do with an entry.

mod attributes;
mod batch;
mod committer;
mod folder;
mod marker;
mod rounds;
mod staging;
mod sync;
mod tree;
mod version1;

use anyhow::{Context, Result};
use rustix::fs::FileType;

use self::attributes::Attributes;
use self::batch::{Outcome, Spot, Work};
use self::committer::Committer;
use self::staging::Staged;
pub use self::tree::Tree;
use crate::connection::{Connection, LOST};
use crate::contents::Incoming;
use crate::report::Report;
use crate::wire::Entry;

pub fn run(connection: &mut Connection, tree: Tree, report: &mut Report) -> Result<()> {
    let version = connection.version;
    let mut receiver = Receiver { connection, report, tree, committer: Committer::start()? };
    let result = if version == 1 { version1::run(&mut receiver) } else { rounds::run(&mut receiver) };
    count(receiver.report, &receiver.committer.end());
    result
}

/// The errors of its calls end the connection. Any other is a trouble, and the copy goes on.
struct Receiver<'a> {
    connection: &'a mut Connection,
    report: &'a mut Report,
    tree: Tree,
    committer: Committer,
}

fn count(report: &mut Report, outcomes: &[Outcome]) {
    report.tally.copied += outcomes.iter().filter(|it| !it.is_folder && it.failure.is_none()).count() as u64;
}

fn stage(spot: &Spot) -> Result<Staged> {
    Staged::new(&spot.folder, &spot.name).context("cannot create it")
}

/// What is left to do for a file whose contents and checksum have arrived.
fn seal(staged: Staged, incoming: &Incoming, checksum: u128, entry: &Entry) -> Work {
    let attributes = Attributes::new(entry, FileType::RegularFile);
    match incoming.check(checksum).and_then(|()| attributes.set(&staged.file)) {
        Ok(()) => Work::File(staged),
        Err(error) => Work::Failed(error),
    }
}

impl Receiver<'_> {
    /// The outcomes of the next batch.
    fn wait(&mut self) -> Result<Vec<Outcome>> {
        let outcomes = self.committer.wait(|| self.connection.stream.check().context(LOST))?;
        count(self.report, &outcomes);
        Ok(outcomes)
    }

    /// Ends the copy. It stays unfinished if it stopped, or if it is a move that left something behind: a second
    /// run that nested would split the only copy in two.
    fn finish(&mut self) {
        let unfinished = self.report.stopped || (self.tree.flags.remove_source && self.report.troubles > 0);
        if !unfinished && let Err(error) = self.tree.finish() {
            self.report.trouble(format_args!("{error:#}"));
        }
    }
}
