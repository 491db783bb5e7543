//! Datagrams on a network that loses some.

use ferrofab_core::{EndpointConfig, Hints, RecvOptions, SendOptions};
use ferrofab_sim::{Conditions, Network};

/// Which of 100 datagrams arrive. The last 20 meet a partition.
fn survivors(seed: u64) -> Vec<u8> {
    let mut conditions = Conditions::default();
    conditions.datagram_loss = 0.5;
    let network = Network::with(seed, conditions);
    let hosts = [network.host(), network.host()];
    let [(sender, peers, _), (receiver, _, queue)] = hosts.each_ref().map(|host| {
        let domain = host.open(&Hints::new()).unwrap().domain().unwrap();
        let (peers, queue) = (domain.address_vector().unwrap(), domain.completion_queue().unwrap());
        (domain.endpoint(&EndpointConfig::dgram(&peers, &queue)).unwrap(), peers, queue)
    });
    let to = SendOptions::to(peers.insert(&receiver.address().unwrap()).unwrap());
    let mut done = Vec::new();
    for number in 0..100 {
        if number == 80 {
            network.partition(&hosts[0], &hosts[1]);
        }
        receiver.recv(Vec::with_capacity(1).into(), &RecvOptions::new()).unwrap();
        sender.inject(&[number], &to).unwrap();
        queue.read(&mut done, 1);
    }
    done.iter().map(|each| each.bytes()[0]).collect()
}

#[test]
fn the_seed_decides_which_are_lost_and_a_partition_loses_all() {
    let arrived = survivors(1);
    assert!((20..60).contains(&arrived.len()) && arrived.iter().all(|number| *number < 80), "{arrived:?}");
    assert!(arrived == survivors(1) && arrived != survivors(2));
}
