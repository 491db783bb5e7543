//! Which receive takes which message.

use ferrofab_core::{CompletionLevel, ErrorKind, Operation, Peek, Peer, SharedReceiveContext};

use super::support::{First, eager_and_rendezvous, every_path, iterations};
use crate::{Failure, Link, Outcome, Side};

const TOP: u64 = 1 << 63;

pub fn ignore_masks(side: &Side) -> Outcome {
    /// The tags of the messages, in the order sent.
    const MESSAGES: [Option<u64>; 10] = [
        Some(0x1300),
        None,
        Some(0x12ab),
        Some(0x1200),
        Some(0x1200),
        Some(u64::MAX),
        Some(0),
        Some(TOP | 0x1200),
        None,
        Some(0x1200),
    ];
    /// The tag and mask of each receive in the order posted, and the message that it must take.
    const RECEIVES: [(Option<u64>, u64, u64); 10] = [
        // An older exact receive wins over a wildcard, whose ignored bits may hold anything.
        (Some(0x1200), 0, 3),
        (Some(0x1255), 0xff, 2),
        // Tag 0 is not "untagged".
        (Some(0), 0, 6),
        // An older wildcard wins over an exact receive.
        (Some(0x1200), 0xff, 4),
        (Some(0x1200), 0, 9),
        (None, 0, 1),
        (Some(TOP), !TOP, 5),
        (Some(0), u64::MAX, 0),
        (Some(0x1200), TOP, 7),
        // No mask makes an untagged receive take a tagged message.
        (None, u64::MAX, 8),
    ];
    let link = side.link()?;
    every_path(&link, |size, first| {
        let send = || {
            (0..).zip(MESSAGES).try_for_each(|(id, tag)| {
                link.send_numbered(id, size, tag.map_or(link.to(), |tag| link.to().tag(tag)))
            })
        };
        let receive = || {
            RECEIVES.into_iter().try_for_each(|(tag, mask, id)| {
                link.recv_numbered(id, size, tag.map_or(link.any(), |tag| link.any().tag(tag)).ignore(mask))
            })
        };
        first.post(&link, send, receive)?;
        for ((id, tag), done) in (0..).zip(MESSAGES).zip(link.queue.numbered(MESSAGES.len() as u64)?) {
            ensure_eq!((done.tagged, done.tag), (tag.is_some(), tag.unwrap_or(0)), "the tag of {id}");
            if side.is_server() {
                link.check_numbered(&done, id, size)?;
            }
        }
        Ok(())
    })
}

pub fn directed(side: &Side) -> Outcome {
    let links = side.links(2, |_, config| config)?;
    two_senders(&links, [0, 0], None)
}

/// The senders reach the context through one of its endpoints, and then each through its own.
pub fn directed_on_shared_context(side: &Side) -> Outcome {
    let context = side.domain.shared_receive_context(&side.queue()?.raw)?;
    let links = side.links(2, |_, config| config.shared_receive(&context))?;
    two_senders(&links, [0, 0], Some(&*context))?;
    two_senders(&links, [0, 1], Some(&*context)).map_err(|failure| failure.during("through two endpoints"))
}

/// Two client endpoints send, each to the server's endpoint that `destinations` gives it: messages 0 to 2 from
/// the one, then 3 to 5 from the other. A directed receive is posted through the endpoint that its sender reaches,
/// and any other to `shared`, if there is one.
fn two_senders(
    links: &[Link<'_>],
    destinations: [usize; 2],
    shared: Option<&dyn SharedReceiveContext>,
) -> Outcome {
    /// The sender that each receive names, in the order posted, and the message that it must take.
    const RECEIVES: [(Option<usize>, u64); 6] =
        [(Some(1), 3), (None, 0), (Some(0), 1), (Some(1), 4), (None, 2), (None, 5)];
    let side = links[0].side;
    let senders = [links[0].peer, links[1].peer];
    let mut links = links.to_vec();
    if side.is_client() {
        links[0].peer = senders[destinations[0]];
        links[1].peer = senders[destinations[1]];
    }
    let link = &links[0];
    let round = |size: usize, first: First, tag: Option<u64>| -> Outcome {
        let post = || {
            RECEIVES.into_iter().try_for_each(|(sender, id)| {
                let mut options = link.any().peer(sender.and_then(|sender| senders[sender]));
                options.tag = tag;
                let Some(shared) = shared.filter(|_| sender.is_none()) else {
                    let through = &links[sender.map_or(0, |sender| destinations[sender])];
                    return through.recv_numbered(id, size, options);
                };
                Ok(side.post(Vec::with_capacity(size), |memory| shared.recv(memory, &options.context(id)))??)
            })
        };
        if side.is_server() && first == First::Receives {
            post()?;
        }
        for (ids, from) in [0..3, 3..6].into_iter().zip(&links) {
            side.barrier()?;
            if side.is_server() {
                link.await_mark()?;
                continue;
            }
            let options = tag.map_or(from.to(), |tag| from.to().tag(tag));
            ids.into_iter().try_for_each(|id| from.send_numbered(id, size, options))?;
            from.mark()?;
        }
        if side.is_server() && first == First::Messages {
            post()?;
        }
        for (id, done) in (0..).zip(link.queue.numbered(6)?).filter(|_| side.is_server()) {
            link.check_numbered(&done, id, size)?;
            ensure_eq!(done.peer, senders[id as usize / 3], "the source of message {id}");
        }
        Ok(())
    };
    every_path(link, |size, first| [None, Some(7)].into_iter().try_for_each(|tag| round(size, first, tag)))
}

/// A connection has one peer, so the one that a post names does not matter.
pub fn peer_is_ignored(side: &Side) -> Outcome {
    let link = side.link()?;
    let nobody = Peer::from_index(77);
    every_path(&link, |size, first| {
        let send = || link.send_numbered(0, size, link.to().peer(nobody));
        first.post(&link, send, || link.recv_numbered(0, size, link.any().peer(nobody)))?;
        side.pattern(0).check(link.queue.success()?.bytes(), size)
    })
}

pub fn peek_claim_discard(side: &Side) -> Outcome {
    const TAGS: [u64; 6] = [0x10, 0x21, 0x21, 0x30, 0x40, 0x40];
    let link = side.link()?;
    let tagged = |tag| link.any().tag(tag);
    let peek = |options, action| link.endpoint.peek(&options, action);
    let claim = |options| -> Outcome<_> {
        peek(options, Peek::Claim)?.and_then(|found| found.claim).ok_or(Failure::new("nothing was claimed"))
    };
    for size in eager_and_rendezvous(side)? {
        ensure_eq!(peek(tagged(0).ignore(u64::MAX), Peek::Look)?, None);
        side.barrier()?;
        if side.is_client() {
            for (id, tag) in (0..).zip(TAGS) {
                link.send_numbered(id, size, link.to().tag(tag).data(id))?;
            }
            link.mark()?;
            // The send of a discarded message succeeds.
            link.queue.numbered(TAGS.len() as u64)?;
            continue;
        }
        link.await_mark()?;
        for action in [Peek::Look, Peek::Claim, Peek::Discard] {
            ensure_eq!(peek(tagged(0x99), action)?, None, "{action:?} of a tag that nobody sent");
            match peek(link.any(), action) {
                // `TAGGED` promises a peek at tagged messages only.
                Err(fault) if fault.kind() == ErrorKind::Unsupported => {}
                found => ensure_eq!(found?, None, "{action:?} of an untagged message"),
            }
        }

        // Looking leaves the message where it is.
        for _ in 0..2 {
            let found = peek(tagged(0x10).peer(link.peer), Peek::Look)?;
            let found = found.map(|found| (found.len, found.tag, found.data, found.peer, found.claim));
            ensure_eq!(found, Some((size, 0x10, Some(0), link.peer, None)));
        }
        link.collect(0, size, tagged(0x10))?;

        // A claim takes the oldest match out of every other receive's reach, and works once.
        let claimed = claim(tagged(0x20).ignore(0xf))?;
        link.collect(2, size, tagged(0x21))?;
        let done = link.collect(1, size, tagged(0x99).claim(claimed))?;
        ensure_eq!((done.tag, done.data), (0x21, Some(1)));
        let again = link.endpoint.recv(vec![0].into(), &link.any().claim(claimed));
        ensure_err!(again, ErrorKind::InvalidArgument);

        let claimed = claim(tagged(0x30))?;
        link.endpoint.discard(claimed)?;
        ensure_err!(link.endpoint.discard(claimed), ErrorKind::InvalidArgument);

        ensure_eq!(peek(tagged(0x40), Peek::Discard)?.map(|found| found.data), Some(Some(4)));
        link.collect(5, size, tagged(0x40))?;
    }
    link.carries_on()
}

/// The receiver takes the newest first, so no unmatched message may hold up a later one.
pub fn unexpected(side: &Side) -> Outcome {
    let [eager, rendezvous] = eager_and_rendezvous(side)?;
    let link = side.link()?;
    let count = iterations(side, 300);
    let size = |id: u64| if id.is_multiple_of(30) { rendezvous } else { id as usize % (eager + 1) };
    let tag = |id: u64| side.pattern(id).number();
    for id in 0..count {
        link.send_numbered(id, size(id), link.to().tag(tag(id)))?;
    }
    link.mark()?;
    link.await_mark()?;
    for id in (0..count).rev() {
        link.recv(Vec::with_capacity(size(id)), &link.any().tag(tag(id)).context(count + id))?;
    }
    for (id, done) in (0..).zip(&link.queue.numbered(2 * count)?[count as usize..]) {
        ensure_eq!(done.tag, tag(id));
        side.pattern(id).check(done.bytes(), size(id))?;
    }
    link.carries_on()
}

pub fn cancel_receive(side: &Side) -> Outcome {
    let link = side.link()?;
    let cancel = |context| link.endpoint.cancel(context);
    let kinds =
        [link.any(), link.any().tag(1), link.any().tag(0).ignore(1), link.any().tag(1).peer(link.peer)];
    for (size, options) in eager_and_rendezvous(side)?.into_iter().flat_map(|size| kinds.map(|k| (size, k))) {
        if side.is_client() {
            side.barrier()?;
            link.deliver(2, size, options.tag.map_or(link.to(), |_| link.to().tag(1)))?;
            continue;
        }
        // Of two receives with one context, the older goes.
        link.recv(vec![7; 5], &options.context(2))?;
        link.recv_numbered(2, size, options)?;
        ensure!(!cancel(3), "a context that was never posted was cancelled");
        ensure!(cancel(2), "a posted receive could not be cancelled");
        let done = link.queue.failure(ErrorKind::Cancelled)?;
        ensure_eq!((done.operation, done.context, done.len), (Operation::Recv, 2, 0));
        ensure_eq!(done.memory.capacity(), 5, "the capacity of the buffer that came back");
        side.barrier()?;
        link.check_numbered(&link.queue.success()?, 2, size)?;
        ensure!(!cancel(2), "a receive was cancelled after it had completed");
    }
    link.carries_on()
}

/// A fence behind a send that waits for its match keeps an operation from starting.
pub fn cancel_send(side: &Side) -> Outcome {
    let link = side.link()?;
    link.establish()?;
    if side.is_client() {
        link.send_numbered(0, 10, link.to().level(CompletionLevel::Matched))?;
        link.send_numbered(2, 10, link.to().fence())?;
        link.send_numbered(1, 10, link.to().fence())?;
        ensure!(link.endpoint.cancel(2), "a send that had not started could not be cancelled");
        let done = link.queue.failure(ErrorKind::Cancelled)?;
        ensure_eq!((done.operation, done.context), (Operation::Send, 2));
        side.pattern(2).check(done.bytes(), 10)?;
        side.barrier()?;
        link.queue.numbered(2)?;
    } else {
        side.barrier()?;
        link.collect(0, 10, link.any())?;
        link.collect(1, 10, link.any())?;
    }
    link.carries_on()
}
