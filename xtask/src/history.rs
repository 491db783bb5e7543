//! The files of the release, from the repository's history.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};

use crate::process::Run;
use crate::{command, workspace};

/// The release that every later build must talk to, and whose programs it must compile.
pub const RELEASE: &str = "cdf25683df5f9c1e2fb6e89dc0ef56cef0a35c19";

/// Puts what the release had in `folder`, or all of it if that is empty, into `to`.
pub fn extract(folder: &str, to: &Path) -> Result<()> {
    let archive = tempfile::NamedTempFile::new()?;
    let mut git = command!("git", "-C", workspace::root(), "archive", "--output", archive.path());
    git.arg(format!("{RELEASE}:{folder}"))
        .read()
        .context("this needs the release's commit; in a shallow clone, run `git fetch --unshallow`")?;
    fs::create_dir_all(to)?;
    command!("tar", "--extract", "--touch", "--file", archive.path(), "--directory", to).run()
}
