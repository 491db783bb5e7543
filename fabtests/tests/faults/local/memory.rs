//! What shared memory costs, and the copies that go round it.

use std::fs;
use std::time::Duration;

use ferrofab::{ErrorKind, Peek, RecvOptions, SendOptions};
use rustix::process::Signal;

use super::wait_until;
use crate::host::{Host, PATIENCE, next, success};
use crate::peers::{Echo, LARGE, REPLY, Route};
use crate::process::MIB;
use crate::scaled;

/// What exists of this process's links, as far as it has touched them.
pub fn resident_in_links() -> usize {
    let maps = fs::read_to_string("/proc/self/smaps").unwrap();
    let resident = |mapping: &str| {
        let size = mapping.lines().find_map(|line| line.strip_prefix("Rss:")).unwrap();
        size.split_whitespace().next().unwrap().parse::<usize>().unwrap() << 10
    };
    maps.split("memfd:ferrofab-shm").skip(1).map(resident).sum()
}

/// Both directions of every link count here, which is two ranks' share.
pub fn follows_the_traffic() {
    let (host, echo) = (Host::open(&[]), Echo::start(&[]));
    let routes = Vec::from_iter((0..scaled(127, 127, 12)).map(|_| Route::open(&host, &echo)));
    routes.iter().for_each(|route| route.round_trip(100));
    let (idle, mut most) = (resident_in_links(), 0);
    for size in [32 << 10, 120 << 10, LARGE, 32 << 10] {
        routes.iter().for_each(|route| route.round_trip(size));
        most = most.max(resident_in_links());
    }
    assert!(most > idle + 2 * MIB && most <= 2 * 8 * MIB, "{most} B, after {idle} B");
    // Both sides only sleep. The first 8 KiB of each arena stay.
    let rest = idle + routes.len() * 2 * (8 << 10).max(rustix::param::page_size());
    wait_until("the memory to go back", || {
        assert!(host.queue.next(Some(Duration::from_millis(300))).unwrap().is_none());
        resident_in_links() <= rest
    });
    println!(
        "{} links held {} KiB at most, and then {} KiB",
        routes.len(),
        most >> 10,
        resident_in_links() >> 10
    );
}

/// Has the echo offer a long reply and stop, and then receives it.
fn receive_from_a_stopped_sender(host: &Host) -> (Echo, Route, Vec<u8>) {
    let echo = Echo::start(&[]);
    let route = Route::open(host, &echo);
    let message = route.ask(LARGE, REPLY);
    success(&route.queue);
    wait_until("the offer", || route.endpoint.peek(&route.from(REPLY), Peek::Look).unwrap().is_some());
    echo.process.stop();
    route.endpoint.recv(Vec::with_capacity(LARGE).into(), &route.from(REPLY)).unwrap();
    (echo, route, message)
}

pub fn single_copy() {
    let host = Host::open(&[]);
    let (echo, route, message) = receive_from_a_stopped_sender(&host);
    assert!(success(&route.queue).bytes() == message);
    assert_eq!(host.count("shm_fetched_bytes"), LARGE as u64);
    echo.process.signal(Signal::CONT);
    route.round_trip(LARGE);

    let host = Host::open(&[("shm_single_copy", "no")]);
    let (echo, route, message) = receive_from_a_stopped_sender(&host);
    assert!(route.queue.next(Some(PATIENCE / 200)).unwrap().is_none());
    echo.process.signal(Signal::CONT);
    assert!(success(&route.queue).bytes() == message);
    assert_eq!(host.count("shm_fetched_bytes"), 0);
}

/// More of them than are fetched for at a time.
pub fn many_loans() {
    let [near, far] = [(); 2].map(|()| Host::open(&[]));
    let (sender, receiver) = (near.endpoint(), far.endpoint());
    let to = SendOptions::to(near.dial(&sender, &receiver.address().unwrap()));
    (0..9).for_each(|number| sender.send(vec![number; LARGE].into(), &to.tag(number.into())).unwrap());
    wait_until("the offers", || {
        near.domain.progress();
        receiver.peek(&RecvOptions::new().tag(8), Peek::Look).unwrap().is_some()
    });
    for number in 0..9 {
        receiver.recv(Vec::with_capacity(LARGE).into(), &RecvOptions::new().tag(number.into())).unwrap();
        assert!(success(&far.queue).bytes() == vec![number; LARGE]);
    }
    receiver.close().unwrap();
    (0..9).for_each(|_| _ = success(&near.queue));
}

/// Writes to a mapped window need nothing of its owner, and must still not outlast it.
pub fn dead_owner() {
    let (host, mut echo) = (Host::open(&[]), Echo::start(&[]));
    let route = Route::open(&host, &echo);
    let write = || {
        route.endpoint.write(vec![1; 8].into(), &route.at_window()).unwrap();
        next(&route.queue).status
    };
    wait_until("a direct write", || write().is_ok() && host.count("one_sided_operations") > 0);
    echo.process.signal(Signal::KILL);
    echo.process.wait();
    let tick = ferrofab_os::clock::coarse();
    wait_until("the next tick", || ferrofab_os::clock::coarse() != tick);
    assert_eq!(write().unwrap_err().kind(), ErrorKind::PeerLost);
}

/// Senders and owners are killed while this side copies from them.
pub fn killed_under_a_copy() {
    let host = Host::open(&[]);
    for round in 0..scaled(200, 12, 4) {
        let echo = Echo::start(&[]);
        let route = Route::open(&host, &echo);
        route.round_trip(LARGE);
        std::thread::scope(|scope| {
            scope.spawn(|| {
                std::thread::sleep(Duration::from_micros(round as u64 * 370));
                echo.process.signal(Signal::KILL);
            });
            // A connection that is known to have ended refuses posts.
            while route.endpoint.write(vec![1; LARGE].into(), &route.at_window()).is_ok()
                && route.endpoint.recv(Vec::with_capacity(LARGE).into(), &route.from(REPLY)).is_ok()
                && let Ok(message) = route.try_to_ask(LARGE, REPLY)
            {
                let ends = [(); 2].map(|()| next(&route.queue));
                if ends.iter().any(|done| done.status.is_err()) {
                    break;
                }
                let last = next(&route.queue);
                let received = ends.iter().chain([&last]).find(|done| done.context == REPLY).unwrap();
                assert!(received.status.is_err() || received.bytes() == message, "{received:?}");
            }
        });
    }
    assert_eq!(super::segments(std::process::id()), []);
}

/// The receiver finds the offer only after its sender has taken the memory back, and changed it.
pub fn recalled_loan() {
    let [near, far] = [(); 2].map(|()| Host::open(&[]));
    let (sender, receiver) = (near.endpoint(), far.endpoint());
    let to = SendOptions::to(near.dial(&sender, &receiver.address().unwrap()));
    sender.send(vec![1; LARGE].into(), &to.context(1)).unwrap();
    wait_until("the offer", || {
        near.domain.progress();
        receiver.peek(&Default::default(), Peek::Look).unwrap().is_some()
    });
    near.domain.progress();
    let claim = receiver.peek(&Default::default(), Peek::Claim).unwrap().unwrap().claim.unwrap();
    assert!(sender.cancel(1));
    let mut buffer = next(&near.queue).into_buffer().unwrap();
    buffer.fill(2);
    receiver.recv(Vec::with_capacity(LARGE).into(), &RecvOptions::new().claim(claim)).unwrap();
    let mut done = Vec::new();
    wait_until("the receive to end", || {
        near.domain.progress();
        far.queue.read(&mut done, 1) > 0
    });
    assert_eq!(done[0].status.unwrap_err().kind(), ErrorKind::PeerGaveUp);
    assert_eq!(far.count("shm_fetched_bytes"), 0);
}
