//! A small MPI-like layer. As in MPI, an error is fatal: operations may be left in flight after one.

use ferrofab::{
    Element, Error, ErrorKind, Hints, Memory, Operation, RecvOptions, Refused, Result, SendOptions,
};
use ferrofab_services::job::Job;

/// Above every `u32`, so that a collective never takes one of the program's messages. One tag serves all
/// collectives, because the ranks call them in the same order and messages match in the order sent.
const COLLECTIVE: u64 = 1 << 32;

/// All the ranks of a job. Calls take `&mut self`, so every completion belongs to the call under way.
pub struct Communicator {
    job: Job,
}

impl Communicator {
    pub fn join() -> Result<Self> {
        Ok(Self { job: Job::join(&Hints::new())? })
    }

    pub fn rank(&self) -> usize {
        self.job.rank()
    }

    pub fn size(&self) -> usize {
        self.job.size()
    }

    /// A long message waits for its receive, so ranks that send to each other need `sendrecv`.
    pub fn send<T: Element>(&mut self, values: &[T], to: usize, tag: u32) -> Result<()> {
        self.transfer(Some((values, to)), None, tag.into())
    }

    /// The message must fill `into` exactly.
    pub fn recv<T: Element>(&mut self, into: &mut [T], from: usize, tag: u32) -> Result<()> {
        self.transfer(None, Some((into, from)), tag.into())
    }

    /// Sends and receives at once, so that a ring of ranks cannot deadlock.
    pub fn sendrecv<T: Element>(
        &mut self,
        send: (&[T], usize),
        recv: (&mut [T], usize),
        tag: u32,
    ) -> Result<()> {
        self.transfer(Some(send), Some(recv), tag.into())
    }

    /// Gives every rank the values of `root`. The ranks that have them double in each round.
    pub fn broadcast<T: Element>(&mut self, values: &mut [T], root: usize) -> Result<()> {
        let size = self.size();
        let me = (self.rank() + size - root) % size;
        for have in (0..).map(|round| 1 << round).take_while(|&have| have < size) {
            if me < have && me + have < size {
                self.transfer(Some((values, (root + me + have) % size)), None, COLLECTIVE)?;
            } else if (have..2 * have).contains(&me) {
                self.transfer(None, Some((values, (root + me - have) % size)), COLLECTIVE)?;
            }
        }
        Ok(())
    }

    /// Combines the ranks' values, element by element, with an associative and commutative `op`.
    ///
    /// A ring suits any number of ranks, and each sends under twice the slice however many there are. Each
    /// part is finished on one rank and then copied, so all ranks get the same bits, even for floats.
    pub fn allreduce<T: Element>(&mut self, values: &mut [T], op: impl Fn(T, T) -> T) -> Result<()> {
        let (rank, size, len) = (self.rank(), self.size(), values.len());
        let (next, last) = ((rank + 1) % size, (rank + size - 1) % size);
        let part = |index: usize| index % size * len / size..(index % size + 1) * len / size;
        // Each step passes on the part that the step before received: one lap reduces, and one spreads.
        for step in 0..2 * (size - 1) {
            let index = rank + 2 * size - step;
            let (out, into) = (part(index), part(index - 1));
            let mut theirs = values[into.clone()].to_vec();
            self.transfer(Some((&values[out], next)), Some((&mut theirs, last)), COLLECTIVE)?;
            for (mine, theirs) in values[into].iter_mut().zip(theirs) {
                *mine = if step < size - 1 { op(theirs, *mine) } else { theirs };
            }
        }
        Ok(())
    }

    /// To the launcher, a rank that ends without this has crashed.
    pub fn finish(self) -> Result<()> {
        self.job.finish()
    }

    /// Posts a send, a receive or both, and waits for them. Memory moves into an operation, so slices are copied.
    fn transfer<T: Element>(
        &mut self,
        send: Option<(&[T], usize)>,
        recv: Option<(&mut [T], usize)>,
        tag: u64,
    ) -> Result<()> {
        let endpoint = self.job.endpoint();
        let pending = usize::from(send.is_some()) + usize::from(recv.is_some());
        // The receive goes first, so that a message finds its place. Naming the peer makes it fail if that dies.
        if let Some((into, from)) = &recv {
            let options = RecvOptions::new().peer(self.job.peer(*from)).tag(tag);
            self.post(Vec::with_capacity(size_of_val(*into)).into(), |memory| {
                endpoint.recv(memory, &options)
            })?;
        }
        if let Some((values, to)) = send {
            let options = SendOptions::to(self.job.peer(to)).tag(tag);
            self.post(T::bytes_of(values).to_vec().into(), |memory| endpoint.send(memory, &options))?;
        }
        let into = recv.map(|(into, _)| into).unwrap_or_default();
        for _ in 0..pending {
            let done = self.job.queue().next_success()?;
            if done.operation == Operation::Recv {
                if done.len != size_of_val(into) {
                    let message = format!("expected {} bytes, and got {}", size_of_val(into), done.len);
                    return Err(Error::new(ErrorKind::InvalidArgument, message));
                }
                T::bytes_of_mut(into).copy_from_slice(done.bytes());
            }
        }
        Ok(())
    }

    /// Posts until accepted: a peer that is far behind with its receives makes a send block.
    fn post(&self, mut memory: Memory, post: impl Fn(Memory) -> Result<(), Refused>) -> Result<()> {
        loop {
            match post(memory) {
                Err(refused) if refused.fault.would_block() => memory = refused.memory,
                other => return Ok(other?),
            }
            self.job.domain().progress();
            std::thread::yield_now();
        }
    }
}
