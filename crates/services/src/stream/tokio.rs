//! Streams on tokio. The runtime needs its I/O driver, and a listener also its timer.

use std::future::poll_fn;
use std::io::{self, Read, Write};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use ferrofab::Address;
use ferrofab_os::internal::Watch;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::listener::GRACE;
use super::{Listener, Options, Stream};

/// A [`Stream`] with tokio's `AsyncRead` and `AsyncWrite`. Both are cancel safe, as tokio's own sockets are.
///
/// Written bytes may wait for the next call, so flush or shut down after the last. For a timeout, use tokio's.
///
/// Dropping it never blocks. What was flushed is delivered in the background, as after dropping an
/// [`aio::Endpoint`](ferrofab::aio::Endpoint).
#[derive(Debug)]
pub struct AsyncStream {
    stream: Stream,
    readable: Watch,
    writable: Watch,
}

fn attempt<T>(
    watch: &Watch,
    context: &mut Context<'_>,
    mut call: impl FnMut() -> io::Result<T>,
) -> Poll<io::Result<T>> {
    // A stream that always has bytes must still let other tasks run.
    let budget = ready!(tokio::task::coop::poll_proceed(context));
    loop {
        match call() {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => ready!(watch.poll_ready(context))?,
            outcome => {
                budget.made_progress();
                return Poll::Ready(outcome);
            }
        }
    }
}

impl AsyncStream {
    /// Moves a stream onto the current runtime.
    pub fn new(mut stream: Stream) -> io::Result<Self> {
        stream.never_block();
        let readable = Watch::new([stream.read_descriptor()?])?;
        let writable = Watch::new([stream.write_descriptor()?])?;
        Ok(Self { stream, readable, writable })
    }

    /// As [`Stream::connect`], on a blocking thread, since looking up a name blocks. If this is dropped, the attempt
    /// runs on until it ends or its [timeout](Options::connect_timeout) passes.
    pub async fn connect(address: &str, options: &Options) -> io::Result<Self> {
        let address = address.to_owned();
        let options = options.clone();
        tokio::task::spawn_blocking(move || Self::new(Stream::connect(&address, &options)?)).await?
    }

    /// The stream, for its addresses, its liveness and its domain.
    pub fn get_ref(&self) -> &Stream {
        &self.stream
    }
}

impl AsyncRead for AsyncStream {
    fn poll_read(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        into: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        attempt(&self.readable, context, || (&self.stream).read(into.initialize_unfilled()))
            .map_ok(|count| into.advance(count))
    }
}

impl AsyncWrite for AsyncStream {
    fn poll_write(self: Pin<&mut Self>, context: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        attempt(&self.writable, context, || (&self.stream).write(bytes))
    }

    fn poll_flush(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        attempt(&self.writable, context, || (&self.stream).flush())
    }

    fn poll_shutdown(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        attempt(&self.writable, context, || self.stream.shutdown())
    }
}

/// A [`Listener`] on tokio.
#[derive(Debug)]
pub struct AsyncListener(Listener);

impl AsyncListener {
    /// As [`Listener::bind`].
    pub fn bind(address: &str, options: &Options) -> io::Result<Self> {
        let mut listener = Listener::bind(address, options)?;
        listener.never_blocks = true;
        Ok(Self(listener))
    }

    /// The address that peers connect to.
    pub fn address(&self) -> Address {
        self.0.address()
    }

    /// As [`Listener::accept`]. It is cancel safe.
    pub async fn accept(&mut self) -> io::Result<AsyncStream> {
        loop {
            if let Some(stream) = self.0.try_accept()? {
                return AsyncStream::new(stream);
            }
            let watch = Watch::new(self.0.descriptors()?)?;
            let woken = poll_fn(|context| watch.poll_ready(context));
            if self.0.crowded() {
                tokio::time::timeout(GRACE, woken).await.unwrap_or(Ok(()))
            } else {
                woken.await
            }?;
        }
    }
}
