//! Connections that are reset, and the failures that resumption must not hide or put off.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use ferrofab::{Atomic, AtomicOp, ErrorKind, Fault};
use rustix::process::Signal;

use super::{Far, figure};
use crate::host::{PATIENCE, next, success};
use crate::network::run;
use crate::peers::{LARGE, LARGEST, NEVER, Route};
use crate::scaled;

/// Aborts every connection of a namespace, which sends the other end a reset.
fn reset(wrapper: &[&str]) {
    run(wrapper, "ss --kill --tcp state established");
}

pub fn lose_nothing() {
    const BURST: u64 = 50;
    let Some(far) = Far::lay() else { return };
    for more in [("rails", ""), ("rails", "cable0,cable1")] {
        let (host, _echo, route) = far.pair(&[("resume_timeout", "10s"), more]);
        let (done, mut count) = (AtomicBool::new(false), 0);
        thread::scope(|scope| {
            scope.spawn(|| {
                let (there, start) = (far.there(), Instant::now());
                for wrapper in [&[][..], &there].into_iter().cycle() {
                    thread::sleep(Duration::from_millis(100));
                    if done.load(Relaxed) || start.elapsed() > scaled(30, 3, 3) * PATIENCE {
                        return;
                    }
                    reset(wrapper);
                }
            });
            while host.count("links_resumed") < scaled(600, 10, 10) {
                for _ in 0..BURST {
                    let add = Atomic::new(AtomicOp::Sum, &[1_u64]);
                    route.endpoint.fetch_atomic(&add, vec![0; 8].into(), &route.at_window()).unwrap();
                }
                for _ in 0..BURST {
                    assert_eq!(success(&route.queue).bytes(), u64::to_le_bytes(count));
                    count += 1;
                }
                route.round_trip([100, 100_000, LARGE][(count / BURST % 3) as usize]);
            }
            done.store(true, Relaxed);
        });
        println!("{count} additions, exact over {} resumptions", host.count("links_resumed"));
        assert_eq!((host.count("links_established"), host.count("links_lost")), (1, 0));
    }
}

/// Does `harm`, and returns the fault of a directed receive, with how long that took.
fn failure(route: &Route, harm: impl FnOnce()) -> (Fault, Duration) {
    route.endpoint.recv(Vec::new().into(), &route.from(NEVER)).unwrap();
    harm();
    let start = Instant::now();
    (next(&route.queue).status.unwrap_err(), start.elapsed())
}

pub fn has_limits() {
    let Some(far) = Far::lay() else { return };
    // A death must show long before this.
    let (_host, echo, route) = far.pair(&[("resume_timeout", "1000s")]);
    let (fault, time) = failure(&route, || echo.process.signal(Signal::KILL));
    assert_eq!(fault.kind(), ErrorKind::PeerLost, "{fault}");
    echo.assert_named_by(fault);
    figure(time < Duration::from_millis(100), format!("a killed peer fails a receive in {time:.1?}"));

    let (host, echo, route) = far.pair(&[("resume_timeout", "500ms")]);
    echo.process.stop();
    reset(&[]);
    route.endpoint.send(vec![0; 100].into(), &route.to_sink()).unwrap();
    assert!(
        route.queue.next(Some(Duration::from_secs(2))).unwrap().is_none(),
        "a stopped peer is no failure"
    );
    echo.process.signal(Signal::CONT);
    success(&route.queue);
    assert_eq!(host.count("links_resumed"), 1);

    // Handshakes get through this wall, as they do where the MTUs differ.
    let (_host, _echo, narrow) = far.pair(&[("resume_timeout", "2s"), ("peer_timeout", "2s")]);
    run(&far.there(), "nft add table ip wall; add chain ip wall in { type filter hook input priority 0; }");
    run(&far.there(), "nft add rule ip wall in meta length gt 1000 drop");
    narrow.endpoint.write(vec![0; LARGE].into(), &narrow.at_window()).unwrap();
    assert_eq!(next(&narrow.queue).status.unwrap_err().kind(), ErrorKind::TimedOut);
    run(&far.there(), "nft flush chain ip wall in");

    // A peer that is stopped under load is not taken for dead because its rail refuses the dial.
    let (_host, busy, loaded) = far.pair(&[("resume_timeout", "10s")]);
    run(&far.there(), "nft add rule ip wall in tcp flags syn reject with tcp reset");
    busy.process.stop();
    (0..4).for_each(|_| loaded.endpoint.write(vec![0; LARGEST].into(), &loaded.at_window()).unwrap());
    assert!(loaded.queue.next(Some(Duration::from_secs(2))).unwrap().is_none());
    busy.process.signal(Signal::CONT);
    (0..4).for_each(|_| drop(success(&loaded.queue)));

    let (fault, time) = failure(&route, || {
        run(&far.there(), "ip link set cable0 down");
        reset(&[]);
    });
    assert!(fault.kind() == ErrorKind::TimedOut && fault.to_string().contains("resume_timeout"), "{fault}");
    assert!(time >= Duration::from_millis(500));
    figure(
        time < Duration::from_secs(1),
        format!("with 500 ms to resume in, a dead cable fails it in {time:.1?}"),
    );
}
