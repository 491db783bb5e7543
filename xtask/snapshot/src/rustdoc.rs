//! Runs rustdoc on the published libraries.

use anyhow::Result;
use xtask::process::Run;
use xtask::published;
use xtask::workspace::{self, Workspace, cargo};

use crate::api;
use crate::record::Files;

pub const FLAGS: &str = "-Z unstable-options --output-format json";

pub fn libraries() -> Result<Files> {
    // The whole workspace has the features that lint's builds have, so their work is reused.
    cargo("doc --quiet --workspace --all-features --no-deps")
        .env("RUSTDOC", workspace::root().join("xtask/snapshot/rustdoc.sh"))
        .env("RUSTDOCFLAGS", FLAGS)
        .run()?;
    let folder = Workspace::read()?.target.join("doc");
    let mut files = Files::new();
    for package in published::packages()?.iter().filter(|package| !package.is_internal()) {
        let mut listing = match package.library() {
            Some(name) => api::list(&folder.join(format!("{name}.json")), name)?,
            None => Default::default(),
        };
        for feature in package.features() {
            listing.item(format!("feature {feature}"));
        }
        files.insert(format!("{}.txt", package.name()), listing);
    }
    Ok(files)
}
