//! Groups of ranks, and their blocking messages and RMA.

use std::fmt;
use std::sync::{Arc, PoisonError};

use ferrofab::{AtomicOp, Element, Error, ErrorKind, Pod, Result};

use super::data::{Data, DataMut};
use super::hub::{Hub, Members, State, tags};
use super::placement::Placement;
use super::request::Status;
use super::window::Target;

/// Some or all of a job's ranks, numbered from 0, with messages and collective calls of their own.
///
/// [`Job::world`](super::Job::world) has them all. A clone is the same group, and any thread may use it. Once the job has
/// ended, its calls fail.
///
/// # Collective calls
///
/// Every rank makes the group's collective calls in the same order, with the same lengths, operation and root. Ranks that
/// differ fail as [`WrongState`](ErrorKind::WrongState), unless each only waits for the other. A call with bad arguments
/// fails on its own rank, and does not count.
///
/// A rank that was lost before a call fails it on all the others. One that is lost during a call may fail it on only some,
/// and the rest fail in their next. A call that succeeds has the right result, and one that fails leaves its output
/// unspecified. Every later call then fails too, but messages still reach the survivors, and they can make a
/// [subgroup](Self::subgroup).
#[derive(Clone)]
pub struct Group(Arc<Shared>);

struct Shared {
    hub: Arc<Hub>,
    /// What the hub calls it.
    place: usize,
    number: u32,
    rank: usize,
    members: Arc<Members>,
    placement: Arc<Placement>,
}

impl Drop for Shared {
    fn drop(&mut self) {
        // The world goes with the hub. So a forked child can drop its job, whoever held the lock.
        if self.number != tags::WORLD {
            let mut guard = self.hub.lock();
            let State { calls, operations, .. } = guard.get();
            calls.close(operations, self.place);
        }
    }
}

impl Group {
    pub(super) fn open(
        hub: &Arc<Hub>,
        (number, rank): (u32, usize),
        members: Arc<Members>,
        placement: Arc<Placement>,
    ) -> Self {
        let mut guard = hub.lock();
        let State { calls, operations, .. } = guard.get();
        let place = calls.open(operations, (number, rank), Arc::clone(&members), &placement.hosts);
        Self(Arc::new(Shared { hub: Arc::clone(hub), place, number, rank, members, placement }))
    }

    #[inline]
    pub(super) fn hub(&self) -> &Arc<Hub> {
        &self.0.hub
    }

    #[inline]
    pub(super) fn place(&self) -> usize {
        self.0.place
    }

    #[inline]
    pub(super) fn number(&self) -> u32 {
        self.0.number
    }

    #[inline]
    pub(super) fn members(&self) -> &Arc<Members> {
        &self.0.members
    }

    /// The job's rank for one of this group's.
    #[inline]
    pub(super) fn in_job(&self, rank: usize) -> Result<usize> {
        self.check_usable()?;
        if rank < self.size() { Ok(self.members().in_job(rank)) } else { Err(self.no_rank(rank)) }
    }

    /// Comes before anything is posted.
    #[inline]
    pub(super) fn check_usable(&self) -> Result<()> {
        self.0.placement.obstacle.as_ref().map_or(Ok(()), |obstacle| Err(obstacle.clone()))
    }

    #[cold]
    fn no_rank(&self, rank: usize) -> Error {
        Error::new(ErrorKind::InvalidArgument, format!("a group of {} has no rank {rank}", self.size()))
    }

    /// This process's number in the group.
    #[inline]
    pub fn rank(&self) -> usize {
        self.0.rank
    }

    /// The number of ranks.
    #[inline]
    pub fn size(&self) -> usize {
        self.0.members.size()
    }

    /// After a collective call has failed, the rank that was found lost or out of step.
    pub fn failed_rank(&self) -> Option<usize> {
        self.hub().lock().get().calls.failed_rank(self.place())
    }

    /// Makes a group of these `ranks`, numbered in the order given. They all call it with the same list, and no others do.
    ///
    /// It waits for every rank of the list to call it with that list. So the job's subgroups need one order, in which each
    /// rank makes its own.
    pub fn subgroup(&self, ranks: impl IntoIterator<Item = usize>) -> Result<Self> {
        let invalid = |why| Error::new(ErrorKind::InvalidArgument, why);
        let in_job =
            ranks.into_iter().take(self.size() + 1).map(|rank| self.in_job(rank).map(|rank| rank as u32));
        let in_job: Vec<u32> = in_job.collect::<Result<_>>()?;
        let members =
            Arc::new(Members::listed(in_job).ok_or_else(|| invalid("a subgroup names a rank twice"))?);
        let rank = members.in_group(self.in_job(self.rank())?);
        let rank = rank.ok_or_else(|| invalid("only the ranks of a subgroup make it"))?;
        let open = |number| {
            Self::open(self.hub(), (number, rank), Arc::clone(&members), Arc::clone(&self.0.placement))
        };

        let mut next = self.hub().next_group.lock().unwrap_or_else(PoisonError::into_inner);
        let digest = members.digest();
        let mut greatest = [u64::from(*next), digest, !digest];
        open(tags::founding(digest)).all_reduce(&mut greatest, AtomicOp::Max)?;
        if greatest[1] != !greatest[2] {
            return Err(invalid("the ranks of a subgroup gave different lists"));
        }
        let number = u32::try_from(greatest[0]).ok().filter(|number| *number <= tags::LAST_GROUP);
        let number =
            number.ok_or_else(|| Error::new(ErrorKind::Exhausted, "the job has made 2^26 groups"))?;
        *next = number + 1;
        Ok(open(number))
    }

    /// As [`Scope::send`](super::Scope::send), and waits. A long message waits for its receive, so ranks that send to each
    /// other need a [scope](Self::scope).
    #[inline]
    pub fn send<D: Data>(&self, data: D, to: usize, tag: u32) -> Result<D::Returned> {
        self.scope(|scope| scope.send(data, to, tag)?.wait())
    }

    /// As [`Scope::recv`](super::Scope::recv), and waits.
    #[inline]
    pub fn recv<D: DataMut>(
        &self,
        into: D,
        from: impl Into<Option<usize>>,
        tag: impl Into<Option<u32>>,
    ) -> Result<(D::Returned, Status)> {
        self.scope(|scope| scope.recv(into, from, tag)?.wait())
    }

    /// As [`Scope::put`](super::Scope::put), and waits.
    #[inline]
    pub fn put<D: Data>(&self, data: D, at: Target<'_, D::Item>) -> Result<D::Returned> {
        self.scope(|scope| scope.put(data, at)?.wait())
    }

    /// As [`Scope::get`](super::Scope::get), and waits.
    #[inline]
    pub fn get<D: DataMut>(&self, into: D, at: Target<'_, D::Item>) -> Result<D::Returned> {
        self.scope(|scope| scope.get(into, at)?.wait())
    }

    /// As [`Scope::atomic`](super::Scope::atomic), and waits.
    pub fn atomic<T: Element + Pod>(&self, op: AtomicOp, operands: &[T], at: Target<'_, T>) -> Result<()> {
        self.scope(|scope| scope.atomic(op, operands, at)?.wait())
    }

    /// As [`Scope::fetch_atomic`](super::Scope::fetch_atomic), and waits.
    pub fn fetch_atomic<T: Element + Pod>(&self, op: AtomicOp, operand: T, at: Target<'_, T>) -> Result<T> {
        self.scope(|scope| scope.fetch_atomic(op, operand, at)?.wait())
    }

    /// As [`Scope::compare_swap`](super::Scope::compare_swap), and waits.
    pub fn compare_swap<T: Element + Pod>(&self, expected: T, new: T, at: Target<'_, T>) -> Result<T> {
        self.scope(|scope| scope.compare_swap(expected, new, at)?.wait())
    }
}

impl fmt::Debug for Group {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Group(rank {} of {})", self.rank(), self.size())
    }
}
