//! One round of `cargo xtask bench programs`, on two ranks: the work of `peers/mpi_job.c`, or with the argument `memory`, each
//! kind of memory beside its alternative. For each batch, rank 0 prints the name, the µs of a step, and the ns that a cache
//! line took to cross between the cores before it and after.

use std::hint::black_box;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Instant;

use ferrofab::{AtomicOp, Hints, Result};
use ferrofab_services::job::{Group, Job, Strided};

const BATCHES: usize = 9;
const BATCH_SECONDS: f64 = 0.004;
const CROSSINGS: u64 = 100;
const LAPS: u64 = 4;
const WIDTH: usize = 64;
const ROWS: usize = 16;
const WINDOW: usize = 64;
const HALO: usize = 4 << 10;

/// A word that both ranks map, in the file of zeros that the variable `LINE` names.
static LINE: LazyLock<&AtomicU64> = LazyLock::new(|| {
    let file = std::fs::File::options().read(true).write(true).open(std::env::var("LINE").unwrap()).unwrap();
    let (rights, fd) = (libc::PROT_READ | libc::PROT_WRITE, std::os::fd::AsRawFd::as_raw_fd(&file));
    // SAFETY: a new mapping is aligned, this one is never unmapped, and both ranks use it atomically.
    unsafe {
        let page = libc::mmap(std::ptr::null_mut(), 8, rights, libc::MAP_SHARED, fd, 0);
        assert_ne!(page, libc::MAP_FAILED);
        AtomicU64::from_ptr(page.cast())
    }
});

/// The ns that the line takes from one core to the other, in the lap that was disturbed least.
fn crossing(world: &Group) -> Result<f64> {
    let first = LINE.load(Ordering::Relaxed).next_multiple_of(CROSSINGS);
    world.barrier()?;
    let lap = |first: u64| {
        let start = Instant::now();
        for turn in (first + world.rank() as u64..first + CROSSINGS).step_by(2) {
            while LINE.load(Ordering::Relaxed) != turn {}
            LINE.store(turn + 1, Ordering::Relaxed);
        }
        start.elapsed().as_secs_f64() * 1e9 / CROSSINGS as f64
    };
    Ok((0..LAPS).map(|laps| lap(first + laps * CROSSINGS)).fold(f64::INFINITY, f64::min))
}

/// The seconds of `count` steps, on the slower rank.
fn batch(world: &Group, count: usize, mut step: impl FnMut(usize) -> Result<()>) -> Result<f64> {
    world.barrier()?;
    let start = Instant::now();
    (0..count).try_for_each(&mut step)?;
    let mut seconds = [start.elapsed().as_secs_f64()];
    world.all_reduce(&mut seconds, AtomicOp::Max)?;
    Ok(seconds[0])
}

/// The batches of the variants alternate, so that a drift in the machine cancels.
fn time(world: &Group, names: &[&str], mut step: impl FnMut(usize, usize) -> Result<()>) -> Result<()> {
    for variant in 0..names.len() {
        batch(world, 16, |index| step(variant, index))?;
    }
    let mut count = 2;
    while batch(world, count, |index| step(0, index))? < BATCH_SECONDS {
        count *= 2;
    }
    let mut lines = Vec::new();
    for (variant, name) in (0..BATCHES).flat_map(|_| names.iter().enumerate()) {
        let before = crossing(world)?;
        let micros = batch(world, count, |index| step(variant, index))? / count as f64 * 1e6;
        lines.push(format!("{name}\t{micros}\t{before}\t{}", crossing(world)?));
    }
    if world.rank() == 0 {
        println!("{}", lines.join("\n"));
    }
    Ok(())
}

fn beside_mpi(world: &Group) -> Result<()> {
    let mut values = vec![0.0_f64; 1 << 17];
    let (rank, other) = (world.rank(), 1 - world.rank());
    for (name, len) in [("Latency, 8 B", 1), ("Latency, 1 MiB", values.len())] {
        time(world, &[name], |_, index| match index % 2 == rank {
            true => world.send(&values[..len], other, 0).map(drop),
            false => world.recv(&mut values[..len], other, 0).map(drop),
        })?;
    }
    time(world, &["Burst, 64 of 8 B"], |_, index| {
        world.scope(|scope| {
            values[..WINDOW].chunks_mut(1).try_for_each(|value| match index % 2 == rank {
                true => scope.send(&*value, other, 0).map(drop),
                false => scope.recv(value, other, 0).map(drop),
            })
        })
    })?;
    time(world, &["Halo, 32 KiB"], |_, _| {
        let (edge, halo) = values[..2 * HALO].split_at_mut(HALO);
        world.scope(|scope| {
            scope.recv(halo, other, 0)?;
            scope.send(&*edge, other, 0).map(drop)
        })
    })?;
    time(world, &["Allreduce, 8 B"], |_, _| world.all_reduce(&mut values[..1], AtomicOp::Sum))?;
    time(world, &["Allreduce, 1 MiB"], |_, _| world.all_reduce(&mut values, AtomicOp::Sum))?;
    time(world, &["Broadcast, 1 MiB"], |_, index| world.broadcast(&mut values, index % 2))?;

    let mut grid = vec![std::array::from_fn::<_, WIDTH, _>(|x| f64::from(x == 0)); ROWS + 2];
    let mut next = grid.clone();
    time(world, &["Jacobi step"], |_, _| {
        let [above, own @ .., below] = &mut grid[..] else { unreachable!() };
        let (edge, halo) = if rank == 0 { (&own[ROWS - 1], below) } else { (&own[0], above) };
        world.scope(|scope| {
            scope.recv(halo, other, 0)?;
            scope.send(edge, other, 0).map(drop)
        })?;
        let change = sweep(&grid, &mut next);
        std::mem::swap(&mut grid, &mut next);
        world.all_reduce(&mut [change], AtomicOp::Max)
    })
}

#[inline(never)]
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
    for (names, len) in
        [(["8 B, borrowed", "8 B, owned"], 1), (["64 KiB, borrowed", "64 KiB, owned"], 8 << 10)]
    {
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
    strided::<1>(world, "A column of 1,024 `f64`", 1024, 1000)?;
    strided::<512>(world, "256 pages of 4 KiB", 256, 1024)
}

fn strided<const BLOCK: usize>(world: &Group, name: &str, count: usize, stride: usize) -> Result<()> {
    let (other, stride) = (1 - world.rank(), black_box(stride));
    let (mut whole, mut packed) = (vec![1.0_f64; count * stride], vec![[0.0; BLOCK]; count]);
    time(world, &[&format!("{name}, strided"), &format!("{name}, packed by hand")], |variant, index| {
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
        _ => eprintln!("This takes two ranks: run `cargo xtask bench programs`."),
    }
    job.finish()
}
