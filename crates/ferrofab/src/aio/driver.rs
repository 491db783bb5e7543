//! The driver, and the three ways to have it woken.

use std::fmt;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Weak};

use ferrofab_core::{
    Address, AddressVector, Capabilities, Completion, Counter, Domain, EndpointConfig, Error, ErrorKind,
    Fabric, Result, SharedReceiveContext,
};
use ferrofab_os::internal::spawn_deaf;

use super::hub::{Finally, Hub, Waitables};
use super::{Endpoint, Listener};

/// A domain whose operations are awaited. Clones share it, and it lasts as long as anything that it opened.
///
/// It progresses whenever there is something to do, so peers are served while no task awaits anything. While
/// nothing happens it uses no processor.
#[derive(Clone)]
pub struct Driver(Arc<Hub>);

impl fmt::Debug for Driver {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Driver").field("domain", &self.domain()).finish_non_exhaustive()
    }
}

impl Waitables {
    fn descriptors(&self) -> Result<[BorrowedFd<'_>; 3]> {
        Ok([self.queue.descriptor()?, self.events.descriptor()?, self.poller.as_fd()])
    }
}

/// Fails the hub's futures once it is dropped.
fn stopper(hub: Weak<Hub>) -> impl Send {
    Finally(move || drop(hub.upgrade().inspect(|hub| hub.stop())))
}

impl Driver {
    /// A driver that a task of the current tokio runtime wakes. The runtime must have its I/O driver.
    ///
    /// If the runtime ends first, what is still awaited fails as [`WrongState`](ErrorKind::WrongState).
    #[cfg(feature = "tokio")]
    pub fn on_tokio(fabric: &Arc<dyn Fabric>) -> Result<Self> {
        let hub = Hub::open(fabric)?;
        let watch = ferrofab_os::internal::Watch::new(hub.waitables.descriptors()?)
            .map_err(|error| Error::os("giving tokio the driver's descriptors", error))?;
        let (weak, held) =
            (Arc::downgrade(&hub), (stopper(Arc::downgrade(&hub)), Arc::clone(&hub.waitables)));
        tokio::spawn(async move {
            let _held = held;
            while let Some(armed) = weak.upgrade().map(|hub| hub.turn()) {
                match armed? {
                    true => std::future::poll_fn(|context| watch.poll_ready(context)).await?,
                    false => tokio::task::yield_now().await,
                }
            }
            std::io::Result::Ok(())
        });
        Ok(Self(hub))
    }

    /// A driver for any executor, which a thread of its own wakes.
    pub fn on_thread(fabric: &Arc<dyn Fabric>) -> Result<Self> {
        let hub = Hub::open(fabric)?;
        hub.waitables.descriptors()?;
        let (weak, waitables) = (Arc::downgrade(&hub), Arc::clone(&hub.waitables));
        let run = move || {
            let _stopper = stopper(weak.clone());
            while let Some(armed) = weak.upgrade().map(|hub| hub.turn()) {
                if armed? {
                    ferrofab_os::sleep(waitables.descriptors()?, None)?;
                }
            }
            std::io::Result::Ok(())
        };
        let thread = spawn_deaf("ferrofab-aio", run);
        thread.map(|_| Self(hub)).map_err(|error| Error::os("starting the driver's thread", error))
    }

    /// A driver for an event loop of the program's own. That calls [`turn`](Self::turn) until it gives `true`,
    /// sleeps until one of the [`descriptors`](Self::descriptors) is readable, and starts again.
    pub fn manual(fabric: &Arc<dyn Fabric>) -> Result<Self> {
        Hub::open(fabric).map(Self)
    }

    /// Progresses, and wakes the tasks whose futures are ready. Returns whether it is safe to sleep.
    pub fn turn(&self) -> Result<bool> {
        self.0.turn()
    }

    /// What to sleep on after a [`turn`](Self::turn). They never change, and suit edge-triggered loops too.
    pub fn descriptors(&self) -> Result<Vec<BorrowedFd<'_>>> {
        self.0.waitables.descriptors().map(Vec::from)
    }

    /// The domain, for address vectors, pools, windows and shared transmit contexts.
    pub fn domain(&self) -> &Arc<dyn Domain> {
        &self.0.domain
    }

    /// Opens a receive context for this driver's endpoints.
    pub fn shared_receive_context(&self) -> Result<Arc<dyn SharedReceiveContext>> {
        self.0.domain.shared_receive_context(&self.0.waitables.queue)
    }

    /// The configuration of an RDM endpoint on this driver.
    pub fn rdm(&self, peers: &Arc<dyn AddressVector>) -> EndpointConfig {
        let config = EndpointConfig::rdm(peers, &self.0.waitables.queue);
        match self.0.domain.info().capabilities.contains(Capabilities::PEER_EVENTS) {
            true => config.peer_events(&self.0.waitables.events),
            false => config,
        }
    }

    /// The configuration of a datagram endpoint on this driver.
    pub fn dgram(&self, peers: &Arc<dyn AddressVector>) -> EndpointConfig {
        EndpointConfig::dgram(peers, &self.0.waitables.queue)
    }

    /// The configuration of a MSG endpoint on this driver.
    pub fn msg(&self) -> EndpointConfig {
        EndpointConfig::msg(&self.0.waitables.events, &self.0.waitables.queue)
    }

    /// Opens an endpoint from [`rdm`](Self::rdm), [`dgram`](Self::dgram) or [`msg`](Self::msg), which may have been given counters,
    /// shared contexts and an address.
    pub fn endpoint(&self, config: &EndpointConfig) -> Result<Endpoint> {
        let Waitables { queue, events, .. } = &*self.0.waitables;
        if !([&config.transmit_queue, &config.receive_queue].into_iter().all(|each| Arc::ptr_eq(each, queue))
            && config.event_queue.as_ref().is_none_or(|each| Arc::ptr_eq(each, events)))
        {
            return Err(Error::new(ErrorKind::InvalidArgument, "the endpoint's queues are not the driver's")
                .advise("start from `Driver::rdm`, `Driver::dgram` or `Driver::msg`"));
        }
        Endpoint::open(&self.0, config)
    }

    /// Listens for MSG connections, as [`Fabric::listen`] does.
    pub fn listen(&self, address: Option<&Address>) -> Result<Listener> {
        Listener::open(&self.0, address)
    }

    /// The next completion that no future awaits: a peer's write with data, an inject that was lost, or what was
    /// posted through [`Endpoint::raw`], such as a multi-receive buffer. It is cancel safe.
    ///
    /// While 4,096 of these are left unread, the driver reads no completion at all, so that peers are slowed.
    pub async fn completion(&self) -> Result<Completion> {
        Ok(self.0.next(|state| &mut state.unawaited, |mailbox| mailbox.entries.pop_front()).await?)
    }

    /// Waits until a counter of this driver's [domain](Self::domain) has `threshold` successes, and gives them. It fails
    /// as [`Counter::wait`] does, and is cancel safe.
    pub async fn reached(&self, counter: &Arc<dyn Counter>, threshold: u64) -> Result<u64> {
        self.0.reached(counter, threshold).await
    }
}
