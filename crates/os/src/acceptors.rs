//! Listening stream sockets that do not spin when descriptors run out.

use std::io;
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::time::Duration;

use socket2::Socket;

use crate::fork::CloseOnFork;
use crate::{Interest, Poller, Table};

/// Sets a listener's token apart from a link's number.
const LISTENER: u64 = 1 << 32;

/// A transport's listening sockets, by number. Their tokens in the [`Poller`] do not fit a `u32`.
#[derive(Debug, Default)]
pub struct Acceptors {
    sockets: Table<CloseOnFork<Socket>>,
    paused: Vec<u32>,
}

impl Acceptors {
    /// How many connections to take in one poll.
    pub const BATCH: usize = 64;

    /// How long a listener should rest after an error.
    pub const REST: Duration = Duration::from_millis(100);

    /// The number of the listener that a token stands for.
    pub fn owner(token: u64) -> Option<u32> {
        token.checked_sub(LISTENER)?.try_into().ok()
    }

    /// Listens on a bound, non-blocking socket, with the longest backlog that the kernel allows.
    pub fn listen(&mut self, poller: &Poller, number: u32, socket: impl Into<OwnedFd>) -> io::Result<()> {
        let socket = CloseOnFork::new(Socket::from(socket.into()));
        socket.listen(i32::MAX)?;
        poller.add(&socket, LISTENER + u64::from(number), Interest::Read)?;
        self.sockets.insert(number, socket);
        Ok(())
    }

    /// Stops listening, even if a child that has just been made still holds the descriptor.
    pub fn close(&mut self, poller: &Poller, number: u32) {
        self.paused.retain(|paused| *paused != number);
        if let Some(socket) = self.sockets.remove(number) {
            poller.remove(&socket);
            let _ = socket.shutdown(std::net::Shutdown::Both);
        }
    }

    /// The next connection, non-blocking, and where it is from if that is an IP address. After an error, the listener rests until [`resume`](Self::resume),
    /// and its connections wait in the kernel.
    pub fn accept<S: From<OwnedFd>>(
        &mut self,
        poller: &Poller,
        number: u32,
    ) -> io::Result<Option<(S, Option<SocketAddr>)>> {
        let Some(listener) = self.sockets.get(number) else { return Ok(None) };
        match listener
            .accept()
            .and_then(|(socket, from)| socket.set_nonblocking(true).map(|()| (socket, from)))
        {
            Ok((socket, from)) => Ok(Some((OwnedFd::from(socket).into(), from.as_socket()))),
            Err(error)
                if matches!(
                    error.kind(),
                    io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted | io::ErrorKind::ConnectionAborted
                ) =>
            {
                Ok(None)
            }
            Err(error) => {
                poller.remove(listener);
                self.paused.push(number);
                Err(error)
            }
        }
    }

    /// Watches the resting listeners again.
    pub fn resume(&mut self, poller: &Poller) {
        let watch = |number: u32| {
            self.sockets
                .get(number)
                .map(|socket| poller.add(socket, LISTENER + u64::from(number), Interest::Read))
        };
        self.paused.retain(|number| matches!(watch(*number), Some(Err(_))));
    }
}
