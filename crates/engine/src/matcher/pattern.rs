//! The messages that a receive wants.

use ferrofab_core::RecvOptions;

use crate::index::Key;
use crate::names::RemoteKey;
use crate::remotes::Source;

/// A search looks at this many of the oldest entries before it turns to an index.
pub(super) const SHALLOW: usize = 8;

/// The bits of a tag and of a source that must match. Programs use only a few.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Mask {
    pub(super) tag: u64,
    pub(super) source: Source,
}

impl Mask {
    /// What a message and a receive with this mask have in common if they match. Its top 32 bits are free.
    #[inline(always)]
    pub(super) fn key(self, tag: u64, source: Source) -> Key {
        // A mask takes one half of a source at most.
        let source = source & self.source;
        (tag & self.tag, (source >> 32 | source) & Pattern::ADDRESS)
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Pattern {
    pub(super) tagged: bool,
    pub(super) tag: u64,
    pub(super) source: Source,
    pub(super) mask: Mask,
}

impl Pattern {
    const ADDRESS: Source = u32::MAX as Source;

    /// Without a `source`, it matches any.
    #[inline(always)]
    pub(crate) fn new(options: &RecvOptions, source: Option<Source>) -> Self {
        let by_address = options.any_endpoint && source.is_some_and(|source| source & Self::ADDRESS != 0);
        let half = if by_address { Self::ADDRESS } else { !Self::ADDRESS };
        let mask =
            Mask { tag: options.tag.map_or(0, |_| !options.ignore), source: source.map_or(0, |_| half) };
        Self {
            tagged: options.tag.is_some(),
            tag: options.tag.unwrap_or(0),
            source: source.unwrap_or(0),
            mask,
        }
    }

    #[inline(always)]
    pub(super) fn fits(&self, tag: u64, source: Source) -> bool {
        (self.tag ^ tag) & self.mask.tag | (self.source ^ source) & self.mask.source == 0
    }

    pub(super) fn is_by_address(&self) -> bool {
        self.mask.source == Self::ADDRESS
    }

    /// The remote whose loss fails the receive.
    pub(super) fn remote(&self) -> Option<RemoteKey> {
        RemoteKey::new((self.source >> 32) as u32)
    }
}
