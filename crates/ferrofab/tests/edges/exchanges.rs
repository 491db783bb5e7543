//! Messages that each wait for an answer, and the credit that they take.

use ferrofab::{RecvOptions, SendOptions};

use crate::node::{Node, hints};

#[test]
fn an_answer_carries_the_credit_whatever_part_of_the_limit_a_message_takes() {
    // A small limit keeps every message within one write, on any socket buffer.
    let nodes = [(); 2].map(|()| Node::open(&hints("tcp").set("credit_bytes", "2KiB")));
    let peers = [nodes[0].link(&nodes[1]), nodes[1].link(&nodes[0])];
    let writes = || nodes.each_ref().map(|node| node.domain.statistics().get("socket_writes").unwrap());
    let exchange = |size: usize| {
        for (from, to) in [(0, 1), (1, 0)] {
            nodes[to].endpoint.recv(vec![0; size].into(), &RecvOptions::new()).unwrap();
            nodes[from].endpoint.send(vec![7; size].into(), &SendOptions::to(peers[from])).unwrap();
            assert_eq!(nodes[to].next(&nodes[from]).bytes(), vec![7; size]);
            nodes[from].next(&nodes[to]).status.unwrap();
        }
    };
    for size in [1024, 1025, 2048, 3000, 7000] {
        (0..2).for_each(|_| exchange(size));
        let before = writes();
        (0..10).for_each(|_| exchange(size));
        assert_eq!(writes(), before.map(|count| count + 10), "{size} B");
    }
}

#[test]
fn links_that_never_ran_out_of_credit_leave_some_for_one_that_does() {
    let hints = hints("tcp").set("credit_bytes", "2KiB").set("unexpected_bytes", "16KiB");
    let (receiver, sender) = (Node::open(&hints), Node::open(&hints));
    let siblings = [(); 9].map(|()| sender.sibling(|config| config));
    let peer = sender.insert(&receiver);
    let pass = |from: &Node, size: usize| {
        receiver.endpoint.recv(vec![0; size].into(), &RecvOptions::new()).unwrap();
        from.endpoint.send(vec![7; size].into(), &SendOptions::to(peer)).unwrap();
        assert_eq!(receiver.next(from).bytes(), vec![7; size]);
        from.next(&receiver).status.unwrap();
    };
    // Each fills its limit once. Doubling them all would take more than the pool has.
    siblings.iter().for_each(|sibling| pass(sibling, 2048));
    pass(&sender, 4096);
    assert_eq!(sender.domain.statistics().get("rendezvous_sends"), Some(0));
}
