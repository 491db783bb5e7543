//! What one link has to send: bytes packed into buffers, and one-sided operations, in one order.
//!
//! A stalled peer keeps whatever its link has taken. So a link gets a shrinking share of the domain's buffers
//! and completion entries, and can always go on without them: it owns one entry and an inline buffer.

use std::collections::VecDeque;
use std::sync::Arc;
use std::{io, ptr};

use ferrofab_core::{Access, Statistics};
use ferrofab_engine::{Action, MAX_HEAD, OneSided, Posted};

use crate::settings::Config;
use crate::sys::memory::{ProtectionDomain, Region, Slab};
use crate::sys::queue_pair::{QueuePair, Request, Verb};
use crate::sys::queues::BATCH;

/// A long burst is posted after this many requests, so that the device works while the rest is copied.
const BURST: usize = 8;

/// What the statistics report.
#[derive(Default)]
pub(crate) struct Counts {
    pub(crate) doorbells: u64,
    pub(crate) work_requests: u64,
    pub(crate) inline_requests: u64,
    pub(crate) signalled_completions: u64,
    pub(crate) receive_completions: u64,
    pub(crate) bounced_operations: u64,
    pub(crate) transient_registrations: u64,
    pub(crate) keepalives: u64,
    pub(crate) recovered_buffers: u64,
}

impl Counts {
    pub(crate) fn report(&self, statistics: &mut Statistics) {
        statistics.add("doorbells", self.doorbells);
        statistics.add("work_requests", self.work_requests);
        statistics.add("inline_requests", self.inline_requests);
        statistics.add("signalled_completions", self.signalled_completions);
        statistics.add("receive_completions", self.receive_completions);
        statistics.add("bounced_operations", self.bounced_operations);
        statistics.add("transient_registrations", self.transient_registrations);
        statistics.add("keepalives", self.keepalives);
        statistics.add("recovered_buffers", self.recovered_buffers);
    }
}

/// What the outboxes of a domain share.
pub(crate) struct Supplies {
    slab: Slab,
    free: Vec<u32>,
    /// Completion entries for the requests that links have outstanding beyond their first. Each request needs
    /// one, signalled or not, because a broken link completes them all.
    budget: usize,
    depth: usize,
    max_transfer: usize,
    domain: Arc<ProtectionDomain>,
    issuer: u64,
    pub(crate) counts: Counts,
}

impl Supplies {
    pub(crate) fn new(domain: &Arc<ProtectionDomain>, issuer: u64, config: &Config) -> io::Result<Self> {
        Ok(Self {
            slab: Slab::new(domain, config.send_buffers, config.buffer_size)?,
            free: (0..config.send_buffers as u32).rev().collect(),
            budget: config.send_budget,
            depth: config.send_depth,
            max_transfer: config.max_transfer,
            domain: Arc::clone(domain),
            issuer,
            counts: Counts::default(),
        })
    }
}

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
    _region: Option<Region>,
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
    spare_in_use: bool,
    /// The longest send that the peer's buffers hold.
    pub(crate) peer_buffer: usize,
    /// Stream bytes that wait.
    held: usize,
    /// A flush could not post everything.
    behind: bool,
}

impl Outbox {
    pub(crate) fn new(inline: usize) -> Self {
        Self {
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
        }
    }

    #[inline]
    pub(crate) fn held(&self) -> usize {
        self.held
    }

    #[inline]
    pub(crate) fn is_behind(&self) -> bool {
        self.behind
    }

    /// Whether the device waits for the peer, and so would notice its silence.
    pub(crate) fn is_busy(&self) -> bool {
        self.posted > 0
    }

    /// Stream bytes that the peer's device is not known to have.
    pub(crate) fn in_transit(&self) -> usize {
        self.queue.iter().map(Work::stream_len).sum()
    }

    fn push(&mut self, work: Work) {
        self.room = 0;
        self.queue.push_back(work);
    }

    /// Queues a request with no bytes.
    pub(crate) fn signal(&mut self, verb: Verb) {
        self.push(Work::new(verb, ptr::null_mut(), 0, None));
    }

    fn take_buffer(&mut self, supplies: &mut Supplies) -> Option<u32> {
        let buffer = (self.buffers * 2 < supplies.free.len()).then(|| supplies.free.pop())??;
        self.buffers += 1;
        Some(buffer)
    }

    /// Copies `head` and the start of `body`, and returns how much of `body` that was.
    ///
    /// If it is not everything, a signalled request is outstanding, whose completion makes room.
    #[inline]
    pub(crate) fn send(
        &mut self,
        pair: &QueuePair,
        supplies: &mut Supplies,
        head: &[u8],
        body: &[u8],
    ) -> io::Result<Option<usize>> {
        if self.room < head.len().max(1) && !self.open(pair, supplies)? {
            return Ok(None);
        }
        assert_eq!(self.append(head), head.len(), "a head is longer than MAX_HEAD");
        let mut taken = self.append(body);
        while taken < body.len() && self.open(pair, supplies)? {
            taken += self.append(&body[taken..]);
        }
        Ok(Some(taken))
    }

    #[inline]
    fn append(&mut self, bytes: &[u8]) -> usize {
        let len = bytes.len().min(self.room);
        if let Some(Work { request, .. }) = self.queue.back_mut().filter(|_| len > 0) {
            // SAFETY: while there is room, the last request is an unposted send with that much left in its buffer.
            unsafe { ptr::copy_nonoverlapping(bytes.as_ptr(), request.ptr.add(request.len as usize), len) };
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
        if self.queue.len() < supplies.depth {
            if let Some(buffer) = self.take_buffer(supplies) {
                let work = Work::new(Verb::Send, supplies.slab.buffer(buffer), 0, Some(supplies.slab.key));
                self.push(Work { buffer: Some(buffer), ..work });
                self.room = supplies.slab.buffer_size.min(self.peer_buffer);
                return Ok(true);
            }
            // With buffers of its own coming back, a link does better to wait for them.
            if self.buffers == 0 && !self.spare_in_use && self.spare.len() >= MAX_HEAD {
                let work = Work::new(Verb::Send, self.spare.as_mut_ptr(), 0, None);
                self.push(work);
                self.room = self.spare.len().min(self.peer_buffer);
                self.spare_in_use = true;
                return Ok(true);
            }
        }
        self.flush(pair, supplies).map(|()| false)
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
        let OneSided { action, local, address, token, .. } = *operation;
        // No device gives a wider key, and no region has this one.
        let remote_key = u32::try_from(operation.key).unwrap_or(u32::MAX);
        let verb = |offset: usize| Verb::one_sided(action, address.wrapping_add(offset as u64), remote_key);
        let Some(first) = verb(0) else { return Ok(Posted::Emulate) };
        if self.queue.len() >= supplies.depth {
            return self.flush(pair, supplies).map(|()| Posted::Full);
        }
        let (writes, atomic) = (action == Action::Write, !matches!(action, Action::Read | Action::Write));
        let mut end = End { token, copy_to: None, _region: None };
        let small = local.len <= supplies.slab.buffer_size.min(supplies.max_transfer);
        let usable = local.registration.filter(|each| each.issuer() == supplies.issuer);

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
            self.push(Work { buffer: Some(buffer), end: Some(end), ..work });
            return Ok(Posted::Started);
        } else if small && self.buffers > 0 {
            return self.flush(pair, supplies).map(|()| Posted::Full);
        } else {
            // SAFETY: the region ends with the operation, and the caller's range lasts that long.
            match unsafe { Region::new(&supplies.domain, local.ptr, local.len, !writes, Access::empty()) } {
                Ok(region) => {
                    supplies.counts.transient_registrations += 1;
                    Some(end._region.insert(region).local_key())
                }
                Err(_) if atomic => return self.flush(pair, supplies).map(|()| Posted::Full),
                Err(_) => return Ok(Posted::Emulate),
            }
        };
        let mut end = Some(end);
        for (offset, len) in pieces(local.len, supplies.max_transfer) {
            let mut work = Work::new(verb(offset).unwrap_or(first), local.ptr.wrapping_add(offset), len, key);
            // A long operation should not wait for the end of its chain to be reported.
            work.request.signalled = !small;
            work.end = end.take_if(|_| offset + len == local.len);
            self.push(work);
        }
        Ok(Posted::Started)
    }

    /// Posts what waits, as far as the queue pair and the budget allow. Each chain ends with a signal.
    #[inline]
    pub(crate) fn flush(&mut self, pair: &QueuePair, supplies: &mut Supplies) -> io::Result<()> {
        while self.posted < self.queue.len() {
            let first = self.posted;
            let limit = self.queue.len().min(supplies.depth).min(first + BATCH);
            while self.posted < limit && (self.posted == 0 || self.posted * 4 <= supplies.budget) {
                supplies.budget -= usize::from(self.posted > 0);
                self.posted += 1;
            }
            if self.posted == first {
                break;
            }
            self.post(first, pair, supplies)?;
        }
        self.behind = self.posted < self.queue.len();
        Ok(())
    }

    /// Rings the doorbell for the requests from `first` to `posted`.
    #[inline]
    fn post(&mut self, first: usize, pair: &QueuePair, supplies: &mut Supplies) -> io::Result<()> {
        if self.posted == self.queue.len() {
            self.room = 0;
        }
        self.queue[self.posted - 1].request.signalled = true;
        for work in self.queue.range_mut(first..self.posted).filter(|work| work.request.verb == Verb::Send) {
            self.held -= work.stream_len();
            self.spare_in_use &= work.request.ptr.cast_const() != self.spare.as_ptr();
            if work.stream_len() <= self.spare.len() {
                // Posting copies the bytes, and nothing takes a buffer before that.
                work.request.key = None;
                self.buffers -= usize::from(work.buffer.is_some());
                supplies.free.extend(work.buffer.take());
            }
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
        supplies.budget += usize::from(self.posted > 1);
        self.posted = self.posted.saturating_sub(1);
        self.buffers -= usize::from(work.buffer.is_some());
        supplies.free.extend(work.buffer);
        Some(work)
    }

    /// The token of the one-sided operation that the oldest request is part of.
    pub(crate) fn oldest_token(&self) -> Option<u32> {
        let oldest =
            self.queue.front().filter(|work| work.request.len > 0 && work.request.verb != Verb::Send);
        oldest.and_then(|_| self.queue.iter().find_map(|work| Some(work.end.as_ref()?.token)))
    }

    /// Gives everything back, once the queue pair is destroyed.
    pub(crate) fn dissolve(mut self, supplies: &mut Supplies) {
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
