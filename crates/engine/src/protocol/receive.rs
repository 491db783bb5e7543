//! Receive contexts, and the calls that post, peek at and cancel their receives.

use ferrofab_core::{
    Claim, Completion, EndpointId, Envelope, Fault, Memory, Operation, Peek, RecvOptions, Refused,
};

use super::arrival::Message;
use super::credit::Budget;
use super::endpoint::Role;
use super::operation::check_memory;
use super::transmit::HOMELESS;
use super::{CANCELLED, Endpoint, Multi, Queue, Remote, State, invalid, would_block};
use crate::Transport;
use crate::matching::{ANY, Pattern, Posted, PostedId, Source, Unexpected};
use crate::slab::{Id, Weak};

pub(super) const READ_ONLY: Fault = invalid(&"a shared buffer cannot be written");

/// One matching queue. Index 0 of each pair is for untagged messages, and 1 for tagged ones.
pub(crate) struct ReceiveContext {
    pub(super) posted: [Posted<Receive>; 2],
    pub(super) unexpected: [Unexpected<Message>; 2],

    pub(super) budget: Budget,
    /// Where receives that end without a message complete.
    pub(super) queue: Id<Queue>,
    pub(super) owner: EndpointId,
    /// How many of its endpoints take no more posts. While any does, a post must look at its own.
    pub(super) closing: usize,
}

impl ReceiveContext {
    /// A shared context's owner is [`EndpointId::NONE`].
    pub(crate) fn new(queue: Id<Queue>, owner: EndpointId) -> Self {
        let (posted, unexpected, budget) = Default::default();
        Self { posted, unexpected, budget, queue, owner, closing: 0 }
    }

    pub(super) fn is_shared(&self) -> bool {
        self.owner == EndpointId::NONE
    }
}

#[derive(Default)]
pub(super) struct Receive {
    pub(super) memory: Memory,
    pub(super) context: u64,
    /// While posted, the buffer to cut pieces from. Once matched, the buffer that `memory` is a piece of.
    pub(super) multi: Option<Id<Multi>>,
    pub(super) silent: bool,
    /// One more than the longest message that the express lane may put here, or zero if it may put none.
    pub(super) express_below: usize,
}

#[inline(always)]
pub(super) fn pattern(options: &RecvOptions, source: Source) -> (usize, Pattern) {
    match options.tag {
        Some(tag) => (1, Pattern { tag, ignore: options.ignore, source }),
        None => (0, Pattern { tag: 0, ignore: 0, source }),
    }
}

/// Who a receive is posted through.
#[derive(Clone, Copy)]
pub(crate) struct Poster {
    pub(crate) context: Id<ReceiveContext>,
    pub(crate) endpoint: Option<Id<Endpoint>>,
}

impl State {
    /// The sender that a receive names, if it names one.
    fn wanted_source(&mut self, poster: Poster, options: &RecvOptions) -> Result<Option<Id<Remote>>, Fault> {
        let Some(id) = poster.endpoint else {
            let directed =
                invalid(&"a shared context has no peers; post a directed receive through an endpoint");
            return options.peer.map_or(Ok(None), |_| Err(directed));
        };
        let endpoint = &self.endpoints[id];
        match (endpoint.role, options.peer) {
            _ if endpoint.closed => endpoint.check_usable().map(|()| None),
            (Role::Rdm(vector), Some(peer)) => self.route(id, vector, peer).map(Some),
            _ => Ok(None),
        }
    }

    pub(crate) fn recv<T: Transport>(
        &mut self,
        transport: &mut T,
        poster: Poster,
        memory: Memory,
        options: &RecvOptions,
    ) -> Result<(), Refused> {
        let remote = match check_receive(&memory, options).and_then(|()| self.wanted_source(poster, options))
        {
            Ok(remote) => remote,
            Err(fault) => return Err(Refused::new(fault, memory)),
        };
        let receive = |memory| Receive {
            memory,
            context: options.context,
            multi: None,
            silent: options.silent,
            express_below: 0,
        };
        if let Some(claim) = options.claim {
            match self.take_claimed(poster.context, claim) {
                Ok(message) => self.deliver_kept(receive(memory), message),
                Err(fault) => return Err(Refused::new(fault, memory)),
            }
            return Ok(());
        }
        let (class, pattern) = pattern(options, remote.map_or(ANY, Id::number));
        let context = &mut self.receive_contexts[poster.context];
        let mut found = context.unexpected[class].find(&pattern);
        // What arrived before a connection ended can still be received, but nothing more will come.
        let ended = poster.endpoint.filter(|_| !context.is_shared()).and_then(|id| self.endpoints[id].ended);
        match (found, ended) {
            (Some(id), _) if options.multi.is_none() => {
                let message = context.unexpected[class].remove(id);
                self.deliver_kept(receive(memory), message);
                return Ok(());
            }
            (None, Some(fault)) => return Err(Refused::new(fault, memory)),
            (None, _) if context.posted[class].len() >= self.config.receive_depth => {
                return Err(Refused::new(would_block(&"the receive context is full"), memory));
            }
            _ => {}
        }
        let mut receive = receive(memory);
        if let Some(min_free) = options.multi {
            let multi = self.open_multi(poster.context, &mut receive, min_free);
            while let Some(id) = found {
                let len = self.receive_contexts[poster.context].unexpected[class].get(id).arrival.len;
                let (piece, spent) = self.carve(multi, len);
                if let Some(piece) = piece {
                    let message = self.receive_contexts[poster.context].unexpected[class].remove(id);
                    self.deliver_kept(piece, message);
                }
                if spent {
                    self.retire(multi, Ok(()));
                    return Ok(());
                }
                found = self.receive_contexts[poster.context].unexpected[class].find(&pattern);
            }
            if let Some(fault) = ended {
                self.retire(multi, Err(fault));
                return Ok(());
            }
        }
        if receive.multi.is_none() && !receive.silent && receive.memory.is_contiguous() {
            receive.express_below = receive.memory.capacity().wrapping_add(1);
        }
        *self.receive_contexts[poster.context].posted[class].push(pattern) = receive;
        if let Some(remote) = remote {
            self.remotes[remote].directed += 1;
            // Only a link can tell that the peer has died.
            if self.remotes[remote].link.is_none() {
                self.link_to(remote);
                self.serve(transport);
            }
        }
        Ok(())
    }

    pub(crate) fn peek(
        &mut self,
        poster: Poster,
        options: &RecvOptions,
        action: Peek,
    ) -> Result<Option<Envelope>, Fault> {
        let (class, pattern) = pattern(options, self.wanted_source(poster, options)?.map_or(ANY, Id::number));
        let context = &mut self.receive_contexts[poster.context];
        let Some(id) = context.unexpected[class].find(&pattern) else { return Ok(None) };
        let arrival = context.unexpected[class].get(id).arrival;
        let mut envelope = Envelope::default();
        (envelope.len, envelope.tag, envelope.data) = (arrival.len, arrival.tag, arrival.data());
        envelope.peer = self.remotes[arrival.origin.remote].peer;
        match action {
            Peek::Claim => {
                let claimed = self.claimed.insert(context.unexpected[class].remove(id));
                envelope.claim = Some(Claim::from_raw(self.claimed.downgrade(claimed).to_bits()));
            }
            Peek::Discard => {
                let message = context.unexpected[class].remove(id);
                self.drop_message(message);
            }
            _ => {}
        }
        Ok(Some(envelope))
    }

    pub(crate) fn discard(&mut self, context: Id<ReceiveContext>, claim: Claim) -> Result<(), Fault> {
        self.take_claimed(context, claim).map(|message| self.drop_message(message))
    }

    fn take_claimed(&mut self, context: Id<ReceiveContext>, claim: Claim) -> Result<Message, Fault> {
        let kept_here = |id: &Id<Message>| {
            let remote = &self.remotes[self.claimed[*id].arrival.origin.remote];
            self.endpoints[remote.endpoint].bindings().receive == context
        };
        let id =
            Weak::from_bits(claim.to_raw()).and_then(|weak| self.claimed.upgrade(weak)).filter(kept_here);
        let stale = invalid(&"the claim was used already, or belongs to another endpoint or to a closed one");
        id.map(|id| self.claimed.remove(id)).ok_or(stale)
    }

    /// Drops the unmatched messages that came through an endpoint.
    pub(super) fn purge_messages(&mut self, context: Id<ReceiveContext>, endpoint: Id<Endpoint>) {
        let through = |message: &Message| self.remotes[message.arrival.origin.remote].endpoint == endpoint;
        let (unexpected, claimed) = (&mut self.receive_contexts[context].unexpected, &mut self.claimed);
        let mut messages: Vec<Message> =
            claimed.select(through).into_iter().map(|id| claimed.remove(id)).collect();
        for queue in unexpected {
            messages.extend(queue.select(through).into_iter().map(|id| queue.remove(id)));
        }
        messages.into_iter().for_each(|message| self.drop_message(message));
    }

    pub(crate) fn cancel(&mut self, poster: Poster, wanted: u64) -> bool {
        let oldest =
            self.receive_contexts[poster.context].posted.iter().enumerate().find_map(|(class, posted)| {
                Some((class, *posted.select(|receive, _| receive.context == wanted).first()?))
            });
        match oldest {
            Some((class, id)) => self.fail_posted(poster.context, class, id, CANCELLED),
            None => return poster.endpoint.is_some_and(|endpoint| self.cancel_op(endpoint, wanted)),
        }
        true
    }

    /// Fails the posted receives whose source passes `test`.
    pub(crate) fn fail_receives(
        &mut self,
        context: Id<ReceiveContext>,
        fault: Fault,
        test: impl Fn(&Self, Source) -> bool,
    ) {
        for class in 0..2 {
            for id in self.receive_contexts[context].posted[class].select(|_, source| test(self, source)) {
                self.fail_posted(context, class, id, fault);
            }
        }
    }

    pub(super) fn fail_directed(&mut self, remote: Id<Remote>, fault: Fault) {
        if self.remotes[remote].directed > 0 {
            let context = self.endpoints[self.remotes[remote].endpoint].bindings().receive;
            self.fail_receives(context, fault, |_, source| source == remote.number());
        }
    }

    /// Fails the receives that only this endpoint could have served.
    pub(super) fn fail_receives_of(&mut self, endpoint: Id<Endpoint>, fault: Fault) {
        let context = self.endpoints[endpoint].bindings().receive;
        if !self.receive_contexts[context].is_shared() {
            self.fail_receives(context, fault, |_, _| true);
        } else if self.endpoints[endpoint].remotes.values().any(|remote| self.remotes[*remote].directed > 0) {
            self.fail_receives(context, fault, |state, source| {
                Id::new(source).is_some_and(|remote| state.remotes[remote].endpoint == endpoint)
            });
        }
    }

    fn fail_posted(
        &mut self,
        context: Id<ReceiveContext>,
        class: usize,
        id: PostedId<Receive>,
        fault: Fault,
    ) {
        let (receive, remote) = self.unpost(context, class, id);
        if let Some(multi) = receive.multi {
            return self.retire(multi, Err(fault));
        }
        let ReceiveContext { queue, owner, .. } = self.receive_contexts[context];
        let mut completion = Completion::new(Operation::Recv, receive.context, owner, receive.memory);
        (completion.status, completion.tagged) = (Err(fault), class == 1);
        completion.peer = remote.and_then(|remote| self.remotes[remote].peer);
        self.queues[queue].push(completion);
        let owner = match remote {
            Some(remote) => self.endpoints[self.remotes[remote].endpoint].bindings,
            None => self
                .endpoints
                .iter()
                .filter_map(|(_, endpoint)| endpoint.bindings)
                .find(|each| each.id == owner),
        };
        self.count(owner.and_then(|owner| owner.receives), false);
    }

    pub(super) fn unpost(
        &mut self,
        context: Id<ReceiveContext>,
        class: usize,
        id: PostedId<Receive>,
    ) -> (Receive, Option<Id<Remote>>) {
        let (receive, source) = self.receive_contexts[context].posted[class].remove(id);
        let (receive, remote) = (std::mem::take(receive), Id::new(source));
        if let Some(remote) = remote {
            self.remotes[remote].directed -= 1;
        }
        (receive, remote)
    }
}

fn check_receive(memory: &Memory, options: &RecvOptions) -> Result<(), Fault> {
    check_memory(memory, 0)?;
    if !memory.is_writable() {
        Err(READ_ONLY)
    } else if options.silent && !memory.is_raw() {
        Err(HOMELESS)
    } else if options.multi.is_some()
        && (!memory.is_contiguous() || memory.capacity() == 0 || options.claim.is_some())
    {
        Err(invalid(&"a multi-receive takes one buffer that is not empty, and no claim"))
    } else {
        Ok(())
    }
}
