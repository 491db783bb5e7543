//! A ring of frames, of which readers want the latest.
//!
//! The window is 64-bit little-endian words, and then the slots:
//!
//! ```text
//! slots, frame size, started, !started, finished, !finished, 0, 0
//! each slot: the frame's length, then its bytes, padded to a word
//! ```
//!
//! `started` and `finished` count frames, and frame `n`, from 1, is in slot `n % slots`. A reader reads `finished`,
//! then that frame, then `started`. The frame is whole unless the one that shares its slot had started by then.
//! A count that was read in mid-change does not match its complement.

use std::fmt;
use std::time::{Duration, Instant};

use ferrofab::{Access, Address, Buffer, Error, ErrorKind, Hints, Result, WordOp};

use super::{FRAMES, Publisher, Subscriber, room};
use crate::meeting::time_left;

const WORD: usize = 8;
const STARTED: usize = 2 * WORD;
const FINISHED: usize = 4 * WORD;
const HEADER: usize = 8 * WORD;

#[derive(Clone, Copy)]
struct Layout {
    slots: u64,
    frame_size: usize,
    stride: usize,
}

impl Layout {
    /// With the size of the window, if there can be one.
    fn new(slots: u64, frame_size: u64) -> Option<(Self, usize)> {
        let frame_size = usize::try_from(frame_size).ok()?;
        let stride = frame_size.checked_next_multiple_of(WORD)?.checked_add(WORD)?;
        let size = stride.checked_mul(slots.try_into().ok()?)?.checked_add(HEADER)?;
        (slots >= 2 && size < isize::MAX as usize).then_some((Self { slots, frame_size, stride }, size))
    }

    fn offset(self, number: u64) -> usize {
        HEADER + (number % self.slots) as usize * self.stride
    }
}

fn word(bytes: &[u8], offset: usize) -> u64 {
    bytes.get(offset..).and_then(<[u8]>::first_chunk).map_or(0, |word| u64::from_le_bytes(*word))
}

/// The producer of a series of frames. It never waits for a reader.
pub struct FrameWriter {
    publisher: Publisher,
    layout: Layout,
    written: u64,
}

impl fmt::Debug for FrameWriter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("FrameWriter")
            .field("address", &self.address())
            .field("written", &self.written)
            .finish_non_exhaustive()
    }
}

impl FrameWriter {
    /// Publishes a ring of `slots` frames of up to `frame_size` bytes, at `host` or `host:port`.
    ///
    /// A reader gets a frame only if it pulls it before `slots - 1` more have been written.
    pub fn new(address: &str, hints: &Hints, frame_size: usize, slots: usize) -> Result<Self> {
        let (layout, size) = Layout::new(slots as u64, frame_size as u64).ok_or_else(|| {
            let message = format!(
                "a ring has at least 2 frames and fits in memory, unlike {slots} of {frame_size} bytes"
            );
            Error::new(ErrorKind::InvalidArgument, message)
        })?;
        let mut padded = Buffer::from(room(size + WORD)?);
        drop(padded.split_to(padded.as_ptr().align_offset(WORD)));
        padded.extend_from_slice(
            &[layout.slots, frame_size as u64, 0, !0, 0, !0].map(u64::to_le_bytes).concat(),
        );
        padded.resize(size);
        Ok(Self {
            publisher: Publisher::open(address, hints, &FRAMES, (padded.into(), Access::READ))?,
            layout,
            written: 0,
        })
    }

    /// The address that readers connect to.
    pub fn address(&self) -> Address {
        self.publisher.address()
    }

    /// Makes `frame` the latest, and returns its number, which counts from 1.
    pub fn push(&mut self, frame: &[u8]) -> Result<u64> {
        if frame.len() > self.layout.frame_size {
            let message =
                format!("a frame of {} bytes; the ring takes {}", frame.len(), self.layout.frame_size);
            return Err(Error::new(ErrorKind::TooLarge, message));
        }
        let (window, number) = (self.publisher.window(), self.written + 1);
        // The swaps are full fences, so no byte of the frame is visible outside the two counts.
        let count =
            |at| window.word(at, WordOp::Swap(number)).and(window.word(at + WORD, WordOp::Swap(!number)));
        count(STARTED)?;
        window.write(self.layout.offset(number), &(frame.len() as u64).to_le_bytes())?;
        window.write(self.layout.offset(number) + WORD, frame)?;
        count(FINISHED)?;
        self.written = number;
        Ok(number)
    }
}

/// A whole frame.
#[derive(Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Frame<'a> {
    /// Its place in the series, from 1.
    pub number: u64,
    /// The frames since the last that this reader got, or else since it connected.
    pub missed: u64,
    /// What was pushed.
    pub bytes: &'a [u8],
}

/// A connection to a [`FrameWriter`].
pub struct FrameReader {
    subscriber: Subscriber,
    layout: Layout,
    seen: u64,
    timeout: Option<Duration>,
    /// Room for the header and for a slot. Each is empty after a failed read, and then made again.
    rooms: [Vec<u8>; 2],
}

impl fmt::Debug for FrameReader {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("FrameReader").field("seen", &self.seen).finish_non_exhaustive()
    }
}

impl FrameReader {
    /// Connects to the writer at `host:port`, whose frames may be `max_frame` bytes long at most.
    pub fn connect(address: &str, hints: &Hints, max_frame: usize) -> Result<Self> {
        let mut subscriber = Subscriber::open(address, hints, &FRAMES)?;
        let header = subscriber.read(0, HEADER)?;
        let layout = Layout::new(word(&header, 0), word(&header, WORD))
            .filter(|(_, size)| *size as u64 == subscriber.size());
        let (layout, _) = layout
            .ok_or_else(|| Error::new(ErrorKind::Protocol, format!("{address} has a malformed ring")))?;
        if layout.frame_size > max_frame {
            let message = format!(
                "{address} has frames of {} bytes, and this reader takes {max_frame}",
                layout.frame_size
            );
            return Err(Error::new(ErrorKind::TooLarge, message));
        }
        Ok(Self {
            subscriber,
            layout,
            seen: 0,
            timeout: Some(Duration::from_secs(30)),
            rooms: Default::default(),
        })
    }

    /// How long [`latest`](Self::latest) may try while the writer keeps overtaking it. The default is 30 s.
    pub fn set_timeout(&mut self, timeout: Option<Duration>) {
        self.timeout = timeout;
    }

    fn pull(&mut self, which: usize, (offset, len): (usize, usize), start: Instant) -> Result<&[u8]> {
        let left = time_left(start, self.timeout, "getting a whole frame");
        self.subscriber.set_timeout(left.map_err(|error| error.advise("give the ring more slots"))?);
        let kept = std::mem::take(&mut self.rooms[which]);
        let into = if kept.capacity() >= len { kept } else { room(len)? };
        self.rooms[which] = self
            .subscriber
            .read_into(into, len, offset as u64)?
            .into_buffer()
            .map(Buffer::into_vec)
            .unwrap_or_default();
        Ok(&self.rooms[which])
    }

    fn count(&mut self, offset: usize, start: Instant) -> Result<u64> {
        loop {
            let pair = self.pull(0, (offset, 2 * WORD), start)?;
            if word(pair, 0) == !word(pair, WORD) {
                return Ok(word(pair, 0));
            }
        }
    }

    /// The latest frame, or `None` if there has been none since the last.
    pub fn latest(&mut self) -> Result<Option<Frame<'_>>> {
        let (start, layout) = (Instant::now(), self.layout);
        loop {
            let number = self.count(FINISHED, start)?;
            if number <= self.seen {
                return Ok(None);
            }
            self.pull(1, (layout.offset(number), layout.stride), start)?;
            if self.count(STARTED, start)?.wrapping_sub(number) < layout.slots {
                let (missed, slot) = (number - std::mem::replace(&mut self.seen, number) - 1, &self.rooms[1]);
                let bytes = slot.get(WORD..).and_then(|bytes| bytes.get(..word(slot, 0) as usize));
                let bytes = bytes
                    .ok_or_else(|| Error::new(ErrorKind::Protocol, "a frame is longer than its slot"))?;
                return Ok(Some(Frame { number, missed, bytes }));
            }
        }
    }
}
