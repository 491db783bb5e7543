//! One round of `cargo xtask bench threads`: prints the messages a second of all threads together.
//!
//! Each thread streams 8-byte tagged messages between two endpoints of its own, and drives both, so that two threads need
//! only two cores. The second argument says what the threads' senders share, and likewise their receivers.
//! `peers/ucx_threads.c` does the same on UCX.

use std::sync::{Arc, Barrier};
use std::thread;
use std::time::{Duration, Instant};

use ferrofab::{
    CompletionQueue, Domain, Endpoint, EndpointConfig, Fabric, Hints, Peer, RecvOptions, Result,
    ScalableEndpoint, SendOptions,
};

const WINDOW: usize = 64;
const TIME: Duration = Duration::from_millis(200);

/// One thread's endpoints.
struct Stream {
    sender: Arc<dyn Endpoint>,
    sender_domain: Arc<dyn Domain>,
    peer: Peer,
    receiver: Arc<dyn Endpoint>,
    queue: Arc<dyn CompletionQueue>,
}

impl Stream {
    fn between([from, to]: &[Arc<dyn Domain>; 2]) -> Result<Self> {
        let queue = to.completion_queue()?;
        let senders = to.address_vector()?;
        let receiver = to.endpoint(&EndpointConfig::rdm(&senders, &queue))?;
        let peers = from.address_vector()?;
        let sender = from.endpoint(&EndpointConfig::rdm(&peers, &from.completion_queue()?))?;
        senders.insert(&sender.address()?)?;
        Ok(Self {
            sender,
            sender_domain: from.clone(),
            peer: peers.insert(&receiver.address()?)?,
            receiver,
            queue,
        })
    }

    fn on_context([from, to]: &[ScalableEndpoint; 2], index: usize) -> Result<Self> {
        let (from, to) = (&from.contexts()[index], &to.contexts()[index]);
        to.peers.insert(&from.endpoint.address()?)?;
        Ok(Self {
            sender: from.endpoint.clone(),
            sender_domain: from.domain.clone(),
            peer: from.peers.insert(&to.endpoint.address()?)?,
            receiver: to.endpoint.clone(),
            queue: to.queue.clone(),
        })
    }

    /// Messages a second.
    fn run(&self, start: &Barrier) -> Result<f64> {
        let (to, any) = (SendOptions::to(self.peer).tag(1), RecvOptions::new().tag(1));
        let (mut done, mut messages) = (Vec::new(), 0);
        for _ in 0..WINDOW {
            self.receiver.recv(Vec::with_capacity(8).into(), &any)?;
        }
        start.wait();
        let began = Instant::now();
        while began.elapsed() < TIME {
            let goal =
                messages + (0..WINDOW).take_while(|_| self.sender.inject(&[0; 8], &to).is_ok()).count();
            loop {
                self.sender_domain.progress();
                self.queue.read(&mut done, WINDOW);
                for each in done.drain(..) {
                    each.status?;
                    self.receiver.recv(each.memory, &any)?;
                    messages += 1;
                }
                if messages == goal {
                    break;
                }
            }
        }
        Ok(messages as f64 / began.elapsed().as_secs_f64())
    }
}

fn streams(fabric: &dyn Fabric, layout: &str) -> Result<Vec<Stream>> {
    let domains = || -> Result<_> { Ok([fabric.domain()?, fabric.domain()?]) };
    Ok(match layout {
        "alone" => vec![Stream::between(&domains()?)?],
        "shared" => {
            let domains = domains()?;
            vec![Stream::between(&domains)?, Stream::between(&domains)?]
        }
        "contexts" => {
            let pair = [ScalableEndpoint::open(fabric, 2)?, ScalableEndpoint::open(fabric, 2)?];
            vec![Stream::on_context(&pair, 0)?, Stream::on_context(&pair, 1)?]
        }
        "apart" => vec![Stream::between(&domains()?)?, Stream::between(&domains()?)?],
        other => panic!("no layout is called {other:?}"),
    })
}

fn main() -> Result<()> {
    let [_, provider, layout] = &std::env::args().collect::<Vec<_>>()[..] else {
        eprintln!("Run `cargo xtask bench threads`.");
        return Ok(());
    };
    let fabric = ferrofab::open(&Hints::new().provider(provider).source("127.0.0.1"))?;
    let streams = streams(&*fabric, layout)?;
    let start = &Barrier::new(streams.len());
    let rate = thread::scope(|scope| {
        let running = Vec::from_iter(streams.iter().map(|stream| scope.spawn(move || stream.run(start))));
        let rates =
            running.into_iter().map(|thread| thread.join().expect("the thread has said why it panicked"));
        rates.sum::<Result<f64>>()
    })?;
    println!("{rate}");
    Ok(())
}
