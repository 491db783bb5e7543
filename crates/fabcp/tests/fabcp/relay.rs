//! Stands between a client and the server, and holds their copy at a chosen byte.

use std::io::{ErrorKind, Read, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use ferrofab_services::stream::Stream;

use crate::site::{Process, Site, until};

const GLANCE: Duration = Duration::from_millis(20);

#[derive(Default)]
struct Gate {
    /// How many more bytes may pass, either way.
    allowance: AtomicUsize,
    holding: AtomicBool,
    ended: AtomicBool,
}

/// Dropping it ends both connections.
pub struct Relay {
    gate: Arc<Gate>,
    pumps: Vec<JoinHandle<()>>,
}

fn pump(mut from: &Stream, mut to: &Stream, gate: &Gate) {
    let mut buffer = vec![0; 64 << 10];
    let mut unsent = 0..0;
    from.set_read_timeout(Some(GLANCE));
    while !gate.ended.load(SeqCst) {
        if unsent.is_empty() {
            match from.read(&mut buffer) {
                Ok(count @ 1..) => unsent = 0..count,
                Err(error) if error.kind() == ErrorKind::TimedOut => continue,
                _ => break,
            }
        }
        let take = |left: usize| Some(left.saturating_sub(unsent.len()));
        let count = gate.allowance.fetch_update(SeqCst, SeqCst, take).unwrap().min(unsent.len());
        if count == 0 {
            gate.holding.store(true, SeqCst);
            thread::sleep(GLANCE / 10);
        } else if to.write_all(&buffer[unsent.start..][..count]).is_err() {
            // What the other side said before it went must still get through.
            return;
        }
        unsent.start += count;
    }
    gate.ended.store(true, SeqCst);
}

impl Relay {
    /// Starts a client, and returns once `bytes` have passed and more are waiting, or the copy has ended.
    pub fn hold(site: &Site, line: &str, bytes: usize) -> (Process, Self) {
        let (mut listener, port) = site.listen();
        let client = site.start_at(port, line);
        let streams = Arc::new([listener.accept().unwrap(), site.connect()]);
        let gate = Arc::new(Gate { allowance: bytes.into(), ..Gate::default() });
        let start = |way: usize| {
            let streams = Arc::clone(&streams);
            let gate = Arc::clone(&gate);
            thread::spawn(move || pump(&streams[way], &streams[1 - way], &gate))
        };
        let pumps = vec![start(0), start(1)];
        until(|| gate.holding.load(SeqCst) || gate.ended.load(SeqCst));
        (client, Self { gate, pumps })
    }

    pub fn release(&self) {
        self.gate.allowance.store(usize::MAX, SeqCst);
    }

    /// How many bytes of the allowance are left.
    pub fn allowance(&self) -> usize {
        self.gate.allowance.load(SeqCst)
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        self.gate.ended.store(true, SeqCst);
        for pump in self.pumps.drain(..) {
            let _ = pump.join();
        }
    }
}
