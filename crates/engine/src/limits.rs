//! The engine's fixed limits.

/// The longest message or RMA operation.
pub(crate) const MAX_MESSAGE: usize = isize::MAX as usize;
/// The longest payload of one frame, and the most byte credit that a link can have.
pub(crate) const MAX_PAYLOAD: usize = 1 << 30;
pub(crate) const MAX_INJECT: usize = 4096;
/// Operand bytes in one atomic operation.
pub(crate) const MAX_ATOMIC: usize = 4096;
/// Parts in a scatter or gather list.
pub(crate) const MAX_PARTS: usize = 256;
pub(crate) const MAX_PRIVATE_DATA: usize = 256;
/// The deepest context, and the most operations in a domain: their wire ids have 24 bits of index.
pub(crate) const MAX_DEPTH: usize = (1 << 24) - 2;
/// The copies of injects that one link keeps while it is backed up.
pub(crate) const MAX_INJECT_BACKLOG: usize = 256 << 10;
/// Incoming links that have not yet proved who they are. Past this, the oldest is closed.
pub(crate) const MAX_STRANGERS: usize = 1024;
/// Events that may wait in a queue before connection requests are turned away.
pub(crate) const MAX_WAITING_EVENTS: usize = 4096;
/// The same for the news that an RDM peer has gone.
pub(crate) const MAX_WAITING_DEPARTURES: usize = 1 << 18;
/// The longest job key file. A mistyped path may name a device that never ends.
pub(crate) const MAX_KEY_FILE: usize = 64 << 10;
/// A run of a list or a view that is shorter than this is gathered with the next, since a copy costs less than a call.
pub(crate) const SHORT_RUN: usize = 1024;
/// The bytes that are gathered at a time.
pub(crate) const MAX_GATHERED: usize = 64 << 10;
