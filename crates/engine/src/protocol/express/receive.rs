//! The lanes of a receive: its post, and its message's arrival.

use ferrofab_core::{Completion, EndpointId, Memory, Operation, Peer, RecvOptions};
use ferrofab_os::internal::SHORT;

use super::relocate;
use crate::matching::{ANY, Posted};
use crate::protocol::link::Stage;
use crate::protocol::receive::{Poster, Receive, pattern};
use crate::protocol::{Amount, Link, Queue, State};
use crate::slab::Id;
use crate::wire::{HEADER, Header, Kind, flag};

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
        ferrofab_os::internal::copy(payload, receive.memory.as_ptr(), size);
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
    pub(in crate::protocol) unsafe fn express_lone(
        &mut self,
        id: Id<Link>,
        ptr: *const u8,
        len: usize,
    ) -> Option<()> {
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
    pub(in crate::protocol) unsafe fn express_input(
        &mut self,
        id: Id<Link>,
        ptr: *const u8,
        len: usize,
    ) -> usize {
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
            unsafe { ferrofab_os::internal::copy(ptr.add(taken + HEADER), to, size) };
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
