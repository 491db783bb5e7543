//! A domain's transports: the provider's usual one, which makes links, and one for each rail.

use std::sync::Arc;
use std::time::Duration;

use ferrofab_core::{Address, Error, Result, Statistics};
use ferrofab_os::{Interest, Poller, Table};

use super::joining::Stranger;
use super::rail::Rail;
use super::way::Way;
use super::wire::Card;
use super::{MAX_RAILS, Plan};
use crate::ports::listen_within;
use crate::secrets::Secrets;
use crate::{LinkId, ListenerId};

/// Names a connection. Way 0 is the usual transport, whose connections have the names of the engine's links.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Place {
    pub(super) way: usize,
    pub(super) link: LinkId,
}

/// What a connection on a rail is for.
pub(super) enum Use {
    /// It is a member or a dial of this link's bond.
    Of(LinkId),
    Stranger(Box<Stranger>),
}

/// The connections of one rail, under small numbers.
#[derive(Default)]
pub(super) struct Connections {
    pub(super) table: Table<Use>,
    free: Vec<u32>,
    count: u32,
}

impl Connections {
    pub(super) fn insert(&mut self, purpose: Use) -> LinkId {
        let number = self.free.pop().unwrap_or(self.count);
        self.count += 1;
        self.table.insert(number, purpose);
        LinkId(number)
    }

    pub(super) fn remove(&mut self, link: LinkId) {
        if self.table.remove(link.0).is_some() {
            self.free.push(link.0);
            self.count -= 1;
        }
    }
}

#[derive(Clone, Copy, Default)]
pub(super) struct RailTally {
    pub(super) bytes_sent: u64,
    pub(super) bytes_received: u64,
    pub(super) connections: u64,
    pub(super) failures: u64,
}

/// What a transport's poll may change, while that transport cannot be called.
pub(super) struct Books {
    /// By way.
    pub(super) connections: Vec<Connections>,
    pub(super) tallies: Vec<RailTally>,
    pub(super) links_resumed: u64,
    pub(super) bytes_resent: u64,
    /// The most that one link has kept for replay.
    pub(super) replay_peak: usize,
}

pub(super) struct Rails {
    pub(super) plan: Arc<Plan>,
    /// The rails' are opened with the domain's first endpoint.
    pub(super) ways: Vec<Box<dyn Way>>,
    pub(super) books: Books,
    pub(super) secrets: Secrets,
    /// The medium of each rail that is open, and where it listens.
    listeners: Vec<(u8, Address)>,
    pub(super) process: u32,
}

macro_rules! names {
    ($($way:literal)*) => {[$([
        concat!($way, "_bytes_sent"),
        concat!($way, "_bytes_received"),
        concat!($way, "_connections"),
        concat!($way, "_failures"),
    ]),*]};
}

/// By way. auto may add a spare to the rails that are named.
const NAMES: [[&str; 4]; MAX_RAILS + 2] =
    names!("first" "rail0" "rail1" "rail2" "rail3" "rail4" "rail5" "rail6" "rail7" "rail8");

impl Rails {
    pub(super) fn new(plan: &Arc<Plan>, usual: Box<dyn Way>, seed: [u8; 32]) -> Self {
        let ways = 1 + plan.rails.len();
        let books = Books {
            connections: (0..ways).map(|_| Connections::default()).collect(),
            tallies: vec![RailTally::default(); ways],
            links_resumed: 0,
            bytes_resent: 0,
            replay_peak: 0,
        };
        let (plan, secrets) = (Arc::clone(plan), Secrets::new(seed));
        Self { plan, ways: vec![usual], books, secrets, listeners: Vec::new(), process: std::process::id() }
    }

    pub(super) fn now(&self) -> Duration {
        self.ways[0].now()
    }

    pub(super) fn rail(&self, way: usize) -> Option<&Rail> {
        self.plan.rails.get(way.checked_sub(1)?)
    }

    /// What logs call a way.
    pub(super) fn name(&self, way: usize) -> Arc<str> {
        self.rail(way).map_or_else(|| "first".into(), |rail| Arc::clone(&rail.name))
    }

    /// Has every rail listen, and tells how to reach them.
    pub(super) fn card(&mut self, poller: &Poller) -> Result<Card> {
        for rail in &self.plan.rails[self.listeners.len()..] {
            let named =
                |error: Error| Error::new(error.kind(), format!("rail {}: {}", rail.name, error.message()));
            let mut way = (rail.open)().map_err(named)?;
            let random = u64::from_le_bytes(self.secrets.draw());
            let listen = |address: &Address| way.listen(ListenerId(0), address);
            let mut bound =
                listen_within(self.plan.port_range, &rail.address, random, listen).map_err(named)?;
            // A peer knows best at which address of this host it has reached it.
            if let Some((mut any, at)) =
                rail.address.socket().filter(|it| it.ip().is_unspecified()).zip(bound.socket())
            {
                any.set_port(at.port());
                bound = any.into();
            }
            poller
                .add(way.descriptor(), 0, Interest::Read)
                .map_err(|error| Error::os("watching a rail", error))?;
            self.listeners.push((rail.medium as u8, bound));
            self.ways.push(way);
        }
        let (resume_timeout, window) = (self.plan.resume_timeout, self.plan.window as u32);
        Ok(Card { resume_timeout, window, rails: self.listeners.clone() })
    }

    pub(super) fn close(&mut self, place: Place) {
        self.ways[place.way].close(place.link);
        self.books.connections[place.way].remove(place.link);
    }

    pub(super) fn statistics(&self, into: &mut Statistics) {
        self.ways.iter().for_each(|way| way.statistics(into));
        into.add("links_resumed", self.books.links_resumed);
        into.add("bytes_resent", self.books.bytes_resent);
        into.add("replay_peak", self.books.replay_peak as u64);
        for (names, tally) in NAMES.iter().zip(&self.books.tallies) {
            let RailTally { bytes_sent, bytes_received, connections, failures } = *tally;
            let counts = [bytes_sent, bytes_received, connections, failures];
            names.iter().zip(counts).for_each(|(name, count)| into.add(name, count));
        }
    }
}
