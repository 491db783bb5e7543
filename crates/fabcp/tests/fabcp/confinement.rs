//! What a client may not reach, and who may be a client.

use std::fs;
use std::io::{Read, Write};
use std::os::unix::fs::symlink;
use std::process::Command;

use crate::site::{FABCP, names, sites, write};

#[test]
fn nothing_outside_the_root_is_read_or_written() {
    for site in sites() {
        let outside = site.root.with_file_name("outside");
        write(outside.join("secret"), "secret");
        write(site.here.join("door/secret"), "mine");
        symlink(&outside, site.root.join("door")).unwrap();
        symlink("../outside/secret", site.root.join("peephole")).unwrap();
        let absolute = format!("{}/secret", outside.display());
        for (path, cause) in [
            ("../outside/secret", "relative to its root"),
            (&absolute, "relative to its root"),
            ("door/secret", "outside of the filesystem"),
            ("peephole", "outside of the filesystem"),
        ] {
            site.refuse(&format!("--remove-source @{path} got"), cause);
            site.refuse(&format!("--parents door/secret @{path}"), cause);
        }
        site.refuse("-r door @", "a file or a link is there");
        site.refuse("-r @ all", "only files and folders are copied");
        assert!(names(&site.here) == ["all", "door"] && names(&site.here.join("all")).is_empty());
        assert!(names(&outside) == ["secret"] && fs::read(outside.join("secret")).unwrap() == b"secret");
    }
}

#[test]
fn a_copied_link_leads_no_later_write_out_of_the_root() {
    for site in sites() {
        let outside = site.root.with_file_name("outside");
        write(outside.join("secret"), "secret");
        fs::create_dir(site.here.join("tree")).unwrap();
        symlink(&outside, site.here.join("tree/absolute")).unwrap();
        symlink("../../outside", site.here.join("tree/relative")).unwrap();
        site.copy("-r --links tree @");
        assert!(site.root.join("tree/relative/secret").exists());
        for door in ["absolute", "relative"] {
            write(site.here.join(format!("later/tree/{door}/secret")), "mine");
            write(site.here.join(format!("file/tree/{door}")), "mine");
            for path in [door.into(), format!("{door}/secret"), format!("{door}/new/deeper/")] {
                site.refuse(&format!("-r --parents later @tree/{path}"), "outside of the filesystem");
            }
        }
        site.refuse("-r --links later/tree @", "a file or a link is there");
        site.refuse("-r --links file/tree @", "only a plain file is replaced");
        // The same holds for the tree that a pull writes.
        site.copy("-r later/. @later");
        site.refuse("-r --links @later/tree .", "a file or a link is there");
        assert!(names(&outside) == ["secret"] && fs::read(outside.join("secret")).unwrap() == b"secret");
    }
}

/// These are the bytes of version 1, so this also holds the format still.
#[test]
fn a_forged_name_or_a_wrong_checksum_writes_nothing() {
    for site in sites() {
        let exchange = |name: &[u8]| {
            let mut stream = site.connect();
            let (push, file) = ([0, 0, 0, 0, 0, 0], [&[2, name.len() as u8], name, &[0, 0, 0, 1]].concat());
            let messages: [&[u8]; 6] = [&push, &file, b"x", &[], &[3, 7], &[5]];
            let framed = messages.map(|body| [&(body.len() as u32).to_le_bytes(), body].concat()).concat();
            stream.write_all(&[b"FFCP\x01", &framed[..]].concat()).unwrap();
            let mut answer = Vec::new();
            stream.read_to_end(&mut answer).unwrap();
            answer.escape_ascii().to_string()
        };
        assert!(exchange(b"fine").contains("do not match their checksum"));
        assert_eq!(exchange(b"../escaped"), "\\x01\\x00\\x00\\x00\\x00");
        assert!(names(&site.root).is_empty() && !site.root.with_file_name("escaped").exists());
    }
}

#[test]
fn a_client_needs_the_key_and_so_does_an_exposed_server() {
    let fabcp = |line: &str| {
        let output =
            Command::new(FABCP).args(line.split(' ')).env_remove("FERROFAB_JOB_KEY").output().unwrap();
        (output.status.code(), String::from_utf8_lossy(&output.stderr).into_owned())
    };
    let refused = |line: &str, status, cause| {
        assert!(
            matches!(fabcp(line), (Some(code), said) if code == status && said.contains(cause)),
            "{:?}",
            fabcp(line)
        )
    };
    // No host has this address, so a broken guard exposes nothing.
    refused("serve --root . --bind 203.0.113.7", 1, "needs a job key");
    refused("serve --root . --bind 127.0.0.1:0", 2, "--port the port");
    refused("a", 2, "a source and a destination");
    refused("a b", 2, "must be HOST:PATH");
    refused("one:a two:b", 2, "only one side");
    for site in sites() {
        let (host, port) = (site.address.ip(), site.address.port());
        refused(&format!("{FABCP} {host}: --port {port} -p {}", site.provider), 1, "different job keys");
    }
}
