//! `cargo xtask sim`: the simulation test, on many seeds or on one.

use anyhow::Result;
use xtask::process::Run;
use xtask::workspace::cargo;

use crate::soak::FULL_SCALE;

#[derive(Default)]
pub struct Seeds {
    pub first: Option<u64>,
    pub count: Option<u64>,
}

pub fn run(seeds: &Seeds) -> Result<()> {
    let mut test =
        cargo("test --release --package ferrofab-sim --test simulation every_promise -- --nocapture");
    for (name, value) in [("FERROFAB_SIM_SEED", seeds.first), ("FERROFAB_SIM_SEEDS", seeds.count)] {
        test.env_remove(name).envs(value.map(|value| (name, value.to_string())));
    }
    test.envs([FULL_SCALE]).run()
}
