//! The ways into a job.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use ferrofab::settings::Setting;
use ferrofab::{EndpointConfig, Error, ErrorKind, Hints, Result};

use super::exchange::Exchange;
use super::hub::{Hub, Members, tags};
use super::launcher::Launcher;
use super::mesh::Mesh;
use super::placement::{self, Placement};
use super::roster::Roster;
use super::{Group, Job, Options, exchange_addresses};

impl Job {
    /// Joins the job that this process was launched in, on the best fabric that fits `hints`. With no
    /// launcher, that is a job of one. It is collective, and a launched process can do it once.
    pub fn join(hints: &Hints) -> Result<Self> {
        Self::join_with(&Options::from(hints.clone()))
    }

    /// As [`join`](Self::join), with more choices.
    pub fn join_with(options: &Options) -> Result<Self> {
        let mut launcher = Launcher::find(options.timeout)?;
        let mut job = Self::start(options, launcher.rank(), launcher.size(), &mut launcher)?;
        job.launcher = Some(launcher);
        Ok(job)
    }

    /// Joins as `rank` of `size` without a word to the launcher, so the job can live beside `MPI_Init`, or
    /// have threads for ranks. It is collective, and a process can do it any number of times.
    ///
    /// `exchange` is an all-gather: it takes this rank's bytes, and returns every rank's in rank order. In
    /// each call all ranks give the same number of bytes, so `MPI_Allgather` will do. It is not called once
    /// this has returned. It carries the job key, and [`Options::timeout`] does not limit it.
    ///
    /// ```
    /// # use ferrofab_services::job::{Job, Options};
    /// let job = Job::join_by(&Options::new(), 0, 1, |bytes| Ok(vec![bytes.to_vec()]))?;
    /// job.finish()?;
    /// # Ok::<(), ferrofab::Error>(())
    /// ```
    pub fn join_by(
        options: &Options,
        rank: usize,
        size: usize,
        exchange: impl FnMut(&[u8]) -> Result<Vec<Vec<u8>>>,
    ) -> Result<Self> {
        if rank >= size {
            return Err(Error::new(
                ErrorKind::InvalidArgument,
                format!("a job of {size} has no rank {rank}"),
            ));
        }
        Self::start(options, rank, size, &mut Exchange::new(size, exchange))
    }

    fn start(options: &Options, rank: usize, size: usize, roster: &mut dyn Roster) -> Result<Self> {
        let key = roster.share_key()?;
        let opened = options.open(key).and_then(|(fabric, hints, key)| {
            let domain = fabric.domain_with(&options.domain)?;
            let (peers, queue) = (domain.address_vector()?, domain.completion_queue()?);
            let endpoint = domain.endpoint(&EndpointConfig::rdm(&peers, &queue))?;
            let hub = Hub::open(&*fabric, Arc::clone(&domain), size, spin(&hints))?;
            Ok((hub.address()?, hub, hints, key, fabric, domain, peers, queue, endpoint))
        });
        // A rank that could not open says so too, or the others would wait for it.
        let shared = roster.share_address(opened.as_ref().ok().map(|(address, ..)| address));
        let (address, hub, hints, key, fabric, domain, peers, queue, endpoint) = opened?;
        shared?;
        let mut mesh = Mesh::new(Arc::clone(&hub), rank, size);
        let placement = mesh
            .find_neighbours(|rank| roster.address_of(rank))
            .and_then(|()| {
                exchange_addresses(
                    &mut mesh,
                    &*endpoint,
                    &*peers,
                    &placement::trailer(&address, fabric.info()),
                )
            })
            .and_then(|all| Placement::learn(&hub, &*fabric, &all))
            .inspect_err(|_| mesh.linger())?;
        let world = Group::open(&hub, (tags::WORLD, rank), Arc::new(Members::All(size)), Arc::new(placement));
        Ok(Self {
            mesh: Mutex::new(mesh),
            world,
            launcher: None,
            hints,
            key,
            fabric,
            domain,
            peers,
            queue,
            endpoint,
        })
    }
}

/// A rank usually has a core to itself, and a sleep would slow every long transfer. The setting overrides that.
fn spin(hints: &Hints) -> Duration {
    let is_set = !hints.settings.text(&Setting::new("spin_time", "", "")).is_empty();
    if is_set { Duration::ZERO } else { Duration::from_millis(1) }
}
