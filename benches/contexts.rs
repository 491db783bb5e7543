//! Whether the contexts of a scalable endpoint contend: the message rate of two threads on two, over that of one.
//!
//! Each thread streams 8-byte tagged messages from its context of one scalable endpoint to its context of another, and
//! drives both, so that two threads need only two cores. `cargo bench -p ferrofab-benches --bench contexts`

use std::sync::Barrier;
use std::thread;
use std::time::{Duration, Instant};

use ferrofab::{Hints, Operation, RecvOptions, Result, ScalableEndpoint, SendOptions};

const WINDOW: usize = 64;
const TIME: Duration = Duration::from_millis(300);
const ROUNDS: usize = 7;

/// Messages a second.
fn stream([from, to]: &[ScalableEndpoint; 2], index: usize, start: &Barrier) -> Result<f64> {
    let (sender, receiver) = (&from.contexts()[index], &to.contexts()[index]);
    let options = SendOptions::to(sender.insert(to.address(), index)?).tag(1);
    let (mut done, mut messages) = (Vec::new(), 0);
    for _ in 0..WINDOW {
        receiver.endpoint.recv(Vec::with_capacity(8).into(), &RecvOptions::new().tag(1))?;
    }
    start.wait();
    let began = Instant::now();
    while began.elapsed() < TIME {
        let sent = (0..WINDOW).take_while(|_| sender.endpoint.inject(&[0; 8], &options).is_ok()).count();
        let goal = messages + sent;
        loop {
            sender.domain.progress();
            receiver.queue.read(&mut done, WINDOW);
            for each in done.drain(..).filter(|each| each.operation == Operation::Recv) {
                each.status?;
                receiver.endpoint.recv(each.memory, &RecvOptions::new().tag(1))?;
                messages += 1;
            }
            if messages == goal {
                break;
            }
        }
    }
    Ok(messages as f64 / began.elapsed().as_secs_f64())
}

fn rate(provider: &str, threads: usize) -> Result<f64> {
    let fabric = ferrofab::open(&Hints::new().provider(provider).source("127.0.0.1"))?;
    let pair = [ScalableEndpoint::open(&*fabric, threads)?, ScalableEndpoint::open(&*fabric, threads)?];
    let (pair, start) = (&pair, &Barrier::new(threads));
    thread::scope(|scope| {
        let running =
            Vec::from_iter((0..threads).map(|index| scope.spawn(move || stream(pair, index, start))));
        running.into_iter().map(|thread| thread.join().expect("the thread has said why it panicked")).sum()
    })
}

fn main() -> Result<()> {
    println!("| provider | one thread, M/s | two threads, M/s | ratio |\n|---|--:|--:|--:|");
    for provider in ["shm", "auto", "tcp"] {
        let round = |_| Ok([rate(provider, 1)?, rate(provider, 2)?]);
        let mut rounds = (0..ROUNDS).map(round).collect::<Result<Vec<_>>>()?;
        rounds.sort_by(|a, b| (a[1] / a[0]).total_cmp(&(b[1] / b[0])));
        let [one, two] = rounds[ROUNDS / 2];
        println!("| {provider} | {:.1} | {:.1} | {:.2} |", one / 1e6, two / 1e6, two / one);
    }
    Ok(())
}
