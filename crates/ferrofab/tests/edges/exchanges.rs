//! Messages that each wait for an answer.

use ferrofab::{RecvOptions, SendOptions};

use crate::node::{Node, hints};

#[test]
fn an_answer_carries_the_credit_whatever_part_of_the_window_a_message_takes() {
    // A small window keeps every message within one write, on any socket buffer.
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
