//! The cargo tools that lint runs, at fixed versions.

use std::path::PathBuf;

use anyhow::Result;
use xtask::conda;
use xtask::process::Run;
use xtask::workspace::{self, cargo};

/// The program `name`, from conda-forge. Without micromamba it is built from source, which takes minutes, once.
pub fn get(name: &str, version: &str) -> Result<PathBuf> {
    if let Some(prefix) = conda::prefix(&[&format!("{name}={version}")])? {
        return Ok(prefix.join("bin").join(name));
    }
    let root = workspace::cache("tools")?.join(format!("{name}-{version}"));
    let program = root.join("bin").join(name);
    if !program.exists() {
        cargo(&format!("install --locked --debug {name}@{version} --root")).arg(root).run()?;
    }
    Ok(program)
}
