//! Processes that fork, or end, with work in flight.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;

use ferrofab::{Access, DomainConfig, WindowConfig};
use rustix::process::{Pid, WaitOptions, waitpid};

use crate::host::{Host, Service, success};
use crate::peers::{Clients, Echo, LARGE, NEVER, REPLY, Route};

pub fn fork() {
    let echo = Echo::start(&[]);
    for (config, child_drops) in [
        (DomainConfig::new(), false),
        (DomainConfig::new(), true),
        (DomainConfig::new().auto_progress(), true),
    ] {
        let (host, mut service) = (Host::open_with(&[], &config), Service::open(&[]));
        let window = host.domain.window(vec![0; 4096].into(), &WindowConfig::new(Access::WRITE)).unwrap();
        let pool = host.domain.pool(LARGE, 1).unwrap();
        let route = Route::open(&host, &echo);
        route.round_trip(100);
        route.endpoint.recv(pool.take().unwrap().into(), &route.from(REPLY)).unwrap();
        let message = route.ask(LARGE, REPLY);

        let (mut to_child, mut to_parent) = UnixStream::pair().unwrap();
        // SAFETY: the child only drops handles, which the library allows, and then leaves without unwinding.
        let Some(child) = Pid::from_raw(unsafe { libc::fork() }) else {
            crate::process::die_with_parent();
            drop(to_child);
            if child_drops {
                drop((route, window, pool, host, service));
            }
            let told = to_parent.write_all(b"!").and_then(|()| to_parent.read(&mut [0]));
            // SAFETY: it ends the process.
            unsafe { libc::_exit(told.is_err().into()) }
        };
        drop(to_parent);
        to_child.read_exact(&mut [0]).unwrap();

        route.expect_reply(&message);
        Clients::start(&service, &[], 1, 2).serve(&mut service);
        drop(service);
        drop(to_child);
        let (_, status) = waitpid(Some(child), WaitOptions::empty()).unwrap().unwrap();
        assert_eq!(status.exit_status(), Some(0), "the child: {status:?}");
        route.round_trip(LARGE);
        assert_eq!(host.count("links_lost"), 0);
    }
}

/// The transfers of forgotten handles finish, and the process ends in good order with others under way.
pub fn forget() {
    let (host, echo) = (Host::open_with(&[], &DomainConfig::new().auto_progress()), Echo::start(&[]));
    let route = Route::open(&host, &echo);
    let pool = host.domain.pool(LARGE, 1).unwrap();
    route.endpoint.recv(pool.take().unwrap().into(), &route.from(REPLY)).unwrap();
    route.endpoint.recv(Vec::with_capacity(LARGE).into(), &route.from(NEVER)).unwrap();
    let message = route.ask(LARGE, REPLY);
    let Route { endpoint, queue, .. } = route;
    std::mem::forget(endpoint);
    drop((pool, host));
    for _ in 0..2 {
        assert!(success(&queue).bytes() == message);
    }
}
