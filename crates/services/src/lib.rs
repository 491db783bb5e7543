//! What middleware keeps rewriting, once and for every provider of ferrofab: [job start-up](job), a
//! [stream socket](stream) and [published memory](published).
//!
//! All of it uses ferrofab's public, safe API and nothing else.
#![forbid(unsafe_code)]
#![warn(missing_debug_implementations)]

pub mod job;
mod meeting;
pub mod published;
pub mod stream;
