//! The domain, and the address vectors and windows that belong to it.

use std::any::Any;
use std::sync::Arc;

use crate::{
    Address, AtomicOp, CompletionQueue, Counter, Datatype, Endpoint, EndpointConfig, Fault, Info, Memory,
    Peer, Pinned, Pool, Refused, Registration, Result, SharedReceiveContext, SharedTransmitContext,
    WindowConfig, WindowDescriptor, WordOp,
};

/// The unit of locking and of progress. Threads that each have their own never contend.
pub trait Domain: Any + Send + Sync {
    /// What discovery said of its fabric.
    fn info(&self) -> &Info;

    /// Opens a completion queue. It grows as needed and cannot overflow.
    fn completion_queue(&self) -> Result<Arc<dyn CompletionQueue>>;

    /// Opens an empty address vector.
    fn address_vector(&self) -> Result<Arc<dyn AddressVector>>;

    /// Opens the address vector that this user's processes on this host know by `name`. It lasts while one of them has it
    /// open. An address that any of them inserts has the same index in all, and cannot be removed.
    fn shared_address_vector(&self, name: &str, sharing: Sharing) -> Result<Arc<dyn AddressVector>> {
        let _ = (name, sharing);
        Err(crate::Error::new(crate::ErrorKind::Unsupported, "this provider shares no address vector"))
    }

    /// Opens a counter at zero.
    fn counter(&self) -> Result<Arc<dyn Counter>>;

    /// Opens an endpoint. An RDM endpoint listens at once.
    fn endpoint(&self, config: &EndpointConfig) -> Result<Arc<dyn Endpoint>>;

    /// Opens a transmit context whose endpoints hold `depth` operations between them.
    fn shared_transmit_context(&self, depth: usize) -> Result<Arc<dyn SharedTransmitContext>>;

    /// Opens a receive context. Its receives that end without a message complete on `unmatched`.
    fn shared_receive_context(
        &self,
        unmatched: &Arc<dyn CompletionQueue>,
    ) -> Result<Arc<dyn SharedReceiveContext>>;

    /// Allocates and registers `count` buffers, which an RDMA device then uses without a copy.
    fn pool(&self, buffer_size: usize, count: usize) -> Result<Pool> {
        // SAFETY: a pool frees its memory only after the registration is released. `register` gives one
        // for that range, since no other with an issuer can be had without `unsafe`.
        unsafe { Pool::new(buffer_size, count, |ptr, len| self.register(ptr, len)) }
    }

    /// Registers the caller's own memory for [`Memory::raw`]. This only saves time; nothing requires it.
    ///
    /// # Safety
    ///
    /// The `len` bytes at `ptr` stay mapped and writable until the registration is dropped, and it is used for no
    /// other range.
    unsafe fn register(&self, ptr: *mut u8, len: usize) -> Result<Registration>;

    /// For the libfabric plug-in: as [`register`](Self::register), but peers can read only what is sent to them.
    ///
    /// # Safety
    ///
    /// The same.
    #[doc(hidden)]
    unsafe fn register_locally(&self, ptr: *mut u8, len: usize) -> Result<Registration> {
        // SAFETY: the caller's promise.
        unsafe { self.register(ptr, len) }
    }

    /// Opens the [`len`](Memory::len) bytes of `memory`, which is not a list, to the peers of every
    /// endpoint in the domain.
    fn window(&self, memory: Memory, config: &WindowConfig) -> Result<Arc<dyn Window>, Refused>;

    /// The most elements that `op` takes at once on `datatype`, or `None` if it is unsupported.
    fn atomic_limit(&self, op: AtomicOp, datatype: Datatype) -> Option<usize>;

    /// Moves transfers along, as reading any of the domain's queues or counters does.
    fn progress(&self);

    /// What the domain has done since it was opened.
    fn statistics(&self) -> Statistics;
}

/// Named counts, such as `eager_sends` or `doorbells`.
#[derive(Clone, Debug, Default)]
pub struct Statistics(Vec<(&'static str, u64)>);

impl Statistics {
    /// For providers: adds to a count.
    pub fn add(&mut self, name: &'static str, value: u64) {
        match self.0.iter_mut().find(|(each, _)| *each == name) {
            Some((_, total)) => *total += value,
            None => self.0.push((name, value)),
        }
    }

    /// A count, if this provider keeps it.
    pub fn get(&self, name: &str) -> Option<u64> {
        self.iter().find_map(|(each, value)| (each == name).then_some(value))
    }

    /// Every count.
    pub fn iter(&self) -> impl Iterator<Item = (&'static str, u64)> + '_ {
        self.0.iter().copied()
    }
}

/// The peers of RDM endpoints, by index.
pub trait AddressVector: Any + Send + Sync {
    /// Adds an address, or finds it if it is there. Nothing is sent.
    fn insert(&self, address: &Address) -> Result<Peer>;

    /// Looks up `host:port`, and inserts the address that this fabric can best reach.
    fn resolve(&self, name: &str) -> Result<Peer>;

    /// Removes an entry and cancels the receives directed at it. Transfers under way finish, and then the
    /// link closes if the peer has no use for it. [`Endpoint::abort`] waits for neither.
    fn remove(&self, peer: Peer) -> Result<()>;

    /// The address of an entry.
    fn lookup(&self, peer: Peer) -> Result<Address>;
}

/// Memory that peers can reach. Dropping it closes it.
///
/// A peer may write at any moment, so a window never lends a slice: it has copies and word atomics, neither
/// of which races with the engine. A copy may see part of a write that is still arriving.
pub trait Window: Any + Send + Sync {
    /// What peers need to reach it.
    fn descriptor(&self) -> WindowDescriptor;

    /// Copies out the bytes at `offset`.
    fn read(&self, offset: usize, into: &mut [u8]) -> Result<(), Fault>;

    /// Copies `bytes` in at `offset`.
    fn write(&self, offset: usize, bytes: &[u8]) -> Result<(), Fault>;

    /// Applies `op` to the aligned 64-bit word at `offset`, and returns what it was.
    ///
    /// It is atomic with peers' operations on an engine-served window. A device's atomics are atomic only
    /// among themselves, so change a one-sided word that peers also change through an endpoint.
    fn word(&self, offset: usize, op: WordOp) -> Result<u64, Fault>;

    /// Revokes access, stops transfers in mid-body, and gives the memory back.
    fn close(&self) -> Result<Memory>;

    /// For ferrofab's own [`AtomicWindow`](crate::AtomicWindow): trades the only handle for the place of the contents.
    #[doc(hidden)]
    fn pin(self: Arc<Self>) -> Option<Pinned> {
        None
    }
}

/// How [`Domain::shared_address_vector`] opens one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Sharing {
    /// It must be there.
    Open,
    /// It is made if it is not there.
    OpenOrCreate,
}
