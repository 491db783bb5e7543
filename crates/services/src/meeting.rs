//! Listening and dialling by name, and telling one service's peers from strangers.
//!
//! A connection's private data starts with four letters and a version, which is 1: `FFST` for a stream, `FFPM` for
//! published memory, and `FFPF` for frames.

use std::sync::Arc;
use std::time::{Duration, Instant};

use ferrofab::{
    Address, ConnectionRequest, Endpoint, Error, ErrorKind, Event, EventQueue, Fabric, Hints, Result,
};

/// Connections that may be in their handshake at once. Past this, the oldest is dropped.
pub const MOST_HANDSHAKES: usize = 256;

/// A protocol. Its requests start with its magic and its version.
pub struct Protocol {
    pub magic: [u8; 4],
    pub version: u8,
    /// It goes into rejections, which on the first release's verbs have 44 bytes.
    pub name: &'static str,
}

impl Protocol {
    pub fn greeting(&self, rest: &[u8]) -> Vec<u8> {
        [&self.magic[..], &[self.version], rest].concat()
    }

    /// What follows the greeting in `data`, or the reason to reject it.
    pub fn check<'a>(&self, data: &'a [u8]) -> Result<&'a [u8], String> {
        match data.strip_prefix(&self.magic) {
            Some([version, rest @ ..]) if *version == self.version => Ok(rest),
            Some(_) => Err(format!("this speaks {} version {}", self.name, self.version)),
            None => Err(format!("this speaks only {}", self.name)),
        }
    }

    /// The request, with what follows its greeting as `parse` reads it. Any other is rejected with the reason.
    pub fn admit<T>(
        &self,
        request: ConnectionRequest,
        parse: impl Fn(&[u8]) -> Option<T>,
    ) -> Option<(ConnectionRequest, T)> {
        match self
            .check(&request.data)
            .and_then(|rest| parse(rest).ok_or_else(|| "a malformed request".into()))
        {
            Ok(parsed) => Some((request, parsed)),
            // A reason that is too long is left out, and the peer is rejected all the same.
            Err(reason) => request.reject(reason.as_bytes()).ok().and(None),
        }
    }
}

/// The time that is left of `limit`, or an error that says what took too long.
pub fn time_left(start: Instant, limit: Option<Duration>, what: &str) -> Result<Option<Duration>> {
    let late = |limit| Error::new(ErrorKind::TimedOut, format!("{what} took more than {limit:?}"));
    limit.map(|limit| limit.checked_sub(start.elapsed()).ok_or_else(|| late(limit))).transpose()
}

/// The best fabric that reaches `name`, which is `host:port`, and the address to connect to.
pub fn route(hints: &Hints, name: &str) -> Result<(Arc<dyn Fabric>, Address)> {
    let addresses = Address::resolve(name)?;
    let fabric = ferrofab::open(&hints.clone().destination(name))?;
    let family = |address: &Address| address.socket().map(|socket| socket.is_ipv4());
    let best = addresses.into_iter().min_by_key(|address| family(address) != family(&fabric.info().address));
    Ok((fabric, best.ok_or_else(|| Error::new(ErrorKind::Unreachable, format!("{name:?} has no address")))?))
}

/// Connects the only endpoint of `events`, and returns the listener's private data.
pub fn dial(
    (endpoint, events): (&dyn Endpoint, &dyn EventQueue),
    (address, greeting): (&Address, &[u8]),
    timeout: Option<Duration>,
) -> Result<Vec<u8>> {
    let start = Instant::now();
    endpoint.connect(address, greeting)?;
    loop {
        match events.wait(time_left(start, timeout, &format!("connecting to {address}"))?)? {
            Some(Event::Connected { data, .. }) => return Ok(data),
            Some(Event::Failed { fault, data, .. }) if data.is_empty() => return Err(fault.into()),
            Some(Event::Failed { fault, data, .. }) => {
                return Err(Error::from(fault).advise(format_args!("it says: {}", data.escape_ascii())));
            }
            _ => {}
        }
    }
}
