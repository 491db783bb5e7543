//! Endpoints, and the contexts that they can share.

use std::any::Any;
use std::sync::Arc;
use std::task::Poll;

use crate::{
    Address, Atomic, Claim, ConnectionRequest, Counter, EndpointId, Envelope, ErrorKind, Fault, Memory, Peek,
    Peer, Post, RecvOptions, Refused, Result, RmaOptions, SendOptions,
};

/// Where transfers are posted. No post blocks. Dropping it closes it.
///
/// A post that is accepted completes exactly once, with its memory. One that is refused gives the memory
/// back at once; on [`WouldBlock`](crate::ErrorKind::WouldBlock), read a completion queue and try again.
///
/// # Order
///
/// Towards one peer, messages match in the order sent. With [`RMA_ORDER`](crate::Capabilities::RMA_ORDER),
/// whatever follows a write or an atomic operation sees its effect. A read may see a later write, and completions
/// come in any order; a fence orders those.
pub trait Endpoint: Any + Send + Sync {
    /// Names it in completions and events.
    fn id(&self) -> EndpointId;

    /// The address that peers insert. A MSG endpoint has one once it connects or accepts.
    fn address(&self) -> Result<Address>;

    /// Sends the contents of `memory`. Given a link, credit and room, it leaves within about 200 µs with no further call.
    fn send(&self, memory: Memory, options: &SendOptions) -> Result<(), Refused>;

    /// Sends a copy of `bytes`, with no completion unless it is lost.
    ///
    /// With no link yet, this starts to dial and would block; if the dial fails, the next inject says why.
    /// An inject that finds its link backed up leaves on a later progress.
    fn inject(&self, bytes: &[u8], options: &SendOptions) -> Result<(), Fault>;

    /// Receives one message into the capacity of `memory`. With a shared receive context, this posts there,
    /// and a directed receive matches only what comes through this endpoint.
    fn recv(&self, memory: Memory, options: &RecvOptions) -> Result<(), Refused>;

    /// Progresses, then finds the message that a receive with these options would match now.
    fn peek(&self, options: &RecvOptions, action: Peek) -> Result<Option<Envelope>, Fault>;

    /// Drops a claimed message.
    fn discard(&self, claim: Claim) -> Result<(), Fault>;

    /// Gives up on the oldest unmatched receive with this context, or else on an operation that has not started, or
    /// else on one that is under way.
    ///
    /// After `true`, it completes as [`Cancelled`](ErrorKind::Cancelled) and none of its bytes reach the peer's program.
    /// After `false`, there was none, or it had gone too far to undo. With [`GIVING_UP`](crate::Capabilities::GIVING_UP), such
    /// an operation has the setting `cancel_timeout` to finish. Then it fails as `Cancelled`, whatever the peer does,
    /// and may have had some or all of its effect. A receive has then used up its message, and fails as
    /// [`TimedOut`](ErrorKind::TimedOut).
    fn cancel(&self, context: u64) -> bool;

    /// Ends the links to one peer at once, and drops its unmatched messages. What was posted to it, and the receives
    /// directed at it, complete as [`Cancelled`](ErrorKind::Cancelled). Completed sends may be lost.
    ///
    /// The peer finds its link broken. On RDM, the next post from either side dials again. A MSG endpoint ignores
    /// `peer`, and gets its last event.
    fn abort(&self, peer: Option<Peer>) -> Result<(), Fault> {
        let _ = peer;
        Err(Fault::new(ErrorKind::Unsupported, &"this provider cannot abort a peer"))
    }

    /// Reads `len` bytes of a peer's window into `memory`.
    ///
    /// What the descriptor rules out is refused at once, and what the target rules out fails in the
    /// completion. That holds for writes and atomics too.
    fn read(&self, memory: Memory, len: usize, options: &RmaOptions) -> Result<(), Refused>;

    /// Writes the contents of `memory` into a peer's window. It completes once the bytes are there.
    fn write(&self, memory: Memory, options: &RmaOptions) -> Result<(), Refused>;

    /// Writes a copy of `bytes`, with no completion unless it fails.
    fn inject_write(&self, bytes: &[u8], options: &RmaOptions) -> Result<(), Fault>;

    /// Applies an atomic operation to a peer's window. It completes once it is applied.
    fn atomic(&self, atomic: &Atomic<'_>, options: &RmaOptions) -> Result<(), Fault>;

    /// Applies an atomic operation, and fills `result` with the elements as they were before.
    fn fetch_atomic(&self, atomic: &Atomic<'_>, result: Memory, options: &RmaOptions) -> Result<(), Refused>;

    /// Holds `post` until `counter`, which is of the same domain, has counted `threshold` successes. The call that sees that
    /// starts it. Those of one counter start by threshold, and then in the order given.
    ///
    /// If it is refused then, it fails in its completion. Until then, [`cancel`](Self::cancel) undoes it, as does closing the
    /// endpoint or the counter. A timeout runs from its start.
    fn trigger(&self, counter: &Arc<dyn Counter>, threshold: u64, post: Post) -> Result<(), Refused> {
        let _ = (counter, threshold);
        Err(Refused::new(
            Fault::new(ErrorKind::Unsupported, &"this provider has no triggers"),
            post.into_memory(),
        ))
    }

    /// Starts the operations that were held back to travel together.
    fn flush(&self);

    /// Connects a new MSG endpoint to a listener. The outcome is an [`Event`](crate::Event).
    fn connect(&self, address: &Address, data: &[u8]) -> Result<()>;

    /// Connects a new MSG endpoint to the peer that asked. The outcome is an [`Event`](crate::Event).
    fn accept(&self, request: ConnectionRequest, data: &[u8]) -> Result<()>;

    /// Starts to end a MSG connection. Completed sends still arrive, and then both sides get
    /// [`Event::Shutdown`](crate::Event::Shutdown). Messages that had arrived can still be received.
    fn shutdown(&self) -> Result<()>;

    /// The other side of a MSG connection.
    fn peer_address(&self) -> Result<Address>;

    /// The transport that carries the established link to `peer`, such as `"shm"` or `"tcp"`.
    fn path(&self, peer: Option<Peer>) -> Option<&'static str>;

    /// Waits until the peers' kernels or devices hold every completed send and inject, and cancels the
    /// other operations. At the deadline it closes anyway, and names the peers that may have missed some.
    fn close(&self) -> Result<()>;

    /// Starts to [`close`](Self::close), or goes on with it, and gives the result once that needs no wait. Until then,
    /// read or wait on a queue of the domain and call again. A provider with no such way closes as usual.
    fn try_close(&self) -> Poll<Result<()>> {
        Poll::Ready(self.close())
    }
}

/// One depth budget for the sends, RMA and atomics of many endpoints.
///
/// No transport has a send queue that connections share, so this is the library's own. Completions still go
/// to each endpoint's queue.
pub trait SharedTransmitContext: Any + Send + Sync {
    /// The operations that it holds at once.
    fn depth(&self) -> usize;
}

/// One matching queue, fed by many endpoints. A receive completes on the queue of the endpoint that its
/// message came through.
pub trait SharedReceiveContext: Any + Send + Sync {
    /// As [`Endpoint::recv`], from any source. Post a directed receive through an endpoint.
    fn recv(&self, memory: Memory, options: &RecvOptions) -> Result<(), Refused>;

    /// As [`Endpoint::peek`], from any source.
    fn peek(&self, options: &RecvOptions, action: Peek) -> Result<Option<Envelope>, Fault>;

    /// As [`Endpoint::discard`].
    fn discard(&self, claim: Claim) -> Result<(), Fault>;

    /// As [`Endpoint::cancel`].
    fn cancel(&self, context: u64) -> bool;
}
