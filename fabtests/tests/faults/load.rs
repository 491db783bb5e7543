//! Floods, and crowds of clients.

use std::net::{Ipv4Addr, SocketAddr};
use std::time::{Duration, Instant};

use fabtest::Pattern;
use ferrofab::{RecvOptions, SendOptions, SharedBuffer};

use crate::host::{Host, PATIENCE, Service, is_rdm, parse_address, success};
use crate::peers::{self, Clients, argument};
use crate::process::{MIB, Process, descriptors, heap, mappings, peak_resident, resident};
use crate::scaled;

/// Every provider sends this eagerly while it has credit.
const MESSAGE: usize = 8000;
/// The tag of the sender's word that it has started, or been slowed. The flood's tags count up from 0.
const SIGNAL: u64 = u64::MAX;

/// How many messages are offered, and by how much memory may grow meanwhile. They are more than the receiver
/// admits and the sender's backlog holds together, so the sender must be refused.
fn flood_size() -> (u64, usize) {
    scaled((10_000_000_000 / MESSAGE as u64, 64 * MIB), (16_000, 12 * MIB), (5000, 12 * MIB))
}

fn assert_bounded(who: &str, before: usize) -> String {
    let growth = peak_resident().saturating_sub(before);
    let figure = format!("the {who} grew by {:.1} MiB", growth as f64 / MIB as f64);
    assert!(growth <= flood_size().1, "{figure}");
    figure
}

/// Every message is a slice of this, so the sender's own memory stays the same.
fn payloads() -> SharedBuffer {
    Pattern::new(1).bytes(2 * MESSAGE).into()
}

fn payload(payloads: &SharedBuffer, number: u64) -> SharedBuffer {
    let start = number as usize % MESSAGE;
    payloads.slice(start..start + MESSAGE)
}

/// Says that it has been slowed through a second endpoint, which the flood must not hold up.
pub fn flooder() {
    let (host, payloads, count) = (Host::open(&[]), payloads(), flood_size().0);
    let (endpoint, second, receiver) = (host.endpoint(), host.endpoint(), parse_address(&argument(0)));
    let to = SendOptions::to(host.dial(&endpoint, &receiver));
    endpoint.send(Vec::new().into(), &to.tag(SIGNAL)).unwrap();
    success(&host.queue);
    let (before, mut completed, mut slowed) = (resident(), 0, false);
    let mut reap = |time| {
        let mut done = Vec::new();
        completed += host.queue.wait(&mut done, 1024, Some(time)).unwrap() as u64;
        done.iter().for_each(|each| each.status.unwrap());
    };
    for number in 0..count {
        let since = Instant::now();
        while let Err(refused) = endpoint.send(payload(&payloads, number).into(), &to.tag(number)) {
            assert!(refused.fault.would_block(), "{refused}");
            reap(Duration::from_millis(1));
            if since.elapsed() > Duration::from_millis(700) && !std::mem::replace(&mut slowed, true) {
                let to = SendOptions::to(host.dial(&second, &receiver));
                second.send(Vec::new().into(), &to.tag(SIGNAL).data(number)).unwrap();
            }
        }
        if number % 256 == 0 {
            reap(Duration::ZERO);
        }
    }
    assert!(slowed, "the sender was never slowed");
    for _ in completed..=count {
        success(&host.queue);
    }
    println!("{}", assert_bounded("sender", before));
}

pub fn flood() {
    const WINDOW: u64 = 64;
    let lowered = [("unexpected_bytes", "1MiB"), ("unexpected_messages", scaled("", "8k", "2k"))];
    let mut service = Service::open(scaled(&[], &lowered, &lowered));
    let mut sender = Process::start(peers::command(&[], "flooder", &[]).arg(service.address.to_string()));
    let (payloads, count) = (payloads(), flood_size().0);
    let mut signal = || {
        service.receiver.recv(Vec::new().into(), &RecvOptions::new().tag(SIGNAL)).unwrap();
        service.serve(3 * PATIENCE).expect("the sender's word").data
    };
    signal();
    let before = resident();
    let slowed_after = signal().unwrap();

    let any = RecvOptions::new().tag(0).ignore(u64::MAX >> 1);
    for number in 0..WINDOW {
        service.receiver.recv(Vec::with_capacity(MESSAGE).into(), &any.context(number)).unwrap();
    }
    for posted in WINDOW..count + WINDOW {
        let done = service.serve(PATIENCE).expect("the rest of the flood");
        assert_eq!((done.status, done.tag), (Ok(()), done.context));
        assert!(done.bytes() == &*payload(&payloads, done.tag), "the bytes of message {}", done.tag);
        if posted < count {
            service.receiver.recv(done.memory, &any.context(posted)).unwrap();
        }
    }
    service.serve_until("the sender to end", |_| sender.has_finished());
    let megabytes = count * MESSAGE as u64 / 1_000_000;
    let growth = format!("{}, and {}", sender.line(), assert_bounded("receiver", before));
    println!("{megabytes} MB, slowed after {slowed_after} messages: {growth}");
}

/// Serves clients, and waits until nothing is left of them.
fn serve_all(service: &mut Service, waves: usize, width: usize) {
    Clients::start(service, &[], waves, width).serve(service);
    service.serve_until("every link to close", |service| {
        service.host.count("links_open") == 0 && service.endpoints.len() == usize::from(is_rdm())
    });
}

pub fn churn() {
    const WIDTH: usize = 4;
    let count = scaled(10_000, 400, 24);
    let mut service = Service::open(&[]);
    // A larger crowd than will follow takes every table and cache to its full size.
    serve_all(&mut service, 2, 2 * WIDTH);
    let measure = || [descriptors(), mappings(), heap(), resident()].map(|each| each as i64);
    let before = measure();
    serve_all(&mut service, count / WIDTH, WIDTH);
    let after = measure();
    let [descriptors, mappings, heap, resident] = std::array::from_fn(|index| after[index] - before[index]);
    let figure = format!(
        "after {count} clients: descriptors {descriptors:+}, mappings {mappings:+}, heap {heap:+} B, resident {resident:+} B"
    );
    assert!(descriptors == 0 && mappings <= 2 && heap <= 32 << 10 && resident <= 4 << 20, "{figure}");
    println!("{figure}");
}

pub fn crowd() {
    let count = scaled(500, 200, 24);
    let mut service = Service::open(&[]);
    serve_all(&mut service, 1, 1);
    let (before, start) = (descriptors(), Instant::now());
    serve_all(&mut service, 1, count);
    assert_eq!(descriptors(), before);
    println!("{count} clients at once were served in {:.1?}", start.elapsed());
}

/// An address takes at most 64 B of heap, and each end of an idle link 2,304 B.
pub fn peer_cost() {
    const COUNT: usize = 1000;
    let (hub, others) = (Host::open(&[]), Host::open(&[]));
    let (endpoint, before) = (hub.endpoint(), heap());
    for count in 1..=100 * COUNT {
        let address = SocketAddr::from((Ipv4Addr::from(0x7f00_0000 + count as u32), 1));
        hub.peers.insert(&address.into()).unwrap();
        // Below that count, what the allocator keeps of the outgrown tables would count too. An endpoint adds a
        // route of at most 5 bytes for each address below the last that it uses.
        if count >= 4 * COUNT && count % 7 == 0 {
            assert!(heap() - before <= (64 - 5) * count, "{count} addresses take {} B", heap() - before);
        }
    }

    // Both ends of each link are in this process.
    let peer = others.peers.insert(&endpoint.address().unwrap()).unwrap();
    let (spokes, mut before) = (Vec::from_iter((0..=COUNT).map(|_| others.endpoint())), None);
    for spoke in &spokes {
        endpoint.recv(Vec::with_capacity(20_000).into(), &RecvOptions::new()).unwrap();
        spoke.send(vec![0; 20_000].into(), &SendOptions::to(peer)).unwrap();
        let (start, mut done) = (Instant::now(), Vec::new());
        while done.len() < 2 {
            assert!(start.elapsed() < PATIENCE);
            [&hub, &others].iter().for_each(|host| _ = host.queue.read(&mut done, 1));
        }
        assert!(done.drain(..).all(|done| done.status.is_ok()));
        before.get_or_insert_with(heap);
    }
    let each = (heap() - before.unwrap()) / COUNT;
    assert!(hub.count("links_open") == COUNT as u64 + 1 && each <= 2 * 2304, "{each} B");
    println!("both ends of an idle link take {each} B");
}
