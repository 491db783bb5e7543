//! In the steady state a message allocates nothing, on any provider that is usable here.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::time::{Duration, Instant};

use fabtest::{Case, Link, Outcome, Side, Target, ensure};
use ferrofab::{Capabilities, Completion, Hints, Memory, Peek};

struct Counting;

thread_local!(static ALLOCATIONS: Cell<Option<u64>> = const { Cell::new(None) });

// SAFETY: every call goes to the system's allocator. `realloc` and `alloc_zeroed` default to `alloc`.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get().map(|count| count + 1));
        // SAFETY: the caller keeps the same contract.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, ptr: *mut u8, layout: Layout) {
        // SAFETY: as above.
        unsafe { System.dealloc(ptr, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// Adds what `body` allocates on this thread to `total`.
fn counted<T>(total: &Cell<u64>, body: impl FnOnce() -> T) -> T {
    ALLOCATIONS.set(Some(total.get()));
    let result = body();
    total.set(ALLOCATIONS.take().unwrap());
    result
}

const WINDOW: usize = 8;
const ROUNDS_A_BLOCK: u64 = 16;
const BLOCKS: usize = 6;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Protocol {
    Inject,
    Eager,
    Rendezvous,
}

/// A stream from the client to the server. Only the library's calls progress it, and all are counted.
struct Stream<'a> {
    side: &'a Side,
    link: &'a Link<'a>,
    protocol: Protocol,
    expected: bool,
    buffers: Vec<Memory>,
    done: Vec<Completion>,
    allocations: Cell<u64>,
    /// No tag is used twice, so a matcher that keeps something for each would show.
    next_tag: u64,
}

impl Stream<'_> {
    fn round(&mut self) -> Outcome {
        let tags = self.next_tag..self.next_tag + WINDOW as u64;
        self.next_tag = tags.end;
        if self.side.is_client() { self.send(tags) } else { self.receive(tags) }
    }

    fn send(&mut self, tags: std::ops::Range<u64>) -> Outcome {
        let Self { link, allocations, buffers, .. } = self;
        counted(allocations, || link.endpoint.recv(Memory::empty(), &link.any()))?;
        self.side.barrier_without_progress()?;
        for options in tags.map(|tag| link.to().tag(tag)) {
            if self.protocol == Protocol::Inject {
                counted(allocations, || link.endpoint.inject(buffers[0].as_slice().unwrap(), &options))?;
            } else {
                counted(allocations, || link.endpoint.send(buffers.pop().unwrap(), &options))?;
            }
        }
        self.settle(1 + WINDOW - self.buffers.len())
    }

    fn receive(&mut self, tags: std::ops::Range<u64>) -> Outcome {
        let Self { side, link, allocations, buffers, done, .. } = self;
        if !self.expected {
            side.barrier_without_progress()?;
            let (start, last) = (Instant::now(), link.any().tag(tags.end - 1));
            while counted(allocations, || link.endpoint.peek(&last, Peek::Look))?.is_none() {
                counted(allocations, || link.queue.raw.wait(done, 1, Some(Duration::from_micros(100))))?;
                ensure!(start.elapsed() < side.options.timeout, "the last message is missing");
            }
        }
        for options in tags.map(|tag| link.any().tag(tag)) {
            counted(allocations, || link.endpoint.recv(buffers.pop().unwrap(), &options))?;
        }
        if self.expected {
            side.barrier_without_progress()?;
        }
        self.settle(WINDOW)?;
        counted(&self.allocations, || self.link.endpoint.send(Memory::empty(), &self.link.to()))?;
        self.settle(1)
    }

    fn settle(&mut self, count: usize) -> Outcome {
        let (queue, timeout) = (&self.link.queue.raw, Some(self.side.options.timeout));
        while self.done.len() < count {
            let read = counted(&self.allocations, || queue.wait(&mut self.done, WINDOW, timeout))?;
            ensure!(read > 0, "a completion is missing");
        }
        for done in self.done.drain(..) {
            done.status?;
            if done.memory.capacity() > 0 {
                self.buffers.push(done.memory);
            }
        }
        Ok(())
    }
}

fn steady(side: &Side, protocol: Protocol, expected: bool) -> Outcome {
    let link = side.link()?;
    link.establish()?;
    let size = match protocol {
        Protocol::Inject => 8,
        Protocol::Eager => side.info.attributes.max_eager.min(1000),
        Protocol::Rendezvous => side.info.attributes.max_eager + 1,
    };
    let pool = side.domain.pool(size, WINDOW)?;
    let buffers = std::iter::from_fn(|| pool.take()).map(|mut buffer| {
        buffer.resize(size);
        buffer.into()
    });
    let (buffers, done) = (buffers.collect(), Vec::with_capacity(2 * WINDOW));
    let mut stream =
        Stream { side, link: &link, protocol, expected, buffers, done, allocations: 0.into(), next_tag: 0 };
    let mut blocks = [0; BLOCKS];
    for block in &mut blocks {
        (0..ROUNDS_A_BLOCK).try_for_each(|_| stream.round())?;
        *block = stream.allocations.take();
    }
    // A list may still grow once, when the timing first makes it that long. An allocation for each
    // message, round or sleep would be in every block.
    let steady = &blocks[1..];
    ensure!(
        steady.contains(&0) && steady.iter().sum::<u64>() < ROUNDS_A_BLOCK,
        "allocations in each block: {blocks:?}"
    );
    Ok(())
}

macro_rules! on_every_provider {
    ($($name:ident: $protocol:ident, $expected:literal;)*) => {$(
        #[test]
        fn $name() {
            let case = Case::new(|side| steady(side, Protocol::$protocol, $expected)).set("eager_limit", "8k");
            let case = case.named(stringify!($name)).needs(Capabilities::MSG | Capabilities::TAGGED);
            let usable = ferrofab::providers().into_iter().filter(|each| Hints::new().ask(&**each).is_ok());
            assert!(usable.map(|provider| Target::local(provider, Hints::new()).assert(&case)).count() > 0);
        }
    )*};
}

on_every_provider! {
    expected_injects: Inject, true;
    unexpected_injects: Inject, false;
    expected_eager_messages: Eager, true;
    unexpected_eager_messages: Eager, false;
    expected_rendezvous: Rendezvous, true;
    unexpected_rendezvous: Rendezvous, false;
}

#[test]
fn the_count_sees_an_allocation_and_a_growth() {
    let total = Cell::new(0);
    counted(&total, || std::hint::black_box(vec![0_u8; 10]).reserve(1000));
    assert_eq!(total.get(), 2);
}
