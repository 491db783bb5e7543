//! Real ranks under `mpiexec`, as rank 0 sees them: after joining, and then with a link to every other.

use std::process::{Command, Stdio};
use std::time::{Instant, SystemTime, UNIX_EPOCH};
use std::{env, fs};

use ferrofab::{Hints, RecvOptions, SendOptions};
use ferrofab_services::job::Job;
use rustix::process::{self, Resource, Rlimit};

use crate::{Result, heap};

/// Set in each rank, to the time of the launch.
pub const RANK: &str = "SCALE_LAUNCHED_AT";

fn now() -> Result<f64> {
    Ok(SystemTime::now().duration_since(UNIX_EPOCH)?.as_secs_f64())
}

pub fn table() -> Result {
    let most = process::getrlimit(Resource::Nofile).maximum;
    process::setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most })?;
    println!(
        "| provider | peers | launch to joined, s | rank 0's processor, ms | heap then, KiB | descriptors then | linking all, s | heap for each link, B | descriptors for each |"
    );
    println!("|---|--:|--:|--:|--:|--:|--:|--:|--:|");
    for provider in ["tcp", "shm"] {
        for peers in [100, 1000] {
            launch(peers + 1, provider, (RANK, &now()?.to_string()))?;
        }
    }
    Ok(())
}

/// Runs this program as a job, with a variable that tells each rank its part.
pub fn launch(ranks: usize, provider: &str, (name, value): (&str, &str)) -> Result {
    let mut job = Command::new(env::var("MPIEXEC").unwrap_or("mpiexec.hydra".into()));
    job.args(["-launcher", "fork", "-hosts", "127.0.0.1", "-localhost", "127.0.0.1"]);
    job.args(["-n", &ranks.to_string()]).arg(env::current_exe()?).stdin(Stdio::null());
    if !job.env("FERROFAB_PROVIDER", provider).env(name, value).status()?.success() {
        return Err(format!("the job of {ranks} ranks on {provider} failed").into());
    }
    Ok(())
}

fn descriptors() -> Result<f64> {
    Ok(fs::read_dir("/proc/self/fd")?.count() as f64)
}

fn processor_time() -> f64 {
    let time = rustix::time::clock_gettime(rustix::time::ClockId::ProcessCPUTime);
    time.tv_sec as f64 + time.tv_nsec as f64 / 1e9
}

pub fn rank() -> Result {
    let alone = (heap(), descriptors()?);
    let job = Job::join(&Hints::new().source("127.0.0.1"))?;
    let (joined, busy) = ((heap(), descriptors()?), processor_time() * 1e3);
    job.barrier()?;
    let started = now()? - env::var(RANK)?.parse::<f64>()?;

    // Every rank dials rank 0 at once, and a message goes each way.
    let (start, peers) = (Instant::now(), job.size() - 1);
    for other in if job.rank() == 0 { 1..job.size() } else { 0..1 } {
        let send = || job.endpoint().send(vec![0; 64].into(), &SendOptions::to(job.peer(other)));
        let recv = || job.endpoint().recv(Vec::with_capacity(64).into(), &RecvOptions::new());
        for step in if job.rank() == 0 { [false, true] } else { [true, false] } {
            if step {
                send()?
            } else {
                recv()?
            }
            job.queue().next_success()?;
        }
    }
    let linking = start.elapsed().as_secs_f64();
    if job.rank() == 0 {
        let (provider, each) = (&job.fabric().info().provider, |growth: f64| growth / peers as f64);
        let linked = (each(heap() - joined.0), each(descriptors()? - joined.1));
        let joined = ((joined.0 - alone.0) / 1024.0, joined.1 - alone.1);
        println!(
            "| {provider} | {peers} | {started:.2} | {busy:.1} | {:.0} | {} | {linking:.3} | {:.0} | {:.2} |",
            joined.0, joined.1, linked.0, linked.1
        );
    }
    Ok(job.finish()?)
}
