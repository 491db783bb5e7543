//! Partitions, resets, kills and pauses, and how a kernel finds out about them.

use std::net::Ipv4Addr;
use std::time::Duration;

use ferrofab_core::{ErrorKind, Fault};

use crate::connection::{End, EndId, Owner, Packet, RESET};
use crate::world::{Event, World};

const UNANSWERED: Fault =
    Fault::new(ErrorKind::TimedOut, &"the peer's host did not answer within connect_timeout");
const SILENT: Fault = Fault::new(ErrorKind::TimedOut, &"the peer's host was silent for peer_timeout");

fn pair(one: Ipv4Addr, other: Ipv4Addr) -> [Ipv4Addr; 2] {
    [one.min(other), one.max(other)]
}

impl World {
    /// The ends that pass `test`, which is also given the other end.
    pub(crate) fn select(&self, test: impl Fn(&End, &End) -> bool) -> Vec<EndId> {
        let all = self.connections.keys().flat_map(|number| [EndId(*number, 0), EndId(*number, 1)]);
        all.filter(|id| test(&self.connections[&id.0][id.1], &self.connections[&id.0][1 - id.1])).collect()
    }

    fn between(&self, hosts: [Ipv4Addr; 2]) -> Vec<EndId> {
        self.select(|end, other| pair(*end.address.ip(), *other.address.ip()) == hosts)
    }

    /// When the partition or the unplugging that cuts the connection began.
    pub(crate) fn cut_since(&self, id: EndId) -> Option<Duration> {
        let ends = self.connections.get(&id.0)?;
        let [one, other] = ends.each_ref().map(|end| *end.address.ip());
        let cables = [one, other].into_iter().filter_map(|ip| self.unplugged.get(&(ip, ends[0].cable)));
        cables.filter(|_| one != other).chain(self.partitions.get(&pair(one, other))).min().copied()
    }

    /// How long the end's kernel bears silence, and what it says then.
    fn patience(&mut self, id: EndId) -> (Duration, Fault) {
        let timeouts = self.end(id).timeouts;
        let dialling = self.end(id.other()).owner == Owner::Unborn;
        if dialling { (timeouts.connect, UNANSWERED) } else { (timeouts.peer, SILENT) }
    }

    fn probe_later(&mut self, id: EndId) {
        let (patience, _) = self.patience(id);
        self.schedule(self.now + patience, Event::Probe(id));
    }

    pub(crate) fn probe(&mut self, id: EndId) {
        if !self.connections.contains_key(&id.0) || self.end(id).owner == Owner::Unborn {
            return;
        }
        let ((patience, silence), cut_since) = (self.patience(id), self.cut_since(id));
        let other = self.end(id.other());
        let forgotten = other.is_dead() && other.wire.is_empty();
        match cut_since {
            Some(since) if self.now >= since + patience => self.fail(id, silence),
            None if forgotten => self.fail(id, RESET),
            // A partition that began later has its own probe.
            _ => return,
        }
        if !self.end(id.other()).is_dead() {
            self.probe_later(id.other());
        }
        self.report(id);
        self.forget_if_unused(id);
    }

    pub(crate) fn partition(&mut self, one: Ipv4Addr, other: Ipv4Addr) {
        let hosts = pair(one, other);
        self.partitions.entry(hosts).or_insert(self.now);
        self.between(hosts).into_iter().for_each(|id| self.probe_later(id));
    }

    pub(crate) fn heal(&mut self, one: Ipv4Addr, other: Ipv4Addr) {
        let hosts = pair(one, other);
        self.partitions.remove(&hosts);
        for id in self.between(hosts) {
            self.travel(id);
            self.probe_later(id);
        }
    }

    pub(crate) fn plug(&mut self, ip: Ipv4Addr, cable: u8, plugged: bool) {
        if plugged {
            self.unplugged.remove(&(ip, cable));
        } else {
            self.unplugged.entry((ip, cable)).or_insert(self.now);
        }
        for id in self
            .select(|end, other| end.cable == cable && [end, other].iter().any(|it| *it.address.ip() == ip))
        {
            self.travel(id);
            self.probe_later(id);
        }
    }

    pub(crate) fn reset(&mut self, ip: Ipv4Addr, cable: u8) {
        let is_open = |end: &End| end.owner != Owner::Unborn && !end.is_dead();
        for id in self.select(|end, _| *end.address.ip() == ip && end.cable == cable && is_open(end)) {
            self.fail(id, RESET);
            self.report(id);
            if self.rng.u8(..4) == 0 {
                self.probe_later(id.other());
            } else {
                self.transmit(id, Packet::End(RESET));
            }
        }
    }

    /// Unless its kernel `survives`, the host tells nobody.
    pub(crate) fn kill(&mut self, ip: Ipv4Addr, survives: bool) {
        self.paused.remove(&ip);
        for device in self.devices.values().filter(|device| device.ip == ip) {
            device.poller.set_timer(Some(Duration::ZERO));
        }
        self.devices.retain(|_, device| device.ip != ip);
        self.listeners.retain(|address, _| *address.ip() != ip);
        self.regions.retain(|_, region| self.devices.contains_key(&region.device));
        let owned = |end: &End| !matches!(end.owner, Owner::Unborn | Owner::Gone);
        for id in self.select(|end, _| *end.address.ip() == ip && owned(end)) {
            if !survives {
                self.fail(id, RESET);
                self.probe_later(id.other());
            }
            self.close(id, false);
        }
    }

    pub(crate) fn pause(&mut self, ip: Ipv4Addr, paused: bool) {
        if paused {
            self.paused.insert(ip);
        } else if self.paused.remove(&ip) {
            let own = self.devices.iter().filter(|(_, device)| device.ip == ip).map(|(id, _)| *id);
            own.collect::<Vec<_>>().into_iter().for_each(|id| self.signal(id));
        }
    }
}
