//! The shared memory of a full host, whose ranks all send to all.

use std::time::Duration;
use std::{env, fs};

use ferrofab::{Hints, RecvOptions, SendOptions};
use ferrofab_services::job::Job;

use crate::Result;
use crate::job::launch;

/// Set in each rank.
const RANK: &str = "SCALE_NODE_RANK";
const SIZES: [usize; 4] = [8, 4 << 10, 64 << 10, 256 << 10];
const ROUNDS: usize = 3;

pub fn table() -> Result {
    println!("| ranks | 8 B | 4 KiB | 64 KiB | 256 KiB | 2 s later |\n|--:|--:|--:|--:|--:|--:|");
    [2, 16, 48, 128].into_iter().try_for_each(|ranks| launch(ranks, "shm", (RANK, "yes")))
}

/// The mean over the ranks, in MiB. Each page counts once, however many map it.
fn shared_memory(job: &Job) -> Result<f64> {
    job.barrier()?;
    let summary = fs::read_to_string("/proc/self/smaps_rollup")?;
    let line = summary.lines().find_map(|line| line.strip_prefix("Pss_Shmem:")).ok_or("no Pss_Shmem")?;
    let own: f64 = line.trim_end_matches("kB").trim().parse()?;
    let all = job.all_gather(&own.to_le_bytes())?;
    let kib: f64 = all.iter().filter_map(|bytes| bytes.first_chunk()).copied().map(f64::from_le_bytes).sum();
    Ok(kib / 1024.0 / job.size() as f64)
}

pub fn rank() -> Result {
    let job = Job::join(&Hints::new().source("127.0.0.1"))?;
    let mut figures = Vec::new();
    for size in SIZES {
        let payload = ferrofab::SharedBuffer::from(vec![1; size]);
        for _ in 0..ROUNDS {
            for step in 1..job.size() {
                let other = job.peer((job.rank() + step) % job.size());
                job.endpoint().recv(Vec::with_capacity(size).into(), &RecvOptions::new().peer(other))?;
                job.endpoint().send(payload.clone().into(), &SendOptions::to(other))?;
            }
            (2..2 * job.size()).try_for_each(|_| job.queue().next_success().map(drop))?;
        }
        figures.push(shared_memory(&job)?);
    }
    job.queue().next(Some(Duration::from_secs(2)))?;
    figures.push(shared_memory(&job)?);
    if job.rank() == 0 {
        println!("| {} |{}", job.size(), String::from_iter(figures.iter().map(|mib| format!(" {mib:.2} |"))));
    }
    Ok(job.finish()?)
}

pub fn is_rank() -> bool {
    env::var_os(RANK).is_some()
}
