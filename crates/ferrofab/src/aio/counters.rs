//! The counters that tasks await. Each has a bell, which is in the driver's poller for as long as any task waits.

use std::collections::HashMap;
use std::sync::Arc;
use std::task::{Poll, Waker};
use std::time::Duration;

use ferrofab_core::{Counter, Error, ErrorKind, Result};
use ferrofab_os::{Interest, Poller};

/// What a wait for `threshold` would give now.
pub(super) fn look(counter: &dyn Counter, threshold: u64) -> Poll<Result<u64>> {
    match counter.wait(threshold, Some(Duration::ZERO)) {
        Err(error) if error.kind() == ErrorKind::TimedOut => Poll::Pending,
        outcome => Poll::Ready(outcome),
    }
}

struct Watched {
    counter: Arc<dyn Counter>,
    /// Each task's threshold, by its token.
    waiters: HashMap<u64, (u64, Waker)>,
}

impl Watched {
    fn lowest(&self) -> Option<u64> {
        self.waiters.values().map(|(threshold, _)| *threshold).min()
    }

    /// Sets the bell for the first waiter that will be due. Returns whether there is one.
    fn arm(&self, poller: &Poller) -> bool {
        if let Some(threshold) = self.lowest() {
            self.counter.ring_at(threshold);
        } else if let Ok(bell) = self.counter.bell() {
            poller.remove(bell);
        }
        !self.waiters.is_empty()
    }
}

#[derive(Default)]
pub(super) struct Counters(Vec<Watched>);

impl Counters {
    fn find(&self, counter: &Arc<dyn Counter>) -> Option<usize> {
        self.0.iter().position(|watched| Arc::ptr_eq(&watched.counter, counter))
    }

    pub(super) fn watch(
        &mut self,
        poller: &Poller,
        counter: &Arc<dyn Counter>,
        token: u64,
        threshold: u64,
        waker: &Waker,
    ) -> Result<()> {
        let index = self.find(counter).unwrap_or(self.0.len());
        if index == self.0.len() {
            poller
                .add(counter.bell()?, 0, Interest::Read)
                .map_err(|error| Error::os("watching a counter", error))?;
            self.0.push(Watched { counter: Arc::clone(counter), waiters: HashMap::new() });
        }
        self.0[index].waiters.insert(token, (threshold, waker.clone()));
        self.0[index].arm(poller);
        Ok(())
    }

    pub(super) fn leave(&mut self, poller: &Poller, counter: &Arc<dyn Counter>, token: u64) {
        if let Some(index) = self.find(counter)
            && self.0[index].waiters.remove(&token).is_some()
            && !self.0[index].arm(poller)
        {
            self.0.swap_remove(index);
        }
    }

    /// Finds the tasks whose wait is over, and sets the bells for the others.
    pub(super) fn check(&mut self, poller: &Poller, due: &mut Vec<Waker>) {
        self.0.retain_mut(|watched| {
            if let Poll::Ready(outcome) = look(&*watched.counter, watched.lowest().unwrap_or(0)) {
                let reached = outcome.unwrap_or(u64::MAX);
                let over = watched.waiters.extract_if(|_, (threshold, _)| *threshold <= reached);
                due.extend(over.map(|(_, (_, waker))| waker));
            }
            watched.arm(poller)
        });
    }

    pub(super) fn wakers(&self) -> impl Iterator<Item = Waker> {
        self.0.iter().flat_map(|watched| watched.waiters.values()).map(|(_, waker)| waker.clone())
    }
}
