//! Passive endpoints, and the requests that come to them.

use std::any::Any;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use ferrofab_core::{
    Address, ConnectionRequest, EndpointId, EndpointType, Error, ErrorKind, Event, PassiveEndpoint,
    PendingConnection, Result,
};
use ferrofab_ofi_sys::*;
use ferrofab_os::internal::Source;
use ferrofab_os::{Bell, Interest, Poller};
use slab::Slab;

use crate::connection::check_private_data;
use crate::description::Description;
use crate::fabric::Network;
use crate::news::{News, next_event};
use crate::object::{Object, locked};
use crate::queues::Events;

/// In the order in which they close.
struct Open {
    passive: Object<fid_pep>,
    events: Object<fid_eq>,
    /// The requests that have no answer yet. Each is answered once, and while the listener is open.
    requests: Slab<Description>,
}

impl Open {
    fn reject(&self, request: Description, data: &[u8]) -> Result<()> {
        let (pep, handle) = (self.passive.ptr(), request.info().handle);
        // SAFETY: the handle is of a request to this listener that has no answer yet, and libfabric copies the data.
        let rejected = unsafe { call!(pep => cm.reject(pep, handle, data.as_ptr().cast(), data.len())) };
        rejected.map(drop).map_err(|code| code.error("rejecting a connection"))
    }
}

struct Listener {
    open: Mutex<Option<Open>>,
    id: EndpointId,
    address: Address,
    network: Arc<Network>,
    queue: Arc<Events>,
    poller: Poller,
    this: Weak<Self>,
}

pub(crate) fn open(
    network: &Arc<Network>,
    address: Option<&Address>,
    queue: Arc<Events>,
) -> Result<Arc<dyn PassiveEndpoint>> {
    network.require_type(EndpointType::Msg)?;
    let events = network.open_events()?;
    let passive = network.open_listener(&network.at(address, None)?.into())?;
    let open = Open { passive, events, requests: Slab::new() };
    let pep = open.passive.ptr();
    // SAFETY: the listener is open, and closes before its queue.
    let listening = unsafe { open.passive.bind(&open.events, 0).and_then(|()| call!(pep => cm.listen(pep))) };
    listening.map_err(|code| code.error("listening"))?;
    // SAFETY: the listener is open, and the buffer has the stated length.
    let address = network.name(|bytes, len| unsafe { call!(pep => cm.getname(pep.cast(), bytes, len)) })?;
    let watch = |poller: Poller| {
        let descriptor = network.habits.has_descriptors.then(|| open.events.descriptor()).flatten();
        descriptor.map_or(Ok(()), |fd| poller.add(fd, 0, Interest::Read)).map(|()| poller)
    };
    let poller = Poller::new().and_then(watch).map_err(|error| Error::os("watching a listener", error))?;
    let (open, id, network) = (Mutex::new(Some(open)), network.new_id(), Arc::clone(network));
    let listener =
        Arc::new_cyclic(|this| Listener { open, id, address, network, queue, poller, this: this.clone() });
    listener.queue.serve(listener.this.clone(), false);
    Ok(Arc::new(ListenerHandle(listener)))
}

impl Source<()> for Listener {
    fn progress(&self) {
        let mut guard = locked(&self.open);
        let Some(open) = &mut *guard else { return };
        let Some(News::Request(description, data)) = next_event(&self.network, &open.events) else { return };
        let Ok(peer) = self.network.description.origin_of(&description) else {
            return drop(open.reject(description, &[]));
        };
        let request = Request { listener: self.this.clone(), place: Some(open.requests.insert(description)) };
        drop(guard);
        self.queue.push(Event::ConnectionRequest(ConnectionRequest::new(self.id, peer, data, request)));
    }

    fn enlist(&self, (): (), _: &Arc<Bell>) -> Option<Duration> {
        self.network.try_wait(&locked(&self.open).as_ref()?.events)
    }

    fn dismiss(&self, _: &Arc<Bell>) {}

    fn descriptor(&self) -> BorrowedFd<'_> {
        self.poller.as_fd()
    }
}

struct ListenerHandle(Arc<Listener>);

impl PassiveEndpoint for ListenerHandle {
    fn id(&self) -> EndpointId {
        self.0.id
    }

    fn address(&self) -> Address {
        self.0.address.clone()
    }
}

impl Drop for ListenerHandle {
    fn drop(&mut self) {
        let Some(mut open) = locked(&self.0.open).take() else { return };
        for (_, request) in std::mem::take(&mut open.requests) {
            let _ = open.reject(request, &[]);
        }
        while let Some(News::Request(request, _)) = next_event(&self.0.network, &open.events) {
            let _ = open.reject(request, &[]);
        }
    }
}

pub(crate) struct Request {
    listener: Weak<Listener>,
    place: Option<usize>,
}

impl Request {
    /// The request behind `pending`, if it came to a listener of `network`.
    pub(crate) fn of(network: &Arc<Network>, pending: Box<dyn PendingConnection>) -> Result<Self> {
        let belongs = |it: &Self| it.listener.upgrade().is_none_or(|it| Arc::ptr_eq(&it.network, network));
        let request = (pending as Box<dyn Any>).downcast().ok().map(|request| *request).filter(belongs);
        request.ok_or_else(|| Error::new(ErrorKind::InvalidArgument, "the request came to another fabric"))
    }

    fn answer(&mut self, answer: impl FnOnce(&Listener, &Open, Description) -> Result<()>) -> Result<()> {
        let gone = || Error::new(ErrorKind::WrongState, "the listener has closed");
        let (listener, place) = self.listener.upgrade().zip(self.place.take()).ok_or_else(gone)?;
        let mut open = locked(&listener.open);
        let open = open.as_mut().ok_or_else(gone)?;
        let description = open.requests.remove(place);
        answer(&listener, open, description)
    }

    /// Has `accept` open an endpoint from the request. If that fails, nothing says whose the handle is, so it is left.
    pub(crate) fn take(mut self, accept: impl FnOnce(Description) -> Result<()>) -> Result<()> {
        self.answer(|_, _, description| accept(description))
    }
}

impl PendingConnection for Request {
    fn reject(mut self: Box<Self>, data: &[u8]) -> Result<()> {
        self.answer(|listener, open, description| {
            let fits = check_private_data(&listener.network, data);
            open.reject(description, if fits.is_ok() { data } else { &[] })?;
            Ok(fits?)
        })
    }
}

impl Drop for Request {
    fn drop(&mut self) {
        let _ = self.answer(|_, open, description| open.reject(description, &[]));
    }
}
