//! A domain's bonds and the strangers on its rails: finding them, and serving those that need it.

use std::time::Duration;

use ferrofab_core::{Address, Fault};
use ferrofab_os::Table;
use hashbrown::HashMap;

use super::joining::{Known, Step, Stranger};
use super::link::Bond;
use super::rails::{Place, Rails, Use};
use super::wire::{BondId, Card, Secret};
use crate::faults::violation;
use crate::limits::MAX_STRANGERS;
use crate::{LinkId, Sink};

/// How long a stranger may take over its handshake while descriptors are short.
const CROWDED_GRACE: Duration = Duration::from_millis(50);

pub(super) enum Slot {
    /// A dial whose hello has asked for a bond. The peer may have made its side, so it is told that this one is there.
    Proposed {
        id: BondId,
        ended: Option<Fault>,
    },
    Bond(Box<Bond>),
}

#[derive(Default)]
pub(super) struct Bonds {
    /// By the engine's link. A link that has none is the usual transport's alone.
    pub(super) slots: Table<Slot>,
    /// By its name, and whether this side leads it.
    by_id: HashMap<(BondId, bool), LinkId>,
    /// Those to serve after the next poll.
    busy: Vec<LinkId>,
    serving: Vec<LinkId>,
    /// Proposals that ended in the last poll.
    pub(super) deferred: Vec<LinkId>,
    /// Oldest first.
    pub(super) strangers: Vec<Place>,
    pub(super) strangers_stirred: bool,
    pub(super) crowded: bool,
    /// No bond or stranger is due before this.
    pub(super) due: Option<Duration>,
}

impl Bonds {
    #[inline]
    pub(super) fn get(&mut self, link: LinkId) -> Option<&mut Bond> {
        match self.slots.get_mut(link.0)? {
            Slot::Bond(bond) => Some(bond),
            _ => None,
        }
    }

    /// Has a bond served after the next poll.
    pub(super) fn list(&mut self, link: LinkId) {
        if self.get(link).is_some_and(|bond| !std::mem::replace(&mut bond.listed, true)) {
            self.busy.push(link);
        }
    }

    pub(super) fn is_busy(&self) -> bool {
        !self.busy.is_empty() || self.strangers_stirred
    }

    pub(super) fn wake_at(&mut self, time: Option<Duration>) {
        self.due = self.due.into_iter().chain(time).min();
    }

    pub(super) fn propose(&mut self, link: LinkId, secret: &Secret) {
        self.by_id.insert((secret.id(), true), link);
        self.slots.insert(link.0, Slot::Proposed { id: secret.id(), ended: None });
    }

    /// The listener has welcomed a proposal without a bond.
    pub(super) fn withdraw(&mut self, link: LinkId) {
        if let Some(Slot::Proposed { id, ended: None }) = self.slots.get(link.0) {
            self.by_id.remove(&(*id, true));
            self.slots.remove(link.0);
        }
    }

    pub(super) fn open(
        &mut self,
        rails: &mut Rails,
        link: LinkId,
        (secret, card, peer): (Secret, &[u8], &Address),
        plain: usize,
    ) -> Result<(), Fault> {
        let card = Card::decode(card).ok_or(violation(&"a malformed list of rails"))?;
        let mut bond = Box::new(Bond::new(rails, link, (secret, &card, peer.clone()), plain));
        if let Some(Slot::Proposed { ended, .. }) = self.slots.get(link.0) {
            bond.stream.members[0].fault = *ended;
        }
        self.by_id.insert((secret.id(), bond.leads), link);
        self.wake_at(bond.due);
        self.slots.insert(link.0, Slot::Bond(bond));
        Ok(())
    }

    /// Closes a link's bond. Returns whether that has closed its first connection too.
    pub(super) fn close(&mut self, rails: &mut Rails, link: LinkId) -> bool {
        match self.slots.remove(link.0) {
            Some(Slot::Proposed { id, .. }) => {
                self.by_id.remove(&(id, true));
                false
            }
            Some(Slot::Bond(bond)) => {
                self.by_id.remove(&(bond.secret.id(), bond.leads));
                bond.close(rails);
                true
            }
            None => false,
        }
    }

    /// Reports the proposals that have ended, and that the engine has not made bonds of since.
    pub(super) fn report_deferred(&mut self, sink: &mut impl Sink) {
        while let Some(link) = self.deferred.pop() {
            if let Some(Slot::Proposed { ended: Some(fault), .. }) = self.slots.get(link.0) {
                sink.closed(link, *fault);
            }
        }
    }

    /// Follows a poll.
    pub(super) fn serve(&mut self, rails: &mut Rails, sink: &mut impl Sink) {
        if self.due.is_none() && !self.is_busy() {
            return;
        }
        let now = rails.now();
        if self.due.take_if(|due| *due <= now).is_some() {
            self.strangers_stirred |= !self.strangers.is_empty();
            for (link, slot) in self.slots.iter_mut() {
                let Slot::Bond(bond) = slot else { continue };
                if bond.due.is_none_or(|due| due > now) {
                    self.due = self.due.into_iter().chain(bond.due).min();
                } else if !std::mem::replace(&mut bond.listed, true) {
                    self.busy.push(LinkId(link));
                }
            }
        }
        if std::mem::take(&mut self.strangers_stirred) {
            self.serve_strangers(rails, now);
        }
        std::mem::swap(&mut self.busy, &mut self.serving);
        while let Some(link) = self.serving.pop() {
            let Some(bond) = self.get(link).filter(|bond| bond.listed) else { continue };
            bond.listed = bond.serve(rails, now);
            let (listed, due) = (bond.listed, bond.due);
            if let Some(fault) = bond.fault {
                sink.closed(link, fault);
            } else {
                self.busy.extend(listed.then_some(link));
                self.wake_at(due);
            }
        }
    }

    fn serve_strangers(&mut self, rails: &mut Rails, now: Duration) {
        let patience =
            if std::mem::take(&mut self.crowded) { CROWDED_GRACE } else { rails.plan.connect_timeout };
        let mut strangers = std::mem::take(&mut self.strangers);
        let mut left = strangers.len();
        strangers.retain(|&place| {
            let table = &mut rails.books.connections[place.way].table;
            let Some(Use::Stranger(slot)) = table.get_mut(place.link.0) else { return false };
            let mut stranger: Stranger = std::mem::take(slot);
            let deadline = *stranger.since.get_or_insert(now) + patience;
            let step = stranger.go_on(rails, place, |id, joins| self.ask(id, joins));
            left -= 1;
            match step {
                Step::Waits if now < deadline && left < MAX_STRANGERS => {
                    self.strangers_stirred |= stranger.speak(rails, place);
                    self.wake_at(Some(deadline));
                    rails.books.connections[place.way]
                        .table
                        .insert(place.link.0, Use::Stranger(Box::new(stranger)));
                    return true;
                }
                Step::Joins(id, lane, acknowledged) => match self.by_id.get(&(id, false)).copied() {
                    Some(link) => {
                        rails.books.connections[place.way].table.insert(place.link.0, Use::Of(link));
                        self.get(link)
                            .into_iter()
                            .for_each(|bond| bond.join(rails, place, lane, acknowledged));
                        self.list(link);
                    }
                    None => rails.close(place),
                },
                Step::Lost => rails.books.connections[place.way].remove(place.link),
                Step::Waits | Step::Ends => rails.close(place),
            }
            false
        });
        self.strangers = strangers;
    }

    /// What this side knows of the bond that a greeting names. An endpoint that has dialled itself has both sides.
    fn ask(&mut self, id: &BondId, joins: bool) -> Known {
        let Some(&link) = self.by_id.get(&(*id, !joins)) else { return Known::No };
        let Some(bond) = self.get(link) else { return Known::Leading };
        if joins {
            return Known::Following(bond.secret);
        }
        // The other side has no connection that works, and this one may not have noticed.
        bond.stream.ask_all();
        bond.lanes.iter_mut().for_each(|lane| lane.refresh());
        self.list(link);
        Known::Leading
    }
}
