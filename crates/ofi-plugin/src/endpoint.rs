//! `fid_ep`: gathering bindings until `fi_enable` opens the library's endpoint, options, and closing.
//!
//! The tables that endpoints and shared contexts show to C are here too. `FI_ALIAS` has an endpoint make another, so they
//! cannot be above it, though the calls that they name take an [`Endpoint`].

use std::ffi::{c_int, c_void};
use std::net::SocketAddr;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::AcqRel, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};

use ferrofab::{Address, CompletionQueue, ConnectionRequest, Counted, EndpointConfig, Peer};
use ferrofab_ofi_sys::*;

use crate::abi::*;
use crate::av::Vector;
use crate::cm::{self, Passive};
use crate::collective::{self, Companion};
use crate::counter::Counter;
use crate::cq::{Queue, Reports};
use crate::domain::Domain;
use crate::eq::Events;
use crate::errors::{BAD_FLAGS, BAD_STATE, Errno, INVALID, Outcome, UNSUPPORTED, say};
use crate::info::Description;
use crate::receive::{self, Receiver};
use crate::receiving::Receiving;
use crate::request::Request;
use crate::shared::{SharedReceive, SharedTransmit};
use crate::{atomic, rma, scalable, send};

#[derive(Default)]
struct Setup {
    address: Option<SocketAddr>,
    /// The request that it will accept.
    request: Option<(u64, u64)>,
    transmit: Reports,
    receive: Reports,
    vector: Option<Arc<Vector>>,
    events: Option<Arc<Events>>,
    counters: Vec<(Counted, Arc<Counter>)>,
    shared_transmit: Option<Arc<SharedTransmit>>,
    shared_receive: Option<Arc<SharedReceive>>,
}

/// What an enabled endpoint posts with.
#[derive(Clone)]
pub(crate) struct Live {
    pub(crate) inner: Arc<dyn ferrofab::Endpoint>,
    pub(crate) transmit: Reports,
    pub(crate) receive: Reports,
    /// A MSG endpoint has none.
    vector: Option<Arc<Vector>>,
    /// Whether the source of a receive counts.
    directed: bool,
    /// The flags that ask for more than a free buffer. A datagram has been transmitted once it has left.
    pub(crate) surer: u64,
    /// Only with `FI_COLLECTIVE`.
    pub(crate) companion: Option<Arc<Companion>>,
}

impl Live {
    #[inline(always)]
    pub(crate) fn peer(&self, address: fi_addr_t) -> Option<Peer> {
        self.vector.as_ref().map(|vector| vector.peer(address))
    }

    #[inline(always)]
    pub(crate) fn source(&self, address: fi_addr_t) -> Option<Peer> {
        if self.directed && address != FI_ADDR_UNSPEC { self.peer(address) } else { None }
    }
}

#[repr(C)]
pub(crate) struct Endpoint {
    head: Head<fid_ep>,
    live: OnceLock<Live>,
    /// The flags of the calls that take none.
    transmit_flags: AtomicU64,
    pub(crate) receiving: Receiving,
    kind: fi_ep_type,
    /// The endpoint that an alias or a context is another handle of.
    parent: Option<Arc<Endpoint>>,
    /// How many of its handles are open. A lane has none of its own.
    pub(crate) handles: AtomicUsize,
    caps: u64,
    pub(crate) destination: Option<SocketAddr>,
    setup: Mutex<Setup>,
    pub(crate) domain: Arc<Domain>,
}

/// The head of an endpoint or of a shared receive context.
pub(crate) fn head(fid: fid) -> Head<fid_ep> {
    Head::new(fid_ep {
        fid,
        ops: table(&OPS),
        cm: table(&cm::OPS),
        msg: table(&MESSAGE_OPS),
        tagged: table(&TAGGED_OPS),
        rma: table(&rma::OPS),
        atomic: table(&atomic::OPS),
        collective: table(&collective::OPS),
    })
}

const COUNTED: [(u64, Counted); 6] = [
    (FI_SEND, Counted::SEND),
    (FI_RECV, Counted::RECV),
    (FI_READ, Counted::READ),
    (FI_WRITE, Counted::WRITE),
    (FI_REMOTE_READ, Counted::REMOTE_READ),
    (FI_REMOTE_WRITE, Counted::REMOTE_WRITE),
];

fn bind_once<T>(slot: &mut Option<T>, value: T) -> Outcome {
    slot.is_none().then(|| *slot = Some(value)).ok_or(INVALID)
}

// SAFETY: it starts with its head.
unsafe impl Object for Endpoint {
    const CLASS: usize = FI_CLASS_EP;

    fn close(&self) -> Outcome {
        if let Some(parent) = &self.parent {
            return if parent.handles.fetch_sub(1, AcqRel) == 1 { parent.close() } else { Ok(()) };
        }
        // Dropping a request rejects it.
        drop(self.take_request());
        let Some(live) = self.live.get() else { return Ok(()) };
        if let Some(events) = &locked(&self.setup).events {
            events.dismiss(live.inner.id());
        }
        let queues: Vec<&Queue> =
            [&live.transmit, &live.receive].iter().filter_map(|each| each.queue.as_deref()).collect();
        let closed = Queue::discarding(&queues, live.inner.id(), || live.inner.close());
        closed.and(live.companion.as_ref().map_or(Ok(()), |companion| companion.inner.close())).map_err(
            |lost| {
                // Few programs look at what `fi_close` returns.
                say(&lost);
                lost.kind().into()
            },
        )
    }

    fn bind(&self, other: Fid, flags: u64) -> Outcome {
        if let Some(parent) = &self.parent {
            return parent.bind(other, flags);
        }
        let setup = &mut *self.setting_up()?;
        if let Some(queue) = other.share::<Queue>() {
            if flags & (FI_TRANSMIT | FI_RECV) == 0
                || flags & !(FI_TRANSMIT | FI_RECV | FI_SELECTIVE_COMPLETION) != 0
            {
                return Err(BAD_FLAGS);
            }
            for (way, reports) in [(FI_TRANSMIT, &mut setup.transmit), (FI_RECV, &mut setup.receive)] {
                if flags & way != 0 {
                    bind_once(&mut reports.queue, Arc::clone(&queue))?;
                    reports.always = flags & FI_SELECTIVE_COMPLETION == 0;
                }
            }
            Ok(())
        } else if let Some(counter) = other.share() {
            let counted = COUNTED.iter().filter(|(flag, _)| flags & flag != 0).map(|pair| pair.1).collect();
            setup.counters.push((counted, counter));
            Ok(())
        } else if let Some(vector) = other.share() {
            bind_once(&mut setup.vector, vector)
        } else if let Some(events) = other.share() {
            bind_once(&mut setup.events, events)
        } else if let Some(context) = other.share() {
            bind_once(&mut setup.shared_transmit, context)
        } else {
            bind_once(&mut setup.shared_receive, other.share().ok_or(INVALID)?)
        }
    }

    unsafe fn control(&self, command: c_int, argument: *mut c_void) -> Outcome {
        match command {
            // A context starts with its scalable endpoint.
            FI_ENABLE if self.parent.is_some() => Ok(()),
            FI_ENABLE => self.enable().map(drop),
            FI_GETOPSFLAG | FI_SETOPSFLAG => {
                // SAFETY: both commands take a word of flags.
                match unsafe { argument.cast::<u64>().as_mut() }.ok_or(INVALID)? {
                    flags if command == FI_SETOPSFLAG => self.set_flags(*flags),
                    flags => self.flags_of(*flags).map(|(kept, _)| *flags = kept.load(Relaxed)),
                }
            }
            // SAFETY: this takes an `fi_alias`, and only an endpoint that C holds is asked.
            FI_ALIAS => unsafe {
                let Alias { out, flags } = *given(argument.cast())?;
                let alias = Self::share(pointer(number(self.head.fid().cast())))?
                    .another_handle((*self.head.fid()).context);
                alias.set_flags(flags)?;
                alias.give(out).map(drop)
            },
            _ => Err(UNSUPPORTED),
        }
    }
}

/// `fi_alias`.
#[derive(Clone, Copy)]
#[repr(C)]
struct Alias {
    out: *mut *mut fid,
    flags: u64,
}

impl Endpoint {
    #[inline(always)]
    pub(crate) fn live(&self) -> Outcome<&Live> {
        self.live.get().map_or_else(|| self.adopt(), Ok)
    }

    #[cold]
    fn adopt(&self) -> Outcome<&Live> {
        let live = self.parent.as_ref().ok_or(BAD_STATE)?.live()?;
        Ok(self.live.get_or_init(|| live.clone()))
    }

    pub(crate) fn new(domain: &Arc<Domain>, info: &Description, context: *mut c_void) -> Self {
        let request = Request::identify(info.handle);
        Self {
            head: head(Self::fid(context)),
            live: OnceLock::new(),
            transmit_flags: info.tx.op_flags.into(),
            receiving: Receiving::new(info.rx.op_flags),
            kind: info.carried_as(),
            parent: None,
            handles: 1.into(),
            caps: info.caps | info.rx.caps,
            destination: info.destination,
            setup: Mutex::new(Setup { address: info.source, request, ..Setup::default() }),
            domain: Arc::clone(domain),
        }
    }

    /// A handle with flags of its own.
    pub(crate) fn another_handle(self: &Arc<Self>, context: *mut c_void) -> Self {
        self.handles.fetch_add(1, Relaxed);
        Self {
            transmit_flags: self.flags().into(),
            receiving: Receiving::new(self.receiving.flags.load(Relaxed)),
            parent: Some(Arc::clone(self)),
            ..Self::new(&self.domain, &Description::default(), context)
        }
    }

    /// The flags of the direction that `flags` names, and which of them it may have.
    fn flags_of(&self, flags: u64) -> Outcome<(&AtomicU64, u64)> {
        match flags & (FI_TRANSMIT | FI_RECV) {
            FI_TRANSMIT => Ok((&self.transmit_flags, send::FLAGS)),
            FI_RECV => Ok((&self.receiving.flags, receive::DEFAULT_FLAGS)),
            _ => Err(INVALID),
        }
    }

    pub(crate) fn set_flags(&self, flags: u64) -> Outcome {
        let ((kept, allowed), new) = (self.flags_of(flags)?, flags & !(FI_TRANSMIT | FI_RECV));
        (new & !allowed == 0).then(|| kept.store(new, Relaxed)).ok_or(BAD_FLAGS)
    }

    #[inline(always)]
    pub(crate) fn flags(&self) -> u64 {
        self.transmit_flags.load(Relaxed)
    }

    fn setting_up(&self) -> Outcome<MutexGuard<'_, Setup>> {
        Some(locked(&self.setup)).filter(|_| self.live.get().is_none()).ok_or(BAD_STATE)
    }

    pub(crate) fn set_address(&self, address: SocketAddr) -> Outcome {
        self.setting_up().map(|mut setup| setup.address = Some(address))
    }

    pub(crate) fn address(&self) -> Outcome<SocketAddr> {
        let bound = self.live().ok().and_then(|live| live.inner.address().ok()?.socket());
        let chosen =
            || locked(&self.setup).address.filter(|address| self.kind == FI_EP_MSG || address.port() != 0);
        bound.or_else(chosen).ok_or(BAD_STATE)
    }

    pub(crate) fn take_request(&self) -> Outcome<ConnectionRequest> {
        Request::take_identified(locked(&self.setup).request.take().ok_or(BAD_STATE)?)
    }

    pub(crate) fn enable(&self) -> Outcome<&Live> {
        let Ok(setup) = self.setting_up() else { return self.live() };
        let address = setup.address.filter(|_| setup.request.is_none());
        let live = match self.caps & FI_COLLECTIVE {
            0 => self.open(&setup, address.map(Address::from)),
            _ => self.open_with_companion(&setup, address),
        }?;
        Ok(self.live.get_or_init(|| live))
    }

    fn open_with_companion(&self, setup: &Setup, address: Option<SocketAddr>) -> Outcome<Live> {
        let driver =
            self.domain.collectives.as_ref().filter(|_| self.kind == FI_EP_RDM).ok_or(UNSUPPORTED)?;
        let wanted = address.or(self.domain.inner.info().address.socket()).ok_or(INVALID)?;
        let (live, inner) = driver.open_beside(wanted, |address| self.open(setup, Some(address)))?;
        let counter = setup.counters.iter().find(|(counted, _)| counted.contains(Counted::SEND));
        let companion = Companion {
            inner,
            owner: live.inner.id(),
            queue: setup.transmit.queue.clone(),
            counter: counter.map(|(_, counter)| Arc::clone(&counter.inner)),
            events: setup.events.clone(),
        };
        Ok(Live { companion: Some(Arc::new(companion)), ..live })
    }

    /// Opens a scalable endpoint's lane, which may yet be dropped. [`start`](Self::start) follows.
    pub(crate) fn open_at(&self, address: &Address) -> Outcome<(Address, Live)> {
        let live = self.open(&*self.setting_up()?, Some(address.clone()))?;
        Ok((live.inner.address()?, live))
    }

    pub(crate) fn start(&self, live: Live) {
        self.live.get_or_init(|| live);
    }

    fn open(&self, setup: &Setup, address: Option<Address>) -> Outcome<Live> {
        let (domain, connected) = (&self.domain.inner, self.kind == FI_EP_MSG);
        // A direction without a queue is silent, and only its failures come to the one made here.
        let queue = |reports: &Reports| match &reports.queue {
            Some(queue) => Ok(Arc::clone(&queue.inner) as Arc<dyn CompletionQueue>),
            None => domain.completion_queue(),
        };
        let (transmit, receive) = (queue(&setup.transmit)?, queue(&setup.receive)?);
        let events = setup.events.as_ref().filter(|_| connected || self.domain.reports_peers);
        let vector = match setup.vector.as_ref().filter(|_| !connected) {
            Some(vector) if self.caps & FI_NAMED_RX_CTX != 0 => Some(vector.of_contexts()?),
            other => other.cloned(),
        };
        let mut config = match (events, &vector) {
            (Some(events), _) if connected => EndpointConfig::msg(&events.inner, &transmit),
            (_, Some(vector)) if self.kind == FI_EP_DGRAM => EndpointConfig::dgram(&vector.inner, &transmit),
            (_, Some(vector)) => EndpointConfig::rdm(&vector.inner, &transmit),
            _ => return Err(Errno(if connected { FI_ENOEQ } else { FI_ENOAV })),
        };
        if !connected {
            config.keeps_receives = true;
            config.peer_events =
                events.filter(|_| self.kind != FI_EP_DGRAM).map(|events| Arc::clone(&events.inner));
        }
        let directed = self.caps & FI_DIRECTED_RECV != 0;
        config.address = address;
        config.counters =
            setup.counters.iter().map(|(counted, each)| (*counted, Arc::clone(&each.inner))).collect();
        config.shared_transmit = setup.shared_transmit.as_ref().map(|context| Arc::clone(&context.inner));
        let open = |shared_receive| {
            config.shared_receive = shared_receive;
            let open = || {
                let inner = domain.endpoint(&config.receive_queue(&receive))?;
                if let Some(queue) = setup.receive.queue.as_ref().filter(|_| self.caps & FI_SOURCE_ERR != 0) {
                    queue.report_unknown_senders(inner.id());
                }
                Ok((inner.id(), inner))
            };
            match events {
                Some(events) => events.admit((&self.head, None), open),
                None => Ok(open()?.1),
            }
        };
        let inner = match &setup.shared_receive {
            Some(context) => {
                context.attach(&setup.receive, &receive, vector.clone().filter(|_| directed), open)?
            }
            None => open(None)?,
        };
        vector.iter().for_each(|vector| vector.serve(&inner));
        let (transmit, receive) = (setup.transmit.clone(), setup.receive.clone());
        let transmitted = if self.kind == FI_EP_DGRAM { 0 } else { FI_TRANSMIT_COMPLETE };
        let surer = transmitted | FI_DELIVERY_COMPLETE | FI_MATCH_COMPLETE;
        Ok(Live { inner, transmit, receive, vector, directed, surer, companion: None })
    }
}

pub(crate) static OPS: fi_ops_ep = fi_ops_ep {
    size: size_of::<fi_ops_ep>(),
    cancel: Some(receive::cancel),
    getopt: Some(getopt),
    setopt: Some(setopt),
    tx_ctx: Some(scalable::transmit_context),
    rx_ctx: Some(scalable::receive_context),
    rx_size_left: Some(no1),
    tx_size_left: Some(no1),
};

static MESSAGE_OPS: fi_ops_msg = fi_ops_msg {
    size: size_of::<fi_ops_msg>(),
    recv: Some(receive::recv),
    recvv: Some(receive::recvv),
    recvmsg: Some(receive::recvmsg),
    send: Some(send::send),
    sendv: Some(send::sendv),
    sendmsg: Some(send::sendmsg),
    inject: Some(send::inject),
    senddata: Some(send::senddata),
    injectdata: Some(send::injectdata),
};

static TAGGED_OPS: fi_ops_tagged = fi_ops_tagged {
    size: size_of::<fi_ops_tagged>(),
    recv: Some(receive::trecv),
    recvv: Some(receive::trecvv),
    recvmsg: Some(receive::trecvmsg),
    send: Some(send::tsend),
    sendv: Some(send::tsendv),
    sendmsg: Some(send::tsendmsg),
    inject: Some(send::tinject),
    senddata: Some(send::tsenddata),
    injectdata: Some(send::tinjectdata),
};

const NO_OPTION: Errno = Errno(libc::ENOPROTOOPT);

/// The value of an option that reports one of the provider's limits.
fn limit(handle: Fid, name: c_int) -> Outcome<usize> {
    let fabric = handle.get::<Endpoint>().map(|endpoint| &endpoint.domain.fabric);
    let limits = &fabric
        .or(handle.get::<Passive>().map(|passive| &passive.fabric))
        .ok_or(NO_OPTION)?
        .inner
        .info()
        .attributes;
    let is_dgram = handle.get::<Endpoint>().is_some_and(|endpoint| endpoint.kind == FI_EP_DGRAM);
    let longest = if is_dgram { limits.max_datagram } else { limits.max_message };
    match name {
        FI_OPT_CM_DATA_SIZE => Ok(limits.max_private_data),
        FI_OPT_MAX_MSG_SIZE..=FI_OPT_MAX_RMA_SIZE => Ok(longest),
        FI_OPT_MAX_ATOMIC_SIZE | FI_OPT_INJECT_ATOMIC_SIZE => Ok(limits.max_atomic),
        FI_OPT_INJECT_MSG_SIZE..FI_OPT_INJECT_ATOMIC_SIZE => Ok(limits.max_inject.min(longest)),
        _ => Err(NO_OPTION),
    }
}

entry! {
    pub(crate) fn open(
        domain: *mut fid_domain, info: *mut fi_info, out: *mut *mut fid_ep, context: *mut c_void,
    ) -> c_int {
        let (domain, info) = (Domain::share(domain)?, Description::read(info)?);
        if ![FI_EP_MSG, FI_EP_RDM, FI_EP_DGRAM].contains(&info.ep.type_) {
            return Err(UNSUPPORTED);
        }
        Endpoint::new(&domain, &info, context).give(out)
    }

    pub(crate) fn open_shared_transmit(
        domain: *mut fid_domain, attr: *mut fi_tx_attr, out: *mut *mut fid_stx, context: *mut c_void,
    ) -> c_int {
        let domain = Domain::share(domain)?;
        let depth = attr.as_ref().map(|attr| attr.size).filter(|size| *size > 0);
        let head = Head::new(fid_stx { fid: SharedTransmit::fid(context), ops: table(&OPS) });
        SharedTransmit::open(head, domain, depth)?.give(out)
    }

    pub(crate) fn open_shared_receive(
        domain: *mut fid_domain, attr: *mut fi_rx_attr, out: *mut *mut fid_ep, context: *mut c_void,
    ) -> c_int {
        let flags = attr.as_ref().map_or(0, |attr| attr.op_flags);
        SharedReceive::new(head(SharedReceive::fid(context)), Domain::share(domain)?, flags).give(out)
    }

    fn getopt(handle: *mut fid, level: c_int, name: c_int, out: *mut c_void, len: *mut usize) -> c_int {
        let value = match (level, name) {
            (FI_OPT_ENDPOINT, FI_OPT_MIN_MULTI_RECV) => Receiver::at(handle)?.receiving().min_free.load(Relaxed),
            (FI_OPT_ENDPOINT, _) => limit(Fid::new(handle), name)?,
            _ => return Err(NO_OPTION),
        };
        put_bytes(&value.to_ne_bytes(), out, len).map(|()| 0)
    }

    fn setopt(handle: *mut fid, level: c_int, name: c_int, value: *const c_void, len: usize) -> c_int {
        let size = || Ok::<_, Errno>(usize::from_ne_bytes(array(value.cast::<u8>(), len)?.try_into().or(Err(INVALID))?));
        match (level, name) {
            (FI_OPT_ENDPOINT, FI_OPT_MIN_MULTI_RECV) => Receiver::at(handle)?.receiving().min_free.store(size()?, Relaxed),
            // ferrofab never calls CUDA, so it keeps a ban on it, and has no use for leave.
            (FI_OPT_ENDPOINT, FI_OPT_CUDA_API_PERMITTED) => {}
            // A program may promise to use less than a limit.
            (FI_OPT_ENDPOINT, _) => (limit(Fid::new(handle), name)? >= size()?).then_some(()).ok_or(INVALID)?,
            _ => return Err(NO_OPTION),
        }
        Ok(0)
    }
}
