//! A group's collective calls as futures. They own their memory, since a future can be forgotten.

use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use ferrofab::{AtomicOp, Element, Error, ErrorKind, Memory, Pod, Result};
use ferrofab_collective::{Call, Reduction};

use super::group::Group;
use super::hub::{Key, OwnedCall};

/// A collective call that is under way. It works on any executor.
///
/// The call has started already, and a thread of the job's moves it along whether or not this is polled. Dropping this
/// drops only the result, since the other ranks count on the call. In that it differs from [`ferrofab::aio::Pending`].
#[must_use = "only the result tells whether the call has succeeded"]
pub struct Pending<T> {
    group: Group,
    /// `None` once the result has been given.
    started: Option<Result<Key>>,
    restore: fn(Memory) -> Option<T>,
}

/// Each is the call of its name, but returns at once. A group's calls, blocking or not, run in the order that they were made.
impl Group {
    /// As [`barrier`](Self::barrier).
    pub fn barrier_async(&self) -> Pending<()> {
        Pending {
            group: self.clone(),
            started: Some(self.start::<u8>(Call::Barrier, 0, None, Vec::new())),
            restore: |_| Some(()),
        }
    }

    /// As [`broadcast`](Self::broadcast).
    pub fn broadcast_async<T: Pod>(&self, values: Vec<T>, root: usize) -> Pending<Vec<T>> {
        self.in_place(Ok(Call::Broadcast { root }), values)
    }

    /// As [`reduce`](Self::reduce).
    pub fn reduce_async<T: Element + Pod>(
        &self,
        values: Vec<T>,
        op: AtomicOp,
        root: usize,
    ) -> Pending<Vec<T>> {
        self.in_place(reduction::<T>(op).map(|reduction| Call::Reduce { root, reduction }), values)
    }

    /// As [`all_reduce`](Self::all_reduce).
    pub fn all_reduce_async<T: Element + Pod>(&self, values: Vec<T>, op: AtomicOp) -> Pending<Vec<T>> {
        self.in_place(reduction::<T>(op).map(Call::Allreduce), values)
    }

    /// As [`gather`](Self::gather). The result is empty but on `root`.
    pub fn gather_async<T: Pod>(&self, part: Vec<T>, root: usize) -> Pending<Vec<T>> {
        self.apart(Ok(Call::Gather { root }), part.len(), part)
    }

    /// As [`scatter`](Self::scatter), and gives `part` back.
    pub fn scatter_async<T: Pod>(&self, all: Vec<T>, part: Vec<T>, root: usize) -> Pending<Vec<T>> {
        self.pending(self.start(Call::Scatter { root }, size_of_val(&part[..]), Some(all), part))
    }

    /// As [`all_gather`](Self::all_gather).
    pub fn all_gather_async<T: Pod>(&self, part: Vec<T>) -> Pending<Vec<T>> {
        self.apart(Ok(Call::AllGather), part.len(), part)
    }

    /// As [`reduce_scatter`](Self::reduce_scatter).
    pub fn reduce_scatter_async<T: Element + Pod>(&self, all: Vec<T>, op: AtomicOp) -> Pending<Vec<T>> {
        self.apart(reduction::<T>(op).map(Call::ReduceScatter), all.len() / self.size(), all)
    }

    /// As [`all_to_all`](Self::all_to_all).
    pub fn all_to_all_async<T: Pod>(&self, outgoing: Vec<T>) -> Pending<Vec<T>> {
        self.apart(Ok(Call::AllToAll), outgoing.len() / self.size(), outgoing)
    }

    fn in_place<T: Pod>(&self, call: Result<Call>, values: Vec<T>) -> Pending<Vec<T>> {
        let block = size_of_val(&values[..]);
        self.pending(call.and_then(|call| self.start(call, block, None, values)))
    }

    /// Allocates the output. A block has `len` elements.
    fn apart<T: Pod>(&self, call: Result<Call>, len: usize, input: Vec<T>) -> Pending<Vec<T>> {
        self.pending(call.and_then(|call| {
            let total = len.saturating_mul(call.blocks(self.rank(), self.size()).1);
            let mut output = Vec::new();
            let exhausted = |_| Error::new(ErrorKind::Exhausted, format!("no memory for {total} elements"));
            output.try_reserve_exact(total).map_err(exhausted)?;
            output.resize(total, T::zeroed());
            self.start(call, len * size_of::<T>(), Some(input), output)
        }))
    }

    fn start<T: Pod>(&self, call: Call, block: usize, input: Option<Vec<T>>, output: Vec<T>) -> Result<Key> {
        self.check_usable()?;
        let call = OwnedCall::new((call, block), (input, output), (self.rank(), self.size()))?;
        self.hub().start_in_background(self.place(), call)
    }

    fn pending<T: Pod>(&self, started: Result<Key>) -> Pending<Vec<T>> {
        Pending { group: self.clone(), started: Some(started), restore: |memory| memory.into_vec().ok() }
    }
}

fn reduction<T: Element>(op: AtomicOp) -> Result<Reduction> {
    Ok(Reduction::new(op, T::DATATYPE)?)
}

impl<T> Future for Pending<T> {
    type Output = Result<T>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<T>> {
        let output = match self.started.clone().expect("a future was polled after its end") {
            Ok(key) => ready!(self.group.hub().poll_background(key, context)),
            Err(error) => Err(error),
        };
        self.started = None;
        Poll::Ready(output.map(|memory| (self.restore)(memory).expect("a call leaves its output whole")))
    }
}

impl<T> Drop for Pending<T> {
    fn drop(&mut self) {
        if let Some(Ok(key)) = self.started {
            self.group.hub().disown_background(key);
        }
    }
}

impl<T> fmt::Debug for Pending<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pending").field("group", &self.group).finish_non_exhaustive()
    }
}
