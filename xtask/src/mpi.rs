//! MPI programs on the plug-in, under MPICH and Open MPI.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, ensure};
use xtask::{command, workspace};

use crate::checklist::Checklist;
use crate::plugin::{self, Plugin, TRANSPORTS};
use crate::statistics::{self, Statistics};

const RANKS: [usize; 2] = [2, 4];

/// These leave Open MPI no way between two ranks but libfabric, and no provider but ours.
const OPEN_MPI_PARAMETERS: [[&str; 2]; 5] = [
    ["opal_common_ofi_provider_include", "ferrofab"],
    ["pml", "cm"],
    ["mtl", "ofi"],
    ["btl", "self,ofi"],
    ["osc", "rdma"],
];

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Mpich,
    OpenMpi,
}

pub const KINDS: [(Kind, &str); 2] = [(Kind::Mpich, "MPICH"), (Kind::OpenMpi, "Open MPI")];

impl Kind {
    pub fn package(self) -> &'static str {
        match self {
            Self::Mpich => plugin::MPICH,
            Self::OpenMpi => "openmpi=5.0",
        }
    }

    /// The launcher in `prefix`, starting any number of ranks on this host.
    pub fn launcher(self, prefix: &Path) -> Command {
        let mut job = command!(prefix.join("bin/mpiexec"));
        job.args(match self {
            Self::Mpich => ["-launcher", "fork", "-hosts", "127.0.0.1"],
            Self::OpenMpi => ["--allow-run-as-root", "--oversubscribe", "--bind-to", "none"],
        });
        job
    }
}

/// An installed MPI, and the programs that were built for it.
struct Mpi {
    kind: Kind,
    prefix: PathBuf,
    calls: PathBuf,
    halo: PathBuf,
    endure: PathBuf,
}

impl Mpi {
    fn prepare(kind: Kind) -> Result<Option<Self>> {
        let package = kind.package();
        let Some(prefix) = plugin::conda_prefix(package)? else { return Ok(None) };
        let flags = ["-I{}/include", "-L{}/lib", "-Wl,-rpath,{}/lib", "-lmpi"];
        let flags = flags.map(|flag| flag.replace("{}", &prefix.to_string_lossy()));
        let compile = |name| plugin::compile(name, &format!("{name}-{}", package.replace('=', "")), &flags);
        Ok(Some(Self {
            kind,
            calls: compile("mpi")?,
            halo: compile("halo")?,
            endure: compile("endure")?,
            prefix,
        }))
    }

    fn launcher(&self) -> Command {
        let mut job = self.kind.launcher(&self.prefix);
        match self.kind {
            Kind::Mpich => {
                job.env("MPIR_CVAR_CH4_NETMOD", "ofi");
                job.env("MPIR_CVAR_NOLOCAL", "1");
                job.env("MPIR_CVAR_DEBUG_SUMMARY", "1");
            }
            Kind::OpenMpi => {
                for parameter in OPEN_MPI_PARAMETERS {
                    job.arg("--mca").args(parameter);
                }
            }
        }
        job
    }

    /// Runs a program that checks its own results. Returns the statistics that its ranks printed.
    fn run(&self, plugin: &Plugin, program: &Path, transport: &str, ranks: usize) -> Result<String> {
        let mut job = self.launcher();
        job.args(["-n", &ranks.to_string()]).arg(program);
        let said = plugin.carries(transport, ranks, &mut job)?;
        let out = said.output;
        ensure!(out.contains(&format!("{ranks} ranks passed")), "the program did not finish\n{out}");
        if self.kind == Kind::Mpich {
            for feature in ["TAGGED", "RMA", "ATOMICS"] {
                let native = out.contains(&format!("MPIDI_OFI_ENABLE_{feature}: 1"));
                ensure!(native, "MPICH emulates {feature}\n{out}");
            }
        }
        if transport == "auto" {
            statistics::senders(&said.diagnostics, transport)
                .iter()
                .try_for_each(Statistics::used_no_socket)?;
        }
        Ok(said.diagnostics)
    }

    fn halo(&self, plugin: &Plugin, transport: &str, ranks: usize) -> Result<()> {
        let diagnostics = self.run(plugin, &self.halo, transport, ranks)?;
        print!("{diagnostics}");
        statistics::senders(&diagnostics, transport).iter().try_for_each(Statistics::took_the_fast_path)
    }

    fn outlives_resets(&self, plugin: &Plugin) -> Result<()> {
        let launcher = self.launcher();
        let mut job = command!("unshare", "--net", "--map-root-user", "bash", script("resets.sh"));
        job.arg(launcher.get_program()).args(launcher.get_args()).args(["-n", "3"]).arg(&self.endure);
        job.envs(launcher.get_envs().filter_map(|(name, value)| Some((name, value?))));
        endures(plugin, "tcp", 3, &mut job, &["links_resumed"])
    }
}

fn script(name: &str) -> PathBuf {
    workspace::root().join("xtask/guest").join(name)
}

/// Runs a job of the program `endure`, with resumption. Each of `counts` must be above zero on some rank.
fn endures(plugin: &Plugin, transport: &str, ranks: usize, job: &mut Command, counts: &[&str]) -> Result<()> {
    let said = plugin.carries(transport, ranks, job.env("FERROFAB_RESUME_TIMEOUT", "10s"))?;
    ensure!(
        said.output.contains(&format!("{ranks} ranks passed")),
        "the program did not finish\n{}",
        said.output
    );
    print!("{}", said.diagnostics);
    let domains = statistics::senders(&said.diagnostics, transport);
    for name in counts {
        ensure!(
            domains.iter().any(|domain| domain.count(name).is_ok_and(|count| count > 0)),
            "no rank has {name}"
        );
    }
    Ok(())
}

/// MPICH's launcher and the program for [`outlives_a_port`], unless that cannot be installed.
pub fn for_guest() -> Result<Option<[PathBuf; 2]>> {
    Ok(Mpi::prepare(Kind::Mpich)?.map(|mpi| [mpi.prefix.join("bin/mpiexec"), mpi.endure]))
}

/// In the guest: one of two RDMA ports goes down, and then the only one, which leaves tcp.
pub fn outlives_a_port(plugin: &Plugin, [mpiexec, endure]: &[PathBuf; 2]) -> Result<()> {
    for (number, transport, rails) in [("1", "verbs", "rxeaE,rxebE"), ("2", "auto", "rxeaE")] {
        let mut job = command!("bash", script("rails.sh"), number, rails, mpiexec, endure);
        job.envs([("MPIR_CVAR_CH4_NETMOD", "ofi"), ("MPIR_CVAR_NOLOCAL", "1")]);
        endures(plugin, transport, 2, &mut job, &["rail0_bytes_sent", "rail1_bytes_sent", "rail0_failures"])?;
    }
    Ok(())
}

pub fn test(list: &mut Checklist, plugin: &Plugin) {
    for (kind, name) in KINDS {
        let Some(mpi) = list.step(format!("building for {name}"), || Mpi::prepare(kind)).flatten() else {
            continue;
        };
        list.step(format!("{name} while its connections are reset"), || mpi.outlives_resets(plugin));
        // Open MPI refuses a provider that reaches no other host.
        for transport in TRANSPORTS.into_iter().filter(|it| kind == Kind::Mpich || *it != "shm") {
            list.step(format!("{name} on the plug-in over {transport}"), || {
                RANKS
                    .into_iter()
                    .try_for_each(|ranks| mpi.run(plugin, &mpi.calls, transport, ranks).map(drop))
            });
            list.step(format!("halo exchange and allreduce under {name} over {transport}"), || {
                RANKS.into_iter().try_for_each(|ranks| mpi.halo(plugin, transport, ranks))
            });
        }
    }
}
