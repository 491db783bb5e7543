//! The workspace's packages, and what cargo builds from them.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result};
use serde_json::Value;

use crate::command;
use crate::process::Run;

/// The folder of the workspace's manifest.
pub fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("xtask is inside the workspace")
}

/// cargo in the root folder. `arguments` is split at spaces.
pub fn cargo(arguments: &str) -> Command {
    let mut cargo = command!(std::env::var_os("CARGO").unwrap_or("cargo".into()));
    cargo.args(arguments.split_whitespace()).current_dir(root());
    cargo
}

/// A folder for downloads that outlive `cargo clean`. It is made if need be.
pub fn cache(name: &str) -> Result<PathBuf> {
    let absolute = |folder: &PathBuf| folder.is_absolute();
    let base = std::env::var_os("XDG_CACHE_HOME").map(PathBuf::from).filter(absolute);
    let base = base.or_else(|| Some(std::env::home_dir()?.join(".cache")));
    let folder = base.context("neither XDG_CACHE_HOME nor HOME is set")?.join("ferrofab").join(name);
    std::fs::create_dir_all(&folder).with_context(|| format!("cannot make {}", folder.display()))?;
    Ok(folder)
}

/// What cargo knows of the workspace.
pub struct Workspace {
    /// Where builds go.
    pub target: PathBuf,
    folders: Vec<PathBuf>,
}

impl Workspace {
    /// Asks cargo.
    pub fn read() -> Result<Self> {
        let metadata: Value = serde_json::from_str(&cargo("metadata --no-deps --format-version 1").read()?)?;
        let packages = metadata["packages"].as_array().context("cargo listed no packages")?;
        Ok(Self {
            target: metadata["target_directory"].as_str().context("cargo named no target folder")?.into(),
            folders: packages.iter().filter_map(folder_of).collect(),
        })
    }

    /// The providers that `fabtest` finds with no device. sim is never discovered, and runs the suite in its own tests.
    pub fn host_providers(&self) -> Vec<&str> {
        let names = self.folders.iter().filter_map(|folder| folder.strip_prefix(provider("")).ok()?.to_str());
        names.filter(|name| !["verbs", "sim", "ofi"].contains(name)).collect()
    }
}

/// The folder of a provider's package.
pub fn provider(name: &str) -> PathBuf {
    root().join("providers").join(name)
}

fn folder_of(package: &Value) -> Option<PathBuf> {
    Some(Path::new(package["manifest_path"].as_str()?).parent()?.into())
}

/// The programs that one build made.
pub struct Built(Vec<Value>);

impl Built {
    /// Runs `cargo build` with `arguments`.
    pub fn by(arguments: &str) -> Result<Self> {
        Self::by_command(&mut cargo(&format!("build {arguments}")))
    }

    /// Runs `build`, which is a `cargo build`.
    pub fn by_command(build: &mut Command) -> Result<Self> {
        build.arg("--message-format=json-render-diagnostics");
        let messages = build.stderr(Stdio::inherit()).read()?;
        Ok(Self(messages.lines().filter_map(|line| serde_json::from_str(line).ok()).collect()))
    }

    fn executables(&self, tests: bool) -> impl Iterator<Item = (&Value, PathBuf)> {
        let wanted = self.0.iter().filter(move |message| message["profile"]["test"] == tests);
        wanted.filter_map(|message| Some((message, message["executable"].as_str()?.into())))
    }

    /// The binary called `name`.
    pub fn binary(&self, name: &str) -> Result<PathBuf> {
        self.named(false, name)
    }

    /// The test program called `name`.
    pub fn test(&self, name: &str) -> Result<PathBuf> {
        self.named(true, name)
    }

    fn named(&self, tests: bool, name: &str) -> Result<PathBuf> {
        let found = self.executables(tests).find(|(message, _)| message["target"]["name"] == name);
        Ok(found.with_context(|| format!("the build made no {name}"))?.1)
    }

    /// The test binaries of the package in `folder`.
    pub fn tests(&self, folder: &Path) -> Vec<PathBuf> {
        let own = self.executables(true).filter(|(message, _)| folder_of(message).as_deref() == Some(folder));
        let mut tests: Vec<_> = own.map(|(_, file)| file).collect();
        tests.sort();
        tests
    }
}
