//! Parallel programs: start-up under the launchers that clusters already have, and typed messages, RMA and collectives.
//!
//! [`Job::join`] starts, and [`Job::world`] gives the [`Group`] of all ranks.
//!
//! ```
#![doc = include_str!("../../examples/jacobi.rs")]
//! ```

mod awaited;
mod collectives;
mod data;
mod exchange;
mod group;
mod hub;
mod join;
mod launcher;
mod mesh;
#[cfg(doctest)]
mod misuse;
mod options;
mod placement;
mod pmi;
mod pmix;
mod request;
mod roster;
mod scope;
mod store;
mod window;

use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

pub use awaited::Pending;
pub use data::{Column, Data, DataMut, Strided};
use ferrofab::{
    Address, AddressVector, CompletionQueue, Domain, Endpoint, Error, ErrorKind, Fabric, Hints, Peer, Result,
};
pub use group::Group;
use launcher::Launcher;
use mesh::{Call, Gathered, Mesh};
pub use options::Options;
pub use request::{Request, Status};
pub use scope::Scope;
pub use window::{Target, Window};

/// This process's place in a parallel job. A program works on its [`world`](Self::world), and middleware on its RDM
/// [`endpoint`](Self::endpoint), which reaches every rank. Neither takes the other's messages or completions.
///
/// End it with [`finish`](Self::finish). To the launcher, a rank that ends without that has crashed.
///
/// # Collective calls
///
/// Every rank makes the same collective calls in the same order. They progress the [domain](Self::domain)
/// while they wait, and have an endpoint and a queue of their own, so they take no message or completion of
/// the program's. They wait as long as it takes for a rank that is alive. When one is lost they fail on all
/// the others, and so does every later one. The job's endpoint still reaches the ranks that are left.
pub struct Job {
    mesh: Mutex<Mesh>,
    world: Group,
    /// Whom to tell of the end. A job that was joined by an exchange has nobody.
    launcher: Option<Launcher>,
    hints: Hints,
    key: Option<String>,
    fabric: Arc<dyn Fabric>,
    domain: Arc<dyn Domain>,
    peers: Arc<dyn AddressVector>,
    queue: Arc<dyn CompletionQueue>,
    endpoint: Arc<dyn Endpoint>,
}

impl Job {
    fn mesh(&self) -> MutexGuard<'_, Mesh> {
        self.mesh.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// This process's number, from 0.
    pub fn rank(&self) -> usize {
        self.world.rank()
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.world.size()
    }

    /// All the ranks, for typed messages, windows and collectives.
    pub fn world(&self) -> &Group {
        &self.world
    }

    /// What posts on the [endpoint](Self::endpoint) call `rank`. Its [`index`](Peer::index) is the rank.
    pub fn peer(&self, rank: usize) -> Peer {
        // No job is that large, so a post that names it is refused.
        Peer::from_index(rank.try_into().unwrap_or(u32::MAX))
    }

    /// This rank's endpoint.
    pub fn endpoint(&self) -> &Arc<dyn Endpoint> {
        &self.endpoint
    }

    /// Where the endpoint's operations complete.
    pub fn queue(&self) -> &Arc<dyn CompletionQueue> {
        &self.queue
    }

    /// The endpoint of every rank, this one too, in order.
    pub fn peers(&self) -> &Arc<dyn AddressVector> {
        &self.peers
    }

    /// The endpoint's domain.
    pub fn domain(&self) -> &Arc<dyn Domain> {
        &self.domain
    }

    /// The domain's fabric.
    pub fn fabric(&self) -> &Arc<dyn Fabric> {
        &self.fabric
    }

    /// The hints that opened the fabric, with the job key. They open other fabrics and services to this job alone.
    pub fn hints(&self) -> &Hints {
        &self.hints
    }

    /// The secret that was drawn for this job, and that the fabric asks of its peers. There is none if the
    /// hints or the environment set a key already, or the provider has no job keys.
    pub fn key(&self) -> Option<&str> {
        self.key.as_deref()
    }

    /// Returns once every rank has called it. It is collective. It completes none of the program's operations.
    ///
    /// This and [`all_gather`](Self::all_gather) serve middleware as it starts, and are apart from the calls of the [`world`](Self::world).
    pub fn barrier(&self) -> Result<()> {
        self.mesh().barrier(Call::Barrier)
    }

    /// Gives every rank the `bytes` of each, in rank order. It is collective. Lengths may differ, up to 64 KiB,
    /// but each rank's costs as much as the longest.
    pub fn all_gather(&self, bytes: &[u8]) -> Result<Vec<Vec<u8>>> {
        Ok(self.mesh().all_gather(Call::Gather, bytes, &[])?.shares().map(<[u8]>::to_vec).collect())
    }

    /// Fills the empty `peers` with a further `endpoint` of every rank, so that [`peer`](Self::peer) holds
    /// for it too. It is collective. Use it for an endpoint with counters, shared contexts or its own domain.
    pub fn exchange_addresses(&self, endpoint: &dyn Endpoint, peers: &dyn AddressVector) -> Result<()> {
        exchange_addresses(&mut self.mesh(), endpoint, peers, &[]).map(drop)
    }

    /// After a collective call has failed, the first rank that was found gone. Ranks may differ on that once some
    /// have left because of the failure.
    pub fn failed_rank(&self) -> Option<usize> {
        self.mesh().failed_rank().or_else(|| self.world.failed_rank())
    }

    /// Waits for every rank, closes the endpoint, and tells the launcher that this rank has ended in good
    /// order. It is collective, but does the rest even if a rank is lost.
    pub fn finish(mut self) -> Result<()> {
        let met = self.mesh().finish();
        met.and(self.endpoint.close()).and(self.launcher.as_mut().map_or(Ok(()), Launcher::finish))
    }
}

/// Also gathers a `trailer` from each rank.
fn exchange_addresses(
    mesh: &mut Mesh,
    endpoint: &dyn Endpoint,
    peers: &dyn AddressVector,
    trailer: &[u8],
) -> Result<Gathered> {
    // A rank without an address takes part all the same, and fails every rank.
    let own = endpoint.address();
    let all =
        mesh.all_gather(Call::Addresses, &own.as_ref().map(Address::to_bytes).unwrap_or_default(), trailer)?;
    own?;
    for (rank, bytes) in all.shares().enumerate() {
        let named = |error: Error| Error::new(error.kind(), format!("rank {rank}: {}", error.message()));
        let address = Address::from_bytes(bytes).map_err(named)?;
        let peer = peers.insert(&address).map_err(named)?;
        if peer != Peer::from_index(rank as u32) {
            let why = format!("rank {rank}'s address {address} became entry {}", peer.index());
            return Err(Error::new(ErrorKind::InUse, why).advise(
                "start with an empty address vector, and choose a network on which hosts' addresses differ",
            ));
        }
    }
    Ok(all)
}

impl fmt::Debug for Job {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Job(rank {} of {} on {})", self.rank(), self.size(), self.fabric.info().provider)
    }
}
