//! fabcp beside rsync's daemon: one large file in memory, and many small ones on a disk.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Instant;

use anyhow::{Result, ensure};
use xtask::process::Run;
use xtask::workspace::{Built, Workspace};
use xtask::{apt, command};

use crate::daemon::Daemon;
use crate::report::number;
use crate::services::row;

const LARGE_SIZE: u64 = 2 << 30;
const LARGE_ROUNDS: usize = 6;
const SMALL_FILES: u64 = 50_000;
const FILES_IN_A_FOLDER: u64 = 100;
const TREE_ROUNDS: usize = 3;
const TMPFS_MAGIC: u32 = 0x0102_1994;

/// Builds fabcp, and installs what it is timed with.
pub fn prepare() -> Result<PathBuf> {
    apt::install(&["rsync", "time"])?;
    Built::by("--release --package fabcp")?.binary("fabcp")
}

fn seconds(command: &mut Command) -> Result<f64> {
    let start = Instant::now();
    command.run()?;
    Ok(start.elapsed().as_secs_f64())
}

/// A client of `server`, which writes its peak resident memory to `peak`.
fn client(program: &Path, server: &Daemon, peak: &Path) -> Command {
    command!("time", "--format=%M", "--output", peak, program, "-p", "tcp", "--port", &server.port)
}

fn memory(peak: &Path, server: &Daemon) -> Result<String> {
    let client: f64 = fs::read_to_string(peak)?.trim().parse()?;
    Ok(format!(
        "client {} MiB, server {} MiB",
        number(client / 1024.0),
        number(server.peak_kibibytes()? / 1024.0)
    ))
}

/// Returns the memory that it took.
fn large_file(fabcp: &Path) -> Result<String> {
    let folder = tempfile::tempdir_in("/dev/shm")?;
    let [source, root, peak] = ["file", "root", "peak"].map(|name| folder.path().join(name));
    fs::create_dir(&root)?;
    io::copy(&mut File::open("/dev/urandom")?.take(LARGE_SIZE), &mut File::create(&source)?)?;
    let copy = |mut client: Command, destination: &str| {
        let time = seconds(client.arg(&source).arg(destination))?;
        command!("cmp", &source, root.join("file")).run()?;
        fs::remove_file(root.join("file"))?;
        anyhow::Ok(time)
    };

    let (server, rsync) = (Daemon::fabcp(fabcp, &root)?, Daemon::rsync(&root)?);
    let ours = || copy(client(fabcp, &server, &peak), "127.0.0.1:");
    let theirs = || copy(command!("rsync", "--whole-file", "--port", &rsync.port), "127.0.0.1::root/");
    // They take turns to go first, since memory that was just freed is cheaper to fill.
    let round = |number| match number % 2 {
        0 => Ok([ours()?, theirs()?]),
        _ => theirs().and_then(|their_time| Ok([ours()?, their_time])),
    };
    let rounds = (0..LARGE_ROUNDS).map(round).collect::<Result<Vec<_>>>()?;
    row("fabcp against rsync: 2 GiB, tmpfs to tmpfs over tcp", ("s", 1.0), &rounds);
    memory(&peak, &server)
}

/// Files of 100 bytes to 8 kB.
fn write_tree(top: &Path) -> Result<()> {
    let mut random = File::open("/dev/urandom")?;
    for number in 0..SMALL_FILES {
        let folder = top.join((number / FILES_IN_A_FOLDER).to_string());
        fs::create_dir_all(&folder)?;
        let mut bytes = vec![0; 100 + (number * 997 % 7900) as usize];
        random.read_exact(&mut bytes)?;
        fs::write(folder.join(number.to_string()), bytes)?;
    }
    Ok(())
}

/// Many at once, since a disk that discards what is freed makes each removal wait.
fn empty_tree(top: &Path) -> Result<()> {
    let folders = fs::read_dir(top)?.map(|entry| Ok(entry?.path())).collect::<Result<Vec<_>>>()?;
    let start = |share: &[PathBuf]| command!("rm", "--recursive").args(share).spawn();
    for mut removal in folders.chunks(32).map(start).collect::<io::Result<Vec<_>>>()? {
        ensure!(removal.wait()?.success(), "cannot empty {}", top.display());
    }
    Ok(())
}

/// Returns the memory that it took.
fn small_files(fabcp: &Path) -> Result<String> {
    let target = Workspace::read()?.target;
    ensure!(
        rustix::fs::statfs(&target)?.f_type as u32 != TMPFS_MAGIC,
        "{} is in memory, where a sync costs nothing: put CARGO_TARGET_DIR on a disk",
        target.display()
    );
    let folder = tempfile::tempdir_in(target)?;
    let [source, root, peak] = ["results", "root", "peak"].map(|name| folder.path().join(name));
    fs::create_dir(&root)?;
    write_tree(&source)?;
    let ours = Daemon::fabcp(fabcp, &root)?;
    let theirs = Daemon::rsync(&root)?;
    let sync = || seconds(&mut command!("sync", "--file-system", &root));

    let mut first = Vec::new();
    let mut again = Vec::new();
    // Each round has folders of its own, since a file system is slow for a while after a large removal.
    for round in 0..TREE_ROUNDS {
        let fabcp = |flags: &[&str]| {
            seconds(
                client(fabcp, &ours, &peak).args(flags).arg(&source).arg(format!("127.0.0.1:ours-{round}/")),
            )
        };
        let destination = format!("127.0.0.1::root/theirs-{round}/");
        let mut rsync = command!("rsync", "-a", "--port", &theirs.port, &source, destination);
        sync()?;
        let our_time = fabcp(&["-r", "--parents"])?;
        sync()?;
        first.push([our_time, seconds(&mut rsync)? + sync()?]);
        again.push([fabcp(&["-r", "--skip-unchanged"])?, seconds(&mut rsync)?]);
    }
    command!("diff", "--recursive", &source, root.join("ours-0/results")).run()?;
    row("fabcp against `rsync -a` and a sync: 50,000 small files, on a disk", ("s", 1.0), &first);
    row("fabcp against `rsync -a`: the same files again, unchanged", ("s", 1.0), &again);
    for copy in fs::read_dir(&root)? {
        empty_tree(&copy?.path().join("results"))?;
    }
    empty_tree(&source)?;
    memory(&peak, &ours)
}

pub fn run(fabcp: &Path) -> Result<()> {
    let large = large_file(fabcp)?;
    let small = small_files(fabcp)?;
    println!("\nfabcp's peak resident memory for the large file: {large}. For the small files: {small}.");
    Ok(())
}
