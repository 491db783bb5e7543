//! The bytes of links.

use std::time::Duration;

use ferrofab_core::{ErrorKind, Hints};
use ferrofab_engine::{LinkId, MAX_HEAD, Transport};

use crate::node::*;

/// Settings under which everything runs out.
pub fn scarce() -> Hints {
    let counts = [
        ("buffer_size", 320),
        ("receive_buffers", 4),
        ("receive_memory", 0),
        ("send_buffers", 6),
        ("send_depth", 4),
        ("send_budget", 8),
    ];
    counts.iter().fold(hints(), |hints, (name, value)| hints.set(&format!("verbs_{name}"), value))
}

/// Sends frames with heads and bodies of many lengths, flushing now and then.
pub fn frames(a: &mut Node, b: &mut Node, total: usize) {
    let (bytes, mut sent, mut turn) = (pattern(total), 0, 0_usize);
    until([a, b], |[a, b]| {
        while sent < total {
            turn += 1;
            let rest = &bytes[sent..];
            let (head, rest) = rest.split_at((turn * 7 % (MAX_HEAD + 1)).min(rest.len()));
            let body = &rest[..[0, 1, 127, 128, 129, 300, 8191, 20_000][turn % 8].min(rest.len())];
            let Some(taken) = a.transport.send(LINK, head, body) else { return false };
            sent += head.len() + taken;
            if taken < body.len() {
                return false;
            }
            if turn.is_multiple_of(3) || sent == total {
                a.transport.flush(LINK);
            }
        }
        b.bytes(LINK).len() >= total
    });
    assert!(b.record.bytes.remove(&LINK).unwrap() == bytes, "the bytes differ");
}

#[test]
fn frames_of_any_length_arrive_whole_and_in_order() {
    let (mut a, mut b) = pair(&hints());
    frames(&mut a, &mut b, 3 << 20);
}

#[test]
fn they_do_so_with_hardly_any_buffers_and_with_no_inline_data() {
    for hints in [scarce(), scarce().set("verbs_inline_size", 0).set("verbs_send_budget", 1)] {
        let (mut a, mut b) = pair(&hints);
        frames(&mut a, &mut b, 60_000);
    }
}

#[test]
fn each_side_sends_what_the_others_buffers_hold() {
    let (mut a, mut b) = (Node::new(&hints()), Node::new(&hints().set("verbs_buffer_size", 1000)));
    join(&mut a, &mut b, LINK);
    frames(&mut a, &mut b, 100_000);
    frames(&mut b, &mut a, 100_000);
}

#[test]
fn a_window_of_64_small_sends_takes_2_doorbells_and_1_signalled_completion() {
    let (mut a, mut b) = pair(&hints());
    let counts =
        |node: &Node| ["doorbells", "signalled_completions", "inline_requests"].map(|name| node.count(name));
    let before = counts(&a);
    for index in 0..64 {
        assert_eq!(a.transport.send(LINK, &[index; 32], &[index; 8]), Some(8));
        if index == 0 {
            a.transport.flush(LINK);
        }
    }
    assert_eq!(a.transport.held(LINK), 63 * 40);
    a.transport.flush(LINK);
    assert_eq!((a.transport.held(LINK), a.count("doorbells")), (0, before[0] + 2));
    // Asking what is in transit takes an empty request.
    until([&mut a, &mut b], |[a, b]| a.drained(LINK) && b.bytes(LINK).len() == 64 * 40);
    assert_eq!(counts(&a), [before[0] + 3, before[1] + 1, before[2] + 1]);
}

#[test]
fn a_spinning_poll_hears_of_bytes_and_of_the_end() {
    let (mut a, mut b) = pair(&hints());
    assert!(a.push(LINK, b"last", &mut 0));
    until([&mut a], |[a]| a.drained(LINK));
    a.close(LINK);
    for _ in 0..40_000 {
        b.transport.poll(&mut b.record);
        if b.ended(LINK).is_some() {
            return assert_eq!(b.bytes(LINK), b"last");
        }
        std::thread::sleep(Duration::from_millis(1));
    }
    panic!("the link never ended");
}

#[test]
fn stalled_peers_that_hold_every_buffer_hold_up_nobody_else() {
    hold_up_nobody(&scarce());
    hold_up_nobody(&scarce().set("verbs_inline_size", 0));
}

fn hold_up_nobody(own: &Hints) {
    let (mut a, mut sleeper, mut awake) = (Node::new(own), Node::new(&scarce()), Node::new(&hints()));
    let stalled = (1..=8).map(LinkId);
    stalled.clone().for_each(|link| join(&mut a, &mut sleeper, link));
    join(&mut a, &mut awake, LINK);

    let (bytes, mut sent) = (pattern(8000), [0; 9]);
    let mut push = |a: &mut Node| {
        stalled.clone().filter(|link| a.push(*link, &bytes, &mut sent[link.0 as usize])).count()
    };
    for _ in 0..3 {
        assert_eq!(push(&mut a), 0);
        cross(&mut a, &mut awake, LINK, &pattern(3000));
    }
    until([&mut a, &mut sleeper], |[a, sleeper]| {
        push(a) == 8 && stalled.clone().all(|link| sleeper.bytes(link) == bytes)
    });
}

#[test]
fn all_that_was_drained_comes_before_the_end() {
    let (mut a, mut b) = pair(&hints());
    let bytes = pattern(150);
    // Each byte is a message, so they are more than one poll takes.
    for byte in bytes.chunks(1) {
        let mut sent = 0;
        until([&mut a], |[a]| a.push(LINK, byte, &mut sent) && a.drained(LINK));
    }
    drop(a);
    std::thread::sleep(Duration::from_millis(100));
    assert_eq!(end(&mut b, LINK).kind(), ErrorKind::PeerLost);
    assert_eq!(b.bytes(LINK), bytes);
}

#[test]
fn a_new_link_inherits_nothing_from_the_last_with_its_id() {
    let (mut a, mut b) = pair(&scarce());
    // More rounds than buffers, so a buffer that is lost with its link stops the test too.
    for _ in 0..8 {
        let mut sent = 0;
        until([&mut a], |[a]| a.push(LINK, b"stale", &mut sent) && a.drained(LINK));
        b.push(LINK, &pattern(2000), &mut 0);
        b.close(LINK);
        a.close(LINK);
        join(&mut a, &mut b, LINK);
        cross(&mut a, &mut b, LINK, b"fresh");
    }
}

#[test]
fn the_completion_queue_grows_with_the_links_and_survives_all_breaking_at_once() {
    let (mut a, mut b) = (Node::new(&scarce()), Node::new(&scarce()));
    let links = (0..40).map(LinkId);
    links.clone().for_each(|link| join(&mut a, &mut b, link));
    for link in links.clone() {
        while a.push(link, b"unread", &mut 0) && a.transport.held(link) == 0 {}
    }
    drop(b);
    for link in links {
        assert_eq!(end(&mut a, link).kind(), ErrorKind::PeerLost);
        a.close(link);
    }
    join(&mut a, &mut Node::new(&hints()), LINK);
}

#[test]
fn buffers_that_are_lost_with_half_a_message_come_back() {
    let hints = scarce()
        .set("verbs_buffer_size", "1MiB")
        .set("verbs_receive_buffers", 3)
        .set("verbs_send_buffers", 2);
    let (mut a, mut b) = (Node::new(&hints.clone().set("verbs_receive_buffers", 2)), Node::new(&hints));
    let bytes = pattern(1 << 20);
    // Most rounds end in the middle of the long message. The next short one shows that it took a buffer.
    for round in 0..8 {
        join(&mut a, &mut b, LINK);
        cross(&mut a, &mut b, LINK, b"whole");
        a.push(LINK, &bytes, &mut 0);
        std::thread::sleep(Duration::from_millis(round));
        a.close(LINK);
        b.close(LINK);
    }
    join(&mut a, &mut b, LINK);
    cross(&mut a, &mut b, LINK, &bytes);
}
