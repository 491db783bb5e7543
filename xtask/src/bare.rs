//! A root folder that stands for a machine with no RDMA libraries and no checkout.

use std::fs;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result};
use xtask::command;
use xtask::process::Run;

const LIMIT: Duration = Duration::from_secs(120);

/// The mounts exist only in the new namespace, so removing the folder afterwards cannot reach through them.
const MOUNT: &str = r#"for it in dev proc sys; do mount --rbind "/$it" "$0/$it" || exit; done; exec "$@""#;

/// Gives `root` what the programs in its `bin` link. Returns `command` in a namespace where [`inside`] works.
pub fn enter(root: &Path, command: Command) -> Result<Command> {
    for folder in ["dev", "proc", "sys", "tmp"] {
        fs::create_dir(root.join(folder))?;
    }
    for program in fs::read_dir(root.join("bin"))? {
        let linked = command!("ldd", program?.path()).env_remove("LD_LIBRARY_PATH").read()?;
        for library in linked.split_whitespace().filter(|word| word.starts_with('/')) {
            let copy = root.join(&library[1..]);
            fs::create_dir_all(copy.parent().context("a library has a folder")?)?;
            fs::copy(library, copy)?;
        }
    }
    let mut unshare = command!("unshare", "--map-root-user", "--mount", "--propagation=private");
    unshare.args(["sh", "-c", MOUNT]).arg(root);
    Ok(command.under(unshare).bounded(LIMIT))
}

/// A program of `root`, which sees no other files and none of our variables. `line` is split at spaces.
pub fn inside(root: &Path, line: &str) -> Command {
    let mut command = command!("unshare", "--root", root);
    command
        .args(format!("/bin/{line}").split(' '))
        .env_clear()
        .envs(std::env::var_os("PATH").map(|it| ("PATH", it)));
    command
}
