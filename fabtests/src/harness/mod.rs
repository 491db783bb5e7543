//! What every case stands on: two sides, the channel between them, and waits that end.

#[macro_use]
pub(crate) mod failure;
#[macro_use]
mod case;

pub(crate) mod channel;
mod known;
mod link;
mod options;
mod pattern;
mod queue;
mod side;
pub(crate) mod supervisor;
mod target;
mod wait;

pub use case::Case;
pub(crate) use case::canonical;
pub use failure::{Failure, Outcome, Verdict};
pub use link::Link;
pub use options::Options;
pub(crate) use options::{Measurement, Percentiles, RmaOperation, Traffic};
pub use pattern::Pattern;
pub use queue::Queue;
pub use side::Side;
pub use target::Target;
pub(crate) use wait::Deadline;
