//! Receiving from a peer of version 1, which waits for a reply to every step.

use std::path::Path;

use anyhow::{Context, Result, anyhow, bail};
use rustix::fs::FileType;

use super::batch::Job;
use super::tree::{OUT_OF_TURN, replaced};
use super::{Receiver, seal, stage};
use crate::contents::Incoming;
use crate::report::describe;
use crate::wire::{Entry, Origin, Reply, Step};

pub fn run(receiver: &mut Receiver<'_>) -> Result<()> {
    loop {
        match receiver.connection.receive()? {
            Step::Folder(entry, lineage) => folder(receiver, &entry, lineage)?,
            Step::Leave => {
                let job = receiver.tree.leave()?.context(OUT_OF_TURN)?;
                commit(receiver, job)?;
                // The peer does not wait after `Done`, so this comes before the reply leaves.
                if receiver.tree.is_at_top() {
                    receiver.finish();
                }
            }
            Step::File(entry, size) => file(receiver, &entry, size)?,
            Step::Trouble(why) => receiver.report.trouble(why),
            Step::Done if receiver.tree.is_at_top() => return Ok(()),
            _ => bail!(OUT_OF_TURN),
        }
    }
}

fn agree(receiver: &mut Receiver<'_>) -> Result<()> {
    receiver.connection.send(&Reply::Ok(()))
}

fn refuse(receiver: &mut Receiver<'_>, path: &Path, error: &anyhow::Error) -> Result<()> {
    let why = describe(path, error);
    receiver.report.trouble(&why);
    receiver.connection.send(&Reply::Err(why))
}

fn commit(receiver: &mut Receiver<'_>, job: Job) -> Result<()> {
    receiver.committer.add(job, 0);
    match receiver.wait()?.pop().context("a file had no outcome")?.failure {
        None => agree(receiver),
        Some((spot, error)) => refuse(receiver, &spot.path(), &error),
    }
}

fn folder(receiver: &mut Receiver<'_>, entry: &Entry, lineage: Vec<u64>) -> Result<()> {
    let tree = &mut receiver.tree;
    let spot = tree.locate(entry, FileType::Directory)?.context(OUT_OF_TURN)?;
    // The lineage starts with the folder itself, which tells it from others until its host restarts.
    let identity = lineage.first().copied().unwrap_or_default();
    let origin = tree.is_at_top().then_some(Origin { lineage, identity });
    tree.enter()?;
    match tree.make(&spot, entry, origin.as_ref()) {
        Ok(()) => agree(receiver),
        Err(error) => {
            tree.leave()?;
            refuse(receiver, &spot.path(), &error)
        }
    }
}

fn file(receiver: &mut Receiver<'_>, entry: &Entry, size: u64) -> Result<()> {
    let spot = receiver.tree.locate(entry, FileType::RegularFile)?.context(OUT_OF_TURN)?;
    receiver.report.tally.found += 1;
    let staged = match replaced(&spot, FileType::RegularFile).and_then(|_| stage(&spot)) {
        Ok(staged) => staged,
        Err(error) => return refuse(receiver, &spot.path(), &error),
    };
    agree(receiver)?;
    receiver.connection.flush()?;
    receiver.report.begin(|| spot.path(), size);
    let mut incoming = Incoming::new(size);
    if let Some(error) = incoming.receive(receiver.connection, Some(&staged.file), receiver.report)? {
        // The rest may be huge, so the connection ends here. The sender may have gone already.
        let why = describe(&spot.path(), &anyhow!(error).context("cannot write it"));
        let _ = receiver.connection.send(&Reply::Err(why.clone())).and_then(|()| receiver.connection.flush());
        bail!(why);
    }
    match receiver.connection.receive()? {
        Step::Checksum(checksum) => {
            commit(receiver, Job { spot, work: seal(staged, &incoming, checksum, entry) })
        }
        Step::Trouble(why) => {
            receiver.report.trouble(why);
            Ok(())
        }
        _ => bail!("the peer sent no checksum"),
    }
}
