//! The same command, run again after an interruption, finishes the same tree.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use crate::relay::Relay;
use crate::site::{FABCP, Site, line, names, results, sites_under, snapshot, write};

/// With one place, a client is served only once the one before has been cleared away. With few descriptors, a small
/// tree takes many batches.
const SERVER: &str = "ulimit -n 128; exec \"$@\" --clients 1";

fn files(top: &Path) -> BTreeMap<PathBuf, Vec<u8>> {
    let all = if top.exists() { snapshot(top) } else { Vec::new() };
    let is_real = |path: &Path| path.extension().is_none_or(|it| it != "part");
    all.into_iter().filter(|it| it.1 & 0o100_000 != 0 && is_real(&it.0)).map(|it| (it.0, it.3)).collect()
}

/// Kills one side once `bytes` have passed, and waits until the other has noticed.
fn interrupt(site: &mut Site, line: &str, bytes: usize, kill_server: bool) {
    let (client, relay) = Relay::hold(site, line, bytes);
    if kill_server {
        site.restart(FABCP, SERVER);
        drop(relay);
        assert_eq!(client.finish().0, Some(1), "{line}");
    } else {
        drop(client);
        drop(relay);
        site.refuse("@missing .", "No such file");
    }
}

#[test]
fn either_side_is_killed_at_random_points() {
    let mut random = fastrand::Rng::with_seed(1);
    for mut site in sites_under(SERVER) {
        for case in 0..8 {
            let [push, moves, kill_server] = [1, 2, 4].map(|bit| case & bit != 0);
            let [from, to] = site.ends(push);
            let source = from.join("results");
            let copy = to.join("runs/7");
            results(&source, 250);
            let whole = snapshot(&source);
            let wanted = files(&source);
            let flags = match (moves, random.bool()) {
                (true, _) => "-r --parents --remove-source",
                (false, true) => "-r --parents --skip-unchanged",
                (false, false) => "-r --parents",
            };
            let line = line(push, flags, "results", "runs/7");
            for _ in 0..3 {
                // What has no copy yet must still pass, so the kill always comes before the end.
                let copied = files(&copy);
                let left = wanted.iter().filter(|it| !copied.contains_key(it.0)).map(|it| it.1.len());
                interrupt(&mut site, &line, random.usize(..=left.sum::<usize>()), kill_server);
                // Whatever has a name is whole, and nothing has gone from both sides.
                let mut found = files(&source);
                found.extend(files(&copy));
                assert!(found == wanted, "{line}");
            }
            site.copy(&line);
            assert_eq!(names(&to.join("runs")), ["7"], "{line}");
            assert_eq!(source.exists(), !moves, "{line}");
            // A move changes the times of the source's folders as it goes.
            assert!(if moves { files(&copy) == wanted } else { snapshot(&copy) == whole }, "{line}");
            assert_eq!(snapshot(&copy).len(), whole.len(), "{line}");
            let _ = fs::remove_dir_all(source);
            fs::remove_dir_all(to.join("runs")).unwrap();
        }
    }
}

#[test]
fn only_the_same_source_resumes_and_only_in_the_same_folder() {
    for mut site in sites_under(SERVER) {
        results(&site.here.join("results"), 40);
        write(site.here.join("other/results/file"), "other");
        let nested = |site: &Site, copy: &str| site.root.join(copy).join("results").exists();

        site.copy("-r results @finished");
        assert!(names(&site.root) == ["finished"] && !nested(&site, "finished"));
        site.copy("-r results @finished");
        assert!(nested(&site, "finished"));

        interrupt(&mut site, "-r results @shared", 20_000, false);
        site.copy("-r other/results @shared");
        site.copy("-r results @shared");
        assert_eq!(names(&site.root.join("shared/results")), ["file"]);

        interrupt(&mut site, "-r results @replaced", 20_000, false);
        fs::rename(site.root.join("replaced"), site.root.join("aside")).unwrap();
        fs::create_dir(site.root.join("replaced")).unwrap();
        site.copy("-r results @replaced");
        assert_eq!(names(&site.root.join("replaced")), ["results"]);
    }
}

#[test]
fn a_source_without_a_name_resumes_too() {
    for mut site in sites_under(SERVER) {
        results(&site.here.join("results"), 40);
        interrupt(&mut site, "-r results/. @copy", 20_000, true);
        site.copy("-r results/. @copy");
        assert!(
            names(&site.root) == ["copy"]
                && snapshot(&site.root.join("copy")) == snapshot(&site.here.join("results"))
        );
    }
}
