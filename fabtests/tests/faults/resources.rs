//! Descriptors and locked memory that run out.

use std::env;
use std::fs::File;
use std::time::Duration;

use ferrofab::{Access, ErrorKind, RecvOptions, SendOptions, WindowConfig};
use rustix::process::{Gid, Resource, Rlimit, Uid};

use crate::host::{Host, Service, parse_address, provider, success};
use crate::peers::{self, Clients, Echo, LARGE, LARGEST, Route, argument, first_send};
use crate::process::{self, MIB, Process, descriptors, processor_time, set_limit};
use crate::scaled;

/// Asks a peer to run as an ordinary user.
pub const UNPRIVILEGED: &str = "FAULTS_UNPRIVILEGED";

/// Opens files until there is room for only `spare` more descriptors.
pub fn take_descriptors(spare: usize) -> Vec<File> {
    set_limit(Resource::Nofile, Some((descriptors() + spare + 32) as u64));
    let mut files: Vec<_> = std::iter::from_fn(|| File::open("/dev/null").ok()).collect();
    files.truncate(files.len() - spare);
    files
}

/// A call may need no descriptor. If it does, it must say that there is none.
#[track_caller]
fn assert_success_or_exhausted<T, E: Into<ferrofab::Error>>(result: Result<T, E>) -> Option<T> {
    let check = |error: ferrofab::Error| assert_eq!(error.kind(), ErrorKind::Exhausted, "{error}");
    result.map_err(|error| check(error.into())).ok()
}

pub fn no_descriptors() {
    const WAIT: Duration = Duration::from_secs(1);
    let (mut service, echo) = (Service::open(&[]), Echo::start(&[]));
    let (host, established) = (Host::open(&[]), Host::open(&[]));
    let route = Route::open(&established, &echo);
    route.round_trip(100);

    // Each of the descriptors that a step needs is the one too many, in turn.
    for spare in 0..6 {
        let endpoint = host.endpoint();
        let _files = take_descriptors(spare);
        assert_success_or_exhausted(host.fabric.domain());
        assert_success_or_exhausted(host.fabric.listen(None, &host.events));
        assert_success_or_exhausted(host.domain.endpoint(&host.config(&host.queue)));
        assert_success_or_exhausted(first_send(&host, &endpoint, &echo));
        route.round_trip(100);
    }

    let clients = Clients::start(&service, &[], 1, 8);
    let (files, before) = (take_descriptors(0), processor_time());
    assert!(service.serve(WAIT).is_none());
    let spent = processor_time() - before;
    println!("{spent:.1?} of processor time in {WAIT:?} with clients at the door");
    assert!(spent < WAIT / scaled(8, 8, 2), "the listener spins");
    drop(files);
    clients.serve(&mut service);
    Route::open(&host, &echo).round_trip(LARGE);
}

pub fn give_up_privileges_if_asked() {
    if env::var_os(UNPRIVILEGED).is_some() {
        give_up_privileges();
    }
}

/// Becomes an ordinary user with the usual limit on locked memory. The process has one thread.
fn give_up_privileges() {
    const NOBODY: u32 = 65_534;
    let limit = rustix::process::getrlimit(Resource::Memlock).maximum.unwrap_or(u64::MAX).min(8 * MIB as u64);
    rustix::process::setrlimit(Resource::Memlock, Rlimit { current: Some(limit), maximum: Some(limit) })
        .unwrap();
    if rustix::process::geteuid().is_root() {
        rustix::thread::set_thread_gid(Gid::from_raw(NOBODY)).unwrap();
        rustix::thread::set_thread_uid(Uid::from_raw(NOBODY)).unwrap();
        // A change of user clears this.
        process::die_with_parent();
    }
}

pub fn little_locked_memory() {
    let echo = Echo::from(peers::command(&[], "echo", &[]).env(UNPRIVILEGED, "1").arg(LARGE.to_string()));
    give_up_privileges();
    let host = Host::open(&[]);
    let route = Route::open(&host, &echo);
    route.round_trip(100);

    let too_much = [
        host.domain.pool(MIB, 64).map(drop),
        host.domain
            .window(vec![0; 64 * MIB].into(), &WindowConfig::new(Access::READ))
            .map(drop)
            .map_err(Into::into),
    ];
    assert!(provider() != "verbs" || too_much[0].is_err(), "the limit is not in force");
    for error in too_much.into_iter().filter_map(Result::err) {
        assert!(error.kind() == ErrorKind::Exhausted && error.message().contains("ulimit -l"), "{error}");
    }

    // Transfers that are larger than the limit still work, and so do small ones once pools have taken the rest.
    route.round_trip(LARGEST);
    let pools: Vec<_> =
        (0..32).map_while(|_| assert_success_or_exhausted(host.domain.pool(MIB / 4, 1))).collect();
    route.round_trip(LARGE);
    route.endpoint.write(vec![7; LARGE].into(), &route.at_window()).unwrap();
    success(&route.queue);
    route.endpoint.read(Vec::with_capacity(LARGE).into(), LARGE, &route.at_window()).unwrap();
    assert!(success(&route.queue).bytes() == vec![7; LARGE]);

    let second = Host::open(&[]);
    assert_success_or_exhausted(first_send(&second, &second.endpoint(), &echo));
    drop(pools);
    Route::open(&second, &echo).round_trip(100);
}

/// Its argument is a count of endpoints, each of which sends back what it gets.
pub fn mirrors() {
    let host = Host::open(&[]);
    let endpoints = Vec::from_iter((0..argument(0).parse().unwrap()).map(|_: usize| host.endpoint()));
    for (context, endpoint) in (0..).zip(&endpoints) {
        endpoint.recv(Vec::with_capacity(8).into(), &RecvOptions::new().context(context)).unwrap();
        println!("{}", endpoint.address().unwrap());
    }
    loop {
        let Some(done) = host.queue.next(None).unwrap().map(|done| done.success().unwrap()) else { continue };
        let endpoint = &endpoints[done.context as usize];
        let peer = done.peer.unwrap_or_else(|| host.peers.insert(done.sender.as_ref().unwrap()).unwrap());
        endpoint.inject(done.bytes(), &SendOptions::to(peer)).unwrap();
        endpoint.recv(done.memory, &RecvOptions::new().context(done.context)).unwrap();
    }
}

pub fn more_peers_than_descriptors() {
    let (count, limit) = scaled((2000, 256), (2000, 256), (100, 64));
    let mut mirrors = Process::start(peers::command(&[], "mirrors", &[]).arg(count.to_string()));
    set_limit(Resource::Nofile, Some(limit));
    let host = Host::open(&[]);
    let endpoint = host.endpoint();
    let peers = Vec::from_iter((0..count).map(|_| host.dial(&endpoint, &parse_address(&mirrors.line()))));
    for (number, peer) in (0_u64..2 * count).zip(peers.iter().cycle()) {
        endpoint.recv(Vec::with_capacity(8).into(), &RecvOptions::new().peer(*peer)).unwrap();
        endpoint.send(number.to_le_bytes().to_vec().into(), &SendOptions::to(*peer)).unwrap();
        for done in [success(&host.queue), success(&host.queue)] {
            assert_eq!(done.bytes(), number.to_le_bytes());
        }
    }
    let path = endpoint.path(*peers.last().unwrap()).unwrap();
    assert!(provider() != "auto" || path == "shm", "auto has fallen back to {path}");
    println!(
        "{count} peers were used twice with {limit} descriptors, and {} links retired",
        host.count("links_retired")
    );
}
