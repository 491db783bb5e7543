//! The full path of an arrival: takes any frame, in any pieces, and sends each payload straight to where it belongs.

use std::ops::Range;

use ferrofab_core::{ErrorKind, Fault, Memory};

use super::Turn;
use super::operation::{Op, Report};
use super::rendezvous::Landing;
use crate::faults::violation;
use crate::limits::MAX_ATOMIC;
use crate::matcher::{Arrival, Message, Payload, Receive};
use crate::slab::Id;
use crate::wire::{Head, Header, Kind, Verdict, feature, flag};

/// Where a payload goes.
pub(super) enum Target {
    Landing(Id<Landing>),
    Op(Id<Op>),
    /// The channel's incoming write.
    Write,
    /// A buffer with room for all of it, to be handled once it is whole.
    Gather(Vec<u8>),
}

impl Turn<'_> {
    /// Takes the start of `len` bytes, of any frame at any point. Returns how many.
    ///
    /// # Safety
    ///
    /// `ptr` is readable for `len` bytes.
    pub(super) unsafe fn take_piece(&mut self, ptr: *const u8, len: usize) -> Result<usize, Fault> {
        let mut taken = 0;
        if self.channel.target.is_none() {
            // SAFETY: the caller's promise.
            let (count, Some(head)) = (unsafe { self.link.read_head(ptr, len) }) else { return Ok(len) };
            self.channel.target = Some(self.begin_frame(&head)?);
            taken = count;
        }
        // SAFETY: the rest of the caller's range, whose bytes are then written if they have a place.
        unsafe {
            let (count, written) = self.place(ptr.add(taken), self.link.payload_left().min(len - taken));
            self.advance_payload(count, written)?;
            Ok(taken + count)
        }
    }

    /// Copies the start of `len` bytes of the payload to where they go. Returns how many it took, and whether they were
    /// written or dropped.
    ///
    /// # Safety
    ///
    /// `from` is readable for `len` bytes, and the frame has so many left.
    unsafe fn place(&mut self, from: *const u8, len: usize) -> (usize, bool) {
        // SAFETY: each copy fits what its target has left, and a transport's memory is not an operation's.
        unsafe {
            if let (Some(Target::Write), Some(write)) = (&self.channel.target, &self.channel.write) {
                write.store(&self.common.windows, from, len);
                return (len, true);
            } else if let Some((memory, rest)) = self.filling().filter(|(memory, _)| !memory.is_contiguous())
            {
                memory.scatter(rest.start, from, len.min(rest.len()));
                return (len.min(rest.len()), true);
            }
            let Some((to, room)) = self.destination() else { return (len, false) };
            ferrofab_os::internal::copy(from, to, len.min(room));
            (len.min(room), true)
        }
    }

    /// The program's memory that the payload goes to, with the range that is still to be filled.
    fn filling(&self) -> Option<(&Memory, Range<usize>)> {
        let work = &self.common.work;
        let (memory, rest) = match *self.channel.target.as_ref()? {
            Target::Landing(id) => work.landings[id].filling()?,
            Target::Op(id) if work.ops[id].report != Report::Nobody => {
                (&work.ops[id].memory, work.ops[id].cursor..work.ops[id].len)
            }
            _ => return None,
        };
        (!rest.is_empty()).then_some((memory, rest))
    }

    fn begin_frame(&mut self, head: &Head) -> Result<Target, Fault> {
        let header = &head.header;
        let len = header.len as usize;
        self.take_credit(header);
        match header.kind() {
            Some(Kind::Eager) => {
                self.spend(len)?;
                let arrival = Arrival::new(self.channel.origin, header, len);
                Ok(match self.take_receive(&arrival) {
                    Some(receive) => Target::Landing(self.land_eager(receive, arrival)),
                    None => Target::Gather(self.common.staging.take(len)),
                })
            }
            Some(Kind::Data) => self.begin_data(header),
            Some(Kind::Reply) => self.begin_reply(header),
            Some(Kind::Write | Kind::WriteMore) => self.begin_write(head),
            Some(Kind::Atomic) if len <= 2 * MAX_ATOMIC => Ok(Target::Gather(self.common.staging.take(len))),
            _ if len == 0 => Ok(Target::Gather(Vec::new())),
            _ => Err(violation(&"a payload that is too long for its frame")),
        }
    }

    /// Where the next bytes of the payload go, or `None` if they are to be dropped.
    pub(super) fn destination(&mut self) -> Option<(*mut u8, usize)> {
        let (ptr, room) = match self.channel.target.as_mut()? {
            Target::Landing(_) | Target::Op(_) => {
                let (memory, rest) = self.filling()?;
                let segment = memory.destination(rest.start);
                (segment.ptr, segment.len.min(rest.len()))
            }
            Target::Write => self.channel.write.as_ref()?.destination(&self.common.windows)?,
            Target::Gather(buffer) => {
                let spare = buffer.spare_capacity_mut();
                (spare.as_mut_ptr().cast(), spare.len())
            }
        };
        (room > 0).then_some((ptr, room.min(self.link.payload_left())))
    }

    /// # Safety
    ///
    /// If `written`, then `len` bytes were written to the last destination.
    pub(super) unsafe fn advance_payload(&mut self, len: usize, written: bool) -> Result<(), Fault> {
        match &mut self.channel.target {
            None => return Ok(()),
            Some(Target::Write) => self.channel.write.iter_mut().for_each(|write| write.advance(len)),
            Some(Target::Landing(id)) => self.common.work.landings[*id].advance(len, written),
            Some(Target::Op(id)) if written || self.common.work.ops[*id].report == Report::Nobody => {
                self.common.work.ops[*id].cursor += len;
            }
            Some(Target::Op(_)) => {}
            Some(Target::Gather(_)) if !written => {}
            // SAFETY: the destination was the spare capacity.
            Some(Target::Gather(buffer)) => unsafe { buffer.set_len(buffer.len() + len) },
        }
        let Some(head) = self.link.read_payload(len) else { return Ok(()) };
        match self.channel.target.take() {
            Some(Target::Landing(id)) => self.continue_landing(id, &head.header),
            Some(Target::Op(id)) => self.end_reply(id, &head.header)?,
            Some(Target::Gather(payload)) => self.on_whole_frame(&head, payload)?,
            _ => self.continue_write(&head.header),
        }
        Ok(())
    }

    fn on_whole_frame(&mut self, head: &Head, payload: Vec<u8>) -> Result<(), Fault> {
        let header = &head.header;
        match header.kind() {
            // A receive may have been posted while the payload arrived, so it is matched again.
            Some(Kind::Eager) => self.on_message(header, payload.len(), Payload::Here(payload)),
            Some(Kind::Offer) => {
                let [len, address, key] = head.extension;
                self.spend(0)?;
                self.on_message(
                    header,
                    len as usize,
                    Payload::Offered(header.has(flag::EXPOSED).then_some((address, key))),
                );
            }
            Some(Kind::Credit) => self.on_credit(header),
            Some(Kind::Starved) => self.on_starved(header),
            Some(kind @ (Kind::Ping | Kind::Pong)) => self.link.on_signal(kind, &mut self.common.agenda),
            Some(Kind::Goodbye) => {
                return Err(Fault::new(ErrorKind::PeerClosed, &"the peer closed its endpoint"));
            }
            Some(Kind::Pull) => self.on_pull(header)?,
            Some(Kind::Withdraw) => self.on_withdraw(header),
            Some(Kind::Decline) => self.on_decline(header),
            Some(Kind::Retire) if self.link.has_feature(feature::RETIRING) => {
                let quiet = self.is_quiet();
                self.link.on_retire(header, quiet, &mut self.common.agenda)?;
            }
            Some(Kind::Written) => self.on_written(header)?,
            Some(Kind::Read) => self.on_read(head)?,
            Some(Kind::Atomic) => {
                self.on_atomic(head, &payload)?;
                self.common.staging.give(payload);
            }
            _ => return Err(violation(&"a frame of an unknown kind, or one that belongs to the handshake")),
        }
        Ok(())
    }

    fn take_receive(&mut self, arrival: &Arrival) -> Option<Receive> {
        let matcher = &mut self.common.matchers[self.channel.bindings.matcher];
        matcher.take_receive(arrival, self.channel.source, &mut self.common.completions)
    }

    /// Delivers a message whose frame is whole, or keeps it.
    fn on_message(&mut self, header: &Header, len: usize, payload: Payload) {
        let mut message = Message { arrival: Arrival::new(self.channel.origin, header, len), payload };
        if let Some(receive) = self.take_receive(&message.arrival) {
            return self.deliver(receive, message);
        }
        if header.has(flag::ACK_DELIVERY) && matches!(message.payload, Payload::Here(_)) {
            self.reply_done(&message.arrival);
            message.arrival.wants_reply = false;
        }
        self.common.work.tally.unexpected_messages += 1;
        let remote = self.common.remotes.get(self.channel.origin.remote);
        self.common.matchers[self.channel.bindings.matcher].keep(message, remote);
    }

    pub(super) fn deliver(&mut self, receive: Receive, message: Message) {
        match message.payload {
            Payload::Offered(exposed) => self.land_offer(receive, message.arrival, exposed),
            Payload::Here(_) => {
                if message.arrival.wants_reply {
                    self.reply_done(&message.arrival);
                }
                self.common.deliver_locally(receive, message);
            }
        }
    }

    /// Tells the sender that its send is done.
    pub(super) fn reply_done(&mut self, arrival: &Arrival) {
        self.answer(Header::verdict(arrival.token, Verdict::Done), Vec::new());
    }

    /// Tells the sender that its receive has been given up on. To the first release, the message was discarded.
    pub(super) fn reply_given_up(&mut self, arrival: &Arrival) {
        let verdict =
            if self.link.has_feature(feature::GIVING_UP) { Verdict::GivenUp } else { Verdict::Done };
        self.answer(Header::verdict(arrival.token, verdict), Vec::new());
    }
}
