//! The Unix socket beside each link. It carries the greeting, the link's memory and doorbells, and its end is
//! how a peer's death is seen. Its name is abstract, so no file is ever left behind.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::net::{
    self, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketAddrUnix,
};
use socket2::{Domain, SockAddr, Socket, Type};

/// The first byte of each packet. A new layout of the memory takes a new number.
pub(crate) mod packet {
    /// Bytes of the stream, before the link has memory.
    pub(crate) const BYTES: u8 = 1;
    /// Comes with the file of a link's memory, in layout 2. Layout 1 had the number 2.
    pub(crate) const MEMORY: u8 = 5;
    pub(crate) const DOORBELL: u8 = 3;
    /// In place of the memory, with the listener's error number.
    pub(crate) const NO_MEMORY: u8 = 4;
    /// Comes with the file of a domain's shared windows.
    pub(crate) const WINDOWS: u8 = 6;
}

pub(crate) const MAX_PACKET: usize = 512;

/// The ports that a listener chooses from.
const PORTS: std::ops::Range<u32> = 1024..65536;

/// How long a listener waits for a child process to let go of its name.
const RELEASE_TIME: Duration = Duration::from_secs(5);

pub(crate) fn name(realm: &str, address: SocketAddr) -> io::Result<SocketAddrUnix> {
    let address = SocketAddr::new(address.ip(), address.port());
    Ok(SocketAddrUnix::new_abstract_name(format!("ferrofab/{realm}/{address}").as_bytes())?)
}

/// The address that a socket's name stands for.
pub(crate) fn address_in(name: &SockAddr) -> Option<SocketAddr> {
    std::str::from_utf8(name.as_abstract_namespace()?).ok()?.rsplit('/').next()?.parse().ok()
}

fn new_socket() -> io::Result<Socket> {
    Socket::new(Domain::UNIX, Type::SEQPACKET.nonblocking(), None)
}

/// Binds `address`, or a free port of its host if its port is 0.
pub(crate) fn bind(socket: Socket, realm: &str, mut address: SocketAddr) -> io::Result<(Socket, SocketAddr)> {
    let (first, tries) = match address.port() {
        0 => (u32::from_le_bytes(ferrofab_os::random()?) >> 1, PORTS.len() as u32),
        _ => return Ok(net::bind(&socket, &name(realm, address)?).map(|()| (socket, address))?),
    };
    for step in 0..tries {
        address.set_port((PORTS.start + (first + step) % tries) as u16);
        match net::bind(&socket, &name(realm, address)?) {
            Err(rustix::io::Errno::ADDRINUSE) => {}
            outcome => return Ok(outcome.map(|()| (socket, address))?),
        }
    }
    Err(io::ErrorKind::AddrInUse.into())
}

/// As [`bind`]. A name stays taken while any copy of its socket is open, and a child that has just been made has copies
/// until it first runs, or calls `exec`. So this waits for a name whose listener has stopped.
pub(crate) fn bind_listener(realm: &str, address: SocketAddr) -> io::Result<(Socket, SocketAddr)> {
    let start = Instant::now();
    loop {
        match bind(new_socket()?, realm, address) {
            Err(error)
                if error.kind() == io::ErrorKind::AddrInUse
                    && address.port() != 0
                    && start.elapsed() < RELEASE_TIME
                    && has_no_listener(&name(realm, address)?) =>
            {
                std::thread::sleep(Duration::from_micros(200))
            }
            outcome => return outcome,
        }
    }
}

/// Linux looks for the listener before it objects that a socket is connected already, so this disturbs nobody.
fn has_no_listener(name: &SocketAddrUnix) -> bool {
    Socket::pair(Domain::UNIX, Type::SEQPACKET.nonblocking(), None).is_ok_and(|(connected, _other)| {
        net::connect(&connected, name) == Err(rustix::io::Errno::CONNREFUSED)
    })
}

/// The port of `address`, on every address.
pub(crate) fn everywhere(address: SocketAddr) -> SocketAddr {
    let any: IpAddr =
        if address.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    (any, address.port()).into()
}

/// Connects to the listener at a local `address`, or else to one on every address with its port.
pub(crate) fn connect(realm: &str, from: SocketAddr, address: SocketAddr) -> io::Result<Socket> {
    // As with TCP, a dialler has an address of its own, for the other side to name it by.
    let (socket, _) = bind(new_socket()?, &format!("{realm}/dialler"), from)?;
    match net::connect(&socket, &name(realm, address)?) {
        Err(rustix::io::Errno::CONNREFUSED) => net::connect(&socket, &name(realm, everywhere(address))?)?,
        outcome => outcome?,
    }
    Ok(socket)
}

/// Whether the other end has been closed, whatever is still unread.
#[cold]
pub(crate) fn has_ended(socket: &Socket) -> bool {
    let mut watched = [PollFd::new(socket, PollFlags::RDHUP)];
    rustix::event::poll(&mut watched, Some(&Timespec::default())).is_ok_and(|ready| ready > 0)
}

/// The process and the user at the other end.
pub(crate) fn credentials(socket: &Socket) -> Option<libc::ucred> {
    // A peer in another PID namespace has the pid 0, which rustix's `UCred` cannot hold.
    let mut peer = libc::ucred { pid: 0, uid: libc::uid_t::MAX, gid: libc::gid_t::MAX };
    let mut len = size_of_val(&peer) as libc::socklen_t;
    // SAFETY: the kernel writes at most `len` bytes, into a structure of integers that has that size.
    let status = unsafe {
        libc::getsockopt(
            socket.as_raw_fd(),
            libc::SOL_SOCKET,
            libc::SO_PEERCRED,
            (&raw mut peer).cast(),
            &raw mut len,
        )
    };
    (status == 0).then_some(peer)
}

/// Whether the other end belongs to this process's user.
pub(crate) fn is_same_user(socket: &Socket) -> bool {
    credentials(socket).is_some_and(is_own_user)
}

pub(crate) fn is_own_user(peer: libc::ucred) -> bool {
    peer.uid == rustix::process::geteuid().as_raw() && (peer.pid != 0 || !may_be_anybody(peer.uid))
}

/// From outside a container, every user whom its user namespace does not map shows as one and the same.
fn may_be_anybody(uid: libc::uid_t) -> bool {
    let read = |path| std::fs::read_to_string(path).unwrap_or_default();
    let overflow = read("/proc/sys/kernel/overflowuid").trim().parse().unwrap_or(65534);
    uid == overflow && !read("/proc/self/uid_map").split_whitespace().eq(["0", "0", "4294967295"])
}

pub(crate) fn send(socket: &Socket, kind: u8, bytes: &[u8], file: Option<BorrowedFd<'_>>) -> io::Result<()> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if file.is_some() {
        control.push(SendAncillaryMessage::ScmRights(file.as_slice()));
    }
    net::sendmsg(socket, &[IoSlice::new(&[kind]), IoSlice::new(bytes)], &mut control, SendFlags::NOSIGNAL)?;
    Ok(())
}

/// The next packet, and the file that came with it. An empty packet is the end.
pub(crate) fn receive<'a>(
    socket: &Socket,
    buffer: &'a mut [u8; MAX_PACKET],
) -> io::Result<(&'a [u8], Option<OwnedFd>)> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let mut receive =
        || net::recvmsg(socket, &mut [IoSliceMut::new(buffer)], &mut control, RecvFlags::CMSG_CLOEXEC);
    // A peer that closed with doorbells unread is reported once, ahead of the packets that it had sent.
    let message = receive()
        .or_else(|errno| if errno == rustix::io::Errno::CONNRESET { receive() } else { Err(errno) })?;
    if message.flags.contains(ReturnFlags::CTRUNC) {
        return Err(rustix::io::Errno::MFILE.into());
    }
    let file = control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut files) => files.next(),
        _ => None,
    });
    Ok((&buffer[..message.bytes], file))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_name_whose_listener_has_stopped_is_waited_for() {
        let (listener, address) = bind_listener("test", (Ipv4Addr::LOCALHOST, 0).into()).unwrap();
        listener.listen(1).unwrap();
        assert!(!has_no_listener(&name("test", address).unwrap()));
        assert_eq!(bind_listener("test", address).unwrap_err().kind(), io::ErrorKind::AddrInUse);
        assert_eq!(listener.accept().unwrap_err().kind(), io::ErrorKind::WouldBlock);

        listener.shutdown(std::net::Shutdown::Both).unwrap();
        assert!(bind(new_socket().unwrap(), "test", address).is_err());
        std::thread::spawn(move || {
            std::thread::sleep(Duration::from_millis(20));
            drop(listener);
        });
        bind_listener("test", address).unwrap();
    }
}
