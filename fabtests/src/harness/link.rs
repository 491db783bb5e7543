//! Endpoints that are joined to the other side's, whichever their type.

use std::sync::Arc;

use ferrofab_core::{
    Address, AddressVector, Atomic, Domain, Endpoint, EndpointConfig, EndpointType, Event, EventQueue,
    Memory, Peer, RecvOptions, RmaOptions, SendOptions, WindowDescriptor,
};

use super::{Failure, Outcome, Queue, Side};

/// An endpoint, and the way to its partner on the other side.
///
/// Its posts try again while they would block, and fail the case if they are refused. To see a refusal,
/// post through [`endpoint`](Self::endpoint). The endpoint stays open until both sides have finished,
/// unless the case closes it.
#[derive(Clone)]
#[non_exhaustive]
pub struct Link<'a> {
    pub(crate) side: &'a Side,
    /// The provider's endpoint.
    pub endpoint: Arc<dyn Endpoint>,
    /// Where its sends complete, and its receives unless the case gave those another queue.
    pub queue: Queue<'a>,
    /// The partner of an RDM endpoint.
    pub peer: Option<Peer>,
    /// The address vector of an RDM endpoint.
    pub peers: Option<Arc<dyn AddressVector>>,
    /// The event queue of a MSG endpoint.
    pub events: Option<Arc<dyn EventQueue>>,
}

impl Side {
    /// Opens an endpoint of this run's type, and joins it to the one that the other side opens.
    ///
    /// MSG endpoints are connected. RDM endpoints know each other's address, and have sent nothing.
    #[track_caller]
    pub fn link(&self) -> Outcome<Link<'_>> {
        self.link_with(|config| config)
    }

    /// As [`link`](Self::link), with counters, contexts or a receive queue: `|config| config.counter(..)`.
    #[track_caller]
    pub fn link_with(&self, adjust: impl Fn(EndpointConfig) -> EndpointConfig) -> Outcome<Link<'_>> {
        Ok(self.links(1, |_, config| adjust(config))?.remove(0))
    }

    /// Opens `count` endpoints, each joined to the other side's of the same index. They have one address
    /// vector or event queue, and one completion queue unless `adjust` gives them others.
    #[track_caller]
    pub fn links(
        &self,
        count: usize,
        adjust: impl Fn(usize, EndpointConfig) -> EndpointConfig,
    ) -> Outcome<Vec<Link<'_>>> {
        self.links_in(&self.domain, count, adjust)
    }

    /// As [`links`](Self::links), in another domain. If one connection fails, all are closed.
    #[track_caller]
    pub fn links_in(
        &self,
        domain: &Arc<dyn Domain>,
        count: usize,
        adjust: impl Fn(usize, EndpointConfig) -> EndpointConfig,
    ) -> Outcome<Vec<Link<'_>>> {
        let queue = domain.completion_queue()?;
        let base = match self.endpoint_type {
            EndpointType::Msg => EndpointConfig::msg(&self.fabric.event_queue()?, &queue),
            EndpointType::Dgram => EndpointConfig::dgram(&domain.address_vector()?, &queue),
            _ => EndpointConfig::rdm(&domain.address_vector()?, &queue),
        };
        let mut links = Vec::new();
        for index in 0..count {
            let config = adjust(index, base.clone());
            let (endpoint, queue) = (domain.endpoint(&config)?, self.watch(&config.transmit_queue));
            let (peers, events) = (config.address_vector, config.event_queue);
            links.push(Link { side: self, endpoint, queue, peer: None, peers, events });
        }
        match &base.event_queue {
            Some(events) => self.connect(&links, events)?,
            None => self.introduce(&mut links)?,
        }
        links.iter().for_each(|link| self.keep(Arc::clone(&link.endpoint)));
        Ok(links)
    }

    #[track_caller]
    fn introduce(&self, links: &mut [Link<'_>]) -> Outcome {
        for link in &*links {
            self.tell(&link.endpoint.address()?.to_bytes())?;
        }
        for link in links {
            let address = Address::from_bytes(&self.hear()?)?;
            link.peer = link.peers.as_ref().map(|peers| peers.insert(&address)).transpose()?;
        }
        // Otherwise a first message could come from a sender that the address vector does not know yet.
        self.barrier()
    }

    /// Makes every connection through one listener. Each request's private data is its index.
    #[track_caller]
    fn connect(&self, links: &[Link<'_>], events: &Arc<dyn EventQueue>) -> Outcome {
        let listener = self.is_server().then(|| self.fabric.listen(None, events)).transpose()?;
        if let Some(listener) = &listener {
            self.tell(&listener.address().to_bytes())?;
        } else {
            let address = Address::from_bytes(&self.hear()?)?;
            for (index, link) in (0_u32..).zip(links) {
                link.endpoint.connect(&address, &index.to_le_bytes())?;
            }
        }
        let mut waiting: Vec<_> = links.iter().map(|link| link.endpoint.id()).collect();
        while !waiting.is_empty() {
            match self.event(events)? {
                Event::ConnectionRequest(request) => {
                    let index = request.data.first_chunk().map(|bytes| u32::from_le_bytes(*bytes) as usize);
                    match index.and_then(|index| links.get(index)) {
                        Some(link) => link.endpoint.accept(request, &[])?,
                        None => return Err(Failure::new(format!("{request:?} names no endpoint"))),
                    }
                }
                Event::Connected { endpoint, .. } if waiting.contains(&endpoint) => {
                    waiting.retain(|each| *each != endpoint);
                }
                Event::Failed { fault, .. } => return Err(Failure::from(fault).during("connecting")),
                other => return Err(Failure::new(format!("while connecting: {other:?}"))),
            }
        }
        self.barrier()
    }
}

impl Link<'_> {
    /// The options of a send to the partner.
    pub fn to(&self) -> SendOptions {
        SendOptions::to(self.peer)
    }

    /// The options of a receive from any source.
    pub fn any(&self) -> RecvOptions {
        RecvOptions::new()
    }

    /// The options of an operation on the partner's window.
    pub fn at(&self, window: &WindowDescriptor, offset: u64) -> RmaOptions {
        RmaOptions::at(window, offset).peer(self.peer)
    }

    /// Sends an empty message each way, after which the link is up. Both sides call it, with nothing else
    /// under way and with receives completing on [`queue`](Self::queue). Counters count these messages.
    #[track_caller]
    pub fn establish(&self) -> Outcome {
        for sender in [self.side.is_client(), self.side.is_server()] {
            if sender {
                self.send(Memory::empty(), &self.to())?;
            } else {
                self.recv(Memory::empty(), &self.any())?;
            }
            self.queue.success()?;
        }
        self.side.barrier()
    }

    /// [`Endpoint::send`].
    #[track_caller]
    pub fn send(&self, memory: impl Into<Memory>, options: &SendOptions) -> Outcome {
        Ok(self.side.post(memory, |memory| self.endpoint.send(memory, options))??)
    }

    /// [`Endpoint::inject`].
    #[track_caller]
    pub fn inject(&self, bytes: &[u8], options: &SendOptions) -> Outcome {
        Ok(self.side.retry(|| self.endpoint.inject(bytes, options))??)
    }

    /// [`Endpoint::recv`].
    #[track_caller]
    pub fn recv(&self, memory: impl Into<Memory>, options: &RecvOptions) -> Outcome {
        Ok(self.side.post(memory, |memory| self.endpoint.recv(memory, options))??)
    }

    /// [`Endpoint::read`].
    #[track_caller]
    pub fn read(&self, memory: impl Into<Memory>, len: usize, options: &RmaOptions) -> Outcome {
        Ok(self.side.post(memory, |memory| self.endpoint.read(memory, len, options))??)
    }

    /// [`Endpoint::write`].
    #[track_caller]
    pub fn write(&self, memory: impl Into<Memory>, options: &RmaOptions) -> Outcome {
        Ok(self.side.post(memory, |memory| self.endpoint.write(memory, options))??)
    }

    /// [`Endpoint::inject_write`].
    #[track_caller]
    pub fn inject_write(&self, bytes: &[u8], options: &RmaOptions) -> Outcome {
        Ok(self.side.retry(|| self.endpoint.inject_write(bytes, options))??)
    }

    /// [`Endpoint::atomic`].
    #[track_caller]
    pub fn atomic(&self, atomic: &Atomic<'_>, options: &RmaOptions) -> Outcome {
        Ok(self.side.retry(|| self.endpoint.atomic(atomic, options))??)
    }

    /// [`Endpoint::fetch_atomic`].
    #[track_caller]
    pub fn fetch_atomic(
        &self,
        atomic: &Atomic<'_>,
        result: impl Into<Memory>,
        options: &RmaOptions,
    ) -> Outcome {
        Ok(self.side.post(result, |result| self.endpoint.fetch_atomic(atomic, result, options))??)
    }
}
