//! The well-behaved peers of the scenarios: an echo server, and crowds of clients.

use std::env;
use std::sync::Arc;

use fabtest::Pattern;
use ferrofab::{
    Access, Address, CompletionLevel, CompletionQueue, Endpoint, EndpointConfig, Fault, Operation, Peer,
    RecvOptions, RmaOptions, SendOptions, WindowConfig, WindowDescriptor,
};

use crate::host::{Host, PATIENCE, Service, Settings, is_rdm, next, parse_address, success};
use crate::process::{self, MIB, Process};

/// An echo sends a message with this tag back, with its data as the tag. It starts with the sender's address.
const ECHO: u64 = 1;
/// An echo receives a message with this tag, and drops it.
pub const SINK: u64 = 2;
/// Nobody sends or receives this tag.
pub const NEVER: u64 = 3;
/// The tag of replies.
pub const REPLY: u64 = 4;

/// The length of an echo's window, and of the longest message that it takes.
pub const LARGEST: usize = 16 * MIB;
/// Sent by rendezvous on every provider.
pub const LARGE: usize = 2 * MIB;

pub fn argument(index: usize) -> String {
    env::args().nth(index + 1).unwrap()
}

/// `role`, with `settings` in its environment.
pub fn command(wrapper: &[&str], role: &str, settings: Settings) -> std::process::Command {
    let mut command = process::command(wrapper, role);
    command.envs(settings.iter().map(|(name, value)| (format!("FERROFAB_{}", name.to_uppercase()), value)));
    command
}

/// Its argument is the length of its window.
pub fn echo() {
    crate::resources::give_up_privileges_if_asked();
    let mut service = Service::open(&[]);
    let rights = WindowConfig::new(Access::READ | Access::WRITE | Access::WORD_ATOMIC);
    let window = service.host.domain.window(vec![0; argument(0).parse().unwrap()].into(), &rights).unwrap();
    println!("{}", serde_json::json!([service.address.to_string(), window.descriptor().to_bytes()]));
    let expect = |tag| RecvOptions::new().tag(tag).context(tag);
    for tag in [ECHO, ECHO, SINK, SINK] {
        service.receiver.recv(Vec::with_capacity(LARGEST).into(), &expect(tag)).unwrap();
    }
    loop {
        let Some(done) = service.serve(PATIENCE) else { continue };
        let asked = (done.operation, done.context, done.status) == (Operation::Recv, ECHO, Ok(()));
        let spare = match service.endpoints.get(&done.endpoint).filter(|_| asked) {
            Some(endpoint) => {
                let sender = done.bytes().split(|byte| *byte == b'\n').next().unwrap();
                let insert = || service.host.peers.insert(&parse_address(str::from_utf8(sender).unwrap()));
                let to = SendOptions::to(is_rdm().then(|| insert().unwrap()));
                let Err(refused) = endpoint.send(done.memory, &to.tag(done.data.unwrap()).context(ECHO))
                else {
                    continue;
                };
                refused.memory
            }
            None => done.memory,
        };
        service.receiver.recv(spare, &expect(done.context)).unwrap();
    }
}

/// An echo server in another process.
pub struct Echo {
    pub process: Process,
    pub address: Address,
    window: WindowDescriptor,
}

impl Echo {
    pub fn start(settings: Settings) -> Self {
        Self::from(command(&[], "echo", settings).arg(LARGE.to_string()))
    }

    pub fn from(command: &mut std::process::Command) -> Self {
        let mut process = Process::start(command);
        let (address, window): (String, Vec<u8>) = serde_json::from_str(&process.line()).unwrap();
        Self {
            process,
            address: parse_address(&address),
            window: WindowDescriptor::from_bytes(&window).unwrap(),
        }
    }

    #[track_caller]
    pub fn assert_named_by(&self, fault: Fault) {
        assert_eq!(fault.peer().as_ref(), Some(&self.address), "the peer in: {fault}");
    }
}

/// How a new endpoint's first send to `echo` ends.
pub fn first_send(host: &Host, endpoint: &Arc<dyn Endpoint>, echo: &Echo) -> Result<(), Fault> {
    let to = to_sink(host.dial(endpoint, &echo.address));
    endpoint.send(vec![0; 100].into(), &to).map_err(|refused| refused.fault)?;
    next(&host.queue).status
}

/// A send that completes once the echo holds the payload.
fn to_sink(peer: Option<Peer>) -> SendOptions {
    SendOptions::to(peer).tag(SINK).level(CompletionLevel::Delivered)
}

/// An endpoint with a queue of its own, and the way to an echo.
pub struct Route {
    pub endpoint: Arc<dyn Endpoint>,
    pub queue: Arc<dyn CompletionQueue>,
    pub peer: Option<Peer>,
    window: WindowDescriptor,
}

impl Route {
    pub fn open(host: &Host, echo: &Echo) -> Self {
        Self::open_with(host, echo, |config| config)
    }

    pub fn open_with(host: &Host, echo: &Echo, adjust: impl Fn(EndpointConfig) -> EndpointConfig) -> Self {
        let config = adjust(host.config(&host.domain.completion_queue().unwrap()));
        let (endpoint, queue) = (host.domain.endpoint(&config).unwrap(), config.transmit_queue);
        Self { peer: host.dial(&endpoint, &echo.address), endpoint, queue, window: echo.window }
    }

    pub fn to_sink(&self) -> SendOptions {
        to_sink(self.peer)
    }

    pub fn from(&self, tag: u64) -> RecvOptions {
        RecvOptions::new().peer(self.peer).tag(tag).context(tag)
    }

    pub fn at_window(&self) -> RmaOptions {
        RmaOptions::at(&self.window, 0).peer(self.peer)
    }

    /// Sends `size` bytes for the echo to send back with `tag`, and returns them.
    pub fn ask(&self, size: usize, tag: u64) -> Vec<u8> {
        self.try_to_ask(size, tag).unwrap()
    }

    pub fn try_to_ask(&self, size: usize, tag: u64) -> Result<Vec<u8>, ferrofab::Refused> {
        let sender = if is_rdm() { self.endpoint.address().unwrap().to_string() } else { String::new() };
        let mut message = Pattern::new(size as u64).bytes(size);
        message[..=sender.len()].copy_from_slice(format!("{sender}\n").as_bytes());
        self.endpoint.send(message.clone().into(), &SendOptions::to(self.peer).tag(ECHO).data(tag))?;
        Ok(message)
    }

    /// Waits for the two completions of a question and its reply.
    #[track_caller]
    pub fn expect_reply(&self, message: &[u8]) {
        for done in [success(&self.queue), success(&self.queue)] {
            assert!(done.bytes() == message, "the bytes of {done:?} are wrong");
        }
    }

    #[track_caller]
    pub fn round_trip(&self, size: usize) {
        self.endpoint.recv(Vec::with_capacity(size).into(), &self.from(REPLY)).unwrap();
        self.expect_reply(&self.ask(size, REPLY));
    }
}

/// Its arguments are an address, the number of waves, and the clients in each. Each sends its number, and goes.
pub fn clients() {
    let (address, host) = (parse_address(&argument(0)), Host::open(&[]));
    let [waves, width] = [1, 2].map(|index| argument(index).parse::<u64>().unwrap());
    for wave in 0..waves {
        let endpoints: Vec<_> = (0..width).map(|_| host.endpoint()).collect();
        for (number, endpoint) in (wave * width..).zip(&endpoints) {
            let to = SendOptions::to(host.dial(endpoint, &address)).level(CompletionLevel::Matched);
            endpoint.send(vec![0; 100].into(), &to.data(number)).unwrap();
        }
        for _ in &endpoints {
            success(&host.queue);
        }
        while host.events.read().is_some() {}
    }
}

/// Clients in another process.
pub struct Clients {
    process: Process,
    count: usize,
}

impl Clients {
    pub fn start(service: &Service, settings: Settings, waves: usize, width: usize) -> Self {
        let arguments = [service.address.to_string(), waves.to_string(), width.to_string()];
        Self {
            process: Process::start(command(&[], "clients", settings).args(arguments)),
            count: waves * width,
        }
    }

    /// Receives each client's message, once, and serves until they have all gone.
    pub fn serve(mut self, service: &mut Service) {
        let mut heard = vec![false; self.count];
        for so_far in 0..self.count {
            service.receiver.recv(Vec::with_capacity(100).into(), &RecvOptions::new()).unwrap();
            // This covers the start of their process too, which a busy guest is slow at.
            let done = service.serve(3 * PATIENCE).unwrap_or_else(|| panic!("only {so_far} clients got in"));
            assert_eq!((done.status, done.len), (Ok(()), 100));
            assert!(!std::mem::replace(&mut heard[done.data.unwrap() as usize], true), "twice: {done:?}");
        }
        service.serve_until("the clients to end", |_| self.process.has_finished());
    }
}
