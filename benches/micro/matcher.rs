//! A match or a cancel among standing entries with distinct tags, at depths from 1 to 30,000.
//!
//! A step ends one entry, reads its completion, and replaces it. To match, it also sends the message.

use std::time::Instant;

use criterion::measurement::WallTime;
use criterion::{BenchmarkGroup, BenchmarkId, Criterion};
use ferrofab::{Completion, ErrorKind, Memory, RecvOptions};

use crate::pair::{PROTOCOL, Pair};

const DEPTHS: [u64; 4] = [1, 100, 1000, 30_000];

#[derive(Clone, Copy, PartialEq, Eq)]
enum Work {
    /// A message finds one of the standing receives.
    Posted,
    /// A receive finds one of the standing messages.
    Unexpected,
    /// One of the standing receives is cancelled.
    Cancel,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Receives {
    /// Directed and masked.
    Mpi,
    /// Exact, from any source.
    Rpc,
    /// Directed or not, under three masks, all in one queue.
    Mixed,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Order {
    /// Each lap is the last one backwards, which is the worst case for a list.
    Reversed,
    /// Each lap jumps about, so that among many entries nothing that a step needs is in a cache.
    Scattered,
}

/// Visits every tag once in a lap, and each lap in another order. In a fixed order, the entry that is wanted
/// would always be the oldest, which even a plain list finds at once.
struct Laps {
    order: Order,
    entries: u64,
    index: u64,
    stride: u64,
}

impl Laps {
    /// It shares no factor with any depth, so each of its powers is a stride that reaches every entry.
    const FACTOR: u64 = 61_813;

    fn new(order: Order, entries: u64) -> Self {
        // Entries are made in rising order, so the first lap starts at the newest.
        let index = if order == Order::Reversed { entries - 1 } else { 0 };
        Self { order, entries, index, stride: Self::FACTOR % entries }
    }

    fn next_tag(&mut self) -> u64 {
        if self.order == Order::Reversed {
            self.index = (self.index + 1) % (2 * self.entries);
            return self.index.min(2 * self.entries - 1 - self.index);
        }
        self.index += self.stride;
        if self.index >= self.entries {
            self.index -= self.entries;
        }
        if self.index == 0 {
            self.stride = self.stride * Self::FACTOR % self.entries;
        }
        self.index
    }
}

struct Standing {
    pair: Pair,
    work: Work,
    /// A tag's receive is the one at the tag's remainder.
    wanted: [RecvOptions; 4],
    laps: Laps,
    spare: Memory,
    cancelled: Vec<Completion>,
}

impl Standing {
    fn new(work: Work, receives: Receives, order: Order, entries: u64) -> Self {
        let pair = Pair::loopback(usize::MAX).unwrap();
        let any = RecvOptions::new();
        let directed = any.peer(pair.source);
        let wanted = match receives {
            Receives::Mpi => [directed.ignore(PROTOCOL); 4],
            Receives::Rpc => [any; 4],
            Receives::Mixed => {
                [directed.ignore(PROTOCOL), any.ignore(PROTOCOL), directed, any.ignore(1 << 40)]
            }
        };
        let laps = Laps::new(order, entries);
        let mut standing = Self { pair, work, wanted, laps, spare: Memory::empty(), cancelled: Vec::new() };
        for tag in 0..entries {
            if work == Work::Unexpected {
                standing.send(tag);
            } else {
                standing.spare = Vec::with_capacity(8).into();
                standing.post(tag);
            }
        }
        standing.spare = Vec::with_capacity(8).into();
        standing.pair.received.read(&mut Vec::new(), 0);
        standing
    }

    fn step(&mut self) {
        let tag = self.laps.next_tag();
        match self.work {
            Work::Posted => {
                self.send(tag);
                self.take(tag);
                self.post(tag);
            }
            Work::Unexpected => {
                self.post(tag);
                self.take(tag);
                self.send(tag);
                self.pair.received.read(&mut Vec::new(), 0);
            }
            Work::Cancel => {
                self.cancel(tag);
                self.post(tag);
            }
        }
    }

    fn send(&self, tag: u64) {
        self.pair.inject(&tag.to_le_bytes(), Some(tag));
    }

    fn post(&mut self, tag: u64) {
        let options = self.wanted[tag as usize % self.wanted.len()].tag(tag).context(tag);
        self.pair.receiver.recv(std::mem::take(&mut self.spare), &options).unwrap();
    }

    fn take(&mut self, tag: u64) {
        self.pair.receive(1, |done| {
            assert_eq!(done.bytes(), tag.to_le_bytes());
            self.spare = done.memory;
        });
    }

    fn cancel(&mut self, tag: u64) {
        assert!(self.pair.receiver.cancel(tag));
        self.pair.received.read(&mut self.cancelled, 1);
        let done = self.cancelled.pop().expect("a cancelled receive completes");
        assert!(done.context == tag && done.status.is_err_and(|fault| fault.kind() == ErrorKind::Cancelled));
        self.spare = done.memory;
    }
}

/// Times the steps of what `open` makes. Returns their median in ns, unless the filter left them out.
fn time(
    group: &mut BenchmarkGroup<'_, WallTime>,
    id: BenchmarkId,
    open: impl Fn() -> Standing,
) -> Option<f64> {
    let mut standing = None;
    let mut samples = Vec::new();
    group.bench_function(id, |bencher| {
        let standing = standing.get_or_insert_with(&open);
        bencher.iter_custom(|steps| {
            let start = Instant::now();
            (0..steps).for_each(|_| standing.step());
            let took = start.elapsed();
            samples.push(took.as_secs_f64() * 1e9 / steps as f64);
            took
        });
    });
    samples.sort_by(f64::total_cmp);
    samples.get(samples.len() / 2).copied()
}

/// Ends with a table of the medians, with a column for each depth.
pub fn matcher(criterion: &mut Criterion) {
    let kinds = [
        ("posted_mpi", Work::Posted, Receives::Mpi),
        ("posted_rpc", Work::Posted, Receives::Rpc),
        ("posted_mixed", Work::Posted, Receives::Mixed),
        ("unexpected_mpi", Work::Unexpected, Receives::Mpi),
        ("unexpected_rpc", Work::Unexpected, Receives::Rpc),
        ("unexpected_mixed", Work::Unexpected, Receives::Mixed),
        ("cancel", Work::Cancel, Receives::Mpi),
    ];
    let mut group = criterion.benchmark_group("matcher");
    let mut rows = Vec::new();
    for (way, order) in [("reversed", Order::Reversed), ("scattered", Order::Scattered)] {
        for (kind, work, receives) in kinds {
            let name = format!("{kind}/{way}");
            let medians = DEPTHS.map(|depth| {
                time(&mut group, BenchmarkId::new(&name, depth), || {
                    Standing::new(work, receives, order, depth)
                })
            });
            if medians.iter().any(Option::is_some) {
                rows.push((name, medians.map(|median| median.map_or("-".into(), |ns| format!("{ns:.0}")))));
            }
        }
    }
    group.finish();
    if !rows.is_empty() {
        rows.insert(0, ("ns a step, among".into(), DEPTHS.map(|depth| depth.to_string())));
    }
    for (name, cells) in rows {
        println!("{name:28}{}", cells.map(|cell| format!("{cell:>9}")).concat());
    }
}
