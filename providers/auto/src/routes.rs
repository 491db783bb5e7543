//! Which transport has each link, learnt by listening in on what the transports report.

use ferrofab_core::{Address, ErrorKind, Fault};
use ferrofab_engine::{ENQUIRY, LinkId, ListenerId, Sink};
use ferrofab_os::Table;

use crate::directions::Detour;

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum Way {
    #[default]
    Shm,
    Tcp,
    Verbs,
}

/// A link on which nothing has arrived yet for the engine.
pub(crate) enum Fresh {
    /// A dial by shm, with its fault once it has failed.
    Attempt(Address, Option<Fault>),
    /// A dial by the network that may yet take another way.
    Detour(Box<Detour>),
    /// It came in by tcp, and may only ask the way to this listener.
    Stranger(ListenerId),
    /// It has asked.
    Enquirer(ListenerId),
}

#[derive(Default)]
pub(crate) struct Routes {
    /// By link number.
    ways: Vec<Way>,
    pub(crate) fresh: Table<Fresh>,
    /// The fresh links that need a call on a transport, which cannot be made during its poll.
    pub(crate) due: Vec<LinkId>,
    /// The dials that have come back to tcp, until their greeting has left. The engine takes it for sent.
    pub(crate) ungreeted: Vec<LinkId>,
    /// By listener: the answer to an enquiry, if it listens on verbs too.
    pub(crate) directions: Table<Vec<u8>>,
}

impl Routes {
    #[inline(always)]
    pub(crate) fn way(&self, link: LinkId) -> Way {
        self.ways.get(link.0 as usize).copied().unwrap_or_default()
    }

    pub(crate) fn set(&mut self, link: LinkId, way: Way) {
        let index = link.0 as usize;
        self.ways.resize(self.ways.len().max(index + 1), Way::Shm);
        self.ways[index] = way;
    }
}

/// Passes one transport's reports on to the engine.
pub(crate) struct Tap<'a, S> {
    sink: &'a mut S,
    routes: &'a mut Routes,
    way: Way,
    /// Whether anything was reported.
    pub(crate) heard: bool,
}

impl<'a, S> Tap<'a, S> {
    #[inline]
    pub(crate) fn new(sink: &'a mut S, routes: &'a mut Routes, way: Way) -> Self {
        Self { sink, routes, way, heard: false }
    }

    /// Returns whether the bytes that come first on a link are none of the engine's.
    ///
    /// # Safety
    ///
    /// `ptr` is readable for `len` bytes.
    #[cold]
    unsafe fn intercepts(&mut self, link: LinkId, ptr: *const u8, len: usize) -> bool {
        // SAFETY: the caller's promise, and tcp's bytes are this process's own.
        let bytes = if self.way == Way::Tcp { unsafe { std::slice::from_raw_parts(ptr, len) } } else { &[] };
        match self.routes.fresh.get_mut(link.0) {
            // An enquiry that comes in pieces gets the engine's refusal, and then a link by tcp.
            Some(&mut Fresh::Stranger(listener)) if bytes == ENQUIRY => {
                self.routes.fresh.insert(link.0, Fresh::Enquirer(listener));
                self.routes.due.push(link);
            }
            Some(Fresh::Detour(detour)) if self.way == Way::Tcp => detour.hear(bytes),
            Some(Fresh::Enquirer(_)) => {}
            // A listener that answers, even with a refusal, is not one that this way cannot reach.
            _ => {
                self.routes.fresh.remove(link.0);
                return false;
            }
        }
        true
    }
}

// SAFETY: its destinations are those of the sink within, which it calls only when it is called itself.
unsafe impl<S: Sink> Sink for Tap<'_, S> {
    fn incoming(&mut self, listener: ListenerId, from: Address) -> LinkId {
        let link = self.sink.incoming(listener, from);
        self.routes.set(link, self.way);
        if self.way == Way::Tcp && self.routes.directions.get(listener.0).is_some() {
            self.routes.fresh.insert(link.0, Fresh::Stranger(listener));
        }
        self.heard = true;
        link
    }

    fn crowded(&mut self) {
        self.sink.crowded();
    }

    #[inline]
    unsafe fn received_shared(&mut self, link: LinkId, ptr: *const u8, len: usize) {
        self.heard = true;
        // SAFETY: the caller's promise.
        unsafe {
            if self.routes.fresh.get(link.0).is_none() || (len > 0 && !self.intercepts(link, ptr, len)) {
                self.sink.received_shared(link, ptr, len);
            }
        }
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

    fn closed(&mut self, link: LinkId, fault: Fault) {
        match self.routes.fresh.get_mut(link.0) {
            Some(Fresh::Attempt(_, failed)) => {
                failed.get_or_insert(fault);
                // This kind makes the engine dial again, and that dial can go by the network.
                self.sink.closed(link, fault.with_kind(ErrorKind::PeerLost));
            }
            Some(Fresh::Detour(detour)) => self.routes.due.extend(detour.end(fault).then_some(link)),
            _ => self.sink.closed(link, fault),
        }
    }
}
