//! The edges of closing, fairness, dialling, receiving and bursts, between domains of one process.

mod bursts;
mod closing;
mod connecting;
mod dialling;
mod fairness;
mod node;
mod receiving;
