//! RMA and atomics by frames, at the target.

use std::sync::atomic::{Ordering, fence};

use ferrofab_core::{Access, Atomic, AtomicOp, Datatype, Fault, Memory, Operation};

use super::Turn;
use super::input::Target;
use super::output::{Source, Stream};
use crate::completions::{Outcome, Outlet};
use crate::faults::violation;
use crate::slab::Weak;
use crate::stride::Stride;
use crate::windows::{Span, Window, Windows};
use crate::wire::{Head, Header, Kind, Verdict, flag};

/// A peer's write whose bytes are arriving.
pub(super) struct IncomingWrite {
    span: Result<Span, Verdict>,
    left: usize,
    len: usize,
    token: u32,
    data: Option<u64>,
}

impl IncomingWrite {
    /// `None` if the write was refused, or its window has been closed since.
    pub(super) fn destination(&self, windows: &Windows) -> Option<(*mut u8, usize)> {
        self.span.ok().filter(|_| self.left > 0)?.run(windows, self.len - self.left..self.len)
    }

    /// Copies its next bytes, unless they are to be dropped.
    ///
    /// # Safety
    ///
    /// `from` is readable for `len` bytes, and so many are left.
    pub(super) unsafe fn store(&self, windows: &Windows, from: *const u8, len: usize) {
        let done = self.len - self.left;
        // SAFETY: the caller's promise, and the whole length was authorised.
        self.span.ok().and_then(|span| unsafe { span.store(windows, done..done + len, from) });
    }

    pub(super) fn advance(&mut self, len: usize) {
        self.left -= len;
    }
}

impl Turn<'_> {
    fn give_verdict(&mut self, token: u32, verdict: Verdict) {
        self.answer(Header::verdict(token, verdict), Vec::new());
    }

    /// What a `Write` or a `Read` may reach.
    fn authorise(&self, head: &Head, right: Access) -> Result<Result<Span, Verdict>, Fault> {
        let Head { header, extension: [len, _, stride] } = *head;
        let stride = header
            .has(flag::STRIDED)
            .then(|| Stride::from_word(stride).ok_or(violation(&"a malformed stride")));
        Ok(Span::authorise(&self.common.windows, (header.a, header.b), right, len, stride.transpose()?))
    }

    pub(super) fn begin_write(&mut self, head: &Head) -> Result<Target, Fault> {
        let Head { header, extension: [len, data, _] } = *head;
        let first = header.kind() == Some(Kind::Write);
        if first == self.channel.write.is_some() {
            return Err(violation(&"the chunks of two writes are mixed"));
        } else if first {
            self.spend(0)?;
            // An owner on another core sees the earlier writes first.
            fence(Ordering::Release);
            self.channel.write = Some(IncomingWrite {
                span: self.authorise(head, Access::WRITE)?,
                left: len as usize,
                len: len as usize,
                token: header.token,
                data: header.has(flag::DATA).then_some(data),
            });
        }
        let fits = self.channel.write.as_ref().is_some_and(|write| header.len as usize <= write.left);
        if fits { Ok(Target::Write) } else { Err(violation(&"a write with more bytes than it announced")) }
    }

    /// A chunk of the incoming write has ended.
    pub(super) fn continue_write(&mut self, header: &Header) {
        let broken_off = header.kind() == Some(Kind::WriteMore) && header.has(flag::BROKEN_OFF);
        let Some(write) = self.channel.write.take_if(|write| write.left == 0 || broken_off) else { return };
        if broken_off {
            return self.give_verdict(write.token, Verdict::GivenUp);
        }
        let window =
            write.span.and_then(|span| self.common.windows.get(span.window).or(Err(Verdict::BadKey)));
        let counter = window.map(Window::counter);
        self.give_verdict(write.token, counter.err().unwrap_or(Verdict::Done));
        if let Ok(counter) = counter {
            self.common.completions.count(counter, true);
            self.common.completions.count(self.channel.bindings.remote_writes, true);
            write.data.into_iter().for_each(|data| self.report_write(write.len, data));
        }
    }

    pub(super) fn on_written(&mut self, header: &Header) -> Result<(), Fault> {
        self.spend(0).map(|()| self.report_write(header.a as usize, header.b))
    }

    fn report_write(&mut self, len: usize, data: u64) {
        let super::Channel { bindings, origin, peer, .. } = *self.channel;
        let outcome = Outcome { len, data: Some(data), peer, ..Outcome::of(Operation::RemoteWrite, 0) };
        let completions = &mut self.common.completions;
        completions.complete(Outlet { counter: None, ..bindings.receives }, outcome, &mut Memory::empty());
        completions.name_sender(bindings.receives, self.channel.sender.as_ref());
        self.common.matchers[bindings.matcher].charge(
            origin,
            self.common.remotes.get(origin.remote),
            completions,
        );
    }

    pub(super) fn on_read(&mut self, head: &Head) -> Result<(), Fault> {
        let Head { header, extension: [len, ..] } = *head;
        self.spend(0)?;
        match self.authorise(head, Access::READ)? {
            Ok(span) => {
                let range = 0..len as usize;
                self.channel.streams.push_back(Stream {
                    source: Source::Window(span),
                    token: header.token,
                    range,
                });
                self.schedule();
            }
            Err(verdict) => self.give_verdict(header.token, verdict),
        }
        Ok(())
    }

    /// A read has been sent in full, or as far as its window was open.
    pub(super) fn end_read(&mut self, token: u32, window: Weak<Window>) {
        let open = self.common.windows.get(window).is_ok();
        self.give_verdict(token, if open { Verdict::Done } else { Verdict::BadKey });
        self.common.completions.count(self.channel.bindings.remote_reads.filter(|_| open), true);
    }

    pub(super) fn on_atomic(&mut self, head: &Head, payload: &[u8]) -> Result<(), Fault> {
        let header = &head.header;
        let [op, datatype, ..] = head.extension[0].to_le_bytes();
        let malformed = violation(&"a malformed atomic operation");
        self.spend(0)?;
        let op = *AtomicOp::ALL.get(usize::from(op)).ok_or(malformed)?;
        let datatype = *Datatype::ALL.get(usize::from(datatype)).ok_or(malformed)?;
        let (operands, compare) =
            payload.split_at(if op.compares() { payload.len() / 2 } else { payload.len() });
        let request = Atomic::from_bytes(op, datatype, operands, compare);
        request.check().map_err(|_| malformed)?;

        let fetch = header.has(flag::FETCH);
        let mut old = self.common.staging.take(if fetch { operands.len() } else { 0 });
        // SAFETY: it has just passed its check.
        let applied =
            unsafe { self.common.windows.apply(header.a, header.b, &request, fetch.then_some(&mut old)) };
        let counter = applied.map(Window::counter);
        self.answer(Header::verdict(header.token, counter.err().unwrap_or(Verdict::Done)), old);
        if let Ok(counter) = counter {
            let bindings = &self.channel.bindings;
            self.common
                .completions
                .count(if fetch { bindings.remote_reads } else { bindings.remote_writes }, true);
            self.common.completions.count(counter.filter(|_| op != AtomicOp::Read), true);
        }
        Ok(())
    }
}
