//! The traits, passed through to a real provider with at most one defect.

use std::any::Any;
use std::os::fd::BorrowedFd;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use ferrofab::settings::Setting;
use ferrofab::*;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Defect {
    None,
    /// An endpoint's third send completes, and never arrives.
    Drops,
    /// Its third send arrives twice.
    Duplicates,
    /// Its third send lets the fourth go first.
    Reorders,
    /// One bit of each long message, read and write is wrong.
    Corrupts,
    /// Sends complete when their buffer is free, whatever level was asked for.
    CompletesEarly,
    /// Queues round their timeouts down to whole milliseconds.
    RoundsTimeouts,
    IgnoresSignals,
    /// Queues poll where they should sleep.
    Spins,
    /// Queues claim to be armed, and are not.
    NeverArms,
    /// Address vectors remove nothing.
    KeepsPeers,
    /// A directed receive takes any sender's message.
    IgnoresSources,
    /// A cancel ends every receive with its context.
    CancelsAll,
}

/// `inner` is what the real provider made.
pub struct Wrapped<T: ?Sized> {
    inner: Arc<T>,
    state: Arc<State>,
}

type HeldSend = (Arc<dyn Endpoint>, Memory, SendOptions);

/// What the handles of one domain share.
struct State {
    defect: Defect,
    overtaken: Mutex<Option<HeldSend>>,
}

impl State {
    fn release_overtaken(&self) {
        let mut overtaken = self.overtaken.lock().unwrap();
        if let Some((endpoint, memory, options)) = overtaken.take()
            && let Err(refused) = endpoint.send(memory, &options)
        {
            *overtaken = Some((endpoint, refused.memory, options));
        }
    }
}

impl<T: ?Sized> Wrapped<T> {
    pub fn new(inner: Arc<T>, defect: Defect) -> Self {
        Self { inner, state: Arc::new(State { defect, overtaken: Mutex::default() }) }
    }

    fn wrap<U: ?Sized>(&self, inner: Arc<U>) -> Arc<Wrapped<U>> {
        Arc::new(Wrapped { inner, state: Arc::clone(&self.state) })
    }

    fn has(&self, defect: Defect) -> bool {
        self.state.defect == defect
    }

    fn wait_with<R>(
        &self,
        timeout: Option<Duration>,
        mut wait: impl FnMut(Option<Duration>) -> Result<Option<R>>,
    ) -> Result<Option<R>> {
        match self.state.defect {
            Defect::RoundsTimeouts => {
                wait(timeout.map(|time| Duration::from_millis(time.as_millis() as u64)))
            }
            Defect::Spins => {
                // Bounded, so that the thread of a case that has failed does not spin on. It never yields,
                // since under load it would then get too little time to be seen spinning.
                let (start, most) = (Instant::now(), timeout.unwrap_or(Duration::from_secs(10)));
                loop {
                    let found = wait(Some(Duration::ZERO))?;
                    if found.is_some() || start.elapsed() >= most {
                        return Ok(found);
                    }
                }
            }
            _ => wait(timeout),
        }
    }
}

/// The real provider knows only its own handles.
fn inner<T: ?Sized + 'static>(handle: &dyn Any) -> Arc<T> {
    Arc::clone(&handle.downcast_ref::<Wrapped<T>>().expect("a handle that was wrapped here").inner)
}

macro_rules! forward {
    ($($name:ident($($arg:ident: $ty:ty),*) $(-> $result:ty)?;)*) => {$(
        fn $name(&self $(, $arg: $ty)*) $(-> $result)? {
            self.inner.$name($($arg),*)
        }
    )*};
}

impl Provider for Wrapped<dyn Provider> {
    forward! {
        name() -> &str;
        settings() -> Vec<&'static Setting>;
    }

    fn discover(&self, hints: &Hints) -> Result<Vec<Info>> {
        let defect = self.state.defect;
        let offer = |real: Info| {
            let opened = real.clone();
            let mut info = Info::new(&real.provider, &real.device, real.address, move |_| {
                Ok(Arc::new(Wrapped::new(opened.open()?, defect)))
            });
            info.fabric = real.fabric;
            info.endpoint_types = real.endpoint_types;
            info.capabilities = real.capabilities;
            info.attributes = real.attributes;
            info
        };
        Ok(self.inner.discover(hints)?.into_iter().map(offer).collect())
    }
}

impl Fabric for Wrapped<dyn Fabric> {
    forward! {
        info() -> &Info;
        trusted() -> Option<&dyn TrustedFabric>;
    }

    fn domain_with(&self, config: &DomainConfig) -> Result<Arc<dyn Domain>> {
        Ok(Arc::new(Wrapped::new(self.inner.domain_with(config)?, self.state.defect)))
    }

    fn event_queue(&self) -> Result<Arc<dyn EventQueue>> {
        Ok(self.wrap(self.inner.event_queue()?))
    }

    fn listen(
        &self,
        address: Option<&Address>,
        events: &Arc<dyn EventQueue>,
    ) -> Result<Arc<dyn PassiveEndpoint>> {
        self.inner.listen(address, &inner(&**events))
    }
}

impl Domain for Wrapped<dyn Domain> {
    forward! {
        info() -> &Info;
        counter() -> Result<Arc<dyn Counter>>;
        shared_transmit_context(depth: usize) -> Result<Arc<dyn SharedTransmitContext>>;
        window(memory: Memory, config: &WindowConfig) -> Result<Arc<dyn Window>, Refused>;
        atomic_limit(op: AtomicOp, datatype: Datatype) -> Option<usize>;
        progress();
        statistics() -> Statistics;
    }

    fn completion_queue(&self) -> Result<Arc<dyn CompletionQueue>> {
        Ok(self.wrap(self.inner.completion_queue()?))
    }

    fn address_vector(&self) -> Result<Arc<dyn AddressVector>> {
        Ok(self.wrap(self.inner.address_vector()?))
    }

    fn endpoint(&self, config: &EndpointConfig) -> Result<Arc<dyn Endpoint>> {
        let mut real = config.clone();
        real.transmit_queue = inner(&*config.transmit_queue);
        real.receive_queue = inner(&*config.receive_queue);
        real.address_vector = config.address_vector.as_deref().map(|peers| inner(peers));
        real.event_queue = config.event_queue.as_deref().map(|events| inner(events));
        real.peer_events = config.peer_events.as_deref().map(|events| inner(events));
        Ok(Arc::new(Sender {
            inner: self.inner.endpoint(&real)?,
            state: Arc::clone(&self.state),
            sends: 0.into(),
        }))
    }

    fn shared_receive_context(
        &self,
        unmatched: &Arc<dyn CompletionQueue>,
    ) -> Result<Arc<dyn SharedReceiveContext>> {
        self.inner.shared_receive_context(&inner(&**unmatched))
    }

    unsafe fn register(&self, ptr: *mut u8, len: usize) -> Result<Registration> {
        // SAFETY: the caller's promise.
        unsafe { self.inner.register(ptr, len) }
    }
}

impl AddressVector for Wrapped<dyn AddressVector> {
    forward! {
        insert(address: &Address) -> Result<Peer>;
        resolve(name: &str) -> Result<Peer>;
        lookup(peer: Peer) -> Result<Address>;
    }

    fn remove(&self, peer: Peer) -> Result<()> {
        if self.has(Defect::KeepsPeers) { self.lookup(peer).map(drop) } else { self.inner.remove(peer) }
    }
}

impl<T: Waitable + ?Sized> Waitable for Wrapped<T> {
    forward! { descriptor() -> Result<BorrowedFd<'_>>; }

    fn signal(&self) {
        if !self.has(Defect::IgnoresSignals) {
            self.inner.signal();
        }
    }

    fn arm(&self) -> Result<bool> {
        if self.has(Defect::NeverArms) { Ok(true) } else { self.inner.arm() }
    }
}

impl EventQueue for Wrapped<dyn EventQueue> {
    forward! {
        read() -> Option<Event>;
        write(context: u64, data: &[u8]);
    }

    fn wait(&self, timeout: Option<Duration>) -> Result<Option<Event>> {
        self.wait_with(timeout, |timeout| self.inner.wait(timeout))
    }
}

fn corrupt(memory: Memory) -> Memory {
    let mut buffer = memory.into_buffer().unwrap();
    buffer[4096] ^= 1;
    buffer.into()
}

impl Wrapped<dyn CompletionQueue> {
    fn hand_over(&self, into: &mut [Completion], count: usize) -> usize {
        let long = |done: &&mut Completion| {
            matches!(done.operation, Operation::Recv | Operation::Read) && done.bytes().len() > 4096
        };
        for done in into.iter_mut().rev().take(count).filter(long).filter(|_| self.has(Defect::Corrupts)) {
            done.memory = corrupt(std::mem::take(&mut done.memory));
        }
        count
    }
}

impl CompletionQueue for Wrapped<dyn CompletionQueue> {
    fn read(&self, into: &mut Vec<Completion>, max: usize) -> usize {
        self.state.release_overtaken();
        let count = self.inner.read(into, max);
        self.hand_over(into, count)
    }

    fn wait(&self, into: &mut Vec<Completion>, max: usize, timeout: Option<Duration>) -> Result<usize> {
        self.state.release_overtaken();
        let wait = |timeout| Ok(Some(self.inner.wait(into, max, timeout)?).filter(|count| *count > 0));
        let count = self.wait_with(timeout, wait)?.unwrap_or(0);
        Ok(self.hand_over(into, count))
    }
}

struct Sender {
    inner: Arc<dyn Endpoint>,
    state: Arc<State>,
    /// The sends that were accepted.
    sends: AtomicU64,
}

impl Endpoint for Sender {
    forward! {
        id() -> EndpointId;
        address() -> Result<Address>;
        inject(bytes: &[u8], options: &SendOptions) -> Result<(), Fault>;
        peek(options: &RecvOptions, action: Peek) -> Result<Option<Envelope>, Fault>;
        discard(claim: Claim) -> Result<(), Fault>;
        read(memory: Memory, len: usize, options: &RmaOptions) -> Result<(), Refused>;
        inject_write(bytes: &[u8], options: &RmaOptions) -> Result<(), Fault>;
        atomic(atomic: &Atomic<'_>, options: &RmaOptions) -> Result<(), Fault>;
        fetch_atomic(atomic: &Atomic<'_>, result: Memory, options: &RmaOptions) -> Result<(), Refused>;
        flush();
        connect(address: &Address, data: &[u8]) -> Result<()>;
        accept(request: ConnectionRequest, data: &[u8]) -> Result<()>;
        shutdown() -> Result<()>;
        peer_address() -> Result<Address>;
        path(peer: Option<Peer>) -> Option<&'static str>;
        abort(peer: Option<Peer>) -> Result<(), Fault>;
        close() -> Result<()>;
        try_close() -> std::task::Poll<Result<()>>;
    }

    fn recv(&self, memory: Memory, options: &RecvOptions) -> Result<(), Refused> {
        let source = options.peer.filter(|_| self.state.defect != Defect::IgnoresSources);
        self.inner.recv(memory, &options.peer(source))
    }

    fn cancel(&self, context: u64) -> bool {
        let found = self.inner.cancel(context);
        while self.state.defect == Defect::CancelsAll && self.inner.cancel(context) {}
        found
    }

    fn write(&self, memory: Memory, options: &RmaOptions) -> Result<(), Refused> {
        let spoilt = self.state.defect == Defect::Corrupts && memory.len() > 4096;
        self.inner.write(if spoilt { corrupt(memory) } else { memory }, options)
    }

    fn send(&self, memory: Memory, options: &SendOptions) -> Result<(), Refused> {
        const TAG_THAT_NOBODY_WANTS: u64 = 0xdead_0000_dead;
        let third = self.sends.load(Relaxed) == 2;
        match self.state.defect {
            Defect::Drops if third => self.inner.send(memory, &options.tag(TAG_THAT_NOBODY_WANTS))?,
            Defect::Duplicates if third => {
                let twin = SharedBuffer::from(memory.as_slice().unwrap_or_default().to_vec());
                self.inner.send(memory, options)?;
                self.inner.send(twin.into(), &options.silent()).expect("room for a twin");
            }
            Defect::Reorders if third => {
                *self.state.overtaken.lock().unwrap() = Some((Arc::clone(&self.inner), memory, *options));
            }
            Defect::CompletesEarly => self.inner.send(memory, &options.level(CompletionLevel::Reusable))?,
            _ => {
                self.inner.send(memory, options)?;
                self.state.release_overtaken();
            }
        }
        self.sends.fetch_add(1, Relaxed);
        Ok(())
    }
}
