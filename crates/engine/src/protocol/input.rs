//! Cuts the bytes of a link into frames, and sends each payload straight to where it belongs.

use ferrofab_core::{Address, ErrorKind, Fault};
use zerocopy::{FromBytes, IntoBytes};

use super::endpoint::CLOSED;
use super::link::Stage;
use super::window::IncomingWrite;
use super::{Landing, Link, Op, State, violation};
use crate::limits::MAX_ATOMIC;
use crate::slab::Id;
use crate::wire::{HEADER, Head, Kind, Preamble};
use crate::{GREETING_OVERHEAD, LinkId, ListenerId, Sink};

/// The longest payload before a link is established.
const MAX_HANDSHAKE: usize = 512;

#[derive(Default)]
pub(super) struct Input {
    /// The bytes of `head` that have arrived. It is zero only between frames.
    have: usize,
    head: Head,
    body: Option<Body>,
    pub(super) write: Option<IncomingWrite>,
}

/// A payload that is arriving.
struct Body {
    target: Target,
    left: usize,
}

pub(super) enum Target {
    Landing(Id<Landing>),
    Op(Id<Op>),
    /// The link's incoming write.
    Write,
    /// A buffer with room for all of it, to be handled once it is whole.
    Gather(Vec<u8>),
}

impl Input {
    #[inline(always)]
    pub(super) fn is_between_frames(&self) -> bool {
        self.have == 0
    }
}

impl State {
    #[inline(always)]
    fn listening_to(&self, link: LinkId) -> Option<Id<Link>> {
        let heard = |link: &Link| !matches!(link.stage, Stage::Ended | Stage::Refusing);
        Id::new(link.0).filter(|id| self.links.get(*id).is_some_and(heard))
    }

    /// Takes bytes that start with something that the express lane left.
    ///
    /// # Safety
    ///
    /// `ptr` is readable for `len` bytes.
    #[inline(never)]
    unsafe fn take_frames(&mut self, link: LinkId, ptr: *const u8, len: usize) {
        let mut done = 0;
        while done < len
            && let Some(id) = self.listening_to(link)
        {
            // SAFETY: the rest of the caller's range.
            match unsafe { self.take_piece(id, ptr.add(done), len - done) } {
                Ok(taken) => done += taken,
                Err(fault) => return self.end_link(id, fault),
            }
            // SAFETY: likewise.
            done += unsafe { self.express_input(id, ptr.add(done), len - done) };
        }
    }

    /// Takes the start of `len` bytes, of any frame at any point. Returns how many.
    ///
    /// # Safety
    ///
    /// `ptr` is readable for `len` bytes.
    unsafe fn take_piece(&mut self, id: Id<Link>, ptr: *const u8, len: usize) -> Result<usize, Fault> {
        let link = &mut self.links[id];
        if let Some(left) = link.input.body.as_ref().map(|body| body.left) {
            let destination = self.body_destination(id);
            let taken = destination.map_or(left, |(_, room)| room).min(len);
            if let Some((to, _)) = destination {
                // SAFETY: both ranges have `taken` bytes, and a transport's memory is not an operation's.
                unsafe { to.copy_from_nonoverlapping(ptr, taken) };
            }
            // SAFETY: the bytes were just written, if they had a destination.
            unsafe { self.advance_body(id, taken, destination.is_some()) }?;
            return Ok(taken);
        }
        let (input, greeting) = (&mut link.input, link.stage == Stage::Stranger);
        let mut taken = 0;
        loop {
            let whole = match input.have {
                _ if greeting => GREETING_OVERHEAD,
                ..HEADER => HEADER,
                _ => input.head.wire_len(),
            };
            if input.have == whole {
                break;
            } else if taken == len {
                return Ok(taken);
            }
            let missing = &mut input.head.as_mut_bytes()[input.have..whole];
            let count = missing.len().min(len - taken);
            // SAFETY: both ranges have `count` bytes, and `missing` is the engine's own.
            unsafe { missing.as_mut_ptr().copy_from_nonoverlapping(ptr.add(taken), count) };
            input.have += count;
            taken += count;
        }
        if greeting && let Ok((preamble, _)) = Preamble::read_from_prefix(input.head.as_bytes()) {
            let Some(header) = self.on_preamble(id, preamble)? else { return Ok(taken) };
            self.links[id].input.head = header.into();
        }
        self.begin_frame(id)?;
        Ok(taken)
    }

    fn begin_frame(&mut self, id: Id<Link>) -> Result<(), Fault> {
        let head = self.links[id].input.head;
        let (header, len) = (&head.header, head.header.len as usize);
        let target = if self.links[id].is_open() {
            self.take_credit(id, header);
            match header.kind() {
                Some(Kind::Eager) => self.begin_eager(id, header)?,
                Some(Kind::Data) => self.begin_data(id, header)?,
                Some(Kind::Reply) => self.begin_reply(id, header)?,
                Some(Kind::Write | Kind::WriteMore) => self.begin_write(id, &head)?,
                Some(Kind::Atomic) if len <= 2 * MAX_ATOMIC => Target::Gather(self.staging.take(len)),
                _ if len == 0 => Target::Gather(Vec::new()),
                _ => return Err(violation(&"a payload that is too long for its frame")),
            }
        } else if len <= MAX_HANDSHAKE {
            Target::Gather(self.staging.take(len))
        } else {
            return Err(violation(&"a handshake frame that is too long; the peer may not be ferrofab"));
        };
        if len == 0 {
            return self.end_frame(id, target);
        }
        self.links[id].input.body = Some(Body { target, left: len });
        Ok(())
    }

    /// Where the next bytes of the payload go, or `None` if they are to be dropped.
    fn body_destination(&mut self, id: Id<Link>) -> Option<(*mut u8, usize)> {
        let input = &mut self.links[id].input;
        let body = input.body.as_mut()?;
        let (ptr, room) = match &mut body.target {
            Target::Landing(landing) => self.landings[*landing].destination(),
            Target::Op(op) => {
                let segment = self.ops[*op].memory.destination(self.ops[*op].cursor);
                (segment.ptr, segment.len)
            }
            Target::Write => input.write.as_ref()?.destination(&self.windows)?,
            Target::Gather(buffer) => {
                let spare = buffer.spare_capacity_mut();
                (spare.as_mut_ptr().cast(), spare.len())
            }
        };
        (room > 0).then_some((ptr, room.min(body.left)))
    }

    /// # Safety
    ///
    /// If `written`, then `len` bytes were written to the last destination.
    unsafe fn advance_body(&mut self, id: Id<Link>, len: usize, written: bool) -> Result<(), Fault> {
        let input = &mut self.links[id].input;
        let Some(body) = &mut input.body else { return Ok(()) };
        body.left -= len;
        match &mut body.target {
            Target::Write => input.write.iter_mut().for_each(|write| write.advance(len)),
            _ if !written => {}
            Target::Landing(landing) => self.landings[*landing].cursor += len,
            Target::Op(op) => self.ops[*op].cursor += len,
            // SAFETY: the destination was the spare capacity.
            Target::Gather(buffer) => unsafe { buffer.set_len(buffer.len() + len) },
        }
        match input.body.take_if(|body| body.left == 0) {
            Some(body) => self.end_frame(id, body.target),
            None => Ok(()),
        }
    }

    fn end_frame(&mut self, id: Id<Link>, target: Target) -> Result<(), Fault> {
        let input = &mut self.links[id].input;
        let head = input.head;
        input.have = 0;
        match target {
            Target::Landing(landing) => self.continue_landing(landing),
            Target::Op(op) => self.end_reply(op, &head.header)?,
            Target::Write => self.continue_write(id),
            Target::Gather(payload)
                if self.links[id].is_open() && head.header.kind() == Some(Kind::Eager) =>
            {
                self.on_gathered_eager(id, &head.header, payload);
            }
            Target::Gather(payload) => {
                let outcome = if self.links[id].is_open() {
                    self.on_control(id, &head, &payload)
                } else {
                    self.on_handshake(id, &head.header, &payload)
                };
                self.staging.give(payload);
                outcome?;
            }
        }
        Ok(())
    }

    fn on_control(&mut self, id: Id<Link>, head: &Head, payload: &[u8]) -> Result<(), Fault> {
        match head.header.kind() {
            Some(Kind::Credit) => self.on_credit(id, &head.header),
            Some(Kind::Starved) => self.on_starved(id, &head.header),
            Some(Kind::Ping) => {
                self.links[id].output.pong = true;
                self.mark_busy(id);
            }
            Some(Kind::Pong) => self.on_pong(id),
            Some(Kind::Goodbye) => {
                return Err(Fault::new(ErrorKind::PeerClosed, &"the peer closed its endpoint"));
            }
            Some(Kind::Offer) => self.on_offer(id, head)?,
            Some(Kind::Pull) => self.on_pull(id, &head.header)?,
            Some(Kind::Written) => self.on_written(id, &head.header)?,
            Some(Kind::Read) => self.on_read(id, head)?,
            Some(Kind::Atomic) => self.on_atomic(id, head, payload)?,
            _ => return Err(violation(&"a frame of an unknown kind, or one that belongs to the handshake")),
        }
        Ok(())
    }
}

// SAFETY: a destination is part of memory that an operation, a window or a staging buffer owns, and only a call
// under the domain's lock, which the poll holds, can take it away.
unsafe impl Sink for State {
    fn incoming(&mut self, listener: ListenerId, from: Address) -> LinkId {
        let endpoint = Id::new(listener.0).expect("a listener that the engine named");
        let id = self.new_link(endpoint, from, Stage::Stranger);
        (self.links[id].attached, self.links[id].stranger) = (true, true);
        self.strangers += 1;
        // A sink cannot ask the time, so this timer fires at once and sets the real one.
        self.set_deadline(id, Some(std::time::Duration::ZERO));
        id.into()
    }

    fn crowded(&mut self) {
        self.crowded = self.strangers > 0;
    }

    #[inline(always)]
    unsafe fn received_shared(&mut self, link: LinkId, ptr: *const u8, len: usize) {
        let Some(id) = Id::new(link.0) else { return };
        // SAFETY: the caller's range, and then the rest of it.
        unsafe {
            if self.express_lone(id, ptr, len).is_some() {
                return;
            }
            let taken = self.express_input(id, ptr, len);
            if taken < len {
                self.take_frames(link, ptr.add(taken), len - taken);
            }
        }
    }

    #[inline]
    fn destination(&mut self, link: LinkId) -> Option<(*mut u8, usize)> {
        self.body_destination(self.listening_to(link)?)
    }

    unsafe fn placed(&mut self, link: LinkId, len: usize) {
        let Some(id) = self.listening_to(link) else { return };
        // SAFETY: the caller wrote them.
        if let Err(fault) = unsafe { self.advance_body(id, len, true) } {
            self.end_link(id, fault);
        }
    }

    unsafe fn finished(&mut self, _: LinkId, token: u32, status: Result<(), Fault>) {
        self.on_one_sided_end(token, status);
    }

    fn closed(&mut self, link: LinkId, fault: Fault) {
        if let Some(id) = self.listening_to(link) {
            self.end_link(id, if self.links[id].output.said_goodbye { CLOSED } else { fault });
        }
    }
}
