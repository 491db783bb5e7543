//! `cargo xtask lint`: the checks that run no test.

use anyhow::{Result, ensure};
use xtask::apt;
use xtask::process::Run;
use xtask::workspace::cargo;

use crate::checklist::Checklist;

/// What a user builds who has only Rust.
const DEFAULT_BUILD: &str = "--package ferrofab --package fabtest";

/// Any of these in the default build would make it need verbs, libclang or cmake.
const VERBS_ONLY: [&str; 5] = ["ferrofab-verbs", "rdma-mummy-sys", "bindgen", "clang-sys", "cmake"];

pub fn run() -> Result<()> {
    apt::install(apt::VERBS)?;
    let mut list = Checklist::default();
    list.step("rustfmt", || cargo("fmt --all --check").run());
    list.step("clippy", || cargo("clippy --workspace --all-targets --all-features -- -D warnings").run());
    list.step("rustdoc", || {
        cargo("doc --workspace --all-features --no-deps").env("RUSTDOCFLAGS", "-D warnings").run()
    });
    list.step("the default build needs no verbs", || {
        let tree = cargo(&format!("tree {DEFAULT_BUILD} --edges normal,build --prefix none")).read()?;
        let found = verbs_crates(&tree);
        ensure!(found.is_empty(), "it depends on {}", found.join(", "));
        cargo(&format!("clippy {DEFAULT_BUILD} -- -D warnings")).run()
    });
    list.finish()
}

fn verbs_crates(tree: &str) -> Vec<&'static str> {
    let listed = |name: &&str| tree.lines().any(|line| line.split(' ').next() == Some(name));
    VERBS_ONLY.into_iter().filter(listed).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn verbs_is_found_in_a_dependency_tree() {
        assert!(verbs_crates("fabtest v0.1.0 (/src/cmake)\nlibc v0.2.1\n").is_empty());
        assert_eq!(verbs_crates("libc v0.2.1\nrdma-mummy-sys v0.2.3 (*)\n"), ["rdma-mummy-sys"]);
    }
}
