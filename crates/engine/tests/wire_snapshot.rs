//! Version 1 of the wire, byte for byte. A release that fails here cannot talk to the earlier ones, so it needs a
//! new version, and not new expectations.
//!
//! The test plays the peer of a real engine, and spells out every frame without the engine's help.

#[allow(dead_code, reason = "the fuzz targets use the rest")]
#[path = "peer_input/targets/side.rs"]
mod side;
#[path = "peer_input/targets/tap.rs"]
mod tap;
#[allow(dead_code, reason = "the engine uses the rest")]
#[path = "../src/wire.rs"]
mod wire;

use ferrofab_engine::{GREETING_OVERHEAD, MAX_HEAD, PARTING_OVERHEAD};
use side::Side;
use wire::{Header, Kind, Refusal, Verdict, feature, flag};
use zerocopy::IntoBytes;

type Reached = Vec<String>;

const RDM: u8 = 0;
const MSG: u8 = 1;
const DIALLER: u8 = 0;
const LISTENER: u8 = 1;

const KEY: &str = "open sesame";
const LISTENER_NONCE: &[u8] = b"listener's nonce";
const DIALLER_NONCE: &[u8] = b"dialler's nonce!";
const INCARNATION: &[u8] = &[1, 2, 3, 4, 5, 6, 7, 8];
const DIALLER_ADDRESS: &[u8] = b"\x01\x00dialler";

fn frame(kind: u8, a: u64, payload: &[u8]) -> Vec<u8> {
    let len = payload.len() as u32;
    [&[kind, 0, 0, 0][..], &len.to_le_bytes(), &[0; 8], &a.to_le_bytes(), &[0; 8], payload].concat()
}

/// How much credit a frame grants is the sender's choice.
fn without_credit(mut frame: Vec<u8>) -> Vec<u8> {
    frame[2..4].fill(0);
    frame[8..12].fill(0);
    frame
}

/// The payload of a hello or a welcome. `nonces` are the listener's and the dialler's.
fn introduction(key: &str, side: u8, nonces: [&[u8]; 2], incarnation: &[u8], rest: &[u8]) -> Vec<u8> {
    let key = blake3::derive_key("ferrofab job key, version 1", key.as_bytes());
    let proof = blake3::keyed_hash(&key, &[&[side], nonces[0], nonces[1], incarnation, rest].concat());
    [nonces[1], incarnation, proof.as_bytes(), rest].concat()
}

fn greeting(mode: u8) -> &'static [u8] {
    if mode == MSG { b"FFAB\x01\x01\x06\x00please" } else { b"FFAB\x01\x00\x00\x00" }
}

/// The first release names none, as the test's own frames do, and ignores its peer's.
fn features(mode: u8) -> u64 {
    if mode == RDM { 0b1111 } else { 0b1101 }
}

/// What the engine answers. A MSG listener needs a turn to hear of a request, and another to accept it.
fn exchange(engine: &mut Side, bytes: &[u8]) -> Vec<u8> {
    engine.feed(bytes, 0);
    engine.progress();
    engine.output()
}

fn is_established(engine: &Side) -> bool {
    engine.domain.statistics().get("links_established") == Some(1)
}

/// The other tests hold the engine to `introduction`, and this holds that to answers from BLAKE3's Python package.
#[test]
fn the_proof_has_known_answers() {
    for (side, proof) in [
        (DIALLER, "3f5eb2a76d8e979a6a2a108438770986c7bce701c2bfaeb823b3392727aaf28a"),
        (LISTENER, "30284f6488dadbf0350093788aa24b81564f3ae5a1595f8d32d7f8bc66f61b1b"),
    ] {
        let payload = introduction(KEY, side, [LISTENER_NONCE, DIALLER_NONCE], INCARNATION, b"rest");
        assert_eq!(payload[24..56], *blake3::Hash::from_hex(proof).unwrap().as_bytes());
    }
}

#[test]
fn a_dialler_greets_says_hello_and_gives_credit() {
    for (mode, key) in [(RDM, KEY), (MSG, KEY), (RDM, "")] {
        let mut engine = Side::open(mode, true, key);
        assert_eq!(exchange(&mut engine, &[]), greeting(mode));

        let hello = exchange(&mut engine, &frame(2, 0, LISTENER_NONCE));
        let (nonces, incarnation) = ([LISTENER_NONCE, &hello[32..48]], &hello[48..56]);
        let address = if mode == RDM { DIALLER_ADDRESS } else { &[] };
        assert_eq!(
            hello,
            frame(3, features(mode), &introduction(key, DIALLER, nonces, incarnation, address))
        );

        let welcome = frame(4, 0, &introduction(key, LISTENER, nonces, INCARNATION, b""));
        assert_eq!(without_credit(exchange(&mut engine, &welcome)), frame(5, 0, &[]));
        assert!(is_established(&engine));
    }
}

#[test]
fn a_listener_challenges_and_welcomes() {
    for (mode, address, data) in [(RDM, DIALLER_ADDRESS, &b""[..]), (MSG, b"", b"welcome")] {
        let mut engine = Side::open(mode, false, KEY);
        let challenge = exchange(&mut engine, greeting(mode));
        let nonces = [&challenge[32..48], DIALLER_NONCE];
        assert_eq!(challenge, frame(2, 0, nonces[0]));

        let hello = frame(3, 0, &introduction(KEY, DIALLER, nonces, INCARNATION, address));
        let welcome = without_credit(exchange(&mut engine, &hello));
        assert_eq!(
            welcome,
            frame(4, features(mode), &introduction(KEY, LISTENER, nonces, &welcome[48..56], data))
        );

        assert!(!is_established(&engine));
        exchange(&mut engine, &frame(5, 0, &[]));
        assert!(is_established(&engine));
    }
}

#[test]
fn a_listener_refuses_another_version_or_endpoint_type() {
    // The rest of a later version's greeting may mean anything.
    for (greeting, reason) in [(&b"FFAB\x02\xff\xff\xff"[..], 2), (b"FFAB\0\0\0\0", 2), (greeting(MSG), 3)] {
        assert_eq!(exchange(&mut Side::open(RDM, false, KEY), greeting), frame(1, reason, &[]));
    }
}

#[test]
fn a_listener_refuses_another_key() {
    let mut engine = Side::open(RDM, false, KEY);
    let challenge = exchange(&mut engine, greeting(RDM));
    let hello =
        introduction("another", DIALLER, [&challenge[32..], DIALLER_NONCE], INCARNATION, DIALLER_ADDRESS);
    assert_eq!(exchange(&mut engine, &frame(3, 0, &hello)), frame(1, 4, &[]));
}

#[test]
fn a_dialler_understands_a_refusal() {
    for (reason, outcome) in [(2, "Rejected"), (4, "Unauthorised")] {
        let mut engine = Side::open(RDM, true, KEY);
        exchange(&mut engine, &[]);
        exchange(&mut engine, &frame(1, reason, &[]));
        assert_eq!(engine.finish(), [outcome]);
    }
}

#[test]
fn the_header_keeps_its_layout() {
    let header = Header {
        kind: 0x00,
        flags: 0x01,
        grant_messages: 0x0302,
        len: 0x0706_0504,
        grant_bytes: 0x0b0a_0908,
        token: 0x0f0e_0d0c,
        a: 0x1716_1514_1312_1110,
        b: 0x1f1e_1d1c_1b1a_1918,
    };
    assert_eq!(header.as_bytes(), Vec::from_iter(0..32));
    assert_eq!(header.to_words().as_bytes(), header.as_bytes());
}

#[test]
fn each_kind_keeps_its_number_and_extension() {
    use Kind::*;
    let known = (0..=u8::MAX).filter_map(|kind| Header { kind, ..Header::default() }.kind());
    assert_eq!(
        Vec::from_iter(known.map(|kind| (kind as u8, kind, kind.extension_words()))),
        [
            (1, Refuse, 0),
            (2, Challenge, 0),
            (3, Hello, 0),
            (4, Welcome, 0),
            (5, Credit, 0),
            (6, Starved, 0),
            (7, Ping, 0),
            (8, Pong, 0),
            (9, Goodbye, 0),
            (10, Eager, 0),
            (11, Offer, 3),
            (12, Pull, 0),
            (13, Data, 0),
            (14, Reply, 0),
            (15, Write, 2),
            (16, WriteMore, 0),
            (17, Written, 0),
            (18, Read, 1),
            (19, Atomic, 1),
            (20, Withdraw, 0),
            (21, Decline, 0),
            (22, Retire, 0),
        ]
    );
}

#[test]
fn flags_refusals_and_verdicts_keep_their_numbers() {
    use flag::*;
    assert_eq!([TAGGED, DATA, ACK_DELIVERY, ACK_MATCH, EXPOSED], [1, 2, 4, 8, 16]);
    assert_eq!([ANSWER, NO_MESSAGES, NO_BYTES, FOR_OFFERS], [1, 2, 4, 8]);
    assert_eq!([EVERYWHERE, FETCH, LAST, BROKEN_OFF], [1; 4]);
    assert_eq!([AGREE, STAY], [1, 2]);
    assert_eq!([feature::GIVING_UP, feature::RETIRING, feature::OVERDRAFT, feature::STRIDES], [1, 2, 4, 8]);

    use Refusal::*;
    let refusals = [Rejected, Version, EndpointType, JobKey, AddressTaken];
    assert_eq!(refusals.map(|it| it as u64), [1, 2, 3, 4, 5]);

    use Verdict::*;
    let verdicts = [Done, BadKey, AccessDenied, OutOfRange, DeviceAtomics, GivenUp];
    assert_eq!(verdicts.map(|it| it as u64), [0, 1, 2, 3, 4, 5]);
}
