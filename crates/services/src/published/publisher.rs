//! The side that owns the memory.

use std::collections::{HashMap, VecDeque};
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::JoinHandle;

use ferrofab::{
    Access, Address, Domain, EndpointConfig, Error, Event, EventQueue, Hints, Memory, Result, Window,
    WindowConfig,
};
use ferrofab_os::internal::spawn_deaf;

use super::MEMORY;
use crate::meeting::{MOST_HANDSHAKES, Protocol};

/// Published memory. A thread of its own admits subscribers, and serves them where no device does.
///
/// Dropping it revokes access, as [`close`](Self::close) does.
pub struct Publisher {
    window: Arc<dyn Window>,
    address: Address,
    events: Arc<dyn EventQueue>,
    closing: Arc<AtomicBool>,
    thread: Option<JoinHandle<Result<()>>>,
}

impl fmt::Debug for Publisher {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Publisher").field("address", &self.address).finish_non_exhaustive()
    }
}

fn serve(
    domain: &dyn Domain,
    events: &Arc<dyn EventQueue>,
    (protocol, answer): (&Protocol, &[u8]),
    closing: &AtomicBool,
) -> Result<()> {
    // With one receive context, all subscribers together can make it keep only so many stray messages.
    let queue = domain.completion_queue()?;
    let config = EndpointConfig::msg(events, &queue).shared_receive(&domain.shared_receive_context(&queue)?);
    let (mut endpoints, mut handshakes) = (HashMap::new(), VecDeque::new());
    while !closing.load(Ordering::Acquire) {
        match events.wait(None)? {
            Some(Event::ConnectionRequest(request)) => {
                let Some((request, ())) = protocol.admit(request, |_| Some(())) else { continue };
                // A failure drops the request, which tells that subscriber and harms no other.
                let Ok(endpoint) = domain.endpoint(&config) else { continue };
                if endpoint.accept(request, answer).is_ok() {
                    handshakes.push_back(endpoint.id());
                    endpoints.insert(endpoint.id(), endpoint);
                }
                if handshakes.len() > MOST_HANDSHAKES {
                    handshakes.pop_front().and_then(|oldest| endpoints.remove(&oldest));
                }
            }
            Some(Event::Connected { endpoint, .. }) => handshakes.retain(|each| *each != endpoint),
            Some(Event::Failed { endpoint, .. } | Event::Shutdown { endpoint, .. }) => {
                handshakes.retain(|each| *each != endpoint);
                endpoints.remove(&endpoint);
            }
            _ => {}
        }
    }
    Ok(())
}

impl Publisher {
    /// Publishes the contents of `memory` at `host` or `host:port`, to be read only.
    pub fn new(address: &str, hints: &Hints, memory: impl Into<Memory>) -> Result<Self> {
        Self::open(address, hints, &MEMORY, (memory.into(), Access::READ))
    }

    /// As [`new`](Self::new), and subscribers may write too.
    pub fn writable(address: &str, hints: &Hints, memory: impl Into<Memory>) -> Result<Self> {
        Self::open(address, hints, &MEMORY, (memory.into(), Access::READ | Access::WRITE))
    }

    pub(super) fn open(
        address: &str,
        hints: &Hints,
        protocol: &'static Protocol,
        (memory, access): (Memory, Access),
    ) -> Result<Self> {
        let fabric = ferrofab::open(&hints.clone().source(address))?;
        let (domain, events, closing) =
            (fabric.domain()?, fabric.event_queue()?, Arc::new(AtomicBool::new(false)));
        let (window, listener) =
            (domain.window(memory, &WindowConfig::new(access))?, fabric.listen(None, &events)?);
        let (address, answer, own) =
            (listener.address(), window.descriptor().to_bytes(), (Arc::clone(&events), Arc::clone(&closing)));
        let thread = spawn_deaf("ferrofab-publisher", move || {
            let _listener = listener;
            serve(&*domain, &own.0, (protocol, &answer), &own.1)
        });
        let thread = Some(thread.map_err(|error| Error::os("starting the publisher's thread", error))?);
        Ok(Self { window, address, events, closing, thread })
    }

    /// The address that subscribers connect to.
    pub fn address(&self) -> Address {
        self.address.clone()
    }

    /// The memory, to read and change while it is published. A subscriber may see part of a change.
    pub fn window(&self) -> &dyn Window {
        &*self.window
    }

    fn stop(&mut self) -> Result<()> {
        self.closing.store(true, Ordering::Release);
        self.events.signal();
        self.thread.take().and_then(|thread| thread.join().ok()).unwrap_or(Ok(()))
    }

    /// Revokes access, ends every connection, and gives the memory back.
    pub fn close(mut self) -> Result<Memory> {
        self.stop().and(self.window.close())
    }
}

impl Drop for Publisher {
    fn drop(&mut self) {
        // There is nobody to tell why the thread had ended.
        let _ = self.stop();
    }
}
