//! One transfer of the sweep, at its initiator and at its target.

use std::sync::Arc;
use std::time::Duration;

use ferrofab_core::{
    Access, Atomic, AtomicOp, Capabilities, Completion, CompletionLevel, Counted, Counter, ErrorKind, Memory,
    Operation, Peek, Window, WindowConfig, WindowDescriptor,
};

use super::wait::{Method, Report};
use crate::functional::support::{share, with_raw};
use crate::{Link, Outcome, Pattern, Side};

/// The bytes after a transfer that must stay as they are.
const GUARD: usize = 16;
const FILL: u8 = 0xa5;
const CONTEXT: u64 = 1;
/// The tag and the context of the fenced message that follows a silent operation.
const TRAILER: u64 = 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Transfer {
    Send,
    Tagged,
    Inject,
    Write,
    WriteData,
    InjectWrite,
    Read,
    /// Swaps an array of bytes.
    Atomic,
}

impl Transfer {
    pub const ALL: [Self; 8] = [
        Self::Send,
        Self::Tagged,
        Self::Inject,
        Self::Write,
        Self::WriteData,
        Self::InjectWrite,
        Self::Read,
        Self::Atomic,
    ];

    fn operation(self) -> Operation {
        match self {
            Self::Send | Self::Tagged | Self::Inject => Operation::Send,
            Self::Write | Self::WriteData | Self::InjectWrite => Operation::Write,
            Self::Read => Operation::Read,
            Self::Atomic => Operation::Atomic,
        }
    }
}

#[derive(Debug)]
pub struct Step {
    transfer: Transfer,
    size: usize,
    report: Report,
    method: Method,
    from_client: bool,
    /// The message arrives before its receive is posted.
    unexpected: bool,
    engine_served: bool,
    offset: usize,
    level: CompletionLevel,
    payload: Pattern,
}

impl Step {
    /// The seed chooses what the sweep does not go through.
    pub fn new(seed: Pattern, transfer: Transfer, size: usize, mut report: Report, method: Method) -> Self {
        let choose = |what: u64, among: u64| (seed.and(what).number() % among) as usize;
        if matches!(transfer, Transfer::Inject | Transfer::InjectWrite) && report == Report::Queue {
            report = Report::Silent;
        }
        let levels = [CompletionLevel::Matched, CompletionLevel::Delivered, CompletionLevel::Reusable];
        Self {
            transfer,
            size,
            report,
            method,
            from_client: choose(0, 2) == 0,
            unexpected: choose(1, 2) == 0,
            engine_served: choose(2, 3) == 0 || transfer == Transfer::Atomic,
            offset: choose(3, GUARD as u64),
            // Only at this level does a trailer prove that the receive holds the message.
            level: if report == Report::Silent { levels[0] } else { levels[choose(4, 4).min(2)] },
            payload: seed,
        }
    }

    /// The nearest step that the provider can do. A silent one needs a fence behind a matched send.
    pub fn within(mut self, side: &Side) -> Self {
        self.level = self.level.min(side.surest_level());
        if self.report == Report::Silent && !side.claims(Capabilities::FENCE | Capabilities::MATCH_COMPLETE) {
            self.report = Report::Counter;
            self.method = Method::Block;
        }
        self
    }

    /// What the window holds before a read or an atomic operation.
    fn former(&self) -> Pattern {
        self.payload.and(5)
    }

    fn tag(&self) -> Option<u64> {
        (self.transfer == Transfer::Tagged).then(|| self.payload.number() | 1 << 32)
    }

    /// Fails unless `bytes` are the pattern, followed by an untouched guard.
    fn check(&self, pattern: Pattern, bytes: &[u8]) -> Outcome {
        pattern.check(&bytes[..self.size], self.size)?;
        ensure_eq!(bytes[self.size..], [FILL; GUARD], "what follows the transfer");
        Ok(())
    }
}

/// One side's endpoint and windows, for all the steps.
pub struct Rig<'a> {
    link: Link<'a>,
    /// Counts all of this side's operations, and `posted` is what it must come to.
    counter: Arc<dyn Counter>,
    posted: u64,
    /// As the provider likes it, and engine-served. Each comes with the other side's descriptor.
    windows: [(Arc<dyn Window>, WindowDescriptor); 2],
}

impl<'a> Rig<'a> {
    pub fn open(side: &'a Side, longest: usize) -> Outcome<Self> {
        let counter = side.domain.counter()?;
        let counted = Counted::SEND | Counted::RECV | Counted::READ | Counted::WRITE;
        let link = side.link_with(|config| config.counter(counted, &counter))?;
        let window = |access| share(side, vec![0; longest + 2 * GUARD], &WindowConfig::new(access));
        let windows = [window(Access::READ | Access::WRITE)?, window(Access::all())?];
        Ok(Self { link, counter, posted: 0, windows })
    }

    pub fn run(&mut self, step: &Step) -> Outcome {
        match (step.from_client == self.link.side.is_client(), step.transfer.operation()) {
            (true, _) => self.initiate(step),
            (false, Operation::Send) => self.receive(step),
            (false, _) => self.serve(step),
        }
    }

    pub fn finish(self) -> Outcome {
        self.link.side.barrier()?;
        ensure_eq!((self.counter.read(), self.counter.errors()), (self.posted, 0), "the counter");
        self.link.queue.expect_silence()
    }

    fn initiate(&mut self, step: &Step) -> Outcome {
        let (link, size, operation) = (self.link.clone(), step.size, step.transfer.operation());
        let mut to = link.to().context(CONTEXT).level(step.level);
        let mut at = link.at(&self.windows[usize::from(step.engine_served)].1, step.offset as u64);
        to.tag = step.tag();
        to.silent = step.report != Report::Queue;
        at.context = CONTEXT;
        at.silent = to.silent;
        let (payload, fetches) =
            (step.payload.bytes(size), matches!(operation, Operation::Read | Operation::Atomic));
        let bytes = if fetches { vec![FILL; size + GUARD] } else { payload.clone() };
        link.side.barrier()?;
        let transfer = |memory: Memory| {
            match step.transfer {
                Transfer::Send | Transfer::Tagged => link.send(memory, &to),
                Transfer::Inject => link.inject(&payload, &to),
                Transfer::Write => link.write(memory, &at),
                Transfer::WriteData => link.write(memory, &at.data(step.payload.number())),
                Transfer::InjectWrite => link.inject_write(&payload, &at),
                Transfer::Read => link.read(memory, size, &at),
                Transfer::Atomic => link.fetch_atomic(&Atomic::new(AtomicOp::Write, &payload), memory, &at),
            }?;
            if step.report == Report::Silent {
                link.send(Memory::empty(), &link.to().tag(TRAILER).context(TRAILER).fence())?;
            }
            self.await_end(step, operation, Operation::Send).map(drop)
        };
        // SAFETY: `await_end` waits for the operation.
        let mut bytes = unsafe { with_raw(bytes, transfer) }?;
        if fetches {
            step.check(step.former(), &bytes)?;
        }
        // A transfer that reported its end too early would now carry the wrong bytes.
        std::hint::black_box(&mut bytes).fill(!FILL);
        if operation == Operation::Send { Ok(()) } else { link.side.barrier() }
    }

    fn receive(&mut self, step: &Step) -> Outcome {
        let link = self.link.clone();
        let mut options = link.any().context(CONTEXT);
        options.tag = step.tag();
        options.silent = step.report != Report::Queue;
        let transfer = |memory: Memory| {
            if step.unexpected {
                link.side.barrier()?;
                match link.endpoint.peek(&options, Peek::Look) {
                    Err(fault) if fault.kind() == ErrorKind::Unsupported => {
                        link.side.linger(Duration::from_millis(5))?
                    }
                    _ => ensure_eq!(link.await_message(options, Peek::Look)?.len, step.size),
                }
            }
            link.recv(memory, &options)?;
            if step.report == Report::Silent {
                link.recv(Memory::empty(), &link.any().tag(TRAILER).context(TRAILER))?;
            }
            if !step.unexpected {
                link.side.barrier()?;
            }
            if let Some(done) = self.await_end(step, Operation::Recv, Operation::Recv)? {
                ensure_eq!(done.tagged.then_some(done.tag), step.tag());
            }
            Ok(())
        };
        // SAFETY: `await_end` waits for the receive.
        step.check(step.payload, &unsafe { with_raw(vec![FILL; step.size + GUARD], transfer) }?)
    }

    /// Waits for the step's operation, and returns its completion if it has one.
    fn await_end(
        &mut self,
        step: &Step,
        operation: Operation,
        trailer: Operation,
    ) -> Outcome<Option<Completion>> {
        self.posted += 1 + u64::from(step.report == Report::Silent);
        if step.report == Report::Counter {
            return step.method.count(self.link.side, &self.counter, self.posted).map(|()| None);
        }
        let done = step.method.completion(&self.link)?;
        let reported = step.report == Report::Queue;
        let expected = if reported { (operation, CONTEXT, step.size) } else { (trailer, TRAILER, 0) };
        ensure_eq!((done.operation, done.context, done.len), expected, "the completion");
        Ok(reported.then_some(done))
    }

    /// The target of an RMA or atomic operation.
    fn serve(&mut self, step: &Step) -> Outcome {
        let (link, window) = (&self.link, &*self.windows[usize::from(step.engine_served)].0);
        step.former().fill_window(window, step.offset, step.size)?;
        window.write(step.offset + step.size, &[FILL; GUARD])?;
        link.side.barrier()?;
        let landed = || {
            let mut bytes = vec![0; step.size + GUARD];
            window.read(step.offset, &mut bytes)?;
            step.check(if step.transfer == Transfer::Read { step.former() } else { step.payload }, &bytes)
        };
        if step.transfer == Transfer::WriteData {
            let done = step.method.completion(link)?;
            landed()?;
            // A length that is missing is left for `rma_write_data` to find, so that the sweep goes on.
            let len = if done.len == 0 { 0 } else { step.size };
            let expected = (Operation::RemoteWrite, len, Some(step.payload.number()));
            ensure_eq!((done.operation, done.len, done.data), expected, "the completion");
        }
        if step.report == Report::Silent {
            link.recv(Memory::empty(), &link.any().tag(TRAILER).context(TRAILER))?;
            self.posted += 1;
            ensure_eq!(step.method.completion(link)?.context, TRAILER);
            landed()?;
        }
        link.side.barrier()?;
        landed()
    }
}
