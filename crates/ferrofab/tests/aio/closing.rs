//! Closing and dropping, while a peer that does not read keeps completed sends from leaving.
//!
//! The peer reads only after the call has returned. So a call that blocked would run into `close_timeout`, and lose them.

use std::io::{BufRead, BufReader};

use super::others::{Plain, Process};
use super::*;

fn patient(hints: Hints) -> Hints {
    hints.set("close_timeout", "60s")
}

/// Injects numbered messages until no more are taken, and returns how many.
fn back_up(endpoint: &Endpoint, peer: Peer) -> u32 {
    // A device or a kernel could take them all, were they not behind a fence.
    let to = SendOptions::to(peer);
    endpoint.raw().send(Memory::empty(), &to.tag(1).level(CompletionLevel::Delivered).silent()).unwrap();
    let inject = |number: &u32| endpoint.raw().inject(&number.to_le_bytes().repeat(64), &to.fence());
    let count = (0..1 << 20).take_while(|number| inject(number).is_ok()).count();
    assert!((1..1 << 20).contains(&count));
    count as u32
}

fn expect_all(reader: &Plain, count: u32) {
    for number in 0..count {
        assert_eq!(reader.receive().bytes()[..4], number.to_le_bytes());
    }
}

#[test]
fn no_drop_waits_for_a_peer_and_none_loses_a_completed_send() {
    for fabric in fabrics(patient) {
        for open in [Driver::on_tokio, Driver::on_thread, Driver::manual] {
            on_one_thread(async {
                let driver = open(&fabric).unwrap();
                let listener = driver.listen(None).unwrap();
                let (endpoint, peers) = rdm(&driver);
                let address = endpoint.raw().address().unwrap();
                let reader = Plain::open(&fabric);
                let count = back_up(&endpoint, reader.link(&driver, &endpoint, &peers).await);
                let last_reference = endpoint.recv(vec![0], &ANY());
                drop(endpoint);
                drop(last_reference);
                // The address is free at once.
                drop(driver.endpoint(&driver.rdm(&peers).address(address)).unwrap());
                drop(listener);
                drop(driver);
                expect_all(&reader, count);
            });
        }
    }
}

#[test]
fn a_close_is_awaited_and_goes_on_after_a_lost_select() {
    for fabric in fabrics(patient) {
        for open in [Driver::on_tokio, Driver::on_thread] {
            on_one_thread(async {
                let driver = open(&fabric).unwrap();
                let (endpoint, peers) = rdm(&driver);
                let reader = Plain::open(&fabric);
                let count = back_up(&endpoint, reader.link(&driver, &endpoint, &peers).await);
                let receive = endpoint.recv(vec![0], &ANY());
                assert!(tokio::time::timeout(Duration::from_millis(20), endpoint.close()).await.is_err());
                assert_eq!(failure(&receive.await), Some(ErrorKind::Cancelled));
                assert_eq!(endpoint.peer_gone().await.unwrap_err().kind(), ErrorKind::Cancelled);

                let reading = tokio::task::spawn_blocking(move || expect_all(&reader, count));
                endpoint.close().await.unwrap();
                reading.await.unwrap();
            });
        }
    }
}

#[test]
fn a_close_that_loses_sends_says_so() {
    for fabric in fabrics(|hints| hints.set("close_timeout", "20ms")) {
        on_one_thread(async {
            let driver = Driver::on_tokio(&fabric).unwrap();
            let (endpoint, peers) = rdm(&driver);
            let reader = Plain::open(&fabric);
            back_up(&endpoint, reader.link(&driver, &endpoint, &peers).await);
            assert_eq!(endpoint.close().await.unwrap_err().kind(), ErrorKind::TimedOut);
        });
    }
}

/// Backs a link up, drops everything, says how many it sent, and exits.
fn send_and_exit(provider: &str, driver: &str, reader: &str) -> ! {
    let count = on_one_thread(async {
        let open = if driver == "tokio" { Driver::on_tokio } else { Driver::on_thread };
        let driver = open(&fabric(provider, patient)).unwrap();
        let (endpoint, peers) = rdm(&driver);
        let peer = peers.resolve(reader).unwrap();
        endpoint.send(Memory::empty(), &SendOptions::to(peer)).await.status.unwrap();
        back_up(&endpoint, peer)
    });
    println!("\nsent {count}");
    std::process::exit(0);
}

#[test]
fn an_exit_after_a_drop_loses_no_completed_send() {
    if let Some([provider, driver, reader]) = Process::role().as_deref() {
        send_and_exit(provider, driver, reader);
    }
    for provider in providers() {
        for driver in ["tokio", "thread"] {
            let reader = Plain::open(&fabric(&provider, patient));
            let address = reader.endpoint.address().unwrap().to_string();
            let test = "closing::an_exit_after_a_drop_loses_no_completed_send";
            let mut sender = Process::start(test, &[&provider, driver, &address]);
            reader.receive();
            let mut said = BufReader::new(sender.0.stdout.as_mut().unwrap()).lines().map(Result::unwrap);
            let count = said.find_map(|line| line.strip_prefix("sent ")?.parse().ok()).unwrap();
            expect_all(&reader, count);
            assert!(sender.0.wait().unwrap().success());
        }
    }
}
