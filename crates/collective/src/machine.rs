//! Running a plan: handing out its transfers, doing its local steps, and keeping track of failure.

use std::{ptr, slice};

use ferrofab_core::{ErrorKind, Fault, Memory};

use crate::Call;
use crate::plan::{Area, Hosts, Plan, Shape, Span, Step};

/// Part of every stamp. Raise it when any plan changes, so that unlike builds fail and do not mix their data.
const VERSION: u64 = 1;
/// In a stamp: the other bits are a rank that was lost.
const LOST: u32 = 1 << 31;

/// A message to send or to receive.
#[derive(Debug)]
pub struct Transfer {
    /// Names it in the report of its end.
    pub id: usize,
    /// The other side.
    pub rank: usize,
    /// The stamp of a send. A receive has none.
    pub stamp: Option<u32>,
    /// Raw memory, which is valid until the end is reported.
    pub memory: Memory,
}

/// Why a call failed. The output is then unspecified.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Failure {
    /// This rank was lost, as the driver or another rank found.
    Lost(usize),
    /// This rank is in another call, or has other arguments. The call hands out no more transfers, and those in flight may
    /// never end by themselves. The group is out of step for good.
    Mismatch(usize),
}

/// One rank's part in the collective calls of a group. See the [crate's documentation](crate).
///
/// A call allocates only if it needs more steps or scratch memory than any before it.
#[derive(Debug)]
pub struct Collective {
    hosts: Hosts,
    /// What `plan` is for.
    shape: Shape,
    plan: Plan,
    scratch: Vec<u8>,
    input: *const u8,
    output: *mut u8,
    /// A hash of what all ranks must agree on, but for the number of the call.
    signature: u32,
    calls: u32,
    next: usize,
    /// The steps from this one on are not taken.
    end: usize,
    in_flight: usize,
    failure: Option<Failure>,
}

// SAFETY: the caller of `start` vouches for the pointers, on whichever thread.
unsafe impl Send for Collective {}

impl Collective {
    /// The part of `rank`, in a group that has a rank for each of `hosts`. Ranks with equal values share a host.
    /// All ranks must agree on which do.
    ///
    /// # Panics
    ///
    /// If there is no such rank, or there are over 2^31.
    pub fn new<H: Ord>(rank: usize, hosts: impl IntoIterator<Item = H>) -> Self {
        let hosts = Hosts::new(rank, hosts);
        assert!(hosts.size() <= LOST as usize, "a stamp cannot name so many ranks");
        let shape = Shape { call: Call::Barrier, block: 0, in_place: false };
        let mut plan = Plan::default();
        plan.make(&hosts, shape);
        Self {
            signature: signature(shape, hosts.size()),
            next: 0,
            end: 0,
            hosts,
            shape,
            plan,
            scratch: Vec::new(),
            input: ptr::null(),
            output: ptr::null_mut(),
            calls: 0,
            in_flight: 0,
            failure: None,
        }
    }

    /// Says whether the ranks of a host reach each other through memory, which all ranks must agree on. Long reductions
    /// among them then go slice by slice, so that each is combined while it is in the cache.
    #[must_use]
    pub fn sharing_memory(mut self, shared: bool) -> Self {
        self.hosts.share_memory = shared;
        self
    }

    /// Begins `call` on blocks of `block` bytes. A refused call has no effect.
    ///
    /// # Safety
    ///
    /// `input` and `output` have as many initialised blocks as [`Call::blocks`] says, and may be null for no bytes.
    /// They do not overlap, except that they may be equal for `Reduce` and `Allreduce`.
    ///
    /// Until there is an [`outcome`](Self::outcome), or this is dropped, nothing else writes the input or touches the
    /// output. The end of a transfer is reported once, when its memory is no longer in use, and this value is not
    /// dropped while any is.
    #[inline]
    pub unsafe fn start(
        &mut self,
        call: Call,
        block: usize,
        input: *const u8,
        output: *mut u8,
    ) -> Result<(), Fault> {
        if self.outcome().is_none() {
            return Err(Fault::new(ErrorKind::WrongState, &"the group's last collective call has not ended"));
        }
        let shape = Shape { call, block, in_place: ptr::eq(input, output) };
        if shape != self.shape || self.plan.scratch() > self.scratch.len() {
            self.prepare(shape)?;
        }
        self.input = input;
        self.output = output;
        self.calls = self.calls.wrapping_add(1);
        self.next = 0;
        self.end = self.plan.steps().len();
        self.failure = None;
        Ok(())
    }

    fn prepare(&mut self, shape: Shape) -> Result<(), Fault> {
        self.check(shape)?;
        self.plan.make(&self.hosts, shape);
        self.shape = shape;
        self.signature = signature(shape, self.hosts.size());
        let exhausted = Fault::new(ErrorKind::Exhausted, &"no scratch memory for the collective call");
        let len = self.plan.scratch().max(self.scratch.len());
        self.scratch.try_reserve_exact(len - self.scratch.len()).map_err(|_| exhausted)?;
        self.scratch.resize(len, 0);
        Ok(())
    }

    fn check(&self, Shape { call, block, .. }: Shape) -> Result<(), Fault> {
        let invalid = |reason| Err(Fault::new(ErrorKind::InvalidArgument, reason));
        if call.root().is_some_and(|root| root >= self.hosts.size()) {
            return invalid(&"the root is no rank of the group");
        }
        if call.reduction().is_some_and(|reduction| !block.is_multiple_of(reduction.element_size())) {
            return invalid(&"a reduction takes whole elements");
        }
        // A plan's scratch memory is a few times all the blocks at most.
        if block.checked_mul(self.hosts.size()).is_none_or(|all| all > usize::MAX / 16) {
            return Err(Fault::new(ErrorKind::TooLarge, &"the blocks of the collective call are too long"));
        }
        Ok(())
    }

    /// Does what local work it can, and gives the next transfer to post. After `None`, there is an outcome, or a
    /// transfer must end first.
    #[inline(always)]
    pub fn next_transfer(&mut self) -> Option<Transfer> {
        loop {
            let id = Some(self.next).filter(|id| *id < self.end)?;
            let (rank, span, stamp) = match self.plan.steps()[id] {
                Step::Send(rank, span) => match self.failure {
                    Some(Failure::Lost(lost)) => (rank, Span::EMPTY, Some(LOST | lost as u32)),
                    _ => (rank, span, Some(self.stamp())),
                },
                Step::Recv(rank, span) => (rank, span, None),
                Step::Wait if self.in_flight > 0 => return None,
                step => {
                    self.work(step);
                    self.next += 1;
                    continue;
                }
            };
            self.next += 1;
            self.in_flight += 1;
            // SAFETY: the span is valid until the outcome. A plan waits for a transfer before any step that conflicts
            // with it, and never receives into the input.
            let memory = unsafe { Memory::raw(self.address(span), span.len, None) };
            return Some(Transfer { id, rank, stamp, memory });
        }
    }

    #[inline]
    fn work(&mut self, step: Step) {
        let (Step::Copy { into, from } | Step::Combine { into, from }) = step else { return };
        if self.failure.is_some() || into.len == 0 {
            return;
        }
        // SAFETY: the spans of a local step lie in their areas, apart from each other and from what is in flight, and
        // `into` is not the input.
        let (into, from) = unsafe {
            let into = slice::from_raw_parts_mut(self.address(into), into.len);
            (into, slice::from_raw_parts(self.address(from), from.len))
        };
        match (step, self.shape.call.reduction()) {
            (Step::Combine { .. }, Some(reduction)) => reduction.apply(into, from),
            _ => into.copy_from_slice(from),
        }
    }

    #[inline]
    fn address(&mut self, span: Span) -> *mut u8 {
        let base = match span.area {
            Area::Input => self.input.cast_mut(),
            Area::Output => self.output,
            Area::Scratch => self.scratch.as_mut_ptr(),
        };
        base.wrapping_add(span.offset)
    }

    #[inline]
    fn stamp(&self) -> u32 {
        self.signature.wrapping_add(self.calls) & !LOST
    }

    /// A send has succeeded.
    #[inline]
    pub fn sent(&mut self) {
        self.in_flight -= 1;
    }

    /// Receive `id` has matched a message with this stamp. `len` counts any bytes that did not fit, too.
    #[inline]
    pub fn received(&mut self, id: usize, stamp: u32, len: usize) {
        let (rank, span) = self.end(id);
        let lost = (stamp ^ LOST) as usize;
        if lost < self.hosts.size() {
            self.failure.get_or_insert(Failure::Lost(lost));
        } else if stamp != self.stamp() || len != span.len {
            self.failure = Some(Failure::Mismatch(rank));
            self.end = self.next;
        }
    }

    /// Transfer `id` was refused or has failed, so its rank counts as lost.
    pub fn lost(&mut self, id: usize) {
        let (rank, _) = self.end(id);
        self.failure.get_or_insert(Failure::Lost(rank));
    }

    /// Hands out no more transfers, and fails the call once those in flight have ended. Other ranks may wait for this
    /// one, so the driver tells them.
    pub fn abandon(&mut self, failure: Failure) {
        self.failure.get_or_insert(failure);
        self.end = self.next;
    }

    /// The other side of transfer `id`.
    pub fn rank_of(&self, id: usize) -> usize {
        self.transfer(id).0
    }

    /// The transfers that may be in flight: each one's id and rank, and whether it is a send.
    pub fn round(&self) -> impl Iterator<Item = (usize, usize, bool)> {
        let handed_out = &self.plan.steps()[..if self.in_flight > 0 { self.next } else { 0 }];
        let round = handed_out.iter().enumerate().rev().take_while(|(_, step)| !matches!(step, Step::Wait));
        round.filter_map(|(id, step)| match *step {
            Step::Send(rank, _) => Some((id, rank, true)),
            Step::Recv(rank, _) => Some((id, rank, false)),
            _ => None,
        })
    }

    #[inline]
    fn end(&mut self, id: usize) -> (usize, Span) {
        self.in_flight -= 1;
        self.transfer(id)
    }

    #[inline]
    fn transfer(&self, id: usize) -> (usize, Span) {
        let (Step::Send(rank, span) | Step::Recv(rank, span)) = self.plan.steps()[id] else {
            panic!("step {id} is no transfer");
        };
        (rank, span)
    }

    /// How many transfers have been handed out, and have not ended. Once `next_transfer` has given `None`, it
    /// gives no more until this is zero.
    #[inline]
    pub fn in_flight(&self) -> usize {
        self.in_flight
    }

    /// What has gone wrong in this call so far.
    #[inline]
    pub fn failure(&self) -> Option<Failure> {
        self.failure
    }

    /// How the last call ended, once it has no step left and no transfer in flight.
    #[inline]
    pub fn outcome(&self) -> Option<Result<(), Failure>> {
        (self.in_flight == 0 && self.next == self.end).then(|| self.failure.map_or(Ok(()), Err))
    }
}

fn signature(Shape { call, block, .. }: Shape, size: usize) -> u32 {
    let reduction = call.reduction().map_or(0, |reduction| reduction.number());
    let words =
        [VERSION, call.number(), call.root().unwrap_or(0) as u64, reduction, block as u64, size as u64];
    let mix = |hash: u64, word: u64| (hash.rotate_left(26) ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    (words.into_iter().fold(0, mix) >> 32) as u32
}
