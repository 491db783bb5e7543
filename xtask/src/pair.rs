//! The two sides of `fabtest run`, as programs that are started apart and meet on loopback.

use std::io::{self, BufRead, BufReader};
use std::process::{Command, Stdio};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use xtask::process::Run;

/// If the sides cannot talk, every case waits out its timeout.
const LIMIT: Duration = Duration::from_secs(600);

/// With a timeout, a server also gives up on a client that never comes.
const BOTH: [&str; 4] = ["--timeout", "60", "-s", "127.0.0.1"];

/// Returns the client's output.
pub fn run(mut client: Command, mut server: Command) -> Result<String> {
    let mut server = server.args(BOTH).args(["--server", "-B", "0"]).bounded(LIMIT);
    let mut server = server.stdout(Stdio::null()).stderr(Stdio::piped()).spawn()?;
    let mut notes = BufReader::new(server.stderr.take().expect("piped"));
    let mut banner = String::new();
    notes.read_line(&mut banner)?;
    let said = thread::scope(|scope| {
        scope.spawn(|| io::copy(&mut notes, &mut io::stderr()));
        let address = banner.trim().strip_prefix("fabtest: waiting for a client at ");
        let address = address.with_context(|| format!("the server said {banner:?}"))?;
        client.args(BOTH).arg(address).bounded(LIMIT).tee()
    });
    let status = server.wait()?;
    let said = said?;
    ensure!(status.success(), "the server ended with {status}");
    Ok(said)
}
