//! `cargo xtask package`: making the packages, and checking that each stands on its own.

use std::path::Path;
use std::{fs, thread};

use anyhow::{Context, Result, ensure};
use xtask::process::Run;
use xtask::published::{self, Package};
use xtask::workspace::{self, Workspace, cargo};
use xtask::{apt, command, history};

use crate::checklist::Checklist;
use crate::install::Installer;
use crate::trial;

const LICENCES: [&str; 2] = ["LICENSE-APACHE", "LICENSE-MIT"];

const EVERYTHING: &str = "--workspace --all-targets --all-features";

/// The release's folders that use only the public API, and their places in one package.
const RELEASED_PROGRAMS: [(&str, &str); 6] = [
    ("crates/ferrofab/examples", "examples"),
    ("crates/ferrofab/tests", "tests"),
    ("crates/services/examples", "examples"),
    ("crates/services/tests", "tests"),
    ("examples/unix-provider/src", "src"),
    ("examples/unix-provider/tests", "tests"),
];

pub fn run() -> Result<()> {
    apt::install(&[apt::VERBS, &["bubblewrap", "git", "libfabric1", "util-linux"]].concat())?;
    let (packages, target) = (published::packages()?, Workspace::read()?.target);
    // Outside the checkout, so that no relative path and no cargo configuration leads back into it.
    let scratch = tempfile::Builder::new().prefix("ferrofab-package-").tempdir()?;
    let (archives, unpacked) = (target.join("package"), scratch.path().join("unpacked"));

    // cargo's own verification builds each library and no test. The steps below cover more, sooner.
    let names = packages.iter().map(|package| format!("--package={}", package.name()));
    cargo("package --quiet --locked --allow-dirty --no-verify").args(names).run()?;
    fs::create_dir(&unpacked)?;
    for package in &packages {
        let archive = archives.join(format!("{}.crate", package.stem()));
        // An archive's times never change, and cargo would take an earlier run's build for fresh.
        command!("tar", "--extract", "--touch", "--file", archive, "--directory", &unpacked).run()?;
    }

    let mut list = Checklist::default();
    list.step("licences, readmes and metadata", || {
        let faults: Vec<_> = packages.iter().flat_map(|it| faults(it, &packages, &unpacked)).collect();
        ensure!(faults.is_empty(), "{}", faults.join("; "));
        Ok(())
    });
    let installer = Installer::new(scratch.path(), &packages, &archives)?;
    thread::scope(|scope| {
        // Each of these two is mostly a chain of crates, which leaves a core idle.
        let installed = scope.spawn(|| installer.packaged());
        list.step("each package and its tests compile", || compile(&packages, &unpacked, &target));
        list.step("the release's programs compile", || compile_released(&unpacked, &target));
        list.step("install from the packages", || {
            trial::run(&installed.join().ok().context("its thread panicked")??)
        });
    });
    list.step("install from git", || trial::run(&installer.git()?));
    list.finish()
}

fn faults(package: &Package, all: &[Package], unpacked: &Path) -> Vec<String> {
    let file = |name: &str| fs::read(unpacked.join(package.stem()).join(name)).unwrap_or_default();
    let mut lacks = Vec::new();
    // Where git makes no links, a licence is a file that holds only a path.
    let whole = |name: &str| fs::read(workspace::root().join(name)).is_ok_and(|text| text == file(name));
    lacks.extend(LICENCES.into_iter().filter(|name| !whole(name)).map(String::from));
    lacks.extend(file("README.md").is_empty().then(|| "README.md".into()));
    lacks.extend(
        ["keywords", "categories"].into_iter().filter(|it| package.list(it).is_empty()).map(Into::into),
    );
    for internal in all.iter().filter(|it| it.is_internal()) {
        let exact = format!("={}", internal.version());
        if package.list("dependencies").iter().any(|it| it["name"] == internal.name() && it["req"] != *exact)
        {
            lacks.push(format!("an exact version for {}", internal.name()));
        }
    }
    lacks.iter().map(|what| format!("{} lacks {what}", package.name())).collect()
}

/// Makes the unpacked packages a workspace in which they find only each other.
fn compile(packages: &[Package], unpacked: &Path, target: &Path) -> Result<()> {
    let mut manifest = "[workspace]\nresolver = \"3\"\nmembers = [\"*\"]\n".to_owned();
    // The checkout's, so that what lint has compiled is reused.
    manifest += "[profile.dev]\ndebug = \"line-tables-only\"\n[patch.crates-io]\n";
    for package in packages {
        manifest += &format!("{}.path = \"{}\"\n", package.name(), package.stem());
    }
    fs::write(unpacked.join("Cargo.toml"), manifest)?;
    fs::copy(workspace::root().join("Cargo.lock"), unpacked.join("Cargo.lock"))?;
    check(EVERYTHING, unpacked, target)?;
    // Alone, a package cannot lean on a feature that another turns on.
    packages.iter().try_for_each(|package| check(&format!("--package {}", package.name()), unpacked, target))
}

/// Adds a package of programs that were written for the release, unchanged, to the workspace of [`compile`].
fn compile_released(unpacked: &Path, target: &Path) -> Result<()> {
    let package = unpacked.join("released-programs");
    for (from, to) in RELEASED_PROGRAMS {
        history::extract(from, &package.join(to))?;
    }
    fs::write(package.join("Cargo.toml"), include_str!("../released-programs.toml"))?;
    check(EVERYTHING, unpacked, target)
}

fn check(arguments: &str, unpacked: &Path, target: &Path) -> Result<()> {
    cargo(&format!("check --quiet {arguments} --target-dir")).arg(target).current_dir(unpacked).run()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn all_that_a_package_lacks_is_named() {
        let all = [
            json!({"name": "a", "version": "1.0.0", "keywords": ["k"], "dependencies": [{"name": "b", "req": "^1"}]}),
            json!({"name": "b", "version": "1.0.0", "metadata": {"ferrofab": {"internal": true}}}),
        ]
        .map(Package);
        let unpacked = tempfile::tempdir().unwrap();
        let folder = unpacked.path().join("a-1.0.0");
        fs::create_dir(&folder).unwrap();
        fs::copy(workspace::root().join("LICENSE-APACHE"), folder.join("LICENSE-APACHE")).unwrap();
        fs::write(folder.join("LICENSE-MIT"), "../../LICENSE-MIT").unwrap();
        let lacks = ["LICENSE-MIT", "README.md", "categories", "an exact version for b"];
        assert_eq!(faults(&all[0], &all, unpacked.path()), lacks.map(|what| format!("a lacks {what}")));
    }
}
