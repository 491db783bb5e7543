//! An engine on a tap, and the account of its operations.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex, MutexGuard};

use ferrofab_core::settings::Settings;
use ferrofab_core::{
    Address, AddressVector, CompletionQueue, Domain, Endpoint, EndpointConfig, EndpointType, Event,
    EventQueue, Operation, PassiveEndpoint, Peek, Peer, RecvOptions, Refused,
};
use ferrofab_engine::{DATAGRAM_HEADER, Medium, Profile, Rail, offer_with_rails};

use super::Reached;
use super::tap::{Tap, Wire};

pub const EAGER_LIMIT: usize = 64;

pub fn name(dials: bool) -> Address {
    Address::opaque(if dials { b"dialler" } else { b"listener" }).unwrap()
}

pub struct Side {
    pub domain: Arc<dyn Domain>,
    pub endpoint: Arc<dyn Endpoint>,
    pub peer: Peer,
    vector: Arc<dyn AddressVector>,
    queue: Arc<dyn CompletionQueue>,
    events: Arc<dyn EventQueue>,
    _listener: Option<Arc<dyn PassiveEndpoint>>,
    wire: Arc<Mutex<Wire>>,
    rail: Arc<Mutex<Wire>>,
    /// Whether it may post yet. An RDM endpoint that posted before it was dialled would dial too.
    posts: bool,
    posted: u64,
    pending: BTreeSet<u64>,
    multi: BTreeSet<u64>,
    reached: Reached,
}

impl Side {
    /// Bit 0 of `mode` chooses MSG, bit 1 one-sided access, and bit 3 resumption.
    pub fn open(mode: u8, dials: bool, key: &str) -> Self {
        Self::of(if mode & 1 == 0 { EndpointType::Rdm } else { EndpointType::Msg }, mode, dials, key)
    }

    /// A side with a datagram endpoint, whose peer is the dialler.
    pub fn of_datagrams(key: &str) -> Self {
        Self::of(EndpointType::Dgram, 0, false, key)
    }

    fn of(kind: EndpointType, mode: u8, dials: bool, key: &str) -> Self {
        let mut wire = Wire::default();
        wire.room = usize::MAX;
        wire.one_sided = mode & 2 != 0;
        wire.secret = dials.into();
        let (wire, mut settings) = (Arc::new(Mutex::new(wire)), Settings::default());
        settings.set("job_key", key);
        settings.set("eager_limit", EAGER_LIMIT);
        let limits = [
            ("unexpected_bytes", 512),
            ("unexpected_messages", 4),
            ("credit_bytes", 256),
            ("credit_messages", 16),
        ];
        limits.into_iter().chain([("close_timeout", 0)]).for_each(|(name, value)| settings.set(name, value));
        settings.set("resume_timeout", if mode & 8 == 0 { "" } else { "1s" });
        settings.set("replay_buffer", 512);
        let rail = Arc::new(Mutex::new(Wire::default()));
        rail.lock().unwrap().room = usize::MAX;
        let opener = |wire: &Arc<Mutex<Wire>>| {
            let wire = Arc::clone(wire);
            move || Ok(Tap::new(&wire))
        };
        let rails = vec![Rail::new("rail", Medium::Own, &name(dials), opener(&rail))];
        let mut profile = Profile::default();
        profile.max_packet = DATAGRAM_HEADER + 200;
        let info = offer_with_rails(("tap", "tap", name(dials)), profile, &settings, rails, opener(&wire));
        let fabric = info.unwrap().open().unwrap();
        let (domain, events) = (fabric.domain().unwrap(), fabric.event_queue().unwrap());
        let (queue, vector) = (domain.completion_queue().unwrap(), domain.address_vector().unwrap());
        let msg = kind == EndpointType::Msg;
        let config = match kind {
            EndpointType::Msg => EndpointConfig::msg(&events, &queue),
            EndpointType::Rdm => EndpointConfig::rdm(&vector, &queue),
            _ => EndpointConfig::dgram(&vector, &queue),
        };
        let (endpoint, peer) = (domain.endpoint(&config).unwrap(), vector.insert(&name(!dials)).unwrap());
        let _listener = (msg && !dials).then(|| fabric.listen(None, &events).unwrap());
        let (posted, pending, multi, reached) = Default::default();
        let mut side = Self {
            domain,
            endpoint,
            peer,
            vector,
            queue,
            events,
            _listener,
            wire,
            rail,
            posts: dials || kind != EndpointType::Rdm,
            posted,
            pending,
            multi,
            reached,
        };
        if dials && msg {
            side.endpoint.connect(&name(false), b"please").unwrap();
        } else if dials {
            side.post(|endpoint, id| {
                endpoint.recv(vec![0].into(), &RecvOptions::new().tag(99).peer(peer).context(id))
            });
        }
        side
    }

    /// A side whose link is up, and whose peer has gone quiet. Bit 2 of `mode` says that it listened.
    pub fn established(mode: u8) -> Self {
        let [side, _] = Self::pair(mode & !8);
        side
    }

    /// Such a side, and its peer.
    pub fn pair(mode: u8) -> [Self; 2] {
        let [mut side, mut other] = [mode & 4 == 0, mode & 4 != 0].map(|dials| Self::open(mode, dials, ""));
        for _ in 0..3 {
            other.feed(&side.output(), 0);
            side.feed(&other.output(), 0);
        }
        assert!(side.endpoint.path(Some(side.peer)).is_some(), "the handshake did not end");
        side.posts = true;
        other.posts = true;
        [side, other]
    }

    pub fn wire(&self) -> MutexGuard<'_, Wire> {
        self.wire.lock().unwrap()
    }

    pub fn rail(&self) -> MutexGuard<'_, Wire> {
        self.rail.lock().unwrap()
    }

    /// `call` is given the context to post with.
    pub fn post(&mut self, call: impl FnOnce(&dyn Endpoint, u64) -> Result<(), Refused>) {
        self.posted += 1;
        if self.posts && call(&*self.endpoint, self.posted).is_ok() {
            self.pending.insert(self.posted);
        }
    }

    /// Looks at, claims or discards any tagged message.
    pub fn peek(&self, choice: u8) {
        let action = [Peek::Look, Peek::Claim, Peek::Discard][usize::from(choice % 3)];
        _ = self.endpoint.peek(&RecvOptions::new().tag(0).ignore(u64::MAX), action);
    }

    /// Removes the peer, which retires a quiet link, and inserts it again.
    pub fn forget_peer(&mut self) {
        let address = self.vector.lookup(self.peer).unwrap();
        self.vector.remove(self.peer).unwrap();
        self.peer = self.vector.insert(&address).unwrap();
    }

    /// Gives the engine `bytes`, in pieces of `piece` unless that is zero.
    pub fn feed(&mut self, bytes: &[u8], piece: u8) {
        let piece = if piece == 0 { usize::MAX } else { piece.into() };
        self.wire().input.extend(bytes.chunks(piece).map(Vec::from));
        self.progress();
    }

    pub fn output(&self) -> Vec<u8> {
        std::mem::take(&mut self.wire().output)
    }

    pub fn progress(&mut self) {
        while let Some(event) = self.events.read() {
            if let Event::ConnectionRequest(request) = event {
                // Only the first is accepted.
                _ = self.endpoint.accept(request, b"welcome");
            }
        }
        let mut batch = Vec::new();
        while self.queue.read(&mut batch, usize::MAX) > 0 {}
        for completion in batch {
            let (context, operation) = (completion.context, completion.operation);
            self.reached.push(
                completion
                    .status
                    .map_or_else(|fault| format!("{:?}", fault.kind()), |()| format!("{operation:?}")),
            );
            let known = match operation {
                Operation::RemoteWrite => true,
                Operation::Recv if self.multi.contains(&context) => self.pending.contains(&context),
                _ => self.pending.remove(&context),
            };
            assert!(known, "a completion too many: {completion:?}");
            assert!(completion.memory.len() <= completion.memory.capacity(), "{completion:?}");
        }
    }

    /// Says that the next post is a multi-receive buffer, which only its release ends.
    pub fn expect_pieces(&mut self) {
        self.multi.insert(self.posted + 1);
    }

    pub fn finish(mut self) -> Reached {
        // It may miss its deadline, which is zero.
        _ = self.endpoint.close();
        self.progress();
        assert!(self.pending.is_empty(), "{:?} never completed", self.pending);
        assert_eq!(self.domain.statistics().get("links_open"), Some(0));
        self.reached
    }
}
