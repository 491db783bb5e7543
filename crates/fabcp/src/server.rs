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
use ferrofab_services::stream::Listener;

use crate::args::Serve;
use crate::connection::Connection;
use crate::place::Base;
use crate::receive::{self, Tree};
use crate::report::{Report, say};
use crate::send::{self, Walk};
use crate::wire::{Extension, GREETING, Reply, Request, VERSION};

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

fn refuse(connection: &mut Connection, why: String) -> Result<()> {
    connection.send(&Reply::Err(why.clone()))?;
    connection.flush()?;
    bail!(why)
}

fn agree(connection: &mut Connection) -> Result<()> {
    match connection.version {
        1 => connection.send(&Reply::Ok(())),
        version => connection.send(&(Reply::Ok(()), version)),
    }
}

/// Reads the request, and settles on a version.
fn request(connection: &mut Connection) -> Result<Request> {
    let (mut request, extension) = connection.receive_extended::<Request, Extension>()?;
    if let Some(extension) = extension.filter(|it| it.version > 1) {
        let (Request::Push { flags, .. } | Request::Pull { flags, .. }) = &mut request;
        flags.links = extension.links;
        flags.skip_unchanged = extension.skip_unchanged;
        connection.version = extension.version.min(VERSION);
    }
    Ok(request)
}

fn attend(connection: &mut Connection, root: &Base, report: &mut Report) -> Result<()> {
    let mut greeting = [0; GREETING.len()];
    connection.stream.set_read_timeout(Some(SILENCE));
    connection.stream.read_exact(&mut greeting).context("no request came")?;
    if greeting != GREETING {
        return refuse(
            connection,
            format!("this server speaks only versions 1 to {VERSION} of fabcp's protocol"),
        );
    }
    let request = request(connection)?;
    connection.stream.set_read_timeout(Some(STALL));
    connection.stream.set_write_timeout(Some(STALL));
    match request {
        Request::Push { destination, many, flags } => {
            let path = Path::new(OsStr::from_bytes(&destination));
            match root.target(path, many, flags.parents).and_then(|to| Tree::new(to, path, None, flags)) {
                Err(error) => refuse(connection, format!("{error:#}")),
                Ok(tree) => {
                    agree(connection)?;
                    receive::run(connection, tree, report)
                }
            }
        }
        Request::Pull { sources, flags } => {
            let paths = sources.split(|byte| *byte == 0).map(|path| PathBuf::from(OsStr::from_bytes(path)));
            if paths.clone().nth(MOST_SOURCES).is_some() {
                return refuse(
                    connection,
                    format!("more than {MOST_SOURCES} sources were named; -r copies a whole folder"),
                );
            }
            agree(connection)?;
            send::run(connection, &mut Walk::new(root, &paths.collect::<Vec<_>>(), flags), report)
        }
    }
}

/// Takes its turn at the listener, serves that client, and starts again.
fn work(listener: &Mutex<Listener>, root: &Base) {
    while let Ok(accepted) = listener.lock().map(|mut listener| listener.accept()) {
        match accepted.and_then(|stream| Ok((Report::for_client(stream.peer_address()?), stream))) {
            Ok((mut report, stream)) => {
                attend(&mut Connection::new(stream), root, &mut report)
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
