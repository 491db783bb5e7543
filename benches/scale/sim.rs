//! Thousands of endpoints on the simulated network: linked as a job's collectives link them, and all to one.

use std::sync::Arc;
use std::time::{Duration, Instant};

use ferrofab::{CompletionQueue, Endpoint, EndpointConfig, Hints, Operation, Peer, RecvOptions, SendOptions};
use ferrofab_sim::Network;

use crate::{Result, heap};

/// They share a domain, because each domain takes two real descriptors.
const ON_EACH_HOST: usize = 100;

struct Cluster {
    network: Network,
    endpoints: Vec<Arc<dyn Endpoint>>,
    queues: Vec<Arc<dyn CompletionQueue>>,
}

impl Cluster {
    /// Each host's address vector has every endpoint.
    fn new(size: usize) -> Result<Self> {
        let (network, mut endpoints, mut queues, mut vectors) =
            (Network::new(1), Vec::new(), Vec::new(), Vec::new());
        for _ in 0..size / ON_EACH_HOST {
            let domain = network.host().open(&Hints::new())?.domain()?;
            let (peers, queue) = (domain.address_vector()?, domain.completion_queue()?);
            for _ in 0..ON_EACH_HOST {
                endpoints.push(domain.endpoint(&EndpointConfig::rdm(&peers, &queue))?);
            }
            vectors.push(peers);
            queues.push(queue);
        }
        for endpoint in &endpoints {
            let address = endpoint.address()?;
            vectors.iter().try_for_each(|peers| peers.insert(&address).map(drop))?;
        }
        Ok(Self { network, endpoints, queues })
    }

    /// Sends each pair's sender's number to its receiver, and checks that it comes from there.
    fn exchange(&self, pairs: &[(usize, usize)]) -> Result {
        for &(from, to) in pairs {
            self.endpoints[to].recv(Vec::with_capacity(8).into(), &RecvOptions::new())?;
            let options = SendOptions::to(Peer::from_index(to as u32));
            self.endpoints[from].send((from as u32).to_le_bytes().to_vec().into(), &options)?;
        }
        let (mut left, mut completions) = (2 * pairs.len(), Vec::new());
        while left > 0 {
            for queue in &self.queues {
                left -= queue.read(&mut completions, usize::MAX);
            }
            for done in completions.drain(..) {
                let done = done.success()?;
                let sender = done.peer.map(|peer| peer.index().to_le_bytes());
                if done.operation == Operation::Recv && sender.is_none_or(|sender| sender != done.bytes()) {
                    return Err(format!("a message came from the wrong peer: {done:?}").into());
                }
            }
            self.network.advance(Duration::from_micros(50));
        }
        Ok(())
    }
}

pub fn table() -> Result {
    println!(
        "| endpoints | pattern | links | time for each, µs | heap for each end, B |\n|--:|---|--:|--:|--:|"
    );
    for size in [1000, 10_000] {
        let distances = || (0..).map(|round| 1 << round).take_while(move |distance| *distance < size);
        let neighbours = distances().flat_map(|by| (0..size).map(move |from| (from, (from + by) % size)));
        let star = (1..size).map(|from| (from, 0));
        for (pattern, pairs) in
            [("a job's collectives", Vec::from_iter(neighbours)), ("all to one", star.collect())]
        {
            let cluster = Cluster::new(size)?;
            let (before, start, links) = (heap(), Instant::now(), pairs.len() as f64);
            cluster.exchange(&pairs)?;
            let (time, bytes) =
                (start.elapsed().as_secs_f64() * 1e6 / links, (heap() - before) / links / 2.0);
            println!("| {size} | {pattern} | {links} | {time:.0} | {bytes:.0} |");
            // Closing one endpoint after another would only add to the run's time.
            std::mem::forget(cluster);
        }
    }
    Ok(())
}
