//! Which ranks share a host, and the teams that follow from that.
//!
//! A call has two levels: the ranks of each host, and one leader from each host. Where that gains nothing, every rank
//! counts as a host of its own, so the first level has no steps.

use std::collections::BTreeMap;

/// The ranks that run an algorithm together, numbered from 0.
#[derive(Clone, Copy)]
pub(super) struct Team<'a> {
    pub me: usize,
    pub size: usize,
    /// They reach each other through memory.
    pub near: bool,
    members: Members<'a>,
}

#[derive(Clone, Copy)]
enum Members<'a> {
    /// Consecutive ranks from this one.
    From(usize),
    /// In ascending order.
    Listed(&'a [usize]),
    /// A root leads its own host, so that its data takes no extra hop.
    Leaders { first: &'a [usize], root_host: usize, root: usize },
}

impl Team<'_> {
    /// The rank of member `index`, which wraps round.
    pub fn rank(self, index: usize) -> usize {
        let index = index % self.size;
        match self.members {
            Members::From(first) => first + index,
            Members::Listed(ranks) => ranks[index],
            Members::Leaders { root_host, root, .. } if index == root_host => root,
            Members::Leaders { first, .. } => first[index],
        }
    }

    pub fn index_of(self, rank: usize) -> Option<usize> {
        (0..self.size).find(|index| self.rank(*index) == rank)
    }
}

#[derive(Debug)]
pub(crate) struct Hosts {
    rank: usize,
    size: usize,
    pub share_memory: bool,
    is_one: bool,
    shared: Option<Shared>,
}

/// Several hosts, of which some have several ranks. They are numbered in the order of their first ranks.
#[derive(Debug)]
struct Shared {
    host_of: Vec<u32>,
    /// The first rank of each host, and then the group's size.
    first: Vec<usize>,
    /// The ranks of this one.
    local: Vec<usize>,
    /// Whether each host's ranks follow one another.
    consecutive: bool,
}

impl Hosts {
    pub fn new<H: Ord>(rank: usize, hosts: impl IntoIterator<Item = H>) -> Self {
        let mut numbers = BTreeMap::new();
        let mut first = Vec::new();
        let number = |(rank, host)| {
            *numbers.entry(host).or_insert_with(|| {
                first.push(rank);
                first.len() as u32 - 1
            })
        };
        let host_of: Vec<u32> = hosts.into_iter().enumerate().map(number).collect();
        let size = host_of.len();
        assert!(rank < size, "there is no rank {rank} among {size}");
        let is_one = first.len() == 1;
        let shared = (first.len() > 1 && first.len() < size).then(|| {
            first.push(size);
            let local = (0..size).filter(|other| host_of[*other] == host_of[rank]).collect();
            Shared { consecutive: host_of.is_sorted(), host_of, first, local }
        });
        Self { rank, size, share_memory: false, is_one, shared }
    }

    #[inline]
    pub fn size(&self) -> usize {
        self.size
    }

    pub(super) fn all(&self) -> Team<'_> {
        Team {
            me: self.rank,
            size: self.size,
            near: self.is_one && self.share_memory,
            members: Members::From(0),
        }
    }

    fn alone(&self) -> Team<'_> {
        Team { me: 0, size: 1, near: false, members: Members::From(self.rank) }
    }

    pub(super) fn host_of(&self, rank: usize) -> usize {
        self.shared.as_ref().map_or(rank, |shared| shared.host_of[rank] as usize)
    }

    /// This host's ranks, and the leaders if this rank is one.
    pub(super) fn levels(&self, root: usize) -> (Team<'_>, Option<Team<'_>>) {
        let Some(Shared { first, local, .. }) = &self.shared else { return (self.alone(), Some(self.all())) };
        let me = local.partition_point(|other| *other < self.rank);
        let members = Members::Leaders { first, root_host: self.host_of(root), root };
        let leaders = Team { me: self.host_of(self.rank), size: first.len() - 1, near: false, members };
        let local = Team { me, size: local.len(), near: self.share_memory, members: Members::Listed(local) };
        (local, (leaders.rank(leaders.me) == self.rank).then_some(leaders))
    }

    /// As [`levels`](Self::levels), for calls in which a host's blocks must lie together. It also gives where each
    /// host's ranks start, unless every rank is on its own.
    pub(super) fn consecutive_levels(&self) -> (Team<'_>, Option<Team<'_>>, Option<&[usize]>) {
        match &self.shared {
            Some(shared) if shared.consecutive => {
                let (local, leaders) = self.levels(0);
                (local, leaders, Some(&shared.first))
            }
            _ => (self.alone(), Some(self.all()), None),
        }
    }
}
