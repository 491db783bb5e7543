//! A hash table spread over the ranks' windows, and reached by RMA and atomics alone.
//!
//! A slot is three words and a value. Keys are never removed, so a key keeps the slot that it first claims.
//! The version is 0 before the first put, and odd while a writer holds the slot.

use std::sync::Arc;
use std::time::{Duration, Instant};

use ferrofab::{
    Access, Atomic, AtomicOp, Error, ErrorKind, Result, RmaOptions, Window, WindowConfig, WindowDescriptor,
};
use ferrofab_services::job::Job;

// Offsets in a slot.
const KEY: u64 = 0;
const VERSION: u64 = 8;
const COUNTER: u64 = 16;
const VALUE: u64 = 24;

/// A writer that dies leaves its slot held, and no link to the slot's owner breaks, so only a deadline helps.
const PATIENCE: Duration = Duration::from_secs(30);

/// One rank's handle. It takes every completion of the job's queue, and has one operation in flight at a
/// time. That keeps its steps in order, and it never meets `WouldBlock`.
pub struct Store<'a> {
    job: &'a Job,
    windows: Vec<WindowDescriptor>,
    slots: u64,
    value_len: usize,
    /// Dropping it would close this rank's share.
    _window: Arc<dyn Window>,
}

impl<'a> Store<'a> {
    /// Every rank calls this, with the same sizes.
    pub fn open(job: &'a Job, slots_per_rank: usize, value_len: usize) -> Result<Self> {
        let memory = vec![0; slots_per_rank * stride(value_len) as usize];
        // Only sum and compare-swap are used, so that an RDMA device can serve the window by itself.
        let config = WindowConfig::new(Access::READ | Access::WRITE | Access::WORD_ATOMIC);
        let window = job.domain().window(memory.into(), &config)?;
        let windows = job.all_gather(&window.descriptor().to_bytes())?;
        let windows =
            windows.iter().map(|bytes| WindowDescriptor::from_bytes(bytes)).collect::<Result<_>>()?;
        Ok(Self { job, windows, slots: (slots_per_rank * job.size()) as u64, value_len, _window: window })
    }

    /// Replaces the key's value. It fails as `Exhausted` if the key is new and the store is full.
    pub fn put(&mut self, key: u32, value: &[u8]) -> Result<()> {
        if value.len() != self.value_len {
            let message = format!("a value has {} bytes, not {}", self.value_len, value.len());
            return Err(Error::new(ErrorKind::InvalidArgument, message));
        }
        let slot = self.claim(key)?;
        self.when_free(slot, |version| {
            Ok((self.swap(slot, VERSION, version, version + 1)? == version).then_some(()))
        })?;
        self.job.endpoint().write(value.to_vec().into(), &self.at(slot, VALUE))?;
        self.job.queue().next_success()?;
        self.sum(slot, VERSION, 1).map(drop)
    }

    /// The whole value of one put, or `None` if there has been none.
    pub fn get(&mut self, key: u32) -> Result<Option<Vec<u8>>> {
        let Some(slot) = self.find(key, |slot| self.sum(slot, KEY, 0))? else { return Ok(None) };
        self.when_free(slot, |version| {
            let len = self.value_len;
            self.job.endpoint().read(Vec::with_capacity(len).into(), len, &self.at(slot, VALUE))?;
            // A read may see a later write, so it must end before the version is looked at again.
            let done = self.job.queue().next_success()?;
            let whole = self.sum(slot, VERSION, 0)? == version;
            Ok(whole.then(|| (version > 0).then(|| done.bytes().to_vec())))
        })
    }

    /// Adds to the key's counter, which is apart from its value and starts at 0, and returns what it was.
    pub fn fetch_add(&mut self, key: u32, amount: u64) -> Result<u64> {
        self.sum(self.claim(key)?, COUNTER, amount)
    }

    fn claim(&self, key: u32) -> Result<u64> {
        // One compare-swap both looks and claims, so ranks that race for a key agree on its slot.
        let slot = self.find(key, |slot| match self.swap(slot, KEY, 0, mark(key))? {
            0 => Ok(mark(key)),
            taken => Ok(taken),
        })?;
        slot.ok_or_else(|| {
            let message = format!("no room for key {key}: all {} slots of the store are taken", self.slots);
            Error::new(ErrorKind::Exhausted, message).advise("open it with more slots")
        })
    }

    /// Probes on through every rank, so that the store is full only when all of them are.
    fn find(&self, key: u32, look: impl Fn(u64) -> Result<u64>) -> Result<Option<u64>> {
        let home = mark(key).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32;
        for slot in (0..self.slots).map(|probe| (home + probe) % self.slots) {
            match look(slot)? {
                0 => break,
                found if found == mark(key) => return Ok(Some(slot)),
                _ => {}
            }
        }
        Ok(None)
    }

    /// Calls `attempt` with a version that no writer held, until it gives something.
    fn when_free<T>(&self, slot: u64, attempt: impl Fn(u64) -> Result<Option<T>>) -> Result<T> {
        let start = Instant::now();
        while start.elapsed() < PATIENCE {
            let version = self.sum(slot, VERSION, 0)?;
            if version % 2 == 0
                && let Some(outcome) = attempt(version)?
            {
                return Ok(outcome);
            }
            // The writer may need this core.
            std::thread::yield_now();
        }
        Err(Error::new(ErrorKind::TimedOut, format!("slot {slot} stayed busy: its writer may have died")))
    }

    /// Adding 0 is the atomic load that `WORD_ATOMIC` allows.
    fn sum(&self, slot: u64, field: u64, amount: u64) -> Result<u64> {
        self.fetch(slot, field, &Atomic::new(AtomicOp::Sum, &[amount]))
    }

    fn swap(&self, slot: u64, field: u64, expected: u64, new: u64) -> Result<u64> {
        self.fetch(slot, field, &Atomic::compare_swap(&[expected], &[new]))
    }

    /// Our own slots go through the endpoint too: a device's atomics are atomic only among themselves.
    fn fetch(&self, slot: u64, field: u64, atomic: &Atomic) -> Result<u64> {
        self.job.endpoint().fetch_atomic(atomic, Vec::with_capacity(8).into(), &self.at(slot, field))?;
        Ok(self.job.queue().next_success()?.values().next().expect("one word was fetched"))
    }

    fn at(&self, slot: u64, field: u64) -> RmaOptions {
        let size = self.job.size() as u64;
        let (rank, offset) = ((slot % size) as usize, slot / size * stride(self.value_len) + field);
        RmaOptions::at(&self.windows[rank], offset).peer(self.job.peer(rank))
    }
}

/// A key as it is stored. It is never 0, which means a free slot.
fn mark(key: u32) -> u64 {
    u64::from(key) + 1
}

/// The bytes of a slot, padded so that every slot's words are aligned.
fn stride(value_len: usize) -> u64 {
    VALUE + value_len.next_multiple_of(8) as u64
}
