//! One link: a socket, and once it is accepted, two rings.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use ferrofab_core::{ErrorKind, Fault};
use ferrofab_engine::{LinkId, Sink};
use ferrofab_os::clock;
use ferrofab_os::internal::CloseOnFork;
use socket2::Socket;

use crate::ring::{Corrupt, Pool, Reader, Writer};
use crate::segment::Segment;
use crate::socket::{self, MAX_PACKET, packet};
use crate::windows::View;

pub(crate) const SCRIBBLED: Fault =
    Fault::new(ErrorKind::Protocol, &"the peer wrote nonsense into the shared ring");

/// A full tmpfs, a limit and a sandbox each have an error number of their own, and all come to this.
pub(crate) fn no_memory(reason: &'static &'static str, error: &io::Error) -> Fault {
    Fault::os(reason, error).with_kind(ErrorKind::Exhausted)
}

/// The packets that one socket gets in one poll.
const PACKETS_PER_POLL: usize = 16;
/// More than a socket holds.
const MOST_DOORBELLS: usize = 4096;

pub(crate) struct Rings {
    pub(crate) writer: Writer,
    pub(crate) reader: Reader,
    pub(crate) segment: Arc<Segment>,
}

impl Rings {
    pub(crate) fn new(segment: Arc<Segment>, pool: &Arc<Pool>) -> Self {
        // SAFETY: the ends and the segment are dropped together, and never taken apart.
        let (writer, reader) = unsafe { segment.ends(pool) };
        Self { writer, reader, segment }
    }
}

/// Whether the peer may visit this domain's windows.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Invitation {
    None,
    /// It may, and does not have their file yet.
    Due,
    Sent,
}

pub(crate) struct Link {
    pub(crate) rings: Option<Rings>,
    /// It has carried something since the last look for idle links.
    pub(crate) used: bool,
    /// It is among those that every poll reads.
    pub(crate) active: bool,
    pub(crate) invitation: Invitation,
    /// The peer's windows.
    pub(crate) view: Option<View>,
    /// The socket has been searched for their file.
    pub(crate) searched: bool,
    /// The tick of the coarse clock in which a visit last found the peer alive.
    alive_at: Duration,
    /// The peer's process, once it has been asked for.
    pub(crate) process: Option<libc::pid_t>,
    dialled: bool,
    pub(crate) socket: CloseOnFork<Socket>,
}

impl Link {
    pub(crate) fn new(socket: Socket, dialled: bool, rings: Option<Rings>) -> Self {
        Self {
            rings,
            used: false,
            active: false,
            invitation: Invitation::None,
            view: None,
            searched: false,
            alive_at: Duration::ZERO,
            process: None,
            dialled,
            socket: CloseOnFork::new(socket),
        }
    }

    #[cold]
    pub(crate) fn ring_doorbell(&self) {
        // A full socket has doorbells enough, and a broken one is found by reading it.
        let _ = socket::send(&self.socket, packet::DOORBELL, &[], None);
    }

    /// Whether the peer was alive within a tick. A visit needs nothing of it, and so would not notice its death.
    #[inline(always)]
    pub(crate) fn is_alive(&mut self) -> bool {
        let now = clock::coarse();
        if self.alive_at != now && !socket::has_ended(&self.socket) {
            self.alive_at = now;
        }
        self.alive_at == now
    }

    /// A `hurried` read is one that a program has been spinning for.
    #[inline(always)]
    pub(crate) fn read_ring(&mut self, id: LinkId, hurried: bool, sink: &mut impl Sink) {
        let Some(rings) = &mut self.rings else { return };
        self.used = true;
        if hurried {
            rings.writer.expect_write();
        }
        let outcome = rings.reader.read(
            hurried,
            #[inline(always)]
            |ptr, len| {
                // SAFETY: a record stays mapped during the call.
                unsafe { sink.received_shared(id, ptr, len) }
            },
        );
        rings.writer.hear(&mut rings.reader);
        match outcome {
            Ok(false) => {}
            Ok(true) => self.ring_doorbell(),
            Err(Corrupt) => sink.closed(id, SCRIBBLED),
        }
    }

    /// Reads the socket, and then the ring, so that the end comes after all that was written before it.
    pub(crate) fn read_socket(&mut self, id: LinkId, pool: &Arc<Pool>, sink: &mut impl Sink) {
        let outcome = self.read_packets(id, pool, sink);
        self.read_ring(id, false, sink);
        if let Err(fault) = outcome {
            sink.closed(id, fault);
        }
    }

    /// Takes the file of the peer's windows out of the socket, and the doorbells before it.
    #[cold]
    pub(crate) fn search_for_windows(&mut self) {
        self.searched = true;
        let mut buffer = [0; MAX_PACKET];
        for _ in 0..MOST_DOORBELLS {
            match socket::receive(&self.socket, &mut buffer) {
                Ok(([packet::DOORBELL], None)) => {}
                Ok(([packet::WINDOWS], Some(file))) => return self.view = View::open(&file).ok(),
                _ => return,
            }
        }
    }

    fn read_packets(&mut self, id: LinkId, pool: &Arc<Pool>, sink: &mut impl Sink) -> Result<(), Fault> {
        let mut buffer = [0; MAX_PACKET];
        for _ in 0..PACKETS_PER_POLL {
            match socket::receive(&self.socket, &mut buffer) {
                Ok(([], _)) => {
                    return Err(Fault::new(
                        ErrorKind::PeerLost,
                        &"the peer's process ended, or closed without a goodbye",
                    ));
                }
                Ok(([packet::DOORBELL], None)) if self.rings.is_some() => {}
                Ok(([packet::BYTES, bytes @ ..], None)) if self.rings.is_none() => sink.received(id, bytes),
                Ok(([packet::MEMORY], Some(file))) if self.dialled && self.rings.is_none() => {
                    self.map(&file, pool)?
                }
                Ok(([packet::WINDOWS], Some(file))) if self.rings.is_some() => {
                    self.view = View::open(&file).ok()
                }
                // That file found no descriptor, and the peer's windows will be reached by frames.
                Err(error) if self.rings.is_some() && error.raw_os_error() == Some(libc::EMFILE) => {}
                Ok((&[packet::NO_MEMORY, errno], None)) if self.dialled && self.rings.is_none() => {
                    let error = io::Error::from_raw_os_error(errno.into());
                    return Err(no_memory(&"the listener cannot make the link's memory", &error));
                }
                Ok(_) => {
                    return Err(Fault::new(
                        ErrorKind::Protocol,
                        &"the peer does not speak this version of ferrofab's shm protocol",
                    ));
                }
                Err(error)
                    if matches!(error.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted) =>
                {
                    break;
                }
                Err(error) => return Err(Fault::os(&"cannot read the link's socket", &error)),
            }
        }
        Ok(())
    }

    fn map(&mut self, file: &OwnedFd, pool: &Arc<Pool>) -> Result<(), Fault> {
        let segment = Segment::open(file).map_err(|error| match error.kind() {
            io::ErrorKind::InvalidData => {
                Fault::new(ErrorKind::Protocol, &"the peer's memory is unsealed or of the wrong size")
            }
            _ => no_memory(&"cannot map the link's memory", &error),
        })?;
        self.rings = Some(Rings::new(segment, pool));
        Ok(())
    }
}
