//! The lanes of a send: alone, or in a burst.

use ferrofab_core::{CompletionLevel, EndpointId, Memory, Operation, Peer, SendOptions};
use ferrofab_os::internal::SHORT;
use zerocopy::IntoBytes;

use crate::Transport;
use crate::limits::MAX_INJECT;
use crate::protocol::credit::top_up;
use crate::protocol::transmit::message_header;
use crate::protocol::{Amount, Endpoint, Link, Queue, State};
use crate::slab::Id;
use crate::wire::{HEADER, Header, flag};

/// The longest message in a burst. Beyond it, the copy outweighs what a burst saves.
const BURST: usize = 512;

/// A run of short sends on one busy link. All was checked at its start, and it is booked at its end.
#[derive(Default)]
pub(in crate::protocol) struct Burst {
    route: Option<Route>,
    sent: Amount,
}

struct Route {
    endpoint: Id<Endpoint>,
    peer: Option<Peer>,
    link: Id<Link>,
    queue: Id<Queue>,
    name: EndpointId,
    /// The link's credit when the burst began.
    credit: Amount,
    /// One more than the longest message that may join.
    below: usize,
}

impl State {
    /// Makes the link to `peer` the one that the next send tries first.
    #[inline(never)]
    fn aim(&mut self, endpoint: Id<Endpoint>, peer: Option<Peer>) -> Option<Id<Link>> {
        self.aimed = self.known_remote(endpoint, peer).and_then(|remote| remote.link);
        self.aimed
    }

    /// Sends `bytes`, which are the contents of `memory` unless this is an inject. Returns whether it did.
    #[inline(always)]
    fn express<T: Transport>(
        &mut self,
        transport: &mut T,
        endpoint: Id<Endpoint>,
        (bytes, memory): (&[u8], Option<&mut Memory>),
        options: &SendOptions,
    ) -> bool {
        self.end_burst();
        let leads_there = |link: &&mut Link| {
            link.endpoint == endpoint && link.peer == options.peer && link.express_below > 0
        };
        let link = match self.aimed.and_then(|id| self.links.get_mut(id)).filter(leads_there) {
            Some(link) => link,
            None => match self.aim(endpoint, options.peer) {
                Some(id) => &mut self.links[id],
                None => return false,
            },
        };
        let id = link.weak.id();
        let cost = Amount::message(bytes.len());
        let room = match memory {
            Some(_) => self.transmit_contexts[link.bindings().transmit].free > 0,
            None => link.output.inject_bytes == 0,
        };
        let plain = !options.fence && options.level == CompletionLevel::Reusable;
        if !(room && plain && bytes.len() < link.express_below && link.allowance.left.covers(cost)) {
            return false;
        }

        let grant = if link.grant.ripe {
            top_up(link, &self.receive_contexts, &self.remotes, &self.config)
        } else {
            Amount::ZERO
        };
        let header = Header { len: bytes.len() as u32, ..message_header(options) }.granting(grant);
        let Some(taken) = transport.send(id.into(), header.to_words().as_bytes(), bytes) else {
            return false;
        };
        if link.grant.ripe {
            link.grant.sent(grant);
        }
        link.allowance.left = link.allowance.left - cost;
        link.output.written += (HEADER + taken) as u64;
        self.tally.eager_sends += 1;

        let reports = memory.is_some() && !options.silent;
        if !link.output.may_hold_back(self.epoch, options.more, reports) {
            transport.flush(id.into());
        } else if !std::mem::replace(&mut link.busy, true) {
            self.busy.push_back(link.weak);
        }
        if taken < bytes.len() || transport.held(id.into()) > 0 {
            self.follow_express(transport, id, (bytes, memory), taken, options);
            return true;
        }
        link.output.promised = link.output.written;
        let bindings = link.bindings();
        if let Some(counter) = bindings.sends {
            self.counts[counter].add(1);
        }
        if let Some(memory) = memory.filter(|_| reports) {
            let queue = &mut self.queues[bindings.transmit_queue];
            let completion = queue.push_new(Operation::Send, options.context, bindings.id, memory);
            (completion.len, completion.peer) = (taken, link.peer);
            (completion.tagged, completion.tag) = (options.tag.is_some(), options.tag.unwrap_or(0));
            if link.busy && taken <= BURST && link.express_below > SHORT {
                let (credit, below) = (link.allowance.left, link.express_below.min(BURST + 1));
                let (queue, name) = (bindings.transmit_queue, bindings.id);
                self.burst.route =
                    Some(Route { endpoint, peer: link.peer, link: id, queue, name, credit, below });
            }
        }
        true
    }

    /// Adds a short message to a burst that is under way. Takes `memory` if it does.
    ///
    /// With `TINY` it takes only what is copied without a call. It then calls nothing, which leaves it every
    /// register and less than half the instructions of the others.
    #[inline(always)]
    pub(crate) fn burst_send<const TINY: bool, T: Transport>(
        &mut self,
        transport: &mut T,
        endpoint: Id<Endpoint>,
        memory: &mut Memory,
        options: &SendOptions,
    ) -> bool {
        let (burst, len) = (&mut self.burst, memory.len());
        if TINY && len > SHORT {
            return false;
        }
        let plain = !options.fence & !options.silent & (options.level == CompletionLevel::Reusable);
        let Some(route) =
            burst.route.as_ref().filter(|route| route.endpoint == endpoint && route.peer == options.peer)
        else {
            return false;
        };
        let Some(queue) = self.queues.get_mut(route.queue) else { return false };
        if !(plain
            && (TINY || len < route.below)
            && memory.is_contiguous()
            && route.credit.covers(burst.sent + Amount::message(len))
            && queue.has_room())
        {
            return false;
        }
        let header = Header { len: len as u32, ..message_header(options) };
        // SAFETY: the contents are ours for the call, or the caller of `Memory::raw` keeps them still.
        let bytes = unsafe { std::slice::from_raw_parts(memory.as_ptr(), len) };
        if !transport.append(route.link.into(), header.to_words().as_bytes(), bytes) {
            return false;
        }
        // SAFETY: the queue has room.
        let completion = unsafe { queue.push_in_room(Operation::Send, options.context, route.name, memory) };
        (completion.len, completion.peer) = (len, route.peer);
        (completion.tagged, completion.tag) = (header.has(flag::TAGGED), header.a);
        burst.sent = burst.sent + Amount::message(len);
        true
    }

    /// Books what a burst has sent. Everything but a burst's sends and express receives starts with this.
    #[inline(always)]
    pub(crate) fn end_burst(&mut self) {
        if self.burst.route.is_some() {
            self.book_burst();
        }
    }

    #[inline(never)]
    fn book_burst(&mut self) {
        let Burst { route: Some(route), sent } = std::mem::take(&mut self.burst) else { return };
        let link = &mut self.links[route.link];
        link.allowance.left = link.allowance.left - sent;
        link.output.written += (sent.messages * HEADER + sent.bytes) as u64;
        link.output.promised = link.output.written;
        self.tally.eager_sends += sent.messages as u64;
        if let Some(counter) = link.bindings().sends {
            self.counts[counter].add(sent.messages as u64);
        }
    }

    /// Takes `memory` if it sends it.
    #[inline(always)]
    pub(crate) fn express_send<T: Transport>(
        &mut self,
        transport: &mut T,
        endpoint: Id<Endpoint>,
        memory: &mut Memory,
        options: &SendOptions,
    ) -> bool {
        if !memory.is_contiguous() || (options.silent && !memory.is_disposable()) {
            return false;
        }
        // SAFETY: the contents stay where they are while this is used, and nothing writes them: the memory is
        // ours for the call, or the caller of `Memory::raw` sees to it.
        let bytes = unsafe { std::slice::from_raw_parts(memory.as_ptr(), memory.len()) };
        let sent = self.express(transport, endpoint, (bytes, Some(&mut *memory)), options);
        if sent && options.silent {
            *memory = Memory::empty();
        }
        sent
    }

    #[inline(always)]
    pub(crate) fn express_inject<T: Transport>(
        &mut self,
        transport: &mut T,
        endpoint: Id<Endpoint>,
        bytes: &[u8],
        options: &SendOptions,
    ) -> bool {
        bytes.len() <= MAX_INJECT && self.express(transport, endpoint, (bytes, None), options)
    }
}
