//! The programs that are timed: getting them, their command lines, and reading their results.

use std::net::{IpAddr, SocketAddr};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use xtask::process::Run;
use xtask::workspace::{self, Built};
use xtask::{apt, command};

use crate::trial::{Contestant, LARGE, Provider, Trial, WINDOW, Work};

/// The peers that the published figures name.
const FROM_CONDA: [&str; 2] = ["libfabric=2.6", "ucx=1.22"];

/// Where one host's programs come from.
#[derive(clap::Args)]
pub struct Sources {
    /// A prefix that holds libfabric and UCX, in lib/ and include/ [default: conda-forge's if micromamba is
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
        if prefix.is_none() {
            eprintln!("There is no micromamba here, so the peers are the system's, which may be old.");
        }
        Ok(Self {
            provider,
            built: compile(prefix.as_deref())?,
            fabtest: sources.fabtest.as_ref().map_or_else(|| build_fabtest(provider), |f| Ok(f.clone()))?,
        })
    }

    /// The versions that the programs really load.
    pub fn versions(&self) -> Result<String> {
        let libfabric = command!(self.built.join("ofi_bench"), "--version").read()?;
        let ucx = command!(self.built.join("ucx_bench"), "--version").read()?;
        Ok(format!("libfabric {}, UCX {}", libfabric.trim(), ucx.trim()))
    }

    /// What one side of a trial runs.
    pub fn command(&self, trial: Trial, side: Side, role: Role) -> Result<Command> {
        let mut command = match trial.contestant {
            Contestant::Ferrofab => self.fabtest(trial, side, role),
            Contestant::Libfabric => self.own_program("ofi_bench", trial, side, role),
            Contestant::Ucx => self.ucx(trial, side, role)?,
            Contestant::Floor => self.own_program("floor", trial, side, role),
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
        let counts =
            format!("--traffic {} -S {size} -I {iterations} -w {}", trial.traffic.name(), warm_up(trial));
        words(
            &self.fabtest,
            &format!("{test} -p {provider} {counts} --json --pin-core {core} -s {address} {port}"),
        )
    }

    fn ucx(&self, trial: Trial, side: Side, role: Role) -> Result<Command> {
        let mut ucx = self.own_program("ucx_bench", trial, side, role);
        match self.provider {
            Provider::Shm | Provider::Auto => ucx.env("UCX_TLS", "sm,self"),
            Provider::Tcp => ucx.env("UCX_TLS", "tcp").env("UCX_NET_DEVICES", interface(side.address)?),
            Provider::Verbs => ucx.env("UCX_TLS", "rc"),
        };
        Ok(ucx)
    }

    fn own_program(&self, program: &str, trial: Trial, side: Side, role: Role) -> Command {
        let provider = match self.provider {
            Provider::Shm | Provider::Auto => "shm",
            Provider::Tcp => "tcp",
            Provider::Verbs => "verbs;ofi_rxm",
        };
        let work = match trial.work {
            Work::Latency => "lat",
            Work::Bandwidth if trial.size >= LARGE => "bw",
            Work::Bandwidth | Work::Owned => "bw-owned",
        };
        let (Trial { size, iterations, .. }, Side { address, core }) = (trial, side);
        let work = format!("--traffic {} {provider} {work} {size} {iterations}", trial.traffic.name());
        let arguments = format!("{work} {core} {address} {}", role.port());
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
    let read = |line: &str| serde_json::from_str::<serde_json::Value>(line).ok()?["usec_per_xfer"].as_f64();
    let time = output.lines().rev().find_map(read).filter(|time| time.is_finite() && *time > 0.0);
    time.with_context(|| format!("{} printed no time: {output:?}", contestant.name()))
}

/// What a program of `benches/peers` is built against.
struct Library {
    /// Debian's package of its headers.
    package: &'static str,
    header: &'static str,
    file: &'static str,
    links: &'static [&'static str],
}

const LIBFABRIC: Library = Library {
    package: "libfabric-dev",
    header: "rdma/fabric.h",
    file: "libfabric.so.1",
    links: &["-lfabric"],
};
const UCX: Library = Library {
    package: "libucx-dev",
    header: "ucp/api/ucp.h",
    file: "libucp.so.0",
    links: &["-lucp", "-lucs"],
};

impl Library {
    /// The compiler's flags for the one in `prefix`, or else for the system's.
    fn flags(&self, prefix: Option<&Path>) -> Result<Vec<String>> {
        let mut flags = Vec::new();
        match prefix.filter(|prefix| prefix.join("include").join(self.header).exists()) {
            Some(prefix) => flags.extend(["-isystem{}/include", "-L{}/lib"].map(|flag| with(flag, prefix))),
            // conda-forge's libfabric comes without headers. Older ones do, since the ABI is stable.
            None => apt::install(&["build-essential", self.package])?,
        }
        if let Some(prefix) = prefix {
            let library = prefix.join("lib").join(self.file);
            ensure!(library.exists(), "{} is missing", library.display());
            flags.push(with("-Wl,--disable-new-dtags,-rpath,{}/lib", prefix));
        }
        flags.extend(self.links.iter().map(|link| link.to_string()));
        Ok(flags)
    }
}

/// Builds the programs of a sweep, and returns their folder.
fn compile(prefix: Option<&Path>) -> Result<PathBuf> {
    compile_one("ofi_bench", LIBFABRIC.flags(prefix)?)?;
    compile_one("ucx_bench", UCX.flags(prefix)?)?;
    compile_one("floor", Vec::new())
}

pub fn ucx_threads() -> Result<PathBuf> {
    let flags = UCX.flags(xtask::conda::prefix(&FROM_CONDA)?.as_deref())?;
    Ok(compile_one("ucx_threads", flags)?.join("ucx_threads"))
}

/// Returns the folder that the program is in.
fn compile_one(name: &str, flags: Vec<String>) -> Result<PathBuf> {
    let built = workspace::Workspace::read()?.target.join("bench/peers");
    std::fs::create_dir_all(&built)?;
    let source = workspace::root().join(format!("benches/peers/{name}.c"));
    command!("cc", "-O2", "-Wall", "-Wextra", "-pthread", source, "-o", built.join(name))
        .args(flags)
        .run()?;
    Ok(built)
}

fn with(flag: &str, prefix: &Path) -> String {
    flag.replace("{}", &prefix.to_string_lossy())
}

fn build_fabtest(provider: Provider) -> Result<PathBuf> {
    if provider == Provider::Verbs {
        apt::install(apt::VERBS)?;
    }
    Built::by("--release --package fabtest")?.binary("fabtest")
}

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;

    use super::*;
    use crate::trial::Traffic;

    #[test]
    fn the_time_is_read_from_among_other_lines() {
        let json = "a warning\n{\"size\": 8, \"usec_per_xfer\": 6.5}\n{\"status\": \"passed\"}\n";
        assert_eq!(result(Contestant::Ferrofab, json).unwrap(), 6.5);
    }

    #[test]
    fn every_contestant_is_given_the_traffic_and_as_many_buffers() {
        let tools = Tools { provider: Provider::Shm, fabtest: "fabtest".into(), built: "peers".into() };
        let side = Side { address: Ipv4Addr::LOCALHOST.into(), core: 0 };
        for &contestant in Work::Bandwidth.contestants(Provider::Shm) {
            let line = |size| {
                let trial =
                    Trial { contestant, traffic: Traffic::Rpc, work: Work::Bandwidth, size, iterations: 64 };
                tools.command(trial, side, Role::Server(1)).unwrap().line()
            };
            assert!(line(8).contains("--traffic rpc"), "{}", line(8));
            assert_eq!(line(8).contains("bw-owned"), contestant != Contestant::Ferrofab, "{}", line(8));
            assert!(!line(LARGE).contains("owned"), "{}", line(LARGE));
        }
    }

    #[test]
    fn a_missing_or_impossible_time_is_an_error() {
        assert!(result(Contestant::Libfabric, "").is_err());
        assert!(result(Contestant::Ferrofab, "{\"usec_per_xfer\": 0}").is_err());
    }
}
