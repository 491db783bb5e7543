//! Endpoints that close, and open again at the same address.

use ferrofab_core::{Address, CompletionLevel, ErrorKind, Operation, Peek, RecvOptions};

use super::station::{PEER_GONE, Station, ensure_failed, ensure_names};
use crate::{Outcome, Side};

/// The tag of operations that nothing ever matches.
const DOOMED: u64 = u64::MAX;
/// The messages that go each way in a round.
const SIZES: [usize; 4] = [8, 0, 9000, 100];

#[derive(Clone, Copy, PartialEq, Eq)]
enum Scenario {
    /// The restarted side sends before the other has noticed, or else the other sends first.
    OneSide,
    Crossing,
    BothSides,
}

pub fn one_side(side: &Side) -> Outcome {
    run(side, Scenario::OneSide)
}

pub fn crossing(side: &Side) -> Outcome {
    run(side, Scenario::Crossing)
}

pub fn both_sides(side: &Side) -> Outcome {
    run(side, Scenario::BothSides)
}

fn run(side: &Side, scenario: Scenario) -> Outcome {
    let full = std::env::var("FERROFAB_TEST_SCALE").is_ok_and(|scale| scale.eq_ignore_ascii_case("full"));
    let wanted = side.options.iterations.unwrap_or(if full { 4000 } else { 16 });
    let rounds = wanted.max(side.swap_number(wanted)?);
    let mut station = Station::steady(side)?;
    let partner = station.meet()?;
    station.exchange()?;
    for number in 0..rounds {
        round(side, &mut station, &partner, scenario, number)
            .map_err(|failure| failure.during(format_args!("round {number}")))?;
    }
    // A message that came twice would be waiting now.
    side.barrier()?;
    station.endpoint.recv(Vec::new().into(), &RecvOptions::new().tag(0).ignore(!0))?;
    station.queue.expect_silence()?;
    side.barrier()
}

fn round(side: &Side, station: &mut Station, partner: &Address, scenario: Scenario, round: u64) -> Outcome {
    let restarts = scenario == Scenario::BothSides || side.is_client() == round.is_multiple_of(2);
    let restarted_leads = (round / 2).is_multiple_of(2);

    station.send(vec![0; 8], &station.to().tag(DOOMED).level(CompletionLevel::Matched))?;
    station.endpoint.recv(Vec::new().into(), &RecvOptions::new().tag(DOOMED - 1).peer(station.peer))?;
    // The send must be at the partner, or closing would merely withdraw it.
    let leftover = RecvOptions::new().tag(DOOMED);
    side.until("the partner's last send", || Ok(station.endpoint.peek(&leftover, Peek::Look)?))?;
    side.barrier()?;
    if restarts {
        let address = station.address()?;
        station.endpoint.close()?;
        station.endpoint = side.domain.endpoint(&station.config.clone().address(address))?;
    }
    side.barrier_without_progress()?;

    let send = || {
        for (id, size) in (0..).zip(SIZES) {
            station.send(side.outgoing(round).and(id).bytes(size), &station.to().tag(round))?;
        }
        Outcome::Ok(())
    };
    let expect_old_failures = || {
        for _ in 0..2 {
            let done = station.queue.next()?;
            if restarts {
                ensure_failed(&done, &[ErrorKind::Cancelled, PEER_GONE[0], PEER_GONE[1]])?;
            } else {
                ensure_names(ensure_failed(&done, &PEER_GONE)?, partner)?;
            }
        }
        station.endpoint.peek(&leftover, Peek::Discard)?;
        Outcome::Ok(())
    };
    if scenario != Scenario::OneSide {
        expect_old_failures()?;
        side.barrier_without_progress()?;
        send()?;
        side.barrier_without_progress()?;
    } else if restarts == restarted_leads {
        expect_old_failures()?;
        send()?;
        side.barrier_without_progress()?;
    } else {
        side.barrier_without_progress()?;
        expect_old_failures()?;
        let news = RecvOptions::new().tag(round);
        side.until("the first message", || Ok(station.endpoint.peek(&news, Peek::Look)?))?;
        send()?;
    }

    for (id, size) in (0..).zip(SIZES) {
        // The doomed tag has its top bit set, so this matches a message of any round and nothing else.
        let any_round = RecvOptions::new().tag(0).ignore(DOOMED >> 1).peer(station.peer).context(id);
        station.endpoint.recv(Vec::with_capacity(size).into(), &any_round)?;
    }
    for done in station.queue.successes(2 * SIZES.len())? {
        if done.operation == Operation::Recv {
            ensure_eq!(done.tag, round, "the round of the message");
            side.incoming(round).and(done.context).check(done.bytes(), SIZES[done.context as usize])?;
        }
    }
    Ok(())
}
