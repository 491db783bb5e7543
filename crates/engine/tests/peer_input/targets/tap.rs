//! A transport with one link and one datagram socket, whose other end is the test.

use std::collections::VecDeque;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use ferrofab_core::{Address, ErrorKind, Fault, Result};
use ferrofab_engine::{
    Action, DatagramSocket, LinkId, ListenerId, OneSided, Path, Posted, Received, Sink, Transport,
};
use ferrofab_os::Bell;

const LOST: Fault = Fault::new(ErrorKind::PeerLost, &"the test ended the link");

#[derive(Default)]
pub struct Wire {
    pub input: Vec<Vec<u8>>,
    pub output: Vec<u8>,
    /// Datagrams that have arrived, and their senders.
    pub packets: VecDeque<(Address, Vec<u8>)>,
    /// The bytes that `send` will still take.
    pub room: usize,
    /// The next poll ends the link.
    pub ends: bool,
    /// The next poll ends the one-sided operations, with or without success.
    pub finishes: Option<bool>,
    pub now: Duration,
    pub admitted: bool,
    pub one_sided: bool,
    pub secret: u8,
    /// The link, and the transport that has it.
    link: Option<(usize, LinkId)>,
    posted: Vec<u32>,
    transports: usize,
}

pub struct Tap {
    wire: Arc<Mutex<Wire>>,
    number: usize,
    listener: Option<ListenerId>,
    silent: Bell,
}

impl Tap {
    pub fn new(wire: &Arc<Mutex<Wire>>) -> Self {
        let mut shared = wire.lock().unwrap();
        shared.transports += 1;
        Self {
            wire: Arc::clone(wire),
            number: shared.transports,
            listener: None,
            silent: Bell::new().unwrap(),
        }
    }

    fn wire(&self) -> MutexGuard<'_, Wire> {
        self.wire.lock().unwrap()
    }
}

// SAFETY: it touches posted memory only during the post, lets no peer at any, and it owns its descriptor.
unsafe impl Transport for Tap {
    type Pending = ();

    fn listen(&mut self, listener: ListenerId, address: &Address) -> Result<Address> {
        self.listener = Some(listener);
        Ok(address.clone())
    }

    fn unlisten(&mut self, _: ListenerId) {
        self.listener = None;
    }

    fn connect(
        &mut self,
        link: LinkId,
        _: Option<&Address>,
        _: &Address,
        greeting: &[u8],
    ) -> Result<(), Fault> {
        self.accept(link, ())?;
        self.wire().output.extend(greeting);
        Ok(())
    }

    fn detach(&mut self, link: LinkId) -> Option<()> {
        self.close(link).then_some(())
    }

    fn accept(&mut self, link: LinkId, (): ()) -> Result<(), Fault> {
        let mut wire = self.wire();
        if wire.link.is_some() {
            return Err(Fault::new(ErrorKind::Unreachable, &"there is only one link"));
        }
        wire.link = Some((self.number, link));
        Ok(())
    }

    fn reject(&mut self, _: LinkId, parting: &[u8]) {
        self.wire().output.extend(parting);
    }

    fn close(&mut self, link: LinkId) -> bool {
        let mut wire = self.wire();
        assert_eq!(
            wire.link.take(),
            Some((self.number, link)),
            "the engine closed a link that it did not have"
        );
        wire.posted.clear();
        true
    }

    fn path(&self, _: LinkId) -> Path {
        let mut path = Path::new("tap");
        path.one_sided = self.wire().one_sided;
        path.lingers = true;
        path.chunk = 64;
        path
    }

    fn send(&mut self, _: LinkId, head: &[u8], body: &[u8]) -> Option<usize> {
        let mut wire = self.wire();
        let taken = wire.room.checked_sub(head.len())?.min(body.len());
        wire.room -= head.len() + taken;
        wire.output.extend([head, &body[..taken]].concat());
        Some(taken)
    }

    fn poll(&mut self, sink: &mut impl Sink) {
        let wire = &mut *self.wire();
        if let Some(listener) = self.listener.filter(|_| wire.link.is_none() && !wire.input.is_empty()) {
            wire.link = Some((self.number, sink.incoming(listener, Address::opaque(b"stranger").unwrap())));
        }
        let Some((_, link)) = wire.link.filter(|(number, _)| *number == self.number) else { return };
        wire.input.drain(..).for_each(|piece| sink.received(link, &piece));
        if let Some(succeeds) = wire.finishes.take() {
            for token in wire.posted.drain(..) {
                // SAFETY: the post filled the range.
                unsafe { sink.finished(link, token, if succeeds { Ok(()) } else { Err(LOST) }) };
            }
        }
        if std::mem::take(&mut wire.ends) {
            sink.closed(link, LOST);
        }
    }

    fn descriptor(&self) -> BorrowedFd<'_> {
        self.silent.as_fd()
    }

    fn admit(&mut self, _: LinkId) -> Result<(), Fault> {
        self.wire().admitted = true;
        Ok(())
    }

    unsafe fn post(&mut self, _: LinkId, operation: &OneSided<'_>) -> Posted {
        if operation.action != Action::Write {
            // SAFETY: every other action writes the local range, which the caller keeps valid.
            unsafe { operation.local.ptr.write_bytes(7, operation.local.len) };
        }
        self.wire().posted.push(operation.token);
        Posted::Started
    }

    fn bind_datagrams(&mut self, address: &Address) -> Result<Box<dyn DatagramSocket>> {
        Ok(Box::new(Socket(Arc::clone(&self.wire), address.clone())))
    }

    fn now(&self) -> Duration {
        self.wire().now
    }

    fn skip(&mut self, most: Option<Duration>) -> Option<Duration> {
        most.inspect(|time| self.wire().now += *time)
    }

    fn entropy(&mut self) -> std::io::Result<[u8; 32]> {
        Ok([self.wire().secret; 32])
    }
}

struct Socket(Arc<Mutex<Wire>>, Address);

impl DatagramSocket for Socket {
    fn address(&self) -> Address {
        self.1.clone()
    }

    fn send(&mut self, _: &Address, packet: &[u8]) -> Result<bool, Fault> {
        self.0.lock().unwrap().output = packet.to_vec();
        Ok(true)
    }

    fn receive(&mut self, into: &mut [u8]) -> Received {
        let Some((from, packet)) = self.0.lock().unwrap().packets.pop_front() else {
            return Received::Nothing;
        };
        let len = packet.len().min(into.len());
        into[..len].copy_from_slice(&packet[..len]);
        Received::From(from, len)
    }
}
