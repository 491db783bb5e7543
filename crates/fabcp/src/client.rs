//! A copy, from the side that asked for it.

use std::io::{IsTerminal, Write, stderr};
use std::os::unix::ffi::OsStrExt;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use ferrofab_services::stream::Stream;

use crate::args::{Copy, Flags};
use crate::connection::Connection;
use crate::place::{Base, last_name};
use crate::receive::{self, Tree};
use crate::report::{Report, say};
use crate::send::{self, Item, Walk};
use crate::wire::{Extension, GREETING, Reply, Request, VERSION};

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

fn open(copy: &Copy, request: &Request) -> Result<Connection> {
    let Flags { links, skip_unchanged, .. } = copy.flags;
    let mut stream = connect(copy)?;
    stream.write_all(&GREETING)?;
    let mut connection = Connection::new(stream);
    connection.send(&(request, Extension { version: VERSION, links, skip_unchanged }))?;
    let (reply, version) = connection.receive_extended::<Reply, u8>()?;
    reply.map_err(|why| anyhow!(why))?;
    connection.version = version.unwrap_or(1);
    ensure!((1..=VERSION).contains(&connection.version), "the server chose a version that was not offered");
    for (given, flag) in [(links, "--links"), (skip_unchanged, "--skip-unchanged")] {
        if given && connection.version == 1 {
            say(format_args!("the server's fabcp is too old for {flag}, which has no effect"));
        }
    }
    Ok(connection)
}

fn push(copy: &Copy, report: &mut Report) -> Result<()> {
    let destination = copy.destination.as_os_str().as_bytes().into();
    let request = Request::Push { destination, many: copy.sources.len() > 1, flags: copy.flags };
    let connection = &mut open(copy, &request)?;
    let links = copy.flags.links && connection.version > 1;
    let walk = &mut Walk::new(&Base::Anywhere, &copy.sources, Flags { links, ..copy.flags });
    if let Err(error) = send::run(connection, walk, report) {
        report.stop(format_args!("{error:#}"));
        report.tally.found += walk.filter(Item::counts).count() as u64;
    }
    Ok(())
}

fn pull(copy: &Copy, report: &mut Report) -> Result<()> {
    let Copy { sources, destination, flags, .. } = copy;
    let target = Base::Anywhere.target(destination, sources.len() > 1, flags.parents)?;
    let joined = sources.iter().map(|source| source.as_os_str().as_bytes()).collect::<Vec<_>>().join(&0);
    let connection = &mut open(copy, &Request::Pull { sources: joined, flags: *flags })?;
    let names = sources.iter().map(|source| last_name(source).unwrap_or_default().to_owned()).collect();
    let tree = Tree::new(target, destination, Some(names), *flags)?;
    if let Err(error) = receive::run(connection, tree, report) {
        report.stop(format_args!("{error:#}"));
        report.tally.partial = true;
    }
    Ok(())
}

/// Returns whether everything was copied.
pub fn run(copy: &Copy) -> Result<bool> {
    let report = &mut Report::with_bar();
    if copy.push {
        push(copy, report)?;
    } else {
        pull(copy, report)?;
    }
    if report.stopped {
        report.note(format_args!("the copy stopped early: {}", report.tally));
    }
    Ok(report.troubles == 0)
}
