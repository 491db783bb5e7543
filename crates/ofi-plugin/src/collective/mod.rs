//! `FI_COLLECTIVE`, on the algorithms of `ferrofab-collective`.
//!
//! A domain that asks for it gets a second domain of the library's, and each of its endpoints a *companion* there, at the
//! next port. All collective traffic runs between companions. So it meets none of the program's receives, queues, counters
//! or locks, and the other calls need no test for it.

mod calls;
mod companion;
mod driver;
mod group;
mod join;
mod set;

pub(crate) use calls::{OPS, query};
pub(crate) use companion::Companion;
pub(crate) use driver::Driver;
pub(crate) use join::join;
pub(crate) use set::open as open_set;
