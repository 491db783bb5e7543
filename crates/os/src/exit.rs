//! Last words: what must happen when the process exits with its domains open.
//!
//! They run as a destructor of the library, so after the program's own exit handlers, which may still communicate.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, mpsc};
use std::time::Duration;

use crate::thread::spawn_deaf;

/// How long an exit waits for them. Their domain may be stuck in the thread that exits.
const PATIENCE: Duration = Duration::from_secs(1);

type Action = Arc<dyn Fn() + Send + Sync>;

/// By process, since a forked child inherits its parent's, and then by number.
type Actions = BTreeMap<(u32, usize), Action>;

static ACTIONS: Mutex<Actions> = Mutex::new(BTreeMap::new());
static EXITING: AtomicBool = AtomicBool::new(false);

// SAFETY: the section holds pointers to functions that need no arguments, which this is.
#[unsafe(link_section = ".fini_array")]
#[used]
static RUN: extern "C" fn() = run;

/// `None` if the lock stays taken, as it does in a child that was forked while another thread had it.
fn actions() -> Option<MutexGuard<'static, Actions>> {
    (0..1000).find_map(|_| match ACTIONS.try_lock() {
        Err(std::sync::TryLockError::WouldBlock) => {
            std::thread::sleep(PATIENCE / 1000);
            None
        }
        Err(std::sync::TryLockError::Poisoned(poisoned)) => Some(PoisonError::into_inner(poisoned)),
        Ok(actions) => Some(actions),
    })
}

extern "C" fn run() {
    EXITING.store(true, Ordering::SeqCst);
    let process = std::process::id();
    let Some(all) = actions() else { return };
    let ours =
        Vec::from_iter(all.range((process, 0)..(process + 1, 0)).map(|(_, action)| Arc::clone(action)));
    drop(all);
    if ours.is_empty() {
        return;
    }
    let (running, ended) = mpsc::sync_channel::<()>(0);
    let run_all = move || {
        ours.iter().for_each(|action| action());
        drop(running);
    };
    if spawn_deaf("ferrofab-exit", run_all).is_ok() {
        let _ = ended.recv_timeout(PATIENCE);
    }
}

/// Whether the last words have been spoken, so that nothing may be put off any more.
pub(crate) fn is_exiting() -> bool {
    EXITING.load(Ordering::SeqCst)
}

/// Runs an action when the process exits, unless this is dropped first.
pub struct AtExit((u32, usize));

impl AtExit {
    /// `action` runs on a thread of its own.
    pub fn new(action: impl Fn() + Send + Sync + 'static) -> Self {
        let action: Action = Arc::new(action);
        let key = (std::process::id(), Arc::as_ptr(&action).addr());
        // This keeps the destructor in a program whose linker drops what nothing refers to.
        std::hint::black_box(&RUN);
        actions().map(|mut actions| actions.insert(key, action));
        Self(key)
    }
}

impl Drop for AtExit {
    fn drop(&mut self) {
        actions().map(|mut actions| actions.remove(&self.0));
    }
}
