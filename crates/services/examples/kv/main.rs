//! All ranks contend for a key-value store. Start it with `mpiexec -n 7`, or alone.
#![forbid(unsafe_code)]

mod store;

use ferrofab::{DomainConfig, ErrorKind, Result};
use ferrofab_services::job::{Job, Options};
use store::Store;

const SLOTS_PER_RANK: usize = 4;
const ROUNDS: usize = 30;
/// Long enough to travel in pieces, so that without the store's versions a value could tear.
const VALUE_LEN: usize = 1 << 20;
/// The key that every rank writes, reads and counts on.
const HOT: u32 = 0;

fn main() -> Result<()> {
    // Over tcp, a window is served only while its domain progresses. A thread sees to that.
    let job = Job::join_with(&Options::new().domain(DomainConfig::new().auto_progress()))?;
    let (rank, size) = (job.rank(), job.size());
    let mut store = Store::open(&job, SLOTS_PER_RANK, VALUE_LEN)?;
    assert_eq!(store.get(HOT)?, None);
    job.barrier()?;

    for round in 0..ROUNDS {
        store.put(HOT, &vec![(rank * ROUNDS + round) as u8; VALUE_LEN])?;
        let value = store.get(HOT)?.expect("this rank has put one");
        assert!(value == vec![value[0]; VALUE_LEN], "a torn value");
        store.fetch_add(HOT, 1)?;
    }
    job.barrier()?;
    assert_eq!(store.fetch_add(HOT, 0)?, (size * ROUNDS) as u64);

    // All ranks race to fill the store with the same keys. They fit only if no key gets two slots.
    let slots = (size * SLOTS_PER_RANK) as u32;
    for key in 1..slots {
        store.put(key, &vec![key as u8; VALUE_LEN])?;
    }
    for key in 1..slots {
        assert!(store.get(key)? == Some(vec![key as u8; VALUE_LEN]), "key {key} has the wrong value");
    }
    let full = store.put(slots, &vec![0; VALUE_LEN]).expect_err("the store is full");
    assert_eq!(full.kind(), ErrorKind::Exhausted);

    // Ranks on one host, or with an RDMA device, need no help from a window's owner.
    let one_sided = job.domain().statistics().get("one_sided_operations").unwrap_or(0);
    assert!(one_sided > 0 || job.endpoint().path(Some(job.peer(0))) != Some("shm"));

    // Other ranks may still be using this one's window.
    job.barrier()?;
    drop(store);
    job.finish()?;
    if rank == 0 {
        println!("kv: {} contended puts in a job of {size}, none torn, and then: {full}", size * ROUNDS);
    }
    Ok(())
}
