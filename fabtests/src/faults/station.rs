//! An endpoint that a case joins to its partner step by step, and may close at any of them.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use ferrofab_core::{
    Address, Completion, ConnectionRequest, Endpoint, EndpointConfig, EndpointType, ErrorKind, Event, Fault,
    Memory, PassiveEndpoint, Peer, SendOptions,
};

use crate::{Failure, Outcome, Pattern, Queue, Side};

/// Unlike a [`Link`](crate::Link)'s, its endpoint is not kept, and it does not wait for a connection.
pub struct Station<'a> {
    side: &'a Side,
    pub endpoint: Arc<dyn Endpoint>,
    pub config: EndpointConfig,
    pub queue: Queue<'a>,
    pub peer: Option<Peer>,
    listener: Option<Arc<dyn PassiveEndpoint>>,
}

impl<'a> Station<'a> {
    pub fn open(side: &'a Side) -> Outcome<Self> {
        Self::at(side, None)
    }

    /// An RDM endpoint, or on the server a MSG endpoint's listener, is at `address`.
    pub fn at(side: &'a Side, address: Option<&Address>) -> Outcome<Self> {
        Ok(Self::try_at(side, address)?)
    }

    fn try_at(side: &'a Side, address: Option<&Address>) -> ferrofab_core::Result<Self> {
        let queue = side.watch(&side.domain.completion_queue()?);
        let (config, listener) = if side.endpoint_type == EndpointType::Msg {
            let events = side.fabric.event_queue()?;
            let listener = side.is_server().then(|| side.fabric.listen(address, &events)).transpose()?;
            (EndpointConfig::msg(&events, &queue.raw), listener)
        } else {
            let mut config = EndpointConfig::rdm(&side.domain.address_vector()?, &queue.raw);
            config.address = address.cloned();
            (config, None)
        };
        Ok(Self { side, endpoint: side.domain.endpoint(&config)?, config, queue, peer: None, listener })
    }

    /// Opens at an address that the system will not hand to somebody else while the station is closed.
    pub fn steady(side: &'a Side) -> Outcome<Self> {
        // Linux hands out ports from 32768 up.
        const PORTS: std::ops::Range<u64> = 16_384..32_768;
        static DRAWN: AtomicU32 = AtomicU32::new(0);
        let Some(mut socket) = side.info.address.socket() else { return Self::open(side) };
        side.until("a free port", || {
            let draw = Pattern::new(std::process::id().into()).number() % PORTS.end
                + u64::from(DRAWN.fetch_add(1, Relaxed));
            socket.set_port((PORTS.start + draw % (PORTS.end - PORTS.start)) as u16);
            match Self::try_at(side, Some(&socket.into())) {
                Err(error) if error.kind() == ErrorKind::InUse => Ok(None),
                opened => Ok(Some(opened?)),
            }
        })
    }

    /// Opens a station on each side, with a link between them that is up.
    pub fn joined(side: &'a Side) -> Outcome<Self> {
        let mut station = Self::open(side)?;
        station.meet()?;
        station.expect_connection()?;
        station.exchange()?;
        Ok(station)
    }

    /// Where it listens. A MSG client does not, and gives its fabric's address.
    pub fn address(&self) -> Outcome<Address> {
        Ok(match (&self.listener, &self.config.address_vector) {
            (Some(listener), _) => listener.address(),
            (None, Some(_)) => self.endpoint.address()?,
            (None, None) => self.side.info.address.clone(),
        })
    }

    /// Inserts the partner's address, or connects to it, or accepts it.
    pub fn join(&mut self, partner: &Address) -> Outcome {
        if let Some(peers) = &self.config.address_vector {
            self.peer = Some(peers.insert(partner)?);
        } else if self.side.is_client() {
            self.endpoint.connect(partner, &[])?;
        } else {
            self.endpoint.accept(self.request()?, &[])?;
        }
        Ok(())
    }

    pub fn request(&self) -> Outcome<ConnectionRequest> {
        match self.event()? {
            Event::ConnectionRequest(request) => Ok(request),
            other => Err(Failure::new(format!("expected a request, and got {other:?}"))),
        }
    }

    /// Swaps addresses and joins. Returns the partner's.
    pub fn meet(&mut self) -> Outcome<Address> {
        let partner = self.side.swap_address(&self.address()?)?;
        self.join(&partner)?;
        Ok(partner)
    }

    fn event(&self) -> Outcome<Event> {
        self.side.event(self.config.event_queue.as_ref().ok_or(Failure::new("no event queue"))?)
    }

    /// Waits until a MSG endpoint is connected.
    #[track_caller]
    pub fn expect_connection(&self) -> Outcome {
        if self.config.event_queue.is_some() {
            let event = self.event()?;
            ensure!(matches!(event, Event::Connected { .. }), "expected a connection, and got {event:?}");
        }
        Ok(())
    }

    /// Waits until a MSG endpoint's connection has failed in this way.
    #[track_caller]
    pub fn expect_refusal(&self, kind: ErrorKind) -> Outcome<Fault> {
        match self.event()? {
            Event::Failed { fault, .. } if fault.kind() == kind => Ok(fault),
            other => Err(Failure::new(format!("expected a failure as {kind:?}, and got {other:?}"))),
        }
    }

    pub fn to(&self) -> SendOptions {
        SendOptions::to(self.peer)
    }

    #[track_caller]
    pub fn send(&self, memory: impl Into<Memory>, options: &SendOptions) -> Outcome {
        Ok(self.side.post(memory, |memory| self.endpoint.send(memory, options))??)
    }

    /// Sends one message each way, and waits until both sides have theirs.
    pub fn exchange(&self) -> Outcome {
        self.send(self.side.outgoing(0).bytes(100), &self.to().context(1))?;
        self.endpoint.recv(Vec::with_capacity(100).into(), &Default::default())?;
        let [received, _] = self.queue.successes_by_context()?;
        self.side.incoming(0).check(received.bytes(), 100)?;
        self.side.barrier()
    }
}

/// Fails unless `fault` names `peer`, as far as a fault can.
#[track_caller]
pub fn ensure_names(fault: Fault, peer: &Address) -> Outcome {
    ensure!(
        peer.socket().is_none() || fault.peer().and_then(|named| named.socket()) == peer.socket(),
        "this does not name {peer}: {fault}"
    );
    Ok(())
}

/// Fails unless `done` has failed in one of these ways. Returns its fault.
#[track_caller]
pub fn ensure_failed(done: &Completion, kinds: &[ErrorKind]) -> Outcome<Fault> {
    match done.status {
        Err(fault) if kinds.contains(&fault.kind()) => Ok(fault),
        _ => Err(Failure::new(format!("expected one of {kinds:?}, and got {done:?}"))),
    }
}

/// How an operation ends when its peer has closed. A goodbye does not always get through.
pub const PEER_GONE: [ErrorKind; 2] = [ErrorKind::PeerClosed, ErrorKind::PeerLost];
