//! Moving a domain's groups along.
//!
//! A program that polls does it in its own reads. Whenever it stops, a thread takes over, so every kind of wait works and no
//! member depends on when another reads its queue.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use ferrofab::{
    Address, AddressVector, Completion, CompletionQueue, Domain, Endpoint, EndpointConfig, Error, Fabric,
    InPlaceQueue, Peer,
};

use super::Companion;
use super::group::{self, Group};
use crate::abi::locked;
use crate::errors::{AGAIN, INVALID, Outcome, UNSUPPORTED};

/// How long the thread leaves the work to a program that has polled, and how soon it repeats a post that would block.
const NAP: Duration = Duration::from_millis(1);
/// How often a close looks for the end of what it has cancelled.
const CLOSING_NAP: Duration = Duration::from_micros(100);
/// How often to look for two free ports in a row.
const TRIES: usize = 64;

#[derive(Default)]
struct Groups {
    all: HashMap<u32, Group>,
    /// Those that have a call under way.
    busy: Vec<u32>,
    last_id: u32,
    completions: Vec<Completion>,
}

struct Shared {
    queue: Arc<dyn InPlaceQueue>,
    groups: Mutex<Groups>,
    /// Whether any group is busy.
    busy: AtomicBool,
    /// Whether the program has done the work since the thread last looked.
    attended: AtomicBool,
    stopping: AtomicBool,
}

impl Shared {
    /// Takes in what has completed, and posts what follows from it.
    fn drive(&self, groups: &mut Groups) {
        self.queue.read(&mut groups.completions, usize::MAX);
        for done in groups.completions.drain(..) {
            if let Some(group) = groups.all.get_mut(&group::id_in(done.context)) {
                group.complete(&done);
            }
        }
        self.advance(groups);
    }

    fn advance(&self, Groups { all, busy, .. }: &mut Groups) {
        busy.retain(|id| {
            all.get_mut(id).is_some_and(|group| {
                group.advance();
                group.is_busy()
            })
        });
        self.busy.store(!busy.is_empty(), Relaxed);
    }

    fn attend(&self) {
        if !self.attended.load(SeqCst) {
            self.attended.store(true, SeqCst);
            self.queue.signal();
        }
    }

    fn stand_in(&self) {
        while !self.stopping.load(SeqCst) {
            if self.attended.swap(false, SeqCst) {
                thread::park_timeout(NAP);
                continue;
            }
            let mut groups = locked(&self.groups);
            self.drive(&mut groups);
            let blocked = groups.busy.iter().any(|id| groups.all[id].is_blocked());
            drop(groups);
            if self.queue.wait_for_entry(blocked.then_some(NAP)).is_err() {
                thread::park_timeout(NAP);
            }
        }
    }
}

pub(crate) struct Driver {
    pub(crate) domain: Arc<dyn Domain>,
    peers: Arc<dyn AddressVector>,
    shared: Arc<Shared>,
    thread: Option<JoinHandle<()>>,
    /// A child of `fork` has no such thread.
    process: u32,
}

impl Driver {
    pub(crate) fn start(fabric: &dyn Fabric) -> Outcome<Self> {
        let domain = fabric.domain()?;
        let peers = domain.address_vector()?;
        let shared = Arc::new(Shared {
            queue: domain.completion_queue()?.in_place().ok_or(UNSUPPORTED)?,
            groups: Mutex::default(),
            busy: false.into(),
            attended: false.into(),
            stopping: false.into(),
        });
        let theirs = Arc::clone(&shared);
        let thread = ferrofab_os::internal::spawn_deaf("ferrofab-coll", move || theirs.stand_in())
            .map_err(|error| Error::os("starting the thread for collectives", error))?;
        Ok(Self { domain, peers, shared, thread: Some(thread), process: std::process::id() })
    }

    fn endpoint(&self, address: Address) -> Outcome<Arc<dyn Endpoint>> {
        let queue = Arc::clone(&self.shared.queue) as Arc<dyn CompletionQueue>;
        Ok(self.domain.endpoint(&EndpointConfig::rdm(&self.peers, &queue).address(address))?)
    }

    /// Opens an endpoint by `open`, at `wanted` or any port of its host, and the library's endpoint for its companion.
    ///
    /// The companion comes first, since opening the other has effects that cannot be undone.
    pub(crate) fn open_beside<T>(
        &self,
        wanted: SocketAddr,
        open: impl Fn(Address) -> Outcome<T>,
    ) -> Outcome<(T, Arc<dyn Endpoint>)> {
        if wanted.port() != 0 {
            let companion = self.endpoint(Companion::address_for(&wanted.into())?)?;
            return Ok((open(wanted.into())?, companion));
        }
        let attempt = || {
            let companion = self.endpoint(wanted.into())?;
            let mut below = wanted;
            below.set_port(companion.address()?.socket().ok_or(INVALID)?.port() - 1);
            Ok((open(below.into())?, companion))
        };
        (1..TRIES).fold(attempt(), |last: Outcome<_>, _| {
            last.or_else(|errno| if errno.0 == libc::EADDRINUSE { attempt() } else { Err(errno) })
        })
    }

    pub(super) fn peer(&self, address: &Address) -> Outcome<Peer> {
        Ok(self.peers.insert(address)?)
    }

    /// For a program that will soon call again. Returns whether there was work.
    pub(crate) fn poll(&self) -> bool {
        let is_busy = self.shared.busy.load(Relaxed);
        if is_busy {
            self.shared.attend();
            if let Ok(mut groups) = self.shared.groups.try_lock() {
                self.shared.drive(&mut groups);
            }
        }
        is_busy
    }

    /// For a program that is about to sleep.
    pub(crate) fn hand_over(&self) {
        if self.shared.busy.load(Relaxed) {
            self.shared.attended.store(false, SeqCst);
            self.thread.iter().for_each(|thread| thread.thread().unpark());
        }
    }

    /// A name for a group.
    pub(super) fn new_id(&self) -> u32 {
        let groups = &mut *locked(&self.shared.groups);
        loop {
            groups.last_id = groups.last_id.wrapping_add(1);
            if groups.last_id != group::NO_ID && !groups.all.contains_key(&groups.last_id) {
                return groups.last_id;
            }
        }
    }

    /// Starts a group's join.
    pub(super) fn add(&self, id: u32, group: Group) -> Outcome {
        let groups = &mut *locked(&self.shared.groups);
        if groups.busy.iter().any(|other| groups.all[other].joins_like(&group)) {
            self.shared.drive(groups);
            return Err(AGAIN);
        }
        groups.all.insert(id, group);
        self.wake(groups, id);
        Ok(())
    }

    /// Has `post` give a group a call.
    pub(super) fn post(&self, id: u32, post: impl FnOnce(&mut Group) -> Outcome) -> Outcome {
        let groups = &mut *locked(&self.shared.groups);
        let posted = post(groups.all.get_mut(&id).ok_or(INVALID)?);
        match posted {
            Ok(()) => self.wake(groups, id),
            Err(AGAIN) => self.shared.drive(groups),
            Err(_) => {}
        }
        posted
    }

    fn wake(&self, groups: &mut Groups, id: u32) {
        if !groups.busy.contains(&id) {
            groups.busy.push(id);
        }
        self.shared.advance(groups);
        self.shared.attend();
    }

    /// Ends a group's calls, and returns once none uses the program's memory. Cancelling bounds the wait.
    pub(super) fn remove(&self, id: u32) {
        loop {
            let mut groups = locked(&self.shared.groups);
            let Some(group) = groups.all.get_mut(&id) else { return };
            group.close();
            self.shared.drive(&mut groups);
            if !groups.busy.contains(&id) {
                groups.all.remove(&id);
                return;
            }
            drop(groups);
            thread::sleep(CLOSING_NAP);
        }
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        let Some(thread) = self.thread.take() else { return };
        if self.process != std::process::id() {
            return std::mem::forget(thread);
        }
        self.shared.stopping.store(true, SeqCst);
        self.shared.queue.signal();
        thread.thread().unpark();
        let _ = thread.join();
    }
}
