//! Values under small typed indices, which transports and peers can be told.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::marker::PhantomData;
use std::num::NonZeroU32;
use std::ops::{Index, IndexMut};

/// The place of a live value. Whoever keeps one must know that the value is still there.
pub(crate) struct Id<T>(NonZeroU32, PhantomData<fn() -> T>);

/// The place of a value that may be gone. See [`Slab::upgrade`].
pub(crate) struct Weak<T>(Id<T>, u32);

impl<T> Id<T> {
    #[inline]
    pub(crate) fn new(number: u32) -> Option<Self> {
        NonZeroU32::new(number).map(|number| Self(number, PhantomData))
    }

    /// Never zero.
    #[inline]
    pub(crate) fn number(self) -> u32 {
        self.0.get()
    }

    #[inline]
    pub(crate) fn slot(self) -> usize {
        self.0.get() as usize - 1
    }
}

impl<T> Weak<T> {
    /// The place, whatever is there now.
    #[inline(always)]
    pub(crate) fn id(self) -> Id<T> {
        self.0
    }

    pub(crate) fn to_bits(self) -> u64 {
        u64::from(self.1) << 32 | u64::from(self.0.number())
    }

    pub(crate) fn from_bits(bits: u64) -> Option<Self> {
        Some(Self(Id::new(bits as u32)?, (bits >> 32) as u32))
    }
}

// Derives would ask the same of `T`.
impl<T> Clone for Id<T> {
    fn clone(&self) -> Self {
        *self
    }
}
impl<T> Copy for Id<T> {}
impl<T> PartialEq for Id<T> {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        self.0 == other.0
    }
}
impl<T> Eq for Id<T> {}
impl<T> Hash for Id<T> {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.0.hash(state);
    }
}
impl<T> fmt::Debug for Id<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
impl<T> Clone for Weak<T> {
    fn clone(&self) -> Self {
        *self
    }
}
impl<T> Copy for Weak<T> {}

struct Slot<T> {
    value: Option<T>,
    generation: u32,
    next_free: Option<Id<T>>,
}

pub(crate) struct Slab<T> {
    slots: Vec<Slot<T>>,
    free: Option<Id<T>>,
    len: usize,
}

impl<T> Default for Slab<T> {
    fn default() -> Self {
        Self { slots: Vec::new(), free: None, len: 0 }
    }
}

impl<T> Slab<T> {
    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.len
    }

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.len == 0
    }

    #[inline(always)]
    pub(crate) fn insert(&mut self, value: T) -> Id<T> {
        self.insert_with(|_| value)
    }

    /// Inserts a value that knows its own place.
    #[inline(always)]
    pub(crate) fn insert_with(&mut self, make: impl FnOnce(Weak<T>) -> T) -> Id<T> {
        let id = self.free.unwrap_or_else(|| self.grow());
        let slot = &mut self.slots[id.slot()];
        let value = make(Weak(id, slot.generation));
        self.free = slot.next_free;
        // A free slot holds nothing to drop.
        std::mem::forget(slot.value.replace(value));
        self.len += 1;
        id
    }

    #[cold]
    fn grow(&mut self) -> Id<T> {
        self.slots.push(Slot { value: None, generation: 0, next_free: None });
        u32::try_from(self.slots.len()).ok().and_then(Id::new).expect("limits keep a slab under 2^32 values")
    }

    #[inline(always)]
    pub(crate) fn remove(&mut self, id: Id<T>) -> T {
        let slot = &mut self.slots[id.slot()];
        let value = slot.value.take().expect("a live id");
        slot.generation = slot.generation.wrapping_add(1);
        slot.next_free = self.free.replace(id);
        self.len -= 1;
        value
    }

    #[inline]
    pub(crate) fn get(&self, id: Id<T>) -> Option<&T> {
        self.slots.get(id.slot())?.value.as_ref()
    }

    #[inline(always)]
    pub(crate) fn get_mut(&mut self, id: Id<T>) -> Option<&mut T> {
        self.slots.get_mut(id.slot())?.value.as_mut()
    }

    #[inline]
    pub(crate) fn downgrade(&self, id: Id<T>) -> Weak<T> {
        Weak(id, self.slots[id.slot()].generation)
    }

    /// The id, if the same value is still there.
    #[inline]
    pub(crate) fn upgrade(&self, Weak(id, generation): Weak<T>) -> Option<Id<T>> {
        let slot = self.slots.get(id.slot())?;
        (slot.generation == generation && slot.value.is_some()).then_some(id)
    }

    /// A name for a peer to answer with: 24 bits of index under 8 of generation.
    #[inline]
    pub(crate) fn token(&self, id: Id<T>) -> u32 {
        self.slots[id.slot()].generation << 24 | id.number()
    }

    /// The live value that `token` names. The caller checks that it is the business of whoever asks.
    #[inline]
    pub(crate) fn redeem(&self, token: u32) -> Option<Id<T>> {
        Id::new(token & 0xff_ffff).filter(|id| self.get(*id).is_some() && self.token(*id) == token)
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = (Id<T>, &T)> {
        (1..).zip(&self.slots).filter_map(|(number, slot)| Some((Id::new(number)?, slot.value.as_ref()?)))
    }

    /// The ids of the values that pass `test`.
    pub(crate) fn select(&self, test: impl Fn(&T) -> bool) -> Vec<Id<T>> {
        self.iter().filter_map(|(id, value)| test(value).then_some(id)).collect()
    }
}

impl<T> Index<Id<T>> for Slab<T> {
    type Output = T;

    #[inline(always)]
    fn index(&self, id: Id<T>) -> &T {
        self.slots[id.slot()].value.as_ref().expect("a live id")
    }
}

impl<T> IndexMut<Id<T>> for Slab<T> {
    #[inline(always)]
    fn index_mut(&mut self, id: Id<T>) -> &mut T {
        self.slots[id.slot()].value.as_mut().expect("a live id")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reused_slot_does_not_answer_to_its_old_names() {
        let mut slab = Slab::default();
        let old = slab.insert('a');
        let (weak, token) = (slab.downgrade(old), slab.token(old));
        assert_eq!((slab.upgrade(weak), slab.redeem(token)), (Some(old), Some(old)));
        slab.remove(old);
        assert_eq!(slab.insert('b'), old);
        assert_eq!((slab.upgrade(weak), slab.redeem(token)), (None, None));
        assert_eq!((slab.redeem(0), slab.redeem(u32::MAX)), (None, None));
    }
}
