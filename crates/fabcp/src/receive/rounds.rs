//! Receiving in the [rounds](crate::wire) of version 2, with many files in flight.

use std::io::{self, ErrorKind};
use std::path::Path;

use anyhow::{Result, anyhow, bail, ensure};
use rustix::fs::FileType;

use super::attributes::Attributes;
use super::batch::{Job, Outcome, Spot, Work};
use super::tree::{OUT_OF_TURN, replaced};
use super::{Receiver, count, seal, stage};
use crate::contents::Incoming;
use crate::report::describe;
use crate::status::Status;
use crate::wire::{Answer, Entry, Origin, ROUND, ROUND_FOLDERS, Step, Verdict};

/// A file of this size takes long enough that it should not be sent in vain, nor hold up those before it.
const LARGE: u64 = 1 << 20;
/// Linux makes no link with a longer target.
const LONGEST_TARGET: usize = 4095;

/// An offer that was accepted.
enum Accepted {
    /// A file, whose contents come after the answers.
    File(Spot),
    Ready(Job),
}

/// The offers of a round so far.
#[derive(Default)]
struct Round {
    verdicts: Vec<Verdict>,
    accepted: Vec<Accepted>,
    folders: usize,
}

struct Rounds<'a, 'b> {
    receiver: &'a mut Receiver<'b>,
    round: Round,
    /// Those that the sender has not been told.
    outcomes: Vec<Verdict>,
    /// Whether any file or link has been accepted.
    wrote: bool,
}

pub fn run(receiver: &mut Receiver<'_>) -> Result<()> {
    let mut rounds = Rounds { receiver, round: Round::default(), outcomes: Vec::new(), wrote: false };
    loop {
        match rounds.receiver.connection.receive()? {
            Step::Ask { wait } => rounds.answer(wait)?,
            Step::Trouble(why) => rounds.receiver.report.trouble(why),
            Step::LeftOut(why) => {
                rounds.receiver.report.tally.found += 1;
                rounds.receiver.report.trouble(why);
            }
            Step::Note(note) => rounds.receiver.report.note(note),
            Step::Done => break,
            offer => rounds.consider(offer)?,
        }
    }
    ensure!(
        rounds.round.verdicts.is_empty() && receiver.committer.is_idle() && receiver.tree.is_at_top(),
        OUT_OF_TURN
    );
    receiver.finish();
    // The copy is complete, whether or not the peer hears this.
    let _ = receiver.connection.send(&Answer::End).and_then(|()| receiver.connection.flush());
    Ok(())
}

fn is_out_of_room(error: &anyhow::Error) -> bool {
    let kind = error.downcast_ref::<io::Error>().map(io::Error::kind);
    matches!(kind, Some(ErrorKind::StorageFull | ErrorKind::QuotaExceeded))
}

/// The place of a file among the outcomes, when the copy stopped before it was written.
#[derive(Debug)]
struct Stopped;

impl std::fmt::Display for Stopped {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("the copy has stopped")
    }
}

impl Rounds<'_, '_> {
    /// Takes nothing more. What is whole already is still committed.
    fn stop(&mut self, path: &Path, error: &anyhow::Error) -> Result<()> {
        let Receiver { connection, report, .. } = self.receiver;
        if !report.stopped {
            let why = describe(path, error);
            report.stop(&why);
            connection.send(&Answer::Stop(why))?;
            connection.flush()?;
        }
        Ok(())
    }

    fn refusal(&mut self, path: &Path, error: &anyhow::Error) -> Result<Verdict> {
        if is_out_of_room(error) || error.is::<Stopped>() {
            self.stop(path, error)?;
            return Ok(Verdict::Omitted);
        }
        let why = describe(path, error);
        self.receiver.report.trouble(&why);
        Ok(Verdict::Refused(why))
    }

    fn consider(&mut self, offer: Step) -> Result<()> {
        ensure!(self.round.verdicts.len() < ROUND, "the peer made more than {ROUND} offers at once");
        let verdict = match offer {
            Step::Top(entry, origin) => self.folder(&entry, Some(&origin))?,
            Step::Folder(entry, _) => self.folder(&entry, None)?,
            Step::Leave => self.leave()?,
            Step::Offer(entry, size) => {
                self.leaf(&entry, FileType::RegularFile, |it, spot| it.file(spot, &entry, size))?
            }
            Step::Link(entry, target) => {
                self.leaf(&entry, FileType::Symlink, |it, spot| it.link(spot, &entry, target))?
            }
            _ => bail!(OUT_OF_TURN),
        };
        self.round.verdicts.push(verdict);
        Ok(())
    }

    fn folder(&mut self, entry: &Entry, origin: Option<&Origin>) -> Result<Verdict> {
        let Receiver { tree, report, .. } = self.receiver;
        self.round.folders += 1;
        ensure!(
            self.round.folders <= ROUND_FOLDERS,
            "the peer offered more than {ROUND_FOLDERS} folders at once"
        );
        ensure!(tree.is_at_top() == origin.is_some(), OUT_OF_TURN);
        let spot = tree.locate(entry, FileType::Directory)?;
        tree.enter()?;
        let Some(spot) = spot.filter(|_| !report.stopped) else { return Ok(Verdict::Omitted) };
        match tree.make(&spot, entry, origin) {
            Ok(()) => Ok(Verdict::Accepted),
            Err(error) => self.refusal(&spot.path(), &error),
        }
    }

    fn leave(&mut self) -> Result<Verdict> {
        let Receiver { tree, report, .. } = self.receiver;
        let Some(job) = tree.leave()?.filter(|_| !report.stopped) else { return Ok(Verdict::Omitted) };
        // Checking a tree that has not changed writes nothing, and so waits for no disk.
        if let Work::Leave(attributes) = &job.work
            && tree.skips_unchanged()
            && !self.wrote
            && attributes.is_none_or(|it| Status::of(&job.spot.folder.file).is_ok_and(|now| it.matches(&now)))
        {
            return Ok(Verdict::Unchanged);
        }
        self.round.accepted.push(Accepted::Ready(job));
        Ok(Verdict::Accepted)
    }

    /// Judges a file or a link. `accept` gives `None` for one that is unchanged.
    fn leaf(
        &mut self,
        entry: &Entry,
        kind: FileType,
        accept: impl FnOnce(&Self, &Spot) -> Result<Option<Accepted>>,
    ) -> Result<Verdict> {
        let Receiver { tree, report, .. } = self.receiver;
        report.tally.found += 1;
        let Some(spot) = tree.locate(entry, kind)?.filter(|_| !report.stopped) else {
            return Ok(Verdict::Omitted);
        };
        match accept(self, &spot) {
            Ok(Some(accepted)) => {
                self.round.accepted.push(accepted);
                self.wrote = true;
                Ok(Verdict::Accepted)
            }
            Ok(None) => {
                self.receiver.report.tally.unchanged += 1;
                Ok(Verdict::Unchanged)
            }
            Err(error) => self.refusal(&spot.path(), &error),
        }
    }

    fn file(&self, spot: &Spot, entry: &Entry, size: u64) -> Result<Option<Accepted>> {
        let same =
            |old: Status| old.size == size && Attributes::new(entry, FileType::RegularFile).matches(&old);
        if replaced(spot, FileType::RegularFile)?.is_some_and(same) && self.receiver.tree.skips_unchanged() {
            return Ok(None);
        }
        if size >= LARGE {
            stage(spot)?;
        }
        Ok(Some(Accepted::File(spot.clone())))
    }

    fn link(&self, spot: &Spot, entry: &Entry, target: Vec<u8>) -> Result<Option<Accepted>> {
        ensure!(target.len() <= LONGEST_TARGET, "its target is longer than {LONGEST_TARGET} bytes");
        let same = || {
            rustix::fs::readlinkat(&*spot.folder.file, &spot.name, Vec::new())
                .is_ok_and(|it| it.as_bytes() == target)
        };
        if replaced(spot, FileType::Symlink)?.is_some() && self.receiver.tree.skips_unchanged() && same() {
            return Ok(None);
        }
        let work = Work::Link(target, Attributes::new(entry, FileType::Symlink));
        Ok(Some(Accepted::Ready(Job { spot: spot.clone(), work })))
    }

    fn record(&mut self, outcomes: Vec<Outcome>) -> Result<()> {
        for outcome in outcomes {
            let verdict = match outcome.failure {
                None => Verdict::Accepted,
                Some((spot, error)) => self.refusal(&spot.path(), &error)?,
            };
            self.outcomes.push(verdict);
        }
        Ok(())
    }

    fn wait(&mut self) -> Result<()> {
        let outcomes = self.receiver.wait()?;
        self.record(outcomes)
    }

    /// Answers the round's offers, and takes what was accepted.
    fn answer(&mut self, wait: bool) -> Result<()> {
        while wait && !self.receiver.committer.is_idle() {
            self.wait()?;
        }
        let outcomes = self.receiver.committer.collect();
        count(self.receiver.report, &outcomes);
        self.record(outcomes)?;

        let Round { verdicts, accepted, .. } = std::mem::take(&mut self.round);
        let answers =
            verdicts.into_iter().map(Answer::Verdict).chain(self.outcomes.drain(..).map(Answer::Outcome));
        for answer in answers.chain([Answer::End]) {
            self.receiver.connection.send(&answer)?;
        }
        self.receiver.connection.flush()?;

        for each in accepted {
            while self.receiver.committer.is_full() {
                self.wait()?;
            }
            match each {
                Accepted::File(spot) => self.take_file(spot)?,
                Accepted::Ready(job) => self.receiver.committer.add(job, 0),
            }
        }
        self.receiver.committer.hand_over(false);
        Ok(())
    }

    /// The next step, unless the sender gives the file up.
    fn file_step(&mut self) -> Result<Option<Step>> {
        match self.receiver.connection.receive()? {
            Step::Trouble(why) => self.receiver.report.trouble(why),
            Step::Cancel if self.receiver.report.stopped => {}
            step => return Ok(Some(step)),
        }
        Ok(None)
    }

    fn take_file(&mut self, spot: Spot) -> Result<()> {
        let Some(step) = self.file_step()? else { return Ok(()) };
        let Step::File(entry, size) = step else { bail!(OUT_OF_TURN) };
        if size >= LARGE {
            self.receiver.committer.hand_over(false);
        }
        self.receiver.report.begin(|| spot.path(), size);
        let mut staged = if self.receiver.report.stopped { Err(anyhow!(Stopped)) } else { stage(&spot) };
        let mut incoming = Incoming::new(size);
        loop {
            let file = staged.as_ref().ok().map(|it| &*it.file);
            let Some(error) = incoming.receive(self.receiver.connection, file, self.receiver.report)? else {
                break;
            };
            // This frees the room that the part took, which the names of the earlier files may need.
            staged = Err(anyhow!(Stopped));
            self.stop(&spot.path(), &anyhow!(error).context("cannot write it"))?;
        }
        let Some(step) = self.file_step()? else { return Ok(()) };
        let Step::Checksum(checksum) = step else { bail!("the peer sent no checksum") };
        let work = staged.map_or_else(Work::Failed, |staged| seal(staged, &incoming, checksum, &entry));
        self.receiver.committer.add(Job { spot, work }, size);
        Ok(())
    }
}
