//! Each awaited operation, from its post until its future takes the completion.
//!
//! An operation is in the backlog exactly while its stage is `Waiting`.

use std::collections::{HashMap, VecDeque};
use std::mem;
use std::task::{Poll, Waker};
use std::time::{Duration, Instant};

use ferrofab_core::{Completion, EndpointId, ErrorKind, Fault, Memory, Operation, Peer, Refused};

use super::backlog::{Backlog, Lane, Place};

/// The contexts of awaited operations start with these 16 bits. The program's own must not.
const AWAITED: u64 = 0xA5F1 << 48;

pub(super) fn is_awaited(completion: &Completion) -> bool {
    completion.context >> 48 == AWAITED >> 48
}

/// What the program asked for.
#[derive(Clone, Copy)]
pub(super) struct Posting {
    pub(super) operation: Operation,
    pub(super) endpoint: EndpointId,
    pub(super) peer: Option<Peer>,
    pub(super) context: u64,
    pub(super) timeout: Option<Duration>,
    /// Where its token goes when it ends.
    pub(super) inbox: Option<u64>,
}

impl Posting {
    fn lane(&self) -> Lane {
        match self.operation {
            Operation::Recv => Lane::Receives(self.endpoint),
            _ => Lane::Towards(self.endpoint, self.peer),
        }
    }
}

/// What the provider is given in place of the program's context and timeout.
pub(super) struct Attempt {
    pub(super) token: u64,
    pub(super) timeout: Option<Duration>,
}

pub(super) trait Post: FnMut(Memory, Attempt) -> Result<(), Refused> + Send + 'static {}

impl<F: FnMut(Memory, Attempt) -> Result<(), Refused> + Send + 'static> Post for F {}

pub(super) struct Ended {
    pub(super) completion: Completion,
    /// Whether the post itself failed, so that another like it would too.
    pub(super) refused: bool,
}

enum Stage {
    Waiting(Box<dyn Post>, Memory, Place),
    Posted,
    Ended(Ended),
}

struct Slot {
    stage: Stage,
    posting: Posting,
    waker: Option<Waker>,
}

/// The operations of one stream that have ended, in that order.
#[derive(Default)]
struct Inbox {
    tokens: VecDeque<u64>,
    waker: Option<Waker>,
}

#[derive(Default)]
pub(super) struct Operations {
    slots: HashMap<u64, Slot>,
    inboxes: HashMap<u64, Inbox>,
    backlog: Backlog,
    last_token: u64,
    /// To wake once the lock is free.
    pub(super) due: Vec<Waker>,
}

impl Operations {
    pub(super) fn new_token(&mut self) -> u64 {
        self.last_token = (self.last_token + 1) % (1 << 48);
        AWAITED | self.last_token
    }

    pub(super) fn has_backlog(&self) -> bool {
        !self.backlog.is_empty()
    }

    pub(super) fn would_overtake(&self, posting: &Posting) -> bool {
        self.backlog.first(posting.lane()).is_some()
    }

    /// Posts now or as soon as there is room, and returns the operation's token.
    pub(super) fn submit(&mut self, posting: Posting, memory: Memory, mut post: impl Post) -> u64 {
        let token = self.new_token();
        let posted = match self.would_overtake(&posting) {
            true => Err(Refused::new(Fault::new(ErrorKind::WouldBlock, &"earlier posts wait"), memory)),
            false => post(memory, Attempt { token, timeout: posting.timeout }),
        };
        let slot = self.slots.entry(token).or_insert(Slot { stage: Stage::Posted, posting, waker: None });
        match posted {
            Ok(()) => {}
            Err(refused) if refused.fault.would_block() => {
                let deadline = posting.timeout.and_then(|timeout| Instant::now().checked_add(timeout));
                let place = self.backlog.push(posting.lane(), token, deadline);
                slot.stage = Stage::Waiting(Box::new(post), refused.memory, place);
            }
            Err(refused) => self.fail(token, refused, true),
        }
        token
    }

    /// Fails the waiting posts whose time is up, and makes those that there is now room for.
    pub(super) fn retry(&mut self) {
        if self.backlog.is_empty() {
            return;
        }
        let now = Instant::now();
        while let Some(token) = self.backlog.overdue(now) {
            self.give_up(token, Fault::new(ErrorKind::TimedOut, &"there was no room before its timeout"));
        }
        for lane in self.backlog.lanes() {
            while self.backlog.first(lane).is_some_and(|token| self.try_post(token, now)) {}
        }
    }

    /// Returns whether the post has left the backlog.
    fn try_post(&mut self, token: u64, now: Instant) -> bool {
        let Some(slot) = self.slots.get_mut(&token) else { return false };
        let Stage::Waiting(post, memory, place) = &mut slot.stage else { return false };
        let timeout = place.deadline.map(|deadline| deadline.saturating_duration_since(now));
        match post(mem::take(memory), Attempt { token, timeout }) {
            Ok(()) => {
                self.backlog.remove(*place);
                slot.stage = Stage::Posted;
            }
            Err(refused) if refused.fault.would_block() => {
                *memory = refused.memory;
                return false;
            }
            Err(refused) => self.fail(token, refused, true),
        }
        true
    }

    /// Ends an operation with the provider's completion, unless its future has gone.
    pub(super) fn complete(&mut self, completion: Completion) {
        self.end(completion.context, Ended { completion, refused: false });
    }

    fn end(&mut self, token: u64, mut ended: Ended) {
        let Some(slot) = self.slots.get_mut(&token) else { return };
        ended.completion.context = slot.posting.context;
        match mem::replace(&mut slot.stage, Stage::Ended(ended)) {
            Stage::Waiting(_, _, place) => self.backlog.remove(place),
            Stage::Posted => {}
            // It was failed when the driver stopped, and is in its inbox already.
            Stage::Ended(_) => return,
        }
        self.due.extend(slot.waker.take());
        if let Some(inbox) = slot.posting.inbox.and_then(|inbox| self.inboxes.get_mut(&inbox)) {
            inbox.tokens.push_back(token);
            self.due.extend(inbox.waker.take());
        }
    }

    fn fail(&mut self, token: u64, Refused { fault, memory, .. }: Refused, refused: bool) {
        let Some(Slot { posting, .. }) = self.slots.get(&token) else { return };
        let mut completion = Completion::new(posting.operation, 0, posting.endpoint, memory);
        completion.status = Err(fault);
        completion.peer = posting.peer;
        self.end(token, Ended { completion, refused });
    }

    /// Fails a post if it is still in the backlog.
    fn give_up(&mut self, token: u64, fault: Fault) {
        if let Some(Slot { stage: Stage::Waiting(_, memory, _), .. }) = self.slots.get_mut(&token) {
            let memory = mem::take(memory);
            self.fail(token, Refused::new(fault, memory), false);
        }
    }

    /// Fails the posts in the backlog that `chosen` picks.
    pub(super) fn fail_waiting(&mut self, fault: Fault, chosen: impl Fn(&Posting) -> bool) {
        let is_chosen = |token: &u64| self.slots.get(token).is_some_and(|slot| chosen(&slot.posting));
        for token in self.backlog.tokens().filter(is_chosen).collect::<Vec<_>>() {
            self.give_up(token, fault);
        }
    }

    /// Cancels a post that is still in the backlog. Returns whether the provider has it instead.
    pub(super) fn withdraw(&mut self, token: u64, forget: bool) -> bool {
        let Some(slot) = self.slots.get_mut(&token) else { return false };
        let posted = matches!(slot.stage, Stage::Posted);
        self.give_up(token, Fault::new(ErrorKind::Cancelled, &"the program cancelled it"));
        if forget {
            self.slots.remove(&token);
        }
        posted
    }

    pub(super) fn wake_all(&mut self) {
        self.due.extend(self.slots.values_mut().filter_map(|slot| slot.waker.take()));
        self.due.extend(self.inboxes.values_mut().filter_map(|inbox| inbox.waker.take()));
    }

    /// Fails every operation that has not ended. The provider keeps the memory of those that it has.
    pub(super) fn fail_all(&mut self, fault: Fault) {
        for token in self.slots.keys().copied().collect::<Vec<_>>() {
            let memory = match self.slots.get_mut(&token).map(|slot| &mut slot.stage) {
                Some(Stage::Waiting(_, memory, _)) => mem::take(memory),
                Some(Stage::Posted) => Memory::empty(),
                _ => continue,
            };
            self.fail(token, Refused::new(fault, memory), true);
        }
    }

    /// Takes the operation if it has ended. Otherwise `waker` replaces the last one.
    pub(super) fn poll(&mut self, token: u64, waker: Option<&Waker>) -> Poll<Ended> {
        let slot = self.slots.get_mut(&token).expect("a future is not polled after it has ended");
        if matches!(slot.stage, Stage::Ended(_))
            && let Some(Slot { stage: Stage::Ended(ended), .. }) = self.slots.remove(&token)
        {
            return Poll::Ready(ended);
        }
        self.slots.entry(token).and_modify(|slot| slot.waker = waker.cloned());
        Poll::Pending
    }

    pub(super) fn open_inbox(&mut self) -> u64 {
        let inbox = self.new_token();
        self.inboxes.insert(inbox, Inbox::default());
        inbox
    }

    pub(super) fn close_inbox(&mut self, inbox: u64) {
        self.inboxes.remove(&inbox);
    }

    /// As [`poll`](Self::poll), for the token of the inbox's operation that ended first.
    pub(super) fn poll_inbox(&mut self, inbox: u64, waker: Option<&Waker>) -> Poll<u64> {
        let inbox = self.inboxes.entry(inbox).or_default();
        let token = inbox.tokens.pop_front();
        inbox.waker = waker.filter(|_| token.is_none()).cloned();
        token.map_or(Poll::Pending, Poll::Ready)
    }
}
