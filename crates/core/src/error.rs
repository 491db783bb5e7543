//! Errors: a small [`Fault`] for transfers, and a wordy [`Error`] for set-up.

use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::{fmt, io};

use crate::{Address, Memory};

/// The result of a set-up call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong, for a program to act on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, thiserror::Error)]
#[non_exhaustive]
pub enum ErrorKind {
    /// No room now. Read a completion queue, then try again.
    #[error("would block")]
    WouldBlock,
    /// An argument or a setting makes no sense.
    #[error("invalid argument")]
    InvalidArgument,
    /// No provider, or not this one, can do what was asked.
    #[error("unsupported")]
    Unsupported,
    /// The peer is not in the address vector.
    #[error("unknown peer")]
    UnknownPeer,
    /// A size is past its limit in [`Attributes`](crate::Attributes).
    #[error("too large")]
    TooLarge,
    /// The call came too early or too late, such as a send before `connect` or after `close`.
    #[error("wrong call order")]
    WrongState,
    /// The message was longer than the receive buffer.
    #[error("message truncated")]
    Truncated,
    /// The operation was cancelled, or its own endpoint was closed.
    #[error("cancelled")]
    Cancelled,
    /// A deadline passed.
    #[error("timed out")]
    TimedOut,
    /// No link could be made: nobody listens there, or the name does not resolve.
    #[error("unreachable")]
    Unreachable,
    /// The peer refused the connection.
    #[error("rejected")]
    Rejected,
    /// The two sides have different job keys.
    #[error("not authorised")]
    Unauthorised,
    /// The link broke.
    #[error("peer lost")]
    PeerLost,
    /// The peer closed its endpoint in good order.
    #[error("peer closed")]
    PeerClosed,
    /// The peer sent something that the protocol forbids.
    #[error("protocol violation")]
    Protocol,
    /// The target has no open window with that key.
    #[error("no such window")]
    BadKey,
    /// The window lacks the right that the operation needs.
    #[error("access denied")]
    AccessDenied,
    /// The range is not inside the window.
    #[error("out of range")]
    OutOfRange,
    /// The address or the key is taken.
    #[error("in use")]
    InUse,
    /// Memory, locked memory or descriptors ran out.
    #[error("out of resources")]
    Exhausted,
    /// An operation that a counter counts has failed.
    #[error("a counted operation failed")]
    CountedError,
    /// The device reported a failure.
    #[error("device failure")]
    Device,
    /// Another failure of the operating system.
    #[error("system error")]
    System,
    /// The peer cancelled its side of the transfer, or its timeout passed.
    #[error("the peer gave up")]
    PeerGaveUp,
}

impl From<io::ErrorKind> for ErrorKind {
    fn from(kind: io::ErrorKind) -> Self {
        use io::ErrorKind as Io;
        match kind {
            Io::AddrInUse => Self::InUse,
            Io::AddrNotAvailable | Io::InvalidInput => Self::InvalidArgument,
            Io::ConnectionRefused | Io::HostUnreachable | Io::NetworkUnreachable => Self::Unreachable,
            Io::ConnectionReset | Io::ConnectionAborted | Io::BrokenPipe => Self::PeerLost,
            Io::OutOfMemory | Io::StorageFull => Self::Exhausted,
            Io::TimedOut => Self::TimedOut,
            Io::Unsupported => Self::Unsupported,
            _ => Self::System,
        }
    }
}

fn kind_of(error: &io::Error) -> ErrorKind {
    // ENFILE, EMFILE and ENOBUFS, which `std` does not classify.
    match error.raw_os_error() {
        Some(23 | 24 | 105) => ErrorKind::Exhausted,
        _ => error.kind().into(),
    }
}

/// Why a transfer was refused or failed. It is `Copy`, and making one allocates nothing.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Fault {
    kind: ErrorKind,
    os_code: u16,
    /// Zero when no peer is named: nobody can be reached on port 0.
    port: u16,
    ip: [u8; 16],
    /// The second reference makes this one word, which keeps a completion in two cache lines.
    reason: &'static &'static str,
}

impl Fault {
    /// A fault with a fixed explanation: `Fault::new(ErrorKind::TooLarge, &"the inject is too long")`.
    #[inline]
    pub const fn new(kind: ErrorKind, reason: &'static &'static str) -> Self {
        Self { kind, os_code: 0, port: 0, ip: [0; 16], reason }
    }

    /// A fault whose kind and code come from a failed system call.
    pub fn os(reason: &'static &'static str, error: &io::Error) -> Self {
        let os_code = error.raw_os_error().and_then(|code| code.try_into().ok()).unwrap_or(0);
        Self { os_code, ..Self::new(kind_of(error), reason) }
    }

    /// The same fault as another kind.
    #[must_use]
    pub fn with_kind(self, kind: ErrorKind) -> Self {
        Self { kind, ..self }
    }

    /// The same fault, naming the peer if its address is a socket address.
    #[must_use]
    pub fn with_peer(self, peer: &Address) -> Self {
        let Some(socket) = peer.socket() else { return self };
        let ip = match socket.ip() {
            IpAddr::V4(ip) => ip.to_ipv6_mapped(),
            IpAddr::V6(ip) => ip,
        };
        Self { port: socket.port(), ip: ip.octets(), ..self }
    }

    /// What went wrong.
    #[inline]
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// Whether trying again after progress can succeed.
    #[inline]
    pub fn would_block(&self) -> bool {
        self.kind == ErrorKind::WouldBlock
    }

    /// The peer that the fault concerns, if it has a socket address.
    pub fn peer(&self) -> Option<Address> {
        (self.port != 0).then(|| SocketAddr::new(Ipv6Addr::from(self.ip).into(), self.port).into())
    }

    /// The `errno` behind the fault.
    pub fn os_code(&self) -> Option<i32> {
        (self.os_code != 0).then_some(self.os_code.into())
    }

    fn detail(&self) -> String {
        let cause = self.os_code().map(|code| format!(": {}", io::Error::from_raw_os_error(code)));
        let peer = self.peer().map(|peer| format!(" (peer {peer})"));
        format!("{}{}{}", self.reason, cause.unwrap_or_default(), peer.unwrap_or_default())
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.kind, self.detail())
    }
}

impl fmt::Debug for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {}", self.kind, self.detail())
    }
}

impl std::error::Error for Fault {}

/// A post that was not accepted, and the memory that it was given.
#[derive(Debug, thiserror::Error)]
#[error("{fault}")]
#[non_exhaustive]
pub struct Refused {
    /// Why.
    pub fault: Fault,
    /// The caller's memory, untouched.
    pub memory: Memory,
}

impl Refused {
    /// Hands `memory` back.
    #[inline]
    pub fn new(fault: Fault, memory: Memory) -> Self {
        Self { fault, memory }
    }
}

/// A failure to set something up: what failed, why, and what to try.
#[derive(Clone, PartialEq, Eq, thiserror::Error)]
#[error("{kind}: {message}")]
pub struct Error {
    kind: ErrorKind,
    message: String,
}

impl Error {
    /// An error whose message says what failed and why.
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into() }
    }

    /// An error for a system call that failed while doing `what`.
    pub fn os(what: impl fmt::Display, error: impl Into<io::Error>) -> Self {
        let error = error.into();
        Self::new(kind_of(&error), format!("{what}: {error}"))
    }

    /// Adds what to try.
    #[must_use]
    pub fn advise(mut self, advice: impl fmt::Display) -> Self {
        self.message = format!("{}; {advice}", self.message);
        self
    }

    /// What went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// The explanation, without the kind.
    pub fn message(&self) -> &str {
        &self.message
    }
}

// `main` and `unwrap` print errors with `Debug`, so it reads as a sentence.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {}", self.kind, self.message)
    }
}

impl From<Fault> for Error {
    fn from(fault: Fault) -> Self {
        Self::new(fault.kind, fault.detail())
    }
}

impl From<Refused> for Error {
    fn from(refused: Refused) -> Self {
        refused.fault.into()
    }
}

/// The [`Error`] stays inside, for `downcast`.
impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        use io::ErrorKind as Io;
        let kind = match error.kind {
            ErrorKind::WouldBlock => Io::WouldBlock,
            ErrorKind::InvalidArgument | ErrorKind::TooLarge | ErrorKind::OutOfRange => Io::InvalidInput,
            ErrorKind::Unsupported => Io::Unsupported,
            ErrorKind::TimedOut => Io::TimedOut,
            ErrorKind::Unreachable | ErrorKind::Rejected => Io::ConnectionRefused,
            ErrorKind::Unauthorised | ErrorKind::AccessDenied => Io::PermissionDenied,
            ErrorKind::PeerLost => Io::ConnectionReset,
            ErrorKind::PeerClosed => Io::BrokenPipe,
            ErrorKind::Protocol | ErrorKind::Truncated => Io::InvalidData,
            ErrorKind::InUse => Io::AddrInUse,
            ErrorKind::Exhausted => Io::OutOfMemory,
            _ => Io::Other,
        };
        Self::new(kind, error)
    }
}

impl From<Fault> for io::Error {
    fn from(fault: Fault) -> Self {
        Error::from(fault).into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_fault_names_its_cause_and_its_peer() {
        for peer in ["10.1.2.3:4000", "[fd00::7]:9"] {
            let peer: SocketAddr = peer.parse().unwrap();
            let fault = Fault::os(&"reading", &io::Error::from_raw_os_error(104)).with_peer(&peer.into());
            assert_eq!((fault.kind(), fault.peer()), (ErrorKind::PeerLost, Some(peer.into())));
            let text = format!("peer lost: reading: Connection reset by peer (os error 104) (peer {peer})");
            assert_eq!(fault.to_string(), text);
            assert_eq!(Error::from(fault).to_string(), text);
        }
    }

    #[test]
    fn running_out_of_descriptors_is_exhaustion() {
        assert_eq!(Error::os("socket", io::Error::from_raw_os_error(24)).kind(), ErrorKind::Exhausted);
    }
}
