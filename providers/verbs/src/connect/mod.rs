//! Setting links up: finding the peer, swapping what its queue pair needs to know, and hearing of its end.

mod card;
mod cm;
mod hello;
mod parts;
mod tcp;

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use ferrofab_core::{Address, Error, ErrorKind, Fault, Result};
use ferrofab_engine::{LinkId, ListenerId, Sink};
use ferrofab_os::Poller;

use crate::Device;
use crate::links::Links;
use crate::settings::Setup;

/// The token of a connector's descriptor in the transport's poller.
pub(crate) const TOKEN: u64 = 0;

const NO_ANSWER: Fault = Fault::new(
    ErrorKind::Unreachable,
    &"the peer's host did not answer within connect_timeout; check that it is up, with RDMA at that address",
);
const ABANDONED: Fault = Fault::new(ErrorKind::PeerLost, &"the peer did not complete the connection");
const MISPLACED: Fault = Fault::new(
    ErrorKind::InvalidArgument,
    &"the request came in on another RDMA port than the accepting domain's, or with another verbs_connect",
);

/// An incoming connection on its way to the transport that accepts it. Dropping it refuses.
pub struct Pending(Request);

enum Request {
    Cm(cm::Request),
    Tcp(tcp::Request),
}

/// What a connector reports to while it polls.
pub(crate) struct Report<'a> {
    pub(crate) sink: &'a mut dyn Sink,
    /// A transport that has only listened has none.
    pub(crate) links: Option<&'a mut Links>,
    /// Set when the device has been removed.
    pub(crate) device_gone: bool,
}

impl Report<'_> {
    /// Fails a link that has a queue pair.
    fn fail(&mut self, link: LinkId, fault: Fault) {
        if let Some(links) = &mut self.links {
            links.fail(link, fault);
        }
    }
}

/// A way to set links up. A link that is dialled or accepted has its queue pair in [`Links`] already.
pub(crate) trait Connector: Send {
    fn listen(&mut self, listener: ListenerId, address: SocketAddr) -> Result<SocketAddr>;

    fn unlisten(&mut self, listener: ListenerId);

    fn dial(&mut self, link: LinkId, from: SocketAddr, to: SocketAddr, greeting: &[u8]) -> Result<(), Fault>;

    fn detach(&mut self, link: LinkId) -> Option<Pending>;

    fn accept(&mut self, link: LinkId, pending: Pending, links: &mut Links) -> Result<(), Fault>;

    fn reject(&mut self, link: LinkId, parting: &[u8]);

    /// Whether the dialler has yet to ask for the rest of a parting.
    fn is_rejecting(&self, _link: LinkId) -> bool {
        false
    }

    /// Forgets a link, which the peer then learns.
    fn close(&mut self, link: LinkId);

    /// Handles what has made its descriptor readable.
    fn poll(&mut self, report: &mut Report<'_>);

    /// Whether any link is being set up.
    fn is_busy(&self) -> bool;

    /// Called once a [`tick_period`] while it is busy.
    fn tick(&mut self, report: &mut Report<'_>);
}

/// The connector that the settings ask for, with its descriptor in `poller`.
pub(crate) fn connector(device: &Arc<Device>, poller: &Poller) -> io::Result<Box<dyn Connector>> {
    Ok(match device.config.setup {
        Setup::RdmaCm => Box::new(cm::Cm::new(device, poller)?),
        Setup::Tcp => Box::new(tcp::Tcp::new(device, poller)?),
    })
}

pub(crate) fn tick_period(device: &Device) -> Duration {
    (device.config.timeouts.connect / 8).min(Duration::from_secs(4))
}

/// The socket address to listen on. A link must arrive on this device, so "any address" means its own.
pub(crate) fn listen_address(device: &Device, address: &Address) -> Result<SocketAddr> {
    let invalid = || Error::new(ErrorKind::InvalidArgument, format!("{address} is not a socket address"));
    let address = address.socket().ok_or_else(invalid)?;
    Ok(if address.ip().is_unspecified() {
        with_port(device.interface().address, address.port())
    } else {
        device.interface().scoped(address, true)
    })
}

/// Whether a deadline of `connect_timeout` would pass before the tick after this many.
fn is_overdue(device: &Device, ticks: u32) -> bool {
    tick_period(device) * (ticks + 1) > device.config.timeouts.connect
}

fn with_port(mut address: SocketAddr, port: u16) -> SocketAddr {
    address.set_port(port);
    address
}

/// The two ends of a dial.
pub(crate) fn dial_addresses(
    device: &Device,
    from: Option<&Address>,
    to: &Address,
) -> Result<(SocketAddr, SocketAddr), Fault> {
    let invalid = Fault::new(ErrorKind::InvalidArgument, &"the peer's address is not a socket address");
    let to = to.socket().ok_or(invalid)?;
    let from = from.and_then(Address::socket).filter(|from| !from.ip().is_unspecified());
    let from = with_port(from.unwrap_or(device.interface().address), 0);
    if from.is_ipv4() != to.is_ipv4() {
        let reason = &"one address is IPv4 and the other IPv6; name a source of the peer's kind in the hints";
        return Err(Fault::new(ErrorKind::Unreachable, reason));
    }
    Ok((device.interface().scoped(from, true), device.interface().scoped(to, true)))
}
