//! Long messages: the sender offers, and the receiver pulls once it has a receive.
//!
//! Where the device can, the receiver reads the payload itself. Otherwise it asks for `Data` frames.

use std::ops::Range;

use ferrofab_core::{ErrorKind, Fault, Memory, Registration};

use super::input::Target;
use super::operation::{Op, Phase, Report};
use super::output::{Source, Stream};
use super::request::DeviceToken;
use super::{Common, Step, Turn};
use crate::deadlines::{Cause, Subject};
use crate::faults::{PEER_GAVE_UP, violation};
use crate::link::Ending;
use crate::matcher::{Arrival, Message, Payload, Receive, fill};
use crate::slab::Id;
use crate::wire::{Header, Kind, flag};
use crate::{Action, OneSided, Posted, Transport};

/// A matched receive whose payload is still arriving.
pub(super) struct Landing {
    /// `None` once it has been abandoned.
    pub(super) receive: Option<Receive>,
    pub(super) arrival: Arrival,
    /// The bytes that fit the receive.
    wanted: usize,
    /// The bytes that frames have brought.
    pub(super) cursor: usize,
    pub(super) way: Way,
    /// The address and key to fetch by, while that can be done.
    pub(super) loan: Option<(u64, u64)>,
    /// The wanted bytes from here on have been fetched.
    pub(super) fetched_from: usize,
    /// Why it has only until its receive's deadline to end by itself.
    pub(super) warned: Option<Cause>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Way {
    /// In the frame that is being read.
    Eager,
    /// In `Data` frames.
    Pulled,
    /// By a one-sided read of this address and key, which has not started.
    ToRead(u64, u64),
    Reading,
}

impl Landing {
    /// Its memory, with the range that frames have yet to fill.
    pub(super) fn filling(&self) -> Option<(&Memory, Range<usize>)> {
        Some((&self.receive.as_ref()?.memory, self.cursor..self.wanted))
    }

    /// Whether frames and fetches together have brought all that is wanted.
    pub(super) fn has_met(&self) -> bool {
        self.cursor >= self.fetched_from
    }

    /// `len` more bytes have come, and have been `written` to the destination or dropped.
    pub(super) fn advance(&mut self, len: usize, written: bool) {
        if written || self.receive.is_none() {
            self.cursor = self.wanted.min(self.cursor + len);
        }
    }
}

impl Common {
    /// Completes a receive with no help from the sender. An offer outlives its channel, so that its receive fails in
    /// place of taking the next message.
    pub(crate) fn deliver_locally(&mut self, mut receive: Receive, message: Message) {
        let mut status = Ok(());
        if let Payload::Here(bytes) = message.payload {
            let len = bytes.len().min(receive.memory.capacity());
            // SAFETY: `len` fits both sides, and a receive's memory is writable.
            unsafe { fill(&mut receive.memory, bytes.as_ptr(), len) };
            self.staging.give(bytes);
        } else {
            let lost =
                Fault::new(ErrorKind::PeerLost, &"the link ended while the payload was still at the sender");
            status = Err(lost.with_peer(&self.remotes.get(message.arrival.origin.remote).address));
        }
        self.complete_receive(receive, &message.arrival, status);
    }

    fn complete_receive(&mut self, receive: Receive, arrival: &Arrival, status: Result<(), Fault>) {
        let remote = self.remotes.get(arrival.origin.remote);
        self.matchers[remote.bindings.matcher].complete(
            (receive, arrival),
            status,
            remote,
            &mut self.completions,
        );
    }
}

impl Turn<'_> {
    /// Sends the envelope of the message at the front of the backlog. There is credit for it.
    pub(super) fn offer(&mut self, transport: &mut impl Transport, id: Id<Op>) -> Step {
        let op = &self.common.work.ops[id];
        // A short message is offered only to a receiver that is flooded, which may leave it for long.
        let long =
            op.report != Report::Inject && op.len > self.link.eager_limit() && op.memory.is_contiguous();
        let by_device = self.link.path().one_sided;
        let exposed = match long {
            // The first release, which has no features, takes only keys of 32 bits.
            true if by_device => self
                .expose(transport, id)
                .filter(|(_, key)| key >> 32 == 0 || self.link.has_feature(crate::wire::feature::GIVING_UP)),
            true => self.lend(transport, id),
            false => None,
        };
        let lent = exposed.is_some() && !by_device;
        let Op { mut header, len, .. } = *self.op(id);
        // Memory that is lent stays so until the receiver says that it has the payload.
        header.flags |= if lent { flag::ACK_DELIVERY } else { 0 };
        let flags = header.flags | if exposed.is_some() { flag::EXPOSED } else { 0 };
        let (address, key) = exposed.unwrap_or_default();
        let head = Header { kind: Kind::Offer as u8, flags, ..header }.extend([len as u64, address, key]);
        let step = self.write_bare(transport, head);
        if step == Step::Advanced {
            self.channel.allowance.spend_bare(1);
            let op = self.op(id);
            op.header = header;
            op.exposed = exposed.is_some() && by_device;
            op.lent = lent;
            self.set_phase(id, Phase::Offered);
            self.leave_backlog(id);
            self.free_depth(id);
            self.common.work.tally.rendezvous_sends += 1;
        }
        step
    }

    /// The address and key by which the peer's device can read the payload, if that can be arranged.
    fn expose(&mut self, transport: &mut impl Transport, id: Id<Op>) -> Option<(u64, u64)> {
        let op = &mut self.common.work.ops[id];
        let segment = op.memory.source(0);
        let own = segment
            .registration
            .filter(|own| own.issuer() == transport.issuer() && own.remote_key() != Registration::NO_KEY);
        let key = match own.or(op.registration.as_deref()) {
            Some(registration) => registration.remote_key(),
            None => {
                // SAFETY: the operation releases the registration before it lets go of the memory.
                let registration = unsafe { transport.expose(segment.ptr, segment.len) }?;
                op.registration.insert(Box::new(registration)).remote_key()
            }
        };
        Some((segment.ptr.expose_provenance() as u64, key))
    }

    pub(super) fn on_pull(&mut self, header: &Header) -> Result<(), Fault> {
        let id = self.named_op(header.token)?;
        if self.op(id).phase != Phase::Offered || header.b > self.op(id).len as u64 {
            return Err(violation(&"a pull of something that was not offered"));
        }
        self.set_phase(id, Phase::Streaming);
        self.op(id).data = header.a;
        let source = Source::Op { id, last: false };
        self.channel.streams.push_back(Stream {
            source,
            token: header.a as u32,
            range: 0..header.b as usize,
        });
        self.schedule();
        Ok(())
    }

    fn land(&mut self, receive: Receive, arrival: Arrival, way: Way) -> Id<Landing> {
        let wanted = arrival.len.min(receive.memory.capacity());
        let deadline = receive.deadline;
        let landing = Landing {
            receive: Some(receive),
            arrival,
            wanted,
            cursor: 0,
            way,
            loan: None,
            fetched_from: wanted,
            warned: None,
        };
        let id = self.common.work.landings.push(&mut self.channel.landings, |_| landing).0;
        if let Some(deadline) = deadline {
            self.common.completions.deadlines.get(deadline).subject = Subject::Landing(id.number());
        }
        if self.common.work.indexed {
            self.index_landing(id);
        }
        id
    }

    pub(super) fn land_eager(&mut self, receive: Receive, arrival: Arrival) -> Id<Landing> {
        self.land(receive, arrival, Way::Eager)
    }

    pub(super) fn land_offer(&mut self, receive: Receive, arrival: Arrival, exposed: Option<(u64, u64)>) {
        let exposed = exposed.filter(|_| receive.memory.is_contiguous());
        let readable = exposed.filter(|_| self.link.path().one_sided);
        let way = readable.map_or(Way::Pulled, |(address, key)| Way::ToRead(address, key));
        let id = self.land(receive, arrival, way);
        if self.common.work.landings[id].wanted == 0 {
            self.reply_done(&arrival);
            self.finish_landing(id, Ok(()));
        } else if way == Way::Pulled {
            self.common.work.landings[id].loan = exposed;
            self.pull(id);
        } else {
            self.channel.reads.push_back(id);
            self.schedule();
        }
    }

    fn pull(&mut self, id: Id<Landing>) {
        let token = self.common.work.landings.downgrade(id).token();
        let landing = &mut self.common.work.landings[id];
        landing.way = Way::Pulled;
        let header = Header::new(Kind::Pull, 0, landing.arrival.token, token.into(), landing.wanted as u64);
        self.answer(header, Vec::new());
    }

    pub(super) fn start_read(&mut self, transport: &mut impl Transport) -> Step {
        let Some(&id) = self.channel.reads.front() else { return Step::Idle };
        let landing = &mut self.common.work.landings[id];
        let (Way::ToRead(address, key), Some(receive)) = (landing.way, &landing.receive) else {
            unreachable!("only such landings are queued")
        };
        let mut local = receive.memory.destination(0);
        local.len = landing.wanted;
        let token = DeviceToken::Landing(id).into();
        let read = OneSided { action: Action::Read, local, address, key, token, optional: true };
        // SAFETY: the landing keeps the memory until the read has finished or the link is closed.
        match unsafe { transport.post(self.link.id(), &read) } {
            Posted::Full => return Step::Blocked,
            Posted::Emulate => self.pull(id),
            Posted::Started => {
                landing.way = Way::Reading;
                self.common.work.tally.one_sided_operations += 1;
            }
        }
        self.channel.reads.pop_front();
        Step::Advanced
    }

    pub(super) fn on_read_end(&mut self, id: Id<Landing>, status: Result<(), Fault>) {
        let arrival = self.common.work.landings[id].arrival;
        match status {
            Ok(()) => self.reply_done(&arrival),
            Err(fault) => self.link.end(fault, &mut self.common.agenda),
        }
        self.finish_landing(id, status.map_err(|fault| fault.with_peer(self.link.address())));
    }

    pub(super) fn begin_data(&mut self, header: &Header) -> Result<Target, Fault> {
        let landings = &self.common.work.landings;
        let fits = |landing: &Landing| {
            landing.arrival.origin.channel.id() == self.channel.origin.channel.id()
                && landing.way == Way::Pulled
                && header.len as usize <= landing.wanted - landing.cursor
        };
        let id = landings.redeem(header.token).filter(|id| fits(&landings[*id]));
        id.map(Target::Landing).ok_or(violation(&"data that was not pulled"))
    }

    /// A frame for the landing has ended.
    pub(super) fn continue_landing(&mut self, id: Id<Landing>, header: &Header) {
        let Landing { arrival, cursor, wanted, way, ref receive, .. } = self.common.work.landings[id];
        if way == Way::Pulled && header.has(flag::BROKEN_OFF) {
            self.finish_landing(id, Err(PEER_GAVE_UP.with_peer(self.link.address())));
        } else if cursor == wanted {
            match receive {
                _ if !arrival.wants_reply => {}
                Some(_) => self.reply_done(&arrival),
                None => self.reply_given_up(&arrival),
            }
            self.finish_landing(id, Ok(()));
        } else if receive.is_some() && self.common.work.landings[id].has_met() {
            self.finish_fetched(id);
        }
    }

    /// Success means that all the wanted bytes were written.
    pub(super) fn finish_landing(&mut self, id: Id<Landing>, status: Result<(), Fault>) {
        match self.common.work.landings[id].receive {
            Some(_) => self.report_landing(id, status),
            None => self.channel.abandoned -= 1,
        }
        self.common.work.landings.drop_from(&mut self.channel.landings, id);
        if self.channel.activity.unwanted {
            self.schedule();
        }
    }

    /// Completes a landing's receive. Success means that all the wanted bytes were written.
    pub(super) fn report_landing(&mut self, id: Id<Landing>, status: Result<(), Fault>) {
        let landing = &mut self.common.work.landings[id];
        let Landing { arrival, wanted, warned, .. } = *landing;
        let Some(mut receive) = landing.receive.take() else { return };
        // SAFETY: after a success, they were.
        unsafe { receive.memory.set_filled(status.map_or(0, |()| wanted)) };
        let status = status.map_err(|fault| {
            warned.map_or(fault, |cause| cause.after_match().with_peer(self.link.address()))
        });
        self.common.work.arriving.remove(id);
        self.common.complete_receive(receive, &arrival, status);
    }

    /// Fails every landing, once the transport has closed the link.
    pub(super) fn fail_landings(&mut self, ending: Ending) {
        while let Some(id) = self.channel.landings.first() {
            if let Landing { receive: Some(receive), way: Way::Reading, .. } =
                &mut self.common.work.landings[id]
                && !ending.quiet
            {
                std::mem::take(&mut receive.memory).leak();
            }
            self.finish_landing(id, Err(ending.fault));
        }
    }
}
