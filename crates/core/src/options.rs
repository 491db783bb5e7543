//! The options of each kind of transfer.

use std::time::Duration;

use crate::{Claim, Peer, WindowDescriptor, setters};

/// What the completion of a send promises.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum CompletionLevel {
    /// An established link has taken the message, and the buffer can be used again.
    #[default]
    Reusable,
    /// The peer's library holds the payload.
    Delivered,
    /// A receive has matched the message and holds the payload, or the peer has discarded it.
    Matched,
}

/// How to send: `SendOptions::to(peer).tag(7).context(1)`. Each field has a setter of its name.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct SendOptions {
    /// The destination. An RDM endpoint needs one, and a MSG endpoint ignores it.
    pub peer: Option<Peer>,
    /// The tag. Tagged and untagged messages never match each other's receives.
    pub tag: Option<u64>,
    /// Remote completion data, which the receiver finds in its completion.
    pub data: Option<u64>,
    /// Comes back in the completion.
    pub context: u64,
    /// What the completion promises.
    pub level: CompletionLevel,
    /// Another post follows at once, so this one may wait for it, or for the next progress or flush.
    pub more: bool,
    /// Start only when every earlier operation to this peer has completed.
    pub fence: bool,
    /// Report only a failure. The memory must be raw, shared or from a pool. Counters still count.
    pub silent: bool,
    /// Give up after this long, as [`cancel`](crate::Endpoint::cancel) does, and fail as
    /// [`TimedOut`](crate::ErrorKind::TimedOut). An inject takes none.
    pub timeout: Option<Duration>,
}

/// The setters that sends and RMA have in common.
macro_rules! transmit_setters {
    () => {
        setters! {
            /// Sets the destination.
            peer(peer: impl Into<Option<Peer>>) => peer = peer.into();
            /// Attaches remote completion data.
            data(data: u64) => data = Some(data);
            /// Sets the context.
            context(context: u64) => context = context;
            /// Says that another post follows at once.
            more() => more = true;
            /// Waits for every earlier operation to this peer.
            fence() => fence = true;
            /// Reports only a failure.
            silent() => silent = true;
            /// Gives up after this long.
            timeout(timeout: Duration) => timeout = Some(timeout);
        }
    };
}

impl SendOptions {
    /// An untagged send on a MSG endpoint.
    #[inline]
    pub fn new() -> Self {
        Self::default()
    }

    /// An untagged send to `peer`.
    #[inline]
    pub fn to(peer: impl Into<Option<Peer>>) -> Self {
        Self::new().peer(peer)
    }

    /// Whether the engine's fast path knows all that these ask for. A new option must be judged here.
    #[doc(hidden)]
    #[inline(always)]
    pub fn is_plain(&self) -> bool {
        let Self { peer: _, tag: _, data: _, context: _, more: _, silent: _, level, fence, timeout } = *self;
        level == CompletionLevel::Reusable && !fence && timeout.is_none()
    }

    transmit_setters!();
    setters! {
        /// Makes the message tagged.
        tag(tag: u64) => tag = Some(tag);
        /// Sets what the completion promises.
        level(level: CompletionLevel) => level = level;
    }
}

/// What to receive: `RecvOptions::new().tag(7).peer(peer)`. Each field has a setter of its name.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct RecvOptions {
    /// Match only this sender, and fail if it is lost. A MSG endpoint ignores it.
    pub peer: Option<Peer>,
    /// Match tagged messages with this tag. Without one, match untagged messages.
    pub tag: Option<u64>,
    /// Bits of the tag that need not match.
    pub ignore: u64,
    /// Comes back in the completion, and names the receive to `cancel`.
    pub context: u64,
    /// Pack many messages into the memory, until fewer bytes than this are left or the next does not fit.
    ///
    /// Each message completes with its own piece. [`Operation::Release`](crate::Operation::Release) follows
    /// the last, on the endpoint's receive queue, or on a shared context's own queue.
    pub multi: Option<usize>,
    /// Receive this claimed message, whatever the other fields say about matching.
    pub claim: Option<Claim>,
    /// Report only a failure. The memory must be raw. Counters still count.
    pub silent: bool,
    /// As [`SendOptions::timeout`](SendOptions#structfield.timeout). A multi-receive takes none.
    pub timeout: Option<Duration>,
    /// For ferrofab's own plug-in: on a shared context, match `peer` through any of its endpoints.
    #[doc(hidden)]
    pub any_endpoint: bool,
    /// For ferrofab's own plug-in: a peek progresses only after it has found nothing, as libfabric's do.
    #[doc(hidden)]
    pub look_first: bool,
}

impl RecvOptions {
    /// An untagged receive from any source.
    #[inline]
    pub fn new() -> Self {
        Self::default()
    }

    /// Whether the engine's fast path knows all that these ask for. A new option must be judged here.
    #[doc(hidden)]
    #[inline(always)]
    pub fn is_plain(&self) -> bool {
        let Self {
            peer: _,
            tag: _,
            ignore: _,
            context: _,
            any_endpoint: _,
            look_first: _,
            multi,
            claim,
            silent,
            timeout,
        } = *self;
        multi.is_none() && claim.is_none() && !silent && timeout.is_none()
    }

    setters! {
        /// Matches only this sender.
        peer(peer: impl Into<Option<Peer>>) => peer = peer.into();
        /// Matches tagged messages with this tag.
        tag(tag: u64) => tag = Some(tag);
        /// Sets the bits of the tag that need not match.
        ignore(mask: u64) => ignore = mask;
        /// Sets the context.
        context(context: u64) => context = context;
        /// Makes this a multi-receive buffer, released when fewer than `min_free` bytes are left.
        multi(min_free: usize) => multi = Some(min_free);
        /// Receives a claimed message.
        claim(claim: Claim) => claim = Some(claim);
        /// Reports only a failure.
        silent() => silent = true;
        /// Gives up after this long.
        timeout(timeout: Duration) => timeout = Some(timeout);
    }
}

/// What [`Endpoint::peek`](crate::Endpoint::peek) does with the message that it finds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Peek {
    /// Leave it for any receive.
    Look,
    /// Keep it for the receive that names its [`Claim`].
    Claim,
    /// Drop it. Its send succeeds.
    Discard,
}

/// Where an RMA or atomic operation goes: `RmaOptions::at(&window, 64).peer(peer)`.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct RmaOptions {
    /// The target's window.
    pub window: WindowDescriptor,
    /// Bytes from the start of the window.
    pub offset: u64,
    /// The target. An RDM endpoint needs one, and a MSG endpoint ignores it.
    pub peer: Option<Peer>,
    /// For a write: gives the target a completion with this data, once the bytes have landed.
    pub data: Option<u64>,
    /// Comes back in the completion.
    pub context: u64,
    /// As [`SendOptions::more`](SendOptions#structfield.more).
    pub more: bool,
    /// As [`SendOptions::fence`](SendOptions#structfield.fence).
    pub fence: bool,
    /// Report only a failure. Memory that is read must be raw, shared or from a pool, and memory that is
    /// written must be raw. Counters still count.
    pub silent: bool,
    /// As [`SendOptions::timeout`](SendOptions#structfield.timeout).
    pub timeout: Option<Duration>,
    /// For a write: what is posted after it need not see its effect, so that messages can overtake a long one.
    pub unordered: bool,
    /// For a read or a write: where its bytes lie in the window. It needs [`STRIDED`](crate::Capabilities::STRIDED) on both sides.
    pub stride: Option<Stride>,
}

/// Evenly spaced blocks of a window, as [`RmaOptions::stride`](RmaOptions::stride()) names them. Both lengths are below 4 GiB.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stride {
    /// The bytes of each block.
    pub block: usize,
    /// The bytes from the start of one block to the start of the next.
    pub stride: usize,
}

impl RmaOptions {
    /// An operation `offset` bytes into `window`.
    #[inline]
    pub fn at(window: &WindowDescriptor, offset: u64) -> Self {
        Self {
            window: *window,
            offset,
            peer: None,
            data: None,
            context: 0,
            more: false,
            fence: false,
            silent: false,
            timeout: None,
            unordered: false,
            stride: None,
        }
    }

    transmit_setters!();
    setters! {
        /// Lets later posts overtake a write.
        unordered() => unordered = true;
        /// Spreads the bytes over the window, as over a column of a matrix.
        stride(block: usize, stride: usize) => stride = Some(Stride { block, stride });
    }
}
