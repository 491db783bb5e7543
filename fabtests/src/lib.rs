//! The conformance suite of ferrofab, for any [`Provider`](ferrofab_core::Provider).
//!
//! [`conformance!`] attaches the whole suite to a provider's crate as ordinary tests. The `fabtest` binary
//! runs the same cases between two processes or two hosts.
//!
//! A [`Case`] is one function that both sides run:
//!
//! ```
//! use fabtest::{Case, Outcome, Side};
//!
//! fn one_message(side: &Side) -> Outcome {
//!     let link = side.link()?;
//!     if side.is_client() {
//!         link.send(side.pattern(1).bytes(100), &link.to())?;
//!         link.queue.success()?;
//!     } else {
//!         link.recv(Vec::with_capacity(100), &link.any())?;
//!         side.pattern(1).check(link.queue.success()?.bytes(), 100)?;
//!     }
//!     link.queue.expect_silence()
//! }
//!
//! let case = Case::new(one_message).named("one_message");
//! ```

#[macro_use]
mod harness;

mod bench;
#[cfg(feature = "cli")]
pub mod cli;
mod faults;
mod functional;
mod shared_ctx;
mod sweep;
mod unit;

use harness::RmaOperation;
pub use harness::{Case, Failure, Link, Options, Outcome, Pattern, Queue, Side, Target, Verdict};

/// Every case, in the order that `fabtest run` takes them.
pub fn cases() -> Vec<Case> {
    [unit::cases(), functional::cases(), sweep::cases(), shared_ctx::cases(), faults::cases(), bench::cases()]
        .concat()
}

/// The case of this name, typed in any letter case, with `-` or `_`, and with or without `fi_`.
pub fn case(name: &str) -> Option<Case> {
    let name = harness::canonical(name);
    cases().into_iter().find(|case| case.name() == name)
}

/// Attaches the whole suite to a provider, as a module `conformance` with one `#[test]` for each case. A later
/// release may add cases.
///
/// The argument is a [`Provider`](ferrofab_core::Provider), or a [`Target`] for one with hints of its own.
/// So `tests/conformance.rs` can be the one line `fabtest::conformance!(my_crate::MyProvider);`.
#[macro_export]
macro_rules! conformance {
    ($provider:expr) => {
        mod conformance {
            #[allow(unused_imports)]
            use super::*;

            fn conformance_target() -> $crate::Target {
                $crate::Target::from($provider)
            }
            $crate::__unit! {}
            $crate::__functional! {}
            $crate::__sweep! {}
            $crate::__shared_ctx! {}
            $crate::__faults! {}
            $crate::__bench! {}
        }
    };
}
