//! Programs from conda-forge, for versions that Debian lacks.

use std::path::PathBuf;

use anyhow::Result;

use crate::process::{Run, find};
use crate::{command, workspace};

/// A prefix that holds `packages`, such as `mpich=5.0`, or `None` if that would take a micromamba that is not here.
pub fn prefix(packages: &[&str]) -> Result<Option<PathBuf>> {
    let prefix = workspace::cache("peers")?.join(packages.join("-").replace('=', ""));
    let done = prefix.join("installed");
    if !done.exists() {
        let Some(micromamba) = find("micromamba") else { return Ok(None) };
        eprintln!("Installing {} from conda-forge in {}", packages.join(" and "), prefix.display());
        if prefix.exists() {
            std::fs::remove_dir_all(&prefix)?;
        }
        let mut create = command!(micromamba, "create", "--yes", "--quiet", "--prefix", &prefix);
        create.args(["--channel", "conda-forge"]).args(packages).read()?;
        std::fs::write(done, "")?;
    }
    Ok(Some(prefix))
}
