//! Messages on a stream. Small ones are gathered, and leave together before this side waits for the other.

use std::io::{BufRead, ErrorKind, Read, Write};

use anyhow::{Context, Result, ensure};
use ferrofab_services::stream::Stream;
use serde::Serialize;
use serde::de::DeserializeOwned;

pub const LOST: &str = "the connection was lost";
const MALFORMED: &str = "the peer sent a malformed message";
/// Room for as many sources as a command line holds.
const LONGEST_MESSAGE: usize = 4 << 20;
/// How much is gathered before it is sent.
pub const GATHERED: usize = 64 << 10;

pub struct Connection {
    pub stream: Stream,
    /// The version of the protocol that both sides speak.
    pub version: u8,
    gathered: Vec<u8>,
    /// Whether anything was sent since the last flush.
    unflushed: bool,
}

impl Connection {
    pub fn new(stream: Stream) -> Self {
        Self { stream, version: 1, gathered: Vec::new(), unflushed: false }
    }

    pub fn send(&mut self, message: &impl Serialize) -> Result<()> {
        let body = postcard::to_stdvec(message)?;
        ensure!(body.len() <= LONGEST_MESSAGE, "the paths are longer than {LONGEST_MESSAGE} bytes together");
        self.send_bytes(&(body.len() as u32).to_le_bytes())?;
        self.send_bytes(&body)
    }

    pub fn send_bytes(&mut self, bytes: &[u8]) -> Result<()> {
        self.gathered.extend_from_slice(bytes);
        self.unflushed = true;
        if self.gathered.len() >= GATHERED {
            self.post()?;
        }
        Ok(())
    }

    /// Hands what was gathered to the stream, and does not wait for it to leave.
    pub fn post(&mut self) -> Result<()> {
        let mut rest = &self.gathered[..];
        while !rest.is_empty() {
            self.stream.write_with(|room| rest.read(room)).context(LOST)?;
        }
        self.gathered.clear();
        Ok(())
    }

    pub fn flush(&mut self) -> Result<()> {
        if std::mem::take(&mut self.unflushed) {
            self.post()?;
            self.stream.flush().context(LOST)?;
        }
        Ok(())
    }

    pub fn receive_bytes<const N: usize>(&mut self) -> Result<[u8; N]> {
        let mut bytes = [0; N];
        self.stream.read_exact(&mut bytes).context(LOST)?;
        Ok(bytes)
    }

    fn body(&mut self) -> Result<Vec<u8>> {
        let len = u32::from_le_bytes(self.receive_bytes()?) as usize;
        ensure!(len <= LONGEST_MESSAGE, "the peer sent a message of {len} bytes");
        let mut body = vec![0; len];
        self.stream.read_exact(&mut body).context(LOST)?;
        Ok(body)
    }

    pub fn receive<T: DeserializeOwned>(&mut self) -> Result<T> {
        self.flush()?;
        postcard::from_bytes(&self.body()?).context(MALFORMED)
    }

    /// A message, and what a later version put after it.
    pub fn receive_extended<T: DeserializeOwned, U: DeserializeOwned>(&mut self) -> Result<(T, Option<U>)> {
        self.flush()?;
        let body = self.body()?;
        let (message, rest) = postcard::take_from_bytes(&body).context(MALFORMED)?;
        let extension = (!rest.is_empty()).then(|| postcard::from_bytes(rest));
        Ok((message, extension.transpose().context(MALFORMED)?))
    }

    /// A message that has started to arrive, if there is one.
    pub fn receive_if_any<T: DeserializeOwned>(&mut self) -> Result<Option<T>> {
        self.stream.set_nonblocking(true);
        let quiet = self.stream.fill_buf().is_err_and(|error| error.kind() == ErrorKind::WouldBlock);
        self.stream.set_nonblocking(false);
        if quiet {
            return Ok(None);
        }
        postcard::from_bytes(&self.body()?).context(MALFORMED).map(Some)
    }
}
