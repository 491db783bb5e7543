//! The stream of messages.

use futures_lite::StreamExt;

use super::others::Plain;
use super::*;

const COUNT: u32 = 2000;

/// Sends numbered messages, with pauses in which the receiver's tick wins.
async fn send_numbers(sender: Endpoint, options: SendOptions, len: fn(u32) -> usize) {
    let mut sends = Vec::new();
    for number in 0..COUNT {
        let mut message = number.to_le_bytes().to_vec();
        message.resize(len(number), 0);
        sends.push(sender.send(message, &options));
        if number % 20 == 0 {
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
    }
    for send in sends {
        send.await.status.unwrap();
    }
    sender.close().await.unwrap();
}

async fn expect_numbers_beside_a_tick(incoming: &mut aio::Incoming) {
    let mut tick = tokio::time::interval(Duration::from_millis(1));
    tick.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
    let mut expected = 0;
    while expected < COUNT {
        tokio::select! {
            message = incoming.next() => {
                assert_eq!(message.unwrap().success().unwrap().bytes()[..4], expected.to_le_bytes());
                expected += 1;
                // So that a future which has been polled is dropped at every step, however the race goes.
                if let Some(message) = future::poll_once(incoming.next()).await.flatten() {
                    assert_eq!(message.success().unwrap().bytes()[..4], expected.to_le_bytes());
                    expected += 1;
                }
            }
            _ = tick.tick() => {}
        }
    }
}

#[test]
fn a_connections_messages_of_any_length_survive_a_select_in_order() {
    on_each(
        |hints| hints.set("eager_limit", 1000),
        |drivers| async move {
            let (client, server) = connected(&drivers).await;
            let pool = drivers[1].domain().pool(2000, 8).unwrap();
            let mut incoming = server.incoming(&pool, &ANY());
            let sending =
                tokio::spawn(send_numbers(client, TO(), |number| if number % 7 == 0 { 2000 } else { 4 }));
            expect_numbers_beside_a_tick(&mut incoming).await;
            sending.await.unwrap();
            assert!(incoming.next().await.is_none());
            assert_eq!(pool.available(), 8);
        },
    );
}

#[test]
fn messages_from_any_source_survive_a_select() {
    on_each(
        |hints| hints,
        |[near, far]| async move {
            let (client, peers) = rdm(&near);
            let (server, _) = rdm(&far);
            let peer = peers.insert(&server.raw().address().unwrap()).unwrap();
            let mut incoming = server.incoming(&far.domain().pool(4, 8).unwrap(), &ANY());
            let sending = tokio::spawn(send_numbers(client, SendOptions::to(peer), |_| 4));
            expect_numbers_beside_a_tick(&mut incoming).await;
            sending.await.unwrap();
            server.close().await.unwrap();
            assert!(incoming.next().await.is_none());
        },
    );
}

#[test]
fn it_waits_for_its_pool_outlasts_a_truncation_and_stops_without_loss() {
    on_each(
        |hints| hints,
        |drivers| async move {
            let (client, server) = connected(&drivers).await;
            let pool = drivers[1].domain().pool(1, 1).unwrap();
            let mut incoming = server.incoming(&pool, &ANY());
            client.send(vec![1, 1], &TO()).await.status.unwrap();
            let held = incoming.next().await.unwrap();
            assert_eq!(failure(&held), Some(ErrorKind::Truncated));

            client.send(vec![2], &TO()).await.status.unwrap();
            assert!(future::poll_once(incoming.next()).await.is_none());
            let (second, ()) = future::zip(incoming.next(), async { drop(held) }).await;
            assert_eq!(second.unwrap().bytes(), [2]);

            assert!(future::poll_once(incoming.next()).await.is_none());
            client.send(vec![3], &TO().level(CompletionLevel::Matched)).await.status.unwrap();
            incoming.stop();
            client.send(vec![4], &TO()).await.status.unwrap();
            assert_eq!(incoming.map(|message| message.bytes().to_vec()).collect::<Vec<_>>().await, [[3]]);
            assert_eq!(server.recv(vec![0], &ANY()).await.bytes(), [4]);
        },
    );
}

#[test]
fn a_timeout_is_an_item_and_a_refusal_is_the_last() {
    on_each(
        |hints| hints,
        |[driver, _]| async move {
            let (endpoint, _) = rdm(&driver);
            let pool = driver.domain().pool(64, 2).unwrap();
            let refused = endpoint.incoming(&pool, &ANY().multi(1)).map(|item| failure(&item));
            assert_eq!(refused.collect::<Vec<_>>().await, [Some(ErrorKind::InvalidArgument)]);
            let idle =
                endpoint.incoming(&pool, &ANY().timeout(Duration::from_millis(1))).map(|item| failure(&item));
            assert_eq!(idle.take(5).collect::<Vec<_>>().await, [Some(ErrorKind::TimedOut); 5]);
        },
    );
}

#[test]
fn a_sender_that_stalls_in_a_long_message_holds_up_no_other() {
    for fabric in fabrics(|hints| hints.set("eager_limit", 1000)) {
        on_one_thread(async {
            let driver = Driver::on_tokio(&fabric).unwrap();
            let (server, peers) = rdm(&driver);
            let address = server.raw().address().unwrap();
            let stalled = Plain::open(&fabric);
            stalled.link(&driver, &server, &peers).await;
            let to_server = SendOptions::to(stalled.peers.insert(&address).unwrap());
            stalled.endpoint.send(vec![1; 2000].into(), &to_server).unwrap();
            while server.raw().peek(&ANY(), Peek::Look).unwrap().is_none() {
                stalled.domain.progress();
            }

            let mut incoming = server.incoming(&driver.domain().pool(2000, 2).unwrap(), &ANY());
            let (other, peers) = rdm(&driver);
            other.send(vec![2], &SendOptions::to(peers.insert(&address).unwrap())).await.status.unwrap();
            // A device may fetch the long one without its sender.
            while incoming.next().await.unwrap().bytes() != [2] {}
        });
    }
}
