//! Who gets in.

use std::collections::BTreeSet;
use std::io::Write;

use ferrofab_core::ErrorKind::Unauthorised;
use ferrofab_core::{Access, EndpointType, RecvOptions, RmaOptions, WindowConfig};

use super::station::{Station, ensure_names};
use crate::{Outcome, Side};

const KEY: &str = "correct horse";

/// This side again with a key from code or a file, whatever the environment says.
fn keyed(side: &Side, key: &str, file: &str) -> Outcome<Side> {
    side.reopen(&[("job_key", key), ("job_key_file", file)])
}

pub fn right_key(side: &Side) -> Outcome {
    for (round, line_end) in ["", "\n", "\r\n"].into_iter().enumerate() {
        let mut file = tempfile::NamedTempFile::new()?;
        write!(file, "{KEY}{line_end}")?;
        let own = if side.is_client() == round.is_multiple_of(2) {
            keyed(side, "", &file.path().to_string_lossy())?
        } else {
            keyed(side, KEY, "")?
        };
        Station::joined(&own).map_err(|failure| failure.during(format_args!("line end {line_end:?}")))?;
    }
    Ok(())
}

pub fn wrong_key(side: &Side) -> Outcome {
    for (clients, servers) in [("correct horsE", KEY), ("", KEY), (KEY, "")] {
        turn_away(&keyed(side, if side.is_client() { clients } else { servers }, "")?)
            .map_err(|failure| failure.during(format_args!("{clients:?} against {servers:?}")))?;
    }
    Ok(())
}

fn turn_away(side: &Side) -> Outcome {
    let window = side
        .domain
        .window(side.pattern(0).bytes(8).into(), &WindowConfig::new(Access::READ | Access::WRITE))?;
    let theirs = side.swap_window(&window.descriptor())?;
    let mut station = Station::open(side)?;
    station.endpoint.recv(Vec::with_capacity(8).into(), &RecvOptions::new())?;
    let partner = station.meet()?;
    if side.is_client() {
        let at = RmaOptions::at(&theirs, 0).peer(station.peer);
        station.endpoint.send(vec![1; 8].into(), &station.to())?;
        station.endpoint.write(vec![1; 8].into(), &at)?;
        station.endpoint.read(Vec::with_capacity(8).into(), 8, &at)?;
        for _ in 0..3 {
            let done = station.queue.next()?;
            ensure_names(ensure_err!(done.status, Unauthorised), &partner)?;
        }
    }
    if side.endpoint_type == EndpointType::Msg {
        station.expect_refusal(Unauthorised)?;
        station.queue.failure(Unauthorised)?;
    }
    side.barrier()?;
    station.queue.expect_silence()?;
    side.pattern(0).check_window(&*window, 0, 8)
}

pub fn window_keys(side: &Side) -> Outcome {
    const WINDOWS: usize = 64;
    let config = WindowConfig::new(Access::READ).engine_served();
    let mut keys = Vec::new();
    // A second domain shows a sequence that only looks random, and is the same each time.
    for domain in [side.domain.clone(), side.fabric.domain()?] {
        for _ in 0..WINDOWS {
            keys.push(domain.window(vec![0; 8].into(), &config)?.descriptor().key);
        }
    }
    let steps: BTreeSet<_> = keys.windows(2).map(|pair| pair[1].wrapping_sub(pair[0])).collect();
    ensure_eq!(steps.len(), keys.len() - 1, "the number of distinct steps between keys");
    let varying = keys.iter().fold(0, |bits, key| bits | (key ^ keys[0]));
    ensure!(varying.count_ones() >= 60, "only the bits {varying:#x} of a key vary");
    Ok(())
}
