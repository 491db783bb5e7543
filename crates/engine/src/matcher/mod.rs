//! One receive context: receives that wait for a message, and messages that wait for a receive.
//!
//! Most messages fit the oldest receive, so a search starts there, with no hash. A queue is indexed only once a
//! search goes deep, and a match then costs one look-up for each mask in use, however long the queue is.
//!
//! An index holds, for one mask, the bits of the tag and of the source that the mask keeps, and a posting number picks the
//! oldest candidate. Cancelling, and failing the receives that name a peer, have indices of their own, which are
//! built when first needed.

mod budget;
mod message;
mod multi;
mod pattern;
mod posted;
#[cfg(test)]
mod tests;
mod unexpected;

use ferrofab_core::{Claim, EndpointId, ErrorKind, Fault, Memory, Operation, Peer, RecvOptions};
use hashbrown::HashMap;

use self::budget::Budget;
pub(crate) use self::message::{Arrival, Message, Payload, Receive, fill};
use self::multi::Multis;
pub(crate) use self::pattern::Pattern;
use self::posted::{Node, Posted};
use self::unexpected::Unexpected;
use crate::amount::Amount;
use crate::completions::{Completions, Outcome, Outlet};
use crate::deadlines::{Cause, Subject};
use crate::faults::{CANCELLED, invalid, would_block};
use crate::names::{ChannelKind, Origin, RemoteKey};
use crate::remotes::{Remote, Remotes, Source};
use crate::settings::Config;
use crate::slab::{Id, Weak};

/// Index 0 of each pair is for untagged messages, and 1 for tagged ones.
pub(crate) struct Matcher {
    posted: [Posted; 2],
    unexpected: [Unexpected; 2],
    postings: u64,
    depth: usize,
    claimed: HashMap<Claim, Message>,
    multis: Multis,
    budget: Budget,
    /// Where receives that end without a message complete. A shared context's has [`EndpointId::NONE`].
    outlet: Outlet,
}

impl Matcher {
    pub(crate) fn new(outlet: Outlet, config: &Config) -> Self {
        Self {
            posted: Default::default(),
            unexpected: Default::default(),
            postings: 0,
            depth: config.receive_depth,
            claimed: HashMap::new(),
            multis: Multis::new(outlet),
            budget: Budget::new(config.budget, config.reserve),
            outlet,
        }
    }

    pub(crate) fn is_shared(&self) -> bool {
        self.outlet.endpoint == EndpointId::NONE
    }

    pub(crate) fn budget(&mut self) -> &mut Budget {
        &mut self.budget
    }

    /// Starts to keep something for a sender.
    pub(crate) fn hold(&mut self, remote: &mut Remote, amount: Amount) {
        remote.held = remote.held + amount;
        self.budget.hold(amount);
    }

    /// Makes the newest entry in the sender's receive queue hold a credit, since it holds none of the program's memory.
    pub(crate) fn charge(&mut self, origin: Origin, remote: &mut Remote, completions: &mut Completions) {
        completions.queue(remote.bindings.receives.queue).charge_last(origin);
        self.hold(remote, Amount::message(0));
    }

    /// The fast path of a receive: posts it, if there is room and no message waits. Takes `memory` if it does.
    #[inline(always)]
    pub(crate) fn post_if_first(
        &mut self,
        pattern: Pattern,
        memory: &mut Memory,
        options: &RecvOptions,
    ) -> bool {
        let class = usize::from(pattern.tagged);
        let first = self.unexpected[class].is_empty() && self.posted[class].len() < self.depth;
        if first {
            self.push(pattern, || Receive::new(memory, options));
        }
        first
    }

    #[inline(always)]
    fn push(&mut self, pattern: Pattern, receive: impl FnOnce() -> Receive) -> Id<Node> {
        self.postings += 1;
        let number = self.postings;
        self.posted[usize::from(pattern.tagged)].push(|| Node { receive: receive(), pattern, number })
    }

    /// Whether a receive can be posted. After a connection has `ended`, it needs a message that came before.
    pub(crate) fn admit(&mut self, pattern: &Pattern, ended: Option<Fault>) -> Result<(), Fault> {
        let full = self.posted[usize::from(pattern.tagged)].len() >= self.depth;
        let obstacle = ended.or(full.then_some(would_block(&"the receive context is full")));
        obstacle.filter(|_| self.peek(pattern).is_none()).map_or(Ok(()), Err)
    }

    /// Readies a new receive. [`post`](Self::post) follows.
    pub(crate) fn open(&mut self, mut receive: Receive, options: &RecvOptions) -> Option<Receive> {
        if let Some(min_free) = options.multi {
            self.multis.open(&mut receive, min_free);
        }
        Some(receive)
    }

    /// Gives the receive in `left` the next waiting message that it matches, or else posts it. The caller delivers
    /// that message and calls again, since a multi-receive buffer may have room for more.
    pub(crate) fn post(
        &mut self,
        pattern: Pattern,
        left: &mut Option<Receive>,
        ended: Option<Fault>,
        completions: &mut Completions,
    ) -> Option<(Receive, Message)> {
        let receive = left.take()?;
        let unexpected = &mut self.unexpected[usize::from(pattern.tagged)];
        match (unexpected.find(&pattern), receive.multi, ended) {
            (Some(id), None, _) => return Some((receive, unexpected.remove(id))),
            (Some(id), Some(multi), _) => {
                let (piece, spent) = self.multis.cut(multi, unexpected.get(id).arrival.len);
                if spent {
                    self.multis.retire(multi, Ok(()), completions);
                } else {
                    *left = Some(receive);
                }
                return piece.map(|piece| (piece, unexpected.remove(id)));
            }
            (None, Some(multi), Some(fault)) => self.multis.retire(multi, Err(fault), completions),
            (None, ..) => {
                let deadline = receive.deadline;
                let id = self.push(pattern, || receive);
                if let Some(deadline) = deadline
                    && let Subject::Posted { place, .. } = &mut completions.deadlines.get(deadline).subject
                {
                    *place = id.number();
                }
            }
        }
        None
    }

    /// The fast path of an arrival: copies the payload into the receive that it matches and completes that, if it is
    /// a plain one with room. Returns whether it did.
    ///
    /// # Safety
    ///
    /// `payload` is readable for the length of the message.
    #[inline(always)]
    pub(crate) unsafe fn deliver_if_plain(
        &mut self,
        (arrival, payload): (&Arrival, *const u8),
        (source, peer): (Source, Option<Peer>),
        outlet: Outlet,
        completions: &mut Completions,
    ) -> bool {
        let posted = &mut self.posted[usize::from(arrival.tag.is_some())];
        let Some(id) = posted.find(arrival.tag.unwrap_or(0), source) else { return false };
        let Receive { memory, context, multi: None, silent: false, deadline: None } =
            &mut posted.get(id).receive
        else {
            return false;
        };
        if !memory.is_contiguous() || arrival.len > memory.capacity() {
            return false;
        }
        // SAFETY: the payload is there and fits, the memory of a receive is writable, and then it is filled.
        unsafe {
            ferrofab_os::internal::copy(payload, memory.as_ptr(), arrival.len);
            memory.set_filled(arrival.len);
        }
        completions.complete(outlet, Outcome { peer, ..arrival.outcome(*context) }, memory);
        posted.discard(id);
        true
    }

    /// Takes the receive that a message matches.
    pub(crate) fn take_receive(
        &mut self,
        arrival: &Arrival,
        source: Source,
        completions: &mut Completions,
    ) -> Option<Receive> {
        let posted = &mut self.posted[usize::from(arrival.tag.is_some())];
        loop {
            let id = posted.find(arrival.tag.unwrap_or(0), source)?;
            let Some(multi) = posted.get(id).receive.multi else { return Some(posted.remove(id).receive) };
            let (piece, spent) = self.multis.cut(multi, arrival.len);
            if spent {
                posted.discard(id);
                self.multis.retire(multi, Ok(()), completions);
            }
            if piece.is_some() {
                return piece;
            }
        }
    }

    /// Keeps a message that matched no receive.
    pub(crate) fn keep(&mut self, message: Message, remote: &mut Remote) {
        self.hold(remote, message.weight());
        let tag = message.arrival.tag;
        self.unexpected[usize::from(tag.is_some())].push(tag.unwrap_or(0), remote.source, message);
    }

    /// Completes a matched receive, whose memory has what it took of the message, unless `status` is a failure.
    pub(crate) fn complete(
        &mut self,
        (mut receive, arrival): (Receive, &Arrival),
        mut status: Result<(), Fault>,
        remote: &mut Remote,
        completions: &mut Completions,
    ) {
        let len = status.map_or(0, |()| receive.memory.len());
        let lost = status.map_or(0, |()| arrival.len - len);
        if lost > 0 {
            let truncated =
                Fault::new(ErrorKind::Truncated, &"the receive buffer is shorter than the message");
            status = Err(truncated.with_peer(&remote.address));
        }
        let Receive { context, multi, silent, deadline, .. } = receive;
        let costs_nothing = multi.is_some() && receive.memory.capacity() == 0;
        let outcome =
            Outcome { status, len, lost, peer: remote.peer, silent, deadline, ..arrival.outcome(context) };
        completions.complete(remote.bindings.receives, outcome, &mut receive.memory);
        if status.is_err() || !silent {
            completions.name_sender(remote.bindings.receives, remote.sender.as_ref());
            if costs_nothing {
                self.charge(arrival.origin, remote, completions);
            }
        }
        if let Some(multi) = multi {
            self.multis.piece_done(multi, completions);
        }
    }

    /// The oldest waiting message that fits.
    pub(crate) fn peek(&mut self, pattern: &Pattern) -> Option<Arrival> {
        let unexpected = &mut self.unexpected[usize::from(pattern.tagged)];
        unexpected.find(pattern).map(|id| unexpected.get(id).arrival)
    }

    /// Sets aside the message that [`peek`](Self::peek) finds.
    pub(crate) fn claim(&mut self, pattern: &Pattern, claim: Claim) {
        let unexpected = &mut self.unexpected[usize::from(pattern.tagged)];
        self.claimed.extend(unexpected.find(pattern).map(|id| (claim, unexpected.remove(id))));
    }

    pub(crate) fn take_claimed(&mut self, claim: Claim) -> Result<Message, Fault> {
        let stale = invalid(&"the claim was used already, or belongs to another endpoint or to a closed one");
        self.claimed.remove(&claim).ok_or(stale)
    }

    /// Takes out the waiting and claimed messages that pass `test`.
    pub(crate) fn extract(&mut self, mut test: impl FnMut(&Message) -> bool) -> Vec<Message> {
        let mut claimed = Vec::from_iter(self.claimed.extract_if(|_, message| test(message)));
        claimed.sort_unstable_by_key(|(claim, _)| claim.to_raw());
        claimed.into_iter().map(|(_, message)| message).chain(self.extract_unclaimed(test)).collect()
    }

    pub(crate) fn extract_unclaimed(&mut self, mut test: impl FnMut(&Message) -> bool) -> Vec<Message> {
        self.unexpected.iter_mut().flat_map(|queue| queue.extract(&mut test)).collect()
    }

    /// Takes out the waiting offer with this token that came by a channel, or else any of that channel's.
    pub(crate) fn take_offer(&mut self, channel: Weak<ChannelKind>, token: Option<u32>) -> Option<Message> {
        self.unexpected
            .iter_mut()
            .find_map(|queue| queue.find_offer(channel, token).map(|id| queue.remove(id)))
    }

    /// Whether a multi-receive buffer takes no more messages, and waits for some that it took.
    pub(crate) fn awaits_pieces(&self) -> bool {
        self.multis.awaits_pieces()
    }

    /// Fails a posted receive whose deadline has passed.
    pub(crate) fn expire(
        &mut self,
        tagged: bool,
        place: u32,
        remotes: &mut Remotes,
        completions: &mut Completions,
    ) {
        let node = self.posted[usize::from(tagged)].remove(Id::at(place));
        self.fail_node(node, Cause::Timeout.into(), remotes, completions);
    }

    /// Cancels the oldest receive with this context. Returns whether there was one.
    pub(crate) fn cancel(
        &mut self,
        context: u64,
        remotes: &mut Remotes,
        completions: &mut Completions,
    ) -> bool {
        self.fail_oldest(|posted| posted.oldest_with_context(context), CANCELLED, remotes, completions)
    }

    pub(crate) fn waits_for(&mut self, remote: RemoteKey) -> bool {
        self.posted.iter_mut().any(|posted| posted.oldest_directed_at(remote).is_some())
    }

    /// Before `remote` is lost: another endpoint that hears from the same address takes over what it can.
    pub(crate) fn hand_on(&mut self, remote: RemoteKey, remotes: &Remotes) {
        if let Some(heir) =
            (self.is_shared() && self.waits_for(remote)).then(|| remotes.heir(remote)).flatten()
        {
            self.posted.iter_mut().for_each(|posted| posted.hand_on(remote, heir));
        }
    }

    /// Fails the receives that name `remote`, or else all.
    pub(crate) fn fail(
        &mut self,
        remote: Option<RemoteKey>,
        fault: Fault,
        remotes: &mut Remotes,
        completions: &mut Completions,
    ) {
        let next = |posted: &mut Posted| match remote {
            Some(remote) => posted.oldest_directed_at(remote),
            None => posted.oldest(),
        };
        while self.fail_oldest(next, fault, remotes, completions) {}
    }

    /// Fails the older of the receives that `find` gives for the two classes. Returns whether there was one.
    fn fail_oldest(
        &mut self,
        find: impl Fn(&mut Posted) -> Option<Id<Node>>,
        fault: Fault,
        remotes: &mut Remotes,
        completions: &mut Completions,
    ) -> bool {
        let found = self
            .posted
            .iter_mut()
            .filter_map(|posted| find(posted).map(|id| (posted.get(id).number, id, posted)));
        let Some((_, id, posted)) = found.min_by_key(|(number, ..)| *number) else { return false };
        let node = posted.remove(id);
        self.fail_node(node, fault, remotes, completions);
        true
    }

    fn fail_node(&mut self, node: Node, fault: Fault, remotes: &mut Remotes, completions: &mut Completions) {
        let Node { mut receive, pattern, .. } = node;
        if let Some(multi) = receive.multi {
            return self.multis.retire(multi, Err(fault), completions);
        }
        let mut outlet = self.outlet;
        let mut outcome = Outcome::of(Operation::Recv, receive.context);
        outcome.status = Err(fault);
        outcome.deadline = receive.deadline;
        outcome.tag = pattern.tagged.then_some(0);
        if let Some(remote) = pattern.remote().map(|remote| remotes.get(remote)) {
            outlet.counter = remote.bindings.receives.counter;
            outcome.peer = remote.peer;
        }
        completions.complete(outlet, outcome, &mut receive.memory);
    }
}
