//! Sending in the [rounds](crate::wire) of version 2, with many files in flight.

use std::collections::VecDeque;

use anyhow::{Result, bail, ensure};

use super::walk::Source;
use super::{Item, Sender, Walk};
use crate::descriptors;
use crate::status::Status;
use crate::wire::{Answer, ROUND, ROUND_FOLDERS, Step, Verdict};

/// How many entries may be without an outcome before the sender waits for them.
const MOST_AWAITED: usize = 32 << 10;

struct Rounds<'a, 'b> {
    sender: &'a mut Sender<'b>,
    /// What has no outcome yet, with its status when it was read.
    awaited: VecDeque<(Item, Status)>,
    /// What to tell the user, at the start of the next round.
    notes: Vec<String>,
}

pub fn run(sender: &mut Sender<'_>, walk: &mut Walk<'_>) -> Result<()> {
    let mut rounds = Rounds { sender, awaited: VecDeque::new(), notes: Vec::new() };
    loop {
        let offers = rounds.offer(walk)?;
        if offers.is_empty() && rounds.awaited.is_empty() {
            break;
        }
        let wait = offers.is_empty() || rounds.awaited.len() >= MOST_AWAITED || descriptors::scarce();
        let (verdicts, outcomes) = rounds.ask(offers.len(), wait)?;
        for (item, verdict) in offers.into_iter().zip(verdicts) {
            rounds.deliver(item, verdict)?;
        }
        // The receiver can write these while the sources of earlier rounds are removed.
        rounds.sender.connection.flush()?;
        for outcome in outcomes {
            rounds.settle(outcome)?;
        }
    }
    sender.connection.send(&Step::Done)?;
    // Every outcome is known, so losing the peer now is no failure. The wait keeps the next command behind this one.
    let _ = sender.connection.receive::<Answer>();
    Ok(())
}

impl Rounds<'_, '_> {
    /// Sends the offers of a round. There are none only at the end of the walk.
    fn offer(&mut self, walk: &mut Walk<'_>) -> Result<Vec<Item>> {
        let Sender { connection, report, .. } = self.sender;
        for note in self.notes.drain(..) {
            report.note(&note);
            connection.send(&Step::Note(note))?;
        }
        let mut offers = Vec::new();
        let mut folders = 0;
        for mut item in walk {
            report.tally.found += u64::from(item.counts());
            folders += usize::from(matches!(item, Item::Enter(..)));
            connection.send(&match &mut item {
                Item::Enter(source, origin) => match origin.take() {
                    Some(origin) => Step::Top(source.entry(&source.status), origin),
                    None => Step::Folder(source.entry(&source.status), Vec::new()),
                },
                Item::Leave(_) => Step::Leave,
                Item::File(source) => Step::Offer(source.entry(&source.status), source.status.size),
                Item::Link(source, target) => {
                    Step::Link(source.entry(&source.status), std::mem::take(target))
                }
                Item::LeftOut(why) => {
                    report.trouble(&why);
                    Step::LeftOut(std::mem::take(why))
                }
            })?;
            if item.source().is_some() {
                offers.push(item);
                if offers.len() == ROUND || folders == ROUND_FOLDERS || descriptors::scarce() {
                    break;
                }
            }
        }
        Ok(offers)
    }

    /// Returns a verdict for each offer, and the outcomes that came with them.
    fn ask(&mut self, offers: usize, wait: bool) -> Result<(Vec<Verdict>, Vec<Verdict>)> {
        let Sender { connection, report, .. } = self.sender;
        connection.send(&Step::Ask { wait })?;
        let mut verdicts = Vec::new();
        let mut outcomes = Vec::new();
        loop {
            let (list, verdict) = match connection.receive()? {
                Answer::Verdict(verdict) if verdicts.len() < offers => (&mut verdicts, verdict),
                Answer::Outcome(outcome) if outcomes.len() < self.awaited.len() => (&mut outcomes, outcome),
                Answer::Stop(why) if !report.stopped => {
                    report.stop(why);
                    continue;
                }
                Answer::End => break,
                _ => bail!("the peer answered what was not asked"),
            };
            // A reason is shown at once, so that a peer's text does not pile up.
            match verdict {
                Verdict::Refused(why) => {
                    report.trouble(why);
                    list.push(Verdict::Omitted);
                }
                Verdict::Omitted if report.troubles == 0 => {
                    bail!("the peer refused something, and gave no reason")
                }
                verdict => list.push(verdict),
            }
        }
        ensure!(
            verdicts.len() == offers && (!wait || outcomes.len() == self.awaited.len()),
            "the peer left something unanswered"
        );
        Ok((verdicts, outcomes))
    }

    fn deliver(&mut self, item: Item, verdict: Verdict) -> Result<()> {
        let Some(source) = item.source() else { return Ok(()) };
        let split = if matches!(item, Item::File(_)) { self.sender.split_link(source) } else { None };
        let status = match (&item, verdict) {
            (Item::Enter(..), Verdict::Accepted) => return Ok(()),
            (Item::File(_), Verdict::Accepted) => self.file(source)?,
            (_, Verdict::Accepted) => Some(source.status),
            (_, verdict) => {
                self.sender.report.tally.unchanged +=
                    u64::from(item.counts() && verdict == Verdict::Unchanged);
                None
            }
        };
        match status {
            Some(status) => {
                self.notes.extend(split);
                self.sender.report.tally.unconfirmed += u64::from(item.counts());
                self.awaited.push_back((item, status));
            }
            None => source.keep(),
        }
        Ok(())
    }

    /// Returns the file's status, if it was sent whole.
    fn file(&mut self, source: &Source) -> Result<Option<Status>> {
        if self.sender.report.stopped {
            return self.sender.connection.send(&Step::Cancel).map(|()| None);
        }
        let (file, status) = match source.open() {
            Ok(opened) => opened,
            Err(error) => return self.sender.trouble(source, &error).map(|()| None),
        };
        self.sender.connection.send(&Step::File(source.entry(&status), status.size))?;
        Ok(self.sender.contents(source, &file, status)?.then_some(status))
    }

    fn settle(&mut self, outcome: Verdict) -> Result<()> {
        let Some((item, status)) = self.awaited.pop_front() else { return Ok(()) };
        self.sender.report.tally.unconfirmed -= u64::from(item.counts());
        let Some(source) = item.source() else { return Ok(()) };
        if outcome == Verdict::Accepted {
            return self.sender.copied(source, status);
        }
        source.keep();
        Ok(())
    }
}
