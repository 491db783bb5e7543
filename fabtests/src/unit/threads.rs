//! Calls that block on threads of their own, and what the kernel says of those threads.
//!
//! Nothing here progresses a domain, since that could make up for a wake-up that the provider lost.

use std::collections::BTreeSet;
use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::Duration;
use std::{fs, thread};

use crate::{Failure, Outcome, Side};

/// Repeats `attempt`, which is told how long it may sleep, until it gives something.
#[track_caller]
pub fn without_progress<T>(
    side: &Side,
    what: impl Display,
    mut attempt: impl FnMut(Duration) -> Outcome<Option<T>>,
) -> Outcome<T> {
    let mut deadline = side.deadline();
    loop {
        if let Some(found) = attempt(deadline.check(&what)?)? {
            side.advance();
            return Ok(found);
        }
    }
}

/// A thread of this process, by its folder in `/proc`.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Task(PathBuf);

#[derive(Clone, Copy)]
struct Usage {
    asleep: bool,
    /// Processor time, in hundredths of a second.
    ticks: u64,
    /// How often it has gone to sleep.
    sleeps: u64,
}

impl Task {
    fn current() -> Outcome<Self> {
        let task = Self(Path::new("/proc").join(fs::read_link("/proc/thread-self")?));
        ensure!(task.usage().is_some(), "{:?} does not say what the thread uses", task.0);
        Ok(task)
    }

    pub fn all() -> Outcome<BTreeSet<Self>> {
        // A thread whose files cannot be read would pass for one that has ended.
        Self::current()?;
        fs::read_dir("/proc/self/task")?.map(|entry| Ok(Self(entry?.path()))).collect()
    }

    /// `None` once it has ended.
    fn usage(&self) -> Option<Usage> {
        let read = |file| fs::read_to_string(self.0.join(file)).ok();
        let (stat, status) = (read("stat")?, read("status")?);
        // The thread's name comes before these, and may hold anything.
        let fields: Vec<&str> = stat.rsplit_once(')')?.1.split_whitespace().collect();
        let ticks = |index: usize| fields.get(index)?.parse::<u64>().ok();
        let sleeps = status.lines().find_map(|line| line.strip_prefix("voluntary_ctxt_switches:"))?;
        Some(Usage {
            asleep: fields.first() == Some(&"S"),
            ticks: ticks(11)? + ticks(12)?,
            sleeps: sleeps.trim().parse().ok()?,
        })
    }
}

/// Waits for a while in which none of `tasks` spins or keeps waking. Load cannot fail this, since a thread
/// that sleeps needs no processor, nor pass it, since a thread that waits for one is not asleep.
#[track_caller]
pub fn expect_idle(side: &Side, what: &str, tasks: &[Task]) -> Outcome {
    const WHILE: Duration = Duration::from_millis(200);
    const MOST_TICKS: u64 = 1;
    const MOST_SLEEPS: u64 = 4;
    let mut seen = String::new();
    let idle = without_progress(side, format_args!("{what} to idle"), |_| {
        let before: Vec<_> = tasks.iter().map(Task::usage).collect();
        thread::sleep(WHILE);
        for (before, after) in tasks.iter().zip(before).filter_map(|(task, before)| before.zip(task.usage()))
        {
            let (ticks, sleeps) =
                (after.ticks.saturating_sub(before.ticks), after.sleeps.saturating_sub(before.sleeps));
            if !(before.asleep && after.asleep) || ticks > MOST_TICKS || sleeps > MOST_SLEEPS {
                seen = format!("in {WHILE:?} it ran for {} ms and woke {sleeps} times", ticks * 10);
                return Ok(None);
            }
        }
        Ok(Some(()))
    });
    idle.map_err(|failure| failure.during(seen))
}

/// A blocking call that is under way on another thread.
pub struct Sleeper<T> {
    pub task: Task,
    result: Receiver<T>,
}

impl<T: Send + 'static> Sleeper<T> {
    /// Starts one call, and returns once it blocks.
    #[track_caller]
    pub fn start(side: &Side, call: impl FnOnce() -> T + Send + 'static) -> Outcome<Self> {
        Ok(Self::start_all(side, [call])?.remove(0))
    }

    /// Starts each call, and returns once all of them block.
    #[track_caller]
    pub fn start_all(
        side: &Side,
        calls: impl IntoIterator<Item = impl FnOnce() -> T + Send + 'static>,
    ) -> Outcome<Vec<Self>> {
        let sleepers = calls.into_iter().map(Self::spawn).collect::<Outcome<Vec<_>>>()?;
        // One that has spun for long is in its wait too. One look is not enough: it may be at a lock.
        let blocks = |each: &Self| each.task.usage().is_none_or(|usage| usage.asleep || usage.ticks >= 10);
        let mut looks = 0;
        without_progress(side, "the waiters to block", |_| {
            thread::sleep(Duration::from_millis(3));
            looks = if sleepers.iter().all(blocks) { looks + 1 } else { 0 };
            Ok((looks >= 3).then_some(()))
        })?;
        Ok(sleepers)
    }

    fn spawn(call: impl FnOnce() -> T + Send + 'static) -> Outcome<Self> {
        let ((tell_task, task), (tell_result, result)) = (mpsc::channel(), mpsc::channel());
        // It is never joined, so that a wait that never ends fails the case and does not hang it.
        thread::Builder::new().name("sleeper".into()).spawn(move || {
            let _ = tell_task.send(Task::current());
            let _ = tell_result.send(call());
        })?;
        Ok(Self { task: task.recv().map_err(Failure::new)??, result })
    }

    /// What the call returned, if it does within `time`.
    #[track_caller]
    pub fn within(&self, time: Duration) -> Outcome<Option<T>> {
        match self.result.recv_timeout(time) {
            Err(RecvTimeoutError::Disconnected) => Err(Failure::new("a waiter panicked")),
            other => Ok(other.ok()),
        }
    }

    /// What the call returns, now that `cause` should have ended it.
    #[track_caller]
    pub fn woken_by(&self, side: &Side, cause: &str) -> Outcome<T> {
        without_progress(side, format_args!("{cause} to wake a waiter"), |slice| self.within(slice))
    }

    #[track_caller]
    pub fn expect_asleep(&self) -> Outcome {
        ensure!(self.within(Duration::from_millis(20))?.is_none(), "a wait ended with no cause");
        Ok(())
    }
}
