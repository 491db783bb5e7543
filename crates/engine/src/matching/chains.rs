//! The two ends of a list for each tag and source.

use hashbrown::HashMap;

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

/// The chain that was changed last stays outside the table, so a run on one tag hashes nothing.
pub(super) struct Chains<N> {
    hot_key: Key,
    hot: Chain<N>,
    /// Holds no empty chain, and not the hot one.
    cold: HashMap<Key, Chain<N>>,
}

impl<N> Default for Chains<N> {
    fn default() -> Self {
        Self { hot_key: (0, 0), hot: Chain::default(), cold: HashMap::new() }
    }
}

impl<N> Chains<N> {
    #[inline(always)]
    pub(super) fn first(&self, key: Key) -> Option<Id<N>> {
        if key == self.hot_key { self.hot.first } else { self.first_cold(key) }
    }

    #[inline(never)]
    fn first_cold(&self, key: Key) -> Option<Id<N>> {
        self.cold.get(&key)?.first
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
        let wanted = if self.cold.is_empty() { None } else { self.cold.remove(&key) };
        let cooled = std::mem::replace(&mut self.hot, wanted.unwrap_or_default());
        if cooled.first.is_some() {
            self.cold.insert(self.hot_key, cooled);
        }
        self.hot_key = key;
    }
}
