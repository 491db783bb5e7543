//! A match among few and among many standing entries with distinct tags.
//!
//! A step sends one message, matches it or a receive, reads the completion, and replaces the entry.

use std::time::Instant;

use criterion::{BenchmarkId, Criterion};
use ferrofab::{Memory, RecvOptions};

use crate::pair::Pair;

const FEW: u64 = 100;
const MANY: u64 = 100_000;
const TARGET: f64 = 2.0;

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
            // Both counts have only the factors 2 and 5, so a product of other primes reaches every entry.
            self.stride = self.stride * 61_813 % self.entries;
        }
        self.index
    }
}

struct Standing {
    pair: Pair,
    wanted: RecvOptions,
    laps: Laps,
    posted: bool,
    spare: Memory,
}

impl Standing {
    fn new(posted: bool, directed: bool, order: Order, entries: u64) -> Self {
        let pair = Pair::loopback(usize::MAX).unwrap();
        let wanted = RecvOptions::new().peer(directed.then_some(pair.source));
        for tag in 0..entries {
            if posted {
                pair.receiver.recv(Vec::with_capacity(8).into(), &wanted.tag(tag)).unwrap();
            } else {
                pair.inject(&tag.to_le_bytes(), Some(tag));
            }
        }
        pair.received.read(&mut Vec::new(), 0);
        let laps = Laps { order, entries, index: 0, stride: 61_813 % entries };
        Self { pair, wanted, laps, posted, spare: Vec::with_capacity(8).into() }
    }

    fn step(&mut self) {
        let tag = self.laps.next_tag();
        if self.posted {
            self.pair.inject(&tag.to_le_bytes(), Some(tag));
            self.take(tag);
            self.post(tag);
        } else {
            self.post(tag);
            self.take(tag);
            self.pair.inject(&tag.to_le_bytes(), Some(tag));
            self.pair.received.read(&mut Vec::new(), 0);
        }
    }

    fn post(&mut self, tag: u64) {
        self.pair.receiver.recv(std::mem::take(&mut self.spare), &self.wanted.tag(tag)).unwrap();
    }

    fn take(&mut self, tag: u64) {
        self.pair.receive(1, |done| {
            assert_eq!(done.bytes(), tag.to_le_bytes());
            self.spare = done.memory;
        });
    }
}

pub fn matcher(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("matcher");
    let mut ratios = Vec::new();
    let kinds = [
        ("posted_any_source", true, false),
        ("posted_directed", true, true),
        ("unexpected_any_source", false, false),
        ("unexpected_directed", false, true),
    ];
    let orders = [("reversed", Order::Reversed), ("scattered", Order::Scattered)];
    for ((way, order), (kind, posted, directed)) in
        orders.into_iter().flat_map(|order| kinds.map(|kind| (order, kind)))
    {
        let name = format!("{kind}/{way}");
        let medians = [FEW, MANY].map(|entries| {
            let (mut standing, mut samples) = (None, Vec::new());
            group.bench_function(BenchmarkId::new(&name, entries), |bencher| {
                let standing =
                    standing.get_or_insert_with(|| Standing::new(posted, directed, order, entries));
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
        });
        if let [Some(few), Some(many)] = medians {
            ratios.push((name, few, many));
        }
    }
    group.finish();
    for (name, few, many) in ratios {
        let (ratio, verdict) = (many / few, if many <= TARGET * few { "meets" } else { "MISSES" });
        println!(
            "{name:32} {few:6.1} ns among {FEW}, {many:6.1} ns among {MANY}: {ratio:.2}x, {verdict} the target of {TARGET}x"
        );
    }
}
