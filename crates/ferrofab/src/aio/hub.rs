//! What a driver's futures share: reading the queues, and handing each entry to whoever awaits it.

use std::collections::HashMap;
use std::future::poll_fn;
use std::sync::{Arc, Mutex, PoisonError};
use std::task::{Poll, Waker};
use std::time::Duration;

use ferrofab_core::{
    Completion, CompletionQueue, Counter, Domain, EndpointId, Error, ErrorKind, Event, EventQueue, Fabric,
    Fault, Memory, Result,
};
use ferrofab_os::Poller;

use super::closer::Closer;
use super::counters::{Counters, look};
use super::mailbox::{MOST_KEPT, Mailbox};
use super::operations::{Ended, Operations, Post, Posting, is_awaited};

/// Entries that one turn takes, so that a flood cannot keep a task from its executor.
const BATCH: usize = 256;
/// How soon a post that would block or a close is tried again, in case another's progress has made way for it unseen.
const RETRY: Duration = Duration::from_millis(10);

#[derive(Default)]
pub(super) struct State {
    pub(super) operations: Operations,
    pub(super) mailboxes: HashMap<EndpointId, Mailbox<Event>>,
    pub(super) unawaited: Mailbox<Completion>,
    /// It never has an entry. Its tasks are woken by every turn.
    turned: Mailbox<()>,
    counters: Counters,
    /// Why nothing wakes the futures any more.
    stopped: Option<Fault>,
    batch: Vec<Completion>,
    /// Woken once the lock is free.
    due: Vec<Waker>,
}

impl State {
    /// Whether the program has left so many completions unread that the queue should keep the rest.
    fn is_full(&self) -> bool {
        self.unawaited.entries.len() >= MOST_KEPT
    }

    fn deliver(&mut self, completion: Completion) {
        if is_awaited(&completion) {
            self.operations.complete(completion);
        } else {
            self.unawaited.entries.push_back(completion);
            self.unawaited.alert(&mut self.due);
        }
    }

    fn announce(&mut self, event: Event) {
        let id = match &event {
            Event::ConnectionRequest(request) => request.listener,
            Event::Connected { endpoint, .. }
            | Event::Failed { endpoint, .. }
            | Event::Shutdown { endpoint, .. }
            | Event::PeerGone { endpoint, .. } => *endpoint,
            _ => return,
        };
        let Some(mailbox) = self.mailboxes.get_mut(&id).filter(|mailbox| mailbox.ended.is_none()) else {
            return;
        };
        if mailbox.entries.len() < MOST_KEPT {
            mailbox.entries.push_back(event);
        } else {
            mailbox.overflowed = true;
        }
        mailbox.alert(&mut self.due);
    }

    /// Has those who wait for more of an endpoint's events fail.
    pub(super) fn end_mailbox(&mut self, id: EndpointId, fault: Fault) {
        if let Some(mailbox) = self.mailboxes.get_mut(&id) {
            mailbox.ended = Some(fault);
            mailbox.alert(&mut self.due);
        }
    }
}

pub(super) struct Hub {
    state: Mutex<State>,
    pub(super) waitables: Arc<Waitables>,
    pub(super) closer: Closer,
    pub(super) domain: Arc<dyn Domain>,
    pub(super) fabric: Arc<dyn Fabric>,
}

/// What a driver sleeps on. Its sleeper holds this and not the hub, so that the hub can end.
pub(super) struct Waitables {
    pub(super) queue: Arc<dyn CompletionQueue>,
    pub(super) events: Arc<dyn EventQueue>,
    /// The timer, and the bells of the counters that are awaited.
    pub(super) poller: Poller,
}

impl Hub {
    pub(super) fn open(fabric: &Arc<dyn Fabric>) -> Result<Arc<Self>> {
        let domain = fabric.domain()?;
        let waitables = Arc::new(Waitables {
            queue: domain.completion_queue()?,
            events: fabric.event_queue()?,
            poller: Poller::new().map_err(|error| Error::os("making a timer", error))?,
        });
        let fabric = Arc::clone(fabric);
        Ok(Arc::new(Self { state: Mutex::default(), waitables, closer: Closer::new(), domain, fabric }))
    }

    /// Runs `step` under the lock, and then wakes the tasks that it made due.
    pub(super) fn with<R>(&self, step: impl FnOnce(&mut State) -> R) -> R {
        let mut state = self.state.lock().unwrap_or_else(PoisonError::into_inner);
        let result = step(&mut state);
        let due = [std::mem::take(&mut state.operations.due), std::mem::take(&mut state.due)];
        drop(state);
        due.into_iter().flatten().for_each(Waker::wake);
        result
    }

    fn read_completions(&self, state: &mut State) {
        let mut batch = std::mem::take(&mut state.batch);
        self.waitables.queue.read(&mut batch, if state.is_full() { 0 } else { BATCH });
        batch.drain(..).for_each(|completion| state.deliver(completion));
        state.batch = batch;
        state.operations.retry();
    }

    /// Returns whether the descriptors are armed.
    pub(super) fn turn(&self) -> Result<bool> {
        let Waitables { queue, events, poller } = &*self.waitables;
        self.with(|state| {
            std::iter::from_fn(|| events.read()).take(BATCH).for_each(|event| state.announce(event));
            self.read_completions(state);
            state.counters.check(poller, &mut state.due);
            let armed = events.arm()? & (queue.arm()? || state.is_full());
            // Arming progresses too, and may have made room.
            state.operations.retry();
            poller.set_timer(state.operations.has_backlog().then_some(RETRY));
            state.turned.alert(&mut state.due);
            Ok(armed)
        })
    }

    /// Fails every future, now and later, since none would be woken.
    pub(super) fn stop(&self) {
        self.with(|state| {
            let fault = Fault::new(ErrorKind::WrongState, &"the driver's runtime or thread has ended");
            state.stopped = Some(fault);
            state.mailboxes.values_mut().for_each(|mailbox| mailbox.alert(&mut state.due));
            state.unawaited.alert(&mut state.due);
            state.turned.alert(&mut state.due);
            state.due.extend(state.counters.wakers());
            state.operations.wake_all();
        });
    }

    /// Posts now or as soon as there is room, and returns the operation's token.
    pub(super) fn submit(&self, posting: Posting, memory: Memory, post: impl Post) -> u64 {
        self.with(|state| {
            let had_backlog = state.operations.has_backlog();
            let token = state.operations.submit(posting, memory, post);
            if !had_backlog && state.operations.has_backlog() {
                self.waitables.poller.set_timer(Some(RETRY));
            }
            token
        })
    }

    /// Tries `poll` before and after reading the queue. Only the second try leaves the waker.
    fn poll_with<R>(
        &self,
        waker: &Waker,
        poll: impl Fn(&mut Operations, Option<&Waker>) -> Poll<R>,
    ) -> Poll<R> {
        self.with(|state| {
            if let ready @ Poll::Ready(_) = poll(&mut state.operations, None) {
                return ready;
            }
            self.read_completions(state);
            if let Some(fault) = state.stopped {
                state.operations.fail_all(fault);
            }
            poll(&mut state.operations, Some(waker))
        })
    }

    pub(super) fn poll(&self, token: u64, waker: &Waker) -> Poll<Ended> {
        self.poll_with(waker, |operations, waker| operations.poll(token, waker))
    }

    pub(super) fn poll_inbox(&self, inbox: u64, waker: &Waker) -> Poll<u64> {
        self.poll_with(waker, |operations, waker| operations.poll_inbox(inbox, waker))
    }

    /// Waits until `take` finds something in the mailbox that `choose` names.
    pub(super) async fn next<T, R>(
        &self,
        choose: impl Fn(&mut State) -> &mut Mailbox<T>,
        take: impl Fn(&mut Mailbox<T>) -> Option<R>,
    ) -> Result<R, Fault> {
        let token = self.with(|state| state.operations.new_token());
        let _leave = Finally(|| drop(self.with(|state| choose(state).wakers.remove(&token))));
        poll_fn(|context| {
            self.with(|state| {
                let stopped = state.stopped;
                let was_full = state.is_full();
                let mailbox = choose(state);
                let found = take(mailbox).map(Ok).or(mailbox.ended.or(stopped).map(Err));
                mailbox.wakers.insert(token, context.waker().clone());
                if was_full && !state.is_full() {
                    self.waitables.queue.signal();
                }
                found.map_or(Poll::Pending, Poll::Ready)
            })
        })
        .await
    }

    /// Tries `step` now and after each turn, until it is ready.
    pub(super) async fn after_each_turn<R>(&self, step: impl Fn() -> Poll<R>) -> Result<R, Fault> {
        let take = |_: &mut Mailbox<()>| match step() {
            Poll::Ready(result) => Some(result),
            Poll::Pending => {
                self.waitables.poller.set_timer(Some(RETRY));
                None
            }
        };
        self.next(|state| &mut state.turned, take).await
    }

    pub(super) async fn reached(&self, counter: &Arc<dyn Counter>, threshold: u64) -> Result<u64> {
        let poller = &self.waitables.poller;
        let token = self.with(|state| state.operations.new_token());
        let _leave = Finally(|| self.with(|state| state.counters.leave(poller, counter, token)));
        poll_fn(|context| {
            if let ready @ Poll::Ready(_) = look(&**counter, threshold) {
                return ready;
            }
            self.with(|state| {
                state.stopped.map_or(Ok(()), Err).map_err(Error::from)?;
                state.counters.watch(poller, counter, token, threshold, context.waker())?;
                Poll::Pending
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
        self.waitables.poller.set_timer(Some(Duration::ZERO));
    }
}
