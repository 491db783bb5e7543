//! The example server, beside a client that is stopped and one that abandons its replies.

use super::example::{BUFFERS, REPLY, SEED, Server, ask};
use super::others::{Plain, Process};
use super::*;

/// Asks for more replies than the server has buffers, and never takes one. Returns once the server has given up on it.
fn abandon(fabric: &Arc<dyn Fabric>, server: &str, after_asking: impl FnOnce()) {
    let client = Plain::open(fabric);
    let peer = client.peers.resolve(server).unwrap();
    let window = client.domain.window(vec![0; SEED].into(), &WindowConfig::new(Access::READ)).unwrap();
    // This makes the link, so that the requests leave with no progress, in which the reads would be served.
    client
        .endpoint
        .send(b"junk".to_vec().into(), &SendOptions::to(peer).level(CompletionLevel::Matched))
        .unwrap();
    client.next().status.unwrap();
    client.endpoint.recv(Memory::empty(), &ANY().peer(peer).tag(1)).unwrap();
    for _ in 0..2 * BUFFERS {
        client.endpoint.inject(&window.descriptor().to_bytes(), &SendOptions::to(peer)).unwrap();
    }
    client.endpoint.flush();
    after_asking();
    assert_eq!(failure(&client.next()), Some(ErrorKind::PeerLost));
}

fn wait_until_stopped(process: u32) {
    let mut status = 0;
    // SAFETY: `status` is writable.
    unsafe { libc::waitpid(process as i32, &raw mut status, libc::WUNTRACED) };
    assert!(libc::WIFSTOPPED(status));
}

#[test]
fn it_serves_beside_a_stopped_client_and_one_that_abandons_its_replies() {
    if let Some([provider, server]) = Process::role().as_deref() {
        return abandon(&fabric(provider, |hints| hints), server, || {
            // SAFETY: it takes no pointer.
            _ = unsafe { libc::raise(libc::SIGSTOP) }
        });
    }
    let is_slow = std::env::var_os("FERROFAB_TEST_GUEST").is_some();
    let patience = Duration::from_millis(if is_slow { 5000 } else { 300 });
    for provider in providers() {
        let fabric = fabric(&provider, |hints| hints.set("cancel_timeout", "50ms"));
        on_one_thread(async {
            let server = Server::open(&Driver::on_tokio(&fabric).unwrap(), patience).unwrap();
            let address = server.endpoint.raw().address().unwrap().to_string();
            let serving = tokio::spawn(server.clone().run());

            let test = "server::it_serves_beside_a_stopped_client_and_one_that_abandons_its_replies";
            let mut stopped = Process::start(test, &[&provider, &address]);
            let id = stopped.0.id();
            tokio::task::spawn_blocking(move || wait_until_stopped(id)).await.unwrap();
            let driver = Driver::on_tokio(&fabric).unwrap();
            let (client, peers) = rdm(&driver);
            let peer = peers.resolve(&address).unwrap();
            let abandoning = tokio::task::spawn_blocking(move || abandon(&fabric, &address, || {}));

            let mut served = 0;
            while served < 3 || !abandoning.is_finished() {
                let seed: Vec<u8> = (served..served + SEED).map(|index| index as u8).collect();
                // On a busy machine, the server may lose patience with this client too.
                if let Ok(reply) = ask(&driver, &client, peer, seed.clone()).await {
                    assert!(reply.bytes() == seed.repeat(REPLY / SEED));
                    served += 1;
                }
            }
            abandoning.await.unwrap();

            // Every buffer comes back while the client is still stopped.
            let mut buffers = Vec::new();
            while buffers.len() < BUFFERS {
                buffers.push(server.buffers.acquire().await);
            }
            drop(buffers);
            // SAFETY: it takes no pointer.
            assert_eq!(unsafe { libc::kill(id as i32, libc::SIGCONT) }, 0);
            while stopped.0.try_wait().unwrap().is_none() {
                tokio::time::sleep(Duration::from_millis(5)).await;
            }
            assert!(stopped.0.wait().unwrap().success());
            server.endpoint.close().await.unwrap();
            serving.await.unwrap();
        });
    }
}
