//! What a driver's futures share: reading the queues, and handing each entry to whoever awaits it.

use std::collections::{HashMap, VecDeque};
use std::future::poll_fn;
use std::sync::{Arc, Mutex, PoisonError};
use std::task::{Poll, Waker};
use std::time::Duration;

use ferrofab_core::{
    Completion, CompletionQueue, Domain, EndpointId, Error, ErrorKind, Event, EventQueue, Fabric, Fault,
    Memory, Operation, Peer, Refused, Result,
};
use ferrofab_os::Poller;

/// The contexts of awaited operations start with these 16 bits. The program's own must not.
const AWAITED: u64 = 0xA5F1 << 48;
/// Entries that one turn takes, so that a flood cannot keep a task from its executor.
const BATCH: usize = 256;
/// The requests that a listener keeps, and the unawaited completions that a driver does.
const MOST_KEPT: usize = 4096;
/// How soon a post that would block is tried again, in case another's progress has made room unseen.
const RETRY: Duration = Duration::from_millis(10);

/// Makes a post with the context that it is given.
pub(super) type Post = Box<dyn FnMut(Memory, u64) -> Result<(), Refused> + Send>;
/// Posts that must keep their order: an endpoint's receives, or else its operations towards one peer.
pub(super) type Lane = (EndpointId, Option<Option<Peer>>);

enum Stage {
    Waiting(Post, Memory),
    Posted,
    Done(Completion),
}

struct Slot {
    stage: Stage,
    operation: Operation,
    lane: Lane,
    /// The program's own.
    context: u64,
    waker: Option<Waker>,
}

impl Slot {
    fn finish(&mut self, mut completion: Completion) -> Option<Waker> {
        completion.context = self.context;
        self.stage = Stage::Done(completion);
        self.waker.take()
    }

    fn refuse(&mut self, Refused { fault, memory, .. }: Refused) -> Option<Waker> {
        let mut completion = Completion::new(self.operation, 0, self.lane.0, memory);
        completion.status = Err(fault);
        completion.peer = self.lane.1.flatten();
        self.finish(completion)
    }
}

/// Entries that nobody has asked for yet, and the tasks that would like one.
pub(super) struct Mailbox<T> {
    pub(super) entries: VecDeque<T>,
    wakers: HashMap<u64, Waker>,
}

impl<T> Mailbox<T> {
    fn alert(&mut self, due: &mut Vec<Waker>) {
        due.extend(self.wakers.drain().map(|(_, waker)| waker));
    }
}

impl<T> Default for Mailbox<T> {
    fn default() -> Self {
        Self { entries: VecDeque::new(), wakers: HashMap::new() }
    }
}

#[derive(Default)]
pub(super) struct State {
    slots: HashMap<u64, Slot>,
    last_token: u64,
    /// The posts that would have blocked, and those behind them.
    backlogs: HashMap<Lane, VecDeque<u64>>,
    pub(super) mailboxes: HashMap<EndpointId, Mailbox<Event>>,
    pub(super) unawaited: Mailbox<Completion>,
    /// Why nothing wakes the futures any more.
    stopped: Option<Fault>,
    batch: Vec<Completion>,
    /// Woken once the lock is free.
    due: Vec<Waker>,
}

impl State {
    fn new_token(&mut self) -> u64 {
        self.last_token = (self.last_token + 1) % (1 << 48);
        AWAITED | self.last_token
    }

    /// Returns whether the post has left the backlog.
    fn try_post(&mut self, token: u64) -> bool {
        let Some(slot) = self.slots.get_mut(&token) else { return true };
        let Stage::Waiting(post, memory) = &mut slot.stage else { return true };
        match post(std::mem::take(memory), token) {
            Ok(()) => slot.stage = Stage::Posted,
            Err(refused) if refused.fault.would_block() => *memory = refused.memory,
            Err(refused) => self.due.extend(slot.refuse(refused)),
        }
        !matches!(slot.stage, Stage::Waiting(..))
    }

    fn retry(&mut self) {
        let mut backlogs = std::mem::take(&mut self.backlogs);
        backlogs.retain(|_, tokens| {
            while tokens.front().is_some_and(|token| self.try_post(*token)) {
                tokens.pop_front();
            }
            !tokens.is_empty()
        });
        self.backlogs = backlogs;
    }

    /// Whether the program has left so many completions unread that the queue should keep the rest.
    fn is_full(&self) -> bool {
        self.unawaited.entries.len() >= MOST_KEPT
    }

    fn deliver(&mut self, completion: Completion) {
        if completion.context >> 48 != AWAITED >> 48 {
            self.unawaited.entries.push_back(completion);
            self.unawaited.alert(&mut self.due);
        } else if let Some(slot) = self.slots.get_mut(&completion.context) {
            self.due.extend(slot.finish(completion));
        }
    }

    fn announce(&mut self, event: Event) {
        let id = match &event {
            Event::ConnectionRequest(request) => request.listener,
            Event::Connected { endpoint, .. }
            | Event::Failed { endpoint, .. }
            | Event::Shutdown { endpoint, .. } => *endpoint,
            _ => return,
        };
        if let Some(mailbox) = self.mailboxes.get_mut(&id).filter(|mailbox| mailbox.entries.len() < MOST_KEPT)
        {
            mailbox.entries.push_back(event);
            mailbox.alert(&mut self.due);
        }
    }

    pub(super) fn has_backlog(&self, lane: Lane) -> bool {
        self.backlogs.contains_key(&lane)
    }
}

pub(super) struct Hub {
    state: Mutex<State>,
    pub(super) waitables: Arc<Waitables>,
    pub(super) domain: Arc<dyn Domain>,
    pub(super) fabric: Arc<dyn Fabric>,
}

/// What a driver sleeps on. Its sleeper holds this and not the hub, so that the hub can end.
pub(super) struct Waitables {
    pub(super) queue: Arc<dyn CompletionQueue>,
    pub(super) events: Arc<dyn EventQueue>,
    pub(super) timer: Poller,
}

impl Hub {
    pub(super) fn open(fabric: &Arc<dyn Fabric>) -> Result<Arc<Self>> {
        let (domain, timer) =
            (fabric.domain()?, Poller::new().map_err(|error| Error::os("making a timer", error))?);
        let waitables =
            Arc::new(Waitables { queue: domain.completion_queue()?, events: fabric.event_queue()?, timer });
        Ok(Arc::new(Self { state: Mutex::default(), waitables, domain, fabric: Arc::clone(fabric) }))
    }

    /// Runs `step` under the lock, and then wakes the tasks that it made due.
    pub(super) fn with<R>(&self, step: impl FnOnce(&mut State) -> R) -> R {
        let mut state = self.state.lock().unwrap_or_else(PoisonError::into_inner);
        let (result, due) = (step(&mut state), std::mem::take(&mut state.due));
        drop(state);
        due.into_iter().for_each(Waker::wake);
        result
    }

    fn read_completions(&self, state: &mut State) {
        let mut batch = std::mem::take(&mut state.batch);
        self.waitables.queue.read(&mut batch, if state.is_full() { 0 } else { BATCH });
        batch.drain(..).for_each(|completion| state.deliver(completion));
        state.batch = batch;
        state.retry();
    }

    /// Returns whether the descriptors are armed.
    pub(super) fn turn(&self) -> Result<bool> {
        let Waitables { queue, events, timer } = &*self.waitables;
        self.with(|state| {
            std::iter::from_fn(|| events.read()).take(BATCH).for_each(|event| state.announce(event));
            self.read_completions(state);
            let armed = events.arm()? & (queue.arm()? || state.is_full());
            // Arming progresses too, and may have made room.
            state.retry();
            timer.set_timer((!state.backlogs.is_empty()).then_some(RETRY));
            Ok(armed)
        })
    }

    /// Fails every future, now and later, since none would be woken.
    pub(super) fn stop(&self) {
        self.with(|state| {
            state.stopped =
                Some(Fault::new(ErrorKind::WrongState, &"the driver's runtime or thread has ended"));
            state.mailboxes.values_mut().for_each(|mailbox| mailbox.alert(&mut state.due));
            state.unawaited.alert(&mut state.due);
            state.due.extend(state.slots.values_mut().filter_map(|slot| slot.waker.take()));
        });
    }

    /// Posts now or as soon as there is room, and returns the operation's token.
    pub(super) fn submit(
        &self,
        (operation, lane, context): (Operation, Lane, u64),
        memory: Memory,
        mut post: impl FnMut(Memory, u64) -> Result<(), Refused> + Send + 'static,
    ) -> u64 {
        self.with(|state| {
            let (token, mut slot) =
                (state.new_token(), Slot { stage: Stage::Posted, operation, lane, context, waker: None });
            let behind =
                |memory| Err(Refused::new(Fault::new(ErrorKind::WouldBlock, &"earlier posts wait"), memory));
            match if state.has_backlog(lane) { behind(memory) } else { post(memory, token) } {
                Ok(()) => {}
                Err(refused) if refused.fault.would_block() => {
                    if state.backlogs.is_empty() {
                        self.waitables.timer.set_timer(Some(RETRY));
                    }
                    state.backlogs.entry(lane).or_default().push_back(token);
                    slot.stage = Stage::Waiting(Box::new(post), refused.memory);
                }
                Err(refused) => drop(slot.refuse(refused)),
            }
            state.slots.insert(token, slot);
            token
        })
    }

    pub(super) fn poll(&self, token: u64, waker: &Waker) -> Poll<Completion> {
        self.with(|state| {
            let is_done = |state: &State| {
                state.slots.get(&token).is_none_or(|slot| matches!(slot.stage, Stage::Done(_)))
            };
            if !is_done(state) {
                state.slots.entry(token).and_modify(|slot| slot.waker = None);
                self.read_completions(state);
            }
            let mut slot = state.slots.remove(&token).expect("a future is not polled after it has ended");
            if let Some(fault) = state.stopped.filter(|_| !matches!(slot.stage, Stage::Done(_))) {
                slot.refuse(Refused::new(fault, Memory::empty()));
            }
            if let Stage::Done(completion) = slot.stage {
                return Poll::Ready(completion);
            }
            state.slots.insert(token, Slot { waker: Some(waker.clone()), ..slot });
            Poll::Pending
        })
    }

    /// Cancels a post that is still in its backlog. Returns whether the provider has it instead.
    pub(super) fn withdraw(&self, token: u64, forget: bool) -> bool {
        self.with(|state| {
            let Some(slot) = state.slots.get_mut(&token) else { return false };
            let posted = matches!(slot.stage, Stage::Posted);
            if let Stage::Waiting(_, memory) = &mut slot.stage {
                let cancelled = Fault::new(ErrorKind::Cancelled, &"the program cancelled it");
                let memory = std::mem::take(memory);
                slot.refuse(Refused::new(cancelled, memory));
                state.backlogs.entry(slot.lane).and_modify(|tokens| tokens.retain(|each| *each != token));
            }
            if forget {
                state.slots.remove(&token);
            }
            posted
        })
    }

    /// Waits until `take` finds something in the mailbox that `choose` names.
    pub(super) async fn next<T, R>(
        &self,
        choose: impl Fn(&mut State) -> &mut Mailbox<T>,
        take: impl Fn(&mut VecDeque<T>) -> Option<R>,
    ) -> Result<R, Fault> {
        let token = self.with(State::new_token);
        let _leave = Finally(|| drop(self.with(|state| choose(state).wakers.remove(&token))));
        poll_fn(|context| {
            self.with(|state| {
                let (stopped, was_full, mailbox) = (state.stopped, state.is_full(), choose(state));
                let found = take(&mut mailbox.entries).map(Ok).or(stopped.map(Err));
                mailbox.wakers.insert(token, context.waker().clone());
                if was_full && !state.is_full() {
                    self.waitables.queue.signal();
                }
                found.map_or(Poll::Pending, Poll::Ready)
            })
        })
        .await
    }
}

/// Runs its step however a future ends.
pub(super) struct Finally<F: FnMut()>(pub(super) F);

impl<F: FnMut()> Drop for Finally<F> {
    fn drop(&mut self) {
        (self.0)();
    }
}

impl Drop for Hub {
    fn drop(&mut self) {
        // Nothing turns the timer off again, so the sleeper is sure to wake and find the hub gone.
        self.waitables.timer.set_timer(Some(Duration::ZERO));
    }
}
