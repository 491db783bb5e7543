//! What real folders hold: many files, files that were copied before, holes and links.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt, symlink};
use std::time::Duration;

use crate::relay::Relay;
use crate::site::{line, names, noise, results, sites, sites_under, snapshot, write};

#[test]
fn many_files_move_with_many_descriptors_or_few() {
    for script in ["exec \"$@\"", "ulimit -n 100; exec \"$@\" --clients 1"] {
        for site in sites_under(script) {
            results(&site.here.join("tree"), 700);
            let original = snapshot(&site.here.join("tree"));
            site.copy("-r --remove-source tree @");
            site.copy("-r --remove-source @tree back");
            assert!(names(&site.root).is_empty() && names(&site.here) == ["back"]);
            assert!(snapshot(&site.here.join("back")) == original);
        }
    }
}

#[test]
fn only_what_has_changed_is_sent_again() {
    for push in [true, false] {
        for site in sites() {
            let [source, copy] = site.ends(push).map(|end| end.join("tree"));
            let files = ["mode", "same", "size", "time"];
            files.into_iter().for_each(|name| write(source.join(name), "old"));
            write(source.join("folder/large"), noise(1 << 20));
            symlink("same", source.join("link")).unwrap();
            let again = line(push, "-r --links --skip-unchanged", "tree", ".");
            site.copy(&again);

            let (client, relay) = Relay::hold(&site, &again, 2000);
            assert!(relay.allowance() > 0 && client.finish() == (Some(0), String::new()));

            let inodes = || files.map(|name| fs::metadata(copy.join(name)).unwrap().ino());
            let before = inodes();
            let open = |name| File::options().write(true).open(source.join(name)).unwrap();
            let time = |name| open(name).metadata().unwrap().modified().unwrap();
            open("mode").set_permissions(Permissions::from_mode(0o700)).unwrap();
            open("time").set_modified(time("time") + Duration::from_secs(1)).unwrap();
            let kept = time("size");
            open("size").set_len(1).and_then(|()| open("size").set_modified(kept)).unwrap();
            fs::remove_file(source.join("link")).and_then(|()| symlink("size", source.join("link"))).unwrap();
            write(source.join("folder/new"), "new");
            site.copy(&again);
            assert!(snapshot(&copy) == snapshot(&source));
            assert_eq!(inodes()[1], before[1]);
        }
    }
}

#[test]
fn a_move_does_not_trust_a_size_and_a_time() {
    for site in sites() {
        write(site.here.join("file"), "good");
        write(site.root.join("file"), "torn");
        let time = fs::metadata(site.here.join("file")).unwrap().modified().unwrap();
        File::open(site.root.join("file")).unwrap().set_modified(time).unwrap();
        site.copy("--skip-unchanged file @");
        assert_eq!(fs::read(site.root.join("file")).unwrap(), b"torn");
        site.copy("--skip-unchanged --remove-source file @");
        assert_eq!(fs::read(site.root.join("file")).unwrap(), b"good");
    }
}

#[test]
fn holes_stay_holes() {
    let mut random = fastrand::Rng::with_seed(2);
    for site in sites() {
        fs::create_dir(site.here.join("tree")).unwrap();
        for runs in 0..6 {
            let file = File::create(site.here.join(format!("tree/{runs}"))).unwrap();
            file.set_len(4 << 20).unwrap();
            // The runs are at the start, across the end and in between.
            for offset in [random.u64(..4 << 20), 0, (4 << 20) - 1, 1 << 20, 3 << 20].into_iter().take(runs) {
                file.write_all_at(&noise(random.usize(2..300_000)), offset).unwrap();
            }
        }
        site.copy("-r tree @");
        site.copy("-r @tree back");
        assert!(snapshot(&site.here.join("back")) == snapshot(&site.here.join("tree")));
        for name in names(&site.here.join("tree")) {
            let [source, copy] =
                ["tree", "back"].map(|top| fs::metadata(site.here.join(top).join(&name)).unwrap());
            assert!(copy.blocks() <= source.blocks() + 256, "{name}: {copy:?}");
        }
    }
}

#[test]
fn links_are_copied_as_links_on_request() {
    for push in [true, false] {
        for site in sites() {
            let [source, copy] = site.ends(push).map(|end| end.join("tree"));
            write(source.join("folder/file"), "file");
            for (name, target) in [("latest", "folder"), ("dangling", "no/such\nthing"), ("loop", "loop")] {
                symlink(target, source.join(name)).unwrap();
            }
            let original = snapshot(&source);
            site.copy(&line(push, "-r --links", "tree", "whole"));
            assert!(snapshot(&copy.with_file_name("whole")) == original);

            site.refuse(&line(push, "-r --remove-source", "tree", "tree"), "without --links");
            assert_eq!(names(&copy), ["folder"]);
            // The move left something behind, so it is unfinished, and this one does not nest.
            site.copy(&line(push, "-r -l --remove-source", "tree", "tree"));
            assert!(names(&copy) == ["dangling", "folder", "latest", "loop"] && !source.exists());
        }
    }
}

#[test]
fn a_split_hard_link_is_reported_and_both_names_move() {
    for push in [true, false] {
        for site in sites() {
            let [source, copy] = site.ends(push).map(|end| end.join("tree"));
            write(source.join("a"), "shared");
            fs::hard_link(source.join("a"), source.join("b")).unwrap();
            let original = snapshot(&source);
            let (status, said) = site.start(&line(push, "-r --remove-source", "tree", ".")).finish();
            let note =
                "fabcp: \"tree/b\": it is a hard link to \"tree/a\", and their copies are separate files\n";
            assert_eq!((status, &*said), (Some(0), note));
            assert!(snapshot(&copy) == original && !source.exists());
        }
    }
}

#[test]
fn a_refused_folder_keeps_its_source_and_the_rest_moves() {
    for site in sites() {
        ["tree/a/deep/file", "tree/b/file"].into_iter().for_each(|name| write(site.here.join(name), name));
        write(site.root.join("tree/a"), "in the way");
        let (status, said) = site.start("-r --remove-source tree @").finish();
        assert!(status == Some(1) && said.lines().count() == 1, "{status:?} {said}");
        assert!(names(&site.here.join("tree")) == ["a"] && site.here.join("tree/a/deep/file").exists());
        assert!(site.root.join("tree/b/file").exists());
    }
}
