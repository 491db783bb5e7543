//! Event queues, and the passive endpoints that feed them.
//!
//! A passive endpoint is the only endpoint of a hidden domain. It reads a greeting, and hands the connection to the domain
//! that accepts it before any queue pair or ring exists.

use std::collections::VecDeque;
use std::os::fd::BorrowedFd;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::Duration;

use ferrofab_core::{
    Address, ConnectionRequest, EndpointId, Event, EventQueue, PassiveEndpoint, PendingConnection, Result,
    Waitable,
};

use super::network::Network;
use super::own;
use super::shared::Shared;
use super::waiting::{Source, Sources, Waiters, Wake};
use crate::Transport;
use crate::channel::Accepted;
use crate::endpoint::{Notice, Notify, Role};
use crate::limits::{MAX_WAITING_DEPARTURES, MAX_WAITING_EVENTS};
use crate::names::{EndpointKey, LinkKind};
use crate::slab;

struct Mailbox {
    events: Mutex<VecDeque<Event>>,
    /// Each domain or listener that is bound to the queue, once.
    sources: Mutex<Vec<Weak<dyn Source<Wake>>>>,
    waiters: Waiters,
}

fn locked<V>(mutex: &Mutex<V>) -> MutexGuard<'_, V> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Mailbox {
    fn push(&self, event: Event) {
        locked(&self.events).push_back(event);
        self.waiters.ring();
    }

    fn sources(&self) -> Sources {
        locked(&self.sources).iter().filter_map(Weak::upgrade).collect()
    }
}

pub(super) struct EventHandle(Arc<Mailbox>);

impl EventHandle {
    pub(super) fn new(spin_time: Duration) -> Result<Self> {
        let waiters = Waiters::new(spin_time)?;
        Ok(Self(Arc::new(Mailbox { events: Mutex::default(), sources: Mutex::default(), waiters })))
    }

    /// Has reads of `queue` progress `domain`, and returns the way to deliver to it.
    ///
    /// Dropping a request takes its listener's lock, so the caller must keep `queue` until the result is gone.
    pub(super) fn bind<T: Transport>(
        queue: &Arc<dyn EventQueue>,
        domain: &Arc<Shared<T>>,
        id: EndpointId,
    ) -> Result<Notify> {
        let mailbox = Arc::clone(&own::<Self>(&**queue, "event queue", |_| true)?.0);
        let listener = Arc::downgrade(domain);
        let source: Weak<dyn Source<Wake>> = listener.clone();
        let mut sources = locked(&mailbox.sources);
        sources.retain(|other| other.strong_count() > 0 && !other.ptr_eq(&source));
        sources.push(source);
        drop(sources);
        mailbox.waiters.ring();
        Ok(Arc::new(move |notice| {
            mailbox.push(match notice {
                Notice::Event(Event::PeerGone { .. })
                    if locked(&mailbox.events).len() >= MAX_WAITING_DEPARTURES =>
                {
                    return false;
                }
                Notice::Event(event) => event,
                Notice::Request { .. } if locked(&mailbox.events).len() >= MAX_WAITING_EVENTS => {
                    return false;
                }
                Notice::Request { link, peer, data } => {
                    let pending =
                        Pending { listener: listener.clone(), link: Some(link), greeting: data.clone() };
                    Event::ConnectionRequest(ConnectionRequest::new(id, peer, data, pending))
                }
            });
            true
        }))
    }
}

impl Waitable for EventHandle {
    fn signal(&self) {
        self.0.waiters.signal();
    }

    fn descriptor(&self) -> Result<BorrowedFd<'_>> {
        self.0.waiters.descriptor()
    }

    fn arm(&self) -> Result<bool> {
        self.0.waiters.arm(Wake::Never, || self.0.sources(), || locked(&self.0.events).is_empty())
    }
}

impl EventQueue for EventHandle {
    fn read(&self) -> Option<Event> {
        let sources = self.0.sources();
        sources.iter().for_each(|source| source.progress());
        let mut events = locked(&self.0.events);
        if !matches!(events.front(), Some(Event::ConnectionRequest(_))) {
            return events.pop_front();
        }
        // A peer that connects again once it is connected has ended the first handshake before it asks, though
        // on another link and perhaps in another domain. Programs rely on seeing the two in that order.
        drop(events);
        sources.iter().for_each(|source| source.progress_fully());
        let mut events = locked(&self.0.events);
        let connected = events.iter().position(|event| matches!(event, Event::Connected { .. }));
        events.remove(connected.unwrap_or(0))
    }

    fn wait(&self, timeout: Option<Duration>) -> Result<Option<Event>> {
        self.0.waiters.wait(timeout, Wake::Never, || self.0.sources(), || self.read())
    }

    fn write(&self, context: u64, data: &[u8]) {
        self.0.push(Event::user(context, data.to_vec()));
    }
}

impl Drop for EventHandle {
    fn drop(&mut self) {
        self.0.sources().iter().for_each(|source| self.0.waiters.disarm(&**source));
    }
}

/// A request that waits in its listener's own domain.
pub(super) struct Pending<T: Transport> {
    listener: Weak<Shared<T>>,
    link: Option<slab::Weak<LinkKind>>,
    greeting: Vec<u8>,
}

impl<T: Transport> Pending<T> {
    /// Whether the request came through `network`, as far as can still be told.
    pub(super) fn came_through(&self, network: &Arc<Network<T>>) -> bool {
        self.listener.upgrade().is_none_or(|listener| Arc::ptr_eq(&listener.network, network))
    }

    pub(super) fn take(&mut self) -> Accepted<T> {
        let pending = self.link.take().zip(self.listener.upgrade()).and_then(|(link, listener)| {
            listener.enter(|domain, transport| domain.take_request(transport, link))
        });
        Accepted { pending, greeting: std::mem::take(&mut self.greeting) }
    }

    fn refuse(&mut self, data: &[u8]) -> Result<()> {
        match (self.link.take(), self.listener.upgrade().filter(|listener| !listener.is_inherited())) {
            (Some(link), Some(listener)) => {
                let outcome = listener.enter(|domain, transport| domain.reject(transport, link, data));
                // Long data may need several exchanges, and the program may never poll again. The link has a deadline.
                while listener.enter(|domain, _| domain.is_refusing(link)) {
                    std::thread::sleep(Duration::from_micros(100));
                    listener.progress();
                }
                outcome
            }
            _ => Ok(()),
        }
    }
}

impl<T: Transport> PendingConnection for Pending<T> {
    fn reject(mut self: Box<Self>, data: &[u8]) -> Result<()> {
        self.refuse(data)
    }
}

impl<T: Transport> Drop for Pending<T> {
    fn drop(&mut self) {
        // Only too much data can fail a refusal.
        let _ = self.refuse(&[]);
    }
}

/// A passive endpoint is the only endpoint of a domain of its own.
pub(super) struct ListenerHandle<T: Transport> {
    shared: Arc<Shared<T>>,
    endpoint: EndpointKey,
    id: EndpointId,
    address: Address,
    _events: Arc<dyn EventQueue>,
}

impl<T: Transport> ListenerHandle<T> {
    pub(super) fn open(
        network: &Arc<Network<T>>,
        address: &Address,
        events: &Arc<dyn EventQueue>,
    ) -> Result<Self> {
        let shared = Shared::open(network)?;
        let id = network.new_endpoint_id();
        let notify = EventHandle::bind(events, &shared, id)?;
        let (endpoint, address) = shared.enter(|domain, transport| {
            let endpoint = domain.open_endpoint(transport, Role::Passive(notify), Some(address.clone()))?;
            domain.address(endpoint).map(|address| (endpoint, address))
        })?;
        Ok(Self { shared, endpoint, id, address, _events: Arc::clone(events) })
    }
}

impl<T: Transport> PassiveEndpoint for ListenerHandle<T> {
    fn id(&self) -> EndpointId {
        self.id
    }

    fn address(&self) -> Address {
        self.address.clone()
    }
}

impl<T: Transport> Drop for ListenerHandle<T> {
    fn drop(&mut self) {
        self.shared.destroy(self.endpoint);
    }
}
