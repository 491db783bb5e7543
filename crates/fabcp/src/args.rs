//! The command line.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use clap::error::ErrorKind;
use clap::{CommandFactory, Parser};
use ferrofab::Hints;
use ferrofab_services::stream::Options;

/// Copies files to or from a fabcp server, over RDMA, TCP or shared memory.
#[derive(Parser)]
#[command(
    version,
    override_usage = "fabcp [OPTIONS] SRC... HOST:PATH\n       fabcp [OPTIONS] HOST:PATH... DEST\n       fabcp serve --root DIR [OPTIONS]",
    args_conflicts_with_subcommands = true,
    subcommand_negates_reqs = true,
    disable_help_subcommand = true
)]
pub struct Line {
    #[command(subcommand)]
    command: Option<Command>,
    /// The sources, and then the destination. PATH is relative to the server's root
    #[arg(required = true, value_name = "PATH")]
    paths: Vec<PathBuf>,
    #[command(flatten)]
    flags: Flags,
    #[command(flatten)]
    network: Network,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Lets clients read and write the files under a folder
    Serve(Serve),
}

#[derive(clap::Args, Clone, Copy, serde::Serialize, serde::Deserialize)]
pub struct Flags {
    /// Copy folders, with all that is in them
    #[arg(short, long)]
    pub recursive: bool,
    /// Make the destination's missing folders
    #[arg(long)]
    pub parents: bool,
    /// Remove each source once its copy is verified, synced and in place
    #[arg(long)]
    pub remove_source: bool,
    // Version 1 of the protocol has no room for the rest, which travel in `wire::Extension`.
    /// Copy the symbolic links inside a folder as links
    #[arg(short, long)]
    #[serde(skip)]
    pub links: bool,
    /// Skip a file whose copy has the same size, time and permissions. --remove-source skips nothing
    #[arg(long)]
    #[serde(skip)]
    pub skip_unchanged: bool,
}

#[derive(clap::Args)]
pub struct Network {
    /// The server's port. A server takes any free one for 0
    #[arg(long, value_name = "N", default_value_t = 10471)]
    pub port: u16,
    /// auto, verbs, tcp or shm. Both sides need the same [default: FERROFAB_PROVIDER, or else auto]
    #[arg(short, long)]
    provider: Option<String>,
    /// A file that holds the job key [default: FERROFAB_JOB_KEY or FERROFAB_JOB_KEY_FILE]
    #[arg(long, value_name = "FILE")]
    key_file: Option<String>,
}

#[derive(clap::Args)]
pub struct Serve {
    /// The folder to serve. Nothing outside it can be reached
    #[arg(long, value_name = "DIR")]
    pub root: PathBuf,
    /// The address to listen at. Any but loopback needs a job key
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1")]
    pub bind: String,
    /// The clients to serve at once. Others wait their turn
    #[arg(long, value_name = "N", default_value_t = 32, value_parser = clap::value_parser!(u16).range(1..))]
    pub clients: u16,
    #[command(flatten)]
    pub network: Network,
}

pub struct Copy {
    pub host: String,
    /// Whether the sources are here.
    pub push: bool,
    pub sources: Vec<PathBuf>,
    pub destination: PathBuf,
    pub flags: Flags,
    pub network: Network,
}

pub enum Job {
    Serve(Serve),
    Copy(Copy),
}

impl Network {
    pub fn hints(&self) -> Hints {
        // What a reader has not yet asked for waits at the sender, beyond this much.
        let mut hints = Hints::new().set("unexpected_bytes", "4MiB");
        hints.provider.clone_from(&self.provider);
        self.key_file.iter().fold(hints, |hints, file| hints.set("job_key_file", file).set("job_key", ""))
    }

    pub fn options(&self) -> Options {
        Options::from(self.hints()).buffers(256 << 10, 4)
    }

    /// `host` with the port.
    pub fn address(&self, host: &str) -> String {
        let host = host.trim().trim_start_matches('[').trim_end_matches(']');
        if host.contains(':') { format!("[{host}]:{}", self.port) } else { format!("{host}:{}", self.port) }
    }
}

/// The host, if a colon comes before any slash, and the path.
fn split(operand: &Path) -> (Option<String>, PathBuf) {
    let bytes = operand.as_os_str().as_bytes();
    let from =
        if bytes.starts_with(b"[") { bytes.iter().position(|byte| *byte == b']').unwrap_or(0) } else { 0 };
    let colon = (from..bytes.len())
        .find(|at| bytes[*at] == b':')
        .filter(|at| *at > 0 && !bytes[..*at].contains(&b'/'));
    match colon {
        Some(at) => {
            (Some(String::from_utf8_lossy(&bytes[..at]).into()), OsStr::from_bytes(&bytes[at + 1..]).into())
        }
        None => (None, operand.into()),
    }
}

fn interpret(line: Line) -> Result<Job, &'static str> {
    if let Some(Command::Serve(serve)) = line.command {
        if serve.bind.matches(':').count() == 1 || serve.bind.contains("]:") {
            return Err("--bind takes an address alone, and --port the port");
        }
        return Ok(Job::Serve(serve));
    }
    if line.paths.len() < 2 {
        return Err("name a source and a destination");
    }
    let (mut hosts, mut sources): (Vec<_>, Vec<_>) = line.paths.iter().map(|path| split(path)).unzip();
    let (to, destination) = (hosts.pop().flatten(), sources.pop().unwrap_or_default());
    hosts.dedup();
    let (host, push) = match (&hosts[..], to) {
        ([None], Some(host)) => (host, true),
        ([Some(host)], None) => (host.clone(), false),
        ([None], None) => {
            return Err(
                "either the sources or the destination must be HOST:PATH; an IPv6 address goes in brackets",
            );
        }
        _ => {
            return Err(
                "only one side can be HOST:PATH, and on one host; write a local name with a colon as ./NAME",
            );
        }
    };
    if push && sources.iter().any(|source| source.as_os_str().is_empty())
        || !push && destination.as_os_str().is_empty()
    {
        return Err("a local path is empty");
    }
    Ok(Job::Copy(Copy { host, push, sources, destination, flags: line.flags, network: line.network }))
}

/// Exits with 2 if the command line is wrong.
pub fn parse() -> Job {
    interpret(Line::parse()).unwrap_or_else(|why| Line::command().error(ErrorKind::InvalidValue, why).exit())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_colon_before_any_slash_ends_a_host() {
        for (typed, host, path) in [
            ("node:a/b:c", Some("node"), "a/b:c"),
            ("node:", Some("node"), ""),
            ("[::1]:a", Some("[::1]"), "a"),
            ("./a:b", None, "./a:b"),
            (":a", None, ":a"),
            ("[draft]", None, "[draft]"),
        ] {
            assert_eq!(split(typed.as_ref()), (host.map(String::from), path.into()), "{typed}");
        }
    }
}
