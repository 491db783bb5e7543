//! Operations that go on while the program does, inside a scope that outlasts them.
//!
//! All borrowed memory is posted through a [`Scope`], which records each operation before the program runs again.
//! [`Group::scope`] does not return or unwind until all of those have ended. Nothing rests on a [`Request`]'s destructor.
#![allow(unsafe_code)]

use std::cell::{Cell, RefCell};
use std::fmt;
use std::marker::PhantomData;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use ferrofab::{
    Atomic, AtomicOp, Element, Error, ErrorKind, Memory, Peer, Pod, Post, RecvOptions, Result, SendOptions,
};
use smallvec::SmallVec;

use super::data::{Data, DataMut};
use super::group::Group;
use super::hub::{Entry, Key, Operations, Owner, Party, State, tags, without_unwinding};
use super::request::{Request, Status};
use super::window::Target;

/// Posts operations that may borrow from outside it. See [`Group::scope`].
///
/// Each post starts at once, or else waits in order for room. It fails only for bad arguments, or a peer that is known to
/// be lost. Operations move along while any call of the job waits, and when a request is [asked](Request::is_done).
pub struct Scope<'scope, 'env: 'scope> {
    pub(super) group: &'env Group,
    /// Every operation whose result has not been taken, and perhaps some others.
    posted: RefCell<SmallVec<[Posted; 8]>>,
    untaken: Cell<usize>,
    /// Both are invariant, as in `std::thread::Scope`, so that a post cannot shorten them.
    lifetimes: PhantomData<(&'scope mut &'scope (), &'env mut &'env ())>,
}

/// An operation, and what its result is judged by.
#[derive(Clone, Copy)]
pub(super) struct Posted {
    pub key: Key,
    /// For errors: "sending to".
    doing: &'static str,
    /// The size of an element.
    element: usize,
}

/// How far a wait for all of a scope's operations has come.
struct Progress<'a> {
    left: &'a [Posted],
    /// The job's count of failures when `left` was last searched for one.
    failures: u64,
}

impl Group {
    /// Runs `body`, and waits for every operation that it has posted. So those can work on the caller's own slices.
    ///
    /// If `body` fails or panics, or an operation fails whose request was not waited for, the rest are cancelled. They
    /// then end within the setting `cancel_timeout`, whatever their peers do. But the provider `ofi` gives up only
    /// receives, so there the scope still waits for a live peer to take its sends. The result is the first error.
    ///
    /// ```
    /// # use ferrofab_services::job::Job;
    /// # let job = Job::join(&ferrofab::Hints::new())?;
    /// let world = job.world();
    /// let (rank, size) = (world.rank(), world.size());
    /// let (mine, mut theirs) = ([rank as f64; 4], [0.0; 4]);
    /// world.scope(|scope| {
    ///     scope.recv(&mut theirs, (rank + size - 1) % size, 0)?;
    ///     scope.send(&mine, (rank + 1) % size, 0)?;
    ///     Ok(())
    /// })?;
    /// # Ok::<(), ferrofab::Error>(())
    /// ```
    #[inline]
    pub fn scope<'env, R>(
        &'env self,
        body: impl for<'scope> FnOnce(&'scope Scope<'scope, 'env>) -> Result<R>,
    ) -> Result<R> {
        let scope =
            Scope { group: self, posted: RefCell::default(), untaken: Cell::new(0), lifetimes: PhantomData };
        let outcome = catch_unwind(AssertUnwindSafe(|| body(&scope)));
        let ended = match scope.untaken.get() {
            0 => Ok(()),
            _ => scope.end(matches!(outcome, Ok(Ok(_)))),
        };
        outcome.unwrap_or_else(|panic| resume_unwind(panic)).and_then(|result| ended.map(|()| result))
    }
}

impl<'scope> Scope<'scope, '_> {
    /// Sends `data` to a rank. Messages to one rank match in the order sent.
    #[inline]
    pub fn send<D: Data + 'scope>(
        &'scope self,
        data: D,
        to: usize,
        tag: u32,
    ) -> Result<Request<'scope, D::Returned>> {
        let (party, tag) = (Party::To(self.group.in_job(to)?), tags::message(self.group.number(), tag));
        self.lend(data, "sending to", party, |memory, peer, context| {
            Post::Send(memory, SendOptions::to(peer).tag(tag).context(context))
        })
    }

    /// Receives a message, which may be shorter than `into`, or than its capacity if it is owned. `None` stands for any rank, or any tag.
    ///
    /// A receive from any rank fails if any rank of the group is lost.
    #[inline]
    pub fn recv<D: DataMut + 'scope>(
        &'scope self,
        into: D,
        from: impl Into<Option<usize>>,
        tag: impl Into<Option<u32>>,
    ) -> Result<Request<'scope, (D::Returned, Status)>> {
        let party = match from.into() {
            Some(rank) => Party::From(self.group.in_job(rank)?),
            None => self.group.check_usable().map(|()| Party::Any)?,
        };
        let (tag, ignore) = tag.into().map_or((0, tags::LOW), |tag| (tag, 0));
        let options = RecvOptions::new().tag(tags::message(self.group.number(), tag)).ignore(ignore);
        // SAFETY: `D` is writable and outlives the scope, which outlasts the operation.
        let memory = unsafe { into.lend() };
        let posted = self.post::<D::Item>("receiving from", party, |peer, context| {
            Post::Recv(memory, options.peer(peer).context(context))
        })?;
        // SAFETY: a request gives this the memory of its own operation, once that has ended.
        Ok(Request::new(self, posted, |memory, status| Some((unsafe { D::restore(memory) }?, status))))
    }

    /// Writes `data` into a window. It ends once the data is there.
    #[inline]
    pub fn put<D: Data + 'scope>(
        &'scope self,
        data: D,
        at: Target<'_, D::Item>,
    ) -> Result<Request<'scope, D::Returned>> {
        let (rank, options) = at.resolve(self.group)?;
        self.lend(data, "putting to", Party::To(rank), |memory, peer, context| {
            Post::Write(memory, options.peer(peer).context(context))
        })
    }

    /// Reads as many elements from a window as `into` has. Of a `Vec` that is its length, so one that has only capacity is
    /// refused.
    #[inline]
    pub fn get<D: DataMut + 'scope>(
        &'scope self,
        into: D,
        at: Target<'_, D::Item>,
    ) -> Result<Request<'scope, D::Returned>> {
        let (rank, options) = at.resolve(self.group)?;
        // SAFETY: `D` is writable and outlives the scope, which outlasts the operation.
        let memory = unsafe { into.lend() };
        let len = memory.len();
        if len == 0 && memory.capacity() > 0 {
            let error =
                Error::new(ErrorKind::InvalidArgument, "a get fills the length of its memory, which is 0");
            return Err(error.advise("make it with `vec![0; len]`, not `with_capacity`"));
        }
        let posted = self.post::<D::Item>("getting from", Party::ReadFrom(rank), |peer, context| {
            Post::Read(memory, len, options.peer(peer).context(context))
        })?;
        // SAFETY: a request gives this the memory of its own operation, once that has ended.
        Ok(Request::new(self, posted, |memory, _| unsafe { D::restore(memory) }))
    }

    /// Applies `op` to elements of a window, each atomically on its own. The operands are copied.
    pub fn atomic<T: Element + Pod>(
        &'scope self,
        op: AtomicOp,
        operands: &[T],
        at: Target<'_, T>,
    ) -> Result<Request<'scope, ()>> {
        Ok(Request::new(self, self.apply(&Atomic::new(op, operands), None, at)?, |_, _| Some(())))
    }

    /// Applies `op` to one element of a window, and gives what it was before.
    pub fn fetch_atomic<T: Element + Pod>(
        &'scope self,
        op: AtomicOp,
        operand: T,
        at: Target<'_, T>,
    ) -> Result<Request<'scope, T>> {
        self.fetch(&Atomic::new(op, &[operand]), at)
    }

    /// Stores `new` in one element of a window if that is `expected`, and gives what it was before.
    pub fn compare_swap<T: Element + Pod>(
        &'scope self,
        expected: T,
        new: T,
        at: Target<'_, T>,
    ) -> Result<Request<'scope, T>> {
        self.fetch(&Atomic::compare_swap(&[expected], &[new]), at)
    }

    fn fetch<T: Element + Pod>(
        &'scope self,
        atomic: &Atomic,
        at: Target<'_, T>,
    ) -> Result<Request<'scope, T>> {
        let posted = self.apply(atomic, Some(Vec::with_capacity(size_of::<T>()).into()), at)?;
        Ok(Request::new(self, posted, |memory, _| bytemuck::try_pod_read_unaligned(memory.as_slice()?).ok()))
    }

    fn apply<T: Pod>(&self, atomic: &Atomic, result: Option<Memory>, at: Target<'_, T>) -> Result<Posted> {
        let (rank, options) = at.resolve(self.group)?;
        self.post::<T>("an atomic operation on", Party::To(rank), |peer, context| {
            Post::atomic(atomic, result, &options.peer(peer).context(context))
        })
    }

    /// `make` only reads the memory.
    #[inline(always)]
    fn lend<D: Data + 'scope>(
        &'scope self,
        data: D,
        doing: &'static str,
        party: Party,
        make: impl FnOnce(Memory, Option<Peer>, u64) -> Post,
    ) -> Result<Request<'scope, D::Returned>> {
        // SAFETY: `D` outlives the scope, which outlasts the operation.
        let memory = unsafe { data.lend() };
        let posted = self.post::<D::Item>(doing, party, |peer, context| make(memory, peer, context))?;
        // SAFETY: a request gives this the memory of its own operation, once that has ended.
        Ok(Request::new(self, posted, |memory, _| unsafe { D::restore(memory) }))
    }

    #[inline(always)]
    fn post<T>(
        &self,
        doing: &'static str,
        party: Party,
        make: impl FnOnce(Option<Peer>, u64) -> Post,
    ) -> Result<Posted> {
        const { assert!(size_of::<T>() > 0, "an element must have at least one byte") };
        let rank = party.rank();
        without_unwinding(|| {
            let mut guard = self.group.hub().lock();
            let operations = &mut guard.get().operations;
            let key = operations.post(Owner::Caller, party, make);
            let key = key.map_err(|fault| self.explain(doing, rank, &fault.into()))?;
            if party == Party::Any {
                operations.depend_on(key, self.group.members());
            }
            let mut all = self.posted.borrow_mut();
            // A scope may last as long as the program, so it forgets what has been taken.
            if all.len() >= all.inline_size().max(2 * self.untaken.get()) {
                all.retain(|posted| operations.is_open(posted.key) || operations.ended(posted.key).is_some());
            }
            let posted = Posted { key, doing, element: size_of::<T>() };
            all.push(posted);
            self.untaken.set(self.untaken.get() + 1);
            Ok(posted)
        })
    }

    /// Waits for every operation that has been posted in this scope, or until one has failed. Their requests then give
    /// their results at once.
    pub fn wait_all(&self) -> Result<()> {
        let all = self.posted.borrow();
        let mut progress = Progress { left: &all, failures: 0 };
        self.group.hub().wait(|state| self.advance(&mut progress, &mut state.operations, false))
    }

    /// Passes the operations that have ended, and drops their results if it is to `discard` them. It gives something once
    /// none is left, or one has failed. It costs little each time, however many there are.
    #[inline(always)]
    fn advance(
        &self,
        progress: &mut Progress,
        operations: &mut Operations,
        discard: bool,
    ) -> Option<Result<()>> {
        if progress.failures != operations.failures() {
            progress.failures = operations.failures();
            let judge =
                |posted: &Posted| operations.ended(posted.key).map_or(Ok(()), |it| self.judge(*posted, it));
            if let failed @ Err(_) = progress.left.iter().try_for_each(judge) {
                return Some(failed);
            }
        }
        while let [first, rest @ ..] = progress.left {
            match operations.ended(first.key).map(|entry| self.judge(*first, entry)) {
                Some(Ok(())) if discard => operations.disown(first.key),
                Some(Err(error)) => return Some(Err(error)),
                None if operations.is_open(first.key) => return None,
                _ => {}
            }
            progress.left = rest;
        }
        Some(Ok(()))
    }

    /// Returns once no operation is left. Unless `patient`, it cancels them first.
    fn end(&self, patient: bool) -> Result<()> {
        without_unwinding(|| {
            let all = self.posted.borrow();
            let mut progress = Progress { left: &all, failures: 0 };
            let finish = |state: &mut State| self.advance(&mut progress, &mut state.operations, true);
            let status = if patient { self.group.hub().wait(finish) } else { Ok(()) };
            if !progress.left.is_empty() {
                self.give_up(progress.left);
            }
            status
        })
    }

    #[cold]
    fn give_up(&self, left: &[Posted]) {
        let hub = self.group.hub();
        // The last first, so that none starts in the place of one that has been cancelled.
        left.iter().rev().for_each(|posted| hub.lock().get().operations.cancel(posted.key));
        for posted in left {
            hub.wait(|State { operations, .. }| {
                (!operations.is_open(posted.key)).then(|| operations.disown(posted.key))
            });
        }
    }

    /// Waits for one operation, and takes its result.
    #[inline]
    pub(super) fn take(&self, posted: Posted) -> Result<(Memory, Status)> {
        self.group.hub().wait(|State { operations, .. }| {
            let entry = operations.ended(posted.key)?;
            let rank = entry.party.rank().and_then(|rank| self.group.members().in_group(rank));
            let status =
                Status { rank: rank.unwrap_or(0), tag: entry.tag as u32, len: entry.len / posted.element };
            let judged = self.judge(posted, entry);
            self.untaken.set(self.untaken.get() - 1);
            let memory = operations.take(posted.key)?;
            Some(judged.and(memory).map(|memory| (memory, status)))
        })
    }

    #[inline(always)]
    fn judge(&self, posted: Posted, entry: &Entry) -> Result<()> {
        let is_fine = entry.error().is_none() && entry.len.is_multiple_of(posted.element);
        if is_fine { Ok(()) } else { Err(self.blame(posted, entry)) }
    }

    #[cold]
    fn blame(&self, Posted { doing, element, .. }: Posted, entry: &Entry) -> Error {
        let why = format!("{} bytes are not whole elements of {element}", entry.len);
        self.explain(
            doing,
            entry.party.rank(),
            entry.error().unwrap_or(&Error::new(ErrorKind::InvalidArgument, why)),
        )
    }

    #[cold]
    fn explain(&self, doing: &str, job_rank: Option<usize>, error: &Error) -> Error {
        let who = match job_rank.map(|rank| (rank, self.group.members().in_group(rank))) {
            Some((_, Some(rank))) => format!("rank {rank}"),
            Some((rank, None)) => format!("the job's rank {rank}"),
            None => "any rank".into(),
        };
        Error::new(error.kind(), format!("{doing} {who}: {}", error.message()))
    }
}

impl fmt::Debug for Scope<'_, '_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Scope").field("group", self.group).field("requests", &self.untaken.get()).finish()
    }
}
