//! `fabcp`: copies files over any provider of ferrofab. `docs/fabcp.md` is its manual.
#![forbid(unsafe_code)]

mod args;
mod client;
mod connection;
mod contents;
mod descriptors;
mod place;
mod receive;
mod report;
mod send;
mod server;
mod status;
mod wire;

use std::process::ExitCode;

use args::Job;

fn main() -> ExitCode {
    descriptors::raise_limit();
    let outcome = match args::parse() {
        Job::Serve(serve) => server::run(&serve).map(|()| true),
        Job::Copy(copy) => client::run(&copy),
    };
    match outcome.inspect_err(|error| report::say(format_args!("{error:#}"))) {
        Ok(true) => ExitCode::SUCCESS,
        _ => ExitCode::FAILURE,
    }
}
