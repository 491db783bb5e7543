//! One bond: which connections it has, what it does for more, and when it gives up.

use std::time::Duration;

use ferrofab_core::{Address, ErrorKind, Fault};
use ferrofab_os::internal::after_unlock;

use super::MAX_LANES;
use super::lane::{Lane, Outcome, UNANSWERED, lanes};
use super::member::{Health, Member, Rank, STALL};
use super::rails::{Place, Rails};
use super::stream::{Hindrance, Stream};
use super::wire::{Card, Secret};
use crate::LinkId;
use crate::faults::violation;

/// How often a bond that is not at rest looks at its members, and acknowledges what no traffic has.
const TICK: Duration = Duration::from_millis(100);
/// How often it looks for what no descriptor announces.
const PACE: Duration = Duration::from_millis(1);

/// For this long after a member has broken, a refused dial means that the peer has gone, even if stalled ones are left.
/// Otherwise it may only be a firewall, and the stall a peer that is busy.
const SUSPICION: Duration = Duration::from_secs(5);

const GONE: Fault =
    Fault::new(ErrorKind::PeerLost, &"the connection broke, and the peer has ended or restarted");
const CLOSED: Fault = Fault::new(ErrorKind::PeerLost, &"the connection ended without a goodbye");
const EXPIRED: Fault =
    Fault::new(ErrorKind::TimedOut, &"the link broke, and did not resume within resume_timeout");
const FUTILE: Fault = Fault::new(
    ErrorKind::TimedOut,
    &"new connections are made, but no data gets through them; check that both hosts and the path have one MTU",
);

/// The new connections that one lane has made since the peer last acknowledged anything.
struct Futility {
    lane: Option<u16>,
    acknowledged: u64,
    latest: Duration,
    /// The time between them, but for what a peer that was not polling may have taken.
    time: Duration,
    /// A connection has timed out since the latest.
    timed_out: bool,
}

pub(super) struct Bond {
    link: LinkId,
    peer: Address,
    pub(super) secret: Secret,
    pub(super) leads: bool,
    pub(super) stream: Stream,
    pub(super) lanes: Vec<Lane>,
    /// Whether it keeps every lane filled. Until then it has its first connection alone.
    spreads: bool,
    resume_timeout: Duration,
    /// The bytes of the link's handshake that are still to be written as they are.
    pub(super) plain: usize,
    /// How long it has had no member, as far as that counts against `resume_timeout`.
    outage: Option<Duration>,
    /// It has had no good member since the last event.
    interrupted: bool,
    /// A dial has found the peer gone, since a member last worked.
    refused: bool,
    suspicious_until: Duration,
    futility: Option<Futility>,
    /// Why its last member or dial ended.
    cause: Fault,
    /// Why it has ended.
    pub(super) fault: Option<Fault>,
    last_look: Duration,
    next_tick: Option<Duration>,
    /// Where the two streams stood at the last tick.
    stamp: (u64, u64),
    /// When it is to be served even if nothing arrives.
    pub(super) due: Option<Duration>,
    /// It is among the busy ones.
    pub(super) listed: bool,
}

impl Bond {
    /// Makes a bond of a link. The leader has no `plain` bytes left, and the other side has its welcome.
    pub(super) fn new(
        rails: &mut Rails,
        link: LinkId,
        (secret, card, peer): (Secret, &Card, Address),
        plain: usize,
    ) -> Self {
        rails.books.tallies[0].connections += 1;
        let (plan, leads) = (&rails.plan, plain == 0);
        let window = plan.window.min(card.window as usize);
        let mut stream = Stream::new(link, window);
        let health = if leads { Health::Good } else { Health::New };
        stream.members.push(Member::new(Place { way: 0, link }, None, Rank::First, health, window));
        let mut lanes = lanes(&plan.rails, card, &peer);
        // To ask, one connection on a rail is enough.
        lanes.dedup_by(|one, other| !leads && one.way == other.way);
        Self {
            link,
            peer,
            secret,
            leads,
            stream,
            lanes,
            spreads: plan.spreads,
            resume_timeout: plan.resume_timeout.min(card.resume_timeout),
            plain,
            outage: None,
            interrupted: false,
            refused: false,
            suspicious_until: Duration::ZERO,
            futility: None,
            cause: CLOSED,
            fault: None,
            last_look: rails.now(),
            next_tick: None,
            stamp: (0, 0),
            due: Some(Duration::ZERO),
            listed: false,
        }
    }

    /// Whether it has no timer, and so must be served when anything moves.
    pub(super) fn is_at_rest(&self) -> bool {
        self.next_tick.is_none()
    }

    /// Writes what it can. Returns whether it is to try again after the next poll.
    pub(super) fn write(&mut self, rails: &mut Rails) -> bool {
        let hindrance = if self.fault.is_none() { self.stream.write(rails) } else { Hindrance::None };
        if self.is_at_rest() || hindrance == Hindrance::Time {
            let now = rails.now();
            let tick = *self.next_tick.get_or_insert(now + TICK);
            self.wake_at(if hindrance == Hindrance::Time { now + PACE } else { tick });
        }
        hindrance != Hindrance::None
    }

    fn wake_at(&mut self, time: Duration) {
        self.due = Some(self.due.map_or(time, |due| due.min(time)));
    }

    /// Takes every step that is due. Returns whether it is to be served again after the next poll.
    pub(super) fn serve(&mut self, rails: &mut Rails, now: Duration) -> bool {
        self.due = None;
        self.stream.stirred = false;
        // A program that has not polled has not tried to resume either.
        let elapsed =
            now.saturating_sub(std::mem::replace(&mut self.last_look, now)).min(self.resume_timeout / 4);
        self.outage = self.outage.filter(|_| self.stream.members.is_empty()).map(|outage| outage + elapsed);
        self.drop_ended(rails, now);
        let at_rest = self.next_tick.take_if(|tick| *tick <= now).is_some() && self.tick(rails, now);
        let greeting = self.fill_lanes(rails, now);
        self.note_recovery(rails);
        self.fault = self.fault.or_else(|| self.verdict(rails, now));
        let waits =
            self.lanes.iter().any(|lane| lane.dial.is_some()) || self.outage.is_some() || self.refused;
        let asked = self.stream.members.iter().any(|member| member.answer_due);
        if at_rest && !waits && !asked {
            return false;
        }
        let busy = self.write(rails);
        self.next_tick.into_iter().for_each(|tick| self.wake_at(tick));
        busy || greeting
    }

    fn remove(&mut self, rails: &mut Rails, index: usize) -> Member {
        self.stream.unload(rails, index);
        let member = self.stream.members.remove(index);
        rails.close(member.place);
        rails.books.tallies[member.place.way].connections -= 1;
        member
    }

    /// Closes the members that have ended, and those whose successor the peer has taken.
    fn drop_ended(&mut self, rails: &mut Rails, now: Duration) {
        let is_over = |members: &[Member], member: &Member| {
            let follows = |other: &Member| other.lane == member.lane && other.is_good();
            member.fault.is_some() || (member.health == Health::Replaced && members.iter().any(follows))
        };
        while let Some(index) =
            self.stream.members.iter().position(|member| is_over(&self.stream.members, member))
        {
            let member = self.remove(rails, index);
            let Some(fault) = member.fault else { continue };
            self.cause = fault;
            self.futility.iter_mut().for_each(|it| it.timed_out |= fault.kind() == ErrorKind::TimedOut);
            if member.health != Health::Replaced && self.stream.end.is_none() {
                rails.books.tallies[member.place.way].failures += 1;
                let (peer, rail) = (self.peer.clone(), rails.name(member.place.way));
                after_unlock(move || tracing::warn!(%peer, %rail, %fault, "a connection of a link broke"));
            }
            self.interrupted |= self.stream.rank().is_none();
            self.suspicious_until = now + SUSPICION;
            if self.stream.members.is_empty() {
                // A host that has died is not waited for twice, but every lane gets to dial.
                let silence = member.stuck_for(now).unwrap_or(rails.plan.peer_timeout);
                let spent = if fault.kind() == ErrorKind::TimedOut { silence } else { Duration::ZERO };
                self.outage = Some(spent.min(self.resume_timeout.saturating_sub(UNANSWERED)));
            }
        }
    }

    /// Passes over the members that have stalled, and takes back those that move again. Returns whether it is at rest.
    fn tick(&mut self, rails: &mut Rails, now: Duration) -> bool {
        let stamp = (self.stream.replay.end(), self.stream.delivered());
        let mut at_rest = self.stream.tidy(std::mem::replace(&mut self.stamp, stamp) == stamp);
        for index in 0..self.stream.members.len() {
            let member = &mut self.stream.members[index];
            let stuck = member.watch(&mut *rails.ways[member.place.way], now);
            at_rest &= stuck.is_none();
            let (peer, way) = (&self.peer, member.place.way);
            match (member.health, stuck.is_some_and(|time| time >= STALL)) {
                (Health::Good, true) => {
                    member.health = Health::Stalled;
                    self.stream.unload(rails, index);
                    let (peer, rail) = (peer.clone(), rails.name(way));
                    after_unlock(move || tracing::info!(%peer, %rail, "a connection of a link has stalled"));
                }
                (Health::Stalled, false) => {
                    member.health = Health::Good;
                    let (peer, rail) = (peer.clone(), rails.name(way));
                    after_unlock(move || tracing::info!(%peer, %rail, "a connection of a link moves again"));
                }
                _ => {}
            }
        }
        at_rest && self.stream.replay.next().is_none()
    }

    /// Whether a member works, or is about to.
    fn works(member: &Member) -> bool {
        matches!(member.health, Health::New | Health::Good)
    }

    /// Starts, follows and gives up dials. Returns whether a greeting has yet to leave.
    fn fill_lanes(&mut self, rails: &mut Rails, now: Duration) -> bool {
        let mut greeting = false;
        let peer_polls = self.stamp.1 != self.stream.delivered();
        for index in 0..self.lanes.len() {
            let number = Some(index as u16).filter(|_| self.leads);
            let members = &self.stream.members;
            let cut_off = !members.iter().any(Self::works);
            let vacant = number.is_some() && !members.iter().any(|it| it.lane == number && Self::works(it));
            self.spreads |= members.iter().all(|member| member.lane.is_some());
            let lane = &mut self.lanes[index];
            if self.stream.end.is_some() || !(cut_off || (self.spreads && vacant)) {
                lane.give_up(rails);
                if !members.iter().any(|it| it.lane == number && it.health == Health::New) {
                    lane.refresh();
                }
                continue;
            }
            let outcome = lane.go_on(rails, &self.secret, (self.stream.delivered(), peer_polls), now);
            let joined = matches!(outcome, Some(Outcome::Joined(_)));
            outcome.into_iter().for_each(|outcome| self.on_dial(rails, index, outcome));
            let hopeless =
                (self.refused && cut_off) || self.outage.is_some_and(|time| time >= self.resume_timeout);
            if self.lanes[index].dial.is_none() && !joined && !hopeless {
                // In a forked child, the link is its parent's.
                if self.lanes[index].rests_until() <= now && rails.process == std::process::id() {
                    let outcome = self.lanes[index].start(rails, self.link, &self.secret, number);
                    outcome.into_iter().for_each(|outcome| self.on_dial(rails, index, outcome));
                }
                if self.lanes[index].dial.is_none() {
                    self.wake_at(self.lanes[index].rests_until().max(now + PACE));
                }
            }
            greeting |= self.lanes[index].flush(rails);
        }
        greeting
    }

    fn on_dial(&mut self, rails: &mut Rails, lane: usize, outcome: Outcome) {
        match outcome {
            Outcome::Joined(place) => {
                let (number, rank) = (Some(lane as u16), self.lanes[lane].rank);
                while let Some(old) = self
                    .stream
                    .members
                    .iter()
                    .position(|it| it.lane == number && it.health == Health::Replaced)
                {
                    self.remove(rails, old);
                }
                if let Some(old) = self.stream.members.iter().position(|member| member.lane == number) {
                    self.stream.members[old].health = Health::Replaced;
                    self.stream.unload(rails, old);
                }
                self.add(rails, Member::new(place, number, rank, Health::New, self.stream.window()));
            }
            // The leader has a deadline of its own.
            Outcome::Known => self.outage = self.outage.and(Some(Duration::ZERO)),
            Outcome::Gone => {
                let members = &self.stream.members;
                let is_lost = !members.iter().any(Self::works) && rails.now() < self.suspicious_until;
                self.refused |= members.is_empty() || is_lost;
                let (peer, rail) = (self.peer.clone(), rails.name(self.lanes[lane].way));
                after_unlock(move || tracing::debug!(%peer, %rail, "a dial on a rail was refused"));
            }
            Outcome::Dropped(time) => self.outage = self.outage.map(|outage| outage.saturating_sub(time)),
            Outcome::Failed(fault) => {
                let (peer, rail) = (self.peer.clone(), rails.name(self.lanes[lane].way));
                after_unlock(move || tracing::debug!(%peer, %rail, %fault, "a dial on a rail failed"));
            }
        }
    }

    /// Takes a connection by which the leader has proved the secret, and said how much of the stream it has.
    pub(super) fn join(&mut self, rails: &mut Rails, place: Place, lane: u16, acknowledged: u64) {
        while let Some(old) = self.stream.members.iter().position(|member| member.lane == Some(lane)) {
            self.remove(rails, old);
        }
        if usize::from(lane) >= MAX_LANES || !self.stream.replay.acknowledge(acknowledged) {
            self.fault.get_or_insert(violation(&"a connection that joins with a wrong lane or position"));
        }
        let rank =
            if rails.rail(place.way).is_some_and(|rail| rail.spare) { Rank::Spare } else { Rank::Rail };
        let member = Member::new(place, Some(lane), rank, Health::Good, self.stream.window());
        self.add(rails, member).answer_due = true;
    }

    /// Members are in the order of their lanes, which is that of the rails.
    fn add(&mut self, rails: &mut Rails, member: Member) -> &mut Member {
        self.note_futility(rails, member.lane);
        rails.books.tallies[member.place.way].connections += 1;
        let (peer, rail) = (self.peer.clone(), rails.name(member.place.way));
        after_unlock(move || tracing::info!(%peer, %rail, "a link has a new connection"));
        let index = self.stream.members.partition_point(|other| other.lane <= member.lane);
        self.stream.members.insert(index, member);
        &mut self.stream.members[index]
    }

    /// A path may pass a short handshake and drop every full packet. Its connections would be replaced for ever.
    fn note_futility(&mut self, rails: &Rails, lane: Option<u16>) {
        let (acknowledged, latest) = (self.stream.replay.acknowledged(), rails.now());
        let limit = self.resume_timeout.max(rails.plan.peer_timeout);
        let time = match self.futility.as_ref().filter(|earlier| earlier.acknowledged == acknowledged) {
            Some(earlier) if earlier.lane == lane => {
                self.fault = self.fault.or((earlier.time >= limit).then_some(FUTILE));
                let longest = if earlier.timed_out { rails.plan.peer_timeout } else { 2 * STALL };
                earlier.time + latest.saturating_sub(earlier.latest).min(longest)
            }
            Some(earlier) if latest < earlier.latest + limit => return,
            _ => Duration::ZERO,
        };
        let futility = Futility { lane, acknowledged, latest, time, timed_out: false };
        self.futility = (self.stream.replay.len() > 0).then_some(futility);
    }

    fn note_recovery(&mut self, rails: &mut Rails) {
        if self.stream.rank().is_none() {
            return;
        }
        self.outage = None;
        self.refused = false;
        if std::mem::take(&mut self.interrupted) {
            rails.books.links_resumed += 1;
            let peer = self.peer.clone();
            after_unlock(move || tracing::info!(%peer, "a link has resumed"));
        }
    }

    /// Why it must end, if it must.
    fn verdict(&mut self, rails: &mut Rails, now: Duration) -> Option<Fault> {
        let members = &self.stream.members;
        let cannot_resume = || {
            let has_no_way = self.resume_timeout.is_zero() || self.lanes.is_empty() || self.plain > 0;
            has_no_way || self.stream.end.is_some() || rails.process != std::process::id()
        };
        if self.stream.end.is_some_and(|end| self.stream.delivered() >= end) {
            Some(CLOSED)
        } else if members.is_empty() && cannot_resume() {
            Some(self.cause)
        } else if self.refused {
            let over = members.iter().all(|member| member.is_silent(now));
            (over && self.lanes.iter().all(|lane| lane.dial.is_none())).then_some(GONE)
        } else {
            let expired = members.is_empty() && self.outage.is_some_and(|time| time >= self.resume_timeout);
            // A peer that is alive but not polling is no failure.
            (expired && !self.lanes.iter().any(|lane| lane.has_reached(rails))).then_some(EXPIRED)
        }
    }

    pub(super) fn close(mut self, rails: &mut Rails) {
        self.stream.say_end(rails);
        self.lanes.iter_mut().for_each(|lane| lane.give_up(rails));
        while !self.stream.members.is_empty() {
            self.remove(rails, 0);
        }
    }
}
