//! `cargo xtask lint`: the checks that run none of the library's tests.

use anyhow::{Result, ensure};
use serde_json::Value;
use xtask::command;
use xtask::process::Run;
use xtask::workspace::{self, Built, cargo};

use crate::checklist::Checklist;
use crate::tool;

/// What a user builds who has only Rust.
const DEFAULT_BUILD: &str = "--package ferrofab --package fabtest";

const CHORES: &str = "--package xtask* --bins --tests";

/// Where the workspace's packages are. `fuzz` is a workspace of its own, whose source is the engine's.
const MEMBERS: [&str; 6] = ["benches", "crates", "examples", "fabtests", "providers", "xtask"];

pub fn run() -> Result<()> {
    let mut list = Checklist::default();
    list.step("rustfmt", || cargo("fmt --all --check").run());
    list.step("clippy", || cargo("clippy --workspace --all-targets --all-features -- -D warnings").run());
    list.step("rustdoc", || {
        cargo("doc --workspace --all-features --no-deps").env("RUSTDOCFLAGS", "-D warnings").run()
    });
    list.step("clippy on the default build", || {
        cargo(&format!("clippy {DEFAULT_BUILD} -- -D warnings")).run()
    });
    list.step("licences, sources and build tools", || {
        let mut deny = command!(tool::get("cargo-deny", "0.19.0")?, "--locked", "check");
        deny.args(["licenses", "sources", "bans"]).current_dir(workspace::root()).run()
    });
    list.step("unused dependencies", || {
        // Without the metadata it overlooks dev-dependencies.
        let mut machete = command!(tool::get("cargo-machete", "0.9.1")?, "--with-metadata");
        machete.args(MEMBERS).current_dir(workspace::root()).run()
    });
    list.step("no dependency needs a newer Rust", || {
        let metadata = serde_json::from_str(&cargo("metadata --all-features --format-version 1").read()?)?;
        let found = newer_than(env!("CARGO_PKG_RUST_VERSION"), &metadata);
        ensure!(found.is_empty(), "these do: {}", found.join(", "));
        Ok(())
    });
    // One build serves both steps.
    list.step("the chores' tests", || cargo(&format!("test --quiet {CHORES} -- --include-ignored")).run());
    list.step("snapshot", || command!(Built::by(CHORES)?.binary("xtask-snapshot")?, "--check").run());
    list.finish()
}

/// The packages whose `rust-version` is after `ours`.
fn newer_than<'a>(ours: &str, metadata: &'a Value) -> Vec<&'a str> {
    let numbers = |version: &str| {
        let mut parts = version.split('.').map(|part| part.parse().unwrap_or(u32::MAX));
        [(); 3].map(|()| parts.next().unwrap_or(0))
    };
    let newer =
        |package: &&Value| package["rust_version"].as_str().is_some_and(|it| numbers(it) > numbers(ours));
    let packages = metadata["packages"].as_array().into_iter().flatten();
    packages.filter(newer).filter_map(|package| package["name"].as_str()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rust_versions_compare_as_numbers() {
        let needs = [("a", "1.9"), ("b", "1.89.0"), ("c", "1.89.1"), ("d", "1.100")];
        let packages =
            needs.map(|(name, version)| serde_json::json!({"name": name, "rust_version": version}));
        assert_eq!(newer_than("1.89", &serde_json::json!({"packages": packages})), ["c", "d"]);
    }
}
