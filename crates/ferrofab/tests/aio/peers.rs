//! Unknown peers, lost peers, and giving up on posts that wait for room.

use super::others::Plain;
use super::*;

#[test]
fn a_stranger_is_answered_and_its_going_is_reported() {
    on_each(
        |hints| hints,
        |[near, far]| async move {
            let (server, clients) = rdm(&far);
            for expected in [ErrorKind::PeerClosed, ErrorKind::PeerLost] {
                let (client, servers) = rdm(&near);
                let address = client.raw().address().unwrap();
                let peer = servers.insert(&server.raw().address().unwrap()).unwrap();
                client.send(vec![1], &SendOptions::to(peer)).await.status.unwrap();
                let request = server.recv(vec![0], &ANY()).await;
                assert_eq!((request.peer, request.sender.as_deref()), (None, Some(&address)));
                let stranger = clients.insert(&request.sender.unwrap()).unwrap();
                server.send(vec![2], &SendOptions::to(stranger)).await.status.unwrap();
                assert_eq!(client.recv(vec![0], &ANY()).await.bytes(), [2]);

                assert!(future::poll_once(server.peer_gone()).await.is_none());
                match expected {
                    ErrorKind::PeerClosed => client.close().await.unwrap(),
                    _ => client.abort(Some(peer)).unwrap(),
                }
                let gone = server.peer_gone().await.unwrap();
                assert_eq!((gone.peer, gone.address, gone.fault.kind()), (Some(stranger), address, expected));
                clients.remove(stranger).unwrap();
            }
            let msg = far.endpoint(&far.msg()).unwrap();
            assert_eq!(msg.peer_gone().await.unwrap_err().kind(), ErrorKind::Unsupported);
        },
    );
}

fn shallow(hints: Hints) -> Hints {
    hints.set("transmit_depth", 2).set("receive_depth", 1).set("cancel_timeout", "10ms")
}

/// Sends that stay unfinished while the peer does not read. They are more than the endpoint takes.
fn clog(endpoint: &Endpoint, peer: Peer) -> [aio::Pending; 3] {
    [(); 3].map(|()| endpoint.send(vec![0], &SendOptions::to(peer).level(CompletionLevel::Delivered)))
}

#[test]
fn a_timeout_runs_while_a_post_waits_for_room_and_after_it() {
    for fabric in fabrics(shallow) {
        on_one_thread(async {
            let driver = Driver::on_tokio(&fabric).unwrap();
            let (endpoint, peers) = rdm(&driver);
            let stuck = Plain::open(&fabric);
            let peer = stuck.link(&driver, &endpoint, &peers).await;
            let brief = Duration::from_millis(20);
            let to_stuck = SendOptions::to(peer).timeout(brief);
            // With room, an inject takes a timeout too.
            endpoint.inject(&[1], &SendOptions::to(peer).timeout(PATIENCE)).await.unwrap();

            let _sends = clog(&endpoint, peer);
            let late = endpoint.send(vec![7], &to_stuck.context(5)).await;
            assert_eq!(
                (failure(&late), late.bytes(), late.context),
                (Some(ErrorKind::TimedOut), &[7][..], 5)
            );
            assert_eq!(endpoint.inject(&[1], &to_stuck).await.unwrap_err().kind(), ErrorKind::TimedOut);
            let at = RmaOptions::at(&WindowDescriptor::from_key(1), 0).peer(peer).timeout(brief);
            assert_eq!(failure(&endpoint.read(vec![0], 1, &at).await), Some(ErrorKind::TimedOut));

            let first = endpoint.recv(vec![0], &ANY());
            assert_eq!(
                failure(&endpoint.recv(vec![0], &ANY().timeout(brief)).await),
                Some(ErrorKind::TimedOut)
            );
            let second = endpoint.recv(vec![0], &ANY().timeout(brief));
            drop(first);
            assert_eq!(failure(&second.await), Some(ErrorKind::TimedOut));
        });
    }
}

#[test]
fn an_abort_fails_what_waits_for_that_peer_and_nothing_else() {
    for fabric in fabrics(shallow) {
        on_one_thread(async {
            let driver = Driver::on_tokio(&fabric).unwrap();
            let (endpoint, peers) = rdm(&driver);
            let stuck = Plain::open(&fabric);
            let peer = stuck.link(&driver, &endpoint, &peers).await;
            let (other, others_peers) = rdm(&driver);
            let to_other = SendOptions::to(peers.insert(&other.raw().address().unwrap()).unwrap());

            let sends = clog(&endpoint, peer);
            let spared_send = endpoint.send(vec![1], &to_other);
            let receives = [(); 2].map(|()| endpoint.recv(vec![0], &ANY().peer(peer)));
            let spared_receive = endpoint.recv(vec![0], &ANY());
            endpoint.abort(Some(peer)).unwrap();
            for post in sends.into_iter().chain(receives) {
                assert_eq!(failure(&post.await), Some(ErrorKind::Cancelled));
            }

            spared_send.await.status.unwrap();
            let back = SendOptions::to(others_peers.insert(&endpoint.raw().address().unwrap()).unwrap());
            other.send(vec![2], &back).await.status.unwrap();
            assert_eq!(spared_receive.await.bytes(), [2]);
        });
    }
}

#[test]
fn a_datagram_is_awaited_and_its_endpoint_hears_of_no_peer() {
    let fabric = ferrofab::open(&Hints::new().provider("tcp").source("127.0.0.1")).unwrap();
    on_one_thread(async {
        let driver = Driver::on_thread(&fabric).unwrap();
        let peers = driver.domain().address_vector().unwrap();
        let watching = driver.dgram(&peers).peer_events(&fabric.event_queue().unwrap());
        assert!(driver.endpoint(&watching).err().unwrap().message().contains("only an RDM endpoint"));

        let endpoint = driver.endpoint(&driver.dgram(&peers)).unwrap();
        assert_eq!(endpoint.peer_gone().await.unwrap_err().kind(), ErrorKind::Unsupported);
        let own = peers.insert(&endpoint.raw().address().unwrap()).unwrap();
        let receive = endpoint.recv(vec![0], &ANY());
        assert_eq!(failure(&endpoint.send(vec![7], &SendOptions::to(own)).await), None);
        assert_eq!(receive.await.bytes(), [7]);
    });
}
