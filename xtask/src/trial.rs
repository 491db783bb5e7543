//! A first use of the installed programs, in a root folder that holds little else.

use std::fs;
use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use xtask::command;
use xtask::process::Run;

const LIMIT: Duration = Duration::from_secs(120);

const RDMA_LIBRARIES: [&str; 3] = ["libibverbs.so.1", "librdmacm.so.1", "libfabric.so.1"];

/// `root` stands for a machine with no RDMA libraries and no checkout. It holds the programs, in `bin`.
pub fn run(root: &Path) -> Result<()> {
    copy_libraries(root)?;
    for library in RDMA_LIBRARIES {
        // The first shows that the probe can tell.
        let outside = loads(command!(root.join("bin/fabtest"), "--version"), library)?;
        ensure!(outside, "this host lacks {library}, so hiding it proves nothing");
        ensure!(!loads(inside(root, "fabtest --version"), library)?, "{library} is not hidden");
    }
    let info = inside(root, "fabtest info").read()?;
    for (provider, why) in [("verbs", "libibverbs"), ("ofi", "libfabric")] {
        let line = info.lines().find(|line| line.starts_with(&format!("{provider}: unusable: ")));
        let line = line.filter(|line| line.contains(why));
        println!(
            "{}",
            line.with_context(|| format!("`fabtest info` should say {why:?} of {provider}:\n{info}"))?
        );
    }
    inside(root, "fabtest shared_ctx --ep-count 8").run()?;
    copy(root)
}

fn copy_libraries(root: &Path) -> Result<()> {
    for program in fs::read_dir(root.join("bin"))? {
        let linked = command!("ldd", program?.path()).env_remove("LD_LIBRARY_PATH").read()?;
        let libraries = linked.split_whitespace().filter(|word| word.starts_with('/'));
        command!("cp", "--parents", "--dereference").args(libraries).arg(root).run()?;
    }
    Ok(())
}

/// A program of `root`, which sees no other files and none of our variables. `line` is split at spaces.
fn inside(root: &Path, line: &str) -> Command {
    let mut bwrap = command!("bwrap", "--die-with-parent", "--bind", root, "/");
    bwrap.args("--dev /dev --bind /proc /proc --ro-bind /sys /sys --dir /tmp".split(' '));
    let mut bwrap = bwrap.args(format!("/bin/{line}").split(' ')).bounded(LIMIT);
    bwrap.env_clear().envs(std::env::var_os("PATH").map(|it| ("PATH", it)));
    bwrap
}

/// Whether the dynamic loader finds `library` for this command.
fn loads(mut command: Command, library: &str) -> Result<bool> {
    let output = command.env("LD_PRELOAD", library).output()?;
    let complaints = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "`{}` failed: {complaints}", command.line());
    Ok(!complaints.contains(library))
}

struct Server(Child);

impl Drop for Server {
    fn drop(&mut self) {
        // `timeout` passes this signal on, as it could not SIGKILL. The server may have ended already.
        _ = command!("sh", "-c", "kill $0", self.0.id().to_string()).output().and_then(|_| self.0.wait());
    }
}

fn copy(root: &Path) -> Result<()> {
    let bytes: Vec<_> = (0..300_000_u32).flat_map(u32::to_le_bytes).collect();
    fs::write(root.join("sent"), &bytes)?;
    fs::create_dir(root.join("served"))?;
    let mut serve = inside(root, "fabcp serve --root /served --bind 127.0.0.1 --port 0");
    let mut server = Server(serve.stdout(Stdio::piped()).spawn()?);
    let mut banner = String::new();
    BufReader::new(server.0.stdout.as_mut().expect("piped")).read_line(&mut banner)?;
    let port = banner
        .split_once("127.0.0.1:")
        .and_then(|(_, rest)| rest.split(|it: char| !it.is_ascii_digit()).next());
    let port = port.with_context(|| format!("the server named no port: {banner:?}"))?;
    inside(root, &format!("fabcp --port {port} /sent 127.0.0.1:copy")).run()?;
    ensure!(fs::read(root.join("served/copy"))? == bytes, "fabcp's copy differs");
    Ok(())
}
