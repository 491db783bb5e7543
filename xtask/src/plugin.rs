//! `cargo xtask plugin`: building the libfabric plug-in, and running C programs on it.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;
use std::{env, fs, thread};

use anyhow::{Context, Result, ensure};
use xtask::process::Run;
use xtask::workspace::{self, Workspace, cargo};
use xtask::{apt, command, conda};

use crate::checklist::Checklist;

const LIMIT: Duration = Duration::from_secs(300);
const TRANSPORTS: [&str; 3] = ["tcp", "shm", "auto"];

/// Returns the folder for `FI_PROVIDER_PATH`.
pub fn build() -> Result<PathBuf> {
    let build =
        |features: &str| cargo(&format!("build --release --package ferrofab-ofi-plugin {features}")).run();
    if let Err(error) = apt::install(apt::VERBS).and_then(|()| build("--features verbs")) {
        eprintln!("warning: building without verbs, since {error:#}");
        build("")?;
    }
    let target = Workspace::read()?.target;
    let (folder, fresh) = (target.join("plugin"), target.join("plugin/new"));
    fs::create_dir_all(&folder)?;
    // Writing into the old file would crash the programs that have it mapped.
    fs::copy(target.join("release/libferrofab_fi.so"), &fresh)?;
    fs::rename(fresh, folder.join("libferrofab-fi.so"))?;
    eprintln!("Use it with FI_PROVIDER_PATH={} FI_PROVIDER=ferrofab", folder.display());
    Ok(folder)
}

/// The plug-in, and the C program that tries its calls.
pub struct Plugin {
    pub folder: PathBuf,
    pub calls: PathBuf,
}

impl Plugin {
    pub fn prepare() -> Result<Self> {
        apt::install(&["build-essential", "libfabric-dev", "libfabric-bin"])?;
        Ok(Self { folder: build()?, calls: compile("calls", &["-lfabric".into(), "-pthread".into()])? })
    }

    fn on(&self, transport: &str, command: &mut Command) -> Command {
        command.env("FI_PROVIDER_PATH", &self.folder).env("FI_PROVIDER", "ferrofab");
        command.env("FERROFAB_PROVIDER", transport).env("FERROFAB_PLUGIN_STATISTICS", "yes");
        if transport != "verbs" {
            command.env("FERROFAB_TCP_INTERFACE", "lo");
        }
        command.bounded(LIMIT)
    }

    /// Runs `command`, whose `processes` must each report traffic through ferrofab. Returns its output.
    fn carries(&self, transport: &str, processes: usize, command: &mut Command) -> Result<String> {
        let output = self.on(transport, command).output()?;
        let (out, err) = (String::from_utf8_lossy(&output.stdout), String::from_utf8_lossy(&output.stderr));
        ensure!(output.status.success(), "`{}` failed ({})\n{out}{err}", command.line(), output.status);
        let busy = senders(&err, transport);
        ensure!(
            busy >= processes,
            "{busy} of {processes} processes sent through ferrofab's {transport}\n{err}"
        );
        Ok(out.into_owned())
    }

    pub fn try_calls(&self, transport: &str, library: Option<&Path>) -> Result<()> {
        let mut calls = Command::new(&self.calls);
        calls.envs(library.map(|folder| ("LD_LIBRARY_PATH", folder)));
        self.carries(transport, 1, &mut calls).map(|out| print!("{out}"))
    }

    fn pingpong(&self, transport: &str, endpoint: &str) -> Result<()> {
        let port = std::net::TcpListener::bind("127.0.0.1:0")?.local_addr()?.port().to_string();
        let side =
            |flag| command!("fi_pingpong", "-p", "ferrofab", "-e", endpoint, "-c", "-I", "5", flag, &port);
        thread::scope(|scope| {
            let server = scope.spawn(|| self.carries(transport, 1, &mut side("-B")));
            let listening =
                || command!("ss", "-Hltn", format!("sport = :{port}")).read().is_ok_and(|it| !it.is_empty());
            while !server.is_finished() && !listening() {
                thread::sleep(Duration::from_millis(10));
            }
            let client = self.carries(transport, 1, side("-P").arg("127.0.0.1"));
            server.join().ok().context("the server's thread panicked")?.and(client).map(drop)
        })
    }

    fn mpi(&self, (prefix, program): &(PathBuf, PathBuf), transport: &str, ranks: usize) -> Result<()> {
        let mut job = command!(prefix.join("bin/mpiexec"), "-launcher", "fork", "-hosts", "127.0.0.1");
        job.args(["-n", &ranks.to_string()]).arg(program).stdin(Stdio::null());
        job.envs([
            ("MPIR_CVAR_CH4_NETMOD", "ofi"),
            ("MPIR_CVAR_NOLOCAL", "1"),
            ("MPIR_CVAR_DEBUG_SUMMARY", "1"),
        ]);
        let out = self.carries(transport, ranks, &mut job)?;
        for feature in ["TAGGED", "RMA", "ATOMICS"] {
            ensure!(
                out.contains(&format!("MPIDI_OFI_ENABLE_{feature}: 1")),
                "MPICH emulates {feature}\n{out}"
            );
        }
        ensure!(out.contains(&format!("{ranks} ranks passed")), "the program did not finish\n{out}");
        Ok(())
    }
}

/// How many domains said that they sent something over `transport`.
fn senders(diagnostics: &str, transport: &str) -> usize {
    let start = format!("ferrofab: statistics of {transport}: ");
    diagnostics.lines().filter(|line| line.starts_with(&start) && !line.contains(" eager_sends=0 ")).count()
}

fn compile(name: &str, flags: &[String]) -> Result<PathBuf> {
    let (source, program) = (
        workspace::root().join(format!("crates/ofi-plugin/tests/{name}.c")),
        Workspace::read()?.target.join(name),
    );
    command!("cc", "-O1", "-g", "-Wall", "-Werror", "-Wno-psabi", source, "-o", &program)
        .args(flags)
        .run()?;
    Ok(program)
}

/// A prefix that holds MPICH and libfabric 2.6.
pub fn conda_prefix() -> Result<Option<PathBuf>> {
    let prefix = conda::prefix(&["libfabric=2.6", "mpich=5.0"])?;
    if prefix.is_none() {
        let why = "the tests with MPICH 5 and libfabric 2.6 need micromamba";
        ensure!(env::var_os("CI").is_none(), why);
        eprintln!("NOT RUN: {why}");
    }
    Ok(prefix)
}

/// That prefix, and the MPI program.
fn mpich() -> Result<Option<(PathBuf, PathBuf)>> {
    let Some(prefix) = conda_prefix()? else { return Ok(None) };
    let flags = ["-I{}/include", "-L{}/lib", "-Wl,-rpath,{}/lib", "-lmpi"];
    let program = compile("mpi", &flags.map(|flag| flag.replace("{}", &prefix.to_string_lossy())))?;
    Ok(Some((prefix, program)))
}

pub fn test(list: &mut Checklist, plugin: &Plugin, fabtest: &Path) {
    let mpich = list.step("building the MPI program", mpich).flatten();
    list.step("ofi never selects the plug-in", || {
        let ask =
            |program: &mut Command| program.env("FI_PROVIDER_PATH", &plugin.folder).bounded(LIMIT).output();
        ensure!(
            ask(&mut command!("fi_info", "-p", "ferrofab"))?.status.success(),
            "libfabric lacks the plug-in"
        );
        let said = ask(&mut command!(fabtest, "info", "-p", "ofi:ferrofab"))?.stdout;
        ensure!(said.starts_with(b"ofi: unusable: libfabric has no usable"), "{}", said.escape_ascii());
        Ok(())
    });
    for transport in TRANSPORTS {
        list.step(format!("C programs on the plug-in over {transport}"), || {
            plugin.try_calls(transport, None)?;
            ["rdm", "msg"].into_iter().try_for_each(|endpoint| plugin.pingpong(transport, endpoint))
        });
        if let Some(mpich) = &mpich {
            list.step(format!("libfabric 2.6 and MPICH on the plug-in over {transport}"), || {
                plugin.try_calls(transport, Some(&mpich.0.join("lib")))?;
                [2, 4].into_iter().try_for_each(|ranks| plugin.mpi(mpich, transport, ranks))
            });
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_domain_that_sent_over_the_transport_counts() {
        let line = |transport, sends| {
            format!("ferrofab: statistics of {transport}: eager_sends={sends} links_lost=0\n")
        };
        assert_eq!(senders(&[line("tcp", 10), line("tcp", 0), line("shm", 3)].concat(), "tcp"), 1);
    }
}
