//! Gives frames to the transport, and decides when they leave.
//!
//! On a path that gathers, a *burst* starts with a link's third post since the last progress, or with its second if its last
//! burst had more than two. It sets the domain's alarm. Nothing gathers while a thread waits on a queue or a counter.

use std::time::Duration;

use zerocopy::IntoBytes;

use super::{Agenda, Link, Stage};
use crate::Transport;
use crate::wire::{Header, Kind};

/// A post that comes later than this after the last one left is no part of its burst.
const BURST_GAP: Duration = Duration::from_micros(20);

/// A payload this long is worth a frame to [space it out](Link::space_out).
const SPACED: usize = 32 << 10;

/// Whether a copy from `source` to `offset` in a page is one that AMD's Zen 3 and 4 make several times slower. Their
/// `rep movsb` takes a destination just ahead of the source, within a page, for an overlap.
fn seems_to_overlap(source: usize, offset: usize) -> bool {
    (1..size_of::<Header>()).contains(&(offset.wrapping_sub(source) % 4096))
}

/// The next bytes of a payload.
#[derive(Clone, Copy)]
pub(crate) enum Body<'a> {
    Still(&'a [u8]),
    /// Something may be writing these.
    Shared(*const [u8]),
}

#[derive(Default)]
pub(super) struct Output {
    /// The bytes that the transport has taken.
    pub(super) written: u64,
    /// How many of those belong to sends that have completed, or to injects.
    pub(super) promised: u64,
    /// The rest of a frame that the transport took only part of. Nothing else can go before it.
    owed: usize,
    /// The bytes of the handshake that the transport has not taken.
    pub(super) prelude: Vec<u8>,
    /// The agenda's epoch at the last post.
    epoch: u64,
    /// The posts in that epoch.
    posts: u32,
    /// The last burst had more than two posts. With only two, the second gains nothing by waiting.
    long_bursts: bool,
    /// It is among the links that gather in that epoch.
    gathers: bool,
    ping: bool,
    pong: bool,
    /// The peer has answered a ping.
    answered: bool,
    pub(super) said_goodbye: bool,
}

impl Link {
    /// Whether a post's frame may be written now.
    #[inline(always)]
    pub(crate) fn is_writable(&self) -> bool {
        self.stage == Stage::Established && self.output.owed | self.output.prelude.len() == 0
    }

    /// Whether it has a frame to finish.
    pub(crate) fn owes(&self) -> bool {
        self.output.owed > 0
    }

    pub(crate) fn has_said_goodbye(&self) -> bool {
        self.output.said_goodbye
    }

    /// The position after the last byte that the transport has taken.
    pub(crate) fn written(&self) -> u64 {
        self.output.written
    }

    /// The position after the last byte that the transport no longer holds.
    pub(crate) fn departed(&self, transport: &impl Transport) -> u64 {
        self.output.written.saturating_sub(transport.held(self.id()) as u64)
    }

    /// The program takes the bytes up to `position` as sent, so closing will wait for them.
    #[inline(always)]
    pub(crate) fn promise(&mut self, position: u64) {
        self.output.promised = self.output.promised.max(position);
    }

    /// Writes `head` and the start of `body`, of a frame that has `left` bytes of payload still to write. Returns how
    /// many of them that was, or `None` if the transport took nothing.
    ///
    /// # Safety
    ///
    /// A shared body is readable.
    #[inline(always)]
    pub(crate) unsafe fn write(
        &mut self,
        transport: &mut impl Transport,
        head: &[u8],
        body: Body<'_>,
        left: usize,
    ) -> Option<usize> {
        let bytes: *const [u8] = match body {
            Body::Still(bytes) => bytes,
            Body::Shared(bytes) => bytes,
        };
        if bytes.len() >= SPACED {
            self.space_out(transport, head, bytes.addr());
        }
        let taken = match body {
            Body::Still(bytes) => transport.send(self.id(), head, bytes),
            // SAFETY: the caller's promise.
            Body::Shared(bytes) => unsafe { transport.send_shared(self.id(), head, bytes) },
        }?;
        self.wrote(head, taken, left);
        Some(taken)
    }

    /// Writes an empty frame before a long one, if that spares the kernel a slow copy. A socket with nothing in transit
    /// starts on a fresh page, so a payload lands 32 bytes into it, and `malloc` puts every large block 16 bytes into one.
    #[inline(never)]
    fn space_out(&mut self, transport: &mut impl Transport, head: &[u8], source: usize) {
        let is_socket = self.path.lingers && self.path.gathers;
        if is_socket && !head.is_empty() && seems_to_overlap(source, transport.held(self.id()) + head.len()) {
            self.write_bare(transport, Header::bare(Kind::Credit).as_bytes());
        }
    }

    /// The transport has taken `head` and so much of the `left` bytes of its payload.
    #[inline(always)]
    pub(crate) fn wrote(&mut self, head: &[u8], taken: usize, left: usize) {
        self.output.written += (head.len() + taken) as u64;
        self.output.owed = left - taken;
    }

    /// Writes a frame with no payload. Returns whether there was room.
    pub(crate) fn write_bare(&mut self, transport: &mut impl Transport, head: &[u8]) -> bool {
        // SAFETY: the body is not shared.
        unsafe { self.write(transport, head, Body::Still(&[]), 0) }.is_some()
    }

    /// Writes what is left of the handshake. Returns whether that was all of it.
    pub(crate) fn write_prelude(&mut self, transport: &mut impl Transport) -> bool {
        while !self.output.prelude.is_empty() {
            let Some(taken @ 1..) = transport.send(self.id(), &[], &self.output.prelude) else {
                return false;
            };
            self.output.written += taken as u64;
            self.output.prelude = self.output.prelude.split_off(taken);
        }
        true
    }

    /// Writes the link's own frames, between those of its channel. A closing link says goodbye once it `may_part`.
    /// Returns whether there was room.
    pub(crate) fn write_signals(&mut self, transport: &mut impl Transport, may_part: bool) -> bool {
        if !self.write_retirement(transport) {
            return false;
        }
        let Output { ping, pong, .. } = self.output;
        let goodbye = may_part && self.stage == Stage::Closing;
        for (due, kind) in [(pong, Kind::Pong), (ping, Kind::Ping), (goodbye, Kind::Goodbye)] {
            match kind {
                _ if !due => {}
                _ if !self.write_bare(transport, Header::bare(kind).as_bytes()) => return false,
                Kind::Pong => self.output.pong = false,
                Kind::Ping => self.output.ping = false,
                _ => self.output.said_goodbye = true,
            }
        }
        true
    }

    /// A write brings out a dead link, and an answer proves a live one.
    pub(crate) fn ping(&mut self, agenda: &mut Agenda) {
        if matches!(self.stage, Stage::Established | Stage::Retiring) {
            self.output.ping = true;
            self.schedule(agenda);
        }
    }

    /// Takes a ping or a pong.
    pub(crate) fn on_signal(&mut self, kind: Kind, agenda: &mut Agenda) {
        self.output.pong |= kind == Kind::Ping;
        self.output.answered |= kind == Kind::Pong;
        self.schedule(agenda);
    }

    /// Whether a ping has been answered since the last call.
    pub(crate) fn take_answer(&mut self) -> bool {
        std::mem::take(&mut self.output.answered)
    }

    /// Ends a post. Its frames leave at once, unless the program has said that there is `more`, or they gather with
    /// the rest of a burst. Returns whether they gather.
    #[inline(always)]
    pub(crate) fn end_post(
        &mut self,
        transport: &mut impl Transport,
        more: bool,
        agenda: &mut Agenda,
    ) -> bool {
        if more {
            self.schedule(agenda);
        } else if self.path.gathers {
            self.output.posts = self.output.posts.wrapping_add(1);
            return (self.output.gathers && self.output.epoch == agenda.epoch)
                || self.gather_or_flush(transport, agenda);
        } else {
            transport.flush(self.id());
        }
        false
    }

    /// The first post after a flush or a pause goes at once, for latency.
    #[inline(never)]
    fn gather_or_flush(&mut self, transport: &mut impl Transport, agenda: &mut Agenda) -> bool {
        let id = self.id();
        let output = &mut self.output;
        if std::mem::replace(&mut output.epoch, agenda.epoch) != agenda.epoch {
            let earlier = std::mem::replace(&mut output.posts, 1).wrapping_sub(1);
            output.long_bursts = if earlier > 1 { earlier > 2 } else { output.long_bursts };
        }
        let pays = output.posts > if output.long_bursts { 1 } else { 2 } && transport.held(id) > 0;
        output.gathers = pays && (agenda.is_gathering() || transport.now() < agenda.flushed_at + BURST_GAP);
        if output.gathers {
            agenda.gathering.push(self.weak);
        } else {
            transport.flush(id);
            agenda.flushed_at = transport.now();
        }
        output.gathers
    }
}
