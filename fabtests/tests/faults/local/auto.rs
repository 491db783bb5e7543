//! One endpoint with peers on two paths.

use std::env;

use ferrofab::{
    Access, Atomic, AtomicOp, Hints, RecvOptions, RmaOptions, SendOptions, WindowConfig, WindowDescriptor,
};

use super::confine::is_isolated;
use crate::host::{Host, LOOPBACK, PATIENCE, PROVIDER, SOURCE, Service, is_rdm, parse_address, success};
use crate::network::{FAR, NEAR, run};
use crate::peers::{self, argument};
use crate::process::{self, Process};

/// The window is a counter, and then a part of this length for each visitor.
const PART: usize = 300_000;
/// How often each visitor adds to the counter.
const DRAWS: u64 = 50;

pub fn is_first() {
    // SAFETY: the process has one thread.
    unsafe { env::remove_var(PROVIDER) };
    for hints in [Hints::new(), Hints::new().source(LOOPBACK)] {
        assert_eq!(ferrofab::discover(&hints).unwrap()[0].provider, "auto");
    }
}

fn part(number: usize) -> (usize, Vec<u8>) {
    (8 + number * PART, fabtest::Pattern::new(number as u64).bytes(PART))
}

/// What a visitor sends at the end: its address on RDM, its path, and the counts that it drew.
type Report = (Option<String>, String, Vec<u64>);

/// Its arguments are its number, an address and a window.
pub fn visitor() {
    let (number, host) = (argument(0).parse().unwrap(), Host::open(&[]));
    let window =
        WindowDescriptor::from_bytes(&serde_json::from_str::<Vec<u8>>(&argument(2)).unwrap()).unwrap();
    let endpoint = host.endpoint();
    let peer = host.dial(&endpoint, &parse_address(&argument(1)));
    let (at, (offset, bytes)) = (|offset| RmaOptions::at(&window, offset as u64).peer(peer), part(number));
    endpoint.write(bytes.clone().into(), &at(offset)).unwrap();
    success(&host.queue);
    endpoint.read(Vec::with_capacity(PART).into(), PART, &at(offset)).unwrap();
    assert!(success(&host.queue).bytes() == bytes);
    let draw = |_| {
        let one = Atomic::new(AtomicOp::Sum, &[1_u64]);
        endpoint.fetch_atomic(&one, Vec::with_capacity(8).into(), &at(0)).unwrap();
        u64::from_ne_bytes(success(&host.queue).bytes().try_into().unwrap())
    };
    let address = is_rdm().then(|| endpoint.address().unwrap().to_string());
    let report: Report = (address, endpoint.path(peer).unwrap().into(), (0..DRAWS).map(draw).collect());
    let to = SendOptions::to(peer).data(number as u64);
    endpoint.send(serde_json::to_vec(&report).unwrap().into(), &to).unwrap();
    loop {
        host.queue.next(None).unwrap();
    }
}

/// The far visitor is in a container: it shares the kernel and the user, but not the network namespace.
pub fn mixes_paths() {
    if !is_isolated() {
        return;
    }
    let mut far = Process::start(&mut process::command(&["unshare", "--net"], "far_host"));
    far.line();
    let there = ["nsenter", &format!("--net=/proc/{}/ns/net", far.id())];
    run(&[], &format!("ip link add cable type veth peer name cable netns {}", far.id()));
    let sides = [(&[][..], NEAR, "shm"), (&there, FAR, "tcp")];
    for (wrapper, address, _) in sides {
        run(wrapper, &format!("ip address add {address}/24 dev cable"));
        run(wrapper, "ip link set cable up");
    }
    let is_up = |wrapper| run(wrapper, "ip link show cable").contains("state UP");
    super::wait_until("the cable", || sides.iter().all(|side| is_up(side.0)));
    // SAFETY: the process has one thread.
    unsafe { env::set_var(SOURCE, NEAR) };

    let mut service = Service::open(&[]);
    let rights = WindowConfig::new(Access::READ | Access::WRITE | Access::ATOMIC);
    let window = service.host.domain.window(vec![0; 8 + 2 * PART].into(), &rights).unwrap();
    let arguments =
        [service.address.to_string(), serde_json::json!(window.descriptor().to_bytes()).to_string()];
    let _visitors = [0, 1].map(|number| {
        let (wrapper, address, _) = sides[number];
        service.receiver.recv(Vec::with_capacity(4096).into(), &RecvOptions::new()).unwrap();
        let mut command = peers::command(wrapper, "visitor", &[]);
        Process::start(command.env(SOURCE, address).arg(number.to_string()).args(&arguments))
    });

    let mut counts = Vec::new();
    for _ in sides {
        let done = service.serve(PATIENCE).expect("a report");
        let number = done.data.unwrap() as usize;
        let (address, their_path, drawn): Report = serde_json::from_slice(done.bytes()).unwrap();
        let peer = address.map(|address| service.host.peers.insert(&parse_address(&address)).unwrap());
        let our_path = service.endpoints[&done.endpoint].path(peer).unwrap();
        assert_eq!([our_path, &their_path], [sides[number].2; 2]);
        let ((offset, bytes), mut found) = (part(number), vec![0; PART]);
        window.read(offset, &mut found).unwrap();
        assert!(found == bytes, "the part of visitor {number}");
        counts.extend(drawn);
    }
    counts.sort_unstable();
    assert_eq!(counts, Vec::from_iter(0..2 * DRAWS));
}
