//! Dialling, accepting and rejecting, through `rdma_cm` and over TCP.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::time::Duration;

use ferrofab_core::{ErrorKind, Hints};
use ferrofab_engine::{GREETING_OVERHEAD, LinkId, ListenerId, PARTING_OVERHEAD, Transport};
use ferrofab_verbs::Verbs;

use crate::node::*;

fn private_data() -> usize {
    Verbs::devices(&hints()).unwrap()[0].profile().max_private_data
}

fn the_longest_greeting_and_parting_arrive_with_their_own_zeros_and_no_more(hints: Hints) {
    let (mut a, mut b) = (Node::new(&hints), Node::new(&hints));
    assert_eq!(private_data(), 256);
    for (greeting, parting) in
        [(256 + GREETING_OVERHEAD, 256 + PARTING_OVERHEAD), (3, 2), (52, 145), (53, 144), (153, 152)]
    {
        let [greeting, parting] = [greeting, parting].map(|len| [pattern(len - 1), vec![0]].concat());
        let stranger = knock(&mut a, LINK, &mut b, &greeting);
        assert_eq!(b.bytes(stranger), greeting);
        b.transport.reject(stranger, &parting);
        b.close(stranger);
        until([&mut a, &mut b], |[a, _]| a.ended(LINK).is_some());
        assert_eq!(a.bytes(LINK), parting);
        a.close(LINK);
    }
    let too_long = pattern(1000);
    assert_eq!(
        a.transport.connect(LINK, None, &b.address(), &too_long).unwrap_err().kind(),
        ErrorKind::TooLarge
    );
}

fn a_request_is_accepted_by_another_transport_after_its_listener_is_gone(hints: Hints) {
    let hints = hints.set("verbs_type_of_service", 96);
    let [mut a, mut listener, mut b] = [(); 3].map(|()| Node::new(&hints));
    let stranger = knock(&mut a, LINK, &mut listener, b"hello");
    let (pending, address) = (listener.transport.detach(stranger).unwrap(), listener.address());
    drop(listener);
    b.transport.accept(LINK, pending).unwrap();
    cross(&mut b, &mut a, LINK, b"yes");
    cross(&mut a, &mut b, LINK, b"thanks");
    assert_eq!(b.transport.path(LINK).local, Some(address));
    assert!(a.transport.path(LINK).one_sided);
}

fn a_dropped_request_says_to_dial_again(hints: Hints) {
    let (mut a, mut b) = (Node::new(&hints), Node::new(&hints));
    let stranger = knock(&mut a, LINK, &mut b, b"hello");
    drop(b.transport.detach(stranger).unwrap());
    assert_eq!(end(&mut a, LINK).kind(), ErrorKind::PeerLost);
    assert_eq!(a.bytes(LINK), b"");
}

fn accepting_a_dialler_that_has_given_up_fails(hints: Hints) {
    let (mut a, mut b) = (Node::new(&hints), Node::new(&hints));
    let stranger = knock(&mut a, LINK, &mut b, b"hello");
    a.close(LINK);
    let pending = b.transport.detach(stranger).unwrap();
    let refusal = b.transport.accept(LINK, pending).err();
    assert_eq!(refusal.unwrap_or_else(|| end(&mut b, LINK)).kind(), ErrorKind::PeerLost);
}

fn an_address_is_unreachable_until_somebody_listens_there(hints: Hints) {
    let (mut a, mut b) = (Node::new(&hints), Node::new(&hints));
    let address = b.address();
    assert_eq!(a.transport.listen(ListenerId(0), &address).unwrap_err().kind(), ErrorKind::InUse);
    b.transport.unlisten(ListenerId(0));
    a.transport.connect(LINK, None, &address, b"hello").unwrap();
    assert_eq!(end(&mut a, LINK).kind(), ErrorKind::Unreachable);
    a.close(LINK);

    assert_eq!(b.transport.listen(ListenerId(0), &address).unwrap(), address);
    join(&mut a, &mut b, LINK);
}

#[test]
fn any_address_means_the_devices_and_loopback_is_refused() {
    let mut a = Node::new(&hints());
    let own = a.address().socket().unwrap().ip();
    let [any, loopback] = ["0.0.0.0:0", "127.0.0.1:9"].map(|text| text.parse::<SocketAddr>().unwrap().into());
    assert_eq!(a.transport.listen(ListenerId(1), &any).unwrap().socket().unwrap().ip(), own);
    let error = a.transport.listen(ListenerId(2), &loopback).unwrap_err();
    assert!(error.message().ends_with(&format!("use {own}")), "{error}");
    assert_eq!(a.transport.connect(LINK, None, &loopback, b"x").unwrap_err().kind(), ErrorKind::Unreachable);
}

fn a_transport_dials_itself(hints: Hints) {
    let mut a = Node::new(&hints);
    let (address, accepted) = (a.address(), LinkId(1));
    a.transport.connect(LINK, None, &address, b"me").unwrap();
    until([&mut a], |[a]| a.record.bytes.len() == 1);
    let stranger = a.stranger().unwrap();
    let pending = a.transport.detach(stranger).unwrap();
    a.transport.accept(accepted, pending).unwrap();
    let mut sent = 0;
    until([&mut a], |[a]| a.push(accepted, b"you", &mut sent) && a.bytes(LINK) == b"you");
}

fn either_side_may_stop_polling_past_the_deadline_at_first_contact(hints: Hints) {
    let hints = hints.set("connect_timeout", "1.5s");
    let (mut a, mut b) = (Node::new(&hints), Node::new(&hints));
    a.transport.connect(LINK, None, &b.address(), b"hello").unwrap();
    endure([&mut a], Duration::from_secs(3));

    until([&mut b], |[b]| !b.record.bytes.is_empty());
    let stranger = b.stranger().unwrap();
    let pending = b.transport.detach(stranger).unwrap();
    b.transport.accept(LINK, pending).unwrap();
    endure([&mut b], Duration::from_secs(3));
    cross(&mut b, &mut a, LINK, b"at last");
}

fn the_id_of_a_live_link_is_refused(hints: Hints) {
    let (mut a, mut b) = pair(&hints);
    let refusal = a.transport.connect(LINK, None, &b.address(), b"again").unwrap_err();
    assert_eq!(refusal.kind(), ErrorKind::InvalidArgument);
    cross(&mut a, &mut b, LINK, b"unharmed");
}

both_ways!(
    the_id_of_a_live_link_is_refused,
    the_longest_greeting_and_parting_arrive_with_their_own_zeros_and_no_more,
    a_request_is_accepted_by_another_transport_after_its_listener_is_gone,
    a_dropped_request_says_to_dial_again,
    accepting_a_dialler_that_has_given_up_fails,
    an_address_is_unreachable_until_somebody_listens_there,
    a_transport_dials_itself,
    either_side_may_stop_polling_past_the_deadline_at_first_contact,
);

#[test]
fn over_tcp_any_interface_serves_and_junk_is_named() {
    let hints = Hints::new().source("127.0.0.1").set("verbs_connect", " TCP");
    let hints = hints.set("verbs_device", Verbs::devices(&crate::node::hints()).unwrap()[0].name());
    let (mut a, mut b) = pair(&hints);
    cross(&mut a, &mut b, LINK, &pattern(100_000));

    for junk in [b"GET /".to_vec(), [&b"ffverbs"[..], &[0xff; 300]].concat()] {
        let mut socket = TcpStream::connect(b.address().socket().unwrap()).unwrap();
        socket.write_all(&junk).unwrap();
        until([&mut b], |[b]| !b.record.closed.is_empty());
        let stranger = b.record.incoming.pop().unwrap();
        assert_eq!(end(&mut b, stranger).kind(), ErrorKind::Protocol);
        b.close(stranger);
        assert_eq!(socket.read(&mut [0]).unwrap_or(0), 0);
    }
    cross(&mut b, &mut a, LINK, b"unharmed");
}
