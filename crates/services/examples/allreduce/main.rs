//! Checks a small MPI-like layer. Start it with `mpiexec -n 7`, or alone.
#![forbid(unsafe_code)]

mod comm;

use comm::Communicator;

fn main() -> ferrofab::Result<()> {
    let mut comm = Communicator::join()?;
    let (rank, size) = (comm.rank(), comm.size());
    let (next, last) = ((rank + 1) % size, (rank + size - 1) % size);

    // Receiving in the other order shows that tags match. Short sends do not wait for their receives.
    comm.send(&[1_u32], next, 1)?;
    comm.send(&[2_u32], next, 2)?;
    for tag in [2, 1] {
        let mut got = [0_u32];
        comm.recv(&mut got, last, tag)?;
        assert_eq!(got, [tag]);
    }

    // Empty, shorter than the job, uneven, and too long to be sent eagerly.
    for len in [0, 1, 1000, 1_000_003] {
        let of = |rank: usize| (0..len).map(move |index| (rank + 1) as u64 * (index + 1));
        let mut values = vec![0; len as usize];
        comm.sendrecv((&of(rank).collect::<Vec<_>>(), next), (&mut values, last), 3)?;
        assert!(values.iter().copied().eq(of(last)), "sendrecv of {len}");

        let mut values: Vec<_> = of(rank).collect();
        comm.broadcast(&mut values, size / 2)?;
        assert!(values.iter().copied().eq(of(size / 2)), "broadcast of {len}");

        let mut values: Vec<_> = of(rank).collect();
        comm.allreduce(&mut values, |a, b| a + b)?;
        assert!(values.iter().copied().eq(of(size * (size + 1) / 2 - 1)), "allreduce of {len}");
    }
    let mut highest = [rank as f64];
    comm.allreduce(&mut highest, f64::max)?;
    assert_eq!(highest, [(size - 1) as f64]);

    // This waits for every rank, so the line below speaks for all of them.
    comm.finish()?;
    if rank == 0 {
        println!("allreduce: every result is right in a job of {size}");
    }
    Ok(())
}
