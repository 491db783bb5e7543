//! The edges of closing, fairness, dialling, receiving, exchanges, bursts and logging, between domains of one process.

mod bursts;
mod closing;
mod connecting;
mod dialling;
mod exchanges;
mod fairness;
mod leaving;
mod logging;
mod node;
mod receiving;
