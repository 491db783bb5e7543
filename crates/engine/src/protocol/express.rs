//! The express lanes, which carry the plain eager message: each side looks up its link once, and builds
//! nothing on the way but the completion. Whatever a lane does not take, it leaves untouched for the full path.
//!
//! Values are written where they will stay. Building one on the stack and then moving it reloads narrow stores
//! with wide loads, which stalls until every earlier store has landed, those bound for the peer's core too.

use ferrofab_core::{
    Completion, CompletionLevel, EndpointId, Memory, Operation, Peer, RecvOptions, SendOptions,
};
use ferrofab_os::SHORT;
use zerocopy::IntoBytes;

use super::credit::top_up;
use super::link::Stage;
use super::receive::{Poster, Receive, pattern};
use super::transmit::message_header;
use super::{Amount, Endpoint, Link, Queue, State};
use crate::Transport;
use crate::limits::MAX_INJECT;
use crate::matching::{ANY, Posted};
use crate::slab::Id;
use crate::wire::{HEADER, Header, Kind, flag};

/// The longest message in a burst. Beyond it, the copy outweighs what a burst saves.
const BURST: usize = 512;

/// A run of short sends on one busy link. All was checked at its start, and it is booked at its end.
#[derive(Default)]
pub(super) struct Burst {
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

/// Moves `from` to `to` with no stop on the stack, and leaves it empty. What was at `to` is not dropped.
///
/// # Safety
///
/// `to` is valid for writes.
#[inline(always)]
pub(super) unsafe fn relocate(from: &mut Memory, to: *mut Memory) {
    type Word = std::mem::MaybeUninit<*const ()>;
    let words = std::ptr::from_mut(from).cast::<Word>();
    // SAFETY: `from` is unique, so it is not `to`, and it is overwritten before anything could drop it.
    unsafe {
        // The caller may have just built it a word at a time, so the loads must not be merged.
        for index in 0..size_of::<Memory>() / size_of::<Word>() {
            to.cast::<Word>().add(index).write(words.add(index).read_volatile());
        }
        std::ptr::write(from, Memory::empty());
    }
}

/// Copies a header out of memory that the peer may be changing, so that what is checked is what is used.
///
/// # Safety
///
/// `ptr` is readable for a header's length.
#[inline(always)]
unsafe fn read_words(ptr: *const u8) -> [u64; 4] {
    #[derive(Clone, Copy)]
    #[repr(C, packed)]
    struct Word(u64);
    // SAFETY: the four words are the header, and `Word` needs no alignment.
    let word = |index: usize| unsafe { ptr.cast::<Word>().add(index).read_volatile().0 };
    [word(0), word(1), word(2), word(3)]
}

/// Copies a payload into a receive that has been taken for it, and completes that.
///
/// # Safety
///
/// `payload` is readable for `size` bytes, which is under the receive's `express_below`, and the queue has room.
#[inline(always)]
unsafe fn complete_short<'a>(
    queue: &'a mut Queue,
    receive: &mut Receive,
    endpoint: EndpointId,
    (payload, size): (*const u8, usize),
) -> &'a mut Completion {
    // SAFETY: the caller's promise. The memory of a receive is writable.
    unsafe {
        ferrofab_os::copy(payload, receive.memory.as_ptr(), size);
        let completion = queue.push_in_room(Operation::Recv, receive.context, endpoint, &mut receive.memory);
        completion.memory.set_filled(size);
        completion.len = size;
        completion
    }
}

/// Delivers up to `most` short messages that differ from `model` only in their payload and data, which is what a
/// burst is usually made of. Returns how many.
///
/// # Safety
///
/// `ptr` is readable for `most` frames of the model's size.
#[inline(never)]
unsafe fn deliver_run(
    posted: &mut Posted<Receive>,
    queue: &mut Queue,
    (model, endpoint, peer): (&Header, EndpointId, Option<Peer>),
    ptr: *const u8,
    most: usize,
) -> usize {
    let (size, same) = ((model.len as usize).min(SHORT), model.to_words());
    let (tagged, has_data) = (model.has(flag::TAGGED), model.has(flag::DATA));
    for count in 0..most {
        let frame = ptr.wrapping_add(count * (HEADER + size));
        // SAFETY: the frame is there.
        let [first, second, tag, data] = unsafe { read_words(frame) };
        if first != same[0] || second != same[1] || tag != same[2] || !queue.has_room() {
            return count;
        }
        let Some(receive) = posted.remove_again(tag, |receive| size < receive.express_below) else {
            return count;
        };
        // SAFETY: the payload is there, and the queue has room.
        let completion = unsafe { complete_short(queue, receive, endpoint, (frame.add(HEADER), size)) };
        (completion.tagged, completion.tag, completion.peer) = (tagged, tag, peer);
        completion.data = has_data.then_some(data);
    }
    most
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

    /// Posts a receive that no waiting message could match. Takes `memory` if it does.
    ///
    /// With `REPEAT`, it takes only a receive like the last one, and then calls nothing.
    #[inline(always)]
    pub(crate) fn express_recv<const REPEAT: bool>(
        &mut self,
        poster: Poster,
        memory: &mut Memory,
        options: &RecvOptions,
    ) -> bool {
        let plain = options.multi.is_none() & options.claim.is_none() & !options.silent;
        let Some(context) = self.receive_contexts.get_mut(poster.context) else { return false };
        if !(plain && memory.is_contiguous() && memory.is_writable()) {
            return false;
        }
        let has_ended = |id| self.endpoints.get(id).is_none_or(|endpoint| endpoint.ended.is_some());
        if context.closing > 0 && poster.endpoint.is_some_and(has_ended) {
            return false;
        }
        let mut remote = None;
        if let Some(peer) = options.peer {
            let route =
                poster.endpoint.and_then(|id| *self.endpoints.get(id)?.routes.get(peer.index() as usize)?);
            remote = route.and_then(|id| Some((id, self.remotes.get_mut(id)?)));
            if !remote.as_ref().is_some_and(|(_, remote)| remote.peer == Some(peer) && remote.link.is_some())
            {
                return false;
            }
        }
        let (class, pattern) = pattern(options, remote.as_ref().map_or(ANY, |(id, _)| id.number()));
        let posted = &mut context.posted[class];
        if !context.unexpected[class].is_empty() {
            return false;
        }
        let receive = match REPEAT {
            true => posted.push_again(pattern),
            false => (posted.len() < self.config.receive_depth).then(|| posted.push(pattern)),
        };
        let Some(receive) = receive else { return false };
        (receive.context, receive.express_below) = (options.context, memory.capacity().wrapping_add(1));
        // A free receive is empty.
        // SAFETY: a reference is valid for writes.
        unsafe { relocate(memory, &raw mut receive.memory) };
        if let Some((_, remote)) = remote {
            remote.directed += 1;
        }
        true
    }

    /// Delivers `len` bytes that are one short message, if it has a receive like the last. That is what a program
    /// which waits for an answer gets, and this calls nothing on the way.
    ///
    /// # Safety
    ///
    /// `ptr` is readable for `len` bytes.
    #[inline(always)]
    pub(super) unsafe fn express_lone(&mut self, id: Id<Link>, ptr: *const u8, len: usize) -> Option<()> {
        let size = len.checked_sub(HEADER).filter(|size| *size <= SHORT)?;
        let link = self.links.get_mut(id)?;
        // SAFETY: a header's length is there.
        let header = Header::from_words(unsafe { read_words(ptr) });
        let plain = (header.kind == Kind::Eager as u8) & (header.flags & !(flag::TAGGED | flag::DATA) == 0);
        let ready = link.stage == Stage::Established && link.input.is_between_frames();
        if !(plain && ready && header.len as usize == size && link.grant.out().covers(Amount::message(size)))
        {
            return None;
        }
        let (bindings, tagged) = (link.bindings.as_ref()?, header.has(flag::TAGGED));
        let queue = self.queues.get_mut(bindings.receive_queue).filter(|queue| queue.has_room())?;
        let (context, tag) =
            (self.receive_contexts.get_mut(bindings.receive)?, if tagged { header.a } else { 0 });
        let receive =
            context.posted[usize::from(tagged)].remove_again(tag, |receive| size < receive.express_below)?;
        // SAFETY: the payload is there, and the queue has room.
        let completion = unsafe { complete_short(queue, receive, bindings.id, (ptr.add(HEADER), size)) };
        (completion.tagged, completion.tag, completion.peer) = (tagged, tag, link.peer);
        completion.data = header.has(flag::DATA).then_some(header.b);
        if let Some(counter) = bindings.receives {
            self.counts[counter].add(1);
        }
        let credited = link.allowance.add(header.grant());
        if link.grant.spend(Amount::message(size)) | (credited && link.express_below == 0) {
            self.mark_busy(id);
        }
        Some(())
    }

    /// Delivers the whole eager messages at the start of `len` bytes, for as long as each has a plain receive
    /// that it fits. Returns the bytes that it took.
    ///
    /// # Safety
    ///
    /// `ptr` is readable for `len` bytes.
    #[inline(never)]
    pub(super) unsafe fn express_input(&mut self, id: Id<Link>, ptr: *const u8, len: usize) -> usize {
        let link = &mut self.links[id];
        if link.stage != Stage::Established || !link.input.is_between_frames() {
            return 0;
        }
        let (bindings, source, peer) = (link.bindings(), link.remote(), link.peer);
        let (endpoint, counter) = (bindings.id, bindings.receives);
        let posted = &mut self.receive_contexts[bindings.receive].posted;
        let queue = &mut self.queues[bindings.receive_queue];
        let (mut taken, mut left, mut credited) = (0, link.grant.out(), false);
        while len - taken >= HEADER {
            // SAFETY: a header's length is there.
            let header = Header::from_words(unsafe { read_words(ptr.add(taken)) });
            let size = header.len as usize;
            if header.kind != Kind::Eager as u8
                || header.flags & !(flag::TAGGED | flag::DATA) != 0
                || size > len - taken - HEADER
                || !left.covers(Amount::message(size))
            {
                break;
            }
            let tagged = header.has(flag::TAGGED);
            let (posted, tag) = (&mut posted[usize::from(tagged)], if tagged { header.a } else { 0 });
            let Some((receive, wanted)) =
                posted.remove_match(tag, source.number(), |receive| size < receive.express_below)
            else {
                break;
            };
            let to = receive.memory.as_ptr();
            let completion = queue.push_new(Operation::Recv, receive.context, endpoint, &mut receive.memory);
            // SAFETY: the payload is there, and fits the receive, whose memory is writable.
            unsafe { ferrofab_os::copy(ptr.add(taken + HEADER), to, size) };
            // SAFETY: that many bytes were just copied in.
            unsafe { completion.memory.set_filled(size) };
            (completion.len, completion.tagged, completion.tag, completion.peer) = (size, tagged, tag, peer);
            completion.data = header.has(flag::DATA).then_some(header.b);
            if wanted != ANY {
                self.remotes[source].directed -= 1;
            }
            credited |= link.allowance.add(header.grant());
            (taken, left) = (taken + HEADER + size, left - Amount::message(size));
            if size <= SHORT && len - taken >= 2 * (HEADER + size) && left.bytes >= left.messages * size {
                let most = left.messages.min((len - taken) / (HEADER + size));
                let model = Header { a: tag, ..header }.granting(Amount::ZERO);
                // SAFETY: there are bytes for that many frames of this size.
                let count =
                    unsafe { deliver_run(posted, queue, (&model, endpoint, peer), ptr.add(taken), most) };
                taken += count * (HEADER + size);
                left = left - Amount { messages: count, bytes: count * size };
            }
        }
        let spent = link.grant.out() - left;
        if let Some(counter) = counter {
            self.counts[counter].add(spent.messages as u64);
        }
        if link.grant.spend(spent) | (credited && link.express_below == 0) {
            self.mark_busy(id);
        }
        taken
    }
}
