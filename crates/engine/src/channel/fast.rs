//! The fast path, for the plain eager message: it is written straight from the caller's bytes, and delivered straight
//! from the transport's. Neither side builds anything on the way but the completion.
//!
//! It makes the same calls on the transport as the full path, and gives the same completions. What it does not take,
//! it leaves untouched.

use ferrofab_core::{Operation, SendOptions};
use zerocopy::IntoBytes;

use super::operation::Phase;
use super::output::Source;
use super::send::message_header;
use super::{Contents, Turn};
use crate::Transport;
use crate::amount::Amount;
use crate::completions::Outcome;
use crate::limits::MAX_INJECT;
use crate::link::Body;
use crate::matcher::Arrival;
use crate::wire::{HEADER, Header, Kind, flag};

/// Copies a header out of memory that the peer may be changing, so that what is checked is what is used.
///
/// # Safety
///
/// `ptr` is readable for a header's length.
#[inline(always)]
unsafe fn read_header(ptr: *const u8) -> Header {
    #[derive(Clone, Copy)]
    #[repr(C, packed)]
    struct Word(u64);
    // SAFETY: the four words are the header, and `Word` needs no alignment.
    let word = |index: usize| unsafe { ptr.cast::<Word>().add(index).read_volatile().0 };
    Header::from_words([word(0), word(1), word(2), word(3)])
}

impl Turn<'_> {
    /// Returns whether it took the send.
    #[inline(always)]
    pub(crate) fn send_fast(
        &mut self,
        transport: &mut impl Transport,
        mut contents: Contents<'_>,
        options: &SendOptions,
    ) -> bool {
        let len = contents.len();
        let (ptr, fit) = match &contents {
            Contents::Injected(bytes) => (bytes.as_ptr(), len <= MAX_INJECT && self.may_part()),
            Contents::Lent(memory) => {
                let room = self.common.transmit_contexts[self.channel.bindings.transmit].free > 0;
                let whole = memory.is_contiguous() && (!options.silent || memory.is_disposable());
                let borrowed =
                    transport.bonding().is_some_and(|bonding| bonding.borrows(self.link.id(), len));
                (memory.as_ptr().cast_const(), room && whole && !borrowed)
            }
        };
        let clear = self.link.is_writable() && self.channel.backlog.is_none();
        let eager =
            len <= self.link.eager_limit() && self.channel.allowance.left.covers(Amount::message(len));
        if !(fit && clear && eager && options.is_plain() && self.common.config.fast_path) {
            return false;
        }
        let header = self.with_credit(Header { len: len as u32, ..message_header(options) });
        // SAFETY: the contents are ours for the call, or the caller of `Memory::raw` keeps them still.
        let taken = unsafe {
            self.link.write(
                transport,
                header.to_words().as_bytes(),
                Body::Still(std::slice::from_raw_parts(ptr, len)),
                len,
            )
        };
        if taken.is_some() {
            self.channel.grant.sent(&header);
            self.spend_on_eager(len);
            self.common.work.tally.fast_sends += 1;
        }
        if taken != Some(len) {
            self.again().queue_rest(transport, contents.again(), options, taken);
            return true;
        }
        let gathers = self.link.end_post(transport, options.more, &mut self.common.agenda);
        if transport.held(self.link.id()) > 0 || !self.channel.held.is_empty() {
            self.again().hold(transport, contents.again(), options, gathers);
            return true;
        }
        self.link.promise(self.link.written());
        let outlet = self.channel.bindings.sends;
        let Contents::Lent(memory) = contents else {
            self.common.completions.count(outlet.counter, true);
            return true;
        };
        let SendOptions { context, tag, silent, .. } = *options;
        let outcome =
            Outcome { len, tag, peer: self.channel.peer, silent, ..Outcome::of(Operation::Send, context) };
        self.common.completions.complete(outlet, outcome, memory);
        true
    }

    /// Makes an operation of a message that the transport has, but has not let go.
    #[inline(never)]
    fn hold(
        &mut self,
        transport: &impl Transport,
        contents: Contents<'_>,
        options: &SendOptions,
        gathers: bool,
    ) {
        if let Contents::Injected(_) = contents {
            self.link.promise(self.link.written());
        }
        let id = self.adopt_send(contents, options, Phase::Held);
        self.channel.held.push_back((self.link.written(), id));
        self.settle_post(transport, gathers);
    }

    /// Makes an operation of a message that the transport had no room for, or room for only `taken` bytes.
    #[inline(never)]
    fn queue_rest(
        &mut self,
        transport: &mut impl Transport,
        contents: Contents<'_>,
        options: &SendOptions,
        taken: Option<usize>,
    ) {
        let len = contents.len();
        let id = self.adopt_send(contents, options, taken.map_or(Phase::Waiting, |_| Phase::Framing));
        match taken {
            Some(taken) => self.keep_rest(Source::Op { id, last: true }, taken..len),
            None => self.channel.backlog = Some(id),
        }
        self.end_post(transport, options.more);
        self.index_if_waiting(id);
    }

    /// Delivers the whole eager messages at the start of `len` bytes, for as long as each has a plain receive that it
    /// fits. Returns the bytes that it took.
    ///
    /// # Safety
    ///
    /// `ptr` is readable for `len` bytes.
    #[inline(always)]
    pub(super) unsafe fn take_fast(&mut self, ptr: *const u8, len: usize) -> usize {
        if !(self.link.expects_frame() && self.common.config.fast_path) {
            return 0;
        }
        let mut taken = 0;
        while let Some(room) = (len - taken).checked_sub(HEADER) {
            // SAFETY: a header's length is there.
            let header = unsafe { read_header(ptr.add(taken)) };
            let size = header.len as usize;
            let plain = header.kind == Kind::Eager as u8 && header.flags & !(flag::TAGGED | flag::DATA) == 0;
            let channel = &*self.channel;
            if !(plain && size <= room && channel.grant.covers(Amount::message(size))) {
                break;
            }
            let message = (&Arrival::new(channel.origin, &header, size), ptr.wrapping_add(taken + HEADER));
            let matcher = &mut self.common.matchers[channel.bindings.matcher];
            let sender = (channel.source, channel.peer);
            // SAFETY: the payload is there.
            if !unsafe {
                matcher.deliver_if_plain(
                    message,
                    sender,
                    channel.bindings.receives,
                    &mut self.common.completions,
                )
            } {
                break;
            }
            self.common.completions.name_sender(channel.bindings.receives, channel.sender.as_ref());
            self.take_credit(&header);
            // The grant covers it.
            let _ = self.spend(size);
            self.common.work.tally.fast_arrivals += 1;
            taken += HEADER + size;
        }
        taken
    }
}
