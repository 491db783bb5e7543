//! Matching and cancelling among thousands of entries, where a provider may keep an index in place of a list.
//!
//! Both sides work out the same seeded plan, and a plain list says what must happen.

use std::cmp::Reverse;

use ferrofab_core::{Capabilities, ErrorKind, Operation};

use super::support::{First, iterations, least};
use crate::{Failure, Link, Outcome, Pattern, Side};

const SIZE: usize = 8;
/// Every tag has this bit and no mask ignores it, so no receive takes a mark.
const COMMUNICATOR: u64 = 1 << 40;
/// The bits that MPI keeps for its protocol, and ignores in every receive.
const PROTOCOL: u64 = 0xf << 60;
const ANY_TAG: u64 = PROTOCOL | 0xffff_ffff;
/// The messages that one sender sends before the other has its turn.
const TURN: usize = 250;
/// The cost of the plan grows with the square of the depth.
const DEEPEST: u64 = 30_000;

/// How many entries a queue gets. Both sides call it.
fn depth(side: &Side) -> Outcome<usize> {
    let asked = iterations(side, 2000).min(DEEPEST) as usize;
    least(side, side.info.attributes.receive_depth.min(asked))
}

#[derive(Clone, Copy)]
struct Message {
    sender: usize,
    tag: u64,
}

#[derive(Clone, Copy, Debug)]
struct Receive {
    sender: Option<usize>,
    tag: u64,
    ignore: u64,
}

impl Message {
    /// Tags repeat, both within a sender's turn and from one sender to the other.
    fn numbered(id: usize, random: Pattern) -> Self {
        let protocol = if random.number().is_multiple_of(4) { random.and(1).number() & PROTOCOL } else { 0 };
        Self { sender: id / TURN % 2, tag: COMMUNICATOR | protocol | (id / 2 % 400) as u64 }
    }
}

impl Receive {
    /// One of the receives that `message` fits. Its ignored bits hold noise.
    fn fitting(message: Message, random: Pattern) -> Self {
        let ignore = match random.number() % 32 {
            0 => ANY_TAG,
            1..4 => 1 << (random.and(1).number() % 32),
            4..8 => PROTOCOL | 0x3,
            8..12 => 0xf0,
            12..18 => 0,
            _ => PROTOCOL,
        };
        let sender = Some(message.sender).filter(|_| !random.and(2).number().is_multiple_of(3));
        Self { sender, tag: message.tag ^ (random.and(3).number() & ignore), ignore }
    }

    fn fits(self, message: Message) -> bool {
        (self.tag ^ message.tag) & !self.ignore == 0 && self.sender.is_none_or(|it| it == message.sender)
    }
}

/// The order of the receives, against that of the messages that they were made to fit.
#[derive(Clone, Copy, Debug)]
enum Order {
    Reversed,
    Shuffled,
}

/// Messages and receives that pair off with none left over.
struct Pairing {
    /// In the order sent.
    messages: Vec<Message>,
    /// In the order posted, each with the number of the message that it must take.
    receives: Vec<(Receive, u64)>,
}

impl Pairing {
    /// Gives each message the oldest receive that fits. Giving each receive the oldest message that fits
    /// makes the same pairs, so it does not matter which come first.
    fn new(count: usize, order: Order, random: Pattern) -> Self {
        let random = |purpose: u64, id: usize| random.and(purpose).and(id as u64);
        let offered: Vec<_> = (0..count).map(|id| Message::numbered(id, random(0, id))).collect();
        let mut ids: Vec<_> = (0..count).collect();
        match order {
            Order::Reversed => ids.reverse(),
            Order::Shuffled => ids.sort_by_cached_key(|id| random(1, *id).number()),
        }
        let mut receives: Vec<_> =
            ids.into_iter().map(|id| (Receive::fitting(offered[id], random(2, id)), None)).collect();
        // A wide mask takes another's message. What then has no partner is left out, which changes no pair.
        let mut messages = Vec::new();
        for message in offered {
            let oldest =
                receives.iter_mut().find(|(receive, taken)| taken.is_none() && receive.fits(message));
            if let Some((_, taken)) = oldest {
                *taken = Some(messages.len() as u64);
                messages.push(message);
            }
        }
        let receives = receives.into_iter().filter_map(|(receive, taken)| Some((receive, taken?))).collect();
        Self { messages, receives }
    }
}

pub fn masked_posted(side: &Side) -> Outcome {
    masked(side, First::Receives)
}

pub fn masked_unexpected(side: &Side) -> Outcome {
    masked(side, First::Messages)
}

/// Two client endpoints send to the server's first.
fn masked(side: &Side, first: First) -> Outcome {
    let count = depth(side)?;
    let mut links = side.links(2, |_, config| config)?;
    if side.is_client() {
        links[1].peer = links[0].peer;
    }
    for order in [Order::Reversed, Order::Shuffled] {
        let pairing = Pairing::new(count, order, side.pattern(order as u64));
        let outcome = if side.is_client() {
            send_in_turns(&links, &pairing.messages)
        } else {
            receive_paired(&links, &pairing, first)
        };
        outcome.map_err(|failure| failure.during(format_args!("{order:?}")))?;
    }
    links[0].carries_on()
}

fn turns(messages: &[Message]) -> impl Iterator<Item = &[Message]> {
    messages.chunk_by(|one, next| one.sender == next.sender)
}

/// A turn starts once the last has arrived, since two senders have no order otherwise.
fn send_in_turns(links: &[Link<'_>], messages: &[Message]) -> Outcome {
    let mut sent = 0;
    for turn in turns(messages) {
        let link = &links[turn[0].sender];
        link.side.barrier()?;
        for message in turn {
            link.send_numbered(sent, SIZE, link.to().tag(message.tag))?;
            sent += 1;
        }
        link.mark()?;
    }
    links[0].queue.numbered(sent).map(drop)
}

fn receive_paired(links: &[Link<'_>], pairing: &Pairing, first: First) -> Outcome {
    let Pairing { messages, receives } = pairing;
    let link = &links[0];
    let post = || {
        receives.iter().try_for_each(|(receive, id)| {
            let source = receive.sender.and_then(|sender| links[sender].peer);
            link.recv_numbered(*id, SIZE, link.any().peer(source).tag(receive.tag).ignore(receive.ignore))
        })
    };
    if first == First::Receives {
        post()?;
    }
    for _ in turns(messages) {
        link.side.barrier()?;
        link.await_mark()?;
    }
    if first == First::Messages {
        post()?;
    }
    // Each is checked as it comes, since a wrong match may leave a later receive waiting for ever.
    let mut waiting = vec![true; messages.len()];
    for _ in messages {
        let done = link.queue.success()?;
        let id = done.context as usize;
        ensure!(waiting.get(id) == Some(&true), "a completion too many: {done:?}");
        waiting[id] = false;
        let expected = (messages[id].tag, links[messages[id].sender].peer);
        ensure_eq!((done.tag, done.peer), expected, "the tag and source in the receive for message {id}");
        link.check_numbered(&done, done.context, SIZE)?;
    }
    Ok(())
}

/// A receive that may be cancelled, by its place in the order posted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Posted(u64);

impl Posted {
    const TAGS: u64 = 101;

    /// Every fifth has one of four contexts, which are shared from end to end of the queue.
    fn context(self) -> u64 {
        if self.0.is_multiple_of(5) { self.0 % 20 } else { self.0 }
    }

    /// Tells a receive from its neighbours with the same context.
    fn capacity(self) -> usize {
        SIZE + (self.0 % 251) as usize
    }

    fn tag(self) -> u64 {
        self.0 % Self::TAGS
    }

    fn post(self, link: &Link<'_>) -> Outcome {
        let directed = self.0.is_multiple_of(2) && link.side.claims(Capabilities::DIRECTED_RECV);
        let ignore = if self.0.is_multiple_of(3) { 0 } else { PROTOCOL };
        let options = link.any().peer(link.peer.filter(|_| directed)).tag(self.tag()).ignore(ignore);
        link.recv(Vec::with_capacity(self.capacity()), &options.context(self.context()))
    }

    /// Cancels by its context, of which it must be the oldest receive.
    fn cancel(self, link: &Link<'_>) -> Outcome {
        ensure!(link.endpoint.cancel(self.context()), "{self:?} could not be cancelled");
        let done = link.queue.failure(ErrorKind::Cancelled)?;
        let found = (done.operation, done.context, done.memory.capacity());
        let expected = (Operation::Recv, self.context(), self.capacity());
        ensure_eq!(found, expected, "the operation, context and capacity after cancelling {self:?}");
        Ok(())
    }
}

#[derive(Clone, Copy, Debug)]
enum Place {
    Newest,
    Oldest,
    Middle,
}

/// Messages are matched between the runs of cancels, so that cancels also meet a queue that has been searched.
pub fn cancel_many(side: &Side) -> Outcome {
    let count = depth(side)?;
    let link = side.link()?;
    let mut standing: Vec<_> = (0..count as u64).map(Posted).collect();
    if side.is_server() {
        standing.iter().try_for_each(|posted| posted.post(&link))?;
    }
    for (tag, place) in [(90, Place::Newest), (60, Place::Oldest), (30, Place::Middle)] {
        let during = |failure: Failure| failure.during(format_args!("from the {place:?}"));
        for _ in 0..count / 4 {
            let named = match place {
                Place::Newest => standing[standing.len() - 1],
                Place::Oldest => standing[0],
                Place::Middle => standing[standing.len() / 2],
            };
            let oldest = standing.iter().take_while(|each| each.context() != named.context()).count();
            let cancelled = standing.remove(oldest);
            if side.is_server() {
                cancelled.cancel(&link).map_err(during)?;
            }
        }
        fill(&link, standing.extract_if(.., |each| each.tag() == tag).collect()).map_err(during)?;
    }
    fill(&link, standing).map_err(|failure| failure.during("the remaining receives"))?;
    for posted in (0..count as u64).map(Posted) {
        ensure!(!link.endpoint.cancel(posted.context()), "{posted:?} was cancelled after it had ended");
    }
    link.carries_on()
}

/// Sends each of `receives` its own number, highest tag first. They are all that stand with their tags.
fn fill(link: &Link<'_>, mut receives: Vec<Posted>) -> Outcome {
    link.side.barrier()?;
    if link.side.is_client() {
        receives.sort_by_key(|each| Reverse(each.tag()));
        return receives
            .iter()
            .try_for_each(|each| link.inject(&each.0.to_le_bytes(), &link.to().tag(each.tag())));
    }
    let mut filled = Vec::new();
    for _ in &receives {
        let done = link.queue.success()?;
        let Ok(number) = done.bytes().try_into() else {
            return Err(Failure::new(format!("a message of another length: {done:?}")));
        };
        let posted = Posted(u64::from_le_bytes(number));
        let expected = (posted.context(), posted.capacity());
        ensure_eq!((done.context, done.memory.capacity()), expected, "the receive in place of {posted:?}");
        filled.push(posted);
    }
    filled.sort_unstable();
    ensure_eq!(filled, receives, "the list of receives that were filled");
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pairing_stays_deep_and_holds_when_the_messages_come_first() {
        for order in [Order::Reversed, Order::Shuffled] {
            let Pairing { messages, receives } = Pairing::new(2000, order, Pattern::new(1));
            assert!(messages.len() > 1500, "only {} pairs are left", messages.len());
            let mut waiting: Vec<_> = (0..).zip(messages).collect();
            for (receive, id) in receives {
                let oldest = waiting.iter().position(|(_, message)| receive.fits(*message)).unwrap();
                assert_eq!(waiting.remove(oldest).0, id, "{receive:?}");
            }
            assert!(waiting.is_empty());
        }
    }
}
