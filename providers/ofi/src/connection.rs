//! The life of a MSG endpoint's connection.

use std::sync::Arc;

use ferrofab_core::{Address, Attributes, ErrorKind, Event, Fault, RecvOptions, Result};
use ferrofab_ofi_sys::*;

use crate::description::{Description, encode};
use crate::domain::Shared;
use crate::fabric::Network;
use crate::listener::Request;
use crate::news::{News, next_event};
use crate::object::{AGAIN, Errno, too_large};
use crate::port::Port;
use crate::queues::Events;

pub(crate) fn check_private_data(network: &Network, data: &[u8]) -> Result<(), Fault> {
    let fits = data.len() <= network.habits.max_private_data;
    fits.then_some(()).ok_or(too_large(&"the private data is longer than max_private_data"))
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    New,
    Connecting,
    Up,
    /// It shuts down once its injects have left.
    Closing,
    Ended(Fault),
}

pub(crate) struct Connection {
    events: Arc<Events>,
    phase: Phase,
    local: Option<Address>,
    peer: Option<Address>,
    /// The receives that wait for libfabric's endpoint, which an accept can open only from its request.
    held: Vec<(usize, RecvOptions)>,
    polls: u8,
}

const fn too_early(reason: &'static &'static str) -> Fault {
    Fault::new(ErrorKind::WrongState, reason)
}

const UNCONNECTED: Fault = too_early(&"the endpoint is not connected");
const SHUT_DOWN: Fault = too_early(&"the connection was shut down");

impl Connection {
    pub(crate) fn new(events: Arc<Events>, local: Option<Address>) -> Self {
        Self { events, phase: Phase::New, local, peer: None, held: Vec::new(), polls: 0 }
    }

    pub(crate) fn check_up(&self) -> Result<(), Fault> {
        match self.phase {
            Phase::New => Err(UNCONNECTED),
            Phase::Connecting => Err(AGAIN.into()),
            Phase::Up => Ok(()),
            Phase::Closing => Err(SHUT_DOWN),
            Phase::Ended(fault) => Err(fault),
        }
    }

    pub(crate) fn peer(&self) -> Result<Address, Fault> {
        self.peer.clone().ok_or(UNCONNECTED)
    }

    /// Keeps the receive at `place` if it is too early to post it, and returns whether it was.
    pub(crate) fn hold(
        &mut self,
        place: usize,
        options: &RecvOptions,
        limits: &Attributes,
    ) -> Result<bool, Fault> {
        match self.phase {
            Phase::New if self.held.len() == limits.receive_depth => return Err(AGAIN.into()),
            Phase::New => self.held.push((place, *options)),
            Phase::Ended(fault) => return Err(fault),
            _ => {}
        }
        Ok(self.phase == Phase::New)
    }

    pub(crate) fn release(&mut self, place: usize) {
        self.held.retain(|held| held.0 != place);
    }
}

impl Port {
    fn unused(&self) -> Result<&Connection, Fault> {
        let unused = self.connection.as_ref().filter(|connection| connection.phase == Phase::New);
        unused.ok_or(too_early(&"only a new MSG endpoint can connect or accept"))
    }

    /// Opens libfabric's endpoint and has `start` connect it. From then on, the outcome is an event.
    fn begin(
        &mut self,
        shared: &Shared,
        description: Description,
        peer: Address,
        start: impl FnOnce(*mut fid_ep) -> Result<usize, Errno>,
    ) -> Result<()> {
        self.open_link(shared, description)?;
        let Some(connection) = &mut self.connection else { return Ok(()) };
        connection.phase = Phase::Connecting;
        connection.peer = Some(peer);
        for (place, options) in std::mem::take(&mut connection.held) {
            if let Err(fault) = self.post_receive(shared, place, &options, 0) {
                let pending = self.operations.pending.remove(place);
                self.report(pending, Err(fault));
            }
        }
        if let Some(Err(code)) = self.link.as_ref().map(|link| start(link.endpoint.ptr())) {
            self.hear(shared, News::Failed(code, Vec::new()));
        }
        Ok(())
    }

    pub(crate) fn connect(&mut self, shared: &Shared, address: &Address, data: &[u8]) -> Result<()> {
        let description = shared.network.at(self.unused()?.local.as_ref(), Some(address))?;
        shared.network.check_reachable(address)?;
        check_private_data(&shared.network, data)?;
        let bytes = encode(address).0;
        // SAFETY: the endpoint is open, and libfabric copies the address and the data.
        let start = |ep: *mut fid_ep| unsafe {
            call!(ep => cm.connect(ep, bytes.as_ptr().cast(), data.as_ptr().cast(), data.len()))
        };
        self.begin(shared, description, address.clone(), start)
    }

    pub(crate) fn accept(
        &mut self,
        shared: &Shared,
        request: Request,
        peer: Address,
        data: &[u8],
    ) -> Result<()> {
        self.unused()?;
        check_private_data(&shared.network, data)?;
        // SAFETY: the endpoint is open, and libfabric copies the data.
        let start = |ep: *mut fid_ep| unsafe { call!(ep => cm.accept(ep, data.as_ptr().cast(), data.len())) };
        request.take(|description| self.begin(shared, description, peer, start))
    }

    pub(crate) fn shutdown(&mut self, shared: &Shared) -> Result<()> {
        let connection = self.connection.as_mut().ok_or(UNCONNECTED)?;
        match connection.phase {
            Phase::New | Phase::Connecting => return Err(UNCONNECTED.into()),
            Phase::Up => connection.phase = Phase::Closing,
            Phase::Closing | Phase::Ended(_) => {}
        }
        self.tend_connection(shared, true);
        Ok(())
    }

    /// Reading an event queue is a system call, so a connection that is up does it now and then, unless `fully`.
    pub(crate) fn tend_connection(&mut self, shared: &Shared, fully: bool) {
        let Some(connection) = &mut self.connection else { return };
        connection.polls = (connection.polls + 1) % 64;
        match (connection.phase, &self.link) {
            (Phase::Up, _) if !fully && connection.polls != 0 => return,
            (Phase::Closing, Some(link)) if !self.has_injects() => {
                // SAFETY: the endpoint is open. If this fails, closing it ends the connection all the same.
                let _ = unsafe { call!(link.endpoint.ptr() => cm.shutdown(link.endpoint.ptr(), 0)) };
                self.hear(shared, News::Shutdown);
            }
            _ => {}
        }
        while let Some(news) =
            self.link.as_ref().and_then(|it| next_event(&shared.network, it.events.as_ref()?))
        {
            self.hear(shared, news);
        }
    }

    fn hear(&mut self, shared: &Shared, news: News) {
        let (Some(connection), endpoint) = (&mut self.connection, self.id) else { return };
        let named = |fault: Fault| connection.peer.as_ref().map_or(fault, |peer| fault.with_peer(peer));
        let closed = named(Fault::new(ErrorKind::PeerClosed, &"the connection has ended"));
        let (fault, event) = match (connection.phase, news) {
            (Phase::Connecting, News::Connected(data)) => {
                connection.phase = Phase::Up;
                return connection.events.push(Event::connected(endpoint, data));
            }
            (Phase::Connecting, News::Failed(code, data)) => {
                // libfabric reports a listener's refusal, and the lack of a listener, alike.
                let refused =
                    Fault::new(ErrorKind::Rejected, &"the connection was refused, or nobody listens");
                let fault = named(if code == Errno(libc::ECONNREFUSED) { refused } else { code.into() });
                (fault, Event::failed(endpoint, fault, data))
            }
            (Phase::Connecting, News::Shutdown) => (closed, Event::failed(endpoint, closed, Vec::new())),
            (Phase::Closing, News::Shutdown) => (SHUT_DOWN, Event::shutdown(endpoint, None)),
            (_, News::Shutdown) => (closed, Event::shutdown(endpoint, None)),
            (_, News::Failed(code, _)) => {
                (named(code.into()), Event::shutdown(endpoint, Some(named(code.into()))))
            }
            _ => return,
        };
        connection.phase = Phase::Ended(fault);
        let events = Arc::clone(&connection.events);
        self.close_link(shared, fault);
        events.push(event);
    }
}
