//! The operations on the job's own endpoint, from their posts until their results are taken.
//!
//! A post that would block waits in a backlog, in order. An operation on a lost rank fails, and does not wait for it.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use ferrofab::{
    Atomic, Completion, Endpoint, Error, ErrorKind, Fault, Memory, Peer, Post, Refused, SendOptions,
};

use super::directory::{Directory, Members};
use super::table::{Key, Table};
use super::tags;

/// How many ranks each receive from any source probes in one check.
const PROBES: usize = 8;

const CANCELLED: Fault = Fault::new(ErrorKind::Cancelled, &"the operation was given up");
const ENDED: Fault = Fault::new(ErrorKind::WrongState, &"the job has ended");

/// The other side of an operation, by its rank in the job.
pub enum Party {
    To(usize),
    /// The target of an RMA read.
    ReadFrom(usize),
    From(usize),
    FromAny(Arc<Members>),
    /// Nothing that a loss concerns.
    None,
}

/// Who gets the result.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Owner {
    /// Whoever has the key, by [`Operations::take`].
    Caller,
    Nobody,
    /// By [`Operations::next_transfer`].
    Call {
        group: Key,
        id: usize,
    },
    /// By [`Operations::next_notice`].
    Notices,
}

/// How an operation ended.
pub struct Ended {
    pub status: Result<(), Error>,
    pub len: usize,
    pub tag: u64,
    /// The other side. A failed receive from any source has the rank whose loss ended it.
    pub rank: Option<usize>,
    pub memory: Memory,
}

/// The end of a collective call's transfer.
pub struct Transferred {
    pub group: Key,
    pub id: usize,
    pub rank: Option<usize>,
    /// For a receive, the stamp and the message's length.
    pub outcome: Result<Option<(u32, usize)>, Fault>,
}

struct Open {
    owner: Owner,
    party: Party,
    backlogged: bool,
    /// Once it is cancelled: the rank to blame, and the fault to give.
    cancelled: Option<(Option<usize>, Fault)>,
}

enum Entry {
    Open(Open),
    Ended(Ended),
}

impl Party {
    #[inline]
    pub fn rank(&self) -> Option<usize> {
        match self {
            Self::To(rank) | Self::ReadFrom(rank) | Self::From(rank) => Some(*rank),
            Self::FromAny(_) | Self::None => None,
        }
    }

    /// Posts in one lane keep their order. Each destination has one, and all receives share one.
    #[inline]
    fn lane(&self) -> Option<usize> {
        self.rank().filter(|_| !matches!(self, Self::From(_)))
    }
}

pub struct Operations {
    endpoint: Arc<dyn Endpoint>,
    pub directory: Directory,
    table: Table<Entry>,
    backlog: BTreeMap<Option<usize>, VecDeque<Post>>,
    transfers: VecDeque<Transferred>,
    notices: Vec<Ended>,
    /// Where the next probes for receives from any source start.
    probed: usize,
    failures: u64,
    closed: bool,
}

/// Gives a refused post back.
#[inline(always)]
fn submit(endpoint: &dyn Endpoint, post: Post) -> Result<(), Box<(Fault, Post)>> {
    #[cold]
    fn back(refused: Refused, post: impl FnOnce(Memory) -> Post) -> Box<(Fault, Post)> {
        Box::new((refused.fault, post(refused.memory)))
    }
    match post {
        Post::Send(memory, to) => endpoint.send(memory, &to).map_err(|no| back(no, |it| Post::Send(it, to))),
        Post::Recv(memory, of) => endpoint.recv(memory, &of).map_err(|no| back(no, |it| Post::Recv(it, of))),
        Post::Write(memory, at) => {
            endpoint.write(memory, &at).map_err(|no| back(no, |it| Post::Write(it, at)))
        }
        Post::Read(memory, len, at) => {
            endpoint.read(memory, len, &at).map_err(|no| back(no, |it| Post::Read(it, len, at)))
        }
        Post::Atomic { op, datatype, operands, compare, result, options, .. } => {
            let atomic = Atomic::from_bytes(op, datatype, &operands, &compare);
            let again = |result| Post::atomic(&atomic, result, &options);
            match result {
                Some(result) => endpoint
                    .fetch_atomic(&atomic, result, &options)
                    .map_err(|no| back(no, |it| again(Some(it)))),
                None => endpoint.atomic(&atomic, &options).map_err(|fault| Box::new((fault, again(None)))),
            }
        }
        other => Err(Box::new((Fault::new(ErrorKind::Unsupported, &"a job has no such operation"), other))),
    }
}

impl Operations {
    pub fn new(endpoint: Arc<dyn Endpoint>, directory: Directory) -> Self {
        Self {
            endpoint,
            directory,
            table: Table::default(),
            backlog: BTreeMap::new(),
            transfers: VecDeque::new(),
            notices: Vec::new(),
            probed: 0,
            failures: 0,
            closed: false,
        }
    }

    /// Posts what `make` makes of the party's peer and a context. After an error, nothing holds its memory.
    #[inline(always)]
    pub fn post(
        &mut self,
        owner: Owner,
        party: Party,
        make: impl FnOnce(Option<Peer>, u64) -> Post,
    ) -> Result<Key, Fault> {
        let (rank, lane) = (party.rank(), party.lane());
        let loss = rank.and_then(|rank| self.directory.loss(rank));
        if let Some(fault) = loss.filter(|_| lane.is_some()).or(self.closed.then_some(ENDED)) {
            return Err(fault);
        }
        let peer =
            rank.map(|rank| self.directory.peer(rank)).transpose().map_err(|fault| loss.unwrap_or(fault))?;
        let key = self.table.insert(Entry::Open(Open { owner, party, backlogged: false, cancelled: None }));
        if self.backlog.contains_key(&lane) {
            self.defer(key, lane, make(peer, key.0));
        } else if let Err(refused) = submit(&*self.endpoint, make(peer, key.0)) {
            let (fault, post) = *refused;
            if !fault.would_block() {
                self.table.remove(key);
                return Err(fault);
            }
            self.defer(key, lane, post);
        }
        // A message that came before the loss can still be received.
        if let Some(fault) = loss {
            self.cancel_as(key, rank, fault);
        }
        Ok(key)
    }

    #[cold]
    fn defer(&mut self, key: Key, lane: Option<usize>, post: Post) {
        self.set_backlogged(key, true);
        self.backlog.entry(lane).or_default().push_back(post);
    }

    fn set_backlogged(&mut self, key: Key, backlogged: bool) {
        if let Some(Entry::Open(open)) = self.table.get_mut(key) {
            open.backlogged = backlogged;
        }
    }

    /// Sends a short message whose fate does not matter.
    pub fn tell(&mut self, rank: usize, tag: u64, bytes: &[u8]) -> Option<Key> {
        let options = SendOptions::to(self.directory.peer(rank).ok()?).tag(tag);
        // An inject needs no room in the transmit context, and a send no link.
        let sent = self.endpoint.inject(bytes, &options.context(Key::NONE.0)).err().and_then(|_| {
            let send = |_, context| Post::Send(bytes.to_vec().into(), options.context(context));
            self.post(Owner::Nobody, Party::To(rank), send).ok()
        });
        self.endpoint.flush();
        sent
    }

    /// A key for work that is no post. It ends by [`finish`](Self::finish).
    #[inline]
    pub fn reserve(&mut self) -> Key {
        let open = Open { owner: Owner::Caller, party: Party::None, backlogged: false, cancelled: None };
        self.table.insert(Entry::Open(open))
    }

    #[inline]
    pub fn finish(&mut self, key: Key, status: Result<(), Error>, memory: Memory) {
        match self.table.get_mut(key) {
            Some(entry @ Entry::Open(Open { owner: Owner::Caller, .. })) => {
                *entry = Entry::Ended(Ended { status, len: 0, tag: 0, rank: None, memory });
            }
            _ => drop(self.table.remove(key)),
        }
    }

    #[inline]
    pub fn has_backlog(&self) -> bool {
        !self.backlog.is_empty()
    }

    /// Posts what there is room for now. Returns whether anything has left the backlog.
    pub fn retry(&mut self) -> bool {
        let mut moved = false;
        let mut backlog = std::mem::take(&mut self.backlog);
        backlog.retain(|lane, posts| {
            let loss = lane.and_then(|rank| self.directory.loss(rank));
            while let Some(post) = posts.pop_front() {
                let key = Key(post.context());
                // One that was cancelled has ended already.
                if self.is_backlogged(key) {
                    let posted = match loss {
                        Some(fault) => Err((fault, post)),
                        None => submit(&*self.endpoint, post).map_err(|refused| *refused),
                    };
                    match posted {
                        Ok(()) => self.set_backlogged(key, false),
                        Err((fault, post)) if fault.would_block() => {
                            posts.push_front(post);
                            return true;
                        }
                        Err((fault, _)) => self.fail(key, fault),
                    }
                }
                moved = true;
            }
            false
        });
        self.backlog = backlog;
        moved
    }

    fn fail(&mut self, key: Key, fault: Fault) {
        let mut done = Completion::new(ferrofab::Operation::Send, key.0, self.endpoint.id(), Memory::empty());
        done.status = Err(fault);
        self.complete(&mut done);
    }

    /// Takes the memory out of `done`.
    #[inline(always)]
    pub fn complete(&mut self, done: &mut Completion) {
        let key = Key(done.context);
        let Some(Entry::Open(open)) = self.table.get(key) else { return };
        let (owner, received) = (open.owner, matches!(open.party, Party::From(_)));
        let mut rank = open.party.rank().or_else(|| self.directory.rank(done.peer));
        if let Err(fault) = &mut done.status {
            self.failures += 1;
            match (open.cancelled, rank) {
                (Some((blamed, cause)), _) => {
                    rank = blamed.or(rank);
                    *fault = cause;
                }
                (None, Some(rank)) => self.directory.note(rank, *fault),
                (None, None) => {}
            }
        }
        if let Owner::Call { group, id } = owner {
            let outcome = match done.status {
                Err(fault) if fault.kind() != ErrorKind::Truncated => Err(fault),
                _ => Ok(received.then_some((done.tag as u32, done.len + done.lost))),
            };
            self.transfers.push_back(Transferred { group, id, rank, outcome });
            self.table.remove(key);
            return;
        }
        let status = done.status.map_err(|fault| explain(fault, done));
        let ended =
            Ended { status, len: done.len, tag: done.tag, rank, memory: std::mem::take(&mut done.memory) };
        match (owner, self.table.get_mut(key)) {
            (Owner::Caller, Some(entry)) => *entry = Entry::Ended(ended),
            _ => {
                self.table.remove(key);
                self.notices.extend((owner == Owner::Notices).then_some(ended));
            }
        }
    }

    #[inline]
    pub fn next_transfer(&mut self) -> Option<Transferred> {
        self.transfers.pop_front()
    }

    #[inline]
    pub fn next_notice(&mut self) -> Option<Ended> {
        self.notices.pop()
    }

    /// How many operations have ever failed.
    #[inline]
    pub fn failures(&self) -> u64 {
        self.failures
    }

    #[inline]
    pub fn is_open(&self, key: Key) -> bool {
        matches!(self.table.get(key), Some(Entry::Open(_)))
    }

    pub fn is_backlogged(&self, key: Key) -> bool {
        matches!(self.table.get(key), Some(Entry::Open(open)) if open.backlogged)
    }

    /// The result, if there is one and it has not been taken.
    #[inline]
    pub fn ended(&self, key: Key) -> Option<&Ended> {
        match self.table.get(key)? {
            Entry::Ended(ended) => Some(ended),
            Entry::Open(_) => None,
        }
    }

    #[inline]
    pub fn take(&mut self, key: Key) -> Option<Ended> {
        self.ended(key)?;
        match self.table.remove(key)? {
            Entry::Ended(ended) => Some(ended),
            Entry::Open(_) => None,
        }
    }

    /// Lets an operation on owned memory go on, and drops its result.
    pub fn disown(&mut self, key: Key) {
        match self.table.get_mut(key) {
            Some(Entry::Open(open)) => open.owner = Owner::Nobody,
            _ => drop(self.table.remove(key)),
        }
    }

    /// Makes it end soon, whatever its peer does.
    #[inline]
    pub fn cancel(&mut self, key: Key) {
        if self.is_open(key) {
            self.cancel_as(key, None, CANCELLED);
        }
    }

    #[cold]
    fn cancel_as(&mut self, key: Key, blamed: Option<usize>, fault: Fault) {
        let Some(Entry::Open(open @ Open { cancelled: None, .. })) = self.table.get_mut(key) else { return };
        open.cancelled = Some((blamed, fault));
        if open.backlogged {
            // Its post stays in the backlog until its turn comes, and is dropped then without a look at its memory.
            self.fail(key, fault);
        } else {
            self.endpoint.cancel(key.0);
        }
    }

    pub fn cancel_transfers(&mut self, of: Key) {
        let is_ours = |open: &Open| matches!(open.owner, Owner::Call { group, .. } if group == of);
        let keys: Vec<_> = self.open().filter(|(_, open)| is_ours(open)).map(|(key, _)| key).collect();
        keys.into_iter().for_each(|key| self.cancel(key));
    }

    fn open(&self) -> impl Iterator<Item = (Key, &Open)> {
        self.table.iter().filter_map(|(key, entry)| match entry {
            Entry::Open(open) => Some((key, open)),
            Entry::Ended(_) => None,
        })
    }

    /// Fails the receives that wait for a lost rank. By itself, one with no link would wait out `connect_timeout` for a
    /// peer that might only be starting, and one from any source would wait for ever.
    pub fn check_receives(&mut self) {
        let (mut awaited, mut doomed) = (Vec::new(), Vec::new());
        for (key, open) in self.open() {
            let loss = match &open.party {
                Party::From(rank) => {
                    awaited.push(*rank);
                    self.directory.loss(*rank).map(|fault| (*rank, fault))
                }
                Party::FromAny(members) => {
                    awaited.extend(
                        (0..PROBES).map(|next| members.in_job((self.probed + next) % members.size())),
                    );
                    self.directory.losses().find(|(rank, _)| members.in_group(*rank).is_some())
                }
                _ => None,
            };
            doomed.extend(loss.map(|loss| (key, loss)));
        }
        doomed.into_iter().for_each(|(key, (rank, fault))| self.cancel_as(key, Some(rank), fault));
        self.probed += PROBES;
        awaited.sort_unstable();
        awaited.dedup();
        awaited.into_iter().for_each(|rank| self.probe(rank));
    }

    /// With no link, an inject starts to dial, and the next one says if that has failed.
    fn probe(&mut self, rank: usize) {
        if let (Ok(peer), None) = (self.directory.peer(rank), self.directory.loss(rank))
            && self.endpoint.path(Some(peer)).is_none()
            && let Err(fault) =
                self.endpoint.inject(&[], &SendOptions::to(peer).tag(tags::NOTICE).context(Key::NONE.0))
        {
            self.directory.note(rank, fault);
        }
    }

    /// Refuses every later post.
    pub fn close(&mut self) {
        self.closed = true;
    }

    pub fn is_reading(&self) -> bool {
        self.open().any(|(_, open)| matches!(open.party, Party::ReadFrom(_)))
    }
}

#[cold]
fn explain(fault: Fault, done: &Completion) -> Error {
    match done.lost {
        0 => fault.into(),
        lost => {
            let why =
                format!("the message has {} bytes, and there is room for {}", done.len + lost, done.len);
            Error::new(fault.kind(), why)
        }
    }
}
