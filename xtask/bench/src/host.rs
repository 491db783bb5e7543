//! One host's part in a trial.

use std::fs::File;
use std::io::{self, Seek};
use std::net::{SocketAddr, TcpListener};
use std::process::{Child, Stdio};
use std::time::Duration;
use std::{fs, thread};

use anyhow::{Context, Result, bail, ensure};
use rustix::process::{Pid, Signal, kill_process};
use xtask::process::Run;

use crate::tools::{self, Role, Side, Tools};
use crate::trial::Trial;

/// A trial that takes this long has hung.
pub const LIMIT: Duration = Duration::from_secs(120);

/// The side that answers, on this host or another.
pub trait Server {
    /// Starts its part, and returns where it listens.
    fn start(&mut self, trial: Trial) -> Result<SocketAddr>;

    /// Waits until its part has ended well.
    fn finish(&mut self) -> Result<()>;
}

pub struct Host<'a> {
    tools: &'a Tools,
    side: Side,
    server: Option<Helper>,
    /// The server's diagnostics, which are worth showing only if its trial fails.
    diagnostics: Option<File>,
}

impl<'a> Host<'a> {
    pub fn new(tools: &'a Tools, side: Side) -> Self {
        Self { tools, side, server: None, diagnostics: None }
    }

    /// Runs a trial as its client, and returns the microseconds a transfer.
    pub fn lead(&self, trial: Trial, server: &mut dyn Server) -> Result<f64> {
        let role = Role::Client(server.start(trial)?);
        let output = self.tools.command(trial, self.side, role)?.bounded(LIMIT).read()?;
        server.finish()?;
        tools::result(trial.contestant, &output)
    }
}

impl Server for Host<'_> {
    fn start(&mut self, trial: Trial) -> Result<SocketAddr> {
        let address = TcpListener::bind((self.side.address, 0))?.local_addr()?;
        let mut command = self.tools.command(trial, self.side, Role::Server(address.port()))?.bounded(LIMIT);
        command.stderr(self.diagnostics.insert(tempfile::tempfile()?).try_clone()?);
        let server = self.server.insert(Helper(command.stdout(Stdio::null()).spawn()?));
        // A connection would be taken for the client's, so the kernel's table is asked instead.
        let table = if address.is_ipv4() { "/proc/net/tcp" } else { "/proc/net/tcp6" };
        while !listens(&fs::read_to_string(table)?, address.port()) {
            if let Some(status) = server.0.try_wait()? {
                bail!("`{}` ended before it listened ({status})", command.line());
            }
            thread::sleep(Duration::from_millis(2));
        }
        Ok(address)
    }

    fn finish(&mut self) -> Result<()> {
        let status = self.server.take().context("no trial was started")?.0.wait()?;
        ensure!(status.success(), "the server failed ({status})");
        self.diagnostics = None;
        Ok(())
    }
}

impl Drop for Host<'_> {
    fn drop(&mut self) {
        if let Some(file) = &mut self.diagnostics {
            let _ = file.rewind().and_then(|()| io::copy(file, &mut io::stderr()));
        }
    }
}

fn listens(table: &str, port: u16) -> bool {
    const LISTEN: &str = "0A";
    let port = format!(":{port:04X}");
    table.lines().any(|row| {
        let mut columns = row.split_whitespace();
        columns.nth(1).is_some_and(|local| local.ends_with(&port)) && columns.nth(1) == Some(LISTEN)
    })
}

/// A child that does not outlive its use.
pub struct Helper(pub Child);

impl Drop for Helper {
    fn drop(&mut self) {
        // Not SIGKILL, which `timeout` could not pass on.
        if let Ok(None) = self.0.try_wait() {
            let _ = kill_process(Pid::from_child(&self.0), Signal::TERM);
            let _ = self.0.wait();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_listening_socket_on_the_port_counts() {
        let table = "  sl  local_address rem_address   st\n\
                     0: 0100007F:0929 00000000:0000 0A\n\
                     1: 0100007F:092A 0100007F:092B 06\n";
        assert_eq!([0x929, 0x92a, 0x92b].map(|port| listens(table, port)), [true, false, false]);
    }
}
