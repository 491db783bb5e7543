//! Datagrams, by UDP.

use std::io;
use std::net::{SocketAddr, UdpSocket};

use ferrofab_core::{Address, ErrorKind, Fault};
use ferrofab_engine::{DATAGRAM_HEADER, DatagramSocket, Received};
use ferrofab_os::internal::CloseOnFork;
use ferrofab_os::{Interest, Poller};
use socket2::{Domain, Socket, Type};

use crate::Device;

/// It fits a jumbo frame. On other networks IP cuts it up.
pub(crate) const MAX_PACKET: usize = (8 << 10) + DATAGRAM_HEADER;
/// The kernel lowers it to its limit.
const RECEIVE_BUFFER: usize = 4 << 20;

pub(crate) struct Udp {
    socket: CloseOnFork<UdpSocket>,
    address: SocketAddr,
    device: Device,
}

impl Udp {
    pub(crate) fn bind(device: &Device, address: SocketAddr, poller: &Poller) -> io::Result<Self> {
        let socket = Socket::new(Domain::for_address(address), Type::DGRAM.nonblocking(), None)?;
        socket.set_recv_buffer_size(RECEIVE_BUFFER)?;
        device.configure(&socket, address)?;
        socket.bind(&device.interface.scoped(address, device.pinned).into())?;
        poller.add(&socket, Poller::WAKER, Interest::Read)?;
        let socket = CloseOnFork::new(UdpSocket::from(socket));
        Ok(Self { address: device.interface.advertise(socket.local_addr()?), socket, device: device.clone() })
    }
}

impl DatagramSocket for Udp {
    fn address(&self) -> Address {
        self.address.into()
    }

    fn send(&mut self, to: &Address, packet: &[u8]) -> Result<bool, Fault> {
        let to = to.socket().ok_or(Fault::new(ErrorKind::InvalidArgument, &"not an IP address"))?;
        match self.socket.send_to(packet, self.device.interface.scoped(to, self.device.pinned)) {
            Err(error) if matches!(error.raw_os_error(), Some(libc::EAGAIN | libc::ENOBUFS)) => Ok(false),
            outcome => outcome.map(|_| true).map_err(|error| Fault::os(&"sending a datagram", &error)),
        }
    }

    fn receive(&mut self, into: &mut [u8]) -> Received {
        self.socket.recv_from(into).map_or(Received::Nothing, |(len, from)| Received::From(from.into(), len))
    }
}
