//! The job's own collectives, over links to a few of its ranks. They work before any rank knows every address, and
//! with ranks of the first release.
//!
//! In round k, a rank sends to the rank 2^k below it and hears from the one 2^k above, wrapping round. After
//! log2(size) rounds each has heard from all, at some remove. So a rank asks the launcher for only that many
//! addresses, and not for every rank's, which would make the launcher's work grow with the square of the size.
//!
//! A message starts with [`STEP`] and its payload, or with [`ALARM`] and two ranks: the one that failed, and
//! the one that saw it. A rank that fails or hears an alarm passes it to all its listeners.

use std::sync::Arc;

use ferrofab::{Address, CompletionLevel, Error, ErrorKind, Post, RecvOptions, Result, SendOptions};

use super::hub::{Hub, Key, Owner, Party, State, tags};

const STEP: u8 = 0;
const ALARM: u8 = 1;
const ALARM_LEN: usize = 9;

const LONGEST_SHARE: usize = 64 << 10;
/// Before each share in a gathering.
const LENGTH: usize = size_of::<u32>();

/// Which collective call a rank is in. Ranks compare these.
#[derive(Clone, Copy)]
pub enum Call {
    Barrier = 0,
    Gather = 1,
    Addresses = 2,
    Finish = 3,
}

pub struct Mesh {
    rank: usize,
    size: usize,
    hub: Arc<Hub>,
    /// The operations that have not been taken, each with its round if it is a receive, and its rank.
    posted: Vec<(Key, Option<usize>, usize)>,
    /// The sends that carry this rank's alarm.
    alarms: Vec<Key>,
    failure: Option<(usize, Error)>,
}

/// Every rank's share and its trailer, each in a cell of one size.
pub struct Gathered {
    cells: Vec<u8>,
    cell: usize,
}

impl Gathered {
    /// A trailer comes with the zeros that fill its cell.
    pub fn shares_and_trailers(&self) -> impl Iterator<Item = (&[u8], &[u8])> {
        self.cells.chunks_exact(self.cell).map(|cell| {
            let (len, rest) = cell.split_at(LENGTH);
            rest.split_at(number(len).min(rest.len()))
        })
    }

    pub fn shares(&self) -> impl Iterator<Item = &[u8]> {
        self.shares_and_trailers().map(|(share, _)| share)
    }
}

fn number(bytes: &[u8]) -> usize {
    bytes.first_chunk().map_or(0, |word| u32::from_le_bytes(*word) as usize)
}

/// Ranks and lengths all fit.
fn word(number: usize) -> [u8; LENGTH] {
    (number as u32).to_le_bytes()
}

impl Mesh {
    pub fn new(hub: Arc<Hub>, rank: usize, size: usize) -> Self {
        Self { rank, size, hub, posted: Vec::new(), alarms: Vec::new(), failure: None }
    }

    pub fn failed_rank(&self) -> Option<usize> {
        self.failure.as_ref().map(|(rank, _)| *rank)
    }

    fn rounds(&self) -> usize {
        self.size.next_power_of_two().ilog2() as usize
    }

    fn listener(&self, round: usize) -> usize {
        (self.rank + self.size - (1 << round)) % self.size
    }

    fn speaker(&self, round: usize) -> usize {
        (self.rank + (1 << round)) % self.size
    }

    pub fn find_neighbours(&mut self, mut address_of: impl FnMut(usize) -> Result<Address>) -> Result<()> {
        // The others are still found after a failure, so that they can be told of it.
        let mut failure = None;
        for rank in (0..self.rounds()).flat_map(|round| [self.listener(round), self.speaker(round)]) {
            let found = address_of(rank)
                .and_then(|at| self.hub.lock().get().operations.outbox.directory.insert(rank, &at));
            failure = found.err().map(|error| (rank, error)).or(failure);
        }
        failure.map_or(Ok(()), |(rank, error)| Err(self.fail(rank, error)))
    }

    pub fn barrier(&mut self, call: Call) -> Result<()> {
        self.agree(call, 0).map(drop)
    }

    /// After a loss it cannot succeed, and the ranks that it would wait for may be waiting for this one in a group.
    pub fn finish(&mut self) -> Result<()> {
        let lost = {
            let mut guard = self.hub.lock();
            let State { calls, operations, .. } = guard.get();
            calls.finish(operations)
        };
        match lost.filter(|_| self.failure.is_none()) {
            Some(rank) => {
                Err(self.fail(rank, Error::new(ErrorKind::PeerLost, "it was lost before the job's end")))
            }
            None => self.barrier(Call::Finish),
        }
    }

    /// The first release takes a `trailer` for padding, and gives none.
    pub fn all_gather(&mut self, call: Call, share: &[u8], trailer: &[u8]) -> Result<Gathered> {
        let longest = self.agree(call, (share.len() + trailer.len()).min(u32::MAX as usize))?;
        // Every rank comes to the same answer, so they stay in step.
        if longest > LONGEST_SHARE {
            let why = format!("a rank gave all_gather {longest} bytes; the limit is {LONGEST_SHARE}");
            return Err(Error::new(ErrorKind::TooLarge, why));
        }
        let (cell, size) = (LENGTH + longest, self.size);
        let mut cells = [&word(share.len()), share, trailer].concat();
        cells.resize(cell, 0);
        // Each round doubles the run of cells, which starts at this rank's own.
        let len = |round: usize| cell * (size - (1 << round)).min(1 << round);
        let mut cells = self.pass(cells, len, |cells, more| {
            cells.extend_from_slice(more);
            Ok(())
        })?;
        cells.rotate_right(self.rank * cell);
        Ok(Gathered { cells, cell })
    }

    /// The greatest `value` of any rank.
    fn agree(&mut self, call: Call, value: usize) -> Result<usize> {
        let own = [&word(value)[..], &[call as u8]].concat();
        let agreed = self.pass(
            own,
            |_| LENGTH + 1,
            |own, theirs| {
                if theirs[LENGTH] != call as u8 {
                    return Err(Error::new(ErrorKind::WrongState, "it is in another collective call"));
                }
                if number(theirs) > number(own) {
                    own.copy_from_slice(theirs);
                }
                Ok(())
            },
        );
        agreed.map(|agreed| number(&agreed))
    }

    /// In each round, sends the first `len` bytes of `state`, and merges as many of the speaker's into it.
    fn pass(
        &mut self,
        mut state: Vec<u8>,
        len: impl Fn(usize) -> usize,
        merge: impl Fn(&mut Vec<u8>, &[u8]) -> Result<()>,
    ) -> Result<Vec<u8>> {
        if let Some((_, error)) = &self.failure {
            return Err(error.clone());
        }
        // All are posted at once, so that any speaker's loss or alarm is seen in whichever round it comes.
        for round in 0..self.rounds() {
            let room = Vec::with_capacity(ALARM_LEN.max(1 + len(round)));
            self.post(self.speaker(round), Some(round), room)?;
        }
        let mut heard = vec![None; self.rounds()];
        for round in 0..self.rounds() {
            self.post(self.listener(round), None, [&[STEP], &state[..len(round)]].concat())?;
            let payload = loop {
                match heard[round].take() {
                    Some(payload) => break payload,
                    None => self.wait(&mut heard)?,
                }
            };
            let merged = match payload.len() == len(round) {
                true => merge(&mut state, &payload),
                false => Err(Error::new(ErrorKind::Protocol, "its message has the wrong length")),
            };
            merged.map_err(|error| self.fail(self.speaker(round), error))?;
        }
        while !self.posted.is_empty() {
            self.wait(&mut heard)?;
        }
        Ok(state)
    }

    /// Posts the receive of a round, or else a send.
    fn post(&mut self, rank: usize, hearing: Option<usize>, bytes: Vec<u8>) -> Result<()> {
        let party = if hearing.is_some() { Party::From(rank) } else { Party::To(rank) };
        let posted =
            self.hub.lock().get().operations.post(Owner::Caller, party, |peer, context| match hearing {
                Some(_) => {
                    Post::Recv(bytes.into(), RecvOptions::new().peer(peer).tag(tags::MESH).context(context))
                }
                // A message that is lost with its link must fail its sender, since its listener may never know.
                None => {
                    let to = SendOptions::to(peer).tag(tags::MESH).context(context);
                    Post::Send(bytes.into(), to.level(CompletionLevel::Delivered))
                }
            });
        let key = posted.map_err(|fault| self.fail(rank, fault.into()))?;
        self.posted.push((key, hearing, rank));
        Ok(())
    }

    /// Takes one result.
    fn wait(&mut self, heard: &mut [Option<Vec<u8>>]) -> Result<()> {
        let any = |state: &mut State| {
            self.posted.iter().enumerate().find_map(|(index, it)| Some((index, state.operations.take(it.0)?)))
        };
        let (index, ended) = self.hub.wait(any);
        let (_, hearing, rank) = self.posted.remove(index);
        let memory = ended.map_err(|error| self.fail(rank, error))?;
        let error = match (hearing, memory.as_slice().unwrap_or_default()) {
            (None, _) => return Ok(()),
            (Some(round), [STEP, payload @ ..]) => {
                heard[round] = Some(payload.to_vec());
                return Ok(());
            }
            (_, [ALARM, ranks @ ..]) if memory.len() == ALARM_LEN => {
                let (failed, witness) = (number(ranks), number(&ranks[LENGTH..]));
                let why = format!("rank {failed} has failed, as rank {witness} found");
                return Err(self.raise(failed, witness, Error::new(ErrorKind::PeerLost, why)));
            }
            _ => Error::new(ErrorKind::Protocol, "its message is of no known kind"),
        };
        Err(self.fail(rank, error))
    }

    fn fail(&mut self, rank: usize, cause: Error) -> Error {
        let why = format!("rank {rank} has failed, as rank {} found: {}", self.rank, cause.message());
        self.raise(rank, self.rank, Error::new(cause.kind(), why))
    }

    fn raise(&mut self, failed: usize, witness: usize, error: Error) -> Error {
        self.failure = Some((failed, error.clone()));
        let alarm = [&[ALARM][..], &word(failed), &word(witness)].concat();
        let mut state = self.hub.lock();
        // A listener that it does not reach has no link to this rank, and finds that out.
        let tell = |round| state.get().operations.tell(self.listener(round), Some(tags::MESH), &alarm);
        self.alarms = (0..self.rounds()).filter_map(tell).collect();
        error
    }

    /// Waits for the alarms to leave. While a job starts, they may have to wait for a dial.
    pub fn linger(&self) {
        self.hub.wait(|State { operations, .. }| {
            let has_left = |key: &Key| !operations.is_open(*key) || operations.is_backlogged(*key);
            let sends = self.posted.iter().filter(|(_, hearing, _)| hearing.is_none()).map(|(key, ..)| key);
            sends.chain(&self.alarms).all(has_left).then_some(())
        });
    }
}

/// Groups and windows may outlive the job, but its endpoint does not.
impl Drop for Mesh {
    fn drop(&mut self) {
        // `finish` has reported any failure.
        let _ = self.hub.close();
    }
}
