//! How one side of a case fails, and what the two sides' outcomes come to.

use std::fmt;
use std::panic::Location;

use ferrofab_core::{Error, ErrorKind, Fault, Info, Refused};
use serde::{Deserialize, Serialize};

/// How one side of a case, or one step of it, ended.
pub type Outcome<T = ()> = Result<T, Failure>;

/// Fails the case unless the condition holds. A format string may follow.
#[macro_export]
macro_rules! ensure {
    ($condition:expr $(,)?) => {
        $crate::ensure!($condition, "`{}` does not hold", stringify!($condition))
    };
    ($condition:expr, $($message:tt)+) => {
        match $condition {
            true => {}
            false => return Err($crate::Failure::new(format!($($message)+))),
        }
    };
}

/// Fails the case unless the first value equals the second. A format string may follow, to name the first.
#[macro_export]
macro_rules! ensure_eq {
    ($found:expr, $expected:expr $(,)?) => {
        $crate::ensure_eq!($found, $expected, "`{}`", stringify!($found))
    };
    ($found:expr, $expected:expr, $($what:tt)+) => {
        match (&$found, &$expected) {
            (found, expected) => {
                $crate::ensure!(*found == *expected, "{} is {found:?}, not {expected:?}", format_args!($($what)+))
            }
        }
    };
}

/// Fails the case unless the result is an `Error`, `Fault` or `Refused` of this kind. It gives that error.
#[macro_export]
macro_rules! ensure_err {
    ($result:expr, $kind:expr $(,)?) => {
        $crate::Failure::expected($result, $kind, stringify!($result))?
    };
}

/// How much a failure says about the cause, from least to most.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) enum Weight {
    /// This side stopped only because the other did.
    Echo,
    /// The provider does not claim what the case needs.
    Unclaimed,
    /// What a failure of the other side would also look like: a wait that ran out, or a lost or refused link.
    Symptom,
    Cause,
}

/// Why one side of a case stopped. `?` makes one from the library's errors, and notes the line.
#[derive(Clone, Serialize, Deserialize)]
pub struct Failure(Box<Detail>);

#[derive(Clone, Serialize, Deserialize)]
struct Detail {
    weight: Weight,
    message: String,
}

impl Failure {
    /// A failure at the caller's line.
    #[track_caller]
    pub fn new(message: impl fmt::Display) -> Self {
        Self::here(Weight::Cause, message)
    }

    #[track_caller]
    pub(crate) fn here(weight: Weight, message: impl fmt::Display) -> Self {
        let at = Location::caller();
        let file = at.file().rsplit_once("src/").map_or(at.file(), |(_, file)| file);
        Self::plain(weight, format!("{message} ({file}:{})", at.line()))
    }

    pub(crate) fn plain(weight: Weight, message: impl fmt::Display) -> Self {
        Self(Box::new(Detail { weight, message: message.to_string() }))
    }

    pub(crate) fn unclaimed(info: &Info, what: impl fmt::Display) -> Self {
        Self::plain(Weight::Unclaimed, format!("{} does not claim {what}", info.provider))
    }

    pub(crate) fn weight(&self) -> Weight {
        self.0.weight
    }

    /// Says what the case was doing, such as which step of a sweep.
    #[must_use]
    pub fn during(mut self, what: impl fmt::Display) -> Self {
        self.0.message = format!("{what}: {}", self.0.message);
        self
    }

    #[doc(hidden)]
    #[track_caller]
    pub fn expected<T, E: HasKind>(result: Result<T, E>, kind: ErrorKind, call: &str) -> Outcome<E> {
        match result {
            Err(error) if error.kind() == kind => Ok(error),
            Err(error) => Err(Self::new(format!("`{call}` should fail as {kind:?}, and gave: {error}"))),
            Ok(_) => Err(Self::new(format!("`{call}` should fail as {kind:?}, and succeeded"))),
        }
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&printable(&self.0.message))
    }
}

impl fmt::Debug for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// Text that a terminal, a log or an XML file can take as it is, whoever wrote it.
pub(crate) fn printable(text: &str) -> String {
    const LIMIT: usize = 4000;
    let mut shown = String::new();
    for c in text.chars().take(LIMIT) {
        if matches!(c, '"' | '\'' | '\\') { shown.push(c) } else { shown.extend(c.escape_debug()) }
    }
    if text.chars().nth(LIMIT).is_some() {
        shown.push_str("...");
    }
    shown
}

/// The library's three error types.
#[doc(hidden)]
pub trait HasKind: fmt::Display {
    fn kind(&self) -> ErrorKind;
}

macro_rules! library_errors {
    ($($ty:ty: $error:ident => $kind:expr;)*) => {$(
        impl HasKind for $ty {
            fn kind(&self) -> ErrorKind {
                let $error = self;
                $kind
            }
        }

        impl From<$ty> for Failure {
            #[cold]
            #[track_caller]
            fn from(error: $ty) -> Self {
                let lost = matches!(HasKind::kind(&error), ErrorKind::PeerLost | ErrorKind::PeerClosed | ErrorKind::Unreachable);
                Self::here(if lost { Weight::Symptom } else { Weight::Cause }, error)
            }
        }
    )*};
}

library_errors! {
    Error: error => Error::kind(error);
    Fault: fault => Fault::kind(fault);
    Refused: refused => refused.fault.kind();
}

impl From<std::io::Error> for Failure {
    #[track_caller]
    fn from(error: std::io::Error) -> Self {
        Self::new(error)
    }
}

impl From<rustix::io::Errno> for Failure {
    #[track_caller]
    fn from(error: rustix::io::Errno) -> Self {
        Self::new(error)
    }
}

/// How a case ended, on both sides together.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Verdict {
    /// Both sides passed.
    Passed,
    /// Why it failed, with the likelier cause first.
    Failed(String),
    /// What the case needs and the provider does not claim.
    Unsupported(String),
    /// It failed for a fault of the library under the provider, which this names.
    KnownFailure(String),
}

impl Verdict {
    pub(crate) fn of(client: Outcome, server: Outcome) -> Self {
        let sides = [("client", client), ("server", server)];
        let mut failures: Vec<_> =
            sides.into_iter().filter_map(|(side, outcome)| Some((side, outcome.err()?))).collect();
        failures.sort_by_key(|(_, failure)| std::cmp::Reverse(failure.weight()));
        let text = match &failures[..] {
            [] => return Self::Passed,
            [(_, first), (_, second)] if first.0.message == second.0.message => first.to_string(),
            [(one, first), (other, second)] if second.weight() != Weight::Echo => {
                format!("{one}: {first}; {other}: {second}")
            }
            [(side, failure), ..] => format!("{side}: {failure}"),
        };
        if failures[0].1.weight() == Weight::Unclaimed { Self::Unsupported(text) } else { Self::Failed(text) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_cause_comes_before_its_symptom_and_an_echo_is_left_out() {
        let fail = |weight, text| Err(Failure::plain(weight, text));
        let failed = |text: &str| Verdict::Failed(text.into());
        assert_eq!(Verdict::of(Ok(()), Ok(())), Verdict::Passed);
        assert_eq!(Verdict::of(fail(Weight::Echo, "a"), fail(Weight::Cause, "b")), failed("server: b"));
        let both = Verdict::of(fail(Weight::Symptom, "a"), fail(Weight::Cause, "b"));
        assert_eq!(both, failed("server: b; client: a"));
        let skipped = Verdict::of(fail(Weight::Unclaimed, "a"), fail(Weight::Echo, "b"));
        assert_eq!(skipped, Verdict::Unsupported("client: a".into()));
        let hidden = Verdict::of(fail(Weight::Unclaimed, "a"), fail(Weight::Cause, "b"));
        assert_eq!(hidden, failed("server: b; client: a"));
    }

    #[test]
    fn a_peers_text_cannot_drive_the_terminal() {
        assert_eq!(printable("é \"a\"\x1b[2J\n\u{202e}\u{ffff}"), "é \"a\"\\u{1b}[2J\\n\\u{202e}\\u{ffff}");
        assert_eq!(printable(&"x".repeat(1 << 20)).len(), 4003);
    }
}
