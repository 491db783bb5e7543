//! Tag matching: receives that wait for a message, and messages that wait for a receive.
//!
//! Exact tags are hashed, so their cost does not grow with the queues. Only wildcards scan.

mod chains;
mod posted;
#[cfg(test)]
mod tests;
mod unexpected;

pub(crate) use posted::{Posted, PostedId};
pub(crate) use unexpected::Unexpected;

/// A sender: any number but [`ANY`].
pub(crate) type Source = u32;

pub(crate) const ANY: Source = 0;

/// The messages that a receive wants.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Pattern {
    pub(crate) tag: u64,
    pub(crate) ignore: u64,
    pub(crate) source: Source,
}

impl Pattern {
    #[inline]
    fn fits(&self, tag: u64, source: Source) -> bool {
        (self.tag ^ tag) & !self.ignore == 0 && (self.source == ANY || self.source == source)
    }
}
