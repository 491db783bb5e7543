//! What idle peers, and auto's second transport, add to the latency of shm between two pinned processes.
//!
//! The variants take turns in short rounds, and each is compared with plain shm in the same round. So the
//! ratios hold on a virtual machine whose cores keep moving nearer and further apart.

use std::io::{self, BufRead, BufReader, Write};
use std::net::SocketAddr;
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{env, thread};

use ferrofab::{
    AddressVector, CompletionQueue, Domain, Endpoint, EndpointConfig, Hints, Memory, RecvOptions, SendOptions,
};
use rustix::process::{self, Resource, Rlimit, Signal};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

/// A name, the provider, and the provider and number of the idle peers that each side has.
const VARIANTS: [(&str, &str, &str, usize); 5] = [
    ("shm", "shm", "shm", 0),
    ("shm again (the noise)", "shm", "shm", 0),
    ("shm, 500 idle peers", "shm", "shm", 500),
    ("auto", "auto", "shm", 0),
    ("auto, an idle tcp peer", "auto", "tcp", 1),
];
const ROUNDS: usize = 400;
/// The round trips of one turn: untimed, and then timed.
const TRIPS: (u32, u32) = (300, 2000);
const SIZE: usize = 8;
/// Set in the process that answers.
const ANSWERER: &str = "BYSTANDERS_ANSWERER";

struct Host {
    domain: Arc<dyn Domain>,
    peers: Arc<dyn AddressVector>,
    queue: Arc<dyn CompletionQueue>,
}

impl Host {
    fn open(provider: &str) -> Result<Self> {
        let domain = ferrofab::open(&Hints::new().provider(provider).source("127.0.0.1"))?.domain()?;
        Ok(Self { peers: domain.address_vector()?, queue: domain.completion_queue()?, domain })
    }

    fn endpoint(&self) -> Result<Arc<dyn Endpoint>> {
        Ok(self.domain.endpoint(&EndpointConfig::rdm(&self.peers, &self.queue))?)
    }

    /// Connects `count` endpoints of another domain to `endpoint`.
    fn gather(
        &self,
        endpoint: &dyn Endpoint,
        provider: &str,
        count: usize,
    ) -> Result<Vec<Arc<dyn Endpoint>>> {
        let (other, mut done) = (Self::open(provider)?, Vec::new());
        let peer = other.peers.insert(&endpoint.address()?)?;
        let one = |_| {
            let idler = other.endpoint()?;
            endpoint.recv(Memory::empty(), &RecvOptions::new())?;
            idler.send(Memory::empty(), &SendOptions::to(peer))?;
            while done.len() < 2 {
                self.queue.read(&mut done, 1);
                other.queue.read(&mut done, 1);
            }
            done.drain(..).try_for_each(|each| each.status)?;
            assert_eq!(idler.path(Some(peer)), Some(provider));
            Ok(idler)
        };
        (0..count).map(one).collect()
    }
}

struct Side {
    endpoint: Arc<dyn Endpoint>,
    host: Host,
    to: SendOptions,
    _idlers: Vec<Arc<dyn Endpoint>>,
}

impl Side {
    fn trips(&self, count: u32, answers: bool) -> Result {
        let (mut done, mut memory) = (Vec::with_capacity(1), Memory::from(vec![0; SIZE]));
        let send = || loop {
            match self.endpoint.inject(&[1; SIZE], &self.to) {
                Err(fault) if fault.would_block() => self.host.domain.progress(),
                outcome => return outcome,
            }
        };
        for _ in 0..count {
            if !answers {
                send()?;
            }
            self.endpoint.recv(memory, &RecvOptions::new())?;
            while self.host.queue.read(&mut done, 1) == 0 {}
            if answers {
                send()?;
            }
            let received = done.swap_remove(0);
            received.status?;
            memory = received.memory;
        }
        Ok(())
    }
}

/// Takes the first or the second of the cores that this process may use.
fn pin(index: usize) -> Result {
    let (allowed, mut one) = (sched_getaffinity(None)?, CpuSet::new());
    one.set(
        (0..CpuSet::MAX_CPU).filter(|core| allowed.is_set(*core)).nth(index).ok_or("it needs two cores")?,
    );
    Ok(sched_setaffinity(None, &one)?)
}

/// Returns each variant's one-way latency in each round, in nanoseconds.
fn measure(answers: bool, mut input: impl BufRead, mut output: impl Write) -> Result<Vec<Vec<f64>>> {
    pin(answers.into())?;
    let mut sides = Vec::new();
    for (_, provider, idle_provider, count) in VARIANTS {
        let (host, mut theirs) = (Host::open(provider)?, String::new());
        let endpoint = host.endpoint()?;
        let idlers = host.gather(&*endpoint, idle_provider, count)?;
        writeln!(output, "{}", endpoint.address()?)?;
        input.read_line(&mut theirs)?;
        let peer = host.peers.insert(&theirs.trim().parse::<SocketAddr>()?.into())?;
        let side = Side { endpoint, host, to: SendOptions::to(peer), _idlers: idlers };
        side.trips(1, answers)?;
        assert_eq!(side.endpoint.path(Some(peer)), Some("shm"));
        assert_eq!(side.host.domain.statistics().get("links_open"), Some(count as u64 + 1));
        sides.push(side);
    }
    // The bystanders have been idle for a while when the timing starts.
    for _ in 0..10 {
        thread::sleep(Duration::from_millis(10));
        sides.iter().for_each(|side| side.host.domain.progress());
    }
    let mut times = vec![Vec::new(); sides.len()];
    for round in 0..ROUNDS {
        for index in (round..round + sides.len()).map(|turn| turn % sides.len()) {
            sides[index].trips(TRIPS.0, answers)?;
            let start = Instant::now();
            sides[index].trips(TRIPS.1, answers)?;
            times[index].push(start.elapsed().as_nanos() as f64 / f64::from(2 * TRIPS.1));
        }
    }
    Ok(times)
}

/// The median, and the quartiles.
fn summary(values: impl Iterator<Item = f64>, digits: usize) -> String {
    let mut values: Vec<_> = values.collect();
    values.sort_by(f64::total_cmp);
    let [low, median, high] = [1, 2, 3].map(|quarter| values[values.len() * quarter / 4]);
    format!("{median:.digits$} ({low:.digits$} to {high:.digits$})")
}

fn main() -> Result {
    let descriptors = process::getrlimit(Resource::Nofile);
    process::setrlimit(Resource::Nofile, Rlimit { current: descriptors.maximum, ..descriptors })?;
    if env::var_os(ANSWERER).is_some() {
        process::set_parent_process_death_signal(Some(Signal::KILL))?;
        return measure(true, io::stdin().lock(), io::stdout()).map(drop);
    }
    // `cargo test --all-targets` runs benchmarks too, without this argument.
    if env::args().all(|argument| argument != "--bench") {
        return Ok(());
    }
    let mut command = Command::new(env::current_exe()?);
    let mut answerer = command.env(ANSWERER, "1").stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
    let (input, output) = answerer.stdout.take().zip(answerer.stdin.take()).ok_or("no pipes")?;
    let times = measure(false, BufReader::new(input), output)?;
    assert!(answerer.wait()?.success());

    println!("{SIZE} B one way, as the median (and quartiles) of {ROUNDS} rounds");
    println!("{:24}{:22}against shm in the same round", "", "ns");
    for ((name, ..), own) in VARIANTS.iter().zip(&times) {
        let ratios = own.iter().zip(&times[0]).map(|(own, plain)| own / plain);
        println!("{name:24}{:22}{}", summary(own.iter().copied(), 0), summary(ratios, 2));
    }
    Ok(())
}
