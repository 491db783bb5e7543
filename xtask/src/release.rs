//! This build against the released one, as two processes that talk over tcp.

use std::fs;
use std::io::{self, BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use xtask::command;
use xtask::process::Run;
use xtask::workspace::{self, Workspace, cargo};

use crate::checklist::Checklist;
use crate::tally;

/// If the builds cannot talk, every case waits out its timeout.
const LIMIT: Duration = Duration::from_secs(300);

/// The release that every later build must talk to.
const COMMIT: &str = "cdf25683df5f9c1e2fb6e89dc0ef56cef0a35c19";

/// Both builds run their own side of these, so neither side's part in one may change.
const CASES: &[&str] = &[
    "msg,rdm,chunked_msg,large_msg,inject_test,cq_data,chunked_scatter_gather,chunked_truncation",
    "cm_data,msg_shutdown,both_send_first,close_delivers,restart,job_key,job_key_wrong,shared_ctx",
    "tagged_ignore,rdm_directed_recv,rdm_tagged_peek,msg_tagged_peek,unexpected_msg,chunked_multi_recv",
    "flood,flood_low_credit,flood_overtaken,credit_exhaustion,level_delivered,level_matched,fence",
    "rma_read_write,chunked_rma,rma_order,rma_write_data,rma_refused,rdm_atomic,msg_atomic",
];

/// Builds the release's fabtest and fabcp, and returns the folder that holds them.
pub fn build(workspace: &Workspace) -> Result<PathBuf> {
    let folder = workspace.target.join("released").join(COMMIT);
    let source = folder.join("source");
    if !source.exists() {
        // It gets its name only when it is whole.
        let fresh = folder.join("fresh");
        let archive = folder.join("source.tar");
        fs::create_dir_all(&fresh)?;
        let mut git = command!("git", "-C", workspace::root(), "archive", "--output", &archive, COMMIT);
        git.read()
            .context("this needs the release's commit; in a shallow clone, run `git fetch --unshallow`")?;
        command!("tar", "--extract", "--file", &archive, "--directory", &fresh).run()?;
        fs::rename(fresh, &source)?;
    }
    let mut build = cargo("build --quiet --locked --package fabtest --package fabcp --target-dir");
    build.arg(&folder).current_dir(source);
    build.env("CARGO_PROFILE_DEV_DEBUG", "false").env("CARGO_INCREMENTAL", "0").run()?;
    Ok(folder.join("debug"))
}

pub fn test(list: &mut Checklist, released: &Path, fabtest: &Path) {
    let old = released.join("fabtest");
    // The release knows no such setting.
    for (resume, with) in [("", ""), ("10s", ", with resumption on")] {
        let step = |client, server| converse(client, server, resume);
        list.step(format!("a client of this build, and a server of the release{with}"), || {
            step(fabtest, &old)
        });
        list.step(format!("a client of the release, and a server of this build{with}"), || {
            step(&old, fabtest)
        });
    }
}

fn side(fabtest: &Path, place: &[&str], resume: &str) -> Command {
    // With a timeout, a server also gives up on a client that never comes.
    let mut run = command!(fabtest, "run", "--exact", CASES.join(","), "-p", "tcp", "--timeout", "60");
    run.args(["-s", "127.0.0.1"]).args(place).env("FERROFAB_RESUME_TIMEOUT", resume).bounded(LIMIT)
}

fn converse(client: &Path, server: &Path, resume: &str) -> Result<()> {
    let mut server = side(server, &["--server", "-B", "0"], resume);
    let mut server = server.stdout(Stdio::null()).stderr(Stdio::piped()).spawn()?;
    let mut notes = BufReader::new(server.stderr.take().expect("piped"));
    let mut banner = String::new();
    notes.read_line(&mut banner)?;
    let said = thread::scope(|scope| {
        scope.spawn(|| io::copy(&mut notes, &mut io::stderr()));
        let address = banner.trim().strip_prefix("fabtest: waiting for a client at ");
        side(client, &[address.with_context(|| format!("the server said {banner:?}"))?], resume).tee()
    });
    let status = server.wait()?;
    tally::all_ran(&said?)?;
    ensure!(status.success(), "the server ended with {status}");
    Ok(())
}
