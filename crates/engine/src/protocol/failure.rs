//! The end of a link: deadlines, dialling again, closing in good order, and failing what depended on it.

use std::time::Duration;

use ferrofab_core::{ErrorKind, Event, Fault};

use super::endpoint::{CLOSED, Role};
use super::link::Stage;
use super::output::Output;
use super::{Link, State};
use crate::Transport;
use crate::limits::MAX_STRANGERS;
use crate::slab::Id;
use crate::wire::Refusal;

/// How many handshakes a listener may drop before a dial fails.
const MAX_DROPPED: u32 = 16;
/// How long a stranger may take over its handshake while descriptors are short.
const CROWDED_GRACE: Duration = Duration::from_millis(50);
/// How often a closing link asks whether its bytes have arrived, which no descriptor announces.
pub(super) const CLOSING_TICK: Duration = Duration::from_millis(1);
/// How long a closing link waits for its goodbye to arrive, where closing would lose it.
pub(super) const GOODBYE_TIME: Duration = Duration::from_millis(500);

impl State {
    /// Stops all input and output on a link. It is torn down when it is next served.
    pub(super) fn end_link(&mut self, id: Id<Link>, fault: Fault) {
        let link = &mut self.links[id];
        if !matches!(link.stage, Stage::Ended | Stage::Refusing) {
            if let Some(handshake) = &mut link.handshake {
                handshake.reached = link.stage;
            }
            (link.stage, link.fault, link.express_below) = (Stage::Ended, Some(fault), 0);
            self.mark_busy(id);
        }
    }

    #[cold]
    pub(super) fn run_timers(&mut self, now: Duration) {
        while let Some(&(deadline, number)) = self.timers.first()
            && deadline <= now
            && let Some(id) = Id::new(number)
        {
            self.set_deadline(id, None);
            match self.links[id].stage {
                Stage::Resting => self.links[id].stage = Stage::Undialled,
                Stage::Closing | Stage::Refusing => {}
                // A stranger's first timer only tells it the time.
                _ if deadline.is_zero() => self.set_deadline(id, Some(now + self.config.timeouts.connect)),
                _ => self
                    .end_link(id, Fault::new(ErrorKind::TimedOut, &"the peer did not finish its handshake")),
            }
            self.mark_busy(id);
        }
        if self.crowded || self.strangers > MAX_STRANGERS {
            self.evict_strangers(now);
        }
    }

    /// Closes the oldest strangers past their limit. With descriptors short, real peers may be queueing behind
    /// any number of them, so every one goes that has had time to prove itself.
    fn evict_strangers(&mut self, now: Duration) {
        let (excess, crowded) =
            (self.strangers.saturating_sub(MAX_STRANGERS), std::mem::take(&mut self.crowded));
        let overdue = |deadline| crowded && deadline + CROWDED_GRACE <= now + self.config.timeouts.connect;
        let by_age = self.timers.iter().filter_map(|&(deadline, number)| Some((deadline, Id::new(number)?)));
        let evicted: Vec<_> = by_age
            .filter(|(_, id)| self.links[*id].stranger)
            .enumerate()
            .map_while(|(older, (deadline, id))| (older < excess || overdue(deadline)).then_some(id))
            .collect();
        for id in evicted {
            self.end_link(
                id,
                Fault::new(ErrorKind::Exhausted, &"a newer connection needed this stranger's place"),
            );
        }
    }

    pub(super) fn start_closing(&mut self, id: Id<Link>, now: Duration) {
        match self.links[id].stage {
            Stage::Closing => {}
            Stage::Requested => self.refuse(id, Refusal::Rejected, &[]),
            Stage::Established => {
                // An inject has no completion, so its caller takes it as sent. What precedes it goes too.
                while let Some(&op) = self.links[id].output.backlog.back()
                    && self.ops[op].can_withdraw()
                {
                    self.links[id].output.backlog.pop_back();
                    self.withdraw(op, CLOSED);
                }
                let link = &mut self.links[id];
                (link.stage, link.closing_since, link.express_below) = (Stage::Closing, Some(now), 0);
                self.mark_busy(id);
            }
            _ => self.end_link(id, CLOSED),
        }
    }

    /// Ends a closing link once the peer's side holds every completed send, or at the deadline.
    pub(super) fn continue_closing<T: Transport>(&mut self, transport: &mut T, id: Id<Link>) {
        let (now, in_transit) = (transport.now(), transport.in_transit(id.into()));
        let link = &self.links[id];
        let waited = now.saturating_sub(link.closing_since.unwrap_or(now));
        let output = &link.output;
        let safe =
            output.unsent_injects == 0 && output.written.saturating_sub(in_transit as u64) >= output.promised;
        let parted = link.path.lingers || (output.said_goodbye && in_transit == 0) || waited >= GOODBYE_TIME;
        if waited < self.config.close_timeout && !(safe && parted) {
            if link.deadline.is_none() {
                self.set_deadline(id, Some(now + CLOSING_TICK));
            }
            return;
        }
        if !safe {
            self.endpoints[link.endpoint].abandoned.push(link.address.clone());
        }
        self.links[id].output.kept_promises = safe;
        self.end_link(id, CLOSED);
    }

    /// Closes an ended link, and then dials again or fails everything that depends on it.
    pub(super) fn tear_down<T: Transport>(&mut self, transport: &mut T, id: Id<Link>) {
        let link = &mut self.links[id];
        let mut fault = link.fault.take().unwrap_or(CLOSED);
        if fault.kind() != ErrorKind::Cancelled {
            fault = fault.with_peer(&link.address);
        }
        let quiet = !std::mem::take(&mut link.attached) || transport.close(id.into());
        self.no_longer_stranger(id);
        let remote = self.links[id].remote;
        let primary = remote.filter(|remote| self.remotes[*remote].link == Some(id));
        let reached = self.links[id].handshake.as_ref().map(|handshake| handshake.reached);
        if primary.is_some() && reached.is_some() && self.try_again(id, fault, transport.now()) {
            return;
        }
        match fault.kind() {
            ErrorKind::Cancelled | ErrorKind::PeerClosed => tracing::debug!(%fault, "link closed"),
            _ => tracing::warn!(%fault, "link failed"),
        }
        let orderly = matches!(fault.kind(), ErrorKind::Cancelled | ErrorKind::PeerClosed);
        self.tally.links_lost += u64::from(!orderly && reached.is_none());
        self.fail_ops(id, fault, quiet);
        self.fail_landings(id, fault, quiet);
        if let Some(remote) = remote {
            self.remotes[remote].successor.take_if(|successor| *successor == id);
        }
        // A link may also have handed its place to a successor just now.
        if primary.is_some_and(|remote| self.remotes[remote].link == Some(id)) {
            self.lose_primary(id, fault, orderly);
        }
        self.free_link(id);
    }

    /// Decides what follows a handshake that failed. Returns whether the link will dial again.
    fn try_again(&mut self, id: Id<Link>, fault: Fault, now: Duration) -> bool {
        let (link, timeout) = (&self.links[id], self.config.timeouts.connect);
        let (endpoint, remote) = (&self.endpoints[link.endpoint], link.remote());
        if endpoint.ended.is_some() {
            return false;
        }
        if let Some(successor) =
            self.remotes[remote].successor.filter(|other| self.links[*other].stage == Stage::Parked)
        {
            self.hand_over(id, successor);
            return false;
        }
        let (rdm, directed) = (endpoint.role != Role::Msg, self.remotes[remote].directed > 0);
        let wanted = directed || self.remotes[remote].inject_waits || !link.output.backlog.is_empty();
        let handshake = self.handshake(id);
        let rest = Duration::from_millis(1 << handshake.dials.min(7));
        if fault.kind() == ErrorKind::PeerLost {
            // A listener rightly drops a dialler that is too busy to answer, however often that happens.
            let slow = handshake.dials > 0 && now >= handshake.dialled_at + timeout / 2;
            handshake.dropped = if slow { 1 } else { handshake.dropped + 1 };
            let allowed = if rdm { wanted } else { handshake.reached == Stage::Dialling };
            if !allowed || handshake.dropped > MAX_DROPPED {
                return false;
            }
        } else {
            // A receive may be posted before its peer is up. A peer that was there and has gone is lost.
            let early = handshake.dropped == 0 && handshake.since.is_some_and(|since| now < since + timeout);
            if !(directed && early && fault.kind() == ErrorKind::Unreachable) {
                return false;
            }
            self.fail_ops(id, fault, true);
            self.tell_injects(id, fault);
        }
        self.return_loan(id);
        let link = &mut self.links[id];
        link.output = Output::with_backlog(std::mem::take(&mut link.output.backlog));
        (link.input, link.grant, link.allowance) = Default::default();
        (link.stage, link.to_admit) = (Stage::Resting, false);
        self.set_deadline(id, Some(now + rest));
        true
    }

    fn tell_injects(&mut self, id: Id<Link>, fault: Fault) {
        let remote = &mut self.remotes[self.links[id].remote()];
        if std::mem::take(&mut remote.inject_waits) {
            remote.dial_fault = Some(fault);
        }
    }

    /// The link that operations went by is gone.
    fn lose_primary(&mut self, id: Id<Link>, fault: Fault, orderly: bool) {
        self.tell_injects(id, fault);
        let link = &mut self.links[id];
        let (owner, remote, handshake) = (link.endpoint, link.remote(), link.handshake.take());
        self.remotes[remote].link = None;
        if self.endpoints[owner].role == Role::Msg {
            self.end_endpoint(owner, fault);
            let endpoint = &self.endpoints[owner];
            let name = endpoint.bindings().id;
            endpoint.tell(match handshake {
                Some(handshake) => Event::failed(name, fault, handshake.refusal_data),
                None => Event::shutdown(name, (!orderly).then_some(fault)),
            });
            return self.fail_receives_of(owner, fault);
        }
        self.fail_directed(remote, fault);
        if self.remotes[remote].links == 1 {
            return;
        }
        let others = self.links.select(|other| other.remote == Some(remote));
        let at = |stage: Stage| others.iter().copied().find(|other| self.links[*other].stage == stage);
        match (at(Stage::Parked), at(Stage::Established).or(at(Stage::Welcomed))) {
            (Some(successor), _) => self.promote(successor),
            (None, second) => self.remotes[remote].link = second,
        }
    }
}
