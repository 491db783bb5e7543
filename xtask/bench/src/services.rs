//! `cargo xtask bench services`: the stream socket beside `TcpStream`, and fabcp beside rsync's daemon.

use std::fs::{self, File};
use std::io::{self, Read};
use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use xtask::process::Run;
use xtask::workspace::{Built, cargo};
use xtask::{apt, command};

use crate::report::{cell, number};
use crate::sweep::Spread;

const FILE_SIZE: u64 = 2 << 30;
const COPY_ROUNDS: usize = 7;

/// Prints a row of a Markdown table, from each round's pair of times in seconds.
fn row(name: &str, (unit, scale): (&str, f64), rounds: &[[f64; 2]]) {
    let spread = |figure: &dyn Fn(&[f64; 2]) -> f64| cell(Spread::of(rounds.iter().map(figure)));
    let [ours, theirs] = [0, 1].map(|side| spread(&|round| round[side] * scale));
    println!("| {name}, {unit} | {ours} | {theirs} | {} |", spread(&|[ours, theirs]| theirs / ours));
}

fn streams() -> Result<()> {
    let output =
        cargo("bench --quiet --package ferrofab-benches --bench stream").stderr(Stdio::inherit()).read()?;
    let parse = |line| match str::split(line, '\t').collect::<Vec<_>>()[..] {
        [name, ours, theirs] => Some((name, [ours.parse().ok()?, theirs.parse().ok()?])),
        _ => None,
    };
    let rounds: Vec<(&str, [f64; 2])> =
        output.lines().map(parse).collect::<Option<_>>().context("a malformed time")?;
    for rounds in rounds.chunk_by(|one, other| one.0 == other.0) {
        let times: Vec<_> = rounds.iter().map(|round| round.1).collect();
        row(&format!("Stream against `TcpStream`: {}", rounds[0].0), ("µs", 1e6), &times);
    }
    Ok(())
}

struct Daemon(Child, String);

impl Daemon {
    /// Starts what `command` makes of a free port, and waits until that is open.
    fn start(command: impl FnOnce(&str) -> Command) -> Result<Self> {
        let address = TcpListener::bind("127.0.0.1:0")?.local_addr()?;
        let (port, start) = (address.port().to_string(), Instant::now());
        let daemon = Self(command(&port).stdin(Stdio::null()).stdout(Stdio::null()).spawn()?, port);
        while TcpStream::connect(address).is_err() {
            ensure!(start.elapsed() < Duration::from_secs(10), "a server did not start");
            std::thread::sleep(Duration::from_millis(10));
        }
        Ok(daemon)
    }

    fn peak_kibibytes(&self) -> Result<f64> {
        let status = fs::read_to_string(format!("/proc/{}/status", self.0.id()))?;
        let peak = status
            .lines()
            .find_map(|line| line.strip_prefix("VmHWM:")?.split_whitespace().next()?.parse().ok());
        peak.context("the kernel gave no peak")
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        let _ = self.0.kill().and(self.0.wait());
    }
}

fn copies(fabcp: &Path) -> Result<()> {
    let folder = tempfile::tempdir_in("/dev/shm")?;
    let [source, root, config, peak] =
        ["file", "root", "rsyncd.conf", "peak"].map(|name| folder.path().join(name));
    fs::create_dir(&root)?;
    io::copy(&mut File::open("/dev/urandom")?.take(FILE_SIZE), &mut File::create(&source)?)?;
    let owner = std::os::unix::fs::MetadataExt::uid(&fs::metadata(&root)?);
    let as_root = if owner == 0 { "uid = 0\ngid = 0\n" } else { "" };
    fs::write(
        &config,
        format!(
            "use chroot = no\nlog file = /dev/null\n{as_root}[root]\npath = {}\nread only = no\n",
            root.display()
        ),
    )?;

    let ours = Daemon::start(|port| command!(fabcp, "serve", "-p", "tcp", "--root", &root, "--port", port))?;
    let config = format!("--config={}", config.display());
    let theirs = Daemon::start(|port| {
        command!("rsync", "--daemon", "--no-detach", "--address=127.0.0.1", "--port", port, config)
    })?;
    let mut clients = [
        command!(
            "time",
            "--format=%M",
            "--output",
            &peak,
            fabcp,
            "-p",
            "tcp",
            "--port",
            &ours.1,
            &source,
            "127.0.0.1:"
        ),
        command!("rsync", "--whole-file", "--port", &theirs.1, &source, "127.0.0.1::root/"),
    ];
    let mut rounds = [[0.0; 2]; COPY_ROUNDS];
    for round in &mut rounds {
        for (time, client) in round.iter_mut().zip(&mut clients) {
            let start = Instant::now();
            client.run()?;
            *time = start.elapsed().as_secs_f64();
            command!("cmp", &source, root.join("file")).run()?;
            fs::remove_file(root.join("file"))?;
        }
    }
    row("fabcp against rsync: 2 GiB, tmpfs to tmpfs over tcp", ("s", 1.0), &rounds);
    let [client, server] =
        [fs::read_to_string(peak)?.trim().parse()?, ours.peak_kibibytes()?].map(|peak| number(peak / 1024.0));
    println!("\nfabcp's peak resident memory: client {client} MiB, server {server} MiB.");
    Ok(())
}

pub fn run() -> Result<()> {
    apt::install(&["rsync", "time"])?;
    let fabcp = Built::by("--release --package fabcp")?.binary("fabcp")?;
    println!("| work | ferrofab | the other | speed-up |\n|---|--:|--:|--:|");
    streams().and_then(|()| copies(&fabcp))
}
