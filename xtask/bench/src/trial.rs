//! What is measured, on what, and by whom.

use clap::ValueEnum;
use serde::{Deserialize, Serialize};

/// The messages in flight in a bandwidth run.
pub const WINDOW: u64 = 64;

/// From this size up, fabtest reuses one receive buffer unless it is told not to.
pub const LARGE: u64 = 64 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
pub enum Provider {
    Shm,
    /// On one host, beside the peers' shared memory.
    Auto,
    Tcp,
    Verbs,
}

impl Provider {
    pub fn name(self) -> &'static str {
        match self {
            Self::Shm => "shm",
            Self::Auto => "auto",
            Self::Tcp => "tcp",
            Self::Verbs => "verbs",
        }
    }

    pub fn shares_memory(self) -> bool {
        matches!(self, Self::Shm | Self::Auto)
    }
}

/// The kind of program whose messages every contestant imitates.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
pub enum Traffic {
    /// Directed and masked receives, varying tags, and injects with remote data
    Mpi,
    /// One exact tag from any source, and streams of sends with completions
    Rpc,
}

impl Traffic {
    pub fn name(self) -> &'static str {
        match self {
            Self::Mpi => "mpi",
            Self::Rpc => "rpc",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Work {
    Latency,
    Bandwidth,
    /// Bandwidth with a buffer for each receive of the window.
    Owned,
}

impl Work {
    pub const ALL: [Self; 3] = [Self::Latency, Self::Bandwidth, Self::Owned];

    pub fn name(self) -> &'static str {
        match self {
            Self::Latency => "latency",
            Self::Bandwidth => "bandwidth",
            Self::Owned => "bandwidth-owned",
        }
    }

    pub fn title(self) -> &'static str {
        match self {
            Self::Latency => "Latency",
            Self::Bandwidth => "Bandwidth",
            Self::Owned => "Bandwidth into 64 owned buffers",
        }
    }

    pub fn unit(self) -> &'static str {
        if self == Self::Latency { "µs" } else { "MB/s" }
    }

    /// The time of one transfer, in [`unit`](Self::unit)s.
    pub fn figure(self, size: u64, microseconds: f64) -> f64 {
        if self == Self::Latency { microseconds } else { size as f64 / microseconds }
    }

    /// Who can do this work. With no library there is one receive buffer, and no verbs.
    pub fn contestants(self, provider: Provider) -> &'static [Contestant] {
        let count = if self == Self::Owned || provider == Provider::Verbs { 3 } else { 4 };
        &[Contestant::Ferrofab, Contestant::Libfabric, Contestant::Ucx, Contestant::Floor][..count]
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Contestant {
    Ferrofab,
    Libfabric,
    Ucx,
    Floor,
}

impl Contestant {
    pub fn name(self) -> &'static str {
        match self {
            Self::Ferrofab => "ferrofab",
            Self::Libfabric => "libfabric",
            Self::Ucx => "UCX",
            Self::Floor => "no library",
        }
    }
}

/// One run of one program, on both sides.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Trial {
    pub contestant: Contestant,
    pub traffic: Traffic,
    pub work: Work,
    pub size: u64,
    /// Round trips or messages.
    pub iterations: u64,
}

/// A size in the largest unit that keeps it whole.
pub fn size_name(size: u64) -> String {
    match size.trailing_zeros() {
        20.. => format!("{} MiB", size >> 20),
        10.. => format!("{} KiB", size >> 10),
        _ => format!("{size} B"),
    }
}
