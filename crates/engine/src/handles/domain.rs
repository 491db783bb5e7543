//! The domain and its windows.

use std::sync::Arc;

use crate::channel::Common;
use ferrofab_core::{
    Access, AddressVector, AtomicOp, CompletionQueue, Counter, Datatype, Domain, Endpoint, EndpointConfig,
    ErrorKind, Fault, Info, Memory, Pinned, Refused, Registration, Result, SharedReceiveContext,
    SharedTransmitContext, Sharing, Statistics, Window, WindowConfig, WindowDescriptor, WordOp,
};

use super::contexts::{ReceiveHandle, TransmitHandle};
use super::endpoint::EndpointHandle;
use super::queues::{CounterHandle, QueueHandle};
use super::shared::Shared;
use super::vector::VectorHandle;
use super::waiting::Source;
use crate::Transport;
use crate::limits::MAX_ATOMIC;
use crate::roster::Roster;
use crate::slab::Weak;
use crate::windows;

pub(super) struct DomainHandle<T: Transport>(pub(super) Arc<Shared<T>>);

impl<T: Transport> Domain for DomainHandle<T> {
    fn info(&self) -> &Info {
        &self.0.network.info
    }

    fn completion_queue(&self) -> Result<Arc<dyn CompletionQueue>> {
        Ok(Arc::new(QueueHandle::open(&self.0)?))
    }

    fn address_vector(&self) -> Result<Arc<dyn AddressVector>> {
        Ok(Arc::new(VectorHandle::open(&self.0, None)))
    }

    fn shared_address_vector(&self, name: &str, sharing: Sharing) -> Result<Arc<dyn AddressVector>> {
        Ok(Arc::new(VectorHandle::open(&self.0, Some(Roster::open(name, sharing == Sharing::OpenOrCreate)?))))
    }

    fn counter(&self) -> Result<Arc<dyn Counter>> {
        Ok(Arc::new(CounterHandle::open(&self.0)?))
    }

    fn endpoint(&self, config: &EndpointConfig) -> Result<Arc<dyn Endpoint>> {
        Ok(Arc::new(EndpointHandle::open(&self.0, config)?))
    }

    fn shared_transmit_context(&self, depth: usize) -> Result<Arc<dyn SharedTransmitContext>> {
        Ok(Arc::new(TransmitHandle::open(&self.0, depth)?))
    }

    fn shared_receive_context(
        &self,
        unmatched: &Arc<dyn CompletionQueue>,
    ) -> Result<Arc<dyn SharedReceiveContext>> {
        Ok(Arc::new(ReceiveHandle::open(&self.0, unmatched)?))
    }

    unsafe fn register(&self, ptr: *mut u8, len: usize) -> Result<Registration> {
        // Receivers pull large messages, so peers read registered memory and never write it.
        // SAFETY: the caller's promise.
        self.0.enter(|_, transport| unsafe { transport.register(ptr, len, true, Access::READ) })
    }

    unsafe fn register_locally(&self, ptr: *mut u8, len: usize) -> Result<Registration> {
        // SAFETY: the caller's promise.
        self.0.enter(|_, transport| unsafe { transport.register(ptr, len, true, Access::empty()) })
    }

    fn window(&self, memory: Memory, config: &WindowConfig) -> Result<Arc<dyn Window>, Refused> {
        let Ok(counter) =
            config.counter.as_ref().map(|counter| CounterHandle::id_in(&self.0, counter)).transpose()
        else {
            return Err(Refused::new(
                Fault::new(ErrorKind::InvalidArgument, &"the counter belongs to another domain"),
                memory,
            ));
        };
        let window = windows::Window::new(memory, config, counter)?;
        let (id, descriptor) = self.0.enter(|domain, transport| {
            let Common { windows, secrets, config: settings, .. } = &mut domain.common;
            let window = window.name(config, windows, secrets)?.expose(
                transport,
                &settings.profile,
                config,
                windows,
            )?;
            Ok::<_, Refused>(windows.open(window))
        })?;
        Ok(Arc::new(WindowHandle {
            shared: Arc::clone(&self.0),
            id,
            descriptor,
            _counter: config.counter.clone(),
        }))
    }

    fn atomic_limit(&self, op: AtomicOp, datatype: Datatype) -> Option<usize> {
        op.applies_to(datatype).then(|| MAX_ATOMIC / datatype.size())
    }

    fn progress(&self) {
        self.0.progress();
    }

    fn statistics(&self) -> Statistics {
        let mut statistics = Statistics::default();
        self.0.enter(|domain, transport| {
            domain.statistics(&mut statistics);
            transport.statistics(&mut statistics);
        });
        statistics
    }
}

struct WindowHandle<T: Transport> {
    shared: Arc<Shared<T>>,
    id: Weak<windows::Window>,
    descriptor: WindowDescriptor,
    _counter: Option<Arc<dyn Counter>>,
}

impl<T: Transport> Window for WindowHandle<T> {
    fn descriptor(&self) -> WindowDescriptor {
        self.descriptor
    }

    fn read(&self, offset: usize, into: &mut [u8]) -> Result<(), Fault> {
        self.shared.enter(|domain, _| domain.common.windows.get(self.id)?.contents().read(offset, into))
    }

    fn write(&self, offset: usize, bytes: &[u8]) -> Result<(), Fault> {
        self.shared.enter(|domain, _| domain.common.windows.get(self.id)?.contents().write(offset, bytes))
    }

    fn word(&self, offset: usize, op: WordOp) -> Result<u64, Fault> {
        self.shared.enter(|domain, _| domain.common.windows.get(self.id)?.contents().word(offset, op))
    }

    fn close(&self) -> Result<Memory> {
        Ok(self.shared.enter(|domain, _| domain.common.windows.close(self.id, true))?)
    }

    fn pin(mut self: Arc<Self>) -> Option<Pinned> {
        Arc::get_mut(&mut self)?;
        let bytes = self.shared.enter(|domain, _| domain.common.windows.get(self.id).ok()?.owned_bytes())?;
        // SAFETY: this is the only handle, so the window closes only when it is dropped. The engine reaches a window's
        // bytes by raw pointers alone, as a device does.
        Some(unsafe { Pinned::new(bytes, self) })
    }
}

impl<T: Transport> Drop for WindowHandle<T> {
    fn drop(&mut self) {
        self.shared.dispose(|domain, _| _ = domain.common.windows.close(self.id, false));
    }
}
