//! The cost of the engine's parts, through the public API: `cargo bench -p ferrofab-benches [FILTER]`.
//!
//! One thread plays both ends, so a figure is the sender's work and the receiver's together.

mod loopback;
mod matcher;
mod pair;
mod paths;

use std::time::Duration;

use criterion::Criterion;

fn main() {
    let mut criterion = Criterion::default()
        .warm_up_time(Duration::from_millis(500))
        .measurement_time(Duration::from_secs(2))
        .configure_from_args();
    paths::framing(&mut criterion);
    paths::completion(&mut criterion);
    paths::ring(&mut criterion);
    matcher::matcher(&mut criterion);
    criterion.final_summary();
}
