//! Shared transmit and receive contexts.

use std::sync::Arc;

use ferrofab_core::{
    Claim, CompletionQueue, EndpointId, Envelope, Error, ErrorKind, Fault, Memory, Peek, RecvOptions,
    Refused, Result, SharedReceiveContext, SharedTransmitContext,
};

use super::own;
use super::queues::QueueHandle;
use super::shared::Shared;
use crate::Transport;
use crate::limits::MAX_DEPTH;
use crate::protocol::{Poster, ReceiveContext, TransmitContext};
use crate::slab::Id;

pub(super) struct TransmitHandle<T: Transport> {
    shared: Arc<Shared<T>>,
    id: Id<TransmitContext>,
    depth: usize,
}

impl<T: Transport> TransmitHandle<T> {
    pub(super) fn open(shared: &Arc<Shared<T>>, depth: usize) -> Result<Self> {
        if !(1..=MAX_DEPTH).contains(&depth) {
            let message = format!("a transmit depth of {depth} is not from 1 to {MAX_DEPTH}");
            return Err(Error::new(ErrorKind::InvalidArgument, message));
        }
        let id = shared.enter(|state, _| state.transmit_contexts.insert(TransmitContext::new(depth, true)));
        Ok(Self { shared: Arc::clone(shared), id, depth })
    }

    pub(super) fn id_in(
        shared: &Arc<Shared<T>>,
        context: &Arc<dyn SharedTransmitContext>,
    ) -> Result<Id<TransmitContext>> {
        Ok(own::<Self>(&**context, "transmit context", |context| Arc::ptr_eq(&context.shared, shared))?.id)
    }
}

impl<T: Transport> SharedTransmitContext for TransmitHandle<T> {
    fn depth(&self) -> usize {
        self.depth
    }
}

impl<T: Transport> Drop for TransmitHandle<T> {
    fn drop(&mut self) {
        self.shared.dispose(|state, _| _ = state.transmit_contexts.remove(self.id));
    }
}

/// Ends a post whose memory an express lane has taken, without the test that dropping the empty rest costs.
#[inline(always)]
pub(super) fn taken(emptied: Memory) -> Result<(), Refused> {
    std::mem::forget(emptied);
    Ok(())
}

/// The receiving calls, which an endpoint and a shared context have in common.
pub(super) struct Receiver<T: Transport> {
    pub(super) shared: Arc<Shared<T>>,
    pub(super) poster: Poster,
}

impl<T: Transport> Receiver<T> {
    #[inline(always)]
    pub(super) fn recv(&self, mut memory: Memory, options: &RecvOptions) -> Result<(), Refused> {
        if self.shared.express(
            #[inline(always)]
            |state, _| state.express_recv::<true>(self.poster, &mut memory, options),
        ) {
            return taken(memory);
        }
        self.recv_fully(memory, options)
    }

    #[inline(never)]
    fn recv_fully(&self, mut memory: Memory, options: &RecvOptions) -> Result<(), Refused> {
        if self.shared.express(
            #[inline(always)]
            |state, _| state.express_recv::<false>(self.poster, &mut memory, options),
        ) {
            return taken(memory);
        }
        self.shared.enter(|state, transport| state.recv(transport, self.poster, memory, options))
    }

    pub(super) fn peek(&self, options: &RecvOptions, action: Peek) -> Result<Option<Envelope>, Fault> {
        self.shared.enter(|state, transport| {
            state.progress(transport);
            let found = state.peek(self.poster, options, action);
            state.serve(transport);
            found
        })
    }

    pub(super) fn discard(&self, claim: Claim) -> Result<(), Fault> {
        self.shared.enter(|state, transport| {
            state.discard(self.poster.context, claim).map(|()| state.serve(transport))
        })
    }

    pub(super) fn cancel(&self, context: u64) -> bool {
        self.shared.enter(|state, _| state.cancel(self.poster, context))
    }
}

pub(super) struct ReceiveHandle<T: Transport> {
    receiver: Receiver<T>,
    _unmatched: Arc<dyn CompletionQueue>,
}

impl<T: Transport> ReceiveHandle<T> {
    pub(super) fn open(shared: &Arc<Shared<T>>, unmatched: &Arc<dyn CompletionQueue>) -> Result<Self> {
        let queue = QueueHandle::id_in(shared, unmatched)?;
        let context = shared
            .enter(|state, _| state.receive_contexts.insert(ReceiveContext::new(queue, EndpointId::NONE)));
        let receiver = Receiver { shared: Arc::clone(shared), poster: Poster { context, endpoint: None } };
        Ok(Self { receiver, _unmatched: Arc::clone(unmatched) })
    }

    pub(super) fn id_in(
        shared: &Arc<Shared<T>>,
        context: &Arc<dyn SharedReceiveContext>,
    ) -> Result<Id<ReceiveContext>> {
        let ours = |context: &Self| Arc::ptr_eq(&context.receiver.shared, shared);
        Ok(own(&**context, "receive context", ours)?.receiver.poster.context)
    }
}

impl<T: Transport> SharedReceiveContext for ReceiveHandle<T> {
    fn recv(&self, memory: Memory, options: &RecvOptions) -> Result<(), Refused> {
        self.receiver.recv(memory, options)
    }

    fn peek(&self, options: &RecvOptions, action: Peek) -> Result<Option<Envelope>, Fault> {
        self.receiver.peek(options, action)
    }

    fn discard(&self, claim: Claim) -> Result<(), Fault> {
        self.receiver.discard(claim)
    }

    fn cancel(&self, context: u64) -> bool {
        self.receiver.cancel(context)
    }
}

impl<T: Transport> Drop for ReceiveHandle<T> {
    fn drop(&mut self) {
        let context = self.receiver.poster.context;
        self.receiver.shared.dispose(|state, _| {
            state.fail_receives(
                context,
                Fault::new(ErrorKind::Cancelled, &"its context was closed"),
                |_, _| true,
            );
            state.receive_contexts.remove(context);
        });
    }
}
