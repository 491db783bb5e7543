//! This build against the released one, as two processes that talk over tcp.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;
use xtask::process::Run;
use xtask::workspace::{self, cargo};
use xtask::{command, history};

use crate::checklist::Checklist;
use crate::{pair, tally};

/// Both builds run their own side of these, so neither side's part in one may change.
const CASES: &[&str] = &[
    "msg,rdm,chunked_msg,large_msg,inject_test,cq_data,chunked_scatter_gather,chunked_truncation",
    "cm_data,msg_shutdown,both_send_first,close_delivers,restart,job_key,job_key_wrong,shared_ctx",
    "tagged_ignore,rdm_directed_recv,rdm_tagged_peek,msg_tagged_peek,unexpected_msg,chunked_multi_recv",
    "flood,flood_low_credit,flood_overtaken,credit_exhaustion,level_delivered,level_matched,fence",
    "rma_read_write,chunked_rma,rma_order,rma_write_data,rma_refused,rdm_atomic,msg_atomic",
];

/// Builds the release's fabtest and fabcp, and returns the folder that holds them.
pub fn build() -> Result<PathBuf> {
    // A release never changes, so every checkout shares one build.
    let folder = workspace::cache("released")?.join(history::RELEASE);
    let source = folder.join("source");
    if !source.exists() {
        // It gets its name only when it is whole.
        let fresh = folder.join("fresh");
        history::extract("", &fresh)?;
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

fn converse(client: &Path, server: &Path, resume: &str) -> Result<()> {
    let side = |fabtest| {
        let mut run = command!(fabtest, "run", "--exact", CASES.join(","), "-p", "tcp");
        run.env("FERROFAB_RESUME_TIMEOUT", resume);
        run
    };
    tally::all_ran(&pair::run(side(client), side(server))?)
}
