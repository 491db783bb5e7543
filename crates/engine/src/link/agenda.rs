//! Which links need attention, and when.

use std::collections::{BTreeSet, VecDeque};
use std::time::Duration;

use crate::names::{LinkKey, LinkKind};
use crate::slab::Weak;

#[derive(Default)]
pub(crate) struct Agenda {
    /// The links that have output to write or a step to take, in turn.
    pub(super) busy: VecDeque<Weak<LinkKind>>,
    /// Those that have had their turn in this round, and need another.
    postponed: Vec<Weak<LinkKind>>,
    /// The links whose transport holds back a burst, until the next flush.
    pub(super) gathering: Vec<Weak<LinkKind>>,
    /// Counts flushes. A link's second post in one epoch may be part of a burst.
    pub(super) epoch: u64,
    /// When a post last left at once on a link that gathers.
    pub(super) flushed_at: Duration,
    /// Each link's deadline and number, soonest first.
    pub(super) timers: BTreeSet<(Duration, u32)>,
    pub(super) strangers: usize,
    /// The dials that hold a descriptor.
    pub(super) dials: usize,
    /// Strangers should make room for new connections.
    pub(super) crowded: bool,
    /// Something has changed that neither a completion nor a descriptor will announce, so nobody may sleep on.
    stirred: bool,
}

impl Agenda {
    #[inline(always)]
    pub(crate) fn is_busy(&self) -> bool {
        !self.busy.is_empty()
    }

    #[inline(always)]
    pub(crate) fn is_gathering(&self) -> bool {
        !self.gathering.is_empty()
    }

    /// Ends every burst. Their links are flushed when they are served.
    #[inline(always)]
    pub(crate) fn end_epoch(&mut self, mut schedule: impl FnMut(Weak<LinkKind>, &mut Self)) {
        self.epoch += 1;
        while let Some(link) = self.gathering.pop() {
            schedule(link, self);
        }
    }

    /// The next link to serve. After `None`, the round is over.
    pub(crate) fn next_busy(&mut self) -> Option<Weak<LinkKind>> {
        let next = self.busy.pop_front();
        if next.is_none() {
            self.busy.extend(self.postponed.drain(..));
        }
        next
    }

    pub(super) fn postpone(&mut self, link: Weak<LinkKind>) {
        self.postponed.push(link);
    }

    /// The link whose deadline is soonest.
    #[inline(always)]
    pub(crate) fn next_deadline(&self) -> Option<(Duration, LinkKey)> {
        self.timers.first().and_then(|&(deadline, number)| Some((deadline, LinkKey::new(number)?)))
    }

    #[inline(always)]
    pub(crate) fn has_timers(&self) -> bool {
        !self.timers.is_empty()
    }

    pub(crate) fn is_dialling(&self) -> bool {
        self.dials > 0
    }

    /// A connection could not be taken for lack of descriptors.
    pub(crate) fn note_crowded(&mut self) {
        self.crowded = self.strangers > 0;
    }

    pub(crate) fn stir(&mut self) {
        self.stirred = true;
    }

    pub(crate) fn take_stirred(&mut self) -> bool {
        std::mem::take(&mut self.stirred)
    }
}
