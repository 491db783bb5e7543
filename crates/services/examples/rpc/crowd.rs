//! The clients, all on one thread, and the check of every reply.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use ferrofab::{
    Address, CompletionQueue, Endpoint, EndpointConfig, Error, ErrorKind, Event, EventQueue, Fabric,
    Operation, RecvOptions, Result, SendOptions, SharedBuffer,
};

use crate::server::{BACKLOG, Server, Tally};
use crate::wire::{self, MAX_MESSAGE};

/// The calls that each client makes at once.
pub const CALLS: usize = 8;
const PATIENCE: Option<Duration> = Some(Duration::from_secs(120));

fn reverse(mut vectors: Vec<SharedBuffer>) -> Vec<SharedBuffer> {
    vectors.reverse();
    vectors
}

fn arguments(call: u32) -> Vec<SharedBuffer> {
    [0, 10, 3000]
        .map(|len| (0..len + call % 7).map(|index| (index ^ call) as u8).collect::<Vec<_>>().into())
        .into()
}

fn failure(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::Protocol, message)
}

struct Crowd {
    queue: Arc<dyn CompletionQueue>,
    events: Arc<dyn EventQueue>,
    /// The replies that each call's client waits for, by the call's number.
    awaited: HashMap<u32, ferrofab::EndpointId>,
    last_call: u32,
}

impl Crowd {
    fn call(&mut self, client: &dyn Endpoint, count: usize) -> Result<std::ops::Range<u32>> {
        let calls = self.last_call..self.last_call + count as u32;
        self.last_call = calls.end;
        calls
            .clone()
            .try_for_each(|call| client.send(wire::encode(call, arguments(call)), &SendOptions::new()))?;
        Ok(calls)
    }

    fn expect(&mut self, client: &dyn Endpoint, calls: std::ops::Range<u32>) -> Result<()> {
        for call in calls {
            self.awaited.insert(call, client.id());
            client.recv(Vec::with_capacity(MAX_MESSAGE).into(), &RecvOptions::new())?;
        }
        Ok(())
    }

    fn collect(&mut self) -> Result<()> {
        while !self.awaited.is_empty() {
            let done = self
                .queue
                .next(PATIENCE)?
                .ok_or_else(|| failure(format!("{} replies are missing", self.awaited.len())))?;
            if done.operation == Operation::Recv {
                done.status?;
                let (call, vectors) = wire::decode(&done.bytes().to_vec().into())
                    .ok_or_else(|| failure("a malformed reply"))?;
                let right = vectors
                    .iter()
                    .map(|each| &each[..])
                    .eq(reverse(arguments(call)).iter().map(|each| &each[..]));
                if self.awaited.remove(&call) != Some(done.endpoint) || !right {
                    return Err(failure(format!("the reply to call {call} is wrong")));
                }
            }
        }
        Ok(())
    }

    fn event(&self) -> Result<Event> {
        self.events.wait(PATIENCE)?.ok_or_else(|| failure("no event came"))
    }
}

fn clients(fabric: &dyn Fabric, server: &Address, count: usize) -> Result<()> {
    let (domain, events) = (fabric.domain()?, fabric.event_queue()?);
    let mut crowd =
        Crowd { queue: domain.completion_queue()?, events, awaited: HashMap::new(), last_call: 0 };
    let connect = |crowd: &Crowd| {
        let client = domain.endpoint(&EndpointConfig::msg(&crowd.events, &crowd.queue))?;
        client.connect(server, &[])?;
        match crowd.event()? {
            Event::Connected { .. } => Ok(client),
            other => Err(failure(format!("while connecting: {other:?}"))),
        }
    };
    let (slow, greedy, gone) = (connect(&crowd)?, connect(&crowd)?, connect(&crowd)?);
    let others = (0..count).map(|_| connect(&crowd)).collect::<Result<Vec<_>>>()?;

    let unread = crowd.call(&*slow, BACKLOG)?;
    crowd.call(&*greedy, 2 * BACKLOG)?;
    crowd.call(&*gone, CALLS)?;
    drop(gone);
    for client in &others {
        let calls = crowd.call(&**client, CALLS)?;
        crowd.expect(&**client, calls)?;
    }
    crowd.collect()?;
    // Only now does the slow client read, and the one that overran its backlog has been dropped.
    crowd.expect(&*slow, unread)?;
    crowd.collect()?;
    match crowd.event()? {
        Event::Shutdown { endpoint, .. } if endpoint == greedy.id() => Ok(()),
        other => Err(failure(format!("the greedy client was to be dropped, and there came {other:?}"))),
    }
}

/// Serves `count` clients that behave, beside the three that do not.
pub fn run(fabric: &Arc<dyn Fabric>, count: usize) -> Result<Tally> {
    let (events, stop) = (fabric.event_queue()?, AtomicBool::new(false));
    let (listener, server) = (fabric.listen(None, &events)?, Server::new(fabric.domain()?, events)?);
    std::thread::scope(|scope| {
        let server = scope.spawn(|| server.run(reverse, &stop));
        let outcome = clients(&**fabric, &listener.address(), count);
        stop.store(true, Ordering::Relaxed);
        let tally = server.join().map_err(|_| failure("the server panicked"))??;
        outcome.map(|()| tally)
    })
}
