//! Hosts whose first interface is not the way to each other.

use std::time::{Duration, Instant};

use ferrofab::{Address, Hints, Peek, RecvOptions, SendOptions};

use crate::host::{Host, PATIENCE, SOURCE, is_rdm, success};
use crate::local::confine::is_isolated;
use crate::network::{run, wait_until_up};
use crate::peers::{self, Echo, LARGE, Route, argument};
use crate::process::{self, Process};

/// Makes an interface that is up, whose other end leads nowhere.
pub fn add_dead_end(name: &str, index: u32, address: &str) {
    run(
        &[],
        &format!("ip link add {name} index {index} type veth peer name end{index} index {}", index + 100),
    );
    for each in [name, &format!("end{index}")] {
        run(&[], &format!("ip link set {each} addrgenmode none"));
        run(&[], &format!("ip link set {each} up"));
    }
    let flag = if address.contains(':') { "nodad" } else { "" };
    run(&[], &format!("ip address add {address} dev {name} {flag}"));
    wait_until_up(&[], name);
}

pub fn bridge_made_first() {
    if !is_isolated() {
        return;
    }
    // All are set aside for documentation, and exist only inside the namespace.
    add_dead_end("docker0", 10, "192.0.2.1/25");
    add_dead_end("br-0123456789ab", 11, "192.0.2.129/25");
    add_dead_end("storage", 12, "203.0.113.1/24");
    add_dead_end("uplink", 13, "198.51.100.1/24");
    add_dead_end("six", 14, "2001:db8::1/64");
    let best = || ferrofab::discover(&Hints::new()).unwrap().remove(0).device;
    assert_eq!(best(), "storage");
    for (route, device) in [
        ("-6 route add default dev six", "six"),
        ("route add default via 198.51.100.254 metric 100", "uplink"),
        ("route add default via 203.0.113.254 metric 200", "uplink"),
        ("route add default via 192.0.2.2 metric 50", "docker0"),
    ] {
        run(&[], &format!("ip {route}"));
        assert_eq!(best(), device, "after {route}");
    }
}

/// Sends a message to the address in its argument, and tells its own.
pub fn greeter() {
    let host = Host::open(&[]);
    let endpoint = host.endpoint();
    let to = Address::from_bytes(&serde_json::from_str::<Vec<u8>>(&argument(0)).unwrap()).unwrap();
    endpoint.send(vec![7].into(), &SendOptions::to(host.dial(&endpoint, &to))).unwrap();
    success(&host.queue);
    println!("{}", endpoint.address().unwrap().socket().unwrap().port());
    host.queue.next(None).unwrap();
}

/// The cable has index 20 here and 21 there, and here 21 is another interface.
pub fn link_local_only() {
    if !is_isolated() {
        return;
    }
    let mut far = Process::start(&mut process::command(&["unshare", "--net"], "far_host"));
    far.line();
    let there = ["nsenter", &format!("--net=/proc/{}/ns/net", far.id())];
    run(&[], &format!("ip link add cable index 20 type veth peer name cable index 21 netns {}", far.id()));
    for (wrapper, address) in [(&[][..], "fe80::1"), (&there, "fe80::2")] {
        run(wrapper, "ip link set cable addrgenmode none");
        run(wrapper, &format!("ip address add {address}/64 dev cable nodad"));
        run(wrapper, "ip link set cable up");
    }
    wait_until_up(&[], "cable");
    wait_until_up(&there, "cable");
    add_dead_end("other", 21, "fe80::3/64");
    // SAFETY: the process has one thread.
    unsafe { std::env::set_var(SOURCE, "") };

    let host = Host::open(&[]);
    let echo = Echo::from(peers::command(&there, "echo", &[]).arg(LARGE.to_string()));
    assert!(echo.address.to_string().starts_with("[fe80::2%21]:"), "{}", echo.address);
    Route::open(&host, &echo).round_trip(LARGE);
    let routed = ferrofab::discover(&Hints::new().destination("[fe80::2%99]:1")).unwrap();
    assert_eq!(routed[0].device, "cable");

    // A peer that dials is known by the address that this host would write for it.
    if is_rdm() {
        let endpoint = host.endpoint();
        let own = serde_json::json!(endpoint.address().unwrap().to_bytes()).to_string();
        let mut greeter = Process::start(peers::command(&there, "greeter", &[]).arg(own));
        let start = Instant::now();
        while endpoint.peek(&RecvOptions::new(), Peek::Look).unwrap().is_none() {
            assert!(start.elapsed() < PATIENCE, "no greeting came");
            host.sleep(Duration::from_millis(10));
        }
        let peer = host.peers.resolve(&format!("[fe80::2%20]:{}", greeter.line())).unwrap();
        endpoint.recv(Vec::with_capacity(1).into(), &RecvOptions::new().peer(peer)).unwrap();
        assert_eq!(success(&host.queue).bytes(), [7]);
    }
}
