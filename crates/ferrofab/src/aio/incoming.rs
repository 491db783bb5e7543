//! A stream of messages. It owns its receives, so dropping the future of the next message loses none.

use std::collections::VecDeque;
use std::fmt;
use std::future::poll_fn;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use ferrofab_core::{Buffer, Completion, ErrorKind, Pool, RecvOptions};

use super::operations::Ended;
use super::{Endpoint, Pending};

/// The messages that it gives without a pause, after which other tasks get a turn.
const STREAK: u32 = 128;

/// The messages of an endpoint, from [`Endpoint::incoming`]. It is a `futures_core::Stream` too.
///
/// Each item is the [`Completion`] of a receive. Dropping it returns its buffer to the pool, from which the stream posts it
/// again. While the program holds every buffer, messages wait as unmatched ones do.
///
/// From one source, which is a MSG endpoint's peer or the one in the options, messages come in the order sent. From any
/// source they come as they finish arriving, so that a stalled peer holds up no other, and a long one can be overtaken.
///
/// A receive that fails by itself, as when it is truncated or its `timeout` passes, is an item, and the stream goes on.
/// It ends when the endpoint or its one source closes. If anything else ends it, that failure is an item first.
///
/// # Cancel safety
///
/// [`next`](Self::next) is cancel safe. Dropping the stream discards the messages that are in its buffers, which
/// [`stop`](Self::stop) avoids.
#[must_use = "dropping it cancels its receives"]
pub struct Incoming {
    /// Its place in the pool's queue. Declared first, so that it is not given the buffers of the receives as they drop.
    next_buffer: Option<Pin<Box<dyn Future<Output = Buffer> + Send + Sync>>>,
    /// Oldest first.
    receives: VecDeque<Pending>,
    /// With many sources, where the hub says which receive has ended.
    inbox: Option<u64>,
    stopped: bool,
    streak: u32,
    options: RecvOptions,
    pool: Pool,
    endpoint: Endpoint,
}

impl fmt::Debug for Incoming {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Incoming")
            .field("endpoint", &self.endpoint)
            .field("options", &self.options)
            .field("stopped", &self.stopped)
            .finish_non_exhaustive()
    }
}

impl Incoming {
    pub(super) fn open(endpoint: &Endpoint, pool: &Pool, options: &RecvOptions) -> Self {
        let has_one_source = endpoint.is_msg() || options.peer.is_some();
        let mut this = Self {
            next_buffer: None,
            receives: VecDeque::new(),
            inbox: (!has_one_source).then(|| endpoint.hub().with(|state| state.operations.open_inbox())),
            stopped: false,
            streak: 0,
            options: *options,
            pool: pool.clone(),
            endpoint: endpoint.clone(),
        };
        while let Some(buffer) = pool.take() {
            this.post(buffer);
        }
        this
    }

    /// The next message, or `None` once the stream has ended. It is cancel safe.
    pub async fn next(&mut self) -> Option<Completion> {
        poll_fn(|context| self.poll(context)).await
    }

    /// Takes no more messages. The stream gives those that it has taken, and then ends. One that is still
    /// arriving has `cancel_timeout`, and is otherwise an item that has timed out.
    pub fn stop(&mut self) {
        self.stopped = true;
        self.next_buffer = None;
        // Newest first, so that a message that arrives meanwhile finds the receive that it would have found.
        self.receives.iter().rev().for_each(|receive| receive.withdraw(false));
    }

    fn post(&mut self, buffer: Buffer) {
        self.receives.push_back(self.endpoint.recv_for(self.inbox, buffer.into(), self.options));
    }

    /// Posts every buffer that the pool has, and waits for its next.
    fn replenish(&mut self, context: &mut Context<'_>) {
        while !self.stopped {
            let next_buffer = self.next_buffer.get_or_insert_with(|| {
                let pool = self.pool.clone();
                Box::pin(async move { pool.acquire().await })
            });
            let Poll::Ready(buffer) = next_buffer.as_mut().poll(context) else { return };
            self.next_buffer = None;
            self.post(buffer);
        }
    }

    /// Takes the receive whose turn it is, once it has ended.
    fn poll_receives(&mut self, context: &mut Context<'_>) -> Poll<Ended> {
        let hub = self.endpoint.hub();
        let token = match (self.inbox, self.receives.front()) {
            (_, None) => return Poll::Pending,
            (None, Some(oldest)) => oldest.token,
            (Some(inbox), _) => ready!(hub.poll_inbox(inbox, context.waker())),
        };
        let ended = ready!(hub.poll(token, context.waker()));
        if let Some(index) = self.receives.iter().position(|receive| receive.token == token) {
            self.receives.remove(index);
        }
        Poll::Ready(ended)
    }

    /// The item that a receive makes, if any. A failure that the next receive would meet too stops the stream.
    fn judge(&mut self, Ended { completion, refused }: Ended) -> Option<Completion> {
        let kind = match completion.status {
            Err(fault) if fault.kind() != ErrorKind::Truncated => fault.kind(),
            _ => return Some(completion),
        };
        if self.stopped {
            // Such a receive may have used up a message.
            return (kind == ErrorKind::TimedOut).then_some(completion);
        }
        let has_one_source = self.inbox.is_none();
        let is_orderly =
            (has_one_source && kind == ErrorKind::PeerClosed) || self.endpoint.member().is_closed();
        let ran_out = kind == ErrorKind::TimedOut && self.options.timeout.is_some();
        if is_orderly || refused || (has_one_source && !ran_out) {
            self.stop();
        }
        (!is_orderly).then_some(completion)
    }

    fn poll(&mut self, context: &mut Context<'_>) -> Poll<Option<Completion>> {
        if self.streak == STREAK {
            self.streak = 0;
            context.waker().wake_by_ref();
            return Poll::Pending;
        }
        self.replenish(context);
        while !(self.stopped && self.receives.is_empty()) {
            let Poll::Ready(ended) = self.poll_receives(context) else {
                self.streak = 0;
                return Poll::Pending;
            };
            if let Some(item) = self.judge(ended) {
                self.streak += 1;
                return Poll::Ready(Some(item));
            }
        }
        Poll::Ready(None)
    }
}

impl futures_core::Stream for Incoming {
    type Item = Completion;

    fn poll_next(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Completion>> {
        self.get_mut().poll(context)
    }
}

impl Drop for Incoming {
    fn drop(&mut self) {
        if let Some(inbox) = self.inbox {
            self.endpoint.hub().with(|state| state.operations.close_inbox(inbox));
        }
    }
}
