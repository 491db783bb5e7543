//! Finding devices, and saying why there is none.

use ferrofab_core::{Capabilities, ErrorKind, Hints};
use ferrofab_verbs::Verbs;

use crate::failure::{in_child, spawn_again};
use crate::node::hints;

#[track_caller]
fn refusal(hints: Hints, kind: ErrorKind, words: &str) {
    let error = Verbs::devices(&hints).unwrap_err();
    assert_eq!(error.kind(), kind, "{error}");
    assert!(error.message().contains(words), "{error}");
}

#[test]
fn the_default_is_a_routable_address_of_an_active_port() {
    // This opens every device, which would keep other tests from removing theirs.
    if in_child().is_none() {
        return assert!(spawn_again("discovery").wait().unwrap().success());
    }
    let devices = Verbs::devices(&Hints::new()).unwrap();
    for device in &devices {
        let ip = device.interface().address.ip();
        assert!(!ip.is_loopback() && !ip.to_string().starts_with("fe80"), "{ip}");
    }
    assert!(devices[0].profile().capabilities.contains(Capabilities::ONE_SIDED | Capabilities::REMOTE_COMM));
}

#[test]
fn loopback_is_refused_with_a_reason() {
    refusal(
        Hints::new().source("127.0.0.1"),
        ErrorKind::Unsupported,
        "127.0.0.1 on lo is a loopback address",
    );
    refusal(Hints::new().destination("localhost"), ErrorKind::Unsupported, "is a loopback address");
}

#[test]
fn settings_pick_the_device_the_port_and_the_gid() {
    let name = Verbs::devices(&hints()).unwrap()[0].name().to_owned();
    assert_eq!(Verbs::devices(&hints().set("verbs_device", name.to_uppercase())).unwrap()[0].name(), name);
    refusal(hints().set("verbs_device", "nothing0"), ErrorKind::Unsupported, &name);
    refusal(hints().set("verbs_port", 200), ErrorKind::Unsupported, "not on verbs_port");

    let error = Verbs::devices(&hints().set("verbs_gid_index", 255)).unwrap_err();
    let index = error.message().split_once("has GID index ").unwrap().1.split_once(',').unwrap().0;
    assert_eq!(Verbs::devices(&hints().set("verbs_gid_index", index)).unwrap()[0].name(), name);
}

#[test]
fn a_bad_setting_is_named() {
    for (name, value) in [("verbs_retry_count", "7"), ("verbs_buffer_size", "1"), ("verbs_port", "first")] {
        refusal(hints().set(name, value), ErrorKind::InvalidArgument, name);
    }
}
