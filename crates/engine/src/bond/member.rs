//! One connection of a bond: the segments that it writes and reads, and whether it gets anywhere.

use std::collections::VecDeque;
use std::ops::Range;
use std::time::Duration;

use ferrofab_core::Fault;
use zerocopy::IntoBytes;

use super::pacing::Pacing;
use super::rails::Place;
use super::replay::{Replay, trim};
use super::way::Way;
use super::wire::{SEGMENT, Segment};

/// A connection whose bytes have not moved for this long is passed over.
pub(super) const STALL: Duration = Duration::from_millis(500);

/// Only the members of the first rank that has any carry payload.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Rank {
    Rail,
    /// The connection that the link's handshake went by.
    First,
    Spare,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Health {
    /// It writes no segment until the peer has.
    New,
    Good,
    Stalled,
    /// Another has taken its lane. It is read until the peer has moved too.
    Replaced,
}

pub(super) struct Member {
    pub(super) place: Place,
    pub(super) lane: Option<u16>,
    pub(super) rank: Rank,
    pub(super) health: Health,
    /// Why it has ended.
    pub(super) fault: Option<Fault>,
    /// The peer is to get a segment by it, even an empty one.
    pub(super) answer_due: bool,
    pub(super) pacing: Pacing,

    /// What it has been given of the stream, in that order, until that is acknowledged.
    carried: VecDeque<Range<u64>>,
    /// The rest of the segment that it is writing.
    owed: Range<u64>,
    /// The transport had no room, in this round.
    pub(super) blocked: bool,
    /// All that the transport has taken, and how much of that was last known to have arrived.
    written: u64,
    arrived: u64,
    unflushed: bool,
    /// Since when no more has arrived, while some has not.
    stuck_since: Option<Duration>,

    /// What has come of the next segment's head.
    head: Segment,
    have: usize,
    /// The rest of the segment that is arriving.
    pub(super) arriving: Range<u64>,
    heard: u32,
    /// What that was, and when, at the last look that found it changed.
    noticed: (u32, Duration),
}

impl Member {
    pub(super) fn new(place: Place, lane: Option<u16>, rank: Rank, health: Health, window: usize) -> Self {
        Self {
            place,
            lane,
            rank,
            health,
            fault: None,
            answer_due: false,
            pacing: Pacing::new(window),
            carried: VecDeque::new(),
            owed: 0..0,
            blocked: false,
            written: 0,
            arrived: 0,
            unflushed: true,
            stuck_since: None,
            head: Segment::default(),
            have: 0,
            arriving: 0..0,
            heard: 0,
            noticed: (0, Duration::ZERO),
        }
    }

    /// Whether the transport may hold some of what it has been given.
    pub(super) fn may_hold(&self) -> bool {
        self.unflushed || !self.owed.is_empty()
    }

    pub(super) fn is_good(&self) -> bool {
        self.health == Health::Good && self.fault.is_none()
    }

    /// Whether it can start a segment now.
    pub(super) fn is_free(&self) -> bool {
        let speaks = matches!(self.health, Health::Good | Health::Stalled) && self.fault.is_none();
        speaks && !self.blocked && self.owed.is_empty()
    }

    /// Gives up what it was carrying.
    pub(super) fn unload(&mut self) -> impl Iterator<Item = Range<u64>> {
        self.carried.drain(..)
    }

    /// Starts a segment with `range` of the stream. Returns whether there was room.
    pub(super) fn start(
        &mut self,
        way: &mut dyn Way,
        (range, flags, acknowledged): (Range<u64>, u32, u64),
        replay: &Replay,
    ) -> bool {
        let len = (range.end - range.start) as u32;
        let head =
            Segment { len_and_flags: len | flags, heard: self.heard, offset: range.start, acknowledged };
        let Some(taken) = self.write(way, head.as_bytes(), replay.bytes(range.clone())) else {
            return false;
        };
        self.answer_due = false;
        self.owed = range.start + taken as u64..range.end;
        trim(&mut self.carried, replay.acknowledged());
        match self.carried.back_mut() {
            _ if range.is_empty() => {}
            Some(last) if last.end == range.start => last.end = range.end,
            _ => self.carried.push_back(range),
        }
        self.finish(way, replay);
        true
    }

    /// Writes what it can of the segment that it has started.
    pub(super) fn finish(&mut self, way: &mut dyn Way, replay: &Replay) {
        while !self.owed.is_empty() && !self.blocked {
            self.owed.start += self.write(way, &[], replay.bytes(self.owed.clone())).unwrap_or(0) as u64;
        }
    }

    pub(super) fn write(&mut self, way: &mut dyn Way, head: &[u8], body: &[u8]) -> Option<usize> {
        let taken = way.send(self.place.link, head, body);
        self.blocked = taken != Some(body.len());
        self.written += taken.map_or(0, |taken| head.len() + taken) as u64;
        self.unflushed = true;
        taken
    }

    /// Returns whether it still has something to write.
    pub(super) fn flush(&mut self, way: &mut dyn Way) -> bool {
        if self.unflushed {
            way.flush(self.place.link);
            self.unflushed = way.held(self.place.link) > 0;
        }
        self.unflushed || self.blocked
    }

    /// The first position in the stream that may be among the `last` bytes that it has written, or those that it owes.
    pub(super) fn first_of_last(&self, last: usize) -> Option<u64> {
        let mut left = (last as u64).saturating_add(self.owed.end - self.owed.start);
        let starts = self.carried.iter().rev().map_while(|range| {
            let len = left.min(range.end - range.start);
            left -= len;
            (len > 0).then_some(range.end - len)
        });
        starts.min()
    }

    /// Looks at how far its bytes have got. Returns how long they have been stuck, unless all have arrived.
    pub(super) fn watch(&mut self, way: &mut dyn Way, now: Duration) -> Option<Duration> {
        if self.noticed.0 != self.heard {
            self.noticed = (self.heard, now);
        }
        if self.arrived < self.written || self.blocked {
            let arrived = self.written.saturating_sub(way.in_transit(self.place.link) as u64);
            let moved = std::mem::replace(&mut self.arrived, arrived) < arrived;
            let since = self.stuck_since.filter(|_| !moved).unwrap_or(now);
            self.stuck_since = (arrived < self.written || self.blocked).then_some(since);
        } else {
            self.stuck_since = None;
        }
        self.stuck_for(now)
    }

    pub(super) fn stuck_for(&self, now: Duration) -> Option<Duration> {
        self.stuck_since.map(|since| now.saturating_sub(since))
    }

    /// Whether nothing moves on it in either direction.
    pub(super) fn is_silent(&self, now: Duration) -> bool {
        let deaf = self.noticed.0 == self.heard && now >= self.noticed.1 + STALL;
        matches!(self.health, Health::Stalled | Health::Replaced) && deaf
    }

    /// Copies what belongs to the head of a segment out of `len` bytes. Returns how many that was, and the head once it
    /// is whole.
    ///
    /// # Safety
    ///
    /// `ptr` is readable for `len` bytes.
    pub(super) unsafe fn read_head(&mut self, ptr: *const u8, len: usize) -> (usize, Option<Segment>) {
        let missing = &mut self.head.as_mut_bytes()[self.have..];
        let count = missing.len().min(len);
        // SAFETY: both ranges have `count` bytes, and `missing` is this member's own.
        unsafe { ferrofab_os::internal::copy(ptr, missing.as_mut_ptr(), count) };
        self.have = (self.have + count) % SEGMENT;
        (count, (self.have == 0).then_some(self.head))
    }

    /// `len` more bytes of the segment have come.
    pub(super) fn read_payload(&mut self, len: usize) {
        self.arriving.start += len as u64;
        self.heard = self.heard.wrapping_add(len as u32);
        self.answer_due |= self.arriving.is_empty() && self.head.has(Segment::URGENT);
    }
}
