//! Typed collectives, with threads for ranks.

use std::sync::{Arc, Barrier};

use ferrofab::{AtomicOp, ErrorKind, RecvOptions, Result, SendOptions};
use ferrofab_services::job::{Group, Job, Options};
use ferrofab_sim::{Conditions, Host, Network};

use crate::join::ranks;

/// Runs `body` on every rank of a job, on each provider.
pub fn jobs(size: usize, body: impl Fn(&Job) -> Result<()> + Sync) {
    jobs_with(size, &[], body);
}

pub fn jobs_with(size: usize, settings: &[(&str, &str)], body: impl Fn(&Job) -> Result<()> + Sync) {
    for (hints, _) in crate::providers() {
        // The ranks outnumber the cores.
        let hints =
            settings.iter().fold(hints.set("spin_time", "0"), |hints, (name, value)| hints.set(name, value));
        ranks(
            size,
            |_| hints.clone().into(),
            |job| job.and_then(|job| body(&job).and_then(|()| job.finish())).unwrap(),
        );
    }
}

/// Runs `body` on a simulated network, with so many ranks on each host. It gets its job and its host.
pub fn simulated<T: Send>(size: usize, on_each: usize, body: impl Fn(Job, &Host) -> T + Sync) -> Vec<T> {
    let mut conditions = Conditions::default();
    conditions.real_time = true;
    let network = Network::with(size as u64, conditions);
    let hosts: Vec<_> = (0..size.div_ceil(on_each)).map(|_| Arc::new(network.host())).collect();
    // No rank may need the deadline to find another gone.
    let hints = ferrofab::Hints::new().set("spin_time", "0").set("connect_timeout", "1h");
    let options = |rank: usize| Options::from(hints.clone()).provider(hosts[rank / on_each].clone());
    ranks(size, options, |job| {
        let job = job.unwrap();
        let host = &hosts[job.rank() / on_each];
        body(job, host)
    })
}

fn block_on<T>(future: impl Future<Output = T>) -> T {
    tokio::runtime::Builder::new_current_thread().build().unwrap().block_on(future)
}

fn values(rank: usize, len: usize) -> Vec<i32> {
    (0..len).map(|index| (rank * 1000 + index) as i32).collect()
}

/// Makes every call on parts of `len` elements, blocking and then awaited.
fn check_every_call(group: &Group, len: usize) -> Result<()> {
    let (rank, size, root) = (group.rank(), group.size(), group.size() / 2);
    let part = |of: usize, index: usize| values(of, len * size)[index * len..][..len].to_vec();
    let sum = |index| {
        (0..size).fold(vec![0; len], |sum, of| sum.iter().zip(part(of, index)).map(|(a, b)| a + b).collect())
    };
    let join = |index| (0..size).flat_map(|of| part(of, index)).collect::<Vec<_>>();
    let (one, all) = (|| values(rank, len), || values(rank, len * size));
    let serial = [
        values(root, len),
        if rank == root { sum(0) } else { one() },
        sum(0),
        if rank == root { join(0) } else { Vec::new() },
        part(root, rank),
        join(0),
        sum(rank),
        join(rank),
    ];

    let mut got = [one(), one(), one(), vec![0; serial[3].len()], one(), all(), one(), all()];
    group.barrier()?;
    group.broadcast(&mut got[0], root)?;
    group.reduce(&mut got[1], AtomicOp::Sum, root)?;
    group.allreduce(&mut got[2], AtomicOp::Sum)?;
    group.gather(&one(), &mut got[3], root)?;
    group.scatter(&all(), &mut got[4], root)?;
    group.all_gather(&one(), &mut got[5])?;
    group.reduce_scatter(&all(), &mut got[6], AtomicOp::Sum)?;
    group.all_to_all(&all(), &mut got[7])?;
    assert!(got == serial, "{len} elements on {group:?}");

    let barrier = group.barrier_async();
    let pending = [
        group.broadcast_async(one(), root),
        group.reduce_async(one(), AtomicOp::Sum, root),
        group.allreduce_async(one(), AtomicOp::Sum),
        group.gather_async(one(), root),
        group.scatter_async(all(), len, root),
        group.all_gather_async(one()),
        group.reduce_scatter_async(all(), AtomicOp::Sum),
        group.all_to_all_async(all()),
    ];
    block_on(async {
        for (pending, serial) in pending.into_iter().zip(serial).rev() {
            assert!(pending.await? == serial, "{len} elements awaited on {group:?}");
        }
        barrier.await
    })
}

#[test]
fn every_call_gives_the_serial_result_for_1_to_17_ranks_on_several_hosts() {
    for size in 1..=17 {
        simulated(size, 3, |job, _| check_every_call(job.world(), 3).and(job.finish()).unwrap());
    }
}

#[test]
fn every_call_gives_the_serial_result_at_any_length_and_with_no_room_to_post() {
    jobs(3, |job| [0, 1, 70_001].into_iter().try_for_each(|len| check_every_call(job.world(), len)));
    jobs_with(4, &[("transmit_depth", "1")], |job| check_every_call(job.world(), 600));
}

#[test]
fn subgroups_work_at_once_and_take_nothing_of_each_other_or_of_the_program() {
    jobs(6, |job| {
        let (world, rank) = (job.world(), job.rank());
        job.endpoint().recv(Vec::with_capacity(8).into(), &RecvOptions::new().tag(0).ignore(!0))?;
        let row = world.subgroup(rank / 3 * 3..rank / 3 * 3 + 3)?;
        let column = world.subgroup([rank % 3 + 3, rank % 3])?;
        assert_eq!((row.rank(), column.rank()), (rank % 3, 1 - rank / 3));
        std::thread::scope(|threads| {
            let rows = threads.spawn(|| check_every_call(&row, 5));
            check_every_call(&column, 5).and(rows.join().unwrap())
        })?;

        let twin = column.subgroup([0, 1])?;
        column.send(&[1], 1 - column.rank(), 0)?;
        twin.send(&[2], 1 - twin.rank(), 0)?;
        let (got, status) = twin.recv(vec![0], None, None)?;
        assert_eq!((got, status.rank), (vec![2], 1 - twin.rank()));
        assert_eq!(column.recv(vec![0], None, None)?.0, [1]);

        assert_eq!(job.queue().read(&mut Vec::new(), 1), 0);
        job.endpoint().send(b"own".to_vec().into(), &SendOptions::to(job.peer(rank)).tag(0))?;
        (0..2).try_for_each(|_| job.queue().next_success().map(|done| assert_eq!(done.bytes(), b"own")))
    });
}

#[test]
fn an_awaited_call_goes_on_when_it_is_dropped_or_not_polled() {
    let computed = Barrier::new(2);
    jobs(2, |job| {
        let world = job.world();
        if job.rank() == 0 {
            drop(world.allreduce_async(vec![1_u8; 1 << 20], AtomicOp::Sum));
            computed.wait();
        } else {
            let mut values = vec![2_u8; 1 << 20];
            world.allreduce(&mut values, AtomicOp::Sum)?;
            assert!(values.iter().all(|sum| *sum == 3));
            computed.wait();
        }
        Ok(())
    });
}

#[test]
fn bad_arguments_are_named_and_leave_the_group_in_step() {
    jobs(2, |job| {
        let world = job.world();
        for (error, said) in [
            (world.broadcast(&mut [0], 2).err(), "the root is no rank"),
            (world.allreduce(&mut [0.5], AtomicOp::BitOr).err(), "floats have no bitwise"),
            (
                world.all_gather(&[0_u8; 2], &mut [0; 3]).err(),
                "the output has 3 bytes, and must have 2 for each of 2",
            ),
            (world.all_to_all(&[0_u8; 3], &mut [0; 3]).err(), "the input has 3 bytes"),
            (block_on(world.allreduce_async(vec![0], AtomicOp::Write)).err(), "a reduction is"),
            (world.subgroup([0, 1, 0]).err(), "twice"),
            (world.subgroup([1 - job.rank()]).err(), "only the ranks of a subgroup"),
            (world.subgroup([2]).err(), "a group of 2 has no rank 2"),
        ] {
            assert!(error.as_ref().is_some_and(|error| error.message().contains(said)), "{error:?}");
        }
        check_every_call(world, 1)
    });
}

#[test]
fn ranks_that_differ_in_their_arguments_all_fail() {
    jobs(5, |job| {
        let mut values = vec![0_u8; if job.rank() == 3 { 1 << 20 } else { 8 }];
        let error = job.world().allreduce(&mut values, AtomicOp::Sum).unwrap_err();
        assert!(matches!(error.kind(), ErrorKind::WrongState | ErrorKind::PeerGaveUp), "{error}");
        assert!(job.world().barrier().is_err());
        Ok(())
    });
}

#[test]
fn a_dead_rank_fails_each_call_on_all_the_others_who_go_on_in_a_subgroup() {
    type Call = fn(&Group) -> Result<()>;
    let calls: [Call; 5] = [
        |group| group.broadcast(&mut [0], 0),
        |group| group.reduce(&mut [0], AtomicOp::Sum, 0),
        |group| group.scatter(&[0; 7], &mut [0], 0),
        |group| block_on(group.allreduce_async(vec![0; 1 << 16], AtomicOp::Sum)).map(drop),
        |group| group.window(vec![0], ferrofab::Access::READ).map(drop),
    ];
    let (joined, done) = (Barrier::new(7), Barrier::new(6));
    for call in calls {
        simulated(7, 1, |job, host| {
            joined.wait();
            if job.rank() == 3 {
                return host.kill();
            }
            let error = call(job.world()).unwrap_err();
            assert!(error.message().starts_with("rank 3 has failed"), "{error}");
            assert_eq!((job.failed_rank(), job.world().barrier()), (Some(3), Err(error)));
            check_every_call(&job.world().subgroup([0, 1, 2, 4, 5, 6]).unwrap(), 1).unwrap();
            done.wait();
            assert!(job.finish().is_err());
        });
    }
}

#[test]
fn ranks_whose_call_outlived_a_death_do_not_wait_for_those_that_have_given_up() {
    for delay in 0..8 {
        let done = Barrier::new(5);
        simulated(6, 1, |job, host| {
            let world = job.world();
            if job.rank() == 2 {
                (0..3).for_each(|_| world.barrier().unwrap());
                let _cut_short = world.barrier_async();
                std::thread::sleep(std::time::Duration::from_micros(50 * delay));
                return host.kill();
            }
            while world.barrier().is_ok() {}
            assert_eq!(world.failed_rank(), Some(2));
            world.subgroup([0, 1, 3, 4, 5]).unwrap().barrier().unwrap();
            done.wait();
        });
    }
}
