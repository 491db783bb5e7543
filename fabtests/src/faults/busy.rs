//! Peers that are alive, and do not poll.

use std::time::Duration;

use ferrofab_core::{CompletionLevel, Operation, RecvOptions};

use super::station::Station;
use crate::{Outcome, Side};

/// The connect and peer timeouts of these cases.
pub const DEADLINE: Duration = Duration::from_secs(1);

fn compute(side: &Side) {
    for _ in 0..15 {
        std::thread::sleep(DEADLINE / 10);
        side.advance();
    }
}

pub fn with_a_link(side: &Side) -> Outcome {
    // A large message is under way when the server stops, so the transport backs up as well as the credit.
    let sizes = [vec![8 << 20], vec![1000; 300]].concat();
    let link = side.link()?;
    link.establish()?;
    if side.is_client() {
        link.recv(Vec::new(), &link.any().peer(link.peer).tag(1))?;
        link.send(side.pattern(0).bytes(sizes[0]), &link.to().tag(0))?;
        side.barrier_without_progress()?;
        side.barrier_without_progress()?;
        for (id, size) in (0..).zip(&sizes).skip(1) {
            link.send(side.pattern(id).bytes(*size), &link.to().tag(0).level(CompletionLevel::Delivered))?;
        }
        link.queue.successes(sizes.len() + 1)?;
    } else {
        side.barrier()?;
        for (id, size) in (0..).zip(&sizes) {
            link.recv(Vec::with_capacity(*size), &link.any().tag(0).context(id))?;
        }
        side.progress();
        side.barrier_without_progress()?;
        compute(side);
        link.send(Vec::new(), &link.to().tag(1))?;
        for done in link.queue.successes(sizes.len() + 1)? {
            if done.operation == Operation::Recv {
                side.pattern(done.context).check(done.bytes(), sizes[done.context as usize])?;
            }
        }
    }
    link.queue.expect_silence()
}

pub fn listener(side: &Side) -> Outcome {
    first_contact(side, side.is_server())
}

pub fn dialler(side: &Side) -> Outcome {
    first_contact(side, side.is_client())
}

fn first_contact(side: &Side, computes: bool) -> Outcome {
    let mut station = Station::open(side)?;
    let partner = side.swap_address(&station.address()?)?;
    side.barrier_without_progress()?;
    if side.is_client() {
        station.join(&partner)?;
        station.send(side.pattern(0).bytes(100), &station.to())?;
    }
    if computes {
        compute(side);
    }
    if side.is_server() {
        station.join(&partner)?;
        station.endpoint.recv(Vec::with_capacity(100).into(), &RecvOptions::new())?;
    }
    station.expect_connection()?;
    side.pattern(0).check(station.queue.success()?.bytes(), 100)?;
    station.exchange()
}
