//! The job's collectives, over links to a few of its ranks.
//!
//! In round k, a rank sends to the rank 2^k below it and hears from the one 2^k above, wrapping round. After
//! log2(size) rounds each has heard from all, at some remove. So a rank asks the launcher for only that many
//! addresses, and not for every rank's, which would make the launcher's work grow with the square of the size.
//!
//! A message starts with [`STEP`] and its payload, or with [`ALARM`] and two ranks: the one that failed, and
//! the one that saw it. A rank that fails or hears an alarm passes it to all its listeners.

use std::sync::Arc;

use ferrofab::{
    Address, AddressVector, CompletionLevel, CompletionQueue, Domain, Endpoint, EndpointConfig, Error,
    ErrorKind, Fault, Memory, Operation, Peer, RecvOptions, Result, SendOptions,
};

const STEP: u8 = 0;
const ALARM: u8 = 1;
const ALARM_LEN: usize = 9;

/// The tag of every message.
const TAG: u64 = 0;
/// The tag of none. A receive for it ends only with its link.
const NEVER: u64 = 1;

/// A receive's context is its round plus one of these, and a send's is its round.
const HEARING: u64 = 1 << 8;
const WATCHING: u64 = 2 << 8;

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
    address: Address,
    domain: Arc<dyn Domain>,
    endpoint: Arc<dyn Endpoint>,
    queue: Arc<dyn CompletionQueue>,
    peers: Arc<dyn AddressVector>,
    /// Whom each round sends to.
    listeners: Vec<Peer>,
    /// Whom each round hears from.
    speakers: Vec<Peer>,
    /// Why each speaker's link ended, if it has. A receive that was posted later would dial again, and wait out
    /// `connect_timeout` for a peer that might only be starting.
    lost: Vec<Option<Fault>>,
    /// The sends that have not completed.
    sending: usize,
    failure: Option<(usize, Error)>,
}

/// Every rank's share, each in a cell of one size.
pub struct Gathered {
    cells: Vec<u8>,
    cell: usize,
}

impl Gathered {
    pub fn shares(&self) -> impl Iterator<Item = &[u8]> {
        self.cells.chunks_exact(self.cell).map(|cell| {
            let (len, share) = cell.split_at(LENGTH);
            &share[..number(len).min(share.len())]
        })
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
    pub fn open(domain: Arc<dyn Domain>, rank: usize, size: usize) -> Result<Self> {
        let (peers, queue) = (domain.address_vector()?, domain.completion_queue()?);
        let endpoint = domain.endpoint(&EndpointConfig::rdm(&peers, &queue))?;
        let (address, listeners, speakers) = (endpoint.address()?, Vec::new(), Vec::new());
        Ok(Self {
            rank,
            size,
            address,
            domain,
            endpoint,
            queue,
            peers,
            listeners,
            speakers,
            lost: Vec::new(),
            sending: 0,
            failure: None,
        })
    }

    pub fn address(&self) -> &Address {
        &self.address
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
        for round in 0..self.rounds() {
            let [listener, speaker] = [self.listener(round), self.speaker(round)].map(|rank| {
                let peer = address_of(rank).and_then(|address| self.peers.insert(&address));
                peer.map_err(|error| failure = Some((rank, error))).ok()
            });
            let watch = RecvOptions::new().peer(speaker).tag(NEVER).context(WATCHING + round as u64);
            self.lost.push(self.endpoint.recv(Memory::empty(), &watch).err().map(|refused| refused.fault));
            self.listeners.extend(listener);
            self.speakers.extend(speaker);
        }
        failure.map_or(Ok(()), |(rank, error)| Err(self.fail(rank, error)))
    }

    pub fn barrier(&mut self, call: Call) -> Result<()> {
        self.agree(call, 0).map(drop)
    }

    pub fn all_gather(&mut self, call: Call, share: &[u8]) -> Result<Gathered> {
        let longest = self.agree(call, share.len().min(u32::MAX as usize))?;
        // Every rank comes to the same answer, so they stay in step.
        if longest > LONGEST_SHARE {
            let why = format!("a rank gave all_gather {longest} bytes; the limit is {LONGEST_SHARE}");
            return Err(Error::new(ErrorKind::TooLarge, why));
        }
        let (cell, size) = (LENGTH + longest, self.size);
        let mut cells = [&word(share.len()), share].concat();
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
            let from = RecvOptions::new().peer(self.speakers[round]).tag(TAG).context(HEARING + round as u64);
            let posted = self.endpoint.recv(room.into(), &from);
            posted.map_err(|refused| self.fail(self.speaker(round), refused.into()))?;
            self.give_up_if_lost(round);
        }
        let mut heard = vec![None; self.rounds()];
        for round in 0..self.rounds() {
            // A message that is lost with its link must fail its sender, since its listener may never know.
            let to = SendOptions::to(self.listeners[round]).context(round as u64);
            let sent =
                self.send([&[STEP], &state[..len(round)]].concat(), to.level(CompletionLevel::Delivered));
            sent.map_err(|error| self.fail(self.listener(round), error))?;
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
        while self.sending > 0 {
            self.wait(&mut heard)?;
        }
        Ok(state)
    }

    fn send(&mut self, message: Vec<u8>, options: SendOptions) -> Result<()> {
        let mut memory = message.into();
        loop {
            match self.endpoint.send(memory, &options.tag(TAG)) {
                Ok(()) => break,
                // Only a provider that dials before it accepts a post, or a tiny transmit depth, leads here.
                Err(refused) if refused.fault.would_block() && self.failure.is_none() => {
                    memory = refused.memory
                }
                Err(refused) => return Err(refused.into()),
            }
            self.domain.progress();
            std::thread::yield_now();
        }
        self.sending += 1;
        Ok(())
    }

    /// A speaker may have left in good order after its last message, so only a receive that is unmatched fails.
    fn give_up_if_lost(&self, round: usize) {
        if self.lost[round].is_some() {
            self.endpoint.cancel(HEARING + round as u64);
        }
    }

    /// Takes one completion.
    fn wait(&mut self, heard: &mut [Option<Vec<u8>>]) -> Result<()> {
        let done = self.queue.next(None).map_err(|error| self.fail(self.rank, error))?;
        let Some(done) = done else { return Ok(()) };
        let round = (done.context % HEARING) as usize;
        if done.context >= WATCHING {
            self.lost[round] = done.status.err();
            self.give_up_if_lost(round);
            return Ok(());
        }
        if done.operation == Operation::Send {
            self.sending -= 1;
            return done.status.map_err(|fault| self.fail(self.listener(round), fault.into()));
        }
        let error = match (done.status, done.bytes()) {
            (Err(fault), _) => self.lost[round].unwrap_or(fault).into(),
            (_, [STEP, payload @ ..]) => {
                heard[round] = Some(payload.to_vec());
                return Ok(());
            }
            (_, [ALARM, ranks @ ..]) if done.len == ALARM_LEN => {
                let (failed, witness) = (number(ranks), number(&ranks[LENGTH..]));
                let why = format!("rank {failed} has failed, as rank {witness} found");
                return Err(self.raise(failed, witness, Error::new(ErrorKind::PeerLost, why)));
            }
            _ => Error::new(ErrorKind::Protocol, "its message is of no known kind"),
        };
        Err(self.fail(self.speaker(round), error))
    }

    fn fail(&mut self, rank: usize, cause: Error) -> Error {
        let why = format!("rank {rank} has failed, as rank {} found: {}", self.rank, cause.message());
        self.raise(rank, self.rank, Error::new(cause.kind(), why))
    }

    fn raise(&mut self, failed: usize, witness: usize, error: Error) -> Error {
        self.failure = Some((failed, error.clone()));
        let alarm = [&[ALARM][..], &word(failed), &word(witness)].concat();
        for listener in self.listeners.clone() {
            // An inject needs no room in the transmit context, and a send no link. A listener that neither
            // reaches has no link to this rank, and finds that out.
            if self.endpoint.inject(&alarm, &SendOptions::to(listener).tag(TAG)).is_err() {
                let _ = self.send(alarm.clone(), SendOptions::to(listener));
            }
        }
        self.endpoint.flush();
        error
    }

    /// Waits for the alarms to leave. While a job starts, they may have to wait for a dial.
    pub fn linger(&mut self) {
        while self.sending > 0
            && let Ok(done) = self.queue.next(None)
        {
            self.sending -= usize::from(done.is_some_and(|done| done.operation == Operation::Send));
        }
    }
}
