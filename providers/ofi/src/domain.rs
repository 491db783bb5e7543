//! The domain: one lock over its endpoints, their progress, and those who sleep on them.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread::JoinHandle;
use std::time::Duration;

use ferrofab_core::{
    AddressVector, AtomicOp, CompletionQueue, Counter, Datatype, Domain, DomainConfig, Endpoint,
    EndpointConfig, Error, Info, Memory, Refused, Registration, Result, SharedReceiveContext,
    SharedTransmitContext, Statistics, Window, WindowConfig,
};
use ferrofab_os::internal::{Source, Sources, spawn_deaf};
use ferrofab_os::{Bell, Poller};
use slab::Slab;

use crate::fabric::Network;
use crate::object::{locked, unclaimed};
use crate::port::Port;
use crate::queues::{Completions, Count, Handle, Watched};
use crate::region::Registrar;
use crate::{endpoint, transmit, vector, window};

#[derive(Default)]
pub(crate) struct State {
    pub(crate) ports: Slab<Port>,
    sleepers: Vec<Arc<Bell>>,
}

pub(crate) struct Shared {
    state: Mutex<State>,
    pub(crate) network: Arc<Network>,
    pub(crate) registrar: Registrar,
    /// Holds the descriptors of every endpoint's queues.
    pub(crate) poller: Poller,
}

impl Shared {
    pub(crate) fn lock(&self) -> MutexGuard<'_, State> {
        locked(&self.state)
    }

    /// For what libfabric's descriptors may not announce, such as a post or a new queue. Sleepers look again.
    pub(crate) fn enter<R>(&self, change: impl FnOnce(&mut State) -> R) -> R {
        let mut state = self.lock();
        let result = change(&mut state);
        state.sleepers.drain(..).for_each(|bell| bell.ring());
        result
    }

    pub(crate) fn as_sources(self: &Arc<Self>) -> Sources<()> {
        [Arc::clone(self) as Arc<dyn Source<()>>].into_iter().collect()
    }
}

impl Source<()> for Shared {
    fn progress(&self) {
        self.lock().ports.iter_mut().for_each(|(_, port)| port.progress(self, false));
    }

    fn progress_fully(&self) {
        self.lock().ports.iter_mut().for_each(|(_, port)| port.progress(self, true));
    }

    fn enlist(&self, (): (), bell: &Arc<Bell>) -> Option<Duration> {
        let mut state = self.lock();
        state.sleepers.push(Arc::clone(bell));
        state.ports.iter_mut().filter_map(|(_, port)| port.prepare_to_sleep(self)).min()
    }

    fn dismiss(&self, bell: &Arc<Bell>) {
        self.lock().sleepers.retain(|each| !Arc::ptr_eq(each, bell));
    }

    fn descriptor(&self) -> BorrowedFd<'_> {
        self.poller.as_fd()
    }
}

/// What the domain's handles hold. The progress thread ends with the last of them.
pub(crate) struct Owner {
    pub(crate) shared: Arc<Shared>,
    thread: Option<(Arc<Watched<()>>, JoinHandle<()>)>,
}

impl Drop for Owner {
    fn drop(&mut self) {
        if let Some((runner, thread)) = self.thread.take() {
            runner.stop();
            let _ = thread.join();
        }
    }
}

pub(crate) fn open(network: &Arc<Network>, config: &DomainConfig) -> Result<Arc<dyn Domain>> {
    let poller = Poller::new().map_err(|error| Error::os("making a descriptor to wait on", error))?;
    let (network, registrar) = (Arc::clone(network), Registrar::open(network)?);
    let shared = Arc::new(Shared { state: Mutex::default(), network, registrar, poller });
    let mut owner = Owner { shared: Arc::clone(&shared), thread: None };
    if config.auto_progress {
        let runner = Watched::new()?;
        let own = Arc::clone(&runner);
        let thread = spawn_deaf("ferrofab-ofi", move || own.run(&shared));
        owner.thread =
            Some((runner, thread.map_err(|error| Error::os("starting the progress thread", error))?));
    }
    Ok(Arc::new(DomainHandle(owner.into())))
}

struct DomainHandle(Arc<Owner>);

impl Domain for DomainHandle {
    fn info(&self) -> &Info {
        &self.0.shared.network.info
    }

    fn completion_queue(&self) -> Result<Arc<dyn CompletionQueue>> {
        Ok(Handle::<Completions>::open(&self.0)?)
    }

    fn address_vector(&self) -> Result<Arc<dyn AddressVector>> {
        vector::open(&self.0)
    }

    fn counter(&self) -> Result<Arc<dyn Counter>> {
        Ok(Handle::<Count>::open(&self.0)?)
    }

    fn endpoint(&self, config: &EndpointConfig) -> Result<Arc<dyn Endpoint>> {
        endpoint::open(&self.0, config)
    }

    fn shared_transmit_context(&self, _: usize) -> Result<Arc<dyn SharedTransmitContext>> {
        Err(unclaimed(&"ofi has no shared transmit contexts").into())
    }

    fn shared_receive_context(&self, _: &Arc<dyn CompletionQueue>) -> Result<Arc<dyn SharedReceiveContext>> {
        Err(unclaimed(&"ofi has no shared receive contexts").into())
    }

    unsafe fn register(&self, ptr: *mut u8, len: usize) -> Result<Registration> {
        // SAFETY: the caller's promise.
        unsafe { self.0.shared.registrar.register(ptr, len) }
    }

    fn window(&self, memory: Memory, config: &WindowConfig) -> Result<Arc<dyn Window>, Refused> {
        window::open(&self.0, memory, config)
    }

    fn atomic_limit(&self, op: AtomicOp, datatype: Datatype) -> Option<usize> {
        transmit::atomic_limit(&self.0.shared, op, datatype)
    }

    fn progress(&self) {
        self.0.shared.progress();
    }

    fn statistics(&self) -> Statistics {
        let mut statistics = Statistics::default();
        statistics.add("ofi_registrations", self.0.shared.registrar.count());
        statistics
    }
}
