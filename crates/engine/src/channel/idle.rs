//! Closing RDM links that nobody needs, and carrying on without them.
//!
//! A link is *retired* when its peer has been removed, and the longest idle are when there are too many or descriptors
//! run short. Posts pay nothing for that: a *sweep* tells the links in use by what they have moved since the last.

use std::time::Duration;

use ferrofab_core::{ErrorKind, Event, Fault};

use super::credit::{Allowance, Grant};
use super::{Channel, Channels, Common, Endpoints, Turn};
use crate::Transport;
use crate::deadlines::{Deadline, Subject};
use crate::endpoint::{Endpoint, Notice};
use crate::faults::CLOSED;
use crate::link::Stage;
use crate::names::{ChannelKey, RemoteKey};
use crate::slab::Id;
use crate::wire::feature;

/// The pause between sweeps starts at this, so a link is idle for at least this long before it is retired.
const SHORTEST_PAUSE: Duration = Duration::from_millis(1);
/// It doubles up to this while too few links are idle.
const LONGEST_PAUSE: Duration = Duration::from_millis(128);
/// A peer that has not answered after this long may never, so another is asked.
const ANSWER_TIME: Duration = Duration::from_millis(20);

#[derive(Default)]
pub(super) struct Sweeps {
    next: Option<Id<Deadline>>,
    pause: Duration,
    /// Descriptors have run low or out, and not enough links have been retired since.
    low: bool,
    out: bool,
}

/// What sweeps know of a channel.
#[derive(Default)]
pub(super) struct Activity {
    /// It changes with each frame that is sent, and each message or request that arrives.
    stamp: u32,
    /// It retires its link as soon as it is quiet.
    pub(super) unwanted: bool,
    /// When the stamp was found changed, in microseconds.
    seen_at: u64,
}

impl Activity {
    #[inline(always)]
    pub(super) fn note_use(&mut self) {
        self.stamp = self.stamp.wrapping_add(1);
    }
}

impl Channels {
    /// There is a new link, or descriptors have run `out`. Input cannot ask the time, so the sweep is due at once.
    pub(crate) fn sweep_soon(&mut self, out: bool, common: &mut Common) {
        let sweeps = &mut self.sweeps;
        sweeps.out |= out;
        if std::mem::take(&mut sweeps.pause) > SHORTEST_PAUSE || sweeps.next.is_none() {
            common.completions.deadlines.set(
                &mut sweeps.next,
                Duration::ZERO,
                Duration::ZERO,
                Subject::Sweep,
            );
        }
    }

    pub(super) fn sweep(&mut self, transport: &impl Transport, common: &mut Common) {
        self.sweeps.next.take().into_iter().for_each(|next| common.completions.deadlines.remove(next));
        self.sweeps.low |= self.sweeps.pause.is_zero() && transport.is_short_of_descriptors();
        let pressed = self.sweeps.out
            || self.sweeps.low
            || common.work.tally.links_open > common.config.max_links as u64;
        let open = if pressed { self.links.values().filter(|link| link.is_attached()).count() } else { 0 };
        let batch = if self.sweeps.out { open.div_ceil(8) } else { open / 8 * usize::from(self.sweeps.low) };
        let wanted = open.saturating_sub(common.config.max_links).max(batch);
        let now = transport.now();
        if self.sweeps.out {
            self.displace_dials(batch, now, common);
        }
        if wanted > 0 && self.retire_idle(wanted, now, common) {
            let sweeps = &mut self.sweeps;
            sweeps.pause = (2 * sweeps.pause).clamp(SHORTEST_PAUSE, LONGEST_PAUSE);
            common.completions.deadlines.set(&mut sweeps.next, now, sweeps.pause, Subject::Sweep);
        } else {
            self.sweeps = Sweeps::default();
        }
    }

    /// Ranks whose dials held all their descriptors could never answer one another.
    fn displace_dials(&mut self, count: usize, now: Duration, common: &mut Common) {
        for key in self.links.select(|link| link.is_unanswered(now)).into_iter().take(count) {
            self.links[key].displace(&mut common.agenda);
        }
    }

    /// Retires the links that have been idle longest. Returns whether another sweep is needed, and may help.
    fn retire_idle(&mut self, mut wanted: usize, now: Duration, common: &mut Common) -> bool {
        let now = now.as_micros() as u64;
        let mut idle = Vec::new();
        let mut hopeful = false;
        for key in self.table.select(|_| true) {
            let turn = self.turn(key, common);
            let stamp =
                (turn.link.written() as u32).wrapping_add(turn.channel.grant.messages_out() as u32 * 7919);
            let may_retire = turn.may_retire();
            let activity = &mut turn.channel.activity;
            if std::mem::replace(&mut activity.stamp, stamp) != stamp {
                activity.seen_at = now;
            }
            let age = Duration::from_micros(now - activity.seen_at);
            match turn.link.stage() {
                Stage::Retiring if age < ANSWER_TIME => wanted = wanted.saturating_sub(1),
                _ if may_retire && age >= SHORTEST_PAUSE && turn.is_quiet() => idle.push((age, key)),
                _ => hopeful |= may_retire,
            }
        }
        idle.sort_unstable_by_key(|(age, key)| (std::cmp::Reverse(*age), key.number()));
        for (_, key) in idle.iter().take(wanted) {
            let turn = self.turn(*key, common);
            turn.link.ask_to_retire(&mut turn.common.agenda);
        }
        hopeful && idle.len() < wanted
    }

    /// The peer has been removed from the address vector.
    pub(crate) fn dismiss(&mut self, remote: RemoteKey, common: &mut Common) {
        for key in self.channels_of(remote, common) {
            let mut turn = self.turn(key, common);
            turn.channel.activity.unwanted = true;
            if turn.link.stage() == Stage::Dormant {
                turn.link.end(CLOSED, &mut turn.common.agenda);
            }
            turn.schedule();
        }
    }

    /// A channel's link has retired. The channel gets another if posts wait or its peer is watched.
    pub(super) fn relink(
        &mut self,
        key: ChannelKey,
        now: Duration,
        endpoints: &mut Endpoints,
        common: &mut Common,
    ) {
        let Channel { origin, endpoint, link: old, successor, backlog, inject_waits, .. } = self.table[key];
        let successor = self.at_stage(successor, Stage::Parked);
        let remote = common.remotes.get(origin.remote);
        let matcher = &mut common.matchers[remote.bindings.matcher];
        let posts_wait = backlog.is_some() || inject_waits;
        let watched = matcher.waits_for(origin.remote)
            || (remote.peer.is_some() && endpoints[endpoint].reports_peers());
        if remote.channel != Some(key) || !(posts_wait || watched || successor.is_some()) {
            return;
        }
        let channel = &mut self.table[key];
        matcher.budget().leave(key, channel.grant.limit);
        channel.grant = Grant::default();
        channel.allowance = Allowance::default();
        channel.answers.clear();
        channel.successor = None;
        if let Some(successor) = successor {
            return self.hand_over(key, successor, common);
        }
        let address = remote.address.clone();
        let new = self.open_link(&mut endpoints[endpoint], address, common);
        self.table[key].link = new;
        self.links[old].set_channel(None);
        self.links[new].set_channel(Some(key));
        // Only a link can tell that a peer has died, so a watched one is dialled now and then.
        self.links[new].lie_dormant(now + common.config.timeouts.peer / 2, &mut common.agenda);
        if posts_wait {
            self.links[new].wake(&mut common.agenda);
        }
    }
}

impl Turn<'_> {
    /// The link that follows a retired one has reached another endpoint at the peer's address.
    pub(super) fn note_restart(&mut self, endpoint: &Endpoint) {
        let Channel { origin, peer, bindings, .. } = *self.channel;
        let address = self.remote().address.clone();
        let fault = Fault::new(ErrorKind::PeerLost, &"the peer has restarted").with_peer(&address);
        if !endpoint.keeps_receives() {
            self.common.fail_directed(origin.remote, fault);
        }
        if endpoint.reports_peers() {
            endpoint.tell(Notice::Event(Event::peer_gone(bindings.sends.endpoint, peer, address, fault)));
        }
    }

    fn may_retire(&self) -> bool {
        self.link.stage() == Stage::Established && self.link.has_feature(feature::RETIRING)
    }

    /// Whether nothing is under way in either direction. What waits in the backlog is not.
    pub(super) fn has_started_nothing(&self) -> bool {
        let channel = &*self.channel;
        let outgoing = channel.operations.len() > channel.totals.waiting || !channel.streams.is_empty();
        let incoming = channel.landings.len() > 0 || channel.write.is_some() || channel.target.is_some();
        !(outgoing || incoming || channel.rest.is_some())
    }

    pub(super) fn is_quiet(&self) -> bool {
        self.channel.backlog.is_none() && self.has_started_nothing()
    }

    #[cold]
    pub(super) fn retire_if_quiet(&mut self) {
        if self.may_retire() && self.is_quiet() {
            self.channel.activity.unwanted = false;
            self.link.ask_to_retire(&mut self.common.agenda);
        }
    }
}
