//! The operations that have a key. One that waits for a lost rank fails.

use std::sync::Arc;

use ferrofab::{Completion, Error, ErrorKind, Fault, Memory, Operation, Peer, Post, SendOptions};

use super::directory::Members;
use super::entries::{Entries, Entry, Key, Owner, Party, Stage};
use super::outbox::Outbox;

/// How many ranks each receive from any source probes in one check.
const PROBES: usize = 8;

pub const CANCELLED: Fault = Fault::new(ErrorKind::Cancelled, &"the operation was given up");

pub struct Operations {
    pub outbox: Outbox,
    entries: Entries,
    /// The receives of [`Owner::Notices`] that have ended.
    notices: Vec<Key>,
    /// Where the next probes for receives from any source start.
    probed: usize,
    failures: u64,
}

impl Operations {
    pub fn new(outbox: Outbox) -> Self {
        Self { outbox, entries: Entries::default(), notices: Vec::new(), probed: 0, failures: 0 }
    }

    /// Posts what `make` makes of the party's peer and a context. After an error, nothing holds its memory.
    #[inline(always)]
    pub fn post(
        &mut self,
        owner: Owner,
        party: Party,
        make: impl FnOnce(Option<Peer>, u64) -> Post,
    ) -> Result<Key, Fault> {
        let key = self.entries.open(owner, party);
        match self.outbox.post(party, |peer| make(peer, key.0)) {
            Ok(waits) if self.outbox.is_troubled() => self.mind(key, party, waits),
            Ok(_) => {}
            Err(fault) => {
                self.entries.remove(key, Stage::Open);
                return Err(fault);
            }
        }
        Ok(key)
    }

    #[cold]
    fn mind(&mut self, key: Key, party: Party, waits: bool) {
        if waits {
            self.set_backlogged(key, true);
        }
        if let Some(fault) = party.rank().and_then(|rank| self.outbox.directory.loss(rank)) {
            self.cancel_as(key, None, fault);
        }
    }

    fn set_backlogged(&mut self, key: Key, backlogged: bool) {
        self.entries
            .get_mut(key, Stage::Open)
            .into_iter()
            .for_each(|entry| entry.rare().backlogged = backlogged);
    }

    /// Has a receive from any source fail if one of `senders` is lost.
    pub fn depend_on(&mut self, key: Key, senders: &Arc<Members>) {
        if let Some(entry) = self.entries.get_mut(key, Stage::Open) {
            entry.rare().senders = Some(Arc::clone(senders));
        }
    }

    /// Sends a short message whose fate does not matter. It gives a key if that has not left yet.
    pub fn tell(&mut self, rank: usize, tag: Option<u64>, bytes: &[u8]) -> Option<Key> {
        let send = |peer, context| {
            let mut options = SendOptions::to(peer).context(context);
            options.tag = tag;
            Post::Send(bytes.to_vec().into(), options)
        };
        // An inject needs no room in the transmit context, and a send no link.
        let refused = self.outbox.inject(rank, tag, bytes).err();
        let sent = refused.and_then(|_| self.post(Owner::Nobody, Party::To(rank), send).ok());
        self.outbox.flush();
        sent
    }

    /// A key for work that is no post. It ends by [`finish`](Self::finish).
    pub fn reserve(&mut self) -> Key {
        self.entries.open(Owner::Caller, Party::Any)
    }

    pub fn finish(&mut self, key: Key, status: Result<(), Error>, memory: Memory) {
        let Some(entry) = self.entries.get_mut(key, Stage::Open) else { return };
        entry.memory = memory;
        if let Err(error) = status {
            entry.rare().error = Some(error);
        }
        self.end(key);
    }

    /// Takes the memory out of `done`.
    #[inline(always)]
    pub fn complete(&mut self, done: &mut Completion) {
        // A peer's write with data has a context that no post gave it.
        let key = if done.operation == Operation::RemoteWrite { Key::NONE } else { Key(done.context) };
        let Some(entry) = self.entries.get_mut(key, Stage::Open) else { return };
        entry.len = done.len;
        entry.tag = done.tag;
        std::mem::swap(&mut entry.memory, &mut done.memory);
        if entry.party == Party::Any {
            entry.party = self.outbox.directory.rank(done.peer).map_or(Party::Any, Party::From);
        }
        match done.status {
            Ok(()) => self.end(key),
            Err(fault) => self.fail(key, fault, done.lost),
        }
    }

    /// A post has left the backlog.
    pub fn retried(&mut self, key: Key, fate: Result<(), Fault>) {
        self.set_backlogged(key, false);
        fate.unwrap_or_else(|fault| self.fail(key, fault, 0));
    }

    /// `lost` bytes of its message did not fit.
    #[cold]
    fn fail(&mut self, key: Key, fault: Fault, lost: usize) {
        let Some(entry) = self.entries.get_mut(key, Stage::Open) else { return };
        // A receive that had matched says so by its own fault, since its message is lost.
        let tells_more = |(_, cause): &(_, Fault)| cause.kind() != ErrorKind::Cancelled;
        let was_cancelled = entry.rare().cancelled.is_some();
        let error = match entry.rare().cancelled.filter(tells_more) {
            Some((blamed, cause)) => {
                entry.party = blamed.map_or(entry.party, Party::From);
                cause.into()
            }
            None if lost > 0 => {
                let why = format!(
                    "the message has {} bytes, and there is room for {}",
                    entry.len + lost,
                    entry.len
                );
                Error::new(fault.kind(), why)
            }
            // What has been given up may time out, though its peer is well.
            None if was_cancelled => fault.into(),
            None => {
                entry.party.rank().into_iter().for_each(|rank| self.outbox.directory.note(rank, fault));
                fault.into()
            }
        };
        entry.rare().error = Some(error);
        self.failures += 1;
        self.end(key);
    }

    #[inline(always)]
    fn end(&mut self, key: Key) {
        let Some(entry) = self.entries.get_mut(key, Stage::Open) else { return };
        entry.stage = Stage::Ended;
        match entry.owner {
            Owner::Caller => {}
            Owner::Nobody => self.disown(key),
            Owner::Notices => self.notices.push(key),
        }
    }

    #[inline(always)]
    pub fn next_notice(&mut self) -> Option<Key> {
        self.notices.pop()
    }

    /// How many operations have ever failed.
    #[inline]
    pub fn failures(&self) -> u64 {
        self.failures
    }

    #[inline]
    pub fn is_open(&self, key: Key) -> bool {
        self.entries.get(key, Stage::Open).is_some()
    }

    pub fn is_backlogged(&self, key: Key) -> bool {
        self.entries
            .get(key, Stage::Open)
            .and_then(|entry| entry.rare.as_ref())
            .is_some_and(|rare| rare.backlogged)
    }

    /// The result, if there is one and it has not been taken.
    #[inline]
    pub fn ended(&self, key: Key) -> Option<&Entry> {
        self.entries.get(key, Stage::Ended)
    }

    /// Takes the result, if there is one.
    #[inline]
    pub fn take(&mut self, key: Key) -> Option<Result<Memory, Error>> {
        let entry = self.entries.get_mut(key, Stage::Ended)?;
        let result = entry.error().cloned().map_or_else(|| Ok(std::mem::take(&mut entry.memory)), Err);
        self.entries.remove(key, Stage::Ended);
        Some(result)
    }

    /// Drops the result. An operation that is still open goes on, so its memory must be owned.
    #[inline]
    pub fn disown(&mut self, key: Key) {
        match self.entries.get_mut(key, Stage::Open) {
            Some(entry) => entry.owner = Owner::Nobody,
            None => self.entries.remove(key, Stage::Ended),
        }
    }

    /// Makes it end soon, whatever its peer does.
    pub fn cancel(&mut self, key: Key) {
        self.cancel_as(key, None, CANCELLED);
    }

    fn cancel_as(&mut self, key: Key, blamed: Option<usize>, fault: Fault) {
        let Some(entry) = self.entries.get_mut(key, Stage::Open) else { return };
        let (party, rare) = (entry.party, entry.rare());
        if rare.cancelled.is_none() {
            rare.cancelled = Some((blamed, fault));
            match rare.backlogged && self.outbox.withdraw(party, key.0) {
                true => self.fail(key, fault, 0),
                false => self.outbox.cancel(key.0),
            }
        }
    }

    /// Fails the receives that wait for a lost rank, and gives the ranks that the rest wait for.
    pub fn check_receives(&mut self) -> Vec<usize> {
        let (directory, mut awaited, mut doomed) = (&self.outbox.directory, Vec::new(), Vec::new());
        for (key, entry) in self.entries.open_ones() {
            let loss = match (entry.party, entry.rare.as_ref().and_then(|rare| rare.senders.as_ref())) {
                (Party::From(rank), _) => {
                    awaited.push(rank);
                    directory.loss(rank).map(|fault| (rank, fault))
                }
                (_, Some(senders)) => {
                    awaited.extend(
                        (0..PROBES).map(|next| senders.in_job((self.probed + next) % senders.size())),
                    );
                    directory.losses().find(|(rank, _)| senders.in_group(*rank).is_some())
                }
                _ => None,
            };
            doomed.extend(loss.map(|loss| (key, loss)));
        }
        doomed.into_iter().for_each(|(key, (rank, fault))| self.cancel_as(key, Some(rank), fault));
        self.probed += PROBES;
        awaited
    }

    pub fn is_reading(&self) -> bool {
        self.entries.open_ones().any(|(_, entry)| matches!(entry.party, Party::ReadFrom(_)))
    }
}
