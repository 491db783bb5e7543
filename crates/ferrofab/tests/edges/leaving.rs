//! When posts leave: alone or in a burst, beside a progress thread, and when their process ends.

use std::process::Command;

use ferrofab::{DomainConfig, EndpointConfig, RecvOptions, SendOptions};

use crate::node::{Node, PROVIDERS, hints, until};

const BURST: u64 = 200;

fn count(node: &Node, name: &str) -> u64 {
    node.domain.statistics().get(name).unwrap()
}

fn expect_burst(receiver: &Node) {
    for tag in 0..BURST {
        receiver.endpoint.recv(vec![0; 8].into(), &RecvOptions::new().tag(tag).ignore(1 << 63)).unwrap();
    }
}

fn inject_burst(sender: &Node, options: SendOptions) {
    for tag in 0..BURST {
        until(|| {
            sender
                .endpoint
                .inject(&tag.to_le_bytes(), &options.tag(tag).data(tag))
                .inspect_err(|_| sender.domain.progress())
                .ok()
        });
    }
}

fn take_burst(receiver: &Node) {
    for tag in 0..BURST {
        assert_eq!(until(|| receiver.poll()).bytes(), tag.to_le_bytes());
    }
}

#[test]
fn injects_on_tcp_share_their_writes() {
    let [sender, receiver] = [(); 2].map(|()| Node::open(&hints("tcp")));
    let options = SendOptions::to(sender.link(&receiver));
    expect_burst(&receiver);
    let before = count(&sender, "socket_writes");
    inject_burst(&sender, options);
    take_burst(&receiver);
    assert!(count(&sender, "socket_writes") - before < BURST / 2);
}

#[test]
fn a_burst_takes_the_fast_path_beside_a_progress_thread() {
    for provider in PROVIDERS {
        let [sender, receiver] = [(); 2].map(|()| {
            let mut config = DomainConfig::new();
            config.auto_progress = true;
            let domain = ferrofab::open(&hints(provider)).unwrap().domain_with(&config).unwrap();
            let (peers, queue) = (domain.address_vector().unwrap(), domain.completion_queue().unwrap());
            let endpoint = domain.endpoint(&EndpointConfig::rdm(&peers, &queue)).unwrap();
            Node { domain, peers, queue, endpoint }
        });
        let options = SendOptions::to(sender.link(&receiver));
        expect_burst(&receiver);
        inject_burst(&sender, options);
        take_burst(&receiver);
        assert!(count(&sender, "fast_sends") >= BURST / 2, "{provider}");
        assert!(count(&receiver, "fast_arrivals") >= BURST / 2, "{provider}");
    }
}

/// The test runs itself again as the sender, which is told where to send.
#[test]
fn a_burst_of_injects_leaves_when_its_process_exits_at_once() {
    const RECEIVER: &str = "EDGES_RECEIVER";
    let node = Node::open(&hints("tcp"));
    if let Ok(address) = std::env::var(RECEIVER) {
        inject_burst(&node, SendOptions::to(node.peers.resolve(&address).unwrap()));
        std::process::exit(0);
    }
    expect_burst(&node);
    let mut sender = Command::new(std::env::current_exe().unwrap());
    sender.arg("leaves_when_its_process_exits").env(RECEIVER, node.endpoint.address().unwrap().to_string());
    let mut sender = sender.stdout(std::process::Stdio::null()).spawn().unwrap();
    take_burst(&node);
    assert!(sender.wait().unwrap().success());
}
