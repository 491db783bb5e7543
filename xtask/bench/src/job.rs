//! `cargo xtask bench job`: a job's typed calls beside Open MPI and MPICH, on two pinned ranks of this host.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use xtask::process::Run;
use xtask::workspace::{self, Built, Workspace};
use xtask::{command, conda};

use crate::report::{cell, number};
use crate::sweep::Spread;

const ROUNDS: usize = 7;
const LIMIT: Duration = Duration::from_secs(60);

/// The name and the microseconds of each kind of work, in each round.
type Rounds = Vec<Vec<(String, f64)>>;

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
fn measure(jobs: &[Command]) -> Result<Vec<Rounds>> {
    let mut results = vec![Rounds::new(); jobs.len()];
    for _ in 0..ROUNDS {
        for (job, rounds) in jobs.iter().zip(&mut results) {
            let said = job.bounded(LIMIT).read()?;
            let parse = |line: &str| {
                line.split_once('\t').and_then(|(name, time)| Some((name.into(), time.parse().ok()?)))
            };
            let round: Vec<_> = said.lines().filter_map(parse).collect();
            ensure!(!round.is_empty(), "{} gave no times\n{said}", job.line());
            rounds.push(round);
        }
    }
    Ok(results)
}

fn times(rounds: &Rounds, work: usize) -> impl Iterator<Item = f64> {
    rounds.iter().map(move |round| round[work].1)
}

/// Rounds are paired, so that a drift in the machine cancels.
fn speed_up(ours: impl Iterator<Item = f64>, theirs: impl Iterator<Item = f64>) -> String {
    cell(Spread::of(theirs.zip(ours).map(|(theirs, ours)| theirs / ours)))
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
    let [memory, ours, rivals @ ..] = &results[..] else { unreachable!() };
    let median = |rounds: &Rounds, work| Spread::of(times(rounds, work)).median;

    println!("| work on {provider}, µs | ferrofab | Open MPI | on UCX | MPICH | on UCX | speed-up |");
    println!("|---|--:|--:|--:|--:|--:|--:|");
    for (work, (name, _)) in ours[0].iter().enumerate() {
        let best =
            rivals.iter().min_by(|a, b| median(a, work).total_cmp(&median(b, work))).context("no rival")?;
        let all: Vec<_> = results[1..].iter().map(|rounds| number(median(rounds, work))).collect();
        println!("| {name} | {} | {} |", all.join(" | "), speed_up(times(ours, work), times(best, work)));
    }
    println!("\n| message on {provider} | µs | against | µs | speed-up |\n|---|--:|---|--:|--:|");
    for work in (0..memory[0].len()).step_by(2) {
        let [one, other] =
            [work, work + 1].map(|work| format!("{} | {}", memory[0][work].0, number(median(memory, work))));
        println!("| {one} | {other} | {} |", speed_up(times(memory, work), times(memory, work + 1)));
    }
    Ok(())
}
