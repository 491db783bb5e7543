//! `fabcp serve`: a thread and a set of buffers for each of a bounded number of clients.

use std::ffi::OsStr;
use std::io::{Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use cap_std::fs::Dir;
use ferrofab::Address;
use ferrofab_services::stream::{Listener, Stream};

use crate::args::Serve;
use crate::place::Base;
use crate::receive::Receiver;
use crate::report::{Report, say};
use crate::send::Sender;
use crate::wire::{self, GREETING, Reply, Request};

/// How long a client may hold a place without saying what it wants.
const SILENCE: Duration = Duration::from_secs(30);
/// How long it may then hold one and get no further, as when it is suspended. Syncing a large file takes minutes.
const STALL: Duration = Duration::from_secs(10 * 60);
const MOST_SOURCES: usize = 100_000;

fn check_exposure(serve: &Serve, address: &str) -> Result<()> {
    let hints = serve.network.hints();
    let settings = ferrofab::providers().into_iter().flat_map(|provider| provider.settings());
    let keyed = settings
        .filter(|each| each.name.starts_with("job_key"))
        .any(|each| !hints.settings.text(each).is_empty());
    let private =
        Address::resolve(address)?.iter().all(|each| each.socket().is_some_and(|it| it.ip().is_loopback()));
    ensure!(
        keyed || private,
        "other hosts could reach {address}, so it needs a job key: give --key-file, or set FERROFAB_JOB_KEY"
    );
    Ok(())
}

fn refuse(stream: &mut Stream, why: String) -> Result<()> {
    wire::send(stream, &Reply::Err(why.clone()))?;
    bail!(why)
}

fn attend(stream: &mut Stream, root: &Base, report: &mut Report) -> Result<()> {
    let mut greeting = [0; GREETING.len()];
    stream.set_read_timeout(Some(SILENCE));
    stream.read_exact(&mut greeting).context("no request came")?;
    if greeting != GREETING {
        return refuse(stream, "this server speaks only version 1 of fabcp's protocol".into());
    }
    let request = wire::receive(stream)?;
    stream.set_read_timeout(Some(STALL));
    stream.set_write_timeout(Some(STALL));
    match request {
        Request::Push { destination, many, flags } => {
            let path = Path::new(OsStr::from_bytes(&destination));
            match root.target(path, many, flags.parents) {
                Err(error) => refuse(stream, format!("{error:#}")),
                Ok(target) => {
                    wire::send(stream, &Reply::Ok(()))?;
                    Receiver { stream, report }.run(&target, path, |_| true)
                }
            }
        }
        Request::Pull { sources, flags } => {
            let paths = sources.split(|byte| *byte == 0).map(|path| PathBuf::from(OsStr::from_bytes(path)));
            if paths.clone().nth(MOST_SOURCES).is_some() {
                return refuse(
                    stream,
                    format!("more than {MOST_SOURCES} sources were named; -r copies a whole folder"),
                );
            }
            wire::send(stream, &Reply::Ok(()))?;
            Sender { stream, report, flags }.run(root, &paths.collect::<Vec<_>>())
        }
    }
}

/// Takes its turn at the listener, serves that client, and starts again.
fn work(listener: &Mutex<Listener>, root: &Base) {
    while let Ok(accepted) = listener.lock().map(|mut listener| listener.accept()) {
        match accepted.and_then(|stream| Ok((Report::for_client(stream.peer_address()?), stream))) {
            Ok((mut report, mut stream)) => {
                attend(&mut stream, root, &mut report)
                    .unwrap_or_else(|error| report.trouble(format_args!("{error:#}")));
            }
            Err(error) => {
                say(format_args!("cannot accept a client: {error}"));
                thread::sleep(Duration::from_millis(100));
            }
        }
    }
}

pub fn run(serve: &Serve) -> Result<()> {
    let root = Dir::open_ambient_dir(&serve.root, cap_std::ambient_authority());
    let root = Base::Root(root.with_context(|| format!("cannot open the root {:?}", serve.root))?);
    let address = serve.network.address(&serve.bind);
    check_exposure(serve, &address)?;
    let listener = Listener::bind(&address, &serve.network.options())
        .with_context(|| format!("cannot listen at {address}"))?;
    writeln!(std::io::stdout(), "serving {:?} at {}", serve.root, listener.address())?;
    let listener = Mutex::new(listener);
    thread::scope(|scope| {
        for _ in 1..serve.clients {
            if let Err(error) = thread::Builder::new().spawn_scoped(scope, || work(&listener, &root)) {
                say(format_args!("serving fewer clients at once, since no more threads start: {error}"));
                break;
            }
        }
        work(&listener, &root);
    });
    bail!("the listener has failed")
}
