//! The programs that are timed: getting them, their command lines, and reading their results.

use std::net::{IpAddr, SocketAddr};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use xtask::process::{Run, find};
use xtask::workspace::{self, Built};
use xtask::{apt, command};

use crate::trial::{Contestant, Provider, Trial, WINDOW, Work};

/// The peers that the published figures name.
const FROM_CONDA: [&str; 2] = ["libfabric=2.6", "ucx=1.22"];

/// Where one host's programs come from.
#[derive(clap::Args)]
pub struct Sources {
    /// A prefix that holds libfabric and UCX, in lib/ and bin/ [default: conda-forge's if micromamba is
    /// here, or else the system's]
    #[arg(long, value_name = "FOLDER")]
    peers: Option<PathBuf>,
    /// The fabtest to time [default: a release build]
    #[arg(long, value_name = "FILE")]
    fabtest: Option<PathBuf>,
}

/// One side of a trial.
#[derive(Clone, Copy)]
pub struct Side {
    pub address: IpAddr,
    pub core: usize,
}

pub struct Tools {
    provider: Provider,
    fabtest: PathBuf,
    ucx: PathBuf,
    /// Holds the builds of `benches/peers`.
    built: PathBuf,
}

impl Tools {
    pub fn prepare(provider: Provider, sources: &Sources) -> Result<Self> {
        let prefix = match &sources.peers {
            Some(prefix) => {
                Some(prefix.canonicalize().with_context(|| format!("--peers {}", prefix.display()))?)
            }
            None => xtask::conda::prefix(&FROM_CONDA)?,
        };
        let ucx = match &prefix {
            Some(prefix) => Some(prefix.join("bin/ucx_perftest")).filter(|file| file.exists()),
            None => from_system()?,
        };
        Ok(Self {
            provider,
            ucx: ucx.context("no ucx_perftest: install micromamba, or name UCX's prefix with --peers")?,
            built: compile(prefix.as_deref())?,
            fabtest: sources.fabtest.as_ref().map_or_else(|| build_fabtest(provider), |f| Ok(f.clone()))?,
        })
    }

    /// The versions that the programs really load.
    pub fn versions(&self) -> Result<String> {
        let libfabric = command!(self.built.join("ofi_bench"), "--version").read()?;
        let ucx = command!(self.ucx.with_file_name("ucx_info"), "-v").read()?;
        let mut words = ucx.split([' ', '=', '\n']);
        let ucx = words.find(|word| word.starts_with(|c: char| c.is_ascii_digit())).unwrap_or("?");
        Ok(format!("libfabric {}, UCX {ucx}", libfabric.trim()))
    }

    /// What one side of a trial runs.
    pub fn command(&self, trial: Trial, side: Side, role: Role) -> Result<Command> {
        let mut command = match trial.contestant {
            Contestant::Ferrofab => self.fabtest(trial, side, role),
            Contestant::Ucx => self.ucx(trial, side, role)?,
            Contestant::Libfabric | Contestant::Floor => self.own_program(trial, side, role),
        };
        if let Role::Client(server) = role {
            command.arg(server.ip().to_string());
        }
        Ok(command)
    }

    fn fabtest(&self, trial: Trial, side: Side, role: Role) -> Command {
        let test = match trial.work {
            Work::Latency => "rdm_tagged_pingpong".into(),
            Work::Bandwidth => format!("rdm_tagged_bw -W {WINDOW}"),
            Work::Owned => format!("rdm_tagged_bw -W {WINDOW} --owned-buffers"),
        };
        let port = match role {
            Role::Server(port) => format!("--server -B {port}"),
            Role::Client(server) => format!("-P {}", server.port()),
        };
        let Trial { size, iterations, .. } = trial;
        let (provider, Side { address, core }) = (self.provider.name(), side);
        let counts = format!("-S {size} -I {iterations} -w {}", warm_up(trial));
        words(
            &self.fabtest,
            &format!("{test} -p {provider} {counts} --json --pin-core {core} -s {address} {port}"),
        )
    }

    fn ucx(&self, trial: Trial, side: Side, role: Role) -> Result<Command> {
        let test = if trial.work == Work::Latency { "tag_lat".into() } else { format!("tag_bw -O {WINDOW}") };
        let counts = format!("-s {} -n {} -w {}", trial.size, trial.iterations, warm_up(trial));
        let mut ucx =
            words(&self.ucx, &format!("-t {test} {counts} -f -v -c {} -p {}", side.core, role.port()));
        ucx.args(side.address.is_ipv6().then_some("-6"));
        match self.provider {
            Provider::Shm | Provider::Auto => ucx.env("UCX_TLS", "sm,self"),
            Provider::Tcp => ucx.env("UCX_TLS", "tcp").env("UCX_NET_DEVICES", interface(side.address)?),
            Provider::Verbs => ucx.env("UCX_TLS", "rc"),
        };
        Ok(ucx)
    }

    fn own_program(&self, trial: Trial, side: Side, role: Role) -> Command {
        let program = if trial.contestant == Contestant::Floor { "floor" } else { "ofi_bench" };
        let provider = match self.provider {
            Provider::Shm | Provider::Auto => "shm",
            Provider::Tcp => "tcp",
            Provider::Verbs => "verbs;ofi_rxm",
        };
        let work = match trial.work {
            Work::Latency => "lat",
            Work::Bandwidth => "bw",
            Work::Owned => "bw-owned",
        };
        let (Trial { size, iterations, .. }, Side { address, core }) = (trial, side);
        let arguments = format!("{provider} {work} {size} {iterations} {core} {address} {}", role.port());
        words(&self.built.join(program), &arguments)
    }
}

/// The server listens on a port, and the client leads and prints the result.
#[derive(Clone, Copy)]
pub enum Role {
    Server(u16),
    Client(SocketAddr),
}

impl Role {
    fn port(self) -> u16 {
        match self {
            Self::Server(port) => port,
            Self::Client(server) => server.port(),
        }
    }
}

fn words(program: &Path, arguments: &str) -> Command {
    let mut command = Command::new(program);
    command.args(arguments.split(' '));
    command
}

/// A tenth, in whole windows, as `benches/peers/pair.h` has it.
fn warm_up(trial: Trial) -> u64 {
    let step = if trial.work == Work::Latency { 1 } else { WINDOW };
    trial.iterations.div_ceil(10).next_multiple_of(step)
}

fn interface(address: IpAddr) -> Result<String> {
    let found = if_addrs::get_if_addrs()?.into_iter().find(|interface| interface.ip() == address);
    Ok(found.with_context(|| format!("no interface has the address {address}"))?.name)
}

/// The microseconds a transfer that a client printed.
pub fn result(contestant: Contestant, output: &str) -> Result<f64> {
    let read = |line: &str| match contestant {
        // The fourth column is the mean of the whole run.
        Contestant::Ucx => line.split(',').nth(3)?.trim().parse().ok(),
        _ => serde_json::from_str::<serde_json::Value>(line).ok()?["usec_per_xfer"].as_f64(),
    };
    let time = output.lines().rev().find_map(read).filter(|time| time.is_finite() && *time > 0.0);
    time.with_context(|| format!("{} printed no time: {output:?}", contestant.name()))
}

fn from_system() -> Result<Option<PathBuf>> {
    eprintln!("There is no micromamba here, so the peers are the system's, which may be old.");
    if find("ucx_perftest").is_none() {
        apt::install(&["ucx-utils"])?;
    }
    Ok(find("ucx_perftest"))
}

fn compile(prefix: Option<&Path>) -> Result<PathBuf> {
    let mut libfabric = Vec::new();
    match prefix.filter(|prefix| prefix.join("include/rdma/fabric.h").exists()) {
        Some(prefix) => libfabric.extend(["-I{}/include", "-L{}/lib"].map(|flag| with(flag, prefix))),
        // conda-forge's library comes without headers. Older ones do, since the ABI is stable.
        None => apt::install(&["build-essential", "libfabric-dev"])?,
    }
    if let Some(prefix) = prefix {
        let library = prefix.join("lib/libfabric.so.1");
        ensure!(library.exists(), "{} is missing", library.display());
        libfabric.push(with("-Wl,--disable-new-dtags,-rpath,{}/lib", prefix));
    }
    libfabric.push("-lfabric".into());

    let built = workspace::Workspace::read()?.target.join("bench/peers");
    std::fs::create_dir_all(&built)?;
    for (name, flags) in [("floor", &[][..]), ("ofi_bench", &libfabric)] {
        let source = workspace::root().join(format!("benches/peers/{name}.c"));
        command!("cc", "-O2", "-Wall", "-Wextra", source, "-o", built.join(name)).args(flags).run()?;
    }
    Ok(built)
}

fn with(flag: &str, prefix: &Path) -> String {
    flag.replace("{}", &prefix.to_string_lossy())
}

fn build_fabtest(provider: Provider) -> Result<PathBuf> {
    let mut features = "";
    if provider == Provider::Verbs {
        apt::install(apt::VERBS)?;
        features = "--features verbs";
    }
    Built::by(&format!("--release --package fabtest {features}"))?.binary("fabtest")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn times_are_read_from_each_format() {
        let ucx =
            "iterations,50.0_percentile_lat,avg_lat,overall_lat,avg_bw\n 640,0.030,0.041,0.044,175.04\n";
        assert_eq!(result(Contestant::Ucx, ucx).unwrap(), 0.044);
        let json = "a warning\n{\"size\": 8, \"usec_per_xfer\": 6.5}\n{\"status\": \"passed\"}\n";
        assert_eq!(result(Contestant::Ferrofab, json).unwrap(), 6.5);
    }

    #[test]
    fn a_missing_or_impossible_time_is_an_error() {
        assert!(result(Contestant::Libfabric, "").is_err());
        assert!(result(Contestant::Ferrofab, "{\"usec_per_xfer\": 0}").is_err());
        assert!(result(Contestant::Ucx, "1,0,0,inf,0").is_err());
    }
}
