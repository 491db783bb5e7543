//! Windows of messages through the framer, the completion queue and the shared-memory ring.

use criterion::measurement::WallTime;
use criterion::{BenchmarkGroup, BenchmarkId, Criterion, Throughput};
use ferrofab::{Hints, Memory, RecvOptions};

use crate::pair::{PROTOCOL, Pair};

const WINDOW: usize = 64;

/// Times `window` injects of `size` bytes into receives as MPI posts them, until every buffer is back.
fn messages(
    group: &mut BenchmarkGroup<'_, WallTime>,
    (name, size): (&str, usize),
    window: usize,
    open: impl Fn() -> ferrofab::Result<Pair>,
) {
    let outgoing = vec![1; size];
    let mut incoming = Vec::from_iter((0..window).map(|_| Memory::from(vec![0; size])));
    let mut pair = None;
    let mut first_tag = 0;
    group.throughput(Throughput::Elements(window as u64));
    group.bench_function(BenchmarkId::new(name, size), |bencher| {
        let pair = pair.get_or_insert_with(|| open().unwrap());
        let wanted = RecvOptions::new().peer(pair.source).ignore(PROTOCOL);
        bencher.iter(|| {
            let tags = first_tag..first_tag + window as u64;
            first_tag = tags.end;
            for (tag, memory) in tags.clone().zip(incoming.drain(..)) {
                pair.receiver.recv(memory, &wanted.tag(tag)).unwrap();
            }
            tags.for_each(|tag| pair.inject(&outgoing, Some(tag)));
            pair.receive(window, |done| {
                assert_eq!(done.len, size);
                incoming.push(done.memory);
            });
        });
    });
}

/// The same stream arrives whole, in TCP segments, and in scraps that split every header.
pub fn framing(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("framing");
    for (name, piece, size) in
        [("whole", usize::MAX, 8), ("whole", usize::MAX, 4096), ("segments", 1448, 4096), ("scraps", 13, 8)]
    {
        messages(&mut group, (name, size), WINDOW, || Pair::loopback(piece));
    }
}

pub fn completion(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("completion");
    let (pair, mut done) = (Pair::loopback(usize::MAX).unwrap(), Vec::new());
    group.bench_function("empty_read", |bencher| {
        bencher.iter(|| assert_eq!(pair.received.read(&mut done, WINDOW), 0))
    });
    for (name, window) in [("singly", 1), ("in_batches", WINDOW)] {
        messages(&mut group, (name, 0), window, || Pair::loopback(usize::MAX));
    }
}

/// Both ends are on one core, so no cache line travels: this is the ring's work, and not its latency.
pub fn ring(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("ring");
    let open = || {
        let fabric = ferrofab::open(&Hints::new().provider("shm").source("127.0.0.1"))?;
        Pair::open(&*fabric.domain()?, &*fabric.domain()?)
    };
    for (name, size, window) in [("singly", 8, 1), ("window", 8, WINDOW), ("window", 4096, WINDOW)] {
        messages(&mut group, (name, size), window, open);
    }
}
