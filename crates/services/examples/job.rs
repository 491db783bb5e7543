//! Each rank greets the next. Start it with `mpiexec -n 4`, with `srun --mpi=pmi2`, or alone.

use ferrofab::{Hints, Operation, RecvOptions, Result, SendOptions};
use ferrofab_services::job::Job;

fn main() -> Result<()> {
    let job = Job::join(&Hints::new())?;
    let (rank, size) = (job.rank(), job.size());
    let (next, last) = (job.peer((rank + 1) % size), job.peer((rank + size - 1) % size));

    job.endpoint().recv(Vec::with_capacity(64).into(), &RecvOptions::new().peer(last))?;
    job.endpoint().send(format!("rank {rank}").into_bytes().into(), &SendOptions::to(next))?;
    for _ in 0..2 {
        let done = job.queue().next_success()?;
        if done.operation == Operation::Recv {
            println!("rank {rank} of {size} heard from {}", done.bytes().escape_ascii());
        }
    }
    job.finish()
}
