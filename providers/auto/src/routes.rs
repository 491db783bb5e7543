//! Which transport has each link, learnt by listening in on what the transports report.

use ferrofab_core::{Address, ErrorKind, Fault};
use ferrofab_engine::{LinkId, ListenerId, Sink};
use ferrofab_os::Table;

#[derive(Default)]
pub(crate) struct Routes {
    /// By link number. A link that is not here is shm's.
    by_network: Vec<bool>,
    /// The dials by shm whose handshake has not ended, each with its fault once it has failed.
    pub(crate) attempts: Table<(Address, Option<Fault>)>,
}

impl Routes {
    #[inline(always)]
    pub(crate) fn by_network(&self, link: LinkId) -> bool {
        self.by_network.get(link.0 as usize) == Some(&true)
    }

    pub(crate) fn set(&mut self, link: LinkId, by_network: bool) {
        let index = link.0 as usize;
        self.by_network.resize(self.by_network.len().max(index + 1), false);
        self.by_network[index] = by_network;
    }
}

/// Passes one transport's reports on to the engine.
pub(crate) struct Tap<'a, S> {
    pub(crate) sink: &'a mut S,
    pub(crate) routes: &'a mut Routes,
    pub(crate) network: bool,
    /// Whether anything was reported.
    pub(crate) heard: bool,
}

// SAFETY: its destinations are those of the sink within, which it calls only when it is called itself.
unsafe impl<S: Sink> Sink for Tap<'_, S> {
    fn incoming(&mut self, listener: ListenerId, from: Address) -> LinkId {
        let link = self.sink.incoming(listener, from);
        self.routes.set(link, self.network);
        self.heard = true;
        link
    }

    fn crowded(&mut self) {
        self.sink.crowded();
    }

    #[inline]
    unsafe fn received_shared(&mut self, link: LinkId, ptr: *const u8, len: usize) {
        self.heard = true;
        // A listener that answers, even with a refusal, is not one that shm cannot reach.
        self.routes.attempts.remove(link.0);
        // SAFETY: the caller's promise.
        unsafe { self.sink.received_shared(link, ptr, len) }
    }

    #[inline]
    fn destination(&mut self, link: LinkId) -> Option<(*mut u8, usize)> {
        self.sink.destination(link)
    }

    unsafe fn placed(&mut self, link: LinkId, len: usize) {
        self.heard = true;
        // SAFETY: the caller's promise.
        unsafe { self.sink.placed(link, len) }
    }

    unsafe fn finished(&mut self, link: LinkId, token: u32, status: Result<(), Fault>) {
        self.heard = true;
        // SAFETY: the caller's promise.
        unsafe { self.sink.finished(link, token, status) }
    }

    fn closed(&mut self, link: LinkId, mut fault: Fault) {
        // This kind makes the engine dial again, and that dial can go by the network.
        if let Some((_, failed)) = self.routes.attempts.get_mut(link.0) {
            failed.get_or_insert(fault);
            fault = fault.with_kind(ErrorKind::PeerLost);
        }
        self.sink.closed(link, fault);
    }
}
