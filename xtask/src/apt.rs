//! Debian packages: installing the missing ones, and unpacking others without installing them.

use std::io::{self, BufRead, IsTerminal};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Result, ensure};

use crate::command;
use crate::process::{Run, find};

/// What verbs needs to run, and its tests to check the bindings and to imitate devices.
pub const VERBS: &[&str] = &["build-essential", "libibverbs-dev", "librdmacm-dev", "ibverbs-providers"];

/// The one package that an installation may replace: QEMU cannot stand beside a backport of its own tools.
const REPLACEABLE: &str = "qemu-utils";

/// Installs those of `packages` that are missing, and asks first unless this is root or CI. On a system without apt,
/// it only names them.
pub fn install(packages: &[&str]) -> Result<()> {
    if find("apt-get").is_none() {
        eprintln!("This needs your system's equivalents of these Debian packages: {}", packages.join(" "));
        return Ok(());
    }
    let listing =
        command!("dpkg-query", "--show", "--showformat=${db:Status-Status} ${Package}\\n").read()?;
    let installed = named_after("installed", &listing);
    let missing: Vec<_> = packages.iter().filter(|package| !installed.contains(package)).collect();
    if missing.is_empty() {
        return Ok(());
    }
    let request = command!("apt-get", "install", "--no-install-recommends").args(&missing).line();
    let root = fs::metadata("/proc/self")?.uid() == 0;
    ensure!(root || find("sudo").is_some(), "packages are missing. As root, run: {request}");
    if !root && env::var_os("CI").is_none() {
        let agreed = io::stdin().is_terminal() && ask(&format!("Run `sudo {request}`?"), io::stdin().lock())?;
        ensure!(agreed, "packages are missing. To install them, run: sudo {request}");
    }
    eprintln!("Installing what is missing: {request}");

    let apt_get = |verb: &str| {
        let mut apt = if root { command!("env") } else { command!("sudo", "env") };
        apt.args(["DEBIAN_FRONTEND=noninteractive", "LC_ALL=C", "apt-get", verb, "-y", "-q"]);
        apt.args(["--no-install-recommends", "-oDPkg::Lock::Timeout=300", "-oDpkg::Use-Pty=0"]);
        apt
    };
    refresh(apt_get("update"));
    let plan = apt_get("install").arg("--simulate").args(&missing).read()?;
    let removed = named_after("Remv", &plan);
    ensure!(
        removed.iter().all(|package| *package == REPLACEABLE),
        "that would remove {}. If you agree, run it yourself: {request}",
        removed.join(", ")
    );
    apt_get("install").args(&missing).read()?;
    if !removed.is_empty() {
        eprintln!("Replacing {REPLACEABLE} with the version that matches QEMU");
        apt_get("install").arg("--no-remove").arg(REPLACEABLE).read()?;
    }
    Ok(())
}

fn ask(question: &str, mut answers: impl BufRead) -> Result<bool> {
    eprint!("Packages are missing. {question} [y/N] ");
    let mut answer = String::new();
    answers.read_line(&mut answer)?;
    Ok(matches!(&*answer.trim().to_lowercase(), "y" | "yes"))
}

/// A new machine has no lists, or stale ones. One dead source need not matter, so the next step decides.
fn refresh(mut update: Command) {
    if let Err(error) = update.read() {
        eprintln!("warning: {error:#}");
    }
}

/// The second word of each line whose first is `label`.
fn named_after<'a>(label: &str, text: &'a str) -> Vec<&'a str> {
    let second = |line: &'a str| {
        let mut words = line.split_whitespace();
        words.next().filter(|first| *first == label).and(words.next())
    };
    text.lines().filter_map(second).collect()
}

/// The system's package sources, with fresh lists of our own, so that no step needs root.
pub(crate) struct Archive {
    folder: PathBuf,
}

impl Archive {
    /// Keeps the lists and the downloads in `folder`.
    pub(crate) fn open(folder: PathBuf) -> Result<Self> {
        fs::create_dir_all(folder.join("lists/partial"))?;
        let archive = Self { folder };
        refresh(archive.apt("apt-get", "update"));
        Ok(archive)
    }

    fn apt(&self, program: &str, verb: &str) -> Command {
        let folder = self.folder.display();
        let mut apt = command!(program, verb, "-q", format!("-oDir::Cache={folder}"));
        apt.arg(format!("-oDir::State::Lists={folder}/lists")).env("LC_ALL", "C").current_dir(&self.folder);
        apt
    }

    /// What `package` depends on, or nothing if it is not on offer.
    pub(crate) fn dependencies(&self, package: &str) -> Vec<String> {
        let text = self.apt("apt-cache", "depends").arg(package).read().unwrap_or_default();
        named_after("Depends:", &text).into_iter().map(String::from).collect()
    }

    /// Puts the files of `packages` under `root`.
    pub(crate) fn unpack(&self, packages: &[&str], root: &Path) -> Result<()> {
        self.apt("apt-get", "download").args(packages).read()?;
        for entry in fs::read_dir(&self.folder)? {
            let file = entry?.path();
            if file.extension().is_some_and(|extension| extension == "deb") {
                command!("dpkg-deb", "--extract", file, root).read()?;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_package_that_left_only_its_configuration_is_not_installed() {
        let listing = "installed cpio\nconfig-files kmod\nnot-installed cmake\n\ninstalled xz-utils\n";
        assert_eq!(named_after("installed", listing), ["cpio", "xz-utils"]);
    }

    #[test]
    fn only_a_yes_is_agreement() {
        let agreed = ["y\n", " Yes\n", "\n", "", "no\n"].map(|answer| ask("", answer.as_bytes()).unwrap());
        assert_eq!(agreed, [true, true, false, false, false]);
    }

    #[test]
    fn removals_are_read_from_a_plan() {
        let plan = "Reading package lists...\nRemv qemu-utils [1:10.0.2]\nInst seabios (1.16.2-1 Debian:12)";
        assert_eq!(named_after("Remv", plan), ["qemu-utils"]);
    }
}
