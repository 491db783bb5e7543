//! The collective algorithms, for ferrofab's jobs and its libfabric plug-in. It is no stable API.
//!
//! A [`Collective`] is one rank's part in a group's calls, one call at a time. It does no I/O. Its driver:
//!
//! 1. calls [`start`](Collective::start);
//! 2. posts each [`Transfer`] that [`next_transfer`](Collective::next_transfer) gives, in that order;
//! 3. reports the end of each with [`sent`](Collective::sent), [`received`](Collective::received) or
//!    [`lost`](Collective::lost), and goes back to 2;
//! 4. takes the [`outcome`](Collective::outcome) once there is one.
//!
//! Between two ranks, a group's messages must match its receives in the order posted, and no others. So one tag
//! serves a group. Each message also carries a 32-bit *stamp*, as remote data or in tag bits that receives ignore.
//!
//! # When a rank is lost
//!
//! A rank that finds a peer lost goes through the rest of the call, and sends empty messages whose stamp names
//! that peer. So the news travels as the data would have, nothing needs cancelling, and the survivors stay in step.
//!
//! No call succeeds on any rank before all have entered it, so a rank that was lost before a call fails it on all
//! the others. One that is lost during a call may fail it on only some. A call that succeeds has the right result.

mod call;
mod machine;
mod plan;
mod reduction;

pub use call::Call;
pub use machine::{Collective, Failure, Transfer};
pub use reduction::Reduction;
