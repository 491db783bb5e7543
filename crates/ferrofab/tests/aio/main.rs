//! The async layer, on `FERROFAB_PROVIDER` or else on tcp, shm and auto.

mod closing;
mod counters;
#[expect(dead_code, reason = "its `main`")]
#[path = "../../examples/server.rs"]
mod example;
mod incoming;
mod others;
mod peers;
mod server;

use std::sync::Arc;
use std::time::Duration;

use ferrofab::aio::{Driver, Endpoint};
use ferrofab::*;
use futures_lite::future;

const ANY: fn() -> RecvOptions = RecvOptions::new;
const TO: fn() -> SendOptions = SendOptions::new;

/// Only a hang takes this long.
const PATIENCE: Duration = Duration::from_secs(120);

fn providers() -> Vec<String> {
    let providers = std::env::var("FERROFAB_PROVIDER").unwrap_or("tcp shm auto".into());
    providers.split(' ').map(String::from).collect()
}

fn fabric(provider: &str, adjust: impl Fn(Hints) -> Hints) -> Arc<dyn Fabric> {
    let hints = adjust(Hints::new().provider(provider));
    ferrofab::open(&hints.clone().source("127.0.0.1")).or_else(|_| ferrofab::open(&hints)).unwrap()
}

fn fabrics(adjust: impl Fn(Hints) -> Hints) -> Vec<Arc<dyn Fabric>> {
    providers().iter().map(|provider| fabric(provider, &adjust)).collect()
}

/// Runs `body` on a runtime that has only this thread.
fn on_one_thread<F: Future>(body: F) -> F::Output {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    runtime.block_on(async { tokio::time::timeout(PATIENCE, body).await.expect("it hangs") })
}

fn rdm(driver: &Driver) -> (Endpoint, Arc<dyn AddressVector>) {
    let peers = driver.domain().address_vector().unwrap();
    (driver.endpoint(&driver.rdm(&peers)).unwrap(), peers)
}

fn failure(completion: &Completion) -> Option<ErrorKind> {
    completion.status.err().map(|fault| fault.kind())
}

/// Runs `body` with two drivers of each kind. Spawning it shows that all that it awaits is `Send`.
fn on_each<F: Future<Output = ()> + Send + 'static>(
    adjust: impl Fn(Hints) -> Hints,
    body: fn([Driver; 2]) -> F,
) {
    let runtime = tokio::runtime::Builder::new_multi_thread().enable_all().build().unwrap();
    for fabric in fabrics(adjust) {
        for open in [Driver::on_tokio, Driver::on_thread] {
            runtime.block_on(async {
                let task = tokio::spawn(body([(); 2].map(|()| open(&fabric).unwrap())));
                tokio::time::timeout(PATIENCE, task).await.expect("it hangs").unwrap();
            });
        }
    }
}

async fn connected([near, far]: &[Driver; 2]) -> (Endpoint, Endpoint) {
    let listener = far.listen(None).unwrap();
    let (client, server) = (near.endpoint(&near.msg()).unwrap(), far.endpoint(&far.msg()).unwrap());
    let accept = async {
        let request = listener.request().await.unwrap();
        assert_eq!(request.data, b"ask");
        server.accept(request, b"answer").await.unwrap();
    };
    assert_eq!(future::zip(client.connect(&listener.address(), b"ask"), accept).await.0.unwrap(), b"answer");
    (client, server)
}

async fn every_operation(drivers: [Driver; 2]) {
    let (client, server) = connected(&drivers).await;
    let large: Vec<u8> = (0..3_000_000).map(|index| (index % 251) as u8).collect();
    let received = server.recv(Vec::with_capacity(large.len()), &ANY().tag(1).context(7));
    let (sent, received) = future::zip(client.send(large.clone(), &TO().tag(1).context(8)), received).await;
    assert_eq!((sent.status, sent.context, received.context), (Ok(()), 8, 7));
    assert!(received.bytes() == large);

    let window = drivers[1].domain().window(vec![0; 16].into(), &WindowConfig::new(Access::all())).unwrap();
    let at = |offset| RmaOptions::at(&window.descriptor(), offset);
    client.inject_write(&[1], &at(0)).await.unwrap();
    client.write(vec![2], &at(1).data(9)).await.status.unwrap();
    client.atomic(&Atomic::new(AtomicOp::Sum, &[3_u8]), &at(2)).await.status.unwrap();
    let fetched = client.fetch_atomic(&Atomic::new(AtomicOp::Sum, &[1_u8]), vec![0], &at(2)).await;
    assert_eq!(fetched.bytes(), [3]);
    assert_eq!(client.read(vec![0; 3], 3, &at(0)).await.bytes(), [1, 2, 4]);

    // Only the write with data was not awaited, so only it is in the queue.
    assert_eq!(drivers[1].completion().await.unwrap().data, Some(9));
    for driver in &drivers {
        assert!(future::poll_once(driver.completion()).await.is_none());
    }
    let refused = client.write(vec![5; 17], &at(0)).await;
    assert_eq!((refused.status.unwrap_err().kind(), refused.bytes()), (ErrorKind::OutOfRange, &[5; 17][..]));

    let orphan = server.recv(vec![0], &ANY());
    drop(client);
    assert_eq!(orphan.await.status.unwrap_err().kind(), ErrorKind::PeerClosed);
    server.ended().await.unwrap();
}

#[test]
fn every_operation_is_awaited() {
    on_each(|hints| hints, every_operation);
}

#[test]
fn an_event_loop_of_the_programs_own_drives_it() {
    for fabric in fabrics(|hints| hints) {
        let driver = Driver::manual(&fabric).unwrap();
        let mut task = std::pin::pin!(every_operation([driver.clone(), driver.clone()]));
        let woken = Arc::new(Flag(true.into()));
        let waker = Arc::clone(&woken).into();
        let take = || woken.0.swap(false, std::sync::atomic::Ordering::SeqCst);
        let mut runnable = take();
        while !(runnable && task.as_mut().poll(&mut std::task::Context::from_waker(&waker)).is_ready()) {
            let armed = driver.turn().unwrap();
            runnable = take();
            if armed && !runnable {
                ferrofab_os::sleep(driver.descriptors().unwrap(), None).unwrap();
            }
        }
    }
}

struct Flag(std::sync::atomic::AtomicBool);

impl std::task::Wake for Flag {
    fn wake(self: Arc<Self>) {
        self.0.store(true, std::sync::atomic::Ordering::SeqCst);
    }
}

#[test]
fn a_receive_keeps_its_message_through_a_lost_select_and_a_late_cancel() {
    on_each(
        |hints| hints,
        |drivers| async move {
            let (client, server) = connected(&drivers).await;
            let mut first = server.recv(vec![0], &ANY());
            tokio::select! {
                _ = &mut first => panic!("nothing was sent"),
                () = tokio::time::sleep(Duration::from_millis(5)) => {}
            }
            drop(server.recv(vec![0], &ANY()));
            let unused = server.recv(vec![7], &ANY()).cancel().await;
            assert_eq!((unused.status.unwrap_err().kind(), unused.bytes()), (ErrorKind::Cancelled, &[7][..]));

            let second = server.recv(vec![0], &ANY());
            for byte in [1, 2] {
                client.send(vec![byte], &TO().level(CompletionLevel::Matched)).await.status.unwrap();
            }
            assert_eq!((first.await.bytes(), second.cancel().await.bytes()), (&[1][..], &[2][..]));
        },
    );
}

#[test]
fn posts_that_would_block_wait_their_turn() {
    let tight =
        |hints: Hints| hints.set("transmit_depth", 2).set("unexpected_messages", 4).set("credit_messages", 2);
    on_each(tight, |drivers| async move {
        let (client, server) = connected(&drivers).await;
        let mut sends: Vec<_> = (0..=200_u8).map(|number| client.send(vec![number], &TO())).collect();
        assert_eq!(sends.pop().unwrap().cancel().await.status.unwrap_err().kind(), ErrorKind::Cancelled);
        let receive = async {
            for number in (0..200).chain([255]) {
                assert_eq!(server.recv(vec![0], &ANY()).await.bytes(), [number]);
            }
        };
        future::zip(client.inject(&[255], &TO()), receive).await.0.unwrap();
        for send in sends {
            send.await.status.unwrap();
        }
    });
}

#[test]
fn a_rejection_brings_its_data() {
    on_each(
        |hints| hints,
        |[near, far]| async move {
            let (listener, client) = (far.listen(None).unwrap(), near.endpoint(&near.msg()).unwrap());
            let reject = async { listener.request().await.unwrap().reject(b"full").unwrap() };
            let failure = future::zip(client.connect(&listener.address(), &[]), reject).await.0.unwrap_err();
            assert_eq!((failure.error.kind(), &failure.data[..]), (ErrorKind::Rejected, &b"full"[..]));
        },
    );
}

#[test]
fn an_idle_runtime_sleeps_and_its_end_fails_what_is_awaited() {
    for fabric in fabrics(|hints| hints) {
        let wakes = Arc::new(std::sync::atomic::AtomicU32::new(0));
        let counter = Arc::clone(&wakes);
        let count = move || _ = counter.fetch_add(1, std::sync::atomic::Ordering::Relaxed);
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .on_thread_unpark(count)
            .build()
            .unwrap();
        let (waiting, _peer) = runtime.block_on(async {
            let (client, server) = connected(&[(); 2].map(|()| Driver::on_tokio(&fabric).unwrap())).await;
            let mut waiting = server.recv(vec![0], &ANY());
            let before = wakes.load(std::sync::atomic::Ordering::Relaxed);
            assert!(tokio::time::timeout(Duration::from_millis(500), &mut waiting).await.is_err());
            // A runtime that spins never parks, and one that polls on a timer parks all the time.
            let wakes = wakes.load(std::sync::atomic::Ordering::Relaxed) - before;
            assert!((1..25).contains(&wakes), "{wakes} wake-ups on {:?}", fabric.info());
            (waiting, client)
        });
        drop(runtime);
        assert_eq!(future::block_on(waiting).status.unwrap_err().kind(), ErrorKind::WrongState);
    }
}
