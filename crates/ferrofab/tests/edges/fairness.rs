//! Neither busy nor stalled peers shut others out.

use std::time::Duration;

use ferrofab::{ErrorKind, RecvOptions, SendOptions};

use crate::node::{Node, PROVIDERS, hints, until};

#[test]
fn a_busy_peer_does_not_hide_a_newcomer_from_a_program_that_polls_rarely() {
    for provider in PROVIDERS {
        let [server, busy, newcomer] = [(); 3].map(|()| Node::open(&hints(provider)));
        let to_server = SendOptions::to(busy.link(&server));
        newcomer.endpoint.send(vec![1].into(), &SendOptions::to(newcomer.insert(&server))).unwrap();
        // Each of the server's polls finds a message, and all of them fit the busy peer's credit.
        let served = (0..200).find_map(|_| {
            busy.endpoint.inject(b"x", &to_server).unwrap();
            server.domain.progress();
            std::thread::sleep(Duration::from_millis(5));
            newcomer.poll()
        });
        served.expect(provider).status.unwrap();
    }
}

#[test]
fn stalled_peers_leave_some_transmit_depth_to_the_others() {
    for provider in PROVIDERS {
        let hints = hints(provider).set("transmit_depth", "64");
        let [sender, live, stalled @ ..] = [(); 5].map(|()| Node::open(&hints));
        let to_live = SendOptions::to(sender.link(&live));
        for peer in stalled.each_ref().map(|each| sender.link(each)) {
            let refused = (0..1_000_000).find_map(|_| {
                while sender.poll().is_some() {}
                sender.endpoint.send(vec![1].into(), &SendOptions::to(peer)).err()
            });
            assert_eq!(refused.unwrap().fault.kind(), ErrorKind::WouldBlock);
        }
        live.endpoint.recv(vec![0].into(), &RecvOptions::new()).unwrap();
        sender.endpoint.send(vec![7].into(), &to_live).expect(provider);
        assert_eq!(live.next(&sender).bytes(), [7]);
    }
}

#[test]
fn a_sleeper_hears_that_a_peer_has_room_again_though_another_call_took_the_news() {
    for provider in PROVIDERS {
        let tight = hints(provider).set("unexpected_messages", 4).set("credit_messages", 2);
        let (sender, receiver) = (Node::open(&tight), Node::open(&tight));
        let to = SendOptions::to(sender.link(&receiver));
        let send = || sender.endpoint.send(ferrofab::Memory::empty(), &to.silent());
        let mut sent = 0;
        until(|| {
            [&receiver, &sender].iter().for_each(|node| node.domain.progress());
            send().inspect(|()| sent += 1).err()
        });
        until(|| sender.queue.arm().unwrap().then_some(()));
        (0..sent).for_each(|_| receiver.endpoint.recv(vec![].into(), &ferrofab::RecvOptions::new()).unwrap());
        (0..sent).for_each(|_| receiver.next(&sender).status.unwrap());
        until(|| {
            [&receiver, &sender].iter().for_each(|node| node.domain.progress());
            send().ok()
        });
        // All input has been read by now, so only the wake-up can leave the descriptor ready for good.
        (0..100_000).for_each(|_| sender.domain.progress());
        let start = std::time::Instant::now();
        ferrofab_os::sleep([sender.queue.descriptor().unwrap()], Some(crate::node::PATIENCE)).unwrap();
        assert!(start.elapsed() < crate::node::PATIENCE / 2, "{provider}");
    }
}
