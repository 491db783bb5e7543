//! Finds the oldest of a slab's values that has a given key, in constant time.

use std::hash::BuildHasher;

use hashbrown::hash_table::Entry;
use hashbrown::{DefaultHashBuilder, HashTable};

use crate::slab::{Id, List, Slab};

pub(crate) type Key = (u64, u64);

/// The values of one key form a ring, from the oldest to the newest.
struct Member<K> {
    key: Key,
    previous: Id<K>,
    next: Id<K>,
}

pub(crate) struct Index<K> {
    /// The oldest of each ring.
    oldest: HashTable<Id<K>>,
    /// By slot.
    members: Vec<Option<Member<K>>>,
    len: usize,
    /// Seeded at random, since peers choose the tags.
    hasher: DefaultHashBuilder,
}

impl<K> Default for Index<K> {
    fn default() -> Self {
        Self { oldest: HashTable::new(), members: Vec::new(), len: 0, hasher: DefaultHashBuilder::default() }
    }
}

fn member<K>(members: &mut [Option<Member<K>>], id: Id<K>) -> &mut Member<K> {
    members[id.slot()].as_mut().expect("a member of a ring")
}

fn key_of<K>(members: &[Option<Member<K>>], id: Id<K>) -> Option<Key> {
    members.get(id.slot())?.as_ref().map(|member| member.key)
}

impl<K> Index<K> {
    #[inline(always)]
    pub(crate) fn len(&self) -> usize {
        self.len
    }

    /// Adds a value as the newest of its key.
    #[inline]
    pub(crate) fn insert(&mut self, key: Key, id: Id<K>) {
        let Self { oldest, members, hasher, len } = self;
        if members.len() <= id.slot() {
            members.resize_with(id.slot() + 1, || None);
        }
        let same = |other: &Id<K>| key_of(members, *other) == Some(key);
        let rehash = |other: &Id<K>| hasher.hash_one(key_of(members, *other).unwrap_or_default());
        let mut new = Member { key, previous: id, next: id };
        match oldest.entry(hasher.hash_one(key), same, rehash) {
            Entry::Vacant(vacant) => _ = vacant.insert(id),
            Entry::Occupied(ring) => {
                new.next = *ring.get();
                new.previous = std::mem::replace(&mut member(members, new.next).previous, id);
                member(members, new.previous).next = id;
            }
        }
        members[id.slot()] = Some(new);
        *len += 1;
    }

    /// Adds what was pushed onto `list` since the last call. So a list that is never searched is never hashed.
    pub(crate) fn catch_up<T>(&mut self, slab: &Slab<T, K>, list: &List<K>, mut key: impl FnMut(&T) -> Key) {
        let backwards = std::iter::successors(list.last(), |id| slab.previous(*id));
        for id in slab.starting_at(backwards.take(list.len() - self.len).last()) {
            self.insert(key(&slab[id]), id);
        }
    }

    #[inline]
    pub(crate) fn first(&self, key: Key) -> Option<Id<K>> {
        self.oldest.find(self.hasher.hash_one(key), |id| key_of(&self.members, *id) == Some(key)).copied()
    }

    /// Returns the key that the value had, if it was here.
    #[inline(always)]
    pub(crate) fn remove(&mut self, id: Id<K>) -> Option<Key> {
        if self.len == 0 { None } else { self.remove_member(id) }
    }

    #[inline(never)]
    fn remove_member(&mut self, id: Id<K>) -> Option<Key> {
        let Member { key, previous, next } = self.members.get_mut(id.slot())?.take()?;
        self.len -= 1;
        match self.oldest.find_entry(self.hasher.hash_one(key), |oldest| *oldest == id) {
            Ok(ring) if next == id => _ = ring.remove(),
            Ok(ring) => *ring.into_mut() = next,
            Err(_) => {}
        }
        if next != id {
            member(&mut self.members, previous).next = next;
            member(&mut self.members, next).previous = previous;
        }
        Some(key)
    }
}
