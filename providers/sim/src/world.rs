//! All that the hosts share: the clock, what is due on it, and the random numbers.
//!
//! Every collection here is ordered, so that nothing but the seed decides a run.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, BinaryHeap};
use std::net::{Ipv4Addr, SocketAddrV4};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use fastrand::Rng;
use ferrofab_engine::{ListenerId, MAX_HEAD};
use ferrofab_os::Poller;

use crate::Conditions;
use crate::connection::{End, EndId};
use crate::datagrams::Mailbox;
use crate::memory::Region;

const FIRST_FREE_PORT: u16 = 32768;

/// Names a [`Device`]. It is never used again.
pub(crate) type DeviceId = u64;

/// The network's side of one transport.
pub(crate) struct Device {
    pub(crate) ip: Ipv4Addr,
    /// The ends that have something to report.
    pub(crate) ready: Vec<EndId>,
    /// The next poll has work, if only to try a refused call again.
    pub(crate) signalled: bool,
    /// Somebody may be asleep on `poller`, whose timer is the way to wake them.
    pub(crate) armed: bool,
    pub(crate) poller: Arc<Poller>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Event {
    /// The next packet that this end sent arrives.
    Arrival(EndId),
    /// This end's kernel asks whether the other is still there.
    Probe(EndId),
}

pub(crate) struct World {
    pub(crate) conditions: Conditions,
    pub(crate) rng: Rng,
    pub(crate) now: Duration,
    /// On a real-time network, the moment that `now` stands for.
    anchor: Option<Instant>,
    events: BinaryHeap<Reverse<(Duration, u64, Event)>>,
    /// On a real-time network, the event that the sleepers' timers are set for.
    announced: Option<Duration>,
    last_number: u64,
    hosts: u32,
    last_port: u16,
    /// Only those of programs that are alive.
    pub(crate) devices: BTreeMap<DeviceId, Device>,
    pub(crate) listeners: BTreeMap<SocketAddrV4, (DeviceId, ListenerId)>,
    pub(crate) mailboxes: BTreeMap<SocketAddrV4, Mailbox>,
    pub(crate) connections: BTreeMap<u64, Box<[End; 2]>>,
    pub(crate) regions: BTreeMap<u64, Region>,
    /// The pairs of hosts that are cut off, the lower first, and since when.
    pub(crate) partitions: BTreeMap<[Ipv4Addr; 2], Duration>,
    /// The hosts' cables that drop everything, and since when.
    pub(crate) unplugged: BTreeMap<(Ipv4Addr, u8), Duration>,
    pub(crate) paused: BTreeSet<Ipv4Addr>,
}

#[derive(Clone)]
pub(crate) struct Shared(Arc<Mutex<World>>);

impl Shared {
    pub(crate) fn new(seed: u64, mut conditions: Conditions) -> Self {
        conditions.queue = conditions.queue.max(MAX_HEAD);
        Self(Arc::new(Mutex::new(World {
            anchor: conditions.real_time.then(Instant::now),
            conditions,
            rng: Rng::with_seed(seed),
            now: Duration::ZERO,
            events: BinaryHeap::new(),
            announced: None,
            last_number: 0,
            hosts: 0,
            last_port: u16::MAX,
            devices: BTreeMap::new(),
            listeners: BTreeMap::new(),
            mailboxes: BTreeMap::new(),
            connections: BTreeMap::new(),
            regions: BTreeMap::new(),
            partitions: BTreeMap::new(),
            unplugged: BTreeMap::new(),
            paused: BTreeSet::new(),
        })))
    }

    /// Runs `step` under the lock. It must not call the engine, which may release a registration.
    pub(crate) fn enter<R>(&self, step: impl FnOnce(&mut World) -> R) -> R {
        let world = &mut *self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let Some(anchor) = world.anchor else { return step(world) };
        let elapsed = anchor.elapsed();
        world.anchor = Some(anchor + elapsed);
        world.advance(elapsed);
        let result = step(world);
        world.advance(Duration::ZERO);
        world.announce();
        result
    }
}

impl World {
    /// A number that is not zero, and that nothing else in this world has.
    pub(crate) fn number(&mut self) -> u64 {
        self.last_number += 1;
        self.last_number
    }

    pub(crate) fn add_host(&mut self) -> Ipv4Addr {
        self.hosts += 1;
        Ipv4Addr::from_bits(Ipv4Addr::new(10, 0, 0, 0).to_bits() + self.hosts)
    }

    /// A port of the host that nobody listens at.
    pub(crate) fn free_port(&mut self, ip: Ipv4Addr) -> Option<SocketAddrV4> {
        (FIRST_FREE_PORT..=u16::MAX).find_map(|_| {
            self.last_port = self.last_port.checked_add(1).unwrap_or(FIRST_FREE_PORT);
            Some(SocketAddrV4::new(ip, self.last_port))
                .filter(|free| !self.listeners.contains_key(free) && !self.mailboxes.contains_key(free))
        })
    }

    pub(crate) fn schedule(&mut self, at: Duration, event: Event) {
        let number = self.number();
        self.events.push(Reverse((at.max(self.now), number, event)));
    }

    fn next_event(&self) -> Option<Duration> {
        self.events.peek().map(|Reverse((at, ..))| *at)
    }

    pub(crate) fn advance(&mut self, time: Duration) {
        let until = self.now.saturating_add(time);
        while let Some(&Reverse((at, _, event))) = self.events.peek()
            && at <= until
        {
            self.events.pop();
            self.now = at;
            match event {
                Event::Arrival(from) => self.arrive(from),
                Event::Probe(end) => self.probe(end),
            }
        }
        self.now = until;
    }

    pub(crate) fn is_quiet(&self) -> bool {
        self.devices.values().all(|device| !device.signalled || self.paused.contains(&device.ip))
            && self.connections.values().flat_map(|ends| &**ends).all(|end| !end.travelling)
    }

    /// Moves the clock to the next event, or by `most` if that is less.
    pub(crate) fn skip(&mut self, most: Option<Duration>) -> Option<Duration> {
        let time = self.next_event().map(|at| at - self.now).into_iter().chain(most).min();
        time.filter(|_| self.anchor.is_none()).inspect(|time| self.advance(*time))
    }

    /// In real time nobody else moves the clock, so sleepers wake for each event.
    fn announce(&mut self) {
        let next = self.next_event();
        if std::mem::replace(&mut self.announced, next) != next {
            let sleepers = self.devices.values().filter(|device| device.armed);
            sleepers.for_each(|device| device.poller.set_timer(next.map(|at| at - self.now)));
        }
    }

    pub(crate) fn arm(&mut self, id: DeviceId) -> bool {
        let Some(device) = self.devices.get_mut(&id) else { return true };
        if device.signalled && !self.paused.contains(&device.ip) {
            return false;
        }
        if !std::mem::replace(&mut device.armed, true) {
            device.poller.set_timer(self.announced.map(|at| at.saturating_sub(self.now)));
        }
        true
    }

    /// Tells the device's owner to poll.
    pub(crate) fn signal(&mut self, id: DeviceId) {
        let Some(device) = self.devices.get_mut(&id) else { return };
        device.signalled = true;
        if !self.paused.contains(&device.ip) && std::mem::take(&mut device.armed) {
            device.poller.set_timer(Some(Duration::ZERO));
        }
    }
}

/// From 1 to `len`, or 0 for 0: often all of it, and otherwise as likely short as long.
pub(crate) fn cut(rng: &mut Rng, len: usize) -> usize {
    if len == 0 || rng.u8(..3) > 0 {
        return len;
    }
    let most = len >> rng.u32(..=len.ilog2());
    rng.usize(1..=most)
}
