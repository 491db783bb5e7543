//! `cargo install` of the programs, as a user would run it after a release.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use serde_json::json;
use xtask::command;
use xtask::process::Run;
use xtask::published::Package;
use xtask::workspace::{self, cargo};

const PROGRAMS: &str = "fabtest fabcp";

/// A cargo home of its own, whose only registry is a folder of the packages and their dependencies.
pub struct Installer<'a> {
    scratch: &'a Path,
}

impl<'a> Installer<'a> {
    pub fn new(scratch: &'a Path, packages: &[Package], archives: &Path) -> Result<Self> {
        let (registry, home) = (scratch.join("registry"), scratch.join("home"));
        cargo("vendor --locked --respect-source-config --versioned-dirs").arg(&registry).read()?;
        for package in packages {
            let archive = archives.join(format!("{}.crate", package.stem()));
            command!("tar", "--extract", "--file", &archive, "--directory", &registry).run()?;
            // `--locked` compares this with the lock file inside the program's package.
            let sum = command!("sha256sum", &archive).read()?;
            let sums = json!({"files": {}, "package": sum.split(' ').next()});
            fs::write(registry.join(package.stem()).join(".cargo-checksum.json"), sums.to_string())?;
        }
        fs::create_dir(&home)?;
        let sources = "[source]\ncrates-io.replace-with = \"release\"\nrelease.directory = \"registry\"\n";
        fs::write(home.join("config.toml"), sources)?;
        Ok(Self { scratch })
    }

    /// Installs by name, and returns the folder that holds `bin`.
    pub fn packaged(&self) -> Result<PathBuf> {
        let root = self.scratch.join("packaged");
        self.install(&root).run()?;
        Ok(root)
    }

    /// Installs from a git URL, and returns the folder that holds `bin`.
    pub fn git(&self) -> Result<PathBuf> {
        let root = self.scratch.join("git");
        let (repository, commit) = self.repository()?;
        let url = format!("file://{}", repository.to_str().context("the path is not UTF-8")?);
        self.install(&root).args(["--git", &url, "--rev", commit.trim()]).run()?;
        Ok(root)
    }

    fn install(&self, root: &Path) -> Command {
        let mut install = cargo(&format!("install {PROGRAMS} --quiet --locked --debug --root"));
        install.arg(root).arg("--target-dir").arg(self.scratch.join("target")).current_dir(self.scratch);
        install.env("CARGO_HOME", self.scratch.join("home"));
        install.envs([("CARGO_PROFILE_DEV_DEBUG", "false"), ("CARGO_INCREMENTAL", "0")]);
        install
    }

    /// The checkout and its commit. If that is shallow, which cargo cannot fetch, or is not what was packaged, a
    /// new repository of the same files stands in.
    fn repository(&self) -> Result<(PathBuf, String)> {
        let root = workspace::root();
        let ask = |question: &str| command!("git", "-C", root).args(question.split(' ')).read();
        if ask("status --porcelain").is_ok_and(|changes| changes.is_empty())
            && ask("rev-parse --is-shallow-repository")?.trim() == "false"
        {
            return Ok((root.into(), ask("rev-parse HEAD")?));
        }
        let copy = self.scratch.join("checkout.git");
        command!("git", "init", "--bare", &copy).read()?;
        let git = |line: &str| {
            let mut git = command!("git", "--git-dir", &copy, "--work-tree", ".");
            git.args(line.split(' ')).current_dir(root).read()
        };
        git("add --all")?;
        git("-c user.name=xtask -c user.email=xtask commit --no-gpg-sign --no-verify --message=Checkout")?;
        let commit = git("rev-parse HEAD")?;
        Ok((copy, commit))
    }
}
