//! A thousand ranks on the simulated network, all driven by one thread.

use std::time::Duration;

use ferrofab::{AtomicOp, Datatype, Hints};
use ferrofab_collective::{Call, Reduction};
use ferrofab_sim::{Host, Network};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::*;

const SIZE: usize = 1000;
const ON_EACH_HOST: usize = 20;
/// Ranks with a host each, which take turns at being killed.
const VICTIMS: usize = 24;
/// The victim's rank in each group. It is between two hosts, and leads its own.
const VICTIM: usize = 500;
/// The longest that a packet travels, so each takes a call one message further.
const STEP: Duration = Duration::from_micros(50);

struct Cluster {
    network: Network,
    hosts: Vec<Host>,
    placement: Hosts,
    hubs: Vec<Arc<Hub>>,
    groups: u32,
}

/// A rank's hub, and its place for the group.
type Seat = (Arc<Hub>, usize);

impl Cluster {
    fn new() -> Self {
        // Each rank has two queues, and each of those a descriptor.
        let most = getrlimit(Resource::Nofile).maximum;
        setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most }).unwrap();
        let network = Network::new(18);
        let host_of =
            (0..SIZE - 1).map(|rank| rank / ON_EACH_HOST).chain((SIZE / ON_EACH_HOST..).take(VICTIMS));
        let host_of: Vec<u32> = host_of.map(|host| host as u32).collect();
        let (mut hosts, mut hubs, mut shared) = (Vec::new(), Vec::new(), Vec::new());
        for ranks in host_of.chunk_by(|one, other| one == other) {
            let host = network.host();
            let fabric = host.open(&Hints::new()).unwrap();
            let domain = fabric.domain().unwrap();
            let directory = Directory::new(domain.address_vector().unwrap(), host_of.len());
            let open = |_| Hub::open_on(&*fabric, domain.clone(), directory.clone(), Duration::ZERO).unwrap();
            hubs.extend(ranks.iter().map(open));
            shared.push(directory);
            hosts.push(host);
        }
        for (rank, hub) in hubs.iter().enumerate() {
            let address = hub.address().unwrap();
            shared.iter_mut().for_each(|directory| directory.insert(rank, &address).unwrap());
        }
        for (hub, host) in hubs.iter().zip(&host_of) {
            hub.lock().get().operations.outbox.directory = shared[*host as usize].clone();
        }
        Self {
            network,
            hosts,
            placement: Hosts { numbers: host_of, share_memory: false },
            hubs,
            groups: tags::WORLD,
        }
    }

    /// A new group of the lasting ranks and one victim.
    fn group(&mut self, victim: usize) -> Vec<Seat> {
        let mut ranks: Vec<u32> = (0..SIZE as u32 - 1).collect();
        ranks.insert(VICTIM, (SIZE - 1 + victim) as u32);
        let members = Arc::new(Members::listed(ranks).unwrap());
        self.groups += 1;
        let seat = |rank| {
            let hub = &self.hubs[members.in_job(rank)];
            let mut guard = hub.lock();
            let State { calls, operations, .. } = guard.get();
            (hub.clone(), calls.open(operations, (self.groups, rank), members.clone(), &self.placement))
        };
        (0..SIZE).map(seat).collect()
    }

    /// Makes `call` on blocks of one word, and runs `before` each step. Gives the results of the ranks in `seats`.
    fn call(
        &self,
        seats: &[(usize, &Seat)],
        call: Call,
        mut before: impl FnMut(usize),
    ) -> Vec<Result<Vec<u64>>> {
        let start = |(rank, (hub, group)): &(usize, &Seat)| {
            let (inputs, outputs) = call.blocks(*rank, SIZE);
            let words = |count| (0..count).map(|index| word(*rank, index)).collect();
            let memory = (Some(words(inputs)), words(outputs));
            let mut guard = hub.lock();
            let State { calls, operations, .. } = guard.get();
            calls.enqueue(operations, *group, OwnedCall::new((call, 8), memory, (*rank, SIZE)).unwrap())
        };
        let keys: Vec<_> = seats.iter().map(start).collect();
        for step in 0..1000 {
            before(step);
            self.network.advance(STEP);
            let mut open = 0;
            for ((_, (hub, _)), key) in seats.iter().zip(&keys) {
                let mut guard = hub.lock();
                let state = guard.get();
                while hub.turns(state, 1) {}
                if step % 32 == 31 {
                    hub.check(state);
                }
                open += usize::from(state.operations.is_open(*key));
            }
            if open == 0 {
                let ended = seats
                    .iter()
                    .zip(keys)
                    .map(|((_, (hub, _)), key)| hub.lock().get().operations.take(key).unwrap());
                return ended.map(|ended| ended.map(|memory| memory.into_vec().unwrap())).collect();
            }
        }
        panic!("{call:?} hangs");
    }
}

fn word(rank: usize, index: usize) -> u64 {
    (rank * SIZE + index) as u64
}

fn serial(call: Call, rank: usize) -> Vec<u64> {
    let of_all = |index| (0..SIZE).map(move |of| word(of, index));
    match call {
        _ if call.blocks(rank, SIZE).1 == 0 => Vec::new(),
        Call::Barrier => Vec::new(),
        Call::Broadcast { root } => vec![word(root, 0)],
        Call::Reduce { .. } | Call::Allreduce(_) => vec![word(SIZE * (SIZE - 1) / 2, 0)],
        Call::Gather { .. } | Call::AllGather => of_all(0).collect(),
        Call::Scatter { root } => vec![word(root, rank)],
        Call::ReduceScatter(_) => vec![of_all(rank).sum()],
        Call::AllToAll => of_all(rank).collect(),
    }
}

#[test]
fn a_thousand_ranks_get_serial_results_and_all_learn_of_a_rank_killed_at_any_step() {
    let mut cluster = Cluster::new();
    let (reduction, root) = (Reduction::new(AtomicOp::Sum, Datatype::U64).unwrap(), 333);
    let allreduce = Call::Allreduce(reduction);
    let seats = cluster.group(0);
    let seats: Vec<_> = seats.iter().enumerate().collect();
    for call in [
        Call::Barrier,
        Call::Broadcast { root },
        Call::Reduce { root, reduction },
        allreduce,
        Call::Gather { root },
        Call::Scatter { root },
        Call::AllGather,
        Call::ReduceScatter(reduction),
        Call::AllToAll,
    ] {
        let results = cluster.call(&seats, call, |_| {});
        assert!((0..SIZE).all(|rank| results[rank] == Ok(serial(call, rank))), "{call:?}");
    }

    for victim in 0..VICTIMS {
        let seats = cluster.group(victim);
        let all: Vec<_> = seats.iter().enumerate().collect();
        // Links are made first, so that the steps below are the call's own.
        assert!(cluster.call(&all, allreduce, |_| {}).iter().all(Result::is_ok));
        let (host, mut killed) = (&cluster.hosts[SIZE / ON_EACH_HOST + victim], false);
        let mut results = cluster.call(&all, allreduce, |step| {
            if step == victim {
                host.kill();
                killed = true;
            }
        });
        if !killed {
            return assert!(victim > 6, "the call took only {victim} steps");
        }
        results.remove(VICTIM).ok();
        let blames = |result: &Result<_>| {
            result.as_ref().is_err_and(|it| it.message().starts_with("rank 500 has failed"))
        };
        assert!(
            results.iter().all(|result| blames(result) || *result == Ok(serial(allreduce, 0))),
            "step {victim}"
        );
        let survivors: Vec<_> = all.into_iter().filter(|(rank, _)| *rank != VICTIM).collect();
        assert!(cluster.call(&survivors, allreduce, |_| {}).iter().all(blames), "after step {victim}");
    }
    panic!("the call has more steps than there are victims");
}
