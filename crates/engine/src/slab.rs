//! Values under small typed indices, which transports and peers can be told.
//!
//! It is the engine's own, because links and operations need 32-bit names.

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

    /// The id that [`number`](Self::number) came from.
    pub(crate) fn at(number: u32) -> Self {
        Self::new(number).expect("the number of an id")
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
    /// One that names nothing, in any slab.
    pub(crate) fn never() -> Self {
        Self(Id::at(u32::MAX), 0)
    }

    /// The place, whatever is there now.
    #[inline(always)]
    pub(crate) fn id(self) -> Id<T> {
        self.0
    }

    /// Different for each value that has had the place.
    pub(crate) fn bits(self) -> u64 {
        u64::from(self.1) << 32 | u64::from(self.0.number())
    }

    /// A name for a peer to answer with: 24 bits of index under 8 of generation.
    #[inline(always)]
    pub(crate) fn token(self) -> u32 {
        self.1 << 24 | self.0.number()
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
impl<T> Clone for Weak<T> {
    fn clone(&self) -> Self {
        *self
    }
}
impl<T> Copy for Weak<T> {}

/// Some of a slab's values, in the order that they were pushed. A value is in one list at most.
pub(crate) struct List<K> {
    first: Option<Id<K>>,
    last: Option<Id<K>>,
    len: usize,
}

impl<K> Default for List<K> {
    fn default() -> Self {
        Self { first: None, last: None, len: 0 }
    }
}

impl<K> List<K> {
    #[inline(always)]
    pub(crate) fn first(&self) -> Option<Id<K>> {
        self.first
    }

    pub(crate) fn last(&self) -> Option<Id<K>> {
        self.last
    }

    #[inline(always)]
    pub(crate) fn len(&self) -> usize {
        self.len
    }
}

struct Slot<T, K> {
    value: Option<T>,
    generation: u32,
    previous: Option<Id<K>>,
    /// In its list, or among the free slots.
    next: Option<Id<K>>,
}

/// `K` is the kind of its ids, which lets a module hold names of values that it knows nothing else of.
pub(crate) struct Slab<T, K = T> {
    slots: Vec<Slot<T, K>>,
    free: Option<Id<K>>,
}

impl<T, K> Default for Slab<T, K> {
    fn default() -> Self {
        Self { slots: Vec::new(), free: None }
    }
}

impl<T, K> Slab<T, K> {
    pub(crate) fn insert(&mut self, value: T) -> Id<K> {
        self.insert_with(|_| value)
    }

    /// Inserts a value that knows its own place.
    pub(crate) fn insert_with(&mut self, make: impl FnOnce(Weak<K>) -> T) -> Id<K> {
        self.push(&mut List::default(), make).0
    }

    /// Inserts a value at the end of `list`. It is made where it will stay.
    #[inline(always)]
    pub(crate) fn push(&mut self, list: &mut List<K>, make: impl FnOnce(Weak<K>) -> T) -> (Id<K>, &mut T) {
        let id = self.free.unwrap_or_else(|| self.grow());
        let previous = list.last.replace(id);
        match previous {
            Some(last) => self.slots[last.slot()].next = Some(id),
            None => list.first = Some(id),
        }
        list.len += 1;
        let slot = &mut self.slots[id.slot()];
        self.free = slot.next.take();
        slot.previous = previous;
        // A free slot holds nothing to drop.
        std::mem::forget(slot.value.replace(make(Weak(id, slot.generation))));
        (id, slot.value.as_mut().expect("the value just made"))
    }

    #[cold]
    fn grow(&mut self) -> Id<K> {
        self.slots.push(Slot { value: None, generation: 0, previous: None, next: None });
        u32::try_from(self.slots.len()).ok().and_then(Id::new).expect("limits keep a slab under 2^32 values")
    }

    /// Removes a value that is in no list.
    pub(crate) fn remove(&mut self, id: Id<K>) -> T {
        self.remove_from(&mut List { first: Some(id), last: Some(id), len: 1 }, id)
    }

    #[inline(always)]
    pub(crate) fn remove_from(&mut self, list: &mut List<K>, id: Id<K>) -> T {
        self.vacate(list, id).take().expect("a live id")
    }

    /// As [`remove_from`](Self::remove_from), but drops the value where it is.
    #[inline(always)]
    pub(crate) fn drop_from(&mut self, list: &mut List<K>, id: Id<K>) {
        *self.vacate(list, id) = None;
    }

    #[inline(always)]
    fn vacate(&mut self, list: &mut List<K>, id: Id<K>) -> &mut Option<T> {
        let Slot { previous, next, .. } = self.slots[id.slot()];
        match previous {
            Some(previous) => self.slots[previous.slot()].next = next,
            None => list.first = next,
        }
        match next {
            Some(next) => self.slots[next.slot()].previous = previous,
            None => list.last = previous,
        }
        list.len -= 1;
        let slot = &mut self.slots[id.slot()];
        slot.generation = slot.generation.wrapping_add(1);
        slot.next = self.free.replace(id);
        &mut slot.value
    }

    #[inline(always)]
    pub(crate) fn next(&self, id: Id<K>) -> Option<Id<K>> {
        self.slots[id.slot()].next
    }

    pub(crate) fn previous(&self, id: Id<K>) -> Option<Id<K>> {
        self.slots[id.slot()].previous
    }

    /// `first`, and what follows it in its list.
    pub(crate) fn starting_at(&self, first: Option<Id<K>>) -> impl Iterator<Item = Id<K>> {
        std::iter::successors(first, |id| self.next(*id))
    }

    #[inline(always)]
    pub(crate) fn get(&self, id: Id<K>) -> Option<&T> {
        self.slots.get(id.slot())?.value.as_ref()
    }

    #[inline(always)]
    pub(crate) fn get_mut(&mut self, id: Id<K>) -> Option<&mut T> {
        self.slots.get_mut(id.slot())?.value.as_mut()
    }

    pub(crate) fn downgrade(&self, id: Id<K>) -> Weak<K> {
        Weak(id, self.slots[id.slot()].generation)
    }

    /// The id, if the same value is still there.
    #[inline]
    pub(crate) fn upgrade(&self, Weak(id, generation): Weak<K>) -> Option<Id<K>> {
        let slot = self.slots.get(id.slot())?;
        (slot.generation == generation && slot.value.is_some()).then_some(id)
    }

    /// The live value that `token` names. The caller checks that it is the business of whoever asks.
    pub(crate) fn redeem(&self, token: u32) -> Option<Id<K>> {
        Id::new(token & 0xff_ffff)
            .filter(|id| self.get(*id).is_some() && self.downgrade(*id).token() == token)
    }

    pub(crate) fn values(&self) -> impl Iterator<Item = &T> {
        self.slots.iter().filter_map(|slot| slot.value.as_ref())
    }

    /// The ids of the values that pass `test`.
    pub(crate) fn select(&self, test: impl Fn(&T) -> bool) -> Vec<Id<K>> {
        let passing = (1..).zip(&self.slots).filter(|(_, slot)| slot.value.as_ref().is_some_and(&test));
        passing.filter_map(|(number, _)| Id::new(number)).collect()
    }
}

impl<T, K> Index<Id<K>> for Slab<T, K> {
    type Output = T;

    #[inline(always)]
    fn index(&self, id: Id<K>) -> &T {
        self.slots[id.slot()].value.as_ref().expect("a live id")
    }
}

impl<T, K> IndexMut<Id<K>> for Slab<T, K> {
    #[inline(always)]
    fn index_mut(&mut self, id: Id<K>) -> &mut T {
        self.slots[id.slot()].value.as_mut().expect("a live id")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reused_slot_does_not_answer_to_its_old_names() {
        let mut slab = Slab::<char>::default();
        let old = slab.insert('a');
        let weak = slab.downgrade(old);
        let token = weak.token();
        assert!([slab.upgrade(weak), slab.redeem(token)] == [Some(old); 2]);
        slab.remove(old);
        assert!(slab.insert('b') == old);
        assert!([slab.upgrade(weak), slab.redeem(token), slab.redeem(0), slab.redeem(u32::MAX)] == [None; 4]);
    }
}
