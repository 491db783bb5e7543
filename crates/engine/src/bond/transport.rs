//! The transport that the engine sees. A link that is no bond passes straight through to the provider's usual one.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io};

use ferrofab_core::{Access, Address, Error, Fault, Registration, Result, Statistics};
use ferrofab_os::internal::Pace;
use ferrofab_os::{Interest, Poller};

use super::link::Bond;
use super::rail::Medium;
use super::rails::Rails;
use super::table::{Bonds, Slot};
use super::tap::Tap;
use super::way::{Pending, Way};
use super::{Loan, Plan, Terms};
use crate::{DatagramSocket, LinkId, ListenerId, Local, OneSided, Path, Posted, Sink, Transport};

/// How many more polls look at a transport after it last had something. An idle one's look may cost a system call.
const WARMTH: u32 = 256;

/// A provider's transports, as one whose links can be bonds.
pub struct Bonding {
    /// Declared first, so that devices stop before any memory is freed.
    rails: Rails,
    bonds: Bonds,
    poller: Poller,
    /// What the poller's timer is set for.
    timer: Option<Duration>,
    pace: Pace,
    /// By way.
    warmth: Vec<u32>,
    /// The way that last had something. Every poll looks at it.
    latest: usize,
    /// Every poll looks at so many of the first ways: at shared memory, and in a simulation at all.
    constant: usize,
}

impl Bonding {
    pub(crate) fn open(plan: &Arc<Plan>) -> Result<Self> {
        let mut usual = (plan.usual)()?;
        let watch = |poller: Poller| poller.add(usual.descriptor(), 0, Interest::Read).map(|()| poller);
        let poller =
            Poller::new().and_then(watch).map_err(|error| Error::os("making an epoll set", error))?;
        let seed = usual.entropy().map_err(|error| Error::os("reading random bytes", error))?;
        let is_simulated = usual.skip(Some(Duration::ZERO)).is_some();
        let constant = if is_simulated { usize::MAX } else { usual.local().is_some().into() };
        let (rails, warmth) = (Rails::new(plan, usual, seed), vec![0; 1 + plan.rails.len()]);
        Ok(Self {
            rails,
            bonds: Bonds::default(),
            poller,
            timer: None,
            pace: Pace::default(),
            warmth,
            latest: 0,
            constant,
        })
    }

    /// What a peer needs to make a bond with this domain. The rails listen from the first call on.
    pub(crate) fn card(&mut self) -> Result<Arc<[u8]>> {
        Ok(self.rails.card(&self.poller)?.encode().into())
    }

    /// Shared memory has no connection to lose, and no second rail.
    pub(crate) fn may_bond(&self, link: LinkId) -> bool {
        self.rails.ways[0].path(link).name != "shm"
    }

    /// Takes what the handshake of a link has agreed, which has `plain` bytes left to write.
    pub(crate) fn agree(
        &mut self,
        link: LinkId,
        terms: Terms,
        peer: &Address,
        plain: usize,
    ) -> Result<(), Fault> {
        match terms {
            Terms::Proposed(secret) => self.bonds.propose(link, &secret),
            Terms::Agreed(secret, card) => {
                self.bonds.open(&mut self.rails, link, (secret, &card, peer), plain)?
            }
            Terms::Declined => self.bonds.withdraw(link),
        }
        self.set_timer();
        Ok(())
    }

    /// Whether a link would rather borrow a payload of `len` bytes than copy it.
    pub(crate) fn borrows(&self, link: LinkId, len: usize) -> bool {
        self.bond(link).is_some_and(|bond| bond.stream.borrows(len))
    }

    /// As `send`, for a link that [`borrows`](Self::borrows) the body. It counts as held until that has paid off or cannot.
    ///
    /// # Safety
    ///
    /// `body` stays in place and unchanged until the loan has been recalled, or the link closed.
    pub(crate) unsafe fn borrow(&mut self, link: LinkId, head: &[u8], body: &[u8]) -> Option<(usize, Loan)> {
        // SAFETY: the caller's promise.
        unsafe { self.bonds.get(link)?.stream.borrow(&mut self.rails, head, body) }
    }

    fn usual(&mut self) -> &mut dyn Way {
        &mut *self.rails.ways[0]
    }

    /// The bond of a link whose handshake has been written.
    fn bond(&self, link: LinkId) -> Option<&Bond> {
        match self.bonds.slots.get(link.0)? {
            Slot::Bond(bond) if bond.plain == 0 => Some(bond),
            _ => None,
        }
    }

    fn set_timer(&mut self) {
        if self.timer != self.bonds.due {
            self.timer = self.bonds.due;
            self.poller.set_timer(self.timer.map(|due| due.saturating_sub(self.rails.now())));
        }
    }

    /// Returns whether it had something.
    fn poll_way(&mut self, way: usize, sink: &mut impl Sink) -> bool {
        let mut tap = Tap { sink, bonds: &mut self.bonds, books: &mut self.rails.books, way, heard: false };
        self.rails.ways[way].poll(&mut tap);
        self.warmth[way] = if tap.heard { WARMTH } else { self.warmth[way].saturating_sub(1) };
        self.latest = if tap.heard { way } else { self.latest };
        tap.heard
    }
}

// SAFETY: one-sided access is all the usual transport's, on links that are its alone, and it keeps those promises.
// The poller lives as long as this.
unsafe impl Transport for Bonding {
    type Pending = Pending;

    fn listen(&mut self, listener: ListenerId, address: &Address) -> Result<Address> {
        self.usual().listen(listener, address)
    }

    fn unlisten(&mut self, listener: ListenerId) {
        self.usual().unlisten(listener);
    }

    fn connect(
        &mut self,
        link: LinkId,
        from: Option<&Address>,
        to: &Address,
        greeting: &[u8],
    ) -> Result<(), Fault> {
        self.warmth[0] = WARMTH;
        self.usual().connect(link, from, to, greeting)
    }

    fn detach(&mut self, link: LinkId) -> Option<Pending> {
        self.usual().detach(link)
    }

    fn accept(&mut self, link: LinkId, pending: Pending) -> Result<(), Fault> {
        self.warmth[0] = WARMTH;
        self.usual().accept(link, pending)
    }

    fn reject(&mut self, link: LinkId, parting: &[u8]) {
        self.usual().reject(link, parting);
    }

    fn is_rejecting(&self, link: LinkId) -> bool {
        self.rails.ways[0].is_rejecting(link)
    }

    fn close(&mut self, link: LinkId) -> bool {
        self.bonds.close(&mut self.rails, link) || self.usual().close(link)
    }

    fn path(&self, link: LinkId) -> Path {
        let mut path = self.rails.ways[0].path(link);
        if let Some(Slot::Bond(bond)) = self.bonds.slots.get(link.0) {
            let is_tcp = |way| {
                self.rails.rail(way).is_some_and(|rail| matches!(rail.medium, Medium::Own | Medium::Tcp))
            };
            // Nobody can tell whether a device had done an operation when its connection broke.
            path.one_sided = false;
            path.lingers &= bond.lanes.iter().all(|lane| is_tcp(lane.way));
        }
        path
    }

    fn send(&mut self, link: LinkId, head: &[u8], body: &[u8]) -> Option<usize> {
        match self.bonds.slots.get_mut(link.0) {
            Some(Slot::Bond(bond)) if bond.plain == 0 => bond.stream.send(&mut self.rails, head, body),
            Some(Slot::Bond(bond)) => {
                let first = bond.stream.members.first_mut()?;
                let taken =
                    first.write(&mut *self.rails.ways[0], head, &body[..body.len().min(bond.plain)])?;
                bond.plain -= taken;
                Some(taken)
            }
            _ => self.usual().send(link, head, body),
        }
    }

    unsafe fn send_shared(&mut self, link: LinkId, head: &[u8], body: *const [u8]) -> Option<usize> {
        match self.bonds.slots.get_mut(link.0) {
            // SAFETY: the caller's promise.
            Some(Slot::Bond(bond)) => unsafe { bond.stream.send_shared(&mut self.rails, head, body) },
            // SAFETY: likewise.
            _ => unsafe { self.usual().send_shared(link, head, body) },
        }
    }

    fn flush(&mut self, link: LinkId) {
        match self.bonds.slots.get_mut(link.0) {
            Some(Slot::Bond(bond)) => {
                let (busy, due) = (bond.write(&mut self.rails), bond.due);
                if busy {
                    self.bonds.list(link);
                }
                self.bonds.wake_at(due);
                self.set_timer();
            }
            _ => self.usual().flush(link),
        }
    }

    fn held(&self, link: LinkId) -> usize {
        self.bond(link).map_or_else(|| self.rails.ways[0].held(link), |bond| bond.stream.held(&self.rails))
    }

    fn in_transit(&mut self, link: LinkId) -> usize {
        match self.bonds.slots.get(link.0) {
            Some(Slot::Bond(bond)) if bond.plain == 0 => bond.stream.in_transit(&mut self.rails),
            _ => self.usual().in_transit(link),
        }
    }

    fn poll(&mut self, sink: &mut impl Sink) {
        self.bonds.report_deferred(sink);
        let (ways, latest, constant) = (self.rails.ways.len(), self.latest, self.constant);
        let mut looked = 0_u32;
        let mut found = false;
        for way in 0..ways {
            if way == latest || way < constant || self.warmth[way] > 0 || self.bonds.is_busy() {
                found |= self.poll_way(way, sink);
                looked |= 1 << way;
            }
        }
        if self.pace.is_due(found) {
            (0..ways).filter(|way| looked & 1 << way == 0).for_each(|way| _ = self.poll_way(way, sink));
        }
        self.bonds.serve(&mut self.rails, sink);
        self.set_timer();
    }

    fn descriptor(&self) -> BorrowedFd<'_> {
        self.poller.as_fd()
    }

    fn arm(&mut self) -> bool {
        self.pace.hurry();
        let is_due =
            !self.bonds.deferred.is_empty() || self.bonds.due.is_some_and(|due| due <= self.rails.now());
        self.rails.ways.iter_mut().fold(!is_due, |idle, way| way.arm() && idle)
    }

    fn admit(&mut self, link: LinkId) -> Result<(), Fault> {
        // A bond sends only frames, so its first connection may end at any time.
        let admitted = self.usual().admit(link);
        if self.bonds.get(link).is_some() { Ok(()) } else { admitted }
    }

    fn issuer(&self) -> u64 {
        self.rails.ways[0].issuer()
    }

    unsafe fn register(
        &mut self,
        ptr: *mut u8,
        len: usize,
        writable: bool,
        remote: Access,
    ) -> Result<Registration> {
        // SAFETY: the caller's promise.
        unsafe { self.usual().register(ptr, len, writable, remote) }
    }

    unsafe fn expose(&mut self, ptr: *mut u8, len: usize) -> Option<Registration> {
        // SAFETY: the caller's promise.
        unsafe { self.usual().expose(ptr, len) }
    }

    unsafe fn post(&mut self, link: LinkId, operation: &OneSided<'_>) -> Posted {
        // SAFETY: the caller's promise.
        unsafe { self.usual().post(link, operation) }
    }

    fn local(&mut self) -> Option<&mut dyn Local> {
        self.usual().local()
    }

    fn bonding(&mut self) -> Option<&mut Bonding> {
        Some(self)
    }

    fn bind_datagrams(&mut self, address: &Address) -> Result<Box<dyn DatagramSocket>> {
        self.usual().bind_datagrams(address)
    }

    fn statistics(&self, statistics: &mut Statistics) {
        self.rails.statistics(statistics);
    }

    fn now(&self) -> Duration {
        self.rails.now()
    }

    fn skip(&mut self, most: Option<Duration>) -> Option<Duration> {
        let own = self.bonds.due.map(|due| due.saturating_sub(self.rails.now()));
        self.usual().skip(most.into_iter().chain(own).min())
    }

    fn is_short_of_descriptors(&self) -> bool {
        self.rails.ways[0].is_short_of_descriptors()
    }

    fn entropy(&mut self) -> io::Result<[u8; 32]> {
        self.usual().entropy()
    }
}

impl fmt::Debug for Bonding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Bonding").field(&self.rails.plan.rails).finish()
    }
}
