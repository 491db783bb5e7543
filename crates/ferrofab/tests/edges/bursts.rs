//! Bursts of short sends, by a thread that has the domain's lock for good.

use ferrofab::{Counted, ErrorKind, RecvOptions, SendOptions};

use crate::node::{Node, hints, until};

/// For each peer: many times the credit limit.
const MESSAGES: u64 = 2000;
/// Runs of sends to one peer, shorter and longer than the depth and the credit limit.
const RUNS: [usize; 5] = [1, 3, 20, 150, 7];

fn message(peer: usize, number: u64) -> (Vec<u8>, Option<u64>) {
    let bytes = (0..number % 41).map(|at| (number * 7 + at + peer as u64 * 101) as u8).collect();
    (bytes, (!number.is_multiple_of(3)).then_some(!number))
}

#[test]
fn bursts_to_two_peers_arrive_once_in_order_and_are_counted_exactly() {
    let hints = hints("shm").set("credit_messages", "64").set("unexpected_messages", "128");
    let [node, receivers @ ..] = [(); 3].map(|()| Node::open(&hints));
    let (shared, counter) = (node.domain.shared_transmit_context(8).unwrap(), node.domain.counter().unwrap());
    let sender = node.sibling(|config| config.shared_transmit(&shared).counter(Counted::SEND, &counter));
    let peers = receivers.each_ref().map(|each| sender.link(each));
    (0..4096).for_each(|_| sender.domain.progress());
    let counts = || (counter.read(), sender.domain.statistics().get("eager_sends").unwrap());
    assert_eq!(counts(), (2, 2));
    for receiver in &receivers {
        // One receive to spare would catch a repeat.
        for _ in 0..=MESSAGES {
            receiver.endpoint.recv(vec![0; 64].into(), &RecvOptions::new()).unwrap();
        }
    }

    let (mut posted, mut completed, mut received) = ([0; 2], [0; 2], [0; 2]);
    let mut runs = RUNS.into_iter().cycle();
    until(|| {
        for (at, peer) in peers.into_iter().enumerate() {
            for number in (posted[at]..MESSAGES).take(runs.next().unwrap()) {
                let (mut options, bytes) = (SendOptions::to(peer).context(number), message(at, number).0);
                options.data = message(at, number).1;
                if let Err(refused) = sender.endpoint.send(bytes.into(), &options) {
                    assert_eq!(refused.fault.kind(), ErrorKind::WouldBlock);
                    break;
                }
                posted[at] += 1;
            }
        }
        while let Some(done) = sender.poll() {
            let at = peers.iter().position(|peer| done.peer == Some(*peer)).unwrap();
            let len = message(at, completed[at]).0.len();
            assert_eq!((done.status, done.context, done.len), (Ok(()), completed[at], len));
            completed[at] += 1;
        }
        for (at, receiver) in receivers.iter().enumerate() {
            while let Some(done) = receiver.poll() {
                assert_eq!(done.status, Ok(()));
                assert_eq!((done.bytes().to_vec(), done.data), message(at, received[at]));
                received[at] += 1;
            }
        }
        ([completed, received] == [[MESSAGES; 2]; 2]).then_some(())
    });
    assert_eq!(counts(), (2 + 2 * MESSAGES, 2 + 2 * MESSAGES));
    sender.endpoint.close().unwrap();
    assert!(sender.poll().is_none() && receivers.iter().all(|each| each.poll().is_none()));
}
