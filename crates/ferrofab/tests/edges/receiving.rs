//! Claims and failed receives belong to the right endpoint.

use ferrofab::{Counted, ErrorKind, Peek, RecvOptions, SendOptions};

use crate::node::{Node, hints, until};

#[test]
fn a_failed_directed_receive_on_a_shared_context_counts_on_its_endpoint() {
    let [node, peer] = [(); 2].map(|()| Node::open(&hints("tcp")));
    let shared = node.domain.shared_receive_context(&node.queue).unwrap();
    let counters = [(); 2].map(|()| node.domain.counter().unwrap());
    let [_other, poster] = counters
        .each_ref()
        .map(|counter| node.sibling(|config| config.shared_receive(&shared).counter(Counted::RECV, counter)));
    let from = RecvOptions::new().peer(poster.link(&peer));
    poster.endpoint.recv(vec![0].into(), &from).unwrap();
    drop(peer);
    until(|| poster.poll()).status.unwrap_err();
    assert_eq!(counters.map(|counter| (counter.read(), counter.errors())), [(0, 0), (0, 1)]);
}

#[test]
fn a_claim_works_only_on_the_endpoint_that_made_it() {
    let [sender, first] = [(); 2].map(|()| Node::open(&hints("tcp")));
    let second = first.sibling(|config| config);
    let tagged = RecvOptions::new().tag(5);
    let claims = [(&first, 1), (&second, 2)].map(|(node, byte)| {
        sender.endpoint.send(vec![byte].into(), &SendOptions::to(sender.insert(node)).tag(5)).unwrap();
        let envelope = until(|| {
            sender.domain.progress();
            node.domain.progress();
            node.endpoint.peek(&tagged, Peek::Claim).unwrap()
        });
        envelope.claim.unwrap()
    });
    let refused = second.endpoint.recv(vec![0].into(), &tagged.claim(claims[0])).unwrap_err();
    assert_eq!(refused.fault.kind(), ErrorKind::InvalidArgument);
    assert_eq!(first.endpoint.discard(claims[1]).unwrap_err().kind(), ErrorKind::InvalidArgument);
    for (node, claim, byte) in [(&first, claims[0], 1), (&second, claims[1], 2)] {
        node.endpoint.recv(vec![0].into(), &tagged.claim(claim)).unwrap();
        assert_eq!(node.next(&sender).bytes(), [byte]);
    }
}
