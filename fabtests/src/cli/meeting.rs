//! How the two sides find each other: as parent and child, or over TCP.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::{AsFd, OwnedFd};
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::time::{Duration, Instant};

use ferrofab_core::{Address, ErrorKind};
use socket2::{Domain, Socket, Type};

use super::plan::Plan;
use super::{Stop, note};
use crate::harness::channel::{Channel, Kind, readable};

const PORT: u16 = 9228;
/// How long a client keeps knocking, since both sides are often started at once.
const KNOCKING: Duration = Duration::from_secs(5);
/// The least time that the other side gets to start up and answer, however short the timeout.
const STARTING: Duration = Duration::from_secs(10);

/// The other side.
pub struct Partner {
    pub channel: Arc<Channel>,
    /// This side's address and the other's, unless they are parent and child.
    pub addresses: Option<(IpAddr, IpAddr)>,
    /// How messages name it.
    name: String,
    child: Option<Child>,
}

impl Partner {
    fn new(socket: Socket, plan: &Plan<'_>, name: String, child: Option<Child>) -> io::Result<Self> {
        let ip =
            |address: io::Result<socket2::SockAddr>| Some(address.ok()?.as_socket()?.ip().to_canonical());
        let addresses = ip(socket.local_addr()).zip(ip(socket.peer_addr()));
        if addresses.is_some() {
            socket.set_tcp_nodelay(true)?;
        }
        let channel = Arc::new(Channel::new(socket, plan.options.timeout.max(STARTING))?);
        Ok(Self { channel, addresses, name, child })
    }

    fn greeted(self) -> Result<Self, String> {
        match self.channel.greet() {
            Ok(()) => Ok(self),
            Err(error) => Err(self.lose(&error)),
        }
    }

    /// Starts this executable again, as the server.
    pub fn child(plan: &Plan<'_>) -> Result<Self, Stop> {
        let start = || {
            let (near, far) = Socket::pair(Domain::UNIX, Type::STREAM, None)?;
            let mut command = Command::new(std::env::current_exe()?);
            command.arg("--child").args(std::env::args_os().skip(1));
            let child = command.stdin(OwnedFd::from(far)).stdout(Stdio::null()).spawn()?;
            Self::new(near, plan, format!("process {}", child.id()), Some(child))
        };
        let partner = start().map_err(|error| Stop::failed(format!("starting the server: {error}")))?;
        partner.greeted().map_err(Stop::failed)
    }

    pub fn parent(plan: &Plan<'_>) -> Result<Self, Stop> {
        let adopt = || {
            // Had the parent died before this, the channel would be closed.
            rustix::process::set_parent_process_death_signal(Some(rustix::process::Signal::KILL))?;
            Self::new(io::stdin().as_fd().try_clone_to_owned()?.into(), plan, "the parent".into(), None)
        };
        let partner = adopt().map_err(|error| Stop::usage(format!("--child is fabtest's own: {error}")))?;
        partner.greeted().map_err(Stop::failed)
    }

    /// Connects to the server at `host`.
    pub fn server(plan: &Plan<'_>, host: &str) -> Result<Self, Stop> {
        let (servers, sources) = (resolve(host, plan.args.port, PORT)?, sources(plan, 0)?);
        let start = Instant::now();
        loop {
            let mut failures = Vec::new();
            let mut refused = false;
            for server in &servers {
                let same_family = sources.iter().find(|source| source.is_ipv4() == server.is_ipv4());
                let source = same_family.or(sources.first());
                let socket = dial(source, server, plan.options.timeout);
                match socket.and_then(|socket| Self::new(socket, plan, server.to_string(), None)) {
                    Ok(partner) => return partner.greeted().map_err(Stop::failed),
                    Err(error) => {
                        refused |= error.kind() == io::ErrorKind::ConnectionRefused;
                        failures.push(format!("{server}: {error}"));
                    }
                }
            }
            if !refused || start.elapsed() >= KNOCKING.min(plan.options.timeout) {
                let advice = "start the same command there with --server in place of the host";
                return Err(Stop::failed(format!(
                    "cannot reach a server at {}; {advice}",
                    failures.join(", ")
                )));
            }
            std::thread::sleep(Duration::from_millis(50));
        }
    }

    /// Waits for a client: for ever, unless the command line has a timeout.
    pub fn client(plan: &Plan<'_>) -> Result<Self, Stop> {
        let mut attempts = sources(plan, PORT)?.into_iter().map(|address| {
            listen(address)
                .map_err(|error| format!("cannot listen at {address}: {error}; -s and -B choose where"))
        });
        let first = attempts.next().unwrap_or(Err("-s names no address".into()));
        let (listener, address) =
            first.or_else(|why| attempts.find_map(Result::ok).ok_or(why)).map_err(Stop::failed)?;
        note(&format!("waiting for a client at {address}"));
        let (start, patience) = (Instant::now(), plan.args.timeout.unwrap_or(Duration::MAX));
        while let Some(left) = patience.checked_sub(start.elapsed()) {
            if !readable(&[listener.as_fd()], left.min(Duration::from_secs(3600))) {
                continue;
            }
            let partner = listener.accept().and_then(|(socket, from)| {
                let name = from.as_socket().map(|from| Address::from(from).to_string());
                Self::new(socket, plan, name.unwrap_or_default(), None)
            });
            match partner.map(Self::greeted) {
                Ok(Ok(partner)) => return Ok(partner),
                Ok(Err(why)) => note(&format!("{why}; still waiting")),
                Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
                Err(error) => return Err(Stop::failed(format!("accepting a client: {error}"))),
            }
        }
        Err(Stop::failed(format!("no client came in {patience:?}")))
    }

    /// Gives up on it, and says why.
    pub fn lose(mut self, error: &io::Error) -> String {
        let gone = error.kind() == io::ErrorKind::UnexpectedEof;
        match self
            .child
            .as_mut()
            .filter(|_| gone)
            .and_then(|child| child.kill().and_then(|()| child.wait()).ok())
        {
            Some(status) => format!("{} ended with {status}", self.name),
            None => format!("{}: {error}", self.name),
        }
    }

    /// Tells a server that there are no more cases, and lets a child exit by itself.
    pub fn part(mut self) {
        if let (Ok(()), Some(child)) = (self.channel.send(Kind::Goodbye, &[]), &mut self.child)
            && self.channel.receive().is_err_and(|error| error.kind() == io::ErrorKind::UnexpectedEof)
        {
            let _ = child.wait();
        }
    }
}

impl Drop for Partner {
    fn drop(&mut self) {
        if let Some(child) = &mut self.child {
            let _ = child.kill().and_then(|()| child.wait());
        }
    }
}

/// The addresses of `text`, IPv4 first. Their port is the flag's, or else the text's, or else `usual`.
fn resolve(text: &str, flag: Option<u16>, usual: u16) -> Result<Vec<SocketAddr>, Stop> {
    let found = Address::resolve(text).map_err(|error| match error.kind() {
        ErrorKind::InvalidArgument => Stop::usage(error.message()),
        _ => Stop::failed(error.message()),
    })?;
    let mut sockets: Vec<_> = found.iter().filter_map(Address::socket).collect();
    sockets.sort_by_key(SocketAddr::is_ipv6);
    for socket in &mut sockets {
        socket.set_port(flag.unwrap_or(if socket.port() == 0 { usual } else { socket.port() }));
    }
    Ok(sockets)
}

/// Where this side's end of the channel may be, best first.
fn sources(plan: &Plan<'_>, usual_port: u16) -> Result<Vec<SocketAddr>, Stop> {
    let port = plan.args.source_port.unwrap_or(usual_port);
    match &plan.args.source {
        Some(source) => resolve(source, plan.args.source_port, usual_port),
        None => Ok(vec![(Ipv6Addr::UNSPECIFIED, port).into(), (Ipv4Addr::UNSPECIFIED, port).into()]),
    }
}

fn bound(address: SocketAddr) -> io::Result<Socket> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    socket.set_reuse_address(true)?;
    if address.is_ipv6() {
        socket.set_only_v6(false)?;
    }
    socket.bind(&address.into())?;
    Ok(socket)
}

fn listen(address: SocketAddr) -> io::Result<(Socket, SocketAddr)> {
    let listener = bound(address)?;
    listener.listen(8)?;
    let address = listener.local_addr()?.as_socket().unwrap_or(address);
    Ok((listener, address))
}

fn dial(source: Option<&SocketAddr>, server: &SocketAddr, timeout: Duration) -> io::Result<Socket> {
    let socket = bound(*source.ok_or(io::ErrorKind::AddrNotAvailable)?)?;
    socket.connect_timeout(&(*server).into(), timeout)?;
    Ok(socket)
}
