//! The listeners and the dials of a transport that has an RDMA port.

use std::net::{IpAddr, SocketAddr};

use ferrofab_core::{Address, ErrorKind, Fault, Result};
use ferrofab_engine::{ENQUIRY, LinkId, ListenerId, Sink, Transport};
use ferrofab_tcp::TcpTransport;
use ferrofab_verbs::{Device, VerbsTransport};

use crate::directions::{self, Detour, Next, Shunned};
use crate::reasons;
use crate::routes::{Fresh, Routes, Way};

pub(crate) struct Rdma {
    pub(crate) verbs: VerbsTransport,
    device: Device,
    /// The address that the offer has.
    home: IpAddr,
    shunned: Shunned,
}

impl Rdma {
    pub(crate) fn open(device: &Device, home: IpAddr) -> Result<Self> {
        let mut device = device.clone();
        if !device.is_told_to_connect_over_tcp() {
            device.shorten_dials();
        }
        Ok(Self { verbs: device.open()?, device, home, shunned: Shunned::default() })
    }

    /// With `verbs_connect=tcp`, verbs has the endpoint's TCP port, so there is no other way.
    pub(crate) fn is_alone(&self) -> bool {
        self.device.is_told_to_connect_over_tcp()
    }

    /// Whether the program's own memory can be registered without its knowledge.
    pub(crate) fn may_register(&self) -> bool {
        !self.device.hides_pages_from_forks()
    }

    /// Adds a listener to that of tcp, which was `wanted` at one address and is `bound` at another.
    pub(crate) fn listen(
        &mut self,
        listener: ListenerId,
        wanted: &Address,
        bound: &Address,
        routes: &mut Routes,
    ) {
        let mut address = self.device.interface().address;
        // One that is asked for at another address stays on that network.
        let fits = |ip: IpAddr| ip.is_unspecified() || ip == self.home || ip == address.ip();
        let Some(bound) = bound.socket().filter(|_| wanted.socket().is_some_and(|it| fits(it.ip()))) else {
            return;
        };
        // At the same port, peers that have verbs alone find it too. An iWARP adapter would take tcp's connections there.
        let port = if self.device.is_iwarp() { 0 } else { bound.port() };
        let mut at = |port| {
            address.set_port(port);
            self.verbs.listen(listener, &address.into())
        };
        match at(port).or_else(|_| at(0)) {
            Ok(address) => {
                routes
                    .directions
                    .insert(listener.0, directions::encode(self.device.connects_over_tcp(), &address));
            }
            Err(error) => reasons::warn_of_listener(error),
        }
    }

    /// Starts a dial with an enquiry, unless that is of no use. Returns whether it has.
    pub(crate) fn enquire(
        &mut self,
        (link, detour): (LinkId, Detour),
        tcp: &mut TcpTransport,
        routes: &mut Routes,
    ) -> Result<bool, Fault> {
        if detour.to.socket().is_none_or(|to| to.ip().is_loopback() || self.shunned.directed.has(to.ip())) {
            return Ok(false);
        }
        let mut detour = Box::new(detour);
        let is_near = |to: SocketAddr| self.device.interface().is_on_network(to.ip());
        detour.may_go_blind = cfg!(feature = "verbs") || detour.to.socket().is_some_and(is_near);
        if let Err(fault) = tcp.connect(link, None, &detour.to, &ENQUIRY) {
            detour.end(fault);
        }
        routes.fresh.insert(link.0, Fresh::Detour(detour));
        self.go_on(link, tcp, routes).map(|()| true)
    }

    /// Takes the next steps of a dial, until one is under way.
    fn go_on(&mut self, link: LinkId, tcp: &mut TcpTransport, routes: &mut Routes) -> Result<(), Fault> {
        let Some(Fresh::Detour(mut detour)) = routes.fresh.remove(link.0) else { return Ok(()) };
        while let Some(next) = detour.next(self.device.connects_over_tcp(), &mut self.shunned) {
            match routes.way(link) {
                Way::Verbs => self.verbs.close(link),
                _ => tcp.close(link),
            };
            routes.set(link, Way::Tcp);
            match next {
                Next::Verbs(address) => match self.verbs.connect(link, None, &address, &detour.greeting) {
                    Ok(()) => routes.set(link, Way::Verbs),
                    Err(fault) => _ = detour.end(fault),
                },
                Next::Tcp(reason) => {
                    reason.into_iter().for_each(|fault| reasons::warn_of_no_route(detour.to.clone(), fault));
                    let dialled = tcp.connect(link, detour.from.as_ref(), &detour.to, &detour.greeting);
                    return dialled.inspect(|()| routes.ungreeted.push(link));
                }
                Next::Fail(fault) => return Err(fault),
            }
        }
        routes.fresh.insert(link.0, Fresh::Detour(detour));
        Ok(())
    }

    /// Answers the enquiries that a poll brought, and goes on with the dials whose step ended in it.
    #[cold]
    pub(crate) fn attend(&mut self, tcp: &mut TcpTransport, routes: &mut Routes, sink: &mut impl Sink) {
        while let Some(link) = routes.due.pop() {
            if let Some(&Fresh::Enquirer(listener)) = routes.fresh.get(link.0) {
                // A connection that fails later may be the only one that the program accepts.
                let directions = routes.directions.get(listener.0).filter(|_| self.verbs.can_link());
                tcp.reject(link, directions.map_or(directions::NONE, Vec::as_slice));
                sink.closed(link, Fault::new(ErrorKind::PeerClosed, &"the peer only asked the way"));
            } else if let Err(fault) = self.go_on(link, tcp, routes) {
                sink.closed(link, fault);
            }
        }
    }
}
