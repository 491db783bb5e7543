//! Benchmarks. Unless they are being measured, they make a few transfers and check every byte.
//!
//! The timed loops use the API as a program does, through its trait objects and with default settings.
//! For each message they allocate nothing, read no clock and count no reference.

mod bandwidth;
mod buffers;
mod driver;
mod pingpong;
mod poller;
mod rma;
mod traffic;

use ferrofab_core::Capabilities as Can;

use crate::Case;
use pingpong::Style;

cases! { __bench;
    /// The latency of messages on a connection.
    msg_pingpong: Case::new(|side| pingpong::run(side, Style::Untagged)).msg().needs(Can::MSG);
    /// The bandwidth of messages on a connection.
    msg_bw: Case::new(|side| bandwidth::run(side, false)).msg().needs(Can::MSG);
    /// The latency of untagged messages.
    rdm_pingpong: Case::new(|side| pingpong::run(side, Style::Untagged)).rdm().needs(Can::MSG);
    /// The latency of tagged messages.
    rdm_tagged_pingpong: Case::new(|side| pingpong::run(side, Style::Tagged)).rdm().needs(Can::MSG | Can::TAGGED);
    /// The bandwidth of tagged messages.
    rdm_tagged_bw: Case::new(|side| bandwidth::run(side, true)).rdm().needs(Can::MSG | Can::TAGGED);
    /// The latency of messages that are awaited on a counter.
    rdm_cntr_pingpong: Case::new(|side| pingpong::run(side, Style::Counted)).rdm().needs(Can::MSG | Can::COUNTERS);
    /// The total bandwidth of several threads, each with a domain of its own.
    rdm_bw_mt: Case::new(bandwidth::run_threads).rdm().needs(Can::MSG);
    /// The latency of RMA writes with remote completion data.
    rma_pingpong: Case::new(|side| pingpong::run(side, Style::Write)).needs(Can::MSG | Can::RMA | Can::REMOTE_DATA);
    /// The bandwidth of RMA writes, reads, or writes with data.
    rma_bw: Case::new(rma::run).needs(Can::MSG | Can::RMA);
}
