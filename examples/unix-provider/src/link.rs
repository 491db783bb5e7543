//! One connected socket, and the bytes that wait to be written to it.

use std::io::{self, Read};
use std::net::Shutdown;

use ferrofab_core::{ErrorKind, Fault};
use ferrofab_engine::{LinkId, Sink};
use ferrofab_os::{Interest, Poller};
use socket2::Socket;

pub struct Link {
    id: LinkId,
    pub socket: Socket,
    staged: Vec<u8>,
    interest: Interest,
    /// Whether the engine has been told of its end.
    ended: bool,
}

impl Link {
    pub fn new(id: LinkId, socket: Socket, poller: &Poller) -> io::Result<Self> {
        poller.add(&socket, id.0.into(), Interest::Read)?;
        Ok(Self { id, socket, staged: Vec::new(), interest: Interest::Read, ended: false })
    }

    /// Gives up the socket, unless the link has ended.
    pub fn into_socket(self, poller: &Poller) -> Option<Socket> {
        poller.remove(&self.socket);
        (!self.ended).then_some(self.socket)
    }

    pub fn held(&self) -> usize {
        self.staged.len()
    }

    /// Takes all of `head` and up to `limit` bytes of `body`, unless `limit` bytes are waiting already.
    pub fn send(&mut self, head: &[u8], body: &[u8], limit: usize, poller: &Poller) -> Option<usize> {
        if self.held() >= limit {
            self.write();
        }
        let taken = (self.held() < limit).then(|| body.len().min(limit));
        if let Some(taken) = taken {
            self.staged.extend_from_slice(head);
            self.staged.extend_from_slice(&body[..taken]);
        }
        if taken != Some(body.len()) {
            // The engine may sleep now, and must be woken to send the rest.
            self.watch(Interest::ReadWrite, poller);
        }
        taken
    }

    pub fn flush(&mut self, poller: &Poller) {
        self.write();
        if self.held() > 0 {
            self.watch(Interest::ReadWrite, poller);
        }
    }

    /// There is room. The engine sends again after every poll, so it needs no other notice.
    pub fn writable(&mut self, poller: &Poller) {
        self.write();
        if self.held() == 0 {
            self.watch(Interest::Read, poller);
        }
    }

    /// Reads once, so that a busy link cannot keep a poll from returning.
    pub fn readable(&mut self, buffer: &mut [u8], poller: &Poller, sink: &mut impl Sink) {
        let fault = match self.socket.read(buffer) {
            Ok(0) => Fault::new(ErrorKind::PeerLost, &"the peer closed the socket"),
            Ok(count) => return sink.received(self.id, &buffer[..count]),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => return,
            Err(error) => Fault::os(&"cannot read from the socket", &error),
        };
        self.ended = true;
        poller.remove(&self.socket);
        sink.closed(self.id, fault);
    }

    fn write(&mut self) {
        if self.staged.is_empty() {
            return;
        }
        match self.socket.send_with_flags(&self.staged, libc::MSG_NOSIGNAL) {
            Ok(count) => drop(self.staged.drain(..count)),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            // The bytes stay held, so that no send succeeds which never left.
            Err(_) => self.fail(),
        }
    }

    fn watch(&mut self, interest: Interest, poller: &Poller) {
        let changed = std::mem::replace(&mut self.interest, interest) != interest;
        if changed && poller.modify(&self.socket, self.id.0.into(), interest).is_err() {
            self.fail();
        }
    }

    /// Only a poll may report a broken link. After this, it reads what had arrived and then the end.
    fn fail(&self) {
        let _ = self.socket.shutdown(Shutdown::Both);
    }
}
