//! A copy, from the side that asked for it.

use std::io::{IsTerminal, Write, stderr};
use std::os::unix::ffi::OsStrExt;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use ferrofab_services::stream::Stream;

use crate::args::Copy;
use crate::place::{Base, last_name};
use crate::receive::Receiver;
use crate::report::{Report, say};
use crate::send::Sender;
use crate::wire::{self, GREETING, Reply, Request};

fn connect(copy: &Copy) -> Result<Stream> {
    let address = copy.network.address(&copy.host);
    // A mistake on this side is no reason to doubt the server.
    ferrofab::discover(&copy.network.hints())?;
    let (connected, waited) = mpsc::channel::<()>();
    thread::spawn(move || {
        if waited.recv_timeout(Duration::from_secs(3)) == Err(RecvTimeoutError::Timeout)
            && stderr().is_terminal()
        {
            say("waiting for the server, which may have no place free");
        }
    });
    let stream = Stream::connect(&address, &copy.network.options());
    drop(connected);
    stream.with_context(|| {
        format!(
            "cannot connect to {address}, where `fabcp serve` must run with the same provider and job key"
        )
    })
}

fn open(copy: &Copy, request: &Request) -> Result<Stream> {
    let mut stream = connect(copy)?;
    stream.write_all(&GREETING)?;
    wire::send(&mut stream, request)?;
    wire::receive::<Reply>(&mut stream)?.map_err(|why| anyhow!(why))?;
    Ok(stream)
}

/// Returns whether everything was copied.
pub fn run(copy: &Copy) -> Result<bool> {
    let Copy { sources, destination, flags, .. } = copy;
    let (many, flags, report) = (sources.len() > 1, *flags, &mut Report::with_bar());
    if copy.push {
        let request = Request::Push { destination: destination.as_os_str().as_bytes().into(), many, flags };
        Sender { stream: &mut open(copy, &request)?, report, flags }.run(&Base::Anywhere, sources)?;
    } else {
        let target = Base::Anywhere.target(destination, many, flags.parents)?;
        let joined = sources.iter().map(|source| source.as_os_str().as_bytes()).collect::<Vec<_>>().join(&0);
        let stream = &mut open(copy, &Request::Pull { sources: joined, flags })?;
        let asked_for = |name: &_| sources.iter().any(|source| last_name(source).unwrap_or_default() == name);
        Receiver { stream, report }.run(&target, destination, asked_for)?;
    }
    Ok(report.troubles == 0)
}
