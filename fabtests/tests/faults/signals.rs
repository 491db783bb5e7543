//! Peers that are killed or stopped.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use ferrofab::{
    Atomic, AtomicOp, Completion, CompletionLevel, EndpointConfig, Fault, Memory, Peek, RecvOptions, Refused,
};
use rustix::process::Signal;

use crate::host::{Host, PATIENCE, is_rdm, next, success};
use crate::peers::{Echo, LARGE, LARGEST, NEVER, REPLY, Route};

/// What is under way when the peer is killed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Step {
    Handshake,
    Eager,
    Rendezvous,
    /// The peer has offered a large message, which is being fetched.
    Pull,
    Write,
    Read,
    Atomic,
}

impl Step {
    fn size(self) -> usize {
        if matches!(self, Self::Handshake | Self::Eager | Self::Atomic) { 1000 } else { LARGE }
    }

    fn post(self, route: &Route, context: u64) -> Result<(), Refused> {
        let (memory, at) = (Memory::from(vec![0; self.size()]), route.at_window().context(context));
        match self {
            Self::Write => route.endpoint.write(memory, &at),
            Self::Read => route.endpoint.read(memory, LARGE, &at),
            Self::Atomic => route.endpoint.fetch_atomic(&Atomic::new(AtomicOp::Sum, &[1_u64]), memory, &at),
            _ => route.endpoint.send(memory, &route.to_sink().context(context)),
        }
    }
}

/// Keeps operations of one kind in flight, until the first fails.
struct Stream<'a> {
    route: &'a Route,
    step: Step,
    outstanding: BTreeSet<u64>,
    contexts: std::ops::RangeFrom<u64>,
    faults: Vec<Fault>,
}

impl Stream<'_> {
    fn post(&mut self) {
        let context = self.contexts.next().unwrap();
        match self.step.post(self.route, context) {
            Ok(()) => _ = self.outstanding.insert(context),
            Err(refused) => self.faults.push(refused.fault),
        }
    }

    fn receive(&mut self, tag: u64) {
        self.route.endpoint.recv(Vec::with_capacity(self.step.size()).into(), &self.route.from(tag)).unwrap();
        self.outstanding.insert(tag);
    }

    fn take(&mut self, done: Completion) {
        assert!(self.outstanding.remove(&done.context), "a completion too many: {done:?}");
        assert_eq!(done.memory.capacity(), self.step.size(), "the buffer of {done:?}");
        self.faults.extend(done.status.err());
        if self.faults.is_empty() {
            self.post();
        }
    }
}

/// Returns how long after the kill the last operation ended.
fn kill_during(step: Step, frozen: bool, route: impl Fn(&Echo) -> Route) -> Duration {
    let victim = Echo::start(&[]);
    if step == Step::Handshake {
        victim.process.stop();
    }
    let route = route(&victim);
    if step != Step::Handshake {
        route.round_trip(100);
        if step == Step::Pull {
            route.ask(LARGE, REPLY);
            success(&route.queue);
            let start = Instant::now();
            while route.endpoint.peek(&route.from(REPLY), Peek::Look).unwrap().is_none() {
                assert!(start.elapsed() < PATIENCE, "no offer came");
                std::thread::sleep(Duration::from_millis(1));
            }
        }
        if frozen {
            victim.process.stop();
        }
    }
    let (outstanding, faults) = Default::default();
    let mut stream = Stream { route: &route, step, outstanding, contexts: 100.., faults };
    // Only the peer's death can end these. On a shared context, a MSG endpoint's receives are anybody's.
    let unmatched = route.to_sink().tag(NEVER).level(CompletionLevel::Matched).context(0);
    route.endpoint.send(vec![0; step.size()].into(), &unmatched).unwrap();
    stream.outstanding.insert(0);
    if is_rdm() {
        stream.receive(NEVER);
    }
    if step == Step::Pull {
        stream.receive(REPLY);
    }
    (0..4).for_each(|_| stream.post());
    let end = Instant::now() + Duration::from_millis(30);
    while let Some(left) = end.checked_duration_since(Instant::now()) {
        route.queue.next(Some(left)).unwrap().into_iter().for_each(|done| stream.take(done));
    }
    assert_eq!(stream.faults, [], "before the kill");

    victim.process.signal(Signal::KILL);
    let killed = Instant::now();
    while !stream.outstanding.is_empty() {
        stream.take(next(&route.queue));
        assert!(killed.elapsed() < PATIENCE, "operations on a dead peer go on succeeding");
    }
    let noticed = killed.elapsed();
    stream.faults.iter().for_each(|fault| victim.assert_named_by(*fault));
    assert!(!stream.faults.is_empty(), "a send that nothing matches succeeded");
    // What is posted from now on fails too, at once or in its completion.
    let later =
        step.post(&route, 0).map_err(|refused| refused.fault).and_then(|()| next(&route.queue).status);
    victim.assert_named_by(later.unwrap_err());
    assert!(route.queue.next(Some(Duration::ZERO)).unwrap().is_none());
    noticed
}

pub fn killed() {
    use Step::{Atomic, Eager, Handshake, Pull, Read, Rendezvous, Write};
    const BYSTANDERS: u64 = 5;
    let (host, bystander) = (Host::open(&[]), Echo::start(&[]));
    // There is so little depth that any which a failure kept would soon be missed.
    let transmit = host.domain.shared_transmit_context(12).unwrap();
    let receive = host.domain.shared_receive_context(&host.queue).unwrap();
    let share = |config: EndpointConfig| config.shared_transmit(&transmit).shared_receive(&receive);
    let other = Route::open_with(&host, &bystander, share);
    other.round_trip(100);

    // A frozen peer dies at a known step, and a running one at any point of a transfer.
    let frozen = [Handshake, Eager, Rendezvous, Pull, Write, Read, Atomic].map(|step| (step, true));
    let running = [Eager, Rendezvous, Write, Read, Atomic].map(|step| (step, false));
    let mut slowest = (Duration::ZERO, Handshake);
    for (step, frozen) in [&frozen[..], &running].concat().repeat(crate::scaled(20, 1, 1)) {
        eprintln!("killing at {step:?}, frozen: {frozen}");
        receive.recv(Vec::with_capacity(100).into(), &RecvOptions::new().tag(BYSTANDERS)).unwrap();
        let noticed = kill_during(step, frozen, |victim| {
            Route::open_with(&host, victim, |_| share(host.config(&host.queue)))
        });
        slowest = if noticed > slowest.0 { (noticed, step) } else { slowest };
        other.expect_reply(&other.ask(100, BYSTANDERS));
    }
    assert_eq!(host.count("links_open"), 1);
    println!("every operation ended within {:.1?} of the kill ({:?})", slowest.0, slowest.1);
}

pub fn stopped() {
    // The kernel's keepalive counts in seconds, and takes two at least.
    let (deadline, pause) = crate::scaled(("30s", 70), ("2s", 5), ("3s", 7));
    let settings = [("connect_timeout", deadline), ("peer_timeout", deadline)];
    let (host, echo) = (Host::open(&settings), Echo::start(&settings));
    let [idle, loaded] = [(); 2].map(|()| Route::open(&host, &echo));
    idle.round_trip(100);
    loaded.round_trip(100);

    echo.process.stop();
    let fresh = Route::open(&host, &echo);
    for route in [&idle, &fresh] {
        route.endpoint.recv(Vec::with_capacity(100).into(), &route.from(REPLY)).unwrap();
    }
    let first_words = fresh.ask(100, REPLY);
    let writes = LARGEST / LARGE;
    for _ in 0..writes {
        Step::Write.post(&loaded, 0).unwrap();
    }
    Step::Rendezvous.post(&loaded, 0).unwrap();
    let early = idle.queue.next(Some(Duration::from_secs(pause))).unwrap();
    assert!(early.is_none(), "while the peer was stopped: {early:?}");

    echo.process.signal(Signal::CONT);
    fresh.expect_reply(&first_words);
    idle.expect_reply(&idle.ask(100, REPLY));
    for _ in 0..=writes {
        success(&loaded.queue);
    }
    assert_eq!(host.count("links_lost"), 0);
}
