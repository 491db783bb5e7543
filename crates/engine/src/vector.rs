//! The address vector. Each rank of a job holds every other's address, so an entry is as small as can be.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::hash::BuildHasher;

use ferrofab_core::{Address, Error, ErrorKind, Fault, Peer, Result};
use hashbrown::{DefaultHashBuilder, HashMap, HashTable};

use crate::roster::Roster;

#[derive(Default)]
pub(crate) struct Vector {
    entries: Vec<Option<Address>>,
    /// The indices of the live entries, hashed by address.
    by_address: HashTable<u32>,
    hasher: DefaultHashBuilder,
    /// Only for the indices that have seen a removal.
    generations: HashMap<u32, u32>,
    /// The lowest is used first, so that a program can tell where an address will go.
    free: BinaryHeap<Reverse<u32>>,
    /// Only a vector that processes share has one.
    pub(crate) roster: Option<Roster>,
}

/// Makes room for `len` items in a table that has one for each address. Doubling would leave up to half unused.
pub(crate) fn make_room<T>(table: &mut Vec<T>, len: usize) {
    if len > table.capacity() {
        table.reserve_exact(len + len / 8 - table.len());
    }
}

impl Vector {
    pub(crate) fn new(roster: Option<Roster>) -> Self {
        Self { roster, ..Self::default() }
    }

    fn peer_at(&self, index: u32) -> Peer {
        Peer::new(index, self.generations.get(&index).copied().unwrap_or(0))
    }

    pub(crate) fn find(&self, address: &Address) -> Option<Peer> {
        let holds = |index: &u32| self.entries[*index as usize].as_ref() == Some(address);
        self.by_address.find(self.hasher.hash_one(Some(address)), holds).map(|index| self.peer_at(*index))
    }

    /// A peer that listens on every address may have been inserted by the one that its link comes `from`, and not by
    /// the one that it `reports`.
    pub(crate) fn inserted_as(&self, reports: Address, from: &Address) -> Address {
        let alias = from.socket().zip(reports.socket()).map(|(mut from, reported)| {
            from.set_port(reported.port());
            Address::from(from)
        });
        alias.filter(|alias| self.find(alias).is_some() && self.find(&reports).is_none()).unwrap_or(reports)
    }

    pub(crate) fn insert(&mut self, address: &Address) -> Result<Peer> {
        if let Some(peer) = self.find(address) {
            return Ok(peer);
        }
        let index = match self.free.pop() {
            Some(Reverse(index)) => index,
            None => self.grow()?,
        };
        let Self { entries, by_address, hasher, .. } = self;
        entries[index as usize] = Some(address.clone());
        let hash = |index: &u32| hasher.hash_one(entries[*index as usize].as_ref());
        by_address.insert_unique(hash(&index), index, hash);
        Ok(self.peer_at(index))
    }

    fn grow(&mut self) -> Result<u32> {
        let full = |_| Error::new(ErrorKind::TooLarge, "the address vector is full");
        let index = u32::try_from(self.entries.len()).map_err(full)?;
        make_room(&mut self.entries, index as usize + 1);
        self.entries.push(None);
        Ok(index)
    }

    pub(crate) fn lookup(&self, peer: Peer) -> Result<&Address, Fault> {
        let entry = self.entries.get(peer.index() as usize).filter(|_| self.peer_at(peer.index()) == peer);
        let unknown = Fault::new(
            ErrorKind::UnknownPeer,
            &"it was never inserted into this address vector, or was removed",
        );
        entry.and_then(Option::as_ref).ok_or(unknown)
    }

    pub(crate) fn remove(&mut self, peer: Peer) -> Result<Address, Fault> {
        let address = self.lookup(peer)?.clone();
        let index = peer.index();
        if let Ok(found) =
            self.by_address.find_entry(self.hasher.hash_one(Some(&address)), |each| *each == index)
        {
            found.remove();
        }
        self.entries[index as usize] = None;
        self.generations.insert(index, peer.generation().wrapping_add(1) % u32::MAX);
        self.free.push(Reverse(index));
        Ok(address)
    }
}
