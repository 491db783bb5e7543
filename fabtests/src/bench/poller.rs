//! The waits of a timed loop. They spin, and leave the deadline to a path that a healthy run never takes.

use std::thread;
use std::time::{Duration, Instant};

use ferrofab_core::{Completion, CompletionQueue, Counter, Fault, Memory, Refused};

use crate::harness::Deadline;
use crate::{Link, Outcome, Side};

/// Empty polls in a row before a rest, while this thread has its core to itself.
const PATIENT: u32 = 4096;
/// The same, while another thread wants the core.
const CROWDED: u32 = 8;
/// A yield that lasts this long has let another thread run.
const SWITCHED: Duration = Duration::from_micros(3);

pub struct Poller<'a> {
    side: &'a Side,
    queue: &'a dyn CompletionQueue,
    deadline: Deadline<'a>,
    patience: u32,
    room: usize,
    /// The completions that have been read.
    pub done: Vec<Completion>,
}

/// The state of one wait.
#[derive(Default)]
struct Idle {
    polls: u32,
    rested: bool,
}

impl<'a> Poller<'a> {
    /// A poller for at most `room` completions at a time.
    pub fn new(side: &'a Side, link: &'a Link<'_>, room: usize) -> Self {
        let patience = if side.options.measure { PATIENT } else { 0 };
        Self {
            side,
            queue: &*link.queue.raw,
            deadline: side.deadline(),
            patience,
            room,
            done: Vec::with_capacity(room),
        }
    }

    /// Reads until [`done`](Self::done) holds at least `count` completions.
    #[inline(always)]
    pub fn fill(&mut self, count: usize) -> Outcome {
        let mut idle = Idle::default();
        while self.done.len() < count {
            if self.queue.read(&mut self.done, self.room) == 0 {
                self.idle(&mut idle, "a completion")?;
            }
        }
        Ok(())
    }

    /// Reads `counter` until it has reached `threshold`.
    #[inline]
    pub fn count(&mut self, counter: &dyn Counter, threshold: u64) -> Outcome {
        let mut idle = Idle::default();
        while counter.read() < threshold {
            self.idle(&mut idle, "a counter")?;
        }
        Ok(())
    }

    /// Posts `memory`, and reads the queue for as long as that would block.
    #[inline(always)]
    pub fn post(&mut self, memory: Memory, post: impl Fn(Memory) -> Result<(), Refused>) -> Outcome {
        match post(memory) {
            Ok(()) => Ok(()),
            Err(refused) => self.post_again(refused, &post),
        }
    }

    /// As [`post`](Self::post), for a call that takes no memory.
    #[inline(always)]
    pub fn inject(&mut self, inject: impl Fn() -> Result<(), Fault>) -> Outcome {
        self.post(Memory::empty(), |memory| inject().map_err(|fault| Refused::new(fault, memory)))
    }

    #[cold]
    #[inline(never)]
    fn post_again(&mut self, mut refused: Refused, post: &impl Fn(Memory) -> Result<(), Refused>) -> Outcome {
        let mut idle = Idle::default();
        while refused.fault.would_block() {
            if self.queue.read(&mut self.done, self.room) == 0 {
                self.idle(&mut idle, "room to post")?;
            }
            match post(refused.memory) {
                Ok(()) => return Ok(()),
                Err(again) => refused = again,
            }
        }
        Err(refused.into())
    }

    #[inline(always)]
    fn idle(&mut self, idle: &mut Idle, what: &str) -> Outcome {
        idle.polls += 1;
        if idle.polls > self.patience { self.rest(idle, what) } else { Ok(()) }
    }

    #[cold]
    #[inline(never)]
    fn rest(&mut self, idle: &mut Idle, what: &str) -> Outcome {
        if !idle.rested {
            self.side.advance();
        }
        *idle = Idle { polls: 0, rested: true };
        self.deadline.check(what)?;
        if self.side.options.measure {
            let start = Instant::now();
            thread::yield_now();
            self.patience =
                if start.elapsed() > SWITCHED { CROWDED } else { (self.patience * 2).min(PATIENT) };
            self.queue.read(&mut self.done, 1);
        } else {
            self.queue.wait(&mut self.done, 1, Some(Duration::from_millis(1)))?;
        }
        // What is awaited may never come, if something that it depends on has failed.
        Ok(self.done.iter().try_for_each(|done| done.status)?)
    }
}
