//! `cargo xtask bench programs`: the same parallel program on two pinned ranks of this host. It runs on ferrofab as a Rust
//! job and under both MPIs, and under both on their other transports.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use clap::Parser;
use xtask::process::Run;
use xtask::workspace::{self, Built, Workspace, cargo};
use xtask::{command, conda};

use crate::batches::{Batches, Cores};
use crate::report::{self, number};
use crate::{machine, plot};

const HYDRA: &str = "-launcher fork -hosts 127.0.0.1 -bind-to user:0,1";
const MPIRUN: &str = "--allow-run-as-root --bind-to core";

/// Who is on ferrofab, in the order of [`Programs::contestants`], and which of the rest are its rivals.
const USERS: [(&str, &[usize]); 3] = [("Rust", &[3, 4, 5, 6]), ("Open MPI", &[3, 4]), ("MPICH", &[5, 6])];

const METHOD: &str = "\
Times are µs for a step: the median of many batches, from interleaved rounds. A batch counts as `near` if the two cores shared a
cache before and after it, and as `distant` if they did not. A speed-up is over the faster of the MPI's own transport and UCX, and
for Rust over the fastest of all four. MPICH's own is libfabric on tcp. The plot has the lower of each row's two speed-ups.
";

const COLUMNS: &str = "\
| work | cores | Rust | Open MPI | MPICH | Open MPI, its own | on UCX | MPICH, its own | on UCX | speed-up of Rust | of Open MPI | of MPICH |
|---|---|--:|--:|--:|--:|--:|--:|--:|--:|--:|--:|
";

/// Times a parallel program in Rust and under both MPIs, beside those MPIs' other transports.
#[derive(Parser)]
#[command(name = "cargo xtask bench programs", no_binary_name = true)]
pub struct Options {
    #[arg(value_parser = ["tcp", "shm"], default_values = ["tcp", "shm"])]
    transports: Vec<String>,
    /// How many times each program runs
    #[arg(long, default_value_t = 9, value_parser = clap::value_parser!(u32).range(1..))]
    rounds: u32,
    /// Where to publish the page and its plot [default: target/bench]
    #[arg(long, value_name = "FOLDER")]
    out: Option<PathBuf>,
}

/// An MPI, and the program that was built for it.
struct Mpi {
    prefix: PathBuf,
    program: PathBuf,
}

impl Mpi {
    fn prepare(package: &str, target: &Path) -> Result<Self> {
        // The tests have the same prefix.
        let prefix =
            conda::prefix(&["libfabric=2.6", package])?.context("the MPIs come through micromamba")?;
        let program = target.join(format!("mpi_job-{}", package.replace('=', "")));
        let flags = ["-I{}/include", "-L{}/lib", "-Wl,-rpath,{}/lib", "-lmpi"];
        let source = workspace::root().join("benches/peers/mpi_job.c");
        command!("cc", "-O3", "-Wall", "-Wextra", source, "-o", &program)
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

struct Programs {
    rust: PathBuf,
    plugin: PathBuf,
    open_mpi: Mpi,
    mpich: Mpi,
}

impl Programs {
    fn prepare(target: &Path) -> Result<Self> {
        cargo("xtask plugin").run()?;
        Ok(Self {
            rust: Built::by("--release --package ferrofab-benches --bench job")?.test("job")?,
            plugin: target.join("plugin"),
            open_mpi: Mpi::prepare("openmpi=5.0", target)?,
            mpich: Mpi::prepare("mpich=5.0", target)?,
        })
    }

    fn rust(&self, transport: &str) -> Command {
        self.mpich.launch(HYDRA, &self.rust, &format!("FERROFAB_PROVIDER={transport}"))
    }

    /// In the order of [`COLUMNS`]. On shm, MPICH has its own shared memory whatever its network is.
    fn contestants(&self, transport: &str) -> [Command; 7] {
        // Open MPI takes only a provider that reaches other hosts, so its shared memory is auto's.
        let (layer, remote, reaching) =
            if transport == "tcp" { ("tcp", 1, "tcp") } else { ("sm", 0, "auto") };
        let ucx = format!("UCX_TLS={layer},self");
        let open_mpi = |settings: &str| self.open_mpi.launch(MPIRUN, &self.open_mpi.program, settings);
        let mpich = |settings: &str| self.mpich.launch(HYDRA, &self.mpich.program, settings);
        let on_ours = |mut job: Command, provider: &str| {
            job.env("FI_PROVIDER_PATH", &self.plugin).env("FI_PROVIDER", "ferrofab");
            job.env("FERROFAB_PROVIDER", provider).env("FERROFAB_TCP_INTERFACE", "lo");
            job
        };
        let through_ofi =
            "OMPI_MCA_pml=cm OMPI_MCA_mtl=ofi OMPI_MCA_opal_common_ofi_provider_include=ferrofab";
        [
            self.rust(transport),
            on_ours(open_mpi(through_ofi), reaching),
            on_ours(mpich("MPIR_CVAR_NOLOCAL=1 MPIR_CVAR_CH4_NETMOD=ofi"), transport),
            open_mpi(&format!("OMPI_MCA_pml=ob1 OMPI_MCA_btl={layer},self OMPI_MCA_btl_tcp_if_include=lo")),
            open_mpi(&format!(
                "OMPI_MCA_pml=ucx OMPI_MCA_pml_ucx_tls=any OMPI_MCA_pml_ucx_devices=any {ucx}"
            )),
            mpich(&format!("MPIR_CVAR_NOLOCAL={remote} MPIR_CVAR_CH4_NETMOD=ofi FI_PROVIDER=tcp")),
            mpich(&format!("MPIR_CVAR_NOLOCAL={remote} MPIR_CVAR_CH4_NETMOD=ucx {ucx}")),
        ]
    }
}

/// There is none unless every rival has a time, since a missing one might be the fastest.
fn speed_up(times: &[Option<f64>], ours: usize, rivals: &[usize]) -> Option<f64> {
    let best = rivals.iter().try_fold(f64::INFINITY, |best, &rival| Some(best.min(times[rival]?)))?;
    Some(best / times[ours]?)
}

/// Nothing if the cores were never of this kind for long enough.
fn row(work: &str, cores: Cores, times: &[Option<f64>], speed_ups: &[Option<f64>]) -> String {
    if speed_ups.iter().all(Option::is_none) {
        return String::new();
    }
    let times = times.iter().map(|time| time.map(number));
    let cells = times.chain(speed_ups.iter().map(|it| it.map(|it| format!("{it:.2}"))));
    let cells: Vec<_> = cells.map(Option::unwrap_or_default).collect();
    format!("| {work} | {} | {} |\n", cores.name(), cells.join(" | "))
}

/// The table, and for each work the lower speed-up of each user.
fn beside_rivals(contestants: &[Batches]) -> (String, Vec<plot::Dots>) {
    let (mut table, mut lowest) = (COLUMNS.to_owned(), Vec::new());
    for work in contestants[0].works() {
        let [near, distant] = Cores::ALL.map(|cores| {
            let times: Vec<_> = contestants.iter().map(|batches| batches.median(work, cores)).collect();
            let speed_ups = [0, 1, 2].map(|user| speed_up(&times, user, USERS[user].1));
            table += &row(work, cores, &times, &speed_ups);
            speed_ups
        });
        let lower = |user: usize| near[user].into_iter().chain(distant[user]).reduce(f64::min);
        lowest.push((work.to_owned(), [0, 1, 2].map(lower)));
    }
    (table, lowest)
}

fn kinds_of_memory(batches: &Batches) -> String {
    let mut table =
        "| Rust | cores | this | owned, or packed by hand | speed-up |\n|---|---|--:|--:|--:|\n".to_owned();
    for pair in batches.works().chunks(2) {
        for cores in Cores::ALL {
            let times: Vec<_> = pair.iter().map(|work| batches.median(work, cores)).collect();
            table += &row(pair[0], cores, &times, &[speed_up(&times, 0, &[1])]);
        }
    }
    table
}

pub fn run(options: Options) -> Result<()> {
    let programs = Programs::prepare(&Workspace::read()?.target)?;
    let out = report::folder(options.out)?;
    let mut page = format!(
        "# Programs in Rust and under MPI\n\n- Command: `{}`\n- Revision: {}\n- Host: `{}; Open MPI 5, MPICH 5`\n\n\
         {METHOD}\n![Speed-ups](programs.svg)\n",
        report::command(),
        report::revision(),
        machine::hardware()?,
    );
    let mut points = Vec::new();
    for transport in &options.transports {
        let mut memory = programs.rust(transport);
        memory.arg("memory");
        let jobs: Vec<_> = [memory].into_iter().chain(programs.contestants(transport)).collect();
        let results = Batches::measure(&jobs, options.rounds)?;
        let (table, lowest) = beside_rivals(&results[1..]);
        let section = format!("\n## {transport}\n\n{table}\n{}", kinds_of_memory(&results[0]));
        print!("{section}");
        page += &section;
        points.extend(lowest.into_iter().map(|(work, lowest)| (format!("{transport}: {work}"), lowest)));
    }
    fs::write(out.join("programs.svg"), plot::dots(USERS.map(|(name, _)| name), &points)?)?;
    fs::write(out.join("programs.md"), page)?;
    println!("\nWrote {} and its plot.", out.join("programs.md").display());
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_speed_up_is_over_the_best_rival_and_needs_them_all() {
        let times = [Some(2.0), Some(3.0), Some(1.0), None];
        assert_eq!(speed_up(&times, 0, &[1, 2]), Some(0.5));
        assert_eq!(speed_up(&times, 0, &[1, 3]), None);
    }
}
