//! Sorts what one transport reports: to the engine, to a bond, or to a stranger on a rail.

use ferrofab_core::{Address, Fault};

use super::joining::Heard;
use super::link::Bond;
use super::rails::{Books, Place, Use};
use super::table::{Bonds, Slot};
use crate::{LinkId, ListenerId, Sink};

pub(super) struct Tap<'a, S> {
    pub(super) sink: &'a mut S,
    pub(super) bonds: &'a mut Bonds,
    pub(super) books: &'a mut Books,
    pub(super) way: usize,
    /// Whether anything was reported.
    pub(super) heard: bool,
}

/// Whose a connection is.
enum Owner<'a> {
    Engine,
    /// The member with this index.
    Bond(&'a mut Bond, usize),
    Handshake(&'a mut Heard),
    Nobody,
}

impl<S: Sink> Tap<'_, S> {
    /// Runs `step` for the owner of a connection, and then has that served if it needs it.
    fn on<R>(&mut self, link: LinkId, step: impl FnOnce(Owner<'_>, Option<&mut Books>, &mut S) -> R) -> R {
        let place = Place { way: self.way, link };
        let owner = match self.books.connections[self.way].table.get_mut(link.0) {
            Some(Use::Of(owner)) => *owner,
            Some(Use::Stranger(stranger)) => {
                self.bonds.strangers_stirred = true;
                return step(Owner::Handshake(&mut stranger.heard), None, self.sink);
            }
            None if self.way == 0 => link,
            None => return step(Owner::Nobody, None, self.sink),
        };
        let Some(Slot::Bond(bond)) = self.bonds.slots.get_mut(owner.0) else {
            return step(Owner::Engine, None, self.sink);
        };
        let result = match bond.stream.find(place) {
            _ if bond.fault.is_some() => step(Owner::Nobody, None, self.sink),
            Some(index) => step(Owner::Bond(bond, index), Some(self.books), self.sink),
            None => {
                bond.stream.stirred = true;
                let dial = bond
                    .lanes
                    .iter_mut()
                    .filter_map(|lane| lane.dial.as_mut())
                    .find(|dial| dial.place == place);
                step(dial.map_or(Owner::Nobody, |dial| Owner::Handshake(&mut dial.heard)), None, self.sink)
            }
        };
        if bond.stream.stirred || bond.is_at_rest() || bond.fault.is_some() {
            self.bonds.list(owner);
        }
        result
    }
}

// SAFETY: a destination is the engine's, which is called only when this is, or part of a bond's ring, which only calls
// on this touch during a poll.
unsafe impl<S: Sink> Sink for Tap<'_, S> {
    fn incoming(&mut self, listener: ListenerId, from: Address) -> LinkId {
        self.heard = true;
        if self.way == 0 {
            return self.sink.incoming(listener, from);
        }
        let link = self.books.connections[self.way].insert(Use::Stranger(Box::default()));
        self.bonds.strangers.push(Place { way: self.way, link });
        self.bonds.strangers_stirred = true;
        link
    }

    fn crowded(&mut self) {
        self.bonds.crowded = true;
        self.bonds.strangers_stirred = true;
        self.sink.crowded();
    }

    unsafe fn received_shared(&mut self, link: LinkId, ptr: *const u8, len: usize) {
        self.heard = true;
        // SAFETY: each arm has the caller's promise.
        self.on(link, |owner, books, sink| unsafe {
            match (owner, books) {
                (Owner::Engine, _) => sink.received_shared(link, ptr, len),
                (Owner::Bond(bond, index), Some(books)) => {
                    bond.fault = bond.stream.receive(index, (ptr, len), books, sink).err();
                }
                (Owner::Handshake(heard), _) => heard.take(ptr, len),
                _ => {}
            }
        });
    }

    fn destination(&mut self, link: LinkId) -> Option<(*mut u8, usize)> {
        let owner = match self.books.connections[self.way].table.get(link.0) {
            Some(Use::Of(owner)) => *owner,
            _ => Some(link).filter(|_| self.way == 0)?,
        };
        match self.bonds.slots.get_mut(owner.0) {
            Some(Slot::Bond(bond)) => {
                let index =
                    bond.stream.find(Place { way: self.way, link }).filter(|_| bond.fault.is_none())?;
                bond.stream.destination(index, self.sink)
            }
            _ => self.sink.destination(link),
        }
    }

    unsafe fn placed(&mut self, link: LinkId, len: usize) {
        self.heard = true;
        // SAFETY: the destination was that owner's.
        self.on(link, |owner, books, sink| unsafe {
            match (owner, books) {
                (Owner::Engine, _) => sink.placed(link, len),
                (Owner::Bond(bond, index), Some(books)) => {
                    bond.fault = bond.stream.placed(index, len, books, sink).err()
                }
                _ => {}
            }
        });
    }

    unsafe fn finished(&mut self, link: LinkId, token: u32, status: Result<(), Fault>) {
        self.heard = true;
        // SAFETY: the caller's promise. Only the engine posts, and only on links that are no bonds.
        unsafe { self.sink.finished(link, token, status) }
    }

    fn closed(&mut self, link: LinkId, fault: Fault) {
        if let Some(Slot::Proposed { ended, .. }) = self.bonds.slots.get_mut(link.0).filter(|_| self.way == 0)
        {
            // The welcome may have come in this very poll, and the link can then resume.
            ended.get_or_insert(fault);
            return self.bonds.deferred.push(link);
        }
        self.on(link, |owner, _, sink| match owner {
            Owner::Engine => sink.closed(link, fault),
            Owner::Bond(bond, index) => {
                bond.stream.members[index].fault.get_or_insert(fault);
                bond.stream.stirred = true;
            }
            Owner::Handshake(heard) => _ = heard.fault.get_or_insert(fault),
            Owner::Nobody => {}
        });
    }
}
