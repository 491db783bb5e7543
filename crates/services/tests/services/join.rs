//! Jobs that start from an exchange function, with threads for ranks.

use std::sync::{Barrier, Mutex};
use std::thread;

use ferrofab::{ErrorKind, Hints, Result};
use ferrofab_services::job::{Job, Options};

/// Runs `body` on each of `size` threads, with what came of its joining.
pub fn ranks<T: Send>(
    size: usize,
    options: impl Fn(usize) -> Options + Sync,
    body: impl Fn(Result<Job>) -> T + Sync,
) -> Vec<T> {
    let shares = Mutex::new(vec![Vec::new(); size]);
    let barrier = Barrier::new(size);
    let run = |rank: usize| {
        body(Job::join_by(&options(rank), rank, size, |bytes| {
            shares.lock().unwrap()[rank] = bytes.to_vec();
            barrier.wait();
            let all = shares.lock().unwrap().clone();
            barrier.wait();
            assert!(all.iter().all(|share| share.len() == bytes.len()));
            Ok(all)
        }))
    };
    thread::scope(|scope| {
        let threads: Vec<_> = (0..size).map(|rank| scope.spawn(move || run(rank))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

#[test]
fn ranks_share_one_key_and_can_start_a_second_job_from_the_first() {
    for (hints, _) in crate::providers() {
        let options = Options::from(hints);
        let run = |job: Result<Job>| {
            let job = job.unwrap();
            let second =
                Job::join_by(&options, job.rank(), job.size(), |bytes| job.all_gather(bytes)).unwrap();
            assert_eq!(second.all_gather(&[job.rank() as u8]).unwrap(), [[0], [1], [2]]);
            let keys = [&job, &second].map(|job| job.key().unwrap().to_owned());
            let shown = format!(
                "{job:?} {:?} {:?} {:?}",
                job.hints(),
                job.fabric(),
                Options::from(job.hints().clone())
            );
            assert!(!shown.contains(&keys[0]), "{shown}");
            second.finish().unwrap();
            job.finish().unwrap();
            keys
        };
        let keys = ranks(3, |_| options.clone(), run);
        assert!(keys.iter().all(|pair| *pair == keys[0]));
        assert_ne!(keys[0][0], keys[0][1]);
    }
}

#[test]
fn a_rank_that_cannot_open_fails_all() {
    let options = |rank| Hints::new().provider(if rank == 1 { "nonesuch" } else { "tcp" }).into();
    let errors = ranks(3, options, |job| job.unwrap_err().to_string());
    assert!(errors[1].contains("nonesuch"), "{errors:?}");
    assert!(errors.iter().step_by(2).all(|error| error.contains("rank 1 could not open")), "{errors:?}");
}

#[test]
fn a_wrong_rank_or_a_faulty_exchange_is_named() {
    type Exchange = fn(&[u8]) -> Result<Vec<Vec<u8>>>;
    let cases: [(usize, Exchange, &str); 4] = [
        (2, |_| unreachable!(), "a job of 2 has no rank 2"),
        (0, |bytes| Ok(vec![bytes.to_vec()]), "1 shares for 2 ranks"),
        (0, |bytes| Ok(vec![bytes.to_vec(), bytes[..9].to_vec()]), "9 bytes for rank 1"),
        (0, |bytes| Ok(vec![bytes.to_vec(), vec![0; bytes.len()]]), "for rank 1 that are no share"),
    ];
    for (rank, exchange, cause) in cases {
        let error = Job::join_by(&Options::new(), rank, 2, exchange).unwrap_err();
        assert!(error.kind() == ErrorKind::InvalidArgument && error.message().contains(cause), "{error}");
    }
}
