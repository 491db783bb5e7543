//! The short cuts past the rings: loans, and shared windows.

use std::sync::atomic::Ordering::{Acquire, Release};
use std::time::Duration;

use ferrofab_core::WindowDescriptor;
use ferrofab_engine::{Fetched, LinkId, Local, SharedWindow, Transport};
use ferrofab_os::clock;

use super::ShmTransport;
use crate::link::{Invitation, Link};
use crate::loans;
use crate::socket::{self, packet};
use crate::windows::Heap;

/// It stays due if the socket is full, or if this user has as many descriptors in flight as `ulimit -n` allows.
fn send_invitation(link: &mut Link, heap: &Heap) {
    let Some(rings) = link.rings.as_ref().filter(|_| link.invitation == Invitation::Due) else { return };
    if socket::send(&link.socket, packet::WINDOWS, &[], Some(heap.file())).is_ok() {
        heap.add_visitor(&rings.segment);
        rings.segment.ours().has_invited.store(1, Release);
        link.invitation = Invitation::Sent;
    }
}

impl ShmTransport {
    /// Before a link goes, ends its peer's access to this process's memory.
    pub(super) fn shut_out(&self, link: &Link) {
        let Some(rings) = &link.rings else { return };
        loans::recall(&rings.segment, true);
        if let (Some(heap), Invitation::Sent) = (&self.heap, link.invitation) {
            heap.remove_visitor(&rings.segment);
        }
    }

    /// Sends the invitations that are due.
    #[cold]
    pub(super) fn invite_again(&mut self) {
        let Some(heap) = &self.heap else { return };
        self.uninvited = false;
        for (_, link) in self.links.iter_mut() {
            send_invitation(link, heap);
            self.uninvited |= link.invitation == Invitation::Due;
        }
        self.invited_at = clock::coarse();
    }

    #[cold]
    fn find_windows(&mut self, id: LinkId) {
        let Some(link) = self.links.get_mut(id.0).filter(|link| !link.searched) else { return };
        if link.rings.as_ref().is_some_and(|rings| rings.segment.theirs().has_invited.load(Acquire) != 0) {
            link.search_for_windows();
            // A doorbell may have gone with it, which a sleeper was to wake for.
            self.activate(id.0);
            self.timing = true;
            self.poller.set_timer(Some(Duration::ZERO));
        }
    }
}

// SAFETY: `loans` checks each fetch after its copy, and a view maps a window, in a file that cannot shrink, before it is visited.
unsafe impl Local for ShmTransport {
    fn lend(&mut self, link: LinkId) -> Option<u64> {
        loans::key(&self.links.get(link.0)?.rings.as_ref().filter(|_| self.options.single_copy)?.segment)
    }

    fn recall(&mut self, link: LinkId) -> bool {
        let Some(rings) = self.links.get(link.0).and_then(|link| link.rings.as_ref()) else { return true };
        loans::recall(&rings.segment, false);
        !rings.reader.is_ready()
    }

    unsafe fn fetch(&mut self, id: LinkId, to: *mut [u8], address: u64, key: u64) -> Fetched {
        self.flush(id);
        let Some(Link { rings: Some(rings), socket, process, .. }) = self.links.get_mut(id.0) else {
            return Fetched::Refused;
        };
        if !self.options.single_copy {
            loans::refuse(&rings.segment);
            return Fetched::Refused;
        } else if rings.reader.is_ready() {
            return Fetched::Busy;
        }
        // From another PID namespace it is 0, which names no process.
        let process = *process.get_or_insert_with(|| socket::credentials(socket).map_or(0, |peer| peer.pid));
        // SAFETY: the caller's promise.
        if !unsafe { loans::fetch(&rings.segment, process, to, address, key) } {
            return Fetched::Refused;
        }
        self.fetched_bytes += to.len() as u64;
        Fetched::Done
    }

    fn share(&mut self, window: &WindowDescriptor) -> Option<Box<dyn SharedWindow>> {
        if self.heap.is_none() && window.len <= self.options.window_bytes as u64 {
            self.heap = Heap::create(self.options.window_bytes).ok();
            self.uninvited = true;
        }
        if self.uninvited {
            self.invite_again();
        }
        self.heap.as_ref()?.place(window)
    }

    fn invite(&mut self, link: LinkId) {
        let Some(link) = self.links.get_mut(link.0) else { return };
        link.invitation = Invitation::Due;
        self.heap.iter().for_each(|heap| send_invitation(link, heap));
        self.uninvited |= link.invitation == Invitation::Due;
    }

    #[inline(always)]
    fn visit(
        &mut self,
        link: LinkId,
        key: u64,
        writes: bool,
        access: &mut dyn FnMut(&WindowDescriptor, *mut u8) -> bool,
    ) -> bool {
        if self.links.get(link.0).is_some_and(|link| link.view.is_none()) {
            self.find_windows(link);
        }
        let Some(link) = self.links.get_mut(link.0).filter(|link| link.view.is_some()) else { return false };
        let alive = link.is_alive();
        let Link { rings: Some(rings), view: Some(view), .. } = link else { return false };
        alive && view.visit(&rings.segment, key, writes, access)
    }
}
