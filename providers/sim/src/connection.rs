//! Connections: what each host's kernel keeps of them, and the packets in between.

use std::collections::VecDeque;
use std::net::{SocketAddr, SocketAddrV4};
use std::time::Duration;

use ferrofab_core::{Address, ErrorKind, Fault};
use ferrofab_engine::{LinkId, ListenerId, Timeouts};

use crate::memory::Request;
use crate::world::{DeviceId, Event, World, cut};

pub(crate) const RESET: Fault = Fault::new(ErrorKind::PeerLost, &"the peer's side has ended the connection");
const ECONNREFUSED: i32 = 111;

/// One in this many calls finds no room although there is some.
const STUMBLE: u8 = 16;

/// A connection's number, and 0 for the dialler's end or 1 for the listener's.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct EndId(pub(crate) u64, pub(crate) usize);

impl EndId {
    pub(crate) fn other(self) -> Self {
        Self(self.0, 1 - self.1)
    }
}

pub(crate) enum Packet {
    Dial,
    /// The next bytes of the sender's stream.
    Bytes(usize),
    Request(Request),
    /// The outcome of the request with this token.
    Done(u32, Result<(), Fault>),
    End(Fault),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Owner {
    /// The dial is still on its way.
    Unborn,
    /// It waits for the listener to poll.
    Listener(DeviceId, ListenerId),
    Link(DeviceId, LinkId),
    /// It is between `detach` and `accept`.
    Detached,
    Gone,
}

pub(crate) struct End {
    pub(crate) address: SocketAddrV4,
    pub(crate) cable: u8,
    pub(crate) owner: Owner,
    pub(crate) timeouts: Timeouts,
    /// What it has sent and the other end has not read: first `arrived` bytes, then those on the wire, and
    /// last `held` bytes.
    stream: VecDeque<u8>,
    pub(crate) arrived: usize,
    pub(crate) held: usize,
    /// What it has sent, and when each packet is due.
    pub(crate) wire: VecDeque<(Duration, Packet)>,
    /// Whether an arrival is scheduled for the first packet.
    pub(crate) travelling: bool,
    /// Its one-sided operations that it has not been told the end of.
    pub(crate) posted: usize,
    finished: Vec<(u32, Result<(), Fault>)>,
    /// Why it carries nothing more.
    pub(crate) fault: Option<Fault>,
    pub(crate) admitted: bool,
    wants_room: bool,
    /// Whether it is in its device's `ready`.
    listed: bool,
}

impl End {
    fn new(address: SocketAddrV4, cable: u8, owner: Owner, timeouts: Timeouts) -> Self {
        Self {
            address,
            cable,
            owner,
            timeouts,
            stream: VecDeque::new(),
            arrived: 0,
            held: 0,
            wire: VecDeque::new(),
            travelling: false,
            posted: 0,
            finished: Vec::new(),
            fault: None,
            admitted: false,
            wants_room: false,
            listed: false,
        }
    }

    pub(crate) fn device(&self) -> Option<DeviceId> {
        match self.owner {
            Owner::Listener(device, _) | Owner::Link(device, _) => Some(device),
            _ => None,
        }
    }

    pub(crate) fn is_dead(&self) -> bool {
        self.owner == Owner::Gone || self.fault.is_some()
    }

    pub(crate) fn in_transit(&self) -> usize {
        self.stream.len() - self.arrived
    }

    /// Takes its first request off the wire, and what follows, since nothing may overtake it.
    pub(crate) fn recall_requests(&mut self) {
        if let Some(first) = self.wire.iter().position(|(_, packet)| matches!(packet, Packet::Request(_))) {
            self.wire.truncate(first);
        }
    }

    pub(crate) fn public_address(&self) -> Address {
        SocketAddr::from(self.address).into()
    }
}

/// What an end has to report, besides its bytes.
pub(crate) struct News {
    pub(crate) finished: Vec<(u32, Result<(), Fault>)>,
    pub(crate) fault: Option<Fault>,
}

impl World {
    /// An end of a connection that one of its two sides still has.
    pub(crate) fn end(&mut self, id: EndId) -> &mut End {
        &mut self.connections.get_mut(&id.0).expect("a connection that is in use")[id.1]
    }

    pub(crate) fn dial(
        &mut self,
        owner: Owner,
        ([from, to], cable): ([SocketAddrV4; 2], u8),
        timeouts: Timeouts,
        greeting: &[u8],
    ) -> EndId {
        let id = EndId(self.number(), 0);
        let ends = [End::new(from, cable, owner, timeouts), End::new(to, cable, Owner::Unborn, timeouts)];
        self.connections.insert(id.0, Box::new(ends));
        self.transmit(id, Packet::Dial);
        self.force(id, greeting);
        if self.cut_since(id).is_some() {
            self.schedule(self.now + timeouts.connect, Event::Probe(id));
        }
        id
    }

    pub(crate) fn transmit(&mut self, from: EndId, packet: Packet) {
        let most = u64::try_from(self.conditions.max_delay.as_nanos()).unwrap_or(u64::MAX);
        let due = self.now + Duration::from_nanos(self.rng.u64(..=most));
        self.end(from).wire.push_back((due, packet));
        self.travel(from);
    }

    /// Schedules the arrival of the first packet. The others cannot overtake it.
    pub(crate) fn travel(&mut self, from: EndId) {
        let end = self.end(from);
        if let Some(&(due, _)) = end.wire.front()
            && !std::mem::replace(&mut end.travelling, true)
        {
            self.schedule(due, Event::Arrival(from));
        }
    }

    fn transmit_bytes(&mut self, from: EndId, mut len: usize) {
        while len > 0 {
            let piece = cut(&mut self.rng, len);
            self.transmit(from, Packet::Bytes(piece));
            len -= piece;
        }
    }

    /// Sends a greeting or a parting, for which there is always room.
    pub(crate) fn force(&mut self, from: EndId, bytes: &[u8]) {
        if !self.end(from).is_dead() {
            self.end(from).stream.extend(bytes);
            self.transmit_bytes(from, bytes.len());
        }
    }

    pub(crate) fn arrive(&mut self, from: EndId) {
        let Some(ends) = self.connections.get_mut(&from.0) else { return };
        ends[from.1].travelling = false;
        if self.cut_since(from).is_some() {
            return;
        }
        let Some((_, packet)) = self.end(from).wire.pop_front() else { return };
        self.travel(from);
        let to = from.other();
        if self.end(to).is_dead() {
            if self.end(to).wire.is_empty() && !matches!(packet, Packet::End(_)) {
                self.transmit(to, Packet::End(RESET));
            }
            return;
        }
        match packet {
            Packet::Dial => self.answer_dial(to),
            Packet::Bytes(len) => self.end(from).arrived += len,
            Packet::Request(request) => return self.serve(to, &request),
            Packet::Done(token, status) => self.end(to).finished.push((token, status)),
            Packet::End(fault) => self.fail(to, fault),
        }
        self.report(to);
        self.forget_if_unused(to);
    }

    fn answer_dial(&mut self, id: EndId) {
        let address = self.end(id).address;
        if let Some(&(device, listener)) = self.listeners.get(&address) {
            self.end(id).owner = Owner::Listener(device, listener);
        } else {
            self.end(id).owner = Owner::Gone;
            let refused = Fault::os(
                &"nobody listens at that address",
                &std::io::Error::from_raw_os_error(ECONNREFUSED),
            );
            self.transmit(id, Packet::End(refused.with_kind(ErrorKind::Unreachable)));
        }
    }

    /// Has the end's owner look at it in the next poll.
    pub(crate) fn report(&mut self, id: EndId) {
        let end = self.end(id);
        let Some(device) = end.device() else { return };
        if !std::mem::replace(&mut end.listed, true) {
            self.devices.entry(device).and_modify(|device| device.ready.push(id));
        }
        self.signal(device);
    }

    pub(crate) fn hand_over(&mut self, id: EndId, owner: Owner) {
        let end = self.end(id);
        end.owner = owner;
        end.listed = false;
        self.report(id);
    }

    /// Takes what the end has to report, and appends the bytes that have arrived for it.
    pub(crate) fn collect(&mut self, id: EndId, bytes: &mut Vec<u8>) -> News {
        let sender = self.end(id.other());
        let len = std::mem::take(&mut sender.arrived);
        let (front, back) = sender.stream.as_slices();
        bytes.extend_from_slice(&front[..len.min(front.len())]);
        bytes.extend_from_slice(&back[..len.saturating_sub(front.len())]);
        sender.stream.drain(..len);
        if let Some(device) = sender.device().filter(|_| len > 0 && std::mem::take(&mut sender.wants_room)) {
            self.signal(device);
        }
        let end = self.end(id);
        end.listed = false;
        end.posted -= end.finished.len();
        News { finished: std::mem::take(&mut end.finished), fault: end.fault }
    }

    /// Whether a call on the end should find no room by chance. Its owner is then told to try again.
    pub(crate) fn stumbles(&mut self, id: EndId) -> bool {
        // The engine counts on room for a refusal.
        let stumbles = self.conditions.stumbles && self.end(id).admitted && self.rng.u8(..STUMBLE) == 0;
        if let Some(device) = self.end(id).device().filter(|_| stumbles) {
            self.signal(device);
        }
        stumbles
    }

    pub(crate) fn is_stopped(&mut self, id: EndId) -> bool {
        let end = self.end(id);
        let (dead, ip) = (end.is_dead(), *end.address.ip());
        dead || self.paused.contains(&ip)
    }

    pub(crate) fn send(&mut self, id: EndId, head: &[u8], mut body: &[u8]) -> Option<usize> {
        if self.is_stopped(id) || self.stumbles(id) {
            return None;
        }
        if !body.is_empty() && self.stumbles(id) {
            body = &body[..self.rng.usize(..body.len())];
        }
        let (queue, hold_back) = (self.conditions.queue, self.conditions.hold_back);
        let end = self.end(id);
        let room = queue.saturating_add(hold_back).saturating_sub(end.stream.len());
        end.wants_room |= room < head.len() + body.len();
        let taken = room.checked_sub(head.len())?.min(body.len());
        end.stream.extend(head);
        end.stream.extend(&body[..taken]);
        end.held += head.len() + taken;
        if end.held > hold_back {
            self.flush(id);
        }
        Some(taken).filter(|taken| head.len() + taken > 0)
    }

    pub(crate) fn flush(&mut self, id: EndId) {
        if self.end(id).held == 0 || self.is_stopped(id) {
            return;
        }
        let queue = self.conditions.queue;
        let end = self.end(id);
        let len = queue.saturating_sub(end.stream.len() - end.held).min(end.held);
        end.held -= len;
        end.wants_room |= end.held > 0;
        self.transmit_bytes(id, len);
    }

    /// Its owner lets go of the end. Unless it `lingers`, any number of its last packets are lost.
    pub(crate) fn close(&mut self, id: EndId, lingers: bool) {
        let (sent, dead) = (self.end(id).wire.len(), self.end(id).is_dead());
        let kept = if lingers || dead { sent } else { self.rng.usize(..=sent) };
        let end = self.end(id);
        end.wire.truncate(kept);
        // A request points into memory that its owner is about to free.
        end.recall_requests();
        end.owner = Owner::Gone;
        if !dead {
            self.transmit(id, Packet::End(RESET));
        }
        self.forget_if_unused(id);
    }

    /// The end's kernel gives up on the connection, and sends nothing more.
    pub(crate) fn fail(&mut self, id: EndId, fault: Fault) {
        let end = self.end(id);
        end.fault.get_or_insert(fault);
        end.wire.clear();
        if end.owner == Owner::Unborn {
            end.owner = Owner::Gone;
        }
    }

    pub(crate) fn forget_if_unused(&mut self, id: EndId) {
        let unused = |id: EndId, world: &mut Self| match world.end(id).owner {
            Owner::Unborn => world.end(id.other()).wire.is_empty(),
            owner => owner == Owner::Gone,
        };
        if unused(id, self) && unused(id.other(), self) {
            self.connections.remove(&id.0);
        }
    }
}
