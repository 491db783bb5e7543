//! `cargo xtask plugin`: building the libfabric plug-in, and running C programs on it.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;
use std::{fs, thread};

use anyhow::{Context, Result, ensure};
use xtask::process::Run;
use xtask::workspace::{self, Workspace, cargo};
use xtask::{apt, command, conda};

use crate::checklist::{Checklist, not_run};
use crate::statistics;

const LIMIT: Duration = Duration::from_secs(300);
pub const TRANSPORTS: [&str; 3] = ["tcp", "shm", "auto"];
pub const MPICH: &str = "mpich=5.0";

/// Returns the folder for `FI_PROVIDER_PATH`.
pub fn build() -> Result<PathBuf> {
    cargo("build --release --package ferrofab-ofi-plugin --features verbs").run()?;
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
    /// Whether its traffic is to go through an RDMA port.
    pub on_device: bool,
}

/// What a program printed.
pub struct Said {
    pub output: String,
    pub diagnostics: String,
}

impl Plugin {
    pub fn prepare() -> Result<Self> {
        apt::install(&["build-essential", "libfabric-dev", "libfabric-bin"])?;
        Ok(Self {
            folder: build()?,
            on_device: false,
            calls: compile("calls", "calls", &["-lfabric".into(), "-pthread".into()])?,
        })
    }

    fn on(&self, transport: &str, command: &mut Command) -> Command {
        command.env("FI_PROVIDER_PATH", &self.folder).env("FI_PROVIDER", "ferrofab");
        command.env("FERROFAB_PROVIDER", transport).env("FERROFAB_PLUGIN_STATISTICS", "yes");
        match self.on_device {
            true => command.env("FERROFAB_TEST_RDMA", "1").env("FERROFAB_AUTO_SHM", "no"),
            false => command.env("FERROFAB_TCP_INTERFACE", "lo"),
        };
        command.bounded(LIMIT)
    }

    /// Runs `command`, whose `processes` must each report traffic through ferrofab.
    pub fn carries(&self, transport: &str, processes: usize, command: &mut Command) -> Result<Said> {
        let output = self.on(transport, command).output()?;
        let (out, err) = (String::from_utf8_lossy(&output.stdout), String::from_utf8_lossy(&output.stderr));
        ensure!(output.status.success(), "`{}` failed ({})\n{out}{err}", command.line(), output.status);
        let busy = statistics::senders(&err, transport).len();
        ensure!(
            busy >= processes,
            "{busy} of {processes} processes sent through ferrofab's {transport}\n{err}"
        );
        Ok(Said { output: out.into_owned(), diagnostics: err.into_owned() })
    }

    pub fn try_calls(&self, transport: &str, library: Option<&Path>) -> Result<()> {
        let mut calls = Command::new(&self.calls);
        calls.envs(library.map(|folder| ("LD_LIBRARY_PATH", folder)));
        self.carries(transport, 1, &mut calls).map(|said| print!("{}", said.output))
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
}

/// Builds the plug-in's test `name`.c as `program`, in the target folder.
pub fn compile(name: &str, program: &str, flags: &[String]) -> Result<PathBuf> {
    let source = workspace::root().join(format!("crates/ofi-plugin/tests/{name}.c"));
    let program = Workspace::read()?.target.join(program);
    command!("cc", "-O1", "-g", "-Wall", "-Werror", "-Wno-psabi", source, "-o", &program)
        .args(flags)
        .run()?;
    Ok(program)
}

/// A prefix that holds the package `mpi` and libfabric 2.6.
pub fn conda_prefix(mpi: &str) -> Result<Option<PathBuf>> {
    let prefix = conda::prefix(&["libfabric=2.6", mpi])?;
    if prefix.is_none() {
        not_run(&format!("the tests with {mpi} and libfabric 2.6 need micromamba"))?;
    }
    Ok(prefix)
}

pub fn test(list: &mut Checklist, plugin: &Plugin, fabtest: &Path) {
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
    }
    list.step("collectives on the plug-in", || {
        let program = compile("collective", "collective", &["-lfabric".into(), "-pthread".into()])?;
        // It kills the fifth member.
        let run = |transport| plugin.carries(transport, 4, &mut Command::new(&program));
        TRANSPORTS.into_iter().try_for_each(|transport| run(transport).map(|said| print!("{}", said.output)))
    });
    list.step("a C program on the plug-in under libfabric 2.6", || {
        let Some(prefix) = conda_prefix(MPICH)? else { return Ok(()) };
        TRANSPORTS
            .into_iter()
            .try_for_each(|transport| plugin.try_calls(transport, Some(&prefix.join("lib"))))
    });
}
