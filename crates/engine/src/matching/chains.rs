//! The two ends of a list for each tag and source.

use std::hash::BuildHasher;

use hashbrown::{DefaultHashBuilder, HashTable};

use super::Source;
use crate::slab::Id;

pub(super) type Key = (u64, Source);

pub(super) struct Chain<N> {
    pub(super) first: Option<Id<N>>,
    pub(super) last: Option<Id<N>>,
}

impl<N> Default for Chain<N> {
    fn default() -> Self {
        Self { first: None, last: None }
    }
}

/// Programs count their tags up, so each run of 64 tags is kept side by side, and a large table is walked a
/// cache line at a time. Where a run lands is still unpredictable to a peer.
fn hash(hasher: &DefaultHashBuilder, (tag, source): Key) -> u64 {
    // The table takes its place from the low bits, and tells neighbours apart by the top seven.
    hasher.hash_one((tag / 64, source)).wrapping_add(tag % 64 * (1 << 57 | 1))
}

/// The chain that was changed last stays outside the table, so a run on one tag hashes nothing.
pub(super) struct Chains<N> {
    hot_key: Key,
    hot: Chain<N>,
    /// Holds no empty chain, and not the hot one.
    cold: HashTable<(Key, Chain<N>)>,
    hasher: DefaultHashBuilder,
}

impl<N> Default for Chains<N> {
    fn default() -> Self {
        Self {
            hot_key: (0, 0),
            hot: Chain::default(),
            cold: HashTable::new(),
            hasher: DefaultHashBuilder::default(),
        }
    }
}

impl<N> Chains<N> {
    #[inline(always)]
    pub(super) fn first(&self, key: Key) -> Option<Id<N>> {
        if key == self.hot_key { self.hot.first } else { self.first_cold(key) }
    }

    #[inline(never)]
    fn first_cold(&self, key: Key) -> Option<Id<N>> {
        self.cold.find(hash(&self.hasher, key), |(each, _)| *each == key)?.1.first
    }

    /// The chain for `key`, if it is the one that was changed last.
    #[inline(always)]
    pub(super) fn hot(&mut self, key: Key) -> Option<&mut Chain<N>> {
        (key == self.hot_key).then_some(&mut self.hot)
    }

    #[inline(always)]
    pub(super) fn entry(&mut self, key: Key) -> &mut Chain<N> {
        if key != self.hot_key {
            self.warm(key);
        }
        &mut self.hot
    }

    #[inline(never)]
    fn warm(&mut self, key: Key) {
        let Self { cold, hasher, .. } = self;
        let wanted =
            cold.find_entry(hash(hasher, key), |(each, _)| *each == key).map(|found| found.remove().0.1);
        let cooled = std::mem::replace(&mut self.hot, wanted.unwrap_or_default());
        if cooled.first.is_some() {
            cold.insert_unique(hash(hasher, self.hot_key), (self.hot_key, cooled), |(key, _)| {
                hash(hasher, *key)
            });
        }
        self.hot_key = key;
    }
}
