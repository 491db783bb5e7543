//! Starts the operations whose counters have reached their thresholds, and ends those that never will start.

use ferrofab_core::{Atomic, ErrorKind, Fault, Operation, Post, Refused};

use super::{Domain, Poster};
use crate::Transport;
use crate::channel::{Contents, Request};
use crate::completions::{Counter, Outcome, Outlet};
use crate::names::EndpointKey;
use crate::slab::Id;

impl Domain {
    pub(crate) fn has_triggers(&self) -> bool {
        !self.triggers.is_empty()
    }

    pub(crate) fn trigger(
        &mut self,
        key: EndpointKey,
        (counter, threshold): (Id<Counter>, u64),
        post: Post,
    ) -> Result<(), Refused> {
        if let Some(fault) = self.endpoints[key].ended() {
            return Err(Refused::new(fault, post.into_memory()));
        }
        self.triggers.add(counter, threshold, key, post);
        Ok(())
    }

    /// Returns whether any has started or failed. One that would block holds up its counter's others until a later call.
    pub(crate) fn fire(&mut self, transport: &mut impl Transport) -> bool {
        let (mut from, mut moved) = (0, false);
        while let Some(place) = self.triggers.next_due(from, &mut self.common.completions) {
            let (key, mut post) = self.triggers.take(place);
            match self.start(transport, key, &mut post) {
                Ok(()) => {}
                Err(fault) if fault.would_block() => {
                    self.triggers.restore(place, key, post);
                    from = place.0 + 1;
                    continue;
                }
                Err(fault) => self.fail_triggered((key, post), fault),
            }
            // Its start may be counted on any counter.
            from = 0;
            moved = true;
        }
        moved
    }

    fn start(
        &mut self,
        transport: &mut impl Transport,
        key: EndpointKey,
        post: &mut Post,
    ) -> Result<(), Fault> {
        match post {
            Post::Send(memory, options) => {
                self.send(transport, key, Contents::Lent(memory), options).map(drop)
            }
            Post::Recv(memory, options) => {
                let matcher = self.endpoints[key].bindings().expect("an active endpoint").matcher;
                self.recv(transport, Poster { matcher, endpoint: Some(key) }, memory, options).map(drop)
            }
            Post::Read(memory, len, options) => {
                self.request(transport, key, Request::Read(memory, *len), options)
            }
            Post::Write(memory, options) => {
                self.request(transport, key, Request::Write(Contents::Lent(memory)), options)
            }
            Post::Atomic { op, datatype, operands, compare, result, options, .. } => {
                let atomic = Atomic::from_bytes(*op, *datatype, operands, compare);
                self.request(transport, key, Request::Atomic(&atomic, result.as_mut()), options)
            }
            _ => Err(Fault::new(ErrorKind::Unsupported, &"that kind of operation cannot be triggered")),
        }
    }

    fn fail_triggered(&mut self, (key, post): (EndpointKey, Post), fault: Fault) {
        let bindings = self.endpoints[key].bindings().expect("an active endpoint");
        let counted = |counter| Outlet { counter, ..bindings.sends };
        let (operation, outlet, tag) = match &post {
            Post::Send(_, options) => (Operation::Send, bindings.sends, options.tag),
            Post::Recv(_, options) => (Operation::Recv, bindings.receives, options.tag),
            Post::Read(..) => (Operation::Read, counted(bindings.reads), None),
            Post::Write(..) => (Operation::Write, counted(bindings.writes), None),
            Post::Atomic { result: Some(_), .. } => (Operation::Atomic, counted(bindings.reads), None),
            _ => (Operation::Atomic, counted(bindings.writes), None),
        };
        let outcome = Outcome { status: Err(fault), tag, ..Outcome::of(operation, post.context()) };
        self.common.completions.complete(outlet, outcome, &mut post.into_memory());
    }

    /// Fails an endpoint's oldest with this context, or with `None` any. Returns whether there was one.
    pub(super) fn cancel_triggered(&mut self, key: EndpointKey, context: Option<u64>, fault: Fault) -> bool {
        let found = self.triggers.of_endpoint(key, context).map(|place| self.triggers.take(place));
        found.map(|found| self.fail_triggered(found, fault)).is_some()
    }

    pub(crate) fn close_counter(&mut self, counter: Id<Counter>) {
        while let Some(place) = self.triggers.of_counter(counter) {
            let found = self.triggers.take(place);
            self.fail_triggered(
                found,
                Fault::new(ErrorKind::Cancelled, &"the counter that it waited for was closed"),
            );
        }
        self.common.completions.close_counter(counter);
    }
}
