//! Runs the bodies of the fuzz targets briefly, on seeded input. `fuzz/` runs them for long.

mod targets;

use std::collections::BTreeSet;

use fastrand::Rng;

/// Gathers what the target says that its inputs reached.
fn reached(runs: u64, target: fn(&[u8]) -> targets::Reached) -> Vec<String> {
    let input = |seed| {
        let mut rng = Rng::with_seed(seed);
        // Small bytes make sense more often.
        (0..rng.usize(..200)).map(|_| rng.u8(..) >> [0, 3, 5, 7][rng.usize(..4)]).collect::<Vec<_>>()
    };
    Vec::from_iter((0..runs).flat_map(|seed| target(&input(seed))).collect::<BTreeSet<_>>())
}

#[track_caller]
fn assert_among(wanted: &[&str], reached: &[String]) {
    let missed: Vec<_> = wanted.iter().filter(|each| !reached.iter().any(|other| other == *each)).collect();
    assert!(missed.is_empty(), "no input reached {missed:?}, only {reached:?}");
}

#[test]
fn no_frame_breaks_an_established_link_s_engine() {
    let wanted =
        ["Send", "Recv", "Read", "Write", "Atomic", "RemoteWrite", "Truncated", "Protocol", "PeerClosed"];
    assert_among(&[&wanted[..], &["TimedOut", "Cancelled"]].concat(), &reached(1500, targets::frames));
}

#[test]
fn no_handshake_breaks_a_listener() {
    assert_among(&["established", "not established"], &reached(1000, targets::handshake_as_listener));
}

#[test]
fn no_handshake_breaks_a_dialler() {
    let wanted = ["established", "Protocol", "Unauthorised"];
    assert_among(&wanted, &reached(1000, targets::handshake_as_dialler));
}

#[test]
fn nothing_on_its_connections_breaks_a_bond_s_engine() {
    assert_among(&["Truncated", "resumed", "Protocol", "PeerLost"], &reached(1000, targets::segments));
}

#[test]
fn no_packet_breaks_a_datagram_endpoint() {
    let wanted = ["Recv", "Truncated", "Cancelled", "datagrams_dropped", "junk_datagrams"];
    assert_among(&wanted, &reached(1000, targets::datagrams));
}

#[test]
fn an_address_is_refused_or_survives_a_round_trip() {
    assert_among(&["refused", "read"], &reached(5000, targets::address));
}

#[test]
fn a_window_descriptor_is_refused_or_safe_to_post_with() {
    assert_among(&["refused", "read"], &reached(5000, targets::window_descriptor));
}
