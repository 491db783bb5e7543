//! What a run asks of its cases, and what a benchmark answers.

use std::time::Duration;

use serde::{Deserialize, Serialize};

/// What the command line asks of a case. Both sides have the same.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Options {
    /// How long a wait may last while neither side gets anywhere.
    pub timeout: Duration,
    /// Seeds the payloads, and whatever a case chooses at random.
    pub seed: u64,
    /// The message sizes. With none, the case chooses.
    pub sizes: Vec<usize>,
    /// How many transfers to make.
    pub iterations: Option<u64>,
    /// How many transfers a benchmark makes before it starts the clock.
    pub warmup: Option<u64>,
    /// How many transfers to have in flight.
    pub window: Option<usize>,
    /// How many endpoints each side opens.
    pub endpoints: Option<usize>,
    /// Whether `shared_ctx` shares a transmit context.
    pub(crate) shared_transmit: bool,
    /// Whether `shared_ctx` shares a receive context.
    pub(crate) shared_receive: bool,
    /// The operation of `rma_bw`.
    pub(crate) rma_operation: Option<RmaOperation>,
    /// What a benchmark's messages imitate.
    #[serde(default = "Traffic::of_older_clients")]
    pub(crate) traffic: Traffic,
    /// Whether a benchmark checks every byte.
    pub verify: bool,
    /// Whether a bandwidth test receives large messages into a window of owned buffers.
    pub(crate) owned_buffers: bool,
    /// Whether a ping-pong makes a second pass, which times each round trip.
    pub(crate) percentiles: bool,
    /// Whether a benchmark is being measured, and not merely checked with a few transfers.
    pub(crate) measure: bool,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            timeout: Duration::from_secs(60),
            seed: 1,
            sizes: Vec::new(),
            iterations: None,
            warmup: None,
            window: None,
            endpoints: None,
            shared_transmit: true,
            shared_receive: true,
            rma_operation: None,
            traffic: Traffic::Mpi,
            verify: false,
            owned_buffers: false,
            percentiles: false,
            measure: false,
        }
    }
}

/// What `rma_bw` does to the server's window.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum RmaOperation {
    /// Writes it.
    Write,
    /// Reads it.
    Read,
    /// Writes it with remote completion data.
    WriteData,
}

/// The kind of program whose messages a benchmark imitates.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Traffic {
    /// Receives are directed and masked, tags vary, messages carry remote data, and what fits is injected.
    Mpi,
    /// Receives take one exact tag from any source, and each send of a window owes a completion.
    Rpc,
}

impl Traffic {
    /// What a client posts if its version has no such option.
    fn of_older_clients() -> Self {
        Self::Rpc
    }
}

/// What a benchmark found at one size.
#[derive(Clone, Debug, Serialize)]
pub(crate) struct Measurement {
    pub size: usize,
    /// The round trips of a ping-pong, or the transfers of a bandwidth test.
    pub iterations: u64,
    /// For a ping-pong, half a round trip.
    pub usec_per_xfer: f64,
    pub mb_per_sec: f64,
    #[serde(flatten)]
    pub percentiles: Option<Percentiles>,
}

/// Half round trips.
#[derive(Clone, Debug, Serialize)]
pub(crate) struct Percentiles {
    pub usec_p50: f64,
    pub usec_p99: f64,
    pub usec_p999: f64,
    pub usec_max: f64,
}
