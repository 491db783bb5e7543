//! A program's signals are its own.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::time::Duration;
use std::{fs, thread};

use ferrofab::aio::Driver;
use ferrofab::{DomainConfig, Hints, interruptible};
use ferrofab_services::published::Publisher;

use crate::host::{Host, PATIENCE};
use crate::local::wait_until;

static HANDLED: AtomicUsize = AtomicUsize::new(0);

extern "C" fn handler(_: libc::c_int) {
    HANDLED.fetch_add(1, SeqCst);
}

/// Runs `wait` while another thread signals this one again and again, and calls `meanwhile` after each time.
fn under_signals<R>(meanwhile: impl Fn() + Sync, wait: impl FnOnce() -> R) -> R {
    let over = AtomicBool::new(false);
    // SAFETY: the handler only touches an atomic.
    let waiter = unsafe {
        libc::signal(libc::SIGUSR1, handler as *const () as libc::sighandler_t);
        libc::pthread_self()
    };
    thread::scope(|scope| {
        scope.spawn(|| {
            while !over.load(SeqCst) {
                // SAFETY: the waiter outlives this scope.
                unsafe { libc::pthread_kill(waiter, libc::SIGUSR1) };
                meanwhile();
                thread::sleep(Duration::from_millis(5));
            }
        });
        let result = wait();
        over.store(true, SeqCst);
        result
    })
}

pub fn end_waits_on_request() {
    for spin_time in ["20us", "1h"] {
        let host = Host::open(&[("spin_time", spin_time)]);
        let counter = host.domain.counter().unwrap();
        let waits: [&dyn Fn() -> bool; 3] = [
            &|| host.queue.next(Some(PATIENCE)).unwrap().is_some(),
            &|| host.events.wait(Some(PATIENCE)).unwrap().is_some(),
            &|| counter.wait(1, Some(PATIENCE)).is_ok(),
        ];
        for wait in waits {
            assert_eq!(under_signals(|| (), || interruptible(wait)), (false, true));
        }

        // Unasked, a wait outlasts any number of handlers.
        HANDLED.store(0, SeqCst);
        let count = || counter.set(HANDLED.load(SeqCst) as u64);
        under_signals(count, || counter.wait(5, Some(PATIENCE))).unwrap();
    }
}

pub fn skip_our_threads() {
    let host = Host::open_with(&[], &DomainConfig::new().auto_progress());
    let _driver = Driver::on_thread(&host.fabric).unwrap();
    let address = host.fabric.info().address.to_string();
    let _publisher = Publisher::new(&address, &Hints::new(), vec![0; 8]).unwrap();

    let mut deaf = BTreeSet::new();
    // A thread has its name once it runs.
    wait_until("three threads that block signals", || {
        for task in fs::read_dir("/proc/self/task").unwrap() {
            let status = fs::read_to_string(task.as_ref().unwrap().path().join("status")).unwrap();
            let field = |name| status.lines().find_map(|line| line.strip_prefix(name)).unwrap().trim();
            if field("Name:").starts_with("ferrofab-") {
                let blocked = u64::from_str_radix(field("SigBlk:"), 16).unwrap();
                for signal in [libc::SIGINT, libc::SIGTERM, libc::SIGALRM, libc::SIGCHLD, libc::SIGRTMAX()] {
                    assert!(blocked >> (signal - 1) & 1 == 1, "{} takes signal {signal}", field("Name:"));
                }
                deaf.insert(field("Name:").to_owned());
            }
        }
        deaf.len() >= 3
    });
}
