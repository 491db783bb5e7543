//! Events and completions that wait until a task asks for them.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::task::Waker;

use ferrofab_core::{EndpointId, Event, Fault};

use super::hub::{Hub, State};

/// The events that an endpoint or a listener keeps, and the unawaited completions that a driver does.
pub(super) const MOST_KEPT: usize = 4096;

/// Entries that nobody has asked for yet, and the tasks that would like one.
pub(super) struct Mailbox<T> {
    pub(super) entries: VecDeque<T>,
    /// Whether an entry found no room.
    pub(super) overflowed: bool,
    /// Why no more will come.
    pub(super) ended: Option<Fault>,
    pub(super) wakers: HashMap<u64, Waker>,
}

impl<T> Mailbox<T> {
    pub(super) fn alert(&mut self, due: &mut Vec<Waker>) {
        due.extend(self.wakers.drain().map(|(_, waker)| waker));
    }
}

impl<T> Default for Mailbox<T> {
    fn default() -> Self {
        Self { entries: VecDeque::new(), overflowed: false, ended: None, wakers: HashMap::new() }
    }
}

/// The place of an endpoint's or a listener's events in the hub.
pub(super) struct Member {
    pub(super) hub: Arc<Hub>,
    pub(super) id: EndpointId,
}

impl Member {
    pub(super) fn join(hub: &Arc<Hub>, state: &mut State, id: EndpointId) -> Self {
        state.mailboxes.insert(id, Mailbox::default());
        Self { hub: Arc::clone(hub), id }
    }

    pub(super) async fn next<R>(&self, take: impl Fn(&mut Mailbox<Event>) -> Option<R>) -> Result<R, Fault> {
        self.hub.next(|state| state.mailboxes.entry(self.id).or_default(), take).await
    }

    /// Whether the program has closed it.
    pub(super) fn is_closed(&self) -> bool {
        self.hub.with(|state| state.mailboxes.get(&self.id).is_some_and(|mailbox| mailbox.ended.is_some()))
    }
}

impl Drop for Member {
    fn drop(&mut self) {
        drop(self.hub.with(|state| state.mailboxes.remove(&self.id)));
    }
}
