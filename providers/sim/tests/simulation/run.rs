//! One seed's run: rounds of random steps, each followed by a calm in which everything must end.

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hasher};
use std::mem::ManuallyDrop;
use std::time::Duration;

use fastrand::Rng;
use ferrofab_core::{Completion, Hints, Peek, Statistics};
use ferrofab_sim::{Conditions, Host, Network};

use crate::cables::Cables;
use crate::ledger::{LONGEST, Ledger, Place, Wanted};
use crate::program::{Exposed, Program};

/// The timeout for a dial and for a silent peer.
pub const TIMEOUT: Duration = Duration::from_secs(30);

/// Changes completions before they are checked, to test the checker.
pub type Tamper = fn(&mut Vec<Completion>);

#[derive(Debug)]
pub struct Limits {
    pub longest: usize,
    pub eager: usize,
    pub budget_messages: usize,
    pub budget_bytes: usize,
    pub credit_messages: usize,
    pub credit_bytes: usize,
    pub cancel_timeout: Duration,
}

pub struct Summary {
    /// Covers each completion and when it was read.
    pub digest: u64,
    pub counts: Statistics,
}

pub struct Run {
    pub rng: Rng,
    pub verbose: bool,
    pub tamper: Tamper,
    pub network: Network,
    pub max_delay: Duration,
    pub devices: bool,
    /// Whether the posts of this round have timeouts.
    pub impatient: bool,
    pub hints: Hints,
    pub limits: Limits,
    pub hosts: Vec<Host>,
    pub programs: Vec<Option<Program>>,
    /// Of the RDM endpoints.
    pub places: Vec<Place>,
    pub windows: Vec<Exposed>,
    /// Counts receive contexts, to name them.
    pub contexts: usize,
    /// When each began.
    pub partitions: BTreeMap<[usize; 2], Duration>,
    /// Runs with an odd seed have them.
    pub cables: Option<Cables>,
    pub ledger: Ledger,
    pub digest: DefaultHasher,
    pub counts: Statistics,
}

impl Run {
    fn new(seed: u64, verbose: bool, tamper: Tamper) -> Self {
        let mut rng = Rng::with_seed(seed);
        let mut pick = |choices: &[usize]| choices[rng.usize(..choices.len())];
        let mut conditions = Conditions::default();
        conditions.max_delay = Duration::from_micros(pick(&[1, 50, 2000]) as u64);
        conditions.queue = pick(&[64, 300, 4096, 1 << 16]);
        conditions.hold_back = pick(&[0, 100, 1 << 14]);
        let devices = pick(&[0, 1]) == 1;
        if devices {
            // SAFETY: one thread drives the network, and only windows' descriptors are used.
            conditions = unsafe { conditions.with_devices() };
        }
        conditions.stumbles = pick(&[0, 1]) == 1;
        let longest = LONGEST.min(conditions.queue * 12);
        let limits = Limits {
            longest,
            eager: pick(&[0, 50, 500, longest]).min(longest - 1),
            budget_messages: pick(&[1, 4, 16, 1000]),
            budget_bytes: pick(&[1, 500, 8000, 1 << 20]),
            credit_messages: pick(&[1, 2, 8, 256]),
            credit_bytes: pick(&[0, 100, 2000, 1 << 16]),
            cancel_timeout: conditions.max_delay * pick(&[0, 1, 10, 1000]) as u32,
        };
        let settings = [
            ("eager_limit", limits.eager),
            ("chunk_size", pick(&[64, 1000, 1 << 20])),
            ("transmit_depth", pick(&[1, 8, 4096, 4096])),
            ("receive_depth", pick(&[4, 4096, 4096])),
            ("unexpected_messages", limits.budget_messages),
            ("unexpected_bytes", limits.budget_bytes),
            ("credit_messages", limits.credit_messages),
            ("credit_bytes", limits.credit_bytes),
            ("max_links", pick(&[1, 2, 1000, 1000])),
        ];
        let hints = settings.iter().fold(Hints::new(), |hints, (name, value)| hints.set(name, value));
        let hints = hints.set("connect_timeout", TIMEOUT.as_secs()).set("peer_timeout", TIMEOUT.as_secs());
        let (hosts, slots) = (pick(&[2, 2, 3, 4]), pick(&[1, 1, 2]) as u16);
        let mut hints = hints;
        let cables = (seed % 2 == 1).then(|| Cables::new(&mut rng, &mut hints));
        let network = Network::with(seed, conditions.clone());
        let run = Self {
            verbose,
            tamper,
            max_delay: conditions.max_delay,
            devices,
            impatient: false,
            hints: hints
                .set("close_timeout", "10ms")
                .set("cancel_timeout", format!("{}us", limits.cancel_timeout.as_micros())),
            limits,
            hosts: (0..hosts).map(|_| network.host()).collect(),
            programs: (0..hosts).map(|_| None).collect(),
            places: (0..hosts)
                .flat_map(|host| (0..slots).map(move |slot| Place::Rdm { host, slot }))
                .collect(),
            windows: Vec::new(),
            contexts: 0,
            partitions: BTreeMap::new(),
            cables,
            ledger: Ledger::default(),
            digest: DefaultHasher::new(),
            counts: Statistics::default(),
            network,
            rng,
        };
        note!(run, "{conditions:?} {settings:?} {:?}", run.cables);
        run
    }

    /// Panics at the first broken promise.
    pub fn play(seed: u64, verbose: bool, tamper: Tamper) -> Summary {
        Self::play_with(seed, verbose, tamper, true)
    }

    pub fn play_with(seed: u64, verbose: bool, tamper: Tamper, fast_path: bool) -> Summary {
        // After a panic in the engine, closing its endpoints could panic again and hide the first.
        let mut run = ManuallyDrop::new(Self::new(seed, verbose, tamper));
        run.hints = run.hints.clone().set("fast_path", fast_path);
        run.revive();
        for _ in 0..3 {
            run.round();
        }
        (0..run.hosts.len()).for_each(|host| run.stop(host));
        let run = ManuallyDrop::into_inner(run);
        Summary { digest: run.digest.finish(), counts: run.counts }
    }

    /// The endpoints of the programs that can act.
    fn lives(&self) -> Vec<usize> {
        let running = self.programs.iter().flatten().filter(|program| !program.paused);
        running.flat_map(|program| program.endpoints.keys().copied()).collect()
    }

    fn round(&mut self) {
        let harsh = self.rng.bool();
        self.impatient = self.one_in(3);
        note!(self, "a round begins; harsh: {harsh}");
        for _ in 0..[0, 0, 1, if harsh { 4 } else { 1 }][self.rng.usize(..4)] {
            self.cross(harsh);
            // The next restart may come at any point of the handshakes.
            for _ in 0..self.rng.usize(..20) {
                let host = self.rng.usize(..self.hosts.len());
                self.read_completions(host, usize::MAX);
                self.advance(self.max_delay / 2);
                self.meddle();
            }
        }
        // Each round has a mix of its own, in which some kinds of step are missing.
        let mut weights = [30, 20, 12, 4, 3, 3, 1, 2, 40, 25, 5, if harsh { 3 } else { 0 }];
        weights.iter_mut().for_each(|weight| *weight *= self.rng.usize(..4));
        let steps: Vec<usize> =
            (0..).zip(weights).flat_map(|(step, weight)| [step].repeat(weight + 1)).collect();
        for _ in 0..self.rng.usize(10..250) {
            let step = steps[self.rng.usize(..steps.len())];
            self.step(step, harsh);
            self.meddle();
        }
        self.impatient = false;
        self.calm();
    }

    /// Every RDM endpoint sends to every other at the same moment, perhaps just after a restart.
    fn cross(&mut self, restart: bool) {
        for host in 0..self.hosts.len() {
            if restart && self.rng.bool() {
                self.kill(host);
                self.start(host);
            }
        }
        for life in self.lives() {
            if self.ledger.lives[life].partner.is_none() {
                self.places.clone().into_iter().for_each(|to| self.send(life, to));
            }
        }
    }

    fn step(&mut self, step: usize, harsh: bool) {
        let lives = self.lives();
        let Some(&life) = self.rng.choice(&lives) else {
            return if self.rng.bool() { self.hinder(harsh) } else { self.revive() };
        };
        let host = self.ledger.lives[life].place.host();
        match step {
            0 => {
                let to = self.destination(life);
                (0..if self.one_in(8) { 8 } else { 1 }).for_each(|_| self.send(life, to));
            }
            1 => {
                let wanted = self.wish(life);
                self.recv(life, wanted);
            }
            2 => self.rma(life),
            3 => {
                let (wanted, action) =
                    (self.wish(life), [Peek::Look, Peek::Claim, Peek::Discard][self.rng.usize(..3)]);
                self.peek(life, wanted, action);
            }
            4 => _ = self.redeem(host),
            5 if self.ledger.ops.len() > self.ledger.start => {
                let id = self.rng.usize(
                    self.ledger.start.max(self.ledger.ops.len().saturating_sub(20))..self.ledger.ops.len(),
                );
                // With devices, giving up may end a link, which would excuse too much in every round.
                if self.impatient || !self.devices {
                    self.cancel(id);
                }
            }
            6 => self.remove_address(life),
            7 if lives.len() < self.places.len() + 4 => {
                let to = self.rng.usize(..self.hosts.len());
                self.connect(host, to);
            }
            9 => {
                let time = self.max_delay * self.rng.u32(..=8) / 4;
                self.advance(time);
            }
            10 => self.hinder(harsh),
            11 if harsh => self.strike(life),
            _ => self.poll(host),
        }
    }

    fn poll(&mut self, host: usize) {
        let max = [0, 1, 3, usize::MAX][self.rng.usize(..4)];
        match self.rng.u8(..16) {
            0 => {
                let (mut batch, timeout) = (Vec::new(), self.max_delay * 3);
                self.program(host).queue.wait(&mut batch, max.max(1), Some(timeout)).unwrap();
                self.notice_partitions();
                self.check_batch(host, batch);
            }
            1..6 => self.read_events(host),
            _ => _ = self.read_completions(host, max),
        }
    }

    /// Runs every program until nothing more happens without a deadline.
    fn settle(&mut self) {
        for _ in 0..100_000 {
            let mut read = 0;
            for host in 0..self.hosts.len() {
                self.read_events(host);
                read += self.read_completions(host, usize::MAX);
            }
            if read == 0 && self.network.is_quiet() {
                return;
            }
            self.advance(self.max_delay);
        }
        panic!("a hang: the network never goes quiet");
    }

    /// Receives every message that is waiting. Returns whether there was one.
    fn sweep(&mut self) -> bool {
        let mut found = false;
        for host in 0..self.hosts.len() {
            while self.redeem(host) {
                found = true;
            }
        }
        for life in self.lives() {
            for tag in [None, Some(0)] {
                let wanted = Wanted { tag, ignore: u64::MAX, source: None };
                while self.peek(life, wanted, Peek::Look) {
                    assert!(self.recv(life, wanted), "a receive for a waiting message was refused");
                    found = true;
                }
            }
        }
        found
    }

    fn calm(&mut self) {
        note!(self, "the calm begins");
        self.stop_faults();
        self.settle();
        // A bond passes over a dead member, and dials again, in several steps.
        for _ in 0..if self.cables.is_some() { 12 } else { 0 } {
            self.advance(Duration::from_millis(600));
            self.settle();
        }
        // First the rests between dials run out, and then the timeouts.
        for (turn, time) in [TIMEOUT / 100; 3].into_iter().chain([TIMEOUT; 3]).enumerate() {
            self.advance(time);
            self.settle();
            if turn == 2 {
                self.audit_memory();
            }
            while turn >= 2 && self.sweep() {
                self.settle();
            }
        }
        for id in self.ledger.start..self.ledger.ops.len() {
            if self.ledger.ops[id].is_receive() && self.ledger.ops[id].is_pending() {
                self.cancel(id);
            }
        }
        self.settle();
        let stuck: Vec<_> = self.ledger.round().filter(|(_, op)| op.is_pending()).take(2).collect();
        assert!(stuck.is_empty(), "a hang: {stuck:?}");
        self.audit_round();
        self.retire_connections();
        self.ledger.start = self.ledger.ops.len();
        self.ledger.severed.clear();
        self.ledger.disturbed.retain(|place| matches!(place, Place::Msg { .. }));
    }

    /// Closes both sides of each MSG connection that a fault has touched.
    fn retire_connections(&mut self) {
        for index in self.lives() {
            let life = &self.ledger.lives[index];
            let Some(partner) = life.partner else { continue };
            assert!(life.connected || life.disconnected, "a hang: {life:?} has had no event");
            if life.ended || self.ledger.is_cut_off(index, partner) {
                self.ledger.disturb(partner);
            }
        }
        for index in self.lives() {
            let life = &self.ledger.lives[index];
            if life.partner.is_some_and(|partner| {
                [life.place, partner].iter().any(|end| self.ledger.disturbed.contains(end))
            }) {
                self.close(index);
            }
        }
        self.settle();
    }
}
