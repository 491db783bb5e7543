//! What goes wrong in a run, and what only looks as if it had.

use std::time::Duration;

use crate::ledger::Place;
use crate::run::{Run, TIMEOUT};

impl Run {
    fn pair(&mut self) -> [usize; 2] {
        let one = self.rng.usize(..self.hosts.len() - 1);
        [one, self.rng.usize(one + 1..self.hosts.len())]
    }

    pub fn advance(&mut self, time: Duration) {
        self.network.advance(time);
        self.notice_partitions();
    }

    /// A partition becomes a fault only once it has lasted for the timeout.
    pub fn notice_partitions(&mut self) {
        self.notice_cables();
        for (&hosts, &since) in &self.partitions {
            if self.network.now() >= since + TIMEOUT {
                self.ledger.severed.insert(hosts);
                self.ledger.any_fault = true;
            }
        }
    }

    fn heal(&mut self, hosts: [usize; 2]) {
        note!(self, "heal {hosts:?}");
        self.partitions.remove(&hosts);
        self.network.heal(&self.hosts[hosts[0]], &self.hosts[hosts[1]]);
    }

    fn pause(&mut self, host: usize, paused: bool) {
        let Some(program) = &mut self.programs[host] else { return };
        program.paused = paused;
        note!(self, "host {host} is paused: {paused}");
        if paused { self.hosts[host].pause() } else { self.hosts[host].resume() }
    }

    /// Pauses, partitions and long silences. Unless `harsh`, none of them is a fault.
    pub fn hinder(&mut self, harsh: bool) {
        let (host, hosts) = (self.rng.usize(..self.hosts.len()), self.pair());
        match self.rng.u8(..8) {
            0 => self.pause(host, true),
            1 | 2 => self.pause(host, false),
            3 => {
                note!(self, "partition {hosts:?}");
                self.partitions.entry(hosts).or_insert(self.network.now());
                self.network.partition(&self.hosts[hosts[0]], &self.hosts[hosts[1]]);
            }
            4 | 5 => self.heal(hosts),
            6 => {
                let time = Duration::from_millis(self.rng.u64(..20));
                self.advance(time);
            }
            _ if harsh || self.partitions.is_empty() => {
                let time = TIMEOUT * self.rng.u32(1..8) / 3;
                self.advance(time);
            }
            _ => {}
        }
    }

    pub fn strike(&mut self, life: usize) {
        let place = self.ledger.lives[life].place;
        let host = place.host();
        match self.rng.u8(..10) {
            8.. => self.abort(life),
            0 => self.kill(host),
            1 | 2 => {
                self.kill(host);
                self.start(host);
            }
            3 => {
                let window = self.program(host).window;
                self.close_window(window);
                self.open_window(host);
            }
            4 if matches!(place, Place::Msg { .. }) => {
                note!(self, "life {life} shuts down");
                self.end_life(life);
                // Nothing reports whether a shutdown met its deadline.
                self.ledger.lives[life].abrupt = true;
                self.program(host).endpoints[&life].shutdown().unwrap();
            }
            4..6 => self.close(life),
            _ => {
                self.close(life);
                self.revive();
            }
        }
    }

    pub fn kill(&mut self, host: usize) {
        let crashes = self.rng.bool();
        note!(self, "host {host} is killed; crashes: {crashes}");
        if crashes {
            self.hosts[host].crash()
        } else {
            self.hosts[host].kill()
        }
        self.counts.add("kills", 1);
        for life in 0..self.ledger.lives.len() {
            if self.ledger.lives[life].place.host() == host {
                // What an endpoint that has closed left with the kernel may go too.
                self.ledger.lives[life].abrupt = true;
                self.end_life(life);
            }
            self.ledger.lives[life]
                .partner
                .filter(|partner| partner.host() == host)
                .inspect(|place| self.ledger.disturb(*place));
        }
        self.stop(host);
    }

    /// Ends a program. Even on a dead host, each operation completes once.
    pub fn stop(&mut self, host: usize) {
        let program = self.program(host);
        let (window, lives) = (program.window, Vec::from_iter(program.endpoints.keys().copied()));
        program.paused = false;
        lives.into_iter().for_each(|life| self.close(life));
        let here = |run: &Self, id: &usize| {
            run.ledger.ops[*id].is_pending()
                && run.ledger.lives[run.ledger.ops[*id].life].place.host() == host
        };
        let round = self.ledger.start..self.ledger.ops.len();
        for id in Vec::from_iter(round.clone().filter(|id| here(self, id))) {
            self.cancel(id);
        }
        while self.read_completions(host, usize::MAX) > 0 {}
        let left = round.into_iter().find(|id| here(self, id));
        assert!(left.is_none(), "a hang: closing left {:?}", left.map(|id| (id, &self.ledger.ops[id])));
        self.close_window(window);
        let program = self.programs[host].take().unwrap();
        let statistics = program.domain.statistics();
        let (kept, most) =
            (statistics.get("replay_peak"), self.cables.as_ref().map(|it| it.replay_buffer as u64));
        assert!(kept.is_some() == most.is_some() && kept <= most, "a link kept {kept:?} bytes for replay");
        statistics.iter().for_each(|(name, count)| self.counts.add(name, count));
    }

    /// Starts the programs and opens the RDM endpoints that are missing.
    pub fn revive(&mut self) {
        for place in self.places.clone() {
            match &self.programs[place.host()] {
                None => self.start(place.host()),
                Some(program)
                    if program.endpoints.keys().any(|life| self.ledger.lives[*life].place == place) => {}
                Some(_) => drop(self.open(place, None)),
            }
        }
    }

    pub fn stop_faults(&mut self) {
        (0..self.hosts.len()).for_each(|host| self.pause(host, false));
        Vec::from_iter(self.partitions.keys().copied()).into_iter().for_each(|hosts| self.heal(hosts));
        self.mend_cables();
        self.revive();
    }
}
