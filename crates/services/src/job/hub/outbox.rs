//! The way onto the job's own endpoint. A post that would block waits here, behind the others of its lane.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use ferrofab::{Atomic, Endpoint, ErrorKind, Fault, Memory, Peer, Post, Refused, SendOptions};

use super::directory::Directory;
use super::entries::{Key, Party};

const ENDED: Fault = Fault::new(ErrorKind::WrongState, &"the job has ended");
const BEHIND: Fault = Fault::new(ErrorKind::WouldBlock, &"earlier posts wait");

pub struct Outbox {
    endpoint: Arc<dyn Endpoint>,
    pub directory: Directory,
    backlog: BTreeMap<Option<usize>, VecDeque<Post>>,
    closed: bool,
}

/// Posts unless it is `behind` others. A refused post is built anew, so that the usual one is never built at all.
#[inline(always)]
fn submit(endpoint: &dyn Endpoint, post: Post, behind: bool) -> Result<(), Box<(Fault, Post)>> {
    macro_rules! attempt {
        ($memory:ident, $call:expr, $again:expr) => {
            if behind { Err(Refused::new(BEHIND, $memory)) } else { $call }
                .map_err(|Refused { fault, memory: $memory, .. }| Box::new((fault, $again)))
        };
    }
    match post {
        Post::Send(memory, to) => attempt!(memory, endpoint.send(memory, &to), Post::Send(memory, to)),
        Post::Recv(memory, from) => attempt!(memory, endpoint.recv(memory, &from), Post::Recv(memory, from)),
        Post::Write(memory, at) => attempt!(memory, endpoint.write(memory, &at), Post::Write(memory, at)),
        Post::Read(memory, len, at) => {
            attempt!(memory, endpoint.read(memory, len, &at), Post::Read(memory, len, at))
        }
        Post::Atomic { op, datatype, operands, compare, result, options, .. } => {
            let atomic = Atomic::from_bytes(op, datatype, &operands, &compare);
            let again = |result: Option<Memory>| Post::atomic(&atomic, result, &options);
            match result {
                Some(result) => {
                    attempt!(result, endpoint.fetch_atomic(&atomic, result, &options), again(Some(result)))
                }
                None if behind => Err(Box::new((BEHIND, again(None)))),
                None => endpoint.atomic(&atomic, &options).map_err(|fault| Box::new((fault, again(None)))),
            }
        }
        other => Err(Box::new((Fault::new(ErrorKind::Unsupported, &"a job has no such operation"), other))),
    }
}

impl Outbox {
    pub fn new(endpoint: Arc<dyn Endpoint>, directory: Directory) -> Self {
        Self { endpoint, directory, backlog: BTreeMap::new(), closed: false }
    }

    /// Whether a post may need more than the endpoint.
    #[inline(always)]
    pub fn is_troubled(&self) -> bool {
        self.closed | self.directory.has_losses() | self.has_backlog()
    }

    /// Posts what `make` makes of the party's peer, and gives whether that has to wait. After an error, nothing holds its
    /// memory. A receive from a lost rank is posted, since a message may have come before the loss.
    #[inline(always)]
    pub fn post(&mut self, party: Party, make: impl FnOnce(Option<Peer>) -> Post) -> Result<bool, Fault> {
        let behind = self.is_troubled() && self.is_behind(party.lane())?;
        let peer = party.rank().map(|rank| self.directory.peer(rank)).transpose()?;
        match submit(&*self.endpoint, make(peer), behind) {
            Ok(()) => Ok(false),
            Err(refused) => self.defer(party.lane(), *refused).map(|()| true),
        }
    }

    #[cold]
    fn is_behind(&self, lane: Option<usize>) -> Result<bool, Fault> {
        match lane.and_then(|rank| self.directory.loss(rank)).or(self.closed.then_some(ENDED)) {
            Some(fault) => Err(fault),
            None => Ok(self.backlog.contains_key(&lane)),
        }
    }

    #[cold]
    fn defer(&mut self, lane: Option<usize>, (fault, post): (Fault, Post)) -> Result<(), Fault> {
        if !fault.would_block() {
            return Err(fault);
        }
        self.backlog.entry(lane).or_default().push_back(post);
        Ok(())
    }

    #[inline(always)]
    pub fn has_backlog(&self) -> bool {
        !self.backlog.is_empty()
    }

    /// Posts what there is room for now, and gives the context and the fate of each post that has left the backlog.
    pub fn retry(&mut self) -> Vec<(u64, Result<(), Fault>)> {
        let mut left = Vec::new();
        self.backlog.retain(|lane, posts| {
            let loss = lane.and_then(|rank| self.directory.loss(rank));
            while let Some(post) = posts.pop_front() {
                let context = post.context();
                if let Some(fault) = loss {
                    left.push((context, Err(fault)));
                    continue;
                }
                match submit(&*self.endpoint, post, false).map_err(|refused| *refused) {
                    Err((fault, post)) if fault.would_block() => {
                        posts.push_front(post);
                        return true;
                    }
                    posted => left.push((context, posted.map_err(|(fault, _)| fault))),
                }
            }
            false
        });
        left
    }

    /// Takes a post out of the backlog, and gives whether it was there. The latest is found first.
    pub fn withdraw(&mut self, party: Party, context: u64) -> bool {
        let Some(posts) = self.backlog.get_mut(&party.lane()) else { return false };
        let found = posts.iter().rposition(|post| post.context() == context);
        found.and_then(|index| posts.remove(index)).is_some()
    }

    /// Makes a post that the endpoint has end soon, whatever its peer does.
    pub fn cancel(&self, context: u64) {
        self.endpoint.cancel(context);
    }

    /// Sends a copy of `bytes` at once, if there is a link.
    pub fn inject(&self, rank: usize, tag: Option<u64>, bytes: &[u8]) -> Result<(), Fault> {
        let mut options = SendOptions::to(self.directory.peer(rank)?).context(Key::NONE.0);
        options.tag = tag;
        self.endpoint.inject(bytes, &options)
    }

    pub fn flush(&self) {
        self.endpoint.flush();
    }

    /// Finds out if `rank` is there, over several calls. By itself, a receive with no link would wait out `connect_timeout`
    /// for a peer that might only be starting. But an inject starts to dial, and the next one says if that has failed.
    pub fn probe(&mut self, rank: usize) {
        if self.directory.loss(rank).is_none()
            && self.endpoint.path(self.directory.peer(rank).ok()).is_none()
            && let Err(fault) = self.inject(rank, None, &[])
        {
            self.directory.note(rank, fault);
        }
    }

    /// Refuses every later post.
    pub fn close(&mut self) {
        self.closed = true;
    }
}
