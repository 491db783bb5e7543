//! The steps that many cases share.

use std::mem::ManuallyDrop;
use std::sync::Arc;

use ferrofab_core::{
    Completion, Envelope, Memory, Operation, Peek, RecvOptions, SendOptions, Window, WindowConfig,
    WindowDescriptor,
};

use crate::{Case, Link, Outcome, Queue, Side};

/// The tag of [`Link::mark`], which no case uses for anything else.
const MARK: u64 = 0x6d61_726b;

/// Lowers the limits until small transfers are chunked and run out of credit.
pub(crate) fn lowered(case: Case) -> Case {
    case.set("eager_limit", "256")
        .set("chunk_size", "1000")
        .set("credit_bytes", "600")
        .set("credit_messages", "4")
        .set("unexpected_bytes", "2000")
        .set("unexpected_messages", "32")
        .set("transmit_depth", "16")
}

/// The smaller of the two sides' values of a limit. Two hosts need not have the same.
pub(crate) fn least(side: &Side, limit: usize) -> Outcome<usize> {
    Ok(limit.min(side.swap_number(limit as u64)? as usize))
}

/// A size that goes eagerly, and one that goes by rendezvous. Both sides call it.
pub(crate) fn eager_and_rendezvous(side: &Side) -> Outcome<[usize; 2]> {
    let own = side.info.attributes.max_eager;
    let other = side.swap_number(own as u64)? as usize;
    Ok([own.min(other).min(200), own.max(other) + 3001])
}

/// The option `-I`, or else `default`.
pub(crate) fn iterations(side: &Side, default: u64) -> u64 {
    side.options.iterations.unwrap_or(default)
}

/// Lends `bytes` to `transfer` as raw memory, and gives them back. After a failure they are leaked.
///
/// # Safety
///
/// `transfer` succeeds only after every operation on the memory has ended.
pub(crate) unsafe fn with_raw(bytes: Vec<u8>, transfer: impl FnOnce(Memory) -> Outcome) -> Outcome<Vec<u8>> {
    let mut bytes = ManuallyDrop::new(bytes);
    // SAFETY: the bytes are initialised, and are neither touched nor freed until the operations have ended.
    transfer(unsafe { Memory::raw(bytes.as_mut_ptr(), bytes.len(), None) })?;
    Ok(ManuallyDrop::into_inner(bytes))
}

/// Opens a window over `memory`, and swaps its descriptor for that of the other side's.
#[track_caller]
pub(crate) fn share(
    side: &Side,
    memory: impl Into<Memory>,
    config: &WindowConfig,
) -> Outcome<(Arc<dyn Window>, WindowDescriptor)> {
    let window = side.domain.window(memory.into(), config)?;
    side.keep(Arc::clone(&window));
    let theirs = side.swap_window(&window.descriptor())?;
    Ok((window, theirs))
}

/// Numbered messages: message `id` holds the pattern `id`, and is posted with the context `id`.
impl Link<'_> {
    #[track_caller]
    pub(crate) fn send_numbered(&self, id: u64, size: usize, options: SendOptions) -> Outcome {
        self.send(self.side.pattern(id).bytes(size), &options.context(id))
    }

    #[track_caller]
    pub(crate) fn recv_numbered(&self, id: u64, size: usize, options: RecvOptions) -> Outcome {
        self.recv(Vec::with_capacity(size), &options.context(id))
    }

    /// Fails unless `done` is the receive of message `id`, whole.
    #[track_caller]
    pub(crate) fn check_numbered(&self, done: &Completion, id: u64, size: usize) -> Outcome {
        let found = (done.operation, done.context, done.len, done.lost);
        ensure_eq!(found, (Operation::Recv, id, size, 0), "(operation, context, len, lost)");
        let checked = self.side.pattern(id).check(done.bytes(), size);
        checked.map_err(|failure| failure.during(format_args!("message {id}")))
    }

    /// Sends message `id`, and waits for its completion.
    #[track_caller]
    pub(crate) fn deliver(&self, id: u64, size: usize, options: SendOptions) -> Outcome {
        self.send_numbered(id, size, options)?;
        self.queue.ended(Operation::Send, id).map(drop)
    }

    /// Receives message `id`, and checks it.
    #[track_caller]
    pub(crate) fn collect(&self, id: u64, size: usize, options: RecvOptions) -> Outcome<Completion> {
        self.recv_numbered(id, size, options)?;
        let done = self.queue.success()?;
        self.check_numbered(&done, id, size)?;
        Ok(done)
    }

    /// Passes a message each way, which shows that the link works and that nothing else has completed.
    #[track_caller]
    pub(crate) fn carries_on(&self) -> Outcome {
        self.side.barrier()?;
        for (id, sender) in [(9001, self.side.is_client()), (9002, self.side.is_server())] {
            if sender {
                self.deliver(id, 50, self.to())?;
            } else {
                self.collect(id, 50, self.any())?;
            }
        }
        self.side.barrier()?;
        self.queue.ensure_empty()
    }

    /// Waits until a peek finds a message.
    #[track_caller]
    pub(crate) fn await_message(&self, options: RecvOptions, action: Peek) -> Outcome<Envelope> {
        self.side.until("a message to peek at", || Ok(self.endpoint.peek(&options, action)?))
    }

    /// Follows the messages sent so far with one that [`await_mark`](Self::await_mark) waits for.
    #[track_caller]
    pub(crate) fn mark(&self) -> Outcome {
        self.inject(&[], &self.to().tag(MARK))
    }

    /// Waits until every message before a [`mark`](Self::mark) has been matched or kept.
    #[track_caller]
    pub(crate) fn await_mark(&self) -> Outcome {
        self.await_message(self.any().tag(MARK), Peek::Discard).map(drop)
    }
}

impl Queue<'_> {
    /// The next completion, which must be the success of this operation.
    #[track_caller]
    pub(crate) fn ended(&self, operation: Operation, context: u64) -> Outcome<Completion> {
        let done = self.success()?;
        ensure_eq!((done.operation, done.context), (operation, context), "the completion");
        Ok(done)
    }

    /// The next `count` successes, which must have the contexts from 0 up, once each. They are in that order.
    #[track_caller]
    pub(crate) fn numbered(&self, count: u64) -> Outcome<Vec<Completion>> {
        let mut done = self.successes(count as usize)?;
        done.sort_by_key(|each| each.context);
        for (id, each) in (0..).zip(&done) {
            ensure!(each.context == id, "operation {id} did not complete exactly once");
        }
        Ok(done)
    }

    /// Fails if there is a completion now.
    #[track_caller]
    pub(crate) fn ensure_empty(&self) -> Outcome {
        let mut found = Vec::new();
        self.raw.read(&mut found, 1);
        ensure!(found.is_empty(), "a completion too many: {found:?}");
        Ok(())
    }
}

/// Whether the receives are posted before their messages arrive, or after.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum First {
    Receives,
    Messages,
}

impl First {
    pub(crate) const BOTH: [Self; 2] = [Self::Receives, Self::Messages];

    /// Runs `send` on the client and `receive` on the server, in this order. Both only post.
    pub(crate) fn post(
        self,
        link: &Link<'_>,
        send: impl FnOnce() -> Outcome,
        receive: impl FnOnce() -> Outcome,
    ) -> Outcome {
        let side = link.side;
        match self {
            Self::Receives if side.is_client() => side.barrier().and_then(|()| send()),
            Self::Receives => receive().and_then(|()| side.barrier()),
            Self::Messages if side.is_client() => {
                side.barrier()?;
                send()?;
                link.mark()
            }
            Self::Messages => {
                side.barrier()?;
                link.await_mark()?;
                receive()
            }
        }
    }
}

/// Runs `step` for an eager and a rendezvous size, with the receives first and with the messages first.
pub(crate) fn every_path(link: &Link<'_>, step: impl Fn(usize, First) -> Outcome) -> Outcome {
    for size in eager_and_rendezvous(link.side)? {
        for first in First::BOTH {
            step(size, first).map_err(|failure| failure.during(format_args!("{size} B, {first:?} first")))?;
        }
    }
    link.carries_on()
}
