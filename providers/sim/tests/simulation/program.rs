//! The program on each host: its handles, and opening and closing them.

use std::collections::BTreeMap;
use std::sync::Arc;

use ferrofab_core::{
    Access, AddressVector, Claim, CompletionQueue, Domain, Endpoint, EndpointConfig, EndpointId, Event,
    EventQueue, PassiveEndpoint, Peer, Pool, SharedReceiveContext, SharedTransmitContext, Window,
    WindowConfig, WindowDescriptor,
};

use crate::ledger::{Kind, LONGEST, Life, Place, payload};
use crate::run::Run;

pub const RDM_PORT: u16 = 5000;
pub const MSG_PORT: u16 = 6000;

/// A window holds a word for atomics, bytes that never change, and then room for each write to have its own.
pub const CONSTANT: usize = 8;
pub const WINDOW: usize = 4 * LONGEST;

pub struct Program {
    pub domain: Arc<dyn Domain>,
    pub queue: Arc<dyn CompletionQueue>,
    pub events: Arc<dyn EventQueue>,
    pub vector: Arc<dyn AddressVector>,
    pub pool: Pool,
    transmit: Option<Arc<dyn SharedTransmitContext>>,
    /// With the number that the ledger knows it by.
    pub receive: Option<(Arc<dyn SharedReceiveContext>, usize)>,
    _listener: Arc<dyn PassiveEndpoint>,
    /// The open endpoints, by life.
    pub endpoints: BTreeMap<usize, Arc<dyn Endpoint>>,
    pub lives: BTreeMap<EndpointId, usize>,
    pub peers: BTreeMap<Place, Peer>,
    /// Every entry that the address vector has had.
    pub places: BTreeMap<Peer, Place>,
    pub has_removed: bool,
    /// A life to post through, a claim, and the message.
    pub claims: Vec<(usize, Claim, usize)>,
    pub window: usize,
    pub paused: bool,
}

pub struct Exposed {
    pub window: Option<Arc<dyn Window>>,
    pub descriptor: WindowDescriptor,
    /// Where the next write goes.
    pub used: usize,
    /// The values that fetching additions have seen.
    pub fetched: Vec<u64>,
}

impl Run {
    pub fn program(&mut self, host: usize) -> &mut Program {
        self.programs[host].as_mut().expect("a program that is running")
    }

    pub fn start(&mut self, host: usize) {
        note!(self, "host {host} starts");
        let fabric = self.hosts[host].open(&self.hints).unwrap();
        let (domain, events) = (fabric.domain().unwrap(), fabric.event_queue().unwrap());
        let queue = domain.completion_queue().unwrap();
        self.contexts += 1;
        self.programs[host] = Some(Program {
            vector: domain.address_vector().unwrap(),
            pool: domain.pool(LONGEST, 2).unwrap(),
            transmit: self.rng.bool().then(|| domain.shared_transmit_context(self.rng.usize(2..40)).unwrap()),
            receive: self.rng.bool().then(|| (domain.shared_receive_context(&queue).unwrap(), self.contexts)),
            _listener: fabric.listen(Some(&self.hosts[host].address(MSG_PORT)), &events).unwrap(),
            domain,
            queue,
            events,
            endpoints: BTreeMap::new(),
            lives: BTreeMap::new(),
            peers: BTreeMap::new(),
            places: BTreeMap::new(),
            has_removed: false,
            claims: Vec::new(),
            window: 0,
            paused: false,
        });
        for place in self.places.clone() {
            self.peer(host, place);
            if place.host() == host {
                self.open(place, None);
            }
        }
        self.open_window(host);
    }

    /// The entry for `place`, which is inserted if need be.
    pub fn peer(&mut self, host: usize, place: Place) -> Option<Peer> {
        let Place::Rdm { host: there, slot } = place else { return None };
        let address = self.hosts[there].address(RDM_PORT + slot);
        let program = self.program(host);
        let peer = *program.peers.entry(place).or_insert_with(|| program.vector.insert(&address).unwrap());
        program.places.insert(peer, place);
        Some(peer)
    }

    pub fn open(&mut self, place: Place, partner: Option<Place>) -> Arc<dyn Endpoint> {
        self.contexts += 1;
        let (life, shares) = (self.ledger.lives.len(), self.rng.u8(..4) > 0);
        let program = self.programs[place.host()].as_mut().unwrap();
        let mut config = match place {
            Place::Rdm { host, slot } => EndpointConfig::rdm(&program.vector, &program.queue)
                .address(self.hosts[host].address(RDM_PORT + slot)),
            Place::Msg { .. } => EndpointConfig::msg(&program.events, &program.queue),
        };
        let shared = program.receive.clone().filter(|_| shares);
        let context = shared.as_ref().map_or(self.contexts, |(_, number)| *number);
        config.shared_transmit = program.transmit.clone();
        config.shared_receive = shared.map(|(shared, _)| shared);
        let endpoint = program.domain.endpoint(&config).unwrap();
        program.lives.insert(endpoint.id(), life);
        program.endpoints.insert(life, Arc::clone(&endpoint));
        note!(self, "life {life} opens at {place:?} with context {context}");
        let (connected, disconnected, ended, abrupt) = Default::default();
        self.ledger.lives.push(Life { place, partner, context, connected, disconnected, ended, abrupt });
        endpoint
    }

    pub fn end_life(&mut self, life: usize) {
        self.ledger.lives[life].ended = true;
        self.ledger.disturb(self.ledger.lives[life].place);
    }

    pub fn close(&mut self, life: usize) {
        note!(self, "life {life} closes");
        self.end_life(life);
        let place = self.ledger.lives[life].place;
        let endpoint = self.program(place.host()).endpoints.remove(&life).unwrap();
        // A claim on another endpoint's message outlives this one, and would keep its sender waiting.
        let (ops, claims) = (&self.ledger.ops, &mut self.programs[place.host()].as_mut().unwrap().claims);
        for (_, claim, message) in
            claims.extract_if(.., |(through, _, message)| *through == life || ops[*message].to == Some(place))
        {
            if ops[message].to != Some(place) {
                endpoint.discard(claim).unwrap();
            }
        }
        if let Err(error) = endpoint.close() {
            note!(self, "{error}");
            assert_eq!(error.kind(), ferrofab_core::ErrorKind::TimedOut, "{error}");
            self.ledger.lives[life].abrupt = true;
        }
        self.notice_partitions();
    }

    pub fn connect(&mut self, host: usize, to: usize) {
        let connection = self.ledger.lives.len();
        let there = Place::Msg { host: to, connection, dials: false };
        if self.programs[to].is_none() {
            self.ledger.disturb(there);
        }
        let endpoint = self.open(Place::Msg { host, connection, dials: true }, Some(there));
        endpoint.connect(&self.hosts[to].address(MSG_PORT), &connection.to_le_bytes()).unwrap();
    }

    pub fn read_events(&mut self, host: usize) {
        while let Some(event) = self.program(host).events.read() {
            note!(self, "host {host}: {event:?}");
            let (endpoint, connects, fault) = match event {
                Event::ConnectionRequest(request) => {
                    let connection = usize::from_le_bytes(request.data[..].try_into().unwrap());
                    let Life { place, partner, .. } = self.ledger.lives[connection];
                    self.open(partner.unwrap(), Some(place)).accept(request, b"yes").unwrap();
                    continue;
                }
                Event::Connected { endpoint, .. } => (endpoint, true, None),
                Event::Failed { endpoint, fault, .. } => (endpoint, false, Some(fault)),
                Event::Shutdown { endpoint, fault, .. } => (endpoint, false, fault),
                _ => panic!("an event that nobody wrote: {event:?}"),
            };
            let index = self.program(host).lives[&endpoint];
            let life = &self.ledger.lives[index];
            let after_connected = matches!(event, Event::Shutdown { .. });
            assert!(
                life.connected == after_connected && !life.disconnected,
                "{event:?} is out of turn for {life:?}"
            );
            let excused = life.ended || self.ledger.is_cut_off(index, life.partner.unwrap());
            assert!(connects || excused, "{life:?} ended with no fault: {fault:?}");
            let life = &mut self.ledger.lives[index];
            life.connected = life.connected || connects;
            life.disconnected = !connects;
        }
    }

    pub fn open_window(&mut self, host: usize) {
        let mut config = WindowConfig::new(Access::READ | Access::WRITE | Access::WORD_ATOMIC);
        config.engine_served = self.rng.u8(..3) == 0;
        let (index, mut memory) = (self.windows.len(), vec![0; WINDOW]);
        memory[CONSTANT..][..LONGEST].copy_from_slice(payload(index, LONGEST));
        let window = self.program(host).domain.window(memory.into(), &config).unwrap();
        let descriptor = window.descriptor();
        self.program(host).window = index;
        self.windows.push(Exposed {
            window: Some(window),
            descriptor,
            used: CONSTANT + LONGEST,
            fetched: Vec::new(),
        });
    }

    pub fn close_window(&mut self, index: usize) {
        note!(self, "window {index} closes");
        // A device that refuses an operation breaks its link, also one to a program that has restarted since.
        for op in &self.ledger.ops[self.ledger.start..] {
            if let Kind::Write { window, .. } | Kind::Read { window, .. } | Kind::Add { window } = op.kind
                && window == index
                && op.outcome.is_none()
                && self.windows[index].descriptor.is_one_sided()
            {
                let (one, other) = (self.ledger.lives[op.life].place.host(), op.to.unwrap().host());
                self.ledger.severed.insert([one.min(other), one.max(other)]);
                self.ledger.any_fault = true;
            }
        }
        let memory = self.windows[index].window.take().unwrap().close().unwrap();
        let bytes = memory.as_slice().unwrap();
        assert!(&bytes[CONSTANT..][..LONGEST] == payload(index, LONGEST), "wrong bytes in window {index}");
        let sum = u64::from_le_bytes(*bytes.first_chunk().unwrap());
        let additions =
            self.ledger.ops.iter().filter(|op| matches!(op.kind, Kind::Add { window } if window == index));
        let possible = additions.clone().filter(|op| op.cancelled.is_none()).count() as u64;
        let certain = additions.filter(|op| op.succeeded()).count() as u64;
        assert!(
            (certain..=possible).contains(&sum),
            "window {index} counts {sum} of {certain} to {possible} additions"
        );
    }
}
