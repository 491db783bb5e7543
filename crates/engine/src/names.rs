//! The names by which one owner refers to the values of another, without importing it.

use crate::slab::{Id, Weak};

pub(crate) enum ChannelKind {}
pub(crate) enum EndpointKind {}
pub(crate) enum LinkKind {}
pub(crate) enum MatcherKind {}
pub(crate) enum RemoteKind {}

pub(crate) type ChannelKey = Id<ChannelKind>;
pub(crate) type EndpointKey = Id<EndpointKind>;
pub(crate) type LinkKey = Id<LinkKind>;
pub(crate) type MatcherKey = Id<MatcherKind>;
pub(crate) type RemoteKey = Id<RemoteKind>;

/// Where something that the receiver keeps came from.
#[derive(Clone, Copy)]
pub(crate) struct Origin {
    /// It lives as long as anything is held against it.
    pub(crate) remote: RemoteKey,
    pub(crate) channel: Weak<ChannelKind>,
}
