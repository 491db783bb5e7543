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
use crate::bindings::TransmitContext;
use crate::completions::Outlet;
use crate::domain::{Domain, Poster};
use crate::limits::MAX_DEPTH;
use crate::matcher::Matcher;
use crate::names::MatcherKey;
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
        let id = shared
            .enter(|domain, _| domain.common.transmit_contexts.insert(TransmitContext::new(depth, true)));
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
        self.shared.dispose(|domain, _| _ = domain.common.transmit_contexts.remove(self.id));
    }
}

/// Ends a post, which has taken the contents of `memory` if it was accepted.
#[inline(always)]
pub(super) fn settle(posted: Result<(), Fault>, memory: Memory) -> Result<(), Refused> {
    match posted {
        // Dropping what is left would cost a test.
        Ok(()) => std::mem::forget(memory),
        Err(fault) => return Err(Refused::new(fault, memory)),
    }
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
        if self.shared.post_if_biased(
            #[inline(always)]
            |domain, _| domain.recv_fast(self.poster, &mut memory, options),
        ) {
            return settle(Ok(()), memory);
        }
        self.recv_anyhow(memory, options)
    }

    #[inline(never)]
    fn recv_anyhow(&self, mut memory: Memory, options: &RecvOptions) -> Result<(), Refused> {
        settle(
            self.shared.post(|domain, transport| domain.recv(transport, self.poster, &mut memory, options)),
            memory,
        )
    }

    pub(super) fn peek(&self, options: &RecvOptions, action: Peek) -> Result<Option<Envelope>, Fault> {
        self.shared.enter(|domain, transport| {
            if !options.look_first {
                domain.progress(transport);
            }
            let found = domain.peek(self.poster, options, action);
            if options.look_first && matches!(found, Ok(None)) {
                domain.progress(transport);
            }
            domain.serve(transport);
            found
        })
    }

    pub(super) fn discard(&self, claim: Claim) -> Result<(), Fault> {
        self.shared.enter(|domain, transport| {
            domain.discard(self.poster.matcher, claim).map(|()| domain.serve(transport))
        })
    }

    pub(super) fn cancel(&self, context: u64) -> bool {
        self.shared.enter(|domain, transport| domain.cancel(transport, self.poster, context))
    }
}

pub(super) struct ReceiveHandle<T: Transport> {
    receiver: Receiver<T>,
    _unmatched: Arc<dyn CompletionQueue>,
}

impl<T: Transport> ReceiveHandle<T> {
    pub(super) fn open(shared: &Arc<Shared<T>>, unmatched: &Arc<dyn CompletionQueue>) -> Result<Self> {
        let queue = QueueHandle::id_in(shared, unmatched)?;
        let outlet = Outlet { endpoint: EndpointId::NONE, queue, counter: None };
        let matcher = shared
            .enter(|domain, _| domain.common.matchers.insert(Matcher::new(outlet, &domain.common.config)));
        let receiver = Receiver { shared: Arc::clone(shared), poster: Poster { matcher, endpoint: None } };
        Ok(Self { receiver, _unmatched: Arc::clone(unmatched) })
    }

    pub(super) fn id_in(
        shared: &Arc<Shared<T>>,
        context: &Arc<dyn SharedReceiveContext>,
    ) -> Result<MatcherKey> {
        let ours = |context: &Self| Arc::ptr_eq(&context.receiver.shared, shared);
        Ok(own(&**context, "receive context", ours)?.receiver.poster.matcher)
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
        let closed = Fault::new(ErrorKind::Cancelled, &"its context was closed");
        self.receiver.shared.dispose(|Domain { common, .. }, _| {
            let mut matcher = common.matchers.remove(self.receiver.poster.matcher);
            matcher.fail(None, closed, &mut common.remotes, &mut common.completions);
        });
    }
}
