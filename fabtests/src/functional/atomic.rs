//! Atomic operations on a peer's window.

use ferrofab_core::{
    Access, Atomic, AtomicOp, Completion, Datatype, ErrorKind, Operation, WindowConfig, WordOp,
};

use super::atomic_model::{apply, encode, samples};
use super::rma::window_kinds;
use super::support::{iterations, least, share};
use crate::{Failure, Link, Outcome, Side};

/// The bytes of the window that each operation has to itself. The end of them must stay zero.
const STRIDE: usize = 36 * 8 + 8;

/// One operation on an array that pairs every sample with every other.
struct Trial {
    op: AtomicOp,
    fetch: bool,
    before: Vec<u8>,
    operands: Vec<u8>,
    compare: Vec<u8>,
    after: Vec<u8>,
}

impl Trial {
    fn new(side: &Side, op: AtomicOp, datatype: Datatype, fetch: bool, most: usize) -> Option<Self> {
        let values = samples(datatype, side.pattern(op as u64));
        let pairs = (0..6).flat_map(|target| (0..6).map(move |other| (target, other))).take(most);
        // An operand that is not the target shows whether a comparison swapped.
        let operand = |target: usize, other| if op.compares() { (target + 2) % 6 } else { other };
        let rows: Vec<_> = pairs.map(|(t, o)| [values[t], values[operand(t, o)], values[o]]).collect();
        let after: Option<Vec<_>> = rows.iter().map(|row| apply(op, row[0], row[1], row[2])).collect();
        let [before, operands, compare] =
            [0, 1, 2].map(|at| encode(datatype, rows.iter().map(|row| row[at])));
        let compare = if op.compares() { compare } else { Vec::new() };
        Some(Self { op, fetch, before, operands, compare, after: encode(datatype, after?) })
    }
}

pub fn every_operation(side: &Side) -> Outcome {
    let link = side.link()?;
    for &datatype in Datatype::ALL {
        of_datatype(&link, datatype).map_err(|failure| failure.during(format_args!("{datatype:?}")))?;
    }
    link.carries_on()
}

fn of_datatype(link: &Link<'_>, datatype: Datatype) -> Outcome {
    let side = link.side;
    let (window, theirs) =
        share(side, vec![0; 2 * AtomicOp::ALL.len() * STRIDE], &WindowConfig::new(Access::ATOMIC))?;
    let mut trials = Vec::new();
    for &op in AtomicOp::ALL {
        let limit = side.domain.atomic_limit(op, datatype);
        let trial = |fetch| Trial::new(side, op, datatype, fetch, limit.unwrap_or(1));
        let fetching = trial(true);
        ensure_eq!(limit.is_some(), fetching.is_some(), "whether {op:?} is supported");
        if limit.is_none() {
            let zero = &[0; 8][..datatype.size()];
            let atomic = Atomic::from_bytes(op, datatype, zero, if op.compares() { zero } else { &[] });
            ensure_err!(link.endpoint.atomic(&atomic, &link.at(&theirs, 0)), ErrorKind::Unsupported);
        }
        trials.extend(fetching.into_iter().chain(trial(false).filter(|_| op != AtomicOp::Read)));
    }
    for (index, trial) in trials.iter().enumerate() {
        window.write(index * STRIDE, &trial.before)?;
    }
    side.barrier()?;
    if side.is_client() {
        for (index, trial) in (0..).zip(&trials) {
            let atomic = Atomic::from_bytes(trial.op, datatype, &trial.operands, &trial.compare);
            let at = link.at(&theirs, index * STRIDE as u64).context(index);
            if trial.fetch {
                link.fetch_atomic(&atomic, Vec::with_capacity(STRIDE), &at)?;
            } else {
                link.atomic(&atomic, &at)?;
            }
        }
        for (trial, done) in trials.iter().zip(link.queue.numbered(trials.len() as u64)?) {
            ensure_eq!(done.operation, Operation::Atomic);
            ensure_eq!(
                done.bytes(),
                if trial.fetch { &trial.before[..] } else { &[] },
                "{:?}'s fetch",
                trial.op
            );
        }
    }
    side.barrier()?;
    for (index, Trial { op, fetch, mut after, .. }) in trials.into_iter().enumerate() {
        if side.is_server() {
            let mut found = vec![0; after.len() + 8];
            window.read(index * STRIDE, &mut found)?;
            after.extend([0; 8]);
            ensure_eq!(found, after, "the target after {op:?} with fetch = {fetch}");
        }
    }
    Ok(())
}

pub fn longest_array(side: &Side) -> Outcome {
    let link = side.link()?;
    let limit = side.domain.atomic_limit(AtomicOp::CompareSwap, Datatype::U8);
    let limit = limit.ok_or(Failure::new("compare-swap on bytes is unsupported"))?;
    let len = least(side, limit)?;
    let (window, theirs) =
        share(side, side.outgoing(0).bytes(2 * len + 1), &WindowConfig::new(Access::ATOMIC))?;
    let (old, new) = (side.incoming(0).bytes(len), side.outgoing(1).bytes(len));
    let swap = Atomic::comparing(AtomicOp::CompareSwap, &new, &old);
    link.fetch_atomic(&swap, Vec::with_capacity(len), &link.at(&theirs, 0))?;
    side.incoming(0).check(link.queue.success()?.bytes(), len)?;

    let excess = vec![0_u8; limit + 1];
    let too_long = Atomic::comparing(AtomicOp::CompareSwap, &excess, &excess);
    ensure_err!(link.endpoint.atomic(&too_long, &link.at(&theirs, 0)), ErrorKind::TooLarge);
    side.barrier()?;
    side.incoming(1).check_window(&*window, 0, len)
}

fn fetched(done: &Completion) -> Outcome<u64> {
    let word = done.bytes().try_into().map_err(|_| Failure::new(format!("no word was fetched: {done:?}")))?;
    Ok(u64::from_ne_bytes(word))
}

pub fn words(side: &Side) -> Outcome {
    let link = side.link()?;
    for config in window_kinds(Access::WORD_ATOMIC) {
        let (window, theirs) = share(side, vec![0; 24], &config)?;
        let at = link.at(&theirs, 8);
        let fetch = |atomic: Atomic<'_>| {
            link.fetch_atomic(&atomic, Vec::with_capacity(8), &at)?;
            fetched(&link.queue.success()?)
        };
        let big = side.pattern(0).number() | 1 << 63;
        link.atomic(&Atomic::new(AtomicOp::Sum, &[5_u64]), &at)?;
        link.queue.ended(Operation::Atomic, 0)?;
        ensure_eq!(fetch(Atomic::new(AtomicOp::Sum, &[-7_i64]))?, 5);
        ensure_eq!(fetch(Atomic::comparing(AtomicOp::CompareSwap, &[1_i64], &[2]))?, -2_i64 as u64);
        ensure_eq!(fetch(Atomic::compare_swap(&[-2_i64 as u64], &[big]))?, -2_i64 as u64);
        ensure_eq!(fetch(Atomic::new(AtomicOp::Sum, &[1_u64 << 63]))?, big);

        // The right covers these two operations on one word, and no more.
        let others = [
            Atomic::new(AtomicOp::Max, &[1_u64]),
            Atomic::new(AtomicOp::Sum, &[1_u32]),
            Atomic::new(AtomicOp::Sum, &[1_u64, 1]),
        ];
        let by_key = link.at(&ferrofab_core::WindowDescriptor::from_key(theirs.key), 8);
        for atomic in others {
            ensure_err!(link.endpoint.atomic(&atomic, &at), ErrorKind::AccessDenied);
            if side.claims(ferrofab_core::Capabilities::ACCESS_CHECKS) {
                link.atomic(&atomic, &by_key)?;
                link.queue.failure(ErrorKind::AccessDenied)?;
            }
        }
        if side.claims(ferrofab_core::Capabilities::ACCESS_CHECKS) {
            let unaligned = link.endpoint.atomic(&Atomic::new(AtomicOp::Sum, &[1_u64]), &link.at(&theirs, 4));
            ensure_err!(unaligned, ErrorKind::InvalidArgument);
        }
        side.barrier()?;
        let found = [0, 8, 16].map(|offset| window.word(offset, WordOp::Load));
        ensure_eq!(found, [Ok(0), Ok(big ^ 1 << 63), Ok(0)]);
    }
    link.carries_on()
}

/// Several endpoints draw tickets from one word, and so does its owner where the window allows that.
pub fn contention(side: &Side) -> Outcome {
    let links = side.links(side.options.endpoints.unwrap_or(3), |_, config| config)?;
    let count = iterations(side, 40) * links.len() as u64;
    for config in window_kinds(Access::WORD_ATOMIC) {
        let (window, theirs) = share(side, vec![0; 8], &config)?;
        let mut tickets = Vec::new();
        if side.is_client() {
            let draw = Atomic::new(AtomicOp::Sum, &[1_u64]);
            for (id, link) in (0..count).zip(links.iter().cycle()) {
                link.fetch_atomic(&draw, Vec::with_capacity(8), &link.at(&theirs, 0).context(id))?;
            }
            links[0].queue.numbered(count)?.iter().for_each(|done| tickets.extend_from_slice(done.bytes()));
            side.tell(&tickets)?;
            continue;
        }
        let own = if window.descriptor().device_access().is_none() { count } else { 0 };
        side.until("the first ticket", || Ok((window.word(0, WordOp::Load)? > 0).then_some(())))?;
        for _ in 0..own {
            tickets.extend(window.word(0, WordOp::Add(1))?.to_ne_bytes());
            side.progress();
        }
        tickets.extend(side.hear()?);
        let mut tickets: Vec<u64> = tickets.as_chunks().0.iter().copied().map(u64::from_ne_bytes).collect();
        tickets.sort_unstable();
        ensure_eq!(tickets, Vec::from_iter(0..count + own), "the tickets");
        ensure_eq!(window.word(0, WordOp::Load)?, count + own);
    }
    Ok(())
}
