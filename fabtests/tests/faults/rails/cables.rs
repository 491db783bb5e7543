//! What several cables carry, and what is left when one fails.

use std::time::{Duration, Instant};

use super::{CABLES, Far, figure, transfer};
use crate::host::{Host, PATIENCE};
use crate::network::run;
use crate::peers::{LARGE, Route};
use crate::scaled;

const BOTH: (&str, &str) = ("rails", "Cable0, cable1");

fn sent(host: &Host) -> [u64; 2] {
    ["rail0_bytes_sent", "rail1_bytes_sent"].map(|name| host.count(name))
}

#[track_caller]
fn until(route: &Route, what: &str, mut done: impl FnMut() -> bool) {
    let start = Instant::now();
    while !done() {
        assert!(start.elapsed() < PATIENCE, "{what}");
        route.round_trip(100);
    }
}

pub fn share_the_load() {
    let Some(far) = Far::lay() else { return };
    let blocks = scaled(48, 6, 6);
    far.shape([200, 100]);
    let (host, _echo, route) = far.pair(&[BOTH]);
    until(&route, "the rails do not connect", || {
        host.count("rail0_connections") + host.count("rail1_connections") == 2
    });
    route.round_trip(100);
    let before = sent(&host);
    (0..100).for_each(|_| route.round_trip(100));
    assert!(sent(&host)[0] > before[0] && sent(&host)[1] == before[1], "short messages left the first rail");

    let (rate, _) = transfer(&route, blocks, |_| ());
    let [fast, slow] = sent(&host);
    assert!(
        fast.min(slow) > fast.max(slow) / 8,
        "cables of 200 and 100 Mbit/s carried {fast} and {slow} bytes"
    );
    figure(rate >= 255.0, format!("cables of 200 and 100 Mbit/s carry {rate:.0}"));
    let start = Instant::now();
    (0..blocks / 2).for_each(|_| route.round_trip(LARGE));
    let rate = (8 * blocks * LARGE as u64) as f64 / start.elapsed().as_secs_f64() / 1e6;
    figure(rate >= 255.0, format!("and {rate:.0} with one message of 2 MiB at a time"));
    assert!(host.count("rail1_bytes_received") > 0);

    far.shape([200, 200]);
    let (two, _) = transfer(&route, blocks, |_| ());
    let (_host, _echo, alone) = far.pair(&[]);
    let (one, _) = transfer(&alone, blocks / 2, |_| ());
    figure(two >= 1.8 * one, format!("two of 200 Mbit/s carry {two:.0}, and one without rails {one:.0}"));
}

pub fn fail_over() {
    let Some(far) = Far::lay() else { return };
    far.shape([200, 200]);
    let (host, _echo, route) = far.pair(&[BOTH, ("resume_timeout", "10s")]);
    // The first cable has the endpoints' own addresses.
    let [(first, _), (second, _)] = CABLES;
    let drop_all = format!(
        "nft add table netdev cut; add chain netdev cut in {{ type filter hook ingress device {second} priority 0; policy drop; }}"
    );
    let faults = [
        ("set down", 0, format!("ip link set {first} down"), format!("ip link set {first} up")),
        ("silent", 1, drop_all, "nft delete table netdev cut".into()),
    ];
    for (name, rail, cut, mend) in faults {
        let (_, wait) = transfer(&route, 6, |number| _ = (number == 2).then(|| run(&far.there(), &cut)));
        figure(
            wait < Duration::from_secs(2),
            format!("with a cable {name}, the longest block takes {wait:.1?}"),
        );
        assert!(host.count("bytes_resent") > 0);
        let before = sent(&host)[rail];
        route.round_trip(LARGE);
        assert_eq!(sent(&host)[rail], before, "a cable that is {name} was given more");
        run(&far.there(), &mend);
        let start = Instant::now();
        while sent(&host)[rail] < before + LARGE as u64 / 4 {
            assert!(start.elapsed() < PATIENCE, "a cable that was {name} is not used again");
            route.round_trip(LARGE);
        }
        println!("it is in use again after {:.1?}", start.elapsed());
    }
    assert_eq!((host.count("links_established"), host.count("links_lost")), (1, 0));
}

pub fn flows_add_up() {
    let Some(far) = Far::lay() else { return };
    let (host, _echo, route) = far.pair(&[("tcp_connections", "4")]);
    until(&route, "the connections are not made", || host.count("rail0_connections") == 4);
    // Each flow gets a class of its own, by its port.
    let sockets = run(&[], "ss -Htn state established");
    let ports =
        sockets.lines().map(|line| line.split_whitespace().nth(2).unwrap().rsplit(':').next().unwrap());
    run(&[], "tc qdisc add dev cable0 root handle 1: htb");
    for (class, port) in (1..).zip(ports) {
        run(
            &[],
            &format!("tc class add dev cable0 parent 1: classid 1:{class} htb rate 50mbit quantum 1500"),
        );
        run(&[], "nft add table ip flows; add chain ip flows out { type filter hook output priority 0; }");
        run(&[], &format!("nft add rule ip flows out tcp sport {port} meta priority set 1:{class}"));
    }
    let (rate, _) = transfer(&route, scaled(32, 4, 4), |_| ());
    let classes = run(&[], "tc -s class show dev cable0");
    let carried =
        classes.split("Sent ").skip(1).map(|rest| rest.split(' ').next().unwrap().parse::<usize>().unwrap());
    // The first connection is a fifth, until the others have been heard from.
    assert!(carried.filter(|bytes| *bytes > LARGE / 4).count() >= 4, "{classes}");
    figure((170.0..=210.0).contains(&rate), format!("four flows of at most 50 Mbit/s carry {rate:.0}"));
}
