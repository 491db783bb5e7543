//! The end of a link: deadlines, refusals, and closing in good order.

use std::time::Duration;

use ferrofab_core::{ErrorKind, Fault};

use super::{Agenda, Link, Stage};
use crate::Transport;
use crate::faults::CLOSED;
use crate::limits::MAX_STRANGERS;
use crate::names::{LinkKey, LinkKind};
use crate::slab::Slab;
use crate::wire::Refusal;

/// How long a stranger may take over its handshake while descriptors are short.
pub(super) const CROWDED_GRACE: Duration = Duration::from_millis(50);
/// How often a closing link asks whether its bytes have arrived, which no descriptor announces.
const CLOSING_TICK: Duration = Duration::from_millis(1);
/// How long a closing link waits for its goodbye to arrive, where closing would lose it.
const GOODBYE_TIME: Duration = Duration::from_millis(500);

/// How a link ended.
#[derive(Clone, Copy)]
pub(crate) struct Ending {
    pub(crate) fault: Fault,
    pub(crate) was_established: bool,
    /// The device no longer touches the memory that was posted on it.
    pub(crate) quiet: bool,
    /// It was closed with every completed send and inject in the hands of the peer's kernel or device.
    pub(crate) kept_promises: bool,
    /// Both sides had agreed that it was idle.
    pub(crate) retired: bool,
}

impl Ending {
    pub(crate) fn is_orderly(&self) -> bool {
        self.retired || matches!(self.fault.kind(), ErrorKind::Cancelled | ErrorKind::PeerClosed)
    }
}

/// Acts on the deadlines that have passed. A stranger has `timeout` for its handshake.
#[cold]
pub(crate) fn run_timers(
    links: &mut Slab<Link, LinkKind>,
    now: Duration,
    timeout: Duration,
    agenda: &mut Agenda,
) {
    while let Some((deadline, key)) = agenda.next_deadline().filter(|(deadline, _)| *deadline <= now) {
        let link = &mut links[key];
        link.set_deadline(None, agenda);
        match link.stage {
            Stage::Resting | Stage::Dormant => link.stage = Stage::Undialled,
            Stage::Closing | Stage::Refusing => {}
            // A stranger's first timer only tells it the time.
            _ if deadline.is_zero() => link.set_deadline(Some(now + timeout), agenda),
            _ => link.end(Fault::new(ErrorKind::TimedOut, &"the peer did not finish its handshake"), agenda),
        }
        link.schedule(agenda);
    }
    // The oldest strangers past their limit go. With descriptors short, real peers may be queueing behind any number
    // of them, so every one goes that has had time to prove itself.
    let excess = agenda.strangers.saturating_sub(MAX_STRANGERS);
    let crowded = std::mem::take(&mut agenda.crowded);
    if excess == 0 && !crowded {
        return;
    }
    let overdue = |deadline| crowded && deadline + CROWDED_GRACE <= now + timeout;
    let by_age =
        agenda.timers.iter().filter_map(|&(deadline, number)| Some((deadline, LinkKey::new(number)?)));
    let strangers = by_age.filter(|(_, key)| links[*key].stranger).enumerate();
    let evicted =
        strangers.map_while(|(older, (deadline, key))| (older < excess || overdue(deadline)).then_some(key));
    for key in Vec::from_iter(evicted) {
        links[key].end(
            Fault::new(ErrorKind::Exhausted, &"a newer connection needed this stranger's place"),
            agenda,
        );
    }
}

impl Link {
    /// Stops all input and output. The link is closed when it is next served.
    pub(crate) fn end(&mut self, fault: Fault, agenda: &mut Agenda) {
        if self.is_listening() {
            if let Some(handshake) = &mut self.handshake {
                handshake.reached = self.stage;
            }
            self.stage = Stage::Ended;
            self.fault = Some(Box::new(fault));
            self.schedule(agenda);
        }
    }

    pub(super) fn send_refusal(&mut self, transport: &mut impl Transport, agenda: &mut Agenda) {
        let parting = std::mem::take(&mut self.output.prelude);
        let accepted = matches!(self.handshake().reached, Stage::Challenged | Stage::Parked);
        if parting.is_empty() {
            // It has gone already.
        } else if !accepted {
            transport.reject(self.id(), &parting);
        } else {
            // A new link has room for this. If it does not arrive, the dialler still sees the end.
            transport.send(self.id(), &[], &parting);
            transport.flush(self.id());
        }
        // Where closing would lose the refusal, the dialler would take the end for a reason to dial again.
        let under_way = match accepted {
            true => !transport.path(self.id()).lingers && transport.in_transit(self.id()) > 0,
            false => transport.is_rejecting(self.id()),
        };
        if under_way {
            let now = transport.now();
            if now < *self.closing_since.get_or_insert(now) + GOODBYE_TIME {
                return self.set_deadline(Some(now + CLOSING_TICK), agenda);
            }
        }
        self.stage = Stage::Ended;
    }

    pub(crate) fn start_closing(&mut self, now: Duration, agenda: &mut Agenda) {
        match self.stage {
            Stage::Closing => {}
            Stage::Requested => self.refuse(Refusal::Rejected, &[], agenda),
            Stage::Established | Stage::Retiring => {
                self.stage = Stage::Closing;
                self.closing_since = Some(now);
                self.schedule(agenda);
            }
            _ => self.end(CLOSED, agenda),
        }
    }

    /// Ends a closing link once the peer's side holds every completed send, or after `timeout`. Its channel says
    /// whether it `may_part`, and whether it has `answered` the peer, whose sends may complete only then. If it ends,
    /// returns whether every promise was kept.
    pub(crate) fn continue_closing(
        &mut self,
        transport: &mut impl Transport,
        (may_part, answered): (bool, bool),
        timeout: Duration,
        agenda: &mut Agenda,
    ) -> Option<bool> {
        let now = transport.now();
        let in_transit = transport.in_transit(self.id()) as u64;
        let waited = now.saturating_sub(self.closing_since.unwrap_or(now));
        let kept = may_part && self.output.written.saturating_sub(in_transit) >= self.output.promised;
        let parted = (self.path.lingers && answered)
            || (self.output.said_goodbye && in_transit == 0)
            || waited >= GOODBYE_TIME;
        if waited >= timeout || (kept && parted) {
            self.end(CLOSED, agenda);
            return Some(kept);
        } else if self.deadline.is_none() {
            self.set_deadline(Some(now + CLOSING_TICK), agenda);
        }
        None
    }

    pub(crate) fn broke_while_closing(&self) -> bool {
        self.stage == Stage::Ended && self.closing_since.is_some() && self.handshake.is_none()
    }

    /// Whether the transport still holds bytes that the program takes as sent.
    pub(crate) fn holds_promises(&self, transport: &impl Transport) -> bool {
        self.attached && self.departed(transport) < self.output.promised
    }

    /// Has the transport close a link that has ended.
    pub(crate) fn close(
        &mut self,
        transport: &mut impl Transport,
        kept_promises: bool,
        agenda: &mut Agenda,
    ) -> Ending {
        let mut fault = self.fault.take().map_or(CLOSED, |fault| *fault);
        if fault.kind() != ErrorKind::Cancelled {
            fault = fault.with_peer(&self.address);
        }
        let quiet = !std::mem::take(&mut self.attached) || transport.close(self.id());
        self.stop_timing(agenda);
        let retired = self.retirement.agreed && fault.kind() == ErrorKind::PeerLost;
        Ending { fault, was_established: self.handshake.is_none(), quiet, kept_promises, retired }
    }

    /// The private data that the listener refused it with.
    pub(crate) fn take_refusal_data(&mut self) -> Vec<u8> {
        std::mem::take(&mut self.handshake().refusal_data)
    }
}
