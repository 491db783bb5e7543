//! The stream socket beside `std::net::TcpStream`: bulk rate on tcp, and the round trip on shm.
//!
//! Both contestants run the same code between two pinned threads, in turns. Each line is one round's pair of times.

use std::io::{Read, Result, Write};
use std::net::{TcpListener, TcpStream};
use std::thread;
use std::time::Instant;

use ferrofab::Hints;
use ferrofab_services::stream::{Listener, Options, Stream};
use rustix::thread::{CpuSet, sched_setaffinity};

const ROUNDS: usize = 15;

trait Socket: Read + Write + Send {}
impl<S: Read + Write + Send> Socket for S {}

/// So many writes of this size are each answered, or only the last is.
#[derive(Clone, Copy)]
struct Work {
    size: usize,
    count: usize,
    answer_each: bool,
}

fn side(socket: &mut dyn Socket, leads: bool, Work { size, count, answer_each }: Work) -> Result<f64> {
    let mut cores = CpuSet::new();
    cores.set(leads.into());
    sched_setaffinity(None, &cores)?;
    let (mut bytes, mut seconds) = (vec![1; size], 0.0);
    // The first pass warms up.
    for count in [count / 10, count] {
        let start = Instant::now();
        for turn in 1..=count {
            if leads { socket.write_all(&bytes) } else { socket.read_exact(&mut bytes) }?;
            if answer_each || turn == count {
                if leads { socket.read_exact(&mut bytes[..8]) } else { socket.write_all(&bytes[..8]) }?;
            }
        }
        seconds = start.elapsed().as_secs_f64() / count as f64;
    }
    Ok(seconds)
}

fn time<S: Socket>(
    accept: impl FnOnce() -> Result<S> + Send,
    connect: impl FnOnce() -> Result<S>,
    work: Work,
) -> Result<f64> {
    thread::scope(|scope| {
        scope.spawn(move || side(&mut accept()?, false, work));
        side(&mut connect()?, true, work)
    })
}

fn ours(provider: &str, work: Work) -> Result<f64> {
    let options = Options::from(Hints::new().provider(provider));
    let mut listener = Listener::bind("127.0.0.1", &options)?;
    let address = listener.address().to_string();
    time(|| listener.accept(), || Stream::connect(&address, &options), work)
}

fn standard(work: Work) -> Result<f64> {
    let listener = TcpListener::bind("127.0.0.1:0")?;
    let prompt = |stream: TcpStream| stream.set_nodelay(work.answer_each).map(|()| stream);
    time(|| prompt(listener.accept()?.0), || prompt(TcpStream::connect(listener.local_addr()?)?), work)
}

fn main() -> Result<()> {
    let bulk = |size| Work { size, count: (1 << 30) / size, answer_each: false };
    for (name, provider, work) in [
        ("tcp, 64 KiB writes", "tcp", bulk(64 << 10)),
        ("tcp, 1 MiB writes", "tcp", bulk(1 << 20)),
        ("shm, 8 B round trip", "shm", Work { size: 8, count: 20_000, answer_each: true }),
    ] {
        for _ in 0..ROUNDS {
            println!("{name}\t{}\t{}", ours(provider, work)?, standard(work)?);
        }
    }
    Ok(())
}
