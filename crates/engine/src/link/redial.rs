//! What follows a handshake that failed: another dial after a rest, or the failure of what waits for the link.

use std::time::Duration;

use ferrofab_core::{ErrorKind, Fault};

use super::ending::CROWDED_GRACE;
use super::handshake::Listens;
use super::{Agenda, Link, Stage};
use crate::faults::{is_shortage, shortage};

/// How many handshakes a listener may drop before a dial fails.
const MAX_DROPPED: u32 = 16;
/// How long a dial keeps its descriptor unanswered while others need one, and then how long it rests.
const TURN: Duration = Duration::from_millis(250);

/// What waits for a link that is being dialled.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Interest {
    None,
    Posts,
    /// A directed receive, which may have been posted before its peer is up.
    Receives,
}

impl Link {
    /// Whether it is an RDM endpoint's dial that has had its turn.
    pub(crate) fn is_unanswered(&self, now: Duration) -> bool {
        let handshake = self.handshake.as_ref().filter(|_| self.stage == Stage::Dialling);
        handshake.is_some_and(|it| it.identity.listens == Listens::Rdm && now >= it.dialled_at + TURN)
    }

    /// Gives up the descriptor of an unanswered dial, for now.
    pub(crate) fn displace(&mut self, agenda: &mut Agenda) {
        self.handshake().displaced = true;
        self.end(shortage(), agenda);
    }

    /// Returns whether the link will dial again, after a rest. If descriptors were lacking, it tries for `timeout` where
    /// `others` may give theirs up, and otherwise briefly.
    pub(crate) fn try_again(
        &mut self,
        cause: Fault,
        (interest, others): (Interest, bool),
        now: Duration,
        timeout: Duration,
        agenda: &mut Agenda,
    ) -> bool {
        let handshake = self.handshake();
        let connected = handshake.identity.listens == Listens::Not;
        let early = handshake.since.is_some_and(|since| now < since + timeout);
        let mut rest = Duration::from_millis(1 << handshake.dials.min(7));
        let again = if cause.kind() == ErrorKind::PeerLost {
            // A listener rightly drops a dialler that is too busy to answer, however often that happens. One that is
            // crowded does so sooner.
            let crowded = early && handshake.reached == Stage::Introduced;
            let slow = now >= handshake.dialled_at + if crowded { CROWDED_GRACE } else { timeout / 2 };
            handshake.dropped = if slow && handshake.dials > 0 { 1 } else { handshake.dropped + 1 };
            let wanted =
                if connected { handshake.reached == Stage::Dialling } else { interest != Interest::None };
            wanted && handshake.dropped <= MAX_DROPPED
        } else if is_shortage(cause) {
            if std::mem::take(&mut handshake.displaced) {
                handshake.short_since = None;
                rest = TURN;
            }
            let patience = if others { timeout } else { TURN.min(timeout) };
            !connected
                && interest != Interest::None
                && now < *handshake.short_since.get_or_insert(now) + patience
        } else {
            // A peer that was there and has gone is lost.
            cause.kind() == ErrorKind::Unreachable
                && interest == Interest::Receives
                && early
                && handshake.dropped == 0
        };
        if again {
            handshake.heard.clear();
            self.output = Default::default();
            self.stage = Stage::Resting;
            self.to_admit = false;
            self.terms = None;
            self.set_deadline(Some(now + rest), agenda);
        }
        again
    }
}
