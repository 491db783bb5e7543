//! Random workloads and faults over several hosts, checked against the library's promises.
//!
//! `FERROFAB_SIM_SEED` is the first seed, and `FERROFAB_SIM_SEEDS` how many to run. A first seed with no count
//! replays that seed alone, and prints each step.
//!
//! Each seed has 2 to 4 hosts, its own conditions and lowered limits, and three rounds of random sends, receives, peeks,
//! cancels, timeouts, aborts, RMA and atomics on RDM and MSG endpoints. Half of the rounds have kills, restarts, closes and
//! long partitions. With an odd seed, links resume and spread over up to three cables, which are reset and unplugged at any
//! step.

/// Prints a step of a run that is being replayed.
macro_rules! note {
    ($run:expr, $($line:tt)*) => {
        if $run.verbose {
            println!("{:>14?} {}", $run.network.now(), format_args!($($line)*));
        }
    };
}

mod audit;
mod cables;
mod completions;
mod datagrams;
mod faults;
mod giving_up;
mod ledger;
mod program;
mod run;
mod scenarios;
mod workload;

use std::collections::BTreeMap;
use std::panic::catch_unwind;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::thread;

use ferrofab_core::{Completion, ErrorKind, Fault, Operation};
use run::{Run, Summary, Tamper};

/// A run that fails leaks its descriptors, so the search stops after this many.
const MOST_FAILURES: usize = 12;

fn variable(name: &str) -> Option<u64> {
    let text = std::env::var(name).ok()?;
    Some(text.trim().parse().unwrap_or_else(|_| panic!("{name} is {text:?}, not a whole number")))
}

fn try_seed(seed: u64, verbose: bool, tamper: Tamper) -> Result<Summary, String> {
    catch_unwind(|| Run::play(seed, verbose, tamper)).map_err(|panic| {
        let text = panic.downcast_ref::<&str>().map(|text| text.to_string());
        text.or_else(|| panic.downcast_ref::<String>().cloned()).unwrap_or_default()
    })
}

#[test]
fn every_promise_holds_under_random_workloads_and_faults() {
    let full = std::env::var("FERROFAB_TEST_SCALE").is_ok_and(|scale| scale == "full");
    let (first, count) = (variable("FERROFAB_SIM_SEED"), variable("FERROFAB_SIM_SEEDS"));
    let replay = first.is_some() && count.is_none();
    let count = if replay { 1 } else { count.unwrap_or(if full { 200_000 } else { 1000 }) };
    let (next, failures, totals) = (AtomicU64::new(0), Mutex::new(Vec::new()), Mutex::new(BTreeMap::new()));
    let work = || {
        while let index = next.fetch_add(1, Relaxed)
            && index < count
            && failures.lock().unwrap().len() < MOST_FAILURES
        {
            let seed = first.unwrap_or(0).wrapping_add(index);
            match try_seed(seed, replay, |_| ()) {
                Ok(summary) => {
                    let mut totals = totals.lock().unwrap();
                    summary.counts.iter().for_each(|(name, count)| *totals.entry(name).or_insert(0) += count);
                }
                Err(why) => {
                    failures.lock().unwrap().push(format!("{why}\n  replay: cargo xtask sim --seed {seed}"))
                }
            }
        }
    };
    thread::scope(|scope| {
        (0..thread::available_parallelism().map_or(1, usize::from)).for_each(|_| _ = scope.spawn(work))
    });
    let (failures, totals) = (failures.into_inner().unwrap(), totals.into_inner().unwrap());
    assert!(failures.is_empty(), "\n{}", failures.join("\n"));
    println!("{count} seeds: {totals:#?}");
    if count >= 1000 {
        for path in [
            "rendezvous_sends",
            "unexpected_messages",
            "one_sided_operations",
            "credit_stalls",
            "links_lost",
            "links_retired",
            "links_resumed",
            "bytes_resent",
            "rail1_bytes_sent",
            "aborts",
            "timeouts",
            "peer_gave_up",
        ] {
            assert!(totals[path] >= count / 20, "the workload hardly reaches {path}");
        }
    }
}

#[test]
fn the_same_seed_replays_the_same_run() {
    let digests = || (0..40).map(|seed| Run::play(seed, false, |_| ()).digest).collect::<Vec<_>>();
    let mut first = digests();
    assert_eq!(first, thread::spawn(digests).join().unwrap());
    first.sort_unstable();
    first.dedup();
    assert_eq!(first.len(), 40, "different seeds give different runs");
}

/// A digest covers every completion, in order and with the time that it was read at.
#[test]
fn the_fast_path_changes_no_outcome() {
    let mut carried = [0; 2];
    for seed in 0..300 {
        let [fast, full] = [true, false].map(|fast_path| Run::play_with(seed, false, |_| (), fast_path));
        assert_eq!(fast.digest, full.digest, "seed {seed}");
        for (total, name) in carried.iter_mut().zip(["fast_sends", "fast_arrivals"]) {
            assert_eq!(full.counts.get(name), Some(0));
            *total += fast.counts.get(name).unwrap();
        }
    }
    assert!(
        carried.iter().all(|total| *total >= 300),
        "the workload hardly takes the fast path: {carried:?}"
    );
}

#[test]
fn a_run_frees_all_that_it_allocates() {
    for seed in 0..40 {
        // The first run also fills what the process makes once.
        Run::play(seed, false, |_| ());
        let heap = allocation_counter::measure(|| drop(Run::play(seed, false, |_| ())));
        assert_eq!(heap.bytes_current, 0, "seed {seed}");
    }
}

fn first(batch: &mut [Completion], operation: Operation) -> Option<&mut Completion> {
    batch
        .iter_mut()
        .find(|each| each.operation == operation && each.status.is_ok() && !each.bytes().is_empty())
}

fn copy_of(completion: &Completion) -> Completion {
    let memory = completion.bytes().to_vec().into();
    Completion::new(completion.operation, completion.context, completion.endpoint, memory)
}

fn corrupt(completion: &mut Completion) {
    let mut buffer = std::mem::take(&mut completion.memory).into_buffer().unwrap();
    *buffer.last_mut().unwrap() ^= 1;
    completion.memory = buffer.into();
}

/// Has two receives of the same pattern each hold the other's message.
fn swap_matches(batch: &mut [Completion]) {
    let alike =
        |each: &Completion| (each.operation, each.status, each.tagged, each.tag, each.peer, each.endpoint);
    if let [one, other, ..] = batch
        && one.operation == Operation::Recv
        && alike(one) == alike(other)
        && one.len + other.len == 0
    {
        std::mem::swap(&mut one.data, &mut other.data);
    }
}

#[test]
fn the_checker_catches_a_library_that_breaks_a_promise() {
    const LOST: Fault = Fault::new(ErrorKind::PeerLost, &"made up");
    let breaches: [(&str, Tamper); 7] = [
        ("a hang", |batch| batch.retain(|each| each.operation != Operation::Read)),
        ("completed twice", |batch| {
            let again = first(batch, Operation::Send).map(|send| copy_of(send));
            batch.extend(again);
        }),
        ("another buffer", |batch| {
            _ = first(batch, Operation::Send).map(|send| send.memory = copy_of(send).memory)
        }),
        ("wrong bytes", |batch| _ = first(batch, Operation::Recv).map(corrupt)),
        ("wrong bytes", |batch| _ = first(batch, Operation::Read).map(corrupt)),
        ("with no fault", |batch| _ = first(batch, Operation::Write).map(|write| write.status = Err(LOST))),
        ("overtook", |batch| swap_matches(batch)),
    ];
    for (complaint, tamper) in breaches {
        let caught =
            (0..300).any(|seed| try_seed(seed, false, tamper).is_err_and(|why| why.contains(complaint)));
        assert!(caught, "no run complained of {complaint:?}");
    }
}
