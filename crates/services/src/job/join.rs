//! The ways into a job.

use std::sync::{Arc, Mutex, PoisonError};

use ferrofab::{EndpointConfig, Error, ErrorKind, Hints, Result};

use super::exchange::Exchange;
use super::launcher::Launcher;
use super::mesh::Mesh;
use super::roster::Roster;
use super::{Job, Options};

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
            let mesh = Mesh::open(Arc::clone(&domain), rank, size)?;
            Ok((mesh, hints, key, fabric, domain, peers, queue, endpoint))
        });
        // A rank that could not open says so too, or the others would wait for it.
        let shared = roster.share_address(opened.as_ref().ok().map(|(mesh, ..)| mesh.address()));
        let (mesh, hints, key, fabric, domain, peers, queue, endpoint) = opened?;
        shared?;
        let mesh = Mutex::new(mesh);
        let mut job =
            Self { mesh, launcher: None, rank, size, hints, key, fabric, domain, peers, queue, endpoint };
        job.meet(roster).inspect_err(|_| job.mesh().linger())?;
        Ok(job)
    }

    fn meet(&mut self, roster: &mut dyn Roster) -> Result<()> {
        let mesh = self.mesh.get_mut().unwrap_or_else(PoisonError::into_inner);
        mesh.find_neighbours(|rank| roster.address_of(rank))?;
        self.exchange_addresses(&*self.endpoint, &*self.peers)
    }
}
