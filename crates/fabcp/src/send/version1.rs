//! Sending to a peer of version 1, which replies to every step.

use anyhow::{Result, anyhow, bail};

use super::walk::Source;
use super::{Item, Sender, Walk};
use crate::wire::{Reply, Step};

pub fn run(sender: &mut Sender<'_>, walk: &mut Walk<'_>) -> Result<()> {
    // A receiver that cannot write says why, and closes without reading the rest.
    send_all(sender, walk).map_err(|error| match sender.connection.receive_if_any() {
        Ok(Some(Reply::Err(why))) => anyhow!(why),
        _ => error,
    })
}

fn send_all(sender: &mut Sender<'_>, walk: &mut Walk<'_>) -> Result<()> {
    // How deep the walk is inside a folder that was refused.
    let mut refused = 0;
    for item in walk {
        sender.report.tally.found += u64::from(item.counts());
        match item {
            Item::Enter(..) if refused > 0 => refused += 1,
            Item::Leave(_) if refused > 0 => refused -= 1,
            _ if refused > 0 => {}
            Item::Enter(source, origin) => {
                let lineage = origin.map(|it| it.lineage).unwrap_or_default();
                sender.connection.send(&Step::Folder(source.entry(&source.status), lineage))?;
                refused = usize::from(!agrees(sender, &source)?);
            }
            Item::Leave(source) => {
                sender.connection.send(&Step::Leave)?;
                if agrees(sender, &source)? {
                    sender.copied(&source, source.status)?;
                }
            }
            Item::File(source) => file(sender, &source)?,
            Item::Link(..) => bail!("version 1 of the protocol has no links"),
            Item::LeftOut(why) => {
                sender.report.trouble(&why);
                sender.connection.send(&Step::Trouble(why))?;
            }
        }
    }
    sender.connection.send(&Step::Done)?;
    sender.connection.flush()
}

fn agrees(sender: &mut Sender<'_>, source: &Source) -> Result<bool> {
    let Err(why) = sender.connection.receive::<Reply>()? else { return Ok(true) };
    sender.report.trouble(why);
    source.keep();
    Ok(false)
}

fn file(sender: &mut Sender<'_>, source: &Source) -> Result<()> {
    let (file, status) = match source.open() {
        Ok(opened) => opened,
        Err(error) => return sender.trouble(source, &error),
    };
    if let Some(note) = sender.split_link(source) {
        sender.report.note(note);
    }
    sender.connection.send(&Step::File(source.entry(&status), status.size))?;
    if !agrees(sender, source)? || !sender.contents(source, &file, status)? {
        return Ok(());
    }
    sender.report.tally.unconfirmed += 1;
    let placed = agrees(sender, source)?;
    sender.report.tally.unconfirmed -= 1;
    if placed { sender.copied(source, status) } else { Ok(()) }
}
