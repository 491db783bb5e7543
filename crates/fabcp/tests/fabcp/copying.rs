//! Copies that succeed.

use std::ffi::OsStr;
use std::fs::{self, File, Permissions};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::PathBuf;
use std::process::Command;
use std::time::{Duration, SystemTime};

use crate::site::{FABCP, KEY, names, noise, sites, snapshot, write};

#[test]
fn a_tree_moves_there_and_back_with_its_names_modes_and_times() {
    for site in sites() {
        let tree = site.here.join("tree");
        let files: [(&[u8], _, _); 4] = [
            (b"empty", 0, 0o600),
            (b"a b/c: d\n", 1, 0o755),
            (b"a b/\xff\xfe", 262_141, 0o444),
            (b"-large", 3_000_001, 0o640),
        ];
        fs::create_dir_all(tree.join("hollow")).unwrap();
        for (name, len, mode) in files {
            let path = tree.join(OsStr::from_bytes(name));
            write(&path, noise(len));
            File::open(&path)
                .unwrap()
                .set_modified(SystemTime::UNIX_EPOCH + Duration::new(len as u64, 123))
                .unwrap();
            fs::set_permissions(path, Permissions::from_mode(mode)).unwrap();
        }
        fs::set_permissions(tree.join("a b"), Permissions::from_mode(0o750)).unwrap();
        let original = snapshot(&tree);

        site.refuse("tree @", "-r copies it");
        site.copy("-r --remove-source tree @");
        assert!(names(&site.here).is_empty() && snapshot(&site.root.join("tree")) == original);
        site.copy("-r --remove-source @tree/ back");
        assert!(names(&site.root).is_empty() && snapshot(&site.here.join("back")) == original);
    }
}

#[test]
fn the_destination_is_read_as_cp_reads_it() {
    for site in sites() {
        ["a", "b", "d/a"].into_iter().for_each(|name| write(site.here.join(name), name));
        site.refuse("a @x/y", "--parents makes it");
        site.refuse("a b @x", "--parents makes it");
        site.refuse("a d/a @", "the same name");
        for line in ["--parents a @x/y", "--parents a b @many", "--parents b @slash/", "b @a", "-r d/. @x"] {
            site.copy(line);
        }
        for (path, contents) in [("x/y", "a"), ("many/b", "b"), ("slash/b", "b"), ("a", "b"), ("x/a", "d/a")]
        {
            assert_eq!(fs::read_to_string(site.root.join(path)).unwrap(), contents, "{path}");
        }
        site.copy("--parents @x/y @a new/folder");
        assert_eq!(names(&site.here.join("new/folder")), ["a", "y"]);
        site.refuse("@missing @a d", "\"missing\": No such file");
        assert_eq!(fs::read(site.here.join("d/a")).unwrap(), b"b");
    }
}

#[test]
fn a_copy_that_would_destroy_something_else_is_refused() {
    for site in sites() {
        ["a/x", "b/x"].into_iter().for_each(|name| write(site.here.join(name), name));
        site.refuse("a/. b/. -r --remove-source --parents @both/", "the same name, \"x\"");
        let read = |path: PathBuf| fs::read_to_string(path).unwrap();
        assert_eq!([site.root.join("both/x"), site.here.join("b/x")].map(read), ["a/x", "b/x"]);

        std::os::unix::fs::symlink("b/x", site.here.join("link")).unwrap();
        site.refuse("@both/x link", "only a plain file is replaced");
        assert!(site.here.join("link").is_symlink());

        ["n/z", "n/n/z"].into_iter().for_each(|name| write(site.root.join(name), name));
        fs::create_dir(site.root.join("n/hollow")).unwrap();
        let before = snapshot(&site.root);
        for paths in ["../root/n/. @", "../root/n @", "../root/n @n/n/", "@n/n ../root", "@ ../root/n"] {
            site.refuse(&format!("-r --remove-source {paths}"), "would overlap");
        }
        assert!(snapshot(&site.root) == before);
        site.copy("-r ../root/n @beside");
    }
}

#[test]
fn more_clients_than_the_server_has_places_for_all_get_their_turn() {
    for site in sites() {
        let bytes = noise(1_000_000);
        write(site.here.join("file"), &bytes);
        let clients: Vec<_> = (0..10).map(|number| site.start(&format!("file @{number}"))).collect();
        for (number, client) in clients.into_iter().enumerate() {
            assert_eq!(client.finish(), (Some(0), String::new()));
            assert!(fs::read(site.root.join(number.to_string())).unwrap() == bytes);
        }
    }
}

#[test]
fn a_long_file_keeps_its_last_byte_in_place() {
    let size = if std::env::var_os("FERROFAB_TEST_SCALE").is_some_and(|scale| scale == "full") {
        4100 << 20
    } else {
        9 << 20
    };
    for site in sites() {
        File::create(site.here.join("long")).unwrap().write_all_at(b"!", size).unwrap();
        site.copy("long @");
        let (copy, mut end) = (File::open(site.root.join("long")).unwrap(), [9; 3]);
        assert_eq!((copy.read_at(&mut end, size - 1).unwrap(), end), (2, *b"\0!\x09"));
    }
}

#[test]
fn a_terminal_shows_the_rate() {
    for site in sites() {
        write(site.here.join("file"), noise(100_000));
        let (host, port) = (site.address.ip(), site.address.port());
        let line =
            format!("stty cols 120 rows 24; '{FABCP}' file {host}: --port {port} -p {}", site.provider);
        let mut script = Command::new("script");
        script
            .args(["-qec", &line, "/dev/null"])
            .envs([("FERROFAB_JOB_KEY", KEY), ("TERM", "xterm")])
            .env_remove("NO_COLOR");
        let output = script.current_dir(&site.here).output().unwrap();
        let shown = String::from_utf8_lossy(&output.stdout);
        assert!(
            output.status.success() && shown.contains("97.66 KiB of 97.66 KiB") && shown.contains("B/s"),
            "{output:?}"
        );
    }
}
