//! The library call, and what its collectives do when a rank fails.

use std::collections::BTreeSet;
use std::env;
use std::time::Duration;

use fabtest::Pattern;
use ferrofab::{
    Access, Atomic, AtomicOp, EndpointConfig, ErrorKind, Operation, RecvOptions, RmaOptions, SendOptions,
    WindowConfig, WindowDescriptor, WordOp,
};
use ferrofab_services::job::{Job, Options};

use super::{hints, mpiexec, output, ranks, ranks_after};
use crate::host::{next, success};
use crate::{peers, scaled};

pub fn alone() {
    let keys = [(); 2].map(|()| {
        let job = Job::join(&hints()).unwrap();
        assert_eq!((job.rank(), job.size()), (0, 1));
        take_part(&job);
        let key = job.key().unwrap().to_owned();
        job.finish().unwrap();
        key
    });
    assert!(keys[0].len() == 64 && keys[0] != keys[1]);
    assert_eq!(Job::join(&hints().set("job_key", "the user's")).unwrap().key(), None);
}

pub fn foreign_launcher() {
    for (name, value, said) in [
        ("SLURM_STEP_NUM_TASKS", "4", "use `srun --mpi=pmi2`"),
        ("OMPI_COMM_WORLD_SIZE", "2", "OMPI_COMM_WORLD_SIZE says"),
        ("PMIX_RANK", "0", "PMIX_RANK says"),
        ("PMIX_NAMESPACE", "gone", "the launcher speaks PMIx, whose library cannot be loaded: /none"),
        ("PMI_SIZE", "4", "PMI_SIZE is 4, but neither PMI_FD nor PMI_PORT"),
        ("PMI_RANK", "2", "PMI_RANK is 2"),
        ("PMI_SIZE", "1", "joined"),
        ("PMI_RANK", "0", "joined"),
        ("PMI_FD", "seven", "PMI_FD is \"seven\", not a number"),
        ("PMI_FD", "900", "PMI_FD names descriptor 900"),
        ("SLURM_STEP_NUM_TASKS", " 1\r\n", "joined"),
    ] {
        // As in a shell that `srun` started.
        let mut joiner = peers::command(&[], "joiner", &[]);
        joiner.envs((name == "OMPI_COMM_WORLD_SIZE").then_some(("SLURM_STEP_NUM_TASKS", "1")));
        let (_, lines) = output(joiner.env("FERROFAB_PMIX_LIBRARY", "/none").env(name, value));
        assert!(lines[0].contains(said), "{name}={value}: {lines:?}");
    }
}

pub fn collectives() {
    let mut keys = BTreeSet::new();
    // The smallest depth makes the collectives' own posts block.
    let runs = [(1, "", "1k"), (2, "-pmi-port", "1k"), (3, "", "1"), (scaled(37, 13, 4), "", "1k")];
    for (size, flag, depth) in runs {
        let Some(mut job) = mpiexec() else { return };
        // `mpiexec` names its port by the host's name, which may not resolve, or not to loopback.
        let members = ranks_after("PMI_PORT=${PMI_PORT:+127.0.0.1:${PMI_PORT##*:}}", size, "member");
        job.args(flag.split_whitespace()).args(members).env("FERROFAB_TRANSMIT_DEPTH", depth);
        let (passed, lines) = output(&mut job);
        let (mut numbers, key): (Vec<usize>, BTreeSet<_>) = lines
            .iter()
            .map(|line| line.split_once(' ').unwrap())
            .map(|(n, key)| (n.parse::<usize>().unwrap(), key))
            .unzip();
        numbers.sort_unstable();
        assert!(passed && numbers.into_iter().eq(0..size) && key.len() == 1, "{lines:?}");
        keys.extend(key.into_iter().map(String::from));
    }
    assert_eq!(keys.len(), runs.len(), "each job has a key of its own");
}

pub fn member() {
    let job = Job::join(&hints()).unwrap();
    assert_eq!(Job::join(&hints()).unwrap_err().kind(), ErrorKind::WrongState);
    take_part(&job);
    println!("{} {}", job.rank(), job.key().unwrap());
    job.finish().unwrap();
}

fn take_part(job: &Job) {
    let (rank, size) = (job.rank(), job.size());
    let share = |rank: usize| Pattern::new(rank as u64).bytes([0, 64 << 10, 1, 100][rank % 4]);
    assert!(job.all_gather(&share(rank)).unwrap().into_iter().eq((0..size).map(share)));
    let too_long = vec![0; if rank == size - 1 { (64 << 10) + 1 } else { 0 }];
    assert_eq!(job.all_gather(&too_long).unwrap_err().kind(), ErrorKind::TooLarge);

    for (other, address) in
        job.all_gather(&job.endpoint().address().unwrap().to_bytes()).unwrap().iter().enumerate()
    {
        assert_eq!(job.peers().lookup(job.peer(other)).unwrap().to_bytes(), *address);
    }

    // Rank 0 serves these while it waits in the barrier, which none leaves until all have been counted.
    let window = job.domain().window(vec![0; 8].into(), &WindowConfig::new(Access::ATOMIC)).unwrap();
    let root =
        WindowDescriptor::from_bytes(&job.all_gather(&window.descriptor().to_bytes()).unwrap()[0]).unwrap();
    for lap in 1..=3 {
        let at = RmaOptions::at(&root, 0).peer(job.peer(0));
        job.endpoint().atomic(&Atomic::new(AtomicOp::Sum, &[1_u64]), &at).unwrap();
        success(job.queue());
        job.barrier().unwrap();
        assert_eq!(window.word(0, WordOp::Load), Ok(if rank == 0 { lap * size as u64 } else { 0 }));
        job.barrier().unwrap();
    }

    // A second endpoint is numbered by rank too. One without the key is refused.
    for (hints, admitted) in [(job.hints().clone(), true), (hints(), false)] {
        let domain = ferrofab::open(&hints)
            .unwrap()
            .domain_with(&ferrofab::DomainConfig::new().auto_progress())
            .unwrap();
        let (peers, queue) = (domain.address_vector().unwrap(), domain.completion_queue().unwrap());
        let endpoint = domain.endpoint(&EndpointConfig::rdm(&peers, &queue)).unwrap();
        job.exchange_addresses(&*endpoint, &*peers).unwrap();
        assert_eq!(peers.lookup(job.peer(rank)), endpoint.address());
        let own = peers.insert(&job.endpoint().address().unwrap()).unwrap();
        endpoint.send(Vec::new().into(), &SendOptions::to(own)).unwrap();
        let sent = loop {
            job.domain().progress();
            if let Some(done) = queue.next(Some(Duration::from_millis(1))).unwrap() {
                break done.status.map_err(|fault| fault.kind());
            }
        };
        assert_eq!(sent, if admitted { Ok(()) } else { Err(ErrorKind::Unauthorised) });
    }
}

const VICTIM: usize = 2;

pub fn loses_a_rank() {
    ["1k", "1"].into_iter().for_each(lose_a_rank);
}

fn lose_a_rank(transmit_depth: &str) {
    let (Some(mut job), size) = (mpiexec(), scaled(21, 11, 4)) else { return };
    job.arg("-disable-auto-cleanup").args(ranks(size, "survivor"));
    // No rank may need this deadline to find a rank gone that it had a link to.
    job.env("FERROFAB_CONNECT_TIMEOUT", "1h").env("FERROFAB_TRANSMIT_DEPTH", transmit_depth);
    let (_, lines) = output(&mut job);
    assert_eq!(lines.iter().filter(|line| *line == "survived").count(), size - 1, "{lines:?}");
}

/// Returns once the victim is gone, so that its links have ended before the next collective call begins.
fn outlive(job: &Job) -> ferrofab::Result<()> {
    loop {
        job.endpoint().send(Vec::new().into(), &SendOptions::to(job.peer(VICTIM)))?;
        if next(job.queue()).status.is_err() {
            return job.queue().next(Some(Duration::from_millis(100))).map(drop);
        }
    }
}

pub fn survivor() {
    // SAFETY: ignoring a signal runs no code. `mpiexec` sends this one when a rank has died.
    unsafe { libc::signal(libc::SIGUSR1, libc::SIG_IGN) };
    let job = Job::join(&hints()).unwrap();
    let first = job.barrier();
    if job.rank() == VICTIM {
        std::process::exit(0);
    }
    // Its last acknowledgement may die with it, and so fail the first barrier already.
    let error = first.and_then(|()| outlive(&job).and_then(|()| job.barrier())).unwrap_err();
    assert!(error.message().starts_with(&format!("rank {VICTIM} has failed")), "{error}");
    assert_eq!((job.failed_rank(), job.all_gather(&[])), (Some(VICTIM), Err(error.clone())));

    // The rest still reach each other. None ends until all have seen the failure, or it might be blamed.
    let others = || (0..job.size()).filter(|rank| *rank != VICTIM).map(|rank| job.peer(rank));
    others().for_each(|peer| job.endpoint().recv(Vec::new().into(), &RecvOptions::new().peer(peer)).unwrap());
    let mut heard = 0;
    for peer in others() {
        job.endpoint().send(Vec::new().into(), &SendOptions::to(peer)).unwrap();
        while success(job.queue()).operation == Operation::Recv {
            heard += 1;
        }
    }
    others().skip(heard).for_each(|_| drop(success(job.queue())));
    println!("survived");
    assert_eq!(job.finish(), Err(error));
}

/// Prints how joining went. Its argument is the timeout, in milliseconds.
pub fn joiner() {
    let timeout = env::args()
        .nth(1)
        .map_or(Duration::from_secs(60), |text| Duration::from_millis(text.parse().unwrap()));
    match Job::join_with(&Options::from(hints()).timeout(timeout)) {
        Ok(_) => println!("joined"),
        Err(error) => {
            println!("{error}");
            std::process::exit(1)
        }
    }
}

pub fn cannot_open() {
    let (Some(mut job), others) = (mpiexec(), scaled(8, 8, 3)) else { return };
    // Each rank is left to find out for itself.
    let ranks = [1, others].map(|count| ranks_after("trap '' USR1", count, "joiner"));
    job.args(["-disable-auto-cleanup", "-env", "FERROFAB_EAGER_LIMIT", "lots"])
        .args(&ranks[0])
        .arg(":")
        .args(&ranks[1]);
    let (_, lines) = output(job.env("FERROFAB_CONNECT_TIMEOUT", "3s"));
    let count = |text: &str| lines.iter().filter(|line| line.contains(text)).count();
    assert_eq!((count("setting eager_limit"), count(" has failed, as rank ")), (1, others), "{lines:?}");
    assert!(count("rank 0 has failed") > 0 && count("could not open its fabric") > 0, "{lines:?}");
}

pub fn never_joins() {
    let Some(mut job) = mpiexec() else { return };
    let (passed, lines) = output(job.args(ranks(1, "joiner")).args(["2000", ":", "-n", "1", "sleep", "100"]));
    assert!(!passed && lines[0].ends_with("some rank has not joined the job"), "{lines:?}");
}

pub fn out_of_step() {
    for calls in [["barrier", "all_gather"], ["barrier", "finish"], ["all_gather", "exchange_addresses"]] {
        let Some(mut job) = mpiexec() else { return };
        let (passed, lines) = output(job.args(ranks(2, "stepper")).args(calls));
        assert!(passed && lines.len() == 2, "{lines:?}");
        assert!(lines.iter().any(|line| line.contains("in another collective call")), "{lines:?}");
    }
}

/// Its arguments are the call that each rank makes.
pub fn stepper() {
    let job = Job::join(&hints()).unwrap();
    let called = match &*peers::argument(job.rank()) {
        "barrier" => job.barrier(),
        "all_gather" => job.all_gather(&[]).map(drop),
        "exchange_addresses" => job.exchange_addresses(&**job.endpoint(), &**job.peers()),
        _ => return println!("{}", job.finish().unwrap_err()),
    };
    println!("{}", called.unwrap_err());
    job.finish().unwrap_err();
}
