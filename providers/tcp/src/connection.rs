//! The bytes of one socket, in as few system calls as can be.
//!
//! One read takes many frames, and a long payload is written from where it is and read straight into place. An idle
//! connection holds no buffer.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::AsRawFd;
use std::time::Duration;

use ferrofab_core::{ErrorKind, Fault};
use ferrofab_engine::{LinkId, Sink};
use ferrofab_os::Interest;
use ferrofab_os::internal::CloseOnFork;
use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags};
use socket2::{MaybeUninitSlice, Socket};

/// A payload this long is written from where it is, since copying it would cost more than a system call saves.
pub(crate) const DIRECT_WRITE: usize = 32 << 10;
/// The same within a burst, where the copy may save a system call.
pub(crate) const DIRECT_WRITE_IN_BURST: usize = 64 << 10;
/// A burst is written once this much of it has gathered.
pub(crate) const STAGE_LIMIT: usize = 128 << 10;
/// With this much of a payload to come, it is read straight into place.
pub(crate) const DIRECT_READ: usize = 16 << 10;
/// What is read beyond such a payload: enough for the next header, too little to be worth a copy.
const LOOKAHEAD: usize = 256;
/// The reads that one socket gets in one poll.
const READS_PER_POLL: usize = 16;

/// It starts on a page, as the kernel's copy of a lone message does. `malloc` would put it 16 bytes further on, and AMD's
/// Zen 3 and 4 copy several times slower to a place just ahead of the source, within a page.
#[repr(align(4096))]
struct Inbox(#[expect(dead_code, reason = "only its size counts")] [u8; Scratch::INBOX]);

/// What all of a transport's connections use in turn, so that an idle one holds no buffer.
#[derive(Default)]
pub(crate) struct Scratch {
    inbox: Option<Box<MaybeUninit<Inbox>>>,
    spare_stages: Vec<Vec<u8>>,
    pub(crate) polls: u64,
    pub(crate) reads: u64,
    pub(crate) writes: u64,
}

impl Scratch {
    const INBOX: usize = 128 << 10;
    const SPARE_STAGES: usize = 64;

    #[inline]
    fn inbox(&mut self) -> &mut [MaybeUninit<u8>] {
        let inbox = self.inbox.get_or_insert_with(Box::new_uninit);
        // SAFETY: it has so many bytes, and any of them may be uninitialised.
        unsafe { std::slice::from_raw_parts_mut(inbox.as_mut_ptr().cast(), Self::INBOX) }
    }

    fn recycle(&mut self, mut stage: Vec<u8>) {
        if stage.capacity() > 0 && self.spare_stages.len() < Self::SPARE_STAGES {
            stage.clear();
            self.spare_stages.push(stage);
        }
    }
}

/// `sendmsg` for bytes that something may be writing, of which there can be no `IoSlice`.
fn send_parts(socket: &Socket, parts: [*const [u8]; 2]) -> Result<usize, Errno> {
    let mut parts = parts.map(|part| libc::iovec { iov_base: part.cast_mut().cast(), iov_len: part.len() });
    // SAFETY: all zeros are a valid `msghdr`. The kernel only reads the parts, and fails if it cannot.
    let sent = unsafe {
        let mut message: libc::msghdr = std::mem::zeroed();
        message.msg_iov = parts.as_mut_ptr();
        message.msg_iovlen = parts.len() as _;
        libc::sendmsg(socket.as_raw_fd(), &message, libc::MSG_NOSIGNAL)
    };
    sent.try_into().map_err(|_| Errno::from_io_error(&io::Error::last_os_error()).unwrap_or(Errno::IO))
}

pub(crate) struct Connection {
    pub(crate) socket: CloseOnFork<Socket>,
    /// Bytes that the kernel has not taken yet, from `sent` on.
    stage: Vec<u8>,
    sent: usize,
    /// The kernel has no room, or the dial is under way.
    pub(crate) full: bool,
    /// Whether epoll watches for room.
    pub(crate) watching_room: bool,
    /// The deadline of a dial that is under way.
    pub(crate) dialling_until: Option<Duration>,
    /// A write has failed. What had arrived is still read before the link ends.
    write_error: Option<Errno>,
    /// Bytes have been written since the kernel last had none outstanding.
    pub(crate) unconfirmed: bool,
    /// The last payload was a long one, so the next probably is too.
    bulky: bool,
    /// The count of polls at the last write.
    written_at: Option<u64>,
}

impl Connection {
    pub(crate) fn new(socket: Socket) -> Self {
        Self {
            socket: CloseOnFork::new(socket),
            stage: Vec::new(),
            sent: 0,
            full: false,
            watching_room: false,
            dialling_until: None,
            write_error: None,
            unconfirmed: false,
            bulky: false,
            written_at: None,
        }
    }

    #[inline]
    pub(crate) fn held(&self) -> usize {
        self.stage.len() - self.sent
    }

    /// # Safety
    ///
    /// `bytes` is readable.
    #[inline(always)]
    unsafe fn stage(&mut self, scratch: &mut Scratch, bytes: *const [u8]) {
        if self.stage.capacity() == 0 {
            self.stage = scratch.spare_stages.pop().unwrap_or_default();
        }
        self.stage.reserve(bytes.len());
        // SAFETY: there is room for them, and they are written before the length covers them.
        unsafe {
            ferrofab_os::internal::copy(
                bytes.cast(),
                self.stage.as_mut_ptr().add(self.stage.len()),
                bytes.len(),
            );
            self.stage.set_len(self.stage.len() + bytes.len());
        }
    }

    /// Keeps the first bytes of a dial until the kernel has room.
    pub(crate) fn greet(&mut self, greeting: &[u8]) {
        self.stage = greeting.to_vec();
        self.full = true;
    }

    /// # Safety
    ///
    /// `body` is readable.
    #[inline(always)]
    pub(crate) unsafe fn send(
        &mut self,
        scratch: &mut Scratch,
        head: &[u8],
        body: *const [u8],
    ) -> Option<usize> {
        if self.stage.len() >= STAGE_LIMIT {
            self.flush(scratch);
        }
        if self.full {
            return None;
        }
        // SAFETY: the caller's promise, and a slice is readable.
        unsafe {
            self.stage(scratch, head);
            if body.len()
                >= if self.written_at == Some(scratch.polls) { DIRECT_WRITE_IN_BURST } else { DIRECT_WRITE }
            {
                return Some(self.write(scratch, body));
            }
            self.stage(scratch, body);
        }
        Some(body.len())
    }

    #[inline]
    pub(crate) fn flush(&mut self, scratch: &mut Scratch) {
        if self.held() > 0 && !self.full {
            self.write(scratch, &[][..]);
        }
    }

    /// Writes the stage and then `body`, which only the kernel reads. Returns how much of `body` went.
    #[inline(never)]
    fn write(&mut self, scratch: &mut Scratch, body: *const [u8]) -> usize {
        let staged = &self.stage[self.sent..];
        scratch.writes += 1;
        let outcome = rustix::io::retry_on_intr(|| match body.len() {
            0 => rustix::net::send(&self.socket, staged, SendFlags::NOSIGNAL),
            _ => send_parts(&self.socket, [staged, body]),
        });
        let written = outcome.unwrap_or_else(|errno| {
            self.write_error = self.write_error.or(Some(errno).filter(|errno| *errno != Errno::AGAIN));
            0
        });
        let from_stage = written.min(staged.len());
        self.full = written < staged.len() + body.len();
        self.unconfirmed = true;
        self.written_at = Some(scratch.polls);
        self.sent += from_stage;
        if self.held() == 0 {
            self.sent = 0;
            scratch.recycle(std::mem::take(&mut self.stage));
        }
        written - from_stage
    }

    pub(crate) fn interest(&self) -> Interest {
        if self.watching_room { Interest::ReadWrite } else { Interest::Read }
    }

    /// Whether the link must end even if the socket never becomes readable.
    pub(crate) fn has_failed(&self) -> bool {
        self.write_error.is_some()
    }

    /// Reads what has arrived. Returns whether there was any, or why the link has ended.
    #[inline]
    pub(crate) fn receive(
        &mut self,
        scratch: &mut Scratch,
        link: LinkId,
        sink: &mut impl Sink,
    ) -> Result<bool, Fault> {
        for turn in 0..READS_PER_POLL {
            scratch.reads += 1;
            let (asked, outcome) = match sink.destination(link).filter(|(_, room)| *room >= DIRECT_READ) {
                Some((ptr, room)) => (room + LOOKAHEAD, self.read_into_place(link, sink, ptr, room)),
                None => {
                    let asked = if self.bulky { DIRECT_READ } else { Scratch::INBOX };
                    let inbox = &mut scratch.inbox()[..asked];
                    let read = rustix::net::recv(&self.socket, inbox, RecvFlags::empty());
                    // The hint must outlast the empty polls before the next message.
                    self.bulky &= read.is_err();
                    (
                        asked,
                        read.map_err(io::Error::from)
                            .map(|((bytes, _), len)| (sink.received(link, bytes), len).1),
                    )
                }
            };
            let error = match outcome {
                Ok(len) if len == asked => continue,
                Ok(1..) => break,
                Ok(0) => None,
                Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                Err(error) if error.kind() == io::ErrorKind::WouldBlock && !self.has_failed() => {
                    return Ok(turn > 0);
                }
                Err(error) => Some(error),
            };
            return Err(match self.write_error.map(io::Error::from).or(error) {
                Some(error) if error.kind() == io::ErrorKind::TimedOut => crate::liveness::SILENT,
                Some(error) => Fault::os(&"the connection broke", &error).with_kind(ErrorKind::PeerLost),
                None => Fault::new(ErrorKind::PeerLost, &"the connection ended without a goodbye"),
            });
        }
        Ok(true)
    }

    fn read_into_place(
        &mut self,
        link: LinkId,
        sink: &mut impl Sink,
        ptr: *mut u8,
        room: usize,
    ) -> io::Result<usize> {
        let mut ahead = [0; LOOKAHEAD];
        // SAFETY: the sink lends the range until its next call, and only the kernel writes through this
        // slice. `ahead` is only ever given initialised bytes.
        let (place, beyond) = unsafe {
            let beyond = &mut *std::ptr::from_mut::<[u8; LOOKAHEAD]>(&mut ahead)
                .cast::<[MaybeUninit<u8>; LOOKAHEAD]>();
            (std::slice::from_raw_parts_mut(ptr.cast::<MaybeUninit<u8>>(), room), beyond)
        };
        let (len, _) =
            self.socket.recv_vectored(&mut [MaybeUninitSlice::new(place), MaybeUninitSlice::new(beyond)])?;
        self.bulky = true;
        // SAFETY: the kernel fills the first range before the second.
        unsafe { sink.placed(link, len.min(room)) };
        sink.received(link, &ahead[..len.saturating_sub(room)]);
        Ok(len)
    }

    pub(crate) fn close(self, scratch: &mut Scratch) {
        scratch.recycle(self.stage);
        crate::parting::prepare(&self.socket);
        // A forked child may hold the descriptor too, and must not keep the connection alive.
        let _ = self.socket.shutdown(std::net::Shutdown::Both);
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use ferrofab_core::Address;
    use ferrofab_engine::ListenerId;

    use super::*;

    /// Takes one payload, and offers its place once the first bytes have come.
    struct Payload {
        place: Vec<u8>,
        filled: usize,
        copied: usize,
    }

    // SAFETY: the destination is the unfilled end of `place`.
    unsafe impl Sink for Payload {
        fn incoming(&mut self, _: ListenerId, _: Address) -> LinkId {
            unreachable!()
        }

        fn crowded(&mut self) {}

        unsafe fn received_shared(&mut self, _: LinkId, ptr: *const u8, len: usize) {
            // SAFETY: the connection vouches for the range, which nobody else writes.
            self.place[self.filled..][..len].copy_from_slice(unsafe { std::slice::from_raw_parts(ptr, len) });
            self.filled += len;
            self.copied += len;
        }

        fn destination(&mut self, _: LinkId) -> Option<(*mut u8, usize)> {
            let rest = &mut self.place[self.filled..];
            (self.filled > 0).then_some((rest.as_mut_ptr(), rest.len()))
        }

        unsafe fn placed(&mut self, _: LinkId, len: usize) {
            self.filled += len;
        }

        unsafe fn finished(&mut self, _: LinkId, _: u32, _: Result<(), Fault>) {}

        fn closed(&mut self, _: LinkId, _: Fault) {}
    }

    #[test]
    fn the_inbox_starts_on_a_page() {
        assert_eq!(Scratch::default().inbox().as_ptr().addr() % 4096, 0);
    }

    #[test]
    fn a_second_long_payload_is_read_into_place_even_after_empty_polls() {
        let (mut writer, reader) = Socket::pair(socket2::Domain::UNIX, socket2::Type::STREAM, None).unwrap();
        reader.set_nonblocking(true).unwrap();
        let (mut connection, mut scratch) = (Connection::new(reader), Scratch::default());
        let bytes = Vec::from_iter((0..4 * DIRECT_READ).map(|at| (at % 251) as u8));
        for (first, copied) in [(100, 100), (bytes.len(), DIRECT_READ)] {
            let mut sink = Payload { place: vec![0; bytes.len()], filled: 0, copied: 0 };
            assert_eq!(connection.receive(&mut scratch, LinkId(0), &mut sink), Ok(false));
            for piece in [&bytes[..first], &bytes[first..]] {
                writer.write_all(piece).unwrap();
                connection.receive(&mut scratch, LinkId(0), &mut sink).unwrap();
            }
            assert!(sink.place == bytes);
            assert_eq!(sink.copied, copied);
        }
    }
}
