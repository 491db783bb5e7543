//! Where each rank of the job is, and which are lost. Ranks here are the job's, not a group's.

use std::collections::BTreeMap;
use std::sync::Arc;

use ferrofab::{Address, AddressVector, ErrorKind, Fault, Peer, Result};

/// In place of an entry of the address vector.
const UNKNOWN: u32 = u32::MAX;

#[derive(Clone)]
pub struct Directory {
    vector: Arc<dyn AddressVector>,
    /// The entry of each rank. A rank's neighbours are inserted first, so it is not the rank.
    entries: Vec<u32>,
    /// The rank of each entry.
    ranks: Vec<u32>,
    /// A link that breaks may take completed sends with it, so its rank stays lost even if it could be dialled again.
    lost: BTreeMap<usize, Fault>,
}

impl Directory {
    pub fn new(vector: Arc<dyn AddressVector>, size: usize) -> Self {
        Self { vector, entries: vec![UNKNOWN; size], ranks: Vec::new(), lost: BTreeMap::new() }
    }

    pub fn insert(&mut self, rank: usize, address: &Address) -> Result<()> {
        let entry = self.vector.insert(address)?.index();
        self.entries[rank] = entry;
        self.ranks.resize(self.ranks.len().max(entry as usize + 1), UNKNOWN);
        self.ranks[entry as usize] = rank as u32;
        Ok(())
    }

    pub fn vector(&self) -> &Arc<dyn AddressVector> {
        &self.vector
    }

    #[inline]
    pub fn peer(&self, rank: usize) -> Result<Peer, Fault> {
        match self.entries[rank] {
            UNKNOWN => Err(Fault::new(ErrorKind::UnknownPeer, &"its address is not known")),
            entry => Ok(Peer::from_index(entry)),
        }
    }

    #[inline]
    pub fn rank(&self, peer: Option<Peer>) -> Option<usize> {
        self.ranks.get(peer?.index() as usize).filter(|rank| **rank != UNKNOWN).map(|rank| *rank as usize)
    }

    /// Records the loss of `rank`, if `fault` means that.
    pub fn note(&mut self, rank: usize, fault: Fault) {
        use ErrorKind::{PeerClosed, PeerLost, TimedOut, Unreachable};
        if matches!(fault.kind(), PeerLost | PeerClosed | Unreachable | TimedOut) {
            self.lose(rank, fault);
        }
    }

    pub fn lose(&mut self, rank: usize, fault: Fault) {
        self.lost.entry(rank).or_insert(fault);
    }

    #[inline]
    pub fn has_losses(&self) -> bool {
        !self.lost.is_empty()
    }

    pub fn loss(&self, rank: usize) -> Option<Fault> {
        self.lost.get(&rank).copied()
    }

    pub fn losses(&self) -> impl Iterator<Item = (usize, Fault)> {
        self.lost.iter().map(|(rank, fault)| (*rank, *fault))
    }
}

/// The job's rank for each rank of a group.
#[derive(Debug)]
pub enum Members {
    /// The whole job, which has this size.
    All(usize),
    /// The job's ranks, and the group's ranks sorted by those.
    Listed(Vec<u32>, Vec<u32>),
}

impl Members {
    /// `None` if a rank is there twice.
    pub fn listed(ranks: Vec<u32>) -> Option<Self> {
        let mut sorted: Vec<u32> = (0..ranks.len() as u32).collect();
        sorted.sort_unstable_by_key(|index| ranks[*index as usize]);
        let distinct = sorted.windows(2).all(|pair| ranks[pair[0] as usize] != ranks[pair[1] as usize]);
        distinct.then_some(Self::Listed(ranks, sorted))
    }

    /// Tells one list from another.
    pub fn digest(&self) -> u64 {
        let mix = |digest: u64, rank: usize| {
            (digest.rotate_left(26) ^ (rank as u64 + 1)).wrapping_mul(0x9e37_79b9_7f4a_7c15)
        };
        (0..self.size()).map(|rank| self.in_job(rank)).fold(0, mix)
    }

    #[inline]
    pub fn size(&self) -> usize {
        match self {
            Self::All(size) => *size,
            Self::Listed(ranks, _) => ranks.len(),
        }
    }

    #[inline]
    pub fn in_job(&self, rank: usize) -> usize {
        match self {
            Self::All(_) => rank,
            Self::Listed(ranks, _) => ranks[rank] as usize,
        }
    }

    #[inline]
    pub fn in_group(&self, job_rank: usize) -> Option<usize> {
        let Self::Listed(ranks, sorted) = self else { return Some(job_rank) };
        let found = sorted.binary_search_by_key(&job_rank, |index| ranks[*index as usize] as usize);
        found.ok().map(|at| sorted[at] as usize)
    }
}
