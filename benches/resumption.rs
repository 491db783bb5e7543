//! What resumption costs on tcp: the same work between two threads over loopback, with it and without it in turn.

use std::sync::Arc;
use std::thread;
use std::time::Instant;

use ferrofab::{
    Completion, CompletionQueue, Endpoint, EndpointConfig, Hints, Memory, Peer, RecvOptions, SendOptions,
};

const ROUNDS: usize = 15;
/// The messages of a burst, their size, and the bursts that are timed. A burst of one is answered with as much.
const WORK: [(usize, usize, u32); 6] =
    [(1, 8, 5000), (1, 64 << 10, 2000), (1, 1 << 20, 200), (64, 8, 2000), (64, 4096, 500), (8, 1 << 20, 40)];

struct Side {
    endpoint: Arc<dyn Endpoint>,
    queue: Arc<dyn CompletionQueue>,
    peer: Peer,
    done: Vec<Completion>,
}

impl Side {
    fn pair(resume_timeout: &str) -> [Self; 2] {
        let hints = Hints::new().provider("tcp").source("127.0.0.1").set("resume_timeout", resume_timeout);
        let ends = [(); 2].map(|()| {
            let domain = ferrofab::open(&hints).unwrap().domain().unwrap();
            let (peers, queue) = (domain.address_vector().unwrap(), domain.completion_queue().unwrap());
            (domain.endpoint(&EndpointConfig::rdm(&peers, &queue)).unwrap(), queue, peers)
        });
        [0, 1].map(|own| {
            let (endpoint, queue, peers) = ends[own].clone();
            let peer = peers.insert(&ends[1 - own].0.address().unwrap()).unwrap();
            Self { endpoint, queue, peer, done: Vec::new() }
        })
    }

    /// Sends all of `buffers`, or receives into them, and gets them back.
    fn transfer(&mut self, buffers: &mut Vec<Memory>, sends: bool) {
        let count = buffers.len();
        for memory in buffers.drain(..) {
            match sends {
                true => self.endpoint.send(memory, &SendOptions::to(self.peer)).unwrap(),
                false => self.endpoint.recv(memory, &RecvOptions::new()).unwrap(),
            }
        }
        while self.done.len() < count {
            self.queue.read(&mut self.done, count);
        }
        buffers.extend(self.done.drain(..).inspect(|done| done.status.unwrap()).map(|done| done.memory));
    }

    /// Returns the microseconds for each message.
    fn time(&mut self, (count, size, bursts): (usize, usize, u32), leads: bool) -> f64 {
        let buffers = |count, size| Vec::from_iter((0..count).map(|_| Memory::from(vec![1; size])));
        let (mut burst, mut answer) = (buffers(count, size), buffers(1, if count == 1 { size } else { 1 }));
        let mut start = Instant::now();
        for number in 0..bursts + bursts / 10 {
            start = if number == bursts / 10 { Instant::now() } else { start };
            self.transfer(&mut burst, leads);
            self.transfer(&mut answer, !leads);
        }
        start.elapsed().as_secs_f64() * 1e6 / f64::from(bursts) / count.max(2) as f64
    }
}

fn median(mut figures: Vec<f64>) -> f64 {
    figures.sort_by(f64::total_cmp);
    figures[figures.len() / 2]
}

fn main() {
    println!("| burst | bytes | off, µs | on, µs | cost |\n|--:|--:|--:|--:|--:|");
    for work in WORK {
        let rounds = Vec::from_iter((0..ROUNDS).map(|_| {
            ["", "10s"].map(|resume_timeout| {
                let [mut near, mut far] = Side::pair(resume_timeout);
                thread::scope(|scope| {
                    scope.spawn(|| far.time(work, false));
                    near.time(work, true)
                })
            })
        }));
        let [off, on] = [0, 1].map(|side| median(rounds.iter().map(|round| round[side]).collect()));
        let cost = 100.0 * median(rounds.iter().map(|[off, on]| on / off - 1.0).collect());
        println!("| {} | {} | {off:.2} | {on:.2} | {cost:+.0}% |", work.0, work.1);
    }
}
