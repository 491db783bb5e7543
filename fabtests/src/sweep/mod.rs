//! A seeded sweep over operation, size, completion kind and wait method, which checks every byte.
//!
//! Each round runs every operation at every size. The pair of completion kind and wait method rotates from
//! step to step and from round to round, so eight rounds (`-I 8`) are the whole product.

mod step;
mod wait;

use std::collections::BTreeSet;

use ferrofab_core::Capabilities as Can;
use step::{Rig, Step, Transfer};
use wait::{Method, Report};

use crate::functional::support::{iterations, least, lowered};
use crate::{Case, Outcome, Side};

const NEEDS: Can = Can::MSG
    .union(Can::TAGGED)
    .union(Can::RMA)
    .union(Can::ATOMIC)
    .union(Can::REMOTE_DATA)
    .union(Can::COUNTERS)
    .union(Can::WAIT_DESCRIPTOR);

cases! { __sweep;
    /// Every operation works at the sizes around every threshold, however it is reported and awaited.
    sweep: Case::new(run).needs(NEEDS);
    /// The sweep passes under lowered limits.
    sweep_low_limits: lowered(Case::new(run)).needs(NEEDS);
}

/// A counter has no descriptor.
const WAYS: [(Report, Method); 8] = [
    (Report::Queue, Method::Spin),
    (Report::Queue, Method::Block),
    (Report::Queue, Method::Descriptor),
    (Report::Counter, Method::Spin),
    (Report::Counter, Method::Block),
    (Report::Silent, Method::Spin),
    (Report::Silent, Method::Block),
    (Report::Silent, Method::Descriptor),
];

/// The sizes that were asked for, or else those at and beside either side's thresholds.
fn sizes(side: &Side) -> Outcome<BTreeSet<usize>> {
    if !side.options.sizes.is_empty() {
        return Ok(side.options.sizes.iter().copied().collect());
    }
    let limits = &side.info.attributes;
    let own = [0, limits.max_inject, limits.max_atomic, limits.max_eager];
    let mut told: Vec<u8> =
        own.iter().chain(&limits.thresholds).flat_map(|size| (*size as u64).to_le_bytes()).collect();
    told.extend(side.swap(&told)?);
    let thresholds = told.as_chunks().0.iter().map(|size| u64::from_le_bytes(*size) as usize);
    let longest = least(side, limits.max_message)?;
    let around = thresholds.flat_map(|size| [size.saturating_sub(1), size, size.saturating_add(1)]);
    Ok(around.filter(|size| *size <= longest).collect())
}

fn run(side: &Side) -> Outcome {
    let sizes = sizes(side)?;
    let max_inject = least(side, side.info.attributes.max_inject)?;
    let max_atomic = least(side, side.info.attributes.max_atomic)?;
    let mut rig = Rig::open(side, sizes.last().copied().unwrap_or(0))?;
    let start = side.pattern(0).number() as usize % WAYS.len();
    let mut number = 0;
    for round in 0..iterations(side, 2) as usize {
        for (row, &size) in sizes.iter().enumerate() {
            for (column, transfer) in Transfer::ALL.into_iter().enumerate() {
                let fits = match transfer {
                    Transfer::Inject | Transfer::InjectWrite => size <= max_inject,
                    Transfer::Atomic => (1..=max_atomic).contains(&size),
                    _ => true,
                };
                if fits {
                    // Three has no factor in common with the number of ways.
                    let (report, method) = WAYS[(start + row + column + 3 * round) % WAYS.len()];
                    number += 1;
                    let step = Step::new(side.pattern(number), transfer, size, report, method).within(side);
                    rig.run(&step).map_err(|failure| failure.during(format_args!("{step:?}")))?;
                }
            }
        }
    }
    rig.finish()
}
