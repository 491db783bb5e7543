//! A transport's links, by their small numbers.

/// Values under numbers that somebody else keeps small.
#[derive(Debug)]
pub struct Table<T>(Vec<Option<T>>);

impl<T> Default for Table<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<T> Table<T> {
    /// Puts `value` under `number`, in place of what was there.
    pub fn insert(&mut self, number: u32, value: T) -> &mut T {
        let index = number as usize;
        self.0.resize_with(self.0.len().max(index + 1), || None);
        self.0[index].insert(value)
    }

    /// Takes out the value under `number`.
    pub fn remove(&mut self, number: u32) -> Option<T> {
        self.0.get_mut(number as usize)?.take()
    }

    /// The value under `number`.
    #[inline(always)]
    pub fn get(&self, number: u32) -> Option<&T> {
        self.0.get(number as usize)?.as_ref()
    }

    /// The value under `number`.
    #[inline(always)]
    pub fn get_mut(&mut self, number: u32) -> Option<&mut T> {
        self.0.get_mut(number as usize)?.as_mut()
    }

    /// Every value, with its number.
    pub fn iter_mut(&mut self) -> impl Iterator<Item = (u32, &mut T)> {
        (0..).zip(&mut self.0).filter_map(|(number, value)| Some((number, value.as_mut()?)))
    }
}
