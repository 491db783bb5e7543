//! A place for one connection of a bond, and the dials that fill it.
//!
//! The side that made the link *leads*, and only its dials become members. The other side's only ask whether the
//! bond is still there, and so find out at once when the leader has died.

use std::time::Duration;

use ferrofab_core::{Address, ErrorKind, Fault};
use zerocopy::{FromBytes, IntoBytes};

use super::MAX_LANES;
use super::joining::Heard;
use super::member::Rank;
use super::rail::Rail;
use super::rails::{Place, Rails, Use};
use super::wire::{Card, Challenge, Greeting, MAGIC, Response, Secret, answer};
use crate::LinkId;
use crate::faults::is_refusal;

/// A dial that has not reached the peer's host by then starts again, since a kernel would wait ever longer.
pub(super) const UNANSWERED: Duration = Duration::from_secs(1);
/// The rest between dials doubles, from a millisecond up to this.
const LONGEST_REST: Duration = Duration::from_secs(1);

pub(super) struct Dial {
    pub(super) place: Place,
    greeting: Greeting,
    since: Duration,
    pub(super) heard: Heard,
}

pub(super) struct Lane {
    pub(super) way: usize,
    pub(super) rank: Rank,
    to: Address,
    pub(super) dial: Option<Dial>,
    rests_until: Duration,
    rest: Duration,
}

/// What has come of a dial.
pub(super) enum Outcome {
    /// The listener has proved the secret, and has been answered.
    Joined(Place),
    Known,
    /// Nobody listens, or whoever does has no such bond.
    Gone,
    /// It was in the hands of the peer's host for so long, and then cut off.
    Dropped(Duration),
    Failed(Fault),
}

/// Pairs each rail with one of the peer's of its medium: one on its network if there is any, and otherwise by order.
pub(super) fn lanes(rails: &[Rail], theirs: &Card, peer: &Address) -> Vec<Lane> {
    let mut lanes = Vec::new();
    for (index, rail) in rails.iter().enumerate() {
        let of_medium = theirs.rails.iter().filter(|(medium, _)| *medium == rail.medium as u8);
        let mut candidates =
            Vec::from_iter(of_medium.map(|(_, address)| match address.socket().zip(peer.socket()) {
                Some((any, mut known)) if any.ip().is_unspecified() => {
                    known.set_port(any.port());
                    known.into()
                }
                _ => address.clone(),
            }));
        let is_near = |to: &Address| {
            rail.interface.as_ref().zip(to.socket()).is_some_and(|(own, to)| own.is_on_network(to.ip()))
        };
        if candidates.iter().any(is_near) {
            candidates.retain(is_near);
        }
        let nth = rails[..index].iter().filter(|other| other.medium == rail.medium).count();
        let Some(to) = candidates.iter().cycle().nth(nth) else { continue };
        let rank = if rail.spare { Rank::Spare } else { Rank::Rail };
        let (rests_until, rest) = (Duration::ZERO, Duration::ZERO);
        let lane = || Lane { way: index + 1, rank, to: to.clone(), dial: None, rests_until, rest };
        lanes.extend(std::iter::repeat_with(lane).take(rail.connections));
    }
    lanes.truncate(MAX_LANES);
    lanes
}

impl Lane {
    /// When it may dial next.
    pub(super) fn rests_until(&self) -> Duration {
        self.rests_until
    }

    /// Its next dial will start at once.
    pub(super) fn refresh(&mut self) {
        self.rests_until = Duration::ZERO;
        self.rest = Duration::ZERO;
    }

    /// Starts to dial for the bond of `link`. With the lane's `number`, that is to join it.
    pub(super) fn start(
        &mut self,
        rails: &mut Rails,
        link: LinkId,
        secret: &Secret,
        number: Option<u16>,
    ) -> Option<Outcome> {
        let greeting = Greeting {
            magic: MAGIC,
            joins: number.is_some().into(),
            lane: number.unwrap_or(0).to_le_bytes(),
            bond: secret.id(),
            nonce: rails.secrets.draw(),
        };
        let place = Place { way: self.way, link: rails.books.connections[self.way].insert(Use::Of(link)) };
        let (since, way) = (rails.now(), &mut rails.ways[self.way]);
        if let Err(fault) = way.connect(place.link, None, &self.to, greeting.as_bytes()) {
            rails.books.connections[self.way].remove(place.link);
            self.pause(since);
            return Some(if is_refusal(fault) { Outcome::Gone } else { Outcome::Failed(fault) });
        }
        way.flush(place.link);
        self.dial = Some(Dial { place, greeting, since, heard: Heard::default() });
        None
    }

    fn pause(&mut self, now: Duration) {
        self.rests_until = now + self.rest;
        self.rest = (2 * self.rest).clamp(Duration::from_millis(1), LONGEST_REST);
    }

    pub(super) fn give_up(&mut self, rails: &mut Rails) {
        self.dial.take().into_iter().for_each(|dial| rails.close(dial.place));
    }

    /// Whether its greeting has yet to leave.
    pub(super) fn flush(&mut self, rails: &mut Rails) -> bool {
        self.dial.as_ref().is_some_and(|Dial { place, .. }| {
            rails.ways[place.way].flush(place.link);
            rails.ways[place.way].held(place.link) > 0
        })
    }

    /// Whether it waits only for the peer's program to poll.
    pub(super) fn has_reached(&self, rails: &mut Rails) -> bool {
        self.dial.as_ref().is_some_and(|Dial { place, .. }| rails.ways[place.way].in_transit(place.link) == 0)
    }

    /// Goes on with its dial. `delivered` is how much of the peer's stream has arrived, and `peer_polls` whether it is heard from.
    pub(super) fn go_on(
        &mut self,
        rails: &mut Rails,
        secret: &Secret,
        (delivered, peer_polls): (u64, bool),
        now: Duration,
    ) -> Option<Outcome> {
        let Dial { place, greeting, since, heard } = self.dial.as_ref()?;
        let outcome =
            match (heard.bytes.first().copied(), Challenge::read_from_bytes(&heard.bytes), heard.fault) {
                (Some(answer::KNOWN), ..) if greeting.joins == 0 => Outcome::Known,
                // Another program may have the port by now.
                (Some(first), ..) if first != answer::CHALLENGE || greeting.joins == 0 => Outcome::Gone,
                (_, _, Some(fault)) if is_refusal(fault) => Outcome::Gone,
                (_, _, Some(fault)) if fault.kind() == ErrorKind::PeerLost => {
                    Outcome::Dropped(now.saturating_sub(*since))
                }
                (_, _, Some(fault)) => Outcome::Failed(fault),
                (Some(answer::CHALLENGE), Ok(Challenge { nonce, proof, .. }), _) => {
                    let response = Response {
                        proof: secret.proof(true, greeting, &nonce).into(),
                        acknowledged: delivered,
                    };
                    let way = &mut rails.ways[place.way];
                    if secret.proof(false, greeting, &nonce) != proof {
                        Outcome::Failed(Fault::new(
                            ErrorKind::Unauthorised,
                            &"a rail's listener does not know the job key",
                        ))
                    } else if way.send(place.link, response.as_bytes(), &[]).is_none() {
                        Outcome::Dropped(now.saturating_sub(*since))
                    } else if let Err(fault) = way.admit(place.link) {
                        Outcome::Failed(fault)
                    } else {
                        Outcome::Joined(self.dial.take()?.place)
                    }
                }
                _ if now >= *since + UNANSWERED && !self.has_reached(rails) => Outcome::Failed(Fault::new(
                    ErrorKind::TimedOut,
                    &"the peer's host does not answer on a rail",
                )),
                // An RDMA dial does not say how far it has got.
                _ if peer_polls && now >= *since + 2 * UNANSWERED => Outcome::Failed(Fault::new(
                    ErrorKind::TimedOut,
                    &"the peer answers on other rails, and not on this",
                )),
                _ => return None,
            };
        self.give_up(rails);
        self.pause(now);
        Some(outcome)
    }
}

#[cfg(test)]
mod tests {
    use std::net::SocketAddr;

    use ferrofab_os::interfaces::Interface;

    use super::*;
    use crate::Medium;
    use crate::testing::Pipe;

    fn address(text: &str) -> Address {
        text.parse::<SocketAddr>().unwrap().into()
    }

    #[test]
    fn rails_pair_by_network_and_else_by_order_within_a_medium() {
        let rail = |medium, own: &str| {
            let mut interface = Interface::loopback();
            interface.address = own.parse().unwrap();
            interface.network = "any/24".into();
            Rail {
                interface: Some(interface),
                ..Rail::new("", medium, &address(own), || Ok(Pipe::default()))
            }
        };
        let theirs = [(Medium::Tcp, "10.0.2.9:1"), (Medium::Tcp, "10.0.1.9:2"), (Medium::Verbs, "0.0.0.0:3")];
        let rails = theirs.map(|(medium, at)| (medium as u8, address(at))).into();
        let card = Card { resume_timeout: Duration::ZERO, window: 0, rails };
        let ours = [
            rail(Medium::Tcp, "10.0.1.1:0"),
            Rail { connections: 2, ..rail(Medium::Tcp, "10.0.7.1:0") },
            rail(Medium::Own, "10.0.2.1:0"),
            rail(Medium::Verbs, "10.0.3.1:0"),
        ];
        let found = Vec::from_iter(
            lanes(&ours, &card, &address("10.0.9.9:77")).into_iter().map(|lane| (lane.way, lane.to)),
        );
        let wanted = [(1, "10.0.1.9:2"), (2, "10.0.1.9:2"), (2, "10.0.1.9:2"), (4, "10.0.9.9:3")];
        assert_eq!(found, wanted.map(|(way, to)| (way, address(to))));
    }
}
