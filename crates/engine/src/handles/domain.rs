//! The domain, its address vectors and its windows.

use std::sync::Arc;

use ferrofab_core::{
    Access, Address, AddressVector, AtomicOp, CompletionQueue, Counter, Datatype, Domain, Endpoint,
    EndpointConfig, ErrorKind, Fault, Info, Memory, Peer, Refused, Registration, Result,
    SharedReceiveContext, SharedTransmitContext, Statistics, Window, WindowConfig, WindowDescriptor, WordOp,
};

use super::contexts::{ReceiveHandle, TransmitHandle};
use super::endpoint::EndpointHandle;
use super::own;
use super::queues::{CounterHandle, QueueHandle};
use super::shared::Shared;
use crate::Transport;
use crate::limits::MAX_ATOMIC;
use crate::protocol::{self, State, Vector};
use crate::slab::{Id, Weak};

pub(super) struct DomainHandle<T: Transport>(pub(super) Arc<Shared<T>>);

impl<T: Transport> Domain for DomainHandle<T> {
    fn info(&self) -> &Info {
        &self.0.network.info
    }

    fn completion_queue(&self) -> Result<Arc<dyn CompletionQueue>> {
        Ok(Arc::new(QueueHandle::open(&self.0)?))
    }

    fn address_vector(&self) -> Result<Arc<dyn AddressVector>> {
        let id = self.0.enter(|state, _| state.vectors.insert(Vector::default()));
        Ok(Arc::new(VectorHandle { shared: Arc::clone(&self.0), id }))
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

    fn window(&self, memory: Memory, config: &WindowConfig) -> Result<Arc<dyn Window>, Refused> {
        let Ok(counter) =
            config.counter.as_ref().map(|counter| CounterHandle::id_in(&self.0, counter)).transpose()
        else {
            return Err(Refused::new(
                Fault::new(ErrorKind::InvalidArgument, &"the counter belongs to another domain"),
                memory,
            ));
        };
        let (id, descriptor) =
            self.0.enter(|state, transport| state.open_window(transport, memory, config, counter))?;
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
        self.0.enter(State::progress);
    }

    fn statistics(&self) -> Statistics {
        let mut statistics = Statistics::default();
        self.0.enter(|state, transport| {
            state.statistics(&mut statistics);
            transport.statistics(&mut statistics);
        });
        statistics
    }
}

pub(super) struct VectorHandle<T: Transport> {
    shared: Arc<Shared<T>>,
    id: Id<Vector>,
}

impl<T: Transport> VectorHandle<T> {
    pub(super) fn id_in(shared: &Arc<Shared<T>>, vector: &Arc<dyn AddressVector>) -> Result<Id<Vector>> {
        Ok(own::<Self>(&**vector, "address vector", |vector| Arc::ptr_eq(&vector.shared, shared))?.id)
    }
}

impl<T: Transport> AddressVector for VectorHandle<T> {
    fn insert(&self, address: &Address) -> Result<Peer> {
        self.shared.network.info.check_reachable(address)?;
        self.shared.enter(|state, _| state.insert_address(self.id, address))
    }

    fn resolve(&self, name: &str) -> Result<Peer> {
        self.insert(&self.shared.network.info.resolve(name)?)
    }

    fn remove(&self, peer: Peer) -> Result<()> {
        self.shared.enter(|state, _| state.remove_address(self.id, peer))
    }

    fn lookup(&self, peer: Peer) -> Result<Address> {
        Ok(self.shared.enter(|state, _| state.vectors[self.id].lookup(peer).cloned())?)
    }
}

impl<T: Transport> Drop for VectorHandle<T> {
    fn drop(&mut self) {
        self.shared.dispose(|state, _| _ = state.vectors.remove(self.id));
    }
}

struct WindowHandle<T: Transport> {
    shared: Arc<Shared<T>>,
    id: Weak<protocol::Window>,
    descriptor: WindowDescriptor,
    _counter: Option<Arc<dyn Counter>>,
}

impl<T: Transport> Window for WindowHandle<T> {
    fn descriptor(&self) -> WindowDescriptor {
        self.descriptor
    }

    fn read(&self, offset: usize, into: &mut [u8]) -> Result<(), Fault> {
        self.shared.enter(|state, _| state.window(self.id)?.contents().read(offset, into))
    }

    fn write(&self, offset: usize, bytes: &[u8]) -> Result<(), Fault> {
        self.shared.enter(|state, _| state.window(self.id)?.contents().write(offset, bytes))
    }

    fn word(&self, offset: usize, op: WordOp) -> Result<u64, Fault> {
        self.shared.enter(|state, _| state.window(self.id)?.contents().word(offset, op))
    }

    fn close(&self) -> Result<Memory> {
        Ok(self.shared.enter(|state, _| state.close_window(self.id))?)
    }
}

impl<T: Transport> Drop for WindowHandle<T> {
    fn drop(&mut self) {
        self.shared.dispose(|state, _| _ = state.close_window(self.id));
    }
}
