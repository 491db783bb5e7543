//! The server. All clients share one receive context, and each has a quota of sends with a backlog behind it.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use ferrofab::{
    Completion, CompletionLevel, CompletionQueue, Domain, Endpoint, EndpointConfig, EndpointId, Event,
    EventQueue, Memory, Operation, RecvOptions, Result, SendOptions, SharedBuffer, SharedReceiveContext,
};

use crate::wire::{self, MAX_MESSAGE};

/// The replies that a client may have been sent and not yet have received.
const QUOTA: usize = 4;
/// The replies that may wait for its quota. A client that lets more pile up is dropped.
pub const BACKLOG: usize = 64;
const RECEIVES: usize = 64;

struct Client {
    endpoint: Arc<dyn Endpoint>,
    in_flight: usize,
    backlog: VecDeque<Memory>,
}

impl Client {
    /// Sends what the quota allows. Returns whether the client is still fit to keep.
    fn pump(&mut self) -> bool {
        // A matched send completes when the client takes the reply, so the quota follows its pace.
        let options = SendOptions::new().level(CompletionLevel::Matched);
        while self.in_flight < QUOTA
            && let Some(reply) = self.backlog.pop_front()
        {
            if self.endpoint.send(reply, &options).is_err() {
                return false;
            }
            self.in_flight += 1;
        }
        self.backlog.len() <= BACKLOG
    }
}

#[derive(Debug, Default)]
pub struct Tally {
    pub calls: usize,
    pub longest_backlog: usize,
    pub clients_at_most: usize,
}

pub struct Server {
    clients: HashMap<EndpointId, Client>,
    receives: Arc<dyn SharedReceiveContext>,
    queue: Arc<dyn CompletionQueue>,
    events: Arc<dyn EventQueue>,
    domain: Arc<dyn Domain>,
    tally: Tally,
}

impl Server {
    pub fn new(domain: Arc<dyn Domain>, events: Arc<dyn EventQueue>) -> Result<Self> {
        let queue = domain.completion_queue()?;
        let (receives, pool) = (domain.shared_receive_context(&queue)?, domain.pool(MAX_MESSAGE, RECEIVES)?);
        std::iter::from_fn(|| pool.take())
            .try_for_each(|buffer| receives.recv(buffer.into(), &RecvOptions::new()))?;
        Ok(Self { clients: HashMap::new(), receives, queue, events, domain, tally: Tally::default() })
    }

    /// Answers each call with what `procedure` makes of its vectors, until `stop` is set.
    pub fn run(
        mut self,
        procedure: fn(Vec<SharedBuffer>) -> Vec<SharedBuffer>,
        stop: &AtomicBool,
    ) -> Result<Tally> {
        let mut batch = Vec::new();
        while !stop.load(Ordering::Relaxed) {
            while let Some(event) = self.events.read() {
                self.on_event(event)?;
            }
            self.queue.wait(&mut batch, RECEIVES, Some(Duration::from_millis(2)))?;
            batch.drain(..).try_for_each(|done| self.on_completion(done, procedure))?;
        }
        Ok(self.tally)
    }

    fn on_event(&mut self, event: Event) -> Result<()> {
        match event {
            Event::ConnectionRequest(request) => {
                let config = EndpointConfig::msg(&self.events, &self.queue).shared_receive(&self.receives);
                // A client that there is no room for is rejected, and the others go on.
                let accept = |endpoint: Arc<dyn Endpoint>| endpoint.accept(request, &[]).map(|()| endpoint);
                let Ok(endpoint) = self.domain.endpoint(&config).and_then(accept) else { return Ok(()) };
                self.clients
                    .insert(endpoint.id(), Client { endpoint, in_flight: 0, backlog: VecDeque::new() });
                self.tally.clients_at_most = self.tally.clients_at_most.max(self.clients.len());
            }
            Event::Failed { endpoint, .. } | Event::Shutdown { endpoint, .. } => {
                drop(self.clients.remove(&endpoint))
            }
            _ => {}
        }
        Ok(())
    }

    fn on_completion(
        &mut self,
        done: Completion,
        procedure: fn(Vec<SharedBuffer>) -> Vec<SharedBuffer>,
    ) -> Result<()> {
        let (id, mut fit) = (done.endpoint, done.status.is_ok());
        let mut client = self.clients.get_mut(&id);
        if done.operation == Operation::Recv {
            // The call is copied out, so that no client's backlog can hold a buffer that all of them share.
            match (wire::decode(&done.bytes().to_vec().into()), &mut client) {
                (Some((call, vectors)), Some(client)) if fit => {
                    client.backlog.push_back(wire::encode(call, procedure(vectors)));
                    self.tally.calls += 1;
                    self.tally.longest_backlog = self.tally.longest_backlog.max(client.backlog.len());
                }
                _ => fit = false,
            }
            self.receives.recv(done.memory, &RecvOptions::new())?;
        } else if let (Operation::Send, Some(client)) = (done.operation, &mut client) {
            client.in_flight -= 1;
        }
        // Shutting down never blocks, and its event removes the client.
        if let Some(client) = client.filter(|client| client.endpoint.path(None).is_some())
            && !(fit && client.pump())
        {
            client.backlog.clear();
            client.endpoint.shutdown()?;
        }
        Ok(())
    }
}
