//! Every call against a serial result, over a model network that has no buffers and takes transfers in a random order.

use std::collections::{BTreeMap, VecDeque};

use ferrofab_collective::{Call, Collective, Failure, Reduction, Transfer};
use ferrofab_core::{AtomicOp, Datatype, Element, ErrorKind};

/// The host of each rank: one for all, runs of three, and dealt round.
const PLACEMENTS: [fn(usize) -> usize; 3] = [|_| 0, |rank| rank / 3, |rank| rank % 3];

fn calls(root: usize) -> [Call; 9] {
    let reduction = Reduction::new(AtomicOp::Sum, Datatype::U64).unwrap();
    [
        Call::Barrier,
        Call::Broadcast { root },
        Call::Reduce { root, reduction },
        Call::Allreduce(reduction),
        Call::Gather { root },
        Call::Scatter { root },
        Call::AllGather,
        Call::ReduceScatter(reduction),
        Call::AllToAll,
    ]
}

type Outcome = Option<Result<(), Failure>>;

struct Group {
    ranks: Vec<Collective>,
    random: fastrand::Rng,
    /// A rank, and the number of transfers that it posts before it dies.
    victim: Option<(usize, usize)>,
    /// The sender and receiver of every message of the last call.
    messages: Vec<(usize, usize)>,
}

impl Group {
    fn new(size: usize, host: fn(usize) -> usize) -> Self {
        let ranks =
            (0..size).map(|rank| Collective::new(rank, (0..size).map(host)).sharing_memory(true)).collect();
        Self { ranks, random: fastrand::Rng::with_seed(size as u64), victim: None, messages: Vec::new() }
    }

    /// Runs the calls that have been started until nothing can move.
    fn run(&mut self) -> Vec<Outcome> {
        // The sends and the receives from one rank to another.
        let mut posted = BTreeMap::<(usize, usize), [VecDeque<Transfer>; 2]>::new();
        let mut due: Vec<usize> = (0..self.ranks.len()).collect();
        self.messages.clear();
        loop {
            for rank in due.drain(..) {
                while self.victim != Some((rank, 0))
                    && let Some(transfer) = self.ranks[rank].next_transfer()
                {
                    match transfer.stamp {
                        Some(_) => posted.entry((rank, transfer.rank)).or_default()[0].push_back(transfer),
                        None => posted.entry((transfer.rank, rank)).or_default()[1].push_back(transfer),
                    }
                    self.victim.iter_mut().filter(|victim| victim.0 == rank).for_each(|victim| victim.1 -= 1);
                }
            }
            posted.retain(|_, sides| sides.iter().any(|side| !side.is_empty()));
            let dead = |rank| self.victim == Some((rank, 0));
            let ready = posted.iter_mut().filter(|((from, to), [sends, receives])| {
                dead(*from) || dead(*to) || !(sends.is_empty() || receives.is_empty())
            });
            let Some((&(from, to), [sends, receives])) = self.random.choice(ready.collect::<Vec<_>>()) else {
                return self.ranks.iter().map(Collective::outcome).collect();
            };
            due.extend([from, to]);
            if dead(from) || dead(to) {
                sends.drain(..).for_each(|send| self.ranks[from].lost(send.id));
                receives.drain(..).for_each(|receive| self.ranks[to].lost(receive.id));
                continue;
            }
            let (send, receive) = (sends.pop_front().unwrap(), receives.pop_front().unwrap());
            let len = send.memory.len().min(receive.memory.capacity());
            // SAFETY: both are valid until their ends are reported.
            unsafe { send.memory.as_ptr().copy_to_nonoverlapping(receive.memory.as_ptr(), len) };
            self.ranks[from].sent();
            self.ranks[to].received(receive.id, send.stamp.unwrap(), send.memory.len());
            self.messages.push((from, to));
        }
    }

    /// Makes `call` on blocks of `len` words, and checks the output of each rank on which it succeeds.
    fn check(&mut self, call: Call, len: usize, in_place: bool) -> Vec<Outcome> {
        let size = self.ranks.len();
        let mut words = |count: usize| -> Vec<u64> {
            let first = self.random.u64(..1 << 40);
            (first..first + count as u64).collect()
        };
        let inputs: Vec<_> = (0..size).map(|rank| words(call.blocks(rank, size).0 * len)).collect();
        let before: Vec<_> = (0..size).map(|rank| words(call.blocks(rank, size).1 * len)).collect();
        let (lent, mut outputs) = (inputs.clone(), before.clone());
        for (rank, output) in outputs.iter_mut().enumerate() {
            let in_place = in_place && !output.is_empty();
            if in_place {
                output.copy_from_slice(&inputs[rank]);
            }
            let output = output.as_mut_ptr().cast::<u8>();
            let input = if in_place { output } else { lent[rank].as_ptr().cast() };
            // SAFETY: the lengths are those of `blocks`, and both outlive the run.
            unsafe { self.ranks[rank].start(call, 8 * len, input, output) }.unwrap();
        }
        let outcomes = self.run();
        assert!(lent == inputs, "{call:?} wrote its input");
        let block = |of: usize, index: usize| &inputs[of][index * len..][..len];
        let sum = |index: usize| {
            (0..size)
                .fold(vec![0; len], |sum, of| sum.iter().zip(block(of, index)).map(|(a, b)| a + b).collect())
        };
        let join = |index: usize| (0..size).map(|of| block(of, index)).collect::<Vec<_>>().concat();
        let mut total = None;
        for rank in (0..size).filter(|rank| outcomes[*rank] == Some(Ok(())) && !outputs[*rank].is_empty()) {
            let serial = match call {
                Call::Barrier => Vec::new(),
                Call::Broadcast { root } => before[root].clone(),
                Call::Reduce { .. } | Call::Allreduce(_) => total.get_or_insert_with(|| sum(0)).clone(),
                Call::Gather { .. } | Call::AllGather => join(0),
                Call::Scatter { root } => block(root, rank).to_vec(),
                Call::ReduceScatter(_) => sum(rank),
                Call::AllToAll => join(rank),
            };
            assert!(outputs[rank] == serial, "{call:?} of {len} words on rank {rank} of {size}");
        }
        outcomes
    }
}

fn all_succeed(outcomes: &[Outcome]) -> bool {
    outcomes.iter().all(|outcome| *outcome == Some(Ok(())))
}

/// Lengths in words on both sides of every change of algorithm.
fn lengths(call: Call) -> [usize; 4] {
    let cut = matches!(call, Call::Broadcast { .. } | Call::Reduce { .. } | Call::Allreduce(_));
    [0, 1, 35, if cut { 4099 } else { 257 }]
}

#[test]
fn every_call_gives_the_serial_result() {
    for (size, host) in (1..=17).flat_map(|size| PLACEMENTS.map(|host| (size, host))) {
        let mut group = Group::new(size, host);
        for (index, root) in [0, size / 2, size - 1].into_iter().enumerate() {
            for call in calls(root).into_iter().filter(|call| index == 0 || !calls(0).contains(call)) {
                for len in lengths(call) {
                    assert!(all_succeed(&group.check(call, len, false)), "{call:?} of {len} among {size}");
                    if matches!(call, Call::Reduce { .. } | Call::Allreduce(_)) {
                        assert!(all_succeed(&group.check(call, len, true)), "{call:?} of {len} among {size}");
                    }
                }
            }
        }
    }
}

#[test]
fn a_reduction_of_several_slices_gives_the_serial_result() {
    for (size, host) in [2, 3, 5].into_iter().flat_map(|size| PLACEMENTS.map(|host| (size, host))) {
        let mut group = Group::new(size, host);
        for (call, in_place) in calls(1)[2..4].iter().flat_map(|call| [(*call, false), (*call, true)]) {
            assert!(all_succeed(&group.check(call, (64 << 10) + 1, in_place)), "{call:?} among {size}");
        }
    }
}

#[test]
fn a_rank_that_dies_at_any_step_hangs_nobody_and_fails_the_next_call_on_all() {
    for (size, host) in [2, 3, 7, 10].into_iter().flat_map(|size| PLACEMENTS.map(|host| (size, host))) {
        for (call, victim) in calls(1).into_iter().flat_map(|call| (0..size).map(move |rank| (call, rank))) {
            let lost = Some(Err(Failure::Lost(victim)));
            let survivors = |mut outcomes: Vec<Outcome>| {
                outcomes.remove(victim);
                outcomes
            };
            for step in 0.. {
                let mut group = Group::new(size, host);
                group.victim = Some((victim, step));
                let len = if victim == size / 2 { lengths(call)[3] } else { 1 };
                let outcomes = survivors(group.check(call, len, false));
                assert!(
                    outcomes.iter().all(|it| *it == lost || (step > 0 && *it == Some(Ok(())))),
                    "{call:?}"
                );
                if group.victim != Some((victim, 0)) {
                    break;
                }
                group.ranks[victim] = Collective::new(victim, 0..size);
                assert!(survivors(group.check(call, 1, false)).iter().all(|it| *it == lost), "{call:?}");
            }
        }
    }
}

#[test]
fn a_sum_of_floats_has_the_same_bits_on_every_rank() {
    let call = Call::Allreduce(Reduction::new(AtomicOp::Sum, Datatype::F64).unwrap());
    for (size, host) in (2..=17).flat_map(|size| PLACEMENTS.map(|host| (size, host))) {
        let mut group = Group::new(size, host);
        for len in [50, 4099] {
            let mut value = || (group.random.f64() - 0.5) * 10_f64.powi(group.random.i32(-8..8));
            let mut values: Vec<Vec<f64>> = (0..size).map(|_| (0..len).map(|_| value()).collect()).collect();
            let serial: f64 = values.iter().map(|own| own[0]).sum();
            for (rank, own) in group.ranks.iter_mut().zip(&mut values) {
                let own = own.as_mut_ptr().cast();
                // SAFETY: it is one block, and outlives the run.
                unsafe { rank.start(call, 8 * len, own, own) }.unwrap();
            }
            assert!(all_succeed(&group.run()));
            assert!(values.iter().all(|own| f64::bytes_of(own) == f64::bytes_of(&values[0])));
            assert!((values[0][0] - serial).abs() < 1e-6);
        }
    }
}

#[test]
fn only_leaders_talk_across_hosts() {
    let mut group = Group::new(16, |rank| rank / 4);
    for call in calls(0) {
        if !matches!(call, Call::Gather { .. } | Call::Scatter { .. } | Call::AllToAll) {
            // Long enough for the cut algorithms on each host.
            assert!(all_succeed(&group.check(call, 4099, false)));
            let mut crossing = group.messages.iter().filter(|(from, to)| from / 4 != to / 4);
            assert!(crossing.all(|(from, to)| from % 4 == 0 && to % 4 == 0), "{call:?}");
        }
    }
}

#[test]
fn unlike_calls_and_bad_arguments_fail() {
    let [sum, max] = [AtomicOp::Sum, AtomicOp::Max].map(|op| Reduction::new(op, Datatype::U64).unwrap());
    let mut memory = [[0_u8; 16]; 2];
    let mut start = |group: &mut Group, rank: usize, call, len| {
        let own = memory[rank].as_mut_ptr();
        // SAFETY: no call here has more than one block of 16 bytes.
        unsafe { group.ranks[rank].start(call, len, own, own) }.map_err(|fault| fault.kind())
    };
    for (other, len) in [(Call::Allreduce(sum), 16), (Call::Allreduce(max), 8), (Call::Barrier, 0)] {
        let mut group = Group::new(2, |_| 0);
        assert_eq!(start(&mut group, 0, Call::Broadcast { root: 2 }, 8), Err(ErrorKind::InvalidArgument));
        assert_eq!(start(&mut group, 0, Call::Allreduce(sum), 7), Err(ErrorKind::InvalidArgument));
        start(&mut group, 0, Call::Allreduce(sum), 8).unwrap();
        assert_eq!(start(&mut group, 0, Call::Barrier, 0), Err(ErrorKind::WrongState));
        start(&mut group, 1, other, len).unwrap();
        assert_eq!(group.run(), [1, 0].map(|rank| Some(Err(Failure::Mismatch(rank)))));
    }
}
