//! Jobs on the simulated network, where ranks have several hosts and can be killed.

use std::sync::{Arc, Barrier};

use ferrofab::{AtomicOp, ErrorKind, Result};
use ferrofab_services::job::{Group, Job, Options, Request};
use ferrofab_sim::{Conditions, Host, Network};

use crate::collectives::{block_on, check_every_call};
use crate::join::ranks;

/// Runs `body` on a simulated network, with so many ranks on each host. It gets its job and its host.
fn simulated<T: Send>(size: usize, on_each: usize, body: impl Fn(Job, &Host) -> T + Sync) -> Vec<T> {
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

#[test]
fn every_call_gives_the_serial_result_for_1_to_17_ranks_on_several_hosts() {
    for size in 1..=17 {
        simulated(size, 3, |job, _| check_every_call(job.world(), 3).and(job.finish()).unwrap());
    }
}

#[test]
fn a_dead_rank_fails_each_call_on_all_the_others_who_go_on_in_a_subgroup() {
    type Call = fn(&Group) -> Result<()>;
    let calls: [Call; 5] = [
        |group| group.broadcast(&mut [0], 0),
        |group| group.reduce(&mut [0], AtomicOp::Sum, 0),
        |group| group.scatter(&[0; 7], &mut [0], 0),
        |group| block_on(group.all_reduce_async(vec![0; 1 << 16], AtomicOp::Sum)).map(drop),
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

#[test]
fn whatever_waits_for_a_dead_rank_fails_and_names_it() {
    let (joined, done) = (Barrier::new(8), Barrier::new(7));
    simulated(8, 1, |job, host| {
        let (world, rank) = (job.world(), job.rank());
        joined.wait();
        if rank == 0 {
            return host.kill();
        }
        // Some have a link to it, and some none. The receive from a live rank must not hold the scope up.
        let (mut one, mut other) = ([0], [0]);
        let error = world.scope(|scope| {
            scope.recv(&mut one, rank, 0)?;
            scope.recv(&mut other, (rank < 4).then_some(0), 1).map(drop)
        });
        assert!(error.as_ref().unwrap_err().message().starts_with("receiving from rank 0: "), "{error:?}");
        assert!(world.send(&[0], 0, 0).is_err() && world.recv(&mut one, 0, 0).is_err());
        done.wait();
    });
}

#[test]
fn ranks_in_a_call_do_not_wait_for_one_that_learnt_of_a_death_from_a_message() {
    let (joined, done) = (Barrier::new(4), Barrier::new(3));
    simulated(4, 1, |job, host| {
        let world = job.world();
        joined.wait();
        match job.rank() {
            3 => return host.kill(),
            2 => assert!(world.recv(&mut [0], 3, 0).is_err()),
            _ => assert!(world.all_reduce(&mut [0], AtomicOp::Sum).is_err()),
        }
        world.subgroup([0, 1, 2]).unwrap().barrier().unwrap();
        done.wait();
    });
}

#[test]
fn a_rank_that_finishes_fails_the_call_that_waits_for_it() {
    simulated(3, 1, |job, _| {
        job.world().barrier().unwrap();
        if job.rank() != 1 {
            assert_eq!(job.world().barrier().unwrap_err().kind(), ErrorKind::WrongState);
        }
        assert_eq!(job.world().failed_rank(), (job.rank() != 1).then_some(1));
        job.finish().unwrap();
    });
}

#[test]
fn a_spare_receive_is_cancelled_and_a_finished_one_keeps_its_message() {
    simulated(1, 1, |job, _| {
        let world = job.world();
        let ends = world.scope(|scope| {
            let requests = [scope.recv(vec![0], 0, 1)?, scope.recv(vec![0], 0, 2)?];
            scope.send(vec![7], 0, 2)?;
            assert_eq!(Request::wait_any(&requests), Some(1));
            Ok(requests.map(|request| request.cancel().unwrap().map(|(values, _)| values)))
        });
        assert_eq!(ends, Ok([None, Some(vec![7])]));
    });
}

#[test]
fn a_death_at_any_point_of_making_subgroups_fails_them_on_all_the_others() {
    for delay in 0..24 {
        let (joined, done) = (Barrier::new(5), Barrier::new(4));
        simulated(5, 1, |job, host| {
            let world = job.world();
            let make_until_it_fails = || while world.subgroup(0..5).and_then(|all| all.barrier()).is_ok() {};
            joined.wait();
            if job.rank() == 3 {
                return std::thread::scope(|threads| {
                    threads.spawn(make_until_it_fails);
                    std::thread::sleep(std::time::Duration::from_micros(130 * delay));
                    host.kill();
                });
            }
            make_until_it_fails();
            world.subgroup([0, 1, 2, 4]).unwrap().barrier().unwrap();
            done.wait();
        });
    }
}

#[test]
fn a_rank_that_finishes_after_a_death_frees_those_that_wait_in_a_subgroup_without_the_dead() {
    let made = Barrier::new(8);
    simulated(8, 1, |job, host| {
        let world = job.world();
        let survivors = (job.rank() != 3).then(|| world.subgroup([0, 1, 2, 4, 5, 6, 7]).unwrap());
        made.wait();
        match (job.rank(), survivors) {
            (_, None) => return host.kill(),
            (0, Some(_dropped)) => assert!(world.recv(&mut [0], 3, 0).is_err()),
            (_, Some(survivors)) => assert!(survivors.barrier().is_err()),
        }
        assert!(job.finish().is_err());
    });
}
