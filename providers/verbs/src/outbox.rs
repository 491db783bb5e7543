//! What one link has to send: bytes packed into buffers, and one-sided operations, in one order.
//!
//! A stalled peer keeps whatever its link has taken. So a link gets a shrinking share of the domain's buffers
//! and completion entries, and can always go on without them: it owns one entry and a spare buffer.
//!
//! Most sends are not signalled, so a link that falls idle keeps a few buffers and entries. It then also keeps one entry for
//! the signalled request that will free them, which is an empty one if something has to wait for that.

use std::collections::VecDeque;
use std::sync::Arc;
use std::{io, ptr};

use ferrofab_core::Access;
use ferrofab_engine::{Action, MAX_HEAD, OneSided, Posted};

use crate::cache::yielding;
use crate::iwarp::Iwarp;
use crate::supplies::Supplies;
use crate::sys::memory::{Region, Slab, locate};
use crate::sys::queue_pair::{QueuePair, Request, Verb};
use crate::sys::queues::BATCH;

/// A long burst is posted after this many requests, so that the device works while the rest is copied.
const BURST: usize = 8;

/// Requests are signalled once they weigh this much. One with a buffer weighs four times as much as one without.
const SIGNAL_WEIGHT: usize = 32;

/// A work request, and what it holds until it ends.
struct Work {
    request: Request,
    buffer: Option<u32>,
    /// On the last request of a one-sided operation.
    end: Option<End>,
}

struct End {
    token: u32,
    /// Where the contents of the buffer belong.
    copy_to: Option<*mut u8>,
    _region: Option<Arc<Region>>,
}

// SAFETY: the caller of `start` lends the range to the transport, on whichever thread that runs.
unsafe impl Send for End {}

impl Work {
    fn new(verb: Verb, ptr: *mut u8, len: usize, key: Option<u32>) -> Self {
        Self {
            request: Request { verb, ptr, len: len as u32, key, signalled: false },
            buffer: None,
            end: None,
        }
    }

    /// The bytes of the stream in it.
    fn stream_len(&self) -> usize {
        if self.request.verb == Verb::Send { self.request.len as usize } else { 0 }
    }
}

pub(crate) struct Outbox {
    /// The first `posted` are the device's, and the rest wait.
    queue: VecDeque<Work>,
    posted: usize,
    /// The id of the first in the queue.
    first_id: u64,
    /// The free bytes in the last of the queue, while it is a send that waits.
    room: usize,
    /// How many of the domain's buffers it has.
    buffers: usize,
    /// For when the domain has no buffer to give. It is only ever sent inline, so it needs no registration.
    spare: Vec<u8>,
    /// Takes its place where no head fits inline.
    registered_spare: Option<Slab>,
    spare_in_use: bool,
    /// The longest send that the peer's buffers hold.
    pub(crate) peer_buffer: usize,
    /// Stream bytes that wait.
    held: usize,
    /// A flush could not post everything.
    behind: bool,
    /// The id after that of the last signalled request.
    signalled_until: u64,
    /// Of the requests since.
    unsignalled_weight: usize,
    /// The peer's queue pair allows remote access, which an empty write needs.
    pub(crate) admitted: bool,
    pub(crate) iwarp: Option<Iwarp>,
}

impl Outbox {
    pub(crate) fn new(inline: usize, supplies: &Supplies) -> io::Result<Self> {
        let register = || Slab::new(&supplies.cache.domain, 1, 4096, Access::empty());
        Ok(Self {
            registered_spare: (inline < MAX_HEAD).then(register).transpose()?,
            queue: VecDeque::new(),
            posted: 0,
            first_id: 0,
            room: 0,
            buffers: 0,
            spare: vec![0; inline],
            spare_in_use: false,
            peer_buffer: 0,
            held: 0,
            behind: false,
            signalled_until: 0,
            unsignalled_weight: 0,
            admitted: false,
            iwarp: None,
        })
    }

    #[inline]
    pub(crate) fn held(&self) -> usize {
        self.held
    }

    #[inline]
    pub(crate) fn is_behind(&self) -> bool {
        self.behind
    }

    /// Whether a completion is due, which will tell of the peer's silence too.
    pub(crate) fn is_busy(&self) -> bool {
        self.signalled_until > self.first_id
    }

    #[inline]
    fn has_unsignalled(&self) -> bool {
        self.unsignalled_weight > 0
    }

    /// Stream bytes that the peer's device is not known to have.
    pub(crate) fn in_transit(&self) -> usize {
        let unconfirmed = self.iwarp.as_ref().map_or(0, |iwarp| iwarp.unconfirmed);
        self.queue.iter().map(Work::stream_len).sum::<usize>() + unconfirmed
    }

    fn push(&mut self, work: Work) {
        self.room = 0;
        self.queue.push_back(work);
    }

    /// Queues a request with no bytes.
    pub(crate) fn signal(&mut self, verb: Verb) {
        self.push(Work::new(verb, ptr::null_mut(), 0, None));
    }

    /// An empty request that the peer's device answers by itself. A send would use up the buffers of a peer that sleeps.
    fn echo(&self, supplies: &Supplies) -> Work {
        match self.iwarp {
            // Some drivers want one range, and a key other than zero, even for no bytes.
            Some(_) => Work::new(
                Verb::Read { address: 0, key: 1 },
                supplies.slab.buffer(0),
                0,
                Some(supplies.slab.key),
            ),
            None if self.admitted => Work::new(Verb::Write { address: 0, key: 0 }, ptr::null_mut(), 0, None),
            None => Work::new(Verb::Send, ptr::null_mut(), 0, None),
        }
    }

    /// Gives the device something to send, and to report on.
    pub(crate) fn probe(&mut self, pair: &QueuePair, supplies: &mut Supplies) -> io::Result<()> {
        self.push(self.echo(supplies));
        self.post_all(pair, supplies, true)
    }

    /// Flushes, and sees to it that a completion will follow all that is outstanding.
    fn hasten(&mut self, pair: &QueuePair, supplies: &mut Supplies) -> io::Result<()> {
        if self.has_unsignalled() && self.posted == self.queue.len() {
            return self.probe(pair, supplies);
        }
        self.post_all(pair, supplies, true)
    }

    /// Sees to it that [`in_transit`](Self::in_transit) comes to leave out all that has been posted.
    pub(crate) fn confirm(&mut self, pair: &QueuePair, supplies: &mut Supplies) -> io::Result<()> {
        let last_is_read =
            self.queue.back().is_some_and(|work| matches!(work.request.verb, Verb::Read { .. }));
        let unproved = self.iwarp.is_some() && !last_is_read && self.in_transit() > 0;
        if self.posted == self.queue.len() && (self.has_unsignalled() || unproved) {
            self.probe(pair, supplies)?;
        }
        Ok(())
    }

    fn take_buffer(&mut self, supplies: &mut Supplies) -> Option<u32> {
        let buffer = (self.buffers * 2 < supplies.free.len()).then(|| supplies.free.pop())??;
        self.buffers += 1;
        Some(buffer)
    }

    /// Copies `head` and the start of `body`, and returns how much of `body` that was.
    ///
    /// If it is not everything, a completion is due that makes room.
    ///
    /// # Safety
    ///
    /// `body` is readable.
    #[inline]
    pub(crate) unsafe fn send(
        &mut self,
        pair: &QueuePair,
        supplies: &mut Supplies,
        head: &[u8],
        body: *const [u8],
    ) -> io::Result<Option<usize>> {
        if head.is_empty() && body.is_empty() {
            return Ok(Some(0));
        } else if self.room < head.len().max(1) && !self.open(pair, supplies)? {
            return Ok(None);
        }
        // SAFETY: each range is the head, or the rest of the body.
        unsafe {
            assert_eq!(self.append(head.as_ptr(), head.len()), head.len(), "a head is longer than MAX_HEAD");
            let mut taken = self.append(body.cast(), body.len());
            while taken < body.len() && self.open(pair, supplies)? {
                taken += self.append(body.cast::<u8>().add(taken), body.len() - taken);
            }
            Ok(Some(taken))
        }
    }

    /// # Safety
    ///
    /// `from` is readable for `len` bytes.
    #[inline]
    unsafe fn append(&mut self, from: *const u8, len: usize) -> usize {
        let len = len.min(self.room);
        if let Some(Work { request, .. }) = self.queue.back_mut().filter(|_| len > 0) {
            // SAFETY: while there is room, the last request is an unposted send with that much left in its buffer.
            unsafe { ptr::copy_nonoverlapping(from, request.ptr.add(request.len as usize), len) };
            request.len += len as u32;
            self.room -= len;
            self.held += len;
        }
        len
    }

    /// Starts a new send, with room for any head. If it cannot, it flushes.
    fn open(&mut self, pair: &QueuePair, supplies: &mut Supplies) -> io::Result<bool> {
        if self.queue.len() - self.posted >= BURST || self.spare_in_use {
            self.flush(pair, supplies)?;
        }
        if self.queue.len() < supplies.config.send_depth && self.iwarp.as_ref().is_none_or(Iwarp::may_send) {
            if let Some(buffer) = self.take_buffer(supplies) {
                let work = Work::new(Verb::Send, supplies.slab.buffer(buffer), 0, Some(supplies.slab.key));
                self.push(Work { buffer: Some(buffer), ..work });
                self.room = supplies.slab.buffer_size.min(self.peer_buffer);
                self.iwarp.iter_mut().for_each(Iwarp::sent);
                return Ok(true);
            }
            // With buffers of its own coming back, a link does better to wait for them.
            if self.buffers == 0 && !self.spare_in_use {
                let (ptr, len, key) = match &self.registered_spare {
                    Some(slab) => (slab.buffer(0), slab.buffer_size, Some(slab.key)),
                    None => (self.spare.as_mut_ptr(), self.spare.len(), None),
                };
                self.push(Work::new(Verb::Send, ptr, 0, key));
                self.room = len.min(self.peer_buffer);
                self.spare_in_use = true;
                self.iwarp.iter_mut().for_each(Iwarp::sent);
                return Ok(true);
            }
        }
        self.hasten(pair, supplies).map(|()| false)
    }

    /// Queues a one-sided operation.
    ///
    /// # Safety
    ///
    /// The local range stays valid until its token comes out of the outbox, or the queue pair is destroyed.
    pub(crate) unsafe fn start(
        &mut self,
        pair: &QueuePair,
        supplies: &mut Supplies,
        operation: &OneSided<'_>,
    ) -> io::Result<Posted> {
        let OneSided { action, local, token, optional, .. } = *operation;
        let (address, remote_key) = locate(operation.address, operation.key);
        let verb = |offset: usize| Verb::one_sided(action, address.wrapping_add(offset as u64), remote_key);
        let Some(first) = verb(0) else { return Ok(Posted::Emulate) };
        if self.queue.len() >= supplies.config.send_depth {
            return self.hasten(pair, supplies).map(|()| Posted::Full);
        }
        let (writes, atomic) = (action == Action::Write, !matches!(action, Action::Read | Action::Write));
        let mut end = End { token, copy_to: None, _region: None };
        let small = local.len <= supplies.slab.buffer_size.min(supplies.config.max_transfer);
        let rights = if writes { Access::empty() } else { supplies.cache.domain.sink_rights };
        let usable = local.registration.filter(|each| each.issuer() == supplies.issuer && rights.is_empty());

        let key = if writes && local.len <= self.spare.len() {
            None
        } else if let Some(registration) = usable.filter(|_| !atomic || local.ptr.addr().is_multiple_of(8)) {
            Some(registration.local_key() as u32)
        } else if small && let Some(buffer) = self.take_buffer(supplies) {
            let bounce = supplies.slab.buffer(buffer);
            if writes {
                // SAFETY: the caller's range is valid, and fits the buffer.
                unsafe { ptr::copy_nonoverlapping(local.ptr, bounce, local.len) };
            } else {
                end.copy_to = Some(local.ptr);
            }
            supplies.counts.bounced_operations += 1;
            let work = Work::new(first, bounce, local.len, Some(supplies.slab.key));
            self.push(Work { buffer: Some(buffer), ..work });
            self.end_with(end, writes, supplies);
            return Ok(Posted::Started);
        } else if small && self.buffers > 0 {
            return self.hasten(pair, supplies).map(|()| Posted::Full);
        // SAFETY: the region is used until the operation ends, and the caller's range lasts that long.
        } else if !small && let Some(region) = unsafe { supplies.cache.get(local.ptr, local.len, rights) } {
            Some(end._region.insert(region).local_key())
        } else if optional {
            return Ok(Posted::Emulate);
        } else {
            // SAFETY: the region ends with the operation, and the caller's range lasts that long.
            match yielding(|| unsafe {
                Region::new(&supplies.cache.domain, local.ptr, local.len, !writes, rights)
            }) {
                Ok(region) => {
                    supplies.counts.transient_registrations += 1;
                    Some(end._region.insert(Arc::new(region)).local_key())
                }
                Err(_) if atomic => return self.hasten(pair, supplies).map(|()| Posted::Full),
                Err(_) => return Ok(Posted::Emulate),
            }
        };
        for (offset, len) in pieces(local.len, supplies.config.max_transfer) {
            let mut work = Work::new(verb(offset).unwrap_or(first), local.ptr.wrapping_add(offset), len, key);
            // A long operation should not wait for the end of its chain to be reported.
            work.request.signalled = !small;
            self.push(work);
        }
        self.end_with(end, writes, supplies);
        Ok(Posted::Started)
    }

    /// Makes the last request the end of an operation. On iWARP, only a read shows that a write has landed.
    fn end_with(&mut self, end: End, writes: bool, supplies: &Supplies) {
        if writes && self.iwarp.is_some() {
            self.push(self.echo(supplies));
        }
        if let Some(last) = self.queue.back_mut() {
            last.end = Some(end);
        }
    }

    /// Posts what waits, as far as the queue pair and the budget allow.
    #[inline]
    pub(crate) fn flush(&mut self, pair: &QueuePair, supplies: &mut Supplies) -> io::Result<()> {
        self.post_all(pair, supplies, false)
    }

    #[inline]
    fn post_all(&mut self, pair: &QueuePair, supplies: &mut Supplies, signal: bool) -> io::Result<()> {
        while self.posted < self.queue.len() {
            let first = self.posted;
            let limit = self.queue.len().min(supplies.config.send_depth).min(first + BATCH);
            // The entry for this one has been kept.
            self.posted += usize::from(self.has_unsignalled());
            while self.posted < limit && (self.posted == 0 || self.posted * 4 <= supplies.budget) {
                supplies.budget -= usize::from(self.posted > 0);
                self.posted += 1;
            }
            if self.posted == first {
                break;
            }
            self.post(first, pair, supplies, signal)?;
        }
        self.behind = self.posted < self.queue.len();
        Ok(())
    }

    /// Rings the doorbell for the requests from `first` to `posted`. The last is signalled if `signal`, or if that is due.
    #[inline]
    fn post(
        &mut self,
        first: usize,
        pair: &QueuePair,
        supplies: &mut Supplies,
        mut signal: bool,
    ) -> io::Result<()> {
        if self.posted == self.queue.len() {
            self.room = 0;
        }
        for work in self.queue.range_mut(first..self.posted) {
            let sends = work.request.verb == Verb::Send;
            self.held -= work.stream_len();
            self.spare_in_use &= work.request.ptr.cast_const() != self.spare.as_ptr();
            if sends && work.stream_len() <= self.spare.len() {
                // Posting copies the bytes, and nothing takes a buffer before that.
                work.request.key = None;
                self.buffers -= usize::from(work.buffer.is_some());
                supplies.free.extend(work.buffer.take());
            }
            self.unsignalled_weight += if work.buffer.is_some() { 4 } else { 1 };
            signal |= !sends;
        }
        let roomy = self.posted * 2 < supplies.config.send_depth && supplies.are_plentiful(self.buffers > 0);
        let all = self.posted == self.queue.len();
        if signal || !(self.admitted && roomy && all) || self.unsignalled_weight >= SIGNAL_WEIGHT {
            self.queue[self.posted - 1].request.signalled = true;
            self.signalled_until = self.first_id + self.posted as u64;
            self.unsignalled_weight = 0;
        } else {
            supplies.budget -= 1;
        }
        let counts = &mut supplies.counts;
        counts.doorbells += 1;
        let requests = self.queue.range(first..self.posted).map(|work| {
            counts.work_requests += 1;
            counts.inline_requests += u64::from(work.request.key.is_none() && work.request.len > 0);
            work.request
        });
        // SAFETY: each range is a buffer that the work holds or that is free, or is lent until its token is out.
        unsafe { pair.post(self.first_id + first as u64, requests) }
    }

    /// Ends the requests with ids below `next`, which have succeeded, and gives `finished` their tokens.
    #[inline]
    pub(crate) fn retire(&mut self, next: u64, supplies: &mut Supplies, mut finished: impl FnMut(u32)) {
        while self.first_id < next && self.posted > 0 {
            let Some(Work { request, end: Some(end), .. }) = self.pop(supplies) else { continue };
            if let Some(destination) = end.copy_to {
                // SAFETY: the device has filled the buffer, which nobody has taken since, and the range is lent.
                unsafe { ptr::copy_nonoverlapping(request.ptr, destination, request.len as usize) };
            }
            let token = end.token;
            drop(end);
            finished(token);
        }
    }

    #[inline]
    fn pop(&mut self, supplies: &mut Supplies) -> Option<Work> {
        let work = self.queue.pop_front()?;
        self.first_id += 1;
        self.spare_in_use &=
            self.registered_spare.as_ref().is_none_or(|slab| slab.buffer(0) != work.request.ptr);
        if let Some(Iwarp { unconfirmed, .. }) = &mut self.iwarp {
            let reads = matches!(work.request.verb, Verb::Read { .. });
            *unconfirmed = if reads { 0 } else { *unconfirmed + work.stream_len() };
        }
        supplies.budget += usize::from(self.posted > 1);
        self.posted = self.posted.saturating_sub(1);
        self.buffers -= usize::from(work.buffer.is_some());
        supplies.free.extend(work.buffer);
        Some(work)
    }

    /// The token of the one-sided operation that the oldest request is part of.
    pub(crate) fn oldest_token(&self) -> Option<u32> {
        let moves_bytes = |work: &Work| work.request.len > 0 && work.request.verb != Verb::Send;
        let oldest = self.queue.front().filter(|work| moves_bytes(work) || work.end.is_some());
        oldest.and_then(|_| self.queue.iter().find_map(|work| Some(work.end.as_ref()?.token)))
    }

    /// Gives everything back, once the queue pair is destroyed.
    pub(crate) fn dissolve(mut self, supplies: &mut Supplies) {
        supplies.budget += usize::from(self.has_unsignalled());
        while self.pop(supplies).is_some() {}
    }
}

/// The offset and length of each request of an operation.
fn pieces(len: usize, longest: usize) -> impl Iterator<Item = (usize, usize)> {
    (0..len.max(1)).step_by(longest).map(move |offset| (offset, longest.min(len - offset)))
}

#[cfg(test)]
mod tests {
    use super::*;

    // Soft-RoCE cannot register this much, so the tests on a device lower `verbs_max_transfer` instead.
    #[test]
    fn an_operation_of_over_4_gib_is_cut_into_lengths_of_32_bits() {
        const GIB: usize = 1 << 30;
        let cut: Vec<_> = pieces(4 * GIB + 5, GIB).collect();
        assert_eq!(cut, [(0, GIB), (GIB, GIB), (2 * GIB, GIB), (3 * GIB, GIB), (4 * GIB, 5)]);
        assert_eq!(pieces(GIB, GIB).collect::<Vec<_>>(), [(0, GIB)]);
    }
}
