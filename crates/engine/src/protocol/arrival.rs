//! Messages that arrive: matching them to receives, keeping those that come first, and delivering them.

use ferrofab_core::{Completion, ErrorKind, Fault, Memory, Operation};

use super::credit::Origin;
use super::input::Target;
use super::receive::Receive;
use super::{Amount, Link, State};
use crate::slab::Id;
use crate::wire::{Header, Verdict, flag};

/// A message, without its payload.
#[derive(Clone, Copy)]
pub(super) struct Arrival {
    pub(super) origin: Origin,
    pub(super) flags: u8,
    pub(super) token: u32,
    pub(super) tag: u64,
    pub(super) data: u64,
    pub(super) len: usize,
}

impl Arrival {
    pub(super) fn new(origin: Origin, header: &Header, len: usize) -> Self {
        let tag = if header.has(flag::TAGGED) { header.a } else { 0 };
        Self { origin, flags: header.flags, token: header.token, tag, data: header.b, len }
    }

    fn class(&self) -> usize {
        usize::from(self.flags & flag::TAGGED != 0)
    }

    pub(super) fn data(&self) -> Option<u64> {
        (self.flags & flag::DATA != 0).then_some(self.data)
    }
}

pub(super) enum Payload {
    Here(Vec<u8>),
    /// Still at the sender, with the address and key to read it by.
    Offered(Option<(u64, u64)>),
}

pub(super) struct Message {
    pub(super) arrival: Arrival,
    pub(super) payload: Payload,
}

impl Message {
    fn weight(&self) -> Amount {
        Amount::message(if let Payload::Here(bytes) = &self.payload { bytes.capacity() } else { 0 })
    }
}

/// Copies `len` bytes to the start of `memory`.
///
/// # Safety
///
/// `from` is readable for `len` bytes, which fit the capacity, and the memory is writable.
pub(super) unsafe fn fill(memory: &Memory, from: *const u8, len: usize) {
    if memory.is_contiguous() {
        // SAFETY: the caller's promise.
        return unsafe { ferrofab_os::internal::copy(from, memory.as_ptr(), len) };
    }
    let mut done = 0;
    while done < len {
        let segment = memory.destination(done);
        let count = segment.len.min(len - done);
        // SAFETY: the caller's promise, a segment at a time.
        unsafe { segment.ptr.copy_from_nonoverlapping(from.add(done), count) };
        done += count;
    }
}

impl State {
    /// Takes the receive that a message on link `id` matches.
    pub(super) fn match_receive(&mut self, id: Id<Link>, arrival: &Arrival) -> Option<Receive> {
        let (context, class) = (self.links[id].bindings().receive, arrival.class());
        loop {
            let posted = &self.receive_contexts[context].posted[class];
            let found = posted.find(arrival.tag, arrival.origin.remote.number())?;
            let Some(multi) = posted.get(found).multi else {
                return Some(self.unpost(context, class, found).0);
            };
            let (piece, spent) = self.carve(multi, arrival.len);
            if spent {
                self.unpost(context, class, found);
                self.retire(multi, Ok(()));
            }
            if piece.is_some() {
                return piece;
            }
        }
    }

    /// Finds a place for an eager payload that is still arriving.
    pub(super) fn begin_eager(&mut self, id: Id<Link>, header: &Header) -> Result<Target, Fault> {
        let arrival = Arrival::new(self.origin(id), header, header.len as usize);
        self.spend(id, arrival.len)?;
        Ok(match self.match_receive(id, &arrival) {
            Some(receive) => Target::Landing(self.land_eager(id, receive, arrival)),
            None => Target::Gather(self.staging.take(arrival.len)),
        })
    }

    /// A receive may have been posted while the payload arrived, so it is matched again.
    pub(super) fn on_gathered_eager(&mut self, id: Id<Link>, header: &Header, bytes: Vec<u8>) {
        let arrival = Arrival::new(self.origin(id), header, bytes.len());
        match self.match_receive(id, &arrival) {
            Some(receive) => self.deliver_staged(receive, &arrival, bytes),
            None => self.keep(id, Message { arrival, payload: Payload::Here(bytes) }),
        }
    }

    pub(super) fn keep(&mut self, id: Id<Link>, mut message: Message) {
        if message.arrival.flags & flag::ACK_DELIVERY != 0 && matches!(message.payload, Payload::Here(_)) {
            self.reply_done(&message.arrival);
            message.arrival.flags &= !(flag::ACK_DELIVERY | flag::ACK_MATCH);
        }
        let arrival = message.arrival;
        self.hold(arrival.origin, message.weight());
        self.tally.unexpected_messages += 1;
        let context = &mut self.receive_contexts[self.links[id].bindings().receive];
        context.unexpected[arrival.class()].push(arrival.tag, arrival.origin.remote.number(), message);
    }

    pub(super) fn deliver_kept(&mut self, receive: Receive, message: Message) {
        let (weight, arrival) = (message.weight(), message.arrival);
        match message.payload {
            Payload::Here(bytes) => self.deliver_staged(receive, &arrival, bytes),
            Payload::Offered(exposed) => self.land_offer(receive, arrival, exposed),
        }
        self.release(arrival.origin, weight);
    }

    fn deliver_staged(&mut self, mut receive: Receive, arrival: &Arrival, bytes: Vec<u8>) {
        let len = bytes.len().min(receive.memory.capacity());
        // SAFETY: `len` fits both sides, a receive's memory is writable, and then those bytes are filled.
        unsafe {
            fill(&receive.memory, bytes.as_ptr(), len);
            receive.memory.set_filled(len);
        }
        self.staging.give(bytes);
        self.acknowledge(arrival);
        self.complete_receive(receive, arrival, Ok(len));
    }

    pub(super) fn acknowledge(&mut self, arrival: &Arrival) {
        if arrival.flags & (flag::ACK_DELIVERY | flag::ACK_MATCH) != 0 {
            self.reply_done(arrival);
        }
    }

    /// Tells the sender, if it is still there, that its send is done.
    pub(super) fn reply_done(&mut self, arrival: &Arrival) {
        if let Some(id) = self.links.upgrade(arrival.origin.link) {
            self.answer(id, Header::verdict(arrival.token, Verdict::Done), Vec::new());
        }
    }

    /// Completes a matched receive, which took `outcome` bytes of the message or failed.
    pub(super) fn complete_receive(
        &mut self,
        receive: Receive,
        arrival: &Arrival,
        outcome: Result<usize, Fault>,
    ) {
        let remote = &self.remotes[arrival.origin.remote];
        let bindings = self.endpoints[remote.endpoint].bindings();
        let (queue, counter, len) = (bindings.receive_queue, bindings.receives, outcome.unwrap_or(0));
        let mut completion = Completion::new(Operation::Recv, receive.context, bindings.id, receive.memory);
        (completion.tagged, completion.tag, completion.data) =
            (arrival.class() == 1, arrival.tag, arrival.data());
        (completion.len, completion.peer) = (len, remote.peer);
        completion.status = outcome.map(drop);
        if outcome.is_ok() && len < arrival.len {
            let truncated =
                Fault::new(ErrorKind::Truncated, &"the receive buffer is shorter than the message");
            (completion.status, completion.lost) =
                (Err(truncated.with_peer(&remote.address)), arrival.len - len);
        }
        self.count(counter, completion.status.is_ok());
        if completion.status.is_err() || !receive.silent {
            if receive.multi.is_some() && completion.memory.capacity() == 0 {
                self.charge_next_entry(queue, arrival.origin);
            }
            self.queues[queue].push(completion);
        }
        if let Some(multi) = receive.multi {
            self.piece_done(multi);
        }
    }

    pub(super) fn drop_message(&mut self, message: Message) {
        let weight = message.weight();
        match message.payload {
            Payload::Here(bytes) => {
                self.staging.give(bytes);
                self.acknowledge(&message.arrival);
            }
            Payload::Offered(_) => self.reply_done(&message.arrival),
        }
        self.release(message.arrival.origin, weight);
    }
}
