//! The servers that files are copied to: fabcp's and rsync's, on loopback.

use std::fs;
use std::net::{TcpListener, TcpStream};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use xtask::command;

pub struct Daemon {
    child: Child,
    pub port: String,
}

impl Daemon {
    /// Starts what `command` makes of a free port, and waits until that is open.
    fn start(command: impl FnOnce(&str) -> Command) -> Result<Self> {
        let address = TcpListener::bind("127.0.0.1:0")?.local_addr()?;
        let port = address.port().to_string();
        let child = command(&port).stdin(Stdio::null()).stdout(Stdio::null()).spawn()?;
        let daemon = Self { child, port };
        let start = Instant::now();
        while TcpStream::connect(address).is_err() {
            ensure!(start.elapsed() < Duration::from_secs(10), "a server did not start");
            std::thread::sleep(Duration::from_millis(10));
        }
        Ok(daemon)
    }

    pub fn fabcp(program: &Path, root: &Path) -> Result<Self> {
        Self::start(|port| command!(program, "serve", "-p", "tcp", "--root", root, "--port", port))
    }

    /// Serves `root` as the module "root". Its configuration goes beside that.
    pub fn rsync(root: &Path) -> Result<Self> {
        let config = root.with_file_name("rsyncd.conf");
        let as_root = if fs::metadata(root)?.uid() == 0 { "uid = 0\ngid = 0\n" } else { "" };
        let module = format!("[root]\npath = {}\nread only = no\n", root.display());
        fs::write(&config, format!("use chroot = no\nlog file = /dev/null\n{as_root}{module}"))?;
        let config = format!("--config={}", config.display());
        Self::start(|port| {
            command!("rsync", "--daemon", "--no-detach", "--address=127.0.0.1", "--port", port, config)
        })
    }

    pub fn peak_kibibytes(&self) -> Result<f64> {
        let status = fs::read_to_string(format!("/proc/{}/status", self.child.id()))?;
        let peak = status
            .lines()
            .find_map(|line| line.strip_prefix("VmHWM:")?.split_whitespace().next()?.parse().ok());
        peak.context("the kernel gave no peak")
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        let _ = self.child.kill().and(self.child.wait());
    }
}
