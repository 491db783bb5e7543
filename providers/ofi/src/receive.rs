//! Receives: posting, peeking, claiming and cancelling.

use std::time::{Duration, Instant};

use ferrofab_core::{
    Capabilities as Can, Claim, Completion, Counted, Envelope, ErrorKind, Fault, Memory, Operation, Peek,
    Peer, RecvOptions, Refused,
};
use ferrofab_ofi_sys::*;

use crate::domain::Shared;
use crate::object::{NO_TIMEOUTS, invalid, unclaimed};
use crate::operations::{Fate, Pending};
use crate::port::{CANCELLED, Link, Port};
use crate::transmit::Lent;

/// A peek is answered on the completion queue, but from the provider's own lists, so at once or nearly.
const PEEK_TIMEOUT: Duration = Duration::from_secs(10);

impl Port {
    fn source(&self, shared: &Shared, options: &RecvOptions) -> Result<fi_addr_t, Fault> {
        if options.tag.is_some() {
            shared.network.require(Can::TAGGED, &"libfabric's provider has no tags")?;
        }
        let Some((vector, peer)) = self.vector.as_ref().zip(options.peer) else { return Ok(FI_ADDR_UNSPEC) };
        shared.network.require(Can::DIRECTED_RECV, &"libfabric's provider has no directed receives")?;
        vector.target(peer)
    }

    fn receipt(&self, memory: Memory, options: &RecvOptions, fate: Fate) -> Pending {
        let mut done = Completion::new(Operation::Recv, options.context, self.id, memory);
        done.len = done.memory.capacity();
        done.tagged = options.tag.is_some() || options.claim.is_some();
        done.peer = options.peer.filter(|_| self.vector.is_some() && options.claim.is_none());
        Pending::new(done, Counted::RECV, fate)
    }

    pub(crate) fn post_receive(
        &mut self,
        shared: &Shared,
        place: usize,
        options: &RecvOptions,
        flags: u64,
    ) -> Result<(), Fault> {
        let (addr, flags) = (self.source(shared, options)?, flags | FI_COMPLETION);
        self.lend(shared, place, |Lent { endpoint, context, mut memory, .. }| {
            let ((msg_iov, desc, iov_count), ignore) = (memory.lists(), options.ignore);
            // SAFETY: the ranges are writable, and they and the context last until the end. `recv` has held the
            // lists to libfabric's `iov_limit`.
            unsafe {
                match options.tag {
                    None => {
                        let message = fi_msg { msg_iov, desc, iov_count, addr, context, data: 0 };
                        call!(endpoint => msg.recvmsg(endpoint, &message, flags))
                    }
                    Some(tag) => {
                        let message =
                            fi_msg_tagged { msg_iov, desc, iov_count, addr, tag, ignore, context, data: 0 };
                        call!(endpoint => tagged.recvmsg(endpoint, &message, flags))
                    }
                }
            }
        })
    }

    pub(crate) fn recv(
        &mut self,
        shared: &Shared,
        memory: Memory,
        options: &RecvOptions,
    ) -> Result<(), Refused> {
        let pending =
            self.receipt(memory, options, if options.silent { Fate::Silent } else { Fate::Reported });
        let checked = match options.multi {
            Some(_) => Err(unclaimed(&"ofi has no multi-receive buffers")),
            None if options.timeout.is_some() => Err(NO_TIMEOUTS),
            None => pending.check(&shared.network.info.attributes),
        };
        if let Err(fault) = checked {
            return Err(Refused::new(fault, pending.completion.memory));
        }
        if let Some(claim) = options.claim {
            return self.redeem(shared, claim, pending, 0);
        }
        self.submit(pending, |port, place| {
            port.source(shared, options)?;
            let held =
                port.connection.as_mut().map(|it| it.hold(place, options, &shared.network.info.attributes));
            if held.transpose()? == Some(true) {
                Ok(())
            } else {
                port.post_receive(shared, place, options, 0)
            }
        })
    }

    /// Puts `pending` in the place of the peek that made `claim`, and posts it for the claimed message.
    fn redeem(
        &mut self,
        shared: &Shared,
        claim: Claim,
        mut pending: Pending,
        flags: u64,
    ) -> Result<(), Refused> {
        let place = claim.to_raw() as u32 as usize;
        let fits = |peek: &&mut Pending| matches!(peek.fate, Fate::Claimed) && name(place, peek) == claim;
        let Some(peek) = self.operations.pending.get_mut(place).filter(fits) else {
            return Err(Refused::new(invalid(&"the claim names no message"), pending.completion.memory));
        };
        let options = RecvOptions::new().tag(peek.completion.tag);
        pending.number = peek.number;
        let peek = std::mem::replace(peek, pending);
        self.post_receive(shared, place, &options, FI_CLAIM | flags).map_err(|fault| {
            Refused::new(
                fault,
                std::mem::replace(&mut self.operations.pending[place], peek).completion.memory,
            )
        })
    }

    pub(crate) fn discard(&mut self, shared: &Shared, claim: Claim) -> Result<(), Fault> {
        let pending = self.receipt(Memory::empty(), &RecvOptions::new(), Fate::Forgotten);
        self.redeem(shared, claim, pending, FI_DISCARD).map_err(|refused| refused.fault)
    }

    pub(crate) fn peek(
        &mut self,
        shared: &Shared,
        options: &RecvOptions,
        action: Peek,
    ) -> Result<Option<Envelope>, Fault> {
        options.tag.ok_or(unclaimed(&"libfabric peeks only at tagged messages"))?;
        let flags = match action {
            Peek::Claim => FI_PEEK | FI_CLAIM,
            Peek::Discard => FI_PEEK | FI_DISCARD,
            _ => FI_PEEK,
        };
        self.read_queue();
        let place = self.operations.insert(self.receipt(Memory::empty(), options, Fate::Peeked(None)));
        let mut answer = self.post_receive(shared, place, options, flags).err().map(Err);
        let start = Instant::now();
        let mut answer = loop {
            match answer {
                Some(answer) => break answer,
                None if start.elapsed() < PEEK_TIMEOUT => self.read_queue(),
                None => {
                    self.operations.pending[place].fate = Fate::Forgotten;
                    return Err(Fault::new(ErrorKind::TimedOut, &"libfabric did not answer a peek"));
                }
            }
            if let Fate::Peeked(found) = self.operations.pending[place].fate {
                answer = found;
            }
        };
        match &mut answer {
            Ok(Some(found)) if action == Peek::Claim => {
                let peek = &mut self.operations.pending[place];
                peek.fate = Fate::Claimed;
                peek.completion.tag = found.tag;
                found.claim = Some(name(place, peek));
            }
            _ => drop(self.operations.pending.remove(place)),
        }
        answer
    }

    /// Cancels the oldest unmatched receive whose context and source are `wanted`. Returns whether there was one.
    pub(crate) fn cancel(&mut self, shared: &Shared, wanted: impl Fn(u64, Option<Peer>) -> bool) -> bool {
        // The matcher that most providers share after 1.17 follows a wild pointer to cancel a receive that is
        // directed and untagged. tcp has its own.
        let fragile = shared.network.description.library.api > version(1, 17)
            && shared.network.info.provider != "ofi:tcp";
        let fits = |Pending { completion: it, fate, cancelled, .. }: &Pending| {
            let posted = it.operation == Operation::Recv && matches!(fate, Fate::Reported | Fate::Silent);
            posted
                && !cancelled
                && !(fragile && it.peer.is_some() && !it.tagged)
                && wanted(it.context, it.peer)
        };
        // libfabric does not say whether it found a receive, so each is tried until one ends as cancelled.
        while let Some((place, oldest)) =
            self.operations.pending.iter_mut().filter(|(_, it)| fits(it)).min_by_key(|(_, it)| it.number)
        {
            oldest.cancelled = true;
            let (number, context) = (oldest.number, self.operations.context(place));
            let Some(Link { endpoint, .. }) = &self.link else {
                self.connection.iter_mut().for_each(|connection| connection.release(place));
                let held = self.operations.pending.remove(place);
                self.report(held, Err(CANCELLED));
                return true;
            };
            // SAFETY: the endpoint is open, and the context is one of its receives'.
            let _ = unsafe { call!(endpoint.ptr() => ops.cancel(endpoint.fid(), context)) };
            self.read_queue();
            if self.cancelled == number {
                return true;
            }
        }
        false
    }
}

fn name(place: usize, peek: &Pending) -> Claim {
    Claim::from_raw(peek.number << 32 | place as u64)
}
