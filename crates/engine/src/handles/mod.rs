//! The public traits over a domain: each handle takes its domain's lock and calls in. Waiting, threads and
//! the clock are here, so that the owners below have none.

mod contexts;
mod domain;
mod endpoint;
mod events;
mod fabric;
mod network;
mod queues;
mod shared;
mod vector;
mod waiting;
mod yielding;

use std::any::Any;

pub use fabric::{offer, offer_with_rails};
use ferrofab_core::{Error, ErrorKind, Result};

/// The handle behind a trait object, if this provider made it and `ours` says that it belongs here.
fn own<'a, H: Any>(handle: &'a dyn Any, what: &str, ours: impl FnOnce(&H) -> bool) -> Result<&'a H> {
    let foreign =
        || Error::new(ErrorKind::InvalidArgument, format!("the {what} belongs to another domain or fabric"));
    handle.downcast_ref().filter(|handle| ours(handle)).ok_or_else(foreign)
}
