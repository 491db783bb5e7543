//! A file's contents on the wire: chunks, each after a length of 32 bits, and then a length of zero.
//!
//! From version 2, the length [`HOLE`] is followed by the 64-bit length of a hole. The checksum covers the chunks'
//! bytes, and the offset and the length of each hole.

use std::fs::File;
use std::io::{self, BufRead};
use std::os::unix::fs::{FileExt, MetadataExt};

use anyhow::{Context, Result, ensure};
use rustix::fs::SeekFrom;
use rustix::io::Errno;
use twox_hash::XxHash3_128;

use crate::connection::{Connection, GATHERED, LOST};
use crate::report::Report;

const HOLE: u32 = u32::MAX;
const PAGE: usize = 4096;

/// How far through a file either side is.
struct Cursor {
    offset: u64,
    size: u64,
    checksum: XxHash3_128,
}

impl Cursor {
    fn new(size: u64) -> Self {
        Self { offset: 0, size, checksum: XxHash3_128::new() }
    }

    fn left(&self) -> u64 {
        self.size - self.offset
    }

    fn pass_bytes(&mut self, bytes: &[u8]) {
        self.checksum.write(bytes);
        self.offset += bytes.len() as u64;
    }

    fn pass_hole(&mut self, len: u64) {
        self.checksum.write(&self.offset.to_le_bytes());
        self.checksum.write(&len.to_le_bytes());
        self.offset += len;
    }

    /// The checksum, if the whole size has passed.
    fn finish(&self) -> Option<u128> {
        (self.left() == 0).then(|| self.checksum.finish_128())
    }
}

/// A file on its way out.
pub struct Outgoing<'a> {
    file: &'a File,
    cursor: Cursor,
    /// Where the next hole starts, or the file ends.
    data_end: u64,
    failure: Option<io::Error>,
}

impl<'a> Outgoing<'a> {
    pub fn new(file: &'a File, size: u64, connection: &Connection) -> Self {
        let has_holes = || file.metadata().is_ok_and(|it| it.blocks().saturating_mul(512) < size);
        let data_end = if connection.version > 1 && has_holes() { 0 } else { size };
        Self { file, cursor: Cursor::new(size), data_end, failure: None }
    }

    /// Finds the next run of data, and returns the length of the hole before it.
    fn find_data(&mut self) -> u64 {
        let Cursor { offset, size, .. } = self.cursor;
        let start = match rustix::fs::seek(self.file, SeekFrom::Data(offset)) {
            Ok(start) => start.clamp(offset, size),
            Err(Errno::NXIO) => size,
            // A file system that cannot tell has its holes read as zeros.
            Err(_) => offset,
        };
        let end = rustix::fs::seek(self.file, SeekFrom::Hole(start)).ok().filter(|end| *end > start);
        self.data_end = end.unwrap_or(size).min(size);
        start - offset
    }

    /// Reads a chunk into `room`, after its length. Returns how much that takes, which is 0 if nothing was read.
    fn read_chunk(&mut self, room: &mut [u8]) -> usize {
        let Some((length, room)) = room.split_first_chunk_mut() else { return 0 };
        let wanted = match self.data_end - self.cursor.offset {
            rest if rest <= room.len() as u64 => rest as usize,
            // Whole pages spare the receiver from filling one in two writes.
            _ if room.len() >= PAGE => room.len() - room.len() % PAGE,
            _ => room.len(),
        };
        let count = self.file.read_at(&mut room[..wanted], self.cursor.offset).unwrap_or_else(|error| {
            self.failure = Some(error);
            0
        });
        self.cursor.pass_bytes(&room[..count]);
        *length = (count as u32).to_le_bytes();
        if count == 0 { 0 } else { length.len() + count }
    }

    /// Sends a chunk or a hole, and returns its length, which is 0 once there is no more.
    pub fn send_next(&mut self, connection: &mut Connection) -> Result<u64> {
        let before = self.cursor.offset;
        if self.cursor.left() == 0 {
            return Ok(0);
        }
        if before == self.data_end
            && let len @ 1.. = self.find_data()
        {
            connection.send_bytes(&HOLE.to_le_bytes())?;
            connection.send_bytes(&len.to_le_bytes())?;
            self.cursor.pass_hole(len);
        } else if self.data_end - before < GATHERED as u64 {
            let mut room = vec![0; size_of::<u32>() + (self.data_end - before) as usize];
            let len = self.read_chunk(&mut room);
            connection.send_bytes(&room[..len])?;
        } else {
            // The disk fills one registered buffer while the earlier ones travel.
            connection.post()?;
            connection.stream.write_with(|room| Ok(self.read_chunk(room))).context(LOST)?;
        }
        Ok(self.cursor.offset - before)
    }

    /// Ends the contents. The inner result is the checksum, if the file had exactly its size.
    pub fn end(self, connection: &mut Connection) -> Result<io::Result<Option<u128>>> {
        connection.send_bytes(&0u32.to_le_bytes())?;
        // Files such as those in /proc have other contents than their size says.
        let beyond = self.failure.map_or_else(|| self.file.read_at(&mut [0], self.cursor.offset), Err);
        Ok(beyond.map(|beyond| self.cursor.finish().filter(|_| beyond == 0)))
    }
}

/// A file on its way in.
pub struct Incoming {
    cursor: Cursor,
    /// What is left of the current chunk.
    chunk: usize,
}

impl Incoming {
    pub fn new(size: u64) -> Self {
        Self { cursor: Cursor::new(size), chunk: 0 }
    }

    /// Writes the chunks straight from the buffers that they arrived in, or with no `file` discards them.
    /// It returns early if a write fails, and can then be called again.
    pub fn receive(
        &mut self,
        connection: &mut Connection,
        file: Option<&File>,
        report: &Report,
    ) -> Result<Option<io::Error>> {
        const TOO_LONG: &str = "the peer sent more than the file's size";
        loop {
            while self.chunk > 0 {
                let bytes = connection.stream.fill_buf().context(LOST)?;
                let bytes = &bytes[..self.chunk.min(bytes.len())];
                ensure!(!bytes.is_empty(), LOST);
                if let Some(Err(error)) = file.map(|file| file.write_all_at(bytes, self.cursor.offset)) {
                    return Ok(Some(error));
                }
                self.cursor.pass_bytes(bytes);
                let count = bytes.len();
                connection.stream.consume(count);
                report.advance(count as u64);
                self.chunk -= count;
            }
            match u32::from_le_bytes(connection.receive_bytes()?) {
                0 => return Ok(None),
                HOLE if connection.version > 1 => {
                    let len = u64::from_le_bytes(connection.receive_bytes()?);
                    ensure!(len <= self.cursor.left(), TOO_LONG);
                    self.cursor.pass_hole(len);
                    report.advance(len);
                    // No later write will give the file its size.
                    if self.cursor.left() == 0
                        && let Some(Err(error)) = file.map(|file| file.set_len(self.cursor.size))
                    {
                        return Ok(Some(error));
                    }
                }
                len => {
                    ensure!(u64::from(len) <= self.cursor.left(), TOO_LONG);
                    self.chunk = len as usize;
                }
            }
        }
    }

    pub fn check(&self, checksum: u128) -> Result<()> {
        ensure!(self.cursor.finish() == Some(checksum), "the bytes that arrived do not match their checksum");
        Ok(())
    }
}
