//! The folder of snapshots: reporting how the tree differs from it, and rewriting it.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use anyhow::{Result, bail, ensure};

use crate::diff;
use crate::listing::Listing;

/// Listings by file name.
pub type Files = BTreeMap<String, Listing>;

#[derive(Clone, Copy)]
pub enum Mode {
    Check,
    Rewrite,
    AllowBreaks,
}

/// Fails if `tree` breaks what the record in `released` promised.
pub fn keeps_promises(released: &Path, tree: &Files) -> Result<()> {
    let (mut breaks, nothing) = (Vec::new(), Listing::default());
    for (name, promised) in read(released)? {
        let changes = diff::compare(&promised, tree.get(&name).unwrap_or(&nothing));
        breaks.extend(changes.breaks.iter().map(|line| format!("{name}: {line}")));
    }
    ensure!(
        breaks.is_empty(),
        "this breaks programs that were written for the release:\n{}",
        breaks.join("\n")
    );
    Ok(())
}

pub fn reconcile(folder: &Path, tree: &Files, mode: Mode) -> Result<()> {
    let recorded = read(folder)?;
    let (mut breaks, mut additions, nothing) = (0, 0, Listing::default());
    for name in recorded.keys().chain(tree.keys()).collect::<BTreeSet<_>>() {
        let changes =
            diff::compare(recorded.get(name).unwrap_or(&nothing), tree.get(name).unwrap_or(&nothing));
        changes.breaks.iter().for_each(|line| println!("BREAK     {name}: {line}"));
        changes.additions.iter().for_each(|line| println!("addition  {name}: {line}"));
        breaks += changes.breaks.len();
        additions += changes.additions.len();
    }
    let counts = format!("breaks: {breaks}, additions: {additions}");
    match mode {
        Mode::Check | Mode::Rewrite if breaks > 0 => {
            bail!("{counts}. Undo the breaks, or record them: cargo xtask snapshot --allow-breaks")
        }
        Mode::Check if additions > 0 => bail!("{counts}. Record them: cargo xtask snapshot"),
        Mode::Check => {}
        Mode::Rewrite | Mode::AllowBreaks => {
            fs::create_dir_all(folder)?;
            for gone in recorded.keys().filter(|name| !tree.contains_key(*name)) {
                fs::remove_file(folder.join(gone))?;
            }
            for (name, listing) in tree {
                fs::write(folder.join(name), listing.to_string())?;
            }
        }
    }
    println!("{counts}");
    Ok(())
}

fn read(folder: &Path) -> Result<Files> {
    let mut files = Files::new();
    if folder.exists() {
        for entry in fs::read_dir(folder)? {
            let entry = entry?;
            let name = entry.file_name().to_string_lossy().into_owned();
            if name.ends_with(".txt") {
                files.insert(name, Listing::parse(&fs::read_to_string(entry.path())?));
            }
        }
    }
    Ok(files)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn tree(name: &str, text: &str) -> Files {
        Files::from([(name.into(), Listing::parse(text))])
    }

    #[test]
    fn an_addition_fails_the_check_until_it_is_recorded() {
        let (folder, tree) = (tempfile::tempdir().unwrap(), tree("a.txt", "fn f()"));
        assert!(reconcile(folder.path(), &tree, Mode::Check).is_err());
        assert!(read(folder.path()).unwrap().is_empty());
        reconcile(folder.path(), &tree, Mode::Rewrite).unwrap();
        reconcile(folder.path(), &tree, Mode::Check).unwrap();
    }

    #[test]
    fn a_release_is_owed_all_that_it_had_and_no_more() {
        let released = tempfile::tempdir().unwrap();
        fs::write(released.path().join("a.txt"), "fn f()\n").unwrap();
        keeps_promises(released.path(), &tree("a.txt", "fn f()\nfn g()")).unwrap();
        for broken in [tree("a.txt", "fn f(u8)"), tree("renamed.txt", "fn f()")] {
            let error = keeps_promises(released.path(), &broken).unwrap_err().to_string();
            assert!(error.ends_with("a.txt: - fn f()"), "{error}");
        }
    }

    #[test]
    fn a_break_is_recorded_only_on_request() {
        for broken in [tree("a.txt", "fn f(u8)"), tree("renamed.txt", "fn f()")] {
            let (folder, old) = (tempfile::tempdir().unwrap(), tree("a.txt", "fn f()"));
            reconcile(folder.path(), &old, Mode::Rewrite).unwrap();
            for mode in [Mode::Check, Mode::Rewrite] {
                let error = reconcile(folder.path(), &broken, mode).unwrap_err().to_string();
                assert!(error.starts_with("breaks: 1, additions: 1"), "{error}");
                assert_eq!(read(folder.path()).unwrap(), old);
            }
            reconcile(folder.path(), &broken, Mode::AllowBreaks).unwrap();
            assert_eq!(read(folder.path()).unwrap(), broken);
        }
    }
}
