//! Heat in a plate by Jacobi's method, checked against one rank's run. Start it with `mpiexec -n 4`, or alone.
#![forbid(unsafe_code)]

use ferrofab::{AtomicOp, Hints, Result};
use ferrofab_services::job::{Group, Job};

const WIDTH: usize = 64;
const ROWS_PER_RANK: usize = 16;

/// This rank's rows, once no cell changes much. The left edge is hot.
fn solve(group: &Group, rows: usize) -> Result<Vec<[f64; WIDTH]>> {
    let (rank, last) = (group.rank(), group.size() - 1);
    let mut grid = vec![std::array::from_fn(|x| f64::from(x == 0)); rows + 2];
    let mut next = grid.clone();
    let mut change = [f64::INFINITY];
    while change[0] > 1e-3 {
        let [above, own @ .., below] = &mut grid[..] else { unreachable!() };
        group.scope(|scope| {
            if rank > 0 {
                scope.recv(above, rank - 1, 0)?;
                scope.send(&own[0], rank - 1, 0)?;
            }
            if rank < last {
                scope.recv(below, rank + 1, 0)?;
                scope.send(&own[rows - 1], rank + 1, 0)?;
            }
            Ok(())
        })?;
        change = [0.0];
        for (y, x) in (1..=rows).flat_map(|y| (1..WIDTH - 1).map(move |x| (y, x))) {
            next[y][x] = (grid[y - 1][x] + grid[y + 1][x] + grid[y][x - 1] + grid[y][x + 1]) / 4.0;
            change[0] = change[0].max((next[y][x] - grid[y][x]).abs());
        }
        std::mem::swap(&mut grid, &mut next);
        group.all_reduce(&mut change, AtomicOp::Max)?;
    }
    Ok(grid.drain(1..=rows).collect())
}

fn main() -> Result<()> {
    let job = Job::join(&Hints::new())?;
    let world = job.world();
    let mut plate = vec![[0.0; WIDTH]; ROWS_PER_RANK * world.size()];
    world.gather(&solve(world, ROWS_PER_RANK)?, &mut plate, 0)?;
    if world.rank() == 0 {
        assert!(plate == solve(&world.subgroup([0])?, plate.len())?, "one rank alone gets another plate");
        println!("jacobi: a job of {} gets the same plate as one rank", world.size());
    }
    job.finish()
}
