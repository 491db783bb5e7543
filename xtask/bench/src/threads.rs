//! `cargo xtask bench threads`: the message rate of two threads, by how much they share, beside UCX.

use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result};
use xtask::command;
use xtask::process::Run;
use xtask::workspace::Built;

use crate::report::cell;
use crate::sweep::Spread;
use crate::tools;

const ROUNDS: usize = 9;
const LIMIT: Duration = Duration::from_secs(60);

/// The argument of both programs, and what it stands for in ferrofab and in UCX.
const LAYOUTS: [(&str, &str); 4] = [
    ("alone", "One thread"),
    ("shared", "Two on one domain, or worker"),
    ("contexts", "Two on two contexts, or workers"),
    ("apart", "Two on two domains, or UCP contexts"),
];

/// Millions of messages a second.
fn rate(program: &Command) -> Result<f64> {
    let said = program.bounded(LIMIT).read()?;
    let rate = said.lines().find_map(|line| line.parse::<f64>().ok());
    Ok(rate.with_context(|| format!("{} printed no rate: {said:?}", program.line()))? / 1e6)
}

pub fn run() -> Result<()> {
    let ours = Built::by("--release --package ferrofab-benches --bench threads")?.test("threads")?;
    let theirs = tools::ucx_threads()?;
    println!("| transport | threads | ferrofab, M/s | UCX, M/s | speed-up |\n|---|---|--:|--:|--:|");
    for (provider, layers) in [("shm", "sm"), ("tcp", "tcp")] {
        for (layout, name) in LAYOUTS {
            let mut ucx = command!(&theirs, layout);
            ucx.env("UCX_TLS", layers).envs((provider == "tcp").then_some(("UCX_NET_DEVICES", "lo")));
            let round = |_| Ok([rate(&command!(&ours, provider, layout))?, rate(&ucx)?]);
            let rounds: Vec<_> = (0..ROUNDS).map(round).collect::<Result<_>>()?;
            let figures: [fn(&[f64; 2]) -> f64; 3] = [|it| it[0], |it| it[1], |it| it[0] / it[1]];
            let cells = figures.map(|figure| cell(Spread::of(rounds.iter().map(figure))));
            println!("| {provider} | {name} | {} |", cells.join(" | "));
        }
    }
    Ok(())
}
