//! What middleware keeps rewriting, once and for every provider of ferrofab: [parallel jobs](job), a
//! [stream socket](stream) and [published memory](published).
//!
//! Its API is safe. Only jobs use `unsafe` inside, to work on borrowed memory.
#![deny(unsafe_code)]
#![warn(missing_debug_implementations)]

pub mod job;
mod meeting;
pub mod published;
pub mod stream;
