//! A file in flight is an open descriptor, so all the copies of a process share a budget of them.

use std::fs::File;
use std::ops::Deref;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

static BUDGET: AtomicU64 = AtomicU64::new(0);
static HELD: AtomicU64 = AtomicU64::new(0);

/// Takes all that the process may have. Half is left for connections, and for copies that cannot get by on less.
pub fn raise_limit() {
    let maximum = getrlimit(Resource::Nofile).maximum;
    // With the old limit, the batches are only smaller.
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
    BUDGET.store(getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX) / 2, Relaxed);
}

/// Whether a copy should finish what it has in flight before it opens more.
pub fn scarce() -> bool {
    HELD.load(Relaxed) >= BUDGET.load(Relaxed)
}

/// An open file or folder that counts against the budget.
pub struct Held(File);

impl Held {
    pub fn new(file: impl Into<File>) -> Self {
        HELD.fetch_add(1, Relaxed);
        Self(file.into())
    }
}

impl Deref for Held {
    type Target = File;

    fn deref(&self) -> &File {
        &self.0
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        HELD.fetch_sub(1, Relaxed);
    }
}
