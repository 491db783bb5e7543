//! Kills, a disk that takes no more and a source that changes. None harms the old file or loses the source.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use crate::relay::Relay;
use crate::site::{
    FABCP, PLAINLY, Process, Site, line, names, noise, results, sites, sites_under, snapshot, until, write,
};

/// Starts to move a file that no buffers hold onto an old one, and holds the copy once bytes flow.
fn under_way(site: &Site, push: bool) -> (Process, Relay) {
    let [from, to] = site.ends(push);
    write(from.join("file"), vec![7; 48 << 20]);
    write(to.join("file"), "old");
    Relay::hold(site, &line(push, "--remove-source", "file", "."), 1 << 20)
}

#[track_caller]
fn assert_unharmed([from, to]: [PathBuf; 2]) {
    assert_eq!(fs::read(to.join("file")).unwrap(), b"old");
    assert!(from.join("file").exists());
}

#[test]
fn a_killed_server_is_an_error() {
    for (push, tally) in
        [(true, "0 files copied, 1 not copied"), (false, "0 files copied, at least 1 not copied")]
    {
        for mut site in sites() {
            let (client, relay) = under_way(&site, push);
            site.server.0.kill().unwrap();
            relay.release();
            let (status, said) = client.finish();
            assert!(status == Some(1) && said.contains("the connection was lost"), "{status:?} {said}");
            assert!(said.contains(tally), "{said}");
            assert_unharmed(site.ends(push));
        }
    }
}

#[test]
fn the_server_outlives_a_killed_client() {
    // With one place, the next client is served only once the killed one has been cleared away.
    for site in sites_under("exec \"$@\" --clients 1") {
        write(site.here.join("next"), "new");
        for push in [true, false] {
            drop(under_way(&site, push));
            site.copy("next @");
            assert_eq!(names(&site.root), ["file", "next"]);
            assert_unharmed(site.ends(push));
        }
    }
}

#[test]
fn a_source_that_changes_is_not_copied() {
    let changes: [fn(File); 2] = [
        |file| file.set_len(1).unwrap(),
        |file| file.write_all_at(b"x", 0).and(file.set_len(64 << 20)).unwrap(),
    ];
    for site in sites() {
        for (push, change) in [true, false].into_iter().zip(changes) {
            let (client, relay) = under_way(&site, push);
            change(File::options().write(true).open(site.ends(push)[0].join("file")).unwrap());
            relay.release();
            let (status, said) = client.finish();
            assert!(
                status == Some(1) && said.contains("changed while it was being copied"),
                "{status:?} {said}"
            );
            assert_unharmed(site.ends(push));
        }
    }
}

#[test]
fn a_source_that_changes_while_its_copy_is_in_flight_is_not_removed() {
    for site in sites() {
        write(site.here.join("tree/a"), "first");
        write(site.here.join("tree/b"), vec![7; 48 << 20]);
        let (client, relay) = Relay::hold(&site, "-r --remove-source tree @", 1 << 20);
        write(site.here.join("tree/a"), "the only second");
        relay.release();
        let (status, said) = client.finish();
        assert!(status == Some(1) && said.contains("copied, but not removed"), "{status:?} {said}");
        assert_eq!(names(&site.here.join("tree")), ["a"]);
    }
}

#[test]
fn a_copy_that_stops_counts_the_files_and_can_be_finished() {
    for mut site in sites_under("trap '' XFSZ; ulimit -f 16384; exec \"$@\"") {
        let tree = site.here.join("tree");
        results(&tree.join("a"), 30);
        write(tree.join("b"), vec![7; 20 << 20]);
        results(&tree.join("c"), 600);
        let count = |top: &_| snapshot(top).iter().filter(|entry| entry.1 & 0o100_000 != 0).count();
        let (status, said) = site.start("-r --remove-source tree @copy").finish();
        assert!(status == Some(1) && said.lines().count() == 2, "{status:?} {said}");
        assert!(said.ends_with("the copy stopped early: 30 files copied, 601 not copied\n"), "{said}");
        assert_eq!([count(&site.root.join("copy")), count(&tree)], [30, 601]);

        site.restart(FABCP, PLAINLY);
        site.copy("-r --remove-source tree @copy");
        assert!(names(&site.root) == ["copy"] && names(&site.root.join("copy")) == ["a", "b", "c"]);
        assert!(count(&site.root) == 631 && !tree.exists());
    }
}

#[test]
fn a_disk_that_takes_no_more_is_named() {
    // A limit on the size of files fails writes as a full disk does, and needs no privilege.
    for site in sites_under("trap '' XFSZ; ulimit -f 16384; exec \"$@\"") {
        write(site.here.join("file"), noise(40 << 20));
        write(site.root.join("file"), "old");
        site.refuse("--remove-source file @", "\"file\": cannot write it: File too large");
        assert_unharmed(site.ends(true));
        until(|| names(&site.root) == ["file"]);
    }
}

#[test]
fn a_file_that_is_moved_onto_itself_survives() {
    for site in sites() {
        write(site.root.join("file"), "only copy");
        site.refuse("--remove-source ../root/file @file", "copied, but not removed");
        site.refuse("--remove-source --skip-unchanged ../root/file @file", "copied, but not removed");
        assert_eq!(fs::read(site.root.join("file")).unwrap(), b"only copy");
    }
}
