//! The out-of-band channel between the two sides: frames on a stream socket.

use std::io::{self, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, poll};
use socket2::{Domain, Socket, Type};

pub(crate) const MAX_FRAME: usize = 16 << 20;

/// What a frame is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    /// The client names the next case.
    Begin,
    /// Bytes from one side of the case to the other.
    Bytes,
    /// The sender has reached a barrier.
    Barrier,
    /// The sender has reached the end of the case.
    End,
    /// The sender is getting somewhere, so waiting for it is not hopeless.
    Advance,
    /// The sender's outcome, which is its last frame of the case.
    Outcome,
    /// The client has no more cases.
    Goodbye,
}

const KINDS: [Kind; 7] =
    [Kind::Begin, Kind::Bytes, Kind::Barrier, Kind::End, Kind::Advance, Kind::Outcome, Kind::Goodbye];

/// One end. One thread reads it, and any may write.
pub(crate) struct Channel {
    socket: Socket,
    writing: Mutex<()>,
}

impl Channel {
    /// Takes a connected socket. No read or write of it then waits for longer than `timeout`.
    pub(crate) fn new(socket: Socket, timeout: Duration) -> io::Result<Self> {
        socket.set_read_timeout(Some(timeout))?;
        socket.set_write_timeout(Some(timeout))?;
        Ok(Self { socket, writing: Mutex::new(()) })
    }

    pub(crate) fn pair(timeout: Duration) -> io::Result<(Self, Self)> {
        let (one, other) = Socket::pair(Domain::UNIX, Type::STREAM, None)?;
        Ok((Self::new(one, timeout)?, Self::new(other, timeout)?))
    }

    /// Checks that the other end is a fabtest that speaks this version.
    #[cfg(feature = "cli")]
    pub(crate) fn greet(&self) -> io::Result<()> {
        const MAGIC: &[u8; 7] = b"fabtest";
        /// Changes with the frames, and with what they hold.
        const VERSION: u8 = 1;

        (&self.socket).write_all(&[&MAGIC[..], &[VERSION]].concat()).map_err(explain)?;
        let [magic @ .., version] = self.read::<8>()?;
        match (&magic, version) {
            (MAGIC, VERSION) => Ok(()),
            (MAGIC, _) => Err(invalid(format!(
                "it speaks version {version} of fabtest's protocol and this side {VERSION}; run one build on both"
            ))),
            _ => Err(invalid("it is not fabtest".into())),
        }
    }

    pub(crate) fn send(&self, kind: Kind, body: &[u8]) -> io::Result<()> {
        if body.len() > MAX_FRAME {
            return Err(too_long(body.len()));
        }
        let frame = [&[kind as u8][..], &(body.len() as u32).to_le_bytes(), body].concat();
        let _whole_frames = self.writing.lock().unwrap_or_else(PoisonError::into_inner);
        (&self.socket).write_all(&frame).map_err(explain)
    }

    pub(crate) fn receive(&self) -> io::Result<(Kind, Vec<u8>)> {
        let [kind, len @ ..] = self.read::<5>()?;
        let kind = KINDS.get(usize::from(kind)).ok_or_else(|| invalid(format!("a frame of kind {kind}")))?;
        let len = u32::from_le_bytes(len) as usize;
        if len > MAX_FRAME {
            return Err(too_long(len));
        }
        let mut body = vec![0; len];
        (&self.socket).read_exact(&mut body).map_err(explain)?;
        Ok((*kind, body))
    }

    fn read<const N: usize>(&self) -> io::Result<[u8; N]> {
        let mut bytes = [0; N];
        (&self.socket).read_exact(&mut bytes).map_err(explain)?;
        Ok(bytes)
    }
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

fn invalid(why: String) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, why)
}

fn too_long(len: usize) -> io::Error {
    invalid(format!("a frame of {len} bytes, where the limit is {MAX_FRAME}"))
}

fn explain(error: io::Error) -> io::Error {
    use io::ErrorKind::{BrokenPipe, ConnectionReset, TimedOut, UnexpectedEof, WouldBlock};
    match error.kind() {
        UnexpectedEof | ConnectionReset | BrokenPipe => io::Error::new(UnexpectedEof, "it has gone"),
        WouldBlock => io::Error::new(TimedOut, "it does not answer"),
        _ => error,
    }
}

/// Sleeps until one of `descriptors` is readable, for `timeout` at most. Returns whether the first is.
pub(crate) fn readable(descriptors: &[BorrowedFd<'_>], timeout: Duration) -> bool {
    let mut set: Vec<_> = descriptors.iter().map(|each| PollFd::new(each, PollFlags::IN)).collect();
    poll(&mut set, timeout.try_into().ok().as_ref()).is_ok() && !set[0].revents().is_empty()
}
