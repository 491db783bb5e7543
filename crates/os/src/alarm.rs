//! Bounds how long a domain holds a burst back when its program makes no further call.
//!
//! One thread serves all the alarms of a process. It starts when the first is set, sleeps until one is due, and ends
//! with the last. An alarm is nearly always cleared in time, and then the thread never wakes.
//!
//! In a virtual machine, moving a timer can cost as much as a write to a socket. So a stream of bursts shares one timer,
//! which is pushed on when it gets close. That is done on clearing, after which a program usually waits anyway.
//!
//! Flushing a late burst takes the domain's lock, so its usual thread loses the bias for a while.

use std::collections::HashMap;
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use crate::exit::is_exiting;
use crate::poller::{new_timer, set_timer};
use crate::thread::{spawn_deaf, wake_promptly};
use crate::{Interest, Poller, clock};

/// An alarm goes off between these times after it is set. Waking the thread takes a little longer.
const SOONEST: Duration = Duration::from_micros(40);
const LATEST: Duration = Duration::from_micros(160);

static SERVICE: Mutex<Weak<Service>> = Mutex::new(Weak::new());

type Action = Arc<dyn Fn() + Send + Sync>;

struct Entry {
    timer: OwnedFd,
    set: AtomicBool,
    action: Action,
}

/// What the thread watches. The poller's own timer tells it to stop.
struct Watched {
    poller: Poller,
    entries: Mutex<HashMap<u64, Arc<Entry>>>,
}

impl Watched {
    fn entries(&self) -> MutexGuard<'_, HashMap<u64, Arc<Entry>>> {
        self.entries.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn run(&self) {
        wake_promptly();
        let mut ready = Vec::new();
        while ready.iter().all(|each: &crate::Ready| each.token != Poller::TIMER) {
            self.poller.wait(&mut ready);
            for each in &ready {
                let Some(entry) = self.entries().get(&each.token).cloned() else { continue };
                // This fails if the timer has been pushed on since.
                if rustix::io::read(&entry.timer, &mut [0; 8]).is_ok() && entry.set.load(Ordering::SeqCst) {
                    (entry.action)();
                }
            }
        }
    }
}

struct Service {
    watched: Arc<Watched>,
    thread: Option<JoinHandle<()>>,
    process: u32,
}

impl Service {
    /// The one that is running in this process, or else a new one.
    fn get() -> io::Result<Arc<Self>> {
        // In a forked child, the lock may be held by a thread that is not there.
        let mut current = SERVICE.try_lock().or(Err(io::ErrorKind::WouldBlock))?;
        if let Some(service) = current.upgrade().filter(|service| service.is_ours()) {
            return Ok(service);
        }
        let watched = Arc::new(Watched { poller: Poller::new()?, entries: Mutex::default() });
        let for_thread = Arc::clone(&watched);
        let thread = Some(spawn_deaf("ferrofab-alarm", move || for_thread.run())?);
        let service = Arc::new(Self { watched, thread, process: std::process::id() });
        *current = Arc::downgrade(&service);
        Ok(service)
    }

    fn is_ours(&self) -> bool {
        self.process == std::process::id()
    }
}

impl Drop for Service {
    fn drop(&mut self) {
        let thread = self.thread.take();
        if !self.is_ours() {
            return std::mem::forget(thread);
        }
        self.watched.poller.set_timer(Some(Duration::ZERO));
        // A panic there has been reported already.
        let _ = thread.filter(|other| other.thread().id() != thread::current().id()).map(JoinHandle::join);
    }
}

/// Runs an action on another thread within about 200 µs of being set, unless it is cleared first.
pub struct Alarm {
    is_set: bool,
    /// When its timer expires.
    due: Duration,
    /// When it was last set, and how long that was after the time before.
    set_at: Duration,
    period: Duration,
    action: Action,
    /// Made when it is first set.
    running: Option<(Arc<Entry>, Arc<Service>)>,
}

impl Alarm {
    /// An alarm that holds no descriptor and no thread yet. `action` should clear it. It may run needlessly.
    pub fn new(action: impl Fn() + Send + Sync + 'static) -> Self {
        Self {
            is_set: false,
            due: Duration::ZERO,
            set_at: Duration::ZERO,
            period: Duration::ZERO,
            action: Arc::new(action),
            running: None,
        }
    }

    /// Whether it has been set since it was last cleared.
    #[inline(always)]
    pub fn is_set(&self) -> bool {
        self.is_set
    }

    /// Sets it, unless it is set. Returns `false` if the process is exiting, or has no thread or descriptor to spare.
    pub fn set(&mut self) -> bool {
        if self.is_set {
            return true;
        } else if self.running.is_none() {
            self.running = self.start().ok();
        }
        let Some((entry, _)) = self.running.as_ref().filter(|_| !is_exiting()) else {
            return false;
        };
        self.is_set = true;
        // Before the clock is read, so that an expiry which is still to come finds it.
        entry.set.store(true, Ordering::SeqCst);
        let now = clock::now();
        self.period = now - std::mem::replace(&mut self.set_at, now);
        if self.due < now + SOONEST {
            self.due = now + LATEST;
            set_timer(&entry.timer, Some(LATEST));
        }
        true
    }

    fn start(&self) -> io::Result<(Arc<Entry>, Arc<Service>)> {
        let entry =
            Arc::new(Entry { timer: new_timer()?, set: false.into(), action: Arc::clone(&self.action) });
        let service = Service::get()?;
        service.watched.poller.add(entry.timer.as_fd(), entry.token(), Interest::Read)?;
        service.watched.entries().insert(entry.token(), Arc::clone(&entry));
        Ok((entry, service))
    }

    /// Keeps it from going off.
    pub fn clear(&mut self) {
        let Some((entry, _)) = self.running.as_ref().filter(|_| std::mem::take(&mut self.is_set)) else {
            return;
        };
        entry.set.store(false, Ordering::Release);
        let now = clock::now();
        let next = self.set_at + self.period + SOONEST;
        if next > now + LATEST {
            // The next burst will probably need a new timer, and this one would wake the thread for nothing.
            if std::mem::take(&mut self.due) > now {
                set_timer(&entry.timer, None);
            }
        } else if next > self.due {
            self.due = now + LATEST;
            set_timer(&entry.timer, Some(LATEST));
        }
    }
}

impl Entry {
    fn token(&self) -> u64 {
        self.timer.as_raw_fd().unsigned_abs().into()
    }
}

impl Drop for Alarm {
    fn drop(&mut self) {
        if let Some((entry, service)) = self.running.as_ref().filter(|(_, service)| service.is_ours()) {
            service.watched.poller.remove(&entry.timer);
            service.watched.entries().remove(&entry.token());
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use super::*;

    #[test]
    fn it_goes_off_after_each_setting_on_a_thread_that_takes_no_signals() {
        let (rung, rings) = mpsc::channel();
        let mut alarm =
            Alarm::new(move || _ = rung.send(std::fs::read_to_string("/proc/thread-self/status").unwrap()));
        for _ in 0..3 {
            assert!(alarm.set());
            let status = rings.recv_timeout(Duration::from_secs(30)).unwrap();
            let blocked = status.lines().find_map(|line| line.strip_prefix("SigBlk:\t")).unwrap();
            let blocked = u64::from_str_radix(blocked, 16).unwrap();
            assert!(
                [libc::SIGINT, libc::SIGALRM, libc::SIGRTMAX()]
                    .iter()
                    .all(|signal| blocked >> (signal - 1) & 1 == 1)
            );
            assert_eq!(blocked >> (libc::SIGSEGV - 1) & 1, 0);
            alarm.clear();
        }
    }
}
