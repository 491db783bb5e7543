//! A peer that overwrites the memory of its link.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::process;

use fabtest::Pattern;
use ferrofab::ErrorKind;

use super::{assert_works, segments, wait_until};
use crate::host::{Host, next, success};
use crate::peers::{Echo, LARGE, NEVER, Route};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Ink {
    Zeros,
    Ones,
    Random(u64),
}

fn scribble(segment: &Range<u64>, ink: Ink) {
    let len = (segment.end - segment.start) as usize;
    let bytes = match ink {
        Ink::Zeros => vec![0; len],
        Ink::Ones => vec![0xff; len],
        Ink::Random(seed) => Pattern::new(seed).bytes(len),
    };
    let memory = File::options().write(true).open("/proc/self/mem").unwrap();
    memory.write_all_at(&bytes, segment.start).unwrap();
}

/// Fills both rings with cells, batches and pieces.
fn start_traffic(route: &Route) {
    for size in [8, 200, 5000, LARGE].repeat(4) {
        route.endpoint.send(vec![1; size].into(), &route.to_sink()).unwrap();
        route.endpoint.write(vec![2; size].into(), &route.at_window()).unwrap();
        route.endpoint.read(Vec::with_capacity(size).into(), size, &route.at_window()).unwrap();
    }
}

/// Returns the endpoint, which is still open.
fn spoil_a_link(host: &Host, echo: &Echo, ink: Ink, busy: bool) -> Route {
    let others = segments(process::id());
    let route = Route::open(host, echo);
    route.round_trip(100);
    let segment = segments(process::id()).into_iter().find(|each| !others.contains(each)).unwrap();
    route.endpoint.recv(Vec::new().into(), &route.from(NEVER)).unwrap();
    if busy {
        start_traffic(&route);
        success(&route.queue);
    }
    // The echo goes on meanwhile. This side must not, for it would unmap the memory.
    scribble(&segment, ink);
    let ended = std::iter::repeat_with(|| next(&route.queue)).find(|done| done.context == NEVER).unwrap();
    let fault = ended.status.unwrap_err();
    // The echo may have seen it first.
    assert!(matches!(fault.kind(), ErrorKind::Protocol | ErrorKind::PeerLost), "{ink:?}: {fault}");
    echo.assert_named_by(fault);
    route
}

pub fn scribbler() {
    let (host, echo) = (Host::open(&[("close_timeout", "50ms")]), Echo::start(&[]));
    // It has a link to the same endpoint, from the same domain.
    let bystander = Route::open(&host, &echo);
    bystander.round_trip(100);
    let seeds = (0..crate::scaled(200, 3, 1)).map(Ink::Random);
    for ink in [Ink::Zeros, Ink::Ones].into_iter().chain(seeds) {
        for busy in [false, true] {
            let spoilt = spoil_a_link(&host, &echo, ink, busy);
            bystander.round_trip(5000);
            drop(spoilt);
            wait_until("both sides to free the link", || {
                host.domain.progress();
                [process::id(), echo.process.id()].iter().all(|id| segments(*id).len() == 1)
            });
        }
    }
    assert_works(&bystander, "shm");
    assert_works(&Route::open(&host, &echo), "shm");
}
