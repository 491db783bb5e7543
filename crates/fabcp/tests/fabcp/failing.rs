//! Kills, a disk that takes no more and a source that changes. None harms the old file or loses the source.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};

use crate::site::{Process, Site, names, noise, sites, sites_under, write};

fn until(mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < Duration::from_secs(120), "it never happened");
        std::thread::sleep(Duration::from_micros(200));
    }
}

/// Whether the process has written to a new file in `folder`.
fn is_writing(process: &Process, folder: &Path) -> bool {
    let mut open =
        fs::read_dir(format!("/proc/{}/fd", process.0.id())).unwrap().flatten().map(|entry| entry.path());
    open.any(|fd| {
        fs::read_link(&fd).is_ok_and(|path| path.starts_with(folder))
            && fs::metadata(fd).is_ok_and(|it| it.is_file() && it.len() > 0)
    })
}

/// Starts to move a file far too long to finish, onto an old one, and waits until bytes flow.
fn under_way(site: &Site, push: bool) -> (Process, [&Path; 2]) {
    let [from, to] = if push { [&site.here, &site.root] } else { [&site.root, &site.here] };
    File::create(from.join("file")).unwrap().set_len(64 << 30).unwrap();
    write(to.join("file"), "old");
    let client =
        site.start(if push { ["--remove-source", "file", "@"] } else { ["--remove-source", "@file", "."] });
    until(|| is_writing(if push { &site.server } else { &client }, to));
    (client, [from, to])
}

#[track_caller]
fn assert_unharmed([from, to]: [&Path; 2]) {
    assert_eq!(fs::read(to.join("file")).unwrap(), b"old");
    assert!(from.join("file").exists());
}

#[test]
fn a_killed_server_is_an_error() {
    for push in [true, false] {
        for site in sites() {
            let (client, folders) = under_way(&site, push);
            kill_process(Pid::from_child(&site.server.0), Signal::KILL).unwrap();
            let (status, said) = client.finish();
            assert!(status == Some(1) && said.contains("the connection was lost"), "{status:?} {said}");
            assert_unharmed(folders);
        }
    }
}

#[test]
fn the_server_outlives_a_killed_client() {
    for site in sites() {
        for push in [true, false] {
            let (client, folders) = under_way(&site, push);
            drop(client);
            until(|| !is_writing(&site.server, &site.root) && names(&site.root) == ["file"]);
            assert_unharmed(folders);
        }
        write(site.here.join("next"), "new");
        site.copy("next @");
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
            let (client, folders) = under_way(&site, push);
            change(File::options().write(true).open(folders[0].join("file")).unwrap());
            let (status, said) = client.finish();
            assert!(
                status == Some(1) && said.contains("changed while it was being copied"),
                "{status:?} {said}"
            );
            assert_unharmed(folders);
        }
    }
}

#[test]
fn a_disk_that_takes_no_more_is_named() {
    // A limit on the size of files fails writes as a full disk does, and needs no privilege.
    for site in sites_under("trap '' XFSZ; ulimit -f 16384; exec \"$@\"") {
        write(site.here.join("file"), noise(40 << 20));
        write(site.root.join("file"), "old");
        site.refuse("--remove-source file @", "\"file\": cannot write it: File too large");
        assert_unharmed([&site.here, &site.root]);
        until(|| names(&site.root) == ["file"]);
    }
}

#[test]
fn a_file_that_is_moved_onto_itself_survives() {
    for site in sites() {
        write(site.root.join("file"), "only copy");
        site.refuse("--remove-source ../root/file @file", "copied, but not removed");
        assert_eq!(fs::read(site.root.join("file")).unwrap(), b"only copy");
    }
}
