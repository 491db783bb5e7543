//! One round of `cargo xtask bench job`, on two ranks: the work of `peers/mpi_job.c`, or with the argument `memory`, each
//! kind of memory beside its alternative. Rank 0 prints each name and its µs.

use std::hint::black_box;
use std::time::Instant;

use ferrofab::{AtomicOp, Hints, Result};
use ferrofab_services::job::{Group, Job, Strided};

const BATCHES: usize = 9;
const BATCH_SECONDS: f64 = 0.004;
const WIDTH: usize = 64;
const ROWS: usize = 16;

/// The seconds of `count` steps, on the slower rank.
fn batch(world: &Group, count: usize, mut step: impl FnMut(usize) -> Result<()>) -> Result<f64> {
    world.barrier()?;
    let start = Instant::now();
    (0..count).try_for_each(&mut step)?;
    let mut seconds = [start.elapsed().as_secs_f64()];
    world.allreduce(&mut seconds, AtomicOp::Max)?;
    Ok(seconds[0])
}

/// Prints the median batch of each variant. Their batches alternate, so that a drift in the machine cancels.
fn time(world: &Group, names: &[&str], mut step: impl FnMut(usize, usize) -> Result<()>) -> Result<()> {
    for variant in 0..names.len() {
        batch(world, 16, |index| step(variant, index))?;
    }
    let mut count = 2;
    while batch(world, count, |index| step(0, index))? < BATCH_SECONDS {
        count *= 2;
    }
    let mut times = vec![[0.0; BATCHES]; names.len()];
    for round in 0..BATCHES {
        for (variant, times) in times.iter_mut().enumerate() {
            times[round] = batch(world, count, |index| step(variant, index))?;
        }
    }
    for (name, mut times) in names.iter().zip(times).filter(|_| world.rank() == 0) {
        times.sort_by(f64::total_cmp);
        println!("{name}\t{}", times[BATCHES / 2] / count as f64 * 1e6);
    }
    Ok(())
}

fn beside_mpi(world: &Group) -> Result<()> {
    let mut values = vec![0.0_f64; 1 << 17];
    time(world, &["Allreduce, 8 B"], |_, _| world.allreduce(&mut values[..1], AtomicOp::Sum))?;
    time(world, &["Allreduce, 1 MiB"], |_, _| world.allreduce(&mut values, AtomicOp::Sum))?;
    time(world, &["Broadcast, 1 MiB"], |_, index| world.broadcast(&mut values, index % 2))?;

    let (rank, other) = (world.rank(), 1 - world.rank());
    let mut grid = vec![std::array::from_fn::<_, WIDTH, _>(|x| f64::from(x == 0)); ROWS + 2];
    let mut next = grid.clone();
    time(world, &["Jacobi step"], |_, _| {
        let [above, own @ .., below] = &mut grid[..] else { unreachable!() };
        let (edge, halo) = if rank == 0 { (&own[ROWS - 1], below) } else { (&own[0], above) };
        world.scope(|scope| {
            scope.send(edge, other, 0)?;
            scope.recv(halo, other, 0).map(drop)
        })?;
        let change = sweep(&grid, &mut next);
        std::mem::swap(&mut grid, &mut next);
        world.allreduce(&mut [change], AtomicOp::Max)
    })
}

fn sweep(grid: &[[f64; WIDTH]], next: &mut [[f64; WIDTH]]) -> f64 {
    let mut change = 0.0;
    for y in 1..=ROWS {
        for x in 1..WIDTH - 1 {
            next[y][x] = (grid[y - 1][x] + grid[y + 1][x] + grid[y][x - 1] + grid[y][x + 1]) / 4.0;
            let moved = (next[y][x] - grid[y][x]).abs();
            change = if moved > change { moved } else { change };
        }
    }
    change
}

/// Each step is one message, and the ranks take turns to send.
fn kinds_of_memory(world: &Group) -> Result<()> {
    let other = 1 - world.rank();
    let sends = |index: usize| index % 2 == world.rank();
    for (names, len) in [(["Borrowed, 8 B", "owned"], 1), (["Borrowed, 64 KiB", "owned"], 8 << 10)] {
        let mut values = vec![1.0_f64; len];
        time(world, &names, |variant, index| {
            match (variant, sends(index)) {
                (0, true) => _ = world.send(&values, other, 0)?,
                (0, false) => _ = world.recv(&mut values, other, 0)?,
                (_, true) => values = world.send(std::mem::take(&mut values), other, 0)?,
                (_, false) => values = world.recv(std::mem::take(&mut values), other, 0)?.0,
            }
            Ok(())
        })?;
    }
    strided::<1>(world, "Strided, a column of 1,024 `f64`", 1024, 1000)?;
    strided::<512>(world, "Strided, 256 pages of 4 KiB", 256, 1024)
}

fn strided<const BLOCK: usize>(world: &Group, name: &str, count: usize, stride: usize) -> Result<()> {
    let (other, stride) = (1 - world.rank(), black_box(stride));
    let (mut whole, mut packed) = (vec![1.0_f64; count * stride], vec![[0.0; BLOCK]; count]);
    time(world, &[name, "packed by hand"], |variant, index| {
        match (variant, index % 2 == world.rank()) {
            (0, true) => _ = world.send(Strided::new(&whole, count, BLOCK, stride)?, other, 0)?,
            (0, false) => _ = world.recv(Strided::new(&mut whole, count, BLOCK, stride)?, other, 0)?,
            (_, true) => {
                let rows = whole.chunks_exact(stride);
                packed.iter_mut().zip(rows).for_each(|(block, row)| block.copy_from_slice(&row[..BLOCK]));
                world.send(packed.as_flattened(), other, 0)?;
            }
            (_, false) => {
                world.recv(packed.as_flattened_mut(), other, 0)?;
                let rows = whole.chunks_exact_mut(stride);
                packed.iter().zip(rows).for_each(|(block, row)| row[..BLOCK].copy_from_slice(block));
            }
        }
        Ok(())
    })
}

fn main() -> Result<()> {
    let job = Job::join(&Hints::new().source("127.0.0.1"))?;
    match job.size() {
        2 if std::env::args().any(|word| word == "memory") => kinds_of_memory(job.world())?,
        2 => beside_mpi(job.world())?,
        _ => eprintln!("This takes two ranks: run `cargo xtask bench job`."),
    }
    job.finish()
}
