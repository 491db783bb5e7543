//! Large messages: the sender offers, and the receiver pulls once it has a receive.
//!
//! Where the device can, the receiver reads the payload itself. Otherwise it asks for `Data` frames.

use ferrofab_core::{Access, ErrorKind, Fault};

use super::arrival::{Arrival, Message, Payload};
use super::input::Target;
use super::operation::Awaits;
use super::output::{Source, Step, Stream, StreamSource};
use super::receive::Receive;
use super::rma::DeviceToken;
use super::{Amount, Link, Op, State, violation};
use crate::slab::Id;
use crate::wire::{Head, Header, Kind, flag};
use crate::{Action, OneSided, Posted, Transport};

/// A matched receive whose payload is still arriving.
pub(super) struct Landing {
    receive: Receive,
    arrival: Arrival,
    link: Id<Link>,
    /// The bytes that fit the receive.
    wanted: usize,
    pub(super) cursor: usize,
    way: Way,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Way {
    /// In the frame that is being read.
    Eager,
    /// In `Data` frames.
    Pulled,
    /// By a one-sided read of this address and key, which has not started.
    ToRead(u64, u64),
    Reading,
}

impl Landing {
    pub(super) fn destination(&self) -> (*mut u8, usize) {
        let segment = self.receive.memory.destination(self.cursor);
        (segment.ptr, segment.len.min(self.wanted - self.cursor))
    }
}

impl State {
    /// Sends the envelope of the message at the front of the backlog. The link has the credit.
    pub(super) fn offer<T: Transport>(&mut self, transport: &mut T, id: Id<Link>, op: Id<Op>) -> Step {
        let exposed = if self.links[id].path.one_sided { self.expose(transport, op) } else { None };
        let Op { header, len, .. } = self.ops[op];
        let flags = header.flags | if exposed.is_some() { flag::EXPOSED } else { 0 };
        let (address, key) = exposed.unwrap_or_default();
        let head = Header { kind: Kind::Offer as u8, flags, ..header }.extend([len as u64, address, key]);
        if self.write_bare(transport, id, head) == Step::Blocked {
            return Step::Blocked;
        }
        self.start(op, Amount::message(0));
        self.park(op);
        self.ops[op].awaits = Awaits::Pull;
        self.tally.rendezvous_sends += 1;
        self.leave_backlog(id)
    }

    /// The address and key by which the peer can read the payload, if that can be arranged.
    fn expose<T: Transport>(&mut self, transport: &mut T, id: Id<Op>) -> Option<(u64, u64)> {
        let op = &mut self.ops[id];
        // A small message is offered only to a receiver that is flooded, which may leave it for long.
        if op.inject || !op.memory.is_contiguous() || op.len <= self.links[op.link].eager_limit {
            return None;
        }
        let segment = op.memory.source(0);
        let key = match segment
            .registration
            .filter(|own| own.issuer() == transport.issuer())
            .or(op.registration.as_deref())
        {
            Some(registration) => registration.remote_key(),
            None => {
                // SAFETY: the operation releases the registration before it lets go of the memory.
                let registration =
                    unsafe { transport.register(segment.ptr, segment.len, false, Access::READ) }.ok()?;
                op.registration.insert(Box::new(registration)).remote_key()
            }
        };
        Some((segment.ptr.expose_provenance() as u64, key))
    }

    pub(super) fn on_offer(&mut self, id: Id<Link>, head: &Head) -> Result<(), Fault> {
        let [len, address, key] = head.extension;
        self.spend(id, 0)?;
        let arrival = Arrival::new(self.origin(id), &head.header, len as usize);
        let exposed = head.header.has(flag::EXPOSED).then_some((address, key));
        match self.match_receive(id, &arrival) {
            Some(receive) => self.land_offer(receive, arrival, exposed),
            None => self.keep(id, Message { arrival, payload: Payload::Offered(exposed) }),
        }
        Ok(())
    }

    fn new_landing(&mut self, link: Id<Link>, receive: Receive, arrival: Arrival, way: Way) -> Id<Landing> {
        let wanted = arrival.len.min(receive.memory.capacity());
        self.landings.insert(Landing { receive, arrival, link, wanted, cursor: 0, way })
    }

    pub(super) fn land_eager(&mut self, id: Id<Link>, receive: Receive, arrival: Arrival) -> Id<Landing> {
        self.new_landing(id, receive, arrival, Way::Eager)
    }

    /// An offer outlives its link, so that its receive fails in place of taking the next message.
    pub(super) fn land_offer(&mut self, receive: Receive, arrival: Arrival, exposed: Option<(u64, u64)>) {
        let Some(id) = self.links.upgrade(arrival.origin.link) else {
            let lost =
                Fault::new(ErrorKind::PeerLost, &"the link ended while the payload was still at the sender");
            let fault = lost.with_peer(&self.remotes[arrival.origin.remote].address);
            return self.complete_receive(receive, &arrival, Err(fault));
        };
        let readable = exposed.filter(|_| self.links[id].path.one_sided && receive.memory.is_contiguous());
        let way = readable.map_or(Way::Pulled, |(address, key)| Way::ToRead(address, key));
        let landing = self.new_landing(id, receive, arrival, way);
        if self.landings[landing].wanted == 0 {
            self.reply_done(&arrival);
            self.finish_landing(landing, Ok(()));
        } else if way == Way::Pulled {
            self.pull(landing);
        } else {
            self.links[id].output.reads.push_back(landing);
            self.mark_busy(id);
        }
    }

    fn pull(&mut self, id: Id<Landing>) {
        self.landings[id].way = Way::Pulled;
        let Landing { link, arrival, wanted, .. } = self.landings[id];
        let header = Header::new(Kind::Pull, 0, arrival.token, self.landings.token(id).into(), wanted as u64);
        self.answer(link, header, Vec::new());
    }

    pub(super) fn start_read<T: Transport>(&mut self, transport: &mut T, id: Id<Link>) -> Step {
        let Some(&first) = self.links[id].output.reads.front() else { return Step::Idle };
        let landing = &self.landings[first];
        let Way::ToRead(address, key) = landing.way else { unreachable!("only such landings are queued") };
        let mut local = landing.receive.memory.destination(0);
        local.len = landing.wanted;
        let read =
            OneSided { action: Action::Read, local, address, key, token: DeviceToken::Landing(first).into() };
        // SAFETY: the landing keeps the memory until the read has finished or the link is closed.
        match unsafe { transport.post(id.into(), &read) } {
            Posted::Full => return Step::Blocked,
            Posted::Emulate => self.pull(first),
            Posted::Started => {
                self.landings[first].way = Way::Reading;
                self.tally.one_sided_operations += 1;
            }
        }
        self.links[id].output.reads.pop_front();
        Step::Advanced
    }

    pub(super) fn on_read_end(&mut self, id: Id<Landing>, status: Result<(), Fault>) {
        let Landing { link, arrival, .. } = self.landings[id];
        match status {
            Ok(()) => self.reply_done(&arrival),
            Err(fault) => self.end_link(link, fault),
        }
        self.finish_landing(id, status.map_err(|fault| fault.with_peer(&self.links[link].address)));
    }

    pub(super) fn on_pull(&mut self, id: Id<Link>, header: &Header) -> Result<(), Fault> {
        let op = self.named_op(id, header.token)?;
        let send = &mut self.ops[op];
        if send.awaits != Awaits::Pull || header.b > send.len as u64 {
            return Err(violation(&"a pull of something that was not offered"));
        }
        send.awaits = if send.header.has(flag::ACK_DELIVERY | flag::ACK_MATCH) {
            Awaits::Reply
        } else {
            Awaits::Nothing
        };
        send.queued = true;
        let stream =
            Stream { from: StreamSource::Op(op), token: header.a as u32, offset: 0, end: header.b as usize };
        self.links[id].output.streams.push_back(stream);
        self.mark_busy(id);
        Ok(())
    }

    /// Writes the next chunk of the first stream, or ends it.
    pub(super) fn advance_stream<T: Transport>(&mut self, transport: &mut T, id: Id<Link>) -> Step {
        let link = &self.links[id];
        let Some(&Stream { from, token, offset, end }) = link.output.streams.front() else {
            return Step::Idle;
        };
        let (kind, source) = match from {
            StreamSource::Op(op) if offset < end => (Kind::Data, Source::Op(op)),
            StreamSource::Window(window) if offset < end && self.windows.upgrade(window).is_some() => {
                (Kind::Reply, Source::Window(window))
            }
            _ => {
                self.links[id].output.streams.pop_front();
                match from {
                    StreamSource::Op(op) => self.written(op),
                    StreamSource::Window(window) => self.end_read(id, token, window),
                }
                return Step::Advanced;
            }
        };
        let next = end.min(offset + link.path.chunk);
        if self
            .write_frame(transport, id, Header::new(kind, 0, token, 0, 0).into(), source, offset..next)
            .is_err()
        {
            return Step::Blocked;
        }
        self.links[id].output.streams[0].offset = next;
        Step::Advanced
    }

    pub(super) fn begin_data(&mut self, id: Id<Link>, header: &Header) -> Result<Target, Fault> {
        let fits = |landing: &Landing| {
            landing.link == id
                && landing.way == Way::Pulled
                && header.len as usize <= landing.wanted - landing.cursor
        };
        let landing = self.landings.redeem(header.token).filter(|landing| fits(&self.landings[*landing]));
        landing.map(Target::Landing).ok_or(violation(&"data that was not pulled"))
    }

    /// A frame for the landing has ended.
    pub(super) fn continue_landing(&mut self, id: Id<Landing>) {
        let Landing { arrival, cursor, wanted, .. } = self.landings[id];
        if cursor == wanted {
            self.acknowledge(&arrival);
            self.finish_landing(id, Ok(()));
        }
    }

    /// Success means that all the wanted bytes were written.
    fn finish_landing(&mut self, id: Id<Landing>, status: Result<(), Fault>) {
        let Landing { mut receive, arrival, wanted, .. } = self.landings.remove(id);
        // SAFETY: see above.
        unsafe { receive.memory.set_filled(if status.is_ok() { wanted } else { 0 }) };
        self.complete_receive(receive, &arrival, status.map(|()| wanted));
    }

    /// Fails the landings of a link that the transport has closed. Unless `quiet`, the device may still write.
    pub(super) fn fail_landings(&mut self, id: Id<Link>, fault: Fault, quiet: bool) {
        if self.landings.is_empty() {
            return;
        }
        for landing in self.landings.select(|landing| landing.link == id) {
            if !quiet && self.landings[landing].way == Way::Reading {
                std::mem::forget(std::mem::take(&mut self.landings[landing].receive.memory));
            }
            self.finish_landing(landing, Err(fault));
        }
    }
}
