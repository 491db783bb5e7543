//! The thread that moves awaited calls along, and wakes their tasks. A job has one from its first such call on.

use std::sync::mpsc::{self, SyncSender};
use std::sync::{Arc, Weak};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use ferrofab::{Error, Memory, Result};

use super::{Hub, Key, OwnedCall, State};

#[derive(Default)]
pub struct Background {
    /// Tells the thread of new work. It ends when this goes.
    work: Option<SyncSender<()>>,
    wakers: Vec<(Key, Waker)>,
}

impl Hub {
    /// Starts a call on owned memory.
    pub fn start_in_background(self: &Arc<Self>, place: usize, call: OwnedCall) -> Result<Key> {
        let mut state = self.lock();
        let State { background, calls, operations, .. } = state.get();
        let work = match &background.work {
            Some(work) => work,
            None => background.work.insert(spawn(Arc::downgrade(self))?),
        };
        // If the channel is full, the thread has yet to look.
        let _ = work.try_send(());
        Ok(calls.enqueue(operations, place, call))
    }

    pub fn poll_background(&self, key: Key, context: &Context<'_>) -> Poll<Result<Memory>> {
        let waker = context.waker().clone();
        let mut guard = self.lock();
        let state = guard.get();
        self.poll(state);
        let old = state.background.forget(key);
        let ended = state.operations.take(key);
        if ended.is_none() {
            state.background.wakers.push((key, waker));
        }
        // Dropping a waker may drop a task, and with it a future that takes the lock.
        drop(guard);
        drop(old);
        ended.map_or(Poll::Pending, Poll::Ready)
    }

    /// The call goes on, since the other ranks count on it.
    pub fn disown_background(&self, key: Key) {
        let mut guard = self.lock();
        let state = guard.get();
        state.operations.disown(key);
        let waker = state.background.forget(key);
        drop(guard);
        drop(waker);
    }

    /// Returns once no call is under way and every task has been woken.
    fn serve(&self) {
        // The program may be computing on this core, so the thread does not spin.
        while let due @ [_, ..] = &self.wait_with(Duration::ZERO, State::due_wakers)[..] {
            due.iter().for_each(Waker::wake_by_ref);
        }
    }
}

impl State {
    fn due_wakers(&mut self) -> Option<Vec<Waker>> {
        let due = self.background.wakers.extract_if(.., |(key, _)| !self.operations.is_open(*key));
        Some(due.map(|(_, waker)| waker).collect::<Vec<_>>())
            .filter(|due| !due.is_empty() || !self.calls.is_any_queued())
    }
}

impl Background {
    fn forget(&mut self, key: Key) -> Option<Waker> {
        let index = self.wakers.iter().position(|(each, _)| *each == key)?;
        Some(self.wakers.swap_remove(index).1)
    }
}

fn spawn(hub: Weak<Hub>) -> Result<SyncSender<()>> {
    let (work, waiting) = mpsc::sync_channel(1);
    let run = move || waiting.iter().map_while(|()| hub.upgrade()).for_each(|hub| hub.serve());
    let thread = ferrofab_os::internal::spawn_deaf("ferrofab-job", run);
    thread.map(|_| work).map_err(|error| Error::os("starting the job's thread", error))
}
