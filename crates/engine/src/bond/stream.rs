//! A bond's stream of bytes: cutting it into segments for its members, and putting the peer's together.

use std::collections::VecDeque;
use std::ops::Range;
use std::time::Duration;

use ferrofab_core::Fault;

use super::loan::Loan;
use super::member::{Health, Member, Rank};
use super::rails::{Books, Place, Rails};
use super::reorder::Reorder;
use super::replay::Replay;
use super::wire::Segment;
use crate::faults::violation;
use crate::{LinkId, Sink};

/// The longest segment.
const LONGEST: usize = 2 << 20;
/// So much is gathered before it is written unasked.
const BURST: usize = 128 << 10;
/// A payload this long is borrowed, and so written before it is copied.
const BORROWED: usize = 64 << 10;
/// One this long, behind as much, is worth a wait for its acknowledgement, after which it needs no copy at all.
const AWAITED: usize = 256 << 10;
/// A peer that takes longer is far away or not polling, and the copy is made.
const PATIENCE: Duration = Duration::from_millis(3);
/// Less than this keeps to the first rail that has room, and is never cut.
const SHORT: usize = 16 << 10;
/// So much is acknowledged without waiting for other traffic, or a quarter of the window if that is less.
const UNACKNOWLEDGED: usize = 512 << 10;

/// What keeps a stream from writing all that it has.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Hindrance {
    None,
    /// A transport's descriptor will say when that is over.
    Room,
    /// Nothing will: a member's limit also lifts when bytes reach the peer's kernel, and patience runs out.
    Time,
}

pub(super) struct Stream {
    link: LinkId,
    window: usize,
    pub(super) members: Vec<Member>,
    pub(super) replay: Replay,
    /// The ends of the borrowed payloads whose operations are to wait for their acknowledgement, and until when.
    awaited: VecDeque<(u64, Duration)>,
    /// Of what is to go again, the first position that never left this process.
    unwritten: u64,
    reorder: Reorder,
    /// The last position that the peer has been told is delivered.
    reported: u64,
    /// Where the peer's stream ends, once it has closed the link.
    pub(super) end: Option<u64>,
    /// Input has left something for the bond to do.
    pub(super) stirred: bool,
}

impl Stream {
    pub(super) fn new(link: LinkId, window: usize) -> Self {
        let (replay, reorder) = (Replay::new(window), Reorder::new(window));
        Self {
            link,
            window,
            members: Vec::new(),
            replay,
            awaited: VecDeque::new(),
            unwritten: u64::MAX,
            reorder,
            reported: 0,
            end: None,
            stirred: false,
        }
    }

    pub(super) fn window(&self) -> usize {
        self.window
    }

    pub(super) fn delivered(&self) -> u64 {
        self.reorder.delivered()
    }

    pub(super) fn find(&self, place: Place) -> Option<usize> {
        self.members.iter().position(|member| member.place == place)
    }

    /// The rank of the members that carry payload.
    pub(super) fn rank(&self) -> Option<Rank> {
        self.members.iter().filter(|member| member.is_good()).map(|member| member.rank).min()
    }

    /// Has the other members take over what one was carrying, and tell the peer again what has arrived.
    pub(super) fn unload(&mut self, rails: &Rails, index: usize) {
        let member = &self.members[index];
        let earlier = if self.replay.first_unsent() < self.replay.sent() { self.unwritten } else { u64::MAX };
        let held = rails.ways[member.place.way].held(member.place.link);
        self.unwritten = member.first_of_last(held).into_iter().fold(earlier, u64::min);
        self.replay.repeat(self.members[index].unload());
        self.ask_all();
    }

    /// Has every member write something, which brings out those that are dead.
    pub(super) fn ask_all(&mut self) {
        self.members.iter_mut().for_each(|member| member.answer_due = true);
    }

    /// How much of a body of `len` bytes can be taken after `head`, if that can.
    fn room(&mut self, rails: &mut Rails, head: &[u8], len: usize) -> Option<usize> {
        let is_backed_up = |replay: &Replay| replay.end() - replay.sent() >= BURST as u64;
        if is_backed_up(&self.replay) {
            self.write(rails);
        }
        let room = (self.window - self.replay.len()).checked_sub(head.len())?.min(len).min(LONGEST / 2);
        let taken = Some(room).filter(|room| head.len() + room > 0 && !is_backed_up(&self.replay))?;
        rails.books.replay_peak = rails.books.replay_peak.max(self.replay.len() + head.len() + taken);
        Some(taken)
    }

    /// As [`Transport::send`](crate::Transport::send).
    pub(super) fn send(&mut self, rails: &mut Rails, head: &[u8], body: &[u8]) -> Option<usize> {
        let body = &body[..self.room(rails, head, body.len())?];
        self.replay.append(head);
        self.replay.append(body);
        Some(body.len())
    }

    /// A small window lowers the sizes at which the stream changes its ways.
    fn scaled(&self, size: usize) -> usize {
        size.min(size * self.window / (2 << 20)).max(8)
    }

    pub(super) fn borrows(&self, len: usize) -> bool {
        len >= self.scaled(BORROWED)
    }

    /// As [`send`](Self::send), with no copy until the loan is recalled.
    ///
    /// # Safety
    ///
    /// As [`Loan::new`].
    pub(super) unsafe fn borrow(
        &mut self,
        rails: &mut Rails,
        head: &[u8],
        body: &[u8],
    ) -> Option<(usize, Loan)> {
        let len = self.room(rails, head, body.len())?;
        // SAFETY: the caller's promise.
        let (loan, borrowed) = unsafe { Loan::new(&body[..len]) };
        // The copy of a lone payload is made while the peer reads, and costs less than the wait.
        let is_awaited = len.min(self.replay.len()) >= self.scaled(AWAITED);
        self.replay.append(head);
        self.replay.append_borrowed(borrowed);
        if is_awaited {
            self.awaited.push_back((self.replay.end(), rails.now() + PATIENCE));
        }
        Some((len, loan))
    }

    /// # Safety
    ///
    /// As [`Transport::send_shared`](crate::Transport::send_shared). What goes again must be what went before, so only
    /// the copy is written.
    pub(super) unsafe fn send_shared(
        &mut self,
        rails: &mut Rails,
        head: &[u8],
        body: *const [u8],
    ) -> Option<usize> {
        let len = self.room(rails, head, body.len())?;
        self.replay.append(head);
        // SAFETY: the caller's promise.
        unsafe { self.replay.append_shared(body.cast(), len) };
        Some(len)
    }

    /// Writes and flushes all that it can.
    pub(super) fn write(&mut self, rails: &mut Rails) -> Hindrance {
        for member in self.members.iter_mut().filter(|member| member.fault.is_none()) {
            member.blocked = false;
            member.finish(&mut *rails.ways[member.place.way], &self.replay);
            if member.pacing.is_answered() {
                member.pacing.adjust(rails.now());
            }
        }
        let mut hindrance = Hindrance::None;
        while let Some(range) = self.replay.next().filter(|_| hindrance == Hindrance::None) {
            hindrance = self.write_segment(rails, range);
        }
        let (delivered, here) = (self.reorder.delivered(), self.replay.sent());
        for member in self.members.iter_mut().filter(|member| member.fault.is_none()) {
            let way = &mut *rails.ways[member.place.way];
            if member.answer_due
                && member.is_free()
                && member.start(way, (here..here, 0, delivered), &self.replay)
            {
                self.reported = delivered;
            }
            if member.flush(way) {
                hindrance = hindrance.max(Hindrance::Room);
            }
        }
        while self
            .awaited
            .front()
            .is_some_and(|(end, until)| *end <= self.replay.acknowledged() || *until <= rails.now())
        {
            self.awaited.pop_front();
        }
        if self.awaited.is_empty() { hindrance } else { Hindrance::Time }
    }

    /// Gives the start of `range` to the member that should have it.
    fn write_segment(&mut self, rails: &mut Rails, range: Range<u64>) -> Hindrance {
        let (rank, waiting) = (self.rank(), (range.end - range.start) as usize);
        let carries = |member: &Member| member.is_good() && Some(member.rank) == rank;
        let count = self.members.iter().filter(|member| carries(member)).count();
        let short = SHORT.min(self.window / 16);
        let mut hindrance = Hindrance::Room;
        let mut has_room = |member: &Member| {
            let Member { pacing, place, .. } = member;
            // A peer that is not polling answers nothing, and its kernel may still have room.
            let open = count == 1
                || pacing.outstanding() < pacing.limit()
                || rails.ways[place.way].in_transit(place.link) < pacing.limit() / 2;
            hindrance = if open { hindrance } else { Hindrance::Time };
            open
        };
        let mut free =
            self.members.iter_mut().filter(|member| carries(member) && member.is_free() && has_room(member));
        let chosen =
            if waiting < short { free.next() } else { free.min_by_key(|member| member.pacing.load()) };
        let Some(member) = chosen else { return hindrance };
        let paced = count > 1 && (waiting >= short || member.pacing.outstanding() >= short);
        let share = if paced {
            (member.pacing.limit() / 4).min(waiting.div_ceil(count)).clamp(short, LONGEST)
        } else {
            LONGEST
        };
        let len = if waiting < share + short { waiting } else { share };
        let delivered = self.reorder.delivered();
        let segment = (
            range.start..range.start + len as u64,
            if paced || !self.awaited.is_empty() { Segment::URGENT } else { 0 },
            delivered,
        );
        let now = paced.then(|| rails.now());
        if member.start(&mut *rails.ways[member.place.way], segment, &self.replay) {
            member.pacing.give(len, now);
            self.reported = delivered;
            rails.books.tallies[member.place.way].bytes_sent += len as u64;
            rails.books.bytes_resent += if self.replay.advance(len) { len as u64 } else { 0 };
        }
        Hindrance::None
    }

    /// As [`Transport::held`](crate::Transport::held). What has left once counts as gone, since it will go again.
    pub(super) fn held(&self, rails: &Rails) -> usize {
        let first = self.awaited.front().map_or(u64::MAX, |(end, _)| end - 1).min(self.replay.sent());
        self.behind(first.min(self.unwritten.max(self.replay.first_unsent())), |member| {
            member.may_hold().then(|| rails.ways[member.place.way].held(member.place.link))
        })
    }

    /// As [`Transport::in_transit`](crate::Transport::in_transit).
    pub(super) fn in_transit(&self, rails: &mut Rails) -> usize {
        self.behind(self.replay.first_unsent(), |member| {
            Some(rails.ways[member.place.way].in_transit(member.place.link))
        })
    }

    /// The bytes from the first that is `unsent`, or is among the last `count` of some member, to the end.
    fn behind(&self, unsent: u64, mut count: impl FnMut(&Member) -> Option<usize>) -> usize {
        let of_members = self.members.iter().filter_map(|member| member.first_of_last(count(member)?));
        (self.replay.end() - of_members.fold(unsent, u64::min).max(self.replay.acknowledged())) as usize
    }

    /// Tells the peer, where there is room, that the link is closed.
    pub(super) fn say_end(&mut self, rails: &mut Rails) {
        let (delivered, here) = (self.reorder.delivered(), self.replay.sent());
        for member in self.members.iter_mut().filter(|member| member.is_free()) {
            let way = &mut *rails.ways[member.place.way];
            member.start(way, (here..here, Segment::END, delivered), &self.replay);
            member.flush(way);
        }
    }

    /// Acknowledges what no traffic has. Once the stream is `idle`, gives back its memory. Returns whether it is at rest.
    pub(super) fn tidy(&mut self, idle: bool) -> bool {
        let rank = self.rank().filter(|_| self.reported < self.reorder.delivered());
        let best = self.members.iter_mut().find(|member| member.is_good() && Some(member.rank) == rank);
        best.into_iter().for_each(|member| member.answer_due = true);
        if idle {
            self.reorder.shrink();
        }
        idle && rank.is_none() && self.replay.shrink()
    }

    /// Takes the next bytes of a member.
    ///
    /// # Safety
    ///
    /// `ptr` is readable for `len` bytes.
    pub(super) unsafe fn receive(
        &mut self,
        index: usize,
        (mut ptr, mut len): (*const u8, usize),
        books: &mut Books,
        sink: &mut impl Sink,
    ) -> Result<(), Fault> {
        while len > 0 {
            let member = &mut self.members[index];
            let Range { start, end } = member.arriving;
            let mut count = len.min((end - start) as usize);
            if count > 0 {
                // SAFETY: these are the first of the caller's bytes.
                unsafe { self.reorder.take((start, count), ptr, self.link, sink) }?;
                self.read_payload(index, count, books);
            } else {
                let head;
                // SAFETY: the caller's promise.
                (count, head) = unsafe { member.read_head(ptr, len) };
                head.map_or(Ok(()), |head| self.begin_segment(index, &head))?;
            }
            ptr = ptr.wrapping_add(count);
            len -= count;
        }
        Ok(())
    }

    fn begin_segment(&mut self, index: usize, head: &Segment) -> Result<(), Fault> {
        if !self.replay.acknowledge(head.acknowledged) {
            return Err(violation(&"an acknowledgement of bytes that were never sent"));
        }
        self.reorder.check(head.offset, head.len())?;
        let member = &mut self.members[index];
        member.arriving = head.offset..head.offset + head.len() as u64;
        self.stirred |=
            member.pacing.hear(head.heard) || member.health == Health::New || head.has(Segment::END);
        if member.health == Health::New {
            member.health = Health::Good;
        }
        self.end = self.end.or(head.has(Segment::END).then_some(head.offset));
        Ok(())
    }

    fn read_payload(&mut self, index: usize, len: usize, books: &mut Books) {
        let member = &mut self.members[index];
        member.read_payload(len);
        let unreported = (self.reorder.delivered() - self.reported) as usize;
        member.answer_due |=
            unreported >= self.window / 4 || (member.arriving.is_empty() && unreported >= UNACKNOWLEDGED);
        self.stirred |= member.answer_due || self.end.is_some();
        books.tallies[member.place.way].bytes_received += len as u64;
    }

    /// As [`Sink::destination`], for a member.
    pub(super) fn destination(&mut self, index: usize, sink: &mut impl Sink) -> Option<(*mut u8, usize)> {
        let arriving = Some(self.members[index].arriving.clone()).filter(|range| !range.is_empty())?;
        self.reorder.destination(arriving, self.link, sink)
    }

    /// # Safety
    ///
    /// As [`Sink::placed`], for a member.
    pub(super) unsafe fn placed(
        &mut self,
        index: usize,
        len: usize,
        books: &mut Books,
        sink: &mut impl Sink,
    ) -> Result<(), Fault> {
        // SAFETY: the caller's promise.
        unsafe { self.reorder.placed((self.members[index].arriving.start, len), self.link, sink) }?;
        self.read_payload(index, len, books);
        Ok(())
    }
}
