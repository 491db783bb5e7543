//! Closing a link by agreement, with nothing lost.
//!
//! A quiet side asks, and starts nothing more. The other agrees if it is quiet too, and then waits for the end. The asker
//! closes once it has the agreement: each side has then read all that the other sent. Two that ask at once both agree.

use std::time::Duration;

use ferrofab_core::{ErrorKind, Fault};
use zerocopy::IntoBytes;

use super::{Agenda, Link, Stage};
use crate::Transport;
use crate::faults::violation;
use crate::wire::{Header, Kind, flag};

#[derive(Default)]
pub(super) struct Retirement {
    asked: bool,
    /// From here on, the end of the link is no failure.
    pub(super) agreed: bool,
    /// What is still to be written. There is no queue, so a peer that only asks makes nothing grow.
    question_due: bool,
    answer_due: Option<u8>,
}

impl Link {
    /// The link is established, and its channel is quiet.
    pub(crate) fn ask_to_retire(&mut self, agenda: &mut Agenda) {
        self.stage = Stage::Retiring;
        self.retirement.asked = true;
        self.retirement.question_due = true;
        self.schedule(agenda);
    }

    /// Takes a `Retire` frame. The channel says whether it is `quiet`.
    pub(crate) fn on_retire(
        &mut self,
        header: &Header,
        quiet: bool,
        agenda: &mut Agenda,
    ) -> Result<(), Fault> {
        let retirement = &mut self.retirement;
        match header.flags {
            // The goodbye may wait for credit, which a peer that has asked does not give.
            0 if self.stage == Stage::Closing && !retirement.asked && !retirement.agreed => {
                retirement.answer_due = Some(flag::STAY)
            }
            _ if self.stage == Stage::Closing => {}
            0 if retirement.agreed => return Err(violation(&"a second wish to retire the link")),
            0 if quiet || retirement.asked => {
                self.stage = Stage::Retiring;
                retirement.agreed = true;
                retirement.answer_due = Some(flag::AGREE);
            }
            0 => retirement.answer_due = Some(flag::STAY),
            flag::AGREE if retirement.asked => {
                retirement.agreed = true;
                return Err(Fault::new(ErrorKind::PeerLost, &"the link was idle, and has been retired"));
            }
            flag::STAY if retirement.asked && !retirement.agreed => {
                self.stage = Stage::Established;
                retirement.asked = false;
            }
            _ => return Err(violation(&"an answer to no wish to retire the link")),
        }
        self.schedule(agenda);
        Ok(())
    }

    /// Whether it may start nothing more. That lasts if its endpoint closes meanwhile.
    pub(crate) fn is_retiring(&self) -> bool {
        self.retirement.asked || self.retirement.agreed
    }

    /// Returns whether there was room.
    pub(super) fn write_retirement(&mut self, transport: &mut impl Transport) -> bool {
        let frame = |flags| Header::new(Kind::Retire, flags, 0, 0, 0);
        if let Some(flags) = self.retirement.answer_due
            && !self.write_bare(transport, frame(flags).as_bytes())
        {
            return false;
        }
        self.retirement.answer_due = None;
        self.retirement.question_due =
            self.retirement.question_due && !self.write_bare(transport, frame(0).as_bytes());
        !self.retirement.question_due
    }

    /// Makes a new link one that stands in for a retired one.
    pub(crate) fn lie_dormant(&mut self, until: Duration, agenda: &mut Agenda) {
        self.stage = Stage::Dormant;
        // Its peer was there, so it is not waited for as one that is still starting.
        self.handshake().dropped = 1;
        self.set_deadline(Some(until), agenda);
    }

    pub(crate) fn wake(&mut self, agenda: &mut Agenda) {
        if self.stage == Stage::Dormant {
            self.stage = Stage::Undialled;
            self.schedule(agenda);
        }
    }
}
