//! Values by a key that is never mistaken for a later one's.

/// Names an entry. As a number, it is the context of a post.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Key(pub u64);

impl Key {
    /// Of no entry.
    pub const NONE: Self = Self(u64::MAX);

    #[inline]
    fn index(self) -> usize {
        self.0 as u32 as usize
    }
}

pub struct Table<T> {
    /// A free slot has the key of its next entry.
    slots: Vec<(Key, Option<T>)>,
    free: Vec<u32>,
}

impl<T> Default for Table<T> {
    fn default() -> Self {
        Self { slots: Vec::new(), free: Vec::new() }
    }
}

impl<T> Table<T> {
    #[inline(always)]
    pub fn insert(&mut self, value: T) -> Key {
        let index = self.free.pop().map_or(self.slots.len(), |index| index as usize);
        if index == self.slots.len() {
            assert!(index < u32::MAX as usize, "too many operations");
            self.slots.push((Key(index as u64), None));
        }
        let slot = &mut self.slots[index];
        slot.1 = Some(value);
        slot.0
    }

    #[inline(always)]
    pub fn get(&self, key: Key) -> Option<&T> {
        self.slots.get(key.index()).filter(|slot| slot.0 == key)?.1.as_ref()
    }

    #[inline(always)]
    pub fn get_mut(&mut self, key: Key) -> Option<&mut T> {
        self.slots.get_mut(key.index()).filter(|slot| slot.0 == key)?.1.as_mut()
    }

    #[inline(always)]
    pub fn remove(&mut self, key: Key) -> Option<T> {
        let slot = self.slots.get_mut(key.index()).filter(|slot| slot.0 == key && slot.1.is_some())?;
        slot.0 = Key(key.0.wrapping_add(1 << 32));
        self.free.push(key.index() as u32);
        slot.1.take()
    }

    pub fn iter(&self) -> impl Iterator<Item = (Key, &T)> {
        self.slots.iter().filter_map(|(key, value)| Some((*key, value.as_ref()?)))
    }
}
