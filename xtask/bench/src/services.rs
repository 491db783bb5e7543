//! `cargo xtask bench services`: the stream socket beside `TcpStream`, and [fabcp](crate::copies) beside rsync.

use std::process::Stdio;

use anyhow::{Context, Result};
use xtask::process::Run;
use xtask::workspace::cargo;

use crate::copies;
use crate::report::cell;
use crate::sweep::Spread;

/// Prints a row of a Markdown table, from each round's pair of times in seconds.
pub fn row(name: &str, (unit, scale): (&str, f64), rounds: &[[f64; 2]]) {
    let spread = |figure: &dyn Fn(&[f64; 2]) -> f64| cell(Spread::of(rounds.iter().map(figure)));
    let [ours, theirs] = [0, 1].map(|side| spread(&|round| round[side] * scale));
    println!("| {name}, {unit} | {ours} | {theirs} | {} |", spread(&|[ours, theirs]| theirs / ours));
}

fn streams() -> Result<()> {
    let output =
        cargo("bench --quiet --package ferrofab-benches --bench stream").stderr(Stdio::inherit()).read()?;
    let parse = |line| match str::split(line, '\t').collect::<Vec<_>>()[..] {
        [name, ours, theirs] => Some((name, [ours.parse().ok()?, theirs.parse().ok()?])),
        _ => None,
    };
    let rounds: Vec<(&str, [f64; 2])> =
        output.lines().map(parse).collect::<Option<_>>().context("a malformed time")?;
    for rounds in rounds.chunk_by(|one, other| one.0 == other.0) {
        let times: Vec<_> = rounds.iter().map(|round| round.1).collect();
        row(&format!("Stream against `TcpStream`: {}", rounds[0].0), ("µs", 1e6), &times);
    }
    Ok(())
}

pub fn run() -> Result<()> {
    let fabcp = copies::prepare()?;
    println!("| work | ferrofab | the other | speed-up |\n|---|--:|--:|--:|");
    streams()?;
    copies::run(&fabcp)
}
