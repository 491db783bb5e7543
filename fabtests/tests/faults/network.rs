//! Two network namespaces, and a cable between them that starts to drop everything.

use std::process::Command;
use std::time::{Duration, Instant};
use std::{env, thread};

use ferrofab::ErrorKind;
use rustix::process::Signal;

use crate::host::{Host, PATIENCE, SOURCE, is_rdm};
use crate::peers::{self, Echo, LARGE, LARGEST, NEVER, Route};
use crate::process::{self, Process};

/// Set aside for documentation. They exist only inside the namespaces.
pub const NEAR: &str = "198.51.100.1";
pub const FAR: &str = "198.51.100.2";

/// ARP is let through, so that nothing tells the near host that the far one has gone.
const DROP_ALL: &str = "add table inet cut; \
    add chain inet cut input { type filter hook input priority 0; policy drop; }; \
    add chain inet cut output { type filter hook output priority 0; policy drop; }";

/// What a link is doing when the network goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    Idle,
    DataOutstanding,
    WindowShut,
    Dialling,
}

/// Returns what the command prints.
pub fn run(wrapper: &[&str], line: &str) -> String {
    let words: Vec<_> = wrapper.iter().copied().chain(line.split_whitespace()).collect();
    let output = Command::new(words[0]).args(&words[1..]).output().unwrap();
    assert!(output.status.success(), "{}: {output:?}", words.join(" "));
    String::from_utf8_lossy(&output.stdout).into()
}

/// The kernel takes up to a second to call a new link up.
pub fn wait_until_up(wrapper: &[&str], device: &str) {
    let start = Instant::now();
    while !run(wrapper, &format!("ip link show {device}")).contains("state UP") {
        assert!(start.elapsed() < PATIENCE, "{device} does not come up");
        thread::sleep(Duration::from_millis(50));
    }
}

pub fn drops_everything() {
    let unshare: &[&str] = match rustix::process::geteuid().is_root() {
        true => &["unshare", "--net"],
        false => &["unshare", "--net", "--map-root-user"],
    };
    let path = format!("{}:/usr/sbin:/sbin", env::var("PATH").unwrap_or_default());
    let mut probe = Command::new(unshare[0]);
    probe.args(&unshare[1..]).args(["sh", "-c", "ip link && nft list tables"]).env("PATH", &path);
    let probe = probe.output();
    if !probe.as_ref().is_ok_and(|output| output.status.success()) {
        return crate::not_run(&format!(
            "it needs a network namespace of its own, iproute2 and nftables: {probe:?}"
        ));
    }
    let status = process::command(unshare, "near_host").env("PATH", path).env(SOURCE, NEAR).status();
    assert!(status.unwrap().success());
}

/// Holds the far namespace.
pub fn far_host() {
    println!("ready");
    loop {
        thread::park();
    }
}

pub fn near_host() {
    let mut far = Process::start(&mut process::command(&["unshare", "--net"], "far_host"));
    far.line();
    let namespace = format!("--net=/proc/{}/ns/net", far.id());
    let there = ["nsenter", &namespace];
    run(&[], &format!("ip link add near type veth peer name far netns {}", far.id()));
    for (wrapper, device, address) in [(&[][..], "near", NEAR), (&there, "far", FAR)] {
        run(wrapper, &format!("ip address add {address}/24 dev {device}"));
        run(wrapper, &format!("ip link set {device} up"));
    }
    wait_until_up(&[], "near");
    wait_until_up(&there, "far");

    // A soak leaves the settings alone, and so checks the default.
    let (setting, deadline) = crate::scaled(("", 30), ("4s", 4), ("4s", 4));
    let deadline = Duration::from_secs(deadline);
    let settings = [("connect_timeout", setting), ("peer_timeout", setting)];
    let states = [State::Idle, State::DataOutstanding, State::WindowShut, State::Dialling];
    let links = states.map(|state| {
        let echo =
            Echo::from(peers::command(&there, "echo", &settings).env(SOURCE, FAR).arg(LARGE.to_string()));
        (state, Host::open(&settings), echo)
    });
    let routes = links.each_ref().map(|(state, host, echo)| prepare(*state, host, echo));
    // The shut window is being probed by now.
    routes[2].as_ref().unwrap().queue.next(Some(deadline / 8)).unwrap();

    run(&there, &format!("nft {DROP_ALL}"));
    let cut = Instant::now();
    let routes: Vec<_> = thread::scope(|scope| {
        let waits = links.iter().zip(routes).map(|((state, host, echo), route)| {
            scope.spawn(move || {
                let route = route.unwrap_or_else(|| Route::open(host, echo));
                if matches!(state, State::DataOutstanding | State::Dialling) {
                    route.endpoint.send(vec![0; 1000].into(), &route.to_sink()).unwrap();
                }
                let done = route.queue.next(Some(deadline + PATIENCE)).unwrap();
                let fault = done.unwrap_or_else(|| panic!("{state:?}: no error came")).status.unwrap_err();
                println!("{state:?} ended after {:.1?}, with a deadline of {deadline:?}", cut.elapsed());
                assert_eq!(fault.kind(), ErrorKind::TimedOut, "{state:?}: {fault}");
                assert!(cut.elapsed() > deadline / 8, "{state:?}: the link failed far ahead of its deadline");
                echo.assert_named_by(fault);
                while let Some(done) = route.queue.next(Some(Duration::ZERO)).unwrap() {
                    assert_eq!(done.status, Err(fault));
                }
                route
            })
        });
        waits.collect::<Vec<_>>().into_iter().map(|wait| wait.join().unwrap()).collect()
    });

    run(&there, "nft delete table inet cut");
    for ((_, host, echo), route) in links.iter().zip(routes) {
        echo.process.signal(Signal::CONT);
        // The far side may still believe in the old link.
        if is_rdm() { route } else { Route::open(host, echo) }.round_trip(LARGE);
    }
}

/// Brings a link to `state`, with an operation that only its failure can end.
fn prepare(state: State, host: &Host, echo: &Echo) -> Option<Route> {
    if state == State::Dialling {
        return None;
    }
    let route = Route::open(host, echo);
    route.round_trip(100);
    route.endpoint.recv(Vec::new().into(), &route.from(NEVER)).unwrap();
    if state == State::WindowShut {
        echo.process.stop();
        for _ in 0..LARGEST / LARGE {
            route.endpoint.write(vec![0; LARGE].into(), &route.at_window()).unwrap();
        }
    }
    Some(route)
}
