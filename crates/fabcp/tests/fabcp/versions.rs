//! Peers of version 1, both the released program and its bytes, and the bytes of version 2.

use std::fs::{self, File, Permissions};
use std::io::{Read, Write};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;
use std::time::{Duration, UNIX_EPOCH};

use ferrofab_services::stream::Stream;
use twox_hash::XxHash3_128;

use crate::site::{FABCP, PLAINLY, Process, Site, line, names, noise, results, sites, snapshot, write};

const GREETING: &[u8] = b"FFCP\x01";
const AGREED: &[u8] = &[0];
/// The name "f", the mode 0o100644, and the time 1 s.
const ENTRY: &[u8] = &[1, b'f', 0xa4, 0x83, 2, 2, 0];

fn framed(messages: &[&[u8]]) -> Vec<u8> {
    messages.iter().flat_map(|body| [&(body.len() as u32).to_le_bytes(), *body].concat()).collect()
}

fn tell(stream: &mut Stream, messages: &[&[u8]]) {
    stream.write_all(&framed(messages)).unwrap();
}

#[track_caller]
fn expect(stream: &mut Stream, messages: &[&[u8]]) {
    for wanted in messages {
        let mut length = [0; 4];
        stream.read_exact(&mut length).unwrap();
        let mut body = vec![0; u32::from_le_bytes(length) as usize];
        stream.read_exact(&mut body).unwrap();
        assert_eq!(body, *wanted);
    }
}

fn checksum(bytes: &[u8]) -> Vec<u8> {
    postcard::to_stdvec(&(3u8, XxHash3_128::oneshot(bytes))).unwrap()
}

/// Plays one side of a copy of the file "f", in version 1.
fn play(stream: &mut Stream, sends: bool) {
    let file = [&[2], ENTRY, &[2]].concat();
    let turns: [&[&[u8]]; 5] = [&[&file], &[AGREED], &[b"hi", &[], &checksum(b"hi")], &[AGREED], &[&[5]]];
    for (turn, messages) in turns.into_iter().enumerate() {
        if (turn % 2 == 0) == sends {
            tell(stream, messages);
        } else {
            expect(stream, messages);
        }
    }
}

fn write_f(folder: &Path) {
    write(folder.join("f"), "hi");
    let file = File::open(folder.join("f")).unwrap();
    file.set_permissions(Permissions::from_mode(0o644)).unwrap();
    file.set_modified(UNIX_EPOCH + Duration::from_secs(1)).unwrap();
}

fn request(site: &Site, request: &[u8]) -> Stream {
    let mut stream = site.connect();
    stream.write_all(GREETING).unwrap();
    tell(&mut stream, &[request]);
    stream
}

/// Starts a client, and plays its server up to the reply.
fn serve(site: &Site, line: &str, request: &[u8], reply: &[u8]) -> (Process, Stream) {
    let (mut listener, port) = site.listen();
    let client = site.start_at(port, line);
    let mut stream = listener.accept().unwrap();
    let mut greeting = [0; GREETING.len()];
    stream.read_exact(&mut greeting).unwrap();
    assert_eq!(greeting, GREETING);
    expect(&mut stream, &[request]);
    tell(&mut stream, &[reply]);
    (client, stream)
}

#[test]
fn the_server_speaks_version_1() {
    for site in sites() {
        for (push, bytes) in [(true, [0; 6]), (false, [1, 1, b'f', 0, 0, 0])] {
            let mut stream = request(&site, &bytes);
            expect(&mut stream, &[AGREED]);
            play(&mut stream, push);
        }
        assert_eq!(fs::read(site.root.join("f")).unwrap(), b"hi");
    }
}

#[test]
fn the_client_speaks_version_1() {
    for site in sites() {
        write_f(&site.here);
        let (client, mut stream) = serve(&site, "--remove-source f @", &[0, 0, 0, 0, 0, 1, 2, 0, 0], AGREED);
        play(&mut stream, false);
        assert!(client.finish() == (Some(0), String::new()) && names(&site.here).is_empty());

        let (client, mut stream) =
            serve(&site, "--skip-unchanged @f .", &[1, 1, b'f', 0, 0, 0, 2, 0, 1], AGREED);
        play(&mut stream, true);
        let (status, said) = client.finish();
        assert!(status == Some(0) && said.contains("too old for --skip-unchanged"), "{status:?} {said}");
        assert_eq!(fs::read(site.here.join("f")).unwrap(), b"hi");
    }
}

/// This holds the format of version 2 still.
#[test]
fn a_later_client_gets_version_2() {
    for site in sites() {
        let mut stream = request(&site, &[0, 0, 0, 1, 0, 0, 9, 1, 0, 99]);
        expect(&mut stream, &[&[0, 2]]);
        let top = [6, 1, b'd', 0xc0, 3, 0, 0, 0, 0];
        let link = [8, 1, b'l', 0, 0, 0, 1, b'f'];
        tell(&mut stream, &[&top, &[&[7], ENTRY, &[5]].concat(), &link, &[1], &[10, 1, b'!'], &[11, 0]]);
        expect(&mut stream, &[&[0, 0], &[0, 0], &[0, 0], &[0, 0], &[3]]);
        tell(&mut stream, &[&[&[2], ENTRY, &[5]].concat(), b"hi"]);
        stream.write_all(&[&[0xff; 4][..], &3u64.to_le_bytes()].concat()).unwrap();
        let summed = [&b"hi"[..], &2u64.to_le_bytes(), &3u64.to_le_bytes()].concat();
        tell(&mut stream, &[&[], &checksum(&summed), &[11, 1]]);
        expect(&mut stream, &[&[1, 0], &[1, 0], &[1, 0], &[3]]);
        tell(&mut stream, &[&[5]]);
        expect(&mut stream, &[&[3]]);
        assert_eq!(fs::read(site.root.join("d/l")).unwrap(), b"hi\0\0\0");
    }
}

#[test]
fn a_server_that_answers_wrongly_costs_no_source() {
    let cases: [(&[&[u8]], _); 4] = [
        (&[&[1, 0]], "what was not asked"),
        (&[&[3]], "left something unanswered"),
        (&[&[0, 3], &[3]], "gave no reason"),
        (&[&[0, 2, 2, 0x1b, b'c']], "fabcp: \\u{1b}c\n"),
    ];
    for site in sites() {
        write_f(&site.here);
        for (answers, cause) in cases {
            let (client, mut stream) =
                serve(&site, "--remove-source f @", &[0, 0, 0, 0, 0, 1, 2, 0, 0], &[0, 2]);
            expect(&mut stream, &[&[&[7], ENTRY, &[2]].concat(), &[11, 0]]);
            tell(&mut stream, answers);
            drop(stream);
            let (status, said) = client.finish();
            assert!(status == Some(1) && said.contains(cause), "{status:?} {said}");
            assert_eq!(names(&site.here), ["f"]);
        }
    }
}

#[test]
fn a_file_with_no_outcome_is_not_counted_either_way() {
    for site in sites() {
        write_f(&site.here);
        let (client, mut stream) = serve(&site, "--remove-source f @", &[0, 0, 0, 0, 0, 1, 2, 0, 0], &[0, 2]);
        expect(&mut stream, &[&[&[7], ENTRY, &[2]].concat(), &[11, 0]]);
        tell(&mut stream, &[&[0, 0], &[3]]);
        expect(&mut stream, &[&[&[2], ENTRY, &[2]].concat(), b"hi", &[], &checksum(b"hi"), &[11, 1]]);
        drop(stream);
        let (status, said) = client.finish();
        assert!(said.ends_with("0 files copied, 1 sent but not confirmed, 0 not copied\n"), "{said}");
        assert!(status == Some(1) && names(&site.here) == ["f"]);
    }
}

#[test]
fn a_client_that_oversteps_is_dropped() {
    let offer = [&[7], ENTRY, &[2]].concat();
    let cases: [&[&[u8]]; 4] = [
        &[&offer[..]; 513],
        &[&[7, 4, b'.', b'.', b'/', b'x', 0, 0, 0, 0]],
        &[&[8, 1, b'l', 0, 0, 0, 1, b'f']],
        &[&[1]],
    ];
    for site in sites() {
        for steps in cases {
            let mut stream = request(&site, &[0, 0, 0, 1, 0, 0, 2, 1, 0]);
            expect(&mut stream, &[&[0, 2]]);
            tell(&mut stream, steps);
            assert_eq!(stream.read(&mut [0]).unwrap(), 0);
        }
        assert!(names(&site.root).is_empty());
        site.refuse("@missing .", "No such file");
    }
}

/// `FERROFAB_RELEASE_DIR` is the folder of the released programs. Without it, this build stands in.
#[test]
fn the_released_program_works_as_either_side() {
    let folder = std::env::var_os("FERROFAB_RELEASE_DIR");
    let released = folder.map_or(FABCP.into(), |folder| Path::new(&folder).join("fabcp"));
    for as_server in [true, false] {
        // Two layouts of shared memory refuse each other.
        for mut site in sites().filter(|site| site.provider != "shm") {
            if as_server {
                site.restart(&released, PLAINLY);
            } else {
                site.client.clone_from(&released);
            }
            let tree = site.here.join("tree");
            results(&tree, 20);
            write(tree.join("large"), noise(1_000_000));
            File::create(tree.join("sparse")).unwrap().set_len(1 << 20).unwrap();
            let original = snapshot(&tree);
            site.copy("-r --parents --remove-source tree @runs/7");
            assert_eq!(names(&site.root.join("runs")), ["7"]);
            site.copy("-r --remove-source @runs/7 back");
            assert!(names(&site.here) == ["back"] && snapshot(&site.here.join("back")) == original);

            for push in [true, false] {
                let [from, to] = site.ends(push);
                let top = format!("mixed-{push}");
                write(from.join(&top).join("a/file"), "refused");
                write(from.join(&top).join("b"), "moved");
                symlink("b", from.join(&top).join("c")).unwrap();
                write(to.join(&top).join("a"), "in the way");
                site.refuse(&line(push, "-r --remove-source", &top, "."), "a folder cannot replace it");
                assert!(names(&from.join(&top)) == ["a", "c"] && names(&to.join(&top)) == ["a", "b"]);
            }
        }
    }
}
