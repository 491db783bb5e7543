//! `cargo xtask bench job`: a job's typed calls beside Open MPI and MPICH, on two pinned ranks of this host.
//!
//! Whether two cores share a cache matters more than any library, and a hypervisor may change it at any moment. So each
//! batch counts towards the kind of cores that it began and ended on.

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use xtask::process::Run;
use xtask::workspace::{self, Built, Workspace};
use xtask::{command, conda};

use crate::report::number;
use crate::sweep::Spread;

const ROUNDS: usize = 9;
const LIMIT: Duration = Duration::from_secs(60);
/// From this many ns for a cache line to cross, the cores share no cache.
const DISTANT: f64 = 120.0;
/// A figure needs this many batches.
const FEWEST: usize = 5;

struct Batch {
    work: String,
    micros: f64,
    /// Whether the cores were distant, before and after.
    distant: [bool; 2],
}

impl Batch {
    fn parse(line: &str) -> Option<Self> {
        let [work, micros, before, after] = line.split('\t').collect::<Vec<_>>()[..] else { return None };
        let distant = |nanos: &str| nanos.parse().ok().map(|nanos: f64| nanos >= DISTANT);
        Some(Self {
            work: work.into(),
            micros: micros.parse().ok()?,
            distant: [distant(before)?, distant(after)?],
        })
    }
}

/// An MPI, and the program that was built for it.
struct Mpi {
    prefix: PathBuf,
    program: PathBuf,
}

impl Mpi {
    fn prepare(package: &str) -> Result<Self> {
        // The tests have the same prefix.
        let prefix =
            conda::prefix(&["libfabric=2.6", package])?.context("the MPIs come through micromamba")?;
        let program = Workspace::read()?.target.join(format!("mpi_job-{}", package.replace('=', "")));
        let flags = ["-I{}/include", "-L{}/lib", "-Wl,-rpath,{}/lib", "-lmpi"];
        command!(
            "cc",
            "-O3",
            "-Wall",
            "-Wextra",
            workspace::root().join("benches/peers/mpi_job.c"),
            "-o",
            &program
        )
        .args(flags.map(|flag| flag.replace("{}", &prefix.to_string_lossy())))
        .run()?;
        Ok(Self { prefix, program })
    }

    /// `settings` are `NAME=value`, with spaces between.
    fn launch(&self, flags: &str, program: &Path, settings: &str) -> Command {
        let mut job = command!(self.prefix.join("bin/mpiexec"), "-n", "2");
        job.args(flags.split(' ')).arg(program).envs(settings.split(' ').filter_map(|it| it.split_once('=')));
        job
    }
}

const HYDRA: &str = "-launcher fork -hosts 127.0.0.1 -bind-to user:0,1";
const MPIRUN: &str = "--allow-run-as-root --bind-to core";

/// Open MPI on its own transport and on UCX, and MPICH on libfabric and on UCX. On shm, MPICH uses its own for both.
fn rivals(open_mpi: &Mpi, mpich: &Mpi, provider: &str) -> [Command; 4] {
    let (btl, layers, remote) = if provider == "tcp" { ("tcp", "tcp", 1) } else { ("sm", "sm", 0) };
    let ucx = format!("UCX_TLS={layers},self");
    let open_mpi = |settings: String| open_mpi.launch(MPIRUN, &open_mpi.program, &settings);
    let mpich = |settings: String| {
        mpich.launch(HYDRA, &mpich.program, &format!("MPIR_CVAR_NOLOCAL={remote} {settings}"))
    };
    [
        open_mpi(format!("OMPI_MCA_pml=ob1 OMPI_MCA_btl={btl},self OMPI_MCA_btl_tcp_if_include=lo")),
        open_mpi(format!("OMPI_MCA_pml=ucx OMPI_MCA_pml_ucx_tls=any OMPI_MCA_pml_ucx_devices=any {ucx}")),
        mpich("MPIR_CVAR_CH4_NETMOD=ofi FI_PROVIDER=tcp".into()),
        mpich(format!("MPIR_CVAR_CH4_NETMOD=ucx {ucx}")),
    ]
}

/// Runs the jobs in turn, again and again.
fn measure(jobs: &[Command]) -> Result<Vec<Vec<Batch>>> {
    let mut results: Vec<_> = jobs.iter().map(|_| Vec::new()).collect();
    for _ in 0..ROUNDS {
        for (job, batches) in jobs.iter().zip(&mut results) {
            let line = tempfile::NamedTempFile::new_in("/dev/shm")?;
            line.as_file().set_len(8)?;
            let said = job.bounded(LIMIT).env("LINE", line.path()).read()?;
            batches.extend(said.lines().filter_map(Batch::parse));
            ensure!(!batches.is_empty(), "{} gave no times\n{said}", job.line());
        }
    }
    Ok(results)
}

fn median(batches: &[Batch], work: &str, distant: bool) -> Option<f64> {
    let times = batches.iter().filter(|batch| batch.work == work && batch.distant == [distant; 2]);
    (times.clone().count() >= FEWEST).then(|| Spread::of(times.map(|batch| batch.micros)).median)
}

/// In the order that they ran.
fn works(batches: &[Batch]) -> Vec<&str> {
    let mut seen = HashSet::new();
    batches.iter().map(|batch| &*batch.work).filter(|work| seen.insert(*work)).collect()
}

/// Prints a row for each kind of cores, with the speed-up of the first figure over the best of the rest.
fn rows(name: &str, figures: impl Fn(bool) -> Vec<Option<f64>>) {
    for (cores, distant) in [("near", false), ("distant", true)] {
        let figures = figures(distant);
        let best = figures[1..].iter().flatten().copied().reduce(f64::min);
        let speed_up = best.zip(figures[0]).map(|(theirs, ours)| format!("{:.2}", theirs / ours));
        let cells: Vec<_> = figures
            .iter()
            .map(|it| it.map(number))
            .chain([speed_up])
            .map(Option::unwrap_or_default)
            .collect();
        println!("| {name} | {cores} | {} |", cells.join(" | "));
    }
}

pub fn run(provider: &str) -> Result<()> {
    ensure!(["shm", "tcp"].contains(&provider), "name a provider: `cargo xtask bench job shm`, or `tcp`");
    let (open_mpi, mpich) = (Mpi::prepare("openmpi=5.0")?, Mpi::prepare("mpich=5.0")?);
    let program = Built::by("--release --package ferrofab-benches --bench job")?.test("job")?;
    let ours = || mpich.launch(HYDRA, &program, &format!("FERROFAB_PROVIDER={provider}"));
    let mut memory = ours();
    memory.arg("memory");
    let jobs: Vec<_> = [memory, ours()].into_iter().chain(rivals(&open_mpi, &mpich, provider)).collect();
    let results = measure(&jobs)?;
    let (memory, contestants) = results.split_first().context("nothing ran")?;

    println!("| {provider}, µs | cores | ferrofab | Open MPI | on UCX | MPICH | on UCX | speed-up |");
    println!("|---|---|--:|--:|--:|--:|--:|--:|");
    for work in works(&contestants[0]) {
        rows(work, |distant| contestants.iter().map(|batches| median(batches, work, distant)).collect());
    }
    println!(
        "\n| {provider}, µs | cores | this | owned, or packed by hand | speed-up |\n|---|---|--:|--:|--:|"
    );
    for pair in works(memory).chunks(2) {
        rows(pair[0], |distant| pair.iter().map(|work| median(memory, work, distant)).collect());
    }
    Ok(())
}
