//! The edges of closing, fairness, dialling, receiving, exchanges and bursts, between domains of one process.

mod bursts;
mod closing;
mod connecting;
mod dialling;
mod exchanges;
mod fairness;
mod node;
mod receiving;
