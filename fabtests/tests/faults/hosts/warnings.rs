//! What the library says unasked, and that it says it once.

use std::process::Command;

use ferrofab::{CompletionLevel, Hints, SendOptions};

use super::interfaces::add_dead_end;
use crate::host::{Host, PROVIDER, next, parse_address};
use crate::local::confine::{Refusal, is_isolated};
use crate::network::run;
use crate::peers::{self, Echo, LARGE, SINK, argument};

/// Makes three links to the address in its argument, whether or not anybody is there.
pub fn caller() {
    let host = Host::open(&[]);
    for _ in 0..3 {
        let endpoint = host.endpoint();
        let to = SendOptions::to(host.dial(&endpoint, &parse_address(&argument(0))));
        if endpoint.send(Vec::new().into(), &to.tag(SINK).level(CompletionLevel::Delivered)).is_ok() {
            next(&host.queue);
        }
    }
}

/// Opens three domains on the best address. With an argument, it has a `tracing` subscriber, on the standard output.
pub fn opener() {
    if std::env::args().len() > 1 {
        tracing_subscriber::fmt().init();
    }
    for _ in 0..3 {
        ferrofab::open(&Hints::new()).unwrap().domain().unwrap();
    }
}

/// That the standard error of `command` is one warning with all these `words`, or with none is empty.
#[track_caller]
fn assert_warns(command: &mut Command, words: &[&str]) -> String {
    let output = command.output().unwrap();
    let said = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success() && said.lines().count() == usize::from(!words.is_empty()), "{output:?}");
    assert!(words.iter().all(|each| said.contains(each)), "{words:?} are not all in {said}");
    String::from_utf8(output.stdout).unwrap()
}

pub fn why_not_shm() {
    if !is_isolated() {
        return;
    }
    let call = |echo: &Echo| {
        let mut command = peers::command(&[], "caller", &[]);
        command.arg(echo.address.to_string());
        command
    };
    let echo_command = || {
        let mut command = peers::command(&[], "echo", &[]);
        command.arg(LARGE.to_string());
        command
    };
    let sharing = Echo::start(&[]);
    let mut to_sharing = call(&sharing);
    assert_warns(&mut to_sharing, &[]);
    drop(sharing);
    assert_warns(&mut to_sharing, &[]);

    let plain = Echo::from(echo_command().env(PROVIDER, "tcp"));
    assert_warns(&mut call(&plain), &[&plain.address.to_string(), "by tcp, not shm", "provider is not auto"]);
    let confined =
        Echo::from(Refusal::of(libc::SYS_memfd_create, libc::EPERM).impose_on(&mut echo_command()));
    assert_warns(&mut call(&confined), &["by tcp, not shm", "cannot make the link's memory"]);

    let mut info = Command::new(env!("CARGO_BIN_EXE_fabtest"));
    assert!(!assert_warns(info.arg("info"), &[]).contains("not shm"));
    let shown = assert_warns(Refusal::of(libc::SYS_memfd_create, libc::EPERM).impose_on(&mut info), &[]);
    assert!(shown.contains("not shm: cannot make a link's memory: Operation not permitted"), "{shown}");
}

pub fn why_not_verbs() {
    if !is_isolated() {
        return;
    }
    let mut opener = peers::command(&[], "opener", &[]);
    run(&[], "mount -t tmpfs empty /sys/class");
    std::fs::create_dir("/sys/class/infiniband").unwrap();
    add_dead_end("uplink", 10, "198.51.100.1/24");
    assert_warns(&mut opener, &[]);
    std::fs::create_dir("/sys/class/infiniband/unusable0").unwrap();
    assert_warns(&mut opener, &["by tcp, not verbs: "]);
    assert_warns(opener.env("FERROFAB_TCP_INTERFACE", "lo"), &[]);
    let shown = assert_warns(Command::new(env!("CARGO_BIN_EXE_fabtest")).arg("info"), &[]);
    assert!(shown.contains("note: auto reaches other hosts by tcp, not verbs: "), "{shown}");
}

pub fn unknown_variable() {
    let harmless = [("plugin_statistics", "yes"), ("verbs_port", "1"), ("emptied", "")];
    let mut opener = peers::command(&[], "opener", &harmless);
    assert_warns(&mut opener, &[]);
    opener.env("FERROFAB_EAGER_LIMT", "1k");
    assert_warns(&mut opener, &["FERROFAB_EAGER_LIMT is no setting", "nearest is FERROFAB_EAGER_LIMIT"]);
    assert_eq!(assert_warns(opener.arg("subscribed"), &[]).matches("FERROFAB_EAGER_LIMT").count(), 1);
}
