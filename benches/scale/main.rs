//! What a job costs as it grows: memory, descriptors and start-up time.
//!
//! Name parts to run only those: `addresses`, `job`, `node` or `sim`. `job` and `node` need MPICH's `mpiexec`.

mod job;
mod node;
mod sim;

use std::env;
use std::net::{Ipv4Addr, SocketAddr};

use ferrofab::Hints;

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;
type Part = (&'static str, fn() -> Result);

fn main() -> Result {
    if env::var_os(job::RANK).is_some() {
        return job::rank();
    } else if node::is_rank() {
        return node::rank();
    }
    let wanted: Vec<String> = env::args().skip(1).filter(|word| !word.starts_with('-')).collect();
    let parts: [Part; 4] =
        [("addresses", addresses), ("job", job::table), ("node", node::table), ("sim", sim::table)];
    for (name, part) in parts {
        if wanted.is_empty() || wanted.iter().any(|word| word.eq_ignore_ascii_case(name)) {
            part()?;
            println!();
        }
    }
    Ok(())
}

/// The bytes that are allocated, with the allocator's own.
fn heap() -> f64 {
    // SAFETY: it only reads the allocator's counts.
    let counts = unsafe { libc::mallinfo2() };
    (counts.uordblks + counts.hblkhd) as f64
}

fn addresses() -> Result {
    println!("| addresses | bytes each | the most since the last row |\n|--:|--:|--:|");
    let domain = ferrofab::open(&Hints::new().provider("tcp").source("127.0.0.1"))?.domain()?;
    let address = |number: u32| SocketAddr::from((Ipv4Addr::from(0x7f00_0000 + number), 7000)).into();
    // The allocator counts the small blocks that it caches as in use. This leaves it those that a vector outgrows.
    let (first, peers) = (domain.address_vector()?, domain.address_vector()?);
    (1..=1000).try_for_each(|number| first.insert(&address(number)).map(drop))?;
    let (before, mut most) = (heap(), 0.0_f64);
    for count in 1..=100_000_u32 {
        peers.insert(&address(count))?;
        let each = (heap() - before) / f64::from(count);
        most = if count < 100 { 0.0 } else { most.max(each) };
        if [100, 1000, 10_000, 100_000].contains(&count) {
            println!("| {count} | {each:.0} | {:.0} |", std::mem::take(&mut most));
        }
    }
    Ok(())
}
