//! Typed collectives, with threads for ranks.

use std::sync::Barrier;

use ferrofab::{AtomicOp, ErrorKind, RecvOptions, Result, SendOptions};
use ferrofab_services::job::{Group, Job};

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

pub fn block_on<T>(future: impl Future<Output = T>) -> T {
    tokio::runtime::Builder::new_current_thread().build().unwrap().block_on(future)
}

fn values(rank: usize, len: usize) -> Vec<i32> {
    (0..len).map(|index| (rank * 1000 + index) as i32).collect()
}

/// Makes every call on parts of `len` elements, blocking and then awaited.
pub fn check_every_call(group: &Group, len: usize) -> Result<()> {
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
    group.all_reduce(&mut got[2], AtomicOp::Sum)?;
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
        group.all_reduce_async(one(), AtomicOp::Sum),
        group.gather_async(one(), root),
        group.scatter_async(all(), one(), root),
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
            drop(world.all_reduce_async(vec![1_u8; 1 << 20], AtomicOp::Sum));
            computed.wait();
        } else {
            let mut values = vec![2_u8; 1 << 20];
            world.all_reduce(&mut values, AtomicOp::Sum)?;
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
            (world.all_reduce(&mut [0.5], AtomicOp::BitOr).err(), "floats have no bitwise"),
            (
                world.all_gather(&[0_u8; 2], &mut [0; 3]).err(),
                "the output has 3 bytes, and must have 2 for each of 2",
            ),
            (world.all_to_all(&[0_u8; 3], &mut [0; 3]).err(), "the input has 3 bytes"),
            (block_on(world.all_reduce_async(vec![0], AtomicOp::Write)).err(), "a reduction is"),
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
        let error = job.world().all_reduce(&mut values, AtomicOp::Sum).unwrap_err();
        // A rank may see another give up before it hears why.
        let named = job.all_gather(&[u8::from(error.kind() == ErrorKind::WrongState)])?;
        assert!(named.contains(&vec![1]), "{error}");
        assert!(job.world().barrier().is_err());
        Ok(())
    });
}
