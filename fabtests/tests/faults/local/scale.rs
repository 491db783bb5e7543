//! Many peers, idle peers, and more processes than cores.

use std::sync::Arc;
use std::time::Instant;

use ferrofab::{Address, Completion, CompletionQueue, Endpoint, Operation, RecvOptions, SendOptions};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::process::Signal;
use rustix::thread::{CpuSet, sched_getcpu, sched_setaffinity};

use super::{segments, wait_until};
use crate::host::{Host, PATIENCE, parse_address, success};
use crate::peers::{self, Echo, REPLY, Route, argument};
use crate::process::{Process, resident};
use crate::scaled;

/// Routes whose links are up.
fn connect(host: &Host, echo: &Echo, count: usize) -> Vec<Route> {
    (0..count).map(|_| Route::open(host, echo)).inspect(|route| route.round_trip(100)).collect()
}

pub fn many_peers() {
    let (host, echo, count) = (Host::open(&[]), Echo::start(&[]), scaled(512, 512, 24));
    let routes = connect(&host, &echo, count);
    assert_eq!(segments(echo.process.id()).len(), count);
    for (index, route) in routes.iter().enumerate() {
        route.round_trip(100 + index);
        assert_eq!(route.endpoint.path(route.peer), Some("shm"));
    }
}

/// What each of many more of a thing adds to the resident set, in KiB, and the things.
fn cost_of<T>(make: impl Fn() -> T) -> (usize, Vec<T>) {
    const COUNT: usize = 16;
    // The first brings in the code.
    let mut things = vec![make()];
    let before = resident();
    things.extend((0..COUNT).map(|_| make()));
    ((resident().saturating_sub(before) / COUNT) >> 10, things)
}

pub fn idle_cost() {
    let echo = Echo::start(&[]);
    let (alone, _kept) = cost_of(|| {
        let host = Host::open(&[]);
        let endpoint = host.endpoint();
        host.domain.progress();
        (endpoint, host)
    });
    let (connected, _kept) = cost_of(|| {
        let host = Host::open(&[]);
        (connect(&host, &echo, 1), host)
    });
    let figure = format!("an idle endpoint with its own domain: {alone} KiB, or {connected} KiB with a peer");
    assert!(connected > 0 && alone.max(connected) <= 256, "{figure}");
    println!("{figure}");
}

/// The next completion, without ever arming the queue.
fn spin(queue: &Arc<dyn CompletionQueue>) -> Completion {
    let (start, mut one) = (Instant::now(), Vec::new());
    while queue.read(&mut one, 1) == 0 {
        assert!(start.elapsed() < PATIENCE, "nothing came");
    }
    assert_eq!(one[0].status, Ok(()));
    one.remove(0)
}

pub fn idle_links_deliver() {
    let (host, echo) = (Host::open(&[]), Echo::start(&[]));
    let routes = connect(&host, &echo, 6);
    for sleeping in [false, true] {
        wait_until("most links to be left unpolled", || {
            host.domain.progress();
            host.count("shm_links_polled") <= 2
        });
        for route in &routes {
            // The reply cannot come before this side is waiting in the way that it should.
            echo.process.stop();
            route.endpoint.recv(Vec::with_capacity(100).into(), &route.from(REPLY)).unwrap();
            let message = route.ask(100, REPLY);
            assert_eq!(spin(&route.queue).operation, Operation::Send);
            let descriptor = sleeping.then(|| route.queue.descriptor().unwrap());
            wait_until("the queue to arm", || !sleeping || route.queue.arm().unwrap());
            echo.process.signal(Signal::CONT);
            let reply = descriptor.map_or_else(
                || spin(&route.queue),
                |descriptor| {
                    let mut watched = [PollFd::new(&descriptor, PollFlags::IN)];
                    assert_eq!(poll(&mut watched, Some(&PATIENCE.try_into().unwrap())), Ok(1));
                    success(&route.queue)
                },
            );
            assert_eq!(reply.bytes(), message);
        }
    }
}

const SPINNERS: u64 = 8;

/// On each lap, passes on what came on the last one, plus one.
fn exchange(host: &Host, endpoint: &Arc<dyn Endpoint>, rank: u64, next: &Address) {
    let (to, mut value) = (SendOptions::to(host.dial(endpoint, next)), rank);
    for lap in 1..=scaled(2000, 24, 8) {
        endpoint.recv(Vec::new().into(), &RecvOptions::new()).unwrap();
        endpoint.send(Vec::new().into(), &to.data(value + SPINNERS)).unwrap();
        let both = [spin(&host.queue), spin(&host.queue)];
        value = both.iter().find(|done| done.operation == Operation::Recv).unwrap().data.unwrap();
        assert_eq!(value, (rank + lap) % SPINNERS + lap * SPINNERS);
    }
}

/// Its arguments are its rank, and the address of the rank below.
pub fn spinner() {
    let host = Host::open(&[]);
    let endpoint = host.endpoint();
    println!("{}", endpoint.address().unwrap());
    exchange(&host, &endpoint, argument(0).parse().unwrap(), &parse_address(&argument(1)));
}

pub fn spinners_share_a_core() {
    let mut core = CpuSet::new();
    core.set(sched_getcpu());
    sched_setaffinity(None, &core).unwrap();
    let host = Host::open(&[]);
    let endpoint = host.endpoint();
    let (mut below, mut others) = (endpoint.address().unwrap().to_string(), Vec::new());
    for rank in 1..SPINNERS {
        let mut other = Process::start(peers::command(&[], "spinner", &[]).args([rank.to_string(), below]));
        below = other.line();
        others.push(other);
    }
    exchange(&host, &endpoint, 0, &parse_address(&below));
    wait_until("the others to finish", || {
        host.domain.progress();
        others.iter_mut().all(Process::has_finished)
    });
}
