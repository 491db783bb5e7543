//! The `fabtest` binary, run as its users run it. All traffic is on loopback.

mod features;
mod output;
mod processes;
mod support;
mod two_hosts;
mod usage;
