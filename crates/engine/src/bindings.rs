//! What an endpoint is bound to.

use crate::completions::{Counter, Outlet};
use crate::names::MatcherKey;
use crate::slab::Id;

/// The endpoint's handle keeps all of these alive. Each of its remotes and channels has a copy.
#[derive(Clone, Copy)]
pub(crate) struct Bindings {
    pub(crate) transmit: Id<TransmitContext>,
    pub(crate) matcher: MatcherKey,
    pub(crate) sends: Outlet,
    pub(crate) receives: Outlet,
    pub(crate) reads: Option<Id<Counter>>,
    pub(crate) writes: Option<Id<Counter>>,
    pub(crate) remote_reads: Option<Id<Counter>>,
    pub(crate) remote_writes: Option<Id<Counter>>,
}

/// The depth that the operations of one endpoint, or of several, take up.
pub(crate) struct TransmitContext {
    pub(crate) free: usize,
    pub(crate) depth: usize,
    pub(crate) shared: bool,
}

impl TransmitContext {
    pub(crate) fn new(depth: usize, shared: bool) -> Self {
        Self { free: depth, depth, shared }
    }
}
