//! Datagrams between one user's processes, by Unix sockets with abstract names.

use std::io;
use std::net::SocketAddr;
use std::os::fd::AsRawFd;

use ferrofab_core::{Address, ErrorKind, Fault};
use ferrofab_engine::{DATAGRAM_HEADER, DatagramSocket, Received};
use ferrofab_os::interfaces::Interface;
use ferrofab_os::internal::CloseOnFork;
use ferrofab_os::{Interest, Poller};
use rustix::io::Errno;
use rustix::net::{self, SendFlags};
use socket2::{Domain, SockAddr, Socket, Type};

use crate::socket;

pub(crate) const MAX_PACKET: usize = (8 << 10) + DATAGRAM_HEADER;

pub(crate) struct LocalDatagrams {
    socket: CloseOnFork<Socket>,
    address: SocketAddr,
    home: Interface,
    /// Each user has their own, so that nothing goes to another's job by accident.
    realm: String,
}

/// Room for the sender's credentials and no more, so that the kernel passes no descriptor.
#[repr(C)]
struct Control {
    header: libc::cmsghdr,
    sender: libc::ucred,
}

impl LocalDatagrams {
    pub(crate) fn bind(home: &Interface, address: SocketAddr, poller: &Poller) -> io::Result<Self> {
        let socket = Socket::new(Domain::UNIX, Type::DGRAM.nonblocking(), None)?;
        socket.set_passcred(true)?;
        let realm = format!("datagrams/{}", rustix::process::geteuid().as_raw());
        let (socket, bound) = socket::bind(socket, &realm, address)?;
        poller.add(&socket, Poller::WAKER, Interest::Read)?;
        Ok(Self {
            socket: CloseOnFork::new(socket),
            address: home.advertise(bound),
            home: home.clone(),
            realm,
        })
    }
}

impl DatagramSocket for LocalDatagrams {
    fn address(&self) -> Address {
        self.address.into()
    }

    fn send(&mut self, to: &Address, packet: &[u8]) -> Result<bool, Fault> {
        let to = to.socket().ok_or(Fault::new(ErrorKind::InvalidArgument, &"not an IP address"))?;
        for name in [to, socket::everywhere(to)].into_iter().flat_map(|to| socket::name(&self.realm, to)) {
            match net::sendto(&self.socket, packet, SendFlags::NOSIGNAL, &name) {
                Err(Errno::CONNREFUSED) => {}
                Err(Errno::AGAIN | Errno::NOBUFS) => break,
                sent => {
                    return sent
                        .map(|_| true)
                        .map_err(|errno| Fault::os(&"sending a datagram", &errno.into()));
                }
            }
        }
        Ok(false)
    }

    fn receive(&mut self, into: &mut [u8]) -> Received {
        // rustix cannot hold the pid 0 of a sender in another PID namespace.
        // SAFETY: zero is a value of both C structures, and the kernel writes within the lengths that it is given.
        let received = unsafe {
            SockAddr::try_init(|name, name_len| {
                let (mut message, mut control): (libc::msghdr, Control) = std::mem::zeroed();
                let mut part = libc::iovec { iov_base: into.as_mut_ptr().cast(), iov_len: into.len() };
                message.msg_name = name.cast();
                message.msg_namelen = *name_len;
                message.msg_iov = &raw mut part;
                message.msg_iovlen = 1;
                message.msg_control = (&raw mut control).cast();
                message.msg_controllen = size_of::<Control>() as _;
                let len = libc::recvmsg(self.socket.as_raw_fd(), &raw mut message, 0);
                *name_len = message.msg_namelen;
                usize::try_from(len).map(|len| (len, control)).map_err(|_| io::Error::last_os_error())
            })
        };
        let Ok(((len, control), name)) = received else { return Received::Nothing };
        let ours = control.header.cmsg_type == libc::SCM_CREDENTIALS && socket::is_own_user(control.sender);
        match socket::address_in(&name).filter(|_| ours) {
            Some(from) => Received::From(self.home.advertise(from).into(), len),
            None => Received::Junk,
        }
    }
}
